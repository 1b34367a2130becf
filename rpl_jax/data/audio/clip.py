"""A single audio clip, from a file, its bytes or an array, decoded on demand to 16 kHz mono."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from rpl_jax.core.reading import translate_read_errors
from rpl_jax.core.values import Value
from rpl_jax.core.writing import check_input
from rpl_jax.data.audio.concatenated_files import find_file_offsets, split_concatenated_files
from rpl_jax.data.audio.decoders import BLOCK_SIZE, Block, open_bytes, open_stream
from rpl_jax.data.audio.waveform import (
    Report,
    Waveform,
    check_sample_rate,
    read_blocks,
    to_waveform,
)
from rpl_jax.errors import InputError, warn

_CHANNEL_INDICES = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1}
# The duration that is assumed for a file whose header does not state one.
_DEFAULT_SECONDS = 60


class Audio(Hashable, Protocol):
    """A clip that can be decoded on demand. `str(clip)` is its name in messages."""

    @property
    def on_disk(self) -> bool:
        """Whether the audio is already stored, so that caching its features discloses nothing."""

    def compute_cache_key(self) -> str:
        """Return a string that changes whenever the audio changes."""

    def estimate_seconds(self) -> float:
        """Return the approximate duration in seconds, without decoding."""

    def decode(self, report: Report = warn) -> Waveform:
        """Return the audio as 16 kHz mono float32, and call `report` if much of it is corrupt."""

    def iterate_blocks(self, report: Report = warn) -> Iterator[Block]:
        """Yield the audio in blocks, at its original sample rate and with all its channels."""


@dataclass(frozen=True)
class AudioFile(Value):
    """An audio file, or a segment or a channel of one.

    Attributes:
        path: The path of the file.
        start: The start of the segment, in seconds.
        end: The end of the segment, in seconds. The default is the end of the file.
        channel: The zero-based index of the channel to read, or None to downmix all channels.
    """

    path: Path
    start: float = 0.0
    end: float = math.inf
    channel: int | None = None
    on_disk = True

    def __str__(self) -> str:
        return f"{self.path}{self.part}"

    @property
    def part(self) -> str:
        """The suffix that follows the path in the clip's name, such as ` (1 to 2 s, channel 0)`."""
        details = []
        if self.start != 0 or self.end != math.inf:
            details.append(f"{self.start:g} to {self.end:g} s")
        if self.channel is not None:
            details.append(f"channel {self.channel}")
        return f" ({', '.join(details)})" if details else ""

    def compute_cache_key(self) -> str:
        with translate_read_errors(self, "audio"):
            digest = self._scan_file(_compute_digest)
        return f"{digest}:{self.start}:{self.end}" + _format_channel_suffix(self.channel)

    def estimate_seconds(self) -> float:
        return _read_header_seconds(self.path, self, self.start, self.end)

    def decode(self, report: Report = warn) -> Waveform:
        with translate_read_errors(self, "audio"):
            return to_waveform(self.iterate_blocks(report), self.channel, self)

    def iterate_blocks(self, report: Report = warn) -> Iterator[Block]:
        with translate_read_errors(self, "audio"):
            files = split_concatenated_files(self.path, self._scan_file(find_file_offsets))
            yield from read_blocks(files, self.start, self.end, self, report)

    def _scan_file[Result](self, scan: Callable[[Path], Result]) -> Result:
        """Return `scan(path)`, cached for segments so that their recording is read only once."""
        check_input(self.path)
        if self.end == math.inf:
            return scan(self.path)
        status = self.path.stat()
        file_version = (status.st_ino, status.st_size, status.st_ctime_ns)
        return cast(Result, _scan_file_cached(scan, self.path, file_version))


@dataclass(frozen=True, eq=False)
class AudioBytes(Value):
    """The content of an audio file, in memory."""

    data: bytes = field(repr=False)
    name: str = "the audio bytes"
    channel: int | None = None
    on_disk = False

    def __str__(self) -> str:
        return self.name

    def compute_cache_key(self) -> str:
        return _compute_digest(self.data) + _format_channel_suffix(self.channel)

    def estimate_seconds(self) -> float:
        return _read_header_seconds(self.data, self, 0, math.inf)

    def decode(self, report: Report = warn) -> Waveform:
        with translate_read_errors(self, "audio"):
            return to_waveform(self.iterate_blocks(report), self.channel, self)

    def iterate_blocks(self, report: Report = warn) -> Iterator[Block]:
        with translate_read_errors(self, "audio"):
            files = split_concatenated_files(self.data, find_file_offsets(self.data))
            yield from read_blocks(files, 0, math.inf, self, report)


