"""The devices and threads that work runs on, and the precision of its matrix products."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.machine import count_usable_cores
from rpl_jax.errors import InputError

if TYPE_CHECKING:
    from jax import Device

Precision = Literal["float32", "tf32", "bfloat16"]
# JAX's name for each precision. Its name `bfloat16` means TF32 on a GPU and float32 on a CPU.
PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}


class Placement(NamedTuple):
    """The devices, batch size and thread count with which work runs.

    A field that is None is set automatically. A placement changes results only by rounding.

    Attributes:
        width: The number of seeds, or rows of audio, that each device processes in one call.
        devices: JAX devices, or their indices in `jax.devices()`.
        lanes: The number of worker threads, each of which runs one call at a time.
    """

    width: int | None = None
    devices: Sequence[Any] | None = None
    lanes: int | None = None

    def checked(self) -> "Placement":
        """Validate the placement and resolve its device indices.

        Returns:
            An equivalent placement whose `devices` is None or a tuple of JAX devices.

        Raises:
            InputError: If `width` or `lanes` is not a positive integer, or if `devices` is empty,
                repeats a device or names a device that does not exist.
        """
        for name, count in ("width", self.width), ("lanes", self.lanes):
            if count is not None and not (isinstance(count, int) and count >= 1):
                raise InputError(f"the placement's {name} must be 1 or more, not {count!r}")
        if self.devices is None:
            return self
        import jax

        devices_by_index = dict(enumerate(jax.devices()))
        devices = tuple(devices_by_index.get(device, device) for device in self.devices)
        if (
            not devices
            or len(set(devices)) < len(devices)
            or not all(isinstance(device, jax.Device) for device in devices)
        ):
            raise InputError(
                "the placement's devices must be distinct and from 0 to "
                f"{len(devices_by_index) - 1}, not {list(self.devices)}"
            )
        return self._replace(devices=devices)


def resolve_matmul_precision(precision: str) -> str:
    """Return the name that `jax.default_matmul_precision` uses for `precision`."""
    if precision not in PRECISIONS:
        raise InputError(f"the precision must be {', '.join(PRECISIONS)}, not {precision!r}")
    return PRECISIONS[precision]


def resolve_local_devices(devices: "Sequence[Device] | None") -> "tuple[Device, ...]":
    """Return the members of `devices` on this host, or the default devices if there are none.

    The default is every local accelerator, or a single CPU device.
    """
    import jax

    default_count = 1 if resolve_backend().uses_worker_threads else None
    local_devices = [
        device for device in devices or () if device.process_index == jax.process_index()
    ]
    return tuple(local_devices or jax.local_devices()[:default_count])


def count_worker_threads(devices: "Sequence[Device]") -> int:
    """Return the number of concurrent calls, each on all of `devices`, that keeps them busy."""
    if not resolve_backend(devices).uses_worker_threads:
        return 1
    return max(1, count_usable_cores() // len(devices))


def map_in_threads[Argument, Result](
    function: Callable[[Argument], Result], arguments: Iterable[Argument], thread_count: int
) -> Iterator[Result]:
    """Yield `function(argument)` for each of `arguments` in order, computed on worker threads.

    At most about two calls for each of the `thread_count` threads run ahead of the consumer.
    """
    call = bind_jax_settings(function)
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for argument in arguments:
            pending.append(pool.submit(copy_context().run, call, argument))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def bind_jax_settings[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Return `function` under this thread's settings, as JAX's contexts are thread-local."""
    import jax

    return partial(_call_with_jax_settings, jax.config.values, function)


def _call_with_jax_settings[Result](
    settings: Mapping[str, object], function: Callable[..., Result], *arguments: object
) -> Result:
    import jax

    with ExitStack() as stack:
        for name, value in jax.config.values.items():
            context_name = name.removeprefix("jax_")
            if settings.get(name, value) != value and hasattr(jax, context_name):
                stack.enter_context(getattr(jax, context_name)(settings[name]))
        return function(*arguments)
