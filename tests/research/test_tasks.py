import functools
import hashlib
import runpy
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from voices import RATE, save_audio, synthesize_voice

import rpl_jax
from rpl_jax import InputError, RplWarning, as_splits, prepare_task, synthesis
from rpl_jax.cli.main import main
from rpl_jax.data.formats import downloads
from rpl_jax.research.corpus import DEMO_TABLE

SMALL_PROTOCOL = {"splits": 3, "targets": 2, "shots": 2, "encoder": "logmel"}
EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """A directory with six speakers in RAVDESS's layout and three in LibriSpeech's."""
    directory = tmp_path_factory.mktemp("corpora")
    for actor in range(1, 7):
        for take, (emotion, repeat) in enumerate([(1, 1), (1, 2), (5, 1), (5, 2)]):
            name = f"Actor_{actor:02}/03-01-{emotion:02}-01-01-{repeat:02}-{actor:02}.wav"
            save_audio(directory / "actors" / name, synthesize_voice(actor, take, 1.5))
    for reader in 11, 12, 13:
        for take in range(4):
            name = f"LibriSpeech/dev/{reader}/{take // 2}/{reader}-{take // 2}-000{take}.flac"
            save_audio(directory / "readers" / name, synthesize_voice(reader, take, 1.5))
    return directory


def load_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def test_a_task_holds_the_splits_that_are_drawn_and_is_the_same_each_time(corpora, tmp_path):
    flags = ["--splits=3", "--targets=2", "--shots=2", "--encoder=logmel", "--crop=1"]
    flags += ["--enrol-on=neutral", "--degrade=telephone", "-o", tmp_path / "shell.npz"]
    result = CliRunner().invoke(main, list(map(str, ["prepare", corpora / "actors", *flags])))
    assert "speakers: 6" in result.output
    options = SMALL_PROTOCOL | {"crop": 1, "enrol_on": "neutral", "degrade": "telephone"}
    prepare_task(corpora / "actors", tmp_path / "python.npz", **options)
    np.testing.assert_equal(
        load_arrays(tmp_path / "shell.npz"), load_arrays(tmp_path / "python.npz")
    )
    drawn_splits = as_splits(corpora / "actors", **options)
    for stored_split, split in zip(as_splits(tmp_path / "shell.npz"), drawn_splits, strict=True):
        for stored_table, drawn_table in zip(stored_split, split, strict=True):
            assert stored_table.ids.tolist() == drawn_table.ids.tolist()
            np.testing.assert_allclose(stored_table.embeddings, drawn_table.embeddings, atol=1e-4)
        assert (set(stored_split.targets.sessions), set(stored_split.test.sessions)) == (
            {"neutral"},
            {"angry"},
        )
        assert stored_split.test.bandwidths.max() < 4_500 < stored_split.negatives.bandwidths.min()
        assert stored_split.targets.bandwidths.min() > 4_500
        assert stored_split.targets.speech_seconds.max() <= 1
    with pytest.raises(InputError, match="already exists"):
        prepare_task(corpora / "actors", tmp_path / "shell.npz", **options)


def test_fractions_of_the_test_and_of_each_negative_are_degraded(corpora):
    fractions = {"degrade": "noise", "degrade_test": 0.5, "degrade_negatives": 0.25}
    for targets, negatives, test in as_splits(corpora / "actors", **SMALL_PROTOCOL, **fractions):
        unknown = test[~np.isin(test.speakers, targets.speakers)]
        for table, fraction in (targets, 0), (unknown, 0.5), (negatives, 0.25):
            assert np.mean(np.strings.endswith(table.ids, "#noise")) == fraction
        original_ids = [
            clip.partition("#")[0] for table in (targets, negatives, test) for clip in table.ids
        ]
        assert len(set(original_ids)) == len(original_ids)


