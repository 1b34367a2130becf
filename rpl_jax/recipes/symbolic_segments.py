"""The segmentation and pooling of `frame_segments`, for a clip whose length is symbolic."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def pool_symbolic_segments(
    frames: Float[Array, "time layers width"], stride: int, max_token_count: int
) -> tuple[Float[Array, "segments tokens layers width"], Bool[Array, "segments tokens"]]:
    """Apply `cut_segments` and `pool_frames` by indexing, since slices need concrete lengths.

    Args:
        frames: The frames of one clip.
        stride: The number of frames that are averaged into a token.
        max_token_count: The maximum number of tokens in a segment.

    Returns:
        The pooled frames of each segment, and a mask that is False for the padding, which repeats
        the segment's last token.
    """
    frame_count = frames.shape[0]
    segment_count = (frame_count - 1) // (stride * max_token_count) + 1
    min_length, remainder = jnp.divmod(jnp.asarray(frame_count), jnp.asarray(segment_count))
    segment_indices = jnp.arange(segment_count)[:, None, None]
    lengths = min_length + (segment_indices < remainder)
    starts = segment_indices * min_length + jnp.minimum(segment_indices, remainder)

    token_counts = jnp.maximum(lengths // stride, 1)
    token_indices = jnp.arange(max_token_count)[None, :, None]
    offsets = jnp.arange(stride)[None, None]
    frame_indices = starts + jnp.minimum(token_indices, token_counts - 1) * stride + offsets
    windows = jnp.take(frames, frame_indices, axis=0, mode="clip")
    is_in_segment = (offsets < lengths)[..., None, None]
    return windows.mean(axis=2, where=is_in_segment), (token_indices < token_counts)[..., 0]
