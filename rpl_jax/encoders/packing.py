"""The padding scheme of all networks: clips are concatenated into rows of a few fixed lengths.

A network receives one row at a time, with each frame's clip index and position in that clip. Gaps
of zeros act as each convolution's padding, and statistics and attention are masked to one clip, so
neighbouring clips do not affect each other. Padding costs almost no arithmetic, and clips of any
length share the same compiled programs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.pytrees import PyTreeNode
from rpl_jax.padding import padded_size

MAX_CLIPS_PER_ROW = 16
# Preprocessing runs on NumPy arrays in a `Runner`, and on JAX arrays in `Encoder.apply`.
NumpyOrJaxArray = np.ndarray | Array


class Chunk(NamedTuple):
    """The network input for a clip, or for one span of a long clip.

    Attributes:
        values: One row per frame. Rows after the first `frame_count` extend into the gap.
        frame_count: The number of frames.
        constants: The values that apply to every frame, which the network reads from `Layout`.
    """

    values: NumpyOrJaxArray
    frame_count: int
    constants: NumpyOrJaxArray = np.zeros(0, np.float32)


class Layout(NamedTuple):
    """The clips in a row.

    Attributes:
        clip_index: The index of each frame's clip, or -1 in a gap.
        position: The position of each frame in its clip.
        clip_constants: The `Chunk.constants` of each clip.
    """

    clip_index: Int[Array, " time"]
    position: Int[Array, " time"]
    clip_constants: Float[Array, "clips width"] | None = None

    def apply_stride(self, stride: int) -> "Layout":
        """Return the layout of the output of a convolution with `stride`."""
        return Layout(self.clip_index[::stride], self.position[::stride] // stride)

    def build_attention_mask(self) -> Bool[Array, "time time"]:
        """Return whether each pair of frames belongs to the same clip."""
        return self.clip_index[:, None] == self.clip_index[None]

    def mask_gaps(self, x: Float[Array, "time ..."]) -> Float[Array, "time ..."]:
        """Return `x` with zeros in the gaps."""
        return jnp.where(jnp.expand_dims(self.clip_index >= 0, range(1, x.ndim)), x, 0)

    def compute_means(
        self, x: Float[Array, "time width"], ddof: int = 0
    ) -> Float[Array, "clips width"]:
        """Return each clip's sum of `x`, divided by its frame count minus `ddof`."""
        is_member = jnp.arange(MAX_CLIPS_PER_ROW)[:, None] == self.clip_index[None]
        membership = is_member.astype(x.dtype)
        sums = jnp.matmul(membership, x, precision="highest")
        return sums / jnp.maximum(membership.sum(axis=1, keepdims=True) - ddof, 1)

    def compute_statistics(
        self, x: Float[Array, "time width"], eps: float = 0.0
    ) -> Float[Array, "clips 2*width"]:
        """Return each clip's mean and sample standard deviation of `x`, concatenated."""
        mean = self.compute_means(x)
        variance = self.compute_means(jnp.square(x - mean[self.clip_index]), ddof=1)
        # Without the floor, an empty clip or a constant channel makes the gradient infinite.
        deviation = jnp.sqrt(jnp.maximum(variance + eps, 1e-30))
        return jnp.concatenate([mean, deviation], axis=1)


