"""Calibration of the threshold and the probability from labelled clips.

For the threshold, the sample size is the number of impostor speakers, not of their clips.
"""

import math
from statistics import NormalDist
from typing import Protocol, Self, TypedDict, cast

import numpy as np
from jaxtyping import Float

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError, warn
from rpl_jax.system.decisions.probability import MIN_CLIPS_PER_CLASS, Confidence
from rpl_jax.system.decisions.records import Decisions
from rpl_jax.system.enrollment.audit import find_mislabelled_targets
from rpl_jax.system.fitting.candidates import Candidates

Interval = tuple[float, float]
INTERVAL_QUANTILES = 0.05, 0.95


class CalibratableModel(Protocol):
    """The members of a model that `compute_calibration` uses."""

    @property
    def candidates(self) -> Candidates: ...

    @property
    def enrolment(self) -> Enrolment: ...

    @property
    def threshold(self) -> float | None: ...

    @property
    def false_accept_rate(self) -> float: ...

    @property
    def confidence(self) -> Confidence | None: ...

    def replace(self, /, **changes: object) -> Self: ...

    def decide(self, table: Table, scores: Float[np.ndarray, "clips speakers"]) -> Decisions: ...


class CalibratedFields(TypedDict):
    """The fields of a model that calibration sets."""

    threshold: float
    false_accept_interval: Interval
    confidence: Confidence | None


def compute_rate_interval(rate: float, speaker_count: int) -> Interval:
    """Return Jeffreys' interval for a `rate` that was measured on `speaker_count` impostors."""
    from scipy.special import betaincinv

    alpha = rate * speaker_count + 0.5
    beta = (1 - rate) * speaker_count + 0.5
    low, high = betaincinv(alpha, beta, INTERVAL_QUANTILES).tolist()
    return low, high


def compute_calibration(model: CalibratableModel, table: Table) -> CalibratedFields:
    """Return the fields of `model` as calibrated on the labelled clips in `table`.

    Raises:
        InputError: If `table` has too few impostors to determine a threshold.
    """
    enrolment = model.enrolment
    speakers = table.require_speakers()
    is_impostor = ~np.isin(speakers, enrolment.everyone) & ~table.without_speech()
    if is_impostor.any():
        is_impostor[is_impostor] = ~find_mislabelled_targets(table[is_impostor], enrolment.targets)
    if not is_impostor.any():
        raise InputError(
            f"{table.source}: calibration needs speech of speakers who are neither targets nor "
            "negatives, and there is none"
        )
    decisions = model.replace(threshold=-math.inf).decide(table, model.candidates.scores(table))
    max_scores = decisions.best_levels
    rate = model.false_accept_rate
    threshold = _calibrate_threshold(
        max_scores[is_impostor],
        speakers[is_impostor],
        cast(float, model.threshold),
        rate,
        table.source,
    )

    true_columns = enrolment.columns_of(table)
    is_new_target = (true_columns >= 0) & ~model.candidates.enrolment.holds(table)
    is_usable = (is_impostor | is_new_target) & (decisions.columns >= 0)
    is_correct = decisions.columns == true_columns
    confidence = Confidence.fit(
        max_scores[is_usable], decisions.speech_seconds[is_usable], is_correct[is_usable]
    )
    if confidence is None and is_new_target.any():
        warn(
            f"{table.source}: a probability needs {MIN_CLIPS_PER_CLASS} new clips of the "
            f"targets and {MIN_CLIPS_PER_CLASS} of unknown speakers, so these clips set only the "
            "threshold"
        )
    return {
        "threshold": threshold,
        "false_accept_interval": compute_rate_interval(rate, len(set(speakers[is_impostor]))),
        "confidence": confidence or model.confidence,
    }


def _calibrate_threshold(
    scores: Float[np.ndarray, " clips"],
    speakers: np.ndarray,
    previous_threshold: float,
    rate: float,
    source: str,
) -> float:
    """Clip `previous_threshold` to the range that the impostors' highest `scores` support.

    The lower bound is the empirical quantile for `rate`, with equal weight for each speaker. The
    upper bound is the prediction limit for one more speaker, which converges to that quantile. So
    a few speakers can raise a threshold, but only many can lower it.
    """
    from scipy.special import stdtrit

    _, labels, clip_counts = np.unique(speakers, return_inverse=True, return_counts=True)
    speaker_count = len(clip_counts)
    weights = 1 / (speaker_count * clip_counts[labels])
    order = np.argsort(-scores)
    tail_mass = rate * (1 + 1 / len(scores)) + 1e-9
    tail_count = int(np.searchsorted(weights[order].cumsum(), tail_mass))
    empirical_quantile = float(scores[order[max(0, tail_count - 1)]])

    prediction_limit = math.inf
    if speaker_count > 1:
        mean = weights @ scores
        variance = weights @ np.square(scores - mean) * speaker_count / (speaker_count - 1)
        deviation = math.sqrt(variance)
        z_quantile = -NormalDist().inv_cdf(rate)
        t_quantile = -stdtrit(speaker_count - 1, rate)
        prediction_limit = empirical_quantile
        if tail_count == 0:
            # The clips are too few to reach the tail, which is then assumed to be normal.
            prediction_limit = max(empirical_quantile, mean + z_quantile * deviation)
        prediction_factor = t_quantile * math.sqrt(1 + 1 / speaker_count)
        prediction_limit += deviation * abs(prediction_factor - z_quantile)
    threshold = float(np.clip(previous_threshold, empirical_quantile, prediction_limit))
    if math.isinf(threshold):
        raise InputError(
            f"{source}: one impostor cannot set a threshold; pass clips of many speakers"
        )
    required_count = math.ceil(1 / rate) - 1
    if speaker_count < required_count:
        warn(
            f"{source}: impostors are counted as speakers, not clips, and a rate of "
            f"{rate:.2%} needs {required_count} where there are {speaker_count}; so the threshold "
            "stays as near to its previous value as their clips allow"
        )
    return threshold
