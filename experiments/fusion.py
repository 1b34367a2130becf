"""Measure the gain from fusion as the seed count grows from 1 to 1,000, without selection.

One large ensemble is trained on each split. The result for each ensemble size is the mean over up
to 30 disjoint groups of its candidates.
"""

import click
import numpy as np

import rpl_jax

ENSEMBLE_SIZES = (1, 2, 3, 5, 10, 30, 100, 300, 1000)
SEEDS_IN_MEMORY = 100
MAX_GROUPS = 30


def measure_curve(split: rpl_jax.Split, recipe: str, seeds: int) -> dict[str, np.ndarray]:
    """Return the EER and open-set error of cosine scoring, and of each ensemble size."""
    score_batches = []
    for first_seed in range(0, seeds, SEEDS_IN_MEMORY):
        seed_batch = range(first_seed, min(first_seed + SEEDS_IN_MEMORY, seeds))
        model = rpl_jax.enroll(split.targets, split.negatives, recipe=recipe, seeds=seed_batch)
        score_batches.append(model.candidate_scores(split.test)[~model.candidates.diverged])
    scores = np.concatenate(score_batches)
    cosine_scores = model.cosine_baseline().candidate_scores(split.test)
    labels = model.enrolment.columns_of(split.test)
    curve = {"cosine": compute_fused_errors(cosine_scores, labels, 1)}
    sizes = [size for size in ENSEMBLE_SIZES if size < len(scores)]
    for size in (*sizes, len(scores)):
        curve[f"{size:,}"] = compute_fused_errors(scores, labels, size)
    return curve


def compute_fused_errors(scores: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """Return the mean EER and open-set error over disjoint groups of `size` candidates."""
    group_count = min(MAX_GROUPS, len(scores) // size)
    groups = scores[: group_count * size].reshape(group_count, size, *scores.shape[1:])
    results = [rpl_jax.metrics.evaluate(fused, labels) for fused in groups.mean(axis=1)]
    errors = [(metrics.eer, metrics["open_set_error"]) for metrics in results]
    return np.array(errors, float).mean(axis=0)


def format_curves(curves: list[dict[str, np.ndarray]]) -> str:
    """Return the table of means over `curves`, for the ensemble sizes that all of them have."""
    rows = [["seeds fused", "EER %", "open-set error %", "Δ EER", "Δ open-set error"]]
    sizes = [size for size in curves[0] if all(size in curve for curve in curves)]
    for size in sizes:
        errors = np.array([curve[size] for curve in curves])
        differences = np.array([curve[size] - curve["cosine"] for curve in curves])
        columns = 100 * np.hstack([errors, differences]).T
        cells = [rpl_jax.interval_text(*rpl_jax.mean_and_interval(column)) for column in columns]
        rows.append([size, *cells])
    return rpl_jax.table_text(rows)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--recipe", default="paper", show_default=True, help="The recipe to fuse.")
@click.option(
    "--seeds", type=click.IntRange(1), default=1000, show_default=True, help="The largest ensemble."
)
@rpl_jax.splits_options
def main(read_splits: rpl_jax.ReadSplits, recipe: str, seeds: int) -> None:
    splits = read_splits(frames=rpl_jax.recipes.Recipe.of(recipe).needs_frames)
    print("± is the 95% interval over splits, and Δ the paired difference in points from cosine.\n")
    print(format_curves([measure_curve(split, recipe, seeds) for split in splits]))


if __name__ == "__main__":
    main()
