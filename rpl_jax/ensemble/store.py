"""The files from which runs and sweeps resume."""

import re
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.reading import translate_read_errors
from rpl_jax.core.writing import PathLike, replace_file_atomically, require_local_path
from rpl_jax.ensemble.trained import Trained

# The maximum work that an interruption loses, in addition to the current step chunk.
SAVE_INTERVAL_SECONDS = 10.0

_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
_SEED_NAME = re.compile(
    r"seed-(?P<fingerprint>\w+)-(?P<seed>\d+)(?P<member>(-member-\w+)?)(-best-\d+)*"
)


class ResultStore:
    """A directory of results, each named by the fingerprint of all that it depends on.

    Only the first host writes. There are four kinds of file:

    - `under-way-*.npz` is the checkpoint of an unfinished seed batch.
    - `seed-*.npz` is the `Trained` of one finished seed.
    - `scores-*.npz` is the reduced `Trained` of a block of seeds, which replaces their seed files.
    - `population-*.npz` is the checkpoint of members that train in lockstep.

    If `is_reduced` is set, the first two kinds are temporary and go into `training/`.
    """

    def __init__(self, directory: PathLike, *, is_reduced: bool = False) -> None:
        self._directory = require_local_path(directory)
        self._tree_directory = self._directory / "training" if is_reduced else self._directory
        # Listed before anything is written, so that all hosts read the same files.
        self._reduced_paths = sorted(self._directory.glob("scores-*.npz")) if is_reduced else []
        self._queued_trees: dict[str, PyTree] = {}
        self._flush_time = time.monotonic()

    def has_tree(self, name: str) -> bool:
        return self._get_tree_path(name).exists()

    def read_tree(self, name: str, template: PyTree) -> PyTree | None:
        """Return a tree with the layout and dtypes of `template`, or None if missing or corrupt."""
        leaves, treedef = jax.tree.flatten(template)
        with suppress(*_READ_ERRORS), np.load(self._get_tree_path(name)) as archive:
            pairs = zip(archive.values(), leaves, strict=True)
            return jax.tree.unflatten(treedef, [array.view(leaf.dtype) for array, leaf in pairs])
        return None

    def write_tree(self, name: str, tree: PyTree) -> None:
        if jax.process_index() == 0:
            with replace_file_atomically(self._get_tree_path(name), private=True) as temporary_path:
                np.savez(temporary_path, *jax.tree.leaves(tree))

    def queue_tree(self, name: str, tree: PyTree) -> None:
        """Write `tree` at the next flush, unless it is removed before then."""
        self._queued_trees[name] = tree
        if time.monotonic() > self._flush_time + SAVE_INTERVAL_SECONDS:
            self.flush_queue()

    def flush_queue(self) -> None:
        while self._queued_trees:
            self.write_tree(*self._queued_trees.popitem())
        self._flush_time = time.monotonic()

    def remove_tree(self, name: str) -> None:
        if self._queued_trees.pop(name, None) is None and jax.process_index() == 0:
            self._get_tree_path(name).unlink(missing_ok=True)

    def list_finished_seeds(self) -> list[list[str]]:
        """Return the names of each saved job's seeds in ascending order, oldest job first."""
        names_by_job: dict[str, dict[tuple[int, str], str]] = {}
        paths = self._tree_directory.glob("seed-*.npz")
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
            match = _SEED_NAME.fullmatch(path.stem)
            if match:
                member = int(match["seed"]), match["member"]
                names_by_job.setdefault(match["fingerprint"], {})[member] = path.stem
        return [[names[member] for member in sorted(names)] for names in names_by_job.values()]

    def read_reduced(self, fingerprint: str) -> Iterator[Trained]:
        """Yield each block of seeds that `write_reduced` saved under `fingerprint`."""
        for path in self._reduced_paths:
            if path.name.startswith(f"scores-{fingerprint}-"):
                yield _read_reduced_file(path)

    def write_reduced(self, fingerprint: str, trained: Trained) -> None:
        """Save `trained`, whose `outputs` must be a dict of dicts of arrays, without `params`."""
        arrays: dict[str, Any] = {
            "seeds": trained.seeds,
            "losses": trained.losses,
            "finite": trained.finite,
        }
        if trained.best_steps is not None:
            arrays["best_steps"] = trained.best_steps
        for group, outputs in trained.outputs.items():
            arrays |= {f"{group} {name}": output for name, output in outputs.items()}
        path = self._directory / f"scores-{fingerprint}-{compute_fingerprint(trained.seeds)}.npz"
        if jax.process_index() == 0:
            with replace_file_atomically(path) as temporary_path:
                np.savez(temporary_path, **arrays)

    def _get_tree_path(self, name: str) -> Path:
        return self._tree_directory / f"{name}.npz"


def format_seed_name(fingerprint: str | None, seed: int, member_key: str | None = None) -> str:
    """Return the name of a result of the job that has `fingerprint`.

    `member_key` distinguishes members that differ in more than their `seed`.
    """
    name = f"seed-{fingerprint}-{seed}"
    return f"{name}-member-{member_key}" if member_key else name


def is_checkpoint_due(last_save_time: float) -> bool:
    """Return whether the save interval has passed since `last_save_time` on the first host."""
    is_due = np.bool(time.monotonic() > last_save_time + SAVE_INTERVAL_SECONDS)
    if jax.process_count() > 1:
        return bool(multihost_utils.broadcast_one_to_all(is_due))
    return bool(is_due)


def _read_reduced_file(path: Path) -> Trained:
    fields = {}
    outputs: dict[str, dict[str, np.ndarray]] = {}
    with (
        translate_read_errors(path, "a sweep's scores (delete it to train again)"),
        np.load(path) as archive,
    ):
        for key, array in archive.items():
            group, separator, name = key.partition(" ")
            if separator:
                outputs.setdefault(group, {})[name] = array
            else:
                fields[key] = array
        return Trained(params=None, outputs=outputs, **fields)
