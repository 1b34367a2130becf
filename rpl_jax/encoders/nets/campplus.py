"""CAM++ (Wang et al., 2023), for the checkpoints of 3D-Speaker."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.matmul import multiply_matrices
from rpl_jax.core.pytrees import PyTreeNode, static_field
from rpl_jax.encoders.nets.campplus_head import Head
from rpl_jax.encoders.nets.features import compute_kaldi_fbank, split_into_hops
from rpl_jax.encoders.nets.layers import (
    BatchNorm,
    Conv,
    apply_relu,
    broadcast_channels,
    defer_transfer,
    fold_batch_norm,
)
from rpl_jax.encoders.packing import (
    MAX_CLIPS_PER_ROW,
    Chunk,
    Layout,
    Network,
    NumpyOrJaxArray,
)
from rpl_jax.encoders.weights.loader import Weights

BOTTLENECK_WIDTH = 128
GROWTH_RATE = 32
SEGMENT_FRAMES = 100
# The shortest clip that an encoder accepts, with its gap, after the stride of 2.
MIN_CLIP_FRAMES = 14
MAX_SHORT_ROW_FRAMES = 48
_CONTRACT_COLUMNS = (((1,), (1,)), ((), ()))


class Segments(NamedTuple):
    """The division of a row's clips into segments of `SEGMENT_FRAMES`.

    Attributes:
        frame_segments: The index of each frame's segment.
        context_matrix: Maps the frames to each segment's context, which is the mean of the segment
            plus the mean of its clip.
    """

    frame_segments: Int[Array, " time"]
    context_matrix: Float[Array, "segments time"]

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        clip_index = layout.clip_index
        is_frame = clip_index >= 0
        frame_segments = jnp.cumsum(is_frame & (layout.position % SEGMENT_FRAMES == 0)) - 1
        max_clips = min(MAX_CLIPS_PER_ROW, len(is_frame) // MIN_CLIP_FRAMES)
        max_segments = max_clips + len(is_frame) // SEGMENT_FRAMES
        in_segment = (jnp.arange(max_segments)[:, None] == frame_segments[None]) & is_frame[None]
        segment_clips = clip_index[in_segment.argmax(axis=1)]
        in_clip = (segment_clips[:, None] == clip_index[None]) & is_frame[None]
        segment_lengths = jnp.maximum(in_segment.sum(axis=1, keepdims=True), 1)
        clip_lengths = jnp.maximum(in_clip.sum(axis=1, keepdims=True), 1)
        context_matrix = in_segment / segment_lengths + in_clip / clip_lengths
        return cls(frame_segments, context_matrix.astype(jnp.float32))


class NarrowConv(PyTreeNode):
    """A three-tap convolution with few output channels.

    One wider matrix product computes all taps, whose outputs are then shifted and added.
    """

    kernel: Float[Array, "inputs 3*outputs"]
    dilation: int = static_field()

    @classmethod
    def from_weights(cls, weights: Weights, dilation: int) -> Self:
        kernel = weights.pop_tensor("weight", GROWTH_RATE, BOTTLENECK_WIDTH, 3).transpose(1, 2, 0)
        return cls(defer_transfer(kernel.reshape(BOTTLENECK_WIDTH, -1)), dilation)

    def __call__(self, x: Float[Array, "time inputs"]) -> Float[Array, "time outputs"]:
        def shift_frames(y: Array, offset: int) -> Array:
            return lax.pad(y, np.float32(0), ((offset, -offset, 0), (0, 0, 0)))

        products = multiply_matrices(x, self.kernel)
        past, current, future = lax.split(products, (GROWTH_RATE,) * 3, axis=1)
        return shift_frames(past, self.dilation) + current + shift_frames(future, -self.dilation)


class Projection(PyTreeNode):
    """A batch norm, a ReLU and a 1 × 1 convolution, over as many leading channels as it takes.

    The kernel has PyTorch's layout, in which a CPU reads it faster.
    """

    norm: BatchNorm
    kernel: Float[Array, "outputs inputs"]

    @classmethod
    def from_weights(
        cls, weights: Weights, norm: Weights, input_width: int, output_width: int
    ) -> Self:
        kernel = weights.pop_tensor("weight", output_width, input_width, 1)[..., 0]
        return cls(BatchNorm.from_weights(norm, input_width), defer_transfer(kernel))

    def __call__(self, x: Float[Array, "time width"]) -> Float[Array, "time outputs"]:
        x = apply_relu(self.norm(lax.slice_in_dim(x, 0, self.kernel.shape[1], axis=1)))
        if len(x) <= MAX_SHORT_ROW_FRAMES and resolve_backend().uses_cpu_kernels:
            # A CPU copies the right operand into blocks, so that should be the smaller one.
            return lax.optimization_barrier(multiply_matrices(self.kernel, x, _CONTRACT_COLUMNS)).T
        return multiply_matrices(x, self.kernel, _CONTRACT_COLUMNS)


class GatedConv(PyTreeNode):
    """The second half of a dense layer: 32 new channels, gated by the segment's context."""

    input_bias: Float[Array, " 128"]
    local: NarrowConv
    squeeze: Conv
    excite: Conv

    def __call__(self, x: Array, layout: Layout, segments: Segments) -> Float[Array, "time 32"]:
        x = layout.mask_gaps(apply_relu(x + broadcast_channels(self.input_bias, x)))
        context = lax.dot(segments.context_matrix, x)
        gate = jax.nn.sigmoid(self.excite(apply_relu(self.squeeze(context))))
        return self.local(x) * jnp.take(gate, segments.frame_segments, axis=0, mode="clip")


