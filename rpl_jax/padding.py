"""Functions that round sizes up, so that inputs of similar size share a compiled program."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike


def padded_size(size: int, *, step: int = 32) -> int:
    """Round `size` up to a multiple of `step`, or of a quarter octave if that is larger.

    A quarter octave is a quarter of the largest power of two that does not exceed `size`.

    Args:
        size: The number of elements before padding.
        step: The minimum granularity of the result.

    Returns:
        The number of elements after padding.

    >>> [padded_size(size) for size in (5, 55, 105, 330, 1000)]
    [32, 64, 128, 384, 1024]
    """
    quarter_octave = 2 ** int(size).bit_length() // 8
    granularity = max(step, quarter_octave)
    return math.ceil(int(size) / granularity) * granularity


def pad_to(array: ArrayLike, shape: Sequence[int]) -> np.ndarray:
    """Append zeros to `array` until its leading axes have the sizes in `shape`.

    Args:
        array: The array to pad.
        shape: The sizes of the leading axes, none smaller than that axis of `array`.

    Returns:
        The padded array. A NumPy array that needs no padding is returned without a copy.
    """
    array = np.asarray(array)
    if array.shape[: len(shape)] == tuple(shape):
        return array
    padded = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    padded[tuple(slice(size) for size in array.shape)] = array
    return padded


def pad_rows(array: ArrayLike) -> np.ndarray:
    """Append rows of zeros to `array`.

    Args:
        array: The array to pad along its first axis.

    Returns:
        An array with `padded_size(len(array))` rows.
    """
    return pad_to(array, [padded_size(np.shape(array)[0])])


def padded_mask(size: int) -> Bool[np.ndarray, " padded"]:
    """Return the mask that distinguishes `size` elements from their padding.

    Args:
        size: The number of elements before padding.

    Returns:
        An array of length `padded_size(size)` whose first `size` elements are True.
    """
    return np.arange(padded_size(size)) < size
