"""Separating a model into trainable arrays, state and static content."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, PyTree

from rpl_jax.core.values import Value
from rpl_jax.ensemble.tracing import ArrayLeaf, Structure, to_constant
from rpl_jax.errors import InputError

if TYPE_CHECKING:
    from flax.nnx import GraphDef

MODEL_STATE_NAMES = ("batch_stats", "buffers")

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)


class _ArrayLocation(NamedTuple):
    """The entry of `PackedModel.arrays` that holds a leaf, and its generator if it is a key."""

    collection: str
    name: str
    key_implementation: Any


class _Definition(NamedTuple):
    """The static content of a model. `graph` is None unless it is an NNX module."""

    structure: Structure
    locations: tuple[_ArrayLocation, ...]
    graph: "GraphDef[Any] | None"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PackedModel(Value):
    """A Flax NNX module, or a tree with static leaves, as a pytree that holds only arrays.

    `TrainState.params` and `Trained.params` have this type if `Job.init` returns such a model.
    Every function that you pass to this package receives the model itself.

    Attributes:
        arrays: The trainable arrays by name under `params`, and all others under `buffers`.
        definition: The static content of the model.
    """

    arrays: dict[str, dict[str, Any]]
    definition: _Definition = field(metadata={"static": True}, repr=False)

    def unpack(self, *, is_training: bool = False) -> Any:
        """Rebuild the model.

        Args:
            is_training: Whether an NNX module stays in the mode in which `Job.init` returned it.
                By default, dropout is off and batch norm uses its running averages.

        Returns:
            A new model of the type that `Job.init` returned.
        """
        structure, locations, graph = self.definition
        leaves = []
        for collection, name, key_implementation in locations:
            leaf = jnp.asarray(self.arrays[collection][name])
            if key_implementation is not None:
                leaf = jax.random.wrap_key_data(leaf, impl=key_implementation)
            leaves.append(leaf)
        tree = structure.build_tree(leaves)
        if graph is None:
            return tree
        from flax import nnx

        module = nnx.merge(graph, *tree)
        if not is_training:
            module.eval()
        return module


def pack_model(model: PyTree) -> PyTree:
    """Return `model` if it holds only floats and state, and otherwise a `PackedModel` of it."""
    if isinstance(model, PackedModel):
        return model
    if _is_nnx_module(model):
        return _pack_nnx_module(model)
    _check_nested_modules(model)
    leaves = jax.tree.leaves_with_path(model)
    if all(_is_plain_leaf(path, leaf) for path, leaf in leaves):
        return model
    packed = _pack_tree(model)
    if not packed.arrays["params"]:
        raise InputError(
            "the model has nothing to train: in a tree with integers or functions among its "
            "leaves, Python numbers are static; use floating-point arrays, such as jnp.zeros(())"
        )
    return packed


def unpack_model(params: PyTree, *, is_training: bool = False) -> PyTree:
    """Return the model that `pack_model` converted to `params`."""
    return params.unpack(is_training=is_training) if isinstance(params, PackedModel) else params


def remove_model_state(params: PyTree) -> PyTree:
    """Return `params` with None for every leaf that is model state."""
    return jax.tree.map_with_path(
        lambda path, leaf: None if _is_model_state(path) else leaf, params
    )


def get_next_model_state(params: PyTree, model: PyTree, updates: PyTree) -> PyTree:
    """Return the state of `params` after a call of the loss, with None for every other leaf.

    Args:
        params: The parameters before the call.
        model: The unpacked `params` that the loss received. An NNX module updates itself.
        updates: The new state that the loss returned.
    """
    if not isinstance(params, PackedModel):
        return _apply_state_updates(params, updates)
    if params.definition.graph is None:
        repacked = _pack_tree(merge_trees(_apply_state_updates(model, updates), model))
    else:
        _apply_state_updates({}, updates)
        repacked = _pack_nnx_module(model)
    # Variables that the call added, as `sow` does, are not carried to the next step.
    buffers = {name: repacked.arrays["buffers"][name] for name in params.arrays["buffers"]}
    no_params = dict.fromkeys(params.arrays["params"])
    return params.replace(arrays={"params": no_params, "buffers": buffers})


def merge_trees(tree: PyTree, defaults: PyTree) -> PyTree:
    """Replace each None in `tree` with the corresponding leaf of `defaults`."""
    return jax.tree.map(
        lambda leaf, default: default if leaf is None else leaf,
        tree,
        defaults,
        is_leaf=lambda node: node is None,
    )


def format_path(path: KeyPath) -> str:
    """Return the name of the leaf at `path`, such as `layers/0/kernel`."""
    return keystr(path, simple=True, separator="/")


def is_random_key(leaf: ArrayLeaf) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _pack_nnx_module(module: Any) -> PackedModel:
    from flax import nnx

    graph, *states = nnx.split(module, nnx.Param, ...)
    leaves, treedef = jax.tree.flatten_with_path(states)
    entries = []
    for (state_index, *path), leaf in leaves:
        collection = "buffers" if state_index.idx else "params"
        name = format_path(tuple(path)).removesuffix("/value")
        entries.append((collection, name, jnp.asarray(leaf)))
    return _assemble_model(entries, Structure(treedef, (None,) * len(leaves)), graph)


def _pack_tree(tree: PyTree) -> PackedModel:
    """Pack `tree` as Equinox filters it: only its floating-point arrays are trained."""
    leaves, treedef = jax.tree.flatten_with_path(tree)
    entries = []
    constants: list[Hashable] = []
    for path, leaf in leaves:
        if isinstance(leaf, _ARRAY_TYPES) or _is_model_state(path):
            collection = "buffers" if _is_model_state(path) else "params"
            entries.append((collection, format_path(path), jnp.asarray(leaf)))
            constants.append(None)
        else:
            constants.append(to_constant(leaf))
    return _assemble_model(entries, Structure(treedef, tuple(constants)), None)


def _assemble_model(
    entries: list[tuple[str, str, Array]], structure: Structure, graph: "GraphDef[Any] | None"
) -> PackedModel:
    """Return the `PackedModel` of `entries`, which are each a collection, a name and an array."""
    arrays: dict[str, dict[str, Array]] = {"params": {}, "buffers": {}}
    locations = []
    for collection, name, array in entries:
        key_implementation = None
        if is_random_key(array):
            key_implementation = jax.random.key_impl(array)
            array = jax.random.key_data(array)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            collection = "buffers"
        arrays[collection][name] = array
        locations.append(_ArrayLocation(collection, name, key_implementation))
    return PackedModel(arrays, _Definition(structure, tuple(locations), graph))


def _is_nnx_module(value: object) -> bool:
    # Importing NNX is slow, and no module can exist before it is imported.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Module)


def _check_nested_modules(tree: PyTree) -> None:
    """Raise an InputError if an NNX module inside `tree` has state, which would be trained."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_nnx_module):
        if _is_nnx_module(node) and _pack_nnx_module(node).arrays["buffers"]:
            raise InputError(
                f"Job.init returns an NNX module with state at {keystr(path)}; return a single "
                "module, such as an nnx.Dict, that holds the whole model"
            )


