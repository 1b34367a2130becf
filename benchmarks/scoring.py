"""Time `Model.scores` at odd clip counts, side by side with the stacked models in PyTorch."""

import math
import time
from functools import partial
from importlib.util import find_spec
from timeit import timeit

import numpy as np

import rpl_jax
from rpl_jax.recipes import DEFAULT_RECIPE

from .harness import Row, Timing, Workload, build_row
from .workloads import train_one_epoch

SEEDS = 30
CLIP_COUNTS = (1, 2, 3, 7, 17, 37, 65, 100, 129, 257, 600, 1000, 1025, 3001, 20_000)
QUICK_CLIP_COUNTS = (1, 3, 37, 257)
OTHER_RECIPES = (DEFAULT_RECIPE, "cosine", "plda", "as_norm")
OTHER_CLIP_COUNTS = (1, 37, 600, 20_000)
PEER_BLOCK_SIZES = {"cpu": (64, 128, 256, 512), "cuda": (1024, 4096, 16_384)}
# Above this clip count, the peer keeps the block size that was fastest at the previous count.
MAX_TUNED_CLIP_COUNT = 1025
# The workloads alternate for up to ROUND_COUNT rounds, so that they share the machine's drift.
ROUND_COUNT = 10
MAX_CASE_SECONDS = 1.5
# A workload repeats for this long in a round, which outlasts the other library's spinning threads.
BURST_SECONDS = 0.04


def measure_cases(quick: bool) -> list[Row]:
    """Time the paper's model against the peer at its best block size, and the other recipes."""
    rows = _measure_paper(QUICK_CLIP_COUNTS if quick else CLIP_COUNTS)
    targets, negatives, _ = rpl_jax.simulated_speakers(test_clips=1)
    for recipe in OTHER_RECIPES[: 1 if quick else None]:
        model = rpl_jax.enroll(targets, negatives, recipe=recipe)
        for clip_count in OTHER_CLIP_COUNTS:
            timing, _ = _time_scores(model, clip_count, {})
            rows.append(build_row(f"{recipe}, {clip_count:,} clips", timing))
    return rows


def _measure_paper(clip_counts: tuple[int, ...]) -> list[Row]:
    model = train_one_epoch(SEEDS)
    rows = []
    best_block_size = None
    for clip_count in clip_counts:
        block_size = best_block_size if clip_count > MAX_TUNED_CLIP_COUNT else None
        peers = _prepare_peers(model, clip_count, block_size)
        timing, peer_seconds = _time_scores(model, clip_count, peers)
        best_block_size = min(peer_seconds, key=peer_seconds.__getitem__, default=None)
        case = f"paper, {clip_count:,} clips × {SEEDS} seeds"
        rows.append(build_row(case, timing, min(peer_seconds.values(), default=None)))
    return rows


def _prepare_peers(
    model: rpl_jax.Model, clip_count: int, block_size: int | None
) -> dict[int, Workload]:
    """Return the peer's workload for `block_size`, or for each distinct block size if None."""
    if not find_spec("torch"):
        return {}
    from .pytorch_paper import DEVICE, prepare_scoring

    block_sizes = [block_size] if block_size else PEER_BLOCK_SIZES[DEVICE]
    shape = len(model.speakers), model.enrolment.targets.dimension
    return {
        size: prepare_scoring(SEEDS, clip_count, *shape, size)
        for size in sorted({min(size, clip_count) for size in block_sizes})
    }


def _time_scores(
    model: rpl_jax.Model, clip_count: int, peers: dict[int, Workload]
) -> tuple[Timing, dict[int, float]]:
    """Return the timing of `model` on `clip_count` clips, and the best time of each of `peers`."""
    shape = clip_count, model.enrolment.targets.dimension
    score_clips = partial(model.scores, np.random.default_rng(0).standard_normal(shape, np.float32))
    cold_seconds = timeit(score_clips, number=1)
    seconds = []
    peer_seconds = dict.fromkeys(peers, math.inf)
    deadline = time.perf_counter() + (MAX_CASE_SECONDS if peers else BURST_SECONDS)
    for round_index in range(ROUND_COUNT):
        seconds += _time_burst(score_clips, BURST_SECONDS)
        for block_size, workload in peers.items():
            burst_seconds = _time_burst(workload, BURST_SECONDS)
            peer_seconds[block_size] = min(peer_seconds[block_size], *burst_seconds)
        if round_index > 0 and time.perf_counter() > deadline:
            break
    # The libraries share this process, so its peak memory describes neither.
    return Timing(cold_seconds, min(seconds), peak_bytes=0), peer_seconds


def _time_burst(workload: Workload, min_seconds: float) -> list[float]:
    """Return the seconds of each call of `workload`, which repeats for at least `min_seconds`."""
    seconds = [timeit(workload, number=1)]
    while sum(seconds) < min_seconds:
        seconds.append(timeit(workload, number=1))
    return seconds
