"""The default recipe, which starts at cosine scoring and adapts as far as the data supports."""

from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
from jax.tree_util import KeyPath, Partial
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from rpl_jax.core.config import Count, Fraction, Size, Weight
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.similarity import compute_within_class_cosines
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import Labels, Rows, compute_centroids, compute_class_means
from rpl_jax.ensemble import Job
from rpl_jax.errors import InputError
from rpl_jax.losses import Classes, Loss, unit
from rpl_jax.losses.reciprocal import SphericalRPL, compute_spherical_logits
from rpl_jax.nn.adapters import Adapter, Residual
from rpl_jax.padding import pad_rows, pad_to, padded_mask
from rpl_jax.recipes.ensemble_recipe import EnsembleRecipe
from rpl_jax.recipes.loss_recipe import (
    apply_loss,
    get_selection_points,
    list_settings_unused_by,
    split_state,
)
from rpl_jax.recipes.projection import FrontEnd, Projection
from rpl_jax.recipes.recipe import Shared

# At this block size, the projection's intermediate arrays fit in a core's cache.
BLOCK_ROWS = 512
MAX_CLIP_GAIN = 1.5
MAX_SPEAKER_GAIN = 1.25
_UNWEIGHTED_SAMPLERS = ("epochs", "balanced", "episodic")


