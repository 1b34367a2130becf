"""Atomic writes of files and directories, which never replace an input."""

import os
import re
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from rpl_jax.errors import InputError

PathLike = str | os.PathLike[str]
TEMPORARY_PREFIX = ".rpl-draft-"
MAX_ACCESSED_FILES = 100_000
# The files of a saved model or sweep, which no other output may replace.
_STORAGE_FILE_PATTERN = re.compile(
    r"/(model\.json|(sweep|call-\w{32})\.json|(cell|rows|scores)-[\da-f-]{5,}\.npz|arrays-[0-9a-f]{8}/.+)$"
)
# `Path` collapses the two slashes after a scheme. A single letter is a Windows drive.
_URL_PATTERN = re.compile(r"[A-Za-z][\w+.-]+:/")

# For the files that this process has most recently read or written, whether each is an input.
_accessed_files: OrderedDict[tuple[int, ...], bool] = OrderedDict()
# The existing files that `check_output` has accepted within a `protect_inputs` block.
_pending_outputs: ContextVar[list[Path] | None] = ContextVar("rpl_jax_outputs", default=None)


@contextmanager
def protect_inputs() -> Iterator[None]:
    """Within this block, refuse to read a file that `check_output` has accepted as an output."""
    token = _pending_outputs.set([])
    try:
        yield
    finally:
        _pending_outputs.reset(token)


def require_local_path(path: PathLike) -> Path:
    """Return `path` as a `Path`. A URL is refused, since it would become a local directory."""
    path_text = os.fspath(path)
    if _URL_PATTERN.match(path_text):
        raise InputError(f"{path_text}: is a URL; give a local path, or mount that store")
    return Path(path)


def check_input(path: Path) -> None:
    """Raise if an output is about to replace `path`, and protect `path` from later outputs."""
    with suppress(OSError, ValueError):  # The read itself reports a missing file or a bad name.
        _record_access(path, is_input=True)
    for output_path in _pending_outputs.get() or ():
        with suppress(OSError):
            if output_path.samefile(path):
                raise _create_input_conflict_error(output_path)


def check_output(path: PathLike, *, overwrite: bool = False, may_be_input: bool = False) -> Path:
    """Check that a file may be written at `path`. Call this before long work, so as to fail early.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced.
        may_be_input: Whether the output may be a new version of a file that this process has read.

    Returns:
        `path` as a `Path`.

    Raises:
        InputError: If `path` is a URL, is not a regular file, belongs to a saved model or sweep, or
            is a file that `overwrite` and `may_be_input` do not allow to be replaced.
    """
    path = require_local_path(path)
    if not os.path.lexists(path):
        return path
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is a directory or a device; name a file")
    if _is_storage_file(path.resolve()):
        raise InputError(f"{path}: is part of a saved model or sweep; name another file")
    if not overwrite:
        raise create_exists_error(path)
    if not may_be_input and path.exists() and _accessed_files.get(_get_file_id(path)):
        raise _create_input_conflict_error(path)
    pending_outputs = _pending_outputs.get()
    if pending_outputs is not None:
        pending_outputs.append(path)
    return path


def create_exists_error(path: PathLike) -> InputError:
    """Return the error for an output `path` that exists although `overwrite` is False."""
    return InputError(f"{path}: already exists; pass --overwrite (overwrite=True) to replace it")


@contextmanager
def write_file_atomically(
    path: PathLike, *, overwrite: bool = False, private: bool = False, may_be_input: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, and move the file written there to `path` if the block succeeds.

    `overwrite` and `may_be_input` are passed to `check_output`. If `private` is True, only the
    file's owner can read it.
    """
    destination = check_output(path, overwrite=overwrite, may_be_input=may_be_input)
    with replace_file_atomically(destination, private=private) as temporary_path:
        yield temporary_path
        check_output(path, overwrite=overwrite, may_be_input=may_be_input)
    _record_access(destination, is_input=False)


@contextmanager
def replace_file_atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Write like `write_file_atomically` without its checks, for files that the library owns."""
    destination = path.resolve()
    with _create_temporary_directory(destination.parent, path) as temporary_directory:
        temporary_path = temporary_directory / destination.name
        yield temporary_path
        if private:
            make_private(temporary_path)
        _commit_path(temporary_path, destination)


@contextmanager
def write_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a staging directory, and move its contents into `path` if the block succeeds.

    An existing directory is written into rather than replaced, since it may be a mount point or
    the working directory.
    """
    destination = require_local_path(path).resolve()
    is_existing = destination.exists()
    parent = destination if is_existing else destination.parent
    with _create_temporary_directory(parent, path) as temporary_directory:
        staging_directory = temporary_directory / "staging"
        staging_directory.mkdir()
        yield staging_directory
        sources = sorted(staging_directory.iterdir()) if is_existing else [staging_directory]
        for source in sources:
            _commit_path(source, check_output(destination / source.relative_to(staging_directory)))


def make_private(path: Path) -> None:
    """Restrict the file or directory `path` to its owner, if the file system has permissions."""
    with suppress(OSError):
        path.chmod(0o700 if path.is_dir() else 0o600)


def _create_input_conflict_error(path: Path) -> InputError:
    return InputError(f"{path}: is also an input, so it is not replaced; name another file")


def _record_access(path: Path, *, is_input: bool) -> None:
    """Record the first access to `path`, so that an output can be read and then rewritten."""
    _accessed_files.setdefault(_get_file_id(path), is_input)
    if len(_accessed_files) > MAX_ACCESSED_FILES:
        _accessed_files.popitem(last=False)


def _get_file_id(path: Path) -> tuple[int, ...]:
    """Identify a file by its inode and, since inodes are reused, its modification time."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _is_storage_file(path: Path) -> bool:
    match = _STORAGE_FILE_PATTERN.search(path.as_posix())
    if not match:
        return False
    directory = Path(path.as_posix()[: match.start() + 1])
    return (directory / "sweep.json").exists() or any(directory.glob("arrays-*/manifest.ocdbt"))


@contextmanager
def _create_temporary_directory(parent: Path, output_path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, and report an `OSError` against `output_path`."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=TEMPORARY_PREFIX) as directory:
            yield Path(directory)
    except OSError as error:
        raise InputError(f"{output_path}: cannot be written: {error.strerror or error}") from error


def _commit_path(source: Path, destination: Path) -> None:
    """Flush the file or directory `source` to disk, and rename it to `destination`."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    source.replace(destination)
