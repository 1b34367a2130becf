"""A metric against ensemble size, with the variance over seeds and the members' diversity."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from textwrap import fill
from typing import SupportsFloat, TypedDict

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.text import table_text
from rpl_jax.core.values import Value
from rpl_jax.errors import InputError

DEFAULT_SUBSET_COUNT = 100
_DEFAULT_SIZES = (1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000, 3000, 10_000)
_CAPTION_WIDTH = 80

MemberOutputs = Shaped[np.ndarray, "members ..."]
MemberIndices = Int[np.ndarray, " size"]


class SizeRow(TypedDict):
    """One of `Analysis.rows`."""

    size: int
    mean: float
    ci: float
    std: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(Value):
    """A metric against ensemble size. Print it, or pass `rows` to pandas or Polars.

    The intervals cover the choice of seeds, on these test examples. They do not cover the choice
    of the training or test data. For size 1 the interval is the t interval. For larger sizes it is
    conservative, and it assumes that the variance does not grow beyond half of the members.
    No interval can account for outliers that are too rare to occur among these members.

    Attributes:
        rows: A dict for each ensemble `size`. `mean` estimates the expected metric of an ensemble
            of that many new seeds, and `ci` is the half-width of its 95% interval. `std` is the
            standard deviation between such ensembles. It is None above half of the members, where
            no two ensembles are independent.
        metric_name: The name of the metric.
        member_metrics: The metric of each member alone.
        disagreement: The mean fraction of the examples on which two members predict different
            classes. A class is an integer output, or else the index of the highest value on the
            last axis. It is None if each example has a single float output.
        output_variance: The variance of an output across the members, averaged over the outputs.
    """

    rows: list[SizeRow]
    metric_name: str
    member_metrics: Float[np.ndarray, " members"]
    disagreement: float | None
    output_variance: float

    @property
    def seed_variance(self) -> float:
        """The sample variance of `member_metrics`."""
        return float(self.member_metrics.var(ddof=1))

    def __repr__(self) -> str:
        return f"Analysis({self.metric_name!r}, {len(self.member_metrics)} members)"

    def __str__(self) -> str:
        caption = (
            f"Members: {len(self.member_metrics)}. ± is the 95% interval of the mean over the "
            "choice of seeds, not of data. std is the standard deviation between ensembles."
        )
        # Every number gets the decimals that show two digits of the narrowest interval.
        narrowest = min(row["ci"] for row in self.rows)
        decimal_count = max(0, 1 - math.floor(math.log10(narrowest))) if narrowest else 4
        format_number = f"{{:.{decimal_count}f}}".format
        table = [["size", self.metric_name, "std"]]
        for row in self.rows:
            interval = f"{format_number(row['mean'])} ± {format_number(row['ci'])}"
            deviation = "" if row["std"] is None else format_number(row["std"])
            table.append([str(row["size"]), interval, deviation])
        statistics = [["seed variance", f"{self.seed_variance:.3g}"]]
        if self.disagreement is not None:
            statistics.append(["disagreement", f"{self.disagreement:.2%}"])
        statistics.append(["output variance", f"{self.output_variance:.3g}"])
        blocks = fill(caption, _CAPTION_WIDTH), table_text(table), table_text(statistics)
        return "\n\n".join(blocks)


def analyze_outputs(
    outputs: ArrayLike,
    metric: Callable[[np.ndarray], SupportsFloat],
    *,
    fusion: Callable[[np.ndarray], ArrayLike] | None = None,
    sizes: Iterable[int] | None = None,
    subset_count: int = DEFAULT_SUBSET_COUNT,
) -> Analysis:
    """Measure a metric against ensemble size, its variance over seeds, and the members' diversity.

    Args:
        outputs: The outputs of independently trained members on the test examples, of shape
            (members, examples, ...), as `map_seeds` returns them.
        metric: A function from one ensemble's fused outputs, (examples, ...), to a number.
        fusion: A function from the outputs of an ensemble's members to its fused outputs. The
            default is their mean.
        sizes: The ensemble sizes. The default is 1, 2, 3, 5, 10 and so on, up to all the members.
        subset_count: The approximate number of random subsets of the members to measure for each
            size. Every call draws the same subsets.

    Returns:
        The mean and interval for each size, with the seed variance and the diversity.

    Raises:
        InputError: If there are fewer than 2 members, an output is not finite, a size is out of
            range, or `metric` does not return one finite number.

    >>> analysis = analyze_outputs([[1.0], [3.0], [5.0]], lambda fused: (fused[0] - 3) ** 2)
    >>> [(row["size"], round(row["mean"], 1)) for row in analysis.rows]
    [(1, 2.7), (2, 0.7), (3, 0.0)]
    """
    member_outputs = np.asarray(outputs)
    fuse_outputs = fusion or partial(np.mean, axis=0)
    return analyze_subsets(
        member_outputs,
        lambda indices: metric(np.asarray(fuse_outputs(member_outputs[indices]))),
        get_metric_name(metric),
        sizes,
        subset_count,
    )


def analyze_subsets(
    outputs: MemberOutputs,
    measure_subset: Callable[[MemberIndices], SupportsFloat],
    metric_name: str,
    sizes: Iterable[int] | None,
    subset_count: int,
) -> Analysis:
    """Return the analysis of `outputs`, where `measure_subset` maps member indices to a metric."""
    from scipy.special import stdtrit

    _check_outputs(outputs)
    member_count = len(outputs)
    sizes = _resolve_sizes(sizes, member_count)
    require_integer("subset_count", subset_count, minimum=1)

    @cache
    def measure_group(indices: tuple[int, ...]) -> float:
        return _check_metric_value(measure_subset(np.array(indices)), metric_name)

    @cache
    def measure_size(size: int) -> Float[np.ndarray, "partitions groups"]:
        partitions = _draw_partitions(member_count, size, subset_count).tolist()
        return np.array([[measure_group(tuple(group)) for group in row] for row in partitions])

    def estimate_variance(size: int) -> float:
        """Return an unbiased variance, since the groups of one partition are independent."""
        return float(measure_size(size).var(axis=1, ddof=1).mean())

    def bound_variance(size: int) -> float:
        """Return the variance at `size`, or else at a smaller size at which it can be measured."""
        size = min(size, member_count // 2)
        # A discrete metric can be equal in all groups, although new seeds could change it.
        while size > 1 and np.allclose(measure_size(size), measure_size(size)[0, 0], 1e-12, 0):
            size //= 2
        return estimate_variance(size)

    # The mean over subsets is a U-statistic, whose variance is at most size / member_count times
    # the variance of one ensemble's metric (Hoeffding's bound).
    t_quantile = float(stdtrit(member_count - 1, 0.975))
    rows = [
        SizeRow(
            size=size,
            mean=float(measure_size(size).mean()),
            ci=t_quantile * math.sqrt(size / member_count * bound_variance(size)),
            std=math.sqrt(estimate_variance(size)) if 2 * size <= member_count else None,
        )
        for size in sizes
    ]
    output_variance = float(outputs.var(axis=0, ddof=1, dtype=float).mean())
    (member_metrics,) = measure_size(1)
    disagreement = _compute_disagreement(outputs)
    return Analysis(rows, metric_name, member_metrics, disagreement, output_variance)


def get_metric_name(metric: object) -> str:
    """Return the name of the function `metric`, or `metric` if it is anonymous."""
    name = getattr(metric, "__name__", "")
    return name if name.isidentifier() else "metric"


def _check_outputs(outputs: np.ndarray) -> None:
    is_numeric = np.can_cast(outputs.dtype, float, "same_kind")
    if not is_numeric or outputs.ndim < 2 or len(outputs) < 2 or not outputs.size:
        raise InputError(
            "outputs must be numbers of shape (members, examples, ...) with at least 2 members, "
            f"not {outputs.dtype} of shape {outputs.shape}"
        )
    invalid_indices = [
        index for index, member in enumerate(outputs) if not np.isfinite(member).all()
    ]
    if invalid_indices:
        raise InputError(
            f"outputs of members {invalid_indices} hold NaN or infinity; omit the members that "
            "diverged, as in outputs[~trained.diverged()]"
        )


def _check_metric_value(value: SupportsFloat, metric_name: str) -> float:
    array = np.asarray(value)
    if array.ndim or not np.can_cast(array.dtype, float, "same_kind") or not np.isfinite(array):
        description = f"an array of shape {array.shape}" if array.ndim else repr(value)
        raise InputError(f"{metric_name} must return one finite number, not {description}")
    return float(array)


def _resolve_sizes(sizes: Iterable[int] | None, member_count: int) -> list[int]:
    if sizes is None:
        return [*(size for size in _DEFAULT_SIZES if size < member_count), member_count]
    size_list = list(sizes) if isinstance(sizes, Iterable) else []
    if not size_list:
        raise InputError(f"sizes must be a list of ensemble sizes, not {sizes!r}")
    return sorted(
        {require_integer("sizes", size, minimum=1, maximum=member_count) for size in size_list}
    )


def _draw_partitions(
    member_count: int, size: int, subset_count: int
) -> Int[np.ndarray, "partitions groups size"]:
    """Return random partitions of the members into as many disjoint groups of `size` as fit."""
    indices = np.arange(member_count)
    group_count = member_count // size
    if size == 1:
        return indices.reshape(1, -1, 1)
    if group_count == 1 and math.comb(member_count, size) <= subset_count:
        return np.array(list(combinations(indices, size)))[:, None]
    partition_count = math.ceil(subset_count / group_count)
    random = np.random.default_rng(size)
    permutations = random.permuted(np.tile(indices, (partition_count, 1)), axis=1)
    return np.sort(permutations[:, : group_count * size].reshape(-1, group_count, size))


def _compute_disagreement(outputs: MemberOutputs) -> float | None:
    if outputs.dtype.kind in "biu":
        classes = outputs
    elif outputs.ndim > 2 and outputs.shape[-1] > 1:
        classes = outputs.argmax(axis=-1)
    else:
        return None
    member_count = len(classes)
    classes = classes.reshape(member_count, -1).astype(np.int64)
    example_count = classes.shape[1]
    # The members that predict one class for one example get one key, and agree in every pair.
    keys = classes * example_count + np.arange(example_count)
    _, vote_counts = np.unique(keys, return_counts=True)
    pair_count = example_count * member_count * (member_count - 1)
    return float(1 - (vote_counts * (vote_counts - 1)).sum() / pair_count)
