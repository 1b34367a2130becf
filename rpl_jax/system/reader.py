"""Convert any supported `Source` to a `Table`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from rpl_jax.core.placement import Placement, Precision, resolve_matmul_precision
from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike
from rpl_jax.data.audio.waveform import Report
from rpl_jax.data.clips import Clips
from rpl_jax.data.concatenation import check_encoder, concatenate
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.formats.numbered import Subset, select_numbered_subset
from rpl_jax.data.frames import select_layers
from rpl_jax.data.sources import Channel, Source, as_clips, check_audio_options, read_source
from rpl_jax.data.table import Table
from rpl_jax.encoders.architectures import DEFAULT_ENCODER, DEFAULT_FRAME_ENCODER, uses_precision
from rpl_jax.errors import InputError, warn
from rpl_jax.synthesis.augmentation import KINDS, augment

if TYPE_CHECKING:
    from rpl_jax.encoders.encoder import EncoderLike
    from rpl_jax.encoders.extraction import Extractor


class ReadOptions(TypedDict, total=False):
    """The options of `as_table` that still apply once a model has fixed the encoder."""

    weights: PathLike | None
    cache: bool | None
    sample_rate: int | None
    channel: Channel
    skip_bad: bool
    precision: Precision | None
    placement: Placement | None


class ScoringOptions(ReadOptions, total=False):
    """The options of the methods of `Model` that read clips."""

    target_count: int | None


class InputOptions(ReadOptions, total=False):
    """The options of `as_table`, including those that choose the encoder."""

    encoder: "EncoderLike | Mapping[str, object] | None"
    layers: Sequence[int] | None
    prepare: bool | None


@dataclass(frozen=True, kw_only=True)
class Reader(Value):
    """Reads sources with the options of `as_table`. An option that is None was not passed.

    Attributes:
        is_encoder_fixed: Whether an `encoder` of None means an unknown encoder, not the default.
        report: The function that receives a message for each clip that `skip_bad` omits.
        is_for_training: Whether `precision` and `placement` also apply to training, and so have an
            effect without audio.
    """

    encoder: "EncoderLike | Mapping[str, object] | None" = None
    weights: PathLike | None = None
    layers: Sequence[int] | None = None
    prepare: bool | None = None
    frames: bool = False
    cache: bool | None = None
    sample_rate: int | None = None
    channel: Channel = None
    skip_bad: bool = False
    target_count: int | None = None
    is_encoder_fixed: bool = False
    report: Report = warn
    precision: Precision | None = None
    placement: Placement | None = None
    is_for_training: bool = False

    def __post_init__(self) -> None:
        resolve_matmul_precision(self.effective_precision)
        if self.placement:
            self.placement.checked()

    @property
    def effective_precision(self) -> Precision:
        return "float32" if self.precision is None else self.precision

    def match_table(self, table: Table) -> Self:
        """Return a reader for clips that will be compared with those of `table`."""
        return self.replace(encoder=table.encoder or self.encoder, is_encoder_fixed=True)

    def list_components(self, source: Source) -> list[Table | Clips]:
        """Return the tables and the audio in `source`, in order, without decoding any audio."""
        return read_source(source, self.sample_rate, self.channel, frames=self.frames)

    def read(self, source: Source, subset: Subset | None = None) -> Table:
        """Return `source` as one table, which retains the `audio` of the rows that had any.

        With `target_count`, `subset` selects the clips of a split with numbered speakers.
        """
        table = concatenate(
            [self._to_table(component) for component in self.list_components(source)]
        )
        if self.target_count is None or subset is None:
            return table
        return select_numbered_subset(table, self.target_count, subset)

    def check_options_are_used(self, *inputs: Table | Clips | None) -> None:
        """Raise InputError for an option that had no effect on any of a call's `inputs`.

        An option for audio is accepted for a table whose encoder record confirms it.
        """
        components = [component for component in inputs if component is not None]
        source = components[0].source
        audio = [clip for component in components for clip in component.audio or () if clip]
        check_audio_options(audio, self.sample_rate, self.channel, source)
        if audio:
            return
        tables = [component for component in components if isinstance(component, Table)]
        records = [table.encoder for table in tables if table.encoder]
        hashed_records = [record for record in records if record.sha256]
        precisions = {record.precision or "float32" for record in records} or {"float32"}
        confirmations = {
            "encoder": bool(records) or isinstance(self.encoder, Mapping),
            "weights": bool(hashed_records),
            "layers": bool(records),
            "prepare": any(record.prepare is not None for record in records),
            "precision": self.is_for_training or self.precision in precisions,
            "placement": self.is_for_training,
        }
        for name, is_confirmed in confirmations.items():
            value = getattr(self, name)
            if value is not None and not is_confirmed:
                raise InputError(
                    f"{source}: holds embeddings, so {name}={value!r} has no effect; "
                    "omit it, or pass the audio"
                )
        if self.weights:
            # Creating the extractor checks `weights` against the recorded hash.
            self.create_extractor(source, hashed_records[0])

    def _resolve_encoder_record(self) -> EncoderRecord | None:
        """Return the record that `encoder` specifies, or None if it is a name, a path or unset."""
        if not self.encoder or isinstance(self.encoder, str | os.PathLike):
            return None
        if isinstance(self.encoder, Mapping):
            return EncoderRecord.of(self.encoder)
        from rpl_jax.encoders.encoder import load_encoder

        record = load_encoder(self.encoder).record
        return record.replace(prepare=self.prepare is not False, frames=self.frames or None)

    def _to_table(self, component: Table | Clips) -> Table:
        """Embed `component` if it is audio, and otherwise check it against the options."""
        record = self._resolve_encoder_record()
        if isinstance(component, Clips):
            extractor = self.create_extractor(component.source, record)
            return extractor.embed_clips(component, self.cache, self.skip_bad, self.report)
        table = component
        if table.encoder:
            table = self._apply_options(table, table.encoder)
        check_encoder(table, record)
        if self.frames and not table.frames:
            raise InputError(f"{table.source}: has no frames; make them with `rpl embed --frames`")
        return table

    def _apply_options(self, table: Table, record: EncoderRecord) -> Table:
        """Return the requested layers of `table`. Raise if `record` contradicts an option."""
        if isinstance(self.encoder, str | os.PathLike):
            name = os.fspath(self.encoder)
            if record.name not in (name, Path(name).name) and not _is_same_path(name, record.name):
                raise InputError(f"{table.source}: was made by {record.name}, not {name}")
        self._check_prepare(table.source, record)
        return table if self.layers is None else select_layers(table, tuple(self.layers))

    def _check_prepare(self, source: str, record: EncoderRecord) -> None:
        if None not in (self.prepare, record.prepare) and self.prepare != record.prepare:
            raise InputError(
                f"{source}: prepare={self.prepare} contradicts the encoder's record, which has "
                f"prepare={record.prepare}"
            )

    def create_extractor(self, source: str, record: EncoderRecord | None) -> "Extractor":
        """Return the extractor for the audio of `source`, from `record` or else the options."""
        from rpl_jax.encoders.extraction import Extractor

        if self.is_encoder_fixed and not self.encoder:
            raise InputError(
                f"{source}: is audio, but the model's embeddings do not record their "
                "encoder; pass embeddings from that same encoder, or enrol from audio"
            )
        default_encoder = DEFAULT_FRAME_ENCODER if self.frames else DEFAULT_ENCODER
        name = self.encoder or default_encoder
        layers = None if self.layers is None else tuple(self.layers)
        record = record or EncoderRecord(str(name), layers=layers)
        if layers is not None and layers != record.layers:
            raise InputError(
                f"{source}: layers={list(layers)} contradicts the encoder {record}; give the "
                "encoder's name, or pass the layers to load_encoder"
            )
        self._check_prepare(source, record)
        default_prepare = self.prepare is not False
        requested_record = record.replace(
            weights=self.weights or record.weights,
            prepare=default_prepare if record.prepare is None else record.prepare,
            frames=self.frames or record.frames,
        )
        precision = self.effective_precision
        extractor = Extractor(requested_record, self.frames, precision, self.placement)
        is_reduced = precision != "float32"
        if is_reduced and not self.is_for_training and not uses_precision(extractor.record):
            raise InputError(
                f"precision={self.precision!r} has no effect on {extractor.record.name}, which is "
                "not a built-in network; omit it"
            )
        return extractor


def check_no_embedding_options(options: Mapping[str, object], directory: PathLike) -> None:
    """Raise InputError for encoder `options`, since `directory` gets audio that is not embedded."""
    for name in "encoder", "weights", "layers", "prepare", "frames", "precision", "placement":
        default = getattr(Reader, name)
        if options.get(name, default) != default:
            raise InputError(f"{directory}: gets audio, so {name} has no effect; write a table")


def _is_same_path(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def as_table(
    source: Source,
    *,
    frames: bool = False,
    target_count: int | None = None,
    part: Subset | None = None,
    **options: Unpack[InputOptions],
) -> Table:
    """Convert `source` to a table, reading its embeddings and embedding its audio.

    Args:
        source: A `Table` or `Clips`, an array, a path, an audio file's bytes or an open file, a
            mapping from speaker to any of these, or a list of them, which is concatenated in order.
        encoder: The encoder for audio, as `load_encoder` accepts it. The default is `campplus`. It
            can also be a table's `encoder` record: audio is then embedded as that specifies, and a
            table from another encoder is rejected.
        weights: A local checkpoint. With a record, the new location of its weights.
        layers: The hidden states to use, of an encoder that has them or of a table of frames.
        prepare: Whether to normalize loudness and shorten long silences. The default is True.
        frames: Whether frame features are required. Each array is then one clip's frames.
        cache: Whether to use the feature cache. By default it is used only for files.
        sample_rate: The sample rate of arrays, which are then read as audio.
        channel: The only channel to use: `left`, `right`, `A`, `B` or an index from 0.
        skip_bad: Whether to omit audio that cannot be used, with a warning for each clip.
        precision: The precision of a built-in encoder's matrix products: `float32`, `tf32` or
            `bfloat16`.
        placement: The devices and threads that the encoder runs on.
        target_count: For a split with numbered speakers, the number of targets.
        part: With `target_count`, the subset to return: `targets` or `negatives` of a training
            directory, or `test` for a test directory, whose other speakers become
            `unknown-<number>`.

    Returns:
        A table with one row per clip.

    Raises:
        InputError: If `source` cannot be read, or an option contradicts it or has no effect.

    >>> as_table({"ann": [[1, 0], [1, 1]], "bo": [0, 1]}).speakers.tolist()
    ['ann', 'ann', 'bo']
    """
    if (target_count is None) != (part is None):
        raise InputError(f"{target_count=} and {part=}: neither has an effect without the other")
    reader = Reader(frames=frames, target_count=target_count, **options)
    table = reader.read(source, part)
    reader.check_options_are_used(table)
    return table.drop_audio()


def embed(source: Source, *, frames: bool = False, **options: Unpack[InputOptions]) -> Table:
    """Embed the audio in `source`.

    Args:
        source: Audio, in any form that `as_clips` accepts.
        frames: Whether to keep the frame features as well.
        **options: The options of `as_table`, such as `encoder` and `sample_rate`.

    Returns:
        A table with one row per clip.

    Raises:
        InputError: If `source` is not audio or cannot be read, or an option has no effect.
    """
    clips = as_clips(source, sample_rate=options.get("sample_rate"))
    return as_table(clips, frames=frames, **options)


def embed_augmented(
    source: Source,
    kinds: Sequence[str] = KINDS,
    *,
    copies: int = 1,
    seed: int = 0,
    frames: bool = False,
    **options: Unpack[InputOptions],
) -> Table:
    """Embed the copies that `synthesis.augment` makes of the audio in `source`.

    Args:
        source: Audio, in any form that `as_clips` accepts.
        kinds: The kinds of augmentation to apply.
        copies: The number of copies of each kind for each clip.
        seed: The seed of the random augmentation parameters.
        frames: Whether to keep the frame features as well.
        **options: The options of `as_table`, such as `encoder` and `sample_rate`.

    Returns:
        A table with one row per copy. `synthesis.copy_origins(table)` returns each row's original
        clip and kind.

    Raises:
        InputError: If `source` is not audio or cannot be read, or `kinds` has an unknown kind.
    """
    sample_rate = options.pop("sample_rate", None)
    channel = options.pop("channel", None)
    clips = as_clips(source, sample_rate=sample_rate, channel=channel)
    return as_table(augment(clips, kinds, copies=copies, seed=seed), frames=frames, **options)
