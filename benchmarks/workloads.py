"""The rpl_jax workloads. Each `prepare_` function sets one up and returns it."""

import tempfile
from pathlib import Path

import numpy as np

import rpl_jax
from rpl_jax.recipes import Paper, Recipe

from .harness import Workload

# Keyword arguments of `simulated_speakers`.
Sizes = dict[str, int]


def benchmark_enrolment(recipe: Recipe | str, seeds: int, sizes: Sizes) -> rpl_jax.Benchmark:
    """Return the library's own timing of training, selection and threshold estimation."""
    targets, negatives, _ = rpl_jax.simulated_speakers(**sizes, test_clips=1)
    return rpl_jax.benchmark(recipe, targets, negatives, seeds=seeds)


def prepare_selection(seeds: int) -> Workload:
    """Prepare selection among `seeds` candidates by eigenvalue variance."""
    points = np.random.default_rng(0).standard_normal((2, seeds, 55, 192), np.float32)
    variance = rpl_jax.ensemble.eigenvalue_variance
    return lambda: rpl_jax.ensemble.select(map(variance, points), seeds=np.arange(seeds))


def prepare_metrics(clip_count: int, target_count: int) -> Workload:
    """Prepare the evaluation of a `clip_count` × `target_count` score matrix."""
    random = np.random.default_rng(0)
    labels = random.integers(-target_count, target_count, clip_count).clip(min=-1)
    scores = random.standard_normal((clip_count, target_count), np.float32)
    scores += 3 * (labels[:, None] == np.arange(target_count))
    return lambda: rpl_jax.metrics.evaluate(scores, labels)


def prepare_saving(seeds: int) -> Workload:
    """Prepare to save a model of `seeds` candidates."""
    model = train_one_epoch(seeds)
    directory = tempfile.TemporaryDirectory()
    return lambda: model.save(Path(directory.name, "model"), overwrite=True)


def prepare_loading(seeds: int) -> Workload:
    """Prepare to load a model of `seeds` candidates."""
    directory = tempfile.TemporaryDirectory()
    train_one_epoch(seeds).save(Path(directory.name, "model"))
    return lambda: rpl_jax.load(Path(directory.name, "model"))


def train_one_epoch(seeds: int) -> rpl_jax.Model:
    """Return a model of the paper's size that fuses all its candidates."""
    targets, negatives, _ = rpl_jax.simulated_speakers(test_clips=1)
    return rpl_jax.enroll(targets, negatives, recipe=Paper(epochs=1, drop=0), seeds=seeds)
