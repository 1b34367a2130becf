"""wav2vec 2.0, HuBERT and WavLM, which share one architecture, for Hugging Face checkpoints."""

from collections.abc import Iterator
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from rpl_jax.core.pytrees import PyTreeNode, static_field
from rpl_jax.encoders.hidden_states import resolve_layers
from rpl_jax.encoders.nets.layers import Conv, LayerNorm, apply_relu, load_transformer_layers
from rpl_jax.encoders.nets.wav2vec2_convolutions import PositionalConv, WaveformStack
from rpl_jax.encoders.packing import Chunk, Layout, Network, NumpyOrJaxArray
from rpl_jax.encoders.weights.loader import Weights
from rpl_jax.encoders.weights.wav2vec2_config import Wav2Vec2Config
from rpl_jax.nn.attention import TransformerLayer

ROW_LENGTHS = (320, 416, 512)
# The checkpoint's name for each submodule of a `TransformerLayer`.
CHECKPOINT_NAMES = {
    "query": "attention.q_proj",
    "key": "attention.k_proj",
    "value": "attention.v_proj",
    "output": "attention.out_proj",
    "attention_norm": "layer_norm",
    "expand": "feed_forward.intermediate_dense",
    "contract": "feed_forward.output_dense",
    "feed_forward_norm": "final_layer_norm",
}
BACKBONE_PREFIXES = ("feature_extractor.", "feature_projection.", "encoder.")


class GatedBias(PyTreeNode):
    """WavLM's gate, by which each query scales the relative position bias."""

    project: Conv
    constant: Array

    @classmethod
    def from_weights(cls, weights: Weights, width: int, head_count: int) -> Self:
        head_width = width // head_count
        project = Conv.from_weights(weights / "gru_rel_pos_linear", head_width, 8, bias=True)
        constant = weights.pop_tensor("gru_rel_pos_const", 1, head_count, 1, 1)[0]
        return cls(project, jax.device_put(constant))

    def __call__(
        self, bias: Float[Array, "heads time time"], x: Float[Array, "time width"]
    ) -> Float[Array, "heads time time"]:
        head_count, frame_count, _ = bias.shape
        projected = self.project(x.reshape(frame_count, head_count, -1))
        logits = projected.reshape(frame_count, head_count, 2, 4).sum(axis=-1)
        outer_gate, inner_gate = jnp.split(jax.nn.sigmoid(logits).swapaxes(0, 1), 2, axis=-1)
        return (outer_gate * (inner_gate * self.constant - 1) + 2) * bias


def compute_relative_buckets(
    frame_count: int, bucket_count: int, max_distance: int
) -> Int[Array, "time time"]:
    """Return the bucket of each key's offset from each query.

    Each small distance has its own bucket. Larger ones share logarithmically spaced buckets, up to
    `max_distance`.
    """
    offsets = np.arange(1 - frame_count, frame_count)
    distances = abs(offsets)
    buckets_per_side = bucket_count // 2
    exact_count = bucket_count // 4
    log_distances = np.log(np.maximum(distances, exact_count) / exact_count)
    fractions = log_distances / np.log(max_distance / exact_count)
    log_buckets = exact_count + (fractions * (buckets_per_side - exact_count)).astype(int)
    log_buckets = np.minimum(log_buckets, buckets_per_side - 1)
    distance_buckets = np.where(distances < exact_count, distances, log_buckets)
    offset_buckets = jnp.asarray((offsets > 0) * buckets_per_side + distance_buckets)
    pair_offsets = jnp.arange(frame_count)[None] - jnp.arange(frame_count)[:, None]
    return offset_buckets[pair_offsets + frame_count - 1]


