"""The on-disk cache that keeps compiled programs between processes."""

import math
import os
import pickle
import platform
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING

from rpl_jax.core.fingerprint import compute_fingerprint, compute_source_fingerprint
from rpl_jax.core.machine import count_usable_cores, get_cache_directory
from rpl_jax.core.placement import bind_jax_settings
from rpl_jax.core.writing import replace_file_atomically

if TYPE_CHECKING:
    from jax import Device
    from jax.stages import Compiled

_MIN_COMPILE_SECONDS_SETTING = "jax_persistent_cache_min_compile_time_secs"
_CORRUPT_ENTRY_WARNING = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")

_prefetched_programs: "dict[tuple[Path, bytes], Future[Compiled | None]]" = {}
_settings_lock = Lock()
_saved_min_seconds: list[float] = []


def use_compilation_cache() -> None:
    """Keep compiled programs on disk, as `rpl` does, so that later processes start faster.

    This changes JAX's settings, unless JAX already has a cache directory. If JAX warns that a cache
    entry is corrupt, the entry is deleted and the warning is not shown.
    """
    import wrapt

    # Many commands never need JAX, so the settings wait until something else imports it.
    wrapt.register_post_import_hook(_configure_jax_cache, "jax")
    warnings.showwarning = partial(_handle_warning, warnings.showwarning)


def load_or_compile(
    name: str,
    fingerprint: str,
    devices: "Sequence[Device]",
    compile_program: "Callable[[str], Compiled]",
) -> "Compiled":
    """Return the program with `fingerprint`, from disk if this environment has compiled it.

    JAX's persistent cache saves the compilation but not the tracing, which can take as long. This
    cache saves both, for programs on a single CPU device.

    Args:
        name: The name of the program, which starts the name of its file.
        fingerprint: The hash of the program's function, static arguments and input shapes.
        devices: The devices that the program runs on.
        compile_program: A function that compiles the program under the name that it receives.

    Returns:
        The compiled program.
    """
    from jax.experimental.serialize_executable import serialize

    device = devices[0]
    if not _is_cache_enabled() or device.platform != "cpu" or len(devices) > 1:
        return compile_program(name)
    path = _get_program_directory() / f"{name}-{compute_fingerprint(fingerprint, device.id)}-ready"
    header = _compute_environment_fingerprint().encode()
    prefetched = _prefetched_programs.pop((path, header), None)
    cached = prefetched.result() if prefetched else _load_program(path, header, device)
    if cached:
        with suppress(OSError):
            os.utime(path)
        return cached
    # A program that JAX loads from its cache cannot be serialized again, so this one stays out.
    with _disable_jax_cache_writes():
        compiled = compile_program(f"ready_{name}")
    with suppress(Exception), replace_file_atomically(path, private=True) as temporary_path:
        temporary_path.write_bytes(header + zlib.compress(pickle.dumps(serialize(compiled)), 0))
    return compiled


def prefetch_program(name: str) -> None:
    """Start loading the most recently used program named `name`, on another thread.

    If that is the next such program that `load_or_compile` is asked for, it is ready sooner.
    """
    import jax

    _prefetched_programs.clear()
    device = jax.local_devices()[0]
    if not _is_cache_enabled() or device.platform != "cpu" or count_usable_cores() == 1:
        return
    with suppress(OSError, ValueError):  # There is no such entry, or another process deleted it.
        path = max(_get_program_directory().glob(f"{name}-*-ready"), key=os.path.getmtime)
        header = _compute_environment_fingerprint().encode()
        load_program = bind_jax_settings(_load_program)
        executor = ThreadPoolExecutor(1)
        _prefetched_programs[path, header] = executor.submit(load_program, path, header, device)
        executor.shutdown(wait=False)


def read_tuning_result(name: str, fingerprint: str) -> int | None:
    """Return the value that `write_tuning_result` saved for this kind of CPU, if there is one."""
    try:
        return int(_get_tuning_path(name, fingerprint).read_text())
    except (OSError, ValueError):
        return None


def write_tuning_result(name: str, fingerprint: str, value: int) -> None:
    """Save the measured best `value` of the setting `name`, unless the cache is read-only."""
    with suppress(OSError), replace_file_atomically(_get_tuning_path(name, fingerprint)) as path:
        path.write_text(str(value))