class Robust(EnsembleRecipe):
    """A closed-form projection, then reciprocal points on the sphere that start at cosine scoring.

    With the adapted unit-length embedding z and the unit-length reciprocal points P, the default
    loss is CE(−logit_scale · z·Pᵀ, y). The score of speaker k is −z·P[k], multiplied by a gain for
    the clip and a gain for the speaker.

    `learning_rate` and `speaker_gain` are multiplied by the strength, which is the projection's
    evidence, from 0 to 1, that recording conditions differ.

    Attributes:
        front_end: The settings of the projection.
        adapter: The network after the projection. It must keep the dimension.
        anchors: The number of reciprocal points that belong to no speaker.
        steps: The number of SGD steps.
        batch_size: The number of clips in a step.
        learning_rate: The learning rate at a strength of 1.
        logit_scale: The inverse temperature of the default loss.
        target_share: The minimum expected fraction of a batch that is drawn from the targets.
        clip_gain: The exponent of the gain for a clip with a large nuisance component.
        speaker_gain: The exponent of the gain for a target whose clips have a low mutual cosine.
        min_strength: The lower bound of the strength.
        loss: A loss that replaces the default, and that computes the scores without gains. Each of
            its matrices with a row for each class starts at the class centroids, or at their
            negations if it is named `reciprocal`.
    """

    name = "robust"
    uses_shifts = True
    audits = True
    front_end: FrontEnd = FrontEnd()
    adapter: Adapter = Residual()
    anchors: Count = 50
    steps: Size = 40
    batch_size: Size = 64
    learning_rate: Weight = 0.02
    logit_scale: Weight = 11.0
    target_share: Fraction = 0.3
    clip_gain: Weight = 1.0
    speaker_gain: Weight = 0.5
    min_strength: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.1
    loss: Loss | None = None

    def unused_settings(self) -> set[str]:
        unused_names = super().unused_settings()
        if self.sampler.name in _UNWEIGHTED_SAMPLERS:
            unused_names.add("target_share")
        if self.loss:
            unused_names |= {"logit_scale", "clip_gain", "speaker_gain"}
            unused_names |= list_settings_unused_by(self.loss)
        return unused_names

    def prepare(self, enrolment: Enrolment) -> Shared:
        # Clips from `Model.adapt` have had their condition removed, and would bias the nuisance.
        enrolment = enrolment.labelled
        labels = enrolment.labels
        shifts = None if enrolment.shifts is None else enrolment.shifts.embeddings
        projection, mismatch = self.front_end.fit(
            enrolment.clips.embeddings, labels, len(enrolment.speakers), shifts
        )
        strength = max(mismatch, self.min_strength)
        target_rows, _, _ = projection(enrolment.targets.embeddings)
        speaker_gains = _compute_speaker_gains(
            target_rows, labels[: len(target_rows)], self.speaker_gain * strength
        )
        shared = projection.to_arrays() | {
            "strength": np.array(strength, np.float32),
            "speaker_gains": pad_rows(speaker_gains),
            "is_point": padded_mask(enrolment.class_count + self.anchors),
        }
        if self.loss:
            shared["is_class"] = padded_mask(enrolment.class_count)
        return shared

    def features(self, shared: Shared, table: Table) -> Rows:
        """Apply the projection to the embeddings of `table`.

        Args:
            shared: The result of `prepare`.
            table: The clips.

        Returns:
            A projected row for each clip, whose norm is the clip's gain.
        """
        projection = Projection.from_arrays(shared)

        def project_rows(embeddings: Rows) -> Rows:
            rows, nuisance_ratios, copy_ratios = projection(embeddings)
            min_ratio = 1 / MAX_CLIP_GAIN
            norm_ratios = nuisance_ratios.clip(min_ratio) * copy_ratios.clip(min_ratio)
            return rows * norm_ratios[:, None] ** -self.clip_gain

        if not isinstance(table.embeddings, np.ndarray):  # `Model.scorer` passes a tracer.
            return project_rows(table.embeddings)
        features = np.empty_like(table.embeddings)
        for start in range(0, len(features), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            features[block] = project_rows(table.embeddings[block])
        return features

    def job(self, enrolment: Enrolment, shared: Shared) -> Job:
        rows = self.features(shared, enrolment.clips)
        labels = enrolment.labels
        loss = self._resolve_loss()
        classes = _get_classes(shared)
        initial_points = pad_to(-compute_centroids(rows, labels), classes.anchored.shape)
        weights = compute_row_weights(labels, len(enrolment.speakers), self.target_share)
        return Job(
            init=Partial(_init_params, self.adapter, loss, classes, initial_points),
            loss=Partial(_compute_loss, self.adapter, loss, classes),
            optimizer=Partial(optax.sgd, self.learning_rate * float(shared["strength"])),
            data=(rows, labels),
            batches=self.sampler(labels, weights, self.batch_size, self.steps),
            ignores_padding=self.ignores_padding(self.adapter, loss),
        )

    def adapt(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return unit(self.adapter(params["adapter"], unit(x)))

    def score(self, shared: Shared, params: PyTree, x: Array) -> Array:
        z = self.adapt(shared, params, x)
        if self.loss:
            return self.loss.score(params["head"], z, _get_classes(shared))
        speaker_gains = shared["speaker_gains"]
        target_points = params["reciprocal"][: len(speaker_gains)]
        clip_gains = jnp.linalg.norm(x, axis=1, keepdims=True)
        return clip_gains * compute_spherical_logits(z, target_points, speaker_gains[:, None])

    def selection_points(self, enrolment: Enrolment, params: PyTree) -> dict[str, np.ndarray]:
        return get_selection_points(self._resolve_loss(), _get_head(params), enrolment.class_count)

    def _resolve_loss(self) -> Loss:
        return self.loss or SphericalRPL(logit_scale=self.logit_scale)


def _get_classes(shared: Shared) -> Classes:
    return Classes(shared.get("is_class", shared["is_point"]), shared["is_point"])


def _get_head(params: PyTree) -> PyTree:
    """Return the loss's parameters, which saved models keep at the top level for the default."""
    return params["head"] if "head" in params else {"reciprocal": params["reciprocal"]}


def _init_params(
    adapter: Adapter,
    loss: Loss,
    classes: Classes,
    initial_points: Float[Array, "points width"],
    key: PRNGKeyArray,
) -> PyTree:
    """Initialize each class's rows from `initial_points`, and leave the anchors' rows random."""
    adapter_key, head_key = jax.random.split(key)
    width = initial_points.shape[1]
    class_matrix_shapes = [(len(mask), width) for mask in classes]

    def set_class_rows(path: KeyPath, leaf: Array) -> Array:
        if leaf.shape not in class_matrix_shapes:
            return leaf
        sign = 1 if "reciprocal" in str(path) else -1
        rows = initial_points[: len(leaf)] * sign
        return jnp.where(rows.any(axis=1, keepdims=True), rows, leaf)

    head = jax.tree.map_with_path(set_class_rows, loss.init(head_key, width, classes))
    head_params = head if isinstance(loss, SphericalRPL) else {"head": head}
    return {"adapter": adapter.init(adapter_key, width), **head_params}


def _compute_loss(
    adapter: Adapter, loss: Loss, classes: Classes, params: PyTree, batch: PyTree, key: PRNGKeyArray
) -> PyTree:
    def apply_adapter(x: Array) -> tuple[Array, PyTree]:
        z, state = split_state(adapter(params["adapter"], unit(x), key))
        if z.shape != x.shape:
            raise InputError(
                f"the adapter must keep the {x.shape[1]} dimensions of its input, but its output "
                f"has {z.shape[1]}"
            )
        return unit(z), state

    rows, labels = batch
    losses, states = apply_loss(loss, classes, _get_head(params), apply_adapter, rows, labels, key)
    return losses, {name: state for name, state in states.items() if name in params}


def compute_row_weights(
    labels: Labels, target_count: int, target_share: float
) -> Float[np.ndarray, " rows"]:
    """Weight the targets equally and the negatives equally, regardless of their clip counts."""
    clip_counts = np.bincount(labels)
    negative_count = len(clip_counts) - target_count
    share = max(target_share, target_count / len(clip_counts))
    class_weights = np.where(
        labels < target_count, share / target_count, (1 - share) / max(1, negative_count)
    )
    return class_weights / clip_counts[labels]


def _compute_speaker_gains(
    rows: Rows, labels: Labels, exponent: float
) -> Float[np.ndarray, " targets"]:
    """Return gains above 1 for targets with a low within-class cosine, whose clips score low."""
    clip_counts = np.bincount(labels)
    class_means = compute_class_means(rows, labels)
    cosines = compute_within_class_cosines(class_means, clip_counts).clip(0.05)
    median_cosine = np.median(cosines[clip_counts > 1]) if clip_counts.max() > 1 else 1
    gains = (median_cosine / cosines) ** (exponent * (clip_counts - 1) / (clip_counts + 1))
    return gains.clip(1 / MAX_SPEAKER_GAIN, MAX_SPEAKER_GAIN).astype(np.float32)
