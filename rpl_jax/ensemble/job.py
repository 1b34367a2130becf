"""The input of training, written for one member."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import optax
from jaxtyping import PyTree

from rpl_jax.core.values import Value
from rpl_jax.ensemble.batches import Batches


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Job(Value):
    """A model, its loss, an optimizer and data, all written for one member.

    Arrays and floats bound with `jax.tree_util.Partial` are traced, so jobs that differ only in
    those share one compiled program. Each function also receives those of
    `Members.hyperparameters` that it declares as further parameters.

    Attributes:
        init: A function from a random key to the parameters: a pytree of arrays, a Flax NNX module,
            or a tree with static leaves, of which only the floating-point arrays are trained.
            Entries of a tree named `batch_stats` or `buffers`, at any depth, are model state: the
            optimizer does not update them, and `loss` returns their new values.
        loss: A function of (parameters, rows of `data`, a random key) that returns a loss for each
            example or for the batch. It may return a dict of such terms, which are summed unless
            one is named `loss`; a `Metric` among them is only logged. It may also return a pair of
            the loss and a dict, whose arrays are logged and whose subtrees are the new model state,
            at the same paths as in the parameters.
        optimizer: An Optax optimizer, or a function that creates one. Its
            `update` receives `value`, `grad` and `value_fn` if it accepts them.
        data: A pytree of arrays whose first axis is the row. Memory maps of 128 MiB or more are
            read a few batches at a time. With `stream_batches`, an iterable of batches.
        batches: The rows of each step.
        validate: A function from the parameters to any arrays, which are recorded every
            `validate_every` steps and after the last step.
        validate_every: The number of steps between validations.
        precision: The precision of matrix products, as `jax.default_matmul_precision` takes it.
        average: The decay of a moving average of the parameters. If set, the average is validated
            and returned instead of the parameters.
        keep_best: A plain Python function from the output of `validate` to an error. Each seed
            returns its parameters from the last validation with the lowest error.
        ignores_padding: Whether each example's loss depends on that example alone, and appending
            zeros to the bound arrays changes nothing. If so, jobs of unequal size share a program.
    """

    init: Callable[..., PyTree]
    loss: Callable[..., PyTree]
    optimizer: optax.GradientTransformation | Callable[..., optax.GradientTransformation]
    data: PyTree
    batches: Batches
    validate: Callable[..., PyTree] | None = None
    validate_every: int = 100
    precision: str = "highest"
    average: float | None = None
    keep_best: Callable[[PyTree], float] | None = None
    ignores_padding: bool = False
