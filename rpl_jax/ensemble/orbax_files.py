"""Saving the fields of a result as an Orbax checkpoint."""

import os
from itertools import zip_longest
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import PyTree

from rpl_jax.core.writing import PathLike, create_exists_error, make_private, require_local_path
from rpl_jax.ensemble.models import format_path
from rpl_jax.errors import InputError

if TYPE_CHECKING:
    from etils.epath import Path

FORMAT = 1
_FORMAT_KEY = "rpl_jax_trained_format"


def save_fields(path: PathLike, fields: dict[str, PyTree], *, overwrite: bool) -> None:
    """Write `fields` to `path`, which `overwrite` allows to be an earlier such checkpoint."""
    import orbax.checkpoint as ocp

    directory = _resolve_path(path)
    if directory.exists():
        if not overwrite:
            raise create_exists_error(path)
        _read_format(path)  # Orbax would delete any directory.
    arguments = ocp.args.PyTreeSave(jax.tree.map(np.asarray, fields))
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(
                directory, args=arguments, force=overwrite, custom_metadata={_FORMAT_KEY: FORMAT}
            )
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise InputError(f"{path}: cannot be written: {error}") from error
    if not _is_url(path):
        make_private(require_local_path(path))


def load_fields(path: PathLike) -> dict[str, PyTree]:
    """Read the fields that `save_fields` wrote to `path`, with dicts and lists as containers."""
    import orbax.checkpoint as ocp

    if _read_format(path) > FORMAT:
        raise InputError(f"{path}: was saved by a later release; upgrade rpl_jax")
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(_resolve_path(path))
    except Exception as error:  # Orbax raises plain Exceptions, among others.
        raise InputError(f"{path}: the saved result is corrupt: {error}") from error


def restore_structure(path: PathLike, params: PyTree, template: PyTree) -> PyTree:
    """Return the stacked `params` from `path` in the containers of one member's `template`."""
    arrays = {format_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(params)}
    saved_shapes = sorted((name, array.shape[1:]) for name, array in arrays.items())
    expected_shapes = sorted(
        (format_path(keys), np.shape(leaf)) for keys, leaf in jax.tree.leaves_with_path(template)
    )
    for saved, expected in zip_longest(saved_shapes, expected_shapes):
        if saved != expected:
            raise InputError(f"{path}: holds the parameter {saved} where `like` has {expected}")
    return jax.tree.map_with_path(lambda keys, _: arrays[format_path(keys)], template)


def _read_format(path: PathLike) -> int:
    """Return the format of the result at `path`, or raise an InputError if there is none."""
    import orbax.checkpoint as ocp

    directory = _resolve_path(path)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.metadata(directory).custom_metadata[_FORMAT_KEY]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: holds no result that Trained.save wrote") from error


def _resolve_path(path: PathLike) -> "Path":
    from etils.epath import Path

    try:
        return Path(path) if _is_url(path) else Path(path).resolve()
    except KeyError as error:
        raise InputError(f"{path}: Orbax does not support the scheme {error}") from error


def _is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)
