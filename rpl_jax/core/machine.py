"""The resources of this process: cores, memory, accelerators and the cache directory."""

import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType

import platformdirs
import psutil

from rpl_jax.core.progress import mute_logger
from rpl_jax.core.writing import require_local_path
from rpl_jax.errors import InputError, warn

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")
# The controller name, limit file and usage file of cgroup v2 and of cgroup v1.
_CGROUP_MEMORY_FILES = (
    ("", "memory.max", "memory.current"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)
# An allocation up to this size does not justify the time that a memory check takes.
_MAX_UNCHECKED_BYTES = 2**20


@cache
def count_usable_cores() -> int:
    """Return the number of cores that CPU affinity and the container's quota allow."""
    import loky

    return loky.cpu_count()


@cache
def get_vector_extension() -> str:
    """Return "AVX-512" or "AVX2" for an x86 CPU that has them, and otherwise its architecture."""
    import numpy as np

    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    names = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    if names & {"X86_V4", "AVX512F"}:
        return "AVX-512"
    return "AVX2" if names & {"X86_V3", "AVX2"} else platform.machine()


def get_default_platform() -> str:
    """Return JAX's default platform, and warn once if that leaves an NVIDIA GPU unused."""
    import jax

    _check_gpu_support()
    return jax.default_backend()


def mute_cpu_fallback_log() -> AbstractContextManager[None]:
    """Drop JAX's message about an unused GPU, which this module repeats with the remedy."""
    return mute_logger(logging.getLogger("jax._src.xla_bridge"), "An NVIDIA GPU may be present")


@cache
def _check_gpu_support() -> None:
    import jax

    is_gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_platform_set = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    if is_gpu_hidden or is_platform_set or not NVIDIA_DEVICE_FILE.exists():
        return
    with mute_cpu_fallback_log():
        if jax.default_backend() == "cpu":
            warn(
                "this machine has an NVIDIA GPU, but JAX is using the CPU; install the cuda extra "
                '(pip install ".[cuda]" in a clone), or set JAX_PLATFORMS=cpu to keep the CPU'
            )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on the host or on a device."""
    if isinstance(error, MemoryError):
        return True
    # XLA raises either a JaxRuntimeError or a ValueError.
    if not isinstance(error, RuntimeError | ValueError):
        return False
    return re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)) is not None


def disable_gpu_preallocation() -> None:
    """Stop JAX from reserving three quarters of a GPU's memory at startup."""
    from importlib.metadata import entry_points

    import wrapt

    def configure_client(jax: ModuleType) -> None:
        # Only the GPU plugins accept the option.
        plugin_names = " ".join(entry_points(group="jax_plugins").names)
        has_gpu_plugin = re.search("cuda|rocm", plugin_names)
        if has_gpu_plugin and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
            jax.config.update("jax_pjrt_client_create_options", {"preallocate": False})

    wrapt.register_post_import_hook(configure_client, "jax")


def get_cache_directory() -> Path:
    """Return `RPL_CACHE_DIR` if it is set, and the user's cache directory otherwise."""
    directory = os.environ.get("RPL_CACHE_DIR") or platformdirs.user_cache_dir("rpl_jax")
    return require_local_path(directory)


def get_available_memory() -> int:
    """Return the bytes that can be allocated within the limits of the host and every cgroup."""
    return max(0, min([psutil.virtual_memory().available, *_read_cgroup_available_bytes()]))


def require_memory(required_bytes: int, name: object, advice: str) -> None:
    """Raise an `InputError` with `name` and `advice` unless `required_bytes` are available."""
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise InputError(
            f"{name}: needs {required_bytes / 1e9:,.2f} GB of memory and "
            f"{available_bytes / 1e9:,.2f} GB is available; {advice}"
        )


def _read_cgroup_available_bytes() -> Iterator[int]:
    """Yield the unused memory of each cgroup that contains this process and has a limit."""
    cgroup_paths = {}
    with suppress(OSError):
        for line in PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            cgroup_paths[controller] = path
    for controller, limit_name, usage_name in _CGROUP_MEMORY_FILES:
        process_cgroup = Path(cgroup_paths.get(controller, "/").lstrip("/"))
        for cgroup in (process_cgroup, *process_cgroup.parents):
            directory = CGROUP_ROOT / controller / cgroup
            with suppress(OSError, ValueError):  # The cgroup is missing, or its limit is `max`.
                limit_bytes = int((directory / limit_name).read_text())
                yield limit_bytes - _read_cgroup_used_bytes(directory / usage_name)


def _read_cgroup_used_bytes(usage_path: Path) -> int:
    """Return a cgroup's memory usage without its page cache, which the kernel can reclaim."""
    used_bytes = 0
    with suppress(OSError):
        used_bytes = int(usage_path.read_text())
        lines = usage_path.with_name("memory.stat").read_text().splitlines()
        statistics = dict(line.split() for line in lines)
        for name in "active_file", "inactive_file":
            used_bytes -= int(statistics.get(f"total_{name}", statistics.get(name, 0)))
    return max(used_bytes, psutil.Process().memory_info().rss)


def release_freed_memory() -> None:
    """Release the freed memory that glibc retains for each thread, which grows in long runs."""
    import ctypes

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
