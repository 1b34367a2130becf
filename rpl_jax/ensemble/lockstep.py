"""Training all members at the same pace, as a rule or a stream of batches requires."""

import math
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt8

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.machine import require_memory
from rpl_jax.core.placement import Placement, map_in_threads
from rpl_jax.ensemble.batch_training import plan_group, split_checkpoint
from rpl_jax.ensemble.chunks import Checkpoint, SeedBatchRun
from rpl_jax.ensemble.curves import CurveLogger
from rpl_jax.ensemble.data_sources import BatchStream, StreamChunk
from rpl_jax.ensemble.decisions import DecisionLog
from rpl_jax.ensemble.preparation import PreparedJob
from rpl_jax.ensemble.rules import Rule
from rpl_jax.ensemble.seed_batches import JobResults, ProgramGroup, SeedBatch
from rpl_jax.ensemble.store import ResultStore, format_seed_name, is_checkpoint_due
from rpl_jax.ensemble.tracing import count_bytes, stack_trees
from rpl_jax.ensemble.trained import Trained
from rpl_jax.ensemble.validation import find_best_step
from rpl_jax.errors import InputError

# A narrower seed batch needs a new program, so it is used only if it is this many times narrower.
MIN_NARROWING_RATIO = 4
_MEMBER_KEY_PREFIX = "index"


class _SavedPopulation(NamedTuple):
    """The checkpoint of a whole run.

    Attributes:
        step: The number of steps completed.
        step_counts: The steps that each stopped member ran, and 0 for those that are training.
        decision_fingerprint: The fingerprint of the rule's decisions so far, as ASCII.
        stream_fingerprint: The fingerprint of the stream's batches so far, as ASCII.
        running: The progress of the members that are training, in the order of their indices.
    """

    step: np.int32
    step_counts: Int[np.ndarray, " members"]
    decision_fingerprint: UInt8[np.ndarray, " characters"]
    stream_fingerprint: UInt8[np.ndarray, " characters"]
    running: Checkpoint


