"""Reciprocal-point losses, which represent class k by a point P[k] that its examples avoid."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpl_jax.core.config import Weight
from rpl_jax.core.matmul import compute_inner_products
from rpl_jax.losses.loss import (
    Classes,
    Embeddings,
    Head,
    Labels,
    Logits,
    Loss,
    PerExample,
    cross_entropy,
    unit,
    unit_points,
)
from rpl_jax.losses.softmax import LogitNorm


class SpeakerRPLv2(Loss):
    """The SpeakerRPL v2 loss: reciprocal points with anchors, and LogitNorm on central points.

    With reciprocal points P, central points C, a learned radius R, d = mean((z − P[y])²) and
    l = z·Cᵀ, the loss is

        CE(−z·Pᵀ, y) + radius_weight · max(0, d − R + radius_margin)
                     + central_weight · CE(l / ‖l‖, y)

    P has a row for each class and each anchor, and C has a row for each class. The score of
    class k is −z·P[k].

    Reference: Chen et al., "SpeakerRPL v2: Robust Open-set Speaker Identification through Enhanced
    Few-shot Foundation Tuning and Model Fusion", arXiv:2604.13605.

    Attributes:
        radius_weight: The weight of the hinge term.
        radius_margin: The margin of the hinge term.
        central_weight: The weight of the term of the central points.

    >>> loss, classes = SpeakerRPLv2(), Classes.of(3, anchors=2)
    >>> head = loss.init(jax.random.key(0), 8, classes)
    >>> loss(head, jnp.ones((2, 8)), jnp.array([0, 2]), classes).shape
    (2,)
    """

    name = "speaker_rpl_v2"
    selection_points = ("central", "reciprocal")
    radius_weight: Weight = 5.0
    radius_margin: Weight = 1.0
    central_weight: Weight = 1.0

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        reciprocal_key, central_key = jax.random.split(key)
        reciprocal_points = unit_points(reciprocal_key, len(classes.anchored), width)
        central_head = LogitNorm().init(central_key, width, classes)
        return {"reciprocal": reciprocal_points, "radius": jnp.zeros(()), **central_head}

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PerExample:
        distances = _compute_label_distances(head, z, labels)
        return (
            cross_entropy(self.score(head, z, classes), labels, classes.anchored)
            + self.radius_weight * jax.nn.relu(distances - head["radius"] + self.radius_margin)
            + self.central_weight * self.compute_central_loss(head, z, labels, classes)
        )

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        return -compute_inner_products(z, head["reciprocal"])

    def compute_central_loss(
        self, head: Head, z: Embeddings, labels: Labels, classes: Classes
    ) -> PerExample:
        return LogitNorm()(head, z, labels, classes)


class SpeakerRPLv1(SpeakerRPLv2):
    """The SpeakerRPL v1 loss, which differs from `SpeakerRPLv2` in its central term.

    In the notation of `SpeakerRPLv2`, the loss is

        CE(−z·Pᵀ, y) + radius_weight · max(0, d − R + radius_margin)
                     + central_weight · (CE(z·Cᵀ, y) + distance_weight · d / 2)

    All points start at zero. The score of class k is −z·P[k].

    Reference: Chen et al., "Enhancing Open-Set Speaker Identification through Rapid Tuning with
    Speaker Reciprocal Points and Negative Sample", arXiv:2409.15742.

    Attributes:
        distance_weight: The weight of the distance d within the central term.
    """

    name = "speaker_rpl_v1"
    distance_weight: Weight = 5.0

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        return jax.tree.map(jnp.zeros_like, super().init(key, width, classes))

    def compute_central_loss(
        self, head: Head, z: Embeddings, labels: Labels, classes: Classes
    ) -> PerExample:
        distance_loss = self.distance_weight * _compute_label_distances(head, z, labels) / 2
        logits = compute_inner_products(z, head["central"])
        return cross_entropy(logits, labels, classes.labelled) + distance_loss


class RPL(Loss):
    """Reciprocal point learning with squared Euclidean distances.

    With reciprocal points P, a learned radius R and D[k] = mean((z − P[k])²), the loss is

        CE(D, y) + radius_weight · (D[y] − R)²

    The scores are softmax(D).

    Reference: Chen et al., "Learning Open Set Network with Discriminative Reciprocal Points",
    arXiv:2011.00178.

    Attributes:
        radius_weight: The weight of the radius term.
    """

    name = "rpl"
    radius_weight: Weight = 5.0

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        reciprocal_points = 0.1 * jax.random.normal(key, (len(classes.labelled), width))
        return {"reciprocal": reciprocal_points, "radius": jnp.zeros(())}

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PerExample:
        radius_loss = (_compute_label_distances(head, z, labels) - head["radius"]) ** 2
        classification_loss = cross_entropy(_compute_distances(head, z), labels, classes.labelled)
        return classification_loss + self.radius_weight * radius_loss

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        return jax.nn.softmax(_compute_distances(head, z), where=classes.labelled[None])


class SphericalRPL(Loss):
    """Reciprocal points on the unit sphere, which is the default objective of `Robust`.

    With unit-length embeddings z, and a unit-length point P[k] for each class and each anchor, the
    loss is

        CE(−logit_scale · z·Pᵀ, y)

    The score of class k is −z·P[k].

    Attributes:
        logit_scale: The inverse temperature of the softmax.
    """

    selection_points = ("reciprocal",)
    logit_scale: Weight

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        return {"reciprocal": unit_points(key, len(classes.anchored), width)}

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PerExample:
        logits = compute_spherical_logits(z, head["reciprocal"], self.logit_scale)
        return cross_entropy(logits, labels, classes.anchored)

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        return compute_spherical_logits(z, head["reciprocal"], 1.0)


def compute_spherical_logits(
    z: Embeddings, points: Float[Array, "classes width"], scale: float | Array | np.ndarray
) -> Logits:
    """Return −`scale` · z·Pᵀ for the normalized `points` P, with a scalar or a column `scale`."""
    return z @ (-scale * unit(points)).T


def _compute_label_distances(head: Head, z: Embeddings, labels: Labels) -> PerExample:
    """Return the mean squared difference of each embedding from its label's reciprocal point."""
    return jnp.mean((z - head["reciprocal"][labels]) ** 2, axis=1)


def _compute_distances(head: Head, z: Embeddings) -> Logits:
    """Return the mean squared difference of each embedding from every reciprocal point."""
    points = head["reciprocal"]
    squared_norms = jnp.sum(z**2, axis=1)[:, None] + jnp.sum(points**2, axis=1)[None]
    return (squared_norms - 2 * compute_inner_products(z, points)) / z.shape[1]
