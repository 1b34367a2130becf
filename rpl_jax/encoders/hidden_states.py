"""Selecting the hidden states of a Transformer encoder."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rpl_jax.errors import InputError

Layers = tuple[int, ...]

_prefetched_layers: ContextVar[tuple[Layers, ...]] = ContextVar("rpl_jax_layers", default=())


@contextmanager
def prefetch_layers(layer_sets: Iterable[Layers]) -> Iterator[None]:
    """Make each pass of an encoder in this block also cache the features of `layer_sets`."""
    token = _prefetched_layers.set(tuple(layer_sets))
    try:
        yield
    finally:
        _prefetched_layers.reset(token)


def get_prefetched_layers() -> tuple[Layers, ...]:
    """Return the `layer_sets` of the innermost `prefetch_layers` block."""
    return _prefetched_layers.get()


def resolve_layers(name: str, layers: Layers | None, depth: int, frames: bool) -> Layers:
    """Return `layers` after checking them against `depth`, or the default layers if it is None.

    The defaults are early layers, which carry the most speaker information: the first third for
    frame features, and the layer at a quarter of `depth` for embeddings.
    """
    if layers is None and frames:
        return tuple(range(1, max(depth // 3, 1) + 1))
    if layers is None:
        return (max(depth // 4, 1),)
    if not layers or not all(0 <= layer <= depth for layer in layers):
        raise InputError(f"{name} has layers 0 to {depth}, not {list(layers)}")
    return layers
