"""The code that connects a network to a `Loss`, shared by the recipes that train."""

from collections.abc import Callable
from inspect import signature

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from rpl_jax.core.config import Count
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.losses import Classes, Loss, SpeakerRPLv2
from rpl_jax.recipes.ensemble_recipe import EnsembleRecipe
from rpl_jax.recipes.recipe import Shared

# Every loss takes `head`, `z`, `labels` and `classes`.
_REQUIRED_PARAMETER_COUNT = 4


class LossRecipe(EnsembleRecipe):
    """A recipe that trains a network with a `Loss`, whose parameters are `params["head"]`.

    Attributes:
        loss: The loss, which also computes the scores.
        anchors: The number of anchors, for a loss that has them.
    """

    loss: Loss = SpeakerRPLv2()
    anchors: Count = 50

    def unused_settings(self) -> set[str]:
        return super().unused_settings() | list_settings_unused_by(self.loss)

    def prepare(self, enrolment: Enrolment) -> Shared:
        return Classes.of(enrolment.class_count, anchors=self.anchors)._asdict()

    def get_classes(self, shared: Shared) -> Classes:
        """Return the class masks that `prepare` stored in `shared`."""
        return Classes(shared["labelled"], shared["anchored"])

    def score(self, shared: Shared, params: PyTree, x: PyTree) -> Array:
        z = self.adapt(shared, params, x)
        return self.loss.score(params["head"], z, self.get_classes(shared))

    def selection_points(self, enrolment: Enrolment, params: PyTree) -> dict[str, np.ndarray]:
        return get_selection_points(self.loss, params["head"], enrolment.class_count)


def get_selection_points(loss: Loss, heads: PyTree, class_count: int) -> dict[str, np.ndarray]:
    """Return the first `class_count` rows of each matrix of `heads` that `loss` selects on."""
    return {name: heads[name][:, :class_count] for name in loss.selection_points}


def list_settings_unused_by(loss: Loss) -> set[str]:
    """Return the recipe's settings that have no effect with `loss`."""
    # A built-in loss has anchors only if it has selection points. A user's loss may use either.
    if loss.is_built_in() and not loss.selection_points:
        return {"anchors", "drop"}
    return set()


def apply_loss(
    loss: Loss,
    classes: Classes,
    head: PyTree,
    apply_network: Callable[[PyTree], PyTree],
    inputs: PyTree,
    labels: Array,
    key: PRNGKeyArray,
) -> tuple[PyTree, dict[str, PyTree]]:
    """Apply a network and then `loss`, passing the optional arguments that `loss` declares.

    Args:
        loss: The loss.
        classes: The class masks.
        head: The parameters of `loss`.
        apply_network: The network in training mode. It may return a pair of output and new state.
        inputs: The batch of inputs to the network.
        labels: The class index of each example.
        key: The random key of the step.

    Returns:
        The losses, and the new state of the `adapter` and of the `head`, as `Job.loss` requires.
    """
    z, adapter_state = split_state(apply_network(inputs))
    optional_names = list(signature(loss).parameters)[_REQUIRED_PARAMETER_COUNT:]
    optional_arguments: dict[str, object] = {}
    if "key" in optional_names:
        optional_arguments["key"] = jax.random.fold_in(key, 1)
    if "inputs" in optional_names:
        optional_arguments["inputs"] = inputs
    if "adapt" in optional_names:
        optional_arguments["adapt"] = lambda x: split_state(apply_network(x))[0]
    losses, head_state = split_state(loss(head, z, labels, classes, **optional_arguments))
    return losses, {"adapter": adapter_state, "head": head_state}


def split_state(output: PyTree) -> tuple[PyTree, PyTree]:
    """Split the `output` of an adapter or a loss into its value and its new state, or None."""
    return output if isinstance(output, tuple) else (output, None)
