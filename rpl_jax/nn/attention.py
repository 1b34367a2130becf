"""The Transformer layer, shared by the frozen encoders and the trainable classifier."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.matmul import multiply_matrices
from rpl_jax.nn.training_kernels import (
    MASKED_LOGIT,
    MAX_SHORT_SEQUENCE_LENGTH,
    apply_layer_norm,
    apply_short_attention,
    apply_stored_gelu,
)


def apply_gelu(x: Array) -> Array:
    """Apply the exact GELU to `x`. `jax.nn.gelu` uses erfc, which is 3 times slower on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


class TransformerLayer(linen.Module):
    """Self-attention and a GELU feed-forward block, over concatenated sequences of equal length.

    Only the attention separates the sequences, because under `vmap` the gradient of every weight
    would need a transpose. The sequences share their dropout masks, because drawing a mask for each
    would be a quarter of the work.

    Attributes:
        width: The dimension of a frame.
        heads: The number of attention heads.
        hidden: The dimension of the feed-forward block's hidden layer.
        pre_norm: Whether layer norm is applied before each branch instead of after each residual.
        eps: The epsilon of the layer norms.
        dropout: The dropout rate after the attention and after the feed-forward block.
        sequence_count: The number of sequences in the input.

    >>> layer, x = TransformerLayer(8, 2, 32), jnp.ones((5, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x, jnp.arange(5) < 3).shape
    (5, 8)
    """

    width: int
    heads: int
    hidden: int
    pre_norm: bool = False
    eps: float = 1e-5
    dropout: float = 0.0
    sequence_count: int = 1

    def setup(self) -> None:
        # These attribute names are the keys of the stored parameters.
        self.query, self.key, self.value, self.output, self.contract = (
            linen.Dense(self.width, dot_general=multiply_matrices) for _ in range(5)
        )
        self.expand = linen.Dense(self.hidden, dot_general=multiply_matrices)
        self.attention_norm = linen.LayerNorm(self.eps, use_fast_variance=False)
        self.feed_forward_norm = linen.LayerNorm(self.eps, use_fast_variance=False)

    def __call__(
        self,
        x: Float[Array, "rows width"],
        mask: Bool[Array, "... time"] | None = None,
        *,
        bias: Callable[[Array], Float[Array, "heads time time"]] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "rows width"]:
        """Apply the layer to `x`.

        Args:
            x: The frames of all the sequences.
            mask: True where attention is allowed. It is broadcast to the shape
                (sequence_count, heads, time, time).
            bias: A function from the attention's input to a term that is added to its logits.
            key: A random key, which enables dropout and, on a CPU, the kernels for training.

        Returns:
            An array with the shape of `x`.
        """
        uses_kernels = (
            key is not None and not self.is_initializing() and resolve_backend().uses_cpu_kernels
        )
        is_short = len(x) <= MAX_SHORT_SEQUENCE_LENGTH * self.sequence_count
        activate = apply_stored_gelu if uses_kernels else apply_gelu

        def apply_attention(x: Array) -> Array:
            if uses_kernels and is_short and bias is None:
                return self._apply_short_attention(x, mask)
            return self._apply_attention(x, mask, bias)

        def apply_norm(norm: linen.LayerNorm, x: Array) -> Array:
            if uses_kernels:
                return apply_layer_norm(x, self.eps, **norm.variables["params"])
            return norm(x)

        branches = (
            (self.attention_norm, apply_attention),
            (self.feed_forward_norm, lambda x: self.contract(activate(self.expand(x)))),
        )
        keep_masks = self._draw_keep_masks(len(x), key)
        for (norm, branch), keep_mask in zip(branches, keep_masks, strict=True):
            update = branch(apply_norm(norm, x) if self.pre_norm else x)
            if keep_mask is not None:
                update = jnp.where(keep_mask, update / (1 - self.dropout), 0)
            x = x + update if self.pre_norm else apply_norm(norm, x + update)
        return x

    def _apply_attention(
        self, x: Array, mask: Array | None, bias: Callable[[Array], Array] | None
    ) -> Array:
        split_shape = self.sequence_count, -1, self.heads, self.width // self.heads
        query, key, value = (
            projection(x).reshape(split_shape).swapaxes(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        logits = (query * query.shape[-1] ** -0.5) @ key.mT
        if bias:
            logits += bias(x)[None]
        if mask is not None:
            logits = jnp.where(jnp.broadcast_to(mask, logits.shape), logits, MASKED_LOGIT)
        context = jax.nn.softmax(logits) @ value
        return self.output(context.swapaxes(1, 2).reshape(x.shape))

    def _apply_short_attention(self, x: Array, mask: Array | None) -> Array:
        length = len(x) // self.sequence_count
        depth = self.width // self.heads
        # Without the barrier, XLA fuses each bias with the reshape and does not vectorize it.
        projections = jax.lax.optimization_barrier(
            (self.query(x) * depth**-0.5, self.key(x), self.value(x))
        )
        query, key, value = (rows.reshape(-1, length, self.heads, depth) for rows in projections)
        mask_shape = self.sequence_count, self.heads, length, length
        mask = jnp.broadcast_to(True if mask is None else mask, mask_shape)
        return self.output(apply_short_attention(query, key, value, mask.mT).reshape(x.shape))

    def _draw_keep_masks(self, row_count: int, key: PRNGKeyArray | None) -> list[Array | None]:
        """Return the dropout mask of each of the two branches, or None for no dropout."""
        if key is None or not self.dropout:
            return [None, None]
        shape = row_count // self.sequence_count, self.width
        draw_masks = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, shape))
        masks = draw_masks(jax.random.split(key))
        return [jnp.tile(mask, (self.sequence_count, 1)) for mask in masks]
