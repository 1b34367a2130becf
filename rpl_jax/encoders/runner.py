"""Running a network over waveforms of any lengths, packed into rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain, islice
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.placement import (
    Placement,
    Precision,
    count_worker_threads,
    map_in_threads,
    resolve_local_devices,
    resolve_matmul_precision,
)
from rpl_jax.core.programs import Program, fetch_to_host, map_leading_axis, memory_of
from rpl_jax.encoders.packing import (
    MAX_CLIPS_PER_ROW,
    Chunk,
    Layout,
    Network,
    pack_rows,
    round_up_to_multiple,
)

# Chunks are packed once they fill this many rows, or two batches if that is more.
WINDOW_ROWS = 64
# With more sequential calls than this, shorter rows save too little to repay their compilation.
MAX_SHORT_ROUNDS = 6
# On an accelerator, one thread prepares a batch while the other waits for the device.
ACCELERATOR_THREAD_COUNT = 2
# The share of an accelerator's memory that the concurrent calls may use.
DEVICE_MEMORY_FRACTION = 0.5

Reducer = Callable[[np.ndarray], np.ndarray]


class _Item(NamedTuple):
    """A chunk, its index in its waveform, that waveform's index, and its size with its gap."""

    chunk: Chunk
    chunk_index: int
    waveform_index: int
    size: int


_Row = list[_Item]


class _Batch(NamedTuple):
    """The rows of one call, and the row count and row length that they are padded to."""

    rows: Sequence[_Row]
    shape: tuple[int, int]


class _RunSettings(NamedTuple):
    """A request's precision and placement. `is_width_fixed` is whether the caller set the width."""

    matmul_precision: str
    rows_per_device: int
    is_width_fixed: bool
    devices: tuple[jax.Device, ...]
    thread_count: int


