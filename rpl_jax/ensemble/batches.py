"""The rows of each training step, which every seed draws for itself on the device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import signature

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from rpl_jax.core.values import Value
from rpl_jax.errors import InputError
from rpl_jax.padding import pad_rows, padded_mask, padded_size

MAX_STEPS = 10_000_000
# The loss is compiled once for each batch size.
MAX_BATCH_SIZE_COUNT = 4
# Above every uniform draw, so that padding sorts last.
_PADDING_SORT_KEY = 2.0
# Below 1, so that adding an offset to a row index does not round up to the next index.
_MAX_OFFSET = 0.999

RowIndices = Int[Array, "steps batch"]
RowMask = Bool[Array, "steps batch"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Batches(Value):
    """The rows of a job's data that each training step reads.

    Attributes:
        plan: A function from a random key to the row indices, of shape (steps, batch). It may
            return a pair of those indices and a mask that is False for padding. To serve
            `Members.row_weights`, it must declare a parameter `row_weights`.
        steps: The number of steps to run. Any further steps of the plan are ignored.
        rows: The number of rows that the plan draws from, or None if unknown.
        sizes: The distinct batch sizes, in ascending order. Unless both `rows` and `sizes` are
            set, the plan is drawn once before training to determine them.
    """

    plan: Callable[..., tuple[RowIndices, RowMask] | RowIndices]
    steps: np.int32 | int
    rows: int | None = None
    sizes: tuple[int, ...] = ()

    @property
    def is_stream(self) -> bool:
        """Whether `Job.data` yields the batches, so that the plan has no rows."""
        return self.sizes == (0,)

    def draw_plan(
        self, key: PRNGKeyArray, row_weights: Float[Array, " rows"] | None = None
    ) -> tuple[RowIndices, RowMask]:
        """Draw the rows of every step.

        Args:
            key: The random key to pass to `plan`.
            row_weights: A member's weight for each row, or None for equal weights.

        Returns:
            The row indices and their mask, both of shape (steps, batch).

        Raises:
            InputError: If `row_weights` is set, but `plan` does not declare it.
        """
        if row_weights is None:
            plan = self.plan(key)
        elif "row_weights" in signature(self.plan).parameters:
            plan = self.plan(key, row_weights=row_weights)
        else:
            raise InputError(
                "Job.batches does not support row_weights; use shuffled_epochs, weighted_draws or "
                "a plan that declares a parameter row_weights"
            )
        if not isinstance(plan, tuple):
            return jnp.asarray(plan), jnp.ones(plan.shape, bool)
        row_indices, mask = plan
        return jnp.asarray(row_indices), jnp.asarray(mask)


def shuffled_epochs(rows: int, *, batch_size: int, epochs: int) -> Batches:
    """Return batches that read every row once per epoch, in a new order for each epoch.

    Args:
        rows: The number of rows in the data.
        batch_size: The number of rows in a batch. The last batch of an epoch may have fewer.
        epochs: The number of passes over the data.

    Returns:
        Batches with `epochs * ceil(rows / batch_size)` steps.

    Raises:
        InputError: If the number of steps is not from 1 to 10,000,000.
    """
    plan = Partial(_draw_epochs, padded_mask(rows), batch_size, epochs)
    last_size = rows % batch_size or batch_size
    sizes = tuple(sorted({last_size, min(rows, batch_size)}))
    return Batches(plan, _check_step_count(epochs * math.ceil(rows / batch_size)), rows, sizes)


def weighted_draws(weights: ArrayLike, *, batch_size: int, steps: int) -> Batches:
    """Return batches whose rows are drawn with replacement, in proportion to `weights`.

    Args:
        weights: A finite, non-negative weight for each row.
        batch_size: The number of rows in a batch.
        steps: The number of training steps.

    Returns:
        Batches of `batch_size` rows each.

    Raises:
        InputError: If `weights` is invalid, or `steps` is not from 1 to 10,000,000.
    """
    weights = np.asarray(weights, np.float32)
    if weights.ndim != 1 or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
        raise InputError(
            "weights must hold one finite, non-negative number for each row, and have a positive "
            f"sum, not {np.array2string(weights, threshold=6)}"
        )
    plan = Partial(_draw_weighted_rows, pad_rows(weights), batch_size, steps)
    return Batches(plan, _check_step_count(steps), len(weights), (batch_size,))


def class_draws(labels: ArrayLike, *, classes: int, per_class: int, steps: int) -> Batches:
    """Return batches that hold the same number of rows from each of several random classes.

    Args:
        labels: The class of each row.
        classes: The number of classes in a batch.
        per_class: The number of rows from each class, which are adjacent in the batch. A row is
            repeated only if its class has fewer.
        steps: The number of training steps.

    Returns:
        Batches of `classes * per_class` rows each.

    Raises:
        InputError: If `labels` has fewer than `classes` classes, or `steps` is not from 1 to
            10,000,000.
    """
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not 1 <= classes <= len(class_sizes):
        raise InputError(
            f"a batch cannot hold {classes} classes when the labels have {len(class_sizes)}"
        )
    rows_by_class = pad_rows(np.argsort(class_indices, kind="stable"))
    max_class_size = padded_size(int(class_sizes.max()), step=8)
    plan = Partial(
        _draw_class_rows,
        rows_by_class,
        pad_rows(class_sizes),
        max_class_size,
        steps,
        classes,
        per_class,
    )
    return Batches(plan, _check_step_count(steps), len(class_indices), (classes * per_class,))


def stream_batches(*, steps: int) -> Batches:
    """Return batches that come ready-made from `Job.data`, which must then be an iterable.

    All members train on the same batches, which are prefetched on a thread. An iterable that ends
    early, such as a data loader, is iterated again. Each shape of batch is compiled separately.

    Args:
        steps: The number of training steps.

    Returns:
        Batches that take one item of `Job.data` for each step.

    Raises:
        InputError: If `steps` is not from 1 to 10,000,000.
    """
    return Batches(Partial(_draw_no_rows, steps), _check_step_count(steps), sizes=(0,))


def resolve_batch_sizes(batches: Batches, data: PyTree) -> tuple[int, ...]:
    """Check that `batches` fits `data`, and return its distinct batch sizes in ascending order."""
    if batches.is_stream:
        return batches.sizes
    for column in jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, Iterator)):
        if not hasattr(column, "__array__"):
            raise InputError(
                f"Job.data must hold arrays, not {type(column).__name__}; for an iterable of "
                "batches, pass batches=stream_batches(steps=...)"
            )
    column_lengths = sorted({len(column) for column in jax.tree.leaves(data)})
    if len(column_lengths) > 1:
        raise InputError(f"the columns of Job.data differ in length: {column_lengths}")
    row_count = column_lengths[0] if column_lengths else 0
    if batches.rows is None or not batches.sizes:
        return _measure_batch_sizes(batches, row_count)
    if batches.rows != row_count:
        raise InputError(
            f"Job.batches is for {batches.rows:,} rows, but Job.data has {row_count:,}"
        )
    return batches.sizes


def _measure_batch_sizes(batches: Batches, row_count: int) -> tuple[int, ...]:
    """Draw the plan of `batches` once, check it against `row_count`, and return its batch sizes."""
    with jax.ensure_compile_time_eval():
        plan = batches.draw_plan(jax.random.key(0))
    row_indices, mask = (np.asarray(array)[: batches.steps] for array in plan)
    if len(row_indices) < batches.steps:
        raise InputError(
            f"Batches.plan has {len(row_indices)} steps, but Batches.steps is {batches.steps}"
        )
    min_index = row_indices[mask].min()
    max_index = row_indices[mask].max()
    if min_index < 0 or max_index >= row_count:
        raise InputError(
            f"Batches.plan reads rows {min_index} to {max_index}, but Job.data has {row_count:,}"
        )
    sizes = tuple(np.unique(mask.sum(axis=1)).tolist())
    if len(sizes) > MAX_BATCH_SIZE_COUNT or sizes[0] == 0:
        raise InputError(
            f"Batches.plan has batch sizes {sizes}; use at most {MAX_BATCH_SIZE_COUNT} distinct "
            "sizes, all above 0"
        )
    return sizes


def _check_step_count(step_count: int) -> np.int32:
    if not 1 <= step_count <= MAX_STEPS:
        raise InputError(
            f"training takes 1 to {MAX_STEPS:,} steps, not {step_count:,}; lower the epochs"
        )
    return np.int32(step_count)


def _draw_no_rows(step_count: int, key: PRNGKeyArray) -> RowIndices:
    return jnp.zeros((step_count, 0), jnp.int32)


def _draw_epochs(
    is_row: Bool[Array, " padded"],
    batch_size: int,
    epochs: int,
    key: PRNGKeyArray,
    row_weights: Float[Array, " rows"] | None = None,
) -> tuple[RowIndices, RowMask]:
    row_count = is_row.sum()
    # The row is the leading axis, so more padding does not change the draws of the real rows.
    sort_keys = jax.random.uniform(key, (len(is_row), epochs))
    permutations = jnp.argsort(jnp.where(is_row[:, None], sort_keys, _PADDING_SORT_KEY).T)
    step = jnp.arange(epochs * math.ceil(len(is_row) / batch_size))[:, None]
    steps_per_epoch = (row_count + batch_size - 1) // batch_size
    epoch = jnp.minimum(jax.lax.div(step, steps_per_epoch), epochs - 1)
    position = jax.lax.rem(step, steps_per_epoch) * batch_size + jnp.arange(batch_size)[None]
    rows = permutations[epoch, jnp.minimum(position, row_count - 1)]
    if row_weights is not None:
        # Stratified sampling: an epoch of a bootstrap sample reads each row as often as it occurs.
        offsets = jax.random.uniform(jax.random.fold_in(key, 1), (epochs,), maxval=_MAX_OFFSET)
        stratum_weight = row_weights.sum() / len(row_weights)
        rows = _find_rows(row_weights, (rows + offsets[epoch]) * stratum_weight)
    return rows, position < row_count


def _draw_weighted_rows(
    weights: Float[Array, " padded"],
    batch_size: int,
    step_count: int,
    key: PRNGKeyArray,
    row_weights: Float[Array, " rows"] | None = None,
) -> RowIndices:
    if row_weights is None:
        return jax.random.choice(key, len(weights), (step_count, batch_size), p=weights)
    weights = weights[: len(row_weights)] * row_weights
    return _find_rows(weights, jax.random.uniform(key, (step_count, batch_size)) * weights.sum())


def _find_rows(weights: Float[Array, " rows"], cumulative_weights: Array) -> RowIndices:
    """Return the row that covers each of `cumulative_weights`, and never a row of weight 0."""
    rows = jnp.searchsorted(jnp.cumsum(weights), cumulative_weights, side="right")
    # Rounding can land on a row of weight 0, or past the end.
    has_weight = weights > 0
    indices = jnp.where(has_weight, jnp.arange(len(weights)), has_weight.argmax())
    return jax.lax.cummax(indices)[jnp.minimum(rows, len(weights) - 1)]


def _draw_class_rows(
    rows_by_class: Int[Array, " padded_rows"],
    class_sizes: Int[Array, " padded_classes"],
    max_class_size: int,
    step_count: int,
    class_count: int,
    rows_per_class: int,
    key: PRNGKeyArray,
) -> RowIndices:
    rows_by_class = jnp.asarray(rows_by_class)
    class_sizes = jnp.asarray(class_sizes)

    def shuffle_indices(key: PRNGKeyArray, mask: Array) -> Array:
        return jnp.argsort(jnp.where(mask, jax.random.uniform(key, mask.shape), _PADDING_SORT_KEY))

    def draw_batch(key: PRNGKeyArray) -> Array:
        class_key, row_key = jax.random.split(key)
        classes = shuffle_indices(class_key, class_sizes > 0)[:class_count]
        sizes = class_sizes[classes, None]
        starts = (class_sizes.cumsum() - class_sizes)[classes, None]
        permutations = shuffle_indices(row_key, jnp.arange(max_class_size)[None] < sizes)
        offsets = jnp.take_along_axis(permutations, jnp.arange(rows_per_class)[None] % sizes, 1)
        return rows_by_class[starts + offsets].ravel()

    return jax.lax.map(draw_batch, jax.random.split(key, step_count))
