"""Choosing how many seeds train concurrently on each device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from rpl_jax.core.machine import get_available_memory
from rpl_jax.core.placement import Placement, count_worker_threads
from rpl_jax.errors import InputError

# Every host receives the results of a whole seed batch. An eighth of this saturates any one device.
MAX_SEED_BATCH_BYTES = 2**35
# The factor on the compiler's estimate, for fragmentation and for the buffers of libraries.
MEMORY_MARGIN = 1.15
# The rest of the host's memory is for the results of finished seeds.
HOST_MEMORY_FRACTION = 0.6
# The memory of an accelerator that does not report a limit.
DEFAULT_ACCELERATOR_BYTES = 4 * 2**30


class PlacementPlan(NamedTuple):
    """A placement with every field set, and the bytes reserved for a seed batch on each device."""

    placement: Placement
    memory: int


def plan_placement(
    requested: Placement,
    member_count: int,
    bytes_per_seed: int,
    measure_memory: Callable[[Placement], int],
    max_width: int | None = None,
) -> PlacementPlan:
    """Choose the vmap width and the thread count with which to train `member_count` seeds.

    An accelerator gets seed batches as wide as its memory allows. A CPU gets narrow ones, with one
    running on each core.

    Args:
        requested: The fields that the user has set. They are lowered only if memory requires it.
        member_count: The number of seeds to train, over all jobs.
        bytes_per_seed: An initial estimate of one seed's device memory.
        measure_memory: Compiles a seed batch for a placement, and returns its bytes on one device.
        max_width: The widest seed batch that is fast, if that is not the widest that fits.

    Raises:
        InputError: If a single seed does not fit in memory.
    """
    devices = tuple(requested.devices or jax.devices())
    available_bytes = _get_device_memory(devices)
    seeds_per_device = math.ceil(member_count / len(devices))
    thread_count = requested.lanes or min(count_worker_threads(devices), seeds_per_device)
    if jax.process_count() > 1:
        thread_count = 1  # All hosts must launch their seed batches in the same order.
    max_batch_bytes = min(available_bytes, MAX_SEED_BATCH_BYTES // max(8, len(devices)))
    max_width = min(max_width or member_count, max_batch_bytes // max(1, bytes_per_seed))
    requested_width = requested.width
    while True:
        seeds_per_thread = math.ceil(seeds_per_device / thread_count)
        width = requested_width or balance_width(seeds_per_thread, max_width)
        placement = Placement(width, devices, thread_count)
        is_worth_compiling = bytes_per_seed <= 2 * available_bytes
        measured_bytes = measure_memory(placement) if is_worth_compiling else bytes_per_seed
        batch_bytes = int(MEMORY_MARGIN * measured_bytes)
        if batch_bytes * thread_count <= available_bytes:
            return PlacementPlan(placement, batch_bytes)
        if width == 1 and thread_count == 1:
            raise InputError(
                f"one seed needs about {batch_bytes / 1e9:.1f} GB of memory, but "
                f"{available_bytes / 1e9:.1f} GB is available; lower the batch size or the model's "
                "width"
            )
        requested_width = None
        thread_count = max(1, available_bytes // batch_bytes)
        max_width = min(width, width * available_bytes // batch_bytes)


def balance_width(seed_count: int, max_width: int) -> int:
    """Return the smallest width that trains `seed_count` seeds in as few calls as `max_width`."""
    return math.ceil(seed_count / math.ceil(seed_count / max(1, max_width)))


def halve_concurrency(placement: Placement) -> Placement | None:
    """Return `placement` with half as many concurrent seeds, or None if it has only one."""
    if placement.lanes and placement.lanes > 1:
        return placement._replace(lanes=placement.lanes // 2)
    if placement.width and placement.width > 1:
        return placement._replace(width=math.ceil(placement.width / 2))
    return None


def _get_device_memory(devices: tuple[jax.Device, ...]) -> int:
    """Return the bytes that training may use on each of `devices`."""
    local_devices = [device for device in devices if device.process_index == jax.process_index()]
    if local_devices[0].platform == "cpu":
        return int(HOST_MEMORY_FRACTION * get_available_memory()) // len(local_devices)
    # The limit is used instead of the free memory, so that every host plans the same batches.
    statistics = local_devices[0].memory_stats() or {}
    return statistics.get("bytes_limit", DEFAULT_ACCELERATOR_BYTES)
