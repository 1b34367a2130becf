"""Conversion of the impostors' cosine distribution to a model's false-accept rate.

A trained model scores its training speakers low, so their scores do not represent impostors. Cosine
scoring has no such bias. So synthetic probes are generated at known cosines, and the model scores
those.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from rpl_jax.data.bandwidth import compute_narrowness
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.similarity import TELEPHONE_SHIFT
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import (
    Labels,
    Rows,
    compute_centroids,
    compute_class_means,
    normalize_rows,
)
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.thresholds.impostors import MAX_COSINE, ImpostorModel, sample_enrolment_rows

# The probes' Fisher z, in units of the scale from the impostors' location.
_PROBE_OFFSETS = np.linspace(-4, 12, 16)
_PROBES_PER_OFFSET = 64
PROBE_COUNT = len(_PROBE_OFFSETS) * _PROBES_PER_OFFSET
# The probes' covariance is that of the enrolment, shrunk to isotropy with this pseudo-count.
_ISOTROPIC_SPEAKER_COUNT = 10
_MAX_COVARIANCE_CLIPS = 1024
_GRID_SIZE = 400
_VARIATES = np.linspace(-9, 30, 1561)
_LOG_SURVIVALS = np.log([math.erfc(variate / math.sqrt(2)) / 2 for variate in _VARIATES])


class RateCurve(NamedTuple):
    """The false-accept rate at increasing thresholds, for each draw from the posterior."""

    thresholds: Float[np.ndarray, " thresholds"]
    rates: Float[np.ndarray, "draws thresholds"]

    def find_threshold(self, false_accept_rate: float) -> float:
        """Return the threshold whose expected rate is `false_accept_rate`."""
        log_rates = np.log(self.rates.mean(axis=0))
        return float(np.interp(-math.log(false_accept_rate), -log_rates, self.thresholds))

    def find_mean_rate(self, threshold: float) -> float:
        """Return the expected rate at `threshold`."""
        return math.exp(np.interp(threshold, self.thresholds, np.log(self.rates.mean(axis=0))))

    def find_rates(self, threshold: float) -> Float[np.ndarray, " draws"]:
        """Return each draw's rate at `threshold`."""
        return np.exp([np.interp(threshold, self.thresholds, row) for row in np.log(self.rates)])


class Probes(NamedTuple):
    """Synthetic impostor clips at known cosines to the targets.

    Attributes:
        table: The probes, with `_PROBES_PER_OFFSET` consecutive rows for each of `fisher_z`.
        columns: The target of each probe.
        shifts: What each target's channel adds to an impostor's Fisher z.
        fisher_z: The distinct values of the probes' Fisher z, in increasing order.
    """

    table: Table
    columns: Labels
    shifts: Float[np.ndarray, " targets"]
    fisher_z: Float[np.ndarray, " offsets"]