class Network(PyTreeNode):
    """A frozen network over one packed row."""

    # Each clip starts at a multiple of this frame index.
    stride = 1
    # Each row's length is a multiple of this.
    row_step = 32
    # Whether the output has one entry per clip instead of one per frame.
    has_pooled_output = False
    # On a CPU, each concurrent row needs its own activations. Any further cores work within rows.
    max_threads = 8
    # Whether a single call on a CPU gets its own program, which splits elementwise loops among the
    # cores. Matrix products are split either way.
    has_parallel_loops = True

    @property
    def row_lengths(self) -> tuple[int, ...]:
        """The lengths that rows are padded to. Each compiles one program."""
        raise NotImplementedError

    @property
    def short_row_lengths(self) -> tuple[int, ...]:
        """The lengths below `row_lengths`, for a request that is too small to fill its rows."""
        limit = min(self.row_lengths)
        lengths = {padded_size(size, step=self.row_step) for size in range(1, limit, self.row_step)}
        return tuple(sorted(length for length in lengths if length < limit))

    @property
    def gap(self) -> int:
        """The minimum number of empty frames after a clip."""
        return 0

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        """Split `waveform` into inputs that each fit a row, with the array library of its type."""
        raise NotImplementedError

    def __call__(self, x: Float[Array, "time features"], layout: Layout) -> Array:
        """Return the output for the row `x`, per clip if `has_pooled_output` or else per frame."""
        raise NotImplementedError

    def encode_waveform(self, waveform: Array) -> list[Array]:
        """Return the output for each chunk of `waveform`, as a pure function without packing."""
        outputs = []
        for values, frame_count, constants in self.split_waveform(waveform):
            row_length = round_up_to_multiple(frame_count + self.gap, self.row_step)
            positions = jnp.arange(row_length)
            is_frame = positions < frame_count
            layout = Layout(
                jnp.where(is_frame, 0, -1),
                jnp.where(is_frame, positions, 0),
                jnp.asarray(constants)[None],
            )
            with jax.default_matmul_precision("highest"):
                output = self(jnp.pad(values, ((0, row_length - len(values)), (0, 0))), layout)
            outputs.append(output[0] if self.has_pooled_output else output[:frame_count])
        return outputs


def round_up_to_multiple(size: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `size`."""
    return math.ceil(size / step) * step


def extract_windows(samples: NumpyOrJaxArray, size: int, hop: int) -> NumpyOrJaxArray:
    """Return windows of `size` samples that start every `hop`, as a view for a NumPy array."""
    if isinstance(samples, np.ndarray):
        return sliding_window_view(samples, size)[::hop]
    starts = jnp.arange(0, len(samples) - size + 1, hop)
    return samples[starts[:, None] + jnp.arange(size)[None]]


def map_tiles(
    function: Callable[[Array | int, int], Array], row_length: int, max_tile_length: int
) -> Array:
    """Concatenate `function(start, length)` over equal tiles of a row.

    Tiles of at most `max_tile_length` frames fit a CPU's cache. An accelerator gets a single tile.
    """
    tile_count = math.ceil(row_length / max_tile_length)
    while row_length % tile_count:
        tile_count += 1
    if tile_count == 1 or not resolve_backend().prefers_loops:
        return function(0, row_length)
    tile_length = row_length // tile_count
    starts = jnp.arange(0, row_length, tile_length)
    tiles = jax.lax.map(lambda start: function(start, tile_length), starts)
    return jax.lax.collapse(tiles, 0, 2)


def split_frames(frame_count: int, max_length: int) -> Iterator[slice]:
    """Split `frame_count` frames into as few near-equal spans as `max_length` allows."""
    span_count = math.ceil(frame_count / max_length)
    for index in range(span_count):
        yield slice(frame_count * index // span_count, frame_count * (index + 1) // span_count)


def pack_rows(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indices of `sizes` into rows whose sizes sum to at most `capacity`.

    Each row takes the largest remaining item, and then the subset that fills it best.
    """
    remaining = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    rows = []
    while remaining:
        largest, *candidates = remaining
        subset = _solve_subset_sum(candidates, sizes, capacity - sizes[largest])
        row = [largest, *subset][:MAX_CLIPS_PER_ROW]
        rows.append(row)
        packed = set(row)
        remaining = [index for index in candidates if index not in packed]
    return rows


def _solve_subset_sum(candidates: list[int], sizes: Sequence[int], capacity: int) -> list[int]:
    """Return the `candidates` whose `sizes` have the largest sum that is at most `capacity`."""
    # Bit n of reachable[k] is set if some subset of the first k candidates sums to n.
    capacity_mask = (2 << capacity) - 1
    reachable = [1]
    for index in candidates:
        sums = reachable[-1]
        reachable.append((sums | (sums << sizes[index])) & capacity_mask)
        if reachable[-1] >> capacity:
            break

    subset = []
    total = reachable[-1].bit_length() - 1
    for k in reversed(range(len(reachable) - 1)):
        is_reachable_without = (reachable[k] >> total) & 1
        if not is_reachable_without:
            subset.append(candidates[k])
            total -= sizes[candidates[k]]
    return subset
