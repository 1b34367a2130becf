"""Distilling fitted candidates into a single one, and refitting a distilled model."""

from collections.abc import Sequence

import numpy as np

from rpl_jax import ensemble
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.errors import InputError, warn
from rpl_jax.recipes import Distilled, Recipe
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.fingerprint import compute_training_fingerprint

MAX_UNEXPLAINED_VARIANCE = 0.1
# The number of final steps over which the loss is averaged.
_FINAL_STEP_COUNT = 20


def distill_candidates(
    teacher: Candidates, recipe: Distilled, placement: Placement | None = None
) -> Candidates:
    """Return a single candidate that is trained with `recipe` on the fused scores of `teacher`."""
    _check_teacher_recipe(teacher.recipe)
    if not teacher.losses.size:
        raise InputError(
            f"the {teacher.recipe.name} recipe trains no ensemble, so it cannot be distilled"
        )
    placement = placement or Placement(devices=teacher.devices)
    mixtures = recipe.draw_mixtures(teacher.enrolment)
    shared, job = recipe.prepare_regression(mixtures, teacher.scores(mixtures))
    trained = ensemble.train(job, 1, placement=placement)
    shared["teacher_seeds"] = teacher.seeds
    devices = placement.checked().devices
    student = Candidates.of(recipe, teacher.enrolment, shared, trained, devices).selected()
    unexplained_variance = trained.losses[0, -_FINAL_STEP_COUNT:].mean()
    if unexplained_variance > MAX_UNEXPLAINED_VARIANCE:
        warn(
            f"the distilled adapter leaves {unexplained_variance:.0%} of the variance of the "
            "ensemble's scores unexplained; evaluate it, or increase steps or widths"
        )
    # The fingerprint is None if the teacher has custom code, or was trained by an earlier release.
    fingerprint = teacher.fingerprint and compute_fingerprint(recipe, teacher.fingerprint)
    return student.replace(precision=teacher.precision, fingerprint=fingerprint)


def refit_candidates(
    recipe: Recipe,
    enrolment: Enrolment,
    seeds: Sequence[int],
    *,
    previous: Candidates,
    precision: Precision,
    placement: Placement,
) -> Candidates:
    """Call `Candidates.fit`. For a `Distilled` recipe, fit its teacher and distil the result."""
    if not isinstance(recipe, Distilled) or recipe.teacher is None:
        return Candidates.fit(
            recipe, enrolment, seeds, earlier=previous, precision=precision, placement=placement
        )
    _check_teacher_recipe(recipe.teacher)
    if previous.enrolment is enrolment and np.array_equal(get_ensemble_seeds(previous), seeds):
        teacher_fingerprint = compute_training_fingerprint(recipe.teacher, enrolment, precision)
        fingerprint = teacher_fingerprint and compute_fingerprint(recipe, teacher_fingerprint)
        if fingerprint and fingerprint == previous.fingerprint:
            return previous.replace(devices=placement.checked().devices)
    teacher = refit_candidates(
        recipe.teacher,
        enrolment,
        seeds,
        previous=previous,
        precision=precision,
        placement=placement,
    )
    return distill_candidates(teacher, recipe, placement)


def get_ensemble_seeds(candidates: Candidates) -> np.ndarray:
    """Return the seeds of `candidates`, or of their teacher if they are distilled."""
    if isinstance(candidates.recipe, Distilled):
        return candidates.shared["teacher_seeds"]
    return candidates.seeds


def _check_teacher_recipe(recipe: Recipe) -> None:
    if isinstance(recipe, Distilled):
        raise InputError("this model is already distilled; use refit to change its settings")
    if recipe.needs_frames:
        raise InputError(
            f"the {recipe.name} recipe reads frames, but only a recipe that reads embeddings can "
            "be distilled"
        )
