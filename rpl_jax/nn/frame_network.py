"""The Transformer classifier without its last layer, which belongs to the loss."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from rpl_jax.core.matmul import multiply_matrices

if TYPE_CHECKING:
    from rpl_jax.nn.attention import TransformerLayer


@dataclass(frozen=True)
class FrameNetwork:
    """A linear layer, pre-norm Transformer layers and the mean over time.

    There is no position encoding, since the speaker does not depend on the order of the frames.
    There is no final norm, since an output with a small norm indicates an unknown speaker.

    Attributes:
        width: The dimension of the Transformer layers and of the output.
        depth: The number of Transformer layers.
        heads: The number of attention heads.
        hidden: The hidden dimension of the feed-forward blocks.
        dropout: The dropout rate.

    >>> network = FrameNetwork(width=8, depth=1, heads=2, hidden=16)
    >>> params = network.init(jax.random.key(0), 5)
    >>> network(params, jnp.ones((3, 10, 5)), jnp.ones((3, 10), bool)).shape
    (3, 8)
    """

    width: int
    depth: int
    heads: int
    hidden: int
    dropout: float = 0.0

    def init(self, key: PRNGKeyArray, input_width: int) -> PyTree:
        """Return the initial parameters for frames of dimension `input_width`."""
        layer = self._create_layer(sequence_count=1)
        example = jnp.zeros((1, self.width))
        projection_key, *layer_keys = jax.random.split(key, 1 + self.depth)
        return {
            "project": self._init_projection(projection_key, input_width),
            "layers": [layer.init(layer_key, example) for layer_key in layer_keys],
        }

    def __call__(
        self,
        params: PyTree,
        frames: Float[Array, "batch time inputs"],
        mask: Bool[Array, "batch time"],
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch width"]:
        """Embed each sequence of `frames` where `mask` is True. A `key` enables dropout."""
        layer = self._create_layer(sequence_count=len(frames))
        is_valid = mask[..., None]
        rows = jnp.where(is_valid, frames, 0).reshape(mask.size, -1)
        x: PyTree = multiply_matrices(rows, params["project"])
        for index, layer_params in enumerate(params["layers"]):
            layer_key = None if key is None else jax.random.split(key, self.depth)[index]
            x = layer.apply(layer_params, x, mask[:, None, None], key=layer_key)
        total = jnp.where(is_valid, x.reshape(*mask.shape, -1), 0).sum(axis=1)
        return total / jnp.maximum(is_valid.sum(axis=1), 1)

    def _init_projection(self, key: PRNGKeyArray, input_width: int) -> Array:
        shape = input_width, self.width
        if input_width != self.width:
            return jax.random.uniform(key, shape, minval=-1) / input_width**0.5
        # A square layer starts as a rotation, which preserves the output of a preceding projection.
        # The seeds run in sequence, since two batched QR factorizations at once can deadlock JAX's
        # CPU thread pool.
        draw_rotation = jax.custom_batching.sequential_vmap(
            lambda key: jax.nn.initializers.orthogonal()(key, shape)
        )
        return draw_rotation(key)

    def _create_layer(self, sequence_count: int) -> "TransformerLayer":
        # This import is local so that the other recipes do not import Flax.
        from rpl_jax.nn.attention import TransformerLayer

        return TransformerLayer(
            self.width,
            self.heads,
            self.hidden,
            pre_norm=True,
            dropout=self.dropout,
            sequence_count=sequence_count,
        )
