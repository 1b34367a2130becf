"""Compare a distilled model with its ensemble and with cosine scoring, in errors and in speed."""

import timeit
from pathlib import Path

import click
import numpy as np

import rpl_jax

TIMED_CLIP_COUNT = 20_000
METRIC_NAMES = ("open_set_error", "false_accepts", "misses")


def load_or_enroll(split: rpl_jax.Split, recipe: str, path: Path | None) -> rpl_jax.Model:
    """Return the ensemble of `split`, which is cached at `path` unless that is None."""
    if path and path.exists():
        return rpl_jax.load(path)
    model = rpl_jax.enroll(split.targets, split.negatives, recipe=recipe)
    if path:
        model.save(path)
    return model


def measure_speed(model: rpl_jax.Model, clips: rpl_jax.Table) -> float:
    """Return the clips that `model.scores` takes per second, in the best of four calls."""
    table = rpl_jax.Table(np.resize(clips.embeddings, (TIMED_CLIP_COUNT, clips.dimension)))
    return len(table) / min(timeit.repeat(lambda: model.scores(table), number=1, repeat=4))


def compare_models(ensemble: rpl_jax.Model, test: rpl_jax.Table, is_timed: bool) -> np.ndarray:
    """Return the metrics and the speed of the cosine baseline, `ensemble` and its distillation."""
    rows = []
    for model in ensemble.cosine_baseline(), ensemble, ensemble.distill():
        metrics = model.evaluate(test)
        speed = measure_speed(model, test) if is_timed else np.nan
        rows.append([*(metrics[name] for name in METRIC_NAMES), speed])
    return np.array(rows, float)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--recipe", default="paper", show_default=True, help="The recipe to distil.")
@click.option("--speed/--no-speed", "is_timed", default=True, help="Time the scoring.")
@click.option(
    "--models",
    "model_directory",
    type=Path,
    help="Save each split's ensemble here, and reuse it. Use one directory for each task.",
)
@rpl_jax.splits_options
def main(
    read_splits: rpl_jax.ReadSplits, recipe: str, is_timed: bool, model_directory: Path | None
) -> None:
    comparisons = []
    for split_index, split in enumerate(read_splits()):
        path = model_directory and model_directory / f"{recipe}-{split_index}"
        comparisons.append(
            compare_models(load_or_enroll(split, recipe, path), split.test, is_timed)
        )
    means = np.mean(comparisons, axis=0)
    rows = [["model", "open-set error %", "false accepts %", "misses %"]]
    for name, (*rates, _) in zip(("cosine", "ensemble", "distilled"), means, strict=True):
        rows.append([name, *(f"{100 * rate:.3f}" for rate in rates)])
    print(rpl_jax.table_text(rows))
    _, ensemble, distilled = means
    if ensemble[0] > 0:
        print(f"\nThe distilled model has {distilled[0] / ensemble[0]:.2f} times the error.")
    if is_timed:
        speed_ratio = distilled[-1] / ensemble[-1]
        print(f"It scores {distilled[-1]:,.0f} clips per second, {speed_ratio:.1f} times as many.")


if __name__ == "__main__":
    main()
