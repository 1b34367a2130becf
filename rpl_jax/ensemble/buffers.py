"""Host arrays that a CPU device reads without copying them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from rpl_jax.padding import padded_size

BUFFER_ALIGNMENT = 64


def allocate_aligned(row_count: int, template: np.ndarray) -> np.ndarray:
    """Return `row_count` rows of zeros with the row shape and the dtype of `template`."""
    shape = row_count, *template.shape[1:]
    byte_count = math.prod(shape) * template.itemsize
    buffer = np.zeros(byte_count + BUFFER_ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % BUFFER_ALIGNMENT
    return buffer[offset : offset + byte_count].view(template.dtype).reshape(shape)


def pad_aligned_rows(array: ArrayLike) -> np.ndarray:
    """Return `pad_rows(array)`, in an aligned buffer if `array` has to be copied."""
    array = np.asarray(array)
    row_count = padded_size(len(array))
    if row_count == len(array):
        return array
    padded = allocate_aligned(row_count, array)
    padded[: len(array)] = array
    return padded
