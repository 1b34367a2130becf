"""Host arrays that a CPU device reads in place."""

import jax
import numpy as np

from rpl_jax.ensemble.buffers import pad_aligned_rows
from rpl_jax.padding import pad_rows


def test_a_cpu_device_does_not_copy_padded_rows():
    rows = np.arange(300_000, dtype=np.float32).reshape(-1, 3)
    padded = pad_aligned_rows(rows)
    np.testing.assert_array_equal(padded, pad_rows(rows))
    on_device = jax.device_put(padded, jax.devices("cpu")[0])
    assert on_device.unsafe_buffer_pointer() == padded.ctypes.data
