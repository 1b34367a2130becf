"""Threads that outlive a call, for work so short that starting a thread would dominate it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from rpl_jax.core.machine import count_usable_cores


def call_concurrently[Result](functions: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the result of each of `functions`, of which this thread calls the first.

    The other threads have neither this thread's context variables nor its JAX settings.
    """
    first_function, *other_functions = functions
    futures = [_get_pool(os.getpid()).submit(function) for function in other_functions]
    return [first_function(), *(future.result() for future in futures)]


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`, since a forked process inherits no threads."""
    return ThreadPoolExecutor(count_usable_cores(), "rpl_jax")