def test_a_crop_is_speech_and_depends_on_the_id_and_seed_but_not_the_format(tmp_path):
    silence = np.zeros(5 * RATE, np.float32)
    samples = np.int16(32_767 * np.concatenate([silence, synthesize_voice(0, 0, 3), silence]))

    def crop_clip(name, seconds=1, **options):
        soundfile.write(tmp_path / name, samples, RATE)
        clips = rpl_jax.Clips([tmp_path / name], ids=["clip"])
        return synthesis.crop(clips, seconds, **options).audio[0].decode()

    np.testing.assert_array_equal(crop_clip("a.wav"), crop_clip("a.flac"))
    crops = [crop_clip("a.wav", seed=seed) for seed in range(5)]
    assert {len(crop) for crop in crops} == {RATE}
    assert len({crop.sum() for crop in crops}) == 5
    assert min(np.mean(crop**2) for crop in crops) > 0.001
    assert 3 * RATE <= len(crop_clip("a.wav", 60)) < 4 * RATE


def test_separate_negatives_are_all_used_unless_limited(corpora, tmp_path):
    sources = corpora / "actors", corpora / "readers"
    assert {len(split.negatives) for split in as_splits(*sources, **SMALL_PROTOCOL)} == {12}
    prepare_task(
        sources[0],
        tmp_path / "a.npz",
        sources[1],
        negative_speakers=2,
        negative_clips=3,
        **SMALL_PROTOCOL,
    )
    splits = as_splits(tmp_path / "a.npz")
    for _, negatives, test in splits:
        assert np.unique(negatives.speakers, return_counts=True)[1].tolist() == [3, 3]
        assert set(negatives.speakers) < {"11", "12", "13"}
        assert len(set(test.speakers)) == 6
    assert len({tuple(split.negatives.ids) for split in splits}) == 3
    prepare_task(sources[0], tmp_path / "b.npz", sources[1], negative_speakers=0, **SMALL_PROTOCOL)
    assert as_splits(tmp_path / "b.npz")[0].negatives is None


def test_a_directory_gets_the_audio_of_the_first_split(corpora, tmp_path):
    options = {"targets": 2, "shots": 2, "crop": 0.5}
    prepare_task(corpora / "actors", tmp_path / "audio", **options)
    (split,) = as_splits(corpora / "actors", splits=1, encoder="logmel", **options)
    for name, table in zip(("enroll", "negatives", "test"), split, strict=True):
        written = rpl_jax.read_corpus(tmp_path / "audio" / name)
        assert sorted(written.ids) == sorted(table.ids)
        assert {audio.estimate_seconds() for audio in written.audio} == {0.5}
    with pytest.raises(InputError, match="only to a new or empty"):
        prepare_task(corpora / "actors", tmp_path / "audio", overwrite=True, **options)
    with pytest.raises(InputError, match="a directory holds one split"):
        prepare_task(corpora / "actors", tmp_path / "more", splits=2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 1}, "holds embeddings, but audio is needed"),
        ({"degrade": "noise"}, "holds embeddings, but audio is needed"),
        ({"degrade": "rain"}, "'rain'; choose from .*telephone"),
        ({"degrade_test": 0.5}, "needs a kind to degrade with"),
        ({"degrade": "noise", "degrade_negatives": 2}, "a fraction from 0 to 1"),
    ],
)
def test_conditions_that_cannot_be_met(options, message):
    with pytest.raises(InputError, match=message):
        as_splits("demo", **options)


def test_duplicate_stray_and_corrupt_files_do_not_change_the_task(corpora, tmp_path):
    directory = shutil.copytree(corpora / "actors", tmp_path / "irregular")
    shutil.copytree(corpora / "actors", directory / "audio_speech_actors_01-24")
    save_audio(directory / "sample.wav", synthesize_voice())
    (directory / "Actor_01/03-01-03-01-01-01-01.wav").write_text("corrupt")
    options = SMALL_PROTOCOL | {"crop": 1, "degrade": "noise"}
    with pytest.warns(RplWarning) as caught:
        prepare_task(directory, tmp_path / "irregular.npz", skip_bad=True, **options)
    assert "as are 24 more" in str(caught[0].message)
    assert "03-01-03" in str(caught[1].message)
    prepare_task(corpora / "actors", tmp_path / "regular.npz", **options)
    np.testing.assert_equal(
        load_arrays(tmp_path / "irregular.npz"), load_arrays(tmp_path / "regular.npz")
    )


def test_a_speaker_added_to_a_corpus_is_kept(corpora, tmp_path):
    directory = shutil.copytree(corpora / "actors", tmp_path / "more")
    save_audio(directory / "ann/0.wav", synthesize_voice())
    assert {"ann", "Actor_01"} < set(rpl_jax.read_corpus(tmp_path / "more").speakers)


