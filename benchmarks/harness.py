"""Time each workload in a separate process, which isolates its cold time and peak memory."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypedDict

import loky

Workload = Callable[[], object]
# A function that prepares a workload and returns it. The preparation is not timed.
Setup = Callable[..., Workload]

# The warm run is repeated WARM_RUNS times, within these bounds on the total time.
WARM_RUNS = 5
MIN_WARM_SECONDS = 1
MAX_WARM_SECONDS = 5
CORE_COUNT = loky.cpu_count()
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class Row(TypedDict, total=False):
    """One row of the results, with the keys that the JSON output has."""

    section: str
    case: str
    # Timed cases. `ours` and `peer` are in `unit`, and `ratio` is the speedup.
    unit: str
    ours: float
    peer: float | None
    peers: dict[str, float] | None
    ratio: float | None
    cold_seconds: float
    peak_bytes: int
    share_of_peak: float
    audio_seconds: float
    # Points of the throughput plot.
    series: str
    seeds: int
    # Cases that are only compiled.
    cards: int
    kernels: int
    moved_bytes: int
    is_step: bool
    exchanges: int
    memory_bytes: int


class Timing(NamedTuple):
    """The seconds of the first run, with compilation, and of the fastest later run."""

    cold: float
    warm: float
    peak_bytes: int


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` with `arguments` in a new Python process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def time_python(setup: Setup, *arguments: object) -> Timing:
    """Time the workload that `setup(*arguments)` returns, in a new process."""
    return run_in_subprocess(_time_in_process, setup, *arguments)


def time_on_every_core(setup: Setup, *arguments: object) -> Timing:
    """Return the mean time and total memory of one concurrent process per core."""
    with ThreadPoolExecutor(CORE_COUNT) as executor:
        timings = list(executor.map(lambda _: time_python(setup, *arguments), range(CORE_COUNT)))
    return Timing(
        cold=sum(timing.cold for timing in timings) / CORE_COUNT,
        warm=sum(timing.warm for timing in timings) / CORE_COUNT,
        peak_bytes=sum(timing.peak_bytes for timing in timings),
    )


def time_command(*arguments: object) -> Timing:
    """Time `rpl` with `arguments`, starting from an empty compilation cache."""
    return run_in_subprocess(_time_command, [str(argument) for argument in arguments])


def build_row(case: str, timing: Timing, peer_seconds: float | None = None) -> Row:
    """Return the row for `timing`, where `peer_seconds` is the peer's time for the same work."""
    return {
        "case": case,
        "unit": "s",
        "ours": timing.warm,
        "peer": peer_seconds,
        "cold_seconds": timing.cold,
        "peak_bytes": timing.peak_bytes,
    }


def _time_in_process(setup: Setup, *arguments: object) -> Timing:
    cold, warm = _time_cold_and_warm(setup(*arguments))
    return Timing(cold, warm, _get_peak_bytes(resource.RUSAGE_SELF))


def _time_command(arguments: Sequence[str]) -> Timing:
    command = [str(Path(sys.executable).with_name("rpl")), *arguments]
    with tempfile.TemporaryDirectory() as cache_directory:
        overrides = {"JAX_COMPILATION_CACHE_DIR": "", "RPL_CACHE_DIR": cache_directory}
        environment = os.environ | overrides
        cold, warm = _time_cold_and_warm(
            lambda: subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        )
    return Timing(cold, warm, _get_peak_bytes(resource.RUSAGE_CHILDREN))


def _get_peak_bytes(scope: int) -> int:
    return resource.getrusage(scope).ru_maxrss * RSS_UNIT_BYTES


def _time_cold_and_warm(workload: Workload) -> tuple[float, float]:
    cold = _time_once(workload)
    warm_times: list[float] = []
    while sum(warm_times) < MIN_WARM_SECONDS or (
        len(warm_times) < WARM_RUNS and sum(warm_times) < MAX_WARM_SECONDS
    ):
        warm_times.append(_time_once(workload))
    return cold, min(warm_times)


def _time_once(workload: Workload) -> float:
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start
