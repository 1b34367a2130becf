"""Blockwise decoding through libsndfile or FFmpeg, with the error tolerance of a media player."""

import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from jaxtyping import Float

from rpl_jax.core.values import Value

if TYPE_CHECKING:
    from av import AudioFrame, AudioResampler
    from av.container import InputContainer
    from soundfile import SoundFile

AUDIO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in """
    wav wave bwf rf64 w64 flac sph nist aif aiff aifc au snd caf ogg oga opus spx mp3 mp2 mpga
    m4a m4b m4r aac wma amr awb gsm wv ape ac3 weba mka
    mp4 m4v mov 3gp 3gpp 3ga 3g2 webm mkv ogv avi flv wmv mpg mpeg mts
    """.split()  # noqa: SIM905
)
# Only media formats are allowed, because FFmpeg would follow a playlist to other files and hosts.
_FFMPEG_FORMATS = (
    "mov,mp3,aac,matroska,ogg,wav,flac,aiff,caf,asf,amr,nistsphere,gsm,wv,ape,ac3,avi,flv,mpeg,"
    "mpegts"
)
# The magic numbers of the formats that libsndfile reads faster than FFmpeg.
_SOUNDFILE_MAGIC = b"RIFF RIFX RF64 riff fLaC NIST FORM .snd caff OggS".split()
# The maximum number of samples per channel in a block.
BLOCK_SIZE = 1 << 20
# A timestamp that jumps forward by more than this marks a gap.
_MAX_JITTER_SECONDS = 0.05
# A header size of at least this is a placeholder, written to a pipe before the length was known.
_MIN_PLACEHOLDER_SIZE = 0x7F00_0000
# AMR fills a pause with packets of up to this size, which FFmpeg does not decode.
_MAX_PAUSE_PACKET_BYTES = 7


@dataclass(frozen=True)
class Block(Value):
    """Consecutive decoded samples. `start_time` is in seconds from the start of the file."""

    samples: Float[np.ndarray, "samples channels"]
    sample_rate: int
    start_time: float = 0.0

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @property
    def end_time(self) -> float:
        return self.start_time + self.seconds


@dataclass
class Stream(ABC):
    """An open audio file.

    Attributes:
        sample_rate: The sample rate in the header, in Hz.
        channel_count: The number of channels in the header.
        seconds: The duration in the header, or NaN if it states none.
        lost_seconds: The duration of the missing or corrupt audio in what has been read so far.
    """

    sample_rate: int
    channel_count: int
    seconds: float
    lost_seconds: float = field(default=0.0, init=False)

    @abstractmethod
    def iterate_blocks(self, start: float, end: float) -> Iterator[Block]:
        """Yield blocks, in order, that cover `start` to `end` and may extend beyond both."""


@contextmanager
def open_stream(source: Path | bytes) -> Iterator[Stream]:
    """Open `source` according to its content, because recorders often name AAC or WebM `.wav`."""
    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(source))
        magic = file.read(4)
        if not magic:
            raise ValueError("the file is empty")
        file.seek(0)
        stream = None
        if magic in _SOUNDFILE_MAGIC:
            stream_class = _OggStream if magic == b"OggS" else _SoundfileStream
            stream = stream_class.from_source(source, stack)
        yield stream or _FfmpegStream.from_file(file, stack)


def open_bytes(source: Path | bytes) -> BinaryIO:
    """Open a path, or the content of a file, for binary reading."""
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


@dataclass
class _SoundfileStream(Stream):
    """A stream that libsndfile decodes."""

    file: "SoundFile"
    source: Path | bytes

    @classmethod
    def from_source(cls, source: Path | bytes, stack: ExitStack) -> Stream | None:
        """Open `source` until `stack` closes, or return None if FFmpeg must decode it."""
        import soundfile

        try:
            file = soundfile.SoundFile(source if isinstance(source, Path) else open_bytes(source))
        except soundfile.LibsndfileError:
            return None
        stack.enter_context(file)
        if not 0 < file.frames < 1 << 62:  # A file written to a pipe has no length in its header.
            return None
        return cls(file.samplerate, file.channels, file.frames / file.samplerate, file, source)

    def iterate_blocks(self, start: float, end: float) -> Iterator[Block]:
        start_index = round(min(start * self.sample_rate, self.file.frames))
        end_index = round(min(end * self.sample_rate, self.file.frames))
        start_index = self.file.seek(start_index) if start_index and self.file.seekable() else 0
        for index in range(start_index, end_index, BLOCK_SIZE):
            samples = self.file.read(min(BLOCK_SIZE, end_index - index), "float32", always_2d=True)
            yield Block(samples, self.sample_rate, index / self.sample_rate)
        # libsndfile reports a truncated data chunk only in its log.
        sizes = re.search(r"(?:data|SSND) *: (\d+) \(should be (\d+)\)", self.file.extra_info)
        if sizes and end > self.seconds:
            declared_size, actual_size = map(int, sizes.groups())
            if 0 < actual_size < declared_size < _MIN_PLACEHOLDER_SIZE:
                self.lost_seconds = self.seconds * (declared_size / actual_size - 1)


