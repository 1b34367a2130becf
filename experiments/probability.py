"""Measure the expected calibration error of the probability on held-out speakers.

Each split's targets and unknown speakers are divided into two halves, and each half calibrates the
model for the other. The error is a percentage, over ten bins. It is reported for all of a task's
decisions, for those that name a speaker, and as the mean over the calibrated models.
"""

import warnings
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

import rpl_jax
from rpl_jax import Model, Table

HEADER = ["task", "recipe", "all decisions", "named clips", "one model"]
BIN_COUNT = 10


def compute_calibration_error(outcomes: np.ndarray) -> float:
    """Return the expected calibration error, in percent, of a result of `collect_outcomes`."""
    probabilities, is_correct, _ = outcomes
    bins = (BIN_COUNT * probabilities).astype(int).clip(max=BIN_COUNT - 1)
    return 100 * np.abs(np.bincount(bins, probabilities - is_correct)).sum() / len(bins)


def collect_outcomes(model: Model, calibration: Table, held_out: Table) -> np.ndarray:
    """Return each `held_out` clip's probability, top-1 correctness and acceptance, as 3 rows."""
    decisions = model.calibrate(calibration).identify(held_out, top=1)
    is_correct = np.array([decision.top[0][0] for decision in decisions]) == held_out.speakers
    return np.array([decisions.probabilities, is_correct, decisions.columns >= 0])


def measure_task(task: str, seeds: int) -> dict[str, list[np.ndarray]]:
    """Return the outcomes of each calibrated model on `task`, by recipe name."""
    random = np.random.default_rng(0)
    outcomes_by_recipe = defaultdict(list)
    for split in rpl_jax.as_splits(task):
        model = rpl_jax.enroll(split.targets, split.negatives, seeds=seeds)
        test_speakers = split.test.require_speakers()
        targets = np.array(model.speakers)
        unknowns = np.setdiff1d(test_speakers, targets)
        first_half = [random.permutation(speakers)[::2] for speakers in (targets, unknowns)]
        is_first_half = np.isin(test_speakers, np.concatenate(first_half))
        for is_calibration in (is_first_half, ~is_first_half):
            calibration = split.test[is_calibration]
            held_out = split.test[~is_calibration]
            for system in (model, model.cosine_baseline()):
                outcomes = collect_outcomes(system, calibration, held_out)
                outcomes_by_recipe[system.recipe.name].append(outcomes)
    return outcomes_by_recipe


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("tasks", nargs=-1, required=True)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each model.")
def main(tasks: tuple[str, ...], seeds: int) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    rows = [HEADER]
    for task in tasks:
        for recipe, model_outcomes in measure_task(task, seeds).items():
            pooled = np.hstack(model_outcomes)
            _, _, is_accepted = pooled
            errors = (
                compute_calibration_error(pooled),
                compute_calibration_error(pooled[:, is_accepted > 0]),
                np.mean([compute_calibration_error(outcomes) for outcomes in model_outcomes]),
            )
            rows.append([Path(task).stem, recipe, *(f"{error:.1f}" for error in errors)])
    print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
