"""The closed-form projection of frames that the `transformer` recipe's seeds share."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rpl_jax.data.frames import ClipFrames
from rpl_jax.data.vectors import Labels, compute_principal_axes, sample_balanced_rows
from rpl_jax.recipes.frame_segments import pool_frames

# These sample sizes bound the cost of fitting the projection.
MAX_SEGMENT_COUNT = 256
MAX_WINDOW_COUNT = 1024
WINDOW_TOKENS = 8
# The weight of a window's deviation from its speaker's mean. At 0, only the means define the axes.
WINDOW_WEIGHT = 0.5


def fit_projection(
    segments: Sequence[ClipFrames],
    labels: Labels,
    target_count: int,
    *,
    stride: int,
    axis_count: int,
    shrinkage: float,
) -> tuple[ClipFrames, Float[np.ndarray, "layers width axes"]]:
    """Fit a linear map of all the layers that keeps the directions that separate the speakers.

    Each layer is whitened by the within-speaker covariance of its tokens, which mostly reflects the
    phonetic content. The axes are the principal axes of short windows of tokens, after each window
    is shrunk toward its speaker's mean.

    Args:
        segments: The frames of each segment, with shape (time, layers, width).
        labels: The class index of each segment.
        target_count: The number of targets. Classes from this index on are negatives.
        stride: The number of frames that are averaged into a token.
        axis_count: The output dimension.
        shrinkage: The weight of the diagonal that regularizes the covariance.

    Returns:
        The center to subtract from a token, and the weights to apply to the difference.
    """
    sample_indices = sample_balanced_rows(
        labels,
        target_count,
        per_class=max(2, MAX_SEGMENT_COUNT // (labels.max() + 1)),
        totals=(MAX_SEGMENT_COUNT, MAX_SEGMENT_COUNT),
    )
    sample_labels = labels[sample_indices]
    speaker_means, residuals, windows = [], [], []
    for label in np.unique(sample_labels):
        speaker_indices = sample_indices[sample_labels == label]
        speaker_tokens = [pool_frames(segments[index], stride) for index in speaker_indices]
        mean = np.concatenate(speaker_tokens).mean(axis=0)
        speaker_means.append(mean)
        for tokens in speaker_tokens:
            residuals.append(tokens - mean)
            windows.append(mean + WINDOW_WEIGHT * (pool_frames(tokens, WINDOW_TOKENS) - mean))
    center = np.mean(speaker_means, axis=0)
    rows = np.concatenate(windows) - center
    row_indices = np.linspace(0, len(rows) - 1, min(len(rows), MAX_WINDOW_COUNT)).astype(int)
    rows = rows[row_indices]

    within = np.concatenate(residuals)
    between = speaker_means - center
    whiteners = [
        _fit_whitener(within[:, layer], between[:, layer].var(axis=0), shrinkage)
        for layer in range(len(center))
    ]
    whitened = np.hstack([rows[:, layer] @ whitener for layer, whitener in enumerate(whiteners)])
    axes = compute_principal_axes(whitened, axis_count).T
    # The skewness fixes the sign of each axis, which would otherwise depend on rounding.
    axes *= np.sign(((whitened @ axes) ** 3).sum(axis=0))
    weights = np.stack(whiteners) @ axes.reshape(*center.shape, axis_count)
    output_variance = sum(
        np.square(np.tensordot(deviations, weights)).mean() for deviations in (within, between)
    )
    return center[None], weights / (output_variance**0.5 or 1)


def _fit_whitener(
    residuals: Float[np.ndarray, "tokens width"],
    between_variances: Float[np.ndarray, " width"],
    shrinkage: float,
) -> Float[np.ndarray, "width width"]:
    covariance = (residuals.T @ residuals).astype(np.float64) / len(residuals)
    # The small terms regularize channels that are constant within each speaker, or everywhere.
    variances = covariance.diagonal() + 1e-3 * between_variances
    variances = variances + (1e-8 * variances.mean() or 1)
    cholesky_factor = np.linalg.cholesky(covariance + np.diag(shrinkage * variances))
    return np.linalg.inv(cholesky_factor).T.astype(np.float32)