def _load_dense_layer(weights: Weights, width: int, dilation: int) -> tuple[Projection, GatedConv]:
    cam = weights / "cam_layer"
    squeezed_width = BOTTLENECK_WIDTH // 2
    bottleneck = Projection.from_weights(
        weights / "linear1", weights / "nonlinear1.batchnorm", width, BOTTLENECK_WIDTH
    )
    scale, shift = fold_batch_norm(weights / "nonlinear2.batchnorm", BOTTLENECK_WIDTH)
    gated_conv = GatedConv(
        input_bias=defer_transfer(shift),
        local=NarrowConv.from_weights(cam / "linear_local", dilation),
        squeeze=Conv.from_weights(
            cam / "linear1", BOTTLENECK_WIDTH, squeezed_width, (1,), bias=True
        ),
        excite=Conv.from_weights(cam / "linear2", squeezed_width, GROWTH_RATE, (1,), bias=True),
    )
    return bottleneck.replace(kernel=bottleneck.kernel * scale[:, None]), gated_conv


class DenseBlock(PyTreeNode):
    """Dense layers, followed by the transition layer that halves the number of channels.

    Attributes:
        bottlenecks: The first half of each layer.
        gated_convs: The second halves, which have equal shapes, stacked along a new first axis.
        transit: The transition layer.
    """

    bottlenecks: list[Projection]
    gated_convs: GatedConv
    transit: Projection

    @classmethod
    def from_weights(
        cls, weights: Weights, block_number: int, input_width: int, depth: int, dilation: int
    ) -> Self:
        block = weights / f"block{block_number}"
        transition = weights / f"transit{block_number}"
        full_width = input_width + depth * GROWTH_RATE
        layers = [
            _load_dense_layer(block / f"tdnnd{index + 1}", width, dilation)
            for index, width in enumerate(range(input_width, full_width, GROWTH_RATE))
        ]
        bottlenecks, gated_convs = zip(*layers, strict=True)
        return cls(
            bottlenecks=list(bottlenecks),
            gated_convs=jax.tree.map(lambda *leaves: np.stack(leaves), *gated_convs),
            transit=Projection.from_weights(
                transition / "linear",
                transition / "nonlinear.batchnorm",
                full_width,
                full_width // 2,
            ),
        )

    def __call__(self, x: Array, layout: Layout, segments: Segments) -> Array:
        input_width = x.shape[1]
        depth = len(self.bottlenecks)

        def append_channels(x: Array, index: Array | int, projected: Array) -> Array:
            gated_conv = jax.tree.map(lambda leaf: leaf[index], self.gated_convs)
            new_channels = gated_conv(projected, layout, segments)
            start = (0, input_width + index * GROWTH_RATE)
            return lax.dynamic_update_slice(x, new_channels, start, allow_negative_indices=False)

        def apply_layer(index: Array, x: Array) -> Array:
            branches = [bottleneck.__call__ for bottleneck in self.bottlenecks]
            return append_channels(x, index, lax.switch(index, branches, x))

        x = jnp.pad(x, ((0, 0), (0, GROWTH_RATE * depth)))
        if resolve_backend().prefers_loops:
            # The layers share the kernels of their second half, so the program loads much faster.
            x = lax.fori_loop(0, depth, apply_layer, x)
        else:
            for index, bottleneck in enumerate(self.bottlenecks):
                x = append_channels(x, index, bottleneck(x))
        return self.transit(x)


class CamPlusPlus(Network):
    """The CAM++ speaker encoder, from samples to 192-dimensional embeddings."""

    row_lengths = (2048,)
    stride = 2
    gap = 4
    has_pooled_output = True
    has_parallel_loops = False

    head: Head
    tdnn: Conv
    blocks: list[DenseBlock]
    norm: BatchNorm
    dense: Conv

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        body = weights / "xvector"
        tdnn_norm = body / "tdnn.nonlinear.batchnorm"
        dense_norm = body / "dense.nonlinear.batchnorm"
        tdnn = Conv.from_weights(body / "tdnn.linear", 320, 128, (5,), stride=(2,), norm=tdnn_norm)
        # The checkpoint flattens the head's output by channel, and this network by bin.
        bin_major_kernel = tdnn.kernel.reshape(5, 32, 10, 128).swapaxes(1, 2).reshape(5, 320, 128)
        return cls(
            head=Head.from_weights(weights / "head"),
            tdnn=tdnn.replace(kernel=bin_major_kernel),
            blocks=[
                DenseBlock.from_weights(body, 1, input_width=128, depth=12, dilation=1),
                DenseBlock.from_weights(body, 2, input_width=256, depth=24, dilation=2),
                DenseBlock.from_weights(body, 3, input_width=512, depth=16, dilation=2),
            ],
            norm=BatchNorm.from_weights(body / "out_nonlinear.batchnorm", 512),
            dense=Conv.from_weights(
                body / "dense.linear", 1024, 192, (1,), norm=dense_norm, affine=False
            ),
        )

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        return split_into_hops(waveform)

    def __call__(self, x: Float[Array, "time 160"], layout: Layout) -> Float[Array, "clips 192"]:
        with jax.named_scope("features"):
            x = compute_kaldi_fbank(x, layout)
        with jax.named_scope("stem"):
            x = apply_relu(self.tdnn(self.head(x, layout).reshape(len(x), -1)))
        layout = layout.apply_stride(2)
        segments = Segments.from_layout(layout)
        for index, block in enumerate(self.blocks):
            with jax.named_scope(f"block_{index}"):
                x = block(x, layout, segments)
        with jax.named_scope("pooling"):
            return self.dense(layout.compute_statistics(apply_relu(self.norm(x))))


def load(weights: Weights, **unused: object) -> Network:
    """Return the CAM++ network with `weights`."""
    return CamPlusPlus.from_weights(weights)
