"""Running optional work while XLA compiles, which releases the GIL and leaves cores idle."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from threading import Lock

from rpl_jax.core.machine import count_usable_cores
from rpl_jax.core.placement import bind_jax_settings

_task_starters: ContextVar[tuple[Callable[[], None], ...]] = ContextVar(
    "rpl_jax_background_tasks", default=()
)


@contextmanager
def overlap_with_compilation(task: Callable[[], object]) -> Iterator[None]:
    """Run `task` on another thread once this block starts to compile a program.

    `task` must only fill caches: it never runs on a single core or without a compilation, and its
    errors are discarded. The block waits for it before it exits.
    """
    context = copy_context()
    is_started = Lock()

    def start_task() -> None:
        if count_usable_cores() > 1 and is_started.acquire(blocking=False):
            executor.submit(context.run, bind_jax_settings(task))

    with ThreadPoolExecutor(1) as executor:
        token = _task_starters.set((*_task_starters.get(), start_task))
        try:
            yield
        finally:
            _task_starters.reset(token)


def start_background_tasks() -> None:
    """Start the task of each enclosing `overlap_with_compilation` block, unless it has started."""
    for start_task in _task_starters.get():
        start_task()
