"""Delivering the members' curves to a callback while they train."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Lock
from typing import Self

import numpy as np
from jaxtyping import Float, Int, PyTree

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.values import Value

# Training waits for a callback that falls this many step chunks behind.
MAX_PENDING_CALLS = 1000


@dataclass(frozen=True, eq=False)
class Curves(Value):
    """The latest steps of some members that are training. Each member's steps arrive in order.

    Attributes:
        job_index: The index of the members' job in `train_all`, and otherwise 0.
        indices: The index of each member in its job's result.
        steps: The indices of the steps.
        values: The loss, under `loss`, and each named term and metric, before each of `steps`.
        validation: Each member's output of `Job.validate` after the last of `steps`, or None if no
            validation was due.
    """

    job_index: int
    indices: Int[np.ndarray, " members"]
    steps: Int[np.ndarray, " steps"]
    values: dict[str, Float[np.ndarray, "members steps"]]
    validation: PyTree


class CurveLogger:
    """A context in which `callback` runs on one thread of its own, so that training continues."""

    def __init__(self, callback: Callable[[Curves], object], interval: int) -> None:
        self.interval = require_integer("log_every", interval, minimum=1)
        self._callback = callback
        self._pool = ThreadPoolExecutor(1)
        self._pending_calls: deque[Future[None]] = deque()
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._pool.shutdown(cancel_futures=error_type is not None)
        if error_type is None:
            for call in self._pending_calls:
                call.result()

    def submit_curves(self, all_curves: list[Curves]) -> None:
        """Queue a call for each of `all_curves`, and raise any error of an earlier call."""
        with self._lock:
            calls = self._pending_calls
            calls.append(self._pool.submit(self._run_callback, all_curves))
            while calls and (calls[0].done() or len(calls) > MAX_PENDING_CALLS):
                calls.popleft().result()

    def _run_callback(self, all_curves: list[Curves]) -> None:
        for curves in all_curves:
            self._callback(curves)
