"""Advancing a seed batch one step chunk at a time, with validation, logging and data reading."""

import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import Array, PyTree

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.programs import SHARDED, Program, fetch_to_host, map_leading_axis, put_on_devices
from rpl_jax.ensemble import data_sources
from rpl_jax.ensemble.curves import CurveLogger, Curves
from rpl_jax.ensemble.data_sources import BatchStream, MappedData
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.loop import (
    CheckedStepCount,
    TrainState,
    init_state,
    run_steps,
    validate_state,
)
from rpl_jax.ensemble.members import MemberSettings
from rpl_jax.ensemble.models import is_random_key
from rpl_jax.ensemble.seed_batches import SeedBatch
from rpl_jax.ensemble.tracing import Structure, count_bytes, stack_trees
from rpl_jax.ensemble.validation import ValidationHistory, get_validation, is_validation_step
from rpl_jax.padding import pad_to

# The steps between two opportunities for a checkpoint, if the job has no validation.
DEFAULT_CHUNK_SIZE = 500
# Chunks that end only to log are merged until a call takes this long, which hides its overhead.
MIN_CALL_SECONDS = 0.05
MAX_MERGED_STEPS = 4096
# The fields of a `TrainState` that never change. `init_state` reproduces them from the seed.
_CONSTANT_FIELDS = ("batch_rows", "batch_mask", "row_weights")


class Checkpoint(NamedTuple):
    """The progress of some members in host memory, without the constant fields of their `state`."""

    state: TrainState
    history: ValidationHistory


