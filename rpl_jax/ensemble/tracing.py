"""Passing functions and settings into a jitted program without compiling it again."""

import re
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
from jax import errors
from jaxtyping import PyTree

from rpl_jax.errors import InputError

ArrayLeaf = jax.Array | np.ndarray | np.generic

_TRACED_TYPES = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, float)
_LIBRARY_PATH = re.compile(r"[/\\](jax|flax|numpy|optax|equinox|rpl_jax[/\\]ensemble)[/\\]")


class _Unhashable:
    """A constant that is compared by identity, such as a Linen module that holds a list."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unhashable) and other.value is self.value


class Structure(NamedTuple):
    """The static content of a pytree: its layout, functions, integers and strings.

    Attributes:
        treedef: The layout of the pytree.
        constants: Each leaf in hashable form, or None for a leaf that is traced.
    """

    treedef: jax.tree_util.PyTreeDef
    constants: tuple[Hashable, ...]

    def build_tree(self, arrays: Sequence[ArrayLeaf]) -> PyTree:
        """Return the pytree that has `arrays` as its traced leaves."""
        remaining_arrays = iter(arrays)
        leaves: list[object] = []
        for constant in self.constants:
            if constant is None:
                leaves.append(next(remaining_arrays))
            elif isinstance(constant, _Unhashable):
                leaves.append(constant.value)
            else:
                leaves.append(constant)
        return self.treedef.unflatten(leaves)


def split_arrays(tree: PyTree) -> tuple[Structure, list[ArrayLeaf]]:
    """Split `tree` into its static structure and its arrays and floats, which are traced."""
    leaves, treedef = jax.tree.flatten(tree)
    constants = tuple(None if _is_traced_type(leaf) else to_constant(leaf) for leaf in leaves)
    structure = Structure(treedef, constants)
    traced_leaves = [leaf for leaf in leaves if _is_traced_type(leaf)]
    arrays = [np.float32(leaf) if isinstance(leaf, float) else leaf for leaf in traced_leaves]
    return structure, arrays


def to_constant(leaf: object) -> Hashable:
    """Return `leaf` in the form in which `Structure.constants` holds it."""
    try:
        hash(leaf)
    except TypeError:
        return _Unhashable(leaf)
    return leaf


def stack_trees(trees: Sequence[PyTree]) -> PyTree:
    """Stack the corresponding leaves of `trees` on a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def count_bytes(tree: PyTree) -> int:
    """Return the total size of the arrays, or abstract arrays, in `tree`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@contextmanager
def translate_tracer_errors() -> Iterator[None]:
    """Raise an InputError that names the user's line if code in this block concretizes a tracer."""
    try:
        yield
    except (
        errors.ConcretizationTypeError,
        errors.TracerIntegerConversionError,
        errors.TracerArrayConversionError,
    ) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not _LIBRARY_PATH.search(frame.filename)]
        frame = (user_frames or frames)[-1]
        raise InputError(
            f"{frame.filename}, line {frame.lineno}: needs the value of a float or an array, "
            "which is traced so that a sweep compiles once; use jax.numpy, with jnp.where(x > 0, "
            "a, b) instead of `if`, or annotate the setting as rpl_jax.Static[float]"
        ) from error


def _is_traced_type(leaf: object) -> bool:
    return isinstance(leaf, _TRACED_TYPES)
