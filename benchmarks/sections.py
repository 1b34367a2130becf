"""The sections of the benchmark, which time each case against its peer if it has one."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict

import numpy as np

import rpl_jax
from rpl_jax.core.machine import get_vector_extension
from rpl_jax.recipes import DEFAULT_RECIPE, Paper, Recipe

from . import features, workloads
from .engine import measure_engine
from .harness import (
    CORE_COUNT,
    Row,
    Setup,
    Timing,
    Workload,
    build_row,
    run_in_subprocess,
    time_command,
    time_on_every_core,
    time_python,
)
from .workloads import Sizes

SEEDS = 30
# The peers that are far from the fastest are timed on about 200 steps.
TIMED_PEER_ROWS = 3200
TYPICAL_SIZES = {"targets": 5, "shots": 6, "negatives": 50, "dimension": 192}
SMALL_SIZES = {"targets": 2, "shots": 3, "negatives": 7, "dimension": 80}
LARGE_SIZES = {"targets": 37, "shots": 11, "negatives": 190, "dimension": 512}


class Hardware(TypedDict):
    """The description of the machine at the top of the JSON output."""

    jax: str
    device: str
    devices: int
    cores: int
    vector_extension: str
    peak_flops: float


@dataclass
class Suite:
    """The benchmark's settings, with a `measure_<section>` method for each section."""

    quick: bool
    audio: Path | None
    weights: Path | None
    onnx: Path | None
    max_seeds: int

    @cached_property
    def hardware(self) -> Hardware:
        """The JAX version, the devices and their peak throughput."""
        report = run_in_subprocess(
            workloads.benchmark_enrolment, "cosine", 1, SMALL_SIZES
        ).to_dict()
        return {
            "jax": version("jax"),
            "device": report["device"],
            "devices": report["devices"],
            "cores": report["cores"],
            "vector_extension": get_vector_extension(),
            "peak_flops": report["peak_flops"],
        }

    def measure_engine(self) -> Iterable[Row]:
        """Time live logging, and training from a memory map."""
        return measure_engine(quick=self.quick)

    def measure_section(self, section: str) -> Iterable[Row]:
        """Return the rows of the section named `section`."""
        return getattr(self, f"measure_{section}")()

    def measure_training(self) -> Iterator[Row]:
        """Time enrolment with the paper's recipe and the default one, at three input sizes."""
        inputs = {
            "usual": (TYPICAL_SIZES, self._paper_epochs),
            "small": (SMALL_SIZES, self._paper_epochs),
            "large": (LARGE_SIZES, 5),
        }
        for name, (sizes, epochs) in inputs.items():
            row = _measure_enrolment("", Paper(epochs=epochs), SEEDS, sizes)
            for peer, seconds in self._time_training_peers(sizes, epochs).items():
                yield {**row, "case": f"paper, {name} input, against {peer}", "peer": seconds}
            case = f"{DEFAULT_RECIPE}, {name} input"
            yield _measure_enrolment(case, DEFAULT_RECIPE, SEEDS, sizes)

    def measure_models(self) -> list[Row]:
        """Time six models of the kinds that users write, against plain JAX."""
        return run_in_subprocess(_measure_module, "user_models", self.quick)

    def measure_sizes(self) -> list[Row]:
        """Time a user's MLP at odd sizes, against plain JAX."""
        return run_in_subprocess(_measure_module, "odd_sizes")

    def measure_commands(self) -> Iterator[Row]:
        """Time complete `rpl` commands, including their start-up."""
        yield build_row("rpl --help", time_command("--help"))
        with tempfile.TemporaryDirectory() as directory:
            targets, negatives, test, model = (
                Path(directory, name)
                for name in ("targets.npz", "negatives.npz", "test.npz", "model")
            )
            tables = rpl_jax.simulated_speakers(**TYPICAL_SIZES, test_clips=400)
            for table, path in zip(tables, (targets, negatives, test), strict=True):
                rpl_jax.write_table(table, path)
            enroll = ["enroll", targets, "--negatives", negatives, "-o", model, "--overwrite"]
            paper_flags = ["--recipe", "paper", "--set", f"epochs={self._paper_epochs}"]
            timing = time_command(*enroll, *paper_flags)
            yield build_row("rpl enroll, paper", timing, self._stacked_peer_seconds)
            timing = time_command(*enroll)
            yield build_row("rpl enroll, against stacked paper", timing, self._stacked_peer_seconds)
            for command in ("identify", "evaluate"):
                timing = time_command(command, model, test)
                yield build_row(f"rpl {command}, 10,000 embeddings", timing)
            if self.weights:
                timing = _time_audio_identification(Path(directory), self.weights)
                yield build_row("rpl identify, one 4 s clip", timing)

    def measure_scoring(self) -> Iterator[Row]:
        """Time fused scoring, selection and the metrics."""
        yield from run_in_subprocess(_measure_module, "scoring", self.quick)
        for seeds in (SEEDS, 1000):
            timing = time_python(workloads.prepare_selection, seeds)
            yield build_row(f"selection, {seeds:,} seeds", timing)
        for clip_count, target_count in [(1000, 5), (2_000_000, 5), (10_000, 1000)]:
            timing = time_python(workloads.prepare_metrics, clip_count, target_count)
            yield build_row(f"metrics, {clip_count:,} × {target_count:,} trials", timing)

    def measure_storage(self) -> Iterator[Row]:
        """Time saving and loading a model."""
        seed_counts = [SEEDS] if self.quick else [SEEDS, 10 * SEEDS]
        for seeds in seed_counts:
            timing = time_python(workloads.prepare_saving, seeds)
            yield build_row(f"save, paper, {seeds} seeds", timing)
            timing = time_python(workloads.prepare_loading, seeds)
            yield build_row(f"load, paper, {seeds} seeds", timing)

    def measure_scaling(self) -> Iterator[Row]:
        """Time enrolment as the numbers of seeds, clips and speakers grow."""
        seed_counts = [count for count in (1, 10, 100, 1000, 10_000) if count < self.max_seeds]
        seed_counts.append(self.max_seeds)
        recipes: dict[str, Recipe | str] = {
            "paper, 5 epochs": Paper(epochs=5),
            DEFAULT_RECIPE: DEFAULT_RECIPE,
        }
        for name, recipe in recipes.items():
            for seeds in seed_counts:
                row = _measure_enrolment(f"{name}, {seeds:,} seeds", recipe, seeds, TYPICAL_SIZES)
                has_peer = name != DEFAULT_RECIPE and (seeds <= 100 or not self._is_cpu)
                peer_seconds = _time_peer_training(seeds, TYPICAL_SIZES, 5) if has_peer else None
                yield {**row, "peer": peer_seconds, "series": name, "seeds": seeds}
        size_changes = {
            "10 × the clips": {"shots": 600},
            "10 × the speakers": {"targets": 50, "negatives": 500},
            "1,000 targets": {"targets": 1000},
        }
        for name, changes in size_changes.items():
            case = f"{DEFAULT_RECIPE}, {name}"
            yield _measure_enrolment(case, DEFAULT_RECIPE, SEEDS, TYPICAL_SIZES | changes)

    def measure_encoders(self) -> list[Row]:
        """Run the cases of `benchmarks.encoders`."""
        return run_in_subprocess(
            _measure_module, "encoders", self.audio, self.weights, self.onnx, self.quick
        )

    def measure_transformer(self) -> list[Row]:
        """Run the cases of `benchmarks.transformer`."""
        return run_in_subprocess(_measure_module, "transformer", self.quick)

    def measure_features(self) -> list[Row]:
        """Run the cases of `benchmarks.features`."""
        return features.measure_cases(self.quick)

    def measure_recordings(self) -> list[Row]:
        """Run the cases of `benchmarks.recordings`."""
        return run_in_subprocess(
            _measure_module, "recordings", self.audio, self.weights, self.quick
        )

    def measure_h100(self) -> Iterator[Row]:
        """Compile the cases of `benchmarks.accelerators` for one GPU and for eight."""
        for device_count in (1, 8):
            yield from run_in_subprocess(_measure_module, "accelerators", device_count, self.quick)

    @property
    def _is_cpu(self) -> bool:
        return self.hardware["device"] == "cpu"

    @property
    def _paper_epochs(self) -> int:
        return 8 if self.quick else Paper().epochs

    @cached_property
    def _stacked_peer_seconds(self) -> float | None:
        return _time_peer_training(SEEDS, TYPICAL_SIZES, self._paper_epochs)

    def _time_training_peers(self, sizes: Sizes, epochs: int) -> dict[str, float | None]:
        """Return each peer's seconds for all the seeds, extrapolated if it trains sequentially."""
        peers: dict[str, float | None] = {
            "plain JAX": _time_slow_peer(_prepare_plain_jax, SEEDS, sizes, epochs)
        }
        if not find_spec("torch"):
            return peers
        if sizes == TYPICAL_SIZES:
            peers["stacked"] = self._stacked_peer_seconds
        else:
            peers["stacked"] = _time_peer_training(SEEDS, sizes, epochs)
        peers["the loop"] = SEEDS * _time_slow_peer(_prepare_pytorch, None, sizes, epochs)
        shape = _get_training_shape(sizes)
        if self._is_cpu:
            stack_size = min(3, math.ceil(SEEDS / CORE_COUNT))
            timing = time_on_every_core(
                _prepare_peer, "prepare_single_thread_training", stack_size, *shape, epochs
            )
            peers["a process per core"] = timing.warm * max(1, SEEDS / (stack_size * CORE_COUNT))
        else:
            peers["a CUDA graph"] = _time_peer(
                "prepare_training", SEEDS, *shape, epochs, True, True
            )
        return peers


