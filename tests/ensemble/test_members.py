"""Members with their own hyperparameters, initial parameters and row weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from regression import JOB, MEMBERS, ONE_BATCH, RATES, X, Y, assert_same_results, compute_errors

from rpl_jax import InputError, ensemble, record_programs
from rpl_jax.ensemble import Members, Metric, train


def train_by_hand(optimizer, seed):
    """Train one member of `JOB` with the keys that the manual derives."""
    init_key, plan_key, _ = jax.random.split(jax.random.key(seed), 3)
    plan, _ = JOB.batches.draw_plan(plan_key)

    def run_step(carry, rows):
        weights, state = carry
        batch = jnp.asarray(X)[rows], jnp.asarray(Y)[rows]
        gradients = jax.grad(lambda weights: compute_errors(weights, batch, None).mean())(weights)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(weights, updates), state), None

    weights = JOB.init(init_key)
    return jax.lax.scan(run_step, (weights, optimizer.init(weights)), plan[:36])[0][0]


def test_each_member_has_its_own_rate_and_seed_in_one_program():
    with record_programs() as programs:
        trained = train(JOB, MEMBERS, placement=ONE_BATCH)
    assert len(programs) == 1
    assert trained.seeds.tolist() == [0, 1, 2, 3, 4, 5]
    np.testing.assert_array_equal(trained.hyperparameters["learning_rate"], RATES)
    assert_same_results(trained.params[3], train_by_hand(optax.adam(0.03), seed=3))


def test_members_that_share_a_seed_resume_separately(tmp_path):
    members = MEMBERS.replace(seeds=[7] * 6)
    trained = train(JOB, members, folder=tmp_path, placement=ONE_BATCH)
    assert len(np.unique(trained.params, axis=0)) == 6
    reordered = members.replace(hyperparameters={"learning_rate": RATES[::-1]})
    with record_programs() as programs:
        assert_same_results(train(JOB, reordered, folder=tmp_path), trained[::-1])
    assert not programs
    (saved,) = ensemble.read_run(tmp_path, JOB, members)
    saved_order = saved.hyperparameters["learning_rate"].argsort()
    assert_same_results(saved[saved_order], trained[RATES.argsort()])


def test_members_start_from_their_initial_params():
    params = np.arange(18.0).reshape(6, 3)
    members = Members({"learning_rate": np.zeros(6)}, params=params)
    np.testing.assert_array_equal(train(JOB, members, placement=ONE_BATCH).params, params)


def test_init_loss_and_validate_receive_the_values_that_they_declare():
    job = JOB.replace(
        init=lambda key, scale: jnp.full(3, scale),
        loss=lambda weights, batch, key, *, offset=0: 0 * weights.sum() + offset,
        optimizer=optax.sgd(0.1),
        validate=lambda weights, offset, row_weights: offset + row_weights,
    )
    folds = ensemble.draw_fold_weights(24, 2)
    members = Members({"scale": [1.0, 2.0], "offset": [10, 20]}, row_weights=folds)
    trained = train(job, members, placement=ONE_BATCH)
    assert trained.params[:, 0].tolist() == [1, 2]
    assert trained.losses[:, 0].tolist() == [10, 20]
    np.testing.assert_array_equal(trained.validations[:, 0], folds + np.array([[10], [20]]))


def count_drawn_rows(batches, row_weights):
    rows, mask = jax.jit(batches.draw_plan)(jax.random.key(0), row_weights)
    rows, mask = np.asarray(rows)[: batches.steps], np.asarray(mask)[: batches.steps]
    return np.bincount(rows[mask], minlength=len(row_weights))


def test_an_epoch_reads_a_bootstrap_sample_exactly():
    (counts,) = ensemble.draw_bootstrap_weights(21, 1)
    batches = ensemble.shuffled_epochs(21, batch_size=8, epochs=5)
    assert counts.sum() == 21 and 0 in counts
    np.testing.assert_array_equal(count_drawn_rows(batches, counts), 5 * counts)


@pytest.mark.parametrize(
    "batches",
    [
        ensemble.shuffled_epochs(21, batch_size=7, epochs=1000),
        ensemble.weighted_draws(np.ones(21), batch_size=7, steps=3000),
    ],
    ids=["epochs", "draws"],
)
def test_rows_are_drawn_in_proportion_and_never_with_weight_zero(batches):
    weights = np.float32([0, 0.1, 0.3] * 6 + [0.3, 0, 0])
    counts = count_drawn_rows(batches, weights)
    assert not counts[weights == 0].any()
    np.testing.assert_allclose(counts, 21_000 * weights / weights.sum(), rtol=0.12)


def test_each_row_is_held_out_of_exactly_one_fold():
    assert (ensemble.draw_fold_weights(23, 5).sum(axis=0) == 4).all()


def create_warmup_adam(learning_rate):
    return optax.adam(optax.warmup_cosine_decay_schedule(0, learning_rate, 5, 36, 1e-3))


def create_decayed_sgd(learning_rate):
    # This passes the traced rate to jax.numpy after a branch on it.
    scale = jnp.sqrt(learning_rate) if learning_rate < 0.02 else learning_rate
    return optax.sgd(0.1 * scale)


@pytest.mark.parametrize("create_optimizer", [create_warmup_adam, create_decayed_sgd])
def test_an_optimizer_may_branch_on_a_hyperparameter(create_optimizer):
    members = Members({"learning_rate": [0.0, 0.01, 0.1]})
    trained = train(JOB.replace(optimizer=create_optimizer), members, placement=ONE_BATCH)
    for seed, rate in (0, 0.0), (1, 0.01), (2, 0.1):
        assert_same_results(trained.params[seed], train_by_hand(create_optimizer(rate), seed))


def test_train_all_takes_the_options_of_train(tmp_path):
    jobs = [JOB.replace(optimizer=Partial(create_warmup_adam, rate)) for rate in (0.01, 0.1)]
    job_indices = []
    results = ensemble.train_all(
        jobs,
        [2],
        placement=ONE_BATCH,
        folder=tmp_path,
        callback=lambda job_index, trained: job_indices.append(job_index),
        reduce=np.negative,
    )
    assert_same_results(list(results)[1].outputs[0], -train_by_hand(create_warmup_adam(0.1), 2))
    assert job_indices == [0, 1]
    assert len(list(tmp_path.glob("seed-*"))) == 2


def test_metrics_are_logged_and_never_optimized():
    def compute_logged_loss(weights, batch, key):
        errors = compute_errors(weights, batch, key)
        terms = {"error": errors, "norm": Metric(weights @ weights)}
        return terms, {"is_close": errors < 1, "first": weights[0]}

    job = JOB.replace(loss=compute_logged_loss, ignores_padding=True)
    trained = train(job, MEMBERS, placement=ONE_BATCH)
    expected = train(JOB, MEMBERS, placement=ONE_BATCH)
    assert_same_results((trained.params, trained.losses), (expected.params, expected.losses))
    assert trained.terms.keys() == {"error", "norm", "is_close", "first"}
    assert trained.terms["is_close"][1, 0] < trained.terms["is_close"][1, -1]
    np.testing.assert_allclose(trained.terms["first"][4, -1], trained.params[4, 0], atol=1e-3)


def create_sgd_or_adam(learning_rate):
    return optax.sgd(0.1) if learning_rate == 0 else optax.adam(learning_rate)


@pytest.mark.parametrize(
    ("changes", "members", "message"),
    [
        ({}, Members(), "Members is empty"),
        ({}, Members({"learning_rate": 0.1}), "learning_rate.* is a scalar"),
        ({}, Members({"learning_rate": ["a"]}), "must hold numbers"),
        ({}, MEMBERS.replace(seeds=2), "seeds is for 2 members, but .* is for 6"),
        ({}, Members({"learning_rate": [1.0], "lr": [1.0]}), "hyperparameter 'lr'"),
        ({"optimizer": optax.adam(0.1)}, MEMBERS, "optimizer=optax.adam"),
        ({}, MEMBERS.replace(params=np.ones((6, 4))), r"\(4,\).* where Job.init returns"),
        ({}, MEMBERS.replace(row_weights=np.ones((6, 5))), "for 5 rows, but Job.data has 24"),
        ({}, MEMBERS.replace(row_weights=np.eye(6, 24, -1)), r"row_weights\[0\] must be"),
        (
            {"batches": ensemble.class_draws(Y > 0, classes=2, per_class=2, steps=3)},
            MEMBERS.replace(row_weights=np.ones((6, 24))),
            "does not support row_weights",
        ),
        ({"loss": lambda weights, batch, key: Metric(1.0)}, MEMBERS, "nothing to optimize"),
        ({"optimizer": create_sgd_or_adam}, MEMBERS, "needs the value of a float"),
    ],
)
def test_invalid_members_are_named(changes, members, message):
    with pytest.raises(InputError, match=message):
        train(JOB.replace(**changes), members)
