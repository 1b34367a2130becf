"""A directory with a JSON record and an Orbax checkpoint, which is updated atomically.

The record names its checkpoint. A save marks the old and the new checkpoint as removable, writes
the new one, replaces the record, and then removes the old checkpoint and the marks. A process that
is killed at any step therefore leaves the old content or the new. Its stale files are removed by
the next process that takes the write lock. Reading never modifies the directory.
"""

import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from rpl_jax.core.machine import require_memory
from rpl_jax.core.writing import (
    TEMPORARY_PREFIX,
    PathLike,
    create_exists_error,
    make_private,
    replace_file_atomically,
    require_local_path,
)
from rpl_jax.errors import InputError
from rpl_jax.system.storage.checkpoint_reader import read_checkpoint

if TYPE_CHECKING:
    from filelock import BaseFileLock

RECORD_FILENAME = "model.json"
_LOCK_FILENAME = ".lock"
_CHECKPOINT_PREFIX = "arrays-"
_CHECKPOINT_NAME = re.compile(f"{_CHECKPOINT_PREFIX}[0-9a-f]{{8}}")
_MARK_PREFIX = ".rpl-own-"


def check_destination(path: PathLike, *, overwrite: bool = False) -> Path:
    """Return `path` if a model can be saved there. `overwrite` permits replacing only a model."""
    path = require_local_path(path)
    if path.is_dir() and set(path.iterdir()) <= {path / _LOCK_FILENAME, *_list_stale_entries(path)}:
        return path
    # A corrupt record names no checkpoint, but the directory is still recognizable as a model.
    has_model_files = (path / RECORD_FILENAME).exists() and any(
        path.glob(f"{_CHECKPOINT_PREFIX}*/manifest.ocdbt")
    )
    if path.exists() and not (_read_checkpoint_name(path) or has_model_files):
        raise InputError(f"{path}: already exists and is not a model; choose another path")
    if os.path.lexists(path) and not overwrite:
        raise create_exists_error(path)
    return path


@contextmanager
def model_lock(path: PathLike) -> Iterator[None]:
    """Block other processes from saving to `path` for the duration of a `with` block.

    Hold the lock from loading a model until its update is saved, so that no concurrent update is
    lost. Acquiring it also removes any stale files that an interrupted save left in the model.

    Args:
        path: The model's directory.

    Returns:
        A context manager that holds the lock. The model can be saved inside it.

    Raises:
        InputError: If `path` is a URL.
    """
    directory = require_local_path(path).absolute()
    with _create_lock(directory):
        checkpoint_name = _read_checkpoint_name(directory)
        if checkpoint_name and (directory / checkpoint_name).is_dir():
            _remove_stale_entries(directory)
        yield


def write_model_directory(
    path: PathLike, record: dict[str, object], arrays: PyTree, *, overwrite: bool
) -> None:
    """Save `record` and `arrays`. With several hosts, each must pass the same shared `path`."""
    import orbax.checkpoint as ocp

    directory = check_destination(path, overwrite=overwrite).absolute()
    checkpoint_name = _generate_checkpoint_name()
    record = {**record, "arrays": checkpoint_name}
    is_primary_host = jax.process_index() == 0
    with ExitStack() as exit_stack:
        try:
            if is_primary_host:
                if not directory.exists():
                    exit_stack.callback(_remove_if_unused, directory)
                directory.mkdir(parents=True, exist_ok=True)
                make_private(directory)
                exit_stack.enter_context(_create_lock(directory))
                # Another process may have saved here while this one waited for the lock.
                check_destination(path, overwrite=overwrite)
                exit_stack.callback(_remove_stale_entries, directory)
                replaced_name = _read_checkpoint_name(directory)
                record["replaced"] = replaced_name
                for name in filter(None, (checkpoint_name, replaced_name)):
                    (directory / f"{_MARK_PREFIX}{name}").touch()
            checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
            checkpointer.save(directory / checkpoint_name, arrays)
        except InputError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise InputError(f"{path}: cannot be written: {_describe_error(error)}") from error
        if is_primary_host:
            _make_checkpoint_private(directory / checkpoint_name)
            record["checksum"] = _compute_checksum(record, arrays)
            with replace_file_atomically(
                directory / RECORD_FILENAME, private=True
            ) as temporary_path:
                temporary_path.write_text(json.dumps(record, indent=1), encoding="utf-8")
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("model saved")


