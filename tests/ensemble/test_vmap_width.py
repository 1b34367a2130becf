"""The choice of the vmap width on a CPU, with the clock replaced by given costs."""

import jax
import numpy as np
import optax
import pytest

from rpl_jax import record_programs
from rpl_jax.ensemble import Batches, Job, Placement, shuffled_epochs, train, vmap_width
from rpl_jax.ensemble.preparation import prepare_job
from rpl_jax.ensemble.seed_batches import Member, ProgramGroup

SINGLE_THREAD = Placement(devices=jax.devices()[:1], lanes=1)


def build_job(epochs=4):
    return Job(
        init=jax.random.normal,
        loss=lambda mean, rows, key: (rows - mean) ** 2,
        optimizer=optax.sgd(0.1),
        data=np.arange(21, dtype=np.float32),
        batches=shuffled_epochs(21, batch_size=8, epochs=epochs),
    )


def create_group(job, seed_count=64, **fields):
    prepared = prepare_job(job)._replace(**fields)
    return ProgramGroup(
        [Member(prepared, np.uint32(seed), 0, seed, {}) for seed in range(seed_count)]
    )


@pytest.fixture
def costs(monkeypatch, tmp_path):
    """Return the seconds of a call for each width, which the measurement will consume."""
    seconds = {}
    monkeypatch.setenv("RPL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        vmap_width,
        "measure_calls",
        lambda group, placements, step_bytes: np.array(
            [seconds.pop(placement.width) for placement in placements]
        ),
    )
    return seconds


def test_a_short_run_gets_the_estimate_whatever_its_plan(costs):
    for epochs in 1, 1000:
        group = create_group(build_job(epochs=epochs))
        assert vmap_width.select_max_width(group, SINGLE_THREAD) > 1000


@pytest.mark.parametrize(("widest_seconds", "expected"), [(8.0, 64), (15.9, 4)])
def test_a_long_run_measures_once_and_keeps_the_fastest_width(costs, widest_seconds, expected):
    costs.update({4: 1.0, 1: 0.5, 16: 5.0, 64: widest_seconds})
    group = create_group(build_job(epochs=100_000), step_bytes=2**17)
    assert vmap_width.select_max_width(group, SINGLE_THREAD) == expected
    assert not costs
    assert vmap_width.select_max_width(group, SINGLE_THREAD) == expected
    assert vmap_width.select_max_width(group, SINGLE_THREAD._replace(width=3)) is None


def test_the_probe_runs_every_width(monkeypatch):
    monkeypatch.setattr(vmap_width, "PROBE_SECONDS", 1e-3)
    placements = [SINGLE_THREAD._replace(width=width) for width in (1, 2)]
    with record_programs() as programs:
        seconds = vmap_width.measure_calls(create_group(build_job()), placements, 2**10)
    assert np.isfinite(seconds).all()
    assert [program.shapes[-2].shape for program in programs] == [(1,), (2,)]


def draw_random_sizes(key):
    rows = jax.numpy.broadcast_to(np.arange(8), (12, 8))
    return rows, rows < jax.random.permutation(key, np.resize([5, 8], 12))[:, None]


@pytest.mark.parametrize("is_mask_shared", [True, False])
def test_chunks_branch_on_a_batch_size_only_if_members_share_it(is_mask_shared):
    job = build_job()
    if not is_mask_shared:
        job = job.replace(batches=Batches(draw_random_sizes, 12))
    placement = SINGLE_THREAD._replace(width=3)
    with record_programs() as programs:
        chunked = train(job, 3, placement=placement, log=lambda curves: None)
    np.testing.assert_allclose(chunked.losses, train(job, 3, placement=placement).losses, rtol=1e-5)
    traced = programs[-1].jit(placement.devices).trace(*programs[-1].shapes)
    assert ("cond[" in str(traced.jaxpr)) == is_mask_shared
