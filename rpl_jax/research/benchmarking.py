"""Timing of a recipe or a job as a function of the ensemble size."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, partial
from threading import Event, Thread
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, get_args

import jax
import numpy as np
import psutil

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.machine import count_usable_cores
from rpl_jax.core.matmul import multiply_matrices
from rpl_jax.core.phases import Phase, record_phases
from rpl_jax.core.placement import (
    PRECISIONS,
    Placement,
    resolve_local_devices,
    resolve_matmul_precision,
)
from rpl_jax.core.programs import record_programs
from rpl_jax.core.text import escape_control_characters, table_text
from rpl_jax.core.values import Value
from rpl_jax.data.simulation import simulated_speakers
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Job, train
from rpl_jax.ensemble.members import resolve_seeds
from rpl_jax.ensemble.preparation import count_step_flops
from rpl_jax.errors import InputError
from rpl_jax.recipes import DEFAULT_RECIPE, Recipe
from rpl_jax.system.enroll import enroll
from rpl_jax.system.fitting.jobs import build_training_job
from rpl_jax.system.model import Model
from rpl_jax.system.reader import InputOptions, Reader, as_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# After the first run, the work is repeated until either limit is reached.
MAX_WARM_RUNS = 5
MAX_WARM_SECONDS = 5
_MEMORY_POLL_SECONDS = 0.02
# Three seconds of frames.
_SIMULATED_FRAME_COUNT = 150
# The heading and the format of each printed column.
_COLUMNS = {
    "seeds": ("seeds", "{:,}"),
    "seconds": ("seconds", "{:,.3f}"),
    "seeds_per_second": ("seeds/s", "{:,.2f}"),
    "steps_per_second": ("steps/s", "{:,.0f}"),
    "peak_bytes": ("peak memory, MB", "{:,}"),
    "share_of_peak": ("of peak", "{:.1%}"),
}
# The prefix of each timed run's keys in a row.
_RUN_PREFIXES = {"first": "first_", "best": ""}


@dataclass(frozen=True)
class Benchmark(Value):
    """The result of `benchmark`. `str(result)` formats it as a table.

    Attributes:
        subject: The name of the recipe, or "the job".
        data: A description of the training data.
        precision: The precision of the matrix products.
        device: The kind of device.
        devices: The number of devices.
        cores: The number of usable CPU cores.
        peak_flops: The total FLOP/s of the devices on a large matrix product at `precision`.
        rows: A mapping for each ensemble size, with the keys `seeds`, `seconds` (the best time
            without compilation), `seeds_per_second`, `steps_per_second` (over all seeds),
            `first_seconds` (the first run), `compile_seconds` (its tracing and compiling of
            programs), `peak_bytes` and `share_of_peak` (the FLOP/s of the gradient computation, as
            a fraction of `peak_flops`). `tracing_seconds`, `compiling_seconds`,
            `transfer_seconds`, `steps_seconds` and `host_seconds` sum to `seconds`, and the same
            keys with the prefix `first_` sum to `first_seconds`.
    """

    subject: str
    data: str
    precision: str
    device: str
    devices: int
    cores: int
    peak_flops: float
    rows: list[dict[str, float]]

    def __str__(self) -> str:
        cells = [[heading for heading, _ in _COLUMNS.values()]]
        for row in self.rows:
            values = row | {"peak_bytes": round(row["peak_bytes"] / 1e6)}
            cells.append([template.format(values[key]) for key, (_, template) in _COLUMNS.items()])
        return (
            f"{escape_control_characters(self.subject)} on "
            f"{escape_control_characters(self.data)}, in {self.precision}\n"
            f"{self.devices} × {self.device}, {self.cores} cores, {self.peak_flops / 1e9:,.0f} "
            f"GFLOP/s at peak\n\n{table_text(cells)}\n\n{self._format_phases()}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the result for serialization.

        Returns:
            Every attribute by name, as JSON values.
        """
        return asdict(self)

    def plot(self) -> "Figure":
        """Plot the seeds trained per second against the ensemble size.

        Returns:
            A Matplotlib figure.
        """
        from rpl_jax.evaluation.plots import throughput

        points = [(int(row["seeds"]), row["seconds"]) for row in self.rows]
        return throughput({self.subject: points})

    def _format_phases(self) -> str:
        """Return a table of the seconds in each phase, for the first and the best runs."""
        phases = get_args(Phase)
        keys = ["seconds", *(f"{phase}_seconds" for phase in phases)]
        cells = [["seeds", "run", "seconds", *phases]]
        for row in self.rows:
            for run_name, prefix in _RUN_PREFIXES.items():
                seconds = [f"{row[prefix + key]:,.3f}" for key in keys]
                cells.append([f"{row['seeds']:,}", run_name, *seconds])
        return table_text(cells)


