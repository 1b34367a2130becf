"""Restoring a model's recipe, and checking that custom code still computes what it did."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from rpl_jax.core.writing import PathLike
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.errors import InputError
from rpl_jax.recipes import Distilled, Recipe
from rpl_jax.system.fitting.candidates import Candidates


def has_custom_code(recipe: Recipe) -> bool:
    """Return whether `recipe` holds code, and so cannot be rebuilt from its JSON form."""
    try:
        return Recipe.of(json.loads(json.dumps(recipe.to_dict()))) != recipe
    except ValueError:
        return True


def resolve_recipe(record: dict[str, Any], recipe: Recipe | None, path: PathLike) -> Recipe:
    """Return the caller's `recipe` if it matches `record`, or without one the stored recipe."""
    if recipe is not None:
        if record["recipe"]["name"] == Distilled.name and not isinstance(recipe, Distilled):
            recipe = Recipe.of(record["recipe"] | {"teacher": recipe})
        if not recipe.matches(record["recipe"]):
            raise InputError(f"{path}: was fitted with another recipe: {record['recipe']}")
        return recipe
    if record["recipe_holds_code"]:
        raise InputError(
            f"{path}: was fitted with your own code, which a model does not store; "
            "load it with rpl_jax.load(path, recipe=...)"
        )
    try:
        return Recipe.of(record["recipe"])
    except InputError as error:
        raise InputError(f"{path}: {error}, or import the module that defines it") from error


def restore_custom_trees(
    arrays: dict[str, PyTree], seed_count: int, recipe: Recipe, enrolment: Enrolment, path: PathLike
) -> dict[str, PyTree]:
    """Return `arrays` in the containers that a custom `recipe` creates, such as named tuples."""
    try:
        shared = _fill_tree(recipe.prepare(enrolment), arrays["shared"])
        trees = arrays | {"shared": shared}
        job = recipe.job(enrolment, shared)
        if job is not None:
            param_shapes = jax.eval_shape(lambda: job.init(jax.random.key(0)))
            trees["params"] = _fill_tree(param_shapes, arrays["params"], (seed_count,))
    except (LookupError, TypeError) as error:
        raise _create_code_mismatch_error(path) from error
    return trees


def compute_reference_scores(candidates: Candidates) -> Float[np.ndarray, "clips targets"]:
    """Return a few scores of `candidates`, from which loading detects a change in custom code."""
    return candidates.scores(candidates.enrolment.targets[:4])[:, :8]


def check_reference_scores(
    candidates: Candidates, expected: Sequence[Sequence[float]], path: PathLike
) -> None:
    """Raise InputError unless `candidates` reproduces the `expected` reference scores."""
    tolerance = 0.05 if candidates.recipe.needs_frames else 0.001  # Frames are stored rounded.
    max_error = np.abs(compute_reference_scores(candidates) - expected).max()
    if max_error > tolerance * np.abs(expected).max():
        raise _create_code_mismatch_error(path)


def _fill_tree(template: PyTree, stored: PyTree, leading_shape: tuple[int, ...] = ()) -> PyTree:
    """Return the leaves of `stored`, a tree of dicts and lists, in the structure of `template`."""

    def find_leaf(key_path: jax.tree_util.KeyPath, leaf: jax.Array) -> np.ndarray:
        if 0 in np.shape(leaf):  # Empty arrays are not stored.
            return np.zeros((*leading_shape, *leaf.shape), leaf.dtype)
        node = stored
        for key in key_path:
            name = jax.tree_util.keystr((key,), simple=True)
            if isinstance(node, dict):
                children = {str(child_key): child for child_key, child in node.items()}
                node = children[name]
            else:
                node = node[int(name)]
        return np.asarray(node)

    return jax.tree.map_with_path(find_leaf, template)


def _create_code_mismatch_error(path: PathLike) -> InputError:
    return InputError(
        f"{path}: was fitted with other code than this recipe holds, and would score differently; "
        "load it with the classes and modules that it was fitted with"
    )
