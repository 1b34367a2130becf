"""The `rpl enroll` command."""

from importlib import import_module
from typing import Any

import click

import rpl_jax
from rpl_jax.cli.options import (
    audit_option,
    false_accept_rate_option,
    input_options,
    negatives_option,
    overwrite_option,
    settings_option,
    validation_option,
)
from rpl_jax.cli.printing import echo_saved_model


@click.command("enroll")
@click.argument("targets")
@click.option(
    "-o", "--output", "model_path", required=True, metavar="MODEL", help="Output model directory."
)
@negatives_option
@click.option(
    "--recipe",
    "recipe_name",
    metavar="NAME",
    help="Recipe to fit: robust (the default), paper, cosine or transformer.",
)
@settings_option
@click.option("--seeds", default=30, show_default=True, help="Number of candidates to train.")
@click.option("--base-seed", default=0, show_default=True, help="Seed of the first candidate.")
@false_accept_rate_option
@click.option(
    "--augment/--no-augment",
    default=None,
    help="Also fit to two augmented copies of each target clip, which takes longer.  "
    "[default: on for audio with the robust recipe]",
)
@audit_option
@validation_option
@click.option(
    "--save",
    "folder",
    metavar="DIRECTORY",
    help="Save training checkpoints in this directory, and resume from it.",
)
@input_options()
@overwrite_option
def enroll_speakers(
    targets: str,
    model_path: str,
    recipe_name: str | None,
    settings: dict[str, object],
    overwrite: bool,
    **options: Any,
) -> None:
    """Fit a model to labelled audio or embeddings.

    TARGETS and NEG are each a directory with a subdirectory per speaker, a manifest, a Kaldi
    listing or an .npz table.
    """
    from rpl_jax.core.background import overlap_with_compilation
    from rpl_jax.system.storage.directory import check_destination

    check_destination(model_path, overwrite=overwrite)
    recipe = rpl_jax.recipes.Recipe.of(recipe_name or rpl_jax.recipes.DEFAULT_RECIPE)
    # Click passes None for an omitted option, which must not override the library's default.
    options = {name: value for name, value in options.items() if value is not None}
    with overlap_with_compilation(lambda: import_module("orbax.checkpoint")):
        model = rpl_jax.enroll(targets, recipe=recipe.replace(**settings), **options)
    model.save(model_path, overwrite=overwrite)
    echo_saved_model(model, model_path)