class ChunkSchedule(NamedTuple):
    """The steps at which a seed batch returns to the host.

    Attributes:
        size: The usual number of steps in a chunk.
        max_size: The number of steps up to which chunks that only log may be merged.
        last_step: The number of steps of the longest job.
        validation_interval: The steps between validations, or `last_step` if there are none.
        log_interval: The steps between the calls of the logger, or None without one.
    """

    size: int
    max_size: int
    last_step: int
    validation_interval: int
    log_interval: int | None

    def get_stop(self, step: int, chunk_count: int = 1) -> int:
        """Return the step at which `chunk_count` merged chunks after `step` end."""
        stops = [
            step + min(chunk_count * self.size, self.max_size),
            _get_next_multiple(step, self.validation_interval),
            self.last_step,
        ]
        if self.log_interval:
            skipped_steps = (chunk_count - 1) * self.log_interval
            stops.append(_get_next_multiple(step, self.log_interval) + skipped_steps)
        return min(stops)

    def iterate_stops(self, step: int) -> Iterator[int]:
        """Yield the step at which each chunk after `step` ends."""
        while step < self.last_step:
            step = self.get_stop(step)
            yield step

    def list_logged_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the ranges of steps to log after the chunk from `start` to `stop`."""
        if self.log_interval is None:
            return []
        intervals = self.log_interval, self.validation_interval
        bounds = [max(start // interval * interval for interval in intervals)]
        first_bound = _get_next_multiple(start, self.log_interval)
        bounds += range(first_bound, stop, self.log_interval)
        if stop == self.last_step or any(stop % interval == 0 for interval in intervals):
            bounds.append(stop)
        return list(pairwise(bounds))


class _ChunkOutputs(NamedTuple):
    """The outputs of the call from step `start` to `stop`, which may still be running."""

    start: int
    stop: int
    state: TrainState
    validation: PyTree
    recent_curves: dict[str, Array] | None


class SeedBatchRun:
    """The state of `batch` on its devices, between step chunks.

    The host works one chunk behind the devices. It starts a chunk before it fetches the outputs of
    the previous one, and it reads the next chunk's data while the devices compute.
    """

    def __init__(self, batch: SeedBatch, logger: CurveLogger | None) -> None:
        self.batch = batch
        self.step = 0
        self._logger = logger
        # Transferred once, for all the calls.
        self._member_arrays = put_on_devices(batch.stack_member_arrays(), batch.devices, SHARDED)
        init_program = batch.group.get_program(_init_seed_batch, batch.placement)
        state, self._validation = init_program((self._member_arrays, batch.seeds, batch.settings))
        self.schedule = _create_schedule(batch, state, logger)
        self._state, self._constants = _split_constants(state)
        self._pending: _ChunkOutputs | None = None
        self._history = ValidationHistory.create_empty(
            batch.jobs, self._validation, lambda: fetch_to_host(state.output_params)
        )
        is_mapped = isinstance(batch.jobs[0].source, MappedData)
        self._host_rows = fetch_to_host(state.batch_rows) if is_mapped else None

    def iterate_stops(self) -> Iterator[int]:
        """Yield the `stop` for each call of `train_chunk`, merging chunks that prove too short."""
        chunk_count = 1
        while self.step < self.schedule.last_step:
            # A call is timed while the next one waits for it.
            is_timed = self._pending is not None
            start_time = time.monotonic()
            yield self.schedule.get_stop(self.step, chunk_count)
            if is_timed and time.monotonic() - start_time < MIN_CALL_SECONDS:
                chunk_count = min(2 * chunk_count, self.schedule.max_size // self.schedule.size)

    def train_chunk(self, stop: int, stream_batches: PyTree = None) -> None:
        """Start the steps up to `stop`, with `stream_batches` if the job has a stream."""
        step_count = stop - self.step
        program = _get_chunk_program(self.batch, self.schedule, step_count, stop)
        members = self._member_arrays, self._state, self._constants, self._validation
        is_validated = is_validation_step(self.batch.jobs[0], stop, self.schedule.last_step)
        self._state, self._validation, recent_curves = program(
            (*members, self._read_mapped_batches(stop)),
            np.int32([self.step, step_count, is_validated]),
            stream_batches,
        )
        self.record_outputs()
        validation = self._validation if is_validated else None
        self._pending = _ChunkOutputs(self.step, stop, self._state, validation, recent_curves)
        self.step = stop

    def record_outputs(self) -> ValidationHistory:
        """Wait for the last chunk that was started, record its outputs, and return the history."""
        outputs, self._pending = self._pending, None
        if outputs is None:
            return self._history
        jax.block_until_ready(outputs.state.step)
        if outputs.validation is not None:
            self._history.record_validation(
                self.batch.jobs,
                outputs.stop,
                fetch_to_host(outputs.validation),
                lambda: fetch_to_host(outputs.state.output_params),
            )
        if self._logger:
            self._logger.submit_curves(list(self._split_curves(outputs)))
        return self._history

    def fetch_checkpoint(self, *, is_final: bool = False) -> Checkpoint:
        """Return the progress of all rows of the batch, with the optimizer's unless `is_final`."""
        history = self.record_outputs()
        state = self._state.replace(optimizer_state=None) if is_final else self._state
        return Checkpoint(fetch_to_host(_unwrap_keys(state)), history)

    def restore_checkpoint(self, step: int, checkpoint: Checkpoint) -> None:
        """Continue from `checkpoint`, which was taken after `step` steps."""
        leaves = put_on_devices(jax.tree.leaves(checkpoint.state), self.batch.devices, SHARDED)
        template_leaves, layout = jax.tree.flatten(self._state)
        self._state = jax.tree.unflatten(layout, map(_wrap_key, leaves, template_leaves))
        history_leaves = jax.tree.leaves(checkpoint.history)
        self._history = jax.tree.unflatten(jax.tree.structure(self._history), history_leaves)
        self.step = step

    def _read_mapped_batches(self, stop: int) -> PyTree:
        """Return each member's batches up to step `stop`, or None unless the data is mapped."""
        if self._host_rows is None:
            return None
        rows = pad_to(
            self._host_rows[:, self.step : stop], [len(self._host_rows), self.schedule.size]
        )
        sources = [job.source for job in self.batch.jobs if isinstance(job.source, MappedData)]
        if self.batch.group.has_shared_arrays:
            return sources[0].read_rows(rows)
        return stack_trees(list(map(MappedData.read_rows, sources, rows)))

    def _split_curves(self, outputs: _ChunkOutputs) -> Iterator[Curves]:
        """Yield the curves that are due after `outputs` for each job, without any padding."""
        logged_ranges = self.schedule.list_logged_ranges(outputs.start, outputs.stop)
        if not logged_ranges:
            return
        recent_curves = fetch_to_host(outputs.recent_curves)
        offset = recent_curves["loss"].shape[1] - outputs.stop
        for job_index, indices, rows in self.batch.list_job_rows():
            job = self.batch.jobs[rows.start]
            for start, range_stop in logged_ranges:
                stop = min(range_stop, job.step_count)
                if start >= stop:
                    break
                columns = slice(start + offset, stop + offset)
                values = {name: curve[rows, columns] for name, curve in recent_curves.items()}
                validation = None
                if outputs.validation is not None and stop == min(outputs.stop, job.step_count):
                    index = (stop - 1) // job.job.validate_every
                    validation = get_validation(job, self._history.validations, rows, index)
                yield Curves(
                    job_index, np.array(indices), np.arange(start, stop), values, validation
                )


