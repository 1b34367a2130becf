"""A hierarchical model of the cosine between an impostor's clip and a target.

A trial's Fisher z, the arctanh of its cosine, is `location + scale * expm1(SKEW * n) / SKEW` for a
standard normal n. The long upper tail represents similar speakers. The location and the scale each
have a prior over deployments, which the trials between enrolled speakers update according to their
number.
"""

import math
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from rpl_jax.data.bandwidth import compute_narrowness
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.similarity import (
    COSINE_DEVIATION,
    RELATED_COSINE,
    TELEPHONE_SHIFT,
    UNRELATED_COSINE,
    Similarity,
    get_typical_scale,
)
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import (
    Labels,
    Rows,
    compute_centroids,
    compute_class_means,
    normalize_rows,
    sample_balanced_rows,
)
from rpl_jax.encoders.architectures import is_centred, is_pooled


class Normal(NamedTuple):
    """A normal prior or posterior of one parameter, with `deviation` its standard deviation."""

    mean: float
    deviation: float

    def compute_posterior(self, observation: float, standard_error: float) -> "Normal":
        """Return the posterior. A prior that `observation` contradicts is widened to admit it."""
        error_variance = standard_error**2
        variance = max(self.deviation**2, (observation - self.mean) ** 2 / 4 - error_variance)
        gain = variance / (variance + error_variance)
        mean = self.mean + gain * (observation - self.mean)
        return Normal(mean, math.sqrt(variance * (1 - gain)))


# The prior covers a speaker encoder's deployments, from unrelated speakers to a shared studio and
# script.
LOCATION_PRIOR = Normal(0.13, 0.08)
# The prior standard deviation of the log scale, for unrelated speakers.
LOG_SCALE_DEVIATION = 0.05
# Both priors are this much wider for embeddings that do not behave as a speaker encoder's do.
DIFFUSE_PRIOR_FACTOR = 10
SKEW = 0.1
# A shared condition raises the location. With these slopes, it also raises the log scale and the
# correlation between one impostor's trials with different targets.
LOG_SCALE_SLOPE = 1.5
CORRELATION_SLOPE = 0.75
# Adaptation lowers the location if the enrolment has a shared condition, but it also widens the
# tail. So the location follows only this fraction of the change that the negatives show.
ADAPTATION_SHIFT_FRACTION = 1 / 3
# In float32, higher cosines differ from 1 by little more than their rounding error.
MAX_COSINE = 0.999999


class TrialStatistics(NamedTuple):
    """Quantile estimates from a set of trials, which are robust to a few mislabelled clips.

    Attributes:
        location: The median Fisher z, without the channel shift.
        log_scale: The log of the scale.
        shift: The mean shift that telephone channels added.
        pair_count: The number of distinct pairs of speakers.
    """

    location: float
    log_scale: float
    shift: float
    pair_count: int

    @classmethod
    def from_trials(cls, fisher_z: np.ndarray, shifts: np.ndarray, pair_count: int) -> Self | None:
        """Estimate from each trial's `fisher_z` and channel shift. Return None without pairs."""
        if not pair_count:
            return None
        # The scale is estimated from the highest quantile that a few pairs still exceed.
        tail_probability = min(3 / pair_count, 0.15)
        probabilities = [0.5, 1 - tail_probability]
        median, upper_quantile = np.quantile(fisher_z - shifts, probabilities).tolist()
        normal_quantile = -NormalDist().inv_cdf(tail_probability)
        scale = max(upper_quantile - median, 1e-6) * SKEW / math.expm1(SKEW * normal_quantile)
        scale *= math.sqrt(pair_count / max(pair_count - 1, 1))  # Bessel's correction.
        # The mean cosine within a population is never negative.
        location = max(median, -shifts.mean())
        return cls(location, math.log(scale), float(shifts.mean()), pair_count)


class Evidence(NamedTuple):
    """The statistics of an enrolment that determine the impostor model.

    Attributes:
        targets: The non-target trials among the targets, if there are any.
        negatives: The trials of the negatives against the targets, if there are any.
        shift: The mean shift that the targets' channels add to an impostor's trial.
        location_prior: The prior of the location.
        log_scale_prior: The prior of the log scale.
        has_prior: Whether the embeddings behave as a speaker encoder's do.
    """

    targets: TrialStatistics | None
    negatives: TrialStatistics | None
    shift: float
    location_prior: Normal
    log_scale_prior: Normal
    has_prior: bool


