"""The hash of values and code that every cache and checkpoint uses as its key."""

import dataclasses
import re
import secrets
import sys
from collections.abc import Mapping
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from rpl_jax.errors import warn

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn, Literal, Primitive, Var

# Increment this when the results of a recipe, loss, threshold or metric change for equal settings.
METHOD_VERSION = 3

# A function or class that one of these packages defines at module level is identified by its name.
_LIBRARY_PACKAGES = ("rpl_jax", "jax", "jaxlib", "flax", "optax", "numpy", "ml_dtypes")
# The JAX settings that change numerical results.
_NUMERICAL_SETTING = re.compile(
    "x64|prng|random|threefry|gumbel|precision|dtype_promotion|f16|accurate|logistic|softmax|tanh"
    "|subnormal|optimization"
)
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, np.dtype, Enum, slice, range)


class UnknownIdentityError(Exception):
    """A value's behaviour cannot be derived from its content."""


def compute_fingerprint(*values: object) -> str | None:
    """Return a hash of `values`, or None if their identity cannot be established.

    Scalars, arrays, containers and the library's dataclasses count by content. A jaxpr counts by
    its equations and by every constant that they read. If `values` include code, the hash also
    covers `METHOD_VERSION` and the JAX settings that change results.

    An arbitrary Python function or object can read anything, so it gives None, and the caller must
    recompute. Trace such a function and pass its jaxpr instead.

    >>> compute_fingerprint(np.ones(3)) == compute_fingerprint(np.ones(3))
    True
    >>> compute_fingerprint(lambda: 0) is None
    True
    """
    serializer = _Serializer()
    try:
        text = serializer.serialize_value(values)
    except UnknownIdentityError:
        return None
    if serializer.has_code:
        text += f"{METHOD_VERSION} {_get_numerical_settings()}"
    return _hash_text(text)


def list_arrays(value: object) -> list[np.ndarray]:
    """Return the arrays, without scalars, that the fingerprint of `value` covers."""
    serializer = _Serializer()
    serializer.serialize_value(value)
    return serializer.arrays


def generate_random_fingerprint(subject: str) -> str:
    """Return a key under which results of unknown identity are saved but never reused."""
    warn(
        f"{subject} runs code that JAX cannot trace, such as a callback, so its saved results "
        "cannot be verified, and every call computes them again"
    )
    return secrets.token_hex(16)


