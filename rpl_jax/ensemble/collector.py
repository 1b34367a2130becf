"""Collecting the results of one job: restoring, saving, reducing and ordering its seeds."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.ensemble.buffers import allocate_aligned
from rpl_jax.ensemble.members import MemberTable
from rpl_jax.ensemble.preparation import PreparedJob
from rpl_jax.ensemble.store import ResultStore, format_seed_name
from rpl_jax.ensemble.tracing import count_bytes
from rpl_jax.ensemble.trained import Trained, concatenate_results
from rpl_jax.ensemble.validation import find_best_step


class Reduction(NamedTuple):
    """A function that replaces the parameters of finished seeds, so that they can be freed.

    Attributes:
        function: From the `Trained` of a block of seeds to one with `outputs` and no `params`.
        block_size: The number of seeds in a block. Only a job's last block is smaller.
        fingerprint: The fingerprint of the job and `function` together. If set, the store keeps the
            reduced results under it instead of the parameters.
    """

    function: Callable[[Trained], Trained]
    block_size: int = 1
    fingerprint: str | None = None


class ResultCollector:
    """Assembles the `Trained` of one job, in the order of `members`, from results in any order.

    `callback` receives each unreduced result, whether it was trained or restored from `store`.
    """

    def __init__(
        self,
        job: PreparedJob,
        members: MemberTable,
        store: ResultStore | None,
        reduction: Reduction | None,
        callback: Callable[[Trained], object] | None,
    ) -> None:
        self.job = job
        self.members = members
        self.seeds = members.seeds
        self._store = store
        self._reduction = reduction
        self._callback = callback
        self._is_missing = np.ones(len(self.seeds), bool)
        self._missing_count = len(self.seeds)
        self._seed_names: dict[int, str] = {}
        self._unreduced_indices: list[int] = []
        self._unreduced_results: list[Trained] = []
        self._result: Trained | None = None

    @property
    def is_complete(self) -> bool:
        return self._missing_count == 0

    def list_missing_indices(self) -> list[int]:
        """Return the indices in `seeds` that have no result yet."""
        return np.flatnonzero(self._is_missing).tolist()

    def count_unreduced_bytes(self) -> int:
        """Return the maximum size of the unreduced results that this collector accumulates."""
        seed_count = len(self.seeds)
        if self._reduction:
            seed_count = min(seed_count, self._reduction.block_size)
        return seed_count * count_bytes(self.job.result)

    def restore_results(self) -> int:
        """Add the results that the store has, and return their number."""
        if self._store is None:
            return 0
        if self._reduction and self._reduction.fingerprint:
            for reduced in self._store.read_reduced(self._reduction.fingerprint):
                indices = np.flatnonzero(self._is_missing & np.isin(self.seeds, reduced.seeds))
                self._mark_received(indices.tolist())
                self._copy_to_result(indices.tolist(), reduced.of_seeds(self.seeds[indices]))
        for index in self.list_missing_indices():
            self._seed_names[index], saved = self._read_member(self._store, index)
            if saved is not None:
                self._collect_results([index], saved)
        return len(self.seeds) - self._missing_count

    def add_results(self, indices: list[int], trained: Trained) -> None:
        """Save and add `trained`, the new results of the seeds at `indices`."""
        if self._store:
            for offset, index in enumerate(indices):
                self._store.queue_tree(self._seed_names[index], trained[offset : offset + 1])
        self._collect_results(indices, trained)

    def pop_result(self) -> Trained:
        """Return the results of all the seeds, and drop this collector's reference to them."""
        result = self._result
        assert result is not None and self.is_complete
        self._result = None
        return result

    def _read_member(self, store: ResultStore, index: int) -> tuple[str, Trained | None]:
        """Return the name under which the result at `index` belongs, and that result if saved."""
        settings = self.members.get_settings(index)
        member_key = compute_fingerprint(jax.tree.leaves(settings)) if settings else None
        name = format_seed_name(self.job.fingerprint, self.seeds[index], member_key)
        while True:
            saved = store.read_tree(name, self.job.result)
            if saved is None or not self.job.job.keep_best:
                return name, saved
            best_step, _ = find_best_step(self.job, saved.validations, 0, self.job.step_count)
            if best_step == saved.best_steps[0]:
                return name, saved
            # Another `keep_best` chose the parameters in this file.
            name = f"{name}-best-{best_step}"

    def _collect_results(self, indices: list[int], trained: Trained) -> None:
        if self._callback:
            self._callback(trained)
        self._mark_received(indices)
        if self._reduction is None:
            self._copy_to_result(indices, trained)
            return
        # Blocks have a fixed size, so a reduction compiles the same programs for any placement.
        start = 0
        while start < len(indices):
            stop = start + self._reduction.block_size - len(self._unreduced_indices)
            self._unreduced_indices += indices[start:stop]
            self._unreduced_results.append(trained[start:stop])
            is_last = self.is_complete and stop >= len(indices)
            if is_last or len(self._unreduced_indices) == self._reduction.block_size:
                self._reduce_block(self._reduction)
            start = stop

    def _reduce_block(self, reduction: Reduction) -> None:
        indices = self._unreduced_indices
        block = concatenate_results(self._unreduced_results)
        self._unreduced_indices = []
        self._unreduced_results = []
        reduced = reduction.function(block)
        self._copy_to_result(indices, reduced)
        if self._store and reduction.fingerprint:
            self._store.write_reduced(reduction.fingerprint, reduced)
            for index in indices:
                self._store.remove_tree(self._seed_names[index])

    def _mark_received(self, indices: list[int]) -> None:
        self._is_missing[indices] = False
        self._missing_count -= len(indices)

    def _copy_to_result(self, indices: list[int], trained: Trained) -> None:
        if self._result is None:
            self._result = jax.tree.map(partial(allocate_aligned, len(self.seeds)), trained)
        elif self._reduction and self._reduction.fingerprint:
            # A saved block may lack a group of outputs, which the result must then omit.
            groups = self._result.outputs.keys() & trained.outputs.keys()
            self._result, trained = (
                result.replace(outputs={group: result.outputs[group] for group in groups})
                for result in (self._result, trained)
            )
        self._result[indices] = trained
