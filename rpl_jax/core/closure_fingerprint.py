"""The hash of all the Python state that a user's functions can read while they are traced.

While this hash is unchanged, tracing the functions again would give the same program. Computing it
takes a small fraction of the time of a trace. It follows closures, defaults, the globals that the
bytecode names, and the attributes of objects and classes. Any value that may hide state, such as a
file, a clock or a random generator, makes the hash None.
"""

import builtins
import dis
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import jax
import numpy as np

from rpl_jax.core.fingerprint import UnknownIdentityError, compute_fingerprint

# The results of these modules' functions depend only on their arguments and on JAX's settings.
_PURE_MODULE = re.compile(
    r"(jax|jaxlib|flax|optax|equinox|ml_dtypes|numpy(?!\.random)"
    r"|rpl_jax\.(core|ensemble|errors|losses|nn|padding|recipes)"
    r"|builtins|abc|collections|dataclasses|enum|_?functools|itertools|math|_?operator|reprlib"
    r"|typing)(\.|$)"
)
# The exceptions among those functions, which read files, frames, addresses or the clock.
_IMPURE_NAME = re.compile(
    r"(open|read|load|restore)(_.*)?|loadtxt|genfromtxt|fromfile|fromregex|memmap|datetime64"
    r"|input|eval|exec|globals|__import__|id"
)
# The attributes that Python derives from the definition of a class or a function.
_DERIVED_ATTRIBUTE = re.compile(
    r"_abc_impl|__(annotat.*|classdictcell|dataclass_.*|dict|orig_bases|parameters|signature"
    r"|slotnames|weakref)__"
)
# These reach definitions that no variable names. `of` looks a class up in a registry.
_LOOKUP_ATTRIBUTES = ("__globals__", "__subclasses__", "of", "registry")
# Beyond these sizes, tracing the functions is faster than hashing all that they can reach.
_MAX_TOKEN_COUNT = 20_000
_MAX_ARRAY_BYTES = 2**28
_LITERAL_TYPES = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str)
# The attributes that hold the state of each type that is implemented in C.
_NATIVE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    object: (),
    SimpleNamespace: (),
    partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    BuiltinFunctionType: ("__self__", "__name__"),
    MemberDescriptorType: ("__name__",),
    MethodDescriptorType: ("__objclass__", "__name__"),
    WrapperDescriptorType: ("__objclass__", "__name__"),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
}
_IMMUTABLE_TYPE_FLAG = 1 << 8
_JITTED_TYPE: Any = type(jax.jit(abs))
_UNBOUND = "<unbound>"


class _Reference(NamedTuple):
    """A read of a global or closure variable, such as `config.optimizer.rate`."""

    is_global: bool
    name: str
    attributes: list[str]


def compute_closure_fingerprint(*values: object) -> str | None:
    """Return a hash of `values` and of all that their code can read, or None if that is unknown.

    >>> scales = [2.0]
    >>> function = partial(np.multiply, scales)
    >>> before = compute_closure_fingerprint(function)
    >>> scales[0] = 3.0
    >>> compute_closure_fingerprint(function) == before
    False
    """
    walker = _StateWalker()
    try:
        walker.visit_value(values)
    except (UnknownIdentityError, RecursionError):
        return None
    if sum(getattr(array, "nbytes", 0) for array in walker.arrays) > _MAX_ARRAY_BYTES:
        return None
    return compute_fingerprint("\n".join(walker.tokens), walker.arrays)


