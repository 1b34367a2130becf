"""Timelines: who speaks when in a recording."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np
from jaxtyping import Float

from rpl_jax.core.writing import PathLike
from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.bandwidth import compute_narrowness, warn_of_band_mismatch
from rpl_jax.data.concatenation import concatenate
from rpl_jax.data.formats.rttm import write_rttm
from rpl_jax.data.similarity import RELATED_COSINE, TELEPHONE_SHIFT
from rpl_jax.data.sources import Source, as_clips
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import normalize_rows
from rpl_jax.encoders.architectures import is_pooled
from rpl_jax.system.decisions.records import Decisions
from rpl_jax.system.diarization.clustering import measure_target_similarity
from rpl_jax.system.diarization.segment_embeddings import embed_segments, map_recordings
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.reader import Reader

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rpl_jax.encoders.extraction import Extractor

DecisionRule = Callable[[Table, Float[np.ndarray, "clips speakers"]], Decisions]

# A longer pause ends a turn.
MAX_TURN_PAUSE_SECONDS = 1.0
# A turn extends this far beyond its sound.
TURN_MARGIN_SECONDS = 0.2
# A segment with less speech than a typical clip is pooled with the segments that have at least
# this normalized cosine with it.
TYPICAL_CLIP_SECONDS = 5.0
MIN_POOLING_COSINE = 0.55
MAX_POOLED_SEGMENTS = 8
# The duration at which two embeddings of a speaker have half the cosine that long ones have.
HALF_RELIABILITY_SECONDS = 0.6


class Turn(NamedTuple):
    """An interval in which one speaker talks.

    Attributes:
        start: The start time in seconds.
        end: The end time in seconds.
        speaker: The speaker's name, or None for an unknown voice.
        score: The best speaker's score, averaged over the turn.
    """

    start: float
    end: float
    speaker: str | None
    score: float


@dataclass(frozen=True)
class Timeline(Sequence[Turn]):
    """The sequence of a recording's turns. Only turns on different channels can overlap.

    Attributes:
        id: The recording's id.
        turns: The turns, in order of start time.
    """

    id: str
    turns: tuple[Turn, ...]

    def __len__(self) -> int:
        return len(self.turns)

    @overload
    def __getitem__(self, index: int) -> Turn: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Turn, ...]: ...

    def __getitem__(self, index: int | slice) -> Turn | tuple[Turn, ...]:
        return self.turns[index]

    def plot(self) -> "Figure":
        """Plot the turns against time.

        Returns:
            A Matplotlib figure with one row per speaker.
        """
        from rpl_jax.evaluation.plots import timelines

        return timelines([(self.id, self.turns)])

    def write_rttm(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the turns in NIST's RTTM format, with every unknown voice as `unknown`.

        Args:
            path: The file to write.
            overwrite: Whether to replace an existing file. An input file is never replaced.

        Raises:
            InputError: If `path` is in use or cannot be written.
        """
        write_rttm([self], path, overwrite=overwrite)


class _Unit(NamedTuple):
    """A unit of sound, as a turn with its segment's decision."""

    turn: Turn
    channel: int
    segment_id: int


def build_timelines(
    source: Source, reader: Reader, candidates: Candidates, decide: DecisionRule
) -> list[Timeline]:
    """Return a timeline per recording in `source`, scored by `candidates` and named by `decide`."""
    clips = as_clips(source, sample_rate=reader.sample_rate, channel=reader.channel)
    extractor = reader.create_extractor(clips.source, candidates.enrolment.labelled.clips.encoder)
    return map_recordings(partial(_build_timeline, candidates, decide, extractor), clips, reader)


