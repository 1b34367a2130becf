"""The options of XLA's CPU compiler that suit each kind of program."""

from collections.abc import Sequence
from enum import Flag, auto

import jax

from rpl_jax.core.machine import count_usable_cores, get_vector_extension

Options = dict[str, bool | int | str]

CPU_OPTIONS: Options = {
    # XLA uses at most 256 bits by default, even if the CPU has wider vectors.
    "xla_cpu_prefer_vector_width": 512,
    # This lets a loop update weights in place instead of copying them at every step.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
# When every core runs a call, splitting a call among threads only evicts the cores' caches.
SINGLE_CORE_OPTIONS: Options = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# YNNPACK, the default library, copies the right operand of each product and divides the product
# among XLA's threads. Without it, XLA uses Eigen.
EIGEN_OPTIONS: Options = {"xla_cpu_experimental_ynn_fusion_type": ""}


class CompilerHint(Flag):
    """The properties of a program's calls that select its options.

    Attributes:
        NONE: No property.
        SMALL_BATCHES: Most products are of a few rows and a large matrix. Eigen is faster for them
            with AVX2, and has not been measured on other CPUs.
        SINGLE_THREAD: The caller divides the work, so each product should stay on one thread.
        SHORT_RUN: The calls are too short to repay full optimization, which doubles the compilation
            time and speeds up a step by 5 to 15% at most.
    """

    NONE = 0
    SMALL_BATCHES = auto()
    SINGLE_THREAD = auto()
    SHORT_RUN = auto()


def select_compiler_options(
    devices: Sequence[jax.Device], thread_count: int, hints: CompilerHint
) -> tuple[tuple[str, bool | int | str], ...]:
    """Return the (name, value) pairs for a program that `thread_count` threads call at once."""
    if devices[0].platform != "cpu":
        return ()
    options = dict(CPU_OPTIONS)
    if thread_count * len(devices) >= count_usable_cores():
        options |= SINGLE_CORE_OPTIONS
    if CompilerHint.SMALL_BATCHES in hints and get_vector_extension() == "AVX2":
        options |= EIGEN_OPTIONS
    if CompilerHint.SINGLE_THREAD in hints:
        options |= SINGLE_CORE_OPTIONS | EIGEN_OPTIONS | {"xla_cpu_multi_thread_eigen": False}
    if CompilerHint.SHORT_RUN in hints and not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 1
    return tuple(options.items())
