"""The base classes of the library's frozen dataclasses."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self


class Value:
    """A frozen dataclass that can be copied with changes."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def replace(self, /, **changes: object) -> Self:
        """Return a copy with the values in `changes`.

        Args:
            **changes: New values by field name.

        Returns:
            A new instance that shares all other fields with this instance.
        """
        return dataclasses.replace(self, **changes)  # noqa: TID251


class Record(Value, Mapping[str, Any]):
    """A value that is also a mapping of its fields, so that `dict()` and `**` accept it."""

    def to_dict(self) -> dict[str, Any]:
        """Convert the record to a dict.

        Returns:
            The value of each field by its name.
        """
        return dict(vars(self))

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_dict())
