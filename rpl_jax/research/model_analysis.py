"""A speaker model's error against the size of its ensemble."""

from collections.abc import Callable, Iterable
from typing import Unpack

import numpy as np

from rpl_jax.data.sources import Source
from rpl_jax.ensemble.analysis import (
    DEFAULT_SUBSET_COUNT,
    Analysis,
    MemberIndices,
    analyze_subsets,
    get_metric_name,
)
from rpl_jax.errors import InputError
from rpl_jax.evaluation import metrics
from rpl_jax.research.scored_candidates import reduce_candidates, select_candidates
from rpl_jax.system.measurement import build_outcome
from rpl_jax.system.model import Model
from rpl_jax.system.reader import ScoringOptions

_METRIC_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "eer": metrics.eer,
    "min_dcf": metrics.min_dcf,
    "accuracy": metrics.accuracy,
    "auroc": metrics.auroc,
    "oscr": metrics.oscr,
    "open_set_error": metrics.validation_error,
    "dir_at_far": metrics.dir_at_far,
}


def analyze_model(
    model: Model,
    clips: Source,
    metric: str | Callable[[np.ndarray, np.ndarray], float] = "open_set_error",
    *,
    sizes: Iterable[int] | None = None,
    subset_count: int = DEFAULT_SUBSET_COUNT,
    **options: Unpack[ScoringOptions],
) -> Analysis:
    """Measure a metric against the number of seeds, as `ensemble.analyze_outputs` does.

    The recipe's selection and fusion are applied to each subset of the seeds, so a size is the
    `seeds` of `enroll`, and the largest is the model itself. Seeds that diverged are left out.

    Args:
        model: A model with at least 2 trained candidates.
        clips: Labelled test clips, in any form that `as_table` accepts.
        metric: `open_set_error`, `eer`, `min_dcf`, `accuracy`, `auroc`, `oscr` or `dir_at_far`, or
            a function of (scores, labels) like those in `rpl_jax.metrics`.
        sizes: The numbers of seeds. The default is 1, 2, 3, 5, 10 and so on, up to all of them.
        subset_count: The approximate number of random subsets to measure for each size.
        **options: The options of `Model.read`.

    Returns:
        The mean and interval for each size, with the seed variance and the diversity.

    Raises:
        InputError: If `model` has fewer than 2 candidates, `clips` cannot be read or has no labels,
            `metric` is undefined for `clips`, or a size is out of range.
    """
    candidates = model.candidates
    enrolment = candidates.enrolment
    is_finite = ~candidates.diverged
    if is_finite.sum() < 2:
        raise InputError(
            f"an analysis needs at least 2 candidates, but this {model.recipe.name} model has "
            f"{is_finite.sum()}; enrol a trained recipe with more seeds"
        )
    test = model.read(clips, **options)
    tables = {"test": test}
    if candidates.settings.selection.needs_validation:
        tables["validation"] = enrolment.require_validation()
    reduced = reduce_candidates(candidates, tables)
    outcome = build_outcome(model, test, candidates.fused(reduced.outputs["scores"]["test"]), None)
    reduced = reduced[is_finite]

    if isinstance(metric, str):
        evaluation = metrics.evaluate(outcome.scores, outcome.labels)
        defined_names = [name for name, value in evaluation.items() if value is not None]
        if metric not in defined_names:
            raise InputError(
                f"{test.source}: metric={metric!r} cannot be computed from these clips' scores; "
                f"choose from {', '.join(defined_names) or 'none, since no clip is of a target'}"
            )

    compute_metric = _METRIC_FUNCTIONS[metric] if isinstance(metric, str) else metric

    def measure_subset(indices: MemberIndices) -> float:
        subset = reduced[indices]
        selected = select_candidates(model.recipe, enrolment, subset)
        scores = selected.fused(subset.outputs["scores"]["test"])
        return compute_metric(scores, outcome.labels)

    metric_name = metric if isinstance(metric, str) else get_metric_name(metric)
    test_scores = reduced.outputs["scores"]["test"]
    return analyze_subsets(test_scores, measure_subset, metric_name, sizes, subset_count)
