"""Helpers that read a user's files and report every failure as a one-line `InputError`."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rpl_jax.core.machine import require_memory
from rpl_jax.core.writing import check_input
from rpl_jax.errors import InputError


@contextmanager
def translate_read_errors(name: object, kind: str) -> Iterator[None]:
    """Convert any failure in this block to an `InputError` with the file's `name` and `kind`."""
    if isinstance(name, Path):
        check_input(name)
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Parsers raise almost any exception type on corrupt input.
        cause = getattr(error, "strerror", None) or str(error) or "it is corrupt"
        if "allow_pickle" in cause or "Python objects" in cause:
            cause = "it holds pickled objects, which are never loaded; save plain numbers and text"
        raise InputError(f"{name}: cannot be read as {kind}: {' '.join(cause.split())}") from error


def read_text(path: Path) -> str:
    """Return the text of the UTF-8 or UTF-16 file `path`, decompressed if it ends in `.gz`.

    Legacy code pages are refused, since they cannot be detected reliably.
    """
    from charset_normalizer import from_bytes

    with translate_read_errors(path, "text"):
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
        text = from_bytes(data, cp_isolation=["utf_8", "utf_16"], threshold=9).best()
    if text is None:
        raise InputError(f"{path}: is not Unicode text; save it as UTF-8 (in Excel, CSV UTF-8)")
    return str(text)


def resolve_listed_path(entry: str, listing: Path) -> Path:
    """Resolve the path `entry` that the file `listing` contains.

    It is relative to the directory of `listing`, unless it exists only in the working directory.
    """
    path = Path(entry.replace("\\", "/")).expanduser()
    listing_relative_path = listing.parent / path
    if not listing_relative_path.exists() and path.exists():
        return path
    return listing_relative_path


def check_memory(required_bytes: int, name: object) -> None:
    """Raise an `InputError` if `required_bytes` of the table `name` do not fit in memory."""
    require_memory(required_bytes, name, "split it into tables of fewer clips")
