"""Splitting of a recording of any length into bounded chunks, and of each into short units."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.audio.decoders import Block
from rpl_jax.data.audio.preparation import FRAME_SIZE, compute_frame_power
from rpl_jax.data.audio.waveform import SAMPLE_RATE, Report, Waveform, to_waveform

FRAME_RATE = SAMPLE_RATE // FRAME_SIZE
# A chunk ends once its decoded audio exceeds this duration or this size.
MAX_CHUNK_SECONDS = 240
_MAX_CHUNK_BYTES = 64 << 20
# A chunk is cut at the quietest point within this many seconds of its end.
TAIL_SECONDS = 20
# A channel holds only crosstalk where the other channel is this much louder.
_CROSSTALK_DB = 12
_MIN_PAUSE_FRAMES = 8
_MIN_ACTIVE_FRAMES = 6
_TYPICAL_UNIT_FRAMES = 45
_MARGIN_FRAMES = 3
_SILENCE_DB = -100

Decibels = Float[np.ndarray, " frames"]
ChannelWaveforms = Float[np.ndarray, "channels samples"]


class Track(NamedTuple):
    """One channel of a chunk of a recording, or the downmix of its channels.

    Attributes:
        waveform: The 16 kHz samples.
        start: The start of the chunk in the recording, in seconds.
        units: The start and end frame of each unit. A unit is an active segment that lasts up to
            about a second and never spans a pause.
        channel: The index of the channel, or None if the channels were not separated.
    """

    waveform: Waveform
    start: float
    units: Int[np.ndarray, "units 2"]
    channel: int | None

    def extract_segment(self, start_frame: int, end_frame: int, *, min_samples: int) -> Waveform:
        """Return `start_frame` to `end_frame` with a margin, extended to `min_samples` samples."""
        missing_count = max(0, min_samples - (end_frame - start_frame) * FRAME_SIZE)
        margin = max(_MARGIN_FRAMES * FRAME_SIZE, missing_count // 2)
        start_index = max(0, start_frame * FRAME_SIZE - margin)
        segment = self.waveform[start_index : end_frame * FRAME_SIZE + margin]
        return np.pad(segment, (0, max(0, min_samples - len(segment))))


def iterate_tracks(audio: Audio, report: Report) -> Iterator[Track]:
    """Yield the tracks of `audio` that have any units. `report` receives decoding warnings."""
    for start, waveforms in _iterate_chunks(audio, report):
        if waveforms.shape[1] >= 2 * _MIN_ACTIVE_FRAMES * FRAME_SIZE:
            for track in _build_tracks(waveforms, start, audio):
                if len(track.units) > 0:
                    yield track


def _build_tracks(waveforms: ChannelWaveforms, start: float, name: object) -> list[Track]:
    """Return a track per channel if the two channels of a chunk alternate, or else one track."""
    frame_db = np.array([_compute_decibels(waveform) for waveform in waveforms])
    is_active = np.array([_detect_active_frames(channel_db) for channel_db in frame_db])
    if len(waveforms) == 1:
        return [Track(waveforms[0], start, _find_units(is_active[0], frame_db[0]), None)]
    difference_db = frame_db - frame_db[::-1]
    dominant_frame_count = (is_active & (difference_db > _CROSSTALK_DB)).sum()
    if 2 * dominant_frame_count > is_active.any(axis=0).sum():
        is_direct = is_active & (difference_db > -_CROSSTALK_DB)
        return [
            Track(waveform, start, _find_units(is_direct[channel], frame_db[channel]), channel)
            for channel, waveform in enumerate(waveforms)
        ]
    downmix = to_waveform([Block(waveforms.T, SAMPLE_RATE)], None, name)
    downmix_db = _compute_decibels(downmix)
    return [Track(downmix, start, _find_units(_detect_active_frames(downmix_db), downmix_db), None)]


def _iterate_chunks(audio: Audio, report: Report) -> Iterator[tuple[float, ChannelWaveforms]]:
    """Yield each chunk's start time and waveforms: two for stereo audio, and otherwise one."""
    start = 0.0
    selected_channel = getattr(audio, "channel", None)
    block_groups = groupby(audio.iterate_blocks(report), lambda block: block.samples.shape[1] == 2)
    for is_stereo, blocks in block_groups:
        channels = (0, 1) if is_stereo and selected_channel is None else (selected_channel,)
        waveforms = np.zeros((len(channels), 0), np.float32)
        for batch, is_last in _batch_blocks(blocks):
            waveforms = np.hstack(
                [waveforms, [to_waveform(batch, channel, audio) for channel in channels]]
            )
            end_index = waveforms.shape[1] if is_last else _find_quietest_index(waveforms)
            yield start, waveforms[:, :end_index]
            start += end_index / SAMPLE_RATE
            waveforms = waveforms[:, end_index:]


