"""The saved tables of a sweep: each line's rows, and each call's index of them.

The executor's `ResultStore` keeps the seeds' scores in the same directory.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.reading import read_text, translate_read_errors
from rpl_jax.core.writing import PathLike, replace_file_atomically, require_local_path
from rpl_jax.errors import InputError
from rpl_jax.evaluation.metrics import named_columns
from rpl_jax.evaluation.outcome import Outcome
from rpl_jax.evaluation.rows import Row

# Format 1 numbered its files. Format 2 named them by a hash that missed some inputs.
# Format 3 names them by fingerprint, and has an index of each call that labels them.
FORMAT_VERSION = 3
RECORD_FILE_NAME = "sweep.json"


class LineResult(NamedTuple):
    """One line's rows of the table, and its outcome if that is kept for the plots."""

    rows: list[Row]
    outcome: Outcome | None


class IndexEntry(NamedTuple):
    """One line of a sweep, which is a variant on a split, and the file that holds its rows.

    `recipe` has the recipe's settings, or is None if the recipe holds a user's code.
    """

    label: Row
    title: str
    recipe: dict[str, object] | None
    file_name: str


class CallIndex(NamedTuple):
    """The swept settings, the description and the lines of one call of `sweep`."""

    settings: Sequence[str]
    description: str
    entries: Sequence[IndexEntry]


class SweepDirectory:
    """A directory with `sweep.json`, each line's rows and each call's index.

    Only the first host writes. Files of an earlier format are never modified.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = require_local_path(path)
        _wait_for_hosts()
        is_new = not (self.path / RECORD_FILE_NAME).exists()
        if is_new and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise InputError(f"{path}: is not empty and holds no sweep; name a new directory")
        self._file_names = {file.name for file in self.path.glob("rows-*.npz")}
        _wait_for_hosts()
        if is_new:
            self._write_json(RECORD_FILE_NAME, {"format": FORMAT_VERSION})
        else:
            read_record(self.path)

    def read_line(self, file_name: str) -> LineResult | None:
        """Return the result in `file_name`, or None if it was not there when this was opened."""
        return read_line_file(self.path / file_name) if file_name in self._file_names else None

    def write_line(self, file_name: str, result: LineResult) -> None:
        if jax.process_index() != 0:
            return
        arrays = {}
        if result.outcome is not None:
            for field in dataclasses.fields(result.outcome):
                value = getattr(result.outcome, field.name)
                if value is not None:
                    arrays[field.name] = value
        with replace_file_atomically(self.path / file_name) as temporary_path:
            np.savez(temporary_path, **arrays, rows=json.dumps(result.rows).encode())

    def write_index(self, index: CallIndex) -> None:
        """Save `index`, so that `read_sweep` can label its rows. A repeated call has one file."""
        fingerprint = compute_fingerprint(json.dumps(index))
        content = {"time": datetime.now(UTC).isoformat(), **index._asdict()}
        self._write_json(f"call-{fingerprint}.json", content)

    def _write_json(self, file_name: str, content: Mapping[str, object]) -> None:
        if jax.process_index() == 0:
            with replace_file_atomically(self.path / file_name) as temporary_path:
                temporary_path.write_text(json.dumps(content, indent=1), "utf-8")


def read_record(directory: Path) -> dict[str, Any]:
    """Return the content of `sweep.json` in `directory`, unless its format is too new."""
    path = directory / RECORD_FILE_NAME
    with translate_read_errors(path, "a sweep's record"):
        record = {"format": 1} | json.loads(read_text(path))
        if record["format"] > FORMAT_VERSION:
            raise InputError(
                f"{directory}: is from a newer rpl_jax, in format {record['format']}; upgrade "
                "rpl_jax"
            )
    return record


def read_indexes(directory: Path) -> list[CallIndex]:
    """Return the index of each call that used `directory`, oldest first."""
    timed_indexes = []
    for path in directory.glob("call-*.json"):
        with translate_read_errors(path, "a sweep's index"):
            content = json.loads(read_text(path))
            entries = [IndexEntry(*entry) for entry in content["entries"]]
            index = CallIndex(content["settings"], content["description"], entries)
            timed_indexes.append((content["time"], index))
    return [index for _, index in sorted(timed_indexes, key=lambda pair: pair[0])]


def read_line_file(path: Path) -> LineResult:
    """Return the rows and any outcome that `path` holds, in any format."""
    with (
        translate_read_errors(path, "a sweep's cell (delete it to run the cell again)"),
        np.load(path) as archive,
    ):
        fields = {name: array if array.ndim else array.item() for name, array in archive.items()}
        rows = json.loads(fields.pop("rows"))
        if not fields:
            return LineResult(rows, None)
        if "named" not in fields:  # Format 1 decided by the threshold alone.
            fields["named"] = named_columns(fields["scores"], fields.get("threshold"))
        return LineResult(rows, Outcome(**fields))


def _wait_for_hosts() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("sweep directory")
