"""Rules that stop and replace members."""

import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from regression import (
    JOB,
    MEMBERS,
    ONE_BATCH,
    RATES,
    THREE_BATCHES,
    VALIDATED_JOB,
    assert_same_results,
    compute_mean_error,
)

from rpl_jax import InputError, ensemble, record_programs
from rpl_jax.ensemble import Population, PopulationBasedTraining, SuccessiveHalving, store, train
from rpl_jax.ensemble.chunks import SeedBatchRun

HALVING = SuccessiveHalving(first_step=8, factor=2)
EVOLUTION = PopulationBasedTraining({"learning_rate": (1e-4, 0.11)})


@pytest.fixture
def chunk_calls(monkeypatch):
    """The last step of each chunk that is trained."""
    stops = []
    train_chunk = SeedBatchRun.train_chunk

    def record_chunk(run, stop, *arguments):
        stops.append(stop)
        train_chunk(run, stop, *arguments)

    monkeypatch.setattr(SeedBatchRun, "train_chunk", record_chunk)
    return stops


def test_successive_halving_stops_the_worst_members_and_frees_their_slots(chunk_calls):
    complete = train(VALIDATED_JOB, MEMBERS, placement=ONE_BATCH)
    chunk_calls.clear()
    trained = train(VALIDATED_JOB, MEMBERS, placement=THREE_BATCHES, rule=HALVING)
    assert sorted(trained.step_counts) == [8, 8, 8, 16, 32, 36]
    assert chunk_calls == [4] * 3 + [8] * 3 + [12] * 2 + [16] * 2 + [20, 24, 28, 32, 36]
    first_survivors = np.flatnonzero(trained.step_counts > 8)
    assert set(first_survivors) == set(complete.validations[:, 1].argsort()[:3])
    for index, step_count in enumerate(trained.step_counts):
        assert_same_results(trained.losses[index, :step_count], complete.losses[index, :step_count])
        assert np.isnan(trained.losses[index, step_count:]).all()
        final_error = compute_mean_error(trained.params[index])
        assert_same_results(trained.validations[index, -1], final_error)
    assert not trained.diverged().any()


def test_a_single_wide_batch_is_narrowed():
    def keep_second(population):
        return population[population.indices == 1]

    placement = ONE_BATCH._replace(width=None)
    with record_programs() as programs:
        trained = train(VALIDATED_JOB, MEMBERS, placement=placement, rule=keep_second)
    assert trained.step_counts.tolist() == [4, 36, 4, 4, 4, 4]
    seed_shapes = [program.shapes[-1].shape for program in programs if "init" in program.name]
    assert seed_shapes == [(6,), (1,)]


@pytest.mark.parametrize("optimizer", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_a_member_continues_from_its_parent_with_new_hyperparameters(optimizer):
    def freeze_copies_of_first(population):
        rates = np.where(population.indices == 0, RATES[0], 0)
        parents = np.zeros(6, int) if population.step == 4 else population.indices
        return population.replace(parents=parents, hyperparameters={"learning_rate": rates})

    job = VALIDATED_JOB.replace(optimizer=optimizer)
    trained = train(job, MEMBERS, placement=THREE_BATCHES, rule=freeze_copies_of_first)
    assert_same_results(trained.validations[1:, -1], np.full(5, trained.validations[0, 0]))
    assert trained.validations[0, -1] < trained.validations[0, 0]
    assert trained.hyperparameters["learning_rate"].tolist() == [RATES[0], 0, 0, 0, 0, 0]


def test_population_based_training_perturbs_copies_of_the_best():
    indices = np.array([2, 3, 5, 8])
    errors = np.array([[0.5], [np.inf], [0.1], [0.7]])
    values = {"learning_rate": np.array([0.01, 0.02, 0.1, 0.04]), "decay": np.arange(4)}
    decision = EVOLUTION(Population(10, 9, indices, errors, values, indices))
    assert decision.parents.tolist() == [2, 5, 5, 8]
    assert decision.hyperparameters["decay"].tolist() == [0, 2, 2, 3]
    rates = decision.hyperparameters["learning_rate"].round(6).tolist()
    assert rates in ([0.01, 0.08, 0.1, 0.04], [0.01, 0.11, 0.1, 0.04])


@pytest.mark.parametrize("rule", [HALVING, EVOLUTION], ids=["halving", "evolution"])
def test_a_rule_resumes_after_an_interruption(rule, tmp_path, chunk_calls, monkeypatch):
    def interrupt_at_step_20(population):
        if population.step == 20:
            raise KeyboardInterrupt
        return rule(population)

    monkeypatch.setattr(store, "SAVE_INTERVAL_SECONDS", 0)
    job = VALIDATED_JOB.replace(keep_best=float)
    options = {"placement": THREE_BATCHES, "folder": tmp_path}
    expected = train(job, MEMBERS, placement=THREE_BATCHES, rule=rule)
    with pytest.raises(KeyboardInterrupt):
        train(job, MEMBERS, rule=interrupt_at_step_20, **options)
    chunk_calls.clear()
    assert_same_results(train(job, MEMBERS, rule=rule, **options), expected)
    assert min(chunk_calls) == 20
    chunk_calls.clear()
    assert_same_results(train(job, MEMBERS, rule=rule, **options), expected)
    assert not chunk_calls
    assert_same_results(ensemble.read_run(tmp_path, job, MEMBERS), [expected])


def test_the_results_of_another_rule_are_neither_reused_nor_lost(tmp_path, chunk_calls):
    rules = HALVING, HALVING.replace(min_members=2), lambda population: population[:0]
    options = {"placement": THREE_BATCHES, "folder": tmp_path}
    results = [train(VALIDATED_JOB, MEMBERS, rule=rule, **options) for rule in rules]
    assert [sum(trained.step_counts == 36) for trained in results] == [1, 2, 0]
    chunk_calls.clear()
    resumed = [train(VALIDATED_JOB, MEMBERS, rule=rule, **options) for rule in rules]
    assert_same_results(resumed, results)
    assert not chunk_calls


def test_a_rule_compares_the_members_of_several_jobs():
    jobs = [VALIDATED_JOB.replace(optimizer=Partial(optax.adam, rate)) for rate in RATES]
    results = list(ensemble.train_all(jobs, 1, placement=THREE_BATCHES, rule=HALVING))
    assert [trained.step_counts[0] for trained in results] == [8, 36, 8, 32, 8, 16]
    with pytest.raises(InputError, match="a parent from another job"):
        rule = PopulationBasedTraining({})
        list(ensemble.train_all(jobs, 1, placement=THREE_BATCHES, rule=rule))


@pytest.mark.parametrize(
    ("job", "rule", "message"),
    [
        (JOB, HALVING, "Job.validate is None"),
        (VALIDATED_JOB.replace(validate=abs), HALVING, r"returns the shapes \[\(3,\)\]"),
        (VALIDATED_JOB.replace(validate_every=36), HALVING, "would never run"),
        (VALIDATED_JOB, lambda population: None, "not NoneType"),
        (VALIDATED_JOB, lambda population: population[[0, 0]], "at most once"),
        (VALIDATED_JOB, lambda population: population.replace(parents=[9] * 6), "a parent"),
        (VALIDATED_JOB, lambda population: population.replace(hyperparameters={}), r"\{\}, not"),
        (VALIDATED_JOB, PopulationBasedTraining({"lr": (0, 1)}), "bounds names 'lr'"),
    ],
)
def test_an_invalid_rule_is_named(job, rule, message):
    with pytest.raises(InputError, match=message):
        train(job, MEMBERS, placement=THREE_BATCHES, rule=rule)
