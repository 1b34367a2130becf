"""Directories with the layout `<speaker>/<clip>` or `<speaker>/<session>/.../<clip>`."""

import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rpl_jax.core.reading import translate_read_errors
from rpl_jax.data.audio.decoders import AUDIO_SUFFIXES, open_stream
from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.corpora import ClipLabels, apply_corpus_labels, parse_corpus_labels
from rpl_jax.errors import InputError, warn

_CLIP_SUFFIXES = AUDIO_SUFFIXES | {".npy"}
_SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "$RECYCLE.BIN",
    "System Volume Information",
    "@eaDir",
    "lost+found",
}


def is_visible(entry: Path | os.DirEntry[str]) -> bool:
    """Return whether `entry` is neither hidden nor a directory of the operating system."""
    return not entry.name.startswith(".") and entry.name not in _SYSTEM_DIRECTORIES


def read_directory(directory: Path) -> Clips:
    """Return the audio files below `directory`, or its .npy files if it has no audio.

    The ids are the paths relative to `directory`.
    """
    visible_files = list(_walk_visible_files(directory))
    candidates = [path for path in visible_files if _is_npy(path) or _is_audio(path)]
    files = _prefer_audio_files(candidates)
    if not files:
        raise InputError(f"{directory}: holds no audio or .npy files")
    _warn_of_skipped_subdirectories(directory, files, visible_files)
    if len(files) < len(candidates):
        npy_count = len(candidates) - len(files)
        warn(f"{directory}: holds audio, so its {npy_count} .npy files are not read")
    # macOS stores accented names decomposed. NFC restores the form in which they were typed.
    ids = [unicodedata.normalize("NFC", path.relative_to(directory).as_posix()) for path in files]
    parent_names = [clip_id.split("/")[:-1] for clip_id in ids]
    if any(parent_names) and not all(parent_names):
        top_level_file = files[parent_names.index([])]
        warn(f"{top_level_file}: is in no speaker's directory, so {directory} is unlabelled")
    speakers = [names[0] for names in parent_names] if all(parent_names) else None
    sessions = ["/".join(names[1:]) for names in parent_names]
    clips = Clips(files, speakers, sessions if any(sessions) else None, ids, source=str(directory))
    # In an unpacked corpus, a top-level directory such as `dev-clean` holds many speakers.
    corpus_clips = apply_corpus_labels(clips)
    if speakers and corpus_clips is not clips:
        speaker_pairs = set(zip(speakers, corpus_clips.require_speakers(), strict=True))
        if len(speaker_pairs) > len(set(speakers)):
            return corpus_clips
    return clips


def read_unpacked_corpus(directory: Path) -> Clips | None:
    """Return the distinct clips of the well-known corpus in `directory`, with its labels.

    The result is None unless at least 95% of the files match the layout of one corpus.
    """
    files = _prefer_audio_files(
        [path for path in _walk_visible_files(directory) if path.suffix.lower() in _CLIP_SUFFIXES]
    )
    paths = [file.as_posix() for file in files]
    labels = parse_corpus_labels(paths, max_unmatched=len(files) // 20)
    if not labels:
        return None
    # Unmatched files in a directory per speaker are the user's additions, and must be kept.
    if None in labels and _has_directory_per_speaker(directory, files, labels):
        return None
    first_files: dict[ClipLabels, Path] = {}
    for file, clip_labels in zip(files, labels, strict=True):
        if clip_labels is not None:
            first_files.setdefault(clip_labels, file)
    skipped_files = sorted(set(files) - set(first_files.values()))
    if skipped_files:
        suffix = f", as are {len(skipped_files) - 1} more" if len(skipped_files) > 1 else ""
        warn(f"{skipped_files[0]}: is a duplicate or not in the corpus, so it is left out{suffix}")
    sorted_labels = sorted(first_files, key=first_files.__getitem__)
    speakers, sessions, ids = zip(*sorted_labels, strict=True)
    sorted_files = [first_files[clip_labels] for clip_labels in sorted_labels]
    return Clips(sorted_files, speakers, sessions, ids, source=str(directory))


def _walk_visible_files(
    directory: Path, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the visible files below `directory`, sorted. Links are followed, except in a cycle."""
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    with translate_read_errors(directory, "a directory"), os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in filter(is_visible, entries):
        if entry.is_dir():
            yield from _walk_visible_files(Path(entry), ancestors | {real_path})
        else:
            yield Path(entry)


def _has_directory_per_speaker(
    directory: Path, files: list[Path], labels: list[ClipLabels | None]
) -> bool:
    """Return whether all `files` are in subdirectories of `directory` that hold one speaker each.

    All unmatched files count as one speaker.
    """
    speakers_by_subdirectory: dict[str, set[str | None]] = {}
    for file, clip_labels in zip(files, labels, strict=True):
        subdirectory = _get_subdirectory_name(directory, file)
        if subdirectory is None:
            return False
        speaker = clip_labels.speaker if clip_labels else None
        speakers_by_subdirectory.setdefault(subdirectory, set()).add(speaker)
    return all(len(speakers) == 1 for speakers in speakers_by_subdirectory.values())


def _get_subdirectory_name(directory: Path, file: Path) -> str | None:
    """Return the name of the child of `directory` that contains `file`, or None if it is `file`."""
    components = file.parts[len(directory.parts) :]
    return components[0] if len(components) > 1 else None


def _prefer_audio_files(files: list[Path]) -> list[Path]:
    """Return `files` without the .npy files, unless there are no others."""
    return [path for path in files if not _is_npy(path)] or files


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _is_audio(path: Path) -> bool:
    """Test the extension of `path`, or its content if it has no extension, like `call 10.30`."""
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return True
    if re.fullmatch(r"\.[A-Za-z][\w~]{0,9}", path.suffix) or not path.is_file():
        return False
    with suppress(InputError), translate_read_errors(path, "audio"), open_stream(path):
        return True
    return False


def _warn_of_skipped_subdirectories(
    directory: Path, clip_files: list[Path], visible_files: list[Path]
) -> None:
    """Warn of each child of `directory` without clips, unless it has only documents and images."""
    handled_names = {_get_subdirectory_name(directory, path) for path in clip_files}
    for path in visible_files:
        name = _get_subdirectory_name(directory, path)
        if name is None or name in handled_names:
            continue
        mime_type = mimetypes.guess_type(path.name)[0] or ""
        if not re.match(r"text/|image/|.*(json|pdf|document)", mime_type):
            handled_names.add(name)
            warn(f"{directory / name}: is left out, because {path.name} is not recognized as audio")
