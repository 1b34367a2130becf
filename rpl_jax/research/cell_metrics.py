"""The rows of a sweep's table, computed from the scores of a cell's seeds."""

import numpy as np

from rpl_jax.ensemble import Trained
from rpl_jax.evaluation.metrics import validation_error
from rpl_jax.evaluation.outcome import Outcome
from rpl_jax.evaluation.rows import Row
from rpl_jax.recipes import Recipe
from rpl_jax.research.cells import Cell
from rpl_jax.research.scored_candidates import select_candidates
from rpl_jax.research.sweep_directory import LineResult
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.measurement import add_candidate_metrics, build_outcome
from rpl_jax.system.model import DEFAULT_FALSE_ACCEPT_RATE, Model
from rpl_jax.system.thresholds.estimate import estimate_enrolment_threshold

SINGLE_SEED_STAGE = "single seed"


class CellEvaluator:
    """Evaluates rules of selection and fusion on the scores of any of the seeds of `cell`."""

    def __init__(self, cell: Cell, p_target: float) -> None:
        self._cell = cell
        self._p_target = p_target
        # No rule changes the metrics of a single seed, so they are computed once.
        self._metrics_by_seed: dict[int, Row] = {}

    def evaluate_recipe(self, recipe: Recipe, reduced: Trained, *, is_plotted: bool) -> LineResult:
        """Return the rows for the rules of `recipe`, and its outcome too if `is_plotted`."""
        split = self._cell.split
        candidates = select_candidates(recipe, self._cell.enrolment, reduced)
        test_scores = reduced.outputs["scores"]["test"]
        model = _build_model(candidates)
        outcome = build_outcome(model, split.test, candidates.fused(test_scores), split.trials)
        rows = self._compute_rows(candidates, outcome)
        if not is_plotted:
            return LineResult(rows, None)
        if candidates.losses.size:
            outcome = add_candidate_metrics(outcome, candidates, test_scores)
        return LineResult(rows, outcome)

    def _compute_rows(self, candidates: Candidates, outcome: Outcome) -> list[Row]:
        """Return a row for each seed that did not diverge, and one for each later stage."""
        validation = self._cell.split.validation
        seed_scores = candidates.trained.outputs["scores"]
        test_stages = candidates.stages(seed_scores["test"])
        validation_stages = candidates.stages(seed_scores["validation"]) if validation else {}
        last_stage = list(test_stages)[-1]

        def compute_metrics(stage: str, member_index: int) -> Row:
            # The threshold is the model's, so it applies to no single seed and no earlier stage.
            has_threshold = stage == last_stage and stage != SINGLE_SEED_STAGE
            stage_outcome = outcome.replace(
                scores=test_stages[stage][member_index],
                threshold=outcome.threshold if has_threshold else None,
            )
            row = {"stage": stage, **stage_outcome.figures(p_target=self._p_target)}
            if validation:
                labels = self._cell.enrolment.columns_of(validation)
                scores = validation_stages[stage][member_index]
                row["validation_error"] = validation_error(scores, labels)
            return row

        rows = []
        if SINGLE_SEED_STAGE in test_stages:
            for member_index, seed_index in enumerate(
                np.flatnonzero(~candidates.diverged).tolist()
            ):
                seed = int(candidates.seeds[seed_index])
                if seed not in self._metrics_by_seed:
                    self._metrics_by_seed[seed] = compute_metrics(SINGLE_SEED_STAGE, member_index)
                rows.append(self._metrics_by_seed[seed] | _get_seed_columns(candidates, seed_index))
        rows += [compute_metrics(stage, 0) for stage in test_stages if stage != SINGLE_SEED_STAGE]
        return rows


def _build_model(candidates: Candidates) -> Model:
    """Return the model of `candidates`, whose threshold is estimated from their scores alone."""
    if not candidates.recipe.open_set:
        return Model(candidates, None, DEFAULT_FALSE_ACCEPT_RATE)
    estimate = estimate_enrolment_threshold(candidates, DEFAULT_FALSE_ACCEPT_RATE)
    return Model(
        candidates, estimate.threshold, DEFAULT_FALSE_ACCEPT_RATE, margins=estimate.margins
    )


def _get_seed_columns(candidates: Candidates, seed_index: int) -> Row:
    columns: Row = {
        "seed": int(candidates.seeds[seed_index]),
        "kept": bool(candidates.weights[seed_index]),
    }
    if candidates.trained.best_steps is not None:
        columns["best_step"] = int(candidates.trained.best_steps[seed_index])
    for name, variances in candidates.variances.items():
        columns[f"{name}_variance"] = float(variances[seed_index])
    return columns
