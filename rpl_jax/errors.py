"""The library's exception and warning classes."""

import warnings


class InputError(ValueError):
    """An error in the user's input. The message is one line that names the file and the cause."""


class RplWarning(UserWarning):
    """A warning about a condition that affects a result but does not invalidate it."""


def warn(message: str) -> None:
    """Issue an `RplWarning` with `message`, attributed to the caller of the calling function."""
    warnings.warn(message, RplWarning, stacklevel=3)