class LockstepTrainer:
    """Trains the members of `group` one step chunk at a time, and applies `rule` between chunks."""

    def __init__(
        self,
        group: ProgramGroup,
        requested: Placement,
        rule: Rule | None,
        store: ResultStore | None,
        logger: CurveLogger | None,
    ) -> None:
        self._group = group
        self._rule = rule
        self._store = store
        self._logger = logger
        self._log = DecisionLog(group.members, rule)
        self._step = 0
        self._step_counts = np.zeros(len(group.members), np.int32)
        self._fingerprint: str | None = None
        # Each member has its parameters, the optimizer's state, and a copy of both in a checkpoint.
        state_bytes = 4 * len(group.members) * count_bytes(group.jobs[0].result)
        require_memory(state_bytes, "training all the members at once", "lower their number")
        self._placement = plan_group(group, requested, logger, is_chunked=True).placement
        self._is_width_fixed = requested.width is not None
        self._runs = self._start_runs()
        self._schedule = self._runs[0].schedule
        self._template = _index_rows(self._runs[0].fetch_checkpoint(), np.arange(0))

    def train_members(self) -> Iterator[list[JobResults]]:
        """Yield the results of the members as they stop or finish."""
        if self._store:
            yield from self._resume(self._store)
        last_save_time = time.monotonic()
        for chunk in self._iterate_chunks():
            self._train_chunk(chunk)
            if self._log.is_decision_step(self._step):
                yield from self._apply_rule()
            elif self._step == self._schedule.last_step:
                yield from self._finish_members(self._fetch_checkpoints())
                self._runs = []
            if self._store and (not self._runs or is_checkpoint_due(last_save_time)):
                self._save_population(self._store, chunk.fingerprint)
                last_save_time = time.monotonic()
            if not self._runs:
                return

    def _iterate_chunks(self) -> Iterator[StreamChunk]:
        if not self._runs:
            return iter(())
        stops = self._schedule.iterate_stops(self._step)
        source = self._group.jobs[0].source
        if isinstance(source, BatchStream):
            return source.prefetch_chunks(stops, self._schedule.size)
        return (StreamChunk(stop, None, None) for stop in stops)

    def _train_chunk(self, chunk: StreamChunk) -> None:
        def train_and_wait(run: SeedBatchRun) -> None:
            run.train_chunk(chunk.stop, chunk.batches)
            run.record_outputs()

        if len(self._runs) == 1:
            self._runs[0].train_chunk(chunk.stop, chunk.batches)
        else:
            list(map_in_threads(train_and_wait, self._runs, self._placement.lanes or 1))
        self._step = chunk.stop

    def _apply_rule(self) -> Iterator[list[JobResults]]:
        """Yield the results of the members that the rule stops, and regroup the others."""
        for run, row, index in self._iterate_members():
            self._log.record_error(index, self._step, run.record_outputs().validations, row)
        if not self._log.apply_rule(self._step):
            return
        checkpoints = self._fetch_checkpoints()
        population = self._log.population
        continued = []
        for row, index in enumerate(population.indices):
            parent_state = checkpoints[population.parents[row]].state
            state = checkpoints[index].state.replace(
                params=parent_state.params,
                optimizer_state=parent_state.optimizer_state,
                average_params=parent_state.average_params,
                hyperparameters=_index_rows(population.hyperparameters, row),
            )
            continued.append(checkpoints[index]._replace(state=state))
        stopped_indices = sorted(checkpoints.keys() - set(population.indices.tolist()))
        yield from self._finish_members({index: checkpoints[index] for index in stopped_indices})
        self._restart_runs(continued)

    def _start_runs(self) -> list[SeedBatchRun]:
        """Initialize the seed batches of the members that are training."""
        members = [self._group.members[index] for index in self._log.population.indices]
        width, devices, thread_count = self._placement
        needed_width = math.ceil(len(members) / (len(devices or ()) * (thread_count or 1)))
        if not self._is_width_fixed and 0 < MIN_NARROWING_RATIO * needed_width <= (width or 1):
            self._placement = self._placement._replace(width=needed_width)
        batches = self._group.iterate_batches(self._placement, members)
        return list(
            map_in_threads(
                lambda batch: SeedBatchRun(batch, self._logger), batches, thread_count or 1
            )
        )

    def _restart_runs(self, checkpoints: list[Checkpoint]) -> None:
        """Continue the members that are training from `checkpoints`, which has one for each."""
        if len(checkpoints) < sum(len(run.batch.members) for run in self._runs):
            self._runs = []  # This frees the devices first.
            self._runs = self._start_runs()
        start = 0
        for run in self._runs:
            rows = np.minimum(start + np.arange(len(run.batch.seeds)), len(checkpoints) - 1)
            if run.step != self._step or self._log.is_modified[rows].any():
                run.restore_checkpoint(self._step, stack_trees([checkpoints[row] for row in rows]))
            start += len(run.batch.members)

    def _iterate_members(self) -> Iterator[tuple[SeedBatchRun, int, int]]:
        """Yield the run of each member that is training, its row in that run, and its index."""
        indices = iter(np.flatnonzero(self._step_counts == 0).tolist())
        for run in self._runs:
            for row in range(len(run.batch.members)):
                yield run, row, next(indices)

    def _fetch_checkpoints(self) -> dict[int, Checkpoint]:
        """Return the progress of each member that is training, by its index."""
        batch_checkpoints = {run: run.fetch_checkpoint() for run in self._runs}
        return {
            index: _index_rows(batch_checkpoints[run], row)
            for run, row, index in self._iterate_members()
        }

    def _finish_members(self, checkpoints: dict[int, Checkpoint]) -> Iterator[list[JobResults]]:
        """Save and yield the results of the members that end at `checkpoints`."""
        for index, checkpoint in checkpoints.items():
            member = self._group.members[index]
            # A rule may have changed the hyperparameters.
            member = member._replace(settings={"hyperparameters": checkpoint.state.hyperparameters})
            batch = SeedBatch(self._group, [member], 1, self._placement)
            (results,) = split_checkpoint(batch, stack_trees([checkpoint]))
            trained = _end_curves(member.job, results.trained, self._step)
            self._step_counts[index] = self._step
            if self._store:
                self._store.queue_tree(self._get_member_name(index), trained)
            yield [results._replace(trained=trained)]

    def _save_population(self, store: ResultStore, stream_fingerprint: str | None) -> None:
        checkpoints = list(self._fetch_checkpoints().values())
        saved = _SavedPopulation(
            np.int32(self._step),
            self._step_counts,
            _to_bytes(self._log.fingerprint),
            _to_bytes(stream_fingerprint),
            stack_trees(checkpoints) if checkpoints else self._template,
        )
        store.flush_queue()
        store.write_tree(f"population-{self._fingerprint}", saved)

    def _resume(self, store: ResultStore) -> Iterator[list[JobResults]]:
        """Continue from the checkpoint of this run, if any, and yield its stopped members."""
        saved = self._find_checkpoint(store)
        if saved is None:
            return
        self._step = int(saved.step)
        self._step_counts = saved.step_counts
        source = self._group.jobs[0].source
        if isinstance(source, BatchStream):
            stream_fingerprint = _to_bytes(source.skip_batches(self._step))
            if not np.array_equal(stream_fingerprint, saved.stream_fingerprint):
                raise InputError(
                    f"the first {self._step:,} batches of Job.data differ from those of the run "
                    "that is saved in folder; seed the iterable, or pass another folder"
                )
        for index in np.flatnonzero(saved.step_counts).tolist():
            member = self._group.members[index]
            trained = self._read_member(store, index)
            assert trained is not None
            yield [JobResults(member.job_index, [member.seed_index], trained)]
        running_count = len(saved.running.state.seed)
        if running_count:
            self._restart_runs([_index_rows(saved.running, row) for row in range(running_count)])
        else:
            self._runs = []

    def _find_checkpoint(self, store: ResultStore) -> _SavedPopulation | None:
        """Return the checkpoint whose decisions the rule repeats. Other rules' files are kept."""
        members = [
            (member.job.fingerprint, member.seed, jax.tree.leaves(member.settings))
            for member in self._group.members
        ]
        members_fingerprint = compute_fingerprint(members)
        no_bytes = _to_bytes(None)
        template = _SavedPopulation(
            np.int32(0), self._step_counts, no_bytes, no_bytes, self._template
        )
        for variant in count():
            self._fingerprint = compute_fingerprint(members_fingerprint, variant)
            saved = store.read_tree(f"population-{self._fingerprint}", template)
            if saved is None:
                break
            log = self._replay_decisions(store, saved)
            if log and np.array_equal(_to_bytes(log.fingerprint), saved.decision_fingerprint):
                self._log = log
                return saved
        return None

    def _replay_decisions(self, store: ResultStore, saved: _SavedPopulation) -> DecisionLog | None:
        """Apply the rule to the validations in `saved`, or return None if a result is unusable."""
        log = DecisionLog(self._group.members, self._rule)
        running_indices = np.flatnonzero(saved.step_counts == 0).tolist()
        history = saved.running.history
        running_jobs = [self._group.members[index].job for index in running_indices]
        if not history.recompute_errors(running_jobs, int(saved.step)):
            return None
        for row, index in enumerate(running_indices):
            log.record_errors(index, int(saved.step), history.validations, row)
        for index in np.flatnonzero(saved.step_counts).tolist():
            trained = self._read_member(store, index)
            if trained is None:
                return None
            log.record_errors(index, saved.step_counts[index], trained.validations, 0)
        log.replay_decisions(int(saved.step))
        return log

    def _read_member(self, store: ResultStore, index: int) -> Trained | None:
        """Return a stopped member's result, unless another `keep_best` chose its parameters."""
        job = self._group.members[index].job
        trained = store.read_tree(self._get_member_name(index), add_step_counts(job.result))
        if trained is None or not job.job.keep_best:
            return trained
        best_step, _ = find_best_step(job, trained.validations, 0, trained.step_counts[0])
        return trained if best_step == trained.best_steps[0] else None

    def _get_member_name(self, index: int) -> str:
        member = self._group.members[index]
        fingerprint = compute_fingerprint(self._fingerprint, member.job_index)
        return format_seed_name(fingerprint, int(member.seed), f"{_MEMBER_KEY_PREFIX}{index:06}")


