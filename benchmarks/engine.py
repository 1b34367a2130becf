"""The cost of live logging, and of training from a memory map, on a user's own model."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from rpl_jax import ensemble

from .harness import Row, Timing, Workload, build_row, run_in_subprocess, time_python

FEATURE_COUNT = 1024
CLASS_COUNT = 10
BATCH_SIZE = 64
LOGGING_RUN_COUNT = 30
MAPPED_BYTES = 2**32
BLOCK_ROWS = 2**14


def init_network(input_width: int, width: int, key: PRNGKeyArray) -> nnx.Module:
    rngs = nnx.Rngs(key)
    hidden = nnx.Linear(input_width, width, rngs=rngs)
    return nnx.Sequential(hidden, nnx.relu, nnx.Linear(width, CLASS_COUNT, rngs=rngs))


def compute_loss(network: nnx.Sequential, batch: PyTree, key: PRNGKeyArray) -> Array:
    inputs, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(network(inputs), labels)


def build_job(inputs: np.ndarray, width: int, step_count: int) -> ensemble.Job:
    """Return a job that trains a network with one hidden layer of `width` units on `inputs`."""
    return ensemble.Job(
        init=partial(init_network, inputs.shape[1], width),
        loss=compute_loss,
        optimizer=optax.adam(1e-3),
        data=(inputs, np.arange(len(inputs)) % CLASS_COUNT),
        batches=ensemble.weighted_draws(
            np.ones(len(inputs)), batch_size=BATCH_SIZE, steps=step_count
        ),
    )


def time_logging(width: int, step_count: int) -> tuple[float, float]:
    """Return the median seconds with and without logging. The runs alternate, so drift cancels."""
    inputs = np.random.default_rng(0).standard_normal((2048, 64), np.float32)
    job = build_job(inputs, width, step_count)

    def log_curves(curves: ensemble.Curves) -> None:
        curves.values["loss"].mean(axis=1)

    workloads = [
        partial(ensemble.train, job, 8, log=log, log_every=50) for log in (log_curves, None)
    ]
    seconds = [
        [timeit(workload, number=1) for workload in workloads] for _ in range(LOGGING_RUN_COUNT)
    ]
    logged_seconds, plain_seconds = np.median(seconds[1:], axis=0).tolist()
    return logged_seconds, plain_seconds


def prepare_reading(path: Path, loaded_row_count: int | None) -> Workload:
    """Train for an epoch of the file's steps, on its memory map or on rows loaded from it."""
    inputs = np.load(path, mmap_mode="r")
    step_count = len(inputs) // BATCH_SIZE
    if loaded_row_count:
        inputs = np.array(inputs[:loaded_row_count])
    job = build_job(inputs, 128, step_count)
    return lambda: ensemble.train(job, 2)


def write_inputs(path: Path, byte_count: int) -> None:
    row_count = byte_count // (4 * FEATURE_COUNT)
    inputs = np.lib.format.open_memmap(path, "w+", np.float32, (row_count, FEATURE_COUNT))
    shape = BLOCK_ROWS, FEATURE_COUNT
    block = np.random.default_rng(0).standard_normal(shape, np.float32)
    for start in range(0, row_count, len(block)):
        inputs[start : start + len(block)] = block


def measure_engine(*, quick: bool) -> Iterator[Row]:
    """Yield rows whose peer is the same training without logging, or from an array in memory."""
    for width, step_count in (32, 10_000), (512, 2000):
        logged, plain = run_in_subprocess(time_logging, width, step_count)
        timing = Timing(cold=0, warm=logged, peak_bytes=0)
        yield build_row(f"8 MLPs of width {width}, logged every 50 steps", timing, plain)
    byte_count = MAPPED_BYTES // 16 if quick else MAPPED_BYTES
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "inputs.npy")
        run_in_subprocess(write_inputs, path, byte_count)
        mapped = time_python(prepare_reading, path, None)
        for peer, row_count in ("all", byte_count // (4 * FEATURE_COUNT)), ("64 MB", BLOCK_ROWS):
            case = f"2 MLPs on a {byte_count / 2**30:g} GiB memory map, against {peer} in memory"
            yield build_row(case, mapped, time_python(prepare_reading, path, row_count).warm)
