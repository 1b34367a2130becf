"""An enrolment that is extended with attributed clips."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool

from rpl_jax.data.bandwidth import compute_narrowness
from rpl_jax.data.concatenation import concatenate
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import (
    Labels,
    Rows,
    compute_centroids,
    compute_class_means,
    normalize_rows,
)

# The attributed clips retain this fraction of the component that the labelled clips share too.
RETAINED_FRACTION = 0.15
# Above this mean narrowness, a telephone channel is part of the attributed clips' shared condition.
MIN_SHARED_NARROWNESS = 0.9


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapted(Enrolment):
    """An enrolment whose `targets` end with attributed clips, less their shared condition.

    Attributes:
        source: The labelled enrolment.
        attributed: The clips with their original embeddings, labelled with their targets.
    """

    source: Enrolment
    attributed: Table

    @classmethod
    def from_attribution(cls, labelled: Enrolment, attributed: Table) -> Self:
        """Return the enrolment `labelled`, extended with the clips in `attributed`."""
        embeddings = labelled.targets.embeddings
        median_norm = np.median(np.linalg.norm(embeddings.astype(np.float64), axis=1))
        enrolled_means = compute_class_means(
            normalize_rows(embeddings), labelled.columns_of(labelled.targets)
        )
        rows = remove_condition(
            normalize_rows(attributed.embeddings), labelled.columns_of(attributed), enrolled_means
        )
        corrected = attributed.replace(
            embeddings=median_norm * rows, bandwidths=_correct_bandwidths(labelled, attributed)
        )
        targets = concatenate([labelled.targets, corrected])
        return cls(
            targets,
            labelled.negatives,
            labelled.shifts,
            labelled.validation,
            source=labelled,
            attributed=attributed,
        )

    @property
    def labelled(self) -> Enrolment:
        return self.source

    def holds(self, table: Table) -> Bool[np.ndarray, " clips"]:
        """Return which clips of `table` are labelled or attributed clips of the targets."""
        return self.source.holds(table) | Enrolment(self.attributed).holds(table)

    def transfer_attribution(self, labelled: Enrolment) -> Enrolment:
        """Return `labelled`, an enrolment of other speakers, extended with the attributed clips.

        A target's clips are dropped if the target was removed, or if they are now nearer to
        another target.
        """
        names, labels = np.unique(self.attributed.require_speakers(), return_inverse=True)
        enrolled_centroids = compute_centroids(
            labelled.targets.embeddings, labelled.columns_of(labelled.targets)
        )
        cosines = compute_centroids(self.attributed.embeddings, labels) @ enrolled_centroids.T
        is_confirmed = np.array(labelled.speakers)[cosines.argmax(axis=1)] == names
        if is_confirmed.sum() < 2:
            return labelled
        return self.from_attribution(labelled, self.attributed[is_confirmed[labels]])


def _correct_bandwidths(labelled: Enrolment, attributed: Table) -> np.ndarray | None:
    """Return the bandwidths that describe `attributed` once their shared condition is removed.

    A shared telephone channel is removed with it, so it must not raise the targets' thresholds.
    Each clip then gets the mean bandwidth of its target's labelled clips.
    """
    if compute_narrowness(attributed).mean() <= MIN_SHARED_NARROWNESS:
        return attributed.bandwidths
    targets = labelled.targets
    if targets.bandwidths is None:
        return None
    means = compute_class_means(targets.bandwidths[:, None], labelled.columns_of(targets))
    return means[labelled.columns_of(attributed), 0]


def remove_condition(rows: Rows, columns: Labels, enrolled_means: Rows) -> Rows:
    """Return the targets' unit `rows` without the component that all their speakers share.

    That component is the recording condition, which would raise impostors' scores for the adapted
    targets. It is estimated from the targets alone, so the model stores nothing of other speakers.

    Args:
        rows: The attributed clips.
        columns: The target of each row.
        enrolled_means: The mean of each target's labelled unit rows.
    """
    present_columns, labels = np.unique(columns, return_inverse=True)
    retained = RETAINED_FRACTION * enrolled_means[present_columns]
    condition = (compute_class_means(rows, labels) - retained).mean(axis=0)
    # Only the component that is orthogonal to a target's centroid is removed.
    centroids = normalize_rows(enrolled_means)
    offsets = condition[None] - (centroids @ condition)[:, None] * centroids
    return normalize_rows(rows - offsets[columns])
