"""Data that the host reads during training: memory maps, and iterables of batches."""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import map_in_threads
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.mapped_files import BLOCK_BYTES, open_mapped_file
from rpl_jax.ensemble.tracing import count_bytes, stack_trees
from rpl_jax.errors import InputError
from rpl_jax.padding import pad_to

# Smaller memory maps are copied to the device whole.
MIN_MAPPED_BYTES = 2**27
# The data that the host reads for one call of a program.
CHUNK_BYTES = 2**23


class MappedData:
    """Columns that stay on the host, of which at least one is a memory map."""

    def __init__(self, data: PyTree) -> None:
        columns, self._layout = jax.tree.flatten(jax.tree.map(np.asarray, data))
        self._columns = [(column, open_mapped_file(column)) for column in columns]
        self.sample = self.read_rows(np.zeros(1, int))

    def read_rows(self, rows: Int[np.ndarray, "..."]) -> PyTree:
        """Return the `rows` of every column, with the axes of `rows` first."""
        outputs = []
        for column, file in self._columns:
            # A plan may name any row in its padding.
            flat_rows = rows.ravel().clip(0, len(column) - 1)
            output = file.read_rows(flat_rows) if file else column[flat_rows]
            outputs.append(output.reshape(*rows.shape, *column.shape[1:]))
        return jax.tree.unflatten(self._layout, outputs)

    def compute_fingerprint(self) -> str | None:
        """Return the fingerprint of the whole content, which is read one block at a time."""
        fingerprints = []
        for column, file in self._columns:
            block_count = 1 + column.nbytes // BLOCK_BYTES
            blocks = file.iterate_blocks() if file else np.array_split(column, block_count)
            fingerprints.append((column.strides, [compute_fingerprint(block) for block in blocks]))
        return compute_fingerprint(fingerprints)


class StreamChunk(NamedTuple):
    """Consecutive `batches` of equal shape that end at step `stop`, padded with zeros.

    `fingerprint` covers every batch of the stream up to `stop`.
    """

    stop: int
    batches: PyTree
    fingerprint: str | None


class BatchStream:
    """An iterable of batches, which is read once and in order."""

    def __init__(self, iterable: Iterable[PyTree], step_count: int) -> None:
        if not isinstance(iterable, Iterable) or isinstance(iterable, dict | tuple):
            raise InputError(
                "with stream_batches, Job.data must be an iterator, a list or a loader of batches, "
                f"not {type(iterable).__name__}"
            )
        self._batches = _iterate_batches(iterable, step_count)
        self._step = 0
        self._fingerprint: str | None = None
        self.sample = self._next_batch = next(self._batches)

    def skip_batches(self, batch_count: int) -> str | None:
        """Discard `batch_count` batches, and return the fingerprint of all that were read."""
        for _ in range(batch_count):
            self._pop_batch()
        return self._fingerprint

    def prefetch_chunks(self, stops: Iterable[int], chunk_size: int) -> Iterator[StreamChunk]:
        """Read chunks on a thread. One ends at each of `stops` and at each change of shape."""
        chunks = self._iterate_chunks(stops, chunk_size)
        prefetched = map_in_threads(lambda _: next(chunks, None), count(), 1)
        return takewhile(lambda chunk: chunk is not None, prefetched)  # type: ignore[arg-type]

    def _iterate_chunks(self, stops: Iterable[int], chunk_size: int) -> Iterator[StreamChunk]:
        for stop in stops:
            while self._step < stop:
                batches = [self._pop_batch()]
                shapes = jax.tree.map(np.shape, batches[0])
                while self._step < stop and jax.tree.map(np.shape, self._next_batch) == shapes:
                    batches.append(self._pop_batch())
                padded = _stack_batches(batches, chunk_size)
                yield StreamChunk(self._step, padded, self._fingerprint)

    def _pop_batch(self) -> PyTree:
        batch = self._next_batch
        self._next_batch = next(self._batches, None)
        self._step += 1
        self._fingerprint = compute_fingerprint(self._fingerprint, jax.tree.leaves(batch))
        return batch


def open_data_source(job: Job) -> MappedData | BatchStream | None:
    """Return the source that reads the data of `job`, or None if the data goes to the device."""
    if job.batches.is_stream:
        return BatchStream(job.data, int(job.batches.steps))
    mapped_columns = [leaf for leaf in jax.tree.leaves(job.data) if isinstance(leaf, np.memmap)]
    return MappedData(job.data) if count_bytes(mapped_columns) >= MIN_MAPPED_BYTES else None


def _iterate_batches(iterable: Iterable[PyTree], step_count: int) -> Iterator[PyTree]:
    """Yield copies of `step_count` batches, since an iterable may reuse its buffers."""
    step = 0
    while True:
        first_step = step
        for batch in iterable:
            yield jax.tree.map(lambda leaf: np.asarray(leaf).copy(), batch)
            step += 1
            if step == step_count:
                return
        if step == first_step:
            raise InputError(
                f"Job.data ended after {step:,} batches, but Job.batches has {step_count:,} steps; "
                "an iterator can be read only once"
            )


def _stack_batches(batches: list[PyTree], chunk_size: int) -> PyTree:
    return jax.tree.map(lambda leaf: pad_to(leaf, [chunk_size]), stack_trees(batches))
