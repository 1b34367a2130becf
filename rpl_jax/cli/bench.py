"""The `rpl bench` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import (
    input_options,
    json_option,
    negatives_option,
    overwrite_option,
    settings_option,
    validation_option,
)
from rpl_jax.cli.printing import check_plot_output, echo_json, save_plot

if TYPE_CHECKING:
    from rpl_jax.system.reader import InputOptions


def _parse_seed_counts(
    context: click.Context, parameter: click.Parameter, texts: Sequence[str]
) -> list[int]:
    """Parse the comma-separated integers in each of `texts` into one list."""
    return [click.INT(count, parameter, context) for text in texts for count in text.split(",")]


@click.command("bench")
@click.argument("targets", required=False)
@negatives_option
@validation_option
@click.option(
    "--recipe", "recipe_name", metavar="NAME", help="Recipe to time.  [default: the default recipe]"
)
@settings_option
@click.option(
    "--seeds",
    "seed_counts",
    multiple=True,
    default=["30"],
    metavar="N,N",
    callback=_parse_seed_counts,
    help="Ensemble sizes to time, such as 1,10,100.  [default: 30]",
)
@click.option(
    "--plot",
    "plot_path",
    metavar="FILE",
    help="Plot seeds per second against ensemble size, as .png, .svg or .pdf.",
)
@json_option
@input_options(numbered=False)
@overwrite_option
def benchmark_recipe(
    targets: str | None,
    negatives: str | None,
    validation: str | None,
    recipe_name: str | None,
    settings: dict[str, object],
    seed_counts: list[int],
    plot_path: str | None,
    as_json: bool,
    overwrite: bool,
    **options: Unpack["InputOptions"],
) -> None:
    """Measure a recipe's training time on this machine.

    TARGETS takes the same forms as in `enroll`. If it is omitted, simulated data is used.
    """
    if plot_path:
        check_plot_output(plot_path, overwrite=overwrite)
    import jax

    recipe = rpl_jax.recipes.Recipe.of(recipe_name or rpl_jax.recipes.DEFAULT_RECIPE)
    recipe = recipe.replace(**settings)
    # Compilation time is one of the measurements, so the cache must not hide it.
    was_cache_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        benchmark = rpl_jax.benchmark(
            recipe, targets, negatives, seeds=seed_counts, validation=validation, **options
        )
    finally:
        jax.config.update("jax_enable_compilation_cache", was_cache_enabled)
    try:
        if as_json:
            echo_json(benchmark.to_dict())
        else:
            click.echo(benchmark)
    finally:  # Write the plot even if stdout is a closed pipe.
        if plot_path:
            save_plot(benchmark.plot(), plot_path, overwrite=overwrite)
