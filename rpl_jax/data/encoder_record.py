"""The description of an encoder that tables and models store with their embeddings."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from rpl_jax.core.values import Record

# These keys are stored even if their value is None.
_REQUIRED_KEYS = ("name", "sha256", "weights", "layers")
_PROBE_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class EncoderRecord(Record):
    """An encoder and the options it ran with. As a mapping, it is the JSON that files store.

    The attributes `name` to `parts`, and `settings`, are the arguments of `load_encoder`.

    Attributes:
        name: The name of the encoder.
        sha256: The SHA-256 digest of the weights.
        weights: The location from which the weights were loaded.
        layers: The indices of the layers whose frame features were kept.
        revision: The revision of the repository that holds the weights.
        file: The name of the weights file in that repository.
        probe: The output of a custom encoder function for a fixed input, which identifies it.
        parts: The records of the member encoders, if this encoder combines several.
        prepare: Whether the audio was normalized and trimmed. None before any was embedded.
        frames: Whether the embeddings are pooled from the frame features.
        other: Any additional keys that another tool stored.
        settings: The configuration that affects the output, apart from the weights.
        precision: The precision of the encoder's matrix products, if it was lower than float32.
        function: A custom encoder function. It is not stored, so it is set only in the process
            that embedded the audio.
    """

    name: str = ""
    sha256: str | None = None
    weights: str | None = None
    layers: tuple[int, ...] | None = None
    revision: str | None = None
    file: str | None = None
    probe: tuple[float, ...] | None = None
    parts: "tuple[EncoderRecord, ...] | None" = None
    prepare: bool | None = None
    frames: bool | None = None
    other: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)
    settings: str | None = None
    precision: str | None = None
    # Its class is in `rpl_jax.encoders`, which this layer cannot import.
    function: Any = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"function": None}

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Self | None:
        """Convert a stored mapping to a record.

        Args:
            stored: The mapping that a file stores, a record, or None. Unrecognized keys are kept
                in `other`.

        Returns:
            The record, or None if `stored` is None or empty.
        """
        if isinstance(stored, cls):
            return stored
        if not stored:
            return None
        remaining = dict(stored)
        arguments: dict[str, Any] = {}
        for name in cls._list_stored_fields():
            if name in remaining:
                value = remaining.pop(name)
                arguments[name] = tuple(value) if isinstance(value, list) else value
        if arguments.get("parts"):
            arguments["parts"] = tuple(map(cls.of, arguments["parts"]))
        return cls(**arguments, other=remaining)

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._list_stored_fields()}
        if self.parts:
            values["parts"] = [dict(member) for member in self.parts]
        stored = {
            name: value
            for name, value in values.items()
            if name in _REQUIRED_KEYS or value is not None
        }
        return stored | dict(self.other)

    @classmethod
    def _list_stored_fields(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.compare]

    @property
    def identity(self) -> tuple[Hashable, ...]:
        """The values that determine the output. Weights count by their digest, not their path."""
        identity = (self.sha256 or self.name, *self._output_options)
        if self.probe:
            return (*identity, self.probe)
        return (*identity, *(member.identity for member in self.parts or ()))

    @property
    def _output_options(self) -> tuple[tuple[int, ...], bool, bool]:
        """`layers`, `prepare` and `frames`, with None replaced by the default."""
        return self.layers or (), self.prepare is not False, bool(self.frames)

    def matches(self, other: "EncoderRecord") -> bool:
        """Test whether this encoder and `other` produce comparable embeddings.

        Args:
            other: The record to compare with.

        Returns:
            Whether the identities agree. The `probe` of a function is compared up to rounding,
            and `settings` are compared only if both records have them.
        """
        if self.settings and other.settings and self.settings != other.settings:
            return False
        has_same_options = self._output_options == other._output_options
        if self.parts and other.parts:
            return (
                has_same_options
                and len(self.parts) == len(other.parts)
                and all(map(EncoderRecord.matches, self.parts, other.parts))
            )
        if self.probe and other.probe:
            tolerance = _PROBE_RELATIVE_TOLERANCE * math.hypot(*self.probe)
            return math.dist(self.probe, other.probe) <= tolerance and has_same_options
        return self.identity == other.identity

    def __str__(self) -> str:
        details = []
        if self.sha256:
            details.append(f"weights {self.sha256[:8]}")
        if self.probe:
            details.append(f"output {self.probe[0]:.4g}")
        if self.layers:
            details.append(f"layers {self.layers}")
        if self.settings:
            details.append(self.settings)
        if self.prepare is False:
            details.append("unprepared audio")
        if self.frames:
            details.append("frames")
        return f"{self.name} ({', '.join(details)})" if details else f"{self.name}"
