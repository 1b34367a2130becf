"""Adapters: the networks that map a speaker embedding to the input of a loss."""

from inspect import signature
from itertools import pairwise
from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from rpl_jax.core.config import Code, Config, Size
from rpl_jax.core.matmul import multiply_matrices
from rpl_jax.core.registry import Registry
from rpl_jax.errors import InputError

# The expected norm of `Residual`'s hidden activations for a unit-length input, at any layer size.
HIDDEN_NORM = 2.4
# The term that `MLP`'s layer norm adds to the variance.
NORM_EPSILON = 1e-5


class Adapter(Config):
    """A network for a single seed, written as two pure functions.

    A subclass declares its settings as annotated fields, and must implement `init` and `__call__`.
    If it sets `name`, `Adapter.of(name)` returns it.
    """

    registry = Registry("adapter")

    def init(self, key: PRNGKeyArray, dimension: int) -> PyTree:
        """Create the initial parameters. A subclass must implement this method.

        Args:
            key: The random key of the seed.
            dimension: The dimension of the input embeddings.

        Returns:
            A pytree of arrays. The entry `batch_stats`, if present, is state that is not trained.
        """
        raise NotImplementedError

    def __call__(
        self, params: PyTree, x: Float[Array, "batch dimension"], key: PRNGKeyArray | None = None
    ) -> PyTree:
        """Apply the network to a batch. A subclass must implement this method.

        Args:
            params: The parameters, with the structure that `init` returns.
            x: The input embeddings, with shape (batch, dimension).
            key: A random key during training, and None during inference.

        Returns:
            The output embeddings, with shape (batch, width). During training, if `params` has
            `batch_stats`, a pair of the output and `{"batch_stats": new_statistics}`.
        """
        raise NotImplementedError


class MLP(Adapter):
    """Linear layers without biases, separated by a parameter-free layer norm and a ReLU.

    Attributes:
        widths: The output dimension of each layer.
    """

    name = "mlp"
    widths: Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)] = (512, 256, 256, 192)

    def init(self, key: PRNGKeyArray, dimension: int) -> list[Array]:
        shapes = list(pairwise((dimension, *self.widths)))
        return [
            jax.random.uniform(layer_key, shape, minval=-1) * shape[0] ** -0.5
            for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        ]

    def __call__(self, params: list[Array], x: Array, key: PRNGKeyArray | None = None) -> Array:
        *hidden_weights, output_weights = params
        for weights in hidden_weights:
            x = _apply_norm_and_relu(multiply_matrices(x, weights))
        return multiply_matrices(x, output_weights)


# With no residuals saved for the gradient, a GPU needs one kernel in each direction.
@jax.checkpoint
def _apply_norm_and_relu(x: Array) -> Array:
    x -= x.mean(axis=-1, keepdims=True)
    return jax.nn.relu(x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + NORM_EPSILON))


class Residual(Adapter):
    """The residual block x + relu(x·A)·B, which starts as the identity because B starts at zero.

    Multiplying the input by a positive factor multiplies the output by the same factor.

    Attributes:
        hidden: The dimension of the hidden layer.
    """

    name = "residual"
    hidden: Size = 64

    def init(self, key: PRNGKeyArray, dimension: int) -> list[Array]:
        scale = HIDDEN_NORM * (2 / self.hidden) ** 0.5
        input_weights = scale * jax.random.normal(key, (dimension, self.hidden))
        return [input_weights, jnp.zeros((self.hidden, dimension))]

    def __call__(self, params: list[Array], x: Array, key: PRNGKeyArray | None = None) -> Array:
        activations = jax.nn.relu(multiply_matrices(x, params[0]))
        return x + multiply_matrices(activations, params[1])


class LinenAdapter(Adapter):
    """An adapter that wraps a Flax Linen module.

    Dropout receives a different key for each seed, and batch norm keeps running statistics.

    Attributes:
        module: The module. If its `__call__` has a parameter named `train`, `training` or
            `deterministic`, the adapter sets it according to whether the module is being trained.
    """

    module: Code

    def init(self, key: PRNGKeyArray, dimension: int) -> PyTree:
        example = jnp.zeros((1, dimension))
        variables = self.module.init(key, example, **self._get_mode_arguments(is_training=False))
        unsupported_collections = variables.keys() - {"params", "batch_stats"}
        if unsupported_collections:
            raise InputError(
                "LinenAdapter.module may have the collections params and batch_stats, but not "
                f"{min(unsupported_collections)}"
            )
        if "batch_stats" not in variables:
            return variables["params"]
        if not self._get_mode_arguments(is_training=True):
            raise InputError(
                "LinenAdapter.module has batch norm but no train parameter; write "
                "__call__(self, x, train) and BatchNorm(use_running_average=not train)"
            )
        return variables

    def __call__(self, params: PyTree, x: Array, key: PRNGKeyArray | None = None) -> PyTree:
        has_state = "batch_stats" in params
        is_training = key is not None
        return self.module.apply(
            params if has_state else {"params": params},
            x,
            rngs={"dropout": key} if is_training else None,
            mutable="batch_stats" if has_state and is_training else False,
            **self._get_mode_arguments(is_training),
        )

    def _get_mode_arguments(self, is_training: bool) -> dict[str, bool]:
        """Return the keyword arguments that tell the module whether it is being trained."""
        arguments = {
            "train": is_training,
            "training": is_training,
            "deterministic": not is_training,
        }
        parameters = signature(self.module.__call__).parameters
        return {name: value for name, value in arguments.items() if name in parameters}


class NNXAdapter(Adapter):
    """An adapter that wraps a Flax NNX module, whose `nnx.Param` variables are trained.

    Dropout receives a different key for each seed, and batch norm keeps running statistics.

    Attributes:
        build: A function `build(dimension, rngs)` that creates the module.
    """

    build: Code

    def init(self, key: PRNGKeyArray, dimension: int) -> PyTree:
        from flax import nnx

        states = nnx.state(self.build(dimension, nnx.Rngs(key)), nnx.Param, nnx.BatchStat)
        params, statistics = map(jax.tree.leaves, states)
        return {"params": params, "batch_stats": statistics} if statistics else params

    def __call__(self, params: PyTree, x: Array, key: PRNGKeyArray | None = None) -> PyTree:
        from flax import nnx

        # The new module's initial values are never read, so the compiler removes them.
        module = self.build(x.shape[-1], nnx.Rngs(0 if key is None else key))
        variables = params if isinstance(params, dict) else {"params": params, "batch_stats": []}
        for variable_type, collection in (nnx.Param, "params"), (nnx.BatchStat, "batch_stats"):
            structure = jax.tree.structure(nnx.state(module, variable_type))
            nnx.update(module, jax.tree.unflatten(structure, variables[collection]))
        if key is None:
            module.eval()
            return module(x)
        module.train()
        z = module(x)
        if not variables["batch_stats"]:
            return z
        return z, {"batch_stats": jax.tree.leaves(nnx.state(module, nnx.BatchStat))}
