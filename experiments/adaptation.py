"""Measure how `adapt` changes the open-set error and the false accepts on each of the TASKS.

Half of a split's test clips are available for adaptation, without their labels, and the other half
are scored. Each cell is the open-set error as a multiple of the error before adaptation / the
change in false accepts, in percentage points. Both are computed from means over the splits.
"""

import warnings
from pathlib import Path

import click
import numpy as np

import rpl_jax
from rpl_jax import Split

# Each case maps the clips' score columns (-1 for an impostor) to a mask of the clips to adapt to.
CASES = {
    "all targets": lambda columns: columns >= -1,
    "two targets": lambda columns: columns < 2,
    "one target": lambda columns: columns < 1,
    "no target": lambda columns: columns < 0,
    "targets alone": lambda columns: columns >= 0,
}
METRICS = ("open_set_error", "false_accepts", "misses")
ERROR, FALSE_ACCEPTS, MISSES = range(len(METRICS))


def measure_split(split: Split, seed: int, clip_count: int, seeds: int) -> np.ndarray:
    """Return the `METRICS` of cosine scoring, of the model, and of the model after each case."""
    model = rpl_jax.enroll(split.targets, split.negatives, seeds=seeds)
    order = np.random.default_rng(seed).permutation(len(split.test))
    pool, scored = (split.test[rows] for rows in np.array_split(order, 2))
    columns = model.enrolment.columns_of(pool)
    unlabelled = pool.replace(speakers=None)
    adapted = [model.adapt(unlabelled[select(columns)][:clip_count]) for select in CASES.values()]
    results = [system.evaluate(scored) for system in (model.cosine_baseline(), model, *adapted)]
    return np.array([[100 * result[name] for name in METRICS] for result in results])


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("tasks", nargs=-1, required=True)
@click.option(
    "--clips", "clip_count", default=300, show_default=True, help="Maximum unlabelled clips."
)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each model.")
@click.option("--seed", default=100, show_default=True, help="Random seed for the two halves.")
def main(tasks: tuple[str, ...], clip_count: int, seeds: int, seed: int) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    rows = [["task", "cosine's error", "error before", "misses before / after", *CASES]]
    task_ratios = []
    for task in tasks:
        results = [
            measure_split(split, split_seed, clip_count, seeds)
            for split_seed, split in enumerate(rpl_jax.as_splits(task), start=seed)
        ]
        cosine, before, *after = np.mean(results, axis=0)
        ratios = [case[ERROR] / before[ERROR] for case in after]
        task_ratios.append(ratios)
        cells = [
            f"{ratio:.2f} / {case[FALSE_ACCEPTS] - before[FALSE_ACCEPTS]:+.1f}"
            for ratio, case in zip(ratios, after, strict=True)
        ]
        errors = [f"{cosine[ERROR]:.2f}", f"{before[ERROR]:.2f}"]
        misses = f"{before[MISSES]:.1f} / {after[0][MISSES]:.1f}"
        rows.append([Path(task).stem, *errors, misses, *cells])
    geometric_means = np.exp(np.log(task_ratios).mean(axis=0))
    rows.append(["geometric mean", "", "", "", *(f"{mean:.2f}" for mean in geometric_means)])
    print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
