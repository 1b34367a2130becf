"""Compare a model's threshold with the optimal one, for 1 to 20 targets from each of the TASKS.

Each cell is false accepts / misses / the misses at the best threshold for 1% false accepts, in
percent, as means over the draws.
"""

import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import click
import numpy as np

import rpl_jax
from rpl_jax import Split

# The values of a task's `roles` array.
ENROLL, TEST, NEGATIVE = 1, 2, 3
MIN_UNKNOWN_SPEAKERS = 4


def draw_splits(path: str, target_count: int, count: int, seed: int) -> Iterator[Split]:
    """Yield `count` splits of `target_count` targets, or none if the task has too few speakers.

    A draw starts from one of the task's splits, whose negatives it keeps. Each target has the
    enrollment and test clips that it has in some split. All other speakers are unknown voices.
    """
    table = rpl_jax.as_table(path)
    random = np.random.default_rng([seed, target_count])
    with np.load(path) as stored:
        roles = stored["roles"]
    names, labels = np.unique(table.require_speakers(), return_inverse=True)
    is_target = np.array([np.isin(range(len(names)), labels[row == ENROLL]) for row in roles])
    is_tested = (roles == TEST).any(axis=0)
    for draw_index in range(count):
        is_negative = roles[draw_index % len(roles)] == NEGATIVE
        speakers = np.setdiff1d(labels[is_tested], labels[is_negative])
        candidates = speakers[is_target.any(axis=0)[speakers]]
        if min(len(candidates), len(speakers) - MIN_UNKNOWN_SPEAKERS) < target_count:
            return
        draw_roles = np.where(is_tested & np.isin(labels, speakers), TEST, 0)
        for speaker in random.choice(candidates, target_count, replace=False):
            source_roles = roles[random.choice(np.flatnonzero(is_target[:, speaker]))]
            draw_roles[labels == speaker] = source_roles[labels == speaker]
        yield Split(table[draw_roles == ENROLL], table[is_negative], table[draw_roles == TEST])


def measure_split(split: Split, has_negatives: bool, recipe: str, seeds: int) -> list[float]:
    """Return the false accepts, the misses, and the misses at the best threshold."""
    negatives = split.negatives if has_negatives else None
    model = rpl_jax.enroll(split.targets, negatives, recipe=recipe, seeds=seeds)
    metrics = model.evaluate(split.test)
    return [metrics.false_accepts, metrics.misses, 1 - metrics.dir_at_far]


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("tasks", nargs=-1, required=True)
@click.option("--recipe", default="robust", show_default=True)
@click.option("--targets", "target_counts", multiple=True, type=int, default=(1, 2, 5, 20))
@click.option("--draws", "draw_count", default=20, show_default=True, help="Draws for each cell.")
@click.option("--seeds", default=3, show_default=True, help="Candidates for each model.")
@click.option("--seed", default=1, show_default=True, help="Random seed for the draws.")
def main(
    tasks: tuple[str, ...],
    recipe: str,
    target_counts: tuple[int, ...],
    draw_count: int,
    seeds: int,
    seed: int,
) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    print("task", "negatives", *target_counts, sep=" | ")
    for task, has_negatives in product(tasks, (False, True)):
        cells = []
        for target_count in target_counts:
            splits = draw_splits(task, target_count, draw_count, seed)
            rates = [measure_split(split, has_negatives, recipe, seeds) for split in splits]
            if rates:
                false_accepts, misses, optimal_misses = 100 * np.mean(rates, axis=0)
                cells.append(f"{false_accepts:.1f} / {misses:.0f} / {optimal_misses:.0f}")
            else:
                cells.append("n/a")
        print(Path(task).stem, "yes" if has_negatives else "no", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
