"""The recipe of a distilled model: a single network that regresses an ensemble's fused scores."""

from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from rpl_jax.core.config import Size, Weight
from rpl_jax.core.machine import require_memory
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import Rows, normalize_rows
from rpl_jax.ensemble import Job, weighted_draws
from rpl_jax.errors import InputError
from rpl_jax.nn.adapters import MLP
from rpl_jax.recipes.recipe import Recipe, Shared
from rpl_jax.recipes.robust import compute_row_weights

CLIPS_PER_MIXTURE = 3
# The minimum probability that a clip of a mixture is a target's.
TARGET_SHARE = 0.5
_MIN_SCALE = 1e-6


class Distilled(Recipe):
    """One adapter that reproduces an ensemble's scores. Only `distill` creates such a model.

    The adapter is trained on the fused scores of noisy mixtures of enrolled and negative
    embeddings. It ignores an embedding's length, as the built-in recipes do by default.

    Attributes:
        teacher: The recipe of the ensemble, which `distill` sets. A refit trains it again.
        widths: The output dimension of each of the adapter's layers, which have SiLU activations.
        mixtures: The number of training examples.
        noise: The maximum norm of a mixture's noise, relative to the clips' deviation from their
            mean.
        steps: The number of AdamW steps.
        batch_size: The number of mixtures in a step.
        learning_rate: The initial learning rate, which has a cosine decay.
        weight_decay: The weight decay of AdamW.
    """

    name = "distilled"
    teacher: Recipe | None = None
    widths: Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)] = (256, 128, 128)
    mixtures: Size = 60_000
    noise: Weight = 2.0
    steps: Size = 3000
    batch_size: Size = 256
    learning_rate: Weight = 0.01
    weight_decay: Weight = 0.3

    @property
    def open_set(self) -> bool:
        return self.teacher is None or self.teacher.open_set

    @property
    def audits(self) -> bool:  # type: ignore[override]
        return self.teacher is not None and self.teacher.audits

    def prepare(self, enrolment: Enrolment) -> Shared:
        raise InputError(
            "the distilled recipe needs a fitted ensemble; run `rpl distill` (Model.distill) on a "
            "model of another recipe"
        )

    def draw_mixtures(self, enrolment: Enrolment) -> Table:
        """Draw the training examples, which are the same on every call.

        Args:
            enrolment: The clips to mix.

        Returns:
            An unlabelled table with `mixtures` rows, whose norm is the clips' median norm.

        Raises:
            InputError: If training on that many rows does not fit in memory.
        """
        random = np.random.default_rng(0)
        embeddings = enrolment.clips.embeddings
        # Training holds a few copies of the mixtures and of their scores.
        example_bytes = embeddings[0].nbytes + embeddings.itemsize * len(enrolment.speakers)
        require_memory(4 * self.mixtures * example_bytes, "distillation", "lower mixtures")
        rows = normalize_rows(embeddings)
        probabilities = compute_row_weights(enrolment.labels, len(enrolment.speakers), TARGET_SHARE)
        indices = random.choice(len(rows), (CLIPS_PER_MIXTURE, self.mixtures), p=probabilities)
        weights = random.dirichlet(np.ones(CLIPS_PER_MIXTURE), self.mixtures).astype(np.float32)
        noise_scales = self.noise * _compute_deviation(rows) * random.random(self.mixtures)
        mixtures = random.standard_normal((self.mixtures, rows.shape[1]), np.float32)
        mixtures *= noise_scales[:, None]
        for clip_indices, clip_weights in zip(indices, weights.T, strict=True):
            mixtures += clip_weights[:, None] * rows[clip_indices]
        median_norm = float(np.median(np.linalg.norm(embeddings.astype(np.float64), axis=1)))
        return Table(median_norm * normalize_rows(mixtures), source=enrolment.targets.source)

    def prepare_regression(
        self, mixtures: Table, scores: Float[np.ndarray, "mixtures targets"]
    ) -> tuple[Shared, Job]:
        """Create the job that regresses `scores` on `mixtures`.

        Args:
            mixtures: The result of `draw_mixtures`.
            scores: The ensemble's fused scores of `mixtures`.

        Returns:
            The shared arrays, which standardize the inputs and the scores, and the job. Its loss is
            the fraction of the scores' variance that is unexplained.
        """
        rows = normalize_rows(mixtures.embeddings)
        shared = {
            "input_mean": rows.mean(axis=0, keepdims=True),
            "input_scale": np.array(_compute_deviation(rows), np.float32),
            "score_mean": scores.mean(axis=0, keepdims=True),
            "score_scale": np.array(_compute_deviation(scores), np.float32),
        }
        standard_scores = (scores - shared["score_mean"]) / shared["score_scale"]
        return shared, Job(
            init=Partial(
                _init_params, MLP(widths=self.widths), mixtures.dimension, scores.shape[1]
            ),
            loss=_compute_loss,
            optimizer=Partial(_create_optimizer, self.learning_rate, self.weight_decay, self.steps),
            data=(self.features(shared, mixtures), standard_scores),
            batches=weighted_draws(
                np.ones(len(rows)), batch_size=self.batch_size, steps=self.steps
            ),
        )

    def features(self, shared: Shared, table: Table) -> Rows:
        return (normalize_rows(table.embeddings) - shared["input_mean"]) / shared["input_scale"]

    def adapt(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return _apply_adapter(params, x)

    def score(self, shared: Shared, params: PyTree, x: Array) -> Array:
        return shared["score_mean"] + shared["score_scale"] * _compute_standard_scores(params, x)


def _compute_deviation(rows: Rows) -> float:
    """Return the root mean square of the standard deviations of the columns of `rows`."""
    return max(float(rows.var(axis=0).mean()) ** 0.5, _MIN_SCALE)


def _init_params(adapter: MLP, dimension: int, target_count: int, key: PRNGKeyArray) -> PyTree:
    return {
        "adapter": adapter.init(key, dimension),
        "points": jnp.zeros((adapter.widths[-1], target_count)),
        "skip": jnp.zeros((dimension, target_count)),
        "bias": jnp.zeros((1, target_count)),
    }


def _apply_adapter(params: PyTree, x: Array) -> Array:
    # The mean of many ReLU networks is nearly smooth, so a smooth activation fits it better.
    for weights in params["adapter"]:
        x = jax.nn.silu(x @ weights)
    return x


def _compute_standard_scores(params: PyTree, x: Array) -> Array:
    return _apply_adapter(params, x) @ params["points"] + x @ params["skip"] + params["bias"]


def _compute_loss(params: PyTree, batch: PyTree, key: PRNGKeyArray) -> Array:
    x, expected_scores = batch
    return optax.squared_error(_compute_standard_scores(params, x), expected_scores).mean(axis=1)


def _create_optimizer(
    learning_rate: float, weight_decay: float, step_count: int
) -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(learning_rate, step_count)
    return optax.adamw(schedule, weight_decay=weight_decay)
