"""Kaldi's files: `wav.scp` with `utt2spk` and `segments`, and embeddings in ark and scp files.

Kaldi's readers run piped commands and trust the size that an entry declares, so this module locates
entries and validates their sizes itself. It uses Kaldi's library only to decompress matrices.
"""

import json
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rpl_jax.core.reading import read_text, resolve_listed_path, translate_read_errors
from rpl_jax.core.writing import write_file_atomically
from rpl_jax.data.audio.clip import AudioFile, parse_channel
from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.segments import build_segment, parse_time
from rpl_jax.data.frames import build_table_from_arrays
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError

_KeyedArrays = Iterator[tuple[str, np.ndarray]]


class _BinaryFormat(NamedTuple):
    """The encoding of an ark entry. `header` is the `struct` format that yields its shape."""

    header: str
    dtype: str
    extra_bytes_per_column: int = 0


_ARK_LOCATION = re.compile(r"(.+):(\d+)")
_BINARY_FORMATS = {
    "FV": _BinaryFormat("<xi", "<f4"),
    "DV": _BinaryFormat("<xi", "<f8"),
    "FM": _BinaryFormat("<xixi", "<f4"),
    "DM": _BinaryFormat("<xixi", "<f8"),
    "CM": _BinaryFormat("<8xii", "u1", extra_bytes_per_column=8),
    "CM2": _BinaryFormat("<8xii", "<u2"),
    "CM3": _BinaryFormat("<8xii", "u1"),
}


def read_scp(path: Path, *, frames: bool = False) -> Table | Clips:
    """Return the audio files, or the ark entries, that the scp file at `path` lists."""
    entries = _read_mapping(path)
    for key, value in entries.items():
        if value.startswith("|") or value.endswith("|"):
            raise InputError(f"{path}: {key} pipes a command, which is never run; list audio files")
    if entries and all(map(_ARK_LOCATION.fullmatch, entries.values())):
        return _build_table(_iterate_scp_arrays(entries, path), path, frames)
    with translate_read_errors(path, "a list of files"):
        audio = {key: AudioFile(resolve_listed_path(value, path)) for key, value in entries.items()}
    segments_path = path.with_name("segments")
    if path.name == "wav.scp" and segments_path.exists():
        audio = _read_segments(segments_path, audio)
    ids = list(audio)
    return Clips(list(audio.values()), _read_speakers(ids, path), ids=ids, source=str(path))


def read_ark(path: Path, *, frames: bool = False) -> Table:
    """Return the embeddings or the frames in the binary or text ark file at `path`."""
    return _build_table(_iterate_ark_arrays(path), path, frames)


def list_ark_files(path: Path) -> list[Path]:
    """Return the paths of the four files that `write_ark` writes for `path`."""
    return [path.with_suffix(suffix) for suffix in (".ark", ".scp", ".utt2spk", ".encoder.json")]


def write_ark(table: Table, path: Path, *, overwrite: bool = False) -> None:
    """Write `table` as NAME.ark, NAME.scp, NAME.utt2spk and NAME.encoder.json."""
    keys = [re.sub(r"\s", "_", clip_id) for clip_id in table.ids]
    if len(set(keys)) < len(keys) or not all(keys):
        raise InputError(f"{path}: Kaldi files need a different id for each clip; write .npz")
    with ExitStack() as stack:
        ark_path, scp_path, utt2spk_path, encoder_path = (
            stack.enter_context(
                write_file_atomically(file, overwrite=overwrite, private=True, may_be_input=True)
            )
            for file in list_ark_files(path)
        )
        final_ark_path = path.with_suffix(".ark").resolve()
        with ark_path.open("wb") as ark, scp_path.open("w", encoding="utf-8") as scp:
            for key, embedding in zip(keys, table.embeddings, strict=True):
                ark.write(f"{key} ".encode())
                scp.write(f"{key} {final_ark_path}:{ark.tell()}\n")
                ark.write(b"\0BFV " + struct.pack("<bi", 4, len(embedding)))
                ark.write(embedding.astype("<f4").tobytes())
        pairs = () if table.speakers is None else zip(keys, table.speakers, strict=True)
        utt2spk_path.write_text("".join(f"{key} {speaker}\n" for key, speaker in pairs), "utf-8")
        encoder_path.write_text(json.dumps(table.encoder, default=dict), "utf-8")


def _build_table(keyed_arrays: _KeyedArrays, path: Path, frames: bool) -> Table:
    """Build a table from `keyed_arrays`, with the speakers and the encoder stored beside `path`."""
    ids = []

    def iterate_named_arrays() -> Iterator[tuple[str, np.ndarray]]:
        for key, array in keyed_arrays:
            ids.append(key)
            yield f"{path}: {key}", array

    # `ids` is read only after the iterator has filled it.
    table = build_table_from_arrays(
        iterate_named_arrays(), frames=frames, ids=ids, source=str(path)
    )
    encoder_path = path.with_suffix(".encoder.json")
    if encoder_path.exists():
        with translate_read_errors(encoder_path, "an encoder record"):
            table = table.replace(encoder=json.loads(encoder_path.read_bytes()))
    return table.replace(speakers=_read_speakers(ids, path))


