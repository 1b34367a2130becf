"""Types of the keyword arguments that `rpl_jax.input_options` passes to a script's command."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from rpl_jax import Placement

Precision = Literal["float32", "tf32", "bfloat16"]


class ReadOptions(TypedDict, total=False):
    """The input flags that apply once a model has fixed the encoder."""

    weights: str | None
    channel: int | None
    cache: bool | None
    skip_bad: bool
    precision: Precision | None
    placement: Placement | None


class InputOptions(ReadOptions, total=False):
    """All input flags, including those that select the encoder."""

    encoder: str | None
    layers: Sequence[int] | None
    prepare: bool | None
