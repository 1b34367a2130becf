"""Concatenation of tables and of clips, and checks that embeddings are comparable."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.clips import Clips
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.labels import Labelled
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError


class _LabelArguments(TypedDict):
    """The constructor arguments that `Table` and `Clips` share."""

    speakers: np.ndarray | None
    sessions: np.ndarray | None
    ids: np.ndarray | None
    source: str


def check_encoder(table: Table, expected: EncoderRecord | None) -> None:
    """Raise an `InputError` if `table` records an encoder other than `expected`."""
    if table.encoder and expected and not table.encoder.matches(expected):
        raise InputError(
            f"{table.source}: was embedded by another encoder, {table.encoder}, but {expected} is "
            "expected; embed the audio again with the expected encoder"
        )


def check_comparable(table: Table, reference: Table) -> None:
    """Raise an `InputError` if `table` and `reference` differ in encoder or in dimension."""
    check_encoder(table, reference.encoder)
    if table.dimension != reference.dimension:
        raise InputError(
            f"{table.source}: has {table.dimension} dimensions, "
            f"but {reference.source} has {reference.dimension}"
        )


def concatenate(tables: Sequence[Table]) -> Table:
    """Concatenate the rows of `tables`, in order.

    >>> len(concatenate([Table([1, 0]), Table([[0, 1], [1, 1]])]))
    3

    Args:
        tables: Tables with the same encoder and dimension.

    Returns:
        A table of all rows. It has speakers, or frames, only if every table does. If tables from
        different sources share an id, every id is prefixed with its source.

    Raises:
        InputError: If `tables` is empty, or the tables differ in encoder or in dimension.
    """
    if not tables:
        raise InputError("no clips were given")
    if len(tables) == 1:
        return tables[0]
    encoder = _merge_encoders(tables)
    for table in tables:
        check_encoder(table, encoder)
        check_comparable(table, tables[0])
    frames = None
    if all(table.frames for table in tables):
        frames = [clip_frames for table in tables for clip_frames in table.frames or ()]
    audio: list[Audio | None] | None = None
    if any(table.audio for table in tables):
        audio = [clip for table in tables for clip in table.audio or [None] * len(table)]
    return Table(
        np.concatenate([table.embeddings for table in tables]),
        bandwidths=_concatenate_column(tables, "bandwidths", np.nan),
        speech_seconds=_concatenate_column(tables, "speech_seconds", np.nan),
        frames=frames,
        audio=audio,
        encoder=encoder,
        **_concatenate_labels(tables),
    )


def join_clips(collections: Sequence[Clips]) -> Clips:
    """Concatenate the clips of `collections`, in order."""
    if len(collections) == 1:
        return collections[0]
    audio = [clip for clips in collections for clip in clips.audio]
    return Clips(audio, **_concatenate_labels(collections))


def _merge_encoders(tables: Sequence[Table]) -> EncoderRecord | None:
    """Return the first encoder record of `tables`, with the lowest precision among them."""
    records = [table.encoder for table in tables if table.encoder]
    if not records:
        return None
    precisions = [record.precision for record in records]
    if not any(precisions):
        return records[0]
    return records[0].replace(precision="bfloat16" if "bfloat16" in precisions else "tf32")


def _concatenate_labels(collections: Sequence[Labelled]) -> _LabelArguments:
    """Return the labels of `collections`. Colliding ids are prefixed with their source."""
    sources = list(dict.fromkeys(collection.source for collection in collections))
    ids = np.concatenate([collection.ids for collection in collections])
    if len(sources) > 1 and len(np.unique(ids)) < len(ids):
        ids = np.concatenate([_prefix_ids(collection) for collection in collections])
    should_renumber = len(sources) == 1 and all(map(_has_default_ids, collections))
    has_speakers = all(collection.speakers is not None for collection in collections)
    return {
        "speakers": _concatenate_column(collections, "speakers", "") if has_speakers else None,
        "sessions": _concatenate_column(collections, "sessions", ""),
        "ids": None if should_renumber else ids,
        "source": sources[0] if len(sources) == 1 else f"{sources[0]} and {len(sources) - 1} more",
    }


def _prefix_ids(collection: Labelled) -> np.ndarray:
    prefixed_ids = np.strings.add(f"{collection.source}/", collection.ids)
    return np.where(collection.ids == collection.source, collection.ids, prefixed_ids)


def _has_default_ids(collection: Labelled) -> bool:
    return np.array_equal(collection.ids, np.arange(len(collection)).astype(str))


def _concatenate_column(
    collections: Sequence[Labelled], name: str, fill_value: str | float
) -> np.ndarray | None:
    """Concatenate the column `name`, with `fill_value` for the collections that lack it."""
    columns = [getattr(collection, name) for collection in collections]
    if all(column is None for column in columns):
        return None
    return np.concatenate(
        [
            np.full(len(collection), fill_value) if column is None else column
            for collection, column in zip(collections, columns, strict=True)
        ]
    )
