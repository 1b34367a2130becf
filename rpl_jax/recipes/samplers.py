"""Samplers, which choose the rows of an enrolment for each training step."""

import math
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from rpl_jax.core.config import Config, Size
from rpl_jax.core.registry import Registry
from rpl_jax.data.vectors import Labels
from rpl_jax.ensemble import Batches, class_draws, shuffled_epochs, weighted_draws
from rpl_jax.errors import InputError

RowWeights = Float[np.ndarray, " rows"]


class Sampler(Config):
    """A rule that chooses the rows of each training batch.

    A subclass must implement `__call__`. If it sets `name`, `Sampler.of(name)` returns it.

    Attributes:
        ignores_padding: A class attribute that is True if further padding of the sampler's arrays
            does not change its random draws.
    """

    registry = Registry("sampler")
    ignores_padding: ClassVar[bool] = False

    def __call__(self, labels: Labels, weights: RowWeights, batch_size: int, steps: int) -> Batches:
        """Create the batches of a training job. A subclass must implement this method.

        Args:
            labels: The class index of each row.
            weights: The recipe's sampling weight for each row, which a sampler may ignore.
            batch_size: The recipe's batch size, which a sampler may ignore.
            steps: The number of training steps.

        Returns:
            The `Batches` from which each seed draws its row indices.
        """
        raise NotImplementedError


class Epochs(Sampler):
    """A sampler that uses every row once in each epoch, and shuffles the rows between epochs."""

    name = "epochs"
    ignores_padding = True

    def __call__(self, labels: Labels, weights: RowWeights, batch_size: int, steps: int) -> Batches:
        steps_per_epoch = math.ceil(len(labels) / batch_size)
        epoch_count = math.ceil(steps / steps_per_epoch)
        batches = shuffled_epochs(len(labels), batch_size=batch_size, epochs=epoch_count)
        return batches.replace(steps=np.int32(steps))


class Draws(Sampler):
    """A sampler that draws rows with replacement, in proportion to the recipe's weights."""

    name = "draws"
    ignores_padding = True

    def __call__(self, labels: Labels, weights: RowWeights, batch_size: int, steps: int) -> Batches:
        return weighted_draws(weights, batch_size=batch_size, steps=steps)


class Balanced(Sampler):
    """A sampler that draws equally many clips of as many speakers as fit in a batch.

    Attributes:
        per_class: The number of clips of each speaker. Clips repeat if a speaker has fewer.
    """

    name = "balanced"
    per_class: Size = 4

    def __call__(self, labels: Labels, weights: RowWeights, batch_size: int, steps: int) -> Batches:
        if batch_size < self.per_class:
            raise InputError(f"batch_size={batch_size} must be at least per_class={self.per_class}")
        class_count = min(batch_size // self.per_class, int(labels.max()) + 1)
        return class_draws(labels, classes=class_count, per_class=self.per_class, steps=steps)


class Episodic(Sampler):
    """A sampler whose batches are few-shot episodes.

    A loss recovers the structure of an episode with `z.reshape(ways, shots + queries, -1)`.

    Attributes:
        ways: The number of speakers in an episode.
        shots: The number of support clips of each speaker.
        queries: The number of query clips of each speaker, which follow its support clips and
            differ from them.
    """

    name = "episodic"
    ways: Size = 5
    shots: Size = 2
    queries: Size = 2

    def __call__(self, labels: Labels, weights: RowWeights, batch_size: int, steps: int) -> Batches:
        required_count = self.shots + self.queries
        min_clip_count = np.bincount(labels).min()
        if min_clip_count < required_count:
            raise InputError(
                f"an episode needs {required_count} clips of each speaker (shots={self.shots}, "
                f"queries={self.queries}), but one speaker has {min_clip_count}"
            )
        return class_draws(labels, classes=self.ways, per_class=required_count, steps=steps)
