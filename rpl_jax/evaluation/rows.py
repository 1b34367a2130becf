"""Rows from which pandas and Polars infer the correct type of every column."""

from collections.abc import Sequence
from typing import Any

# The columns depend on the sweep's settings, and each has its own type.
Row = dict[str, Any]

# Polars infers each column's type from this many leading rows. A later value of another type is
# an error, except that a float in a column of integers is silently truncated.
SCHEMA_ROW_COUNT = 100


def unify_column_types(rows: Sequence[Row]) -> list[Row]:
    """Convert each column of mixed types: integers and floats to float, any other mix to text."""
    types_by_column: dict[str, set[type]] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None:
                types_by_column.setdefault(name, set()).add(type(value))
    converters = {
        name: float if types == {int, float} else str
        for name, types in types_by_column.items()
        if len(types) > 1
    }
    return [
        {
            name: converters[name](value) if name in converters and value is not None else value
            for name, value in row.items()
        }
        for row in rows
    ]


def order_for_schema_inference(rows: Sequence[Row]) -> list[Row]:
    """Move each row with a column's first value into the first `SCHEMA_ROW_COUNT`, if needed."""
    first_indices: dict[str, int] = {}
    for index, row in enumerate(rows):
        for name, value in row.items():
            if value is not None:
                first_indices.setdefault(name, index)
    by_priority = list(dict.fromkeys([*first_indices.values(), *range(len(rows))]))
    indices = sorted(by_priority[:SCHEMA_ROW_COUNT]) + by_priority[SCHEMA_ROW_COUNT:]
    return [rows[index] for index in indices]
