"""A run gives the result of its current inputs, and recomputes nothing that is unchanged."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpl_jax
from rpl_jax import InputError, RplWarning
from rpl_jax.ensemble import Job, Placement, fuse, read_run, shuffled_epochs, train
from rpl_jax.ensemble.seed_batches import SeedBatch

X = np.random.default_rng(0).normal(size=(21, 3)).astype(np.float32)
BATCHES = shuffled_epochs(21, batch_size=7, epochs=4)
# JAX passes a constant of this size as an argument, so it is absent from the lowered text.
LARGE_CONSTANT = np.ones(300, np.float32)
SCALE = 1.0


def init_params(key):
    return jax.random.normal(key, (3,))


def compute_loss(params, rows, key):
    return (rows @ params - SCALE * (jnp.asarray(LARGE_CONSTANT) * rows[0, 0]).mean()) ** 2


JOB = Job(init_params, compute_loss, optax.sgd(0.05), X, BATCHES)


@pytest.fixture(autouse=True)
def restore_globals(monkeypatch):
    monkeypatch.setitem(globals(), "LARGE_CONSTANT", LARGE_CONSTANT.copy())
    monkeypatch.setitem(globals(), "SCALE", SCALE)


@pytest.fixture
def trained_seeds(monkeypatch):
    """The seeds for which a training program has run."""
    seeds = set()
    stack_member_arrays = SeedBatch.stack_member_arrays

    def record_seeds(batch):
        seeds.update(batch.seeds.tolist())
        return stack_member_arrays(batch)

    monkeypatch.setattr(SeedBatch, "stack_member_arrays", record_seeds)
    return seeds


def train_fresh(job, seeds):
    """Train through a new function object, which is in no cache."""
    return train(job.replace(loss=partial(job.loss)), seeds)


def assert_same_results(actual, expected):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-5, atol=1e-6)


def change_input(name, job, random, monkeypatch, request):
    """Return `job` after one of its inputs has changed by a random amount."""
    factor = float(random.uniform(2, 4))
    match name:
        case "data":
            data = job.data.copy()
            data[random.integers(len(data))] *= factor
            return job.replace(data=data)
        case "array in place":
            LARGE_CONSTANT[random.integers(300)] += 100 * factor
        case "array rebound":
            monkeypatch.setitem(globals(), "LARGE_CONSTANT", LARGE_CONSTANT * factor)
        case "global":
            monkeypatch.setitem(globals(), "SCALE", SCALE * factor)
        case "function":
            return job.replace(init=lambda key: factor * init_params(key))
        case "optimizer":
            return job.replace(optimizer=optax.sgd(0.05 / factor))
        case "setting":
            return job.replace(average=1 - 1 / factor)
        case "precision":
            return job.replace(precision="BF16_BF16_F32")
        case "JAX setting":
            request.addfinalizer(partial(jax.config.update, "jax_threefry_partitionable", True))
            jax.config.update("jax_threefry_partitionable", False)
    return job


INPUTS = ["data", "array in place", "array rebound", "global", "function", "optimizer", "setting"]
INPUTS += ["precision", "JAX setting"]


@pytest.mark.parametrize("seed", range(2))
def test_resuming_after_any_single_change_equals_a_fresh_run(
    seed, tmp_path, trained_seeds, monkeypatch, request
):
    random = np.random.default_rng(seed)
    job = JOB
    previous = train(job, 2, folder=tmp_path)
    for name in random.permutation(INPUTS):
        job = change_input(name, job, random, monkeypatch, request)
        trained_seeds.clear()
        resumed = train(job, 2, folder=tmp_path)
        assert trained_seeds == {0, 1}, name
        assert name == "precision" or not np.allclose(resumed.params, previous.params), name
        assert_same_results(resumed, train_fresh(job, 2))
        trained_seeds.clear()
        previous = train(job, 2, folder=tmp_path)
        assert_same_results(previous, resumed)
        assert not trained_seeds, name


def test_an_edited_global_reaches_training_and_fusion_without_a_store(monkeypatch):
    def score_rows(params, rows):
        return SCALE * rows @ params

    before = train(JOB, 2)
    scores = fuse(score_rows, before.params, X)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same_results(train(JOB, 2), train_fresh(JOB, 2))
    np.testing.assert_allclose(fuse(score_rows, before.params, X), 3 * scores, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_unchanged_job_is_not_traced_again(is_saved, tmp_path, monkeypatch):
    directory = tmp_path if is_saved else None
    expected = train(JOB, 2, folder=directory)
    monkeypatch.delattr("rpl_jax.ensemble.objective.unpack_model")
    assert_same_results(train(JOB, 2, folder=directory), expected)


def test_state_outside_python_reaches_training(monkeypatch):
    job = JOB.replace(init=lambda key: float(os.environ["RPL_TEST_SCALE"]) * init_params(key))
    monkeypatch.setenv("RPL_TEST_SCALE", "1")
    before = train(job, 2)
    monkeypatch.setenv("RPL_TEST_SCALE", "2")
    assert not np.allclose(train(job, 2).params, before.params)


def test_a_cached_program_does_not_read_an_array_that_was_modified_later(monkeypatch):
    expected = train(JOB, 2)
    original = LARGE_CONSTANT.copy()
    LARGE_CONSTANT[:] = 5
    monkeypatch.setitem(globals(), "LARGE_CONSTANT", original)
    assert_same_results(train(JOB, 2), expected)


def test_a_jax_context_manager_reaches_every_thread():
    with jax.threefry_partitionable(False):
        job = JOB.replace(optimizer=optax.sgd(0.0))
        actual = train(job, 4, placement=Placement(width=1, devices=[0], lanes=2)).params
        keys = [jax.random.split(jax.random.key(seed), 3)[0] for seed in range(4)]
        np.testing.assert_allclose(actual, [init_params(key) for key in keys], rtol=1e-5)
    assert not np.allclose(actual, train(job, 4).params)


def test_a_program_is_compiled_once_until_jax_clears_its_caches():
    def count_compilations():
        with rpl_jax.record_programs() as programs:
            train(JOB, 2)
            rpl_jax.ensemble.eigenvalue_variance(np.ones((2, 3, 4)))
        assert len(programs) == 2
        return sum(program.compile_seconds > 0 for program in programs)

    count_compilations()
    assert count_compilations() == 0
    jax.clear_caches()
    assert count_compilations() == 2


def test_another_keep_best_function_gets_the_step_that_it_chooses(tmp_path, trained_seeds):
    job = JOB.replace(validate=lambda params: ((X @ params - X[:, 0]) ** 2).mean() + 2)
    job = job.replace(validate_every=2)
    # The two agree on every value from 0 to 1.
    lowest = job.replace(keep_best=lambda error: error)
    highest = job.replace(keep_best=lambda error: error if error < 1 else -error)
    results = [train(variant, 1, folder=tmp_path) for variant in (lowest, highest)]
    assert results[0].best_steps != results[1].best_steps
    assert_same_results(results[1], train(highest, 1))
    trained_seeds.clear()
    resumed = [train(variant, 1, folder=tmp_path) for variant in (lowest, highest)]
    assert_same_results(resumed, results)
    assert not trained_seeds


def test_a_checkpoint_is_discarded_for_another_keep_best(tmp_path, monkeypatch):
    monkeypatch.setattr("rpl_jax.ensemble.store.SAVE_INTERVAL_SECONDS", 0)
    job = JOB.replace(validate=lambda params: params[0], validate_every=2)
    errors = [0, 1, 2]

    def keep_first_then_interrupt(value):
        if not errors:
            raise KeyboardInterrupt
        return errors.pop(0)

    with pytest.raises(KeyboardInterrupt):
        train(job.replace(keep_best=keep_first_then_interrupt), 1, folder=tmp_path)
    assert list(tmp_path.glob("under-way-*"))
    keep_last = job.replace(keep_best=lambda value: 5)
    assert train(keep_last, 1, folder=tmp_path).best_steps.tolist() == [12]


def test_a_job_with_a_callback_is_saved_but_never_reused(tmp_path):
    def shift_rows(rows):
        return rows + np.float32(SCALE)

    def compute_shifted_loss(params, rows, key):
        return (jax.pure_callback(shift_rows, rows, rows, vmap_method="sequential") @ params) ** 2

    job = JOB.replace(loss=compute_shifted_loss)
    for scale in 1.0, 2.0:
        globals()["SCALE"] = scale
        with pytest.warns(RplWarning, match="cannot be verified"):
            assert_same_results(train(job, 1, folder=tmp_path), train(job, 1))
    assert len(read_run(tmp_path, job)) == 2


@pytest.mark.parametrize("shape", [(8, 8), (8, 1)])
def test_padding_is_masked_on_the_example_axis(shape):
    def compute_wide_loss(params, rows, key):
        losses = (rows @ params)[:, None] ** 2
        return losses * jnp.arange(1.0, 1 + shape[1])[None]

    job = JOB.replace(loss=compute_wide_loss, batches=shuffled_epochs(21, batch_size=8, epochs=2))
    assert_same_results(train(job.replace(ignores_padding=True), 1), train(job, 1))


@pytest.mark.parametrize(
    ("changes", "seeds", "message"),
    [
        ({}, [0.2, 0.7, 1, 1], "seeds must be an integer, not 0.2"),
        ({}, [0, 1, 1], "holds 1 2 times"),
        ({}, 10**20, "not 100000000000000000000"),
        ({}, [2**32], "not 4294967296"),
        ({}, 2.5, "not 2.5"),
        ({}, True, "not True"),
        ({"validate": sum, "validate_every": 0}, 1, "validate_every must be at least 1, not 0"),
        ({"validate_every": 5}, 1, "validate_every=5 has no effect"),
        ({"average": 1.5}, 1, "not 1.5"),
        ({"loss": lambda w, x, key: w.sum(), "ignores_padding": True}, 1, r"has shape \(\)"),
    ],
)
def test_an_invalid_argument_is_named(changes, seeds, message):
    with pytest.raises(InputError, match=message):
        train(JOB.replace(**changes), seeds)
