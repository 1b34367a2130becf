"""The published SpeakerRPL v2 recipe."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree

from rpl_jax.core.config import Code, Count, Fraction, Size, Weight
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.ensemble import Job
from rpl_jax.losses import Classes, Loss
from rpl_jax.nn.adapters import MLP, Adapter
from rpl_jax.recipes.loss_recipe import LossRecipe, apply_loss
from rpl_jax.recipes.recipe import Shared
from rpl_jax.recipes.samplers import Epochs, Sampler

_SGD_SETTINGS = {"learning_rate", "momentum", "weight_decay", "decay_epochs", "decay_factor"}


class Paper(LossRecipe):
    """SpeakerRPL v2 as published: an adapter and a loss trained with SGD, then selected and fused.

    Attributes:
        loss: The loss, which also computes the scores.
        anchors: The number of anchors, for a loss that has them.
        adapter: The network between the embeddings and the loss.
        epochs: The number of passes over the clips.
        batch_size: The number of clips in a step.
        learning_rate: The initial learning rate of SGD.
        momentum: The momentum of SGD.
        weight_decay: The coefficient of the L2 penalty on all parameters.
        decay_epochs: The epochs at whose start the learning rate is multiplied by `decay_factor`.
        decay_factor: The factor of each decay of the learning rate.
        optimizer: An Optax optimizer that replaces SGD, with its learning rate, momentum, weight
            decay and schedule.
    """

    name = "paper"
    adapter: Adapter = MLP()
    sampler: Sampler = Epochs()
    epochs: Size = 75
    batch_size: Size = 16
    learning_rate: Weight = 0.01
    momentum: Fraction = 0.9
    weight_decay: Weight = 1e-4
    decay_epochs: tuple[Count, ...] = (50,)
    decay_factor: Weight = 0.1
    optimizer: Code = None

    def unused_settings(self) -> set[str]:
        return super().unused_settings() | (_SGD_SETTINGS if self.optimizer else set())

    def job(self, enrolment: Enrolment, shared: Shared) -> Job:
        clips = enrolment.clips
        labels = enrolment.labels
        classes = self.get_classes(shared)
        steps_per_epoch = math.ceil(len(clips) / self.batch_size)
        step_count = self.epochs * steps_per_epoch
        decay_steps = tuple(
            np.int32(min(epoch, self.epochs) * steps_per_epoch) for epoch in self.decay_epochs
        )
        create_sgd = Partial(
            _create_sgd,
            self.learning_rate,
            self.momentum,
            self.weight_decay,
            decay_steps,
            self.decay_factor,
        )
        return Job(
            init=Partial(_init_params, self.adapter, self.loss, classes, clips.dimension),
            loss=Partial(_compute_loss, self.adapter, self.loss, classes),
            optimizer=self.optimizer or create_sgd,
            data=(clips.embeddings, labels),
            batches=self.sampler(labels, np.ones(len(labels)), self.batch_size, step_count),
            ignores_padding=self.ignores_padding(self.adapter, self.loss),
        )

    def adapt(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return self.adapter(params["adapter"], x)


def _init_params(
    adapter: Adapter, loss: Loss, classes: Classes, dimension: int, key: PRNGKeyArray
) -> PyTree:
    adapter_key, head_key = jax.random.split(key)
    adapter_params = adapter.init(adapter_key, dimension)
    output = jax.eval_shape(lambda: adapter(adapter_params, jnp.zeros((1, dimension))))
    return {"adapter": adapter_params, "head": loss.init(head_key, output.shape[-1], classes)}


def _compute_loss(
    adapter: Adapter, loss: Loss, classes: Classes, params: PyTree, batch: PyTree, key: PRNGKeyArray
) -> PyTree:
    def apply_adapter(x: Array) -> PyTree:
        return adapter(params["adapter"], x, key)

    embeddings, labels = batch
    return apply_loss(loss, classes, params["head"], apply_adapter, embeddings, labels, key)


def _create_sgd(
    learning_rate: float,
    momentum: float,
    weight_decay: float,
    decay_steps: PyTree,
    decay_factor: float,
) -> optax.GradientTransformation:
    def compute_learning_rate(step: PyTree) -> Array:
        return learning_rate * jnp.where(step >= jnp.array(decay_steps), decay_factor, 1).prod()

    return optax.chain(
        optax.add_decayed_weights(weight_decay), optax.sgd(compute_learning_rate, momentum)
    )