class Runner:
    """Runs a network on batches of packed rows.

    An accelerator takes several rows per call, and several accelerators share a call. On a CPU,
    threads share one device, and thus one compiled program and one copy of the weights. One row per
    core is twice as fast as splitting each row across the cores. The calling thread splits and
    packs the later waveforms while the batches run.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._programs: dict[tuple[str, tuple[jax.Device, ...], int], Program] = {}

    def __call__(
        self,
        waveforms: Sequence[np.ndarray],
        reduce: Reducer = np.asarray,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> list[list[np.ndarray]]:
        """Return, for each of `waveforms`, `reduce` of the output for each of its chunks."""
        settings = self._resolve_settings(precision, placement or Placement())
        batches = self._iterate_batches(self._iterate_items(waveforms), settings)
        first_batches = list(islice(batches, 2))
        is_concurrent = len(first_batches) > 1
        program = self._get_program(settings, is_concurrent)

        def run_batch(batch: _Batch) -> dict[tuple[int, int], np.ndarray]:
            inputs, locations = self._fill_batch(batch)
            output = fetch_to_host(program(inputs))
            return {key: reduce(output[location]) for key, location in locations.items()}

        if is_concurrent:
            batch_outputs = map_in_threads(
                run_batch, chain(first_batches, batches), settings.thread_count
            )
        else:
            batch_outputs = map(run_batch, first_batches)
        outputs = {key: output for result in batch_outputs for key, output in result.items()}
        results: list[list[np.ndarray]] = [[] for _ in waveforms]
        for waveform_index, chunk_index in sorted(outputs):
            results[waveform_index].append(outputs[waveform_index, chunk_index])
        return results

    def _resolve_settings(self, precision: Precision, placement: Placement) -> _RunSettings:
        placement = placement.checked()
        devices = resolve_local_devices(placement.devices)
        backend = resolve_backend(devices)
        if placement.lanes:
            thread_count = placement.lanes
        elif backend.uses_worker_threads:
            thread_count = min(count_worker_threads(devices), self.network.max_threads)
        else:
            thread_count = ACCELERATOR_THREAD_COUNT
        return _RunSettings(
            matmul_precision=resolve_matmul_precision(precision),
            rows_per_device=placement.width or backend.encoder_row_count,
            is_width_fixed=bool(placement.width),
            devices=devices,
            thread_count=thread_count,
        )

    def _iterate_items(self, waveforms: Sequence[np.ndarray]) -> Iterator[_Item]:
        network = self.network
        for waveform_index, waveform in enumerate(waveforms):
            for chunk_index, chunk in enumerate(network.split_waveform(waveform)):
                size = round_up_to_multiple(chunk.frame_count + network.gap, network.stride)
                yield _Item(chunk, chunk_index, waveform_index, size)

    def _iterate_batches(self, items: Iterator[_Item], settings: _RunSettings) -> Iterator[_Batch]:
        """Pack `items` one window at a time. The first window sets the shapes for all of them."""
        row_count = max(WINDOW_ROWS, 2 * settings.rows_per_device * len(settings.devices))
        window_frames = row_count * max(self.network.row_lengths)
        window = _take_frames(items, window_frames)
        if not window:
            return
        rows, row_lengths = self._plan_rows(window, settings)
        batch_size = self._plan_batch_size(rows, max(row_lengths), settings)
        if batch_size > len(settings.devices):
            row_lengths = row_lengths[-1:]
        while rows:
            window = _take_frames(items, window_frames)
            # The rows that do not fill a batch are packed again with the next window.
            ready_count = len(rows) // batch_size * batch_size if window else len(rows)
            for batch in batched(rows[:ready_count], batch_size):
                required_length = max(sum(item.size for item in row) for row in batch)
                row_length = min(length for length in row_lengths if length >= required_length)
                yield _Batch(batch, (batch_size, row_length))
            rows = _pack_items([*chain(*rows[ready_count:]), *window], max(row_lengths))

    def _plan_rows(
        self, items: list[_Item], settings: _RunSettings
    ) -> tuple[list[_Row], tuple[int, ...]]:
        """Return the rows for `items`, and the lengths that they may be padded to.

        A small request gets the shortest rows that need no more sequential calls than the longest.
        """
        row_lengths = self.network.row_lengths
        rows = _pack_items(items, max(row_lengths))
        concurrent_count = len(settings.devices)
        if settings.rows_per_device == 1:
            concurrent_count *= settings.thread_count
        max_row_count = round_up_to_multiple(len(rows), concurrent_count)
        max_round_count = MAX_SHORT_ROUNDS if settings.rows_per_device == 1 else 1
        if max_row_count > min(max_round_count * concurrent_count, WINDOW_ROWS - 1):
            return rows, row_lengths
        sizes = [item.size for item in items]
        for length in self.network.short_row_lengths:
            if max(sizes) <= length and sum(sizes) <= max_row_count * length:
                short_rows = _pack_items(items, length)
                if len(short_rows) <= max_row_count:
                    return short_rows, (length,)
        return rows, row_lengths

    def _plan_batch_size(self, rows: list[_Row], row_length: int, settings: _RunSettings) -> int:
        """Return the rows per call: by default, a power of two per device that fits its memory."""
        devices = settings.devices
        required_width = math.ceil(len(rows) / len(devices))
        if settings.is_width_fixed and required_width > 1:
            return settings.rows_per_device * len(devices)
        width = min(settings.rows_per_device, 2 ** (required_width - 1).bit_length())
        while width > 1 and (memory_limit := get_memory_limit(devices[0])):
            # Unless the batch is too large, this compiles the program that will run.
            program = self._get_program(settings, is_concurrent=True)
            inputs, _ = self._fill_batch(_Batch(rows[:1], (width * len(devices), row_length)))
            required_bytes = settings.thread_count * memory_of(program.compile_for(inputs))
            excess = required_bytes / (DEVICE_MEMORY_FRACTION * memory_limit)
            if excess <= 1:
                break
            width = max(1, width >> math.ceil(math.log2(excess)))
        return width * len(devices)

    def _fill_batch(
        self, batch: _Batch
    ) -> tuple[tuple[np.ndarray, ...], dict[tuple[int, int], tuple[int, int | slice]]]:
        """Return the program's inputs for `batch`, and each chunk's index into its output."""
        template = batch.rows[0][0].chunk
        row_count = batch.shape[0]
        x = np.zeros((*batch.shape, template.values.shape[1]), np.float32)
        constants = np.zeros((row_count, MAX_CLIPS_PER_ROW, len(template.constants)), np.float32)
        clip_indices = np.full(batch.shape, -1, np.int32)
        positions = np.zeros(batch.shape, np.int32)
        locations: dict[tuple[int, int], tuple[int, int | slice]] = {}
        for row_index, row in enumerate(batch.rows):
            start = 0
            for clip_index, (chunk, chunk_index, waveform_index, size) in enumerate(row):
                span = slice(start, start + chunk.frame_count)
                x[row_index, start : start + len(chunk.values)] = chunk.values
                constants[row_index, clip_index] = chunk.constants
                clip_indices[row_index, span] = clip_index
                positions[row_index, span] = np.arange(chunk.frame_count)
                index_in_row = clip_index if self.network.has_pooled_output else span
                locations[waveform_index, chunk_index] = (row_index, index_in_row)
                start += size
        return (x, constants, clip_indices, positions), locations

    def _get_program(self, settings: _RunSettings, is_concurrent: bool) -> Program:
        matmul_precision, devices = settings.matmul_precision, settings.devices
        is_parallel = not is_concurrent and self.network.has_parallel_loops
        thread_count = 1 if is_parallel else settings.thread_count
        key = (matmul_precision, devices, thread_count)
        if key not in self._programs:
            leaves, structure = jax.tree.flatten(self.network)
            # Programs on the same devices share one copy of the weights.
            for program in self._programs.values():
                if program.devices == devices:
                    leaves = program.shared
                    break
            static = (structure, matmul_precision)
            self._programs[key] = Program(
                _encode, static, leaves, devices, thread_count=thread_count
            )
        return self._programs[key]


def get_memory_limit(device: jax.Device) -> int | None:
    """Return the bytes that JAX may allocate on `device`, or None if it reports no limit."""
    return (device.memory_stats() or {}).get("bytes_limit")


def _take_frames(items: Iterator[_Item], frame_count: int) -> list[_Item]:
    """Consume `items` until their sizes sum to `frame_count` or more, and return those."""
    window = []
    for item in items:
        window.append(item)
        frame_count -= item.size
        if frame_count <= 0:
            break
    return window


def _pack_items(items: list[_Item], capacity: int) -> list[_Row]:
    rows = pack_rows([item.size for item in items], capacity)
    return [[items[index] for index in row] for row in rows]


# `record_programs` reports this function's name as the name of the program.
def _encode(
    structure: PyTreeDef, matmul_precision: str, leaves: list[Array], inputs: tuple[Array, ...]
) -> Array:
    network = structure.unflatten(leaves)

    def encode_row(x: Array, constants: Array, clip_index: Array, position: Array) -> Array:
        with jax.named_scope(type(network).__name__):
            return network(x, Layout(clip_index, position, constants))

    with jax.default_matmul_precision(matmul_precision):
        return map_leading_axis(encode_row, *inputs)
