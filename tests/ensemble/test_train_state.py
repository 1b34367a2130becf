"""`init_state` and `run_steps` under a user's own `jit` and `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from rpl_jax import InputError
from rpl_jax.ensemble import Batches, Job, TrainState, init_state, run_steps, shuffled_epochs, train

INPUTS = np.random.default_rng(0).normal(size=(21, 3))
TARGETS = INPUTS @ [1, -2, 3]
STEP_COUNT = 9


def compute_loss(targets, params, batch, key):
    noise = 0.1 * jax.random.normal(key)
    error = (batch["inputs"] @ params - targets[batch["index"]] + noise) ** 2
    return {"error": error}


JOB = Job(
    init=lambda key: jax.random.normal(key, (3,)),
    loss=Partial(compute_loss, TARGETS),
    optimizer=Partial(optax.sgd, 0.05, momentum=0.5),
    data={"inputs": INPUTS, "index": np.arange(21)},
    batches=shuffled_epochs(21, batch_size=8, epochs=3),
)


def draw_masked_plan(key):
    rows = jax.random.randint(key, (STEP_COUNT, 4), 0, 21)
    return rows, jnp.arange(4)[None] < 3 + jnp.arange(STEP_COUNT)[:, None] % 2


def assert_trees_close(actual, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), actual, expected)


@pytest.mark.parametrize(
    "job",
    [
        JOB,
        JOB.replace(average=0.7, ignores_padding=True),
        JOB.replace(batches=Batches(draw_masked_plan, STEP_COUNT)),
    ],
    ids=["short batches", "average and mask", "plan without sizes"],
)
def test_jit_and_vmap_of_the_core_equal_train(job):
    def train_seed(seed):
        return run_steps(job, init_state(job, seed), STEP_COUNT)

    seeds = np.uint32([4, 0, 2**32 - 1])
    states = jax.jit(jax.vmap(train_seed))(seeds)
    trained = train(job, seeds)
    assert isinstance(states, TrainState)
    assert states.step.tolist() == [STEP_COUNT] * 3
    assert_trees_close(states.output_params, trained.params)
    assert_trees_close(states.curves, {"loss": trained.losses, **trained.terms})
    assert np.allclose(states.params, trained.params, atol=1e-4) == (job.average is None)


def test_steps_can_be_divided_among_calls_and_stop_at_the_last_step():
    expected = run_steps(JOB, init_state(JOB, 5), 1000)
    assert expected.step == STEP_COUNT
    states = jax.vmap(partial(init_state, JOB))(jnp.array([5, 6]))
    run_four_steps = jax.jit(jax.vmap(lambda state: run_steps(JOB, state, 4)))
    steps = []
    for _ in range(4):
        states = run_four_steps(states)
        steps.append(int(states.step[0]))
    assert steps == [4, 8, 9, 9]
    assert_trees_close(jax.tree.map(lambda leaf: leaf[0], states), expected)


def test_training_can_be_differentiated_with_respect_to_the_learning_rate():
    def compute_last_loss(rate):
        job = JOB.replace(optimizer=optax.sgd(rate), ignores_padding=True)
        return run_steps(job, init_state(job, 0), 4).curves["loss"][3]

    compute_loss_and_slope = jax.jit(jax.value_and_grad(compute_last_loss))
    (low, _), (_, slope), (high, _) = map(compute_loss_and_slope, (0.049, 0.05, 0.051))
    assert float(slope) == pytest.approx(float(high - low) / 0.002, rel=1e-2)


def test_invalid_arguments_of_the_core_are_named():
    with pytest.raises(InputError, match=r"seed must be from 0 .* not -1"):
        init_state(JOB, -1)
    with pytest.raises(InputError, match=r"for 30 rows, but Job\.data has 21"):
        init_state(JOB.replace(batches=shuffled_epochs(30, batch_size=8, epochs=1)), 0)
    with pytest.raises(InputError, match="step_count must be at least 0, not -1"):
        run_steps(JOB, init_state(JOB, 0), -1)