class ImpostorModel(NamedTuple):
    """The posterior of each parameter, for a wideband target.

    Attributes:
        location: The posterior of the location.
        log_scale: The posterior of the log scale, without the effect of a shared condition.
        is_identified: False if no prior fits the embeddings and too few speakers are enrolled.
    """

    location: Normal
    log_scale: Normal
    is_identified: bool = True

    @classmethod
    def from_enrolment(cls, enrolment: Enrolment) -> Self:
        """Update the priors with the targets' trials in `enrolment`, then with the negatives'."""
        evidence = _measure_evidence(enrolment.labelled)
        targets, negatives = evidence.targets, evidence.negatives
        trial_sets = [trials for trials in (targets, negatives) if trials]

        log_scale = evidence.log_scale_prior
        for trials in trial_sets:
            if trials.pair_count <= 1:
                continue
            observed = trials.log_scale - _compute_log_scale_shift(trials.location + trials.shift)
            # A few pairs can coincide by chance, which must not count as contradicting the prior.
            observed = max(observed, evidence.log_scale_prior.mean - math.log(2))
            # Similar speakers are in the far tail, so the error falls slowly with more pairs.
            log_scale = log_scale.compute_posterior(observed, trials.pair_count ** (-1 / 3))
        scale = math.exp(log_scale.mean)

        location = evidence.location_prior
        if targets:
            standard_error = scale / math.sqrt(targets.pair_count)
            location = location.compute_posterior(targets.location, standard_error)
        if negatives:
            overlap = _estimate_condition_overlap(evidence, negatives, location.mean)
            if overlap != 0:
                bias = LOCATION_PRIOR.deviation * (1 - overlap) / overlap
                standard_error = math.hypot(scale / math.sqrt(negatives.pair_count), bias)
                location = location.compute_posterior(negatives.location, standard_error)
        if enrolment.labelled is not enrolment:
            condition_effect = _compute_condition_effect(location.mean + evidence.shift)
            weight = ADAPTATION_SHIFT_FRACTION * condition_effect / TELEPHONE_SHIFT
            adapted_mean = location.mean + weight * _measure_adaptation_shift(enrolment)
            location = location._replace(mean=adapted_mean)
        has_evidence = sum(trials.pair_count for trials in trial_sets) > 1
        return cls(location, log_scale, evidence.has_prior or has_evidence)

    def compute_scale(self, shift: float = 0.0) -> float:
        """Return the posterior median scale for a target whose channel adds `shift`."""
        return math.exp(self.log_scale.mean + _compute_log_scale_shift(self.location.mean + shift))

    def compute_correlation(self, shift: float) -> float:
        """Return the correlation of one impostor's trials with two targets, at channel `shift`."""
        return CORRELATION_SLOPE * _compute_condition_effect(self.location.mean + shift)

    def compute_normal_variates(
        self, fisher_z: Float[np.ndarray, " values"], shift: float
    ) -> Float[np.ndarray, "draws values"]:
        """Return the standard normal variate of each of `fisher_z`, for each posterior draw."""
        location_variates, scale_variates = _POSTERIOR_VARIATES[:, :, None]
        locations = self.location.mean + shift + self.location.deviation * location_variates
        scales = self.compute_scale(shift) * np.exp(self.log_scale.deviation * scale_variates)
        return np.log((1 + SKEW * (fisher_z[None] - locations) / scales).clip(1e-9)) / SKEW


def sample_enrolment_rows(enrolment: Enrolment) -> np.ndarray:
    """Return the indices of a bounded sample of `enrolment.clips`, for comparing its speakers."""
    target_count = len(enrolment.speakers)
    return sample_balanced_rows(enrolment.labels, target_count, per_class=8, totals=(2048, 2048))


def _measure_evidence(enrolment: Enrolment) -> Evidence:
    clips = enrolment.clips
    sample = sample_enrolment_rows(enrolment)
    rows = normalize_rows(clips.embeddings[sample])
    narrowness = compute_narrowness(clips)[sample]
    _, labels = np.unique(enrolment.labels[sample], return_inverse=True)
    is_target = sample < len(enrolment.targets)
    similarity = Similarity.from_rows(
        rows[is_target], labels[is_target], narrowness[is_target], centred=is_centred(clips.encoder)
    )
    target_count = len(similarity.means)
    negative_count = int(labels.max()) + 1 - target_count

    fisher_z = _to_fisher_z(rows @ normalize_rows(similarity.means).T)
    target_narrowness = compute_class_means(narrowness[:, None], labels)[:target_count, 0]
    target_shifts = TELEPHONE_SHIFT * target_narrowness
    shifts = np.outer(narrowness, target_shifts)
    is_different_speaker = ~np.eye(target_count, dtype=bool)
    first, second = similarity.find_same_speakers().T
    is_different_speaker[first, second] = False
    is_different_speaker[second, first] = False
    is_trial = is_different_speaker[labels[is_target]]
    pair_count = int(is_different_speaker.sum()) // 2
    targets = TrialStatistics.from_trials(
        fisher_z[is_target][is_trial], shifts[is_target][is_trial], pair_count
    )
    negatives = TrialStatistics.from_trials(
        fisher_z[~is_target], shifts[~is_target], target_count * negative_count
    )

    if is_pooled(clips.encoder):
        has_prior = False
    elif targets or negatives:
        has_prior = not _has_low_rank_residuals(rows, labels)
    else:
        has_prior = not _has_offset(rows, similarity.scale)
    prior_location = _compute_prior_location(similarity, has_negatives=negatives is not None)
    prior_log_scale = math.log(max(COSINE_DEVIATION, _compute_isotropic_scale(clips.dimension)))
    deviation_factor = 1 if has_prior else DIFFUSE_PRIOR_FACTOR
    return Evidence(
        targets,
        negatives,
        float(target_shifts.mean()),
        Normal(prior_location, deviation_factor * LOCATION_PRIOR.deviation),
        Normal(prior_log_scale, deviation_factor * LOG_SCALE_DEVIATION),
        has_prior,
    )


