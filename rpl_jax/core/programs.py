"""The compilation of functions for devices, which every jitted computation goes through."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from threading import Lock, RLock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np
from jax import Device
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Traced, Wrapped
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rpl_jax.core.backend import ACCELERATOR_BACKEND, Backend, resolve_backend, use_backend
from rpl_jax.core.background import start_background_tasks
from rpl_jax.core.compilation_cache import load_or_compile
from rpl_jax.core.compiler_options import CompilerHint, select_compiler_options
from rpl_jax.core.fingerprint import compute_fingerprint, list_arrays
from rpl_jax.core.phases import is_recording_phases, measure_phase
from rpl_jax.core.trace_cache import (
    TraceCache,
    compute_traced_fingerprint,
    get_trace_cache,
    memoize_in_call,
)

MESH_AXIS = "split"
SHARDED = PartitionSpec(MESH_AXIS)
REPLICATED = PartitionSpec()

_recorded_signatures: ContextVar["list[ProgramSignature] | None"] = ContextVar(
    "rpl_jax_programs", default=None
)
_request_locks: "WeakValueDictionary[_CompilationRequest, RLock]" = WeakValueDictionary()
_request_locks_guard = Lock()
# XLA takes 10 ms or more to analyze a training program.
_memory_estimates: WeakKeyDictionary[Compiled, int] = WeakKeyDictionary()


class ProgramSignature(NamedTuple):
    """Everything that determines a compiled program, except for its devices.

    Attributes:
        function: The function to compile.
        static_arguments: Its leading arguments, which are compile-time constants.
        argument_tree: The pytree structure of its remaining arguments.
        shapes: The shape and dtype of each leaf of those arguments.
        is_sharded: Whether the first axis of each leaf is divided among the devices.
        backend: The backend under which the function is traced.
        compile_seconds: The time that the recorded block spent compiling the program.
    """

    function: Callable[..., PyTree]
    static_arguments: tuple[Hashable, ...]
    argument_tree: PyTreeDef
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    is_sharded: tuple[bool, ...]
    backend: Backend
    compile_seconds: float = 0.0

    @property
    def name(self) -> str:
        """The name of `function`, without leading or trailing underscores."""
        return self.function.__name__.strip("_")

    def jit(self, devices: Sequence[Device], name: str = "", **options: Any) -> Wrapped:
        """Return the jitted program for `devices`.

        Args:
            devices: The devices to compile for, which need not be attached to this host.
            name: The name of the program, if it differs from the function's.
            **options: Options for `jax.jit`.

        Returns:
            A function that takes one array for each of `shapes`.
        """

        def run_program(*leaves: jax.Array) -> PyTree:
            with use_backend(self.backend), jax.named_scope(self.name):
                return self.function(*self.static_arguments, *self.argument_tree.unflatten(leaves))

        run_program.__name__ = name or self.name
        devices = tuple(devices)
        specs = tuple(SHARDED if is_sharded else REPLICATED for is_sharded in self.is_sharded)
        shardings = tuple(_create_sharding(devices, spec) for spec in specs)
        if len(devices) == 1:
            return jax.jit(run_program, in_shardings=shardings, **options)
        sharded_program = jax.shard_map(
            run_program, mesh=_get_mesh(devices), in_specs=specs, out_specs=SHARDED, check_vma=False
        )
        return jax.jit(sharded_program, in_shardings=shardings, **options)


class _CompilationRequest(NamedTuple):
    """The cache key of a compiled program."""

    signature: ProgramSignature
    devices: tuple[Device, ...]
    compiler_options: tuple[tuple[str, object], ...]
    trace_fingerprint: str | None

    def trace_program(self, name: str = "") -> Traced:
        options = dict(self.compiler_options)
        jitted = self.signature.jit(self.devices, name, compiler_options=options)
        return jitted.trace(*self.signature.shapes)


class _Executable(NamedTuple):
    """A compiled program, with the arrays that its user code closes over and their fingerprint."""

    signature: ProgramSignature
    compiled: Compiled
    constants: Sequence[np.ndarray] = ()
    fingerprint: str | None = None

    def is_unchanged(self) -> bool:
        """Return whether the constants of the trace still have their values at compilation."""
        # JAX holds large closed-over NumPy arrays by reference, so a user can modify them.
        return not self.constants or compute_fingerprint(self.constants) == self.fingerprint


class Program:
    """The call `function(*static_arguments, shared, sharded, *replicated)`, compiled for devices.

    An instance is called with `sharded` and `replicated`, and compiles once for each set of shapes.
    The first axis of `sharded` and of the result is divided among the devices. Each device holds
    all of `shared` and `replicated`. The operations are in a `jax.named_scope` with the name of
    `function`. Within `record_phases`, a call waits for its result.

    Args:
        function: The function to compile.
        static_arguments: Compile-time constants. If they contain user code, each instance traces
            it again.
        shared: The arrays that every call receives. They are transferred to the devices once.
        devices: The devices to run on.
        thread_count: The number of threads that call the instance concurrently.
        hints: The properties of the calls that select a CPU's compiler options.
        trace_fingerprint: A fingerprint that changes whenever the trace of the user code would.
            With it, a cached program is found without tracing.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        static_arguments: tuple[Hashable, ...],
        shared: PyTree,
        devices: Sequence[Device],
        *,
        thread_count: int = 1,
        hints: CompilerHint = CompilerHint.NONE,
        trace_fingerprint: str | None = None,
    ) -> None:
        self.devices = tuple(devices)
        self.shared = put_on_devices(shared, self.devices, REPLICATED)
        self._function = function
        self._static_arguments = static_arguments
        self._shared_leaves = jax.tree.leaves(self.shared)
        self._trace_fingerprint = trace_fingerprint
        self._compiler_options = select_compiler_options(self.devices, thread_count, hints)
        self._executables: WeakKeyDictionary[TraceCache, dict[Hashable, _Executable]]
        self._executables = WeakKeyDictionary()

    def __call__(self, sharded: PyTree, *replicated: PyTree) -> PyTree:
        # On a single device, the call would transfer its arguments and count that as steps.
        if len(self.devices) > 1 or is_recording_phases():
            sharded = put_on_devices(sharded, self.devices, SHARDED)
        compiled = self.compile_for(sharded, *replicated)
        leaves = jax.tree.leaves((sharded, replicated))
        with measure_phase("steps"):
            return _wait_if_recording(compiled(*self._shared_leaves, *leaves))

    def compile_for(self, sharded: PyTree, *replicated: PyTree) -> Compiled:
        """Return the program compiled for `sharded` and `replicated`, which may be abstract.

        The first thread that needs a program compiles it while the others that need it wait.
        Different programs compile concurrently.
        """
        leaves, argument_tree = jax.tree.flatten((sharded, replicated))
        backend = resolve_backend(self.devices)
        key = argument_tree, backend, *((leaf.shape, leaf.dtype) for leaf in leaves)
        executables = self._executables.setdefault(get_trace_cache(), {})
        if key not in executables:
            request = self._create_request(sharded, replicated, backend)
            with _get_request_lock(request):
                if key not in executables:
                    executables[key] = memoize_in_call(request, partial(_get_executable, request))
        _record_program(executables[key].signature)
        return executables[key].compiled

    def _create_request(
        self, sharded: PyTree, replicated: tuple[PyTree, ...], backend: Backend
    ) -> _CompilationRequest:
        leaves, argument_tree = jax.tree.flatten((self.shared, sharded, *replicated))
        is_sharded = (
            (False,) * len(self._shared_leaves)
            + (True,) * len(jax.tree.leaves(sharded))
            + (False,) * len(jax.tree.leaves(replicated))
        )
        signature = ProgramSignature(
            function=self._function,
            static_arguments=self._static_arguments,
            argument_tree=argument_tree,
            shapes=get_abstract_arrays(leaves),
            is_sharded=is_sharded,
            backend=backend,
        )
        return _CompilationRequest(
            signature, self.devices, self._compiler_options, self._trace_fingerprint
        )