class Wav2Vec2(Network):
    """The backbone, which outputs the hidden states `output_layers`, indexed as in transformers."""

    row_lengths = ROW_LENGTHS

    stack: WaveformStack
    stack_norm: LayerNorm | None
    project: Conv
    positional: PositionalConv
    norm: LayerNorm
    position_bias: Array | None
    gates: list[GatedBias]
    layers: list[Partial]
    config: Wav2Vec2Config = static_field()
    output_layers: tuple[int, ...] = static_field()

    @classmethod
    def from_weights(
        cls, weights: Weights, config: Wav2Vec2Config, output_layers: tuple[int, ...]
    ) -> Self:
        if weights.has_prefix(f"{config.model_type}."):
            weights /= config.model_type
        weights.retain_tensors(*BACKBONE_PREFIXES)
        layer_weights = weights / "encoder.layers"
        projection = weights / "feature_projection"
        width = config.hidden_size
        stack_width = config.conv_dim[-1]
        head_count = config.num_attention_heads
        eps = config.layer_norm_eps
        layer_count = max(output_layers)

        position_bias = None
        gates = []
        if config.model_type == "wavlm":
            bias_table = layer_weights.pop_tensor(
                "0.attention.rel_attn_embed.weight", config.num_buckets, head_count
            )
            position_bias = jax.device_put(bias_table.T.copy())
            gates = [
                GatedBias.from_weights(layer_weights / index / "attention", width, head_count)
                for index in range(layer_count)
            ]
        stack = WaveformStack.from_weights(weights / "feature_extractor.conv_layers", config)
        stack_norm = None
        if config.feat_proj_layer_norm or config.model_type != "hubert":
            stack_norm = LayerNorm.from_weights(projection / "layer_norm", stack_width, eps)
        layer = TransformerLayer(
            width, head_count, config.intermediate_size, config.do_stable_layer_norm, eps
        )
        return cls(
            stack=stack,
            stack_norm=stack_norm,
            project=Conv.from_weights(projection / "projection", stack_width, width, bias=True),
            positional=PositionalConv.from_weights(weights / "encoder.pos_conv_embed", config),
            norm=LayerNorm.from_weights(weights / "encoder.layer_norm", width, eps),
            position_bias=position_bias,
            gates=gates,
            layers=load_transformer_layers(
                layer_weights, CHECKPOINT_NAMES, layer_count, config.num_hidden_layers, layer
            ),
            config=config,
            output_layers=output_layers,
        )

    @property
    def gap(self) -> int:
        return self.stack.gap

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        return self.stack.split_waveform(waveform)

    def __call__(self, x: Array, layout: Layout) -> Float[Array, "time layers width"]:
        config = self.config
        with jax.named_scope("features"):
            x = self.stack(x, layout)
        if self.stack_norm:
            x = self.stack_norm(x)
        x = self.project(x)
        with jax.named_scope("positional_convolution"):
            x += self.positional(x, layout)
        states = [x if config.do_stable_layer_norm else self.norm(x)]
        if self.gates:
            buckets = compute_relative_buckets(
                len(x), config.num_buckets, config.max_bucket_distance
            )
            position_bias = jnp.asarray(self.position_bias)[:, buckets]
        for index, layer in enumerate(self.layers):
            bias = partial(self.gates[index], position_bias) if self.gates else None
            with jax.named_scope(f"layer_{index + 1}"):
                states.append(layer(states[-1], layout.build_attention_mask(), bias=bias))
        return jnp.stack([states[index] for index in self.output_layers], axis=1)


class XVector(Network):
    """A backbone that is fine-tuned for speakers, with the head that computes the embedding."""

    row_lengths = ROW_LENGTHS
    has_pooled_output = True

    layer_logits: Array
    project: Conv
    tdnn: list[Conv]
    dense: Conv
    backbone: Wav2Vec2

    @classmethod
    def from_weights(cls, weights: Weights, config: Wav2Vec2Config) -> Self:
        depth = config.num_hidden_layers
        if config.use_weighted_layer_sum:
            output_layers = tuple(range(depth + 1))
            layer_logits = jnp.asarray(weights.pop_tensor("layer_weights", depth + 1))
        else:
            output_layers = (depth,)
            layer_logits = jnp.asarray([0.0])
        widths = [config.tdnn_dim[0], *config.tdnn_dim]
        return cls(
            layer_logits=layer_logits,
            project=Conv.from_weights(
                weights / "projector", config.hidden_size, widths[0], bias=True
            ),
            tdnn=[
                Conv.from_weights(
                    weights / f"tdnn.{index}.kernel",
                    kernel_size * widths[index],
                    widths[index + 1],
                    bias=True,
                )
                for index, kernel_size in enumerate(config.tdnn_kernel)
            ],
            dense=Conv.from_weights(
                weights / "feature_extractor", 2 * widths[-1], config.xvector_output_dim, bias=True
            ),
            # This must come last, because it discards every head tensor that is still unconsumed.
            backbone=Wav2Vec2.from_weights(weights, config, output_layers),
        )

    @property
    def gap(self) -> int:
        return self.backbone.gap

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        return self.backbone.split_waveform(waveform)

    def __call__(self, x: Array, layout: Layout) -> Float[Array, "clips dim"]:
        config = self.backbone.config
        layer_weights = jax.nn.softmax(self.layer_logits)
        x = (self.backbone(x, layout) * layer_weights[None, :, None]).sum(axis=1)
        if config.do_stable_layer_norm and not config.use_weighted_layer_sum:
            x = self.backbone.norm(x)
        x = self.project(x)
        for layer, kernel_size, dilation in zip(
            self.tdnn, config.tdnn_kernel, config.tdnn_dilation, strict=True
        ):
            # Causal taps put the frames with incomplete context at the start of each clip.
            taps = [jnp.roll(x, lag * dilation, axis=0) for lag in reversed(range(kernel_size))]
            x = apply_relu(layer(jnp.concatenate(taps, axis=1)))
        has_full_context = layout.position >= config.tdnn_context
        valid_layout = Layout(jnp.where(has_full_context, layout.clip_index, -1), layout.position)
        return self.dense(valid_layout.compute_statistics(x))


def load(
    weights: Weights, config: Wav2Vec2Config, layers: tuple[int, ...] | None, frames: bool
) -> Network:
    """Return the backbone up to the last of `layers`, or with its x-vector head if that applies."""
    if config.has_xvector and layers is None and not frames:
        return XVector.from_weights(weights, config)
    output_layers = resolve_layers(config.model_type, layers, config.num_hidden_layers, frames)
    return Wav2Vec2.from_weights(weights, config, output_layers)