def _iterate_ark_arrays(path: Path) -> _KeyedArrays:
    with translate_read_errors(path, "a Kaldi ark"), path.open("rb") as file:
        while key := _read_token(file):
            yield key, _read_array(file, key)


def _iterate_scp_arrays(entries: dict[str, str], scp_path: Path) -> _KeyedArrays:
    """Yield the array at each `FILE:OFFSET` of `entries`, opening a file once per run of keys."""
    locations = {key: value.rsplit(":", 1) for key, value in entries.items()}
    for ark_name, keys in groupby(locations, key=lambda key: locations[key][0]):
        ark_path = resolve_listed_path(ark_name, scp_path)
        with translate_read_errors(ark_path, "a Kaldi ark"), ark_path.open("rb") as file:
            for key in keys:
                _, offset = locations[key]
                file.seek(int(offset))
                yield key, _read_array(file, key)


def _read_array(file: BinaryIO, key: str) -> np.ndarray:
    start = file.tell()
    prefix = file.read(8)
    file.seek(start)
    if prefix.startswith(b"\0B"):
        return _read_binary_array(file, key)
    if not prefix.lstrip().startswith(b"["):
        raise ValueError(f"{key[:60]!r} is not a vector or matrix (pickles are never loaded)")
    lines = [file.readline()]
    while b"]" not in lines[-1]:
        if not lines[-1]:
            raise ValueError(f"it is truncated in the entry {key[:60]!r}")
        lines.append(file.readline())
    return np.loadtxt([line.decode().strip("[] \r\n") for line in lines], np.float32)


def _read_binary_array(file: BinaryIO, key: str) -> np.ndarray:
    start = file.tell()
    format_name = _read_token(file).removeprefix("\0B")
    if format_name not in _BINARY_FORMATS:
        raise ValueError(f"{key[:60]!r} is not a vector or matrix of real numbers")
    header, dtype, extra_bytes_per_column = _BINARY_FORMATS[format_name]

    def read_bytes(size: int) -> bytes:
        if size > os.fstat(file.fileno()).st_size - file.tell():
            raise ValueError(f"it is truncated in the entry {key[:60]!r}")
        return file.read(size)

    shape = struct.unpack(header, read_bytes(struct.calcsize(header)))
    if min(shape) <= 0:
        raise ValueError(f"the entry {key[:60]!r} has the invalid shape {shape}")
    value_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    data = read_bytes(value_bytes + extra_bytes_per_column * shape[-1])
    if not format_name.startswith("CM"):
        return np.frombuffer(data, dtype).reshape(shape)
    from kaldi_native_io import FloatMatrix

    return FloatMatrix.read(f"{Path(file.name).absolute()}:{start}").numpy().copy()


def _read_token(file: BinaryIO) -> str:
    """Read `file` up to and including the next space, and return the text before it."""
    token = bytearray()
    byte = file.read(1)
    while byte not in (b" ", b""):
        token += byte
        byte = file.read(1)
    return token.decode().strip()


def _read_segments(path: Path, recordings: dict[str, AudioFile]) -> dict[str, AudioFile]:
    """Return the segments of `recordings` that the `segments` file at `path` lists, by key."""
    segments = {}
    for key, value in _read_mapping(path).items():
        recording_id, *fields = value.split()
        location = f"{path}: {key}"
        if recording_id not in recordings or len(fields) not in (2, 3):
            raise InputError(f"{location} needs a recording from wav.scp, a start and an end")
        start = parse_time(fields[0], location)
        end = parse_time(fields[1], location)
        if end == -1:
            end = math.inf
        channel = parse_channel(fields[2], location) if len(fields) == 3 else None
        segments[key] = build_segment(recordings[recording_id].path, start, end, channel, location)
    return segments


def _read_speakers(ids: list[str], path: Path) -> list[str] | None:
    """Return the speakers of `ids` from the utt2spk file beside `path`, if there is one."""
    candidates = (path.with_suffix(".utt2spk"), path.with_name("utt2spk"))
    utt2spk_path = next(filter(Path.exists, candidates), None)
    speakers = _read_mapping(utt2spk_path) if utt2spk_path else {}
    if not speakers:
        return None
    for key in ids:
        if key not in speakers:
            raise InputError(f"{utt2spk_path}: has no speaker for {key}")
    return [speakers[key] for key in ids]


def _read_mapping(path: Path) -> dict[str, str]:
    """Parse the `KEY VALUE` lines of the file at `path`."""
    mapping: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        match line.strip().split(maxsplit=1):
            case [key, _] if key in mapping:
                raise InputError(f"{path}: line {line_number} lists {key} a second time")
            case [key, value]:
                mapping[key] = value
            case [key]:
                raise InputError(f"{path}: line {line_number} has no value after {key[:60]!r}")
    return mapping
