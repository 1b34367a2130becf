"""The weight loader. A network consumes each tensor by name and shape, and none may remain."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors

from rpl_jax.core.machine import require_memory
from rpl_jax.core.values import Value
from rpl_jax.encoders.weights.torch_file import LazyTensor, read_torch_file
from rpl_jax.errors import InputError

TensorReader = Callable[[], np.ndarray]
# Alternative key suffixes, and the suffixes that the networks use for them.
SUFFIX_ALIASES = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}
# The memory that compiling and running a network needs in addition to its weights.
_HEADROOM_BYTES = 200_000_000
# The available memory is checked after reading each tensor above this size.
_LARGE_TENSOR_BYTES = 1 << 20


@dataclass(frozen=True)
class Weights(Value):
    """The unconsumed tensors of a checkpoint. `weights / "a"` is a view of the keys under `a.`.

    Attributes:
        path: The checkpoint's path, for error messages.
        tensors: The function that reads each tensor, by its full key. All views share this dict.
        saved_object: The unpickled content of a PyTorch file, which may also hold settings.
        prefix: The text that this view prepends to each name.
    """

    path: Path
    tensors: dict[str, TensorReader]
    saved_object: Any = None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return self.replace(prefix=f"{self.prefix}{name}.")

    def pop_tensor(self, name: str, *shape: int) -> np.ndarray:
        """Consume the tensor `name`, which must be finite and have `shape`, as float32."""
        key = self.prefix + name
        tensor = self._read_tensor(key)
        del self.tensors[key]
        if tensor.nbytes > _LARGE_TENSOR_BYTES:
            require_memory(
                _HEADROOM_BYTES, self.path, "choose fewer --layers, or a smaller encoder"
            )
        if tensor.shape != shape:
            raise InputError(f"{self.path}: {key} has shape {tensor.shape}, not {shape}")
        if not np.isfinite(tensor).all():
            raise InputError(f"{self.path}: {key} holds NaN or infinite values")
        return tensor

    def count_rows(self, name: str) -> int:
        """Return the size of the first axis of the tensor `name`, without consuming it."""
        return len(self._read_tensor(self.prefix + name))

    def has_prefix(self, prefix: str) -> bool:
        """Return whether the name of any tensor in this view starts with `prefix`."""
        return any(key.startswith(self.prefix + prefix) for key in self.tensors)

    def discard_tensors(self, *prefixes: str) -> None:
        """Discard the tensors of this view whose names start with any of `prefixes`."""
        key_prefixes = tuple(self.prefix + prefix for prefix in prefixes)
        for key in list(self.tensors):
            if key.startswith(key_prefixes):
                del self.tensors[key]

    def retain_tensors(self, *prefixes: str) -> None:
        """Discard all the checkpoint's tensors but those under any of `prefixes` in this view."""
        key_prefixes = tuple(self.prefix + prefix for prefix in prefixes)
        for key in list(self.tensors):
            if not key.startswith(key_prefixes):
                del self.tensors[key]

    def _read_tensor(self, key: str) -> np.ndarray:
        if key not in self.tensors:
            raise InputError(f"{self.path}: has no tensor {key}; is it for another --encoder?")
        with _translate_checkpoint_errors(self.path):
            return np.array(self.tensors[key](), np.float32)


@contextmanager
def read_checkpoint(*paths: Path) -> Iterator[Weights]:
    """Open the safetensors or PyTorch files at `paths` as one set of weights.

    Raises:
        InputError: If a file is corrupt, or if the block ends with tensors left unconsumed.
    """
    readers: dict[str, TensorReader] = {}
    saved_object = None
    with ExitStack() as open_files:
        for path in paths:
            with _translate_checkpoint_errors(path):
                stream = open_files.enter_context(path.open("rb"))
                # A safetensors file starts with an 8-byte length, followed by a JSON object.
                if stream.peek(9)[8:9] == b"{":
                    file = open_files.enter_context(safetensors.safe_open(path, "numpy"))
                    keys = file.keys()
                    readers.update({key: partial(file.get_tensor, key) for key in keys})
                else:
                    saved_object = read_torch_file(path, stream)
                    readers.update(_flatten_tensors(saved_object))
        common_path = Path(os.path.commonpath(paths or ["."]))
        tensors = {_normalize_key(key): reader for key, reader in readers.items()}
        yield Weights(common_path, tensors, saved_object)
    unused_keys = [key for key in tensors if not key.endswith(".num_batches_tracked")]
    if unused_keys:
        raise InputError(
            f"{common_path}: has {len(unused_keys)} unknown tensor(s), such as {unused_keys[0]!r}"
        )


def _flatten_tensors(
    nested: Mapping[object, object], prefix: str = ""
) -> Iterator[tuple[str, TensorReader]]:
    """Yield the dotted key and the reader of each tensor in the `nested` dicts."""
    for key, value in nested.items():
        if isinstance(value, LazyTensor):
            yield f"{prefix}{key}", value.read_array
        elif isinstance(value, dict):
            yield from _flatten_tensors(value, f"{prefix}{key}.")


def _normalize_key(key: str) -> str:
    for alias, suffix in SUFFIX_ALIASES.items():
        if key.endswith(alias):
            return key.removesuffix(alias) + suffix
    return key


@contextmanager
def _translate_checkpoint_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise InputError(
            f"{path}: not a complete safetensors or PyTorch checkpoint ({error!r:.120})"
        ) from error
