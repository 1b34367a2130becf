"""Tests of the counts and the output of `benchmark`. Durations are not tested."""

import json

import jax
import numpy as np
import optax
import pytest
from click.testing import CliRunner

import rpl_jax
from rpl_jax.cli.main import main
from rpl_jax.ensemble import Job, shuffled_epochs
from rpl_jax.research import benchmarking

PHASES = ["tracing", "compiling", "transfer", "steps", "host"]


@pytest.fixture(autouse=True)
def fast_benchmark(monkeypatch, tmp_path):
    monkeypatch.setattr(benchmarking, "MAX_WARM_RUNS", 1)
    monkeypatch.setattr(benchmarking, "_measure_peak_flops", lambda devices, precision: 1e9)
    monkeypatch.chdir(tmp_path)


def run_bench(arguments):
    return CliRunner().invoke(main, ["bench", *arguments.split()], catch_exceptions=False)


def assert_phases_sum_to_the_totals(row):
    for prefix in "", "first_":
        phase_seconds = [row[f"{prefix}{phase}_seconds"] for phase in PHASES]
        assert sum(phase_seconds) == pytest.approx(row[f"{prefix}seconds"])
    assert min(row["transfer_seconds"], row["steps_seconds"], row["host_seconds"]) > 0


def test_the_steps_and_flops_of_a_job_are_counted():
    job = Job(
        lambda key: jax.random.normal(key, (100, 100)),
        lambda weights, batch, key: ((batch @ weights) ** 2).sum(axis=1),
        optax.sgd(1e-4),
        np.ones((64, 100), np.float32),
        shuffled_epochs(64, batch_size=32, epochs=3),
    )
    result = rpl_jax.benchmark(job, seeds=[3, 1])
    assert [row["seeds"] for row in result.rows] == [1, 3]
    for row in result.rows:
        assert row["steps_per_second"] == pytest.approx(6 * row["seeds"] / row["seconds"])
        flops = row["share_of_peak"] * result.peak_flops / row["steps_per_second"]
        assert flops == pytest.approx(2 * 2 * 32 * 100 * 100, rel=0.05)
        assert row["compile_seconds"] > 0
        assert row["peak_bytes"] > 10**8
        assert_phases_sum_to_the_totals(row)
        assert row["first_tracing_seconds"] > 0
        assert row["first_compiling_seconds"] > row["compiling_seconds"] == 0
    header, *_, last_line = (line.split() for line in str(result).split("\n\n")[-1].splitlines())
    printed_row = dict(zip(header, last_line, strict=True))
    assert header == ["seeds", "run", "seconds", *PHASES]
    assert printed_row["steps"] == f"{result.rows[-1]['steps_seconds']:.3f}"
    assert rpl_jax.benchmark(job, seeds=3).rows[0]["compile_seconds"] == 0
    assert len(result.plot().axes[0].lines[0].get_xdata()) == 2
    with pytest.raises(rpl_jax.InputError, match="holds its own data"):
        rpl_jax.benchmark(job, "targets.npz")


def test_the_command_needs_no_data():
    result = json.loads(run_bench("--recipe paper --set epochs=2 --seeds 4 --json").stdout)
    (row,) = result["rows"]
    assert result["subject"] == "paper"
    assert result["data"] == "330 simulated clips of 192 dimensions"
    assert row["steps_per_second"] / row["seeds_per_second"] == pytest.approx(2 * 21)
    assert_phases_sum_to_the_totals(row)


def test_the_command_reads_a_table_and_writes_a_plot(tmp_path):
    rpl_jax.write_table(rpl_jax.simulated_speakers(dimension=8)[1], "data.npz")
    text = run_bench(
        "data.npz --seeds 1,2 --precision tf32 --placement devices=1 --plot a.png"
    ).stdout
    assert text.startswith("robust on 300 clips of 8 dimensions, in tf32\n1 × cpu")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("recipe", ["cosine", "transformer --set steps=2"])
def test_every_kind_of_recipe_has_simulated_data(recipe):
    (row,) = json.loads(run_bench(f"--recipe {recipe} --seeds 1 --json").stdout)["rows"]
    assert (row["steps_per_second"] > 0) == (recipe != "cosine")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seeds 0", "number of seeds"),
        ("--seeds 1,x", "not a valid integer"),
        ("--plot a.txt", "must end in .png"),
        ("--placement gpu", "not like devices=0,1"),
        ("--placement devices=7", "from 0 to 1"),
        ("--negatives data.npz", "need targets"),
    ],
)
def test_invalid_flags_are_reported_with_their_cause(flags, cause):
    result = run_bench(flags)
    assert result.exit_code
    assert cause in result.stderr
