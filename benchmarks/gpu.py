"""Time every choice that depends on the card, and rpl_jax against its peers, within ten minutes."""

import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.metadata import distributions
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from rpl_jax.core.backend import ACCELERATOR_BACKEND

from . import gpu_workloads, jax_paper
from .gpu_runner import Case, Measurement, measure_together, start_worker
from .harness import CORE_COUNT, Workload

# For each field of `ACCELERATOR_BACKEND`: the workload that it affects, and the values to try.
BACKEND_ALTERNATIVES: dict[str, tuple[str, list[object]]] = {
    "has_static_step_count": ("training", [False]),
    "max_fused_gradient_rows": ("training", [0]),
    "seed_batch_bytes": ("many seeds", [2**27, 2**30]),
    "scoring_block_bytes": ("scoring", [2**20, 2**24]),
    "scoring_group_bytes": ("scoring", [2**25, 2**29]),
    "selection_block_size": ("selection", [2**20, 2**22]),
    "encoder_row_count": ("CAM++", [8, 128]),
}
_LOOP_FLAG = "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL"
_CONCURRENT_FLAG = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"
XLA_ALTERNATIVES = {
    "loops in command buffers": _LOOP_FLAG,
    "concurrent scheduling": _CONCURRENT_FLAG,
    "both": f"{_LOOP_FLAG} {_CONCURRENT_FLAG}",
}
TRAINING_PRECISIONS = ("tensorfloat32", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32")
ENCODER_PRECISIONS = ("tf32", "bfloat16")

# This leaves time to start Python and to stop the last processes.
TIMEOUT_SECONDS = 570
START_TIMEOUT_SECONDS = 60
MAX_PROCESS_COUNT = 12
# The card's memory that each concurrent process is assumed to need.
PROCESS_BYTES = 4 * 2**30
LIBRARY_PREFIXES = ("jax-cuda", "nvidia-cublas", "nvidia-cudnn")
LIBRARIES = ("rpl-jax", "jax", "jaxlib", "flax", "optax", "torch", "transformers")
# The row count, class count and dimension of `simulated_speakers`.
TRAINING_SHAPE = (330, 55, 192)
ROW_FORMAT = "{:<54}{:>10}{:>9}{:>11}"

# The cases of each comparison by its title. The first case is the reference.
Comparisons = dict[str, list[Case]]


class Sizes(NamedTuple):
    """The sizes of the workloads."""

    seeds: int = 30
    epochs: int = 75
    many_seeds: int = 1000
    many_seeds_epochs: int = 5
    scored_clips: int = 100_000
    encoded_clips: int = 512


QUICK_SIZES = Sizes(
    seeds=2, epochs=1, many_seeds=5, many_seeds_epochs=1, scored_clips=100, encoded_clips=2
)


class Card(NamedTuple):
    """The kind of JAX's default device, with its platform's version and its usable memory."""

    name: str
    platform_version: str
    device_count: int
    memory_bytes: int


def print_report(quick: bool) -> None:
    """Measure and print every comparison. With `quick`, the sizes are tiny and a CPU will do."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with ExitStack() as stack:
        card = start_worker(stack).submit(_detect_card).result(START_TIMEOUT_SECONDS)
    if card.name == "cpu" and not quick:
        raise click.ClickException("JAX finds no card; install the `cuda` extra, or pass --quick")
    click.echo(format_header(card, quick))
    process_count = max(1, min(MAX_PROCESS_COUNT, CORE_COUNT, card.memory_bytes // PROCESS_BYTES))
    with tempfile.TemporaryDirectory() as directory:
        comparisons = build_comparisons(Path(directory), quick)
        for table in run_comparisons(comparisons, process_count, deadline):
            click.echo(f"\n{table}")


def build_comparisons(directory: Path, quick: bool) -> Comparisons:
    """Return the comparisons in order of priority. Their workloads write under `directory`."""
    sizes = QUICK_SIZES if quick else Sizes()
    comparisons: Comparisons = {}

    def compare(workload: str, size: str, prepare: Callable[[], Workload], *peers: Case) -> Case:
        """Compare the default with `peers` and with each backend alternative, and return it."""
        default = Case("rpl_jax", prepare)
        if peers:
            comparisons[f"{workload}, {size}"] = [default, *peers]
        for field, (affected_workload, values) in BACKEND_ALTERNATIVES.items():
            if affected_workload == workload:
                title = f"{workload}, {field} (default {getattr(ACCELERATOR_BACKEND, field)})"
                alternatives = [Case(str(value), prepare, ((field, value),)) for value in values]
                comparisons[title] = [default, *alternatives]
        return default

    def create_pytorch_case(name: str, function_name: str, *arguments: object) -> Case:
        return Case(name, partial(gpu_workloads.prepare_pytorch, function_name, quick, *arguments))

    shape = sizes.seeds, *TRAINING_SHAPE, sizes.epochs
    peers = [
        Case("plain jit(vmap(scan))", partial(jax_paper.prepare_training, *shape)),
        create_pytorch_case("PyTorch graph", "prepare_training", *shape, True),
    ]
    if not quick:
        peers.append(
            create_pytorch_case("PyTorch graph, compiled", "prepare_training", *shape, True, True)
        )
    train = partial(gpu_workloads.prepare_training, sizes.seeds, sizes.epochs)
    default = compare("training", f"{sizes.seeds} seeds of paper", train, *peers)
    comparisons["training, XLA's options"] = [default] + [
        Case(name, train, xla_flags=flags) for name, flags in XLA_ALTERNATIVES.items()
    ]
    comparisons["training, precision (default highest)"] = [default] + [
        Case(precision, partial(train, precision)) for precision in TRAINING_PRECISIONS
    ]

    seeds, epochs = sizes.many_seeds, sizes.many_seeds_epochs
    shape = seeds, *TRAINING_SHAPE, epochs
    peer = create_pytorch_case("PyTorch graph", "prepare_training", *shape, True)
    train = partial(gpu_workloads.prepare_training, seeds, epochs)
    compare("many seeds", f"{seeds:,} for {epochs} epochs", train, peer)
    compare("selection", "", partial(gpu_workloads.prepare_selection, seeds))

    for workload, clip_count in ("scoring", sizes.scored_clips), ("scoring a few clips", 37):
        arguments = sizes.seeds, clip_count, 5, 192, 16384
        peer = create_pytorch_case("PyTorch", "prepare_scoring", *arguments)
        score = partial(gpu_workloads.prepare_scoring, sizes.seeds, clip_count)
        compare(workload, f"{clip_count:,} × {sizes.seeds} seeds", score, peer)

    enroll = partial(gpu_workloads.prepare_enrolment, sizes.seeds, sizes.epochs)
    comparisons["enrolling paper and scoring, twice"] = [
        Case(f"{ordinal} process", enroll) for ordinal in ("first", "second")
    ]
    command = partial(gpu_workloads.prepare_command, directory, sizes.seeds)
    comparisons["rpl enroll"] = [
        Case("cold", partial(command, is_cold=True)),
        Case("warm", partial(command, is_cold=False)),
    ]

    size = f"{sizes.encoded_clips} clips of {gpu_workloads.CLIP_SECONDS} s"
    inputs = directory, sizes.encoded_clips
    embed = partial(gpu_workloads.prepare_campplus, *inputs)
    embed_in_pytorch = partial(gpu_workloads.prepare_pytorch_campplus, *inputs, quick)
    default = compare("CAM++", size, embed, Case("PyTorch, given filter banks", embed_in_pytorch))
    comparisons["CAM++, precision (default float32)"] = [
        default,
        *(Case(precision, partial(embed, precision)) for precision in ENCODER_PRECISIONS),
        Case("PyTorch in tf32", partial(embed_in_pytorch, uses_tf32=True)),
    ]
    clip_count = max(1, sizes.encoded_clips // 4)
    size = f"{clip_count} clips of {gpu_workloads.CLIP_SECONDS} s"
    inputs = directory, clip_count, quick
    peer = Case("PyTorch", partial(gpu_workloads.prepare_pytorch_wav2vec2, *inputs))
    compare("wav2vec 2.0", size, partial(gpu_workloads.prepare_wav2vec2, *inputs), peer)
    return comparisons


def run_comparisons(comparisons: Comparisons, process_count: int, deadline: float) -> Iterator[str]:
    """Yield the table of each comparison as soon as it is complete. A shared case runs once."""
    distinct_cases = dict.fromkeys(chain.from_iterable(comparisons.values()))
    case_groups = batched(distinct_cases, process_count)
    results: dict[Case, Measurement | str] = {}
    for title, cases in comparisons.items():
        while not results.keys() >= set(cases):
            results |= measure_together(next(case_groups), deadline)
        yield format_table(title, {case.name: results[case] for case in cases})


def format_header(card: Card, quick: bool) -> str:
    """Return the lines that name the card and the libraries, and explain the columns."""
    versions = {
        package.name.lower().replace("_", "-"): package.version for package in distributions()
    }
    libraries = [
        f"{name} {version}"
        for name, version in sorted(versions.items())
        if name in LIBRARIES or name.startswith(LIBRARY_PREFIXES)
    ]
    lines = [
        f"{card.device_count} × {card.name} ({card.platform_version}), {CORE_COUNT} host cores",
        f"Python {platform.python_version()}, {', '.join(libraries)}",
        "* marks the fastest row. Time and deviation are relative to a table's first row.",
        "The deviation is the largest difference in the outputs, over the largest output.",
    ]
    if card.device_count > 1:
        lines.append("rpl_jax uses every card and its peers use one; set CUDA_VISIBLE_DEVICES=0.")
    if card.name == "cpu":
        lines.append("THIS IS NO CARD: a CPU runs the accelerator's code, without CUDA graphs.")
    if quick:
        lines.append("The sizes of --quick only check that the cases run; they settle no choice.")
    return "\n".join(lines)


def format_table(title: str, results: Mapping[str, Measurement | str]) -> str:
    """Return a table with a row for each of `results`, of which the first is the reference."""
    reference = next(iter(results.values()))
    measurements = [result for result in results.values() if isinstance(result, Measurement)]
    fastest = min(measurements, key=lambda measurement: measurement.seconds, default=None)
    lines = [ROW_FORMAT.format(title, "seconds", "time", "deviation")]
    for name, result in results.items():
        if isinstance(result, str):
            lines.append(f"  {name:<30} {result}")
            continue
        ratio = deviation = ""
        if isinstance(reference, Measurement) and result is not reference:
            ratio = f"{result.seconds / reference.seconds:.2f}×"
            deviation = _format_deviation(result.output, reference.output)
        label = f"* {name}" if result is fastest else f"  {name}"
        lines.append(ROW_FORMAT.format(label, f"{result.seconds:.3g}", ratio, deviation))
    return "\n".join(line.rstrip() for line in lines)


def _format_deviation(actual: np.ndarray | None, expected: np.ndarray | None) -> str:
    if actual is None or expected is None:
        return ""
    if np.array_equal(actual, expected):
        return "identical"
    return f"{np.abs(actual - expected).max() / np.abs(expected).max():.1e}"


def _detect_card() -> Card:
    import jax

    device = jax.devices()[0]
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit", CORE_COUNT * PROCESS_BYTES)
    platform_version = " ".join(device.client.platform_version.split())
    return Card(device.device_kind, platform_version, jax.device_count(), memory_bytes)
