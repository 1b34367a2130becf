"""CSV and TSV manifests: one clip per row, under a header that has a `path` column."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rpl_jax.core.reading import read_text, resolve_listed_path, translate_read_errors
from rpl_jax.data.audio.clip import AudioFile
from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.segments import Columns, build_segments, is_position, is_segment_column
from rpl_jax.errors import InputError

# The accepted headers of each column, in order of preference, as `_normalize_headers` returns them.
_HEADER_ALIASES = {
    "path": "path filepath audiopath audiofilepath wavpath wav audio audiofile file filename",
    "speaker": "speaker speakerid speakername spk spkid clientid label",
    "session": "session sessionid",
    "id": "id clipid utteranceid uttid utt",
}
# The header must be among this many rows at the start of the file.
_MAX_HEADER_ROWS = 20


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_manifest(path: Path) -> Clips:
    """Return the clips that the CSV or TSV file at `path` lists."""
    header_row, *rows = _read_rows(path)
    header = header_row.cells
    normalized_header = _normalize_headers(header)
    names = [
        name for name in normalized_header if name in _HEADER_ALIASES or is_segment_column(name)
    ]
    if len(names) > len(set(names)):
        raise InputError(f"{path}: has two `{max(names, key=names.count)}` columns")
    # Concatenated manifests repeat the header.
    rows = [row for row in rows if _normalize_headers(row.cells) != normalized_header]
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}: line {line_number} has more cells than the header; quote cells that "
                "contain the separator"
            )
        cells.extend([""] * (len(header) - len(cells)))
    columns = {name: [row.cells[index] for row in rows] for index, name in enumerate(header)}
    return build_clips(columns, [f"{path}: line {row.line_number}" for row in rows], path)


def build_clips(
    columns: Columns, locations: Sequence[str], path: Path, *, zero_based_channels: bool = False
) -> Clips:
    """Build the clips that the `columns` of a manifest describe.

    Args:
        columns: The cells of each column, by header.
        locations: The location of each row, for error messages.
        path: The path of the manifest. Relative paths are resolved against its directory.
        zero_based_channels: Whether the format defines channel numbers to start at 0.

    Returns:
        One clip per row.

    Raises:
        InputError: If a row or a column is invalid or ambiguous.
    """
    header = list(columns)
    extra_columns = dict(columns)
    standard_columns = {}
    for name, index in _find_standard_columns(header).items():
        cells = extra_columns.pop(header[index])
        if any(cells):
            standard_columns[name] = cells
    empty_column = [""] * len(locations)
    listed_paths = standard_columns.get("path", empty_column)
    files = []
    for listed_path, location in zip(listed_paths, locations, strict=True):
        if not listed_path:
            raise InputError(f"{location} has no path")
        with translate_read_errors(location, "a path"):
            files.append(resolve_listed_path(listed_path, path))
    audio = build_segments(
        files, extra_columns, locations, path, zero_based_channels=zero_based_channels
    )
    speakers = standard_columns.get("speaker")
    if speakers and not all(speakers):
        raise InputError(f"{locations[speakers.index('')]} has no speaker, but other rows have one")
    _check_repeated_clips(audio, speakers, extra_columns, locations)
    listed_ids = standard_columns.get("id", empty_column)
    ids = [
        listed_id or (listed_path.replace("\\", "/") + clip.part)
        for listed_id, listed_path, clip in zip(listed_ids, listed_paths, audio, strict=True)
    ]
    return Clips(audio, speakers, standard_columns.get("session"), ids, source=str(path))


def _check_repeated_clips(
    audio: list[AudioFile],
    speakers: Sequence[str] | None,
    extra_columns: Columns,
    locations: Sequence[str],
) -> None:
    """Reject rows with equal audio whose `extra_columns` suggest unrecognized times or channels."""
    first_rows: dict[AudioFile, int] = {}
    for row, clip in enumerate(audio):
        first_row = first_rows.setdefault(clip, row)
        if first_row == row:
            continue
        differing_columns = [
            name for name, cells in extra_columns.items() if cells[row] != cells[first_row]
        ]
        if speakers is None or speakers[row] == speakers[first_row]:
            # For one speaker, only two numeric columns, such as a start and an end, are suspect.
            differing_columns = [
                name for name in differing_columns if is_position(extra_columns[name][row])
            ]
            if len(differing_columns) < 2:
                continue
        if differing_columns:
            column_names = " and ".join(f"`{name}`" for name in differing_columns[:3])
            raise InputError(
                f"{locations[row]} lists {clip} again, with another {column_names}; rename the "
                "columns that select the segment to `start`, `end` or `channel`"
            )


def _read_rows(path: Path) -> list[_Row]:
    """Return the header and the non-blank rows, split at the separator that gives most columns."""
    text = read_text(path)
    best_rows: list[_Row] = []
    best_score = (0, 0)
    for separator in "\t;,|":
        with translate_read_errors(path, "a manifest"):
            try:
                rows = _split_rows(text, separator, parse_quotes=True)
            except csv.Error:  # An unmatched quote in a transcript must not consume later rows.
                rows = _split_rows(text, separator, parse_quotes=False)
        for index, row in enumerate(rows[:_MAX_HEADER_ROWS]):
            standard_columns = _find_standard_columns(row.cells)
            score = (len(standard_columns), len(row.cells))
            if "path" in standard_columns and score > best_score:
                best_rows = rows[index:]
                best_score = score
    if not best_rows:
        raise InputError(f"{path}: needs a header row with a `path` column, such as path,speaker")
    return best_rows


def _split_rows(text: str, separator: str, *, parse_quotes: bool) -> list[_Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        skipinitialspace=True,
        strict=parse_quotes,
        quoting=csv.QUOTE_MINIMAL if parse_quotes else csv.QUOTE_NONE,
    )
    rows = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _find_standard_columns(header: list[str]) -> dict[str, int]:
    """Return the index in `header` of each column of `_HEADER_ALIASES` that is present."""
    normalized_header = _normalize_headers(header)
    indices = {}
    for name, aliases in _HEADER_ALIASES.items():
        for alias in aliases.split():
            if alias in normalized_header:
                indices[name] = normalized_header.index(alias)
                break
    return indices


def _normalize_headers(cells: list[str]) -> list[str]:
    """Return `cells` in lower case, without spaces and punctuation."""
    return [re.sub(r"[\s_#\ufeff-]", "", cell.lower()) for cell in cells]
