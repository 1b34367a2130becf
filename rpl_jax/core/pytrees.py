"""Frozen dataclasses that are pytrees, as in `flax.struct`, which is slow to import."""

from dataclasses import MISSING, dataclass, field
from typing import Any, dataclass_transform

import jax

from rpl_jax.core.values import Value


def static_field(*, default: object = MISSING) -> Any:
    """Declare a field of a `PyTreeNode` that is part of its structure instead of a leaf."""
    return field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
class PyTreeNode(Value):
    """A base class that makes each subclass a frozen dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))
