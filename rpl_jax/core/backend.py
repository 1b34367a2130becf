"""The block sizes, threading and kernels that suit a kind of device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rpl_jax.core.machine import get_default_platform
from rpl_jax.core.values import Value

if TYPE_CHECKING:
    from jax import Device


@dataclass(frozen=True)
class Backend(Value):
    """Every implementation choice that depends on the kind of device.

    The choices change results only by rounding.

    Attributes:
        uses_worker_threads: Whether the host keeps one call running on each core. The threads then
            share one device, since a CPU's devices share its cores.
        seed_batch_bytes: The memory that one step of a seed batch may touch, or None if only
            the device's memory limits it.
        scoring_block_bytes: The input that one device scores in one call.
        scoring_group_bytes: The total input of the seeds that are scored together.
        selection_block_size: The number of point coordinates that one device takes in one call.
        encoder_row_count: The most packed rows of audio that one device encodes in one call.
        has_static_step_count: Whether the number of training steps is compiled in. An accelerator
            would otherwise synchronize with the host after every step.
        prefers_loops: Whether to loop over seeds, tiles and groups, so that each iteration fits the
            cache, instead of vectorizing them.
        uses_cpu_kernels: Whether to use the matrix products and convolutions written for CPUs.
        max_fused_gradient_rows: The largest batch whose weight gradients are computed inside the
            optimizer's update, as sums of outer products, instead of being stored.
    """

    uses_worker_threads: bool
    seed_batch_bytes: int | None
    scoring_block_bytes: int
    scoring_group_bytes: int
    selection_block_size: int
    encoder_row_count: int
    has_static_step_count: bool
    prefers_loops: bool
    uses_cpu_kernels: bool
    max_fused_gradient_rows: int


# The sizes fit one core's cache.
CPU_BACKEND = Backend(
    uses_worker_threads=True,
    seed_batch_bytes=2**19,
    scoring_block_bytes=2**19,
    scoring_group_bytes=2**19,
    selection_block_size=2**18,
    encoder_row_count=1,
    has_static_step_count=False,
    prefers_loops=True,
    uses_cpu_kernels=True,
    max_fused_gradient_rows=16,
)
# The sizes are large enough to keep a GPU or TPU busy.
ACCELERATOR_BACKEND = Backend(
    uses_worker_threads=False,
    seed_batch_bytes=None,
    scoring_block_bytes=2**22,
    scoring_group_bytes=2**27,
    selection_block_size=2**24,
    encoder_row_count=32,
    has_static_step_count=True,
    prefers_loops=False,
    uses_cpu_kernels=False,
    max_fused_gradient_rows=16,
)

_active_backend: ContextVar[Backend | None] = ContextVar("rpl_jax_backend", default=None)


def resolve_backend(devices: "Sequence[Device] | None" = None) -> Backend:
    """Return the backend for `devices`, or for JAX's default platform if `devices` is None.

    Inside a `use_backend` block, return that block's backend instead.
    """
    backend = _active_backend.get()
    if backend is not None:
        return backend
    platform = devices[0].platform if devices else get_default_platform()
    return CPU_BACKEND if platform == "cpu" else ACCELERATOR_BACKEND


@contextmanager
def use_backend(backend: Backend | None) -> Iterator[None]:
    """Make `resolve_backend` return `backend` within this block. None restores the default.

    A program is traced inside such a block, so that its layers, and a user's loss that calls them,
    use the kernels of the program's devices without taking a backend as an argument.
    """
    token = _active_backend.set(backend)
    try:
        yield
    finally:
        _active_backend.reset(token)
