"""The closed-form linear projection of the `robust` recipe.

Each of its four steps rescales a few axes: a soft nuisance attribute projection (NAP), a
within-class covariance normalization (WCCN) from augmented copies, the removal of the domain's
mean, and an LDA-like scaling. Without evidence of a mismatch, the projection is the identity.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rpl_jax.core.config import Config, Weight
from rpl_jax.core.registry import Registry
from rpl_jax.data.similarity import (
    COSINE_DEVIATION,
    UNRELATED_COSINE,
    Similarity,
    compute_offset_scale,
)
from rpl_jax.data.vectors import (
    Labels,
    Rows,
    compute_centroids,
    compute_class_means,
    compute_principal_axes,
    normalize_rows,
    sample_balanced_rows,
)
from rpl_jax.recipes.recipe import Shared

FOLD_COUNT = 5
NUISANCE_AXIS_COUNT = 24
SPEAKER_AXIS_COUNT = 64
COPY_AXIS_COUNT = 192
MAX_SPEAKER_SAMPLE_SIZE = 2048
# An axis with 1 / COPY_WEIGHT of the energy of the copies' shifts is divided by √2.
COPY_WEIGHT = 50
# A few shifts estimate their axes poorly, so the estimate adds this many shifts of zero energy.
PRIOR_SHIFT_COUNT = 50
# The evidence of a nuisance or of a domain increases from 0 to 1 between these z-scores.
EVIDENCE_Z_SCORES = (2, 3)

RowValues = Float[np.ndarray, " rows"]
AxisValues = Float[np.ndarray, " axes"]


class Scaling(NamedTuple):
    """A linear map that multiplies the component along each orthonormal axis by a factor."""

    axes: Float[np.ndarray, "axes dimension"]
    factors: AxisValues

    def __call__(self, rows: Rows) -> Rows:
        """Apply the map to `rows`, which are returned without a copy if every factor is 1."""
        is_active = self.factors != 1
        if not is_active.any():
            return rows
        axes = self.axes[is_active]
        increments = (self.factors[None, is_active] - 1).astype(rows.dtype)
        return rows + (rows @ axes.T * increments) @ axes


class Projection(NamedTuple):
    """The four fitted steps, in the order in which they apply. `FrontEnd` describes them."""

    nuisance: Scaling
    copies: Scaling
    domain: Scaling
    speakers: Scaling

    def to_arrays(self) -> Shared:
        """Return the arrays of every step, under the keys that a saved model uses."""
        return {
            f"{step}_{name}": np.asarray(array, np.float32)
            for step, scaling in self._asdict().items()
            for name, array in scaling._asdict().items()
        }

    @classmethod
    def from_arrays(cls, arrays: Shared) -> "Projection":
        """Restore a projection from `arrays`, which include the result of `to_arrays`."""
        steps = [Scaling(arrays[f"{step}_axes"], arrays[f"{step}_factors"]) for step in cls._fields]
        return cls(*steps)

    def __call__(self, embeddings: Rows) -> tuple[Rows, RowValues, RowValues]:
        """Project `embeddings`, which may be a NumPy or a JAX array.

        Returns:
            The projected rows at unit length, the ratio of each row's norm after and before the
            `nuisance` step, and the same ratio for the `copies` step.
        """
        xp = embeddings.__array_namespace__()
        nuisance_output = self.nuisance(normalize_rows(embeddings))
        nuisance_energy = xp.einsum("ij,ij->i", nuisance_output, nuisance_output)
        copies_output = self.copies(nuisance_output)
        if copies_output is nuisance_output:
            copies_energy = nuisance_energy
        else:
            copies_energy = xp.einsum("ij,ij->i", copies_output, copies_output)
        rows = normalize_rows(self.speakers(self.domain(copies_output)))
        return rows, xp.sqrt(nuisance_energy), xp.sqrt(copies_energy / nuisance_energy)


class FrontEnd(Config):
    """The settings of the linear projection that `Robust` applies before its adapter.

    Each setting is the exponent of the scale factors of one step, and 0 disables that step.

    Attributes:
        nuisance: The step that shrinks the leading axes of within-speaker variance.
        copies: The step that shrinks the axes along which augmented copies of a clip differ.
        domain: The step that shrinks the direction that the targets have in common.
        speakers: The step that expands the axes along which speakers differ.
    """

    registry = Registry("front_end")
    name = "front_end"
    nuisance: Weight = 1.4
    copies: Weight = 1.0
    domain: Weight = 1.0
    speakers: Weight = 1.3

    def fit(
        self, embeddings: Rows, labels: Labels, targets: int, shifts: Rows | None = None
    ) -> tuple[Projection, float]:
        """Fit the projection to labelled embeddings.

        Args:
            embeddings: The embeddings of the targets' and the negatives' clips.
            labels: The class index of each row of `embeddings`.
            targets: The number of targets. Classes from this index on are negatives.
            shifts: The embeddings of `Enrolment.shifts`, or None to skip the `copies` step.

        Returns:
            The projection, and the evidence, from 0 to 1, that recording conditions differ.
        """
        rows = normalize_rows(embeddings)
        nuisance_axes, variance_ratios, nuisance_evidence = _fit_nuisance_axes(
            rows, labels, targets
        )
        nuisance = Scaling(nuisance_axes, variance_ratios ** -(self.nuisance * nuisance_evidence))

        if shifts is None:
            copies = Scaling(np.zeros_like(rows[:1]), np.ones(1))
        else:
            copy_axes, copy_factors = fit_whitening_axes(nuisance(normalize_rows(shifts)))
            copies = Scaling(copy_axes, copy_factors**self.copies)

        rows = normalize_rows(copies(nuisance(rows)))
        centroids = compute_centroids(rows, labels)
        is_in_domain = _select_domain_rows(rows, labels, centroids, targets)
        similarity = Similarity.from_rows(rows[is_in_domain], labels[is_in_domain])
        domain_axis, domain_factor = _fit_domain_axis(similarity)
        domain = Scaling(domain_axis, np.array([domain_factor**self.domain]))
        domain_evidence = min(1, 2 * (1 - domain_factor))

        speaker_axes, speaker_factors = _fit_speaker_axes(domain(centroids))
        reliability = min(1, len(centroids) / SPEAKER_AXIS_COUNT)
        speaker_exponent = self.speakers * nuisance_evidence * reliability
        speakers = Scaling(speaker_axes, speaker_factors**speaker_exponent)

        projection = Projection(nuisance, copies, domain, speakers)
        return projection, max(nuisance_evidence, domain_evidence)


def _fit_nuisance_axes(
    rows: Rows, labels: Labels, target_count: int
) -> tuple[Rows, AxisValues, float]:
    """Return the leading within-speaker axes, their variances over the median, and the evidence."""
    no_nuisance = (
        np.zeros((NUISANCE_AXIS_COUNT, rows.shape[1]), np.float32),
        np.ones(NUISANCE_AXIS_COUNT),
        0.0,
    )
    multi_clip_indices = np.flatnonzero(np.bincount(labels)[labels] > 1)
    multi_clip_labels = labels[multi_clip_indices]
    if len(np.unique(multi_clip_labels)) < FOLD_COUNT:
        return no_nuisance
    # Each target is often enrolled in one session, so many targets must not outweigh the negatives.
    sample_indices = multi_clip_indices[
        sample_balanced_rows(multi_clip_labels, target_count, per_class=32, totals=(512, 1536))
    ]
    sample_rows = rows[sample_indices]
    speakers, sample_labels = np.unique(labels[sample_indices], return_inverse=True)
    residuals = sample_rows - compute_class_means(sample_rows, sample_labels)[sample_labels]
    degrees_of_freedom = len(sample_rows) - len(speakers)
    axis_count = min(NUISANCE_AXIS_COUNT, degrees_of_freedom // 3, rows.shape[1] // 4)
    energies = _compute_held_out_energies(residuals, sample_labels, axis_count)
    variances = energies.sum(axis=0)
    if axis_count == 0 or np.median(variances) < 1e-6:
        return no_nuisance

    variances = _fit_nonincreasing_sequence(variances)
    median_variance = np.median(variances)
    variance_ratios = variances / median_variance
    # The standard error is that of a sum over speakers, and at least half of the median variance.
    standard_error = np.bincount(sample_labels, energies[:, 0]).std(ddof=1) * len(speakers) ** 0.5
    z_score = (variance_ratios[0] - 1) / max(standard_error / median_variance, 0.5)
    padding = (0, NUISANCE_AXIS_COUNT - axis_count)
    return (
        compute_principal_axes(residuals, NUISANCE_AXIS_COUNT),
        np.pad(variance_ratios.clip(1), padding, constant_values=1),
        float(np.interp(z_score, EVIDENCE_Z_SCORES, (0, 1))),
    )


def _compute_held_out_energies(
    residuals: Rows, labels: Labels, axis_count: int
) -> Float[np.ndarray, "rows axes"]:
    """Return each residual's squared components along principal axes fitted to other speakers."""
    # Cross-validation keeps sampling noise, an outlying speaker and copies of a clip from being
    # mistaken for a nuisance.
    energies = np.zeros((len(residuals), axis_count))
    for fold in range(FOLD_COUNT):
        is_held_out = labels % FOLD_COUNT == fold
        axes = compute_principal_axes(residuals[~is_held_out], axis_count)
        energies[is_held_out] = np.square(residuals[is_held_out] @ axes.T)
    return energies