def clear_compilation_cache(name_pattern: str = r".+") -> int:
    """Delete the cache entries whose program name matches `name_pattern`, and return the count."""
    entry_pattern = re.compile(f"{name_pattern}-[0-9a-f]{{32,64}}-(cache|atime|ready)")
    paths = [
        path for path in _get_program_directory().glob("*") if entry_pattern.fullmatch(path.name)
    ]
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def _load_program(path: Path, header: bytes, device: "Device") -> "Compiled | None":
    """Return the program at `path`, or None unless its file is valid and starts with `header`."""
    from jax.experimental.serialize_executable import deserialize_and_load

    with suppress(Exception):  # An entry that fails to load for any reason is compiled again.
        content = path.read_bytes()
        if content.startswith(header):
            payload = zlib.decompress(content.removeprefix(header))
            executable, input_tree, output_tree = pickle.loads(payload)
            if b"lapack_" in executable:
                _initialize_lapack(device)
            return deserialize_and_load(
                executable, input_tree, output_tree, device.client, [device]
            )
    return None


def _initialize_lapack(device: "Device") -> None:
    """Lower a LAPACK call for `device`. JAX 0.11 binds LAPACK only then, and crashes without it."""
    import jax

    with jax.default_device(device):
        jax.jit(jax.lax.linalg.eigh).lower(jax.ShapeDtypeStruct((2, 2), "float32"))


def _is_cache_enabled() -> bool:
    """Return whether JAX's persistent cache is on and uses this library's directory."""
    import jax

    settings = jax.config.values
    directory = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    return directory == str(_get_program_directory())


@contextmanager
def _disable_jax_cache_writes() -> Iterator[None]:
    """Disable writes to JAX's cache until every thread has left this block."""
    import jax

    # The setting is global. The last thread to leave pops the value that the first one saved.
    with _settings_lock:
        _saved_min_seconds.append(jax.config.values[_MIN_COMPILE_SECONDS_SETTING])
        jax.config.update(_MIN_COMPILE_SECONDS_SETTING, math.inf)
    try:
        yield
    finally:
        with _settings_lock:
            jax.config.update(_MIN_COMPILE_SECONDS_SETTING, _saved_min_seconds.pop())


def _compute_environment_fingerprint() -> str:
    """Hash the source, library versions, JAX settings and CPU that a program depends on."""
    import jax

    settings = sorted(
        (name, str(value))
        for name, value in jax.config.values.items()
        if name != _MIN_COMPILE_SECONDS_SETTING
    )
    fingerprint = compute_fingerprint(
        compute_source_fingerprint(),
        _get_library_versions(),
        settings,
        os.environ.get("XLA_FLAGS"),
        _get_cpu_identity(),
    )
    return str(fingerprint)


@cache
def _get_cpu_identity() -> str:
    # The CPU's feature flags are preferred, since a container has a new host name on each start.
    with suppress(OSError, IndexError):
        return re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[0]
    return platform.node()


def _get_tuning_path(name: str, fingerprint: str) -> Path:
    return (
        _get_program_directory()
        / f"{name}-{compute_fingerprint(fingerprint, _get_cpu_identity())}-ready"
    )


@cache
def _get_library_versions() -> list[str]:
    return [version(name) for name in ("jax", "jaxlib", "flax", "optax")]


def _configure_jax_cache(jax: ModuleType) -> None:
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(_get_program_directory()))
        jax.config.update(_MIN_COMPILE_SECONDS_SETTING, 0)


def _handle_warning(
    show_warning: Callable[..., None], message: Warning | str, *args: object, **kwargs: object
) -> None:
    """Delete the corrupt cache entry that `message` reports, or else show the warning."""
    # JAX never overwrites an entry that it cannot read, but it writes a missing entry again.
    match = _CORRUPT_ENTRY_WARNING.match(str(message))
    deleted_count = clear_compilation_cache(re.escape(match[1])) if match else 0
    if deleted_count == 0:
        show_warning(message, *args, **kwargs)


def _get_program_directory() -> Path:
    return get_cache_directory() / "compiled"
