"""Reading an Orbax checkpoint through TensorStore, as importing Orbax takes ten times as long."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import PyTree

_SEQUENCE_KEY_TYPE = 1
# The value that Orbax restores for each type of node that holds no array.
_EMPTY_NODES: dict[str, Callable[[], object]] = {
    "None": lambda: None,
    "NamedTuple": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
}


def read_checkpoint(directory: Path) -> PyTree:
    """Return the NumPy arrays that Orbax saved in `directory`, in nested dicts and lists."""
    import tensorstore

    metadata = json.loads((directory / "_METADATA").read_bytes())
    base = {"driver": "file", "path": f"{directory}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    tree: dict[str | int, PyTree] = {}
    for entry in metadata["tree_metadata"].values():
        *parent_keys, leaf_key = keys = [
            int(key["key"]) if key["key_type"] == _SEQUENCE_KEY_TYPE else key["key"]
            for key in entry["key_metadata"]
        ]
        node = tree
        for key in parent_keys:
            node = node.setdefault(key, {})
        if entry["value_metadata"]["skip_deserialize"]:
            node[leaf_key] = _EMPTY_NODES[entry["value_metadata"]["value_type"]]()
            continue
        array = tensorstore.open(
            {"driver": "zarr3" if metadata["use_zarr3"] else "zarr"},
            kvstore=store / f"{'.'.join(map(str, keys))}/",
            read=True,
        )
        node[leaf_key] = np.asarray(array.result().read().result())
    return _restore_lists(tree)


def _restore_lists(node: PyTree) -> PyTree:
    """Replace each dict in `node` that is keyed by indices with a list."""
    if not (isinstance(node, dict) and node):
        return node
    children = {key: _restore_lists(child) for key, child in node.items()}
    return [children[index] for index in range(len(children))] if 0 in children else children
