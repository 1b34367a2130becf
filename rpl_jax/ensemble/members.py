"""The values in which the members of one job differ, and how they reach the job's functions."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, signature
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree, UInt32
from numpy.typing import ArrayLike

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.values import Value
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.models import pack_model
from rpl_jax.errors import InputError

MAX_SEEDS = 100_000
# The number of positional arguments with which each function of a job is called.
_POSITIONAL_COUNTS = {"init": 1, "loss": 3, "optimizer": 0, "validate": 1}

Seeds = int | Sequence[int] | np.ndarray
# The keyword arguments of `init_state` that are set.
MemberSettings = dict[str, PyTree]


@dataclass(frozen=True, eq=False)
class Members(Value):
    """The members of an ensemble, which share a program. The first axis of every array is theirs.

    Attributes:
        hyperparameters: Numbers by name. `Job.init`, `loss`, `optimizer` and `validate` each
            receive those that they declare as further parameters.
        params: Initial parameters in the structure that `Job.init` returns, such as the `params` of
            an earlier result.
        row_weights: A weight for each row of the data, in proportion to which the member's batches
            are drawn. A row of weight 0 is never read. `Job.validate` receives the weights if it
            declares `row_weights`.
        seeds: The seeds, which may repeat. By default, each member's seed is its index.
    """

    hyperparameters: Mapping[str, ArrayLike] = field(default_factory=dict)
    params: PyTree = None
    row_weights: ArrayLike | None = None
    seeds: Seeds | None = None


class MemberTable(NamedTuple):
    """Checked members: their `seeds`, and their `settings` stacked on the first axis."""

    seeds: UInt32[np.ndarray, " members"]
    settings: MemberSettings

    def get_settings(self, index: int) -> MemberSettings:
        return jax.tree.map(lambda leaf: leaf[index], self.settings) if self.settings else {}


def draw_bootstrap_weights(
    row_count: int, member_count: int, *, seed: int = 0
) -> Float[np.ndarray, "members rows"]:
    """Draw a bootstrap sample for each member, as `Members.row_weights`.

    Args:
        row_count: The number of rows in the data.
        member_count: The number of samples.
        seed: The seed of the samples.

    Returns:
        The number of times that each row occurs in each sample.
    """
    generator = np.random.default_rng(seed)
    probabilities = np.full(row_count, 1 / row_count)
    return generator.multinomial(row_count, probabilities, member_count).astype(np.float32)


def draw_fold_weights(
    row_count: int, fold_count: int, *, seed: int = 0
) -> Float[np.ndarray, "folds rows"]:
    """Divide the rows into random folds, and hold one out of each member's `Members.row_weights`.

    Args:
        row_count: The number of rows in the data.
        fold_count: The number of folds, which is also the number of members.
        seed: The seed of the division.

    Returns:
        0 for the rows of each member's fold, and 1 for the others.

    Raises:
        InputError: If `fold_count` is not from 2 to `row_count`.

    >>> draw_fold_weights(6, 3).sum(axis=1)
    array([4., 4., 4.], dtype=float32)
    """
    require_integer("fold_count", fold_count, minimum=2, maximum=row_count)
    row_folds = np.random.default_rng(seed).permutation(row_count) % fold_count
    return (row_folds != np.arange(fold_count)[:, None]).astype(np.float32)


def resolve_seeds(seeds: Seeds, *, may_repeat: bool = False) -> UInt32[np.ndarray, " seeds"]:
    """Convert `seeds`, a count or a sequence, to an array of seeds within the limits."""
    value = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    if isinstance(value, str) or not isinstance(value, Sequence):
        count = require_integer("the number of seeds", value, minimum=1, maximum=MAX_SEEDS)
        return np.arange(count, dtype=np.uint32)
    require_integer("the number of seeds", len(value), minimum=1, maximum=MAX_SEEDS)
    integers = [require_integer("seeds", seed, minimum=0, maximum=2**32 - 1) for seed in value]
    seed, occurrences = Counter(integers).most_common(1)[0]
    if occurrences > 1 and not may_repeat:
        raise InputError(f"seeds holds {seed} {occurrences} times; each seed may appear once")
    return np.array(integers, np.uint32)


def resolve_members(members: Seeds | Members) -> MemberTable:
    """Check `members`, and convert its values to host arrays with the dtypes that JAX uses."""
    if not isinstance(members, Members):
        return MemberTable(resolve_seeds(members), {})
    settings: MemberSettings = {}
    if members.hyperparameters:
        settings["hyperparameters"] = convert_hyperparameters(members.hyperparameters)
    if members.params is not None:
        settings["params"] = jax.tree.map(_to_host_array, pack_model(members.params))
    if members.row_weights is not None:
        settings["row_weights"] = _convert_row_weights(members.row_weights)
    leading_axes = {
        f"Members.{name}{jax.tree_util.keystr(path)}": leaf.shape[:1]
        for name, tree in settings.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if members.seeds is not None:
        seeds = resolve_seeds(members.seeds, may_repeat=bool(settings))
        leading_axes["Members.seeds"] = seeds.shape
    member_count = _get_member_count(leading_axes)
    if members.seeds is None:
        seeds = resolve_seeds(member_count)
    return MemberTable(seeds, settings)


def convert_hyperparameters(hyperparameters: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Return `hyperparameters` as host arrays, or raise an InputError if one is not numeric."""
    arrays = {name: _to_host_array(values) for name, values in hyperparameters.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"the hyperparameter {name!r} must hold numbers, not {array.dtype}; train a "
                "separate job for each value that changes the program"
            )
    return arrays


