"""Control of stderr: optional progress bars, and filters for other libraries' log messages."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_progress_shown = ContextVar("rpl_jax_progress_shown", default=False)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    """Draw progress bars for the work within this block, if stderr is a terminal.

    Args:
        shown: Whether to draw the bars. False hides them within an enclosing `show_progress` block.

    Returns:
        A context manager that restores the previous setting on exit.
    """
    token = _is_progress_shown.set(shown)
    try:
        yield
    finally:
        _is_progress_shown.reset(token)


@contextmanager
def open_progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar named `label` toward `total` by a count."""
    # Importing Rich is slow, so the usual case of a redirected stderr is decided without it.
    if not (_is_progress_shown.get() and sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task_id = progress.add_task(label, total=total)
        yield lambda count: progress.advance(task_id, count)


@contextmanager
def mute_logger(logger: logging.Logger, prefix: str = "") -> Iterator[None]:
    """Drop the messages of `logger` that start with `prefix` within this block."""

    def is_allowed(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(prefix)

    logger.addFilter(is_allowed)
    try:
        yield
    finally:
        logger.removeFilter(is_allowed)
