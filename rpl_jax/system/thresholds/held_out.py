"""The threshold of a frame-level model, by cross-validation over speakers.

Frames have no cosine from which to model impostors, and a network scores its training speakers
lower than it scores impostors. So each fold holds out some enrolled speakers as impostors. Each fit
has a different score scale, so scores are normalized to map its mean non-target score to 0 and its
mean target score to 1.
"""

import numpy as np

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.errors import InputError
from rpl_jax.system.fitting.candidates import Candidates

FOLD_COUNT = 5
SEEDS_PER_FOLD = 3
MIN_SPEAKER_COUNT = 3
# A few enrolled speakers, each from one session, understate the standard deviation of impostors'
# normalized scores.
MIN_STANDARD_DEVIATION = 0.15
_NEVER_HELD_OUT = -1


def estimate_held_out_threshold(candidates: Candidates, false_accept_rate: float) -> float:
    """Estimate the score that `false_accept_rate` of impostors exceed for at least one target."""
    enrolment = candidates.enrolment
    _check_speaker_count(enrolment)
    labels = enrolment.labels
    target_count = len(enrolment.speakers)
    is_target = labels < target_count
    folds = np.where(is_target & (target_count == 1), _NEVER_HELD_OUT, labels % FOLD_COUNT)
    has_fold = folds != _NEVER_HELD_OUT
    fold_masks = [folds == fold for fold in np.unique(folds[has_fold])]
    cells = [(candidates.recipe, _drop_rows(enrolment, mask)) for mask in fold_masks]
    seeds = candidates.seeds[:SEEDS_PER_FOLD].tolist()

    normalized_scores = np.zeros(len(labels))
    for fold_index, fold_candidates in Candidates.fit_all(cells, [seeds] * len(cells)):
        is_held_out = fold_masks[fold_index]
        scores = fold_candidates.selected().scores(enrolment.clips)
        location, scale = _fit_normalization(scores[~is_held_out], fold_candidates.enrolment.labels)
        normalized_scores[is_held_out] = (scores[is_held_out].max(axis=1) - location) / scale

    # Negatives may come from other conditions than the targets, and so be easier to reject.
    normalized_threshold = max(
        _compute_prediction_limit(
            normalized_scores[mask], len(np.unique(labels[mask])), false_accept_rate
        )
        for mask in (has_fold & is_target, has_fold & ~is_target)
        if mask.sum() > 1
    )
    location, scale = _fit_enrolment_normalization(candidates)
    return location + normalized_threshold * scale


def rescale_threshold(
    old_candidates: Candidates, threshold: float, new_candidates: Candidates
) -> float:
    """Return the score of `new_candidates` with the same normalized value as `threshold`."""
    _check_speaker_count(new_candidates.enrolment)
    old_location, old_scale = _fit_enrolment_normalization(old_candidates)
    new_location, new_scale = _fit_enrolment_normalization(new_candidates)
    return new_location + (threshold - old_location) / old_scale * new_scale


def _check_speaker_count(enrolment: Enrolment) -> None:
    if enrolment.class_count < MIN_SPEAKER_COUNT:
        raise InputError(
            f"{enrolment.targets.source}: to estimate a threshold from frames, at least "
            f"{MIN_SPEAKER_COUNT} speakers are needed, not {enrolment.class_count}; pass negatives"
        )


def _fit_enrolment_normalization(candidates: Candidates) -> tuple[float, float]:
    enrolment = candidates.enrolment
    return _fit_normalization(candidates.scores(enrolment.clips), enrolment.labels)


def _fit_normalization(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the mean non-target score (location) and the mean target score's excess (scale)."""
    is_target_trial = labels[:, None] == np.arange(scores.shape[1])
    location = float(scores[~is_target_trial].mean())
    scale = max(float(scores[is_target_trial].mean()) - location, 1e-6)
    return location, scale


def _drop_rows(enrolment: Enrolment, is_dropped: np.ndarray) -> Enrolment:
    is_kept_target, is_kept_negative = np.split(~is_dropped, [len(enrolment.targets)])
    negatives = None
    if enrolment.negatives and is_kept_negative.any():
        negatives = enrolment.negatives[is_kept_negative]
    return Enrolment(enrolment.targets[is_kept_target], negatives, validation=enrolment.validation)


def _compute_prediction_limit(scores: np.ndarray, speaker_count: int, rate: float) -> float:
    """Return the limit that a new score exceeds with probability `rate`."""
    from scipy.special import stdtrit

    deviation = max(scores.std(ddof=1), MIN_STANDARD_DEVIATION)
    # The standard error of the mean depends on the number of speakers, not of clips.
    prediction_error = deviation * np.sqrt(1 + 1 / speaker_count)
    return float(scores.mean() - stdtrit(len(scores) - 1, rate) * prediction_error)
