"""An exported file must give the model's scores and decisions without this library."""

import json
import sys

import jax
import numpy as np
import pytest
from scipy.special import expit

import rpl_jax
from rpl_jax import InputError
from rpl_jax.recipes import Cosine, Paper, Transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*(counted as speakers|sounds like the target)")
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=20)
FRAMES = np.random.default_rng(0).normal(size=(3, 300, 2, 6)).astype(np.float32)


class HostCosine(Cosine):
    def features(self, shared, table):
        return super().features(shared, table) * np.sign(np.asarray(table.embeddings)[:, :1])


class ScaledTransformer(Transformer):
    def per_clip(self, table, rows):
        return 2 * super().per_clip(table, rows)


@pytest.fixture(scope="module")
def model():
    calibrated = rpl_jax.enroll(TARGETS, NEGATIVES, seeds=3, audit=False).calibrate(TEST)
    return calibrated.replace(margins=(0, 0.1, 0, 0, 0))


def export_and_read(model, directory, **options):
    """Return the exported function of `model`, and the arrays of its file."""
    model.export(directory / "scorer.npz", **options)
    with np.load(directory / "scorer.npz") as arrays:
        return jax.export.deserialize(bytearray(arrays["scorer"])), dict(arrays)


def enroll_frames(recipe_class):
    clips = dict(zip("abc", FRAMES, strict=True))
    return rpl_jax.enroll(clips, recipe=recipe_class(steps=2, width=8), seeds=2)


def test_the_file_gives_the_scores_names_and_probabilities(model, tmp_path):
    exported, arrays = export_and_read(model, tmp_path)
    assert exported.platforms == ("cpu", "cuda", "tpu")
    decisions = model.identify(TEST)
    for clip_count in 1, 7, 1000:
        scores = np.asarray(exported.call(TEST.embeddings[:clip_count]))
        np.testing.assert_allclose(scores, decisions.scores[:clip_count], atol=1e-5, rtol=0)
    excess = scores - arrays["thresholds"]
    names = np.where(excess.max(axis=1) > 0, arrays["speakers"][excess.argmax(axis=1)], None)
    assert names.tolist() == decisions.names
    probabilities = expit(np.polyval(arrays["log_odds"], excess.max(axis=1)))
    np.testing.assert_allclose(probabilities, decisions.probabilities, atol=1e-4)


def test_the_file_is_private_and_holds_no_source_path(model, tmp_path):
    previous_options = dict(jax.config.values)
    model.cosine_baseline().export(tmp_path / "scorer.npz")
    assert jax.config.values == previous_options
    assert b"scorer.py" not in (tmp_path / "scorer.npz").read_bytes()
    assert (tmp_path / "scorer.npz").stat().st_mode & 0o777 == 0o600


def test_frames_of_any_length_match(tmp_path):
    model = enroll_frames(Transformer)
    exported, arrays = export_and_read(model, tmp_path)
    # The first length is below the stride, and the second makes two unequal segments.
    for frames in FRAMES[:1, :3], FRAMES[:, :263]:
        np.testing.assert_allclose(exported.call(frames), model.scores(list(frames)), atol=1e-5)
    assert (arrays["thresholds"] < -1e38).all()
    with pytest.raises(InputError, match="no ONNX form"):
        model.export(tmp_path / "scorer.onnx")
    with pytest.raises(InputError, match="reads frames"):
        model.distill()


def test_a_custom_reduction_of_frames_needs_a_frame_count(tmp_path):
    model = enroll_frames(Transformer)
    recipe = ScaledTransformer(steps=2, width=8)
    scaled_model = model.replace(candidates=model.candidates.replace(recipe=recipe))
    with pytest.raises(InputError, match="frame_count="):
        scaled_model.export(tmp_path / "scorer.npz")
    exported, _ = export_and_read(scaled_model, tmp_path, frame_count=300)
    np.testing.assert_allclose(exported.call(FRAMES), 2 * model.scores(list(FRAMES)), atol=1e-5)


def test_a_refused_export_leaves_the_directory_unchanged(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    path = tmp_path / "scorer.npz"
    path.write_text("previous")
    baseline = model.cosine_baseline()
    host_model = baseline.replace(candidates=baseline.candidates.replace(recipe=HostCosine()))
    for message, call in {
        "already exists": lambda: model.export(path),
        "must end in .npz or .onnx": lambda: model.export(tmp_path / "scorer.pt"),
        "frame_count=5 has no effect": lambda: model.export(path, frame_count=5, overwrite=True),
        "must use only jax.numpy": lambda: host_model.export(path, overwrite=True),
        "onnx-export extra": lambda: baseline.export(tmp_path / "scorer.onnx"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


@pytest.mark.filterwarnings("ignore:.*too few or too alike")
@pytest.mark.parametrize("has_nnx_adapter", [False, True])
def test_onnx_runtime_gives_the_scores_and_thresholds(model, has_nnx_adapter, tmp_path):
    pytest.importorskip("jax2onnx")
    import onnxruntime
    from flax import nnx

    if has_nnx_adapter:
        adapter = rpl_jax.NNXAdapter(build=lambda width, rngs: nnx.Linear(width, 8, rngs=rngs))
        model = rpl_jax.enroll(TARGETS, recipe=Paper(adapter=adapter, epochs=1), seeds=2)
    model.export(tmp_path / "scorer.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "scorer.onnx")
    expected = model.scores(TEST)
    for clip_count in 1, 7, 1000:
        (scores,) = session.run(["scores"], {"embeddings": TEST.embeddings[:clip_count]})
        np.testing.assert_allclose(scores, expected[:clip_count], atol=1e-5, rtol=0)
    metadata = session.get_modelmeta().custom_metadata_map
    speakers, thresholds = (json.loads(metadata[name]) for name in ("speakers", "thresholds"))
    assert dict(zip(speakers, thresholds, strict=True)) == model.thresholds
