"""Time the Transformer classifier on generated frames against the same network in PyTorch.

Both implementations train on the same tokens, whose computation is not timed. PyTorch's time is
the best of one process on all cores and one process per core, each with one seed or a stack.
"""

from importlib.util import find_spec

import numpy as np

import rpl_jax
from rpl_jax.recipes import FrameRecipe, Transformer, TransformerPaper

from .harness import CORE_COUNT, Row, Workload, build_row, time_on_every_core, time_python

SEEDS = 30
REDUCED_SEEDS = 8
SPEAKER_COUNT = 20
SHOT_COUNT = 5
# The layers and the width of each frame.
FRAME_SHAPE = (4, 768)
PEER_STACK_SIZES = (1, 5)


def measure_cases(quick: bool) -> list[Row]:
    """Time the training of each Transformer recipe, and a complete enrolment."""
    seeds = REDUCED_SEEDS if quick else SEEDS
    recipes = (Transformer(), TransformerPaper())
    rows = [measure_training(recipe.name, recipe, seeds) for recipe in recipes]
    if not quick:
        larger = Transformer(width=128, depth=2, heads=4, hidden=256)
        rows.append(measure_training("transformer at width 128, depth 2", larger, REDUCED_SEEDS))
    case = f"enrol {SPEAKER_COUNT} × {SHOT_COUNT} clips from frames, {SEEDS} seeds"
    rows.append(build_row(case, time_python(_prepare_enrolment)))
    return rows


def measure_training(name: str, recipe: FrameRecipe, seeds: int) -> Row:
    """Time `seeds` seeds of `recipe` against PyTorch's time, extrapolated from one stack."""
    timing = time_python(_prepare_training, recipe, seeds)
    peers = {}
    if find_spec("torch"):
        for stack_size in PEER_STACK_SIZES:
            all_cores = time_python(_prepare_pytorch, recipe, stack_size, CORE_COUNT)
            per_core = time_on_every_core(_prepare_pytorch, recipe, stack_size, 1)
            stack_count = seeds / stack_size
            peers[f"{stack_size} on all cores"] = all_cores.warm * stack_count
            peers[f"{stack_size} in a process per core"] = per_core.warm / CORE_COUNT * stack_count
    row = build_row(f"train {seeds} seeds, {name}", timing, min(peers.values(), default=None))
    row["peers"] = peers
    return row


def generate_frame_clips() -> rpl_jax.Table:
    """Return clips of 2.5 to 4.5 s, shaped like four layers of a base-size encoder's output."""
    random = np.random.default_rng(0)
    speaker_means = 0.3 * random.standard_normal((SPEAKER_COUNT, *FRAME_SHAPE), np.float32)
    clips = {
        f"speaker-{index}": [
            mean + random.standard_normal((length, *FRAME_SHAPE), np.float32)
            for length in random.integers(125, 225, SHOT_COUNT)
        ]
        for index, mean in enumerate(speaker_means)
    }
    return rpl_jax.as_table(clips, frames=True)


def _prepare_enrolment() -> Workload:
    clips = generate_frame_clips()
    return lambda: rpl_jax.enroll(clips, recipe="transformer", seeds=SEEDS)


def _prepare_training(recipe: FrameRecipe, seeds: int) -> Workload:
    enrolment = rpl_jax.Enrolment(generate_frame_clips())
    job = recipe.job(enrolment, recipe.prepare(enrolment))
    return lambda: rpl_jax.ensemble.train(job, seeds)


def _prepare_pytorch(recipe: FrameRecipe, stack_size: int, thread_count: int) -> Workload:
    import torch

    from .pytorch_transformer import train_seeds

    torch.set_num_threads(thread_count)
    enrolment = rpl_jax.Enrolment(generate_frame_clips())
    tokens, mask = recipe.features(recipe.prepare(enrolment), enrolment.clips)
    arrays = (tokens, mask.sum(axis=1), enrolment.labels)
    return lambda: train_seeds(recipe, stack_size, *arrays)