def _batch_blocks(blocks: Iterator[Block]) -> Iterator[tuple[list[Block], bool]]:
    """Yield `blocks` in batches of about one chunk, each with whether it is the last batch."""
    batch: list[Block] = []
    seconds = 0.0
    byte_count = 0
    for block in blocks:
        if seconds > MAX_CHUNK_SECONDS or byte_count > _MAX_CHUNK_BYTES:
            yield batch, False
            batch = []
            seconds = 0.0
            byte_count = 0
        batch.append(block)
        seconds += block.seconds
        byte_count += block.samples.nbytes
    yield batch, True


def _find_quietest_index(waveforms: ChannelWaveforms) -> int:
    """Return the sample index at the centre of the quietest 0.5 s in the tail of `waveforms`."""
    tail = waveforms[:, -TAIL_SECONDS * SAMPLE_RATE :]
    frame_power = np.sum([compute_frame_power(waveform) for waveform in tail], axis=0)
    window_power = np.convolve(frame_power, np.ones(FRAME_RATE // 2), "valid")
    centre_frame = int(window_power.argmin()) + FRAME_RATE // 4
    return waveforms.shape[1] - tail.shape[1] + centre_frame * FRAME_SIZE


def _compute_decibels(waveform: Waveform) -> Decibels:
    return 10 * np.log10(compute_frame_power(waveform) + 10 ** (_SILENCE_DB / 10))


def _detect_active_frames(frame_db: Decibels) -> Bool[np.ndarray, " frames"]:
    """Return a mask of the frames above a local threshold, because speakers differ in loudness."""
    from scipy import ndimage

    floor_db = ndimage.minimum_filter1d(ndimage.uniform_filter1d(frame_db, 3), 3 * FRAME_RATE)
    peak_db = ndimage.maximum_filter1d(ndimage.median_filter(frame_db, 5), 2 * FRAME_RATE)
    is_near_activity = (peak_db > floor_db + 8) & (peak_db > peak_db.max() - 50)
    return is_near_activity & (frame_db > np.clip(floor_db + 9, peak_db - 30, peak_db - 6))


def _find_units(
    is_active: Bool[np.ndarray, " frames"], frame_db: Decibels
) -> Int[np.ndarray, "units 2"]:
    """Return the start and end frame of each unit, cutting long segments at minima of the level."""
    runs = np.flatnonzero(np.diff(is_active, prepend=False, append=False)).reshape(-1, 2)
    if len(runs) == 0:
        return np.zeros((0, 2), int)
    is_pause = runs[1:, 0] - runs[:-1, 1] >= _MIN_PAUSE_FRAMES
    segment_starts = runs[np.concatenate([[True], is_pause]), 0]
    segment_ends = runs[np.concatenate([is_pause, [True]]), 1]
    units: list[tuple[int, int]] = []
    for start, end in zip(segment_starts, segment_ends, strict=True):
        if is_active[start:end].sum() < _MIN_ACTIVE_FRAMES:
            continue
        unit_count = max(1, round((end - start) / _TYPICAL_UNIT_FRAMES))
        cuts = []
        for even_cut in np.linspace(start, end, unit_count + 1).astype(int)[1:-1]:
            window_start = even_cut - _MIN_PAUSE_FRAMES
            window_db = frame_db[window_start : even_cut + _MIN_PAUSE_FRAMES]
            cuts.append(window_start + window_db.argmin())
        units += pairwise([start, *cuts, end])
    return np.array(units, int).reshape(-1, 2)
