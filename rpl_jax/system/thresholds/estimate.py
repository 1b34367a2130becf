"""The threshold of a fit, estimated from its enrolment or transferred from a calibrated fit."""

import math
from typing import NamedTuple

import numpy as np

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.encoders.architectures import is_centred
from rpl_jax.errors import warn
from rpl_jax.recipes import Recipe
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.thresholds.calibration import (
    INTERVAL_QUANTILES,
    Interval,
    compute_rate_interval,
)
from rpl_jax.system.thresholds.held_out import (
    estimate_held_out_threshold,
    rescale_threshold,
)
from rpl_jax.system.thresholds.impostors import ImpostorModel
from rpl_jax.system.thresholds.probes import PROBE_COUNT, ProbeResponse, generate_probes

_SELF_TEST_FRAME_CLIP_COUNT = 64


class Estimate(NamedTuple):
    """An estimated threshold.

    Attributes:
        threshold: The lowest of the targets' thresholds.
        margins: Each target's margin above `threshold`. Empty if all targets share it.
        false_accept_interval: The 90% interval of the false-accept rate at `threshold`.
    """

    threshold: float
    margins: tuple[float, ...] = ()
    false_accept_interval: Interval | None = None


def estimate_enrolment_threshold(candidates: Candidates, false_accept_rate: float) -> Estimate:
    """Estimate the score that `false_accept_rate` of impostors exceed for at least one target."""
    if candidates.recipe.needs_frames:
        interval = compute_rate_interval(false_accept_rate, candidates.enrolment.class_count)
        return Estimate(estimate_held_out_threshold(candidates, false_accept_rate), (), interval)
    response = ProbeResponse.from_candidates(candidates)
    curve = response.curves[0]
    threshold = curve.find_threshold(false_accept_rate)
    margins = response.compute_margins(false_accept_rate)
    if not response.impostors.is_identified:
        return Estimate(math.inf, margins)
    low, high = np.quantile(curve.find_rates(threshold), INTERVAL_QUANTILES).tolist()
    return Estimate(threshold, margins, (low, high))


def select_threshold_clips(recipe: Recipe, enrolment: Enrolment) -> Table:
    """Return the only clips that `estimate_enrolment_threshold` scores for `recipe`."""
    if recipe.needs_frames:
        return enrolment.clips
    return generate_probes(enrolment, ImpostorModel.from_enrolment(enrolment)).table


def select_self_test_clips(recipe: Recipe, enrolment: Enrolment) -> Table:
    """Return the clips that `warn_of_weak_threshold` scores."""
    # Embeddings are resampled to the number of probes, so that they share a compiled program.
    clip_count = _SELF_TEST_FRAME_CLIP_COUNT if recipe.needs_frames else PROBE_COUNT
    shuffled_rows = np.random.default_rng(0).permutation(len(enrolment.targets))
    return enrolment.targets[np.resize(shuffled_rows, clip_count)]


def transfer_threshold(
    old_candidates: Candidates,
    threshold: float,
    new_candidates: Candidates,
    false_accept_rate: float,
) -> Estimate:
    """Transfer `threshold` to `new_candidates`, so that it rejects the same impostors.

    Args:
        old_candidates: The fit on which `threshold` was calibrated.
        threshold: The calibrated threshold.
        new_candidates: A refit, which may have other targets.
        false_accept_rate: The rate at which to compute the targets' margins.
    """
    if new_candidates.recipe.needs_frames:
        return Estimate(rescale_threshold(old_candidates, threshold, new_candidates))
    old_response = ProbeResponse.from_candidates(old_candidates)
    new_response = ProbeResponse.from_candidates(new_candidates, old_response.impostors)
    # The rate that the enrolment predicts at the calibrated threshold is held constant.
    predicted_rate = old_response.curves[0].find_mean_rate(threshold)
    new_threshold = new_response.curves[0].find_threshold(predicted_rate)
    return Estimate(new_threshold, new_response.compute_margins(false_accept_rate))


def warn_of_weak_threshold(candidates: Candidates, threshold: float) -> None:
    """Warn if `threshold` is infinite, rejects the enrolment, or is based on a single speaker."""
    targets = candidates.enrolment.targets
    sample = select_self_test_clips(candidates.recipe, candidates.enrolment)
    if math.isinf(threshold):
        cause = "nothing shows how impostors score with these embeddings, so every clip is rejected"
    elif np.median(candidates.scores(sample).max(axis=1)) <= threshold:
        cause = "these speakers are too few or too alike to tell from impostors, so most clips fail"
    elif candidates.enrolment.class_count == 1 and not is_centred(targets.encoder):
        cause = (
            "one voice cannot show how impostors score, so a speaker encoder's threshold is used"
        )
    else:
        return
    warn(
        f"{targets.source}: {cause}; enrol with negatives (other speakers' clips "
        "from the same conditions), or calibrate with clips of unknown speakers"
    )
