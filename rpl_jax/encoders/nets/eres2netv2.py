"""ERes2NetV2 (Chen et al., 2024), for the checkpoints of 3D-Speaker."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rpl_jax.core.pytrees import PyTreeNode, static_field
from rpl_jax.encoders.nets.features import compute_kaldi_fbank, split_into_hops
from rpl_jax.encoders.nets.layers import Conv, apply_relu
from rpl_jax.encoders.packing import Chunk, Layout, Network, NumpyOrJaxArray
from rpl_jax.encoders.weights.loader import Weights

# The three strided stages reduce 80 frequency bins to this many.
OUTPUT_BINS = 10


def apply_clipped_relu(x: Array) -> Array:
    return jnp.clip(x, 0, 20)


class Gate(PyTreeNode):
    """Attentional feature fusion: a learned weighted sum of two feature maps."""

    squeeze: Conv
    excite: Conv

    @classmethod
    def from_weights(cls, weights: Weights, width: int) -> Self:
        weights /= "local_att"
        squeezed_width = width // 4
        return cls(
            squeeze=Conv.from_weights(
                weights / 0, 2 * width, squeezed_width, (1, 1), bias=True, norm=weights / 1
            ),
            excite=Conv.from_weights(
                weights / 3, squeezed_width, width, (1, 1), bias=True, norm=weights / 4
            ),
        )

    def __call__(self, x: Array, y: Array) -> Array:
        squeezed = jax.nn.silu(self.squeeze(jnp.concatenate([x, y], axis=-1)))
        attention = jnp.tanh(self.excite(squeezed))
        return x * (1 + attention) + y * (1 - attention)


class ERes2NetV2Config(NamedTuple):
    """The network's sizes.

    In 3D-Speaker, the first four are `m_channels`, `baseWidth`, `scale` and `expansion`.
    """

    channels: int = 64
    base_width: int = 26
    scale: int = 2
    expansion: int = 2
    depths: tuple[int, ...] = (3, 4, 6, 3)
    dimension: int = 192

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        """Infer the sizes from the names and shapes in `weights`."""

        def count_submodules(name: str) -> int:
            count = 0
            while weights.has_prefix(f"{name}.{count}."):
                count += 1
            return count

        channels = weights.count_rows("conv1.weight")
        return cls(
            channels=channels,
            base_width=weights.count_rows("layer4.0.convs.0.weight") * 8 // channels,
            scale=count_submodules("layer1.0.convs"),
            expansion=weights.count_rows("layer1.0.conv3.weight") // channels,
            depths=tuple(count_submodules(f"layer{number}") for number in (1, 2, 3, 4)),
            dimension=weights.count_rows("seg_1.weight"),
        )


class Block(PyTreeNode):
    """A Res2Net block, in which a sum or a gate merges each channel group with the last output."""

    reduce: Conv
    convs: list[Conv]
    gates: list[Gate]
    expand: Conv
    shortcut: Conv | None
    stride: int = static_field()

    @classmethod
    def from_weights(
        cls,
        weights: Weights,
        config: ERes2NetV2Config,
        stage_index: int,
        input_width: int,
        stride: int,
    ) -> Self:
        def load_conv(
            name: str, norm_name: str, input_width: int, output_width: int, size: int
        ) -> Conv:
            return Conv.from_weights(
                weights / name, input_width, output_width, (size, size), norm=weights / norm_name
            )

        stage_width = config.channels * 2**stage_index
        group_width = stage_width * config.base_width // 64
        inner_width = config.scale * group_width
        output_width = config.expansion * stage_width
        # Only the last two stages have gates.
        gate_count = config.scale - 1 if stage_index > 1 else 0

        reduce = load_conv("conv1", "bn1", input_width, inner_width, size=1)
        convs = [
            load_conv(f"convs.{index}", f"bns.{index}", group_width, group_width, size=3)
            for index in range(config.scale)
        ]
        gates = [
            Gate.from_weights(weights / "fuse_models" / index, group_width)
            for index in range(gate_count)
        ]
        expand = load_conv("conv3", "bn3", inner_width, output_width, size=1)
        shortcut = None
        if input_width != output_width or stride > 1:
            shortcut = load_conv("shortcut.0", "shortcut.1", input_width, output_width, size=1)
        return cls(reduce, convs, gates, expand, shortcut, stride)

    def __call__(self, x: Float[Array, "time bins channels"], output_layout: Layout) -> Array:
        if self.stride > 1:  # XLA fails on a GPU if it fuses this slice into the products.
            x = jax.lax.optimization_barrier(x[:: self.stride, :: self.stride])
        groups = jnp.split(apply_clipped_relu(self.reduce(x)), len(self.convs), axis=-1)
        outputs: list[Array] = []
        for index, (group, conv) in enumerate(zip(groups, self.convs, strict=True)):
            if index > 0 and self.gates:
                group = self.gates[index - 1](outputs[-1], group)
            elif index > 0:
                group = outputs[-1] + group
            outputs.append(apply_clipped_relu(conv(output_layout.mask_gaps(group))))
        y = self.expand(jnp.concatenate(outputs, axis=-1))
        residual = self.shortcut(x) if self.shortcut else x
        return apply_clipped_relu(y + residual)


class ERes2NetV2(Network):
    """The ERes2NetV2 speaker encoder, from samples to embeddings."""

    row_lengths = (640, 832, 1024)
    row_step = 128
    stride = 8
    gap = 8
    has_pooled_output = True
    max_threads = 4

    stem: Conv
    stages: list[list[Block]]
    downsample: Conv
    gate: Gate
    dense: Conv

    @classmethod
    def from_weights(cls, weights: Weights, config: ERes2NetV2Config) -> Self:
        width = config.channels
        stem = Conv.from_weights(weights / "conv1", 1, width, (3, 3), norm=weights / "bn1")
        stages = []
        for stage_index, depth in enumerate(config.depths):
            blocks = []
            for block_index in range(depth):
                block_weights = weights / f"layer{stage_index + 1}" / block_index
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                blocks.append(Block.from_weights(block_weights, config, stage_index, width, stride))
                width = config.expansion * config.channels * 2**stage_index
            stages.append(blocks)
        return cls(
            stem=stem,
            stages=stages,
            downsample=Conv.from_weights(
                weights / "layer3_ds", width // 2, width, (3, 3), stride=(2, 2)
            ),
            gate=Gate.from_weights(weights / "fuse34", width),
            dense=Conv.from_weights(
                weights / "seg_1", 2 * width * OUTPUT_BINS, config.dimension, bias=True
            ),
        )

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        return split_into_hops(waveform)

    def __call__(self, x: Float[Array, "time 160"], layout: Layout) -> Float[Array, "clips dim"]:
        with jax.named_scope("features"):
            x = compute_kaldi_fbank(x, layout)
        with jax.named_scope("stem"):
            x = apply_relu(self.stem(x[..., None]))
        for index, stage in enumerate(self.stages):
            stage_input = layout.mask_gaps(x)
            layout = layout.apply_stride(stage[0].stride)
            with jax.named_scope(f"stage_{index}"):
                for block in stage:
                    x = block(x, layout)
        # Fuse the last stage's output with its input.
        x = self.gate(x, self.downsample(stage_input))
        x = x.swapaxes(1, 2).reshape(len(x), -1)
        with jax.named_scope("pooling"):
            return self.dense(layout.compute_statistics(x, eps=1e-8))


def load(weights: Weights, **unused: object) -> Network:
    """Return the ERes2NetV2 network with `weights`, whose shapes determine its sizes."""
    return ERes2NetV2.from_weights(weights, ERes2NetV2Config.from_weights(weights))
