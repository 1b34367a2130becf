"""Clustering of unlabelled clips by speaker, and the similarity between clusters."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from rpl_jax.data.bandwidth import compute_narrowness
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.similarity import WITHIN_SPEAKER_COSINE, Similarity, compute_within_class_cosines
from rpl_jax.data.vectors import Labels, Rows, compute_class_means, normalize_rows
from rpl_jax.encoders.architectures import is_centred

REASSIGNMENT_ITERATIONS = 3
MIN_CLUSTER_SIZE = 3
SMOOTHING_NEIGHBOUR_COUNT = 5
# A member's mean cosine with its cluster is at least this fraction of the within-cluster cosine.
MIN_MEMBER_COSINE_RATIO = 0.5
# A clip is compared with about this many other clips, which bounds time and memory.
BLOCK_SIZE = 1_000


class Groups(NamedTuple):
    """The statistics of clusters of unit rows.

    Attributes:
        means: Each cluster's mean row.
        sizes: Each cluster's row count.
        within_cosines: The mean cosine between the rows of each cluster.
    """

    means: Rows
    sizes: Int[np.ndarray, " clusters"]
    within_cosines: Float[np.ndarray, " clusters"]

    @classmethod
    def from_rows(cls, rows: Rows, labels: Labels) -> Self:
        """Summarize the unit `rows` by `labels`. A singleton gets `WITHIN_SPEAKER_COSINE`."""
        means = compute_class_means(rows, labels)
        sizes = np.bincount(labels)
        within_cosines = np.where(
            sizes > 1, compute_within_class_cosines(means, sizes), WITHIN_SPEAKER_COSINE
        )
        return cls(means, sizes, within_cosines.clip(0.2))

    def select_clusters(self, indices: np.ndarray | Sequence[int] | slice) -> "Groups":
        """Return the statistics of the clusters at `indices`."""
        return Groups(self.means[indices], self.sizes[indices], self.within_cosines[indices])

    def compute_normalized_cosines(
        self, other: "Groups"
    ) -> Float[np.ndarray, "clusters other_clusters"]:
        """Return the mean cosine with each cluster of `other`, divided by the within cosines.

        The division corrects for the clips' noise, so the result is near 1 for the same speaker.
        """
        normalizers = np.sqrt(np.outer(self.within_cosines, other.within_cosines))
        return self.means @ other.means.T / normalizers


def measure_target_similarity(enrolment: Enrolment) -> Similarity:
    """Return the cosine statistics of the targets in `enrolment`, which reveal a common offset."""
    targets = enrolment.targets
    return Similarity.from_rows(
        normalize_rows(targets.embeddings),
        enrolment.columns_of(targets),
        compute_narrowness(targets),
        centred=is_centred(targets.encoder),
    )


def cluster_by_speaker(rows: Rows, neighbour_count: int, linkage_cosine: float) -> Labels:
    """Return a cluster label for each of the unit `rows`.

    A speaker may have several clusters, and an outlier is a singleton.

    Args:
        rows: Unit-length embeddings.
        neighbour_count: The number of nearest neighbours with which each row is smoothed.
        linkage_cosine: The lowest mean cosine at which two clusters are merged.
    """
    # A block's labels are below twice its size, so this offset keeps the blocks disjoint.
    block_labels = [
        _cluster_block(block, neighbour_count, linkage_cosine) + 2 * BLOCK_SIZE * block_index
        for block_index, block in enumerate(_split_into_blocks(rows))
    ]
    _, labels = np.unique(np.concatenate(block_labels), return_inverse=True)
    return labels


def smooth_rows(rows: Rows) -> Rows:
    """Average each of the unit `rows` with its nearest neighbours, weighted by squared cosine.

    A neighbour counts only if the row is about as near to it as its third nearest neighbour, so
    that a rare speaker is not merged into a frequent one.
    """
    blocks = [_smooth_block(block) for block in _split_into_blocks(rows)]
    return normalize_rows(np.concatenate(blocks))


def _split_into_blocks(rows: Rows) -> list[Rows]:
    return np.array_split(rows, math.ceil(len(rows) / BLOCK_SIZE))


def _find_neighbours(
    cosines: Float[np.ndarray, "rows rows"], neighbour_count: int
) -> Int[np.ndarray, "rows neighbours"]:
    """Return the columns of the highest `cosines` in each row, in descending order."""
    neighbour_count = min(neighbour_count, len(cosines))
    columns = np.argpartition(cosines, -neighbour_count, axis=1)[:, -neighbour_count:]
    order = np.argsort(-np.take_along_axis(cosines, columns, axis=1), axis=1)
    return np.take_along_axis(columns, order, axis=1)


def _smooth_block(rows: Rows) -> Rows:
    cosines = rows @ rows.T
    np.fill_diagonal(cosines, 0)
    neighbours = _find_neighbours(cosines, SMOOTHING_NEIGHBOUR_COUNT)
    neighbour_cosines = np.take_along_axis(cosines, neighbours, axis=1).clip(0)
    core_cosines = neighbour_cosines[:, :MIN_CLUSTER_SIZE][:, -1]
    is_mutual = neighbour_cosines >= 0.9 * core_cosines[neighbours]
    weights = neighbour_cosines**2 * is_mutual
    return rows + np.einsum("ij,ijk->ik", weights, rows[neighbours])


def _cluster_block(rows: Rows, neighbour_count: int, linkage_cosine: float) -> Labels:
    """Cluster the smoothed `rows` by average linkage, then reassign each unsmoothed row."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    row_indices = np.arange(len(rows))
    if len(rows) < MIN_CLUSTER_SIZE:
        return row_indices
    cosines = rows @ rows.T
    smoothed_rows = normalize_rows(rows[_find_neighbours(cosines, 1 + neighbour_count)].sum(axis=1))
    # A matrix product is many times faster than the cosine metric of `linkage`.
    distances = squareform((1 - smoothed_rows @ smoothed_rows.T).clip(0), checks=False)
    dendrogram = linkage(distances, "average")
    labels = fcluster(dendrogram, 1 - linkage_cosine, "distance")
    np.fill_diagonal(cosines, 0)
    # Smoothing moves a rare speaker's rows towards other speakers, so this step does without it.
    for _ in range(REASSIGNMENT_ITERATIONS):
        is_member = labels[:, None] == np.unique(labels)[None]
        sizes = is_member.sum(axis=0, keepdims=True)
        mean_cosines = cosines @ is_member / (sizes - is_member).clip(1)
        within_sums = (mean_cosines * is_member).sum(axis=0, keepdims=True).clip(0)
        within_cosines = (within_sums + 0.5) / (sizes + 1)
        affinities = np.where(sizes < MIN_CLUSTER_SIZE, -1, mean_cosines / np.sqrt(within_cosines))
        nearest = affinities.argmax(axis=1)
        min_cosines = MIN_MEMBER_COSINE_RATIO * within_cosines[0, nearest]
        is_near = mean_cosines[row_indices, nearest] >= min_cosines
        is_assigned = is_near & (sizes[0, nearest] >= MIN_CLUSTER_SIZE)
        labels = np.where(is_assigned, nearest, len(rows) + row_indices)
    return labels
