"""Choosing how many seeds a CPU core trains in one call, by measurement if the run is long."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.compilation_cache import read_tuning_result, write_tuning_result
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import Placement, count_worker_threads, map_in_threads
from rpl_jax.core.programs import map_leading_axis
from rpl_jax.ensemble.loop import init_state, run_steps
from rpl_jax.ensemble.members import MemberSettings
from rpl_jax.ensemble.placement import balance_width
from rpl_jax.ensemble.seed_batches import ProgramGroup
from rpl_jax.ensemble.tracing import Structure

# A core trains on about this many bytes of `PreparedJob.step_bytes` in a second.
BYTES_PER_SECOND = 4e9
# Measuring compiles a program for each width, and takes about 20 s in all.
MIN_MEASURED_RUN_SECONDS = 300
# The widths to measure, as multiples of the estimate, up to the size of a large cache.
WIDTH_FACTORS = (1 / 4, 4, 16)
MAX_MEASURED_BYTES = 2**24
PROBE_SECONDS = 0.1
PROBE_REPEATS = 5
# Another width must be this much faster than the estimate, so that noise does not choose it.
MIN_SPEEDUP = 1.05


def select_max_width(group: ProgramGroup, requested: Placement) -> int | None:
    """Return the most seeds of `group` to vmap together, or None if only memory limits them.

    A width that was measured for the same program is used again, which keeps a rerun's rounding.
    """
    devices = tuple(requested.devices or jax.devices())
    cache_bytes = resolve_backend(devices).seed_batch_bytes
    if cache_bytes is None or requested.width:
        return None
    step_bytes = max(1, *(job.step_bytes for job in group.jobs))
    estimated_width = max(1, cache_bytes // step_bytes)
    if jax.process_count() > 1:  # Each host would measure a width of its own.
        return estimated_width

    thread_count = requested.lanes or count_worker_threads(devices)
    job = group.jobs[0]
    code_fingerprint = job.trace_fingerprint or compute_fingerprint(job.structure)
    key = compute_fingerprint(code_fingerprint, group.padded_shapes, thread_count, len(devices))
    saved_width = read_tuning_result("width", key) if code_fingerprint and key else None
    if saved_width:
        return saved_width

    seeds_per_thread = math.ceil(len(group.members) / (thread_count * len(devices)))
    run_seconds = seeds_per_thread * group.max_step_count * step_bytes / BYTES_PER_SECOND
    widths = _list_widths(estimated_width, seeds_per_thread, MAX_MEASURED_BYTES // step_bytes)
    if run_seconds < MIN_MEASURED_RUN_SECONDS or len(widths) == 1:
        return estimated_width
    placements = [Placement(width, devices, thread_count) for width in widths]
    call_seconds = measure_calls(group, placements, step_bytes)
    total_seconds = call_seconds * np.ceil(seeds_per_thread / np.array(widths))
    total_seconds[0] /= MIN_SPEEDUP
    fastest_width = widths[total_seconds.argmin()]
    if code_fingerprint and key:
        write_tuning_result("width", key, fastest_width)
    return fastest_width


def measure_calls(
    group: ProgramGroup, placements: Sequence[Placement], step_bytes: int
) -> np.ndarray:
    """Return the seconds of a step of one seed batch for each of `placements`, on every thread."""
    timers = [_create_timer(group, placement) for placement in placements]
    step_counts = [
        math.ceil(PROBE_SECONDS * BYTES_PER_SECOND / (step_bytes * (placement.width or 1)))
        for placement in placements
    ]
    # The widths alternate, so that a change in the machine's load affects them all.
    seconds = [
        [(timer(count), timer(0)) for timer, count in zip(timers, step_counts, strict=True)]
        for _ in range(PROBE_REPEATS)
    ]
    with_steps, without_steps = np.min(seconds, axis=0).T
    return (with_steps - without_steps) / step_counts


def _list_widths(estimated_width: int, seed_count: int, max_width: int) -> list[int]:
    """Return the distinct widths to measure for `seed_count` seeds, with the estimate first."""
    limits = [max(1, min(max_width, int(estimated_width * factor))) for factor in WIDTH_FACTORS]
    widths = [balance_width(seed_count, limit) for limit in (estimated_width, *limits)]
    return list(dict.fromkeys(widths))


def _create_timer(group: ProgramGroup, placement: Placement) -> Callable[[int], float]:
    """Return a function that times a given number of steps of the first seed batch."""
    batch = next(group.iterate_batches(placement, group.members))
    program = group.get_program(_probe_steps, placement)
    call = partial(program, (batch.stack_member_arrays(), batch.seeds, batch.settings))
    thread_count = placement.lanes or 1

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        step_counts = [np.int32(step_count)] * thread_count
        jax.block_until_ready(list(map_in_threads(call, step_counts, thread_count)))
        return time.perf_counter() - start_time

    return time_steps


def _probe_steps(
    structure: Structure, shared_arrays: list[Array], members: PyTree, step_count: Array
) -> PyTree:
    """Train `members` for `step_count` steps on the first row. This is the compiled program."""

    def train_member(arrays: list[Array], seed: Array, settings: MemberSettings) -> PyTree:
        job = structure.build_tree(shared_arrays or arrays)
        state = init_state(job, seed, **settings)
        # The compiler then removes the drawing of the plan, which grows with the length of the run.
        state = state.replace(
            batch_rows=jnp.zeros_like(state.batch_rows), batch_mask=jnp.ones_like(state.batch_mask)
        )
        job = job.replace(batches=job.batches.replace(steps=step_count))
        return run_steps(job, state, step_count).params

    return map_leading_axis(train_member, *members)