class ProbeResponse(NamedTuple):
    """The false-accept rates that a model's scores of the probes predict.

    Attributes:
        impostors: The distribution of the impostors' cosines.
        shifts: What each target's channel adds to an impostor's Fisher z.
        curves: The rate for the targets with the lowest shift, and the highest if that differs.
    """

    impostors: ImpostorModel
    shifts: Float[np.ndarray, " targets"]
    curves: list[RateCurve]

    @classmethod
    def from_candidates(
        cls, candidates: Candidates, impostors: ImpostorModel | None = None
    ) -> Self:
        """Score probes with `candidates`. By default, `impostors` is fitted to their enrolment."""
        enrolment = candidates.enrolment
        impostors = impostors or ImpostorModel.from_enrolment(enrolment)
        table, columns, shifts, probe_z = generate_probes(enrolment, impostors)
        scores = candidates.scores(table)[np.arange(len(table)), columns].astype(float)
        scores = scores.reshape(len(probe_z), -1)

        # Conditional on the Fisher z, the score is modelled as normal.
        grid_z = np.linspace(probe_z[0], probe_z[-1], _GRID_SIZE)
        means = np.interp(grid_z, probe_z, scores.mean(axis=1))
        deviations = np.interp(grid_z, probe_z, scores.std(axis=1))
        # Half a step of the grid smooths a score that depends on the cosine alone.
        deviations = np.hypot(deviations, np.gradient(means) / 2).clip(1e-12)
        max_threshold = (means + 6 * deviations).max()
        # The normal model is unbounded, but a score that grows with the cosine peaks at the target.
        if scores[-1].min() > scores[0].max():
            max_threshold = scores.max()
        thresholds = np.linspace(means.min(), max_threshold, _GRID_SIZE)
        # Scores saturate as the cosine approaches 1, where an evenly spaced grid is too coarse.
        thresholds = np.union1d(thresholds, means)
        exceedances = _compute_survival((thresholds[None] - means[:, None]) / deviations[:, None])
        bin_edges = np.concatenate([[-np.inf], (grid_z[1:] + grid_z[:-1]) / 2, [np.inf]])

        curves = []
        for shift in sorted({shifts.min(), shifts.max()}):
            edge_variates = impostors.compute_normal_variates(bin_edges, shift)
            bin_probabilities = -np.diff(_compute_survival(edge_variates))
            trial_rates = (bin_probabilities @ exceedances).clip(1e-300, 1 - 1e-12)
            # An impostor on a telephone is near only the targets who were enrolled on one.
            target_count = np.minimum(shifts / shift, 1).sum() if shift else len(shifts)
            familywise_rates = -np.expm1(target_count * np.log1p(-trial_rates))
            curves.append(RateCurve(thresholds, familywise_rates))
        return cls(impostors, shifts, curves)

    def compute_margins(self, false_accept_rate: float) -> tuple[float, ...]:
        """Return what each target's channel adds to the threshold, or () if they share one."""
        if len(self.curves) == 1:
            return ()
        lowest, highest = (curve.find_threshold(false_accept_rate) for curve in self.curves)
        fractions = (self.shifts - self.shifts.min()) / np.ptp(self.shifts)
        return tuple((fractions * max(highest - lowest, 0)).tolist())


def generate_probes(enrolment: Enrolment, impostors: ImpostorModel) -> Probes:
    """Return probes for the targets of `enrolment` that span the distribution `impostors`."""
    embeddings = enrolment.targets.embeddings
    labels = enrolment.labels[: len(embeddings)]
    centroids = compute_centroids(embeddings, labels)
    narrowness = compute_narrowness(enrolment.targets)
    shifts = TELEPHONE_SHIFT * compute_class_means(narrowness[:, None], labels)[:, 0]

    location = impostors.location.mean + shifts.min()
    scale = math.hypot(impostors.compute_scale(shifts.max()), impostors.location.deviation)
    fisher_z = location + scale * _PROBE_OFFSETS
    correlation = impostors.compute_correlation(shifts.min()) if len(centroids) > 1 else 0
    cohort_z = location + correlation * (fisher_z - location)
    # Every offset has the same targets and the same noise, which keeps the curves smooth.
    offset_columns = np.arange(_PROBES_PER_OFFSET) * len(centroids) // _PROBES_PER_OFFSET
    columns = np.tile(offset_columns, len(fisher_z))
    rows = _build_probe_rows(
        # Clips from `Model.adapt` have had their condition removed, so impostors vary differently.
        covariance_factor=_compute_covariance_factor(enrolment.labelled),
        targets=centroids[columns],
        cohort_means=_compute_cohort_means(centroids, enrolment.negatives)[columns],
        cosines=np.tanh(fisher_z).clip(max=MAX_COSINE).repeat(_PROBES_PER_OFFSET),
        cohort_cosines=np.tanh(cohort_z).repeat(_PROBES_PER_OFFSET),
    )
    median_norm = np.median(np.linalg.norm(embeddings.astype(np.float64), axis=1))
    return Probes(Table(median_norm * rows), columns, shifts, fisher_z)


def _compute_survival(variates: np.ndarray) -> np.ndarray:
    """Return the standard normal survival function. Importing SciPy's is slower than enrolling."""
    return np.exp(np.interp(variates, _VARIATES, _LOG_SURVIVALS))


