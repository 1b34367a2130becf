"""Applying an ensemble to any number of rows, one block of rows at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import Array, Bool, Float, PyTree
from numpy.typing import ArrayLike

from rpl_jax.core.backend import Backend, resolve_backend
from rpl_jax.core.compiler_options import CompilerHint
from rpl_jax.core.machine import require_memory
from rpl_jax.core.matmul import use_matmul_precision
from rpl_jax.core.phases import measure_phase
from rpl_jax.core.placement import count_worker_threads, map_in_threads, resolve_local_devices
from rpl_jax.core.programs import REPLICATED, SHARDED, Program, fetch_to_host, put_on_devices
from rpl_jax.core.progress import open_progress_bar
from rpl_jax.core.thread_pool import call_concurrently
from rpl_jax.ensemble.block_sizes import Division, choose_block_size, divide_among_threads
from rpl_jax.ensemble.models import unpack_model
from rpl_jax.ensemble.tracing import Structure, count_bytes, split_arrays, translate_tracer_errors
from rpl_jax.errors import InputError
from rpl_jax.padding import pad_to

Apply = Callable[[PyTree, PyTree], Array]
# The arguments of a program, after its rows, that select a group of seeds.
GroupArguments = tuple[np.ndarray, ...]


def fuse(
    apply: Apply,
    params: PyTree,
    inputs: PyTree,
    *,
    kept: Bool[np.ndarray, " seeds"] | None = None,
    weights: Float[np.ndarray, " seeds"] | None = None,
    columns: int | None = None,
) -> np.ndarray:
    """Compute the weighted mean of the members' outputs.

    Each jitted call takes one block of rows through all the seeds, so working memory grows with
    neither the rows nor the seeds.

    Args:
        apply: A function of (one seed's parameters, rows of `inputs`) with one output for each row.
            Bind arrays to it with `jax.tree_util.Partial` to reuse the compiled program.
        params: The parameters, with the seed as the first axis.
        inputs: A pytree of arrays whose first axis is the row.
        kept: A mask of the seeds to include. By default, all of them.
        weights: A weight for each seed. By default, they are equal.
        columns: If set, only this many leading entries of the output's last axis are returned.

    Returns:
        The mean output for each row.

    Raises:
        InputError: If `kept` or `weights` is invalid, or the result does not fit in memory.
    """
    seed_count = len(jax.tree.leaves(params)[0])
    weights = resolve_fusion_weights(seed_count, kept, weights)
    return Applier(apply, params).fuse(inputs, weights, columns)


def map_seeds(
    apply: Apply, params: PyTree, inputs: PyTree, *, columns: int | None = None
) -> np.ndarray:
    """Compute the output of every member, one block of rows at a time.

    Args:
        apply: A function of (one seed's parameters, rows of `inputs`) with one output for each row.
        params: The parameters, with the seed as the first axis.
        inputs: A pytree of arrays whose first axis is the row.
        columns: If set, only this many leading entries of the output's last axis are returned.

    Returns:
        An array of shape (seeds, rows, ...).

    Raises:
        InputError: If the result does not fit in memory.
    """
    return Applier(apply, params).map_seeds(inputs, columns)


def resolve_fusion_weights(
    seed_count: int, kept: ArrayLike | None = None, weights: ArrayLike | None = None
) -> Float[np.ndarray, " seeds"]:
    """Check `kept` and `weights`, and return each seed's weight, which is 0 unless it is kept."""
    mask = np.ones(seed_count, bool) if kept is None else np.asarray(kept)
    weights = np.asarray(np.ones(seed_count) if weights is None else weights, np.float32)
    if mask.dtype != bool or mask.shape != (seed_count,):
        raise InputError(
            f"kept must be {seed_count} booleans, not {mask.dtype} of shape {mask.shape}; pass "
            "numbers as weights="
        )
    is_non_negative = weights.shape == (seed_count,) and (weights >= 0).all()
    if not is_non_negative or not 0 < weights[mask].sum() < np.inf:
        raise InputError(
            f"fusion needs {seed_count} finite weights, none negative and not all 0 for the kept "
            f"seeds, but weights is {np.array2string(weights, threshold=6)}"
        )
    return weights * mask


class Applier:
    """An ensemble whose `params` stay on `devices` between calls. The devices divide the rows.

    Args:
        apply: A function of (one seed's parameters, rows) with one output for each row.
        params: The parameters, with the seed as the first axis.
        devices: The devices to run on, or None for the default ones.
        preprocess: A function on the host that converts the inputs to the rows of `apply`.
    """

    def __init__(
        self,
        apply: Apply,
        params: PyTree,
        devices: Sequence[jax.Device] | None = None,
        preprocess: Callable[[PyTree], PyTree] = lambda inputs: inputs,
    ) -> None:
        structure, bound_arrays = split_arrays(apply)
        self._devices = resolve_local_devices(devices)
        self._preprocess = preprocess
        self._seed_count = len(jax.tree.leaves(params)[0])
        self._param_bytes = count_bytes(params)
        self._bound_bytes = count_bytes(bound_arrays)
        self._shared = put_on_devices((bound_arrays, params), self._devices, REPLICATED)
        self._thread_count = count_worker_threads(self._devices)
        are_seeds_divided = self._seed_count >= max(2, self._thread_count) and _exceeds_cache(
            self._param_bytes, resolve_backend(self._devices)
        )
        self._fuse_program, self._map_program = (
            Program(
                function,
                (structure,),
                self._shared,
                self._devices,
                hints=CompilerHint.SINGLE_THREAD if are_seeds_divided else CompilerHint.NONE,
            )
            for function in (_fuse_block, _map_seeds_block)
        )

    def fuse(self, inputs: PyTree, weights: np.ndarray, columns: int | None = None) -> np.ndarray:
        """Return the mean output for each row of `inputs`, with `weights` over the seeds."""
        rows = self._preprocess(inputs)
        kept_indices = np.flatnonzero(weights)
        block_size, group_count = self._divide_work(rows, len(kept_indices), is_summed=True)
        # Each group of seeds is one call, in which the other seeds have a weight of 0.
        group_weights = np.zeros((group_count, len(weights)), np.float32)
        group_indices = np.arange(len(kept_indices)) % group_count
        group_weights[group_indices, kept_indices] = weights[kept_indices]
        groups = [(weights_of_group,) for weights_of_group in group_weights]
        total = self._map_blocks(self._fuse_program, rows, block_size, groups, columns)
        total /= weights.sum()
        return total

    def map_seeds(self, inputs: PyTree, columns: int | None = None) -> np.ndarray:
        """Return every seed's output for each row of `inputs`, with the seed as the first axis."""
        rows = self._preprocess(inputs)
        block_size, _ = self._divide_work(rows, self._seed_count, is_summed=False)
        return self._map_blocks(self._map_program, rows, block_size, [()], columns).swapaxes(0, 1)

    def _divide_work(self, rows: PyTree, seed_count: int, *, is_summed: bool) -> Division:
        """Return the calls that apply `seed_count` seeds to `rows`, in groups if `is_summed`."""
        row_count = len(jax.tree.leaves(rows)[0])
        if row_count == 0:
            raise InputError("inputs must have at least one row")
        row_bytes = count_bytes(rows) // row_count
        rows_per_device = math.ceil(row_count / len(self._devices))
        backend = resolve_backend(self._devices)
        if not _exceeds_cache(self._param_bytes + self._bound_bytes, backend):
            return Division(choose_block_size(rows_per_device, row_bytes, backend))
        # Vmapped seeds cannot be divided, because every call would compute all of them.
        can_divide_seeds = is_summed and _exceeds_cache(self._param_bytes, backend)
        return divide_among_threads(
            rows_per_device,
            row_bytes,
            backend,
            seed_count=seed_count if can_divide_seeds else 1,
            param_bytes=self._param_bytes * seed_count // self._seed_count + self._bound_bytes,
            thread_count=self._thread_count,
        )

    def _map_blocks(
        self,
        program: Program,
        rows: PyTree,
        rows_per_device: int,
        groups: Sequence[GroupArguments],
        columns: int | None,
    ) -> np.ndarray:
        """Call `program` on blocks of `rows`, and sum each block's outputs over `groups`."""
        row_count = len(jax.tree.leaves(rows)[0])
        block_size = rows_per_device * len(self._devices)
        starts = range(0, row_count, block_size)

        def slice_block(start: int) -> PyTree:
            return jax.tree.map(
                lambda column: pad_to(column[start : start + block_size], [block_size]), rows
            )

        def run_call(call: tuple[int, GroupArguments]) -> np.ndarray:
            start, arguments = call
            return fetch_to_host(program(slice_block(start), *arguments))

        first_block = slice_block(0)
        with translate_tracer_errors():
            compiled = program.compile_for(first_block, *groups[0])
        result = self._allocate_result(compiled.out_info, row_count, columns)
        calls = list(product(starts, groups))
        progress_bar: AbstractContextManager[Callable[[int], None]]
        outputs: Iterable[np.ndarray]
        if len(calls) <= self._thread_count:
            blocks = [first_block, *map(slice_block, starts[1:])]
            outputs = self._run_at_once(compiled, blocks, groups)
            progress_bar = nullcontext(lambda count: None)
        else:
            outputs = map_in_threads(run_call, calls, self._thread_count)
            progress_bar = open_progress_bar("Scoring", len(calls))
        with progress_bar as advance_progress, np.errstate(over="ignore", invalid="ignore"):
            for (start, _), output in zip(calls, outputs, strict=True):
                result_block = result[start : start + block_size]
                result_block += _select_columns(output[: len(result_block)], columns)
                advance_progress(1)
        return result

    def _run_at_once(
        self, compiled: Compiled, blocks: Sequence[PyTree], groups: Sequence[GroupArguments]
    ) -> list[np.ndarray]:
        """Call `compiled` for every block and group, each on its own thread, with low latency."""

        def run_call(block: PyTree, arguments: GroupArguments) -> np.ndarray:
            return np.asarray(compiled(*jax.tree.leaves((self._shared, block, arguments))))

        # The other threads lack this one's JAX settings, which can keep 64-bit rows as they are.
        if any(column.itemsize > 4 for column in jax.tree.leaves(blocks[0])):
            blocks = put_on_devices(blocks, self._devices, SHARDED)
        with measure_phase("steps"):
            return call_concurrently([partial(run_call, *call) for call in product(blocks, groups)])

    def _allocate_result(
        self, block_type: jax.ShapeDtypeStruct, row_count: int, columns: int | None
    ) -> np.ndarray:
        """Return `row_count` rows of zeros, like the `columns` of an output of `block_type`."""
        block_size, *row_shape = block_type.shape
        row = _select_columns(np.empty((1, *row_shape), block_type.dtype), columns)
        # Each thread holds a block's sum and one seed's output, and works two blocks ahead.
        max_buffered_row_count = 4 * self._thread_count * block_size
        buffered_row_count = min(max(0, row_count - block_size), max_buffered_row_count)
        required_bytes = row.nbytes * (row_count + buffered_row_count)
        require_memory(required_bytes, "the result", "pass fewer clips at a time")
        return np.zeros((row_count, *row.shape[1:]), row.dtype)


def _select_columns(output: np.ndarray, columns: int | None) -> np.ndarray:
    return output if columns is None else output[..., :columns]


def _exceeds_cache(param_bytes: int, backend: Backend) -> bool:
    """Return whether `backend` is a CPU's, and `param_bytes` do not fit in a core's cache."""
    return backend.prefers_loops and param_bytes > backend.scoring_group_bytes


def _fuse_block(structure: Structure, shared: PyTree, rows: PyTree, weights: Array) -> Array:
    """Return the sum of the outputs for `rows`, with `weights` over the seeds."""
    bound_arrays, params = shared
    seed_count = len(weights)
    group_size = _choose_group_size(rows)

    @jax.jit
    def apply_member(member_params: PyTree, rows: PyTree) -> Array:
        return _apply_at_full_precision(structure.build_tree(bound_arrays), member_params, rows)

    def gather_params(indices: Array) -> PyTree:
        with jax.named_scope("gather_params"):
            return jax.tree.map(lambda leaf: leaf[indices], params)

    def sum_outputs(params: PyTree, weights: Array) -> Array:
        # If the seeds shared the rows, XLA would copy all their first layers into one matrix.
        row_copies = jax.tree.map(lambda column: jax.lax.broadcast(column, weights.shape), rows)
        outputs = jax.vmap(apply_member)(params, jax.lax.optimization_barrier(row_copies))
        weights = jnp.expand_dims(weights, range(1, outputs.ndim))
        with jax.named_scope("weighted_sum"):
            return (weights * outputs).sum(axis=0, where=weights > 0)

    def sum_group(group_index: Array) -> Array:
        # The last group overlaps the previous one, whose seeds get a weight of 0 here.
        start = group_index * group_size
        indices = jnp.minimum(start, seed_count - group_size) + jnp.arange(group_size)
        return sum_outputs(gather_params(indices), weights[indices] * (indices >= start))

    def apply_seed(index: Array) -> Array:
        output = apply_member(gather_params(index), rows)
        with jax.named_scope("weighted_sum"):
            return weights[index] * output

    def add_seed(index: Array, total: Array) -> Array:
        return jax.lax.cond(weights[index] != 0, lambda: total + apply_seed(index), lambda: total)

    def create_zeros(compute_term: Callable[[Array], Array]) -> Array:
        return jnp.zeros_like(jax.eval_shape(compute_term, jnp.int32(0)))

    backend = resolve_backend()
    if seed_count <= group_size and not _exceeds_cache(count_bytes(params), backend):
        return sum_outputs(params, weights)
    if backend.prefers_loops:
        return jax.lax.fori_loop(0, seed_count, add_seed, create_zeros(apply_seed))
    group_count = math.ceil(seed_count / group_size)
    return jax.lax.fori_loop(
        0, group_count, lambda index, total: total + sum_group(index), create_zeros(sum_group)
    )


def _map_seeds_block(structure: Structure, shared: PyTree, rows: PyTree) -> Array:
    """Return every seed's output for `rows`, with the row as the first axis."""
    bound_arrays, params = shared

    def apply_member(member_params: PyTree) -> Array:
        return _apply_at_full_precision(structure.build_tree(bound_arrays), member_params, rows)

    group_size = None if resolve_backend().prefers_loops else _choose_group_size(rows)
    return jax.lax.map(apply_member, params, batch_size=group_size).swapaxes(0, 1)


def _apply_at_full_precision(apply: Apply, params: PyTree, rows: PyTree) -> Array:
    with use_matmul_precision("highest"), jax.named_scope("apply_member"):
        return apply(unpack_model(params), rows)


def _choose_group_size(rows: PyTree) -> int:
    """Return the number of seeds to vmap together over `rows`."""
    return max(1, resolve_backend().scoring_group_bytes // count_bytes(rows))