class _Workload[Result](NamedTuple):
    """The work to time.

    Attributes:
        name: The value of `Benchmark.subject`.
        data_description: The value of `Benchmark.data`.
        run_ensemble: Trains an ensemble with the given number of seeds.
        get_job: Returns the job that was trained, from the result of `run_ensemble`.
    """

    name: str
    data_description: str
    run_ensemble: Callable[[int], Result]
    get_job: Callable[[Result], Job | None]


class _Sources(NamedTuple):
    targets: Source | None
    negatives: Source | None
    validation: Source | None


class _Tables(NamedTuple):
    targets: Table
    negatives: Table | None
    validation: Table | None


@dataclass
class _MemoryUsage:
    peak_bytes: int


def benchmark(
    subject: Recipe | str | Job = DEFAULT_RECIPE,
    targets: Source | None = None,
    negatives: Source | None = None,
    *,
    seeds: int | Sequence[int] = 30,
    validation: Source | None = None,
    **options: Unpack[InputOptions],
) -> Benchmark:
    """Time `enroll` with a recipe, or `ensemble.train` with a job, for each ensemble size.

    Args:
        subject: A recipe, the name of one, or a job.
        targets: The targets' clips, for a recipe. Audio is embedded first, which is not timed. By
            default, the data is that of `simulated_speakers`.
        negatives: The negatives' clips, for a recipe.
        seeds: The ensemble size, or several sizes.
        validation: The validation clips, for a recipe.
        **options: `precision`, `placement` and the other options of `as_table`.

    Returns:
        The measurements, in increasing order of ensemble size.

    Raises:
        InputError: If `seeds` is empty, clips are passed with a job, or an argument that needs
            `targets` is passed without it.
    """
    seed_counts = sorted({len(resolve_seeds(size)) for size in np.ravel(seeds).tolist()})
    if not seed_counts:
        raise InputError(f"seeds must have at least one ensemble size, not {seeds!r}")
    reader = Reader(is_for_training=True, **options)
    precision = resolve_matmul_precision(reader.effective_precision)
    option_names = {name for name, value in options.items() if value not in (None, False)}
    input_option_names = option_names - {"precision", "placement"}
    if targets is None and input_option_names:
        raise InputError(f"{min(input_option_names)} has no effect without targets")

    sources = _Sources(targets, negatives, validation)
    workload: _Workload[Model] | _Workload[object]
    if not isinstance(subject, Job):
        workload = _build_enrolment_workload(Recipe.of(subject), sources, reader)
    elif all(source is None for source in sources):
        precision = precision if reader.precision else subject.precision
        workload = _build_job_workload(subject.replace(precision=precision), reader.placement)
    else:
        raise InputError(
            "a job holds its own data; pass targets, negatives or validation only with a recipe"
        )
    devices = tuple((reader.placement or Placement()).checked().devices or jax.devices())
    rows = [_time_workload(workload, seed_count, devices, precision) for seed_count in seed_counts]
    precision_names = (name for name, value in PRECISIONS.items() if value == precision)
    return Benchmark(
        subject=workload.name,
        data=workload.data_description,
        precision=next(precision_names, precision),
        device=devices[0].device_kind,
        devices=len(devices),
        cores=count_usable_cores(),
        peak_flops=_measure_peak_flops(devices, precision),
        rows=rows,
    )


def _build_job_workload(job: Job, placement: Placement | None) -> _Workload[object]:
    row_count = len(jax.tree.leaves(job.data)[0])
    run_ensemble = partial(train, job, placement=placement)
    return _Workload("the job", f"{row_count:,} rows", run_ensemble, lambda trained: job)


def _build_enrolment_workload(
    recipe: Recipe, sources: _Sources, reader: Reader
) -> _Workload[Model]:
    targets, negatives, validation = _load_tables(recipe, sources, reader)

    def run_ensemble(seed_count: int) -> Model:
        return enroll(
            targets,
            negatives,
            recipe=recipe,
            seeds=seed_count,
            validation=validation,
            precision=reader.precision,
            placement=reader.placement,
        )

    def get_job(model: Model) -> Job | None:
        return build_training_job(recipe, model.enrolment, model.candidates.shared)

    clip_count = len(targets) + len(negatives or ())
    noun = "simulated clips" if sources.targets is None else "clips"
    data_description = f"{clip_count:,} {noun} of {targets.dimension} dimensions"
    return _Workload(recipe.to_dict()["name"], data_description, run_ensemble, get_job)


