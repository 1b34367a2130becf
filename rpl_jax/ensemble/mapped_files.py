"""Reading the rows of a memory map from its file.

The kernel maps many pages around each row that is read through a map. For random rows, that takes
twice as long as reading the file, and the whole file ends up counting as the process's memory.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from jaxtyping import Int

from rpl_jax.errors import InputError

BLOCK_BYTES = 2**24


class MappedFile:
    """The file at `path`, in which the first row of `column` starts at byte `offset`."""

    def __init__(self, column: np.ndarray, path: str, offset: int) -> None:
        self._column = column
        self._path = path
        self._offset = offset
        self._row_bytes = column[:1].nbytes
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_rows(self, rows: Int[np.ndarray, " rows"]) -> np.ndarray:
        """Return `column[rows]`."""
        buffers = np.empty((len(rows), self._row_bytes), np.uint8)
        offsets = self._offset + rows.astype(np.int64) * self._column.strides[0]
        for buffer, offset in zip(buffers, offsets.tolist(), strict=True):
            if os.preadv(self._descriptor, [buffer], offset) != self._row_bytes:
                raise InputError(f"{self._path}: has become shorter than its memory map")
        return buffers.view(self._column.dtype).reshape(len(rows), *self._column.shape[1:])

    def iterate_blocks(self) -> Iterator[bytes]:
        """Yield the bytes from the start of the first row to the end of the last."""
        end = self._offset + (len(self._column) - 1) * self._column.strides[0] + self._row_bytes
        for offset in range(self._offset, end, BLOCK_BYTES):
            yield os.pread(self._descriptor, min(BLOCK_BYTES, end - offset), offset)


def open_mapped_file(column: np.ndarray) -> MappedFile | None:
    """Return the file that Linux lists as the content of `column`, or None if there is none.

    A copy-on-write map has none, nor has a map whose file was deleted or replaced.
    """
    if not column[:1].flags.c_contiguous or column.strides[0] <= 0:
        return None
    address = column.ctypes.data
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
            address_range, permissions, file_offset, _, _, *path = line.split(maxsplit=5)
            start, end = (int(bound, 16) for bound in address_range.split("-"))
            if start <= address < end and permissions.endswith("s") and path:
                return MappedFile(column, path[0], int(file_offset, 16) + address - start)
    return None