def _build_timeline(
    candidates: Candidates, decide: DecisionRule, extractor: "Extractor", audio: Audio, name: str
) -> Timeline:
    """Decide each segment of `audio` as `identify` would a clip, and merge them into turns."""
    enrolment = candidates.enrolment.labelled
    encoder_offset = max(0, measure_target_similarity(enrolment).between - RELATED_COSINE)
    units: list[_Unit] = []
    tables = []
    for table, segments in embed_segments(audio, name, extractor):
        scores = candidates.scores(_pool_short_segments(table, encoder_offset))
        decisions = list(decide(table, scores))
        tables.append(table.replace(frames=None))
        for segment_id, segment in enumerate(segments, start=len(units)):
            decision = decisions[segment.row]
            for start, end in segment.unit_times.tolist():
                turn = Turn(start, end, decision.speaker, decision.score)
                units.append(_Unit(turn, segment.channel or 0, segment_id))
    if tables:
        warn_of_band_mismatch(enrolment.targets, concatenate(tables))
    turns: list[Turn] = []
    for channel in (0, 1):
        turns += _merge_units([unit for unit in units if unit.channel == channel], audio)
    return Timeline(name, tuple(sorted(turns, key=lambda turn: (turn.start, turn.end))))


def _pool_short_segments(segments: Table, encoder_offset: float) -> Table:
    """Average each short segment with its speaker's nearest ones, up to a typical clip's duration.

    `encoder_offset` is the amount that the encoder adds to every cosine.
    """
    seconds = segments.speech_seconds
    if segments.frames or is_pooled(segments.encoder) or seconds is None:
        return segments
    rows = normalize_rows(segments.embeddings)
    narrowness = compute_narrowness(segments)
    channel_offsets = (1 - encoder_offset) * TELEPHONE_SHIFT * np.outer(narrowness, narrowness)
    offsets = encoder_offset + channel_offsets
    reliability = (seconds + 1e-3) / (seconds + HALF_RELIABILITY_SECONDS)
    cosines = (rows @ rows.T - offsets) / (1 - offsets)
    cosines = cosines / np.sqrt(np.outer(reliability, reliability))
    np.fill_diagonal(cosines, np.inf)
    neighbours = np.argsort(-cosines, axis=1)[:, :MAX_POOLED_SEGMENTS]
    is_same_speaker = np.take_along_axis(cosines, neighbours, axis=1) >= MIN_POOLING_COSINE
    available_seconds = seconds[neighbours] * is_same_speaker
    preceding_seconds = available_seconds.cumsum(axis=1) - available_seconds
    weights = available_seconds.clip(max=(TYPICAL_CLIP_SECONDS - preceding_seconds).clip(0))
    weights[:, 0] += 1e-3
    pooled = normalize_rows(np.einsum("ij,ijk->ik", weights, rows[neighbours]))
    norms = np.linalg.norm(segments.embeddings, axis=1, keepdims=True)
    return segments.replace(embeddings=pooled * norms)


def _merge_units(units: list[_Unit], audio: Audio) -> Iterator[Turn]:
    """Merge the `units` of one channel of `audio` into turns, and add the margins."""
    groups: list[list[Turn]] = []
    for index, unit in enumerate(units):
        if index > 0 and _is_same_turn(units[index - 1], unit):
            groups[-1].append(unit.turn)
        else:
            groups.append([unit.turn])
    spans = np.array([(group[0].start, group[-1].end) for group in groups]).reshape(-1, 2)
    # A margin stops at the middle of the pause between two turns, and at the recording's ends.
    midpoints = (spans[1:, 0] + spans[:-1, 1]) / 2
    recording_start = getattr(audio, "start", 0)
    boundaries = [recording_start, *midpoints, recording_start + audio.estimate_seconds()]
    for index, group in enumerate(groups):
        sound_start, sound_end = spans[index]
        start = max(sound_start - TURN_MARGIN_SECONDS, boundaries[index])
        end = min(sound_end + TURN_MARGIN_SECONDS, max(sound_end, boundaries[index + 1]))
        durations = [turn.end - turn.start for turn in group]
        score = float(np.average([turn.score for turn in group], weights=durations))
        yield Turn(round(float(start), 2), round(float(end), 2), group[0].speaker, score)


def _is_same_turn(previous: _Unit, unit: _Unit) -> bool:
    """Return whether the units share a segment or a name, with only a short pause between them."""
    is_same_segment = unit.segment_id == previous.segment_id
    has_same_name = bool(unit.turn.speaker) and unit.turn.speaker == previous.turn.speaker
    pause_seconds = unit.turn.start - previous.turn.end
    return (is_same_segment or has_same_name) and pause_seconds <= MAX_TURN_PAUSE_SECONDS
