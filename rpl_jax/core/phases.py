"""Dividing the wall-clock time of a block among tracing, compiling, steps, transfer and host."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal, NamedTuple

import jax

Phase = Literal["tracing", "compiling", "transfer", "steps", "host"]

# Time in which several phases are active, in any threads, belongs to the first of them here.
# Transfer and host work therefore count only while no program runs.
_PHASE_PRIORITY: tuple[Phase, ...] = ("tracing", "compiling", "steps", "transfer", "host")
_PHASE_BY_JAX_EVENT: dict[str, Phase] = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "tracing",
    "/jax/core/compile/backend_compile_duration": "compiling",
}


class Interval(NamedTuple):
    """A period that one thread spent in `phase`, in seconds of `time.perf_counter`."""

    phase: Phase
    start: float
    end: float


_recorded_intervals: ContextVar[list[Interval] | None] = ContextVar("rpl_jax_phases", default=None)


@contextmanager
def record_phases() -> Iterator[dict[Phase, float]]:
    """Time this block, including the threads that inherit its context.

    Returns:
        A context manager that yields a dict. On exit, the dict holds the seconds of each phase,
        which sum to the wall-clock time of the block.
    """
    seconds_by_phase: dict[Phase, float] = {}
    intervals: list[Interval] = []
    token = _recorded_intervals.set(intervals)
    jax.monitoring.register_event_duration_secs_listener(_record_jax_event)
    try:
        with measure_phase("host"):
            yield seconds_by_phase
    finally:
        jax.monitoring.unregister_event_duration_listener(_record_jax_event)
        _recorded_intervals.reset(token)
    seconds_by_phase |= sum_phase_seconds(intervals)


def is_recording_phases() -> bool:
    """Return whether the caller is inside a `record_phases` block."""
    return _recorded_intervals.get() is not None


def measure_phase(phase: Phase) -> AbstractContextManager[None]:
    """Return a context manager that counts its block as `phase` within `record_phases`."""
    intervals = _recorded_intervals.get()
    return nullcontext() if intervals is None else _record_interval(phase, intervals)


def sum_phase_seconds(intervals: Sequence[Interval]) -> dict[Phase, float]:
    """Return the seconds of each phase in `intervals`, with any overlap counted once."""
    boundaries = [(start, 1, phase) for phase, start, _ in intervals]
    boundaries += [(end, -1, phase) for phase, _, end in intervals]
    seconds_by_phase = dict.fromkeys(_PHASE_PRIORITY, 0.0)
    active_counts = dict.fromkeys(_PHASE_PRIORITY, 0)
    previous_timestamp = 0.0
    for timestamp, count_change, phase in sorted(boundaries):
        active_phases = [name for name, count in active_counts.items() if count > 0]
        if active_phases:
            seconds_by_phase[active_phases[0]] += timestamp - previous_timestamp
        active_counts[phase] += count_change
        previous_timestamp = timestamp
    return seconds_by_phase


@contextmanager
def _record_interval(phase: Phase, intervals: list[Interval]) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        intervals.append(Interval(phase, start, time.perf_counter()))


def _record_jax_event(event: str, duration_secs: float, **metadata: str | int) -> None:
    """Record a trace or a compilation that has just ended, whether or not it is a `Program`'s."""
    intervals = _recorded_intervals.get()
    if intervals is not None and event in _PHASE_BY_JAX_EVENT:
        end = time.perf_counter()
        intervals.append(Interval(_PHASE_BY_JAX_EVENT[event], end - duration_secs, end))