def _is_plain_leaf(path: KeyPath, leaf: object) -> bool:
    if isinstance(leaf, _ARRAY_TYPES):
        is_state = _is_model_state(path) and not is_random_key(leaf)
        return is_state or jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float) or _is_model_state(path)


def _is_model_state(path: KeyPath) -> bool:
    return any(getattr(entry, "key", None) in MODEL_STATE_NAMES for entry in path)


def _apply_state_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Return the model state of `params` after `updates`, with None for every other leaf."""
    old_state = {
        path: leaf for path, leaf in jax.tree.leaves_with_path(params) if _is_model_state(path)
    }
    new_state = dict(jax.tree.leaves_with_path(updates))
    unknown_paths = new_state.keys() - old_state.keys()
    if unknown_paths:
        raise InputError(
            f"Job.loss returns {keystr(unknown_paths.pop())} as state, but state must be an entry "
            f"of the parameters named {' or '.join(MODEL_STATE_NAMES)}; to log a value, return "
            "`loss, {name: value}`"
        )
    if old_state and all(new_state.get(path, leaf) is leaf for path, leaf in old_state.items()):
        raise InputError(
            f"Job.loss never updates the state {keystr(next(iter(old_state)))}; run batch norm in "
            "training mode, as `y, state = module.apply(params, x, train=True, "
            "mutable='batch_stats')`, and return `losses, state`"
        )
    return jax.tree.map_with_path(lambda path, _: new_state.get(path, old_state.get(path)), params)
