"""Reading `torch.save` files, in the zip format or the legacy format, without executing any code.

The unpickler constructs only dicts and tensors. Every other global becomes an inert object.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
StorageBytes = bytes | np.ndarray


class LazyTensor(NamedTuple):
    """A tensor whose bytes are still on disk. `offset` and `strides` count elements."""

    read_storage: Callable[[], StorageBytes]
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read_array(self) -> np.ndarray:
        item_size = self.dtype.itemsize
        return np.ndarray(
            self.shape,
            self.dtype,
            buffer=self.read_storage(),
            offset=self.offset * item_size,
            strides=[stride * item_size for stride in self.strides],
        )


class Inert:
    """A substitute for any class or function, which accepts and ignores every pickle operation."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object) -> "Inert":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], read_storage: Callable[[str], StorageBytes]) -> None:
        super().__init__(stream, encoding="latin1")
        self.read_storage = read_storage
        self.item_sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> object:
        # A pickle can set attributes on the result, so it must be immutable or a new object.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in STORAGE_DTYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _rebuild_tensor(*arguments)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (Inert,), {})

    def persistent_load(self, persistent_id: tuple[str, ...]) -> object:
        if persistent_id[0] != "storage":
            return Inert()
        storage_type, key = persistent_id[1:3]
        self.item_sizes[key] = np.dtype(STORAGE_DTYPES[storage_type]).itemsize
        return lambda: self.read_storage(key), storage_type


def read_torch_file(path: Path, stream: IO[bytes]) -> Any:
    """Return the object saved at `path`. Its tensors can be read while `stream` is open."""
    is_zip = stream.read(4) == b"PK\x03\x04"
    stream.seek(0)
    return _read_zip_format(stream) if is_zip else _read_legacy_format(path, stream)


def _read_zip_format(stream: IO[bytes]) -> object:
    archive = zipfile.ZipFile(stream)
    root = archive.namelist()[0].split("/")[0]
    with archive.open(f"{root}/data.pkl") as pickled:
        return _Unpickler(pickled, lambda key: archive.read(f"{root}/data/{key}")).load()


def _read_legacy_format(path: Path, stream: IO[bytes]) -> object:
    """Read five pickles, which are followed by each storage's element count and bytes."""
    storages: dict[str, np.ndarray] = {}
    create_unpickler = partial(_Unpickler, stream, storages.__getitem__)
    if create_unpickler().load() != LEGACY_MAGIC:
        raise ValueError("the file is a pickle that torch.save did not write")
    create_unpickler().load()  # The format version.
    create_unpickler().load()  # The platform description.
    object_unpickler = create_unpickler()
    saved_object = object_unpickler.load()
    storage_keys = create_unpickler().load()

    content = np.memmap(path, mode="r")
    offset = stream.tell()
    for key in storage_keys:
        element_count = int.from_bytes(bytes(content[offset : offset + 8]), "little")
        start = offset + 8
        offset = start + element_count * object_unpickler.item_sizes[key]
        storages[key] = content[start:offset]
    return saved_object


def _rebuild_tensor(
    storage: tuple[Callable[[], StorageBytes], str],
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *unused: object,
) -> LazyTensor:
    read_storage, storage_type = storage
    return LazyTensor(read_storage, np.dtype(STORAGE_DTYPES[storage_type]), offset, shape, strides)
