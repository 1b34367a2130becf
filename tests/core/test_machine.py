"""Tests that work is planned within a container's limits, or refused before it starts."""

import builtins
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from voices import RATE

import rpl_jax
from rpl_jax import InputError
from rpl_jax.cli.main import main
from rpl_jax.core import machine
from rpl_jax.core.placement import count_worker_threads
from rpl_jax.ensemble import placement

GB = 10**9


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Return a function that writes fake cgroup files, and report this process as 0.3 GB."""
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=3 * GB // 10))
    monkeypatch.setattr(machine.psutil, "Process", lambda: process)

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/", "memory.max": GB},
        {"memory.max": GB, "memory.current": GB, "memory.stat": f"inactive_file {7 * GB // 10}"},
        {"cgroup": "0::/job/step", "job/memory.max": GB, "job/step/memory.max": "max"},
        {"cgroup": "4:memory:/slurm/job\n0::/", "memory/slurm/job/memory.limit_in_bytes": GB},
        {"cgroup": "4:memory:/docker/3fa2", "memory/memory.limit_in_bytes": GB},
    ],
    ids=["container", "cached files", "job of a scheduler", "v1 job", "v1 container"],
)
def test_the_lowest_limit_counts(cgroups, files):
    cgroups(files)
    assert machine.get_available_memory() == 7 * GB // 10


def test_a_quota_of_one_core_gives_one_worker_thread(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    real_open, real_exists = open, os.path.exists
    redirects = {"/sys/fs/cgroup/cpu.max": tmp_path / "cpu.max"}

    def open_redirected(path, *args, **kwargs):
        return real_open(redirects.get(path, path), *args, **kwargs)

    monkeypatch.setattr(builtins, "open", open_redirected)
    monkeypatch.setattr(os.path, "exists", lambda path: real_exists(redirects.get(path, path)))
    monkeypatch.setattr(
        "rpl_jax.core.placement.count_usable_cores", machine.count_usable_cores.__wrapped__
    )
    assert count_worker_threads(jax.devices()[:1]) == 1


def test_work_that_exceeds_the_memory_limit_is_refused_before_it_starts(cgroups):
    targets, negatives, _ = rpl_jax.simulated_speakers(targets=2_000, shots=1, dimension=8)
    model = rpl_jax.enroll(targets, recipe="cosine")
    cgroups({"memory.max": GB})
    requested = rpl_jax.Placement(devices=jax.devices()[:1], lanes=2)
    plan = placement.plan_placement(requested, 1_000, GB // 8, lambda _: GB // 4)
    assert plan.placement.lanes == 1
    with pytest.raises(
        InputError, match=r"the result: needs [01]\.\d\d GB .* 0\.70 GB is available"
    ):
        model.identify(np.ones((100_000, 8)))
    with pytest.raises(InputError, match=r"the ensemble: needs .*lower the seeds"):
        rpl_jax.enroll(negatives, recipe="paper", seeds=2_000)
    long_waveform = np.broadcast_to(np.uint8(1), 2 * 3_600 * 4_000)
    with pytest.raises(InputError, match=r"audio: needs 0\.92 GB .*list parts of it"):
        rpl_jax.embed(long_waveform, sample_rate=RATE // 4, encoder="logmel")


def test_an_accelerator_is_never_planned_by_the_hosts_memory(monkeypatch):
    gpu_device = SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: None)
    monkeypatch.setattr(placement, "get_available_memory", lambda: 1_000 * GB)
    plan = placement.plan_placement(
        rpl_jax.Placement(devices=[gpu_device]), 99, GB, lambda candidate: candidate.width * GB
    )
    assert plan.placement.width == 3


def test_an_out_of_memory_error_is_reported_in_one_line(monkeypatch):
    def raise_out_of_memory(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 9 GiB")

    monkeypatch.setattr(rpl_jax, "enroll", raise_out_of_memory)
    assert CliRunner().invoke(main, "demo").stderr.startswith("Error: out of memory; lower")


@pytest.mark.parametrize(("platforms", "expected_count"), [("", 1), ("cpu", 0)])
def test_an_unused_gpu_is_reported_once(platforms, expected_count):
    code = """if True:
        import pathlib, sys, warnings
        import rpl_jax
        from jax._src import hardware_utils
        from rpl_jax.core import machine

        machine.NVIDIA_DEVICE_FILE = pathlib.Path(sys.executable)
        hardware_utils.has_visible_nvidia_gpu = lambda: True
        warnings.simplefilter("always")
        for _ in range(2):
            rpl_jax.enroll(rpl_jax.simulated_speakers()[0], recipe="cosine")
    """
    if jax.default_backend() != "cpu":
        pytest.skip("JAX uses this machine's accelerator")
    environment = os.environ | {"JAX_PLATFORMS": platforms}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stderr.count("NVIDIA GPU") == result.stderr.count("cuda extra") == expected_count
