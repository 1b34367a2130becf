"""Comparisons with the stored outputs of the authors' implementations."""

import json

import numpy as np
import pytest
import soundfile
from standins import compute_relative_error, save_torch

from rpl_jax import load_encoder
from rpl_jax.encoders.nets.features import compute_kaldi_fbank, split_into_hops
from rpl_jax.encoders.packing import Layout

# The stored outputs of Mockingjay have every 37th frame, as (layers, time, width).
FRAME_STEP = 37


@pytest.fixture(scope="module")
def golden_directory(real_data):
    return real_data / "golden"


@pytest.fixture(scope="module")
def clips(golden_directory):
    return {
        name: soundfile.read(golden_directory / f"{name}.flac", dtype="float32")[0]
        for name in ("short", "medium", "long")
    }


@pytest.fixture(scope="module")
def formula_tensors(golden_directory, formula_weight):
    """A function from a network's name to the stand-in tensors that gave its stored outputs."""

    def generate_tensors(name):
        shapes = json.loads((golden_directory / f"{name}-parameters.json").read_text())
        return {key: formula_weight(key, tuple(shape)) for key, shape in shapes.items()}

    return generate_tensors


@pytest.fixture(scope="module")
def mockingjay_config(golden_directory):
    return json.loads((golden_directory / "mockingjay-config.json").read_text())


def subsample_frames(frames):
    return frames[::FRAME_STEP].swapaxes(0, 1)


def test_kaldi_fbank(golden_directory, clips):
    expected = np.load(golden_directory / "kaldi-fbank.npz")
    for name in ("short", "medium"):
        (chunk,) = split_into_hops(clips[name])
        positions = np.arange(len(chunk.values))
        layout = Layout(np.where(positions < chunk.frame_count, 0, -1), positions)
        actual = compute_kaldi_fbank(chunk.values, layout)[: chunk.frame_count]
        np.testing.assert_allclose(actual, expected[name], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "kind"), [("campplus", "trained"), ("campplus", "formula"), ("eres2netv2", "formula")]
)
def test_speaker_networks(name, kind, golden_directory, clips, formula_tensors, tmp_path, request):
    if kind == "formula":
        weights = save_torch(formula_tensors(name), tmp_path / "weights.pt")
    else:
        weights = request.getfixturevalue("campplus_weights")
    expected = np.load(golden_directory / f"{name}.npz")
    embeddings = load_encoder(name, weights=weights).embed(list(clips.values()))
    for clip_name, actual in zip(clips, embeddings, strict=True):
        assert compute_relative_error(actual, expected[f"{kind}_{clip_name}"]) < 1e-4


def test_mockingjay(golden_directory, clips, formula_tensors, mockingjay_config, tmp_path):
    checkpoint = {
        "Config": {"runner": {}},
        "Upstream_Config": mockingjay_config,
        "Transformer": formula_tensors("mockingjay"),
    }
    weights = save_torch(checkpoint, tmp_path / "states.ckpt")
    encoder = load_encoder("mockingjay", weights=weights, layers=range(4))
    expected = np.load(golden_directory / "mockingjay.npz")
    for clip_name, frames in zip(clips, encoder.frames(list(clips.values())), strict=True):
        assert len(frames) == expected[f"frames_{clip_name}"]
        actual = subsample_frames(frames)
        assert compute_relative_error(actual, expected[f"formula_{clip_name}"]) < 1e-4


@pytest.mark.parametrize("name", ["campplus", "eres2netv2", "mockingjay"])
def test_the_pytorch_references_match_the_authors_networks(
    name, golden_directory, clips, formula_tensors, mockingjay_config
):
    references = pytest.importorskip("parity.pytorch_encoders", reason="needs the parity extra")
    tensors = {key: references.torch.tensor(value) for key, value in formula_tensors(name).items()}
    if name == "mockingjay":
        checkpoint = {"Upstream_Config": mockingjay_config, "Transformer": tensors}
        actual = subsample_frames(references.run_mockingjay(checkpoint, clips["medium"]).numpy())
    else:
        actual = references.NETWORKS[name](tensors, clips["medium"]).numpy()
    expected = np.load(golden_directory / f"{name}.npz")["formula_medium"]
    assert compute_relative_error(actual, expected) < 1e-4
