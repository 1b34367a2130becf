"""The feature cache, which stores each clip's encoder output for later commands."""

import sqlite3
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self, TypedDict

import diskcache
import numpy as np
import safetensors.numpy

from rpl_jax.core.machine import get_cache_directory
from rpl_jax.errors import InputError, warn

Features = dict[str, np.ndarray]

DEFAULT_LIMIT_BYTES = 10 * 10**9
_CHECKSUM_BYTES = 4
_LOCK_TIMEOUT_SECONDS = 60
_RETRY_SECONDS = 0.01
# SQLite's write-ahead log and memory-mapped files are unsafe on NFS. Checksums replace syncing.
_SETTINGS = {"sqlite_journal_mode": "truncate", "sqlite_mmap_size": 0, "sqlite_synchronous": 0}
_DATABASE_FILES = ("cache.db", "cache.db-journal", "cache.db-wal", "cache.db-shm")
_VALUE_FILE_PATTERN = "/".join("[0-9a-f]" * digit_count for digit_count in (2, 2, 28)) + ".val"
# The SQLite errors that do not indicate a corrupt database.
_TRANSIENT_ERROR_NAMES = (
    "SQLITE_BUSY",
    "SQLITE_LOCKED",
    "SQLITE_FULL",
    "SQLITE_IOERR",
    "SQLITE_READONLY",
    "SQLITE_CANTOPEN",
    "SQLITE_PERM",
    "SQLITE_NOMEM",
    "SQLITE_PROTOCOL",
)


class CacheUsage(TypedDict):
    """The cache's directory, its entry count, and its size and size limit in bytes."""

    directory: str
    entries: int
    bytes: int
    limit: int


class FeatureCache:
    """The cache in `$RPL_CACHE_DIR/features`, or else in the user's cache directory.

    Above the size limit, the oldest entries are evicted. A corrupt database is recreated empty.
    """

    def __init__(self) -> None:
        self.directory = get_cache_directory() / "features"
        self._store: diskcache.Cache | None = None
        self._run_operation(lambda store: None)  # Open it now, so that a failure is reported early.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_store()

    def get(self, key: str) -> Features | None:
        """Return the features stored under `key`, or None if they are missing or corrupt."""
        stored = self._run_operation(lambda store: store.get(key, retry=True))
        if not isinstance(stored, bytes):
            return None
        content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(key, content):
            return None
        return safetensors.numpy.load(content)

    def update(self, entries: Mapping[str, Features]) -> None:
        """Store `entries` in one transaction."""

        def write_entries(store: diskcache.Cache) -> None:
            with store.transact(retry=True):
                for key, features in entries.items():
                    content = safetensors.numpy.save(features)
                    store.set(key, content + _compute_checksum(key, content))

        self._run_operation(write_entries)

    def clear(self) -> None:
        """Remove every entry."""
        self._run_operation(lambda store: store.clear(retry=True))
        self._remove_files(_VALUE_FILE_PATTERN)

    def get_usage(self) -> CacheUsage:
        """Return the cache's location, entry count, size and size limit."""

        def read_usage(store: diskcache.Cache) -> CacheUsage:
            return {
                "directory": str(self.directory),
                "entries": len(store),
                "bytes": store.volume(),
                "limit": store.size_limit,
            }

        return self._run_with_recovery(read_usage)

    def set_limit(self, size: int) -> None:
        """Store a size limit of `size` bytes, and evict entries until the cache is within it."""

        def apply_limit(store: diskcache.Cache) -> None:
            store.reset("size_limit", size)
            store.cull(retry=True)

        self._run_operation(apply_limit)

    def _run_operation[Result](
        self, operation: Callable[[diskcache.Cache], Result]
    ) -> Result | None:
        """Return the result of `operation`. A subclass may skip it and return None."""
        return self._run_with_recovery(operation)

    def _run_with_recovery[Result](self, operation: Callable[[diskcache.Cache], Result]) -> Result:
        """Run `operation`. If the database is corrupt, recreate it and run `operation` again."""
        try:
            try:
                return operation(self._open_store())
            # Corruption can make SQLite, or the code that reads its rows, raise any exception.
            except Exception as error:
                if _is_transient(error):
                    raise
                self._close_store()
                self._store = None
                self._remove_files(*_DATABASE_FILES, _VALUE_FILE_PATTERN)
                return operation(self._open_store())
        except (OSError, sqlite3.Error, diskcache.Timeout) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self.directory}: the feature cache cannot be used: {cause}; delete it or set "
                "RPL_CACHE_DIR"
            ) from error

    def _open_store(self) -> diskcache.Cache:
        if self._store is None:
            # The features are voiceprints, so other users must not be able to read them.
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._store = _open_database(self.directory)
            if self._store.size_limit == diskcache.DEFAULT_SETTINGS["size_limit"]:
                self._store.reset("size_limit", DEFAULT_LIMIT_BYTES)
        return self._store

    def _close_store(self) -> None:
        if self._store is not None:
            self._store.close()

    def _remove_files(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.directory.glob(pattern):
                path.unlink(missing_ok=True)


class OptionalCache(FeatureCache):
    """A feature cache that can be disabled, and that disables itself with a warning on failure."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        super().__init__()

    def _run_operation[Result](
        self, operation: Callable[[diskcache.Cache], Result]
    ) -> Result | None:
        if not self._enabled:
            return None
        try:
            return self._run_with_recovery(operation)
        except InputError as error:
            self._enabled = False
            warn(f"{error}. Continuing without the cache")
            return None


def _open_database(directory: Path) -> diskcache.Cache:
    """Open the store in `directory`. Some steps of this do not wait for another process's lock."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return diskcache.Cache(directory, **_SETTINGS)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def _compute_checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _is_transient(error: Exception) -> bool:
    """Return whether `error` has a cause other than the content of the database."""
    if isinstance(error, OSError | diskcache.Timeout):
        return True
    return getattr(error, "sqlite_errorname", "").startswith(_TRANSIENT_ERROR_NAMES)
