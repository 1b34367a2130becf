"""The caches of traced code, and the rules for when a trace is still valid.

The library's own code is traced once for each set of JAX settings, as under `jax.jit`. A user's
function can read globals and closed-over arrays that change between calls, so a compiled program
is reused only if the fingerprint of that state, or else of a new trace, is unchanged.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import jax
from jaxtyping import PyTree

from rpl_jax.core.fingerprint import compute_fingerprint

MAX_ENTRIES = 256

_call_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("rpl_jax_call", default=None)


@jax.tree_util.register_static
class TraceCache:
    """A least-recently-used cache of values that were derived by tracing."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, object] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        """Return the value for `key` and mark it as recently used, or None if there is none."""
        # The entry is never removed here, since another thread may be reading it.
        with suppress(KeyError):
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, value: object) -> None:
        """Store `value` under `key`, and evict the oldest entry if the cache is full."""
        self._entries[key] = value
        if len(self._entries) > MAX_ENTRIES:
            self._entries.popitem(last=False)


@jax.jit
def _create_trace_cache() -> TraceCache:
    return TraceCache()


def get_trace_cache() -> TraceCache:
    """Return the cache for the current JAX settings, which `jax.clear_caches()` discards.

    It is the static output of a jitted function, so it lives exactly as long as JAX's own traces.
    """
    return _create_trace_cache.eval_shape()


@contextmanager
def trace_once() -> Iterator[None]:
    """Treat this block as one call, in which a user's code is assumed not to change."""
    outer_cache = _call_cache.get()
    token = _call_cache.set({} if outer_cache is None else outer_cache)
    try:
        yield
    finally:
        _call_cache.reset(token)


def memoize_in_call[Result](key: Hashable, compute: Callable[[], Result]) -> Result:
    """Return `compute()`, evaluated once for each `key` within a `trace_once` block."""
    cache = _call_cache.get()
    if cache is None:
        return compute()
    if key not in cache:
        cache[key] = compute()
    return cache[key]


def compute_trace_fingerprint(function: Callable[..., PyTree], *arguments: PyTree) -> str | None:
    """Trace `function` again on the shapes of `arguments`, and return the trace's fingerprint."""
    # JAX caches traces by function, so each call wraps `function` in a new lambda.
    return compute_traced_fingerprint(jax.jit(lambda *values: function(*values)).trace(*arguments))


def compute_traced_fingerprint(traced: jax.stages.Traced) -> str | None:
    """Return the fingerprint of a traced program and of the names of its outputs."""
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(traced.out_info)]
    return compute_fingerprint(traced.jaxpr, paths)
