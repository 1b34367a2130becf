"""Search 256 settings of `paper` with successive halving, and compare that with the full search."""

import math
import time
from collections.abc import Callable

import click
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

import rpl_jax
from rpl_jax import ensemble, metrics
from rpl_jax.losses import SpeakerRPLv2
from rpl_jax.recipes import Paper

# Halving cuts after 1, 3 and 9 of this many validations.
VALIDATION_COUNT = 27
RESAMPLE_COUNT = 200


def draw_recipes(count: int) -> list[Paper]:
    """Draw `count` settings, log-uniformly around the published ones."""
    generator = np.random.default_rng(0)

    def draw_value(lowest: float, highest: float) -> float:
        return float(np.exp(generator.uniform(np.log(lowest), np.log(highest))))

    return [
        Paper(
            learning_rate=draw_value(3e-4, 0.1),
            weight_decay=draw_value(1e-5, 1e-2),
            momentum=1 - draw_value(0.03, 0.5),
            loss=SpeakerRPLv2(radius_weight=draw_value(0.5, 20), central_weight=draw_value(0.2, 5)),
        )
        for _ in range(count)
    ]


@jax.jit
def score_clips(shared: PyTree, embeddings: Array, params: PyTree) -> Array:
    return Paper().score(shared, params, embeddings)


def compute_interval(scores: np.ndarray, labels: np.ndarray, speakers: np.ndarray) -> np.ndarray:
    """Return the 95% interval of the open-set error, by resampling the test speakers."""
    generator = np.random.default_rng(0)
    groups = [
        [np.flatnonzero(speakers == speaker) for speaker in np.unique(speakers[is_member])]
        for is_member in (labels >= 0, labels < 0)
    ]
    errors = []
    for _ in range(RESAMPLE_COUNT):
        rows = np.concatenate(
            [group[index] for group in groups for index in generator.choice(len(group), len(group))]
        )
        errors.append(metrics.validation_error(scores[rows], labels[rows]))
    return np.quantile(errors, [0.025, 0.975])


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--settings", type=click.IntRange(2), default=256, show_default=True)
@rpl_jax.splits_options
def main(read_splits: rpl_jax.ReadSplits, settings: int) -> None:
    split = read_splits(validation=0.3)[0]
    enrolment = rpl_jax.Enrolment(split.targets, split.negatives, validation=split.validation)
    validation = enrolment.require_validation()
    shared = Paper().prepare(enrolment)
    target_count = len(enrolment.speakers)

    def bind_labels(table: rpl_jax.Table) -> Callable[[np.ndarray], float]:
        labels = enrolment.columns_of(table)
        return lambda scores: metrics.validation_error(
            np.nan_to_num(scores[:, :target_count]), labels
        )

    jobs = [
        recipe.job(enrolment, shared).replace(
            validate=Partial(score_clips, shared, validation.embeddings),
            keep_best=bind_labels(validation),
        )
        for recipe in draw_recipes(settings)
    ]
    step_count = int(jobs[0].batches.steps)
    interval = math.ceil(step_count / VALIDATION_COUNT)
    searches = {
        "full search": (step_count, None),
        "halving": (interval, ensemble.SuccessiveHalving(first_step=interval)),
    }
    list(ensemble.train_all(jobs[:8], seeds=1))  # This compiles what both searches run.
    test_labels = enrolment.columns_of(split.test)
    table = [("search", "seconds", "CPU seconds", "test error", "95% interval", "lowest on test")]
    for name, (validate_every, rule) in searches.items():
        search_jobs = [job.replace(validate_every=validate_every) for job in jobs]
        start_times = time.perf_counter(), time.process_time()
        results = list(ensemble.train_all(search_jobs, seeds=1, rule=rule))
        seconds = np.subtract((time.perf_counter(), time.process_time()), start_times)
        errors = [min(map(bind_labels(validation), result.validations[0])) for result in results]
        test_scores = [
            np.nan_to_num(score_clips(shared, split.test.embeddings, result.get_model(0)))
            for result in results
        ]
        scores = test_scores[np.argmin(errors)][:, :target_count]
        low, high = compute_interval(scores, test_labels, np.asarray(split.test.speakers))
        table.append(
            (
                name,
                *(f"{value:.1f}" for value in seconds),
                f"{metrics.validation_error(scores, test_labels):.2%}",
                f"{low:.2%} to {high:.2%}",
                f"{min(map(bind_labels(split.test), test_scores)):.2%}",
            )
        )
    print(rpl_jax.table_text(table))
    cosine = rpl_jax.enroll(split.targets, recipe="cosine").scores(split.test)
    print(f"cosine scoring: {metrics.validation_error(cosine, test_labels):.2%}")


if __name__ == "__main__":
    main()
