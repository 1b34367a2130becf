"""The `rpl evaluate` command."""

from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import (
    input_options,
    json_option,
    model_argument,
    overwrite_option,
    p_target_option,
    report_option,
)
from rpl_jax.cli.printing import echo_json, echo_table, get_json_threshold
from rpl_jax.core.writing import check_output

if TYPE_CHECKING:
    from rpl_jax.system.reader import ScoringOptions


@click.command("evaluate")
@model_argument
@click.argument("test_path", metavar="TEST")
@p_target_option
@click.option(
    "--trials",
    "trials_path",
    metavar="LIST",
    help="Evaluate only the trials in this list, in VoxCeleb, Kaldi or NIST format.",
)
@click.option(
    "--scores",
    "scores_path",
    metavar="FILE",
    help="Write each trial's score, and a key file beside it, in NIST format for .tsv and in "
    "Kaldi format otherwise.",
)
@report_option
@json_option
@input_options(choose_encoder=False)
@overwrite_option
def evaluate_model(
    model_path: str,
    test_path: str,
    p_target: float,
    trials_path: str | None,
    scores_path: str | None,
    report_path: str | None,
    as_json: bool,
    overwrite: bool,
    **options: Unpack["ScoringOptions"],
) -> None:
    """Evaluate a model and cosine scoring on labelled clips.

    A speaker in TEST who is not enrolled counts as unknown. False accepts and misses are measured
    at the stored threshold. Cllr and actual DCF are measured after calibration, which is fitted
    for each trial on the clips of other test speakers.
    """
    from rpl_jax.data.formats.trials import check_scores_output
    from rpl_jax.evaluation.outcome import build_metrics_table

    if report_path:
        check_output(report_path, overwrite=overwrite)
    if scores_path:
        check_scores_output(scores_path, overwrite=overwrite)
    trials = rpl_jax.read_trials(trials_path) if trials_path else None
    model = rpl_jax.load(model_path)
    clips = model.read(test_path, **options)

    outcomes = {"cosine": rpl_jax.measure(model.cosine_baseline(), clips, trials=trials)}
    cosine_metrics = outcomes["cosine"].figures(p_target=p_target)
    if not report_path:
        del outcomes["cosine"]  # Its scores can account for most of the memory in use.
    model_outcome = rpl_jax.measure(model, clips, trials=trials, candidates=bool(report_path))
    model_metrics = model_outcome.figures(p_target=p_target)
    table = build_metrics_table({"model": model_metrics, "cosine": cosine_metrics})

    enrolment_clip_count = int(model.candidates.enrolment.holds(clips).sum())
    caveat = ""
    if enrolment_clip_count:
        caveat = f"Not a fair test: {enrolment_clip_count:,} of the clips were used for enrolment."
    try:
        if as_json:
            echo_json(
                {
                    **model_metrics,
                    "threshold": get_json_threshold(model),
                    "enrolment_clips": enrolment_clip_count,
                    "cosine": dict(cosine_metrics),
                }
            )
        else:
            echo_table(table)
            if caveat:
                click.echo(caveat)
    finally:  # Write the files even if stdout is a closed pipe.
        if scores_path:
            model_outcome.write_scores(scores_path, overwrite=overwrite)
        if report_path:
            caption = (
                f"{model_path} ({model.recipe.name} recipe, {len(model.speakers)} speakers) on "
                f"{len(clips):,} clips of {test_path}. Detection costs have a target prior of "
                f"{p_target}. {caveat}"
            )
            rpl_jax.write_report(
                report_path,
                {"model": model_outcome, **outcomes},
                table=table,
                caption=caption.strip(),
                overwrite=overwrite,
            )
