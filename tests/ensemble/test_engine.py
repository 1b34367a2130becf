"""The executor: seeds, shared programs, placement and memory."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.tree_util import Partial

from rpl_jax import InputError, record_programs
from rpl_jax.ensemble import Job, Placement, shuffled_epochs, train, train_all, weighted_draws
from rpl_jax.ensemble.batch_training import plan_group
from rpl_jax.ensemble.placement import plan_placement
from rpl_jax.ensemble.preparation import prepare_job
from rpl_jax.ensemble.seed_batches import Member, ProgramGroup, SeedBatch

TRUE_WEIGHTS = np.float32([1, -2, 3])


def init_params(key):
    return {"w": jax.random.normal(key, (3,))}


def compute_loss(params, batch, key):
    x, y = batch
    return (x @ params["w"] - y) ** 2


def build_job(row_count=21, rate=0.05, epochs=4):
    x = np.random.default_rng(0).normal(size=(row_count, 3)).astype(np.float32)
    return Job(
        init=init_params,
        loss=compute_loss,
        optimizer=Partial(optax.sgd, rate),
        data=(x, x @ TRUE_WEIGHTS),
        batches=shuffled_epochs(row_count, batch_size=8, epochs=epochs),
        ignores_padding=True,
    )


def test_every_seed_converges_along_a_different_trajectory():
    trained = train(build_job(epochs=40), 3)
    np.testing.assert_allclose(trained.params["w"], np.tile(TRUE_WEIGHTS, (3, 1)), atol=1e-2)
    assert trained.losses.shape == (3, 120)
    assert len(set(trained.losses[:, 0])) == 3


@pytest.mark.parametrize(
    ("width", "device_count", "thread_count"), [(7, 1, 1), (1, 1, 2), (2, 2, 1), (1, 2, 1)]
)
def test_a_seed_does_not_depend_on_its_batch_or_placement(width, device_count, thread_count):
    placement = Placement(width, tuple(jax.devices()[:device_count]), thread_count)
    batched = train(build_job(), 7, placement=placement)
    single = train(build_job(), [5])
    np.testing.assert_allclose(batched.params["w"][5], single.params["w"][0], rtol=1e-5)
    np.testing.assert_allclose(batched.losses[5], single.losses[0], rtol=1e-4)


def test_an_epoch_reads_each_row_once_and_keeps_the_short_batch():
    batches = shuffled_epochs(21, batch_size=8, epochs=3)
    plan = jax.jit(batches.plan)(jax.random.key(1))
    rows, mask = (np.asarray(array)[: batches.steps] for array in plan)
    assert mask.sum(axis=1).tolist() == [8, 8, 5] * 3
    epochs = rows[mask].reshape(3, 21)
    assert (np.sort(epochs) == np.arange(21)).all()
    assert (epochs[0] != epochs[1]).any()


def test_draws_follow_their_weights():
    rows, _ = weighted_draws([3, 0, 1], batch_size=100, steps=40).draw_plan(jax.random.key(0))
    np.testing.assert_allclose(np.bincount(np.ravel(rows)) / 4000, [0.75, 0, 0.25], atol=0.03)


@pytest.mark.parametrize("width", [1, 4])
def test_jobs_of_unequal_size_match_the_same_jobs_trained_separately(width):
    jobs = [build_job(row_count=21), build_job(row_count=70, rate=0.01), build_job(row_count=5)]
    placement = Placement(width, tuple(jax.devices()))
    for job, actual in zip(jobs, train_all(jobs, 3, placement=placement), strict=True):
        expected = train(job, 3)
        np.testing.assert_allclose(actual.params["w"], expected.params["w"], rtol=1e-4)
        np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-3)


def test_another_row_count_or_rate_compiles_nothing():
    train(build_job(), 2)
    with record_programs() as programs:
        train(build_job(row_count=26, rate=0.01), 2)
    assert [program.compile_seconds for program in programs] == [0]


def test_validation_runs_at_each_interval_and_at_the_end():
    job = build_job().replace(validate=lambda params: params["w"], validate_every=5)
    trained = train(job, 2)
    assert trained.validations.shape == (2, 3, 3)
    np.testing.assert_array_equal(trained.validations[:, -1], trained.params["w"])
    np.testing.assert_allclose(trained.params["w"], train(build_job(), 2).params["w"], rtol=1e-5)


def test_a_linen_module_trains_with_adam():
    module = linen.Dense(1)
    job = build_job(epochs=60).replace(
        init=lambda key: module.init(key, jnp.zeros((1, 3))),
        loss=lambda params, batch, key: (module.apply(params, batch[0])[:, 0] - batch[1]) ** 2,
        optimizer=optax.adam(0.1),
    )
    assert train(job, 2).losses[:, -1].max() < 1e-2


def test_divergence_is_detected():
    assert train(build_job(rate=5.0), 2).diverged().all()
    assert not train(build_job(), 2).diverged().any()


@pytest.mark.parametrize("seeds", [0, -3, 10**9, [-1], [2**32]])
def test_seeds_outside_the_limits_are_rejected(seeds):
    with pytest.raises(InputError, match="seeds must be"):
        train(build_job(), seeds)


def test_a_model_too_large_for_memory_is_rejected():
    def init_huge_params(key):
        return {**init_params(key), "huge": jnp.zeros((10**6, 10**6))}

    with pytest.raises(InputError, match="lower the"):
        train(build_job().replace(init=init_huge_params), 2)


@pytest.mark.parametrize(
    ("seed_count", "seed_bytes", "width"),
    [(1, 1, 1), (30, 1, 8), (3200, 1, 800), (4000, 1, 500), (3200, 4, 200)],
)
def test_accelerators_get_equal_batches_as_wide_as_memory_allows(seed_count, seed_bytes, width):
    gpu = SimpleNamespace(
        platform="gpu", process_index=0, memory_stats=lambda: {"bytes_limit": 1000}
    )
    requested = Placement(devices=[gpu] * 4)
    plan = plan_placement(requested, seed_count, 1, lambda placement: seed_bytes * placement.width)
    assert plan.placement == (width, (gpu,) * 4, 1)
    assert seed_bytes * width <= plan.memory <= 1.5 * seed_bytes * width


def test_the_plan_counts_validation_and_the_data_of_each_job():
    def plan_memory(*jobs):
        members = [
            Member(prepare_job(job), np.uint32(0), index, 0, {}) for index, job in enumerate(jobs)
        ]
        group = ProgramGroup(members)
        placement = Placement(4, jax.devices()[:1], 1)
        return plan_group(group, placement, None, is_chunked=bool(jobs[0].validate)).memory

    plain = build_job()
    validated = plain.replace(validate=lambda params: params["w"][0] * jnp.arange(100_000))
    assert plan_memory(validated) > plan_memory(plain) + 4 * 400_000
    large = build_job(row_count=4096)
    assert plan_memory(large, large.replace()) > plan_memory(large) + 3 * large.data[0].nbytes


def test_an_accelerator_starts_a_batch_before_it_fetches_the_previous_one(monkeypatch):
    events = []
    for name in "stack_member_arrays", "split_results":

        def record_call(batch, *outputs, method=getattr(SeedBatch, name)):  # noqa: B008
            events.append(("fetch" if outputs else "start", batch.seeds[0]))
            return method(batch, *outputs)

        monkeypatch.setattr(SeedBatch, name, record_call)
    with record_programs(as_accelerator=True):
        trained = train(build_job(), 2, placement=Placement(1, jax.devices()[:1]))
    assert events == [("start", 0), ("start", 1), ("fetch", 0), ("fetch", 1)]
    np.testing.assert_allclose(trained.losses, train(build_job(), 2).losses, rtol=1e-4)


def create_memory_error():
    return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 9 GiB")


def fail_batches(monkeypatch, should_fail):
    """Make each seed batch run out of memory if `should_fail` accepts its seeds."""
    split_results = SeedBatch.split_results

    def split_or_fail(batch, *outputs):
        if should_fail(batch.seeds):
            raise create_memory_error()
        return split_results(batch, *outputs)

    monkeypatch.setattr(SeedBatch, "split_results", split_or_fail)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_a_seed_batch_is_halved_when_memory_runs_out(monkeypatch, thread_count):
    expected = train(build_job(), 7)
    fail_batches(monkeypatch, lambda seeds: seeds[0] >= 4 and len(seeds) > 1)
    batches = []
    placement = Placement(4, [0], thread_count)
    trained = train(build_job(), 7, placement=placement, callback=batches.append)
    assert [batch.seeds.tolist() for batch in batches] == [[0, 1, 2, 3], [4], [5], [6]]
    np.testing.assert_allclose(trained.losses, expected.losses, rtol=1e-4)


def test_a_memory_error_is_raised_if_a_smaller_batch_cannot_help(monkeypatch):
    batches = []

    def fail_in_callback(batch):
        batches.append(batch)
        raise create_memory_error()

    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        train(build_job(), 7, placement=Placement(4, [0], 1), callback=fail_in_callback)
    assert len(batches) == 1
    fail_batches(monkeypatch, lambda seeds: True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        train(build_job(), 7, placement=Placement(4, [0], 1))


@pytest.mark.parametrize(
    "placement",
    [Placement(0), Placement(lanes=-1), Placement(devices=[2]), Placement(devices=[0, 0])],
)
def test_an_invalid_placement_is_rejected(placement):
    with pytest.raises(InputError, match="the placement's"):
        train(build_job(), 2, placement=placement)
