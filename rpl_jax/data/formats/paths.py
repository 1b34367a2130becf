"""Selection of the reader or the writer for a path, by its suffix."""

from pathlib import Path

import numpy as np

from rpl_jax.core.reading import check_memory, translate_read_errors
from rpl_jax.core.writing import PathLike, check_input, check_output, write_file_atomically
from rpl_jax.data.audio.clip import AudioFile
from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.directories import read_directory, read_unpacked_corpus
from rpl_jax.data.formats.json_manifests import read_json_manifest
from rpl_jax.data.formats.kaldi import list_ark_files, read_ark, read_scp, write_ark
from rpl_jax.data.formats.manifests import read_manifest
from rpl_jax.data.formats.npz import read_npz, write_npz
from rpl_jax.data.frames import build_table_from_arrays
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError

_KALDI_SUFFIXES = (".ark", ".scp")
TABLE_SUFFIXES = (".npz", *_KALDI_SUFFIXES)


def read_path(path: Path, *, frames: bool = False) -> Table | Clips:
    """Return the embeddings, or the audio, that the file or directory `path` holds or lists.

    If `frames` is true, per-clip arrays are read as frame features.
    """
    with translate_read_errors(path, "input"):
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
    if (path / "wav.scp").exists():
        path = path / "wav.scp"
    if path.is_dir():
        return _load_if_npy(read_directory(path), frames)
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return _load_if_npy(read_manifest(path), frames)
        case ".json" | ".jsonl" | ".gz":
            return _load_if_npy(read_json_manifest(path), frames)
        case ".npz":
            return read_npz(path)
        case ".npy":
            return _read_npy_table(path, frames)
        case ".ark":
            return read_ark(path, frames=frames)
        case ".scp":
            collection = read_scp(path, frames=frames)
            return _load_if_npy(collection, frames) if isinstance(collection, Clips) else collection
        case ".xlsx" | ".xls" | ".ods":
            raise InputError(f"{path}: is a workbook; save it as CSV UTF-8")
    return Clips([path], source=str(path))


def read_corpus_directory(directory: Path, *, frames: bool = False) -> Table | Clips:
    """Read `directory` like `read_path`, but always use the labels of a well-known corpus."""
    if not (directory / "wav.scp").exists():
        clips = read_unpacked_corpus(directory)
        if clips is not None:
            return _load_if_npy(clips, frames)
    return read_path(directory, frames=frames)


def check_table_output(path: PathLike, *, overwrite: bool = False, frames: bool = False) -> Path:
    """Validate and return `path` as `write_table` would, before the table is computed."""
    path = check_output(path, overwrite=overwrite, may_be_input=True)
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise InputError(f"{path}: a table's name must end in .npz, or in .ark or .scp for Kaldi")
    if frames and suffix != ".npz":
        raise InputError(f"{path}: frames are written only to .npz")
    if suffix in _KALDI_SUFFIXES:
        for file in list_ark_files(path):
            check_output(file, overwrite=overwrite, may_be_input=True)
    return path


def write_table(table: Table, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `table` as an .npz file or as Kaldi files.

    Args:
        table: The table to write.
        path: The output path. For NAME.ark or NAME.scp, the files NAME.ark, NAME.scp, NAME.utt2spk
            and NAME.encoder.json are written. Otherwise it must end in .npz.
        overwrite: Whether to replace existing files.

    Raises:
        InputError: If `path` has another suffix or cannot be written, if it exists and `overwrite`
            is false, or if Kaldi files are requested for a table with frames or duplicate ids.
    """
    path = check_table_output(path, overwrite=overwrite, frames=bool(table.frames))
    if path.suffix.lower() in _KALDI_SUFFIXES:
        write_ark(table, path, overwrite=overwrite)
        return
    with write_file_atomically(
        path, overwrite=overwrite, private=True, may_be_input=True
    ) as temporary_path:
        write_npz(table, temporary_path)


def _load_if_npy(clips: Clips, frames: bool) -> Table | Clips:
    """Load `clips` as a table if all of them are .npy files, or else return them unchanged."""
    paths = [clip.path for clip in clips.audio if isinstance(clip, AudioFile)]
    for path in paths:
        check_input(path)
    if any(path.suffix.lower() != ".npy" for path in paths):
        return clips
    arrays = ((str(path), _read_npy(path)) for path in paths)
    return build_table_from_arrays(arrays, frames=frames, source=clips.source, **clips.get_labels())


def _read_npy_table(path: Path, frames: bool) -> Table:
    """Read a single .npy file: the frames of one clip if `frames` is true, or else embeddings."""
    with translate_read_errors(path, "an .npy array"):
        check_memory(2 * path.stat().st_size, path)
    array = _read_npy(path)
    name = str(path)
    if frames:
        return build_table_from_arrays([(name, array)], frames=True, ids=[name], source=name)
    is_single_clip = array.ndim == 1 or (array.ndim > 1 and len(array) == 1)
    return Table(array, ids=[name] if is_single_clip else None, source=name)


def _read_npy(path: Path) -> np.ndarray:
    with translate_read_errors(path, "an .npy array"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)
