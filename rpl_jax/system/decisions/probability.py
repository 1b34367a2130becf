"""The probability that a clip's best speaker is correct, by logistic regression."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from rpl_jax.evaluation.likelihood import fit_logistic_regression

ClipValues = Float[np.ndarray, " clips"]

# The minimum number of correct decisions, and of incorrect ones, for a fit.
MIN_CLIPS_PER_CLASS = 10
# The ridge penalty that keeps the shortness weight near 0 unless the clips differ in duration.
SHORTNESS_RIDGE = 0.03


class Confidence(NamedTuple):
    """A logistic model whose log odds are linear in a clip's best score and in its shortness.

    Saved models store the fields by position.

    Attributes:
        score_weight: The coefficient of the score.
        shortness_weight: The coefficient of the shortness, less `mean_shortness`.
        offset: The intercept.
        mean_shortness: The calibration clips' mean, which is assumed where the duration is unknown.
    """

    score_weight: float
    shortness_weight: float
    offset: float
    mean_shortness: float

    @classmethod
    def fit(
        cls, scores: ClipValues, seconds: ClipValues, is_correct: Bool[np.ndarray, " clips"]
    ) -> Self | None:
        """Fit `is_correct` from `scores` and `seconds`, or return None if a class is too small."""
        correct_count = is_correct.sum()
        incorrect_count = (~is_correct).sum()
        if min(correct_count, incorrect_count) < MIN_CLIPS_PER_CLASS:
            return None
        measured_shortness = _compute_shortness(seconds[~np.isnan(seconds)])
        mean_shortness = float(measured_shortness.mean()) if len(measured_shortness) else 0.0
        shortness = np.nan_to_num(_compute_shortness(seconds) - mean_shortness)
        location = float(scores.mean())
        scale = float(scores.std()) or 1
        features = np.column_stack([(scores - location) / scale, shortness, np.ones(len(scores))])
        # Platt's smoothed targets.
        targets = np.where(
            is_correct, (correct_count + 1) / (correct_count + 2), 1 / (incorrect_count + 2)
        )
        ridge = np.array([0, SHORTNESS_RIDGE, 0])
        coefficients = fit_logistic_regression(features, targets, ridge=ridge)
        slope, shortness_weight, intercept = coefficients.tolist()
        score_weight = slope / scale
        offset = intercept - score_weight * location
        return cls(score_weight, shortness_weight, offset, mean_shortness)

    def shift_scores(self, score_shift: float) -> Self:
        """Return the equivalent model for scores that are higher by `score_shift`."""
        return self._replace(offset=self.offset - self.score_weight * score_shift)

    def __call__(self, scores: ClipValues, seconds: ClipValues) -> ClipValues:
        """Return the probability for clips with these best `scores` and `seconds` of speech."""
        shortness = np.nan_to_num(_compute_shortness(seconds) - self.mean_shortness)
        score_term = self.score_weight * scores.astype(float)
        log_odds = score_term + self.shortness_weight * shortness + self.offset
        return (1 + np.tanh(log_odds / 2)) / 2


def _compute_shortness(speech_seconds: ClipValues) -> ClipValues:
    """Return the inverse square root of the clipped `speech_seconds`.

    An embedding's noise falls at that rate, until only the session variability remains.
    """
    return speech_seconds.clip(0.25, 10) ** -0.5