def _fit_nonincreasing_sequence(values: AxisValues) -> AxisValues:
    """Return the isotonic regression of `values`, computed by its min-max formula."""
    indices = np.arange(len(values))
    cumulative_sums = np.cumsum(values)
    # Element [i, j] of these matrices describes values[i : j + 1].
    interval_sums = cumulative_sums - (cumulative_sums - values)[:, None]
    interval_lengths = (indices - indices[:, None] + 1).clip(1)
    interval_means = interval_sums / interval_lengths
    return np.array([interval_means[: index + 1, index:].max(axis=1).min() for index in indices])


def fit_whitening_axes(shifts: Rows) -> tuple[Rows, AxisValues]:
    """Return the principal axes of the unit `shifts`, and factors that partially whiten them."""
    axes = compute_principal_axes(shifts, COPY_AXIS_COUNT)
    energy_fractions = np.square(shifts @ axes.T).sum(axis=0) / (len(shifts) + PRIOR_SHIFT_COUNT)
    return axes, (1 + COPY_WEIGHT * energy_fractions) ** -0.5


def _select_domain_rows(
    rows: Rows, labels: Labels, centroids: Rows, target_count: int
) -> np.ndarray:
    """Return a mask of the targets' rows, and of the negatives' if they share an offset."""
    is_target = labels < target_count
    if target_count >= len(centroids):
        return is_target
    # The negatives may have been recorded in other conditions than the targets.
    mean_cosine = float(centroids[:target_count].mean(axis=0) @ rows[~is_target].mean(axis=0))
    has_shared_offset = compute_offset_scale(mean_cosine) < 1
    return is_target | has_shared_offset


