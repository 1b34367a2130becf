"""The executor, which batches, places and checkpoints the members of any number of jobs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

import jax
import numpy as np
from jaxtyping import PyTree

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.fingerprint import generate_random_fingerprint
from rpl_jax.core.machine import require_memory
from rpl_jax.core.placement import Placement
from rpl_jax.core.progress import open_progress_bar
from rpl_jax.core.trace_cache import trace_once
from rpl_jax.core.writing import PathLike
from rpl_jax.ensemble.batch_training import train_group
from rpl_jax.ensemble.collector import Reduction, ResultCollector
from rpl_jax.ensemble.curves import CurveLogger, Curves
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.lockstep import LockstepTrainer, add_step_counts, is_lockstep_name
from rpl_jax.ensemble.members import Members, MemberTable, Seeds, resolve_members
from rpl_jax.ensemble.preparation import PreparedJob, check_hosts_agree, prepare_job
from rpl_jax.ensemble.rules import Rule
from rpl_jax.ensemble.seed_batches import JobResults, Member, ProgramGroup, group_members
from rpl_jax.ensemble.store import ResultStore
from rpl_jax.ensemble.tracing import Structure, split_arrays, translate_tracer_errors
from rpl_jax.ensemble.trained import Trained, concatenate_results
from rpl_jax.errors import InputError

COMPILER_BYTES = 150_000_000


def train(
    job: Job,
    seeds: Seeds | Members,
    *,
    placement: Placement | None = None,
    folder: PathLike | None = None,
    callback: Callable[[Trained], object] | None = None,
    reduce: Callable[[PyTree], PyTree] | None = None,
    log: Callable[[Curves], object] | None = None,
    log_every: int = 100,
    rule: Rule | None = None,
) -> Trained:
    """Train `job` once for each member.

    Without a `rule`, a member's result depends only on `job` and that member, up to rounding.

    Args:
        job: The model, loss, optimizer and data.
        seeds: The seeds, a count n for the seeds 0 to n - 1, or `Members` that differ in more.
        placement: Overrides the automatic choice of vmap width, devices and threads.
        folder: A directory for checkpoints and finished members. The same job resumes from it, and
            trains only the members that it lacks.
        callback: Called with the results of each seed batch as it finishes.
        reduce: Runs on each member's parameters, which are then freed. Its results are returned as
            `outputs`.
        log: Called with the latest `Curves` of each seed batch, on a thread of its own.
        log_every: The number of steps between the calls of `log`, which also follows each
            validation. Calls that are due within about 0.2 s may arrive together.
        rule: A pure function that updates the `Population` after each validation but the last,
            such as `SuccessiveHalving` or `PopulationBasedTraining`.

    Returns:
        The parameters and curves of every member, in the order of `seeds`.

    Raises:
        InputError: If an argument is invalid, or if the ensemble does not fit in memory.
    """
    ((_, trained),) = train_jobs(
        [job],
        [resolve_members(seeds)],
        placement=placement,
        folder=folder,
        callback=(lambda job_index, trained: callback(trained)) if callback else None,
        reductions=[Reduction(partial(_reduce_member, reduce))] if reduce else None,
        logger=CurveLogger(log, log_every) if log else None,
        rule=rule,
    )
    return trained


def train_all(
    jobs: Sequence[Job],
    seeds: Seeds | Members,
    *,
    placement: Placement | None = None,
    folder: PathLike | None = None,
    callback: Callable[[int, Trained], object] | None = None,
    reduce: Callable[[PyTree], PyTree] | None = None,
    log: Callable[[Curves], object] | None = None,
    log_every: int = 100,
    rule: Rule | None = None,
) -> Iterator[Trained]:
    """Train each of `jobs` with every member, sharing a program among jobs of the same size.

    Args:
        jobs: Jobs that differ only in their floats and arrays.
        seeds: The members of each job, as for `train`.
        placement: Overrides the automatic choice of vmap width, devices and threads.
        folder: A directory for checkpoints and finished members.
        callback: Called with a job's index and the results of its members in each seed batch.
        reduce: Runs on each member's parameters, which are then freed.
        log: Called with the latest `Curves` of each job in each seed batch.
        log_every: The number of steps between the calls of `log`.
        rule: A rule for the members of all the jobs together, which must then have equal shapes.

    Returns:
        An iterator over the results in the order of `jobs`. Without a `rule`, each equals that of
        `train`.

    Raises:
        InputError: If the jobs differ in a value that is compiled in, or as for `train`.
    """
    if any(job.batches.is_stream for job in jobs):
        raise InputError("a stream of batches serves a single job; call train with Members")
    _check_same_structure(jobs)
    results = train_jobs(
        jobs,
        [resolve_members(seeds)] * len(jobs),
        placement=placement,
        folder=folder,
        callback=callback,
        reductions=[Reduction(partial(_reduce_member, reduce))] * len(jobs) if reduce else None,
        logger=CurveLogger(log, log_every) if log else None,
        rule=rule,
    )
    finished: dict[int, Trained] = {}

    def wait_for_job(job_index: int) -> Trained:
        while job_index not in finished:
            finished_index, trained = next(results)
            finished[finished_index] = trained
        if job_index == len(jobs) - 1:
            finished.update(results)  # This runs to its end, which saves and logs what is queued.
        return finished.pop(job_index)

    return map(wait_for_job, range(len(jobs)))


def train_jobs(
    jobs: Sequence[Job],
    seeds: Sequence[np.ndarray | MemberTable],
    *,
    placement: Placement | None = None,
    folder: PathLike | None = None,
    callback: Callable[[int, Trained], object] | None = None,
    reductions: Sequence[Reduction] | None = None,
    logger: CurveLogger | None = None,
    rule: Rule | None = None,
) -> Iterator[tuple[int, Trained]]:
    """Train any `jobs`, and yield the index and the results of each as it finishes.

    Args:
        jobs: The jobs. Those that compile to the same program are trained together.
        seeds: The seeds or members of each job.
        placement: Overrides the automatic choice of vmap width, devices and threads.
        folder: The directory of the `ResultStore` to resume from and to save to.
        callback: Called with a job's index and the results of its members in each seed batch.
        reductions: For each job, the function that replaces its parameters.
        logger: The receiver of the curves during training.
        rule: The rule for the members of all the jobs.
    """
    requested = (placement or Placement()).checked()
    tables = [
        members if isinstance(members, MemberTable) else MemberTable(members, {})
        for members in seeds
    ]
    is_reduced = any(reduction.fingerprint for reduction in reductions or ())
    store = None if folder is None else ResultStore(folder, is_reduced=is_reduced)
    prepared_jobs = _prepare_jobs(jobs, tables, requested, is_resumable=store is not None)
    # Members that train in lockstep depend on each other, so their trainer saves them itself.
    is_lockstep = rule is not None or any(job.batches.is_stream for job in jobs)
    collectors = [
        ResultCollector(
            job,
            tables[index],
            None if is_lockstep else store,
            reductions[index] if reductions else None,
            partial(callback, index) if callback else None,
        )
        for index, job in enumerate(prepared_jobs)
    ]
    result_bytes = max((collector.count_unreduced_bytes() for collector in collectors), default=0)
    # Scoring with all the seeds at once may need a second copy of the parameters.
    require_memory(2 * result_bytes + COMPILER_BYTES, "the ensemble", "lower the seeds")

    with ExitStack() as stack:
        if store:
            stack.callback(store.flush_queue)
        if logger:
            stack.enter_context(logger)
        member_count = sum(len(table.seeds) for table in tables)
        advance_progress = stack.enter_context(open_progress_bar("Training", member_count))

        for job_index, collector in enumerate(collectors):
            advance_progress(collector.restore_results())
            if collector.is_complete:
                yield job_index, collector.pop_result()

        groups = group_members(_list_missing_members(collectors))
        if is_lockstep:
            _check_single_program(groups)
        while groups:
            # Removed from the list, so that its arrays leave the devices once it is trained.
            group = groups.pop(0)
            results: Iterator[list[JobResults]]
            if is_lockstep:
                results = LockstepTrainer(group, requested, rule, store, logger).train_members()
            else:
                results = train_group(group, requested, store, logger)
            for job_index, seed_indices, trained in _iterate_job_results(results):
                collectors[job_index].add_results(seed_indices, trained)
                advance_progress(len(seed_indices))
                if collectors[job_index].is_complete:
                    yield job_index, collectors[job_index].pop_result()


def read_run(folder: PathLike, job: Job, members: Members | None = None) -> list[Trained]:
    """Read the finished seeds that `train` saved, in this or an earlier release, without training.

    Args:
        folder: The directory that was passed to `train`.
        job: A job with the same structure of parameters. Its data and settings are not compared.
        members: If the run had `Members`, any with the same hyperparameter names and fields.

    Returns:
        A `Trained` for each saved job with that structure, oldest first, ordered by seed.

    Raises:
        InputError: If `folder` holds no finished seed with that structure.
    """
    store = ResultStore(folder)
    settings = resolve_members(members).get_settings(0) if members else {}
    template = prepare_job(job, settings).result
    expected_shapes = [(1, *leaf.shape) for leaf in jax.tree.leaves(template.params)]
    runs = []
    for names in store.list_finished_seeds():
        name_template = add_step_counts(template) if is_lockstep_name(names[0]) else template
        saved_trees = (store.read_tree(name, name_template) for name in names)
        results = [tree for tree in saved_trees if tree is not None]
        if not results:
            continue
        if [leaf.shape for leaf in jax.tree.leaves(results[0].params)] == expected_shapes:
            runs.append(concatenate_results(results))
    if not runs:
        raise InputError(f"{folder}: holds no finished seed with this job's parameters")
    return runs


def _prepare_jobs(
    jobs: Sequence[Job], tables: list[MemberTable], placement: Placement, *, is_resumable: bool
) -> list[PreparedJob]:
    """Prepare each distinct job once, and check that all hosts have the same ones."""
    static_steps = resolve_backend(placement.devices).has_static_step_count
    prepared_jobs: dict[Job, PreparedJob] = {}
    with trace_once():
        for job, table in dict(zip(jobs, tables, strict=True)).items():
            prepared = prepare_job(
                job, table.get_settings(0), static_steps=static_steps, is_resumable=is_resumable
            )
            if is_resumable and not prepared.fingerprint:
                prepared = prepared._replace(fingerprint=generate_random_fingerprint("the job"))
            prepared_jobs[job] = prepared
    check_hosts_agree(list(prepared_jobs.values()), tables)
    return [prepared_jobs[job] for job in jobs]


def _iterate_job_results(batch_results: Iterator[list[JobResults]]) -> Iterator[JobResults]:
    """Flatten `batch_results`, whose computation may be the first to trace the whole job."""
    with translate_tracer_errors():
        yield from chain.from_iterable(batch_results)


def _list_missing_members(collectors: list[ResultCollector]) -> list[Member]:
    return [
        Member(
            collector.job,
            collector.seeds[seed_index],
            job_index,
            seed_index,
            collector.members.get_settings(seed_index),
        )
        for job_index, collector in enumerate(collectors)
        for seed_index in collector.list_missing_indices()
    ]


def _check_single_program(groups: list[ProgramGroup]) -> None:
    step_counts = {job.step_count for group in groups for job in group.jobs}
    if len(groups) > 1 or len(step_counts) > 1:
        raise InputError(
            "a rule needs jobs with equal shapes, step counts and validate_every, but these need "
            f"{len(groups)} programs and have {sorted(step_counts)} steps"
        )


def _reduce_member(reduce: Callable[[PyTree], PyTree], trained: Trained) -> Trained:
    """Replace the parameters of the single member in `trained` with the output of `reduce`."""
    outputs = jax.tree.map(lambda leaf: np.asarray(leaf)[None], reduce(trained.get_model(0)))
    return trained.replace(params=None, outputs=outputs)


def _check_same_structure(jobs: Sequence[Job]) -> None:
    """Raise an InputError if `jobs` differ in anything but their floats, arrays and sizes."""
    structures = [_get_field_structures(job) for job in jobs]
    for job_index, job_structures in enumerate(structures):
        for name, structure in job_structures.items():
            if structure != structures[0][name]:
                raise InputError(
                    f"job {job_index} differs from job 0 in {name}, which is compiled in; create "
                    "each function once and bind its floats and arrays with jax.tree_util.Partial, "
                    "as in Partial(optax.sgd, rate), or call train for each job"
                )


def _get_field_structures(job: Job) -> dict[str, Structure]:
    """Return the static structure of each field of `job`, ignoring its sizes and `keep_best`."""
    job = job.replace(batches=job.batches.replace(steps=0, rows=None, sizes=()), keep_best=None)
    names = [field.name for field in dataclasses.fields(job)]
    return {name: split_arrays(getattr(job, name))[0] for name in names}
