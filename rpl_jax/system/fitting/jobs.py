"""Building the training job and the score function of a recipe."""

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from rpl_jax.core.placement import Precision, resolve_matmul_precision
from rpl_jax.core.trace_cache import memoize_in_call
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Job
from rpl_jax.evaluation.metrics import validation_error
from rpl_jax.padding import padded_size
from rpl_jax.recipes import EnsembleRecipe
from rpl_jax.recipes.recipe import Recipe, Shared


def prepare_training(
    recipe: Recipe, enrolment: Enrolment, precision: Precision
) -> tuple[Shared, Job | None]:
    """Return the shared arrays and the job of `recipe`, computed once in a `trace_once` block."""

    def compute_entry() -> tuple[Recipe, Shared, Job | None]:
        shared = recipe.prepare(enrolment)
        return recipe, shared, build_training_job(recipe, enrolment, shared, precision=precision)

    # A recipe may be unhashable. The entry holds it, so its id is not reused.
    _, shared, job = memoize_in_call(("prepare", id(recipe), enrolment, precision), compute_entry)
    return shared, job


def build_training_job(
    recipe: Recipe,
    enrolment: Enrolment,
    shared: Shared,
    validation: Table | None = None,
    validate_every: int = 100,
    precision: Precision = "float32",
) -> Job | None:
    """Return the job of `recipe`, with the averaging and validation that its settings request."""
    job = recipe.job(enrolment, shared)
    settings = EnsembleRecipe.settings_of(recipe)
    if settings.needs_validation:
        enrolment.require_validation()
    matmul_precision = resolve_matmul_precision(precision)
    if job is None:
        return None
    if matmul_precision != "highest":
        job = job.replace(precision=matmul_precision)
    if settings.average:
        job = job.replace(average=settings.average)
    if settings.keep_best:
        validation = enrolment.validation
        validate_every = settings.check_every
    if validation is None:
        return job
    labels = enrolment.columns_of(validation)

    def compute_error(row_scores: np.ndarray) -> float:
        scores = reduce_to_clip_scores(recipe, enrolment, validation, row_scores)
        return validation_error(scores, labels, settings.criterion)

    # A Partial of a Partial would compile a new program each time.
    bound_arguments = bind_score_function(recipe, enrolment, shared).args
    features = recipe.features(shared, validation)
    return job.replace(
        validate=Partial(_score_targets, *bound_arguments, features=features),
        validate_every=validate_every,
        keep_best=compute_error if settings.keep_best else None,
    )


def bind_score_function(recipe: Recipe, enrolment: Enrolment, shared: Shared) -> Partial:
    """Return the function from one candidate's parameters and features to padded target scores."""
    column_count = padded_size(len(enrolment.speakers), step=16)
    return Partial(_score_targets, recipe.for_training(), shared, column_count)


def reduce_to_clip_scores(
    recipe: Recipe,
    enrolment: Enrolment,
    table: Table,
    row_scores: Float[np.ndarray, "rows columns"],
) -> Float[np.ndarray, "clips targets"]:
    """Convert the padded `row_scores` of the features of `table` to finite scores per clip."""
    return recipe.per_clip(table, np.nan_to_num(row_scores[:, : len(enrolment.speakers)]))


def _score_targets(
    recipe: Recipe, shared: Shared, column_count: int, params: PyTree, features: PyTree
) -> Array:
    return recipe.score(shared, params, features)[:, :column_count]