class _OggStream(_SoundfileStream):
    """An Ogg stream. libsndfile ignores gaps, so it decodes only a clip that provably has none."""

    def iterate_blocks(self, start: float, end: float) -> Iterator[Block]:
        with suppress(RuntimeError):
            if self.file.frames <= BLOCK_SIZE:
                samples = self.file.read(dtype="float32", always_2d=True)
                if len(samples) == self.file.frames:
                    yield Block(samples, self.sample_rate)
                    return
        with ExitStack() as stack:
            fallback = _FfmpegStream.from_file(stack.enter_context(open_bytes(self.source)), stack)
            yield from fallback.iterate_blocks(start, end)
            self.lost_seconds = fallback.lost_seconds


@dataclass
class _FfmpegStream(Stream):
    """A stream that FFmpeg decodes."""

    container: "InputContainer"

    @classmethod
    def from_file(cls, file: BinaryIO, stack: ExitStack) -> Stream:
        """Open the first audio track of `file` until `stack` closes."""
        import av

        arguments: dict[str, Any] = {"options": {"format_whitelist": _FFMPEG_FORMATS}}
        # Before PyAV 19, a tag that is not UTF-8 raises an error by default.
        if int(av.__version__.split(".")[0]) < 19:
            arguments["metadata_errors"] = "ignore"
        container = stack.enter_context(av.open(file, "r", **arguments))
        tracks = container.streams.audio
        codec = tracks[0].codec_context if tracks else None
        if not codec or not codec.sample_rate:
            raise ValueError("it has no audio track")
        seconds = container.duration / av.time_base if container.duration else math.nan
        return cls(codec.sample_rate, codec.channels, seconds, container)

    def iterate_blocks(self, start: float, end: float) -> Iterator[Block]:
        import av

        resampler: AudioResampler | None = None
        input_format = None
        output_time = 0.0
        decoded_time = 0.0

        def convert_frame(frame: "AudioFrame | None") -> Iterator[Block]:
            """Yield the float32 blocks that `frame` completes. None flushes the resampler."""
            nonlocal output_time
            if resampler is None:
                return
            for converted in resampler.resample(frame):
                samples = converted.to_ndarray().reshape(converted.samples, -1)
                block = Block(samples, converted.rate, output_time)
                output_time = block.end_time
                yield block

        for frame_time, frame in self._decode_frames(start):
            frame_format = (frame.rate, frame.layout.name, frame.format.name)
            follows_gap = frame_time > decoded_time + _MAX_JITTER_SECONDS
            if frame_format != input_format or follows_gap:
                yield from convert_frame(None)
                if follows_gap:
                    decoded_time = frame_time
                output_time = decoded_time
                resampler = av.AudioResampler("flt", frame_size=min(BLOCK_SIZE, 5 * frame.rate))
                input_format = frame_format
            decoded_time += frame.samples / frame.rate
            yield from convert_frame(frame)
            if decoded_time >= end:
                break
        else:
            if input_format is None and start == 0:
                raise ValueError("none of its audio frames can be decoded")
            self.lost_seconds += max(0.0, self._get_declared_seconds() - decoded_time)
        yield from convert_frame(None)

    @property
    def _time_base(self) -> float:
        """The unit of the audio track's timestamps, in seconds."""
        return float(self.container.streams.audio[0].time_base)  # type: ignore[arg-type]

    def _decode_frames(self, start: float) -> Iterator[tuple[float, "AudioFrame"]]:
        """Yield each decodable frame with its time, beginning shortly before `start`."""
        import av

        track = self.container.streams.audio[0]
        origin = (self.container.start_time or 0) / av.time_base
        time_base = self._time_base
        if start > 1:  # Seek one second early, so that the decoder has converged by `start`.
            self.container.seek(int((origin + start - 1) / time_base), stream=track)
        # Corrupt packets count only once a valid frame follows: trailing garbage is not lost audio.
        corrupt_seconds = 0.0
        for packet in self.container.demux(track):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if packet.size > _MAX_PAUSE_PACKET_BYTES and b"ID3" not in bytes(packet):
                    seconds_by_size = 8 * packet.size / (track.codec_context.bit_rate or math.inf)
                    corrupt_seconds += max((packet.duration or 0) * time_base, seconds_by_size)
                continue
            for frame in frames:
                self.lost_seconds += corrupt_seconds
                corrupt_seconds = 0.0
                frame_time = 0.0 if frame.pts is None else frame.pts * time_base - origin
                yield frame_time, frame

    def _get_declared_seconds(self) -> float:
        """Return the audio track's duration in the header, or 0 if the header is not reliable.

        It is not reliable if it covers other tracks too, or is estimated from the file size.
        """
        track = self.container.streams.audio[0]
        format_name = self.container.format.name
        if "mp4" in format_name:
            return (track.duration or 0) * self._time_base
        is_single_track_webm = "webm" in format_name and len(self.container.streams) == 1
        declared_bytes = self.seconds * (track.codec_context.bit_rate or 0) / 8
        file_bytes = self.container.size or 0
        is_truncated_mp3 = format_name == "mp3" and declared_bytes > 1.05 * file_bytes
        return self.seconds if is_single_track_webm or is_truncated_mp3 else 0.0
