"""Tables as .npz files. Frames are stored uncompressed, so that they can be memory-mapped."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from rpl_jax.core.reading import check_memory, translate_read_errors
from rpl_jax.data.frames import pool_frames, split_frames
from rpl_jax.data.table import COLUMNS, Table
from rpl_jax.errors import InputError


def read_npz(path: Path) -> Table:
    """Return the table in the file at `path`. Keys that a table does not have are not read."""
    with translate_read_errors(path, "an .npz table"), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if "embeddings" not in members and "frames" not in members:
            raise InputError(f"{path}: has no `embeddings`, only {', '.join(members) or 'nothing'}")

        def load_array(name: str) -> np.ndarray:
            check_memory(2 * members[name].file_size, path)  # `Table` copies the array.
            with (
                translate_read_errors(f"{path}: `{name}`", "an array"),
                archive.open(members[name]) as member,
            ):
                return npy.read_array(member, allow_pickle=False)

        arguments: dict[str, Any] = {name: load_array(name) for name in COLUMNS if name in members}
        if "encoder" in members:
            arguments["encoder"] = _parse_encoder_record(load_array("encoder"))
        if "frame_counts" in members or "embeddings" not in members:
            is_uncompressed = members["frames"].compress_type == zipfile.ZIP_STORED
            frames = _map_member(path, "frames.npy") if is_uncompressed else load_array("frames")
            frame_counts = load_array("frame_counts") if "frame_counts" in members else None
            arguments["frames"] = _split_stored_frames(frames, frame_counts, path)
        if "embeddings" not in arguments:
            arguments["embeddings"] = [pool_frames(clip) for clip in arguments["frames"]]
        return Table(**arguments, source=str(path))


def write_npz(table: Table, path: Path, **extra_arrays: np.ndarray) -> None:
    """Write `table` and `extra_arrays` to `path`, streaming the frames one clip at a time."""
    arrays = table.columns()
    arrays.update(extra_arrays)
    if table.encoder:
        arrays["encoder"] = np.array(json.dumps(dict(table.encoder)))
    if table.frames:
        arrays["frame_counts"] = np.array([len(clip_frames) for clip_frames in table.frames])
    with path.open("wb") as file:
        np.savez(file, **arrays)
    if table.frames:
        shape = (int(arrays["frame_counts"].sum()), *table.frames[0].shape[1:])
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        with (
            zipfile.ZipFile(path, "a") as archive,
            archive.open("frames.npy", "w", force_zip64=True) as member,
        ):
            npy.write_array_header_1_0(member, header)
            for clip_frames in table.frames:
                member.write(np.ascontiguousarray(clip_frames, "<f4").data)


def _parse_encoder_record(stored: np.ndarray) -> dict[str, object]:
    """Parse a JSON record, or a plain name that another tool stored under the same key."""
    text = " ".join(stored.astype(str).reshape(-1))
    return json.loads(text) if text.startswith("{") else {"name": text}


def _map_member(path: Path, name: str) -> np.ndarray:
    """Memory-map the uncompressed member `name` of the archive at `path`."""
    # Opening a member positions the underlying file at the member's first byte.
    with path.open("rb") as file, zipfile.ZipFile(file) as archive, archive.open(name):
        npy.read_magic(file)
        shape, is_fortran_order, dtype = npy.read_array_header_1_0(file)
        if dtype.hasobject:
            # `translate_read_errors` recognizes this text, and explains it.
            raise ValueError("Python objects")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran_order else "C")


def _split_stored_frames(
    frames: np.ndarray, frame_counts: np.ndarray | None, path: Path
) -> list[np.ndarray]:
    """Split `frames` that are concatenated, or stacked as (clips, time, ...) and maybe padded."""
    clips = None
    if frame_counts is None:
        if frames.ndim > 2:
            clips = list(frames)
    elif frame_counts.sum() == len(frames) and frame_counts.min() > 0:
        clips = split_frames(frames, frame_counts)
    elif frames.ndim > 2 and len(frame_counts) == len(frames) and frame_counts.min() > 0:
        clips = [clip[:count] for clip, count in zip(frames, frame_counts, strict=True)]
    if clips is None:
        raise InputError(f"{path}: `frames` of shape {frames.shape} need matching `frame_counts`")
    return [clip.reshape(len(clip), math.prod(clip.shape[1:-1]), -1) for clip in clips]
