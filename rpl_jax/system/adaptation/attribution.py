"""Attribution of unlabelled clips to the targets."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rpl_jax.data.concatenation import concatenate
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import (
    Labels,
    Rows,
    compute_centroids,
    compute_class_means,
    find_first_duplicates,
    normalize_rows,
    sample_balanced_rows,
)
from rpl_jax.encoders.architectures import is_centred, is_pooled
from rpl_jax.errors import InputError
from rpl_jax.recipes import Cosine, FrontEnd
from rpl_jax.recipes.projection import Scaling, fit_whitening_axes
from rpl_jax.system.adaptation.adapted_enrolment import Adapted, remove_condition
from rpl_jax.system.diarization.clustering import (
    BLOCK_SIZE,
    MIN_CLUSTER_SIZE,
    REASSIGNMENT_ITERATIONS,
    Groups,
    cluster_by_speaker,
    measure_target_similarity,
    smooth_rows,
)
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.thresholds.estimate import estimate_enrolment_threshold

# The `neighbour_count` and `linkage_cosine` of `cluster_by_speaker`.
CLUSTERING_SETTINGS = 3, 0.6
# The normalized cosine that a target's nearest cluster, its primary one, needs with the target.
MIN_PRIMARY_COSINE = 0.6
# If most targets have a primary cluster, the others are probably present too, and need only this.
MIN_PRESENT_TARGET_COSINE = 0.55
# The mean normalized cosine that another cluster needs with the target and the primary cluster.
MIN_SECONDARY_COSINE = 0.55
# A cluster's mean cosine may be this far below the threshold of cosine scoring at this rate.
THRESHOLD_TOLERANCE = 0.1
FALSE_ACCEPT_RATE = 0.01
# Smoothing can merge a rare speaker into a cluster, so each clip needs this normalized cosine too.
MIN_CLIP_COSINE = 0.5
# A clip outside these clusters is attributed if, once whitened and smoothed, it has this cosine
# with a target.
MIN_EXTENSION_COSINE = 0.55
MAX_CLIPS_PER_TARGET = 32
# The mean of a few speakers mostly represents those speakers, so it is shrunk towards zero with
# this pseudo-count.
PRIOR_SPEAKER_COUNT = 4
# Before clustering, a clip's neighbours are those with this fraction of the cosine of its second
# nearest clip. Their number estimates its speaker's clip count.
MIN_NEIGHBOUR_COSINE_RATIO = 0.6
# Below this `Similarity.scale`, a common offset prevents clustering.
MIN_OFFSET_SCALE = 0.7
UNATTRIBUTED = -1


class Attribution(NamedTuple):
    """The result of `attribute_clips`.

    Attributes:
        attributed: The targets' clips, labelled with their names.
        impostors: The clips of speakers who are not targets.
    """

    attributed: Table | None
    impostors: Table | None


def check_adaptable(enrolment: Enrolment) -> None:
    """Raise `InputError` if the speakers in `enrolment` are too close together to cluster."""
    targets = enrolment.targets
    has_offset = (
        not is_centred(targets.encoder)
        and measure_target_similarity(enrolment).scale < MIN_OFFSET_SCALE
    )
    if has_offset or is_pooled(targets.encoder) or targets.frames:
        raise InputError(
            f"{targets.source}: different speakers' embeddings are too close together to adapt "
            "without labels; enrol with a speaker encoder, such as campplus"
        )


def attribute_clips(enrolment: Enrolment, clips: Table) -> Attribution | None:
    """Attribute `clips`, and the clips attributed previously, to the targets of `enrolment`.

    Returns:
        The attribution, or None if fewer than `MIN_CLUSTER_SIZE` clips are usable.
    """
    pool = _build_pool(enrolment, clips)
    if pool is None:
        return None
    labelled = enrolment.labelled
    columns, is_impostor = _classify_pool(labelled, pool)
    impostors = pool[is_impostor] if is_impostor.any() else None
    row_indices = np.flatnonzero(columns != UNATTRIBUTED)
    if len(row_indices) == 0:
        return Attribution(None, impostors)
    sample = sample_balanced_rows(
        columns[row_indices],
        len(labelled.speakers),
        per_class=MAX_CLIPS_PER_TARGET,
        totals=(len(row_indices), 0),
    )
    row_indices = row_indices[sample]
    speakers = np.array(labelled.speakers)[columns[row_indices]]
    return Attribution(pool[row_indices].replace(speakers=speakers), impostors)


def _build_pool(enrolment: Enrolment, clips: Table) -> Table | None:
    """Return the distinct unlabelled clips that contain speech, or None if there are too few."""
    targets = enrolment.labelled.targets
    tables = [targets, clips]
    if isinstance(enrolment, Adapted):
        tables.insert(1, enrolment.attributed)
    pool = concatenate(tables)
    first_rows = find_first_duplicates(normalize_rows(pool.embeddings), np.zeros(len(pool), int))
    is_usable = (first_rows == np.arange(len(pool))) & ~pool.without_speech()
    is_usable[: len(targets)] = False
    if is_usable.sum() < MIN_CLUSTER_SIZE:
        return None
    ids = np.concatenate([table.ids for table in tables])
    return pool.replace(ids=ids, source=clips.source, frames=None, audio=None)[is_usable]


def _classify_pool(enrolment: Enrolment, pool: Table) -> tuple[Labels, Bool[np.ndarray, " clips"]]:
    """Return the target of each clip in `pool` or `UNATTRIBUTED`, and which are impostors."""
    target_count = len(enrolment.speakers)
    embeddings = enrolment.clips.embeddings
    shifts = None if enrolment.shifts is None else enrolment.shifts.embeddings
    project = FrontEnd().fit(embeddings, enrolment.labels, target_count, shifts)[0]
    pool_rows = project(pool.embeddings)[0]
    enrolled_rows = project(embeddings)[0]

    labels = cluster_by_speaker(_centre_unclustered_rows(pool_rows), *CLUSTERING_SETTINGS)
    is_clustered = np.bincount(labels) >= MIN_CLUSTER_SIZE
    condition = _estimate_condition(compute_class_means(pool_rows, labels), is_clustered)
    centred_rows = normalize_rows(pool_rows - condition)
    enrolled_speakers = _centre_enrolled_speakers(enrolled_rows, enrolment.labels, condition)
    columns = _attribute_clusters(
        centred_rows, labels, enrolled_speakers, _compute_score_margins(enrolment, pool)
    )
    is_target = enrolment.labels < target_count
    columns = _extend_attribution(
        pool_rows, labels, columns, enrolled_rows[is_target], enrolment.labels[is_target]
    )

    cosines = Groups.from_rows(centred_rows, labels).compute_normalized_cosines(enrolled_speakers)
    is_impostor = is_clustered & (cosines[:, :target_count].max(axis=1) < MIN_PRIMARY_COSINE)
    return columns, is_impostor[labels] & (columns == UNATTRIBUTED)


def _centre_unclustered_rows(rows: Rows) -> Rows:
    """Return the unit `rows` without their condition, which is estimated without speaker labels."""
    sample = rows[:: 1 + len(rows) // BLOCK_SIZE]
    cosines = sample @ sample.T
    core_cosines = np.sort(cosines, axis=1)[:, -MIN_CLUSTER_SIZE, None]
    neighbour_counts = (cosines >= MIN_NEIGHBOUR_COSINE_RATIO * core_cosines).sum(axis=1)
    return normalize_rows(rows - _estimate_condition(sample, 1 / neighbour_counts))


def _estimate_condition(rows: Rows, weights: np.ndarray) -> Float[np.ndarray, "1 dimension"]:
    """Return the component that all speakers in `rows` share, which inflates their cosines.

    The `weights` of one speaker's rows sum to about 1.
    """
    return weights[None] @ rows / (weights.sum() + PRIOR_SPEAKER_COUNT)


def _centre_enrolled_speakers(
    rows: Rows, labels: Labels, condition: Float[np.ndarray, "1 dimension"]
) -> Groups:
    """Summarize each speaker's `rows` without the fraction of `condition` that they contain.

    Subtracting a condition that the enrolment lacks, such as a telephone channel, would lower its
    cosines with every cluster.
    """
    energy = np.square(condition).sum() + 1e-9
    fractions = (compute_class_means(rows, labels) @ condition.T / energy).clip(0, 1)
    return Groups.from_rows(normalize_rows(rows - fractions[labels] * condition), labels)


def _compute_score_margins(enrolment: Enrolment, pool: Table) -> Float[np.ndarray, "clips targets"]:
    """Return the cosine scores of `pool`, minus each target's threshold."""
    candidates = Candidates.fit(Cosine(), enrolment, [0])
    estimate = estimate_enrolment_threshold(candidates, FALSE_ACCEPT_RATE)
    return candidates.scores(pool) - np.array([estimate.margins or [0]]) - estimate.threshold