def _fit_domain_axis(similarity: Similarity) -> tuple[Float[np.ndarray, "1 dimension"], float]:
    """Return the speakers' mean direction, and the factor that makes their cosines typical."""
    means = np.delete(similarity.means, similarity.find_same_speakers()[:, 1], axis=0)
    unit_means = normalize_rows(means)
    axis = normalize_rows(unit_means.sum(axis=0, keepdims=True, dtype=np.float64))
    speaker_count = len(means)
    if speaker_count < 2:
        return axis, 1.0
    pair_count = speaker_count * (speaker_count - 1) / 2
    standard_error = COSINE_DEVIATION / pair_count**0.5
    # The error has a floor, since speakers of one sex or one corpus have a slightly higher cosine
    # at any sample size.
    excess_product = _compute_mean_pair_product(means) - UNRELATED_COSINE
    z_score = excess_product / max(standard_error, UNRELATED_COSINE / 2)
    evidence = np.interp(z_score, EVIDENCE_Z_SCORES, (0, 1))
    cosine = np.clip(
        _compute_mean_pair_product(unit_means) - standard_error, UNRELATED_COSINE, 0.999
    )
    odds_ratio = UNRELATED_COSINE / (1 - UNRELATED_COSINE) / (cosine / (1 - cosine))
    # The mean of a few speakers is largely speaker-specific, and that fraction must be kept.
    speaker_fraction = (1 - cosine) / (1 - cosine + speaker_count * cosine)
    return axis, float(max(odds_ratio**0.5, speaker_fraction) ** evidence)


def _compute_mean_pair_product(rows: Rows) -> float:
    """Return the mean dot product over all pairs of different `rows`."""
    total = np.square(rows.sum(axis=0, dtype=np.float64)).sum() - np.square(rows).sum()
    return float(total / (len(rows) * (len(rows) - 1)))


def _fit_speaker_axes(centroids: Rows) -> tuple[Rows, AxisValues]:
    """Return the principal axes of `centroids`, with factors from 1 to 2 that grow with energy."""
    axes = compute_principal_axes(centroids[:MAX_SPEAKER_SAMPLE_SIZE], SPEAKER_AXIS_COUNT)
    mean_energy = np.square(centroids).sum(axis=0).mean()
    energies = np.square(centroids @ axes.T).sum(axis=0) / mean_energy
    return axes, 2 * (energies + 1) / (energies + 2)
