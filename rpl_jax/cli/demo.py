"""The `rpl demo` command."""

import time
from statistics import fmean
from typing import TYPE_CHECKING

import click

import rpl_jax
from rpl_jax.cli.options import overwrite_option, report_option
from rpl_jax.cli.printing import echo_table, quote_speaker
from rpl_jax.core.writing import check_output

if TYPE_CHECKING:
    from rpl_jax import Model, Split, Table

_DATA_DESCRIPTION = """\
Real voices: CAM++ embeddings of 2 s clips from LibriSpeech dev-other, by Panayotov, Chen, Povey and
Khudanpur (CC BY 4.0). Half of the test clips and of the negatives went through a telephone codec.
"""
_NEXT_STEPS = """
This is one split. `rpl compare demo` gives the means of ten, and `rpl_jax.demo_splits()` the data.
For your own audio, with a directory of clips for each speaker:

  rpl enroll speakers/ --negatives others/ -o model
  rpl identify model clip.wav"""
_METRIC_NAMES = ("eer", "open_set_error", "accuracy")
_EXAMPLE_SPEAKER_COUNT = 3


@click.command("demo")
@report_option
@overwrite_option
def run_demo(report_path: str | None, overwrite: bool) -> None:
    """Enrol, identify and compare recipes on bundled data.

    The data is embeddings of real speech. No input files or network access are needed.
    """
    if report_path:
        check_output(report_path, overwrite=overwrite)
    split = rpl_jax.demo_splits()[0]
    click.echo(_DATA_DESCRIPTION + _describe_split(split))
    rows = [["method", "EER", "open-set error", "accuracy", "time to fit"]]
    outcomes = {}
    for recipe_name in ("cosine", "paper", rpl_jax.recipes.DEFAULT_RECIPE):
        start_time = time.perf_counter()
        model = rpl_jax.enroll(split.targets, split.negatives, recipe=recipe_name)
        fit_seconds = time.perf_counter() - start_time
        rows += _build_stage_rows(model, split.test, fit_seconds)
        if report_path:
            outcomes[recipe_name] = rpl_jax.measure(model, split.test, candidates=True)
    _echo_example_decisions(model, split.test)
    echo_table(rows)
    if report_path:
        rpl_jax.write_report(report_path, outcomes, caption=_DATA_DESCRIPTION, overwrite=overwrite)
    click.echo(_NEXT_STEPS)


def _describe_split(split: "Split") -> str:
    """Describe the speaker and clip counts of `split`."""
    assert split.negatives is not None
    target_speakers = set(split.targets.require_speakers())
    negative_speakers = set(split.negatives.require_speakers())
    unknown_speakers = set(split.test.require_speakers()) - target_speakers
    return (
        f"Enrolling {len(target_speakers)} targets from {len(split.targets)} clean clips, with "
        f"{len(negative_speakers)} negatives. Testing {len(split.test)} clips, of the targets in\n"
        f"other chapters and of {len(unknown_speakers)} unknown voices.\n"
    )


def _build_stage_rows(model: "Model", test: "Table", fit_seconds: float) -> list[list[str]]:
    """Return a table row of mean metrics on `test` for each stage of `model`."""
    recipe_name = model.recipe.name
    labels = model.enrolment.columns_of(test)
    scores_by_stage = model.candidates.stages(model.candidate_scores(test))
    rows: list[list[str]] = []
    for stage, score_matrices in scores_by_stage.items():
        evaluations = [rpl_jax.metrics.evaluate(scores, labels) for scores in score_matrices]
        means = [fmean(metrics[name] for metrics in evaluations) for name in _METRIC_NAMES]
        method = recipe_name if recipe_name == "cosine" else f"{recipe_name}, {stage}"
        fit_time = "" if rows else f"{fit_seconds:.1f} s"
        rows.append([method, *(f"{mean:.2%}" for mean in means), fit_time])
    return rows


def _echo_example_decisions(model: "Model", test: "Table") -> None:
    """Print the decisions, correct or not, for the first clip of a few speakers of each kind."""
    clip_speakers = test.require_speakers().tolist()
    unknown_speakers = [
        speaker for speaker in dict.fromkeys(clip_speakers) if speaker not in model.speakers
    ]
    example_speakers = [
        *model.speakers[:_EXAMPLE_SPEAKER_COUNT],
        *unknown_speakers[:_EXAMPLE_SPEAKER_COUNT],
    ]
    first_clip_indices = [clip_speakers.index(speaker) for speaker in example_speakers]
    decisions = model.identify(test[first_clip_indices])
    rows = [("clip", "true speaker", f"{model.recipe.name} decision", "score")]
    for speaker, decision in zip(example_speakers, decisions, strict=True):
        truth = quote_speaker(speaker) if speaker in model.speakers else "not enrolled"
        prediction = quote_speaker(decision.speaker) if decision.speaker else "rejected"
        rows.append((decision.id, truth, prediction, f"{decision.score:.3f}"))
    echo_table(rows)
    click.echo()