@dataclass(frozen=True, eq=False)
class AudioArray(Value):
    """The samples of one mono or stereo clip, in memory.

    Attributes:
        samples: Floats or integer PCM, of shape (samples,) or with the channels on either axis.
        sample_rate: The sample rate of `samples`, in Hz.
        name: The name of the clip in messages.
        channel: The zero-based index of the channel to read, or None to downmix the channels.

    Raises:
        InputError: If `samples` is not one numeric mono or stereo clip, or `sample_rate` is
            outside 4 to 768 kHz.
    """

    samples: np.ndarray
    sample_rate: int
    name: str = "the audio array"
    channel: int | None = None
    on_disk = False

    def __post_init__(self) -> None:
        shape = self.samples.shape
        is_single_clip = len(shape) == 1 or (len(shape) == 2 and 0 < min(shape) <= 2)
        if self.samples.dtype.kind not in "fiu" or not is_single_clip:
            raise InputError(
                f"{self}: an array of dtype {self.samples.dtype} and shape {shape} is not one mono "
                "or stereo clip; pass several clips as a list, and downmix more than 2 channels"
            )
        check_sample_rate(self.sample_rate, self)

    def __str__(self) -> str:
        return self.name

    def compute_cache_key(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.samples).data).hexdigest()
        layout = f"{self.samples.dtype.str}:{self.samples.shape}:{self.sample_rate}"
        return f"{digest}:{layout}" + _format_channel_suffix(self.channel)

    def estimate_seconds(self) -> float:
        return max(self.samples.shape) / self.sample_rate

    def decode(self, report: Report = warn) -> Waveform:
        return to_waveform(self.iterate_blocks(report), self.channel, self)

    def iterate_blocks(self, report: Report = warn) -> Iterator[Block]:
        samples = np.atleast_2d(self.samples)
        if samples.shape[0] < samples.shape[1]:
            samples = samples.T
        offset = 0.0
        scale = 1.0
        if samples.dtype.kind != "f":
            scale = 2.0 ** (8 * min(samples.dtype.itemsize, 4) - 1)
            offset = scale if samples.dtype.kind == "u" else 0.0
        for start in range(0, len(samples), BLOCK_SIZE):
            block_samples = samples[start : start + BLOCK_SIZE].astype(np.float32)
            yield Block((block_samples - offset) / scale, self.sample_rate)


def parse_channel(channel: int | str, location: object) -> int:
    """Return the zero-based index for `channel`: a number, a side or a NIST letter.

    `location` names the origin of the value in the error message.

    >>> [parse_channel(channel, "") for channel in (0, "1", "Left", "B")]
    [0, 1, 0, 1]
    """
    text = str(channel).strip().lower()
    if text in _CHANNEL_INDICES:
        return _CHANNEL_INDICES[text]
    if not text.isdecimal():
        raise InputError(
            f"{location}: {channel!r} is not a channel; use left, right, A, B or a zero-based index"
        )
    return int(text)


def _format_channel_suffix(channel: int | None) -> str:
    return "" if channel is None else f":{channel}"


def _compute_digest(source: Path | bytes) -> str:
    with open_bytes(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


@lru_cache(maxsize=512)
def _scan_file_cached(scan: Callable[[Path], object], path: Path, file_version: object) -> object:
    """Return `scan(path)`. `file_version` only extends the cache key."""
    return scan(path)


def _read_header_seconds(source: Path | bytes, name: object, start: float, end: float) -> float:
    """Return the duration of `source` between `start` and `end`, according to its header."""
    with translate_read_errors(name, "audio"), open_stream(source) as stream:
        file_seconds = start + _DEFAULT_SECONDS if math.isnan(stream.seconds) else stream.seconds
    return max(0.0, min(file_seconds, end) - start)
