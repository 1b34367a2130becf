"""The workloads of the `gpu` report. Each `prepare_` function sets one up and returns it."""

import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

import rpl_jax
from rpl_jax.recipes import Paper

from .encoders import SAMPLE_RATE, prepare_transformers
from .harness import CORE_COUNT, Workload
from .workloads import train_one_epoch

CLIP_SECONDS = 4
FILTER_BANK_FRAMES = 100 * CLIP_SECONDS
PEER_BATCH_SIZE = 64
# Later losses diverge chaotically, however small the difference in rounding.
COMPARED_STEP_COUNT = 20


def prepare_training(seeds: int, epochs: int, precision: str = "highest") -> Workload:
    """Prepare to train `paper` at JAX's `precision`. The workload returns the first losses."""
    targets, negatives, _ = rpl_jax.simulated_speakers(test_clips=1)
    enrolment = rpl_jax.Enrolment(targets, negatives)
    recipe = Paper(epochs=epochs)
    job = recipe.job(enrolment, recipe.prepare(enrolment)).replace(precision=precision)
    return lambda: np.asarray(rpl_jax.ensemble.train(job, seeds).losses)[:, :COMPARED_STEP_COUNT]


def prepare_enrolment(seeds: int, epochs: int) -> Workload:
    """Prepare to enrol with `paper`. The workload returns the scores of the test clips."""
    targets, negatives, test = rpl_jax.simulated_speakers(test_clips=4)
    recipe = Paper(epochs=epochs)
    return lambda: rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=seeds).scores(test)


def prepare_scoring(seeds: int, clip_count: int) -> Workload:
    """Prepare to score `clip_count` embeddings with `paper`. The workload returns the scores."""
    model = train_one_epoch(seeds)
    embeddings = np.random.default_rng(0).standard_normal((clip_count, 192), np.float32)
    return partial(model.scores, embeddings)


def prepare_selection(seeds: int) -> Workload:
    """Prepare selection's statistic for `seeds` candidates, which the workload returns."""
    points = np.random.default_rng(0).standard_normal((seeds, 55, 192), np.float32)
    return lambda: rpl_jax.ensemble.eigenvalue_variance(points)


def prepare_command(directory: Path, seeds: int, is_cold: bool) -> Workload:
    """Prepare `rpl enroll`, with an empty compilation cache for each run if `is_cold`."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    targets, negatives, _ = rpl_jax.simulated_speakers(test_clips=1)
    rpl_jax.write_table(targets, directory / "targets.npz")
    rpl_jax.write_table(negatives, directory / "negatives.npz")
    command = [sys.executable, "-m", "rpl_jax", "enroll", directory / "targets.npz", "--overwrite"]
    command += ["--negatives", directory / "negatives.npz", "-o", directory / "model"]

    def run_command() -> None:
        cache_directory = tempfile.mkdtemp(dir=directory) if is_cold else str(directory / "cache")
        environment = os.environ | {"RPL_CACHE_DIR": cache_directory}
        process = subprocess.run(
            [*command, f"--seeds={seeds}"], env=environment, capture_output=True, text=True
        )
        if process.returncode != 0:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"exit status {process.returncode}: {last_line}")

    return run_command


def prepare_campplus(directory: Path, clip_count: int, precision: str = "float32") -> Workload:
    """Prepare CAM++ at `precision`. The workload returns the embeddings."""
    encoder = rpl_jax.load_encoder("campplus", weights=_write_campplus(directory))
    clips = _generate_clips(clip_count)
    return lambda: encoder.embed(clips, precision=precision)


def prepare_wav2vec2(directory: Path, clip_count: int, quick: bool) -> Workload:
    """Prepare wav2vec 2.0 up to its last layer, at the base size unless `quick`."""
    name, depth = _write_wav2vec2(directory, quick)
    encoder = rpl_jax.load_encoder(name, layers=[depth])
    clips = _generate_clips(clip_count)
    return lambda: encoder.frames(clips)


def prepare_pytorch(function_name: str, quick: bool, *arguments: object) -> Workload:
    """Prepare the workload of `function_name` in `pytorch_paper`."""
    _configure_pytorch(quick)
    return getattr(import_module("benchmarks.pytorch_paper"), function_name)(*arguments)


def prepare_pytorch_campplus(
    directory: Path, clip_count: int, quick: bool, uses_tf32: bool = False
) -> Workload:
    """Prepare CAM++ in PyTorch, on batches of filter banks."""
    _configure_pytorch(quick, uses_tf32)
    from .pytorch_campplus import prepare_embedding

    weights = _write_campplus(directory)
    return prepare_embedding(weights, clip_count, FILTER_BANK_FRAMES, PEER_BATCH_SIZE)


def prepare_pytorch_wav2vec2(directory: Path, clip_count: int, quick: bool) -> Workload:
    """Prepare wav2vec 2.0 in `transformers`, on batches of clips."""
    _configure_pytorch(quick)
    name, depth = _write_wav2vec2(directory, quick)
    # The convolutions of a larger batch would not fit a small card.
    batch_size = PEER_BATCH_SIZE // 2
    return prepare_transformers(_generate_clips(clip_count), name, depth, batch_size, CORE_COUNT)


def _configure_pytorch(quick: bool, uses_tf32: bool = False) -> None:
    import torch

    if not quick and not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA device")
    # Convolutions default to TF32, whereas rpl_jax defaults to float32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = uses_tf32


def _load_standin(function_name: str) -> Callable:
    """Return a function of the tests' module that writes checkpoints with random weights."""
    return runpy.run_path(str(Path(__file__).parents[1] / "tests" / "standins.py"))[function_name]


def _write_campplus(directory: Path) -> Path:
    return _load_standin("write_speaker_checkpoint")(tempfile.mkdtemp(dir=directory), "campplus")


def _write_wav2vec2(directory: Path, is_tiny: bool) -> tuple[str, int]:
    """Write a checkpoint under `directory`, and return its path and its number of layers."""
    depth = 1 if is_tiny else 12
    path = _load_standin("write_wav2vec2_checkpoint")(
        tempfile.mkdtemp(dir=directory), "wav2vec2", tiny=is_tiny, num_hidden_layers=depth
    )
    return str(path), depth


def _generate_clips(clip_count: int) -> list[np.ndarray]:
    """Return clips of noise with equal lengths, so that the peers' batches have no padding."""
    shape = clip_count, CLIP_SECONDS * SAMPLE_RATE
    return list(0.1 * np.random.default_rng(0).standard_normal(shape, np.float32))