def _attribute_clusters(
    rows: Rows,
    labels: Labels,
    enrolled_speakers: Groups,
    score_margins: Float[np.ndarray, "rows targets"],
) -> Labels:
    """Return each row's target if it is in a primary or secondary cluster, or `UNATTRIBUTED`."""
    clusters = Groups.from_rows(rows, labels)
    mean_margins = compute_class_means(score_margins, labels)
    cosines = clusters.compute_normalized_cosines(enrolled_speakers)
    nearest = np.where(clusters.sizes >= MIN_CLUSTER_SIZE, cosines.argmax(axis=1), UNATTRIBUTED)
    targets = np.arange(score_margins.shape[1])
    is_found = np.isin(targets, nearest[cosines.max(axis=1) >= MIN_PRIMARY_COSINE])
    min_primary_cosine = MIN_PRESENT_TARGET_COSINE if is_found.mean() > 0.5 else MIN_PRIMARY_COSINE
    cluster_columns = np.full(len(clusters.sizes), UNATTRIBUTED)
    for target in np.intersect1d(nearest, targets):
        nearby = np.flatnonzero(nearest == target)
        primary = int(nearby[cosines[nearby, target].argmax()])
        is_similar = cosines[primary, target] >= min_primary_cosine
        if is_similar and mean_margins[primary, target] >= -THRESHOLD_TOLERANCE:
            primary_cluster = clusters.select_clusters([primary])
            primary_cosines = clusters.select_clusters(nearby).compute_normalized_cosines(
                primary_cluster
            )[:, 0]
            mean_cosines = (primary_cosines + cosines[nearby, target]) / 2
            cluster_columns[nearby[mean_cosines >= MIN_SECONDARY_COSINE]] = target

    columns = cluster_columns[labels]
    normalizers = np.sqrt(
        clusters.within_cosines[labels] * enrolled_speakers.within_cosines[columns]
    )
    clip_cosines = (rows * enrolled_speakers.means[columns]).sum(axis=1) / normalizers
    return np.where(clip_cosines >= MIN_CLIP_COSINE, columns, UNATTRIBUTED)


