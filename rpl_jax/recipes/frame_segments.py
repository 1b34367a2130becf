"""Functions that cut clips' frames into segments of bounded length, and pool frames."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from rpl_jax.data.frames import ClipFrames
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError


class Segments(NamedTuple):
    """The segments of a table's clips, in order.

    Attributes:
        frames: A view of the frames of each segment.
        clip_indices: The index of the clip that each segment belongs to.
    """

    frames: list[ClipFrames]
    clip_indices: Int[np.ndarray, " segments"]

    def compute_clip_means(self, rows: np.ndarray) -> np.ndarray:
        """Average `rows`, which has a row for each segment, over the segments of each clip."""
        segment_counts = np.bincount(self.clip_indices)
        start_indices = segment_counts.cumsum() - segment_counts
        sums = rows.__array_namespace__().add.reduceat(rows, start_indices)
        return sums / np.expand_dims(segment_counts.astype(rows.dtype), tuple(range(1, rows.ndim)))


def cut_segments(
    table: Table, max_frame_count: int, frame_shape: Sequence[int] | None = None
) -> Segments:
    """Cut each clip of `table` into segments of equal length, to within one frame.

    Args:
        table: The clips.
        max_frame_count: The maximum length of a segment.
        frame_shape: The (layers, width) that every frame must have. The default is the first's.

    Returns:
        The segments.

    Raises:
        InputError: If `table` has no frames, or a clip's frames are empty or have another shape.
    """
    if not table.frames:
        raise InputError(
            f"{table.source}: has no frames, which a Transformer recipe needs; enrol from audio "
            "with a frame encoder, or from a table made by `rpl embed --frames`"
        )
    segments, clip_indices = [], []
    for clip_index, frames in enumerate(table.frames):
        if frames.ndim not in (2, 3) or frames.size == 0:
            raise InputError(f"{table.source}: row {clip_index} has frames of shape {frames.shape}")
        frames = frames.reshape(len(frames), -1, frames.shape[-1])
        frame_shape = frame_shape or frames.shape[1:]
        if frames.shape[1:] != frame_shape:
            raise InputError(
                f"{table.source}: row {clip_index} has frames of {frames.shape[1]} layers × "
                f"{frames.shape[2]}, but the model's have {frame_shape[0]} × {frame_shape[1]}"
            )
        segment_count = math.ceil(len(frames) / max_frame_count)
        segments += frames.__array_namespace__().array_split(frames, segment_count)
        clip_indices += [clip_index] * segment_count
    return Segments(segments, np.array(clip_indices))


def pool_frames(frames: ClipFrames, stride: int) -> ClipFrames:
    """Average each complete window of `stride` frames, or all of `frames` if there are fewer."""
    stride = min(stride, len(frames))
    window_count = len(frames) // stride
    windows = frames[: window_count * stride].reshape(-1, stride, *frames.shape[1:])
    return windows.mean(axis=1, dtype=np.float32)
