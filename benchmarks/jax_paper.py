"""The paper recipe in plain JAX and Optax, as a user would write it: `jit(vmap(scan))`."""

import math
from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

WIDTHS = (512, 256, 256, 192)
ANCHOR_COUNT = 50
BATCH_SIZE = 16
# The layers, the reciprocal points, the central points and the radius.
Params = tuple[list[Array], Array, Array, Array]


def init_params(key: Array, dimension: int, class_count: int) -> Params:
    """Return the initial parameters of one seed."""
    reciprocal_key, central_key, *layer_keys = jax.random.split(key, 2 + len(WIDTHS))
    layers = [
        jax.random.uniform(layer_key, shape, minval=-1) * shape[0] ** -0.5
        for layer_key, shape in zip(layer_keys, pairwise((dimension, *WIDTHS)), strict=True)
    ]
    reciprocal = jax.random.normal(reciprocal_key, (class_count + ANCHOR_COUNT, WIDTHS[-1]))
    central = jax.random.normal(central_key, (class_count, WIDTHS[-1]))
    return layers, _normalize_rows(reciprocal), _normalize_rows(central), jnp.zeros(())


def compute_loss(params: Params, x: Array, labels: Array) -> Array:
    """Return one seed's mean loss on the embeddings `x`."""
    layers, reciprocal, central, radius = params
    for weight in layers[:-1]:
        x = jax.nn.relu(jax.nn.standardize(x @ weight, epsilon=1e-5))
    z = x @ layers[-1]
    losses = 5 * jax.nn.relu(jnp.square(z - reciprocal[labels]).mean(-1) - radius + 1)
    for logits in (-(z @ reciprocal.T), _normalize_rows(z @ central.T)):
        losses += optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean()


def prepare_training(
    seeds: int, row_count: int, class_count: int, dimension: int, epochs: int
) -> Callable[[], tuple[Params, Array]]:
    """Return a function that trains `seeds` models, and returns their parameters and losses."""
    optimizer = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.01, momentum=0.9))
    epoch_row_count = BATCH_SIZE * math.ceil(row_count / BATCH_SIZE)

    def train_seed(x: Array, labels: Array, seed: Array) -> tuple[Params, Array]:
        def run_step(
            state: tuple[Params, optax.OptState], rows: Array
        ) -> tuple[tuple[Params, optax.OptState], Array]:
            params, optimizer_state = state
            loss, gradients = jax.value_and_grad(compute_loss)(params, x[rows], labels[rows])
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
            return (optax.apply_updates(params, updates), optimizer_state), loss

        init_key, order_key = jax.random.split(jax.random.key(seed))
        # `scan` needs batches of one size, so repeated rows fill the last batch of an epoch.
        rows = jnp.tile(jnp.arange(epoch_row_count) % row_count, (epochs, 1))
        batches = jax.random.permutation(order_key, rows, axis=1, independent=True)
        params = init_params(init_key, dimension, class_count)
        state = params, optimizer.init(params)
        (params, _), losses = jax.lax.scan(run_step, state, batches.reshape(-1, BATCH_SIZE))
        return params, losses

    train_seeds = jax.jit(jax.vmap(train_seed, in_axes=(None, None, 0)))
    random = np.random.default_rng(0)
    x = random.standard_normal((row_count, dimension), np.float32)
    labels = random.integers(class_count, size=row_count)
    arguments = jax.device_put((x, labels, np.arange(seeds)))

    def train_models() -> tuple[Params, Array]:
        # A GPU would otherwise use TF32, unlike rpl_jax and PyTorch.
        with jax.default_matmul_precision("highest"):
            return jax.block_until_ready(train_seeds(*arguments))

    return train_models


def _normalize_rows(x: Array) -> Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
