"""Trial lists and their score files, in the VoxCeleb, Kaldi and NIST formats."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from rpl_jax.core.reading import read_text, translate_read_errors
from rpl_jax.core.text import escape_spreadsheet_formula, format_as_token
from rpl_jax.core.writing import PathLike, check_output, write_file_atomically
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError

_WORD_LABELS = {
    "target": True,
    "tgt": True,
    "true": True,
    "nontarget": False,
    "non-target": False,
    "imp": False,
    "false": False,
}
_LABELS = _WORD_LABELS | {"1": True, "1.0": True, "0": False, "0.0": False}
_LEFT_HEADER = re.compile("model|enrol|left", re.IGNORECASE)
_RIGHT_HEADER = re.compile("segment|test|right", re.IGNORECASE)
_LINE_FORMATS = "`1 LEFT RIGHT` or `LEFT RIGHT target`"
# The separator and the label column are detected from this many lines at the start of a file.
_SAMPLE_LINE_COUNT = 200


@dataclass(frozen=True, eq=False)
class Trials:
    """Verification trials: pairs of an enrolment and a test clip.

    Attributes:
        left: The id of the enrolment clip, or the name of the speaker, of each trial.
        right: The id of the test clip of each trial.
        same: Whether both sides of each trial have the same speaker.
        source: The name of the trials in error messages.
    """

    left: np.ndarray
    right: np.ndarray
    same: Bool[np.ndarray, " trials"]
    source: str = "the trials"

    def __len__(self) -> int:
        return len(self.same)

    def one_sided(self) -> "Trials":
        """Drop each trial that uses a clip on the side opposite to its use in a previous trial.

        This derives Vox1-O* from Vox1-O.

        Returns:
            The remaining trials, in which no clip occurs in both `left` and `right`.
        """
        left_ids = set()
        right_ids = set()
        indices = []
        pairs = np.stack([self.left, self.right], axis=1).tolist()
        for index, (left_id, right_id) in enumerate(pairs):
            if left_id not in right_ids and right_id not in left_ids and left_id != right_id:
                left_ids.add(left_id)
                right_ids.add(right_id)
                indices.append(index)
        return Trials(self.left[indices], self.right[indices], self.same[indices], self.source)

    def rows_in(self, table: Table) -> tuple[Int[np.ndarray, " trials"], ...]:
        """Look up both clips of each trial in `table`.

        Args:
            table: A table whose `ids` include every clip of the trials.

        Returns:
            The row indices of the `left` clips, and those of the `right` clips.

        Raises:
            InputError: If a clip is not in `table`, or the ids of `table` are not unique.
        """
        return tuple(self.find(side, table.ids, table.source) for side in (self.left, self.right))

    def find(self, side: np.ndarray, names: np.ndarray, owner: str) -> Int[np.ndarray, " trials"]:
        """Look up each element of `side` in `names`.

        Args:
            side: `left` or `right`.
            names: The clip ids or speaker names to search.
            owner: The origin of `names`, for error messages.

        Returns:
            The index in `names` of each element of `side`.

        Raises:
            InputError: If an element is not in `names`, or `names` are not unique.
        """
        if len(set(map(_to_lookup_key, names.tolist()))) < len(names):
            raise InputError(f"{owner}: a trial list needs a different id for each clip")
        indices = find_name_indices(side, names)
        missing_names = side[indices < 0].tolist()
        if missing_names:
            raise InputError(
                f"{self.source}: {min(missing_names)!r} is not in {owner}, "
                f"whose names are like {str(names[0])!r}"
            )
        return indices


def find_name_indices(queries: np.ndarray, names: np.ndarray) -> Int[np.ndarray, " trials"]:
    """Return the index in `names` of each of `queries`, or -1 if it is absent."""
    indices_by_key = {_to_lookup_key(name): index for index, name in enumerate(names.tolist())}
    unique_queries, inverse = np.unique(queries, return_inverse=True)
    indices = [
        _find_key_index(_to_lookup_key(query), indices_by_key) for query in unique_queries.tolist()
    ]
    return np.array(indices, int)[inverse]


def read_trials(path: PathLike) -> Trials:
    """Read a trial list.

    Args:
        path: A file of `1 LEFT RIGHT` lines or `LEFT RIGHT target` lines, or a NIST key. It may
            be gzipped.

    Returns:
        The trials, in the order of the file.

    Raises:
        InputError: If the file cannot be read, has no trials, or has a line that is not a trial,
            a header or a comment.
    """
    path = Path(path)
    rows = _read_rows(path)
    column_count, label_column = _detect_layout(list(rows.values()), path)
    trial_rows = {
        line_number: cells
        for line_number, cells in rows.items()
        if len(cells) == column_count and cells[label_column].lower() in _LABELS
    }
    first_trial_line = min(trial_rows)
    leading_rows = [cells for line_number, cells in rows.items() if line_number < first_trial_line]
    side_columns = _find_side_columns(leading_rows, column_count)
    if side_columns is None and column_count > 3:
        raise InputError(
            f"{path}: has {column_count} columns and no header naming `enrol` and `test`"
        )
    left_column, right_column = side_columns or sorted({0, 1, 2} - {label_column})
    left = [cells[left_column] for cells in trial_rows.values()]
    right = [cells[right_column] for cells in trial_rows.values()]
    # Titles and headers precede the trials, name no clips, and recur in concatenated lists.
    clip_ids = set(left).union(right)
    header_rows = [
        cells
        for cells in leading_rows
        if clip_ids.isdisjoint(cells) and not _has_two_ids(cells, column_count)
    ]
    for line_number, cells in rows.items():
        if line_number not in trial_rows and cells not in header_rows and not _is_comment(cells):
            raise InputError(
                f"{path}: line {line_number} is not a trial of the form {_LINE_FORMATS}"
            )
    same = np.array([_LABELS[cells[label_column].lower()] for cells in trial_rows.values()])
    return Trials(np.array(left), np.array(right), same, str(path))


def check_scores_output(path: PathLike, *, overwrite: bool = False) -> tuple[Path, Path]:
    """Validate and return the output paths of the score file `path` and of its key file."""
    scores_path = check_output(path, overwrite=overwrite)
    key_path = scores_path.parent / f"{scores_path.stem}.key{scores_path.suffix}"
    return scores_path, check_output(key_path, overwrite=overwrite)


def is_nist(path: PathLike) -> bool:
    """Return whether a score file at `path` is written in NIST's format."""
    return Path(path).suffix.lower() == ".tsv"


