"""The stored form of a model's tables: labels for JSON, and arrays for Orbax."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from rpl_jax.data.frames import split_frames
from rpl_jax.data.labels import LABEL_COLUMNS
from rpl_jax.data.table import Table

_ABSOLUTE_PATH = re.compile(r"(^|of )(\w:)?[/\\]")


def serialize_table(
    table: Table, short_ids: dict[str, str]
) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """Return the labels and the arrays of `table`, with the ids in `short_ids` replaced."""
    arrays = table.columns()
    labels = {name: arrays.pop(name).tolist() for name in LABEL_COLUMNS if name in arrays}
    labels["ids"] = [short_ids.get(clip_id, clip_id) for clip_id in labels["ids"]]
    if table.frames:
        # Frames are rounded because only refitting reads them and they dominate a model's size.
        clips = [frames.reshape(len(frames), -1, frames.shape[-1]) for frames in table.frames]
        arrays["frames"] = np.concatenate(clips, dtype=bfloat16, casting="unsafe").view(np.uint16)
        arrays["frame_counts"] = np.array([len(frames) for frames in table.frames])
    return {**labels, "encoder": table.encoder and dict(table.encoder)}, arrays


def deserialize_table(labels: dict[str, Any], arrays: dict[str, np.ndarray], source: str) -> Table:
    """Return the table that `serialize_table` converted to `labels` and `arrays`."""
    columns = dict(labels)
    columns.update(arrays)
    if "frames" in columns:
        frame_counts = columns.pop("frame_counts")
        columns["frames"] = split_frames(arrays["frames"].view(bfloat16), frame_counts)
    return Table(**columns, source=source)


def shorten_absolute_ids(clip_ids: Iterable[str]) -> dict[str, str]:
    """Map each of `clip_ids` that contains an absolute path to its shortest unique path suffix.

    >>> shorten_absolute_ids(["/home/me/ann/0.wav", "/home/me/bo/0.wav", "cy/0.wav"])
    {'/home/me/ann/0.wav': 'ann/0.wav', '/home/me/bo/0.wav': 'bo/0.wav'}
    """
    components = {
        clip_id: re.split(r"[/\\]+", clip_id)
        for clip_id in clip_ids
        if _ABSOLUTE_PATH.search(clip_id)
    }
    max_depth = max(map(len, components.values()), default=0)
    short_ids: dict[str, str] = {}
    for depth in range(2, 2 + max_depth):
        suffixes = {
            clip_id: "/".join(path_components[1:][-depth:])
            for clip_id, path_components in components.items()
            if clip_id not in short_ids
        }
        suffix_counts = Counter(suffixes.values())
        for clip_id, suffix in suffixes.items():
            if suffix_counts[suffix] == 1 or depth >= len(components[clip_id]):
                short_ids[clip_id] = suffix
    return short_ids