@pytest.fixture
def served_directory(corpora, tmp_path, monkeypatch):
    """A server on the loopback interface, in place of both publishers."""
    root_directory = tmp_path / "served"
    handler = functools.partial(SimpleHTTPRequestHandler, directory=root_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, corpus_name, archive_format, digest in [
            ("ravdess", "actors", "zip", "md5"),
            ("librispeech-dev-other", "readers", "gztar", "sha256"),
        ]:
            file = Path(
                shutil.make_archive(
                    root_directory / corpus_name, archive_format, corpora / corpus_name
                )
            )
            checksum = f"{digest}:{hashlib.new(digest, file.read_bytes()).hexdigest()}"
            url = f"http://127.0.0.1:{server.server_port}/{file.name}"
            monkeypatch.setitem(downloads.ARCHIVES, name, downloads.Archive(url, checksum))
        monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
        monkeypatch.setenv("RPL_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield root_directory
        server.shutdown()


def test_a_corpus_downloads_once_and_gives_the_same_task_as_a_local_copy(served_directory, corpora):
    prepare_task("ravdess", "downloaded.npz", "librispeech-dev-other", **SMALL_PROTOCOL)
    prepare_task(corpora / "actors", "local.npz", corpora / "readers", **SMALL_PROTOCOL)
    np.testing.assert_equal(load_arrays("downloaded.npz"), load_arrays("local.npz"))
    shutil.rmtree(served_directory)
    assert len(rpl_jax.read_corpus("ravdess")) == 24
    assert not list(Path("cache").rglob("*.zip"))


def test_a_modified_archive_is_rejected_and_a_local_directory_takes_precedence(
    served_directory, corpora
):
    with (served_directory / "actors.zip").open("ab") as file:
        file.write(b"!")
    with pytest.raises(
        InputError, match=r"cannot download ravdess .*wrong checksum.*its directory"
    ):
        rpl_jax.read_corpus("ravdess")
    assert not list(Path("cache").rglob("*.zip"))
    assert not Path("cache/corpora/ravdess").exists()
    Path("ravdess").symlink_to(corpora / "actors")
    assert len(rpl_jax.read_corpus("ravdess")) == 24


def test_the_demo_table_is_small_credited_and_has_disjoint_roles():
    table = load_arrays(DEMO_TABLE)
    assert DEMO_TABLE.stat().st_size < 1e6
    assert "CC BY 4.0" in str(table["credit"])
    assert rpl_jax.as_table(DEMO_TABLE).encoder.weights is None
    for targets, negatives, test in rpl_jax.demo_splits():
        assert set(negatives.speakers).isdisjoint([*targets.speakers, *test.speakers])
        assert set(targets.sessions).isdisjoint(test.sessions)
        assert 0.4 < np.strings.endswith(test.ids, "#telephone").mean() < 0.6


def test_the_manuals_commands_resume_and_its_tables_are_checked(tmp_path):
    def run_reproduce(figure, *flags):
        commands = "rpl prepare demo --splits 2 -o a.npz\nrpl compare a.npz \\\n  --recipe cosine"
        table = f"| Method | EER |\n|---|---|\n| cosine | {figure} |"
        (tmp_path / "page.md").write_text(f"```shell\n{commands}\n```\n\n{table}\n")
        command = runpy.run_path(str(EXPERIMENTS / "reproduce.py"))["main"]
        return CliRunner().invoke(command, [str(tmp_path), str(tmp_path / "page.md"), *flags])

    eer = 100 * rpl_jax.sweep(as_splits("demo", splits=2), "cosine").summary()[0]["eer"]
    matching = run_reproduce(f"{eer:.2f}")
    differing = run_reproduce(f"{eer + 0.01:.2f}")
    assert (matching.exit_code, matching.stderr.count("$ rpl")) == (0, 2)
    assert "matches" in matching.stdout
    assert (differing.exit_code, differing.stderr) == (1, "")
    assert "DIFFERS" in differing.stdout
    assert "not checked" in run_reproduce(0.1, "--skip=compare").stdout
