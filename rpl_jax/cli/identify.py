"""The `rpl identify` and `rpl verify` commands."""

from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import (
    input_options,
    inputs_argument,
    json_option,
    model_argument,
    overwrite_option,
)
from rpl_jax.cli.printing import echo_json_list, echo_table, format_threshold, quote_speaker
from rpl_jax.core.writing import check_output

if TYPE_CHECKING:
    from rpl_jax import Decision, Verification
    from rpl_jax.system.reader import ScoringOptions

CLAIM_REJECTED_STATUS = 3

_one_voice_option = click.option(
    "--one-voice", is_flag=True, help="Do not check long clips for multiple speakers."
)


@click.command("identify")
@model_argument
@inputs_argument
@click.option(
    "--top",
    type=click.IntRange(min=1),
    default=3,
    help="Number of top-scoring speakers to list.  [default: 3]",
)
@click.option("--threshold", type=float, help="Override the model's threshold.")
@click.option(
    "--scores",
    "scores_path",
    metavar="OUT.npz",
    help="Also write every score and decision to this file.",
)
@_one_voice_option
@json_option
@input_options(choose_encoder=False, numbered=False)
@overwrite_option
def identify_clips(
    model_path: str,
    inputs: tuple[str, ...],
    top: int,
    threshold: float | None,
    scores_path: str | None,
    one_voice: bool,
    as_json: bool,
    overwrite: bool,
    **options: Unpack["ScoringOptions"],
) -> None:
    """Identify each clip's speaker, or reject it as unknown."""
    if scores_path:
        check_output(scores_path, overwrite=overwrite)
    model = rpl_jax.load(model_path)
    decisions = model.identify(inputs, top=top, threshold=threshold, one_voice=one_voice, **options)
    if scores_path:
        decisions.save(scores_path, overwrite=overwrite)
    if as_json:
        echo_json_list(_convert_decision_to_json(decision) for decision in decisions)
        return
    threshold_text = format_threshold(model.replace(threshold=decisions.threshold))
    header = ["clip", "decision", f"top scores ({threshold_text})"]
    if model.confidence:
        header.append("probability")
    echo_table([header, *(_format_decision_row(decision) for decision in decisions)])


@click.command("verify")
@model_argument
@click.argument("speaker")
@inputs_argument
@_one_voice_option
@json_option
@input_options(choose_encoder=False, numbered=False)
def verify_speaker(
    model_path: str,
    speaker: str,
    inputs: tuple[str, ...],
    one_voice: bool,
    as_json: bool,
    **options: Unpack["ScoringOptions"],
) -> None:
    """Verify that clips belong to the claimed SPEAKER.

    The exit status is 0 if every clip is accepted, and 3 if any is rejected.
    """
    model = rpl_jax.load(model_path)
    verifications = model.verify(inputs, speaker, one_voice=one_voice, **options)
    if as_json:
        echo_json_list(verification._asdict() for verification in verifications)
    else:
        echo_table(_format_verification_row(verification) for verification in verifications)
    if not all(verification.accepted for verification in verifications):
        raise SystemExit(CLAIM_REJECTED_STATUS)


def _convert_decision_to_json(decision: "Decision") -> dict[str, object]:
    top_scores = [{"speaker": speaker, "score": score} for speaker, score in decision.top]
    return decision._asdict() | {"top": top_scores}


def _format_decision_row(decision: "Decision") -> list[str]:
    if decision.speaker is None:
        verdict = _format_rejection(decision.reason)
    else:
        verdict = quote_speaker(decision.speaker)
    top_scores = [f"{quote_speaker(speaker)} {score:.3f}" for speaker, score in decision.top]
    row = [decision.id, verdict, ", ".join(top_scores)]
    if decision.probability is not None:
        row.append(_format_probability(decision.probability))
    return row


def _format_verification_row(verification: "Verification") -> list[str]:
    verdict = "accepted" if verification.accepted else _format_rejection(verification.reason)
    probability = verification.probability
    probability_text = "" if probability is None else _format_probability(probability)
    return [verification.id, verdict, f"{verification.score:.3f}", probability_text]


def _format_probability(probability: float) -> str:
    """Format `probability` as a percentage, clamped so that it never reads as 0% or 100%."""
    return f"{min(max(probability, 0.001), 0.999):.1%}"


def _format_rejection(reason: str | None) -> str:
    return "rejected" if reason == "unknown voice" else f"rejected: {reason}"
