"""Cached layers are not extracted again, and a sweep over layers equals separate sweeps."""

import json

import numpy as np
import pytest
import standins
from click.testing import CliRunner
from voices import save_audio, synthesize_voice, write_speaker_directory

import rpl_jax
from rpl_jax import InputError, embed, sweep
from rpl_jax.cli.main import main
from rpl_jax.encoders.nets.wav2vec2 import Wav2Vec2
from rpl_jax.encoders.runner import Runner

PROTOCOL = {"splits": 2, "targets": 2, "shots": 1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    return standins.write_wav2vec2_checkpoint(directory, "hubert", num_hidden_layers=3)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_speaker_directory(tmp_path_factory.mktemp("corpus"), list("abcd"))


@pytest.fixture
def extractions(tmp_path, monkeypatch):
    """The layers and the clip count of each pass of the encoder, starting from an empty cache."""
    monkeypatch.setenv("RPL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Wav2Vec2, "row_lengths", (512,))  # One program for each set of layers.
    passes = []
    run_network = Runner.__call__

    def record_pass(runner, waveforms, *arguments):
        passes.append((runner.network.output_layers, len(waveforms)))
        return run_network(runner, waveforms, *arguments)

    monkeypatch.setattr(Runner, "__call__", record_pass)
    return passes


def test_only_missing_layers_are_extracted(checkpoint, extractions, tmp_path):
    # The encoder splits this clip into chunks, which an embedding and frames pool differently.
    clip = save_audio(tmp_path / "long.wav", synthesize_voice(seconds=11))
    frame_record = rpl_jax.load_encoder(checkpoint, layers=[2, 1]).record.replace(frames=True)
    requests = [
        ({"layers": [1, 2]}, [(1, 2)]),
        ({"layers": [2]}, []),
        ({}, []),
        ({"encoder": frame_record}, []),
        ({"layers": [1, 2], "frames": True}, [(1, 2)]),
        ({"layers": [2], "frames": True}, []),
        ({"layers": [3, 2]}, [(3,)]),
        ({"layers": [3, 2], "frames": True}, [(3,)]),
        ({"layers": [1, 3]}, []),
    ]
    all_frames = embed(clip, encoder=checkpoint, layers=[1, 2, 3], frames=True, cache=False)
    encoder = rpl_jax.load_encoder(checkpoint, layers=[1, 2, 3])
    chunk_length = next(encoder.params().split_waveform(synthesize_voice(seconds=11))).frame_count
    for options, expected_passes in requests:
        extractions.clear()
        table = embed(clip, **{"encoder": checkpoint} | options)
        assert [layers for layers, _ in extractions] == expected_passes, options
        frames = all_frames.frames[0][:, np.subtract(table.encoder.layers or [1], 1)]
        chunks = [frames] if table.encoder.frames else np.split(frames, [chunk_length])
        expected = rpl_jax.as_table(chunks, frames=True).embeddings.mean(axis=0)
        np.testing.assert_allclose(table.embeddings[0], expected, atol=1e-5)
        if table.frames:
            np.testing.assert_allclose(table.frames[0], frames, atol=1e-5)


def test_a_sweep_extracts_its_missing_layers_in_one_pass(checkpoint, corpus, extractions):
    splits = rpl_jax.as_splits(corpus, encoder=checkpoint, **PROTOCOL)
    sweep(splits, "cosine", {"layers": [1, 2, 3]})
    assert extractions == [((1,), 8), ((2, 3), 8)]
    results = sweep(splits, "cosine", {"layers": [3, [2, 3]]})
    assert len(extractions) == 2
    assert [row["layers"] for row in results.rows] == ["3", "3", "[2, 3]", "[2, 3]"]
    assert results.against(layers=[2, 3]).summary()[0]["eer_difference"] is not None
    separate = rpl_jax.as_splits(corpus, encoder=checkpoint, layers=[2, 3], cache=False, **PROTOCOL)
    expected = sweep(separate, "cosine").outcomes["cosine"].scores
    np.testing.assert_allclose(
        results.outcomes["cosine, layers=[2, 3]"].scores, expected, atol=1e-5
    )
    assert not np.allclose(results.outcomes["cosine, layers=3"].scores, expected, atol=1e-5)


def test_compare_sweeps_the_layers_of_audio_or_frames(checkpoint, corpus, extractions, tmp_path):
    def compare_layers(*arguments):
        flags = "--recipe cosine --splits 2 --targets 2 --shots 1 --vary layers=1,2-3 --json"
        result = CliRunner().invoke(main, ["compare", *map(str, arguments), *flags.split()])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    summary = compare_layers(corpus, "--encoder", checkpoint)
    assert extractions == [((1, 2, 3), 8)]
    assert [row["layers"] for row in summary] == ["1", "[2, 3]"]
    frames = embed(corpus, encoder=checkpoint, layers=[1, 2, 3], frames=True)
    rpl_jax.write_table(frames, tmp_path / "frames.npz")
    for row, expected_row in zip(compare_layers(tmp_path / "frames.npz"), summary, strict=True):
        assert row == pytest.approx(expected_row, abs=1e-3)


def test_compare_rejects_an_encoder_without_layers_before_loading_it(corpus, monkeypatch):
    monkeypatch.delattr("rpl_jax.encoders.extraction.load_recorded_encoder")
    flags = "--targets 2 --shots 1 --vary layers=1"
    result = CliRunner().invoke(main, ["compare", str(corpus), *flags.split()])
    assert "campplus outputs one embedding per clip" in result.stderr


@pytest.mark.parametrize(
    ("layers", "message"),
    [(1, "has no frames to take layers"), ([], "must be an integer"), (-1, "at least 0")],
)
def test_layers_that_cannot_be_extracted_are_rejected(layers, message):
    with pytest.raises(InputError, match=message):
        sweep([rpl_jax.simulated_speakers()], "cosine", {"layers": [layers]})
