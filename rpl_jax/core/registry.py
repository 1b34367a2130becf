"""The mapping from names to recipes, losses, adapters or encoders."""

from typing import NoReturn

from rpl_jax.errors import InputError


class Registry[Entry](dict[str, Entry]):
    """A dict that raises `InputError` for a duplicate or unknown name.

    Attributes:
        kind: The word for an entry in error messages, such as "loss".
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def add(self, name: str, entry: Entry) -> None:
        """Register `entry` under `name`, which must not belong to a different entry."""
        existing_entry = self.get(name, entry)
        # Comparing by `repr` lets a class be redefined, as when a notebook cell runs again.
        if repr(existing_entry) != repr(entry):
            raise InputError(
                f"the {self.kind} name {name!r} is taken by {existing_entry}; choose another name"
            )
        self[name] = entry

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(f"no {self.kind} is named {name!r}; choose from {', '.join(self)}")
