"""The Transformer classifier over frozen frame features: as published, and with a projection."""

from typing import Annotated

import msgspec
import numpy as np

from rpl_jax.core.config import Size, Weight
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.frames import ClipFrames
from rpl_jax.data.vectors import Labels, compute_class_means
from rpl_jax.recipes.frame_projection import fit_projection
from rpl_jax.recipes.frame_recipe import FrameRecipe, Tokens
from rpl_jax.recipes.recipe import Shared


class TransformerPaper(FrameRecipe):
    """The Transformer classifier as published, in which every layer is learned.

    A token is the mean of the encoder's selected layers.

    Reference: "Few-Shot Speaker Recognition Using Self-Supervised Speech Representations and a
    Transformer Encoder".
    """

    name = "transformer_paper"
    max_segment_tokens = 256
    stride: Size = 1
    crop: Size = 16
    batch_size: Size = 16
    steps: Size = 400

    def prepare(self, enrolment: Enrolment) -> Shared:
        shape = self._cut_segments(enrolment.clips).frames[0].shape[1:]
        return super().prepare(enrolment) | {"frame_shape": np.array(shape, np.int32)}

    def frame_shape(self, shared: Shared) -> tuple[int, ...]:
        return tuple(shared["frame_shape"].tolist())

    def tokens(self, shared: Shared, frames: ClipFrames) -> np.ndarray:
        return frames.mean(axis=1)


class Transformer(FrameRecipe):
    """A Transformer over a projection of frames: closed-set, or open-set with loss=speaker_rpl_v2.

    Attributes:
        shrinkage: The regularization of the projection's whitening. With a large value, the
            whitening only scales each channel.
        noise: The standard deviation of a random offset to each training example, as a multiple of
            the standard deviation between speakers. The offset simulates other recording sessions.
    """

    name = "transformer"
    max_segment_tokens = 64
    shrinkage: Annotated[float, msgspec.Meta(ge=1e-3)] = 0.3
    noise: Weight = 1.5

    def prepare(self, enrolment: Enrolment) -> Shared:
        shared = super().prepare(enrolment)
        segments = self._cut_segments(enrolment.clips)
        center, weights = fit_projection(
            segments.frames,
            enrolment.labels[segments.clip_indices],
            len(enrolment.speakers),
            stride=self.stride,
            axis_count=self.width,
            shrinkage=self.shrinkage,
        )
        return shared | {"centre": center, "projection": weights}

    def frame_shape(self, shared: Shared) -> tuple[int, ...]:
        return shared["centre"].shape[1:]

    def tokens(self, shared: Shared, frames: ClipFrames) -> np.ndarray:
        frames -= shared["centre"]
        return frames.reshape(len(frames), -1) @ shared["projection"].reshape(-1, self.width)

    def offset(self, tokens: Tokens, labels: Labels) -> float:
        x, mask = tokens
        speaker_means = compute_class_means(x.mean(axis=1, where=mask[..., None]), labels)
        # The tokens are centered, so this is the standard deviation between speakers.
        between_scale = float(np.square(speaker_means).mean() ** 0.5)
        return self.noise * between_scale