def compile_chunk_programs(batch: SeedBatch, logger: CurveLogger | None) -> list[Compiled]:
    """Compile the programs that a `SeedBatchRun` of `batch` calls first."""
    shapes = batch.get_member_shapes()
    init_program = batch.group.get_program(_init_seed_batch, batch.placement)
    init_executable = init_program.compile_for((shapes, batch.seeds, batch.settings))
    state, validation = init_executable.out_info
    schedule = _create_schedule(batch, state, logger)

    def stack_shapes(tree: PyTree, axes: tuple[int, ...], first_axis: int) -> PyTree:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((*axes, *leaf.shape[first_axis:]), leaf.dtype), tree
        )

    source = batch.jobs[0].source
    mapped_batches = stream_batches = None
    if isinstance(source, MappedData):
        member_count, _, batch_size = state.batch_rows.shape
        mapped_batches = stack_shapes(source.sample, (member_count, schedule.size, batch_size), 1)
    elif isinstance(source, BatchStream):
        stream_batches = stack_shapes(source.sample, (schedule.size,), 0)
    stop = schedule.get_stop(0)
    members = shapes, *_split_constants(state), validation, mapped_batches
    program = _get_chunk_program(batch, schedule, stop, stop)
    return [init_executable, program.compile_for(members, np.zeros(3, np.int32), stream_batches)]