@cache
def compute_source_fingerprint() -> str | None:
    """Return a hash of this package's source files."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_fingerprint([path.read_bytes() for path in paths])


class _Serializer:
    """A converter from values to text that is equal only for equal values, in any process."""

    def __init__(self) -> None:
        self.has_code = False
        self.arrays: list[np.ndarray] = []
        self._jaxpr_hashes: dict[int, str] = {}

    def serialize_value(self, value: Any) -> str:
        """Return the text for `value`, or raise `UnknownIdentityError`."""
        if isinstance(value, np.ndarray | np.generic):
            return self._serialize_array(value)
        if isinstance(value, bytes):
            return f"bytes({xxhash.xxh3_128_hexdigest(value)})"
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if type(value) in (tuple, list):
            return f"[{','.join(map(self.serialize_value, value))}]"
        if type(value) in (set, frozenset):
            return self.serialize_value(sorted(map(self.serialize_value, value)))
        if type(value) is dict:
            return "dict" + self.serialize_value(list(value.items()))
        if type(value) is partial:
            return "partial" + self.serialize_value((value.func, value.args, value.keywords))
        if type(value) is MethodType:
            return "method" + self.serialize_value((value.__func__, value.__self__))
        if isinstance(value, type) and value.__module__ == "builtins":
            return value.__name__
        if isinstance(getattr(value, "__qualname__", None), str):
            self.has_code = True
            return _get_library_name(value)
        return self._serialize_instance(value)

    def _serialize_array(self, array: np.ndarray | np.generic) -> str:
        if array.dtype.hasobject:
            raise UnknownIdentityError
        if isinstance(array, np.ndarray) and array.ndim:
            self.arrays.append(array)
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return f"{array.dtype}{array.shape}({xxhash.xxh3_128_hexdigest(content.data)})"

    def _serialize_instance(self, value: object) -> str:
        if type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):
            return self._serialize_jax_object(value)
        class_name = self.serialize_value(type(value))
        if isinstance(value, tuple):
            return class_name + self.serialize_value(list(value))
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value) if field.compare]
            return class_name + self.serialize_value(
                {name: getattr(value, name) for name in fields}
            )
        if isinstance(value, Mapping):
            return class_name + self.serialize_value(dict(value))
        raise UnknownIdentityError

    def _serialize_jax_object(self, value: Any) -> str:
        import jax

        if isinstance(value, jax.core.Tracer | jax.Ref):
            raise UnknownIdentityError
        if isinstance(value, jax.Array):
            if not (value.is_fully_addressable or value.is_fully_replicated):
                raise UnknownIdentityError
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                return f"{value.dtype}{self.serialize_value(jax.random.key_data(value))}"
        if hasattr(value, "__array__"):
            return self._serialize_array(np.asarray(value))
        if isinstance(value, jax.tree_util.PyTreeDef):
            return "tree" + self.serialize_value((value.node_data(), value.children()))
        if hasattr(value, "eqns"):
            if id(value) not in self._jaxpr_hashes:
                self._jaxpr_hashes[id(value)] = _hash_text(self._serialize_jaxpr(value))
            return self._jaxpr_hashes[id(value)]
        if type(value).__name__ == "PRNGImpl":
            return value.name
        if isinstance(value, tuple):
            return type(value).__name__ + self.serialize_value(list(value))
        if callable(value) and not isinstance(value, jax.sharding.Mesh):
            # An operation, which may wrap a user's function that its `repr` does not show.
            return type(value).__name__ + self.serialize_value(_get_attributes(value))
        # What remains are descriptors, such as shapes and shardings, that print their content.
        text = repr(value)
        if " at 0x" in text:
            raise UnknownIdentityError
        return text

    def _serialize_jaxpr(self, jaxpr: Any) -> str:
        self.has_code = True
        variable_names: dict[Var | Literal, str] = {}

        def define_variable(variable: "Var") -> str:
            variable_names[variable] = f"%{len(variable_names)}"
            return variable.aval.str_short()

        def serialize_operand(operand: "Var | Literal") -> str:
            if hasattr(operand, "val"):
                return operand.aval.str_short() + self.serialize_value(operand.val)
            return variable_names[operand]

        lines = [self.serialize_value(list(jaxpr.consts))]
        lines.extend(map(define_variable, [*jaxpr.constvars, *jaxpr.invars]))
        for equation in jaxpr.eqns:
            primitive, parameters = equation.primitive, equation.params
            if primitive.name == "ffi_call" or not _is_jax_primitive(primitive):
                raise UnknownIdentityError
            if _has_inert_functions(equation):
                parameters = {
                    name: value for name, value in parameters.items() if hasattr(value, "eqns")
                }
            operands = [serialize_operand(operand) for operand in equation.invars]
            results = [define_variable(variable) for variable in equation.outvars]
            parameter_text = self.serialize_value(sorted(parameters.items()))
            lines.append(f"{results} = {primitive.name} {operands} {parameter_text} {equation.ctx}")
        lines.extend(map(serialize_operand, jaxpr.outvars))
        return "\n".join(lines)


def _has_inert_functions(equation: "JaxprEqn") -> bool:
    """Return whether the functions among the parameters of `equation` cannot change its result.

    That holds for derivative rules, since a fingerprinted program is not differentiated further,
    for printing, and for the batching rule that only loops over the equation's own jaxpr.
    """
    if equation.primitive.name == "custom_vmap_call":
        return "sequential_vmap.<locals>" in str(equation.params["rule"])
    return bool(re.match("custom_jvp|custom_vjp|remat|checkpoint|debug_", equation.primitive.name))


def _get_attributes(instance: object) -> dict[str, object]:
    attributes = getattr(instance, "__dict__", None)
    if not attributes:
        raise UnknownIdentityError
    return attributes


def _get_library_name(definition: Any) -> str:
    """Return the import path of a function or class that a library defines at module level."""
    module_name = getattr(definition, "__module__", None) or ""
    resolved: Any = sys.modules.get(module_name)
    for name in definition.__qualname__.split("."):
        resolved = getattr(resolved, name, None)
    if resolved is not definition or module_name.partition(".")[0] not in _LIBRARY_PACKAGES:
        raise UnknownIdentityError
    return f"{module_name}.{definition.__qualname__}"


@cache
def _is_jax_primitive(primitive: "Primitive") -> bool:
    """Return whether JAX defines `primitive`, since a jaxpr omits a user's lowering rules."""
    return primitive in _list_jax_primitives(len(sys.modules))


@cache
def _list_jax_primitives(module_count: int) -> "set[Primitive]":
    """Return the primitives of the imported JAX modules, again whenever `module_count` changes."""
    from jax.extend.core import Primitive

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    members = (member for module in modules for member in list(vars(module).values()))
    return {member for member in members if issubclass(type(member), Primitive)}


def _get_numerical_settings() -> list[tuple[str, str]]:
    import jax

    settings = sorted(jax.config.values.items())
    return [(name, str(value)) for name, value in settings if _NUMERICAL_SETTING.search(name)]


def _hash_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