def _measure_module(module: str, *arguments: object) -> list[Row]:
    """Import the section in `module` in the calling process, and run its cases."""
    return import_module(f"benchmarks.{module}").measure_cases(*arguments)


def _measure_enrolment(case: str, recipe: Recipe | str, seeds: int, sizes: Sizes) -> Row:
    (result,) = run_in_subprocess(workloads.benchmark_enrolment, recipe, seeds, sizes).rows
    timing = Timing(result["first_seconds"], result["seconds"], result["peak_bytes"])
    return {**build_row(case, timing), "share_of_peak": result["share_of_peak"]}


def _prepare_peer(function_name: str, *arguments: object) -> Workload:
    """Prepare a PyTorch workload, importing PyTorch only in the process that times it."""
    return getattr(import_module("benchmarks.pytorch_paper"), function_name)(*arguments)


def _time_peer(function_name: str, *arguments: object) -> float | None:
    """Return the warm seconds of a PyTorch workload, or None if PyTorch is not installed."""
    if not find_spec("torch"):
        return None
    return time_python(_prepare_peer, function_name, *arguments).warm


def _time_peer_training(seeds: int, sizes: Sizes, epochs: int) -> float | None:
    return _time_slow_peer(_prepare_pytorch, seeds, sizes, epochs) if find_spec("torch") else None


