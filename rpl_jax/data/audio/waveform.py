"""Conversion of decoded blocks to a waveform: time slicing, downmixing and resampling to 16 kHz."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from jaxtyping import Float

from rpl_jax.data.audio.decoders import BLOCK_SIZE, Block, open_stream
from rpl_jax.errors import InputError

SAMPLE_RATE = 16_000
MAX_SECONDS = 4 * 3_600
MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 768_000
# Missing or corrupt audio of up to this duration is not reported.
_MAX_UNREPORTED_SECONDS = 0.25
# A segment may end this far beyond the end of its file, because times are often rounded up.
_MAX_OVERSHOOT_SECONDS = 2.0
_BYTES_PER_SAMPLE = 4

Waveform = Float[np.ndarray, " samples"]
# A callback that receives warning messages.
Report = Callable[[str], None]


def check_seconds(seconds: float, name: object) -> None:
    """Raise an `InputError` for the clip `name` if `seconds` exceeds `MAX_SECONDS`."""
    if seconds > MAX_SECONDS:
        raise InputError(
            f"{name}: is longer than the limit of {MAX_SECONDS / 3600:g} hours; "
            "split it, or list segments of it with `start` and `end` in a manifest"
        )


def check_sample_rate(sample_rate: float, name: object) -> None:
    """Raise an `InputError` for the clip `name` if `sample_rate` is not supported."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise InputError(
            f"{name}: a sample rate of {sample_rate} Hz is outside the range "
            f"{MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
        )


def read_blocks(
    files: Iterable[Path | bytes], start: float, end: float, name: object, report: Report
) -> Iterator[Block]:
    """Yield the audio of the concatenated `files` from `start` to `end`, with gaps as silence.

    `report` receives a warning that names the clip `name` if much audio is missing or corrupt.
    """
    position = 0.0
    lost_seconds = 0.0
    for file in files:
        file_start = position
        with open_stream(file) as stream:
            # Seek only in a whole file on disk: a concatenated file is decoded in full, because
            # its duration is the start time of the next one.
            seek_time = start if isinstance(file, Path) else 0
            for block in stream.iterate_blocks(seek_time, end - file_start):
                block = block.replace(start_time=file_start + block.start_time)
                gap_seconds = min(block.start_time, end) - max(position, start)
                yield from _generate_silence(gap_seconds, block)
                yield _slice_block(block, start, end)
                position = block.end_time
        lost_seconds += stream.lost_seconds
        if position >= end:
            break
    total_seconds = position or stream.seconds
    if start >= total_seconds or total_seconds + _MAX_OVERSHOOT_SECONDS < end < math.inf:
        raise InputError(
            f"{name}: the file ends at {total_seconds:.4g} s; if the times are not seconds, add "
            "the unit to the column name, as in `end_ms` or `end_sample`"
        )
    if lost_seconds > _MAX_UNREPORTED_SECONDS:
        report(f"{name}: is truncated or corrupt; {lost_seconds:.3g} s of it could not be read")


def to_waveform(blocks: Iterable[Block], channel: int | None, name: object) -> Waveform:
    """Resample `channel` of `blocks`, or their downmix if it is None, to one 16 kHz waveform."""
    import soxr

    buffer = bytearray()  # It grows in place, so that a long recording is never held twice.
    for sample_rate, block_group in groupby(blocks, lambda block: block.sample_rate):
        check_sample_rate(sample_rate, name)
        resampler = None
        if sample_rate != SAMPLE_RATE:
            resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
        for block in block_group:
            if not np.isfinite(block.samples).all():
                raise InputError(f"{name}: holds NaN or infinite samples")
            if channel is None:
                mono = _downmix_channels(block.samples)
            else:
                mono = _select_channel(block.samples, channel, name)
            if resampler:
                mono = resampler.resample_chunk(mono)
            buffer += mono.data
            check_seconds(len(buffer) / _BYTES_PER_SAMPLE / SAMPLE_RATE, name)
        if resampler:
            buffer += resampler.resample_chunk(np.zeros(0, np.float32), last=True).data
    return np.frombuffer(buffer, np.float32)


def _slice_block(block: Block, start: float, end: float) -> Block:
    """Return `block` with only its samples between the times `start` and `end`."""
    start_index, end_index = (
        round(np.clip((time - block.start_time) * block.sample_rate, 0, BLOCK_SIZE))
        for time in (start, end)
    )
    return block.replace(samples=block.samples[start_index:end_index])


def _generate_silence(seconds: float, template: Block) -> Iterator[Block]:
    """Yield `seconds` of zeros, with the sample rate and the channel count of `template`."""
    sample_count = round(seconds * template.sample_rate)
    for index in range(0, sample_count, BLOCK_SIZE):
        shape = (min(BLOCK_SIZE, sample_count - index), template.samples.shape[1])
        yield Block(np.zeros(shape, np.float32), template.sample_rate)


def _select_channel(
    samples: Float[np.ndarray, "samples channels"], channel: int, name: object
) -> Waveform:
    channel_count = samples.shape[1]
    if channel >= channel_count:
        raise InputError(
            f"{name}: has no channel {channel}; its channel count is {channel_count}, and channel "
            "indices start at 0"
        )
    return np.ascontiguousarray(samples[:, channel])


def _downmix_channels(samples: Float[np.ndarray, "samples channels"]) -> Waveform:
    """Return the mean of the channels, or the loudest if they cancel or most of them are empty."""
    channel_count = samples.shape[1]
    if channel_count == 1:
        return np.ascontiguousarray(samples[:, 0])
    mean = samples @ np.full(channel_count, 1 / channel_count, np.float32)
    energies = np.einsum("sc,sc->c", samples, samples)
    if mean @ mean < 0.1 * energies.max():
        return np.ascontiguousarray(samples[:, energies.argmax()])
    return mean
