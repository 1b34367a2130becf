import tracemalloc

import numpy as np
import pytest
import soundfile
from voices import synthesize_voice, write_speaker_directory

from rpl_jax import as_table


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RPL_CACHE_DIR", str(tmp_path / "cache"))
    write_speaker_directory(tmp_path / "clips")


def test_embed_then_convert(rpl):
    assert "clips: 4, speakers: 2" in rpl("embed clips --encoder logmel -o t.npz").stdout
    rpl("embed t.npz -o t.ark")
    table = as_table("t.npz")
    assert table.encoder["name"] == "logmel"
    assert np.array_equal(table.embeddings, as_table("t.scp").embeddings)
    assert "already exists" in rpl("embed clips --encoder logmel -o t.npz", status=1).stderr


def test_embed_stores_frames(rpl):
    rpl("embed clips --encoder logmel --frames --layers 0 -o t.npz")
    assert as_table("t.npz").frames[0].shape == (101, 1, 80)
    assert "list of layers" in rpl("embed clips --layers 3-1 -o u.npz", status=2).stderr
    assert "only to .npz" in rpl("embed clips --frames -o u.ark", status=1).stderr


def test_an_unreadable_clip_gives_a_one_line_error_and_no_output(rpl, tmp_path):
    (tmp_path / "clips/bo/bad.wav").touch()
    (line,) = rpl("embed clips --encoder logmel -o t.npz", status=1).stderr.splitlines()
    assert "bad.wav" in line
    assert not (tmp_path / "t.npz").exists()
    assert "bad.wav" in rpl("embed clips --encoder logmel -o t.npz --skip-bad").stderr
    assert len(as_table("t.npz")) == 4


def test_cache_command_shows_limits_and_clears(rpl, tmp_path):
    rpl("embed clips --encoder logmel -o t.npz")
    assert rpl("cache").stdout.startswith(f"{tmp_path}/cache/features\n4 entries")
    assert "of 2 GB" in rpl("cache --limit 2").stdout
    assert "\n0 entries" in rpl("cache --clear").stdout


def test_peak_memory_is_below_the_decoded_size_of_a_long_recording(rpl):
    stereo_block = np.stack([synthesize_voice(seconds=3)] * 2, axis=1)
    block_count = 600
    with soundfile.SoundFile("long.wav", "w", 48_000, 2) as file:
        for _ in range(block_count):
            file.write(stereo_block)
    rpl("embed clips --encoder logmel -o warm-up.npz")
    tracemalloc.start()
    try:
        rpl("embed long.wav --encoder logmel -o t.npz")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 0.7 * block_count * stereo_block.nbytes
