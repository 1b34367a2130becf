"""The attention, layer norm and GELU of a Transformer layer, arranged for training on a CPU.

The barriers store an intermediate array, which XLA would otherwise compute again for each use.
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Bool, Float

# With more tokens, matrix products are faster than the unrolled sums of `apply_short_attention`.
MAX_SHORT_SEQUENCE_LENGTH = 16
# A finite value keeps NaN out of a fully masked query's output and gradient.
MASKED_LOGIT = -1e30

Heads = Float[Array, "sequences time heads depth"]
Weights = Float[Array, "sequences heads keys queries"]
Mask = Bool[Array, "sequences heads keys queries"]


@jax.custom_jvp
def apply_stored_gelu(x: Array) -> Array:
    """Apply the exact GELU to `x`, and store the error function for the gradient."""
    return x * _compute_normal_cdf(x)


@apply_stored_gelu.defjvp
def _compute_gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x = optimization_barrier(primals[0])
    cdf = optimization_barrier(_compute_normal_cdf(x))
    return x * cdf, tangents[0] * (cdf + x * (2 * jnp.pi) ** -0.5 * jnp.exp(-0.5 * x * x))


def _compute_normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)


def apply_layer_norm(x: Float[Array, "rows width"], eps: float, scale: Array, bias: Array) -> Array:
    """Standardize each row of `x`, with `eps` added to its variance, then scale and shift it."""
    x = optimization_barrier(x)
    centered = optimization_barrier(x - x.mean(axis=1, keepdims=True))
    variance = jnp.square(centered).mean(axis=1, keepdims=True)
    standardized = centered * optimization_barrier(jax.lax.rsqrt(variance + eps))
    return optimization_barrier(standardized) * scale[None] + bias[None]


@jax.custom_vjp
def apply_short_attention(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
    """Average `value` under the softmax of `query` · `key`, over the keys where `mask` is True.

    XLA calls a library for each head's product and each row's softmax, which costs more than the
    arithmetic of a short sequence. The sums over time are unrolled into elementwise operations.
    """
    return _compute_forward(query, key, value, mask)[0]


def _compute_forward(
    query: Heads, key: Heads, value: Heads, mask: Mask
) -> tuple[Heads, tuple[Array, ...]]:
    query, key, value = optimization_barrier((query, key, value))
    logits = jnp.where(mask, _compute_inner_products(key, query), MASKED_LOGIT)
    logits = optimization_barrier(logits)
    exponentials = optimization_barrier(jnp.exp(logits - _reduce_keys(jnp.maximum, logits)))
    weights = optimization_barrier(exponentials / _reduce_keys(jnp.add, exponentials))
    return _sum_over_time(weights, value), (query, key, value, mask, weights)


def _compute_backward(
    residuals: tuple[Array, ...], cotangent: Heads
) -> tuple[Heads, Heads, Heads, None]:
    query, key, value, mask, weights = residuals
    cotangent = optimization_barrier(cotangent)
    products = optimization_barrier(weights * _compute_inner_products(value, cotangent))
    logits_cotangent = jnp.where(mask, products - weights * _reduce_keys(jnp.add, products), 0)
    logits_cotangent = optimization_barrier(logits_cotangent)
    return (
        _sum_over_time(logits_cotangent, key),
        _sum_over_time(logits_cotangent.mT, query),
        _sum_over_time(weights.mT, cotangent),
        None,
    )


apply_short_attention.defvjp(_compute_forward, _compute_backward)


def _compute_inner_products(x: Heads, y: Heads) -> Weights:
    return optimization_barrier(x.swapaxes(1, 2) @ y.transpose(0, 2, 3, 1))


def _reduce_keys(operator: Callable[[Array, Array], Array], x: Weights) -> Array:
    return optimization_barrier(reduce(operator, jnp.split(x, x.shape[2], axis=2)))


def _sum_over_time(weights: Weights, x: Heads) -> Heads:
    """Return `jnp.einsum("bhst,bshd->bthd", weights, x)`."""
    # The slices broadcast to (sequences, time, heads, depth), with one term for each index of s.
    factors = jnp.split(weights.transpose(0, 3, 1, 2), x.shape[1], axis=3)
    terms = map(jnp.multiply, factors, jnp.split(x, x.shape[1], axis=1))
    return optimization_barrier(reduce(jnp.add, terms))
