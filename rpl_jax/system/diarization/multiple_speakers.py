"""Detecting long clips that contain more than one speaker."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
from jaxtyping import Bool

from rpl_jax.core.fingerprint import METHOD_VERSION
from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.audio.tracks import FRAME_RATE, Track, iterate_tracks
from rpl_jax.data.bandwidth import compute_narrowness
from rpl_jax.data.similarity import TELEPHONE_SHIFT
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import compute_class_means
from rpl_jax.encoders.architectures import is_pooled
from rpl_jax.encoders.voice_activity import can_detect_speech, is_speech_embedding
from rpl_jax.system.diarization.clustering import Groups
from rpl_jax.system.diarization.segmentation import SegmentedTrack, segment_tracks
from rpl_jax.system.reader import Reader

# The minimum seconds of speech for a clip to be checked, and for a segment to be compared.
MIN_CLIP_SECONDS = 4.0
MIN_SEGMENT_SECONDS = 1.2
# A segment whose normalized cosine with the main speaker is below this is another speaker's.
SAME_SPEAKER_COSINE = 0.45
# A clip has multiple speakers if such segments are at least this fraction of its speech.
MIN_SECONDARY_FRACTION = 0.05
MAX_COMPARED_SEGMENTS = 512


def detect_multiple_speakers(table: Table, reader: Reader) -> Bool[np.ndarray, " clips"]:
    """Return the mask of the clips in `table` that contain more than one speaker.

    Only long clips that came as audio and through a speaker encoder are checked.
    """
    from rpl_jax.encoders.feature_cache import OptionalCache

    has_multiple = np.zeros(len(table), bool)
    if not table.audio or table.speech_seconds is None or is_pooled(table.encoder):
        return has_multiple
    pending_audio: dict[int, Audio] = {}
    for row in np.flatnonzero(table.speech_seconds >= MIN_CLIP_SECONDS).tolist():
        audio = table.audio[row]
        if audio:
            pending_audio[row] = audio
    if not pending_audio:
        return has_multiple
    extractor = reader.create_extractor(table.source, table.encoder)
    narrowness = compute_narrowness(table)
    cache_keys = {
        row: extractor.compute_key(audio, "voices", METHOD_VERSION)
        for row, audio in pending_audio.items()
        if extractor.is_cached(audio, reader.cache)
    }
    with OptionalCache(bool(cache_keys)) as cache:
        for row, key in cache_keys.items():
            cached = cache.get(key)
            if cached:
                has_multiple[row] = cached["several"].item()
                del pending_audio[row]
        segmented_tracks = segment_tracks(_iterate_row_tracks(pending_audio), extractor)
        for row, row_tracks in groupby(segmented_tracks, itemgetter(0)):
            track_segments = [_summarize_segments(track) for _, track in row_tracks]
            segments = Groups(*map(np.concatenate, zip(*track_segments, strict=True)))
            if can_detect_speech(extractor.record):
                is_speech = [is_speech_embedding(mean) for mean in segments.means]
                segments = segments.select_clusters(np.array(is_speech, bool))
            fraction = _compute_secondary_fraction(segments, TELEPHONE_SHIFT * narrowness[row])
            has_multiple[row] = fraction >= MIN_SECONDARY_FRACTION
        new_rows = [row for row in pending_audio if row in cache_keys]
        cache.update({cache_keys[row]: {"several": has_multiple[[row]]} for row in new_rows})
    return has_multiple


def _iterate_row_tracks(audio_by_row: dict[int, Audio]) -> Iterator[tuple[int, Track]]:
    for row, audio in audio_by_row.items():
        for track in iterate_tracks(audio, lambda message: None):
            yield row, track


def _summarize_segments(segmented: SegmentedTrack) -> Groups:
    """Return the segments that are long enough to compare, with their seconds as `sizes`."""
    unit_indices = np.arange(len(segmented.unit_embeddings))
    labels = np.searchsorted(segmented.segment_starts, unit_indices, "right") - 1
    segments = Groups.from_rows(segmented.unit_embeddings, labels)
    unit_seconds = np.diff(segmented.track.units) / FRAME_RATE
    seconds = compute_class_means(unit_seconds, labels)[:, 0] * segments.sizes
    is_comparable = (seconds >= MIN_SEGMENT_SECONDS) & (segments.sizes > 1)
    return segments._replace(sizes=seconds).select_clusters(is_comparable)


def _compute_secondary_fraction(segments: Groups, channel_cosine: float) -> float:
    """Return the fraction of the speech in `segments` that is not the main speaker's.

    `channel_cosine` is the similarity that the channel gives to every pair of segments.
    """
    stride = 1 + len(segments.sizes) // MAX_COMPARED_SEGMENTS
    segments = segments.select_clusters(slice(None, None, stride))
    seconds = segments.sizes
    if len(seconds) < 2:
        return 0
    cosines = (segments.compute_normalized_cosines(segments) - channel_cosine) / (
        1 - channel_cosine
    )
    np.fill_diagonal(cosines, 1)
    central_index = (cosines @ seconds).argmax()
    is_main_speaker = cosines[central_index] > SAME_SPEAKER_COSINE
    main_cosines = np.average(cosines[is_main_speaker], axis=0, weights=seconds[is_main_speaker])
    return float(np.average(main_cosines < SAME_SPEAKER_COSINE, weights=seconds))
