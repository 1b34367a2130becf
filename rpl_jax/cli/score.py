"""The `rpl score` command."""

from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import (
    input_options,
    json_option,
    overwrite_option,
    p_target_option,
    settings_option,
)
from rpl_jax.cli.printing import echo_json

if TYPE_CHECKING:
    from rpl_jax.system.reader import InputOptions


@click.command("score")
@click.argument("clips")
@click.argument("trials")
@click.option(
    "--recipe",
    "recipe_name",
    default="cosine",
    show_default=True,
    help="Scoring recipe: cosine, as_norm, plda or whitening.",
)
@click.option(
    "--cohort",
    metavar="CLIPS",
    help="Clips of other speakers, which every recipe except cosine needs.",
)
@settings_option
@p_target_option
@click.option(
    "--scores",
    "scores_path",
    metavar="FILE",
    help="Write each trial's score, and a key file beside it.",
)
@json_option
@input_options(numbered=False)
@overwrite_option
def score_trials(
    clips: str,
    trials: str,
    recipe_name: str,
    cohort: str | None,
    settings: dict[str, object],
    p_target: float,
    scores_path: str | None,
    as_json: bool,
    overwrite: bool,
    **options: Unpack["InputOptions"],
) -> None:
    """Score a trial list and print its EER and minDCF.

    Each trial compares two clips, so no model is needed.
    """
    from rpl_jax.data.formats.trials import check_scores_output

    if scores_path:
        check_scores_output(scores_path, overwrite=overwrite)
    recipe = rpl_jax.recipes.Recipe.of(recipe_name).replace(**settings)
    trial_scores = rpl_jax.score_trials(clips, trials, recipe, cohort=cohort, **options)
    if scores_path:
        trial_scores.write(scores_path, overwrite=overwrite)
    trial_count = len(trial_scores.trials)
    eer = trial_scores.eer
    min_dcf = trial_scores.curve().min_dcf(p_target)
    if as_json:
        echo_json({"trials": trial_count, "eer": eer, "min_dcf": min_dcf})
    else:
        click.echo(f"{trial_count:,} trials: EER {eer:.2%}, minDCF {min_dcf:.4f}")