def _time_slow_peer(setup: Setup, seeds: int | None, sizes: Sizes, epochs: int) -> float:
    """Return a peer's warm seconds for `epochs`, extrapolated from `TIMED_PEER_ROWS` rows."""
    shape = _get_training_shape(sizes)
    timed_epochs = min(epochs, math.ceil(TIMED_PEER_ROWS / shape[0]))
    return time_python(setup, seeds, *shape, timed_epochs).warm * epochs / timed_epochs


def _prepare_pytorch(*arguments: object) -> Workload:
    return _prepare_peer("prepare_training", *arguments)


def _prepare_plain_jax(*arguments: object) -> Workload:
    return import_module("benchmarks.jax_paper").prepare_training(*arguments)


def _time_audio_identification(directory: Path, weights: Path) -> Timing:
    import soundfile

    random = np.random.default_rng(0)
    model_path = directory / "audio-model"
    clip_paths = [directory / f"{index}.wav" for index in range(11)]
    for path in clip_paths:
        soundfile.write(path, 0.1 * random.normal(size=64_000), 16_000)
    targets = {"a": clip_paths[:5], "b": clip_paths[5:10]}
    run_in_subprocess(_enroll_audio, targets, weights, model_path)
    return time_command("identify", model_path, clip_paths[10], "--no-cache")


def _enroll_audio(targets: dict[str, list[Path]], weights: Path, model_path: Path) -> None:
    rpl_jax.enroll(targets, weights=weights, cache=False, audit=False).save(model_path)


def _get_training_shape(sizes: Sizes) -> tuple[int, int, int]:
    """Return the row count, class count and dimension of a simulated enrolment of `sizes`."""
    row_count = sizes["targets"] * sizes["shots"] + 6 * sizes["negatives"]
    return row_count, sizes["targets"] + sizes["negatives"], sizes["dimension"]
