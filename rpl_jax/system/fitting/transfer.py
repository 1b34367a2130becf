"""Transferring trained candidates to a slightly larger enrolment, without training.

Most of a `robust` model is in closed form: the projection, the gains, and the class centroids at
which the reciprocal points start. Training adds an adapter and a small offset for each point, on
which a few more clips have little effect. So only the closed-form part is computed again.
"""

import numpy as np
from jaxtyping import Float, Int

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.vectors import Rows, compute_centroids
from rpl_jax.padding import pad_to
from rpl_jax.recipes import Robust
from rpl_jax.recipes.recipe import Shared
from rpl_jax.system.fitting.candidates import Candidates

# With fewer targets, training is fast, and each target has more effect on it.
MIN_TARGET_COUNT = 100
# The limits on the change since the candidates were trained: in the number of the targets' clips,
# as a fraction, and in the strength, which multiplies the learning rate.
MAX_CLIP_GROWTH = 0.05
MAX_STRENGTH_CHANGE = 0.1
# Training on a target's clips lowers impostors' scores for that target by up to about this factor.
UNTRAINED_TARGET_GAIN = 0.997


def transfer_candidates(previous: Candidates, enrolment: Enrolment) -> Candidates | None:
    """Return `previous` for `enrolment`, which has more target clips, or None if it needs training.

    The result has no fingerprint, so a refit trains it again. Its `shared` arrays also describe the
    last training, as `trained_clip_counts` for each target and `trained_strength`.
    """
    recipe = previous.recipe
    if not isinstance(recipe, Robust) or recipe.for_training() != Robust().for_training():
        return None
    clip_counts = _get_trained_clip_counts(previous)
    max_clip_count = (1 + MAX_CLIP_GROWTH) * clip_counts.sum()
    if len(clip_counts) < MIN_TARGET_COUNT or len(enrolment.targets) > max_clip_count:
        return None
    shared = recipe.prepare(enrolment)
    strength = previous.shared.get("trained_strength", previous.shared["strength"])
    if abs(shared["strength"] - strength) > MAX_STRENGTH_CHANGE:
        return None

    # The targets are sorted by name, so a new one is inserted before one of the previous rows.
    previous_names = np.array(previous.enrolment.speakers)
    insertions = np.searchsorted(previous_names, np.setdiff1d(enrolment.speakers, previous_names))
    offsets = np.insert(_compute_point_offsets(previous, recipe), insertions, 0, axis=1)
    points = pad_to(offsets, [len(offsets), len(shared["is_point"])])
    points[:, : enrolment.class_count] += _compute_initial_points(recipe, enrolment, shared)
    clip_counts = pad_to(np.insert(clip_counts, insertions, 0), shared["speaker_gains"].shape)
    shared["speaker_gains"][clip_counts == 0] *= UNTRAINED_TARGET_GAIN
    return previous.replace(
        enrolment=enrolment,
        shared=shared | {"trained_clip_counts": clip_counts, "trained_strength": strength},
        trained=previous.trained.replace(params=previous.params | {"reciprocal": points}),
        validations=(),
        fingerprint=None,
        cached_spectra=None,
    )


def _get_trained_clip_counts(candidates: Candidates) -> Int[np.ndarray, " targets"]:
    """Return the number of clips that each target had when `candidates` were trained."""
    enrolment = candidates.enrolment
    clip_counts = candidates.shared.get("trained_clip_counts", np.bincount(enrolment.labels))
    return clip_counts[: len(enrolment.speakers)].astype(np.int32)


def _compute_point_offsets(
    candidates: Candidates, recipe: Robust
) -> Float[np.ndarray, "seeds points width"]:
    """Return the unpadded points of `candidates`, minus the initial point of each class."""
    enrolment = candidates.enrolment
    offsets = candidates.params["reciprocal"][:, : enrolment.class_count + recipe.anchors].copy()
    initial_points = _compute_initial_points(recipe, enrolment, candidates.shared)
    offsets[:, : enrolment.class_count] -= initial_points
    return offsets


def _compute_initial_points(recipe: Robust, enrolment: Enrolment, shared: Shared) -> Rows:
    return -compute_centroids(recipe.features(shared, enrolment.clips), enrolment.labels)
