"""The block sizes that scoring compiles, and the padding that they cause."""

import math

import pytest

from rpl_jax.core.backend import ACCELERATOR_BACKEND, CPU_BACKEND
from rpl_jax.ensemble.block_sizes import FINE_BLOCK_SIZES, choose_block_size, divide_among_threads

ROW_BYTES = 4 * 192


def divide_work(row_count, seed_count=30, row_bytes=ROW_BYTES, param_bytes=36_000_000):
    settings = {"seed_count": seed_count, "param_bytes": param_bytes, "thread_count": 2}
    return divide_among_threads(row_count, row_bytes, CPU_BACKEND, **settings)


def test_a_large_ensemble_pads_by_at_most_a_half_and_occupies_both_threads():
    for row_count in range(1, 3000):
        block_size, group_count = divide_work(row_count)
        block_count = math.ceil(row_count / block_size)
        assert block_size in FINE_BLOCK_SIZES
        assert block_count * block_size <= max(16, 1.5 * row_count)
        assert block_count * group_count >= 2


def test_scoring_each_block_size_once_compiles_every_program():
    assert tuple(divide_work(size).block_size for size in FINE_BLOCK_SIZES) == FINE_BLOCK_SIZES


def test_the_threads_divide_the_rows_of_a_single_seed():
    assert divide_work(128, seed_count=1) == (64, 1)


def test_little_work_stays_on_one_thread():
    assert divide_work(1, param_bytes=1_000_000) == (1, 1)


def test_large_rows_get_small_blocks():
    assert divide_work(1000, row_bytes=CPU_BACKEND.scoring_block_bytes // 5).block_size == 4


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        (CPU_BACKEND, {1, 2, 32, 512}),
        (ACCELERATOR_BACKEND, {1, 64, 128, 256, 512, 1024, 2048, 4096}),
    ],
)
def test_a_small_ensemble_or_an_accelerator_has_few_block_sizes(backend, expected):
    assert {choose_block_size(count, ROW_BYTES, backend) for count in range(1, 9000)} == expected