def read_model_directory(
    path: PathLike, restore: Callable[[dict[str, Any], PyTree], PyTree], *, max_format: int
) -> tuple[dict[str, Any], PyTree]:
    """Return the record and the arrays at `path`, verified against their checksum.

    A checkpoint holds plain dicts and lists. `restore` converts the record and those containers to
    the tree that was saved.
    """
    directory = require_local_path(path).absolute()
    record_path = directory / RECORD_FILENAME
    if not record_path.is_file():
        cause = (
            f"is not a model (it has no {RECORD_FILENAME})"
            if directory.exists()
            else "no such model"
        )
        raise InputError(f"{path}: {cause}")
    record_bytes = record_path.read_bytes()
    try:
        record = json.loads(record_bytes)
        if record["format"] > max_format:
            raise InputError(
                f"{path}: has format {record['format']}, from a newer rpl_jax; this version reads "
                f"up to format {max_format}, so upgrade it"
            )
        checkpoint_directory = directory / record["arrays"]
        byte_count = sum(file.stat().st_size for file in checkpoint_directory.rglob("*"))
        require_memory(2 * byte_count, path, "load it on a machine with more memory")
        arrays = restore(record, read_checkpoint(checkpoint_directory))
        if record.pop("checksum") != _compute_checksum(record, arrays):
            raise ValueError("its content does not match its checksum")
    except InputError:
        raise
    except Exception as error:  # Corrupt content can cause any error.
        if record_path.read_bytes() != record_bytes:  # Another process has just saved over it.
            return read_model_directory(path, restore, max_format=max_format)
        raise InputError(f"{path}: the model is corrupt: {_describe_error(error)}") from error
    return record, arrays


def _create_lock(directory: Path) -> "BaseFileLock":
    """Return the reentrant write lock of `directory`."""
    from filelock import FileLock

    return FileLock(directory.resolve() / _LOCK_FILENAME, is_singleton=True)


def _generate_checkpoint_name() -> str:
    """Return a random checkpoint name that is the same on every host."""
    token = secrets.randbits(31)
    if jax.process_count() > 1:
        token = int(multihost_utils.broadcast_one_to_all(np.int32(token)))
    return f"{_CHECKPOINT_PREFIX}{token:08x}"


def _make_checkpoint_private(checkpoint_directory: Path) -> None:
    for entry in [checkpoint_directory, *checkpoint_directory.rglob("*")]:
        make_private(entry)
        if entry.name == "commit_success.txt":  # Orbax writes the absolute path into this file.
            entry.write_bytes(b"")


def _compute_checksum(record: dict[str, object], arrays: PyTree) -> int:
    checksum = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    for array in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _read_checkpoint_name(directory: Path, key: str = "arrays") -> str | None:
    """Return the checkpoint name under `key` in the record of `directory`, or None if invalid."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        name = json.loads((directory / RECORD_FILENAME).read_bytes())[key]
        return name if _CHECKPOINT_NAME.fullmatch(name) else None
    return None


def _list_stale_entries(directory: Path) -> list[Path]:
    """Return what saves have left in `directory` beside the current checkpoint, marks last.

    A checkpoint is stale only if it has a mark or the record names it as the replaced one. Nothing
    is stale while the record is unreadable, because any checkpoint may be the current one.
    """
    current_name = _read_checkpoint_name(directory)
    if current_name is None and (directory / RECORD_FILENAME).exists():
        return []
    marks = list(directory.glob(f"{_MARK_PREFIX}*"))
    names = {mark.name.removeprefix(_MARK_PREFIX) for mark in marks}
    names.add(_read_checkpoint_name(directory, "replaced") or "")
    patterns = [f"{TEMPORARY_PREFIX}*"]
    for name in names:
        if name != current_name and _CHECKPOINT_NAME.fullmatch(name):
            patterns += [name, f"{name}.orbax-*"]
    return [entry for pattern in patterns for entry in directory.glob(pattern)] + marks


def _remove_stale_entries(directory: Path) -> None:
    for entry in _list_stale_entries(directory):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink()


def _remove_if_unused(directory: Path) -> None:
    with suppress(OSError):
        if not (directory / RECORD_FILENAME).exists():
            (directory / _LOCK_FILENAME).unlink(missing_ok=True)
            directory.rmdir()


def _describe_error(error: Exception) -> str:
    """Return the cause of `error` in one line, without TensorStore's annotations."""
    error_code = re.search(r"os_error_code='(\d+)'", str(error))
    if error_code:
        return os.strerror(int(error_code[1]))
    summary = re.split(r"\n| \[", str(error))[0][:200]
    return getattr(error, "strerror", None) or summary or type(error).__name__
