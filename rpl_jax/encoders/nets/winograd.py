"""Winograd's minimal filtering, for CPUs, where convolutions are bound by their multiplications."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

OUTPUTS_PER_TILE = 4
# The points, besides infinity, at which the polynomials are evaluated. They keep the rounding error
# small.
EVALUATION_POINTS = (0, 1, -1, 2, -0.5)
# The inputs that one tile of a three-tap correlation reads along each axis.
GRID_TILE_SIZE = OUTPUTS_PER_TILE + 2


def correlate_taps(
    x: Array, taps: Sequence[Array], multiply: Callable[[Array, Array], Array]
) -> Array:
    """Return `y[t] = sum(multiply(x[t + k], taps[k]) for k)`, for a bilinear `multiply`.

    Four outputs take 5 products instead of 8 with two taps, and 6 instead of 12 with three.
    """
    output_count = len(x) - len(taps) + 1
    padding = -output_count % OUTPUTS_PER_TILE
    tile_size = OUTPUTS_PER_TILE + len(taps) - 1
    x = jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1))
    input_transform, tap_transform, output_transform = _build_transforms(len(taps))
    transformed_inputs = _apply_transform(input_transform, _slice_phases(x, tile_size, axis=0))
    transformed_taps = _apply_transform(tap_transform, taps)
    products = list(map(multiply, transformed_inputs, transformed_taps))
    y = jnp.stack(_apply_transform(output_transform, products), axis=1)
    return lax.collapse(y, 0, 2)[:output_count]


def transform_grid_kernel(kernel: Float[Array, "3 3 inputs outputs"], stride: int) -> Array:
    """Return the form of `kernel` that `correlate_grid` takes for `stride`."""
    _, transform, _ = _build_transforms(3)
    if stride == 1:
        transform = np.einsum("at,bf->batf", transform, transform).reshape(GRID_TILE_SIZE**2, -1)
    taps = kernel.reshape(transform.shape[1], -1)
    transformed = jnp.matmul(transform.astype(np.float32), taps, precision="highest")
    return transformed.reshape(len(transform), -1, kernel.shape[-1])


# This has a separate `jit` so that all layers of one shape are traced once.
@partial(jax.jit, static_argnums=1)
def correlate_grid(
    kernel: Array, stride: int, x: Float[Array, "time+2 bins inputs"]
) -> Float[Array, "time bins/stride outputs"]:
    """Return the 3 × 3 correlation of `x`, which is padded with one zero bin on either side.

    With a `stride` of 1 along the bins, 16 outputs take 36 products instead of 144. With 2, only
    time is transformed, which halves the products. `time`, and `bins` unless it is strided, must be
    multiples of 4.
    """
    input_transform, _, output_transform = _build_transforms(3)
    tile_count = len(x) // OUTPUTS_PER_TILE
    input_width, output_width = x.shape[-1], kernel.shape[-1]

    def multiply_kernel(x: Array) -> Array:
        return jnp.matmul(x.reshape(len(kernel), -1, kernel.shape[1]), kernel, precision="highest")

    # Without the barriers, XLA would recompute one axis's transform within the other's.
    x = _stack_transform(input_transform, _slice_phases(x, GRID_TILE_SIZE, axis=0), axis=0)
    if stride == 1:
        x = lax.optimization_barrier(x)
        # Padding two of the slices, instead of all of `x`, saves a copy.
        inner = _slice_phases(x, OUTPUTS_PER_TILE, axis=2)
        phases = [_shift_bins(inner[-1], 1), *inner, _shift_bins(inner[0], -1)]
        products = multiply_kernel(_stack_transform(input_transform, phases, axis=0))
        products = products.reshape(GRID_TILE_SIZE, -1, output_width)
        y = lax.optimization_barrier(_stack_transform(output_transform, list(products), axis=1))
    else:
        pairs = x.reshape(GRID_TILE_SIZE, tile_count, -1, 2 * input_width)
        y = multiply_kernel(jnp.concatenate([_shift_bins(pairs[..., input_width:], 1), pairs], -1))
    y = y.reshape(GRID_TILE_SIZE, tile_count, -1, output_width)
    return lax.collapse(_stack_transform(output_transform, list(y), axis=1), 0, 2)


def _shift_bins(x: Float[Array, "points tiles bins width"], offset: int) -> Array:
    """Return `x` moved by `offset` bins, with zeros in the bins that this vacates."""
    return lax.pad(x, np.float32(0), ((0, 0, 0), (0, 0, 0), (offset, -offset, 0), (0, 0, 0)))


def _slice_phases(x: Array, tile_size: int, axis: int) -> list[Array]:
    """Return, for each offset below `tile_size`, the element at that offset of every tile."""
    last_tile_start = x.shape[axis] - tile_size
    return [
        lax.slice_in_dim(x, offset, offset + last_tile_start + 1, OUTPUTS_PER_TILE, axis)
        for offset in range(tile_size)
    ]


def _build_transforms(tap_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matrices that transform a tile's inputs, the taps, and their products."""
    tile_size = OUTPUTS_PER_TILE + tap_count - 1
    return (
        np.linalg.inv(_build_evaluation_matrix(tile_size, tile_size)).T,
        _build_evaluation_matrix(tile_size, tap_count),
        _build_evaluation_matrix(tile_size, OUTPUTS_PER_TILE).T,
    )


def _build_evaluation_matrix(point_count: int, coefficient_count: int) -> np.ndarray:
    """Return the matrix that maps a polynomial's coefficients to its values at the points."""
    finite_points = EVALUATION_POINTS[: point_count - 1]
    finite_rows = np.vander(finite_points, coefficient_count, increasing=True)
    infinity_row = np.eye(coefficient_count)[-1]
    return np.vstack([finite_rows, infinity_row])


def _apply_transform(matrix: np.ndarray, operands: Sequence[Array]) -> list[Array]:
    """Return `matrix @ operands`, without the multiplications by 0 and by 1."""
    results = []
    for coefficients in matrix.round(12):
        first_term, *remaining_terms = (
            operand if coefficient == 1 else operand * np.float32(coefficient)
            for coefficient, operand in zip(coefficients, operands, strict=True)
            if coefficient != 0
        )
        results.append(sum(remaining_terms, start=first_term))
    return results


def _stack_transform(matrix: np.ndarray, operands: Sequence[Array], axis: int) -> Array:
    """Return `matrix @ operands` along a new `axis`, which compiles to a single loop."""
    other_axes = tuple(index for index in range(operands[0].ndim + 1) if index != axis)
    first_term, *remaining_terms = (
        jnp.expand_dims(operand, axis) * np.expand_dims(column, other_axes)
        for column, operand in zip(matrix.T.astype(np.float32), operands, strict=True)
    )
    return sum(remaining_terms, start=first_term)