def _extend_attribution(
    rows: Rows, labels: Labels, columns: Labels, enrolled_rows: Rows, enrolled_labels: Labels
) -> Labels:
    """Also attribute the `rows` whose neighbourhood is very near a target's adapted centroid."""
    if len(np.unique(columns[columns != UNATTRIBUTED])) < 2:
        return columns
    whitening = _fit_within_cluster_whitening(rows, labels)
    rows = normalize_rows(whitening(rows))
    enrolled_rows = normalize_rows(whitening(enrolled_rows))
    smoothed_rows = smooth_rows(normalize_rows(rows - rows.mean(axis=0, keepdims=True)))
    enrolled_means = compute_class_means(enrolled_rows, enrolled_labels)
    for _ in range(REASSIGNMENT_ITERATIONS):
        is_attributed = columns != UNATTRIBUTED
        adapted_rows = remove_condition(rows[is_attributed], columns[is_attributed], enrolled_means)
        centroids = compute_centroids(
            np.concatenate([enrolled_rows, adapted_rows]),
            np.append(enrolled_labels, columns[is_attributed]),
        )
        cosines = smoothed_rows @ centroids.T
        is_near = ~is_attributed & (cosines.max(axis=1) > MIN_EXTENSION_COSINE)
        columns = np.where(is_near, cosines.argmax(axis=1), columns)
    return columns


def _fit_within_cluster_whitening(rows: Rows, labels: Labels) -> Scaling:
    """Return the map that shrinks the axes along which `rows` vary within their clusters.

    It is fitted to every speaker, so it serves only the attribution and is never stored.
    """
    is_clustered = np.bincount(labels)[labels] >= MIN_CLUSTER_SIZE
    residuals = rows - compute_class_means(rows, labels)[labels]
    return Scaling(*fit_whitening_axes(normalize_rows(residuals[is_clustered])))