def _measure_adaptation_shift(adapted: Enrolment) -> float:
    """Return the median target's change in the negatives' Fisher z, or 0 without negatives."""
    if adapted.negatives is None:
        return 0.0
    sample = sample_enrolment_rows(adapted.labelled)
    negative_indices = sample[sample >= len(adapted.labelled.targets)]
    rows = normalize_rows(adapted.labelled.clips.embeddings[negative_indices])

    def compute_mean_fisher_z(targets: Table) -> Float[np.ndarray, " targets"]:
        centroids = compute_centroids(targets.embeddings, adapted.columns_of(targets))
        return _to_fisher_z(rows @ centroids.T).mean(axis=0)

    before = compute_mean_fisher_z(adapted.labelled.targets)
    return float(np.median(compute_mean_fisher_z(adapted.targets) - before))


def _compute_prior_location(similarity: Similarity, *, has_negatives: bool) -> float:
    """Return the prior mean of the location, for the targets' channel and common offset."""
    # A telephone channel is itself the shared condition that the prior allows for.
    cosine = np.interp(similarity.narrowness.min(), (0, 1), (LOCATION_PRIOR.mean, UNRELATED_COSINE))
    # A single speaker reveals an offset only if its clips are far more similar than they ever are
    # without one.
    offset_weight = 0 if has_negatives else np.interp(similarity.scale, (0.6, 0.8), (1, 0))
    offset_scale = 1 - offset_weight * (1 - similarity.scale)
    return float(_to_fisher_z(1 - offset_scale * (1 - cosine)))


def _compute_isotropic_scale(dimension: int) -> float:
    """Return the standard deviation of the Fisher z between random directions in `dimension`."""
    # The variance is trigamma((dimension - 1) / 2) / 2, of which this is the asymptotic series.
    inverse = 1 / max(dimension - 1, 1)
    return math.sqrt(inverse + inverse**2 + 2 / 3 * inverse**3)


def _estimate_condition_overlap(
    evidence: Evidence, negatives: TrialStatistics, location: float
) -> float:
    """Return the degree, from 0 to 1, to which `negatives` share the targets' conditions.

    A shared condition raises their cosines with the targets above those of unrelated speakers, up
    to the `location` that the prior and the other targets give.
    """
    target_excess = location + evidence.shift - UNRELATED_COSINE
    negative_excess = negatives.location + negatives.shift - UNRELATED_COSINE
    return float(np.clip(negative_excess / max(target_excess, LOCATION_PRIOR.deviation), 0, 1))


def _compute_condition_effect(location: float) -> float:
    """Return the excess of `location` over that of unrelated speakers, up to `TELEPHONE_SHIFT`."""
    return min(max(location - UNRELATED_COSINE, 0), TELEPHONE_SHIFT)


def _compute_log_scale_shift(location: float) -> float:
    return LOG_SCALE_SLOPE * _compute_condition_effect(location)


def _to_fisher_z(cosines: np.ndarray | np.floating) -> np.ndarray:
    return np.arctanh(np.clip(cosines, -MAX_COSINE, MAX_COSINE))


def _has_low_rank_residuals(rows: Rows, labels: Labels) -> bool:
    """Return whether different speakers' `rows` vary along the same few axes, as if pooled."""
    residuals = normalize_rows(rows - compute_class_means(rows, labels)[labels])[:256]
    residual_labels = labels[:256]
    cosines = (residuals @ residuals.T)[residual_labels[:, None] != residual_labels]
    return cosines.size > 0 and cosines.std() > 2 * get_typical_scale(rows.shape[1])


def _has_offset(rows: Rows, offset_scale: float) -> bool:
    """Return whether one speaker's `rows` are too similar or off-centre for a speaker encoder."""
    return offset_scale < 1 / 3 or rows.shape[1] * rows.mean() ** 2 > RELATED_COSINE


def _draw_latin_hypercube(parameter_count: int, draw_count: int) -> np.ndarray:
    quantiles = [NormalDist().inv_cdf((index + 0.5) / draw_count) for index in range(draw_count)]
    return np.random.default_rng(0).permuted(np.tile(quantiles, (parameter_count, 1)), axis=1)


_POSTERIOR_VARIATES = _draw_latin_hypercube(parameter_count=2, draw_count=200)
