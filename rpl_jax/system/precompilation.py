"""Compiling the programs that follow training while the training program compiles."""

import jax
import numpy as np

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.core.progress import show_progress
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.ensemble.preparation import prepare_job
from rpl_jax.ensemble.tracing import count_bytes
from rpl_jax.recipes import Recipe
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.jobs import prepare_training
from rpl_jax.system.thresholds.estimate import select_self_test_clips

# Selecting and scoring more placeholder parameters than this would take longer than compiling.
MAX_PLACEHOLDER_BYTES = 2**26


def precompile_selection_and_scoring(
    recipe: Recipe,
    enrolment: Enrolment,
    seed_count: int,
    precision: Precision,
    placement: Placement | None,
) -> None:
    """Run the programs that select candidates and estimate a threshold, on constant parameters."""
    # A user's code must not be called with placeholders, nor from another thread.
    if recipe.needs_frames or not compute_fingerprint(recipe):
        return
    shared, job = prepare_training(recipe, enrolment, precision)
    if job is None:
        return
    seed_shapes = prepare_job(job).result
    if seed_count * count_bytes(seed_shapes) > MAX_PLACEHOLDER_BYTES:
        return
    trained = jax.tree.map(lambda leaf: np.ones((seed_count, *leaf.shape), leaf.dtype), seed_shapes)
    devices = placement.checked().devices if placement else None
    candidates = Candidates.of(recipe, enrolment, shared, trained, devices)
    if recipe.open_set:
        with show_progress(False):
            candidates.scores(select_self_test_clips(recipe, enrolment))
