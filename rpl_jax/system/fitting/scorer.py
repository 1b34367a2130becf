"""A model's scores as a pure function, for `jit`, `vmap`, `grad` and `jax.export`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from rpl_jax.data.table import Table
from rpl_jax.recipes import FrameRecipe, Recipe
from rpl_jax.recipes.symbolic_segments import pool_symbolic_segments
from rpl_jax.system.fitting.candidates import Candidates

Scorer = Callable[[Float[Array, "..."]], Float[Array, "*clips speakers"]]


def build_scorer(candidates: Candidates) -> Scorer:
    """Return a traceable function from one clip or a batch to the fused scores of `candidates`."""
    recipe = candidates.recipe
    clip_rank = 3 if recipe.needs_frames else 1
    trained = candidates.trained[candidates.kept]
    # The parameters are transferred once, even if this function is called within a trace.
    with jax.ensure_compile_time_eval():
        trained = trained.replace(params=jax.tree.map(jnp.asarray, trained.params))
    kept = candidates.replace(trained=trained, weights=candidates.weights[candidates.kept])

    def score_clips(x: Array) -> Array:
        x = jnp.asarray(x, jnp.float32)
        if x.ndim == clip_rank:
            return score_clips(x[None])[0]
        with jax.default_matmul_precision("highest"):
            if supports_symbolic_time(recipe) and jax.export.is_symbolic_dim(x.shape[1]):
                return jax.lax.map(partial(_score_symbolic_frames, kept, recipe), x)
            # A real `Table` validates its arrays on the host, which fails on tracers.
            frames = list(x) if recipe.needs_frames else None
            table = cast(Table, SimpleNamespace(embeddings=x, frames=frames, source="the input"))
            row_scores = _score_rows(kept, recipe.features(kept.shared, table))
            candidate_scores = recipe.per_clip(table, cast(np.ndarray, row_scores)).swapaxes(0, 1)
            return kept.fused(cast(Array, candidate_scores))

    return score_clips


def build_batch_scorer(candidates: Candidates) -> Scorer:
    """Return a scorer of batches that never shows the recipe's code a symbolic batch size."""
    scorer = build_scorer(candidates)
    if candidates.recipe.needs_frames:
        return partial(jax.lax.map, scorer)  # A loop bounds the memory of the attention.
    return jax.vmap(scorer)


def supports_symbolic_time(recipe: Recipe) -> TypeGuard[FrameRecipe]:
    """Return whether `recipe` segments frames as `pool_symbolic_segments` does."""
    recipe_class = type(recipe)
    return (
        isinstance(recipe, FrameRecipe)
        and recipe_class.features is FrameRecipe.features
        and recipe_class.per_clip is FrameRecipe.per_clip
    )


def _score_rows(candidates: Candidates, features: PyTree) -> Float[Array, "rows seeds speakers"]:
    score_candidates = jax.vmap(candidates.score, in_axes=(0, None), out_axes=1)
    return score_candidates(candidates.params, features)[..., : len(candidates.enrolment.speakers)]


def _score_symbolic_frames(
    candidates: Candidates, recipe: FrameRecipe, frames: Float[Array, "time layers width"]
) -> Float[Array, " speakers"]:
    """Return the fused scores of one clip, whose number of `frames` is symbolic."""

    def score_segment(segment: tuple[Array, Array]) -> Float[Array, "1 seeds speakers"]:
        pooled_frames, mask = segment
        tokens = recipe.tokens(candidates.shared, cast(np.ndarray, pooled_frames))
        return _score_rows(candidates, (tokens[None], mask[None]))

    segments = pool_symbolic_segments(frames, recipe.stride, recipe.max_segment_tokens)
    candidate_scores = jax.lax.map(score_segment, segments).mean(axis=0).swapaxes(0, 1)
    return candidates.fused(candidate_scores)[0]
