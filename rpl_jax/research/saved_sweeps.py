"""Reading the results of a saved sweep, in any format, without training."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from rpl_jax.core.placement import Precision
from rpl_jax.core.writing import PathLike, require_local_path
from rpl_jax.data.table import Table
from rpl_jax.ensemble.members import resolve_seeds
from rpl_jax.errors import InputError
from rpl_jax.evaluation.results import Results
from rpl_jax.recipes import DEFAULT_RECIPE, Recipe
from rpl_jax.research.splits import Split
from rpl_jax.research.sweep_directory import (
    CallIndex,
    IndexEntry,
    read_indexes,
    read_line_file,
    read_record,
)
from rpl_jax.research.sweep_plan import (
    Line,
    assemble_results,
    check_splits,
    describe_splits,
    plan_lines,
)
from rpl_jax.research.variants import Grid, Recipes, build_variants, expand_grid, list_settings
from rpl_jax.system.reader import Reader

_FORMAT_2_ROWS_PATTERN = f"rows-{'?' * 16}.npz"


class SweepArguments(TypedDict, total=False):
    """The arguments of `sweep` that determine the file names of format 2."""

    splits: Sequence[Split]
    recipes: Recipes
    grid: Grid | None
    seeds: int | Sequence[int]
    p_target: float
    precision: Precision


def read_sweep(folder: PathLike, **arguments: Unpack[SweepArguments]) -> list[Results]:
    """Read the results that `sweep` saved, in this or an earlier release, as they were computed.

    Args:
        folder: The directory that was passed to `sweep`.
        arguments: Only for format 2, which stored no labels: the `splits`, `recipes`, `grid`,
            `seeds`, `p_target` and `precision` of the call that wrote it. A line that they do not
            identify, such as one with user-defined code, has its file's name as its method.

    Returns:
        The finished lines of each distinct call that used `folder`, oldest first.

    Raises:
        InputError: If `folder` holds no readable sweep, or `arguments` is passed for a format
            other than 2.
    """
    directory = require_local_path(folder)
    record = read_record(directory)
    if arguments and record["format"] != 2:
        raise InputError(
            f"{folder}: is in format {record['format']}, which stores its labels, so "
            f"{min(arguments)} has no effect"
        )
    indexes = []
    if record["format"] == 1:
        indexes.append(_index_format_1(directory, record))
    elif record["format"] == 2:
        if arguments:
            indexes.append(_index_format_2(**arguments))
        indexes.append(_index_unlabelled_files(directory, indexes))
    calls = [_read_call(directory, index) for index in indexes + read_indexes(directory)]
    return [results for results in calls if results.rows]


def _read_call(directory: Path, index: CallIndex) -> Results:
    entries = [entry for entry in index.entries if (directory / entry.file_name).exists()]
    line_results = [read_line_file(directory / entry.file_name) for entry in entries]
    recipes = [Recipe.of(entry.recipe) if entry.recipe else None for entry in entries]
    return assemble_results(index._replace(entries=entries), line_results, recipes)


def _index_format_1(directory: Path, record: dict[str, Any]) -> CallIndex:
    """Label the files of format 1, which are numbered by variant and then by split."""
    paths = {int(path.stem.removeprefix("cell-")): path for path in directory.glob("cell-*.npz")}
    split_count = _count_format_1_splits(paths)
    entries = []
    for line_index, path in sorted(paths.items()):
        variant_index, split_index = divmod(line_index, split_count)
        title, settings = record["recipes or settings"][variant_index]
        label = {"method": title, "split": split_index}
        entries.append(
            IndexEntry(label, title, None if "code" in settings else settings, path.name)
        )
    return CallIndex((), f"Splits: {split_count}. Seeds: {len(record['seeds'])}.", entries)


def _count_format_1_splits(paths: dict[int, Path]) -> int:
    """Return the index of the second variant's first line. Only a first split has an outcome."""
    for line_index, path in sorted(paths.items()):
        if line_index > 0 and read_line_file(path).outcome:
            return line_index
    return max(paths, default=0) + 1


def _index_format_2(
    splits: Sequence[Split],
    recipes: Recipes = DEFAULT_RECIPE,
    grid: Grid | None = None,
    seeds: int | Sequence[int] = 30,
    p_target: float = 0.1,
    precision: Precision = "float32",
) -> CallIndex:
    """Return the index of the call of `sweep` with these arguments, with format 2's file names."""
    splits = check_splits(splits)
    points = expand_grid(grid)
    seeds = resolve_seeds(seeds).tolist()
    lines = plan_lines(build_variants(recipes, points), splits, Reader(precision=precision))
    entries = [line.to_entry(_get_format_2_name(line, seeds, p_target)) for line in lines]
    return CallIndex(list_settings(points), describe_splits(splits, [len(seeds)]), entries)


def _index_unlabelled_files(directory: Path, indexes: list[CallIndex]) -> CallIndex:
    labelled_names = {entry.file_name for index in indexes for entry in index.entries}
    entries = [
        IndexEntry({"method": path.stem, "split": 0}, path.stem, None, path.name)
        for path in sorted(directory.glob(_FORMAT_2_ROWS_PATTERN))
        if path.name not in labelled_names
    ]
    return CallIndex((), "Each method is one file, of an unknown recipe and split.", entries)


def _get_format_2_name(line: Line, seeds: list[int], p_target: float) -> str:
    """Return the name under which format 2 stored the rows of a built-in recipe."""
    cell = line.cell
    trials = cell.split.trials
    column_groups = [
        _get_format_2_columns(cell.enrolment.targets),
        _get_format_2_columns(cell.enrolment.negatives),
        _get_format_2_columns(cell.split.test),
        {"left": trials.left, "right": trials.right} if trials else {},
        _get_format_2_columns(cell.split.validation),
        _get_format_2_columns(cell.enrolment.shifts),
    ]
    digest = hashlib.sha256()
    for group_index, columns in enumerate(column_groups):
        for name, column in columns.items():
            digest.update(f"{group_index} {name} {column.shape}".encode() + column.tobytes())
    cell_key = [cell.recipe.to_dict(), digest.hexdigest()]
    if cell.precision != "float32":
        cell_key.append(cell.precision)
    key = [cell_key, line.variant.recipe.to_dict(), [seeds, p_target], line.split_index == 0]
    return f"rows-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]}.npz"


def _get_format_2_columns(table: Table | None) -> dict[str, np.ndarray]:
    columns = table.columns() if table else {}
    return {name: column for name, column in columns.items() if name != "speech_seconds"}
