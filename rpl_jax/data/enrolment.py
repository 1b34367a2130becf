"""The validated tables that a model is fitted on, and their class indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from rpl_jax.core.values import Value
from rpl_jax.data.concatenation import check_comparable, concatenate
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import find_first_duplicates, normalize_rows
from rpl_jax.errors import InputError


def check_disjoint_speakers(targets: Table, negatives: Table | None) -> None:
    """Require that `targets` and `negatives` are labelled, comparable and share no speaker."""
    target_speakers = targets.require_speakers()
    if negatives is None:
        return
    shared_speakers = np.intersect1d(target_speakers, negatives.require_speakers())
    if len(shared_speakers) > 0:
        raise InputError(
            f"{negatives.source}: speaker {str(shared_speakers[0])!r} is also a target in "
            f"{targets.source}; a speaker cannot be both a target and a negative"
        )
    check_comparable(negatives, targets)


@dataclass(frozen=True, eq=False)
class Enrolment(Value):
    """The tables that a model is fitted on.

    Class indices follow the sorted names of the targets, and then those of the negatives.

    Attributes:
        targets: The clips of the speakers to identify.
        negatives: Clips of speakers who are neither enrolled nor tested, or None.
        shifts: Displacement vectors, not clips, or None. Each row is the change in the embedding
            of a target's clip that an augmentation caused.
        validation: Labelled clips for the recipes that validate during training, or None.

    Raises:
        InputError: If `targets` or `negatives` is unlabelled, or if they share a speaker or differ
            in encoder or in dimension.
    """

    targets: Table
    negatives: Table | None = None
    shifts: Table | None = None
    validation: Table | None = None

    def __post_init__(self) -> None:
        check_disjoint_speakers(self.targets, self.negatives)

    @property
    def labelled(self) -> "Enrolment":
        """The enrolment without the rows that adaptation added from unlabelled clips."""
        return self

    @cached_property
    def speakers(self) -> tuple[str, ...]:
        """The names of the targets, in the order of the score columns."""
        return tuple(np.unique(self.targets.require_speakers()).tolist())

    @cached_property
    def everyone(self) -> tuple[str, ...]:
        """The sorted names of the targets and the negatives."""
        return tuple(np.unique(self.clips.require_speakers()).tolist())

    @cached_property
    def clips(self) -> Table:
        """The rows of `targets`, followed by the rows of `negatives`."""
        if self.negatives is None:
            return self.targets
        return concatenate([self.targets, self.negatives])

    @cached_property
    def labels(self) -> Int[np.ndarray, " clips"]:
        """The class index of each row of `clips`."""
        labels = self.columns_of(self.targets)
        if self.negatives is not None:
            _, negative_labels = np.unique(self.negatives.require_speakers(), return_inverse=True)
            labels = np.concatenate([labels, len(self.speakers) + negative_labels])
        return labels.astype(np.int32)

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def without(self, speakers: Sequence[str]) -> Self:
        """Remove `speakers` from every table of the enrolment.

        Args:
            speakers: The names of the speakers to remove.

        Returns:
            A new enrolment. An optional table with no remaining rows becomes None.

        Raises:
            InputError: If no target would remain.
        """
        targets = _remove_speakers(self.targets, speakers)
        if targets is None:
            raise InputError("a model needs at least one speaker, but this removes every target")
        return self.replace(
            targets=targets,
            negatives=_remove_speakers(self.negatives, speakers),
            shifts=_remove_speakers(self.shifts, speakers),
            validation=_remove_speakers(self.validation, speakers),
        )

    def require_validation(self) -> Table:
        if self.validation is None:
            raise InputError(
                f"{self.targets.source}: this recipe needs labelled validation clips; pass "
                "--validation (validation=), which for drawn splits is a fraction of the test clips"
            )
        return self.validation

    def holds(self, table: Table) -> Bool[np.ndarray, " clips"]:
        """Find the clips of `table` that are already in `targets`.

        Args:
            table: Labelled clips.

        Returns:
            For each clip, whether `targets` has a row with the same speaker and, up to rounding,
            the same normalized embedding.

        Raises:
            InputError: If `table` is unlabelled.
        """
        columns = self.columns_of(table)
        is_target = columns >= 0
        enrolled_count = len(self.targets)
        rows = np.concatenate([self.targets.embeddings, table.embeddings[is_target]])
        labels = np.concatenate([self.labels[:enrolled_count], columns[is_target]])
        first_indices = find_first_duplicates(normalize_rows(rows), labels)
        is_enrolled = np.zeros(len(table), bool)
        is_enrolled[is_target] = first_indices[enrolled_count:] < enrolled_count
        return is_enrolled

    def columns_of(self, table: Table) -> Int[np.ndarray, " clips"]:
        """Look up the score column of the speaker of each clip of `table`.

        Args:
            table: Labelled clips.

        Returns:
            For each clip, the index of its speaker in `speakers`, or -1 if that is not a target.

        Raises:
            InputError: If `table` is unlabelled.
        """
        target_names = np.array(self.speakers)
        clip_speakers = table.require_speakers()
        indices = np.searchsorted(target_names, clip_speakers).clip(max=len(target_names) - 1)
        return np.where(target_names[indices] == clip_speakers, indices, -1)


def _remove_speakers(table: Table | None, speakers: Sequence[str]) -> Table | None:
    """Return `table` without the rows of `speakers`, or None if no row remains."""
    if table is None:
        return None
    is_kept = ~np.isin(table.require_speakers(), speakers)
    return table[is_kept] if is_kept.any() else None
