"""The fingerprint of what a recipe computes, under which its candidates and scores are reused."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import jax
import numpy as np
from jaxtyping import PyTree

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import Precision
from rpl_jax.core.trace_cache import compute_trace_fingerprint, memoize_in_call
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Job
from rpl_jax.ensemble.preparation import prepare_job
from rpl_jax.recipes.recipe import Recipe, Shared
from rpl_jax.system.fitting.jobs import prepare_training


def compute_training_fingerprint(
    recipe: Recipe, enrolment: Enrolment, precision: Precision
) -> str | None:
    """Return what must match, besides `enrolment`, for trained candidates to be reused."""
    training_recipe = recipe.for_training()
    library_fingerprint = compute_fingerprint(training_recipe, precision)
    if library_fingerprint:
        return library_fingerprint
    shared, job = prepare_training(recipe, enrolment, precision)
    tables = [enrolment.validation] if enrolment.validation and job and job.keep_best else []
    return compute_recipe_fingerprint(training_recipe, enrolment, shared, job, tables)


def compute_recipe_fingerprint(
    recipe: Recipe, enrolment: Enrolment, shared: Shared, job: Job | None, tables: Sequence[Table]
) -> str | None:
    """Return the fingerprint of training `job` and then scoring `tables`, or None if unknown.

    It covers the code and the settings. The caller adds the content of the tables.
    """
    checked_job = job and prepare_job(job, is_resumable=True)
    if checked_job and not checked_job.fingerprint:
        return None
    param_shapes = checked_job.result.params if checked_job else jax.ShapeDtypeStruct((), "float32")
    scoring_fingerprint = compute_fingerprint(recipe) or _trace_scoring(
        recipe, enrolment, shared, param_shapes, tables
    )
    if not scoring_fingerprint:
        return None
    return compute_fingerprint(
        checked_job and checked_job.fingerprint,
        scoring_fingerprint,
        recipe.to_dict(),
        recipe.open_set,
        jax.tree.leaves(shared),
    )


def compute_table_fingerprint(table: Table) -> str | None:
    """Return the fingerprint of the columns, frames and encoder of `table`."""
    encoder_identity = table.encoder and table.encoder.identity
    return memoize_in_call(
        ("table", table),
        lambda: compute_fingerprint(table.columns(), table.frames, encoder_identity),
    )


def _trace_scoring(
    recipe: Recipe,
    enrolment: Enrolment,
    shared: Shared,
    param_shapes: PyTree,
    tables: Sequence[Table],
) -> str | None:
    """Return the fingerprint of the methods of a custom `recipe` that run after training."""
    features = [recipe.features(shared, table) for table in tables]

    def score_and_select(params: PyTree) -> PyTree:
        scores = [
            recipe.per_clip(table, cast(np.ndarray, recipe.score(shared, params, inputs)))
            for table, inputs in zip(tables, features, strict=True)
        ]
        stacked_params = jax.tree.map(lambda leaf: leaf[None], params)
        return scores, recipe.selection_points(enrolment, stacked_params)

    # `per_clip` and `selection_points` may be any host code, which fails in any way on a tracer.
    with suppress(Exception):
        return compute_trace_fingerprint(score_and_select, param_shapes)
    return None
