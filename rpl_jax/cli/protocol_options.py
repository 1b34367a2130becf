"""The click options that define the splits of an experiment."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

import rpl_jax
from rpl_jax.cli.options import (
    COMPUTE_OPTIONS,
    INPUT_OPTIONS,
    Decorator,
    combine_decorators,
    format_flag,
    select_explicit_options,
)

ReadSplits = Callable[..., "list[rpl_jax.Split]"]

_count_option = partial(click.option, type=int, metavar="N")
_fraction_option = partial(click.option, type=float, metavar="FRACTION")
_condition_option = partial(click.option, multiple=True, metavar="CONDITION")

# Each key is the name of the command's parameter, and of the matching option of `as_splits`.
PROTOCOL_OPTIONS: dict[str, Decorator] = {
    "negatives": click.option(
        "--negatives",
        metavar="NEG",
        help="Negatives from another source. All of them are used unless a limit is set.",
    ),
    "splits": _count_option(
        "--splits", help="Number of splits.  [default: 10, or all that DATA contains]"
    ),
    "targets": _count_option("--targets", help="Number of speakers to enrol.  [default: 5]"),
    "shots": _count_option("--shots", help="Enrolment clips per target.  [default: 6]"),
    "negative_speakers": _count_option(
        "--negative-speakers",
        help="Number of negative speakers.  [default: half of the other speakers, up to 50]",
    ),
    "negative_clips": _count_option(
        "--negative-clips", help="Maximum number of clips per negative speaker.  [default: 6]"
    ),
    "test_clips": _count_option(
        "--test-clips", help="Maximum number of test clips per speaker.  [default: all]"
    ),
    "seed": _count_option(
        "--seed", help="Random seed of the splits, crops and degradations.  [default: 0]"
    ),
    "validation": _fraction_option(
        "--validation", help="Fraction of the test set to use for validation."
    ),
    "enrol_on": _condition_option(
        "--enrol-on",
        help="Session or clip id to enrol from, such as neutral or '*near*'. Repeatable.",
    ),
    "test_on": _condition_option(
        "--test-on",
        help="Session or clip id to test on. Repeatable.  [default: all that are not used for "
        "enrolment]",
    ),
    "by_session": click.option(
        "--by-session/--no-by-session",
        default=True,
        help="Test a target only on sessions that were not used to enrol it.  [default: on]",
    ),
    "crop": click.option(
        "--crop", type=float, metavar="SECONDS", help="Crop each clip to this duration of speech."
    ),
    "degrade": click.option(
        "--degrade",
        metavar="KIND",
        help="Degrade the test clips with reverb, noise, band, style, shout or telephone, or with "
        "a chain such as reverb+noise.",
    ),
    "degrade_test": _fraction_option(
        "--degrade-test", help="Fraction of the test clips to degrade.  [default: 1]"
    ),
    "degrade_negatives": _fraction_option(
        "--degrade-negatives", help="Fraction of the negative clips to degrade.  [default: 0]"
    ),
    **{name: option for name, option in INPUT_OPTIONS.items() if name not in COMPUTE_OPTIONS},
}
_SPLIT_PARAMETERS: dict[str, Decorator] = {
    "data": click.argument("data", required=False),
    "published": click.option(
        "--published",
        nargs=2,
        multiple=True,
        metavar="TRAIN TEST",
        help="A split in the layout that the SpeakerRPL authors publish, instead of DATA. "
        "Repeatable.",
    ),
    **PROTOCOL_OPTIONS,
}


def splits_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the DATA argument and the protocol options of `rpl compare` to a click command.

    Args:
        function: The command's function. Instead of those parameters, it receives a first
            argument `read_splits`, which takes any further options of `as_splits` and returns
            the splits.

    Returns:
        A function to decorate with `click.command`.
    """

    @combine_decorators(*_SPLIT_PARAMETERS.values())
    @wraps(function)
    def run_command(**arguments: Any) -> None:
        options = select_explicit_options({name: arguments.pop(name) for name in _SPLIT_PARAMETERS})
        data = options.pop("data", None)
        published = options.pop("published", None)
        if (data is None) == (published is None):
            raise click.UsageError("pass either DATA or --published TRAIN TEST")
        if published:
            unused_names = options.keys() - INPUT_OPTIONS.keys() - {"targets"}
            if unused_names:
                raise click.UsageError(
                    f"{format_flag(min(unused_names))} needs DATA to draw splits from, and has "
                    "no effect with --published"
                )
            function(partial(rpl_jax.published_splits, published, **options), **arguments)
        else:
            function(partial(rpl_jax.as_splits, data, **options), **arguments)

    return run_command
