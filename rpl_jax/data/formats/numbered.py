"""The SpeakerRPL authors' published splits, whose speakers are numbered from 0, targets first."""

from typing import Literal

import numpy as np

from rpl_jax.data.table import Table
from rpl_jax.errors import InputError

Subset = Literal["targets", "negatives", "test"]


def split_numbered(table: Table, target_count: int) -> tuple[Table, Table | None]:
    """Split `table` into the speakers numbered below `target_count` and the negatives, if any."""
    is_target = _compute_target_mask(table, target_count)
    actual_count = len(set(table.require_speakers()[is_target]))
    if actual_count != target_count or actual_count == 0:
        raise InputError(
            f"{table.source}: has {actual_count} speakers numbered below {target_count}, but "
            f"{target_count} targets were requested; speaker numbers start at 0"
        )
    negatives = None if is_target.all() else table[~is_target]
    return table[is_target], negatives


def select_numbered_subset(table: Table, target_count: int, subset: Subset) -> Table:
    """Return the `subset` of `table`, a split with `target_count` targets.

    In the test subset, a non-target `7` is renamed `unknown-7`, because it is not negative 7.
    """
    if subset == "test":
        speakers = table.require_speakers()
        is_target = _compute_target_mask(table, target_count)
        unknown_names = np.strings.add("unknown-", speakers)
        return table.replace(speakers=np.where(is_target, speakers, unknown_names))
    targets, negatives = split_numbered(table, target_count)
    if subset == "targets":
        return targets
    if negatives is None:
        raise InputError(f"{table.source}: has no negatives, only the {target_count} targets")
    return negatives


def _compute_target_mask(table: Table, target_count: int) -> np.ndarray:
    speakers = table.require_speakers()
    non_numeric_names = speakers[~np.strings.isdecimal(speakers)]
    if len(non_numeric_names) > 0:
        raise InputError(
            f"{table.source}: target_count={target_count} needs numbered speakers, not "
            f"{str(non_numeric_names[0])!r}"
        )
    return np.array([int(speaker) < target_count for speaker in speakers])
