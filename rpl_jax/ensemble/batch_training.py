"""Training a group's seed batches independently, each from its first step to its last."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, PyTree

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.machine import is_out_of_memory
from rpl_jax.core.placement import Placement, map_in_threads
from rpl_jax.core.programs import fetch_to_host, map_leading_axis, memory_of
from rpl_jax.ensemble import chunks
from rpl_jax.ensemble.chunks import Checkpoint, SeedBatchRun, compile_chunk_programs
from rpl_jax.ensemble.curves import CurveLogger
from rpl_jax.ensemble.loop import init_state, run_steps
from rpl_jax.ensemble.members import MemberSettings
from rpl_jax.ensemble.placement import PlacementPlan, halve_concurrency, plan_placement
from rpl_jax.ensemble.seed_batches import JobResults, ProgramGroup, SeedBatch
from rpl_jax.ensemble.store import ResultStore, is_checkpoint_due
from rpl_jax.ensemble.tracing import Structure, count_bytes
from rpl_jax.ensemble.vmap_width import select_max_width


def train_group(
    group: ProgramGroup, requested: Placement, store: ResultStore | None, logger: CurveLogger | None
) -> Iterator[list[JobResults]]:
    """Yield the results of each seed batch of `group`, with smaller ones after a memory error."""
    prepared = group.jobs[0]
    has_checkpoints = store is not None and group.max_step_count > chunks.DEFAULT_CHUNK_SIZE
    is_chunked = bool(prepared.job.validate or prepared.source or logger or has_checkpoints)
    trainer = partial(_train_in_chunks, store=store, logger=logger) if is_chunked else _train_batch
    placement = plan_group(group, requested, logger, is_chunked=is_chunked).placement
    finished_count = 0
    while finished_count < len(group.members):
        batches = group.iterate_batches(placement, group.members[finished_count:])
        try:
            if is_chunked or not _overlaps_transfers(placement):
                results = map_in_threads(trainer, batches, placement.lanes or 1)
            else:
                results = _train_with_overlap(batches)
            for batch_results in results:
                finished_count += sum(len(results.seed_indices) for results in batch_results)
                yield batch_results
        except Exception as error:
            smaller_placement = halve_concurrency(placement)
            # Several hosts cannot agree on a retry, since only some may have run out of memory.
            if not is_out_of_memory(error) or smaller_placement is None or jax.process_count() > 1:
                raise
            placement = smaller_placement


def plan_group(
    group: ProgramGroup, requested: Placement, logger: CurveLogger | None, *, is_chunked: bool
) -> PlacementPlan:
    """Complete the `requested` placement for `group`, using the compiler's memory estimates."""

    def measure_memory(placement: Placement) -> int:
        batch = next(group.iterate_batches(placement, group.members))
        if is_chunked:
            executables = compile_chunk_programs(batch, logger)
        else:
            members = batch.get_member_shapes(), batch.seeds, batch.settings
            executables = [group.get_program(_train_seed_batch, placement).compile_for(members)]
        # With several hosts, the results are gathered on every device.
        result_bytes = count_bytes(executables[-1].out_info)
        gathered_bytes = result_bytes if batch.is_multi_host else 0
        # The previous batch's results stay on the devices until their transfer ends.
        has_overlap = _overlaps_transfers(placement) and len(batch.members) < len(group.members)
        previous_bytes = result_bytes // len(batch.devices) if has_overlap else 0
        return max(map(memory_of, executables)) + gathered_bytes + previous_bytes

    return plan_placement(
        requested,
        len(group.members),
        group.estimate_seed_bytes(),
        measure_memory,
        select_max_width(group, requested),
    )


def split_checkpoint(batch: SeedBatch, checkpoint: Checkpoint) -> list[JobResults]:
    """Return the results of `batch` if it ends at `checkpoint`."""
    state, history = checkpoint
    params = state.output_params if history.best_steps is None else history.best_params
    return batch.split_results(params, state.curves, history.validations, history.best_steps)


def _overlaps_transfers(placement: Placement) -> bool:
    """Return whether an accelerator would be idle while its only thread fetches results."""
    return placement.lanes == 1 and not resolve_backend(placement.devices).uses_worker_threads


def _train_with_overlap(batches: Iterator[SeedBatch]) -> Iterator[list[JobResults]]:
    """Yield the results of each of `batches`, which are fetched while the next one trains."""
    fetch_previous = None
    for batch in batches:
        fetch_current = _start_batch(batch)
        if fetch_previous:
            yield fetch_previous()
        fetch_previous = fetch_current
    if fetch_previous:
        yield fetch_previous()


def _train_batch(batch: SeedBatch) -> list[JobResults]:
    return _start_batch(batch)()


def _start_batch(batch: SeedBatch) -> Callable[[], list[JobResults]]:
    """Start the single call that trains `batch`, and return a function that waits for it."""
    program = batch.group.get_program(_train_seed_batch, batch.placement)
    outputs = program((batch.stack_member_arrays(), batch.seeds, batch.settings))
    return lambda: batch.split_results(*fetch_to_host(outputs))


def _train_seed_batch(structure: Structure, shared_arrays: list[Array], members: PyTree) -> PyTree:
    """Return the final parameters and the curves of `members`. This is the compiled program."""

    def train_member(arrays: list[Array], seed: Array, settings: MemberSettings) -> PyTree:
        job = structure.build_tree(shared_arrays or arrays)
        state = run_steps(job, init_state(job, seed, **settings), job.batches.steps)
        return state.output_params, state.curves

    return map_leading_axis(train_member, *members)


def _train_in_chunks(
    batch: SeedBatch, store: ResultStore | None, logger: CurveLogger | None
) -> list[JobResults]:
    """Train `batch` one step chunk at a time, and save checkpoints to `store` between them."""
    run = SeedBatchRun(batch, logger)
    name = _get_checkpoint_name(batch) if store else ""
    if store and store.has_tree(name):
        _resume_run(run, store.read_tree(name, run.fetch_checkpoint()))
    last_save_time = time.monotonic()
    for stop in run.iterate_stops():
        run.train_chunk(stop)
        if store and stop < run.schedule.last_step and is_checkpoint_due(last_save_time):
            store.write_tree(name, run.fetch_checkpoint())
            last_save_time = time.monotonic()
    results = split_checkpoint(batch, run.fetch_checkpoint(is_final=True))
    if store:
        store.remove_tree(name)
    return results


def _resume_run(run: SeedBatchRun, checkpoint: Checkpoint | None) -> None:
    """Restore `checkpoint` unless it is None, or another `keep_best` chose its best steps."""
    if checkpoint is not None:
        step = int(np.max(checkpoint.state.step))
        if checkpoint.history.recompute_errors(run.batch.jobs, step):
            run.restore_checkpoint(step, checkpoint)


def _get_checkpoint_name(batch: SeedBatch) -> str:
    fingerprints = [job.fingerprint for job in batch.jobs]
    shapes = [abstract.shape for abstract in batch.get_member_shapes()]
    settings = jax.tree.leaves(batch.settings)
    return f"under-way-{compute_fingerprint(fingerprints, batch.seeds, shapes, settings)}"
