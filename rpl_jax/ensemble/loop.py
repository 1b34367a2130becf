"""The training loop of one member, as pure functions of a `TrainState`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from numbers import Number

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.matmul import use_matmul_precision
from rpl_jax.core.values import Value
from rpl_jax.ensemble.batches import RowIndices, RowMask, resolve_batch_sizes
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.members import bind_member
from rpl_jax.ensemble.models import (
    format_path,
    merge_trees,
    pack_model,
    remove_model_state,
    unpack_model,
)
from rpl_jax.ensemble.objective import LossOutput, apply_to_batch, compute_batch_loss
from rpl_jax.ensemble.optimizers import create_optimizer, refresh_injected_hyperparameters
from rpl_jax.ensemble.rewrites.selection import select_gradient_rules, select_optimizer_rules
from rpl_jax.ensemble.rewrites.transformation import call_with_rewrites
from rpl_jax.ensemble.tracing import count_bytes
from rpl_jax.errors import InputError

IntegerScalar = int | np.integer | Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TrainState(Value):
    """Everything that one member carries from one training step to the next. It is a pytree.

    Attributes:
        seed: The seed from which every random key is derived.
        step: The number of steps completed.
        params: The current parameters, including any model state.
        optimizer_state: The state of the Optax optimizer.
        average_params: The moving average of `params`, or None unless `Job.average` is set.
        curves: The loss before each step, under `loss`, and each of its named terms and metrics.
            Entries from `step` on are 0.
        batch_rows: The row indices of every step's batch.
        batch_mask: False where `batch_rows` is padding.
        hyperparameters: The values that the job's functions receive by name. They may be replaced
            between calls of `run_steps`.
        row_weights: The weights from which `batch_rows` was drawn, or None.
    """

    seed: UInt32[Array, ""]
    step: IntegerScalar
    params: PyTree
    optimizer_state: optax.OptState
    average_params: PyTree
    curves: dict[str, Float[Array, " steps"]]
    batch_rows: RowIndices
    batch_mask: RowMask
    hyperparameters: dict[str, Array] = field(default_factory=dict)
    row_weights: Float[Array, " rows"] | None = None

    @property
    def output_params(self) -> PyTree:
        """The parameters that `train` validates and returns: the average, if there is one."""
        return self.params if self.average_params is None else self.average_params


class CheckedStepCount(int):
    """A step count that the caller knows not to pass the job's last step.

    `run_steps` compiles it in as the loop's trip count even if `TrainState.step` is traced.
    """


def init_state(
    job: Job,
    seed: IntegerScalar,
    *,
    hyperparameters: Mapping[str, ArrayLike] | None = None,
    params: PyTree = None,
    row_weights: ArrayLike | None = None,
) -> TrainState:
    """Initialize the parameters and the optimizer of one member, and draw its batches.

    This is a pure function. To use it under `jax.jit` or `jax.vmap`, close over `job`.

    Args:
        job: The model, loss, optimizer and data.
        seed: An integer from 0 to 2**32 - 1, which may be traced.
        hyperparameters: This member's entry of `Members.hyperparameters`.
        params: Initial parameters that replace those of `job.init`.
        row_weights: This member's entry of `Members.row_weights`.

    Returns:
        The state before the first step.

    Raises:
        InputError: If `seed` is out of range, `job.batches` does not fit `job.data`, `job.loss`
            returns invalid model state, or another argument does not fit `job`.
    """
    if isinstance(seed, Number):
        require_integer("seed", seed, minimum=0, maximum=2**32 - 1)
    values = {name: jnp.asarray(value) for name, value in (hyperparameters or {}).items()}
    weights = None if row_weights is None else jnp.asarray(row_weights, float)
    job = bind_member(_make_traceable(job), values, weights)
    seed = jnp.asarray(seed, jnp.uint32)
    init_key, plan_key, loss_key = _derive_keys(seed)
    with jax.named_scope("draw_plan"):
        batch_rows, batch_mask = job.batches.draw_plan(plan_key, weights)
    with use_matmul_precision(job.precision), jax.named_scope("init_state"):
        initial_params = jax.tree.map(jnp.asarray, pack_model(job.init(init_key)))
        params = initial_params if params is None else _replace_params(initial_params, params)
        loss_function = partial(compute_batch_loss, job, params, loss_key)
        _, (terms, _) = jax.eval_shape(
            lambda: apply_to_batch(job, batch_rows[0], batch_mask[0], loss_function)
        )
        optimizer_state = create_optimizer(job).init(remove_model_state(params))
    curve_length = len(batch_rows) if _is_traced(job.batches.steps) else int(job.batches.steps)
    return TrainState(
        seed=seed,
        # A NumPy scalar stays concrete under `jit`, so `run_steps` can compile in its trip count.
        step=np.int32(0),
        params=params,
        optimizer_state=optimizer_state,
        average_params=None if job.average is None else params,
        curves={name: jnp.zeros(curve_length) for name in terms},
        batch_rows=batch_rows,
        batch_mask=batch_mask,
        hyperparameters=values,
        row_weights=weights,
    )


def run_steps(
    job: Job, state: TrainState, step_count: IntegerScalar, *, batches: PyTree = None
) -> TrainState:
    """Train one member for `step_count` more steps.

    This is a pure function. To use it under `jax.jit` or `jax.vmap`, close over `job`. The result
    does not depend on how the steps are divided among calls. `job.validate` and `job.keep_best`
    are not applied; `train` applies them between calls.

    Args:
        job: The job that was passed to `init_state`.
        state: The output of `init_state` or of an earlier call.
        step_count: The number of steps, which may be traced. Training stops early once
            `state.step` reaches `job.batches.steps`.
        batches: The batch of each of these steps, stacked on the first axis. If set, it replaces
            the rows of `job.data` that `state.batch_rows` names.

    Returns:
        The state after those steps.

    Raises:
        InputError: If `step_count` is negative or is not an integer.

    >>> from rpl_jax import ensemble
    >>> job = ensemble.Job(
    ...     init=lambda key: jax.random.normal(key),
    ...     loss=lambda mean, rows, key: (rows - mean) ** 2,
    ...     optimizer=optax.sgd(0.25),
    ...     data=np.array([1.0, 2.0, 6.0]),
    ...     batches=ensemble.shuffled_epochs(3, batch_size=3, epochs=30),
    ... )
    >>> def train_seed(seed):
    ...     return ensemble.run_steps(job, ensemble.init_state(job, seed), 20)
    >>> states = jax.jit(jax.vmap(train_seed))(jnp.arange(2))
    >>> print(states.step, np.asarray(states.params).round(3))
    [20 20] [3. 3.]
    """
    step_count = _limit_step_count(job, state, step_count)
    job = bind_member(_make_traceable(job), state.hyperparameters, state.row_weights)
    optimizer = create_optimizer(job)
    _, _, loss_key = _derive_keys(state.seed)
    batch_rows = jnp.asarray(state.batch_rows)
    batch_mask = jnp.asarray(state.batch_mask)
    gradient_rules = select_gradient_rules(is_fusable=_is_gradient_fusable(job, state))

    def bind_batch(step: Array, offset: Array) -> partial[PyTree]:
        if batches is None:
            return partial(apply_to_batch, job, batch_rows[step], batch_mask[step])
        batch = jax.tree.map(lambda column: jnp.asarray(column)[offset], batches)
        all_rows = jnp.arange(batch_rows.shape[1])
        return partial(apply_to_batch, job.replace(data=batch), all_rows, batch_mask[step])

    def run_step(offset: Array, carry: PyTree) -> PyTree:
        params, optimizer_state, average_params, curves = carry
        step = state.step + offset
        key = jax.random.fold_in(loss_key, step)
        trainable = remove_model_state(params)
        apply_to_rows = bind_batch(step, offset)

        def compute_loss(trainable: PyTree, batch: PyTree, mask: Array | None) -> LossOutput:
            return compute_batch_loss(job, merge_trees(trainable, params), key, batch, mask)

        compute_gradients = partial(jax.value_and_grad(compute_loss, has_aux=True), trainable)
        with jax.named_scope("compute_gradients"):
            (loss, (terms, model_state)), gradients = call_with_rewrites(
                gradient_rules, partial(apply_to_rows, compute_gradients)
            )
        compute_updates = partial(
            optimizer.update,
            gradients,
            optimizer_state,
            trainable,
            value=loss,
            grad=gradients,
            value_fn=lambda trainable: apply_to_rows(partial(compute_loss, trainable))[0],
        )
        with jax.named_scope("apply_updates"):
            updates, optimizer_state = call_with_rewrites(select_optimizer_rules(), compute_updates)
            params = merge_trees(optax.apply_updates(trainable, updates), model_state)
        if job.average is not None:
            # The first steps use a plain mean, so that the initial values carry no weight.
            weight = jnp.maximum(1 - job.average, 1 / (step + 1))
            average_params = jax.tree.map(partial(_update_average, weight), average_params, params)
        curves = {name: curve.at[step].set(terms[name]) for name, curve in curves.items()}
        return params, optimizer_state, average_params, curves

    optimizer_state = state.optimizer_state
    if state.hyperparameters:
        trainable = remove_model_state(state.params)
        optimizer_state = refresh_injected_hyperparameters(optimizer, optimizer_state, trainable)
    carry = state.params, optimizer_state, state.average_params, state.curves
    with use_matmul_precision(job.precision), jax.named_scope("run_steps"):
        carry = jax.lax.fori_loop(0, step_count, run_step, carry)
    params, optimizer_state, average_params, curves = carry
    return state.replace(
        step=state.step + step_count,
        params=params,
        optimizer_state=optimizer_state,
        average_params=average_params,
        curves=curves,
    )


def validate_state(job: Job, state: TrainState) -> PyTree:
    """Return the output of `job.validate` for `state`, or None if `job` has no such function."""
    validate = bind_member(job, state.hyperparameters, state.row_weights).validate
    if validate is None:
        return None
    with use_matmul_precision(job.precision), jax.named_scope("validate"):
        return validate(unpack_model(state.output_params))


def _make_traceable(job: Job) -> Job:
    """Return `job` with its batch sizes set, and with arrays that a traced index can read."""
    batches = job.batches
    needs_sizes = not batches.sizes and not job.ignores_padding
    if needs_sizes or batches.rows is not None:
        job = job.replace(batches=batches.replace(sizes=resolve_batch_sizes(batches, job.data)))
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, job
    )


def _is_gradient_fusable(job: Job, state: TrainState) -> bool:
    """Return whether each weight's gradient goes straight into a single kernel of the update.

    A branch on the batch size would lie between them. An optimizer with two moments, such as Adam,
    reads the gradient in two kernels.
    """
    has_branch = len(job.batches.sizes) > 1 and not job.ignores_padding
    trainable_bytes = count_bytes(remove_model_state(state.params))
    return not has_branch and count_bytes(state.optimizer_state) < 2 * trainable_bytes


def _limit_step_count(job: Job, state: TrainState, step_count: IntegerScalar) -> IntegerScalar:
    """Limit `step_count` to the steps that remain, as a Python int unless an operand is traced."""
    if isinstance(step_count, CheckedStepCount):
        return int(step_count)
    if isinstance(step_count, Number):
        require_integer("step_count", step_count, minimum=0)
    if any(map(_is_traced, (job.batches.steps, state.step, step_count))):
        return jnp.maximum(0, jnp.minimum(step_count, job.batches.steps - state.step))
    return max(0, min(int(step_count), int(job.batches.steps) - int(state.step)))


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _derive_keys(seed: Array) -> PRNGKeyArray:
    """Return the keys of `seed` for the initial parameters, the batch plan and the loss."""
    return jax.random.split(jax.random.key(seed), 3)


def _update_average(weight: Array, average: Array, value: Array) -> Array:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return (average + weight * (value - average)).astype(value.dtype)


def _replace_params(params: PyTree, replacement: PyTree) -> PyTree:
    """Return `params` with the arrays of `replacement`, which must have equal names and shapes."""

    def list_shapes(tree: PyTree) -> list[tuple[str, tuple[int, ...]]]:
        leaves = jax.tree.leaves_with_path(tree)
        return [(format_path(path), jnp.shape(leaf)) for path, leaf in leaves]

    replacement = pack_model(replacement)
    for expected, actual in zip_longest(list_shapes(params), list_shapes(replacement)):
        if expected != actual:
            raise InputError(
                f"a member's initial params hold {actual} where Job.init returns {expected}"
            )
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(replacement), strict=True)
    leaves = [jnp.asarray(new_leaf, leaf.dtype) for leaf, new_leaf in pairs]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)
