"""Splitting a wide table of text into tables that fit the terminal."""

import shutil
from collections.abc import Sequence

from rpl_jax.core.text import abbreviate_text, table_text

MIN_WIDTH = 60
MAX_WIDTH = 100
# The space that an abbreviated cell leaves on its line, for a row number and another short cell.
_CELL_MARGIN = 20

Column = Sequence[str]


def get_output_width() -> int:
    """Return the width of the terminal within the limits, which is 80 if there is none."""
    return min(max(shutil.get_terminal_size().columns, MIN_WIDTH), MAX_WIDTH)


def format_column_groups(
    key_columns: Sequence[Column], groups: Sequence[Sequence[Column]], width: int
) -> str:
    """Format columns as tables of at most `width`, without splitting any of `groups`.

    Every table repeats `key_columns`. If a group does not fit beside them, they appear only once,
    and every table starts with the row numbers instead.
    """
    key_columns = [
        [abbreviate_text(cell, width - _CELL_MARGIN) for cell in column] for column in key_columns
    ]
    if not all(_is_within_width([*key_columns, *group], width) for group in groups):
        groups = [*([column] for column in key_columns), *groups]
        key_columns = [["#", *map(str, range(1, len(key_columns[0])))]]
    tables: list[list[Column]] = [list(key_columns)]
    for group in groups:
        if not _is_within_width([*tables[-1], *group], width):
            tables.append(list(key_columns))
        tables[-1] += group
    return "\n\n".join(map(_format_columns, tables))


def _format_columns(columns: Sequence[Column]) -> str:
    return table_text(zip(*columns, strict=True))


def _is_within_width(columns: Sequence[Column], width: int) -> bool:
    from rich.cells import cell_len

    return max(map(cell_len, _format_columns(columns).splitlines())) <= width
