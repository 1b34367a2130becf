"""Matrix products that follow the selected precision on every device."""

from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers, PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.placement import PRECISIONS

# For so few rows, converting the weights to bfloat16 takes longer than the product.
MAX_SMALL_BATCH_ROWS = 16


def use_matmul_precision(precision: str) -> AbstractContextManager[object]:
    """Return `jax.default_matmul_precision(precision)`, or its fastest equivalent on a CPU."""
    # A CPU multiplies in float32 by default, and "highest" selects a slow kernel for a vector.
    is_default = precision == PRECISIONS["float32"] and resolve_backend().uses_cpu_kernels
    return jax.default_matmul_precision("default" if is_default else precision)


def multiply_matrices(
    x: Array,
    y: Array,
    dimension_numbers: DotDimensionNumbers | None = None,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Return `lax.dot_general(x, y, ...)`, which is `x @ y` without `dimension_numbers`."""
    if dimension_numbers is None:
        dimension_numbers = (((x.ndim - 1,), (0,)), ((), ()))
    is_bfloat16 = jax.config.values["jax_default_matmul_precision"] == PRECISIONS["bfloat16"]
    if is_bfloat16 and resolve_backend().uses_cpu_kernels and not _is_small_batch(x):
        # On a CPU, XLA computes in bfloat16 only if the operands have that dtype.
        x, y = x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)
        precision = "default"
        preferred_element_type = jnp.float32
    return jax.lax.dot_general(
        x, y, dimension_numbers, precision=precision, preferred_element_type=preferred_element_type
    )


def compute_inner_products(
    x: Float[Array, "batch width"], points: Float[Array, "points width"]
) -> Array:
    """Return `x @ points.T`."""
    return multiply_matrices(x, points, (((x.ndim - 1,), (1,)), ((), ())))


def _is_small_batch(x: Array) -> bool:
    row_count = x.shape[0]  # This is symbolic under `jax.export`.
    return x.ndim == 2 and isinstance(row_count, int) and row_count <= MAX_SMALL_BATCH_ROWS
