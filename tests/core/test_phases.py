"""The division of wall-clock time into phases, on a fake clock."""

from threading import Barrier
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from rpl_jax.core import phases
from rpl_jax.core.phases import Interval, measure_phase, record_phases, sum_phase_seconds
from rpl_jax.core.placement import map_in_threads
from rpl_jax.ensemble import eigenvalue_variance


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=100, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(phases, "time", clock)
    return clock


def test_overlapping_intervals_count_once_for_the_phase_with_priority():
    intervals = [
        Interval("host", 0, 20),
        Interval("compiling", 1, 6),
        Interval("tracing", 1, 3),
        Interval("tracing", 2, 3),
        Interval("steps", 5, 12),
        Interval("steps", 8, 14),
        Interval("transfer", 12, 15),
        Interval("transfer", 16, 16),
    ]
    expected = {"tracing": 2, "compiling": 3, "steps": 8, "transfer": 1, "host": 6}
    assert sum_phase_seconds(intervals) == expected


def test_the_phases_of_concurrent_threads_sum_to_the_wall_time(clock):
    def advance_clock():
        clock.seconds += 5

    barrier = Barrier(3, advance_clock)

    def run_steps(thread_index):
        with measure_phase("steps"):
            barrier.wait(timeout=60)

    with record_phases() as seconds:
        clock.seconds += 2
        list(map_in_threads(run_steps, range(3), thread_count=3))
    assert seconds == {"tracing": 0, "compiling": 0, "steps": 5, "transfer": 0, "host": 2}


def test_a_program_neither_waits_nor_reads_the_clock_unless_phases_are_recorded(monkeypatch):
    points = np.ones((70, 5, 8))
    with pytest.raises(ZeroDivisionError), record_phases():
        raise ZeroDivisionError
    monkeypatch.setattr(phases, "time", None)
    monkeypatch.setattr(jax, "block_until_ready", None)
    np.testing.assert_allclose(eigenvalue_variance(points), np.var([40, 0, 0, 0, 0]), rtol=1e-5)