def _load_tables(recipe: Recipe, sources: _Sources, reader: Reader) -> _Tables:
    """Read `sources` as `recipe` needs them, or simulate the tables if there are no targets."""
    optional_sources = sources.negatives, sources.validation
    if sources.targets is None:
        if any(source is not None for source in optional_sources):
            raise InputError("negatives and validation clips need targets too")
        return _simulate_tables(recipe)
    reader = reader.replace(frames=recipe.needs_frames)
    targets = reader.read(sources.targets)
    negatives, validation = (
        None if source is None else reader.match_table(targets).read(source)
        for source in optional_sources
    )
    reader.check_options_are_used(targets, negatives, validation)
    return _Tables(
        targets.drop_audio(),
        negatives.drop_audio() if negatives else None,
        validation.drop_audio() if validation else None,
    )


def _simulate_tables(recipe: Recipe) -> _Tables:
    targets, negatives, test = simulated_speakers(test_clips=10)
    validation = test if recipe.needs_validation else None
    if not recipe.needs_frames:
        return _Tables(targets, negatives, validation)
    return _Tables(
        _simulate_frames(targets),
        _simulate_frames(negatives) if negatives else None,
        _simulate_frames(validation) if validation else None,
    )


def _simulate_frames(table: Table) -> Table:
    """Return frames for each clip of `table`: its embedding plus standard normal noise."""
    shape = len(table), _SIMULATED_FRAME_COUNT, 1, table.dimension
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    frames = noise + table.embeddings[:, None, None]
    speakers = table.require_speakers()
    frames_by_speaker = {name: list(frames[speakers == name]) for name in np.unique(speakers)}
    return as_table(frames_by_speaker, frames=True)


def _time_workload(
    workload: _Workload[Any], seed_count: int, devices: tuple[jax.Device, ...], precision: str
) -> dict[str, float]:
    """Return the row of `Benchmark.rows` for an ensemble of `seed_count` seeds."""
    with record_programs() as programs:
        with record_phases() as first_run:
            result = workload.run_ensemble(seed_count)
        job = workload.get_job(result)
    del result
    warm_runs = []
    durations: list[float] = []
    with _track_peak_memory(devices) as memory:
        while len(durations) < MAX_WARM_RUNS and sum(durations) < MAX_WARM_SECONDS:
            with record_phases() as warm_run:
                workload.run_ensemble(seed_count)
            warm_runs.append(warm_run)
            durations.append(sum(warm_run.values()))
    seconds = min(durations)
    best_run = warm_runs[durations.index(seconds)]
    step_count = seed_count * int(job.batches.steps) if job else 0
    total_flops = step_count * count_step_flops(job) if job else 0
    return {
        "seeds": seed_count,
        "seconds": seconds,
        "seeds_per_second": seed_count / seconds,
        "steps_per_second": step_count / seconds,
        "first_seconds": sum(first_run.values()),
        "compile_seconds": sum(program.compile_seconds for program in programs),
        "peak_bytes": memory.peak_bytes,
        "share_of_peak": total_flops / seconds / _measure_peak_flops(devices, precision),
        **{f"{phase}_seconds": best_run[phase] for phase in get_args(Phase)},
        **{f"first_{phase}_seconds": first_run[phase] for phase in get_args(Phase)},
    }


@contextmanager
def _track_peak_memory(devices: tuple[jax.Device, ...]) -> Iterator[_MemoryUsage]:
    """Record the peak RSS during the block, or the highest peak of `devices` since start-up."""
    process = psutil.Process()
    usage = _MemoryUsage(process.memory_info().rss)
    stop_event = Event()

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            usage.peak_bytes = max(usage.peak_bytes, process.memory_info().rss)

    thread = Thread(target=poll_memory)
    thread.start()
    try:
        yield usage
    finally:
        stop_event.set()
        thread.join()
    device_peaks = [
        (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
        for device in resolve_local_devices(devices)
    ]
    usage.peak_bytes = max(device_peaks, default=0) or usage.peak_bytes


@cache
def _measure_peak_flops(devices: tuple[jax.Device, ...], precision: str) -> float:
    """Return the total FLOP/s of `devices` on a large matrix product at `precision`."""
    size = 2048 if resolve_backend(devices).uses_cpu_kernels else 8192
    matrices = [
        jax.device_put(np.ones((size, size), np.float32), device)
        for device in resolve_local_devices(devices)
    ]
    square_matrix = jax.jit(lambda matrix: multiply_matrices(matrix, matrix))
    durations = []
    with jax.default_matmul_precision(precision):
        for _ in range(6):
            start = time.perf_counter()
            jax.block_until_ready([square_matrix(matrix) for matrix in matrices])
            durations.append(time.perf_counter() - start)
    return len(devices) * 2 * size**3 / min(durations)
