"""Typed, frozen settings that can be named, overridden, stored and traced."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import (
    Annotated,
    Any,
    ClassVar,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_type_hints,
)

import jax
import msgspec
import numpy as np

from rpl_jax.core.registry import Registry
from rpl_jax.core.values import Value
from rpl_jax.errors import InputError

Count = Annotated[int, msgspec.Meta(ge=0, le=1_000_000)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
Weight = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
# A field that takes any Python object, and that a saved model therefore cannot store.
Code = Annotated[Any, "code"]
_Setting = TypeVar("_Setting")
# A `Static[float]` field is a compile-time constant, so that code may branch on it.
Static = Annotated[_Setting, "static"]

# The auxiliary data of a config's pytree node: the traced fields' names, and the static fields.
_NodeData = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Config(Value):
    """The base of frozen dataclasses whose fields are validated against their annotations.

    Every subclass is also a pytree. The engine traces its floats, so changing one seldom causes a
    compilation.

    Attributes:
        name: The name under which a subclass that sets it is added to `registry`.
        registry: The named subclasses of one base class, such as `Loss`.
    """

    name: ClassVar[str] = ""
    registry: ClassVar[Registry[Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        jax.tree_util.register_pytree_node(cls, cls._flatten_tree, cls._unflatten_tree)
        if cls._get_declared_name():
            cls.registry.add(cls.name, cls)

    def __post_init__(self) -> None:
        for field_name, field_type in self._get_field_types().items():
            value = getattr(self, field_name)
            try:
                object.__setattr__(self, field_name, _convert_value(value, field_type))
            except msgspec.ValidationError as error:
                raise InputError(f"{field_name}={value!r}: {error}") from error

    @classmethod
    def of(cls, value: "Self | str | Mapping[str, object]") -> Self:
        """Convert `value` to an instance of this class.

        Args:
            value: A registered name, the result of `to_dict`, or an instance.

        Returns:
            The instance that `value` describes, with defaults in the fields that it omits.

        Raises:
            InputError: If the name is not registered, or a setting is missing or invalid.
        """
        if isinstance(value, cls):
            return value
        settings = dict(value) if isinstance(value, Mapping) else {"name": value}
        name = str(settings.pop("name", None))
        config_class = cls.registry[name]
        required_settings = {}
        for field in filter(_is_required, dataclasses.fields(config_class)):
            if field.name not in settings:
                raise InputError(f"{name} needs a value for {field.name!r}")
            required_settings[field.name] = settings.pop(field.name)
        return config_class(**required_settings).replace(**settings)

    def replace(self, /, **settings: object) -> Self:
        """Return a copy with the values in `settings`.

        Args:
            **settings: New values by field name. `loss.margin` or `loss__margin` names a field of
                the nested config `loss`.

        Returns:
            The validated copy.

        Raises:
            InputError: If a field does not exist or a value is invalid.
        """
        config = self
        # Sorting replaces `loss` before `loss.margin`.
        for path, value in sorted(settings.items()):
            field_name, nested_path = _split_path(path)
            fields = config._get_field_values()
            current_value = fields.get(field_name)
            if nested_path and isinstance(current_value, Config):
                value = current_value.replace(**{nested_path: value})
            elif nested_path or field_name not in fields:
                field_names = ", ".join(fields) or "none"
                raise InputError(f"{self.name} has no setting {path!r}; it has: {field_names}")
            config = Value.replace(config, **{field_name: value})
        return config

    def to_dict(self) -> dict[str, Any]:
        """Convert the config to JSON values.

        Returns:
            The `name` and the settings, without the fields that hold code.
        """
        settings: dict[str, object] = {"name": self._get_declared_name() or type(self).__qualname__}
        for field_name, value in self._get_field_values().items():
            if isinstance(value, Config):
                settings[field_name] = value.to_dict()
            elif self._get_field_types()[field_name] != Code:
                with suppress(TypeError):  # A value that JSON cannot represent counts as code.
                    settings[field_name] = msgspec.to_builtins(value, str_keys=True)
        return settings

    def has_path(self, path: str) -> bool:
        """Return whether `replace` accepts the field name or nested field name `path`."""
        field_name, nested_path = _split_path(path)
        fields = self._get_field_values()
        if not nested_path:
            return field_name in fields
        nested_config = fields.get(field_name)
        return isinstance(nested_config, Config) and nested_config.has_path(nested_path)

    def matches(self, stored: Mapping[str, object]) -> bool:
        """Return whether the config has the `stored` settings, and defaults in all other fields."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        settings = json.loads(json.dumps(self.to_dict()))
        return stored.keys() <= settings.keys() and all(
            value == stored[name] if name in stored else getattr(self, name) == defaults[name]
            for name, value in settings.items()
        )

    def is_built_in(self) -> bool:
        """Return whether the config contains no user-defined class or code."""
        settings = self.to_dict()
        return type(self).__module__.startswith("rpl_jax.") and all(
            value.is_built_in() if isinstance(value, Config) else name in settings or value is None
            for name, value in self._get_field_values().items()
        )

    @classmethod
    def _get_declared_name(cls) -> str | None:
        """Return the `name` that this class sets, ignoring an inherited one."""
        return cls.__dict__.get("name")

    @classmethod
    @cache
    def _get_field_types(cls) -> dict[str, object]:
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}

    def _get_field_values(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._get_field_types()}

    def _flatten_tree(self) -> tuple[Iterable[object], _NodeData]:
        traced_fields, static_fields = {}, {}
        for name, field_type in self._get_field_types().items():
            if "static" in get_args(field_type):
                static_fields[name] = getattr(self, name)
            else:
                traced_fields[name] = getattr(self, name)
        return traced_fields.values(), (tuple(traced_fields), tuple(static_fields.items()))

    @classmethod
    def _unflatten_tree(cls, node_data: _NodeData, traced_values: Iterable[object]) -> Self:
        traced_names, static_fields = node_data
        config = object.__new__(cls)  # This skips the validation, which tracers would fail.
        for name, value in (*zip(traced_names, traced_values, strict=True), *static_fields):
            object.__setattr__(config, name, value)
        return config


def _split_path(path: str) -> tuple[str, str]:
    """Split `path` into its first field name and the remainder, which may be empty."""
    field_name, _, nested_path = path.replace("__", ".").partition(".")
    return field_name, nested_path


def _is_required(field: dataclasses.Field[object]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _convert_value(value: Any, field_type: object) -> object:
    """Convert `value` to `field_type`, or raise `msgspec.ValidationError`."""
    if field_type == Code:
        if isinstance(value, str | int | float | list | dict):
            raise msgspec.ValidationError("Expected a Python object, which only a script can pass")
        return value
    is_optional = type(None) in get_args(field_type)
    value_type = get_args(field_type)[0] if is_optional else field_type
    if isinstance(value_type, type) and issubclass(value_type, Config):
        return None if is_optional and value is None else value_type.of(value)
    builtin_value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    converted = msgspec.convert(builtin_value, field_type, strict=False)
    if isinstance(converted, float) and not math.isfinite(converted):
        raise msgspec.ValidationError("Expected a finite number")
    return converted
