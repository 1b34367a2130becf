"""The SpeakerRPL v2 paper's policies for selecting synthetic speakers and clips."""

from itertools import cycle, islice

import numpy as np

from rpl_jax.data.concatenation import check_comparable
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import Rows, compute_centroids, normalize_rows
from rpl_jax.errors import InputError


def choose_unknowns(
    voices: Table, targets: Table, *, count: int = 50, max_cosine: float = 0.3
) -> Table:
    """Select synthetic speakers to use as negatives.

    The targets take turns. In its turn, a target selects its nearest and then its farthest
    remaining eligible speaker.

    Args:
        voices: The labelled embeddings of the synthetic speakers.
        targets: The labelled embeddings of the targets.
        count: The maximum number of speakers to select.
        max_cosine: A speaker is eligible if the mean cosine of its centroid to the targets'
            centroids is below this value.

    Returns:
        The rows of `voices` that belong to the selected speakers.

    Raises:
        InputError: If no speaker is eligible, or the two tables are not comparable.
    """
    check_comparable(voices, targets)
    speakers, centroids = _compute_speaker_centroids(voices)
    _, target_centroids = _compute_speaker_centroids(targets)
    cosines = centroids @ target_centroids.T
    mean_cosines = cosines.mean(axis=1)
    eligible_indices = np.flatnonzero(mean_cosines < max_cosine).tolist()
    if not eligible_indices:
        raise InputError(
            f"{voices.source}: no speaker has a mean cosine to the targets below "
            f"max_cosine={max_cosine:g}; the lowest is {mean_cosines.min():.2f}"
        )
    turns = cycle(
        (target_cosines, find_extreme)
        for target_cosines in cosines.T
        for find_extreme in (np.argmax, np.argmin)
    )
    selected_indices = []
    for target_cosines, find_extreme in islice(turns, min(count, len(eligible_indices))):
        position = find_extreme(target_cosines[eligible_indices])
        selected_indices.append(eligible_indices.pop(position))
    return voices[np.isin(voices.require_speakers(), speakers[selected_indices])]


def choose_target_clips(synthetic: Table, targets: Table, *, keep: int = 3) -> Table:
    """Select each target's synthetic clips that are nearest to the centroid of its real clips.

    Args:
        synthetic: The embeddings of the synthetic clips, labelled with the targets' names.
        targets: The labelled embeddings of the real clips.
        keep: The maximum number of clips to select per target.

    Returns:
        The selected rows of `synthetic`, in their original order.

    Raises:
        InputError: If `synthetic` has a speaker that `targets` lacks, or the two tables are not
            comparable.
    """
    check_comparable(synthetic, targets)
    target_speakers, centroids = _compute_speaker_centroids(targets)
    clip_speakers = synthetic.require_speakers()
    unknown_speakers = np.setdiff1d(clip_speakers, target_speakers)
    if len(unknown_speakers) > 0:
        raise InputError(
            f"{synthetic.source}: the speaker {str(unknown_speakers[0])!r} is not in "
            f"{targets.source}"
        )
    clip_centroids = centroids[np.searchsorted(target_speakers, clip_speakers)]
    cosines = (normalize_rows(synthetic.embeddings) * clip_centroids).sum(axis=1)
    nearest_first = np.argsort(-cosines, kind="stable")
    selected_indices = [
        nearest_first[clip_speakers[nearest_first] == speaker][:keep] for speaker in target_speakers
    ]
    return synthetic[np.sort(np.concatenate(selected_indices))]


def _compute_speaker_centroids(table: Table) -> tuple[np.ndarray, Rows]:
    """Return the sorted speaker names of `table`, and the centroid of each."""
    speakers, labels = np.unique(table.require_speakers(), return_inverse=True)
    return speakers, compute_centroids(table.embeddings, labels)
