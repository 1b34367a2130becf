"""Preparation of a task from a corpus: drawing splits, cropping, degrading and embedding."""

from collections.abc import Iterable, Set
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rpl_jax.core.writing import (
    PathLike,
    protect_inputs,
    write_directory_atomically,
    write_file_atomically,
)
from rpl_jax.data.clips import Clips
from rpl_jax.data.concatenation import concatenate, join_clips
from rpl_jax.data.formats.npz import write_npz
from rpl_jax.data.formats.numbered import split_numbered
from rpl_jax.data.formats.paths import check_table_output
from rpl_jax.data.formats.wav_directory import check_output_directory, write_clips
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError, warn
from rpl_jax.research.corpus import DEMO_TABLE, load_corpus, resolve_corpus_path
from rpl_jax.research.splits import (
    ENROL,
    NEGATIVE,
    TEST,
    UNUSED,
    VALIDATION,
    Protocol,
    Roles,
    Split,
    build_splits,
    check_roles,
    index_audio,
    read_roles,
)
from rpl_jax.synthesis.conditions import crop, degrade
from rpl_jax.system.reader import Reader, check_no_embedding_options

ROLE_BY_DIRECTORY = {"enroll": ENROL, "negatives": NEGATIVE, "test": TEST, "validation": VALIDATION}
_NEGATIVE_SETTINGS = {"negative_speakers", "negative_clips"}


class _AssignedClips[ClipsT: Table | Clips](NamedTuple):
    """The clips of one corpus, and their roles in each split."""

    clips: ClipsT
    roles: Roles

    def drop_unused(self) -> "_AssignedClips[ClipsT]":
        """Return only the clips that have a role in some split."""
        is_used = self.roles.any(axis=0)
        return _AssignedClips(cast(ClipsT, self.clips[is_used]), self.roles[:, is_used])


def as_splits(source: Source, negatives: Source | None = None, **options: Any) -> list[Split]:
    """Draw splits of a labelled corpus, or read those of an .npz table that has `roles`.

    Args:
        source: Audio or embeddings, as for `read_corpus`. Only the drawn clips are embedded.
        negatives: A separate corpus of negatives, in place of those from `source`. Every split has
            all of its clips, unless `negative_speakers` or `negative_clips` is set.
        **options: The fields of `Protocol`, and the options of `as_table`.

    Returns:
        The splits.

    Raises:
        InputError: If `source` cannot satisfy the protocol, or shares a speaker with `negatives`.

    >>> [len(split.targets) for split in as_splits("demo", splits=2)]
    [30, 30]
    """
    corpora, reader = _draw_roles(source, negatives, options)
    corpus, *negative_corpora = _embed_corpora(corpora, reader)
    cache = options.get("cache")
    splits = [split.replace(cache=cache) for split in build_splits(corpus.clips, corpus.roles)]
    for table, roles in negative_corpora:
        splits = [
            split.replace(negatives=table if is_used.all() else table[is_used])
            for split, is_used in zip(splits, roles != UNUSED, strict=True)
        ]
    return splits


def demo_splits() -> list[Split]:
    """Return the splits of real speakers that `rpl demo` uses, which come with the package.

    The clips are CAM++ embeddings of 2 s of LibriSpeech dev-other (Panayotov, Chen, Povey and
    Khudanpur; CC BY 4.0). Half of the test clips and of the negatives have a telephone channel.

    Returns:
        Ten splits.

    >>> targets, negatives, test = demo_splits()[0]
    >>> len(targets), len(set(targets.speakers))
    (30, 5)
    """
    return as_splits(DEMO_TABLE)


