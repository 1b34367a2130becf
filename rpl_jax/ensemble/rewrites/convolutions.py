"""Rules for convolutions and max pooling, whose gradients XLA computes very slowly on a CPU."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jaxtyping import Array, Float

from rpl_jax.ensemble.rewrites.transformation import Replacement

Padding = Sequence[tuple[int, int]]

# Each element of a window is one slice in the program.
MAX_WINDOW_SIZE = 49
MAX_PATCH_BYTES = 2**28


def rewrite_convolution(
    lhs: ShapedArray,
    rhs: ShapedArray,
    *,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    **params: object,
) -> Replacement | None:
    """Return the convolution as one matrix product of the input's patches and the kernel."""
    if feature_group_count > 1 or batch_group_count > 1:
        return None
    lhs_spec, rhs_spec, output_spec = dimension_numbers
    batch_size, channel_count, *input_shape = (lhs.shape[axis] for axis in lhs_spec)
    kernel_shape = [rhs.shape[axis] for axis in rhs_spec[2:]]
    padded_shape = _dilate_shape(input_shape, lhs_dilation) + np.sum(padding, axis=1)
    window_shape = _dilate_shape(kernel_shape, rhs_dilation)
    output_shape = ((padded_shape - window_shape) // window_strides + 1).tolist()
    kernel_size, output_size = math.prod(kernel_shape), math.prod(output_shape)
    patch_bytes = batch_size * output_size * kernel_size * channel_count * lhs.dtype.itemsize
    if min(kernel_size, output_size) > MAX_WINDOW_SIZE or not 0 < patch_bytes <= MAX_PATCH_BYTES:
        return None

    def convolve(x: Array, kernel: Array) -> Array:
        x = x.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
        kernel = kernel.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
        widths = [(*pair, step - 1) for pair, step in zip(padding, lhs_dilation, strict=True)]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
        if kernel_size <= output_size:
            patches = _extract_patches(x, kernel_shape, rhs_dilation, output_shape, window_strides)
            y = lax.dot(patches, lax.collapse(kernel, 0, -1), precision=precision)
            y = y.reshape(batch_size, *output_shape, -1)
        else:
            # The gradient of a kernel is a small output from a kernel as large as the image, with
            # the examples as its channels. The patches are then those of the forward pass.
            x = jnp.swapaxes(x, 0, -1)
            patches = _extract_patches(x, output_shape, window_strides, kernel_shape, rhs_dilation)
            kernel = lax.collapse(jnp.moveaxis(kernel, -2, 0), 0, -1)
            y = lax.dot(patches.T, kernel, precision=precision)
            y = jnp.moveaxis(y.reshape(*output_shape, batch_size, -1), -2, 0)
        return jnp.moveaxis(y, range(y.ndim), (output_spec[0], *output_spec[2:], output_spec[1]))

    return convolve


def rewrite_pooling_gradient(
    source: ShapedArray,
    operand: ShapedArray,
    *,
    select_prim: Primitive,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
) -> Replacement | None:
    """Return the gradient of max pooling without a scatter, if the windows tile the input."""
    window_size = math.prod(window_dimensions)
    if window_dimensions != window_strides or np.any(padding) or window_size > MAX_WINDOW_SIZE:
        return None
    counts = source.shape
    pooled_shape = np.multiply(counts, window_dimensions).tolist()

    def route_gradient(cotangent: Array, x: Array) -> Array:
        # As in XLA, the first of equal elements is selected.
        best, *others = (
            _slice_positions(x, offset, counts, window_strides)
            for offset in np.ndindex(*window_dimensions)
        )
        best_index = jnp.zeros(counts, jnp.int32)
        for index, other in enumerate(others, start=1):
            is_kept = select_prim.bind(best, other)
            best = jnp.where(is_kept, best, other)
            best_index = jnp.where(is_kept, best_index, index)

        # The axes of the windows' positions alternate with those within a window.
        position_axes, window_axes = range(0, 2 * x.ndim, 2), range(1, 2 * x.ndim, 2)
        indices = jnp.expand_dims(jnp.arange(window_size).reshape(window_dimensions), position_axes)
        is_best = jnp.expand_dims(lax.optimization_barrier(best_index), window_axes) == indices
        gradient = jnp.where(is_best, jnp.expand_dims(cotangent, window_axes), 0)
        remainders = [(0, size) for size in np.subtract(x.shape, pooled_shape)]
        return jnp.pad(gradient.reshape(pooled_shape), remainders)

    return route_gradient


def _dilate_shape(shape: Sequence[int], dilation: Sequence[int]) -> np.ndarray:
    return (np.array(shape) - 1) * dilation + 1


def _extract_patches(
    x: Float[Array, "batch ... channels"],
    window_shape: Sequence[int],
    dilation: Sequence[int],
    counts: Sequence[int],
    strides: Sequence[int],
) -> Float[Array, "positions patch"]:
    """Return a row for each example and each of `counts` positions of a window."""
    # Without the barrier, each slice would compute `x` again.
    x = lax.optimization_barrier(x)
    all_counts = len(x), *counts, x.shape[-1]
    slices = [
        _slice_positions(x, (0, *np.multiply(offset, dilation), 0), all_counts, (1, *strides, 1))
        for offset in np.ndindex(*window_shape)
    ]
    return lax.collapse(jnp.concatenate(slices, axis=-1), 0, -1)


def _slice_positions(
    x: Array, starts: Sequence[int], counts: Sequence[int], strides: Sequence[int]
) -> Array:
    """Return `counts` elements along each axis of `x`, from `starts` and at intervals `strides`."""
    return lax.slice(x, starts, (starts + _dilate_shape(counts, strides)).tolist(), strides)
