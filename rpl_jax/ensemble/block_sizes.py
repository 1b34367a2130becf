"""The few block sizes that an ensemble is compiled for, and the division of a call into blocks."""

import math
from functools import lru_cache
from typing import NamedTuple

from rpl_jax.core.backend import Backend

# The block sizes of a large ensemble on a CPU, where the time is proportional to the padded rows.
FINE_BLOCK_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 256)
# The ratio between the block sizes of a small ensemble, which runs faster than it compiles.
COARSE_BLOCK_SIZE_RATIO = 16
# An accelerator takes about as long for this many rows as for two.
MIN_ACCELERATOR_BLOCK_SIZE = 64
# Reading the parameters from memory takes about as long as applying them to this many rows.
PARAMETER_READ_ROWS = 16
# The least work, in parameter bytes times rows, that justifies waking a thread.
MIN_THREAD_WORK = 2**26
# With fewer blocks than this for each thread, the threads also divide the seeds.
MIN_CALLS_PER_THREAD = 8


class Division(NamedTuple):
    """The calls that compute a result, with one for each block of rows and each group of seeds.

    Attributes:
        block_size: The number of rows that each device takes in a call.
        group_count: The number of groups of seeds.
    """

    block_size: int
    group_count: int = 1


def choose_block_size(row_count: int, row_bytes: int, backend: Backend) -> int:
    """Return the smallest of a few powers of two that holds `row_count` rows, or the largest."""
    block_size = _get_max_block_size(row_bytes, backend)
    if row_count == 1:
        return 1
    if backend.prefers_loops:
        while block_size >= COARSE_BLOCK_SIZE_RATIO * row_count:
            block_size //= COARSE_BLOCK_SIZE_RATIO
        return block_size
    return min(block_size, max(MIN_ACCELERATOR_BLOCK_SIZE, 2 ** (row_count - 1).bit_length()))


@lru_cache(maxsize=1024)
def divide_among_threads(
    row_count: int,
    row_bytes: int,
    backend: Backend,
    *,
    seed_count: int,
    param_bytes: int,
    thread_count: int,
) -> Division:
    """Return the division, with one of `FINE_BLOCK_SIZES`, that a CPU finishes soonest.

    Args:
        row_count: The number of rows for each device.
        row_bytes: The size of a row.
        backend: The backend of the devices.
        seed_count: The maximum number of groups of seeds.
        param_bytes: The size of the parameters that each row passes through.
        thread_count: The maximum number of concurrent calls.
    """
    work = param_bytes * (row_count + PARAMETER_READ_ROWS)
    thread_count = max(1, min(thread_count, work // MIN_THREAD_WORK))

    def create_division(block_size: int) -> Division:
        block_count = math.ceil(row_count / block_size)
        useful_group_count = math.ceil(MIN_CALLS_PER_THREAD * thread_count / block_count)
        return Division(block_size, min(seed_count, thread_count, useful_group_count))

    def estimate_time(division: Division) -> float:
        block_size, group_count = division
        round_count = math.ceil(math.ceil(row_count / block_size) * group_count / thread_count)
        return round_count * (block_size + PARAMETER_READ_ROWS) / group_count

    max_size = _get_max_block_size(row_bytes, backend)
    block_sizes = sorted({min(size, max_size) for size in FINE_BLOCK_SIZES}, reverse=True)
    return min(map(create_division, block_sizes), key=estimate_time)


def _get_max_block_size(row_bytes: int, backend: Backend) -> int:
    """Return the largest power of two of rows that fits in a block of `backend`."""
    return 2 ** (max(1, backend.scoring_block_bytes // row_bytes).bit_length() - 1)
