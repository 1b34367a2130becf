"""The manifest columns that select a segment of a file: its times and its channel.

A column that resembles one of them is either applied or rejected, because ignoring it would label
one speaker's voice with another speaker's name.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rpl_jax.core.reading import translate_read_errors
from rpl_jax.data.audio.clip import AudioFile, parse_channel
from rpl_jax.data.audio.decoders import open_stream
from rpl_jax.errors import InputError

# A header is recognized if it consists of one role, any filler words and at most one unit.
_ROLE_PATTERNS = {
    "start": "start|begin|beginning|beg|onset|offset|from|tmin|t0|stime",
    "end": "end|stop|finish|until|to|tmax|etime",
    "duration": "duration|dur|length|len",
    "channel": "channel|chan|chnl|ch|side",
}
_FILLER_PATTERN = "(?:time|segment|seg|utterance|utt|clip|audio|speech|turn|at|in)*"
_UNIT_PATTERNS = {
    "seconds": "s|secs?|seconds?",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "minutes": "mins?|minutes?",
    "samples": "samples?",
}
_SECONDS_PER_UNIT = {"seconds": 1, "milliseconds": 1e-3, "minutes": 60}
_UNIT_GROUPS = "|".join(f"(?P<{unit}>{pattern})" for unit, pattern in _UNIT_PATTERNS.items())
_TIME_LIKE = re.compile(r"start|begin|onset|offset|\b(stop|time|end)|time\b|\b(t[12]|from|to)\b")
_CHANNEL_LIKE = re.compile(r"chan(nel)?(?![a-z]| count)|\bch\b")
_DOWNMIX_VALUES = {"", "mono", "stereo", "both", "all", "mix", "average", "-1"}
# A leading number that is not a date, and is too short for a Unix time or a phone number.
_POSITION = re.compile(r"(?!\d+([-/.])\d+\1\d)\W?\d{1,9}(?!\d)")

Columns = Mapping[str, Sequence[str]]


class _Column(NamedTuple):
    header: str
    unit: str
    cells: Sequence[str]


class _AudioFormat(NamedTuple):
    sample_rate: int
    channel_count: int


def build_segments(
    files: Sequence[Path],
    columns: Columns,
    locations: Sequence[str],
    manifest_path: Path,
    *,
    zero_based_channels: bool,
) -> list[AudioFile]:
    """Return the segment of each of `files` that the time and channel `columns` select.

    `locations` name the rows in error messages. Unless `zero_based_channels` is true, the base of
    channel numbers is inferred from the files.
    """
    time_columns = _find_segment_columns(columns, manifest_path)
    channel_column = time_columns.pop("channel", None)
    read_format = cache(_read_audio_format)
    channels: Sequence[int | None] = [None] * len(files)
    if channel_column is not None:
        channels = _parse_channels(channel_column, locations)
        if not zero_based_channels:
            channels = _rebase_channels(channels, channel_column, files, manifest_path, read_format)
    segments = []
    for row, (file, channel, location) in enumerate(zip(files, channels, locations, strict=True)):
        seconds = {}
        for role, (header, unit, cells) in time_columns.items():
            if not cells[row]:
                continue
            value = parse_time(cells[row], f"{location}: `{header}`")
            if value == -1:  # Like an empty cell, -1 selects the default.
                continue
            if unit in _SECONDS_PER_UNIT:
                seconds[role] = value * _SECONDS_PER_UNIT[unit]
            else:
                seconds[role] = value * (1 / read_format(file).sample_rate)
        start = seconds.get("start", 0.0)
        duration = seconds.get("duration") or math.inf
        end = seconds.get("end", start + duration)
        segments.append(build_segment(file, start, end, channel, location))
    return segments


def build_segment(
    file: Path, start: float, end: float, channel: int | None, location: str
) -> AudioFile:
    """Return a segment of `file`, or raise an `InputError` at `location` for invalid times."""
    if not 0 <= start < end:
        raise InputError(f"{location}: start={start:g} s and end={end:g} s need 0 <= start < end")
    return AudioFile(file, start, end, channel)


def parse_time(cell: str, location: str) -> float:
    """Parse `cell` as a number or as `[hours:]minutes:seconds`. Errors name `location`.

    >>> [parse_time(cell, "") for cell in ("1,5", "1:02.5", "01:00:00")]
    [1.5, 62.5, 3600.0]
    """
    with suppress(ValueError):
        fields = [float(field) for field in cell.replace(",", ".").split(":", 2)]
        return sum(field * 60**power for power, field in enumerate(reversed(fields)))
    raise InputError(f"{location}: {cell!r} is not a time; use seconds, such as 62.5, or 1:02.5")


def is_segment_column(header: str) -> bool:
    """Return whether `header` names a start, an end, a duration or a channel."""
    return _parse_header(header) is not None


def is_position(cell: str) -> bool:
    """Return whether `cell` could be a position in a recording."""
    return _POSITION.match(cell) is not None


def _find_segment_columns(columns: Columns, manifest_path: Path) -> dict[str, _Column]:
    """Return the time and channel `columns` by role, and reject ambiguous ones."""
    columns_by_role: dict[str, _Column] = {}
    has_onset = any("onset" in header.lower() for header in columns)
    for header, cells in columns.items():
        words = _separate_words(header)
        is_numeric = any(map(is_position, cells))
        if not any(cells) or (words in ("from", "to") and not is_numeric):
            continue
        role_and_unit = _parse_header(header)
        if role_and_unit is not None:
            role, unit = role_and_unit
            if has_onset and "offset" in words:
                role = "end"
            column = _Column(header, unit, cells)
            first_column = columns_by_role.setdefault(role, column)
            if first_column is not column and not _has_equal_times(first_column, column):
                raise InputError(
                    f"{manifest_path}: `{first_column.header}` and `{header}` both give the {role}"
                )
        elif _CHANNEL_LIKE.search(words) or (is_numeric and _TIME_LIKE.search(words)):
            raise InputError(
                f"{manifest_path}: the column `{header}` is ambiguous; remove it, or rename it to "
                "`channel`, `start`, `end` or `duration`, with `_ms` or `_sample` if not in seconds"
            )
    # With an end, a duration is often the whole file's. Without a start, `length` may be anything.
    duration = columns_by_role.get("duration")
    if duration is not None:
        is_ambiguous_length = "len" in duration.header.lower() and "start" not in columns_by_role
        if "end" in columns_by_role or is_ambiguous_length:
            del columns_by_role["duration"]
    return columns_by_role


def _separate_words(header: str) -> str:
    """Return the words of `header`, which may be in camel case, in lower case and with spaces."""
    spaced_header = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return " ".join(re.findall(r"[a-z]+\d*", spaced_header.lower()))


def _parse_header(header: str) -> tuple[str, str] | None:
    """Return the role and the unit that `header` names, or None if it is not recognized."""
    text = re.sub(r"[\W_]", "", header.lower())
    prefix = f"{_FILLER_PATTERN}t?(?P<sample_prefix>samples?)?"
    for role, role_pattern in _ROLE_PATTERNS.items():
        suffix = "id|index|idx|number|no|selector" if role == "channel" else _UNIT_GROUPS
        match = re.fullmatch(f"{prefix}(?:{role_pattern}){_FILLER_PATTERN}(?:{suffix})?", text)
        if match:
            if match["sample_prefix"]:
                return role, "samples"
            return role, match.lastgroup or "seconds"
    return None


def _has_equal_times(first: _Column, second: _Column) -> bool:
    """Return whether two columns hold the same times within 0.1 s, possibly in different units."""
    with suppress(InputError, KeyError):
        first_seconds, second_seconds = (
            [parse_time(cell, "") * _SECONDS_PER_UNIT[column.unit] for cell in column.cells]
            for column in (first, second)
        )
        return all(abs(a - b) < 0.1 for a, b in zip(first_seconds, second_seconds, strict=True))
    return False


def _parse_channels(column: _Column, locations: Sequence[str]) -> list[int | None]:
    return [
        None
        if cell.lower() in _DOWNMIX_VALUES
        else parse_channel(cell, f"{location}: `{column.header}`")
        for cell, location in zip(column.cells, locations, strict=True)
    ]


def _rebase_channels(
    channels: Sequence[int | None],
    column: _Column,
    files: Sequence[Path],
    manifest_path: Path,
    read_format: Callable[[Path], _AudioFormat],
) -> Sequence[int | None]:
    """Return `channels` as zero-based indices.

    The numbers in `column` are zero-based if any is 0, and one-based if any reaches the channel
    count of its file. Otherwise they are ambiguous.
    """
    numbers = {row: int(cell) for row, cell in enumerate(column.cells) if cell.isdecimal()}
    if not numbers or 0 in numbers.values():
        return channels
    if not any(number >= read_format(files[row]).channel_count for row, number in numbers.items()):
        raise InputError(
            f"{manifest_path}: cannot determine if `{column.header}` counts from 0 or from 1; use "
            "left and right, or A and B"
        )
    return [numbers[row] - 1 if row in numbers else channel for row, channel in enumerate(channels)]


def _read_audio_format(file: Path) -> _AudioFormat:
    with suppress(InputError), translate_read_errors(file, "audio"), open_stream(file) as stream:
        return _AudioFormat(stream.sample_rate, stream.channel_count)
    # An unreadable file gets placeholders, and is reported later with all other unusable clips.
    return _AudioFormat(sample_rate=1, channel_count=1 << 30)