def _create_schedule(
    batch: SeedBatch, state: TrainState, logger: CurveLogger | None
) -> ChunkSchedule:
    """Return the schedule of `batch`, whose initial `state` may be abstract."""
    prepared = batch.jobs[0]
    last_step = max(job.step_count for job in batch.jobs)
    validation_interval = prepared.job.validate_every if prepared.job.validate else last_step
    log_interval = logger.interval if logger else None
    limits = [
        batch.group.max_step_count,
        validation_interval if prepared.job.validate else DEFAULT_CHUNK_SIZE,
    ]
    if log_interval:
        limits.append(log_interval)
    if prepared.source:
        step_bytes = count_bytes(prepared.source.sample)
        if isinstance(prepared.source, MappedData):
            member_count, _, batch_size = state.batch_rows.shape
            step_bytes *= member_count * batch_size
        limits.append(max(1, data_sources.CHUNK_BYTES // max(1, step_bytes)))
    size = max_size = min(limits)
    # Merging depends on the clock, and it changes the step count and the amount of data in a call.
    is_fixed = resolve_backend(batch.devices).has_static_step_count or batch.is_multi_host
    if size == log_interval and not (is_fixed or prepared.source):
        max_size = max(size, MAX_MERGED_STEPS // size * size)
    return ChunkSchedule(size, max_size, last_step, validation_interval, log_interval)


def _get_next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


def _get_chunk_program(
    batch: SeedBatch, schedule: ChunkSchedule, step_count: int, stop: int
) -> Program:
    """Return the program for a chunk, with a usual `step_count` compiled in if that is faster."""
    is_usual = step_count == schedule.size or stop == schedule.last_step
    is_static = is_usual and resolve_backend(batch.devices).has_static_step_count
    static_step_count = step_count if is_static else None
    # The first range to log may begin in an earlier chunk.
    recent_step_count = schedule.log_interval and schedule.log_interval + schedule.max_size
    return batch.group.get_program(
        _train_step_chunk, batch.placement, static_step_count, recent_step_count
    )


# The next two functions are the compiled programs. Either `shared_arrays` or each member's
# `arrays` is empty.


def _init_seed_batch(structure: Structure, shared_arrays: list[Array], members: PyTree) -> PyTree:
    """Return the initial states of `members`, and zeros in the shape of their validations."""

    def init_member(arrays: list[Array], seed: Array, settings: MemberSettings) -> PyTree:
        job = structure.build_tree(shared_arrays or arrays)
        state = init_state(job, seed, **settings)
        validation_shapes = jax.eval_shape(lambda: validate_state(job, state))
        return state, jax.tree.map(jnp.zeros_like, validation_shapes)

    return map_leading_axis(init_member, *members)


def _train_step_chunk(
    structure: Structure,
    static_step_count: int | None,
    recent_step_count: int | None,
    shared_arrays: list[Array],
    members: PyTree,
    chunk: Array,
    stream_batches: PyTree,
) -> PyTree:
    """Return the next states of `members`, their validations, and their curves' latest entries."""
    first_step, step_count, is_validated = chunk
    _, states, member_constants, *_ = members
    shared_constants = {}
    if shared_arrays and _has_shared_branches(
        structure.build_tree(shared_arrays), states.seed, member_constants["row_weights"]
    ):
        shared_constants["batch_mask"] = member_constants["batch_mask"][0]

    def train_member(
        arrays: list[Array],
        state: TrainState,
        constants: dict[str, Array],
        validation: PyTree,
        mapped_batches: PyTree,
    ) -> PyTree:
        job = structure.build_tree(shared_arrays or arrays)
        # With one step index for all members, the loop slices instead of gathering and scattering.
        state = state.replace(step=first_step, **constants | shared_constants)
        count = step_count if static_step_count is None else CheckedStepCount(static_step_count)
        batches = stream_batches if mapped_batches is None else mapped_batches
        state = run_steps(job, state, count, batches=batches)
        # A job that is shorter than the others in its batch may have ended before `first_step`.
        state = state.replace(step=jnp.minimum(state.step, job.batches.steps))
        if job.validate:
            validation = jax.lax.cond(
                is_validated, lambda: validate_state(job, state), lambda: validation
            )
        recent_curves = None
        if recent_step_count:
            steps = first_step + step_count + jnp.arange(-recent_step_count, 0)
            recent_curves = {name: curve[steps] for name, curve in state.curves.items()}
        return _split_constants(state)[0], validation, recent_curves

    return map_leading_axis(train_member, *members)


def _has_shared_branches(job: Job, seeds: Array, row_weights: Array | None) -> bool:
    """Return whether `job` branches on the size of a batch, which is the same for all `seeds`.

    Under `vmap`, a step computes all the branches unless the members share one mask.
    """
    if len(job.batches.sizes) < 2 or len(seeds) < 2:
        return False

    def draw_mask(seed: Array, weights: Array | None) -> Array:
        return job.batches.draw_plan(jax.random.key(seed), weights)[1]

    try:
        jax.eval_shape(jax.vmap(draw_mask, out_axes=None), seeds, row_weights)
    except ValueError:  # The mask depends on the member.
        return False
    return True


def _split_constants(state: TrainState) -> tuple[TrainState, dict[str, Array]]:
    """Return `state` without its constant fields, which each call would copy, and those fields."""
    constants = {name: getattr(state, name) for name in _CONSTANT_FIELDS}
    return state.replace(**dict.fromkeys(constants)), constants


def _unwrap_keys(state: TrainState) -> TrainState:
    """Replace any random keys of the optimizer in `state` with integers, which a file can hold."""
    return jax.tree.map(
        lambda leaf: jax.random.key_data(leaf) if is_random_key(leaf) else leaf, state
    )


def _wrap_key(leaf: Array, template_leaf: Array) -> Array:
    """Convert `leaf` back to a random key if `template_leaf` is one."""
    if not is_random_key(template_leaf):
        return leaf
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template_leaf))
