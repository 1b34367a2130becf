"""Scoring on a CPU with the work that does not depend on the clips done once for each model."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from rpl_jax.core.backend import resolve_backend
from rpl_jax.data.vectors import Rows, normalize_rows
from rpl_jax.ensemble.buffers import allocate_aligned
from rpl_jax.ensemble.fusion import Applier, Apply
from rpl_jax.losses import SpeakerRPLv2
from rpl_jax.nn.adapters import MLP, NORM_EPSILON, Residual
from rpl_jax.recipes import ASNorm, Paper, Recipe, Robust
from rpl_jax.recipes.baselines import CohortStatistics, compute_cohort_statistics
from rpl_jax.recipes.recipe import Shared

_MIN_MATRIX_COLUMNS = 8

Layers = list[Float[np.ndarray, "seeds rows columns"]]


def create_score_applier(
    score: Apply, params: PyTree, devices: Sequence[jax.Device] | None
) -> Applier:
    """Return an applier of `score`, a result of `bind_score_function`, folded where that is faster.

    Only built-in code is folded, since a subclass may override any part of the score.
    """
    recipe: Recipe
    recipe, shared, column_count = cast(Partial, score).args
    if not (resolve_backend(devices).uses_cpu_kernels and recipe.is_built_in()):
        return Applier(score, params, devices)
    # The parameters of a seed that diverged are not finite.
    with np.errstate(over="ignore", invalid="ignore"):
        match recipe:
            case Paper(adapter=MLP(), loss=SpeakerRPLv2()):
                return Applier(_score_mlp, _fold_mlp(params, column_count), devices)
            case Robust(adapter=Residual(), loss=None):
                folded_params = _fold_residual(shared, params, column_count)
                return Applier(_score_residual, folded_params, devices)
            case ASNorm():
                return _create_as_norm_applier(recipe, shared, params, devices)
    return Applier(score, params, devices)


def _fold_mlp(params: PyTree, column_count: int) -> tuple[Layers, Layers]:
    """Return the transposed hidden layers of an `MLP`, and the linear maps from them to scores.

    The hidden layers absorb the centring of the layer norm. The last layer absorbs the reciprocal
    points, unless there are so many that two products are cheaper than one.
    """
    *hidden_weights, output_weights = map(np.asarray, params["adapter"])
    hidden_layers = [
        _subtract_aligned(weights.mT, weights.mean(axis=2)[:, None]) for weights in hidden_weights
    ]
    points = -np.asarray(params["head"]["reciprocal"])[:, :column_count]
    _, input_width, width = output_weights.shape
    if column_count * input_width > width * (input_width + column_count):
        return hidden_layers, [output_weights.mT, points]
    return hidden_layers, [points @ output_weights.mT]


def _score_mlp(layers: tuple[list[Array], list[Array]], rows: Array) -> Array:
    hidden_layers, linear_maps = layers
    # With a clip in each column, the products take about a tenth less time.
    x = jax.lax.optimization_barrier(rows.T)
    for weights in hidden_layers:
        x = _multiply_columns(weights, x)
        variances = jnp.square(x).mean(axis=0, keepdims=True)
        x = jax.nn.relu(x * jax.lax.rsqrt(variances + NORM_EPSILON))
    for weights in linear_maps:
        x = _multiply_columns(weights, x)
    return jax.lax.optimization_barrier(x).T


def _multiply_columns(weights: Array, x: Array) -> Array:
    """Return `weights @ x`, as matrix-vector products if `x` has too few columns for the kernel."""
    if x.shape[1] >= _MIN_MATRIX_COLUMNS:
        return weights @ x
    return jnp.stack([weights @ column for column in x.T], axis=1)


def _fold_residual(shared: Shared, params: PyTree, column_count: int) -> tuple[Layers, np.ndarray]:
    """Return the layers of `Residual`, and the targets' unit points scaled by their gains."""
    points = np.asarray(params["reciprocal"])[:, :column_count]
    unit_points = normalize_rows(points.reshape(-1, points.shape[2])).reshape(points.shape)
    gains = shared["speaker_gains"][None, :column_count, None]
    return params["adapter"], (-gains * unit_points).mT


def _score_residual(params: tuple[list[Array], Array], x: Array) -> Array:
    layers, points = params
    # `Residual` commutes with scaling, so only the scores need to be normalized.
    z = Residual()(layers, x)
    input_energy, output_energy = (jnp.square(y).sum(axis=1, keepdims=True) for y in (x, z))
    return z @ points * jnp.sqrt(input_energy / jnp.where(output_energy > 0, output_energy, 1))


def _create_as_norm_applier(
    recipe: ASNorm, shared: Shared, params: PyTree, devices: Sequence[jax.Device] | None
) -> Applier:
    """Return an applier that takes the highest cosines in NumPy, which selects them faster."""
    cohort = shared["cohort"][shared["in_cohort"]]
    compute_statistics = partial(compute_cohort_statistics, cohort=cohort, top=recipe.top)
    centroids = shared["centroids"]
    score = Partial(_score_as_norm, centroids, compute_statistics(centroids))
    return Applier(score, params, devices, lambda rows: (rows, compute_statistics(rows)))


def _score_as_norm(
    centroids: Rows,
    speaker_statistics: CohortStatistics,
    params: PyTree,
    clips: tuple[Array, CohortStatistics],
) -> Array:
    rows, clip_statistics = clips
    cosines = rows @ centroids.T
    return (speaker_statistics.standardize(cosines.T).T + clip_statistics.standardize(cosines)) / 2


def _subtract_aligned(minuend: np.ndarray, subtrahend: np.ndarray) -> np.ndarray:
    """Return the difference as a contiguous array that a CPU device need not copy."""
    return np.subtract(minuend, subtrahend, out=allocate_aligned(len(minuend), minuend))