@contextmanager
def record_programs(*, as_accelerator: bool = False) -> Iterator[list[ProgramSignature]]:
    """Record the programs that run within this block, so as to compile them for other devices.

    Args:
        as_accelerator: Whether to run the code path of a GPU or TPU, even on a CPU.

    Returns:
        A context manager that yields a list, which grows as programs run. Each program has a
        `name`, and `program.jit(devices).lower(*program.shapes)` lowers it.
    """
    signatures: list[ProgramSignature] = []
    token = _recorded_signatures.set(signatures)
    try:
        with use_backend(ACCELERATOR_BACKEND if as_accelerator else None):
            yield signatures
    finally:
        _recorded_signatures.reset(token)


def map_leading_axis(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `jax.vmap(function)(*arguments)`.

    An axis of size 1 is handled without `vmap`, which would only slow the tracing and the kernels.
    """
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
    return jax.tree.map(lambda leaf: leaf[None], result)


def memory_of(compiled: Compiled) -> int:
    """Return the compiler's estimate of the memory that a program uses on each device.

    Args:
        compiled: The compiled program.

    Returns:
        The total size in bytes of its arguments, outputs and temporary buffers.
    """
    if compiled not in _memory_estimates:
        analysis: Any = compiled.memory_analysis()
        _memory_estimates[compiled] = (
            analysis.argument_size_in_bytes
            + analysis.output_size_in_bytes
            - analysis.alias_size_in_bytes
            + analysis.temp_size_in_bytes
        )
    return _memory_estimates[compiled]


def put_on_devices(tree: PyTree, devices: tuple[Device, ...], spec: PartitionSpec) -> PyTree:
    """Transfer `tree` to `devices`, which may span several hosts, partitioned by `spec`."""
    sharding = _create_sharding(devices, spec)

    def to_global_array(leaf: jax.Array | np.ndarray) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    with measure_phase("transfer"):
        if sharding.is_fully_addressable:
            return _wait_if_recording(jax.device_put(tree, sharding))
        return _wait_if_recording(jax.tree.map(to_global_array, tree))


def fetch_to_host(tree: PyTree) -> PyTree:
    """Return `tree` with NumPy arrays as its leaves.

    An array that spans several hosts is gathered, so all of those hosts must make the same call.
    """

    def gather_across_hosts(leaf: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return multihost_utils.process_allgather(leaf, tiled=True)
        return leaf

    with measure_phase("transfer"):
        return jax.device_get(jax.tree.map(gather_across_hosts, tree))


def get_abstract_arrays(
    arrays: Sequence[jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct],
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Return the shape of each of `arrays`, with the dtype that JAX would give it."""
    return tuple(
        jax.ShapeDtypeStruct(
            array.shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
        )
        for array in arrays
    )


def _wait_if_recording(tree: PyTree) -> PyTree:
    """Return `tree`, once it is ready if phases are recorded, since dispatch is asynchronous."""
    return jax.block_until_ready(tree) if is_recording_phases() else tree


def _get_request_lock(request: _CompilationRequest) -> RLock:
    with _request_locks_guard:
        return _request_locks.setdefault(request, RLock())


def _compile_trace(traced: Traced) -> Compiled:
    lowered = traced.lower()
    if _recorded_signatures.get() is None:  # Programs are recorded in the order of their use.
        start_background_tasks()
    return lowered.compile()


def _get_executable(request: _CompilationRequest) -> _Executable:
    """Return the cached program for `request` if it is up to date, and compile it otherwise."""
    start_time = time.perf_counter()
    cache = get_trace_cache()
    signature = request.signature
    executable = cache.get(request)
    if executable and executable.is_unchanged():
        return executable

    # Only a request without user code has a fingerprint before it is traced.
    library_fingerprint = compute_fingerprint(request._replace(devices=()))
    if library_fingerprint:
        # JAX reports its own compilations, but not the loading of a program from this cache.
        with measure_phase("compiling"):
            compiled = load_or_compile(
                signature.name,
                library_fingerprint,
                request.devices,
                lambda name: _compile_trace(request.trace_program(name)),
            )
        executable = _Executable(signature, compiled)
        cache.put(request, executable)
    else:
        traced = request.trace_program()
        fingerprint = compute_traced_fingerprint(traced)
        traced_request = request._replace(trace_fingerprint=fingerprint)
        executable = cache.get(traced_request)
        is_cached = executable and executable.is_unchanged()
        if not is_cached:
            constants = list_arrays(traced.jaxpr) if fingerprint else []
            compiled = _compile_trace(traced)
            executable = _Executable(signature, compiled, constants, compute_fingerprint(constants))
        if fingerprint:
            cache.put(traced_request, executable)
            if request.trace_fingerprint:
                cache.put(request, executable)
        if is_cached:
            return executable
    _record_program(signature, time.perf_counter() - start_time)
    return executable


def _record_program(signature: ProgramSignature, compile_seconds: float = 0.0) -> None:
    """Append `signature` to the list of `record_programs`, unless the list contains it."""
    signatures = _recorded_signatures.get()
    if signatures is None:
        return
    if not any(recorded._replace(compile_seconds=0.0) == signature for recorded in signatures):
        signatures.append(signature._replace(compile_seconds=compile_seconds))


@lru_cache(maxsize=16)
def _get_mesh(devices: tuple[Device, ...]) -> Mesh:
    return Mesh(np.array(devices), (MESH_AXIS,))


def _create_sharding(devices: tuple[Device, ...], spec: PartitionSpec) -> jax.sharding.Sharding:
    if len(devices) > 1:
        return NamedSharding(_get_mesh(devices), spec)
    return jax.sharding.make_single_device_sharding(devices[0])
