"""Embedding each single-speaker segment of a long recording."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Float

from rpl_jax.core.progress import open_progress_bar, show_progress
from rpl_jax.data.audio.clip import Audio, AudioArray
from rpl_jax.data.audio.clip_errors import ClipErrorCollector
from rpl_jax.data.audio.tracks import FRAME_RATE, iterate_tracks
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.data.clips import Clips
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError, warn
from rpl_jax.system.diarization.segmentation import MAX_SEGMENT_UNITS, segment_tracks
from rpl_jax.system.reader import Reader

if TYPE_CHECKING:
    from rpl_jax.encoders.extraction import Extractor

# An unlabelled clip that is longer than this is a recording, and is cut into segments.
MAX_CLIP_SECONDS = 10
# The segments that adaptation uses have at most these units, and at least these seconds of speech.
MAX_ADAPTATION_UNITS = 6
MIN_ADAPTATION_SECONDS = 1


class Segment(NamedTuple):
    """Speech of one speaker: its row in a table, and the (start, end) of its units in seconds."""

    row: int
    unit_times: Float[np.ndarray, "units 2"]
    channel: int | None


def embed_segments(
    audio: Audio, name: str, extractor: "Extractor", max_units: int = MAX_SEGMENT_UNITS
) -> Iterator[tuple[Table, list[Segment]]]:
    """Yield, for each track of `audio`, a table of its segments and those that contain speech.

    A segment of more than `max_units` units is split.
    """
    offset_seconds = getattr(audio, "start", 0)
    completed_seconds = 0
    tracks = enumerate(iterate_tracks(audio, warn))
    with open_progress_bar("Listening", round(audio.estimate_seconds())) as advance:
        for _, (track, _, segment_starts) in segment_tracks(tracks, extractor):
            segment_units = []
            for units in np.split(track.units, segment_starts[1:]):
                segment_units += np.array_split(units, math.ceil(len(units) / max_units))
            segment_audio = []
            times_by_id = {}
            for units in segment_units:
                waveform = track.extract_segment(
                    units[0, 0], units[-1, 1], min_samples=extractor.min_samples
                )
                segment_audio.append(AudioArray(waveform, SAMPLE_RATE))
                times = offset_seconds + track.start + units / FRAME_RATE
                times_by_id[f"{name} ({times[0, 0]:.2f} to {times[-1, 1]:.2f} s)"] = times
            clips = Clips(segment_audio, ids=list(times_by_id), source=name)
            with show_progress(False):
                table = extractor.embed_clips(clips, False, True, lambda message: None).drop_audio()
            speech_rows = np.flatnonzero(~table.without_speech()).tolist()
            segments = [
                Segment(row, times_by_id[table.ids[row]], track.channel) for row in speech_rows
            ]
            yield table, segments
            end_seconds = round(track.start + len(track.waveform) / SAMPLE_RATE)
            advance(end_seconds - completed_seconds)
            completed_seconds = end_seconds


def read_unlabelled_clips(source: Source, reader: Reader) -> list[Table | Clips]:
    """Return `source` without labels, and with each long recording cut into speaker segments."""
    inputs = [component.replace(speakers=None) for component in reader.list_components(source)]
    reader.check_options_are_used(*inputs)
    outputs: list[Table | Clips] = []
    for component in inputs:
        if isinstance(component, Table):
            outputs.append(component)
            continue
        record = EncoderRecord.of(cast(Mapping[str, object] | None, reader.encoder))
        extractor = reader.create_extractor(component.source, record)
        # A file that cannot be read counts as short, and is reported when it is embedded.
        ignored_errors = ClipErrorCollector(True)
        seconds = [
            ignored_errors.collect_errors(audio.estimate_seconds) or 0 for audio in component.audio
        ]
        is_long = np.array(seconds) > MAX_CLIP_SECONDS
        if not is_long.all():
            outputs.append(component[~is_long])
        if is_long.any():
            embed_recording = partial(_embed_adaptation_segments, extractor)
            outputs += chain(*map_recordings(embed_recording, component[is_long], reader))
    if not outputs:
        raise InputError(f"{inputs[0].source}: holds no speech")
    return outputs


def map_recordings[Result](
    function: Callable[[Audio, str], Result], clips: Clips, reader: Reader
) -> list[Result]:
    """Call `function` on the audio and id of each of `clips`, handling errors as `reader` says."""
    errors = ClipErrorCollector(reader.skip_bad, reader.report)
    results = []
    for audio, name in zip(clips.audio, clips.ids.tolist(), strict=True):
        result = errors.collect_errors(function, audio, name)
        if result is not None:
            results.append(result)
    errors.report_errors()
    if not results:
        raise InputError(f"{clips.source}: none of the recordings can be used")
    return results


def _embed_adaptation_segments(extractor: "Extractor", audio: Audio, name: str) -> list[Table]:
    tables = []
    for table, _ in embed_segments(audio, name, extractor, MAX_ADAPTATION_UNITS):
        has_enough_speech = cast(np.ndarray, table.speech_seconds) >= MIN_ADAPTATION_SECONDS
        if has_enough_speech.any():
            tables.append(table[has_enough_speech])
    return tables
