"""The baselines: cosine scoring, AS-norm, WCCN, PLDA and SpeakerRPL v1."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float, PyTree

from rpl_jax.core.config import Count, Size
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import (
    Labels,
    Rows,
    compute_centroids,
    compute_class_means,
    compute_principal_axes,
    normalize_rows,
)
from rpl_jax.errors import InputError
from rpl_jax.losses import Loss, SpeakerRPLv1
from rpl_jax.padding import pad_rows, padded_mask
from rpl_jax.recipes.paper import Paper
from rpl_jax.recipes.projection import Scaling
from rpl_jax.recipes.recipe import Recipe, Shared

# A value below every cosine, which marks the padding of a cohort.
_PADDING_COSINE = -2
_MIN_COHORT_DEVIATION = 1e-4
# The number of cosines to a cohort that are computed at once, and the fewest rows that have them.
_COHORT_BLOCK_SIZE = 2**20
_MIN_COHORT_BLOCK_ROWS = 128

# A function from the row indices of some left and right clips to the score of each pair.
PairScorer = Callable[[Labels, Labels], Float[np.ndarray, " pairs"]]


class CohortStatistics(NamedTuple):
    """The mean and the standard deviation of each row's highest cosines to a cohort."""

    location: Float[Array | np.ndarray, "rows 1"]
    scale: Float[Array | np.ndarray, "rows 1"]

    def standardize(self, cosines: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Return the z-scores of each row of `cosines`."""
        return (cosines - self.location) / self.scale.clip(_MIN_COHORT_DEVIATION)


class Cosine(Recipe):
    """The cosine between a clip and the mean of a speaker's unit-length embeddings."""

    name = "cosine"

    def prepare(self, enrolment: Enrolment) -> Shared:
        targets = enrolment.targets
        centroids = compute_centroids(targets.embeddings, enrolment.columns_of(targets))
        return {"centroids": pad_rows(centroids)}

    def features(self, shared: Shared, table: Table) -> Rows:
        return normalize_rows(table.embeddings)

    def adapt(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return x

    def score(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return x @ shared["centroids"].T


class ASNorm(Cosine):
    """Cosine with adaptive symmetric normalization against the negatives' clips.

    The score is the mean of two z-scores of the cosine. One uses the mean and standard deviation of
    the speaker's highest cosines to the cohort of negatives, and the other uses the clip's.

    Attributes:
        top: The number of highest cosines from which the statistics are computed.
    """

    name = "as_norm"
    top: Annotated[int, msgspec.Meta(ge=2)] = 100

    def prepare(self, enrolment: Enrolment) -> Shared:
        if enrolment.negatives is None or len(enrolment.negatives) < 2:
            raise InputError(f"{enrolment.targets.source}: as_norm needs negatives as its cohort")
        cohort = normalize_rows(enrolment.negatives.embeddings)
        return super().prepare(enrolment) | {
            "cohort": pad_rows(cohort),
            "in_cohort": padded_mask(len(cohort)),
        }

    def score(self, shared: Shared, params: PyTree, x: Array) -> Array:
        cosines = super().score(shared, params, x)
        speaker_z_scores = self._compute_z_scores(shared, shared["centroids"], cosines.T).T
        clip_z_scores = self._compute_z_scores(shared, x, cosines)
        return (speaker_z_scores + clip_z_scores) / 2

    def _compute_z_scores(
        self, shared: Shared, rows: Array | Rows, cosines: Float[Array, "rows columns"]
    ) -> Float[Array, "rows columns"]:
        """Standardize each row of `cosines` by the cohort statistics of that row of `rows`."""
        in_cohort = shared["in_cohort"][None]
        cohort_cosines = jnp.where(in_cohort, rows @ shared["cohort"].T, _PADDING_COSINE)
        top_cosines, _ = jax.lax.top_k(cohort_cosines, min(self.top, in_cohort.size))
        is_valid = top_cosines > _PADDING_COSINE
        location = top_cosines.mean(axis=1, keepdims=True, where=is_valid)
        scale = top_cosines.std(axis=1, keepdims=True, where=is_valid)
        return CohortStatistics(location, scale).standardize(cosines)


class Whitening(Cosine):
    """WCCN: cosine after whitening by the negatives' within-speaker covariance.

    Attributes:
        shrinkage: The weight of a multiple of the identity in the covariance estimate. A value of 1
            gives cosine scoring.
    """

    name = "whitening"
    shrinkage: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.5

    def prepare(self, enrolment: Enrolment) -> Shared:
        rows, labels = _require_multi_clip_negatives(enrolment, self.name)
        residuals = rows - compute_class_means(rows, labels)[labels]
        axes = compute_principal_axes(residuals, min(rows.shape))
        energies = np.square(residuals @ axes.T).sum(axis=0)
        relative_energies = energies / max(energies.sum() / rows.shape[1], 1e-12)
        factors = (1 + relative_energies * (1 / self.shrinkage - 1)) ** -0.5
        shared = {"axes": axes, "factors": factors}
        targets = enrolment.targets
        centroids = compute_centroids(self.features(shared, targets), enrolment.columns_of(targets))
        return shared | {"centroids": pad_rows(centroids)}

    def features(self, shared: Shared, table: Table) -> Rows:
        whitening = Scaling(shared["axes"], shared["factors"])
        return normalize_rows(whitening(normalize_rows(table.embeddings)))


class PLDA(Recipe):
    """The log-likelihood ratio of two-covariance PLDA, fitted to the negatives at unit length.

    Attributes:
        shrinkage: The weight of a multiple of the identity in both covariance estimates, which are
            inaccurate with few speakers.
    """

    name = "plda"
    shrinkage: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.8

    def prepare(self, enrolment: Enrolment) -> Shared:
        shared, between_variances = self._fit_transform(enrolment)
        coefficients = _compute_plda_coefficients(
            self.features(shared, enrolment.targets),
            enrolment.columns_of(enrolment.targets),
            between_variances,
        )
        return shared | {
            name: pad_rows(array.astype(np.float32)) for name, array in coefficients.items()
        }

    def _fit_transform(self, enrolment: Enrolment) -> tuple[Shared, np.ndarray]:
        """Return the arrays of `features`, and the between-speaker variance of each feature."""
        rows, labels = _require_multi_clip_negatives(enrolment, self.name)
        means = compute_class_means(rows.astype(np.float64), labels)
        center = means.mean(axis=0)
        within_covariance = self._estimate_covariance(rows - means[labels], len(rows) - len(means))
        between_covariance = self._estimate_covariance(means - center, len(means))
        # The transform makes the first covariance the identity and the second diagonal.
        whitener = np.linalg.inv(np.linalg.cholesky(within_covariance)).T
        between_variances, axes = np.linalg.eigh(whitener.T @ between_covariance @ whitener)
        shared = {
            "centre": center[None].astype(np.float32),
            "transform": (whitener @ axes).astype(np.float32),
        }
        return shared, between_variances

    def features(self, shared: Shared, table: Table) -> Rows:
        return (normalize_rows(table.embeddings) - shared["centre"]) @ shared["transform"]

    def adapt(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return x

    def score(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return x**2 @ shared["quadratic"].T + x @ shared["linear"].T + shared["constant"][None]

    def _estimate_covariance(self, deviations: Rows, degrees_of_freedom: int) -> np.ndarray:
        covariance = deviations.T @ deviations / degrees_of_freedom
        mean_variance = max(covariance.diagonal().mean(), 1e-9)
        identity = np.eye(len(covariance))
        return (1 - self.shrinkage) * covariance + self.shrinkage * mean_variance * identity


class PaperV1(Paper):
    """SpeakerRPL v1: the `paper` recipe with the v1 loss and schedule, and without anchors."""

    name = "paper_v1"
    loss: Loss = SpeakerRPLv1()
    anchors: Count = 0
    epochs: Size = 100
    decay_epochs: tuple[Count, ...] = (50, 80)


def compute_cohort_statistics(rows: Rows, cohort: Rows, top: int) -> CohortStatistics:
    """Return the statistics of the `top` highest cosines of each of `rows` to `cohort`."""
    top = min(top, len(cohort))
    block_size = max(_MIN_COHORT_BLOCK_ROWS, _COHORT_BLOCK_SIZE // len(cohort))
    location, scale = np.empty((2, len(rows), 1), np.float32)
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        cosines = rows[block] @ cohort.T
        cosines.partition(-top, axis=1)
        location[block] = cosines[:, -top:].mean(axis=1, keepdims=True)
        scale[block] = cosines[:, -top:].std(axis=1, keepdims=True, mean=location[block])
    return CohortStatistics(location, scale)


def build_pair_scorer(recipe: Recipe, enrolment: Enrolment, clips: Table) -> PairScorer | None:
    """Return a function that scores pairs of `clips` as if each left clip were enrolled alone.

    Everything that depends on a single clip is computed here, once. The result is None unless
    `recipe` is one of this module's baselines, whose fit uses only the negatives of `enrolment`.
    """
    if not recipe.is_built_in():
        return None
    match recipe:
        case PLDA():
            return _build_plda_pair_scorer(recipe, enrolment, clips)
        case ASNorm():
            return _build_as_norm_pair_scorer(recipe, enrolment, clips)
        case Cosine():
            rows = recipe.features(recipe.prepare(enrolment), clips)
            return lambda left, right: np.vecdot(rows[left], rows[right])
    return None


def _build_as_norm_pair_scorer(recipe: ASNorm, enrolment: Enrolment, clips: Table) -> PairScorer:
    shared = recipe.prepare(enrolment)
    rows = recipe.features(shared, clips)
    cohort = shared["cohort"][shared["in_cohort"]]
    location, scale = compute_cohort_statistics(rows, cohort, recipe.top)

    def score_pairs(left: Labels, right: Labels) -> np.ndarray:
        cosines = np.vecdot(rows[left], rows[right])[:, None]
        left_z_scores, right_z_scores = (
            CohortStatistics(location[side], scale[side]).standardize(cosines)
            for side in (left, right)
        )
        return np.ravel(left_z_scores + right_z_scores) / 2

    return score_pairs


def _build_plda_pair_scorer(recipe: PLDA, enrolment: Enrolment, clips: Table) -> PairScorer:
    shared, between_variances = recipe._fit_transform(enrolment)
    rows = recipe.features(shared, clips)
    # The ratio for two clips a and b is symmetric: quadratic·(a² + b²) + linear·ab + constant.
    # Its coefficients are those of a speaker enrolled with a clip of ones, or of zeros.
    probes = np.outer([1, 0], np.ones(rows.shape[1]))
    coefficients = _compute_plda_coefficients(probes, np.arange(2), between_variances)
    offsets = rows**2 @ coefficients["quadratic"][0] + coefficients["constant"][1] / 2
    weighted_rows = rows * coefficients["linear"][:1].astype(np.float32)
    return lambda left, right: (
        np.vecdot(weighted_rows[left], rows[right]) + offsets[left] + offsets[right]
    )


def _compute_plda_coefficients(
    rows: Rows, labels: Labels, between_variances: Float[np.ndarray, " dimension"]
) -> dict[str, np.ndarray]:
    """Return the coefficients of each speaker's log-likelihood ratio, which is quadratic."""
    # Given a speaker's clips, the next clip is normally distributed around their shrunken mean.
    mean_weights = 1 - 1 / (np.bincount(labels)[:, None] * between_variances + 1)
    means = mean_weights * compute_class_means(rows, labels)
    variances = 1 + between_variances * (1 - mean_weights)
    total_variances = 1 + between_variances
    return {
        "quadratic": (1 / total_variances - 1 / variances) / 2,
        "linear": means / variances,
        "constant": (np.log(total_variances / variances) - means**2 / variances).sum(axis=1) / 2,
    }


def _require_multi_clip_negatives(enrolment: Enrolment, recipe_name: str) -> tuple[Rows, Labels]:
    """Return the negatives' unit-length embeddings, and their class indices starting at 0."""
    targets, negatives = enrolment.targets, enrolment.negatives
    labels = enrolment.labels[len(targets) :] - len(enrolment.speakers)
    if negatives is None or np.bincount(labels).max() < 2:
        raise InputError(f"{targets.source}: {recipe_name} needs negatives with several clips each")
    return normalize_rows(negatives.embeddings), labels
