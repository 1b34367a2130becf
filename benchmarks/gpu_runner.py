"""Time many cases in little time: several compile at once, then each is timed alone.

Each case has its own process, so that its XLA flags, memory and crashes affect no other case.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import NamedTuple

import loky
import numpy as np

from rpl_jax.core.backend import ACCELERATOR_BACKEND, use_backend

from .harness import Workload

COMPILATION_TIMEOUT_SECONDS = 180
TIMING_TIMEOUT_SECONDS = 40
# A workload is repeated for at least this long.
MIN_TIMING_SECONDS = 1
MAX_ERROR_LENGTH = 120

# The workload of a worker process, between its first run and its timing.
_workloads: list[Workload] = []


class Case(NamedTuple):
    """One row of a comparison.

    Attributes:
        name: The row's label.
        prepare: Returns the workload. If the workload returns a NumPy array, it is compared.
        backend_changes: The (field, value) pairs that replace those of `ACCELERATOR_BACKEND`.
        xla_flags: The flags to append to `XLA_FLAGS`.
    """

    name: str
    prepare: Callable[[], Workload]
    backend_changes: tuple[tuple[str, object], ...] = ()
    xla_flags: str = ""


class Measurement(NamedTuple):
    """The seconds of a case's fastest run after the first, and its output if that is an array."""

    seconds: float
    output: np.ndarray | None


def measure_together(cases: Sequence[Case], deadline: float) -> dict[Case, Measurement | str]:
    """Return each case's measurement, or why it has none, by `deadline` on the monotonic clock."""
    # Part of the remaining time is reserved for timing the cases that finish compiling.
    timeout = min(COMPILATION_TIMEOUT_SECONDS, 0.75 * (deadline - time.monotonic()))
    if timeout < MIN_TIMING_SECONDS:
        return dict.fromkeys(cases, "not run: the deadline has passed")
    with ExitStack() as stack:
        workers = {case: start_worker(stack, case.xla_flags) for case in cases}
        first_runs = {case: workers[case].submit(_run_first, case) for case in cases}
        wait(first_runs.values(), timeout)
        results: dict[Case, Measurement | str] = {}
        for case, first_run in first_runs.items():
            failure = _describe_failure(first_run, timeout)
            if failure:
                results[case] = failure
                workers.pop(case).shutdown(kill_workers=True)
        for case, worker in workers.items():
            timeout = max(0, min(TIMING_TIMEOUT_SECONDS, deadline - time.monotonic()))
            timing = worker.submit(_time_later_runs, case)
            wait([timing], timeout)
            results[case] = _describe_failure(timing, timeout) or timing.result()
            worker.shutdown(kill_workers=True)
    return results


def start_worker(stack: ExitStack, xla_flags: str = "") -> loky.ProcessPoolExecutor:
    """Return an executor with one new process, which is killed when `stack` closes."""
    environment = {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip(),
        # The processes share the card, and must not share compiled programs.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_COMPILATION_CACHE_DIR": "",
    }
    worker = loky.ProcessPoolExecutor(1, env=environment)
    stack.callback(worker.shutdown, kill_workers=True)
    return worker


def _describe_failure[Result](future: Future[Result], timeout: float) -> str | None:
    """Return one line that says why `future` has no result, or None if it has one."""
    if not future.done():
        return f"timed out after {timeout:.0f} s"
    error = future.exception()
    if isinstance(error, ModuleNotFoundError):
        return f"skipped: {error.name} is not installed"
    if error is None:
        return None
    return " ".join(f"failed: {type(error).__name__}: {error}".split())[:MAX_ERROR_LENGTH]


def _call_with_backend[Result](case: Case, function: Callable[[], Result]) -> Result:
    backend = ACCELERATOR_BACKEND.replace(**dict(case.backend_changes))
    with use_backend(backend):
        return function()


def _run_first(case: Case) -> None:
    _workloads.append(_call_with_backend(case, case.prepare))
    _call_with_backend(case, _workloads[0])


def _time_later_runs(case: Case) -> Measurement:
    durations: list[float] = []
    stop_time = time.perf_counter() + MIN_TIMING_SECONDS
    while not durations or time.perf_counter() < stop_time:
        start = time.perf_counter()
        output = _call_with_backend(case, _workloads[0])
        durations.append(time.perf_counter() - start)
    return Measurement(min(durations), output if isinstance(output, np.ndarray) else None)
