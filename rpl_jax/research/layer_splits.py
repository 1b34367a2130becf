"""The splits that the same encoder gives with other layers."""

from collections.abc import Sequence
from typing import cast

from rpl_jax.core.placement import Precision
from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.clips import Clips
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.frames import select_layers
from rpl_jax.data.table import Table
from rpl_jax.encoders.hidden_states import Layers
from rpl_jax.errors import InputError
from rpl_jax.research.splits import Split, get_split_tables
from rpl_jax.system.reader import Reader


def change_layers(splits: Sequence[Split], layers: Layers, reader: Reader) -> list[Split]:
    """Return `splits` with `layers`, which come from their frames or else from their audio.

    The frames are kept only if `reader.frames` is set.
    """
    new_tables: dict[Table, Table] = {}
    # The tables to embed, with their audio, grouped by encoder and `cache` option.
    pending: dict[tuple[EncoderRecord, bool | None], dict[Table, list[Audio]]] = {}
    for split in splits:
        for table in get_split_tables(split).values():
            try:
                selected = select_layers(table, layers)
            except InputError:
                audio = _find_audio(table, split)
                if not audio or not table.encoder:
                    raise
                pending.setdefault((table.encoder, split.cache), {})[table] = audio
            else:
                new_tables[table] = selected if reader.frames else selected.replace(frames=None)
    for (record, cache), audio_by_table in pending.items():
        layer_reader = reader.replace(
            encoder=record.replace(layers=layers),
            cache=cache,
            precision=cast(Precision | None, record.precision),
        )
        new_tables |= _embed_tables(audio_by_table, layer_reader)
    return [
        split.replace(
            **{name: new_tables[table] for name, table in get_split_tables(split).items()}
        )
        for split in splits
    ]


def _find_audio(table: Table, split: Split) -> list[Audio] | None:
    """Return the audio of each clip in `table`, or None unless every clip has some."""
    candidates = table.audio or [split.audio_by_id.get(clip_id) for clip_id in table.ids.tolist()]
    audio = [clip for clip in candidates if clip is not None]
    return audio if len(audio) == len(table) else None


def _embed_tables(audio_by_table: dict[Table, list[Audio]], reader: Reader) -> dict[Table, Table]:
    """Return each table with new features. A clip that several tables share is embedded once."""
    distinct_audio = dict.fromkeys(clip for audio in audio_by_table.values() for clip in audio)
    row_indices = {clip: index for index, clip in enumerate(distinct_audio)}
    embedded = reader.read(Clips(list(distinct_audio), source=next(iter(audio_by_table)).source))
    new_tables = {}
    for table, audio in audio_by_table.items():
        rows = embedded[[row_indices[clip] for clip in audio]]
        new_tables[table] = table.replace(
            embeddings=rows.embeddings, frames=rows.frames, encoder=rows.encoder
        )
    return new_tables
