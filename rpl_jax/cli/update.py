"""The commands that update a saved model, such as `add`, `remove`, `calibrate` and `refit`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import (
    audit_option,
    compute_options,
    false_accept_rate_option,
    format_flag,
    input_options,
    inputs_argument,
    model_argument,
    overwrite_option,
    select_explicit_options,
    settings_option,
)
from rpl_jax.cli.printing import echo_saved_model, echo_table, group_adapted_clip_ids, quote_speaker

if TYPE_CHECKING:
    from rpl_jax import Model
    from rpl_jax.core.placement import Placement, Precision
    from rpl_jax.system.reader import ReadOptions, ScoringOptions

_MAX_LISTED_CLIP_IDS = 2


def _load_and_save_model(update_model: Callable[..., "Model"]) -> Callable[..., None]:
    """Wrap `update_model` in a command function that loads MODEL and saves the updated model."""

    @model_argument
    @click.option(
        "-o",
        "--output",
        "output_path",
        metavar="NEW",
        help="Write the updated model to this directory, and leave MODEL unchanged.",
    )
    @overwrite_option
    @wraps(update_model)
    def run_command(
        model_path: str, output_path: str | None, overwrite: bool, **arguments: object
    ) -> None:
        from rpl_jax.system.storage.directory import RECORD_FILENAME, check_destination

        if not output_path:
            output_path = model_path
            overwrite = True
        # An in-place update holds the lock from load to save, so no concurrent update is lost.
        is_in_place = Path(output_path).resolve() == Path(model_path).resolve()
        needs_lock = is_in_place and Path(model_path, RECORD_FILENAME).is_file()
        with rpl_jax.model_lock(model_path) if needs_lock else nullcontext():
            model = rpl_jax.load(model_path)
            check_destination(output_path, overwrite=overwrite)
            model = update_model(model, **arguments)
            model.save(output_path, overwrite=overwrite)
        echo_saved_model(model, output_path)

    return run_command


@click.command("add")
@_load_and_save_model
@inputs_argument
@click.option("--name", "speaker", help="Speaker of all the clips, if they are not labelled.")
@audit_option
@input_options(choose_encoder=False, numbered=False)
def add_clips(
    model: "Model",
    inputs: tuple[str, ...],
    speaker: str | None,
    audit: bool | None,
    **options: Unpack["ScoringOptions"],
) -> "Model":
    """Add clips of new or enrolled speakers, and refit."""
    return model.add(inputs if speaker is None else {speaker: inputs}, audit=audit, **options)


@click.command("adapt")
@_load_and_save_model
@click.argument("inputs", metavar="INPUT...", nargs=-1)
@click.option(
    "--undo", is_flag=True, help="Instead of INPUT: remove every clip that adaptation has added."
)
@input_options(choose_encoder=False, numbered=False)
def adapt_model(
    model: "Model", inputs: tuple[str, ...], undo: bool, **options: Unpack["ReadOptions"]
) -> "Model":
    """Add the targets' speech from unlabelled audio, and refit.

    INPUT is unlabelled clips or recordings of any speakers.
    """
    if undo == bool(inputs):
        raise click.UsageError("pass either INPUT or --undo")
    if undo:
        unused_options = select_explicit_options(dict(options))
        if unused_options:
            raise click.UsageError(f"{format_flag(min(unused_options))} has no effect with --undo")
        return model.unadapted()
    model = model.adapt(inputs, **options)
    _echo_adapted_clips(model)
    return model


def _echo_adapted_clips(model: "Model") -> None:
    """Print the number of adapted clips of each speaker in `model`, and the first few ids."""
    ids_by_speaker = group_adapted_clip_ids(model)
    rows = [("speaker", "clips", "adapted clip ids")]
    for speaker in model.speakers:
        clip_ids = ids_by_speaker.get(speaker, [])
        preview = ", ".join(clip_ids[:_MAX_LISTED_CLIP_IDS])
        if len(clip_ids) > _MAX_LISTED_CLIP_IDS:
            preview += ", ..."
        rows.append((quote_speaker(speaker), str(len(clip_ids)), preview))
    echo_table(rows)


@click.command("remove")
@_load_and_save_model
@click.argument("speakers", metavar="SPEAKER...", nargs=-1, required=True)
def remove_speakers(model: "Model", speakers: tuple[str, ...]) -> "Model":
    """Remove speakers and their stored embeddings, and refit.

    Each SPEAKER is a target or a negative.
    """
    return model.remove(*speakers)


@click.command("calibrate")
@_load_and_save_model
@inputs_argument
@false_accept_rate_option
@input_options(choose_encoder=False)
def calibrate_model(
    model: "Model",
    inputs: tuple[str, ...],
    false_accept_rate: float | None,
    **options: Unpack["ScoringOptions"],
) -> "Model":
    """Correct the threshold and fit the probability model.

    INPUT is labelled clips that include unknown speakers.
    """
    return model.calibrate(inputs, false_accept_rate=false_accept_rate, **options)


@click.command("distill")
@_load_and_save_model
@settings_option
def distill_model(model: "Model", settings: dict[str, object]) -> "Model":
    """Replace the ensemble with one adapter that reproduces its scores.

    --set overrides the fields of the distilled recipe.
    """
    return model.distill(**settings)


@click.command("refit")
@_load_and_save_model
@click.option(
    "--recipe", "recipe_name", metavar="NAME", help="Recipe to fit.  [default: the model's]"
)
@settings_option
@click.option(
    "--seeds", "seed_count", type=int, help="Number of candidates to train.  [default: the model's]"
)
@false_accept_rate_option
@compute_options
def refit_model(
    model: "Model",
    recipe_name: str | None,
    settings: dict[str, object],
    seed_count: int | None,
    false_accept_rate: float | None,
    precision: "Precision | None",
    placement: "Placement | None",
) -> "Model":
    """Refit a model from its stored embeddings."""
    return model.refit(
        recipe=rpl_jax.recipes.Recipe.of(recipe_name or model.recipe).replace(**settings),
        seeds=seed_count,
        false_accept_rate=false_accept_rate,
        precision=precision,
        placement=placement,
    )
