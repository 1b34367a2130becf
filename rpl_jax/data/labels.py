"""The label columns that tables and clips share, and the normalization of speaker names."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rpl_jax.core.values import Value
from rpl_jax.data.vectors import freeze_array
from rpl_jax.errors import InputError

# Soft hyphens, zero-width spaces and direction marks. Joiners are kept, as some scripts need them.
_INVISIBLE_CHARACTERS = re.compile(
    "[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
)

LABEL_COLUMNS = ("speakers", "sessions", "ids")
MAX_ROWS = 20_000_000


@dataclass(frozen=True, eq=False, init=False)
class Labelled(Value):
    """Rows with string labels. `source` is their name in error messages."""

    speakers: np.ndarray | None
    sessions: np.ndarray | None
    ids: np.ndarray
    source: str

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: ArrayLike | slice) -> Self:
        """Return the rows that `rows` selects: a slice, a boolean mask or a list of indices."""
        indices = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        selected_columns: dict[str, object] = {}
        for field in fields(self):
            column = getattr(self, field.name)
            if isinstance(column, tuple):
                selected_columns[field.name] = [column[index] for index in indices]
            elif isinstance(column, np.ndarray):
                selected_columns[field.name] = column[indices]
        return self.replace(**selected_columns)

    def get_labels(self) -> dict[str, Any]:
        """Return the label columns that are not None, by name, for use as keyword arguments."""
        return self._get_columns(LABEL_COLUMNS)

    def require_speakers(self) -> np.ndarray:
        """Return the speaker of each clip.

        Raises:
            InputError: If the clips are unlabelled.
        """
        if self.speakers is None:
            raise InputError(
                f"{self.source}: has no `speakers`; label the rows, or use the directory layout "
                "<speaker>/<clip>"
            )
        return self.speakers

    def normalize_speakers(self, existing_names: Sequence[str] = ()) -> Self:
        """Return these rows with normalized speaker names, spelled as in `existing_names`."""
        if self.speakers is None:
            return self
        speakers = normalize_names(self.speakers, existing_names)
        return self if speakers is self.speakers else self.replace(speakers=speakers)

    def _get_columns(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _set_fields(self, **values: object) -> None:
        """Initialize fields of the frozen dataclass."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _set_labels(self, row_count: int, source: str, **columns: ArrayLike | None) -> None:
        check_rows(row_count, source)
        self._set_fields(source=source)
        for name, values in columns.items():
            labels = None
            if values is not None:
                labels = freeze_array(convert_labels(values, name, row_count, source))
            self._set_fields(**{name: labels})


def check_rows(row_count: int, source: object) -> None:
    """Raise an `InputError` that names `source` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise InputError(
            f"{source}: {row_count:,} clips exceed the limit of {MAX_ROWS:,}; pass fewer at a time"
        )


def convert_labels(values: ArrayLike, column_name: str, row_count: int, source: str) -> np.ndarray:
    """Convert `values` to `row_count` strings. Only a session may be missing, and becomes ""."""
    # Without the object dtype, NumPy converts a NaN among strings to the name "nan".
    labels = np.asarray(values, None if hasattr(values, "dtype") else object).reshape(-1)
    if len(labels) != row_count:
        raise InputError(f"{source}: {len(labels)} `{column_name}` for {row_count} clips")
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "replace")
    if labels.dtype.kind == "U":
        return labels
    scalars = labels.tolist() if labels.dtype.kind in "iu" else labels
    texts = [_format_label(label) for label in scalars]
    if None in texts and column_name != "sessions":
        row = texts.index(None)
        raise InputError(
            f"{source}: row {row} has {labels[row]} instead of a label in `{column_name}`"
        )
    return np.array([text or "" for text in texts])


def normalize_name(name: str) -> str:
    r"""Return the canonical form of `name`, which is equal for names that look identical.

    >>> normalize_name(" Ann\u00a0 Lee"), normalize_name("Zoe\u0308") == "Zo\u00eb"
    ('Ann Lee', True)
    """
    visible_name = _INVISIBLE_CHARACTERS.sub("", name)
    return " ".join(unicodedata.normalize("NFC", visible_name).split())


def normalize_names(names: np.ndarray, existing_names: Sequence[str] = ()) -> np.ndarray:
    """Replace each of `names` by its equivalent in `existing_names`, or by its canonical form.

    The result is `names` itself if no name changes.
    """
    existing_spellings = {normalize_name(name): name for name in existing_names}
    replacements = {}
    for name in set(names.tolist()).difference(existing_names):
        canonical_name = normalize_name(name)
        spelling = existing_spellings.get(canonical_name, canonical_name)
        if spelling != name:
            replacements[name] = spelling
    if not replacements:
        return names
    return np.array([replacements.get(name, name) for name in names.tolist()])


def _format_label(label: object) -> str | None:
    """Return `label` as a string, or None if it is a missing value."""
    if isinstance(label, str | int):
        return str(label)
    if isinstance(label, bytes):
        return label.decode("utf-8", "replace")
    if isinstance(label, float | np.floating):
        if not np.isfinite(label):
            return None
        return str(int(label) if float(label).is_integer() else label)
    # The missing values of pandas do not equal themselves, and `bool(pandas.NA)` raises.
    if label is None or str(label == label) != "True":
        return None
    return str(label)
