"""Tests of `python -m benchmarks gpu`."""

import os
import time
from functools import partial
from importlib import import_module

import numpy as np

from benchmarks import gpu
from benchmarks.gpu_runner import Case, Measurement, measure_together
from rpl_jax.core.backend import resolve_backend


def test_every_backend_alternative_is_a_case(tmp_path):
    comparisons = gpu.build_comparisons(tmp_path, quick=False)
    changes = {case.backend_changes for cases in comparisons.values() for case in cases}
    assert changes - {()} == {
        ((field, value),)
        for field, (_, values) in gpu.BACKEND_ALTERNATIVES.items()
        for value in values
    }


def test_a_case_gets_its_settings_although_others_fail():
    # A worker cannot import this module, so the workload is a lambda that is pickled by value.
    read_settings = Case(
        "settings",
        lambda: lambda: np.array([resolve_backend().encoder_row_count, os.environ["XLA_FLAGS"]]),
        (("encoder_row_count", 3),),
        "--flag",
    )
    crash = Case("crash", partial(os._exit, 1))
    missing = Case("missing", partial(import_module, "absent_peer"))
    results = measure_together([crash, missing, read_settings], time.monotonic() + 600)
    assert results[crash].startswith("failed: TerminatedWorkerError")
    assert results[missing] == "skipped: absent_peer is not installed"
    row_count, flags = results[read_settings].output
    assert (row_count, flags.split()[-1]) == ("3", "--flag")


def test_nothing_runs_after_the_deadline():
    (table,) = gpu.run_comparisons({"title": [Case("late", print)]}, 1, time.monotonic())
    assert table.endswith("not run: the deadline has passed")


def test_a_table_marks_the_fastest_row_and_compares_with_the_first():
    results = {
        "default": Measurement(2.0, np.array([1.0, -4.0])),
        "fast": Measurement(0.5, np.array([2.0, -4.0])),
        "broken": "failed",
        "same": Measurement(3.0, np.array([1.0, -4.0])),
    }
    assert [line.split() for line in gpu.format_table("title", results).splitlines()[1:]] == [
        ["default", "2"],
        ["*", "fast", "0.5", "0.25×", "2.5e-01"],
        ["broken", "failed"],
        ["same", "3", "1.50×", "identical"],
    ]
