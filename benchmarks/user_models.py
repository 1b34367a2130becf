"""Six models as users write them, trained by the engine and by a plain `jit(vmap(scan))`."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, PRNGKeyArray, PyTree

from rpl_jax import ensemble

from .harness import Row

SEED_COUNT = 30
REPEATS = 3
# Rounding differences grow as training goes on, so only the first steps are compared.
COMPARED_STEPS = 20
CLASS_COUNT = 10


class MLP(nn.Module):
    """Two hidden layers of `width` units."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(self.width)(x))
        x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(CLASS_COUNT)(x)


class CNN(nn.Module):
    """Two convolutions with batch norm and pooling."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for features in (16, 32):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(CLASS_COUNT)(x.reshape(len(x), -1))


class GRU(nn.Module):
    """A recurrent layer, classified from its last output."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(CLASS_COUNT)(nn.RNN(nn.GRUCell(64))(x)[:, -1])


class Transformer(nn.Module):
    """Two pre-norm blocks with dropout, classified from the mean token."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(64)(x) + self.param("positions", nn.initializers.normal(), (x.shape[1], 64))
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(128)(nn.LayerNorm()(x)))
            x += nn.Dropout(0.1, deterministic=False)(nn.Dense(64)(hidden))
        return nn.Dense(CLASS_COUNT)(x.mean(axis=1))


class Case(NamedTuple):
    """A model with the settings of its training."""

    module: nn.Module
    input_shape: tuple[int, ...]
    optimizer: optax.GradientTransformation
    row_count: int
    batch_size: int
    epochs: int


# The engine was tuned on the first three.
CASES = {
    "narrow MLP": Case(MLP(48), (64,), optax.adamw(1e-3), 2048, 32, 30),
    "wide MLP": Case(MLP(320), (192,), optax.adamw(1e-3), 2048, 16, 2),
    "CNN": Case(CNN(), (16, 16, 3), optax.sgd(0.01, momentum=0.9), 256, 32, 1),
    "GRU": Case(GRU(), (20, 16), optax.adam(1e-3), 2048, 32, 1),
    "Transformer": Case(Transformer(), (16, 16), optax.adamw(1e-3), 512, 16, 1),
    "logistic regression": Case(nn.Dense(CLASS_COUNT), (100,), optax.sgd(0.1), 2048, 64, 100),
}


def measure_cases(quick: bool) -> list[Row]:
    """Time the engine and plain JAX on each of the six models."""
    return [measure_case(name, case, 4 if quick else SEED_COUNT) for name, case in CASES.items()]


def measure_case(name: str, case: Case, seed_count: int) -> Row:
    """Return the best of several alternating runs, and check that their losses agree."""
    workloads = prepare_engine(case, seed_count), prepare_plain_jax(case, seed_count)
    seconds: list[float] = []
    losses = []
    for workload in workloads * (1 + REPEATS):
        start_time = time.perf_counter()
        losses.append(workload()[:, :COMPARED_STEPS])
        seconds.append(time.perf_counter() - start_time)
    np.testing.assert_allclose(losses[0], losses[1], rtol=1e-3, err_msg=name)
    return {
        "case": f"{name}, against plain JAX",
        "unit": "s",
        "ours": min(seconds[2::2]),
        "peer": min(seconds[3::2]),
        "cold_seconds": seconds[0],
    }


def create_job(case: Case) -> ensemble.Job:
    """Return the job that trains `case` on noisy copies of a random input for each class."""
    random = np.random.default_rng(0)
    labels = random.integers(CLASS_COUNT, size=case.row_count, dtype=np.int32)
    means = random.standard_normal((CLASS_COUNT, *case.input_shape), np.float32)
    inputs = 0.2 * means[labels] + random.standard_normal(means[labels].shape, np.float32)

    def init_variables(key: PRNGKeyArray) -> PyTree:
        return case.module.init(key, jnp.zeros((1, *case.input_shape)))

    def compute_loss(variables: PyTree, batch: PyTree, key: PRNGKeyArray) -> PyTree:
        x, y = batch
        logits, state = case.module.apply(variables, x, rngs=key, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

    batches = ensemble.shuffled_epochs(
        case.row_count, batch_size=case.batch_size, epochs=case.epochs
    )
    return ensemble.Job(init_variables, compute_loss, case.optimizer, (inputs, labels), batches)


def prepare_engine(case: Case, seed_count: int) -> Callable[[], np.ndarray]:
    """Return a function that trains `case` with the engine, and returns the losses."""
    job = create_job(case)
    return lambda: ensemble.train(job, seed_count).losses


def prepare_plain_jax(case: Case, seed_count: int) -> Callable[[], np.ndarray]:
    """Return a function that trains `case` without the engine, and returns the losses."""
    job = create_job(case)
    program = jax.jit(build_plain_training(job, case.optimizer))
    arguments = jax.device_put((job.data, np.arange(seed_count)))
    return lambda: jax.device_get(program(*arguments))[1]


def build_plain_training(
    job: ensemble.Job, optimizer: optax.GradientTransformation
) -> Callable[[PyTree, Array], PyTree]:
    """Return a `vmap(scan)` of the data and the seeds, with the engine's keys and batches."""

    def train_seed(data: PyTree, seed: Array) -> PyTree:
        init_key, plan_key, loss_key = jax.random.split(jax.random.key(seed), 3)
        state = job.init(init_key)
        params = state.pop("params")
        batch_rows = job.batches.draw_plan(plan_key)[0][: job.batches.steps]

        def train_step(carry: PyTree, step: PyTree) -> PyTree:
            params, state, optimizer_state = carry
            index, rows = step
            batch = jax.tree.map(lambda column: column[rows], data)
            key = jax.random.fold_in(loss_key, index)
            (loss, state), gradients = jax.value_and_grad(
                lambda params: job.loss({"params": params, **state}, batch, key), has_aux=True
            )(params)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
            return (optax.apply_updates(params, updates), state, optimizer_state), loss

        carry = params, state, optimizer.init(params)
        carry, losses = jax.lax.scan(train_step, carry, (jnp.arange(len(batch_rows)), batch_rows))
        return carry[:2], losses

    return jax.vmap(train_seed, in_axes=(None, 0))