def bind_member(job: Job, hyperparameters: Mapping[str, Array], row_weights: Array | None) -> Job:
    """Return `job` with one member's values bound to the functions that declare them."""
    if not hyperparameters and row_weights is None:
        return job
    unused_names = set(hyperparameters)
    for name, positional_count in _POSITIONAL_COUNTS.items():
        function = getattr(job, name)
        if not callable(function):
            continue
        values = dict(hyperparameters)
        if name == "validate" and row_weights is not None:
            values["row_weights"] = row_weights
        declared_names = _list_keywords(function, positional_count) & values.keys()
        unused_names -= declared_names
        keywords = {keyword: values[keyword] for keyword in declared_names}
        job = job.replace(**{name: _bind_keywords(function, keywords)})
    if unused_names:
        raise InputError(
            f"no function of the job declares the hyperparameter {min(unused_names)!r}; add a "
            "parameter of that name to Job.init, loss, optimizer or validate, and pass the "
            "optimizer as a function, as in optimizer=optax.adam"
        )
    return job


def _list_keywords(function: Callable[..., object], positional_count: int) -> set[str]:
    """Return the named parameters of `function` that follow its positional arguments."""
    parameters = list(signature(function).parameters.values())
    return {
        parameter.name
        for index, parameter in enumerate(parameters)
        if parameter.kind == Parameter.KEYWORD_ONLY
        or (parameter.kind == Parameter.POSITIONAL_OR_KEYWORD and index >= positional_count)
    }


def _bind_keywords(function: Callable[..., object], keywords: dict[str, Array]) -> Partial:
    """Return a single `Partial`, since a nested one would hide the inner arrays from a pytree."""
    if isinstance(function, Partial):
        return Partial(function.func, *function.args, **function.keywords | keywords)
    return Partial(function, **keywords)


def _to_host_array(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        return array
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _convert_row_weights(row_weights: ArrayLike) -> np.ndarray:
    weights = np.asarray(row_weights, np.float32)
    if weights.ndim != 2:
        raise InputError(
            f"Members.row_weights must have the shape (members, rows), not {weights.shape}"
        )
    totals = weights.sum(axis=1)
    is_valid = (weights >= 0).all(axis=1) & (totals > 0) & np.isfinite(totals)
    if not is_valid.all():
        raise InputError(
            f"Members.row_weights[{is_valid.argmin()}] must be finite and non-negative, and have a "
            "positive sum"
        )
    return weights


def _get_member_count(leading_axes: dict[str, tuple[int, ...]]) -> int:
    """Return the length that all of `leading_axes` share."""
    if not leading_axes:
        raise InputError("Members is empty; set hyperparameters, params, row_weights or seeds")
    first_name, first_axis = next(iter(leading_axes.items()))
    for name, axis in leading_axes.items():
        if not axis:
            raise InputError(f"{name} must have a value for each member, but is a scalar")
        if axis != first_axis:
            raise InputError(
                f"{name} is for {axis[0]} members, but {first_name} is for {first_axis[0]}; "
                "stack each array's values for all members on its first axis"
            )
    return first_axis[0]