def write_scores(
    trials: Trials, scores: Float[np.ndarray, " trials"], path: PathLike, *, overwrite: bool = False
) -> None:
    """Write `scores` to `path`, NAME.EXT, and the labels of `trials` to NAME.key.EXT.

    The format is NIST's if `path` ends in .tsv, and otherwise Kaldi's.
    """
    left_tokens = _format_tokens(trials.left.tolist(), path)
    right_tokens = _format_tokens(trials.right.tolist(), path)
    if is_nist(path):
        header_template = "modelid\tsegmentid\tside\t{}\n"
        line_template = "{}\t{}\ta\t{}\n"
    else:
        header_template = ""
        line_template = "{} {} {}\n"
    value_columns = {
        "LLR": map("{:.9g}".format, scores.tolist()),
        "targettype": np.array(["nontarget", "target"], object)[trials.same.astype(int)],
    }
    output_paths = check_scores_output(path, overwrite=overwrite)
    for output_path, (column_name, values) in zip(output_paths, value_columns.items(), strict=True):
        with (
            write_file_atomically(output_path, overwrite=overwrite) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            file.write(header_template.format(column_name))
            file.writelines(map(line_template.format, left_tokens, right_tokens, values))


def _format_tokens(names: list[str], path: PathLike) -> list[str]:
    """Return `names` as they are written to the score file `path`."""
    tokens = {name: format_as_token(name) for name in set(names)}
    if is_nist(path):
        tokens = {name: escape_spreadsheet_formula(token) for name, token in tokens.items()}
    if len(set(tokens.values())) < len(tokens):
        raise InputError(f"{path}: cannot distinguish names that differ only in their spaces")
    return [tokens[name] for name in names]


def _to_lookup_key(name: str) -> str:
    """Return the form of `name` that is the same in every format of trial list."""
    return escape_spreadsheet_formula(format_as_token(format_as_token(name)))


def _find_key_index(key: str, indices_by_key: dict[str, int]) -> int:
    """Return the index of `key`, or -1.

    A saved model keeps only the end of an absolute path, so such a path also matches by suffix.
    """
    if not re.match(r"(\w:)?/", key):
        return indices_by_key.get(key, -1)
    components = key.split("/")
    for start in range(len(components) - 1):
        suffix = "/".join(components[start:])
        if suffix in indices_by_key:
            return indices_by_key[suffix]
    return -1


def _read_rows(path: Path) -> dict[int, list[str]]:
    """Return the cells of each non-blank line of `path`, by line number."""
    with translate_read_errors(path, "a trial list"):
        lines = read_text(path).replace("\ufeff", "").replace("\xa0", " ").splitlines()
        sample = lines[:_SAMPLE_LINE_COUNT]
        separator = max("\t;,| ", key=lambda candidate: _count_trial_lines(sample, candidate))
        numbered_rows = enumerate(_split_lines(lines, separator), 1)
        return {line_number: cells for line_number, cells in numbered_rows if cells}


def _detect_layout(rows: list[list[str]], path: Path) -> tuple[int, int]:
    """Return the column count and the index of the label column that fit the most `rows`."""
    votes = Counter(
        (len(cells), column, cell.lower() in _WORD_LABELS)
        for cells in rows[:_SAMPLE_LINE_COUNT]
        for column, cell in enumerate(cells)
        if len(cells) > 2 and cell.lower() in _LABELS
    )
    if not votes:
        raise InputError(f"{path}: holds no trials of the form {_LINE_FORMATS}")

    def rank_layout(layout: tuple[int, int, bool]) -> tuple[int, bool, bool]:
        # Row numbers and numeric ids resemble labels, so a tie goes to word labels, and then to
        # a column after the third.
        _, column, has_word_labels = layout
        return votes[layout], has_word_labels, column > 2

    column_count, label_column, _ = max(votes, key=rank_layout)
    return column_count, label_column


def _find_side_columns(rows: list[list[str]], column_count: int) -> tuple[int, int] | None:
    """Return the indices of the left and right columns, if a header among `rows` names them."""
    for cells in rows:
        if len(cells) == column_count - 1:  # A column of row numbers has no header.
            cells = ["", *cells]
        left_columns = [index for index, cell in enumerate(cells) if _LEFT_HEADER.match(cell)]
        right_columns = [index for index, cell in enumerate(cells) if _RIGHT_HEADER.match(cell)]
        if len(cells) == column_count and left_columns and right_columns:
            return left_columns[0], right_columns[0]
    return None


def _has_two_ids(cells: list[str], column_count: int) -> bool:
    id_count = sum(bool(re.search(r"\d\d|/", cell)) for cell in cells)
    return len(cells) == column_count and id_count > 1


def _is_comment(cells: list[str]) -> bool:
    return re.match(r"#+( |$)", cells[0]) is not None


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    """Return the non-empty cells of each of `lines`."""
    if separator == " ":
        lines = [line.replace("\t", " ") for line in lines]
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [list(filter(None, map(str.strip, cells))) for cells in rows]


def _count_trial_lines(lines: list[str], separator: str) -> int:
    """Return the number of `lines` that resemble a trial when they are split at `separator`."""
    rows = _split_lines(lines, separator)
    return sum(len(cells) > 2 and any(cell.lower() in _LABELS for cell in cells) for cells in rows)
