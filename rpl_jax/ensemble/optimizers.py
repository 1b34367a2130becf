"""Creating an Optax optimizer whose hyperparameters are traced."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial, partialmethod

import jax
import jax.numpy as jnp
import optax
import wrapt
from jaxtyping import Array, PyTree
from optax import GradientTransformationExtraArgs as Optimizer

from rpl_jax.ensemble.job import Job

# The depth of nested branches on traced values. Each level doubles the traced optimizers.
MAX_BRANCH_DEPTH = 4

OptimizerFactory = Callable[[], optax.GradientTransformation]


def create_optimizer(job: Job) -> Optimizer:
    """Return the optimizer of `job`, whose factory may branch on the floats bound to it."""
    if not callable(job.optimizer):
        return optax.with_extra_args_support(job.optimizer)
    try:
        return optax.with_extra_args_support(job.optimizer())
    except jax.errors.TracerBoolConversionError:
        # If a branch rejects its value, the first error says more: the value cannot be traced.
        with suppress(ValueError, AssertionError):
            return _create_for_all_branches(job.optimizer, ())
        raise


def refresh_injected_hyperparameters(
    optimizer: Optimizer, optimizer_state: optax.OptState, trainable: PyTree
) -> optax.OptState:
    """Return `optimizer_state` with the current values wherever `inject_hyperparams` stores them.

    Such a state would otherwise keep the hyperparameters with which it was initialized.
    """

    def is_injected(node: object) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def refresh_node(node: PyTree, initial_node: PyTree) -> PyTree:
        return node._replace(hyperparams=initial_node.hyperparams) if is_injected(node) else node

    if not any(map(is_injected, jax.tree.leaves(optimizer_state, is_leaf=is_injected))):
        return optimizer_state
    initial_state = optimizer.init(trainable)
    return jax.tree.map(refresh_node, optimizer_state, initial_state, is_leaf=is_injected)


class _UndecidedBranchError(Exception):
    """The factory reached a branch on `condition` for which no outcome was prescribed."""

    def __init__(self, condition: Array) -> None:
        self.condition = condition


@jax.tree_util.register_pytree_node_class
class _BranchingTracer(wrapt.ObjectProxy):
    """A tracer whose truth value, and that of its comparisons, comes from `decide_branch`.

    As a pytree, it turns into the plain tracer when it is passed to a jitted function.
    """

    def __init__(self, tracer: Array, decide_branch: Callable[[Array], bool]) -> None:
        super().__init__(tracer)
        self._self_decide_branch = decide_branch

    def tree_flatten(self) -> tuple[tuple[Array], None]:
        return (self.__wrapped__,), None

    @classmethod
    def tree_unflatten(cls, metadata: None, children: tuple[Array]) -> Array:
        return children[0]

    def __jax_array__(self) -> Array:
        return self.__wrapped__

    def __bool__(self) -> bool:
        return self._self_decide_branch(self.__wrapped__)

    def _compare(self, compare: Callable[[Array, object], Array], other: object) -> PyTree:
        condition = compare(self.__wrapped__, getattr(other, "__wrapped__", other))
        return _BranchingTracer(condition, self._self_decide_branch)

    __eq__ = partialmethod(_compare, operator.eq)  # type: ignore[assignment]
    __ne__ = partialmethod(_compare, operator.ne)  # type: ignore[assignment]
    __lt__ = partialmethod(_compare, operator.lt)  # type: ignore[assignment]
    __le__ = partialmethod(_compare, operator.le)  # type: ignore[assignment]
    __gt__ = partialmethod(_compare, operator.gt)  # type: ignore[assignment]
    __ge__ = partialmethod(_compare, operator.ge)  # type: ignore[assignment]


def _create_for_all_branches(factory: OptimizerFactory, outcomes: tuple[bool, ...]) -> Optimizer:
    """Call `factory` for every path that starts with `outcomes`, and select a path at run time.

    `optax.warmup_cosine_decay_schedule`, for one, tests whether its peak value is 0.
    """
    remaining_outcomes = list(outcomes)
    is_creating = True

    def decide_branch(condition: Array) -> bool:
        if remaining_outcomes:
            return remaining_outcomes.pop(0)
        if is_creating and len(outcomes) < MAX_BRANCH_DEPTH:
            raise _UndecidedBranchError(condition)
        return bool(condition)

    def wrap_leaf(leaf: object) -> object:
        is_tracer = isinstance(leaf, jax.core.Tracer)
        return _BranchingTracer(leaf, decide_branch) if is_tracer else leaf  # type: ignore[arg-type]

    try:
        return optax.with_extra_args_support(jax.tree.map(wrap_leaf, factory)())
    except _UndecidedBranchError as branch:
        condition = branch.condition
    finally:
        is_creating = False
    if_true = _create_for_all_branches(factory, (*outcomes, True))
    if_false = _create_for_all_branches(factory, (*outcomes, False))
    return _select_optimizer(condition, if_true, if_false)


def _select_optimizer(condition: Array, if_true: Optimizer, if_false: Optimizer) -> Optimizer:
    """Return an optimizer that runs both. The compiler merges the work that they have in common."""
    select_trees = partial(jax.tree.map, partial(jnp.where, condition))

    def init_state(params: PyTree) -> optax.OptState:
        states = if_true.init(params), if_false.init(params)
        if len({jax.tree.structure(state) for state in states}) > 1:
            bool(condition)  # No single state serves both, so this raises JAX's tracer error.
        return select_trees(*states)

    def compute_updates(*arguments: PyTree, **options: PyTree) -> PyTree:
        return select_trees(
            if_true.update(*arguments, **options), if_false.update(*arguments, **options)
        )

    return Optimizer(init_state, compute_updates)
