"""Extraction returns the features of its current inputs, and recomputes nothing unchanged."""

import json
import pickle

import numpy as np
import pytest
import standins
from standins import compute_spectrum
from voices import RATE, save_audio, synthesize_voice, write_speaker_directory

import rpl_jax
from rpl_jax import InputError, embed, load_encoder, register_encoder
from rpl_jax.encoders.extraction import Extractor
from rpl_jax.encoders.weights.checkpoints import Checkpoint

pytestmark = pytest.mark.usefixtures("empty_cache", "restored_registry")


@pytest.fixture
def encoded_keys(monkeypatch):
    """The cache keys of the clips that an encoder has run on."""
    keys = []
    encode_clips = Extractor._encode_clips

    def record_keys(extractor, decoded, layer_cache):
        keys.extend(decoded)
        return encode_clips(extractor, decoded, layer_cache)

    monkeypatch.setattr(Extractor, "_encode_clips", record_keys)
    return keys


def test_extraction_after_any_single_change_equals_uncached_extraction(tmp_path, encoded_keys):
    rng = np.random.default_rng(0)
    clip = save_audio(tmp_path / "clip.wav", synthesize_voice())
    directory = standins.write_wav2vec2_checkpoint(tmp_path / "model")
    options = {"encoder": directory}

    def replace_weights():
        source = standins.write_wav2vec2_checkpoint(tmp_path / "other", seed=rng.integers(1, 100))
        (source / "model.safetensors").replace(directory / "model.safetensors")

    def edit_config():
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 0.1}))

    def add_preprocessor_config():
        (directory / "preprocessor_config.json").write_text('{"do_normalize": false}')

    changes = {
        "data": lambda: save_audio(clip, synthesize_voice(rng.integers(1, 100))),
        "weights file": replace_weights,
        "config": edit_config,
        "preprocessor": add_preprocessor_config,
        "setting": lambda: options.update(prepare=False),
        "layers": lambda: options.update(layers=[0]),
        "precision": lambda: options.update(precision="bfloat16"),
    }
    previous = embed(clip, **options).embeddings
    for name in rng.permutation(list(changes)):
        changes[name]()
        current = embed(clip, **options).embeddings
        assert not np.array_equal(current, previous), name
        np.testing.assert_array_equal(current, embed(clip, **options, cache=False).embeddings)
        encoded_keys.clear()
        np.testing.assert_array_equal(embed(clip, **options).embeddings, current)
        assert not encoded_keys, name
        previous = current


@pytest.mark.parametrize("encoder", ["custom", "custom+logmel"])
def test_an_edit_that_the_probe_does_not_detect_gives_new_features(tmp_path, encoder):
    clip = save_audio(tmp_path / "clip.wav", synthesize_voice(seconds=3))
    gain = 1

    def build_function(sign):
        # The probe's signals last 2 s at most, so they are never scaled.
        return lambda x: compute_spectrum(x) * (sign * gain if len(x) > 2 * RATE else 1)

    def embed_clip():
        return embed(clip, encoder=encoder).embeddings[:, :128]

    register_encoder("custom", build_function(1))
    original = embed_clip()
    register_encoder("custom", build_function(-1))
    np.testing.assert_array_equal(embed_clip(), -original)
    gain = -1
    np.testing.assert_array_equal(embed_clip(), original)
    with pytest.raises(InputError, match=r"cache=True.*pass a version"):
        embed(clip, encoder=encoder, cache=True)


def test_a_function_is_cached_until_its_version_changes(tmp_path, encoded_keys):
    clip = save_audio(tmp_path / "clip.wav", synthesize_voice())
    tables = []
    for version, expected_count in [("1", 1), ("1", 1), ("2", 2)]:
        register_encoder("custom", compute_spectrum, version=version)
        tables.append(embed(clip, encoder="custom"))
        assert len(encoded_keys) == expected_count
    with pytest.raises(InputError, match=r"now has version=2, but .* version=1"):
        embed(clip, encoder=dict(tables[0].encoder))


def test_two_models_keep_separate_lambda_encoders(tmp_path):
    directory = write_speaker_directory(tmp_path / "clips")
    encoders = [lambda x: compute_spectrum(x), lambda x: compute_spectrum(x)[::-1] ** 3]
    models = [rpl_jax.enroll(directory, encoder=encoder, recipe="cosine") for encoder in encoders]
    for model in models:
        np.testing.assert_allclose(model.scores(directory), model.scores(model.enrolment.targets))
    assert pickle.loads(pickle.dumps(models[1])).scores(directory).shape == (4, 2)


def test_the_identity_of_an_onnx_model_includes_its_external_weights(tmp_path):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    path = tmp_path / "model.onnx"
    graph_text = """<ir_version: 8, opset_import: ["": 13]>
        peaks (float[N, T, 80] x) => (float[N, 8] y)
        { peaks = ReduceMax<axes = [1], keepdims = 0>(x)  y = MatMul(peaks, weights) }"""
    model = onnx.parser.parse_model(graph_text)
    weights = np.ones((80, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")
    clip = save_audio(tmp_path / "clip.wav", synthesize_voice())
    legacy_record = {"name": str(path), "sha256": Checkpoint.from_files([path]).sha256}

    before = embed(clip, encoder=path)
    (2 * weights).tofile(tmp_path / "model.onnx.data")
    for encoder in (path, legacy_record):
        np.testing.assert_allclose(embed(clip, encoder=encoder).embeddings, 2 * before.embeddings)
    with pytest.raises(InputError, match="not the expected weights"):
        embed(clip, encoder=before.encoder)


def test_preprocessor_settings_must_be_fetched_or_confirmed_absent(hub_repository):
    commit = "a" * 40
    snapshot = standins.write_wav2vec2_checkpoint(hub_repository / "snapshots" / commit)
    (hub_repository / "refs/main").write_text(commit)
    with pytest.raises(InputError, match=r"cannot download some/model.*preprocessor_config"):
        load_encoder("some/model")
    (snapshot / "preprocessor_config.json").write_text('{"do_normalize": false}')
    record = load_encoder("some/model").record
    (snapshot / "preprocessor_config.json").write_text('{"do_normalize": true}')
    assert not load_encoder("some/model").record.matches(record)
    with pytest.raises(InputError, match=r"now has do_normalize=true.*do_normalize=false"):
        load_encoder(**record)
