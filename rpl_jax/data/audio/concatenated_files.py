"""Splitting of bytewise concatenated audio files, of which a decoder would read only the first."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from rpl_jax.data.audio.decoders import open_bytes

# The signatures of the formats that have a header. MP3 and AAC are plain sequences of frames.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"FORM....AIF[FC]",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02\0{8}",
        rb"\x1a\x45\xdf\xa3.{1,40}\x42\x82.{1,8}(?:webm|matroska)",
        rb"\0\0\0.ftyp",
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # WMA
        rb"#!AMR(?:-WB)?\n",
    )
]
_CHUNK_BYTES = 1 << 22
_MAX_SIGNATURE_BYTES = 64
# Signatures that are closer together than this start the tracks of a single Ogg file.
_MIN_FILE_BYTES = 128


def find_file_offsets(source: Path | bytes) -> list[int]:
    """Return the byte offsets in `source` at which a file of the first file's format starts."""
    matches: set[int] = set()
    with open_bytes(source) as file:
        header = file.read(_MAX_SIGNATURE_BYTES)
        signature = next((pattern for pattern in _SIGNATURES if pattern.match(header)), None)
        if signature is None:
            return [0]
        chunk_offset = 0
        while file.seek(chunk_offset) == chunk_offset:
            chunk = file.read(_CHUNK_BYTES)
            if not chunk:
                break
            matches.update(chunk_offset + match.start() for match in signature.finditer(chunk))
            # Chunks overlap, so that a signature on a boundary is not missed.
            chunk_offset += _CHUNK_BYTES - _MAX_SIGNATURE_BYTES
    return [0] + [
        offset
        for previous_offset, offset in pairwise(sorted(matches))
        if offset - previous_offset >= _MIN_FILE_BYTES
    ]


def split_concatenated_files(source: Path | bytes, offsets: list[int]) -> Iterator[Path | bytes]:
    """Yield the files that start at `offsets` in `source`, or `source` itself if it is one file."""
    if len(offsets) == 1:
        yield source
        return
    with open_bytes(source) as file:
        for start, stop in pairwise(offsets):
            yield file.read(stop - start)
        yield file.read()