class _StateWalker:
    """A traversal that lists the content of every object that is reachable from a value."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self.arrays: list[object] = []
        # The objects are kept alive, so that no identifier is reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def visit_value(self, value: Any) -> None:
        """Append the content of `value`, or raise `UnknownIdentityError`."""
        if len(self.tokens) > _MAX_TOKEN_COUNT:
            raise UnknownIdentityError
        if type(value) in _LITERAL_TYPES:
            self.tokens.append(repr(value))
        elif type(value) is tuple:
            self._visit_items(value)
        elif id(value) in self._visited:
            self.tokens.append(f"@{self._visited[id(value)][0]}")
        else:
            self._visited[id(value)] = len(self._visited), value
            self._visit_object(value)

    def _visit_items(self, items: Iterable[object]) -> None:
        self.tokens.append("(")
        for item in items:
            self.visit_value(item)
        self.tokens.append(")")

    def _visit_object(self, value: Any) -> None:
        if type(value) in (np.ndarray, bytes) or isinstance(
            value, np.generic | np.dtype | jax.Array
        ):
            self.tokens.append(f"array {getattr(value, 'weak_type', False)}")
            self.arrays.append(value)
        elif library_name := _get_pure_definition_name(value):
            self.tokens.append(library_name)
        elif isinstance(value, jax.tree_util.PyTreeDef):
            self._visit_items(("tree", value.node_data(), *value.children()))
        elif isinstance(value, _JITTED_TYPE):
            self._visit_items(("jit", value.__wrapped__))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_instance(value)

    def _visit_class(self, cls: type) -> None:
        if cls.__flags__ & _IMMUTABLE_TYPE_FLAG:
            raise UnknownIdentityError
        self._visit_items((type(cls), cls.__qualname__, cls.__bases__, _list_attributes(cls)))

    def _visit_instance(self, instance: Any) -> None:
        native_type = next(filter(_is_native_type, type(instance).__mro__))
        if native_type in (dict, OrderedDict, MappingProxyType):
            self._visit_items(native_type.items(instance))  # type: ignore[attr-defined]
        elif native_type in (tuple, list, set, frozenset):
            self._visit_items(native_type.__iter__(instance))  # type: ignore[attr-defined]
        elif native_type in _LITERAL_TYPES:
            self.tokens.append(native_type.__repr__(instance))  # type: ignore[call-arg]
        elif native_type in _NATIVE_ATTRIBUTES:
            self._visit_items(getattr(instance, name) for name in _NATIVE_ATTRIBUTES[native_type])
        elif native_type.__name__ == "_tuplegetter":  # The field of a named tuple.
            self.tokens.append(repr(instance))
        else:
            raise UnknownIdentityError
        is_native = type(instance) is native_type
        self.visit_value(native_type.__name__ if is_native else type(instance))
        self.visit_value(object.__getstate__(instance))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        cells = map(_read_cell, function.__closure__ or ())
        closure = dict(zip(code.co_freevars, cells, strict=True))
        self.tokens.append(_hash_code(code))
        self._visit_items((function.__defaults__, function.__kwdefaults__))
        self._visit_items(_list_attributes(function))
        if _PURE_MODULE.match(function.__globals__.get("__name__", "")):
            if _IMPURE_NAME.fullmatch(code.co_name):
                raise UnknownIdentityError
            self._visit_items(item for item in closure.values() if not _is_pure_module(item))
            return
        for is_global, name, attributes in _list_references(code):
            if is_global:
                value = function.__globals__.get(name, getattr(builtins, name, _UNBOUND))
            else:
                value = closure.get(name, _UNBOUND)
            # Only the named attributes of a module are read. A module itself is never hashed.
            for attribute in attributes:
                if isinstance(value, ModuleType):
                    value = getattr(value, attribute, _UNBOUND)
            self.visit_value(value)


def _get_pure_definition_name(value: object) -> str | None:
    """Return the import path of `value` if a pure module defines it at its top level."""
    if not callable(value):
        return None
    module_name = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module_name, str) and isinstance(name, str)):
        return None
    if not _PURE_MODULE.match(module_name):
        return None
    is_native = isinstance(value, type) and _is_native_type(value)
    if not is_native and getattr(sys.modules.get(module_name), name, None) is not value:
        return None
    if _IMPURE_NAME.fullmatch(name):
        raise UnknownIdentityError
    return f"{module_name}.{name}"


def _is_pure_module(value: object) -> bool:
    return isinstance(value, ModuleType) and bool(_PURE_MODULE.match(value.__name__))


def _list_attributes(definition: type | FunctionType) -> list[tuple[str, object]]:
    return [item for item in vars(definition).items() if not _DERIVED_ATTRIBUTE.fullmatch(item[0])]


def _is_native_type(cls: type) -> bool:
    """Return whether `cls` is implemented in C, so that its instances may have hidden state."""
    has_native_constructor = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return has_native_constructor or bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


@lru_cache(maxsize=1024)
def _hash_code(code: CodeType) -> str:
    constants = [
        _hash_code(constant) if isinstance(constant, CodeType) else repr(constant)
        for constant in code.co_consts
    ]
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars
    return str(compute_fingerprint(code.co_code, code.co_exceptiontable, names, constants))


@lru_cache(maxsize=1024)
def _list_references(code: CodeType) -> list[_Reference]:
    """Return each read of a variable from outside `code`, with the attributes that follow it."""
    references: list[_Reference] = []
    for nested_code in _iterate_nested_code(code):
        attributes: list[str] = []
        for instruction in dis.get_instructions(nested_code):
            operation = instruction.opname
            if operation in ("IMPORT_NAME", "LOAD_NAME", "LOAD_BUILD_CLASS"):
                raise UnknownIdentityError
            if operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
                attributes = []
                is_global = operation == "LOAD_GLOBAL"
                references.append(_Reference(is_global, instruction.argval, attributes))
            elif operation == "LOAD_ATTR":
                if instruction.argval in _LOOKUP_ATTRIBUTES:
                    raise UnknownIdentityError
                attributes.append(instruction.argval)
            elif operation != "EXTENDED_ARG":
                attributes = []
    return references


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_nested_code(constant)