def is_lockstep_name(name: str) -> bool:
    """Return whether the saved result `name` is that of a member that trained in lockstep."""
    return _MEMBER_KEY_PREFIX in name


def add_step_counts(result_shapes: Trained) -> Trained:
    """Return the shapes of the result of a member that trains in lockstep."""
    return result_shapes.replace(step_counts=jax.ShapeDtypeStruct((), np.int32))


def _end_curves(job: PreparedJob, trained: Trained, step_count: int) -> Trained:
    """Fill the curves and validations of one member's `trained` after its `step_count` steps."""
    is_run = np.arange(job.step_count)[None] < step_count
    losses, terms = jax.tree.map(
        lambda curve: np.where(is_run, curve, np.nan), (trained.losses, trained.terms)
    )
    last_index = (step_count - 1) // job.job.validate_every
    validations = jax.tree.map(
        lambda leaf: leaf[:, np.minimum(np.arange(leaf.shape[1]), last_index)], trained.validations
    )
    return trained.replace(
        losses=losses, terms=terms, validations=validations, step_counts=np.int32([step_count])
    )


def _index_rows[Tree](tree: Tree, rows: int | np.ndarray) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _to_bytes(fingerprint: str | None) -> UInt8[np.ndarray, " characters"]:
    return np.frombuffer((fingerprint or "").encode(), np.uint8)
