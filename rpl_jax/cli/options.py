"""The click options and arguments that several commands share."""

import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import click

if TYPE_CHECKING:
    from rpl_jax.core.placement import Placement

_MAX_LAYER_INDEX = 999


class Decorator(Protocol):
    """A decorator that adds click parameters to a function and returns the same function."""

    def __call__[Function: Callable[..., object]](self, function: Function, /) -> Function: ...


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return a decorator that is equivalent to `decorators` stacked in the same order."""

    def apply_decorators[Function: Callable[..., object]](function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def format_flag(parameter_name: str) -> str:
    """Return the flag of `parameter_name`, such as `--skip-bad` for `skip_bad`."""
    return f"--{parameter_name.replace('_', '-')}"


def select_explicit_options[Value](options: dict[str, Value]) -> dict[str, Value]:
    """Return the `options` of the running command that the user passed explicitly."""
    context = click.get_current_context()
    return {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
    }


def parse_layers(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> list[int] | None:
    """Parse `text`, a comma-separated list of layer indices and inclusive ranges."""
    if text is None:
        return None
    message = f"{text!r} is not a list of layers such as 3, 2,4 or 0-6"
    layers: list[int] = []
    for range_text in text.split(","):
        try:
            bounds = [int(bound) for bound in range_text.split("-", 1)]
        except ValueError:
            raise click.BadParameter(message) from None
        if not bounds[0] <= bounds[-1] <= _MAX_LAYER_INDEX:
            raise click.BadParameter(message)
        layers.extend(range(bounds[0], bounds[-1] + 1))
    return layers


def _parse_placement(
    context: click.Context, parameter: click.Parameter, assignments: Sequence[str]
) -> "Placement | None":
    """Parse FIELD=VALUE `assignments` into a `Placement`, or None if there are none."""
    from rpl_jax.core.placement import Placement

    if not assignments:
        return None
    counts: dict[str, int] = {}
    device_indices = None
    for assignment in assignments:
        if not re.fullmatch(r"(width|lanes)=\d+|devices=\d+(,\d+)*", assignment):
            raise click.BadParameter(
                f"{assignment!r} is not like devices=0,1 or width=8 or lanes=2"
            )
        field, _, text = assignment.partition("=")
        if field == "devices":
            device_indices = [int(index) for index in text.split(",")]
        else:
            counts[field] = int(text)
    return Placement(width=counts.get("width"), devices=device_indices, lanes=counts.get("lanes"))


def _split_assignment(assignment: str, parameter: click.Parameter) -> tuple[str, str]:
    """Split a FIELD=VALUE `assignment` into the field and the text of its value."""
    field, _, text = assignment.partition("=")
    if not text:
        raise click.BadParameter(f"{assignment!r} is not of the form {parameter.metavar}")
    return field, text


def _parse_settings(
    context: click.Context, parameter: click.Parameter, assignments: Sequence[str]
) -> dict[str, object]:
    """Parse FIELD=VALUE `assignments`. A value that is not valid JSON is a string."""
    settings: dict[str, object] = {}
    for assignment in assignments:
        field, text = _split_assignment(assignment, parameter)
        try:
            settings[field] = json.loads(text)
        except ValueError:
            settings[field] = text
    return settings


def _parse_grid(
    context: click.Context, parameter: click.Parameter, assignments: Sequence[str]
) -> dict[str, list[object]]:
    """Parse FIELD=A,B `assignments`. Values that are not all valid JSON are strings."""
    grid: dict[str, list[object]] = {}
    for assignment in assignments:
        field, text = _split_assignment(assignment, parameter)
        try:
            values = json.loads(f"[{text}]")
        except ValueError:
            values = [value.strip() for value in text.split(",")]
        grid.setdefault(field, []).extend(values)
    return grid


# Each key is the name of the command's parameter, and of the matching option of `as_table`.
_ENCODER_OPTIONS: dict[str, Decorator] = {
    "encoder": click.option(
        "--encoder",
        metavar="NAME",
        help="Encoder for audio: campplus (the default), eres2netv2, mockingjay, logmel, the "
        "Hugging Face id of a wav2vec 2.0, HuBERT or WavLM model, an .onnx file, or two joined as "
        "A+B. The default for frame features is WavLM Base+.",
    ),
    "layers": click.option(
        "--layers",
        metavar="LIST",
        callback=parse_layers,
        help="Indices of the encoder's hidden states, such as 3, 2,4 or 0-6.",
    ),
    "prepare": click.option(
        "--prepare/--no-prepare",
        default=None,
        help="Normalize the audio level and shorten long silences.  [default: on]",
    ),
}
COMPUTE_OPTIONS: dict[str, Decorator] = {
    "precision": click.option(
        "--precision",
        type=click.Choice(["float32", "tf32", "bfloat16"]),
        help="Precision of matrix products in the encoder and in training.  [default: float32, "
        "or the model's precision for training]",
    ),
    "placement": click.option(
        "--placement",
        multiple=True,
        metavar="FIELD=VALUE",
        callback=_parse_placement,
        help="Devices and concurrency: devices=0,1, width=8 (seeds or rows per device in a "
        "batch) or lanes=2 (worker threads). Repeatable.",
    ),
}
INPUT_OPTIONS: dict[str, Decorator] = {
    **_ENCODER_OPTIONS,
    "weights": click.option(
        "--weights",
        metavar="PATH",
        help="Path of the encoder's checkpoint, if it is local or has moved.",
    ),
    "channel": click.option(
        "--channel",
        metavar="CHANNEL",
        help="Read only this audio channel: left, right, A, B or a zero-based index.",
    ),
    "cache": click.option(
        "--cache/--no-cache", default=None, help="Use the feature cache.  [default: on]"
    ),
    "skip_bad": click.option(
        "--skip-bad", is_flag=True, help="Skip unusable audio, with a warning that names it."
    ),
    **COMPUTE_OPTIONS,
}
_target_count_option = click.option(
    "--targets",
    "target_count",
    type=click.IntRange(min=1),
    metavar="N",
    help="For splits with numbered speakers: speakers 0 to N-1 are the targets.",
)


def input_options(*, choose_encoder: bool = True, numbered: bool = True) -> Decorator:
    """Return a decorator that adds the input options of `rpl` to a click command.

    The command receives them as keyword arguments that it can pass to `as_table`.

    Args:
        choose_encoder: Whether to add `--encoder`, `--layers` and `--prepare`. Pass False if a
            model determines the encoder.
        numbered: Whether to add `--targets`. Pass False if the command ignores speaker labels.

    Returns:
        A decorator for the command's function.
    """
    decorators = [
        option
        for name, option in INPUT_OPTIONS.items()
        if choose_encoder or name not in _ENCODER_OPTIONS
    ]
    if numbered:
        decorators.append(_target_count_option)
    return combine_decorators(*decorators)


compute_options = combine_decorators(*COMPUTE_OPTIONS.values())
grid_option = click.option(
    "--vary",
    "grid",
    multiple=True,
    metavar="FIELD=A,B",
    callback=_parse_grid,
    help="Sweep over these values of a recipe field, shots, negative_speakers, seeds or layers, "
    "such as layers=3,6,1-4. Repeatable.",
)
settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="FIELD=VALUE",
    callback=_parse_settings,
    help="Override a field of the recipe, such as anchors=20 or loss=softmax. Repeatable; "
    "`rpl recipes` lists the fields.",
)
false_accept_rate_option = click.option(
    "--false-accept-rate",
    type=float,
    metavar="FRACTION",
    help="Fraction of unknown speakers' clips that the threshold may accept.  "
    "[default: 0.01, or the model's rate]",
)
audit_option = click.option(
    "--audit/--no-audit",
    default=None,
    help="Exclude clips that contain no speech, are duplicates or belong to another speaker, and "
    "detect a speaker with two names. --no-audit keeps every clip.  "
    "[default: on for the robust recipe]",
)
negatives_option = click.option(
    "--negatives", metavar="NEG", help="Clips of speakers who are neither enrolled nor tested."
)
validation_option = click.option(
    "--validation",
    metavar="CLIPS",
    help="Validation clips, for --set keep_best=true or for a selection that needs them.",
)
model_argument = click.argument("model_path", metavar="MODEL")
inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace the output if it exists."
)
report_option = click.option(
    "--report", "report_path", metavar="FILE.html", help="Write an HTML report with plots."
)
p_target_option = click.option(
    "--p-target", default=0.1, show_default=True, help="Target prior of the detection costs."
)
