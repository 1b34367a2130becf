"""Argument checks whose errors name the parameter and the value."""

from numbers import Integral

from rpl_jax.errors import InputError


def require_integer(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise if it is not an integer from `minimum` to `maximum`."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InputError(f"{name} must be an integer, not {value!r}")
    integer = int(value)
    if integer < minimum or (maximum is not None and integer > maximum):
        limits = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} must be {limits}, not {value}")
    return integer
