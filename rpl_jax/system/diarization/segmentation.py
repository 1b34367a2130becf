"""Speaker change detection, which is independent of the enrolled speakers.

Searching for the segments that score best would accept more impostors than the threshold allows.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rpl_jax.core.machine import release_freed_memory
from rpl_jax.data.audio.tracks import FRAME_RATE, MAX_CHUNK_SECONDS, Track
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.data.vectors import Rows, normalize_rows

if TYPE_CHECKING:
    from rpl_jax.encoders.extraction import Extractor

# The seconds of speech at which an embedding's noise equals the variation between speakers.
PRIOR_SECONDS = 1.2
# The penalty for a segment, against the squared error it explains in units of one second's noise.
SEGMENT_PENALTY = 0.75
# The additional penalty for a speaker change, interpolated by the duration of the pause at it.
PAUSE_SECONDS = (0.0, 0.2, 0.8)
CHANGE_PENALTIES = (0.25, 0.1, -0.1)
# A segment contains no longer pause, and no more units, than these.
MAX_PAUSE_SECONDS = 2.0
MAX_SEGMENT_UNITS = 48


class SegmentedTrack(NamedTuple):
    """A track, an embedding of each of its units, and the first unit of each speaker segment."""

    track: Track
    unit_embeddings: Rows
    segment_starts: Int[np.ndarray, " segments"]


def segment_tracks[Key](
    tracks: Iterable[tuple[Key, Track]], extractor: "Extractor"
) -> Iterator[tuple[Key, SegmentedTrack]]:
    """Yield the key and the segmentation of each of `tracks`, embedding short tracks together."""
    batch: list[tuple[Key, Track]] = []

    def flush_batch() -> Iterator[tuple[Key, SegmentedTrack]]:
        min_samples = extractor.min_samples
        waveforms = [
            track.extract_segment(*unit, min_samples=min_samples)
            for _, track in batch
            for unit in track.units
        ]
        track_ends = np.cumsum([len(track.units) for _, track in batch])
        embeddings = normalize_rows(extractor.embed_waveforms(waveforms))
        track_embeddings = np.split(embeddings, track_ends[:-1])
        for (key, track), unit_embeddings in zip(batch, track_embeddings, strict=True):
            segment_starts = find_segment_starts(unit_embeddings, track.units / FRAME_RATE)
            yield key, SegmentedTrack(track, unit_embeddings, segment_starts)
        batch.clear()
        release_freed_memory()

    for keyed_track in tracks:
        batch.append(keyed_track)
        if sum(len(track.waveform) for _, track in batch) > MAX_CHUNK_SECONDS * SAMPLE_RATE / 2:
            yield from flush_batch()
    if batch:
        yield from flush_batch()


def find_segment_starts(
    embeddings: Rows, times: Float[np.ndarray, "units 2"]
) -> Int[np.ndarray, " segments"]:
    """Return each segment's first unit, in the likeliest partition with one mean per segment.

    Each of `embeddings` is modelled as its speaker's mean plus noise that falls with its duration
    in `times`. The noise is estimated from adjacent units, so nothing is assumed about the encoder.

    >>> noise = np.random.default_rng(0).normal(0, 0.1, (9, 64))
    >>> embeddings = np.eye(64)[[0] * 4 + [1] * 5] + noise
    >>> find_segment_starts(embeddings, np.arange(9)[:, None] + [[0, 1]])
    array([0, 4])
    """
    unit_count = len(embeddings)
    if unit_count < 2:
        return np.zeros(1, int)
    durations = np.diff(times)[:, 0]
    pauses = np.append(0, times[1:, 0] - times[:-1, 1])
    squared_steps = np.square(np.diff(embeddings, axis=0)).sum(axis=1)
    noise_estimates = squared_steps / (1 / durations[1:] + 1 / durations[:-1])
    noise_variance = max(np.median(noise_estimates), 1e-12)
    mean = np.average(embeddings, axis=0, weights=durations)
    weighted_residuals = (embeddings - mean[None]) * durations[:, None]
    cumulative_residuals = np.insert(weighted_residuals.cumsum(axis=0), 0, 0, axis=0)
    cumulative_seconds = np.insert(durations.cumsum(), 0, 0)
    change_penalties = np.interp(pauses, PAUSE_SECONDS, CHANGE_PENALTIES)

    # For the best partition of the units before each index: its gain and its last segment's start.
    best_gains = np.zeros(unit_count + 1)
    best_starts = np.zeros(unit_count + 1, int)
    min_start = 0
    for end in range(1, unit_count + 1):
        if pauses[end - 1] > MAX_PAUSE_SECONDS:
            min_start = end - 1
        else:
            min_start = max(min_start, end - MAX_SEGMENT_UNITS)
        starts = slice(min_start, end)
        seconds = cumulative_seconds[end] - cumulative_seconds[starts]
        residual_sums = cumulative_residuals[end, None] - cumulative_residuals[starts]
        explained_error = np.square(residual_sums).sum(axis=1) / noise_variance
        segment_penalties = SEGMENT_PENALTY * np.log1p(seconds / PRIOR_SECONDS)
        gains = explained_error / (seconds + PRIOR_SECONDS) - segment_penalties
        gains += best_gains[starts] - change_penalties[starts]
        best_gains[end] = gains.max()
        best_starts[end] = min_start + gains.argmax()

    segment_starts = [best_starts[-1]]
    while segment_starts[-1] > 0:
        segment_starts.append(best_starts[segment_starts[-1]])
    return np.array(segment_starts[::-1])
