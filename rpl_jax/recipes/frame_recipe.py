"""The base class of the Transformer classifiers, which train on random crops of frames."""

import math
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import optimization_barrier
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from rpl_jax.core.config import Count, Fraction, Size, Static, Weight
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.frames import ClipFrames
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import Labels
from rpl_jax.ensemble import Job
from rpl_jax.errors import InputError
from rpl_jax.losses import Classes, Loss, Softmax
from rpl_jax.nn.frame_network import FrameNetwork
from rpl_jax.padding import pad_rows
from rpl_jax.recipes.frame_segments import Segments, cut_segments, pool_frames
from rpl_jax.recipes.loss_recipe import LossRecipe, apply_loss
from rpl_jax.recipes.recipe import Shared

# Training runs `FrameRecipe.steps` steps for each group of this many speakers.
SPEAKER_GROUP_SIZE = 32
BLOCK_SEGMENTS = 32
RADIUS_LEARNING_RATE = 0.1
Tokens = tuple[Float[np.ndarray, "segments time width"], Bool[np.ndarray, "segments time"]]


class FrameRecipe(LossRecipe):
    """A classifier of frames: a linear layer, Transformer layers and the mean over time.

    A subclass must set `max_segment_tokens`, and must implement `frame_shape` and `tokens`.

    Attributes:
        max_segment_tokens: A class attribute with the maximum number of tokens in a segment. A
            longer clip is cut into equal segments, and their outputs are averaged.
        loss: The loss, which also computes the scores. With `Softmax`, the model is closed-set.
        anchors: The number of anchors, for a loss that has them.
        stride: The number of frames that are averaged into a token.
        width: The dimension of the Transformer layers.
        depth: The number of Transformer layers.
        heads: The number of attention heads, which must divide `width`.
        hidden: The hidden dimension of the feed-forward blocks.
        dropout: The dropout rate.
        crop: The number of tokens in a training example.
        steps: The base number of training steps, which is multiplied by ceil(speakers / 32).
        batch_size: The number of examples in a step.
        learning_rate: The initial learning rate of AdamW, which has a cosine decay.
        weight_decay: The weight decay of AdamW.
    """

    needs_frames = True
    max_segment_tokens: ClassVar[int]
    loss: Loss = Softmax()
    stride: Size = 4
    width: Size = 64
    depth: Count = 1
    heads: Size = 2
    hidden: Size = 64
    dropout: Static[Fraction] = 0.1
    crop: Size = 8
    steps: Size = 200
    batch_size: Size = 32
    learning_rate: Weight = 0.005
    weight_decay: Weight = 0.1

    @property
    def open_set(self) -> bool:
        return not isinstance(self.loss, Softmax)

    def frame_shape(self, shared: Shared) -> tuple[int, ...]:
        """Return the shape of a frame of the enrolment. A subclass must implement this method.

        Args:
            shared: The result of `prepare`.

        Returns:
            The pair (layers, width).
        """
        raise NotImplementedError

    def tokens(self, shared: Shared, frames: ClipFrames) -> Float[np.ndarray, "time inputs"]:
        """Convert pooled frames to the network's input. A subclass must implement this method.

        Args:
            shared: The result of `prepare`.
            frames: An array with shape (time, layers, width), which the method may overwrite.

        Returns:
            A token for each frame.
        """
        raise NotImplementedError

    def offset(self, tokens: Tokens, labels: Labels) -> float | None:
        """Return the standard deviation of a random offset that is added to each training example.

        Args:
            tokens: The result of `features` for the enrolment's clips.
            labels: The class index of each segment.

        Returns:
            The standard deviation. The default is None, which adds no offset.
        """
        return None

    def prepare(self, enrolment: Enrolment) -> Shared:
        if self.width % self.heads != 0:
            raise InputError(f"heads={self.heads} must divide width={self.width}")
        if self.crop > self.max_segment_tokens:
            raise InputError(f"crop={self.crop} must be at most {self.max_segment_tokens}")
        return super().prepare(enrolment)

    def features(self, shared: Shared, table: Table) -> Tokens:
        """Cut the clips of `table` into segments, and compute the tokens of each segment.

        Args:
            shared: The result of `prepare`.
            table: The clips, which must have frames.

        Returns:
            The tokens, padded to `max_segment_tokens`, and a mask that is False for the padding.

        Raises:
            InputError: If `table` has no frames, or their shape differs from `frame_shape`.
        """
        segments = self._cut_segments(table, self.frame_shape(shared)).frames
        token_counts = np.array([max(1, len(frames) // self.stride) for frames in segments])
        mask = np.arange(self.max_segment_tokens) < token_counts[:, None]
        xp = segments[0].__array_namespace__()
        token_blocks = []
        for start in range(0, len(segments), BLOCK_SEGMENTS):
            block = slice(start, start + BLOCK_SEGMENTS)
            pooled = xp.concatenate(
                [pool_frames(frames, self.stride) for frames in segments[block]]
            )
            # The padding repeats the last token of its segment.
            token_indices = mask[block].cumsum().reshape(-1, self.max_segment_tokens) - 1
            token_blocks.append(self.tokens(shared, pooled)[token_indices])
        return xp.concatenate(token_blocks), mask

    def per_clip(self, table: Table, rows: np.ndarray) -> np.ndarray:
        return self._cut_segments(table).compute_clip_means(rows)

    def job(self, enrolment: Enrolment, shared: Shared) -> Job:
        tokens, mask = self.features(shared, enrolment.clips)
        labels = enrolment.labels[self._cut_segments(enrolment.clips).clip_indices]
        token_counts = mask.sum(axis=1, dtype=np.int32)
        start_indices = token_counts.cumsum(dtype=np.int32) - token_counts
        # Every speaker is drawn equally often, and its segments in proportion to their lengths.
        weights = token_counts / np.bincount(labels, token_counts)[labels]
        step_count = self.steps * math.ceil(enrolment.class_count / SPEAKER_GROUP_SIZE)
        network = self._create_network(self.dropout)
        classes = self.get_classes(shared)
        offset_scale = self.offset((tokens, mask), labels)
        draw_crops = Partial(_draw_crops, pad_rows(tokens[mask]), self.crop, offset_scale)
        return Job(
            init=Partial(_init_params, network, self.loss, classes, tokens.shape[-1]),
            loss=Partial(_compute_loss, network, self.loss, classes, draw_crops),
            optimizer=Partial(_create_optimizer, self.learning_rate, self.weight_decay, step_count),
            data=(start_indices, token_counts, labels),
            batches=self.sampler(labels, weights, self.batch_size, step_count),
            ignores_padding=self.ignores_padding(self.loss),
        )

    def adapt(self, shared: Shared, params: PyTree, x: PyTree) -> Array:
        tokens, mask = x
        return self._create_network()(params["network"], tokens, mask)

    def _cut_segments(self, table: Table, frame_shape: tuple[int, ...] | None = None) -> Segments:
        return cut_segments(table, self.stride * self.max_segment_tokens, frame_shape)

    def _create_network(self, dropout: float = 0.0) -> FrameNetwork:
        return FrameNetwork(self.width, self.depth, self.heads, self.hidden, dropout)


def _init_params(
    network: FrameNetwork, loss: Loss, classes: Classes, input_width: int, key: PRNGKeyArray
) -> PyTree:
    network_key, head_key = jax.random.split(key)
    return {
        "network": network.init(network_key, input_width),
        "head": loss.init(head_key, network.width, classes),
    }


def _draw_crops(
    tokens: Float[Array, "tokens inputs"],
    crop_length: int,
    offset_scale: float | None,
    start_indices: Array,
    token_counts: Array,
    position_key: PRNGKeyArray,
    offset_key: PRNGKeyArray,
) -> tuple[Float[Array, "batch crop inputs"], Bool[Array, "batch crop"]]:
    """Return a random crop of each segment of the concatenated `tokens`, and the crops' mask."""
    position_counts = jnp.maximum(token_counts - crop_length, 0) + 1
    fractions = jax.random.uniform(position_key, token_counts.shape)
    crop_starts = (fractions * position_counts).astype(jnp.int32)
    positions = crop_starts[:, None] + jnp.arange(crop_length)[None]
    crops = jnp.take(tokens, start_indices[:, None] + positions, axis=0, mode="clip")
    if offset_scale is not None:
        # The barrier stops XLA from drawing an example's offset again for each of its tokens.
        crops += optimization_barrier(
            offset_scale * jax.random.normal(offset_key, crops[:, :1].shape)
        )
    return crops, positions < token_counts[:, None]


def _compute_loss(
    network: FrameNetwork,
    loss: Loss,
    classes: Classes,
    draw_crops: Partial,
    params: PyTree,
    batch: PyTree,
    key: PRNGKeyArray,
) -> PyTree:
    start_indices, token_counts, labels = batch
    position_key, offset_key, dropout_key = jax.random.split(key, 3)
    crops, mask = draw_crops(start_indices, token_counts, position_key, offset_key)
    apply_network = partial(network, params["network"], mask=mask, key=dropout_key)
    return apply_loss(loss, classes, params["head"], apply_network, crops, labels, key)


def _create_optimizer(
    learning_rate: float, weight_decay: float, step_count: int
) -> optax.GradientTransformation:
    """Return AdamW for arrays, and SGD for a loss's radius, which must move far in early steps."""

    def label_params(params: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: "arrays" if leaf.ndim > 0 else "scalars", params)

    schedule = optax.cosine_decay_schedule(learning_rate, step_count)
    optimizers = {
        "arrays": optax.adamw(schedule, weight_decay=weight_decay),
        "scalars": optax.sgd(RADIUS_LEARNING_RATE),
    }
    return optax.partition(optimizers, label_params)
