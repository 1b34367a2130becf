"""Applying a rule to the members' errors, and replaying it when a run resumes."""

import math

import jax
import numpy as np
from jaxtyping import PyTree

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.ensemble.members import convert_hyperparameters
from rpl_jax.ensemble.rules import Population, Rule
from rpl_jax.ensemble.seed_batches import Member
from rpl_jax.ensemble.tracing import stack_trees
from rpl_jax.ensemble.validation import compute_error
from rpl_jax.errors import InputError


class DecisionLog:
    """The errors of `members`, and the `population` that the decisions of `rule` have left.

    A plain Python function has no fingerprint, so `fingerprint` covers its decisions instead. A
    checkpoint is valid for any rule that makes the same decisions from the saved validations.
    `is_modified` marks the rows of `population` that the last decision gave another parent or other
    hyperparameters.
    """

    def __init__(self, members: list[Member], rule: Rule | None) -> None:
        prepared = members[0].job
        if rule:
            _check_errors_exist(members[0])
        self._members = members
        self._rule = rule
        self._interval = prepared.job.validate_every
        self._last_step = prepared.step_count
        self._errors = np.full((len(members), math.ceil(self._last_step / self._interval)), np.inf)
        indices = np.arange(len(members))
        values = stack_trees([member.settings.get("hyperparameters", {}) for member in members])
        self.population = Population(0, len(members), indices, self._errors[:, :0], values, indices)
        self.is_modified = np.zeros(len(members), bool)
        self.fingerprint: str | None = None

    def is_decision_step(self, step: int) -> bool:
        return self._rule is not None and step % self._interval == 0 and step < self._last_step

    def record_error(self, index: int, step: int, validations: PyTree, row: int) -> None:
        """Record the error after `step` of the member at `index`, from a `row` of `validations`."""
        validation_index = step // self._interval - 1
        error = compute_error(self._members[index].job, validations, row, validation_index)
        self._errors[index, validation_index] = np.inf if np.isnan(error) else error

    def record_errors(self, index: int, last_step: int, validations: PyTree, row: int) -> None:
        """Call `record_error` for every decision up to `last_step`."""
        for step in self._list_decision_steps(last_step):
            self.record_error(index, step, validations, row)

    def apply_rule(self, step: int) -> bool:
        """Update `population` with the decision after `step`, and return whether it changes any."""
        assert self._rule is not None
        indices = self.population.indices
        previous = self.population.replace(
            step=step,
            error_history=self._errors[indices, : step // self._interval],
            parents=indices,
        )
        # The rule gets copies, which it may modify.
        decision = self._rule(previous[np.arange(len(previous))])
        self.population = self._check_decision(decision, previous)
        decision_fingerprint = _compute_decision_fingerprint(self.population)
        self.fingerprint = compute_fingerprint(self.fingerprint, decision_fingerprint)
        continued = previous[np.isin(indices, self.population.indices)]
        self.is_modified = self.population.parents != continued.indices
        for name, values in self.population.hyperparameters.items():
            is_different = values != continued.hyperparameters[name]
            self.is_modified |= is_different.any(axis=tuple(range(1, values.ndim)))
        return len(continued) < len(previous) or bool(self.is_modified.any())

    def replay_decisions(self, last_step: int) -> None:
        """Apply the rule at every decision up to `last_step`, to the recorded errors."""
        for step in self._list_decision_steps(last_step):
            if len(self.population):
                self.apply_rule(step)

    def _list_decision_steps(self, last_step: int) -> list[int]:
        steps = range(self._interval, last_step + 1, self._interval)
        return [step for step in steps if self.is_decision_step(step)]

    def _check_decision(self, decision: Population, previous: Population) -> Population:
        """Return `decision` sorted by index and with the dtypes of `previous`, if it is valid."""
        if not isinstance(decision, Population):
            raise InputError(f"rule must return a Population, not {type(decision).__name__}")
        indices = np.asarray(decision.indices)
        parents = np.asarray(decision.parents)
        if len(np.intersect1d(indices, previous.indices)) != indices.size or indices.ndim != 1:
            raise InputError(f"rule must return each member at most once, not members {indices}")
        if parents.shape != indices.shape or not np.isin(parents, previous.indices).all():
            raise InputError(f"rule must give each member a parent that is training, not {parents}")
        job_indices = np.array([member.job_index for member in self._members])
        if (job_indices[parents] != job_indices[indices]).any():
            raise InputError(
                "rule gives a member a parent from another job; to vary hyperparameters within one "
                "job, call train with Members"
            )
        values = convert_hyperparameters(decision.hyperparameters)
        expected_shapes = {
            name: (len(indices), *array.shape[1:])
            for name, array in previous.hyperparameters.items()
        }
        shapes = {name: array.shape for name, array in values.items()}
        if shapes != expected_shapes:
            raise InputError(f"rule returns the hyperparameters {shapes}, not {expected_shapes}")
        values = jax.tree.map(
            lambda new, old: new.astype(old.dtype), values, previous.hyperparameters
        )
        checked = decision.replace(indices=indices, parents=parents, hyperparameters=values)
        return checked[np.argsort(indices)]


def _compute_decision_fingerprint(population: Population) -> str | None:
    hyperparameters = jax.tree.leaves(population.hyperparameters)
    return compute_fingerprint(
        population.indices.tolist(), population.parents.tolist(), hyperparameters
    )


def _check_errors_exist(member: Member) -> None:
    job = member.job.job
    if not job.validate:
        raise InputError("rule is set but Job.validate is None; pass a validate function")
    if job.validate_every >= member.job.step_count:
        raise InputError(
            f"rule would never run, since validate_every={job.validate_every} is not below the "
            f"job's {member.job.step_count} steps"
        )
    shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(member.job.result.validations)]
    if shapes != [()] and not job.keep_best:
        raise InputError(
            f"rule needs one error for each member, but Job.validate returns the shapes {shapes}; "
            "return a scalar, or set Job.keep_best"
        )
