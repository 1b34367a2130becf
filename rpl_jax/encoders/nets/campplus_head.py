"""The 2-D convolutions at the start of CAM++, which stream over tiles of frames.

Each convolution keeps its last two input frames for the next tile. Its output therefore lags its
input by one frame, and no frame is computed twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.pytrees import PyTreeNode
from rpl_jax.encoders.nets.layers import Conv, apply_relu
from rpl_jax.encoders.nets.winograd import correlate_grid, transform_grid_kernel
from rpl_jax.encoders.packing import Layout
from rpl_jax.encoders.weights.loader import Weights

HEAD_WIDTH = 32
# The activations of a tile fit a CPU's cache. An accelerator gets a single tile.
TILE_FRAMES = 32
HISTORY_FRAMES = 2

# Maps a tile that is preceded by its history to as many frames as the tile has, without the bias.
_Correlation = Callable[[Array], Array]


class Head(PyTreeNode):
    """The residual network that reduces 80 frequency bins to 10 bins of 32 channels.

    Attributes:
        convs: The 3 × 3 convolutions, in order.
        shortcuts: For the index of each convolution that ends a residual block of two, the
            convolution of the skip connection, or None for the identity.
    """

    convs: list[Conv]
    shortcuts: dict[int, Conv | None]

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        def load_conv(
            layer: Weights, norm: Weights, stride: int = 1, size: int = 3, width: int = HEAD_WIDTH
        ) -> Conv:
            return Conv.from_weights(
                layer, width, HEAD_WIDTH, (size, size), stride=(1, stride), norm=norm
            )

        convs = [load_conv(weights / "conv1", weights / "bn1", width=1)]
        shortcuts: dict[int, Conv | None] = {}
        for name, stride in ("layer1.0", 2), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1):
            block = weights / name
            convs.append(load_conv(block / "conv1", block / "bn1", stride))
            convs.append(load_conv(block / "conv2", block / "bn2"))
            shortcuts[len(convs) - 1] = (
                load_conv(block / "shortcut.0", block / "shortcut.1", stride, size=1)
                if stride > 1
                else None
            )
        convs.append(load_conv(weights / "conv2", weights / "bn2", stride=2))
        return cls(convs, shortcuts)

    def __call__(self, x: Float[Array, "time 80"], layout: Layout) -> Float[Array, "time 10 32"]:
        row_length, bin_count = x.shape
        lag = len(self.convs)
        padding = lag + -(row_length + lag) % TILE_FRAMES
        x = jnp.pad(x[..., None], ((0, padding), (0, 0), (0, 0)))
        is_frame = jnp.pad(layout.clip_index >= 0, (lag, padding))
        empty_histories = []
        for conv in self.convs:
            input_width = conv.kernel.shape[2]
            empty_histories.append(jnp.zeros((HISTORY_FRAMES, bin_count, input_width), x.dtype))
            bin_count //= conv.stride[1]
        compute_tile = partial(self._compute_tile, list(map(_prepare_correlation, self.convs)))

        def skip_tile(*unused: object) -> tuple[list[Array], Array]:
            return empty_histories, jnp.zeros((TILE_FRAMES, bin_count, HEAD_WIDTH), x.dtype)

        def advance_tile(histories: list[Array], start: Array) -> tuple[list[Array], Array]:
            tile = lax.dynamic_slice_in_dim(x, start, TILE_FRAMES)
            mask = lax.dynamic_slice_in_dim(is_frame, start, lag + TILE_FRAMES)
            return lax.cond(mask.any(), compute_tile, skip_tile, histories, tile, mask)

        if resolve_backend().prefers_loops:
            _, tiles = lax.scan(advance_tile, empty_histories, jnp.arange(0, len(x), TILE_FRAMES))
            y = lax.collapse(tiles, 0, 2)
        else:
            _, y = compute_tile(empty_histories, x, is_frame)
        return y[lag : lag + row_length]

    def _compute_tile(
        self,
        correlations: Sequence[_Correlation],
        histories: Sequence[Array],
        x: Float[Array, "time 80 1"],
        is_frame: Bool[Array, " lag+time"],
    ) -> tuple[list[Array], Float[Array, "time 10 32"]]:
        """Return the histories for the next tile, and the output for the tile `x`."""
        windows = []
        for index, conv in enumerate(self.convs):
            windows.append(lax.optimization_barrier(jnp.concatenate([histories[index], x])))
            x = conv.add_bias(correlations[index](windows[-1]))
            if index in self.shortcuts:
                # The block's input, with the same lag as its output.
                residual = windows[-2][:-HISTORY_FRAMES]
                shortcut = self.shortcuts[index]
                x += shortcut(residual) if shortcut else residual
            start = len(self.convs) - 1 - index
            x = jnp.where(is_frame[start : start + len(x), None, None], apply_relu(x), 0)
        return [window[-HISTORY_FRAMES:] for window in windows], x


def _prepare_correlation(conv: Conv) -> _Correlation:
    """Return the function that applies the kernel of `conv`, with padding only along frequency."""
    if conv.kernel.shape[2] == 1:
        return partial(_correlate_single_channel, conv.kernel)
    if resolve_backend().uses_cpu_kernels:
        stride = conv.stride[1]
        return partial(correlate_grid, transform_grid_kernel(conv.kernel, stride), stride)
    return conv.replace(bias=None, padding=((0, 0), (1, 1)))


@jax.jit
def _correlate_single_channel(
    kernel: Float[Array, "3 3 1 outputs"], x: Float[Array, "time+2 bins 1"]
) -> Float[Array, "time bins outputs"]:
    """Apply `kernel` as nine elementwise products, which fuse with the operations that follow."""
    frame_count, bin_count = len(x) - HISTORY_FRAMES, x.shape[1]
    x = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    first_term, *remaining_terms = (
        x[row : row + frame_count, column : column + bin_count] * kernel[row, column][None]
        for row, column in product(range(3), repeat=2)
    )
    return sum(remaining_terms, start=first_term)
