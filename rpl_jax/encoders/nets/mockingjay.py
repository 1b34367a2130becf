"""Mockingjay (Liu et al., 2020), for the checkpoints of s3prl."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from rpl_jax.core.pytrees import static_field
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.encoders.hidden_states import resolve_layers
from rpl_jax.encoders.nets.features import LogMel
from rpl_jax.encoders.nets.layers import Conv, LayerNorm, load_transformer_layers
from rpl_jax.encoders.packing import Chunk, Layout, Network, NumpyOrJaxArray
from rpl_jax.encoders.runner import Runner
from rpl_jax.encoders.weights.loader import Weights
from rpl_jax.errors import InputError
from rpl_jax.nn.attention import TransformerLayer

# The checkpoint's name for each submodule of a `TransformerLayer`.
CHECKPOINT_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
# The settings that are implemented for one value only.
SUPPORTED_VALUES = {
    "hidden_act": "gelu",
    "share_layer": False,
    "pre_layer_norm": False,
    "feat_type": "mel",
    "log": True,
    "delta": 0,
    "cmvn": True,
}
DEFAULT_MAX_CHUNK_FRAMES = 500


class Mockingjay(Network):
    """A Transformer over log-mel frames, which outputs the hidden states `output_layers`."""

    project: Conv
    norm: LayerNorm
    layers: list[Partial]
    output_layers: tuple[int, ...] = static_field()
    max_chunk_frames: int = static_field()
    log_mel_runner: Runner = static_field()

    @classmethod
    def from_weights(cls, weights: Weights, layers: tuple[int, ...] | None, frames: bool) -> Self:
        try:
            settings, log_mel, max_chunk_frames = _read_config(weights.saved_object)
            depth = settings["num_hidden_layers"]
            width = settings["hidden_size"]
            head_count = settings["num_attention_heads"]
            feed_forward_width = settings["intermediate_size"]
            eps = float(settings["layer_norm_eps"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            message = f"{weights.path}: not a log-mel Mockingjay checkpoint of s3prl ({error!r})"
            raise InputError(message) from error
        output_layers = resolve_layers("mockingjay", layers, depth, frames)
        weights.discard_tensors(
            *(f"{key}." for key in weights.saved_object if key != "Transformer")
        )
        input_weights = weights / "Transformer.input_representations"
        layer_weights = weights / "Transformer.encoder.layer"
        layer = TransformerLayer(width, head_count, feed_forward_width, eps=eps)
        return cls(
            project=Conv.from_weights(
                input_weights / "spec_transform", log_mel.mel_count, width, bias=True
            ),
            norm=LayerNorm.from_weights(input_weights / "LayerNorm", width, eps),
            layers=load_transformer_layers(
                layer_weights, CHECKPOINT_NAMES, max(output_layers), depth, layer
            ),
            output_layers=output_layers,
            max_chunk_frames=max_chunk_frames,
            log_mel_runner=Runner(log_mel),
        )

    @property
    def row_lengths(self) -> tuple[int, ...]:
        return tuple(math.ceil(self.max_chunk_frames / 8) * eighths for eighths in (5, 7, 9))

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        xp = waveform.__array_namespace__()
        spectrograms: Sequence[NumpyOrJaxArray]
        if isinstance(waveform, np.ndarray):
            (spectrograms,) = self.log_mel_runner([waveform])
        else:
            spectrograms = self.log_mel_runner.network.encode_waveform(waveform)
        # As in s3prl, the whole clip is normalized before it is split.
        x = xp.concatenate(spectrograms)[:, 0]
        x -= x.mean(axis=0, dtype=float, keepdims=True)
        x /= x.std(axis=0, dtype=float, ddof=1, keepdims=True) + 1e-10
        chunk_count = math.ceil(len(x) / self.max_chunk_frames)
        chunk_length = math.ceil(len(x) / chunk_count)
        for values in xp.split(x, np.arange(chunk_length, len(x), chunk_length)):
            yield Chunk(values, len(values))

    def __call__(
        self, x: Float[Array, "time mels"], layout: Layout
    ) -> Float[Array, "time layers width"]:
        x = self.project(x)
        position_encodings = jnp.asarray(_build_position_encodings(*x.shape))
        states = [self.norm(x + position_encodings[layout.position])]
        for index, layer in enumerate(self.layers):
            with jax.named_scope(f"layer_{index + 1}"):
                states.append(layer(states[-1], layout.build_attention_mask()))
        return jnp.stack([states[index] for index in self.output_layers], axis=1)


def _read_config(saved_object: Mapping[str, Any]) -> tuple[dict[str, Any], LogMel, int]:
    """Return the Transformer's settings, the front end, and the maximum frames per chunk."""
    is_under_config = "transformer" in saved_object.get("Config", ())
    config = saved_object["Config" if is_under_config else "Upstream_Config"]
    transformer_settings = config["transformer"]
    audio_settings = config["audio"]
    settings = transformer_settings | audio_settings["input"]
    for name, supported in SUPPORTED_VALUES.items():
        if settings.get(name, supported) != supported:
            raise ValueError(f"{name} is {settings[name]}, but must be {supported}")
    window = round(audio_settings["win_ms"] * SAMPLE_RATE / 1000)
    hop = round(audio_settings["hop_ms"] * SAMPLE_RATE / 1000)
    if audio_settings["n_freq"] != window // 2 + 1:
        raise ValueError(
            f"n_freq is {audio_settings['n_freq']}, but win_ms requires {window // 2 + 1}"
        )
    log_mel = LogMel(window, hop, audio_settings["n_mels"], audio_settings["target_level"])
    max_chunk_frames = config["task"].get("sequence_length") or DEFAULT_MAX_CHUNK_FRAMES
    return transformer_settings, log_mel, max_chunk_frames


def _build_position_encodings(length: int, width: int) -> np.ndarray:
    angles = np.outer(np.arange(length), 10_000 ** -(np.arange(0, width, 2) / width))
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, width).astype(np.float32)


def load(weights: Weights, config: None, layers: tuple[int, ...] | None, frames: bool) -> Network:
    """Return the Mockingjay network with `weights`, up to the last of `layers`."""
    return Mockingjay.from_weights(weights, layers, frames)
