"""Rules for the matrix products of a small batch, whose cost is in moving the weights."""

import operator
from functools import partial, reduce

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jaxtyping import Array, Float

from rpl_jax.ensemble.rewrites.transformation import Replacement

# With more rows, transposing the weights costs little beside the product.
MAX_SMALL_BATCH_ROWS = 32
# A smaller matrix stays in the first-level cache, where its layout makes no difference.
MIN_WEIGHT_COUNT = 4096
# A scatter into more rows is cheaper than comparing every row with every index.
MAX_SCATTER_ROWS = 1024
_ROW_SCATTER = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def rewrite_product(
    lhs: ShapedArray,
    rhs: ShapedArray,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    max_fused_rows: int,
    is_cpu: bool,
    **params: object,
) -> Replacement | None:
    """Return a product that stores no gradient of the weights, or that never transposes them.

    A weight's gradient over at most `max_fused_rows` rows becomes a sum of outer products, which
    the compiler fuses into the optimizer's update.
    """
    (lhs_axes, rhs_axes), (batch_axes, _) = dimension_numbers
    if (lhs.ndim, rhs.ndim, len(lhs_axes), len(batch_axes)) != (2, 2, 1, 0):
        return None
    (lhs_axis,), (rhs_axis,) = lhs_axes, rhs_axes
    lhs_size, rhs_size = lhs.shape[1 - lhs_axis], rhs.shape[1 - rhs_axis]
    if 1 < lhs.shape[lhs_axis] <= max_fused_rows and lhs_size * rhs_size >= MIN_WEIGHT_COUNT:
        return lambda x, y: _sum_outer_products(
            jnp.moveaxis(x, lhs_axis, 0), jnp.moveaxis(y, rhs_axis, 0), is_cpu
        )
    is_small_batch = 1 < min(lhs_size, rhs_size) <= MAX_SMALL_BATCH_ROWS
    if not is_small_batch or max(lhs.size, rhs.size) < MIN_WEIGHT_COUNT:
        return None
    if not is_cpu:
        return partial(_multiply_stored, dimension_numbers=dimension_numbers, precision=precision)
    multiply = partial(_multiply_by_weights, precision=precision)
    if lhs_size <= rhs_size:
        return lambda x, weights: multiply(jnp.moveaxis(x, lhs_axis, 1), weights, rhs_axis)
    return lambda weights, x: multiply(jnp.moveaxis(x, rhs_axis, 1), weights, lhs_axis).T


def rewrite_row_scatter(
    operand: ShapedArray,
    indices: ShapedArray,
    updates: ShapedArray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    max_fused_rows: int,
    **params: object,
) -> Replacement | None:
    """Return the gradient of `table[indices]` as a masked sum, which fuses like outer products."""
    if dimension_numbers != _ROW_SCATTER or mode == lax.GatherScatterMode.CLIP:
        return None
    if operand.ndim != 2 or updates.shape != (indices.shape[0], operand.shape[1]):
        return None
    if indices.shape[0] > max_fused_rows or operand.shape[0] > MAX_SCATTER_ROWS:
        return None

    def add_rows(table: Array, indices: Array, rows: Array) -> Array:
        indices, rows = lax.optimization_barrier((indices, rows))
        is_selected = indices == jnp.arange(len(table))[None]
        return table + jnp.where(is_selected[:, :, None], rows[:, None, :], 0).sum(axis=0)

    return add_rows


def rewrite_scalar_division(dividend: ShapedArray, divisor: ShapedArray) -> Replacement | None:
    """Return a product with the reciprocal, which a CPU computes several times as fast."""
    if divisor.ndim > 0 or dividend.size < MIN_WEIGHT_COUNT:
        return None
    return lambda x, scalar: x * lax.optimization_barrier(1 / scalar)


def _sum_outer_products(
    x: Float[Array, "rows left"], y: Float[Array, "rows right"], is_unrolled: bool
) -> Float[Array, "left right"]:
    # Without the barrier, the operands would be recomputed for every element of the result.
    x, y = lax.optimization_barrier((x, y))
    if not is_unrolled:
        return (x[:, :, None] * y[:, None, :]).sum(axis=0)
    # A CPU fuses no reduction. Two partial sums halve the latency of the chain of additions.
    pairs = zip(jnp.split(x, len(x)), jnp.split(y, len(y)), strict=True)
    terms = [x_row.T * y_row for x_row, y_row in pairs]
    return reduce(operator.add, terms[::2]) + reduce(operator.add, terms[1::2])


def _multiply_stored(
    x: Array, y: Array, dimension_numbers: lax.DotDimensionNumbers, precision: lax.PrecisionLike
) -> Array:
    """Multiply operands that are stored once, since the fused gradient reads them too."""
    x, y = lax.optimization_barrier((x, y))
    return lax.dot_general(x, y, dimension_numbers, precision=precision)


def _multiply_by_weights(
    x: Float[Array, "rows inputs"], weights: Array, axis: int, precision: lax.PrecisionLike
) -> Float[Array, "rows outputs"]:
    """Contract `x` with `axis` of `weights`. The barriers keep the transposes on the rows."""
    if axis == 0:
        return lax.optimization_barrier(
            lax.dot(lax.optimization_barrier(x), weights, precision=precision)
        )
    return lax.optimization_barrier(
        lax.dot(weights, lax.optimization_barrier(x.T), precision=precision)
    ).T
