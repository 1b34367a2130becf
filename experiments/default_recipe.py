"""Compare the default recipe with cosine scoring on each of the TASKS.

A task is an .npz table with predefined splits in `roles`, or any labelled corpus to draw ten
splits from. Figures are percentages, and means over splits.
"""

from pathlib import Path

import click
import numpy as np

import rpl_jax
from rpl_jax.recipes import Recipe, Robust

FRONT_END_ONLY = {"learning_rate": 0, "clip_gain": 0, "speaker_gain": 0}
NO_FRONT_END = {"front_end.nuisance": 0, "front_end.domain": 0, "front_end.speakers": 0}
ABLATIONS = {
    "no nuisance axes": {"front_end.nuisance": 0},
    "no domain axis": {"front_end.domain": 0},
    "no speaker axes": {"front_end.speakers": 0},
    "no projection": NO_FRONT_END,
    "projection alone": FRONT_END_ONLY,
    "no training": {"learning_rate": 0},
    "no clip gain": {"clip_gain": 0},
    "no speaker gain": {"speaker_gain": 0},
    "no anchors": {"anchors": 0},
    "no selection": {"drop": 0},
    "always at full strength": {"min_strength": 1},
}
HEADER = ["task", "open-set error", "cosine's", "ratio", "EER", "cosine's", "ratio"]
HEADER += ["false accepts", "misses"]


def measure_recipe(
    splits: list[rpl_jax.Split], recipe: Recipe | str, seeds: int, *, has_negatives: bool = True
) -> np.ndarray:
    """Return the open-set error, EER, false accepts and misses of `recipe`, as means of splits."""
    rows = []
    for split in splits:
        negatives = split.negatives if has_negatives else None
        model = rpl_jax.enroll(split.targets, negatives, recipe=recipe, seeds=seeds)
        metrics = model.evaluate(split.test)
        rows.append([metrics.oscr, metrics.eer, metrics.false_accepts, metrics.misses])
    oscr, eer, false_accepts, misses = np.array(rows, float).T
    return (100 * np.column_stack([1 - oscr, eer, false_accepts, misses])).mean(axis=0)


def format_comparison(result: np.ndarray, cosine: np.ndarray) -> list[str]:
    """Return the cells under `HEADER` for two results of `measure_recipe`."""
    error, eer, false_accepts, misses = result
    cosine_error, cosine_eer = cosine[:2]
    errors = (error, cosine_error, error / cosine_error, eer, cosine_eer, eer / cosine_eer)
    return [*(f"{value:.2f}" for value in errors), f"{false_accepts:.1f}", f"{misses:.1f}"]


def format_ratios(result: np.ndarray, cosine: np.ndarray) -> str:
    """Return the open-set error and the EER in `result` as multiples of those in `cosine`."""
    error_ratio, eer_ratio = result[:2] / cosine[:2]
    return f"{error_ratio:.2f} / {eer_ratio:.2f}"


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("tasks", nargs=-1, required=True)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each split.")
@click.option("--ablation", is_flag=True, help="Also measure the recipe without each component.")
def main(tasks: tuple[str, ...], seeds: int, ablation: bool) -> None:
    task_names = [Path(task).stem for task in tasks]
    task_splits = [rpl_jax.as_splits(task) for task in tasks]

    def measure_tasks(
        recipe: Recipe | str, seed_count: int, *, has_negatives: bool = True
    ) -> list[np.ndarray]:
        return [
            measure_recipe(splits, recipe, seed_count, has_negatives=has_negatives)
            for splits in task_splits
        ]

    cosine_results = measure_tasks("cosine", 1)
    results = {}
    for title, has_negatives in (("With negatives", True), ("Without negatives", False)):
        results[title] = measure_tasks(Robust(), seeds, has_negatives=has_negatives)
        rows = [
            [name, *format_comparison(result, cosine)]
            for name, result, cosine in zip(task_names, results[title], cosine_results, strict=True)
        ]
        print(f"{title}\n{rpl_jax.table_text([HEADER, *rows])}\n", flush=True)
    if ablation:
        variants = {"whole recipe": results["With negatives"]}
        for title, settings in ABLATIONS.items():
            variants[title] = measure_tasks(Robust().replace(**settings), seeds)
        variants["one seed"] = measure_tasks(Robust(), 1)
        rows = [
            [title, *map(format_ratios, variant_results, cosine_results)]
            for title, variant_results in variants.items()
        ]
        print("Open-set error / EER as multiples of cosine's, with negatives")
        print(rpl_jax.table_text([["recipe", *task_names], *rows]))


if __name__ == "__main__":
    main()
