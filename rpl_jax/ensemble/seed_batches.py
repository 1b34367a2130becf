"""Grouping members by compiled program, and dividing each group into seed batches."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from rpl_jax.core.placement import Placement
from rpl_jax.core.programs import Program, get_abstract_arrays
from rpl_jax.ensemble.members import MemberSettings
from rpl_jax.ensemble.preparation import PreparedJob
from rpl_jax.ensemble.tracing import count_bytes, stack_trees
from rpl_jax.ensemble.trained import Trained
from rpl_jax.padding import pad_to


class Member(NamedTuple):
    """One member of one job, with its indices in the arguments of `train_jobs`."""

    job: PreparedJob
    seed: np.uint32
    job_index: int
    seed_index: int
    settings: MemberSettings


class JobResults(NamedTuple):
    """The results of the members of a seed batch that belong to one job."""

    job_index: int
    seed_indices: list[int]
    trained: Trained


class ProgramGroup:
    """Members whose jobs compile to the same program.

    The members of a single job share its arrays. If there are several jobs, each member gets a copy
    of its job's arrays, padded to the largest shapes in the group.
    """

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.jobs = list({member.job.job: member.job for member in members}.values())
        self.has_shared_arrays = len(self.jobs) == 1
        self.max_step_count = max(job.step_count for job in self.jobs)
        self.padded_shapes = [
            tuple(map(max, zip(*map(np.shape, arrays), strict=True)))
            for arrays in zip(*(job.arrays for job in self.jobs), strict=True)
        ]
        self._programs: dict[Hashable, Program] = {}

    def estimate_seed_bytes(self) -> int:
        """Return an estimate of one member's device memory, without compiling."""
        working_bytes = max(job.working_bytes for job in self.jobs)
        if self.has_shared_arrays:
            return working_bytes
        return working_bytes + max(count_bytes(job.arrays) for job in self.jobs)

    def iterate_batches(
        self, placement: Placement, members: Sequence[Member]
    ) -> Iterator["SeedBatch"]:
        """Divide `members`, which belong to this group, into seed batches that fill `placement`."""
        batch_size = (placement.width or 1) * len(placement.devices or ())
        for index in range(0, len(members), batch_size):
            yield SeedBatch(self, list(members[index : index + batch_size]), batch_size, placement)

    def get_program(
        self, function: Callable[..., PyTree], placement: Placement, *static: Hashable
    ) -> Program:
        """Return the program for `function(structure, *static, shared_arrays, members, ...)`."""
        thread_count = placement.lanes or 1
        key = function, static, thread_count
        if key not in self._programs:
            job = self.jobs[0]
            self._programs[key] = Program(
                function,
                (job.structure, *static),
                job.arrays if self.has_shared_arrays else [],
                placement.devices or (),
                thread_count=thread_count,
                hints=job.get_compiler_hints(len(self.members)),
                trace_fingerprint=job.trace_fingerprint,
            )
        return self._programs[key]


class SeedBatch:
    """The members that one call trains, vmapped on each device and sharded over the devices.

    `jobs`, `seeds` and `settings` repeat the last of `members` up to `size`, so that all batches of
    a group have the same shape.
    """

    def __init__(
        self, group: ProgramGroup, members: list[Member], size: int, placement: Placement
    ) -> None:
        self.group = group
        self.members = members
        self.placement = placement
        self.devices: tuple[jax.Device, ...] = tuple(placement.devices or ())
        padded_members = members + [members[-1]] * (size - len(members))
        self.jobs = [member.job for member in padded_members]
        self.seeds = np.array([member.seed for member in padded_members])
        self.settings = stack_trees([member.settings for member in padded_members])

    @property
    def is_multi_host(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    def stack_member_arrays(self) -> list[np.ndarray]:
        """Stack the arrays of each member's job, or return an empty list if they are shared."""
        if self.group.has_shared_arrays:
            return []
        return [
            np.stack([pad_to(job.arrays[index], shape) for job in self.jobs])
            for index, shape in enumerate(self.group.padded_shapes)
        ]

    def get_member_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Return the shapes that `stack_member_arrays` returns, without allocating them."""
        if self.group.has_shared_arrays:
            return []
        return [
            jax.ShapeDtypeStruct((len(self.jobs), *shape), array.dtype)
            for array, shape in zip(self.jobs[0].arrays, self.group.padded_shapes, strict=True)
        ]

    def split_results(
        self,
        params: PyTree,
        curves: dict[str, PyTree],
        validations: PyTree = None,
        best_steps: np.ndarray | None = None,
    ) -> list[JobResults]:
        """Divide the outputs of this batch by job, and remove all padding."""
        terms = {name: curve for name, curve in curves.items() if name != "loss"}
        finite = np.ones(len(self.seeds), bool)
        padded = Trained(self.seeds, params, curves["loss"], finite, terms, validations, best_steps)
        padded = padded.replace(hyperparameters=self.settings.get("hyperparameters", {}))
        results = []
        for job_index, seed_indices, rows in self.list_job_rows():
            trained = _remove_padding(padded[rows], self.jobs[rows.start].result)
            results.append(JobResults(job_index, seed_indices, _mark_finite_seeds(trained)))
        return results

    def list_job_rows(self) -> list[tuple[int, list[int], slice]]:
        """Return the index of each job, its members' seed indices, and their rows in this batch."""
        job_rows = []
        start = 0
        for job_index, members in groupby(self.members, lambda member: member.job_index):
            seed_indices = [member.seed_index for member in members]
            job_rows.append((job_index, seed_indices, slice(start, start + len(seed_indices))))
            start += len(seed_indices)
        return job_rows


def group_members(members: Iterable[Member]) -> list[ProgramGroup]:
    """Group `members` by the program that trains them, in order of first occurrence."""
    members_by_key: dict[Hashable, list[Member]] = {}
    for _, consecutive_members in groupby(members, lambda member: member.job_index):
        job_members = list(consecutive_members)
        members_by_key.setdefault(_get_program_key(job_members[0].job), []).extend(job_members)
    return [ProgramGroup(grouped_members) for grouped_members in members_by_key.values()]


def _get_program_key(prepared: PreparedJob) -> Hashable:
    """Return a value that is equal for jobs whose members can be in one seed batch."""
    job = prepared.job
    arrays = get_abstract_arrays(prepared.arrays)
    has_source = prepared.source is not None
    is_padded = job.ignores_padding and not has_source
    signature = tuple((array.ndim if is_padded else array.shape, array.dtype) for array in arrays)
    validation_interval = job.validate_every if job.validate else None
    return prepared.structure, signature, validation_interval, job.keep_best is None, has_source


def _remove_padding(trained: Trained, seed_shapes: Trained) -> Trained:
    """Cut each seed's arrays to `seed_shapes`, from those of the largest job in the group."""
    # The trees are paired by leaf, since each trace of `Job.init` may create new static leaves.
    abstract_leaves, layout = jax.tree.flatten(seed_shapes)
    pairs = zip(jax.tree.leaves(trained), abstract_leaves, strict=True)
    return jax.tree.unflatten(
        layout, [leaf[:, *map(slice, abstract.shape)] for leaf, abstract in pairs]
    )


def _mark_finite_seeds(trained: Trained) -> Trained:
    leaves = jax.tree.leaves((trained.params, trained.losses))
    is_finite = [np.isfinite(leaf).all(axis=tuple(range(1, leaf.ndim))) for leaf in leaves]
    return trained.replace(finite=np.all(is_finite, axis=0))
