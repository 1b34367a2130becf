"""Losses with one weight vector per class: softmax, its margin variants, and LogitNorm."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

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
    create_label_mask,
    cross_entropy,
    unit,
    unit_points,
)


class Softmax(Loss):
    """The softmax cross-entropy of a linear classifier.

    With a weight vector W[k] for each class, the loss is

        CE(z·Wᵀ, y)

    The scores are the probabilities softmax(z·Wᵀ).
    """

    name = "softmax"

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        shape = len(classes.labelled), width
        return {"weights": jax.random.uniform(key, shape, minval=-1) * width**-0.5}

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PerExample:
        return cross_entropy(compute_inner_products(z, head["weights"]), labels, classes.labelled)

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        logits = compute_inner_products(z, head["weights"])
        return jax.nn.softmax(logits, where=classes.labelled[None])


class AMSoftmax(Loss):
    """The additive margin softmax loss.

    With the angle θ[k] between z and the weight vector of class k, the loss is

        CE(scale · l, y), where l[y] = cos θ[y] − margin, and l[k] = cos θ[k] for k ≠ y

    The score of class k is cos θ[k].

    Reference: Wang et al., "Additive Margin Softmax for Face Verification", arXiv:1801.05599.

    Attributes:
        scale: The inverse temperature of the softmax.
        margin: The amount that is subtracted from the cosine of the true class.
    """

    name = "am_softmax"
    scale: Weight = 15.0
    margin: Weight = 0.2

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        xavier_scale = jnp.sqrt(2 / (width + classes.labelled.sum()))
        return {"weights": jax.random.normal(key, (len(classes.labelled), width)) * xavier_scale}

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PerExample:
        cosine = self.score(head, z, classes)
        is_label = create_label_mask(labels, cosine.shape[1])
        logits = jnp.where(is_label, self.apply_margin(cosine), cosine)
        return cross_entropy(self.scale * logits, labels, classes.labelled)

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        return compute_inner_products(unit(z), unit(head["weights"]))

    def apply_margin(self, cosine: Array) -> Array:
        return cosine - self.margin


class AAMSoftmax(AMSoftmax):
    """The additive angular margin softmax loss, also called ArcFace.

    With the angle θ[k] between z and the weight vector of class k, the loss is

        CE(scale · l, y), where l[y] = cos(θ[y] + margin), and l[k] = cos θ[k] for k ≠ y

    If θ[y] > π − margin, then l[y] = cos θ[y] − margin · sin(margin) instead. The score of class k
    is cos θ[k].

    Reference: Deng et al., "ArcFace: Additive Angular Margin Loss for Deep Face Recognition",
    arXiv:1801.07698.

    Attributes:
        margin: The angle in radians that is added to the angle of the true class.
    """

    name = "aam_softmax"
    margin: Weight = math.pi / 6

    def apply_margin(self, cosine: Array) -> Array:
        sine = jnp.sqrt(jnp.maximum(1 - cosine**2, 1e-12))
        shifted_cosine = cosine * jnp.cos(self.margin) - sine * jnp.sin(self.margin)
        # Beyond θ = π − margin, cos(θ + margin) would increase again.
        is_beyond_limit = cosine < -jnp.cos(self.margin)
        return jnp.where(
            is_beyond_limit, cosine - self.margin * jnp.sin(self.margin), shifted_cosine
        )


class LogitNorm(Loss):
    """The softmax cross-entropy of logits that are normalized to unit length.

    With a central point C[k] for each class and l = z·Cᵀ, the loss is

        CE(l / ‖l‖, y)

    The scores are l / ‖l‖.

    Reference: Wei et al., "Mitigating Neural Network Overconfidence with Logit Normalization",
    arXiv:2205.09310.
    """

    name = "logit_norm"

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        return {"central": unit_points(key, len(classes.labelled), width)}

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PerExample:
        return cross_entropy(self.score(head, z, classes), labels, classes.labelled)

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        logits = compute_inner_products(z, head["central"])
        return unit(jnp.where(classes.labelled[None], logits, 0))
