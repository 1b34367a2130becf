"""Short batches, state, terms, averaging and optimizers, against a plain reference loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.tree_util import Partial

from rpl_jax import InputError
from rpl_jax.ensemble import (
    Batches,
    Job,
    Placement,
    class_draws,
    fuse,
    shuffled_epochs,
    train,
    train_all,
    weighted_draws,
)

X = np.random.default_rng(0).normal(3, 2, (21, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 3])


class Network(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.8)(x)
        return linen.Dense(1)(linen.Dropout(0.1, deterministic=not train)(x))[:, 0]


def compute_stateful_loss(params, batch, key, train=True):
    y, state = Network().apply(
        params, batch[0], train, rngs={"dropout": key}, mutable="batch_stats"
    )
    return {"error": (y - batch[1]) ** 2, "deviation": y.std()}, state


STATEFUL_JOB = Job(
    lambda key: Network().init(key, X, False),
    compute_stateful_loss,
    optax.adam(0.1),
    (X, Y),
    shuffled_epochs(21, batch_size=8, epochs=3),
    average=0.7,
)


def compute_squared_error(w, batch, key):
    return (batch[0] @ w - batch[1]) ** 2


def build_linear_job(loss=compute_squared_error, **changes):
    job = Job(
        lambda key: jax.random.normal(key, (3,)),
        loss,
        optax.sgd(0.01),
        (X, Y),
        STATEFUL_JOB.batches,
    )
    return job.replace(**changes)


@jax.jit
@partial(jax.grad, has_aux=True)
def compute_gradients(params, variables, batch, key):
    terms, state = compute_stateful_loss(variables | {"params": params}, batch, key)
    return terms["error"].mean() + terms["deviation"], (terms, state)


@pytest.mark.parametrize("width", [1, 3])
def test_state_terms_and_the_average_match_a_reference_loop(width):
    trained = train(STATEFUL_JOB, 3, placement=Placement(width, tuple(jax.devices()[:1])))
    init_key, order_key, step_key = jax.random.split(jax.random.key(2), 3)
    variables = STATEFUL_JOB.init(init_key)
    rows, mask = jax.device_get(jax.jit(STATEFUL_JOB.batches.plan)(order_key))
    moments = STATEFUL_JOB.optimizer.init(variables["params"])
    average = variables
    for step in range(9):
        batch_rows = rows[step][mask[step]]
        batch = X[batch_rows], Y[batch_rows]
        key = jax.random.fold_in(step_key, step)
        gradients, (terms, state) = compute_gradients(variables["params"], variables, batch, key)
        updates, moments = STATEFUL_JOB.optimizer.update(gradients, moments)
        variables = state | {"params": optax.apply_updates(variables["params"], updates)}
        average = optax.incremental_update(variables, average, max(0.3, 1 / (step + 1)))
        for name, term in terms.items():
            assert trained.terms[name][2, step] == pytest.approx(float(term.mean()), rel=1e-4)
    for actual, expected in zip(
        jax.tree.leaves(trained.params), jax.tree.leaves(average), strict=True
    ):
        np.testing.assert_allclose(actual[2], expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(trained.losses, sum(trained.terms.values()), rtol=1e-5)


@pytest.mark.parametrize(("rows", "sizes"), [(330, [64] * 5 + [10]), (5, [5]), (128, [64, 64])])
def test_the_loss_never_receives_padding(rows, sizes):
    def compute_loss(w, batch, key):
        pair_count = (batch[:, None] != batch[None]).sum()
        return {"loss": (w**2).sum(), "size": len(batch), "pairs": pair_count, "sum": batch.sum()}

    job = build_linear_job(
        compute_loss, data=np.arange(rows), batches=shuffled_epochs(rows, batch_size=64, epochs=1)
    )
    terms = train(job, 1).terms
    assert terms["size"][0].tolist() == sizes
    assert terms["pairs"][0].tolist() == [size * (size - 1) for size in sizes]
    assert terms["sum"].sum() == np.arange(rows).sum()


def test_the_mask_of_a_custom_plan_is_applied():
    plan = np.array([[0, 1, 2], [3, 0, 4]]), np.array([[1, 1, 1], [1, 0, 1]], bool)
    job = build_linear_job(
        lambda w, x, key: {"loss": w.sum(), "mean": x.mean()}, data=np.arange(5.0)
    )
    trained = train(job.replace(batches=Batches(lambda key: plan, 2)), 1)
    assert trained.terms["mean"].tolist() == [[1, 3.5]]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.polyak_sgd(),
        optax.lbfgs(),
        optax.chain(optax.adam(0.3), optax.contrib.reduce_on_plateau()),
    ],
    ids=["polyak", "lbfgs", "plateau"],
)
def test_optimizers_that_take_the_loss_converge(optimizer):
    job = build_linear_job(
        optimizer=optimizer, batches=shuffled_epochs(21, batch_size=21, epochs=150)
    )
    losses = train(job, 1).losses
    assert losses[0, -1] < 1e-2 * losses[0, 0]


def test_class_draws_are_balanced_and_repeat_only_where_they_must():
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(5), [9, 4, 2, 6, 4]))
    rows, _ = class_draws(labels, classes=3, per_class=4, steps=200).draw_plan(jax.random.key(0))
    groups = np.asarray(rows).reshape(200, 3, 4)
    assert (labels[groups] == labels[groups[..., :1]]).all()
    assert all(len(set(labels[step[:, 0]])) == 3 for step in groups)
    for group in groups.reshape(-1, 4):
        assert len(set(group)) == (2 if labels[group[0]] == 2 else 4)
    np.testing.assert_allclose(np.bincount(labels[groups].ravel()) / groups.size, 0.2, atol=0.04)
    assert len(np.unique(groups)) == len(labels)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            build_linear_job(batches=shuffled_epochs(1000, batch_size=8, epochs=1)),
            "for 1,000 rows, but Job.data has 21",
        ),
        (
            build_linear_job(batches=weighted_draws(np.ones(20), batch_size=8, steps=1)),
            "for 20 rows",
        ),
        (
            build_linear_job(batches=Batches(lambda key: jnp.array([[0, 21]]), 1)),
            "rows 0 to 21, but Job.data has 21",
        ),
        (
            build_linear_job(batches=Batches(lambda key: jnp.array([[0, 1]]), 5)),
            "has 1 steps, but Batches.steps is 5",
        ),
        (build_linear_job(data=(X, Y[:20])), r"differ in length: \[20, 21\]"),
        (build_linear_job(keep_best=float), "Job.keep_best is set but Job.validate is None"),
        (
            build_linear_job(lambda w, batch, key: (w.sum(), w)),
            "as state.*to log a value, return `loss, ",
        ),
        (
            STATEFUL_JOB.replace(loss=lambda *arguments: compute_stateful_loss(*arguments)[0]),
            "never updates the state .*batch_stats",
        ),
        (
            STATEFUL_JOB.replace(loss=Partial(compute_stateful_loss, train=False)),
            "never updates the state",
        ),
        (
            build_linear_job(
                Partial(lambda decay, w, batch, key: w.sum() if decay > 0 else 0, 0.1)
            ),
            r"test_full_step\.py, line \d+: .*jnp\.where",
        ),
    ],
)
def test_a_job_that_would_give_wrong_results_is_rejected(job, message):
    with pytest.raises(InputError, match=message):
        train(job, 1)


def test_jobs_that_cannot_share_a_program_name_the_field_and_the_fix():
    job = build_linear_job()
    with pytest.raises(InputError, match=r"job 1 differs .* in optimizer.*Partial\(optax"):
        train_all([job, job.replace(optimizer=optax.sgd(0.02))], 1)


def test_bound_arrays_are_never_padded_with_zeros():
    def compute_loss(scales, w, batch, key):
        return scales.mean() * (batch[0] @ w - batch[1]) ** 2

    job = build_linear_job()
    jobs = [job.replace(loss=Partial(compute_loss, np.ones(size))) for size in (1, 2, 1)]
    for trained in train_all(jobs, 2):
        np.testing.assert_allclose(trained.params, train(job, 2).params, rtol=1e-5)


def test_weights_are_not_a_mask():
    def scale_rows(scale, x):
        return scale * x

    params = np.float32([1, 2, 4])
    rows = np.ones((2, 1))
    assert fuse(scale_rows, params, rows, weights=np.array([0.5, 0, 0.25])).tolist() == [[2], [2]]
    with pytest.raises(InputError, match="pass numbers as weights="):
        fuse(scale_rows, params, rows, kept=np.array([0.5, 0, 0.25]))
    with pytest.raises(InputError, match="not all 0"):
        fuse(scale_rows, params, rows, kept=np.zeros(3, bool))