@protect_inputs()
def prepare_task(
    source: Source,
    path: PathLike,
    negatives: Source | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Table | Clips:
    """Write the splits that `as_splits` draws.

    Args:
        source: The corpus, as for `as_splits`.
        path: If it ends in .npz, the table to write, with `roles`. Otherwise a new directory, which
            gets the audio of one split in `enroll`, `negatives`, `test` and any `validation`.
        negatives: A separate corpus of negatives, as for `as_splits`.
        overwrite: Whether to replace an existing .npz table.
        **options: The options of `as_splits`. `cache` is off by default, because with it an
            embedding's last bits depend on the other clips in its batch.

    Returns:
        The clips that the splits use: a `Table` for an .npz table, or `Clips` for a directory.

    Raises:
        InputError: If `path` cannot be written, or for the same causes as `as_splits`.
    """
    if Path(path).suffix.lower() != ".npz":
        return _write_audio(source, Path(path), negatives, options)
    check_table_output(path, overwrite=overwrite)
    options = options | {"cache": bool(options.get("cache"))}
    corpora, reader = _draw_roles(source, negatives, options)
    embedded = _embed_corpora([corpus.drop_unused() for corpus in corpora], reader)
    table = concatenate([corpus.clips for corpus in embedded]).drop_audio()
    roles = np.hstack([corpus.roles for corpus in embedded])
    check_roles(roles[:1], table.source)
    with write_file_atomically(
        path, overwrite=overwrite, private=True, may_be_input=True
    ) as temporary_path:
        write_npz(table, temporary_path, roles=roles)
    return table


def published_splits(
    folders: Iterable[tuple[Source, Source]], *, targets: int = 5, **options: Any
) -> list[Split]:
    """Read splits with numbered speakers, in the layout that the SpeakerRPL authors publish.

    Args:
        folders: A pair of directories, (training, test), for each split.
        targets: The number of targets. The training speakers with higher numbers are negatives.
        **options: The options of `as_table`.

    Returns:
        A split for each pair in `folders`.

    Raises:
        InputError: If a directory cannot be read, or its speakers are not numbered.
    """
    reader = Reader(target_count=targets, **options)
    splits = []
    for training_source, test_source in folders:
        training = reader.read(training_source)
        test = reader.read(test_source, "test")
        reader.check_options_are_used(training, test)
        enrolled, negatives = split_numbered(training, targets)
        split = Split(enrolled, negatives, test.drop_audio(), cache=reader.cache)
        splits.append(split.replace(audio_by_id=index_audio(test)))
    return splits


def _write_audio(
    source: Source, output_directory: Path, negatives: Source | None, options: dict[str, Any]
) -> Clips:
    """Write the audio of one split to `output_directory`, and return its clips."""
    check_output_directory(output_directory)
    if options.get("splits", 1) != 1:
        raise InputError(
            f"{output_directory}: a directory holds one split, not splits={options['splits']}; "
            "write several to a TASK.npz"
        )
    if not options.get("skip_bad"):  # That option embeds the clips to find the bad ones.
        check_no_embedding_options(options, output_directory)
    corpora, _ = _draw_roles(source, negatives, options | {"splits": 1}, as_audio=True)
    corpora = [corpus.drop_unused() for corpus in corpora]
    clips = join_clips([cast(Clips, corpus.clips) for corpus in corpora])
    (split_roles,) = np.hstack([corpus.roles for corpus in corpora])
    with write_directory_atomically(output_directory) as temporary_directory:
        for name, role in ROLE_BY_DIRECTORY.items():
            if role in split_roles:
                write_clips(clips[split_roles == role], temporary_directory / name)
    return clips


def _draw_roles(
    source: Source, negatives: Source | None, options: dict[str, Any], *, as_audio: bool = False
) -> tuple[list[_AssignedClips[Table | Clips]], Reader]:
    """Return `source` and any `negatives` with their roles, and the reader to embed them with."""
    setting_names = options.keys() & {field.name for field in fields(Protocol)}
    protocol = Protocol(**{name: options[name] for name in setting_names})
    reader = Reader(**{name: value for name, value in options.items() if name not in setting_names})

    corpus = load_corpus(source, reader)
    negative_corpus = None if negatives is None else load_corpus(negatives, reader)
    reader.check_options_are_used(corpus, negative_corpus)

    keep_audio = as_audio or bool(protocol.degrade)
    if keep_audio or protocol.crop is not None:
        _require_audio(corpus)
    corpus = _preprocess_corpus(corpus, protocol, reader, keep_audio=keep_audio)
    if negative_corpus is None:
        corpora = [_AssignedClips(corpus, _resolve_roles(corpus, source, protocol, setting_names))]
    else:
        corpus_protocol = protocol.replace(negative_speakers=0)
        roles = _resolve_roles(corpus, source, corpus_protocol, setting_names - _NEGATIVE_SETTINGS)
        roles[roles == NEGATIVE] = UNUSED
        corpora = [_AssignedClips(corpus, roles)]

        if as_audio or protocol.degrade_negatives > 0:
            _require_audio(negative_corpus)
        negative_corpus = _preprocess_corpus(
            negative_corpus, protocol, reader, keep_audio=keep_audio
        )
        _check_disjoint_corpora(corpus, negative_corpus)
        negative_roles: Roles = np.full((len(roles), len(negative_corpus)), NEGATIVE, np.int8)
        if setting_names & _NEGATIVE_SETTINGS:
            negative_roles = protocol.replace(splits=len(roles)).negative_roles(negative_corpus)
        if negative_roles.any():
            corpora.append(_AssignedClips(negative_corpus, negative_roles))
    corpora = [_add_degraded_copies(assigned, protocol) for assigned in corpora]
    return corpora, reader.replace(skip_bad=False)


def _require_audio(corpus: Table | Clips) -> None:
    if isinstance(corpus, Table):
        raise InputError(f"{corpus.source}: holds embeddings, but audio is needed here")


def _check_disjoint_corpora(corpus: Table | Clips, negatives: Table | Clips) -> None:
    shared_speakers = np.intersect1d(negatives.require_speakers(), corpus.require_speakers())
    if len(shared_speakers) > 0:
        raise InputError(
            f"{negatives.source}: speaker {str(shared_speakers[0])!r} is also in {corpus.source}"
        )


def _preprocess_corpus(
    corpus: Table | Clips, protocol: Protocol, reader: Reader, *, keep_audio: bool
) -> Table | Clips:
    """Crop the audio of `corpus` and, with `reader.skip_bad`, drop clips that fail to embed."""
    if isinstance(corpus, Table):
        return corpus
    if protocol.crop is not None:
        corpus = crop(corpus, protocol.crop, seed=protocol.seed)
    if not reader.skip_bad:
        return corpus
    table = reader.read(corpus)
    if not keep_audio:
        return table
    usable_audio = [audio for audio in table.audio or () if audio is not None]
    return Clips(usable_audio, **table.get_labels(), source=table.source)


def _resolve_roles(
    corpus: Table | Clips, source: Source, protocol: Protocol, setting_names: Set[str]
) -> Roles:
    """Return the roles stored in `source`, or draw them if `setting_names` requires new ones."""
    path = resolve_corpus_path(source)
    stored_roles = None
    if path is not None and path.suffix.lower() == ".npz" and path.is_file():
        stored_roles = read_roles(path, len(corpus))
    if stored_roles is None:
        return protocol.roles(corpus)
    conflicting_names = setting_names - {"splits", "validation"}
    if conflicting_names:
        warn(
            f"{path}: {min(conflicting_names)} is set, so splits are drawn anew and its `roles` "
            "not used"
        )
        return protocol.roles(corpus)
    split_count = protocol.splits if "splits" in setting_names else len(stored_roles)
    if split_count > len(stored_roles):
        raise InputError(f"{path}: has {len(stored_roles)} splits, fewer than splits={split_count}")
    return protocol.with_validation(corpus, stored_roles[:split_count])


def _add_degraded_copies(
    corpus: _AssignedClips[Table | Clips], protocol: Protocol
) -> _AssignedClips[Table | Clips]:
    """Append a copy of each clip, `<id>#<kind>`, which has the roles in which it is degraded."""
    is_degraded = protocol.is_degraded(corpus.clips, corpus.roles)
    if not is_degraded.any():
        return corpus
    clips = cast(Clips, corpus.clips)
    copies = degrade(clips, protocol.degrade, seed=protocol.seed)
    copies = copies.replace(ids=np.strings.add(clips.ids, f"#{protocol.degrade}"))
    roles = np.hstack([corpus.roles * ~is_degraded, corpus.roles * is_degraded])
    return _AssignedClips(join_clips([clips, copies]), roles)


def _embed_corpora(
    corpora: list[_AssignedClips[Table | Clips]], reader: Reader
) -> list[_AssignedClips[Table]]:
    """Embed the used audio in `corpora`, by default with the encoder of a table among them."""
    tables = [corpus.clips for corpus in corpora if isinstance(corpus.clips, Table)]
    table_encoder = tables[0].encoder if tables else None
    reader = reader.replace(encoder=reader.encoder or table_encoder)
    embedded = []
    for corpus in corpora:
        clips, roles = corpus.drop_unused() if isinstance(corpus.clips, Clips) else corpus
        embedded.append(_AssignedClips(reader.read(clips), roles))
    return embedded
