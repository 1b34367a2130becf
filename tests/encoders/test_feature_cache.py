import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import diskcache
import numpy as np
import pytest
from voices import RATE, save_audio, synthesize_voice

from rpl_jax import RplWarning, embed, enroll
from rpl_jax.encoders.feature_cache import FeatureCache

pytestmark = pytest.mark.usefixtures("empty_cache")


def build_features(value, size=4):
    return {"embedding": np.full(size, value, np.float32)}


def test_entries_persist_until_cleared(empty_cache):
    with FeatureCache() as cache:
        cache.update({"a": build_features(1)})
    with FeatureCache() as cache:
        assert cache.get("a")["embedding"].tolist() == [1] * 4
        assert cache.directory == empty_cache / "features"
        cache.clear()
        assert cache.get("a") is None


def test_the_limit_persists_and_evicts_the_oldest_entries():
    with FeatureCache() as cache:
        cache.set_limit(2_000_000)
    with FeatureCache() as cache:
        for index in range(60):
            cache.update({str(index): build_features(index, 25_000)})
        assert cache.get_usage()["bytes"] <= cache.get_usage()["limit"] == 2_000_000
        assert cache.get("0") is None
        assert cache.get("59")["embedding"][0] == 59


def test_a_corrupt_entry_is_a_miss(empty_cache):
    with FeatureCache() as cache:
        cache.update({"a": build_features(1, 25_000)})
        next(empty_cache.rglob("*.val")).write_bytes(b"truncated")
        assert cache.get("a") is None


def test_concurrent_writers_share_a_new_cache():
    def write_entries(writer_index):
        with FeatureCache() as cache:
            for index in range(30):
                features = build_features(index)
                cache.update({f"{writer_index}-{index}": features, "shared": features})

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_entries, range(4)))
    with FeatureCache() as cache:
        assert cache.get_usage()["entries"] == 121
        assert cache.get_usage()["limit"] == 10e9


def test_opening_waits_for_a_lock_that_diskcache_does_not_retry(empty_cache, monkeypatch):
    drop_tag_index = diskcache.Cache.drop_tag_index

    def drop_index_while_locked(store):
        monkeypatch.setattr(diskcache.Cache, "drop_tag_index", drop_tag_index)
        with closing(sqlite3.connect(empty_cache / "features/cache.db")) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            drop_tag_index(store)

    monkeypatch.setattr(diskcache.Cache, "drop_tag_index", drop_index_while_locked)
    with FeatureCache() as cache:
        assert cache.get_usage()["entries"] == 0


def test_extraction_continues_if_the_cache_is_unusable(empty_cache):
    (empty_cache / "features").write_text("a file where the directory should be")
    with pytest.warns(RplWarning, match="feature cache cannot be used"):
        assert len(embed(synthesize_voice(), sample_rate=RATE, encoder="logmel", cache=True)) == 1


def test_a_disabled_cache_writes_nothing(tmp_path, empty_cache):
    embed(save_audio(tmp_path / "a.wav", synthesize_voice()), encoder="logmel", cache=False)
    assert not list(empty_cache.iterdir())
    assert list(tmp_path.iterdir()) == [tmp_path / "a.wav"]


def test_audio_in_memory_is_cached_only_on_request(tmp_path, empty_cache):
    clips = {
        name: [synthesize_voice(index), synthesize_voice(index, 1)]
        for index, name in enumerate(["ann", "bo", "cy"])
    }
    enroll(clips, sample_rate=RATE, encoder="logmel", seeds=1)
    assert not list(empty_cache.iterdir())
    path = save_audio(tmp_path / "a.wav", synthesize_voice(1))
    embed([synthesize_voice(), path], sample_rate=RATE, encoder="logmel")
    embed(synthesize_voice(2), sample_rate=RATE, encoder="logmel", cache=True)
    with FeatureCache() as cache:
        assert cache.get_usage()["entries"] == 2


@pytest.mark.parametrize("size", [500, 25_000], ids=["in the database", "in a file"])
def test_an_entry_with_zeroed_bytes_is_a_miss(empty_cache, size):
    with FeatureCache() as cache:
        cache.update({"a": build_features(1, size)})
    stored_bytes = np.ones(128, np.float32).tobytes()
    (path,) = (path for path in empty_cache.rglob("*.*") if stored_bytes in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(stored_bytes, bytes(512), 1))
    with FeatureCache() as cache:
        assert cache.get("a") is None


@pytest.mark.parametrize("offset", [0, 100, 4096, 8192, 16_384])
def test_a_corrupt_database_is_recreated(empty_cache, offset):
    with FeatureCache() as cache:
        cache.update({"a": build_features(1, 25_000)})
    with (empty_cache / "features/cache.db").open("rb+") as file:
        file.seek(offset)
        file.write(b"\xff" * 8192)
    with FeatureCache() as cache:
        cache.clear()
        assert not list(empty_cache.rglob("*.val"))
        cache.update({"b": build_features(2)})
        assert cache.get("a") is None
        assert cache.get("b")["embedding"][0] == 2


def test_the_database_has_no_write_ahead_log(empty_cache):
    diskcache.Cache(empty_cache / "features").close()
    with FeatureCache() as cache:
        cache.update({"a": build_features(1)})
        assert not list(empty_cache.rglob("*-wal"))
        assert not list(empty_cache.rglob("*-shm"))
