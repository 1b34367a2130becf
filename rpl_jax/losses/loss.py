"""The base class of the losses, and the functions that they share."""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from rpl_jax.core.config import Config
from rpl_jax.core.registry import Registry
from rpl_jax.padding import padded_mask

Head = dict[str, Array]
Embeddings = Float[Array, "batch width"]
Labels = Int[Array, " batch"]
Logits = Float[Array, "batch classes"]
PerExample = Float[Array, " batch"]
Mask = Bool[Array | np.ndarray, " rows"]


class Classes(NamedTuple):
    """The masks that distinguish the rows of a head that are in use from its padding.

    Attributes:
        labelled: True for the classes that occur as labels.
        anchored: True for those classes and for the anchors that follow them. An anchor is an
            extra class that never occurs as a label.
    """

    labelled: Mask
    anchored: Mask

    @classmethod
    def of(cls, count: int, *, anchors: int = 0) -> Self:
        """Create the masks for `count` classes.

        Args:
            count: The number of classes that occur as labels.
            anchors: The number of anchors.

        Returns:
            The two masks, each padded separately by `rpl_jax.padding.padded_mask`.
        """
        return cls(padded_mask(count), padded_mask(count + anchors))


class Loss(Config):
    """A loss function with learned parameters, called its head, and a rule for scoring.

    A subclass declares its settings as annotated fields, and must implement `init`, `__call__` and
    `score`. If it sets `name`, `Loss.of(name)` returns it.

    Attributes:
        selection_points: A class attribute that names the matrices of the head whose eigenvalue
            variance selects candidates.
    """

    registry = Registry("loss")
    selection_points: ClassVar[tuple[str, ...]] = ()

    def init(self, key: PRNGKeyArray, width: int, classes: Classes) -> Head:
        """Create the initial head. A subclass must implement this method.

        Args:
            key: The random key of the seed.
            width: The dimension of the embeddings.
            classes: The class masks. A matrix with a row for each class has the length of a mask.

        Returns:
            The parameters by name. The entry `buffers`, if present, is state that is not trained.
        """
        raise NotImplementedError

    def __call__(self, head: Head, z: Embeddings, labels: Labels, classes: Classes) -> PyTree:
        """Compute the loss of a batch. A subclass must implement this method.

        An implementation may declare three more parameters, which are passed by name: `key`, a
        random key; `inputs`, the batch before the network; and `adapt`, the network as a function
        of such inputs.

        Args:
            head: The parameters, with the structure that `init` returns.
            z: The network's embeddings, with shape (batch, width).
            labels: The class index of each example.
            classes: The class masks.

        Returns:
            A loss for each example, a scalar loss, or a dict of terms as `Job.loss` describes. If
            `head` has `buffers`, a pair of that value and `{"buffers": new_buffers}`.
        """
        raise NotImplementedError

    def score(self, head: Head, z: Embeddings, classes: Classes) -> Logits:
        """Score embeddings against every class. A subclass must implement this method.

        Args:
            head: The parameters, with the structure that `init` returns.
            z: The network's embeddings, with shape (batch, width).
            classes: The class masks.

        Returns:
            Scores with a column for each class, in order. A higher score means a likelier class.
        """
        raise NotImplementedError


def cross_entropy(logits: Logits, labels: Labels, where: Mask) -> PerExample:
    """Compute the softmax cross-entropy, log Σₖ exp(l[k]) − l[y], of each row l of `logits`.

    Args:
        logits: Unnormalized log-probabilities, with shape (batch, classes).
        labels: The class index y of each example.
        where: True for the columns that the sum includes.

    Returns:
        The loss of each example.

    >>> logits, where = jnp.zeros((1, 3)), jnp.array([True, True, False])
    >>> round(cross_entropy(logits, jnp.array([0]), where).item(), 3)
    0.693
    """
    # Optax selects the label's logit with a gather, whose gradient adds three kernels on a GPU.
    logits = jnp.where(where[None], logits, -1e30)
    shifted_logits = logits - jax.lax.stop_gradient(logits.max(axis=1, keepdims=True))
    label_logits = shifted_logits.sum(axis=1, where=create_label_mask(labels, logits.shape[1]))
    return jnp.log(jnp.exp(shifted_logits).sum(axis=1)) - label_logits


def create_label_mask(labels: Labels, class_count: int) -> Bool[Array, "batch classes"]:
    """Return the boolean one-hot encoding of `labels`, with `class_count` columns."""
    return labels[:, None] == jnp.arange(class_count)[None]


def unit(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Normalize `x` to unit length along its last axis.

    Args:
        x: The vectors to normalize.

    Returns:
        x / ‖x‖. A zero vector stays zero and has a finite gradient.
    """
    squared_norm = jnp.sum(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.where(squared_norm > 1e-24, squared_norm, 1))


def unit_points(key: PRNGKeyArray, rows: int, width: int) -> Float[Array, "rows width"]:
    """Draw points uniformly from the unit sphere.

    Args:
        key: The random key.
        rows: The number of points. Increasing it does not change the leading points.
        width: The dimension of a point.

    Returns:
        An array with shape (rows, width).
    """
    return unit(jax.random.normal(key, (rows, width)))
