"""Recording validations on the host, and keeping each seed's best parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from rpl_jax.ensemble.preparation import PreparedJob


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class ValidationHistory:
    """The validations of a seed batch so far. The first axis of every array is the member.

    Attributes:
        validations: The output of `Job.validate` at each validation, or None without it.
        best_errors: The lowest error that `Job.keep_best` has returned.
        best_steps: The step of that error. None without `Job.keep_best`, as is `best_params`.
        best_params: The parameters after that step.
    """

    validations: PyTree
    best_errors: Float[np.ndarray, " members"]
    best_steps: Int[np.ndarray, " members"] | None
    best_params: PyTree

    @classmethod
    def create_empty(
        cls,
        jobs: Sequence[PreparedJob],
        validation_shapes: PyTree,
        fetch_params: Callable[[], PyTree],
    ) -> Self:
        """Allocate the history of members that have these `jobs`, before their first step."""
        job = jobs[0].job
        validation_count = math.ceil(max(job.step_count for job in jobs) / job.validate_every)
        validations = jax.tree.map(
            lambda leaf: np.zeros((len(jobs), validation_count, *leaf.shape[1:]), leaf.dtype),
            validation_shapes,
        )
        best_errors = np.full(len(jobs), np.inf)
        if not job.keep_best:
            return cls(validations, best_errors, None, None)
        initial_params = jax.tree.map(np.array, fetch_params())
        return cls(validations, best_errors, np.zeros(len(jobs), np.int32), initial_params)

    def record_validation(
        self,
        jobs: Sequence[PreparedJob],
        step: int,
        validation: PyTree,
        fetch_params: Callable[[], PyTree],
    ) -> None:
        """Store the `validation` after `step`, and the parameters of members that are no worse."""
        validation_index = (step - 1) // jobs[0].job.validate_every
        for history, output in _zip_leaves(self.validations, validation):
            history[:, validation_index] = output
        if self.best_steps is None:
            return
        improved_indices = []
        for member_index, job in enumerate(jobs):
            error = compute_error(job, self.validations, member_index, validation_index)
            if error <= self.best_errors[member_index]:
                self.best_errors[member_index] = error
                self.best_steps[member_index] = min(step, job.step_count)
                improved_indices.append(member_index)
        if improved_indices:
            for best, current in _zip_leaves(self.best_params, fetch_params()):
                best[improved_indices] = current[improved_indices]

    def recompute_errors(self, jobs: Sequence[PreparedJob], step: int) -> bool:
        """Apply the current `keep_best` up to `step`, and return whether `best_steps` holds."""
        if self.best_steps is None:
            return True
        for member_index, job in enumerate(jobs):
            best_step, best_error = find_best_step(job, self.validations, member_index, step)
            if best_step != self.best_steps[member_index]:
                return False
            self.best_errors[member_index] = best_error
        return True


def find_best_step(
    job: PreparedJob, validations: PyTree, member_index: int, last_step: int
) -> tuple[int, float]:
    """Return the step up to `last_step` that `keep_best` chooses for a member, and its error.

    A plain Python function has no fingerprint. A saved result is valid for it if it makes the same
    choice from the saved `validations`.
    """
    interval = job.job.validate_every
    best_step = 0
    best_error = np.inf
    for validation_index in range(math.ceil(last_step / interval)):
        error = compute_error(job, validations, member_index, validation_index)
        if error <= best_error:
            best_step = min((validation_index + 1) * interval, job.step_count)
            best_error = error
    return best_step, best_error


def compute_error(
    job: PreparedJob, validations: PyTree, member_index: int, validation_index: int
) -> float:
    """Return the error of one validation: the output of `keep_best`, or else its only number."""
    validation = get_validation(job, validations, member_index, validation_index)
    if job.job.keep_best:
        return job.job.keep_best(validation)
    return jax.tree.leaves(validation)[0].item()


def get_validation(
    job: PreparedJob, validations: PyTree, members: int | slice, validation_index: int
) -> PyTree:
    """Return one validation of `members`, without the padding of a shared program."""
    return jax.tree.map(
        lambda leaf, abstract: leaf[members, validation_index, *map(slice, abstract.shape[1:])],
        validations,
        job.result.validations,
    )


def is_validation_step(job: PreparedJob, step: int, last_step: int) -> bool:
    """Return whether `job` is validated once `step` of `last_step` steps are complete."""
    return bool(job.job.validate) and (step % job.job.validate_every == 0 or step == last_step)


def _zip_leaves(first: PyTree, second: PyTree) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))