def _compute_covariance_factor(enrolment: Enrolment) -> Rows:
    """Return rows F such that FᵀF is the empirical part of the probes' unit-trace covariance."""
    sample = sample_enrolment_rows(enrolment)
    rows = normalize_rows(enrolment.clips.embeddings[sample])
    _, labels = np.unique(enrolment.labels[sample], return_inverse=True)
    centred = rows - rows.mean(axis=0)
    speaker_means = compute_class_means(centred, labels)[labels]
    weight = enrolment.class_count / (enrolment.class_count + _ISOTROPIC_SPEAKER_COUNT)
    # The between-speaker part is shrunk further. A few speakers' means would make each probe
    # resemble another enrolled speaker, which a trained model scores lower than a real impostor.
    factor = weight**0.5 * (centred - speaker_means) + weight**2 * speaker_means
    retained = np.random.default_rng(0).permutation(len(rows))[:_MAX_COVARIANCE_CLIPS]
    return factor[retained] / math.sqrt(max(np.square(centred[retained]).sum(), 1e-12))


def _compute_cohort_means(targets: Rows, negatives: Table | None) -> Rows:
    """Return each target's leave-one-out mean of `targets`, or for one target the negatives'."""
    if len(targets) == 1 and negatives is not None:
        return normalize_rows(negatives.embeddings).mean(axis=0, keepdims=True)
    return (targets.sum(axis=0, keepdims=True) - targets) / max(1, len(targets) - 1)


def _remove_component(rows: Rows, axes: Rows) -> Rows:
    """Return each of `rows` without its component along the corresponding unit row of `axes`."""
    return rows - np.einsum("ij,ij->i", rows, axes)[:, None] * axes


def _build_probe_rows(
    covariance_factor: Rows,
    targets: Rows,
    cohort_means: Rows,
    cosines: Float[np.ndarray, " rows"],
    cohort_cosines: Float[np.ndarray, " rows"],
) -> Rows:
    """Return unit rows at `cosines` to their `targets` that otherwise resemble impostors' clips.

    Each is at `cohort_cosines` to its row of `cohort_means`. Their covariance is the Gram
    matrix of `covariance_factor`, plus the isotropic part that gives it a trace of 1.
    """
    random = np.random.default_rng(0)
    row_count, dimension = covariance_factor.shape
    isotropic_weight = 1 - float(np.square(covariance_factor).sum())
    noise = random.standard_normal((_PROBES_PER_OFFSET, row_count), np.float32) @ covariance_factor
    noise += random.normal(0, math.sqrt(isotropic_weight / dimension), noise.shape)
    noise = np.tile(noise, (len(targets) // _PROBES_PER_OFFSET, 1))

    # An impostor approaches a target along the directions in which clips vary, such as a
    # session's. So the orthogonal component is regressed on the cosine with the target.
    covariances = targets @ covariance_factor.T @ covariance_factor
    covariances += targets * isotropic_weight / dimension
    variances = np.einsum("ij,ij->i", covariances, targets)
    slopes = covariances / variances[:, None] - targets
    noise -= np.einsum("ij,ij->i", noise, targets)[:, None] * (slopes + targets)
    conditional_means = (cosines - cohort_cosines)[:, None] * slopes

    # The component along the cohort's mean is set to give `cohort_cosines`.
    deficits = cohort_cosines - cosines * (cohort_means * targets).sum(axis=1)
    cohort_residuals = _remove_component(cohort_means, targets)
    if dimension <= 2:  # The cosine with the target leaves no degree of freedom for the cohort's.
        cohort_residuals = np.zeros_like(cohort_residuals)
    coefficients = (deficits / (np.square(cohort_residuals).sum(axis=1) + 1e-9)).clip(0, 1)
    cohort_axes = normalize_rows(cohort_residuals)
    conditional_means = (
        _remove_component(conditional_means, cohort_axes) + coefficients[:, None] * cohort_residuals
    )

    squared_sines = 1 - cosines[:, None] ** 2
    mean_energies = np.square(conditional_means).sum(axis=1, keepdims=True)
    noise_energies = (squared_sines - mean_energies).clip(squared_sines / 10)
    unit_noise = normalize_rows(_remove_component(noise, cohort_axes))
    orthogonal_rows = normalize_rows(conditional_means + np.sqrt(noise_energies) * unit_noise)
    return cosines[:, None] * targets + np.sqrt(squared_sines) * orthogonal_rows
