"""Escaping and layout of user-supplied text for terminals, tables and spreadsheets."""

import re
from collections.abc import Iterable, Sequence

COLUMN_SEPARATOR = "  "
# The number of trailing characters that an abbreviation keeps.
SUFFIX_LENGTH = 10


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` with escape sequences, which a terminal prints."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def format_as_token(name: str) -> str:
    """Return `name` without whitespace, backslashes or control characters."""
    return escape_control_characters(re.sub(r"\s", "_", name).replace("\\", "/"))


def escape_spreadsheet_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula.

    >>> escape_spreadsheet_formula("=1+1"), escape_spreadsheet_formula("ann")
    ("'=1+1", 'ann')
    """
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def abbreviate_text(text: str, max_length: int) -> str:
    """Escape `text`, and replace its middle with an ellipsis if it exceeds `max_length`."""
    text = escape_control_characters(str(text))
    if len(text) <= max_length:
        return text
    prefix_length = max_length - SUFFIX_LENGTH - 1
    return f"{text[:prefix_length]}…{text[-SUFFIX_LENGTH:]}"


def table_text(rows: Iterable[Sequence[str]]) -> str:
    """Format `rows` as a plain-text table with left-aligned columns.

    Args:
        rows: The cells of each row. All rows must have the same length.

    Returns:
        One line for each row, with control characters escaped and no trailing whitespace.

    >>> print(table_text([("speaker", "score"), ("ann", "0.93")]))
    speaker  score
    ann      0.93
    """
    # Rich only measures the cells, since its `Table` takes about 100 times as long for each row.
    from rich.cells import cell_len

    def pad_cell(cell: str, width: int) -> str:
        return cell + " " * (width - cell_len(cell))

    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [_measure_column(column) for column in zip(*escaped_rows, strict=True)]
    lines = [COLUMN_SEPARATOR.join(map(pad_cell, row, widths)) for row in escaped_rows]
    return "\n".join(line.rstrip() for line in lines)


def _measure_column(cells: Iterable[str]) -> int:
    """Return the terminal width of the widest of `cells`."""
    from rich.cells import cell_len

    return max(map(cell_len, cells))
