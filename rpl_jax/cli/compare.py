"""The `rpl compare` command."""

from typing import TYPE_CHECKING

import click

import rpl_jax
from rpl_jax.cli.options import (
    compute_options,
    grid_option,
    json_option,
    overwrite_option,
    p_target_option,
    parse_layers,
    report_option,
    settings_option,
)
from rpl_jax.cli.printing import echo_json
from rpl_jax.cli.protocol_options import ReadSplits, splits_options
from rpl_jax.core.writing import check_output
from rpl_jax.encoders.hidden_states import prefetch_layers

if TYPE_CHECKING:
    from rpl_jax.core.placement import Placement, Precision


@click.command("compare")
@click.option(
    "--recipe",
    "recipe_names",
    multiple=True,
    metavar="NAME",
    help="Recipe to compare with cosine scoring. Repeatable.  [default: the default recipe]",
)
@settings_option
@grid_option
@click.option(
    "--seeds",
    "seed_count",
    type=int,
    help="Number of candidates to train on each split.  [default: 30]",
)
@p_target_option
@click.option(
    "--save",
    "sweep_directory",
    metavar="DIRECTORY",
    help="Save completed results in this directory, and resume from it.",
)
@click.option(
    "--csv", "csv_path", metavar="FILE.csv", help="Write a table with a row per split and seed."
)
@report_option
@json_option
@overwrite_option
@compute_options
@splits_options
def compare_recipes(
    read_splits: ReadSplits,
    recipe_names: tuple[str, ...],
    settings: dict[str, object],
    grid: dict[str, list[object]],
    seed_count: int | None,
    p_target: float,
    sweep_directory: str | None,
    csv_path: str | None,
    report_path: str | None,
    as_json: bool,
    overwrite: bool,
    precision: "Precision | None",
    placement: "Placement | None",
) -> None:
    """Compare recipes with cosine scoring on splits of a corpus.

    DATA is labelled audio or embeddings in any form that `enroll` accepts, or a corpus that
    `prepare` accepts. A task written by `prepare` contains its splits, and so does `demo`, the
    task that is bundled with the package.
    """
    from rpl_jax.research.variants import build_variants, expand_grid, list_layer_sets

    for output_path in (csv_path, report_path):
        if output_path:
            check_output(output_path, overwrite=overwrite)
    recipe_names = recipe_names or (rpl_jax.recipes.DEFAULT_RECIPE,)
    recipes = [rpl_jax.recipes.Recipe.of(name) for name in recipe_names]
    conflicting_fields = settings.keys() & grid.keys()
    if conflicting_fields:
        field = min(conflicting_fields)
        raise click.UsageError(f"--set {field} has no effect together with --vary {field}")
    grid = {field: [value] for field, value in settings.items()} | grid
    context = click.get_current_context()
    for name, value in ("seeds", seed_count), ("layers", context.params["layers"]):
        if value is not None and name in grid:
            raise click.UsageError(f"--{name} has no effect together with --vary or --set {name}")
    if "layers" in grid:
        grid["layers"] = [_expand_layer_range(value, context) for value in grid["layers"]]
    variants = build_variants(recipes, expand_grid(grid))
    precision = precision or "float32"
    with prefetch_layers(list_layer_sets(variants)):
        splits = read_splits(
            frames=any(recipe.needs_frames for recipe in recipes),
            is_for_training=True,
            precision=precision,
            placement=placement,
        )
    results = rpl_jax.sweep(
        splits,
        recipes,
        grid,
        seeds=seed_count,
        p_target=p_target,
        folder=sweep_directory,
        precision=precision,
        placement=placement,
    )
    try:
        if as_json:
            echo_json(results.summary())
        else:
            click.echo(results)
    finally:  # Write the files even if stdout is a closed pipe.
        if csv_path:
            results.write_csv(csv_path, overwrite=overwrite)
        if report_path:
            results.write_report(report_path, overwrite=overwrite)


def _expand_layer_range(value: object, context: click.Context) -> object:
    """Convert a `value` of the setting `layers` that is text, such as `1-4`, as `--layers` does."""
    if not isinstance(value, str):
        return value
    layers = parse_layers(context, click.Option(["--vary"]), value) or []
    return layers[0] if len(layers) == 1 else layers
