"""Runs that are validated, interrupted, extended and reduced."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from rpl_jax.core.programs import Program
from rpl_jax.ensemble import Job, Placement, chunks, shuffled_epochs, store, train
from rpl_jax.ensemble.collector import Reduction
from rpl_jax.ensemble.engine import train_jobs

INPUTS = np.random.default_rng(0).normal(size=(21, 3)).astype(np.float32)
TRUE_WEIGHTS = np.float32([1, -2, 3])


def compute_loss(params, rows, key):
    return {"error": (rows @ (params - TRUE_WEIGHTS) + 0.1 * jax.random.normal(key)) ** 2}


JOB = Job(
    init=lambda key: jax.random.normal(key, (3,)),
    loss=compute_loss,
    optimizer=optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(1)), optax.adam(0.02)),
    data=INPUTS,
    batches=shuffled_epochs(21, batch_size=8, epochs=100),
    average=0.5,
)
VALIDATED_JOB = JOB.replace(
    validate=lambda params: params, validate_every=20, keep_best=lambda params: abs(params[2] - 1.5)
)
SERIAL = Placement(width=1, devices=[0], lanes=1)


def assert_same_results(actual, expected):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-4, atol=1e-6)


@pytest.fixture
def training_calls(monkeypatch):
    """The first seed of each call that runs steps. The call numbered `failing_call` raises."""
    calls = SimpleNamespace(seeds=[], failing_call=None)
    call_program = Program.__call__

    def record_call(program, members, *arguments):
        if program._function is not chunks._init_seed_batch:
            seeds_or_state = members[1]
            calls.seeds.append(int(getattr(seeds_or_state, "seed", seeds_or_state)[0]))
            if len(calls.seeds) == calls.failing_call:
                raise KeyboardInterrupt
        return call_program(program, members, *arguments)

    monkeypatch.setattr(Program, "__call__", record_call)
    return calls


def test_each_seed_keeps_its_best_step():
    trained = train(VALIDATED_JOB, 4, placement=SERIAL)
    best_indices = np.abs(trained.validations[..., 2] - 1.5).argmin(axis=1)
    assert trained.best_steps.tolist() == (20 * (best_indices + 1)).tolist()
    assert len(set(best_indices)) > 1
    np.testing.assert_array_equal(trained.params, trained.validations[np.arange(4), best_indices])
    assert_same_results(trained.validations[:, -1], train(JOB, 4, placement=SERIAL).params)
    assert_same_results(train(VALIDATED_JOB, 4, placement=SERIAL._replace(width=4)), trained)


@pytest.mark.parametrize("job", [JOB, VALIDATED_JOB], ids=["plain", "validated"])
def test_an_interrupted_run_resumes_between_seeds_and_within_a_seed(
    job, tmp_path, training_calls, monkeypatch
):
    expected = train(job, 2, placement=SERIAL)
    monkeypatch.setattr(chunks, "DEFAULT_CHUNK_SIZE", 20)
    monkeypatch.setattr(store, "SAVE_INTERVAL_SECONDS", 0)
    training_calls.seeds.clear()
    training_calls.failing_call = 15 + 6
    with pytest.raises(KeyboardInterrupt):
        train(job, 2, folder=tmp_path, placement=SERIAL)
    training_calls.seeds.clear()
    assert_same_results(train(job, 2, folder=tmp_path, placement=SERIAL), expected)
    assert training_calls.seeds == [1] * 10
    assert not list(tmp_path.glob("under-way*"))


def test_a_run_is_extended_by_its_missing_and_corrupt_seeds(tmp_path, training_calls):
    train(JOB, 30, folder=tmp_path, placement=SERIAL)
    next(tmp_path.glob("seed-*-7.npz")).write_bytes(b"truncated")
    training_calls.seeds.clear()
    extended = train(JOB, 60, folder=tmp_path, placement=SERIAL)
    assert training_calls.seeds == [7, *range(30, 60)]
    assert_same_results(extended, train(JOB, 60))


@pytest.mark.parametrize(
    "changes",
    [
        {"data": 2 * INPUTS},
        {"average": 0.9},
        {"optimizer": optax.sgd(0.1)},
        {"keep_best": lambda params: params[0]},
    ],
)
def test_the_results_of_another_job_are_never_reused(tmp_path, changes):
    train(VALIDATED_JOB, 1, folder=tmp_path, placement=SERIAL)
    job = VALIDATED_JOB.replace(**changes)
    resumed = train(job, 1, folder=tmp_path, placement=SERIAL)
    assert_same_results(resumed, train(job, 1, placement=SERIAL))


def test_batches_are_reported_and_reduced_as_they_finish():
    seeds = [5, 3, 9]
    expected = train(JOB, seeds, placement=SERIAL)
    batches = []
    reduced = train(
        JOB,
        seeds,
        callback=batches.append,
        reduce=lambda params: {"sum": params.sum()},
        placement=SERIAL,
    )
    assert [batch.seeds.tolist() for batch in batches] == [[5], [3], [9]]
    assert_same_results(batches[1].terms["error"][0], expected.losses[1])
    assert_same_results(reduced.outputs["sum"], expected.params.sum(axis=1))
    assert reduced.params is None
    assert not reduced.diverged().any()


def test_a_saved_reduction_resumes_from_its_blocks_and_from_unreduced_seeds(
    tmp_path, training_calls
):
    blocks = []

    def sum_params(trained):
        blocks.append(trained.seeds.tolist())
        outputs = {"totals": {"params": trained.params.sum(axis=1)}}
        return trained.replace(params=None, terms={}, outputs=outputs)

    def train_reduced(seeds, **options):
        reductions = [Reduction(sum_params, block_size=3, fingerprint="0123")]
        ((_, reduced),) = train_jobs(
            [JOB], [np.uint32(seeds)], folder=tmp_path, reductions=reductions, **options
        )
        return reduced

    def interrupt_at_seed_4(job_index, trained):
        if 4 in trained.seeds:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_reduced([0, 1, 2, 3, 4], placement=SERIAL, callback=interrupt_at_seed_4)
    training_calls.seeds.clear()
    seeds = [9, 8, 7, 6, 5, 4, 3, 2, 0]
    reduced = train_reduced(seeds, placement=SERIAL._replace(width=4))
    assert training_calls.seeds == [9, 5]
    assert blocks == [[0, 1, 2], [4, 3, 9], [8, 7, 6], [5]]
    assert reduced.seeds.tolist() == seeds
    expected = train(JOB, seeds, placement=SERIAL)
    assert_same_results(reduced.outputs["totals"]["params"], expected.params.sum(axis=1))
    assert not list(tmp_path.glob("training/*"))
