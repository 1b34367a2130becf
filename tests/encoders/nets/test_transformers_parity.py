"""Comparisons with the PyTorch models of `transformers`."""

import pytest
import soundfile
import standins
from standins import compute_relative_error

from rpl_jax import InputError, load_encoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

NORM_LAYOUTS = {
    "base": {},
    "large": {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
}
# The longest clip exceeds both the exact buckets and the maximum distance of the relative bias.
CLIPS = standins.generate_waveforms(0.5, 1.0199, 2.9)


def save_model(directory, architecture, normalize, **settings):
    """Save a tiny random model in `directory`, and return it with its feature extractor."""
    model_class = getattr(transformers, architecture)
    sizes = {"num_hidden_layers": 2, "num_buckets": 32, "max_bucket_distance": 100}
    config = model_class.config_class(**(standins.TINY_WAV2VEC2 | sizes | settings))
    torch.manual_seed(0)
    model = model_class(config).eval()
    # The initial norms, biases and gates are constants, which would hide a swap among them.
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(directory)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize)
    extractor.save_pretrained(directory)
    return model, extractor


def run_reference(model, extractor, clip):
    inputs = extractor(clip, sampling_rate=16000, return_tensors="pt").input_values
    with torch.inference_mode():
        return model(inputs, output_hidden_states=True)


def assert_same_states(encoder, model, extractor, clips):
    for clip, frames in zip(clips, encoder.frames(clips), strict=True):
        output = run_reference(model.base_model, extractor, clip)
        for layer_index, expected in enumerate(output.hidden_states):
            # In the trained model's last layer, PyTorch is itself 8e-5 from its float64 result.
            tolerance = 2e-4 if layer_index == 12 else 1e-4
            assert compute_relative_error(frames[:, layer_index], expected[0].numpy()) < tolerance


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("HubertModel", NORM_LAYOUTS["base"]),
        ("HubertModel", NORM_LAYOUTS["large"]),
        ("WavLMModel", NORM_LAYOUTS["base"]),
        ("WavLMModel", NORM_LAYOUTS["large"]),
        ("Wav2Vec2ForPreTraining", {"conv_bias": True, "num_conv_pos_embeddings": 19}),
        ("HubertForCTC", {"feat_proj_layer_norm": False, "conv_pos_batch_norm": True}),
    ],
)
def test_hidden_states(architecture, settings, tmp_path):
    model, extractor = save_model(tmp_path, architecture, normalize=bool(settings), **settings)
    assert_same_states(load_encoder(tmp_path, layers=range(3)), model, extractor, CLIPS)


@pytest.mark.parametrize("use_weighted_layer_sum", [True, False])
@pytest.mark.parametrize("layout", NORM_LAYOUTS)
def test_xvector(layout, use_weighted_layer_sum, tmp_path):
    settings = NORM_LAYOUTS[layout] | {"use_weighted_layer_sum": use_weighted_layer_sum}
    model, extractor = save_model(tmp_path, "WavLMForXVector", normalize=False, **settings)
    # Microsoft publishes these models in PyTorch's format.
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for clip, actual in zip(CLIPS, load_encoder(tmp_path).embed(CLIPS), strict=True):
        expected = run_reference(model, extractor, clip).embeddings[0].numpy()
        # The bound is tight because the last layer's bias dominates so small a model's output.
        assert compute_relative_error(actual, expected) < 2e-6


def test_trained_wav2vec2(real_data):
    name = "facebook/wav2vec2-base-960h"
    try:
        encoder = load_encoder(name, layers=range(13))
    except InputError as error:
        pytest.skip(str(error))
    paths = [real_data / "golden" / f"{clip_name}.flac" for clip_name in ("short", "medium")]
    clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
    model = transformers.Wav2Vec2Model.from_pretrained(name).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    assert_same_states(encoder, model, extractor, clips)
