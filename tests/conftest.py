import gc
import os
import runpy
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from rpl_jax import Table
from rpl_jax.core import compiler_options

DEFAULT_CPU_OPTIONS = compiler_options.CPU_OPTIONS
# XLA's tiled code generator compiles slowly, and gains nothing on tiny arrays.
UNTILED_CPU_OPTIONS = {
    "xla_cpu_experimental_enable_tiling_propagation": False,
    "xla_cpu_use_new_xtile_lowering": False,
}


def set_inherited_jax_option(name, value):
    """Set a JAX option in this process and in the subprocesses that tests start."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Recording pytest's deep stack for every operation slows the lowering of each program.
set_inherited_jax_option("jax_traceback_in_locations_limit", 0)
set_inherited_jax_option("jax_include_full_tracebacks_in_locations", False)
# The workers inherit these. Each has one core, on which idle BLAS and PyTorch threads would spin,
# and on which splitting a program for parallel code generation only adds work.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
collect_ignore_glob = ["parity/pytorch_*", "by_hand/*"]


def needs_optimized_programs(test):
    """XLA's optimizations take longer than running a tiny model, so only large tests get them."""
    return bool({"real_data", "full_size"} & set(test.fixturenames))


def pytest_collection_modifyitems(items):
    """Run the large tests first, so that the optimization setting seldom changes."""
    items.sort(key=needs_optimized_programs, reverse=True)


def pytest_collection_finish():
    """Collect garbage less often, since tracing allocates many objects."""
    gc.set_threshold(100_000)


@cache
def select_unoptimized_cpu_options():
    """Return the compiler options for small tests, without any that this XLA version lacks."""
    try:
        jax.jit(lambda: 0, compiler_options=UNTILED_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return DEFAULT_CPU_OPTIONS
    return DEFAULT_CPU_OPTIONS | UNTILED_CPU_OPTIONS


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_disabled = not needs_optimized_programs(item)
    if is_disabled != jax.config.values["jax_disable_most_optimizations"]:
        set_inherited_jax_option("jax_disable_most_optimizations", is_disabled)
        compiler_options.CPU_OPTIONS = (
            select_unoptimized_cpu_options() if is_disabled else DEFAULT_CPU_OPTIONS
        )
        jax.clear_caches()  # The in-memory caches of compiled programs ignore this setting.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests out of the user's cache, and share one compilation cache among the workers."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    program_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", directory / "compiled")
    jax.config.update("jax_compilation_cache_dir", str(program_directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["RPL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def full_size():
    """Request optimized programs."""


@pytest.fixture(scope="session")
def real_data():
    """The directory of real embeddings, audio and reference outputs."""
    if not os.environ.get("RPL_TEST_DATA"):
        pytest.skip("needs the real evaluation data: set RPL_TEST_DATA")
    return Path(os.environ["RPL_TEST_DATA"])


@pytest.fixture(scope="session")
def task_split(real_data):
    """A function from a task's name and a split index to (targets, test, negatives)."""

    def read_split(task, split_index):
        with np.load(real_data / "tasks" / f"{task}.npz") as arrays:
            table = Table(*(arrays[name] for name in ("embeddings", "speakers", "sessions", "ids")))
            return tuple(table[arrays["roles"][split_index] == role] for role in (1, 2, 3))

    return read_split


@pytest.fixture(scope="session")
def formula_weight(real_data):
    """The stand-in weights behind the reference outputs, which come with the data."""
    return runpy.run_path(str(real_data.parent / "formula_weights.py"))["formula_weight"]
