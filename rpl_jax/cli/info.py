"""The `rpl info` command."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

import rpl_jax
from rpl_jax.cli.options import json_option, model_argument
from rpl_jax.cli.printing import (
    echo_json,
    echo_table,
    format_rate_interval,
    format_threshold,
    get_json_threshold,
    group_adapted_clip_ids,
    quote_speaker,
)

if TYPE_CHECKING:
    from rpl_jax import Model


@click.command("info")
@model_argument
@json_option
def describe_model(model_path: str, as_json: bool) -> None:
    """Show a model's speakers, recipe, encoder, threshold and audit."""
    model = rpl_jax.load(model_path)
    if as_json:
        findings = [dict(finding) for finding in model.findings]
        echo_json(_summarize_model(model) | {"findings": findings})
    else:
        echo_table(_format_summary_rows(model))


def _summarize_model(model: "Model") -> dict[str, object]:
    """Return the properties of `model` as JSON-serializable values."""
    enrolment = model.enrolment
    candidates = model.candidates
    encoder = enrolment.clips.encoder
    speaker_margins = zip(model.speakers, model.margins, strict=False)
    return {
        "speakers": _count_target_clips(model),
        "negatives": enrolment.class_count - len(model.speakers),
        "altered_copies": len(enrolment.shifts or ()),
        "dimension": enrolment.clips.dimension,
        "encoder": None if encoder is None else dict(encoder),
        "recipe": model.recipe.to_dict(),
        "seeds": candidates.seeds.tolist(),
        "kept": candidates.seeds[candidates.kept].tolist(),
        "diverged": candidates.seeds[candidates.diverged].tolist(),
        "threshold": get_json_threshold(model),
        "margins": {speaker: margin for speaker, margin in speaker_margins if margin},
        "false_accept_rate": model.false_accept_rate,
        "false_accept_interval": model.false_accept_interval,
        "calibrated": model.calibrated,
        "probabilities": model.confidence is not None,
        "adapted": group_adapted_clip_ids(model),
    }


def _format_summary_rows(model: "Model") -> list[tuple[str, str]]:
    """Return a (label, text) row for each property and audit finding of `model`."""
    summary = _summarize_model(model)
    summary["speakers"] = _format_clip_counts(_count_target_clips(model))
    summary["threshold"] = format_threshold(model).removeprefix("threshold ")
    del summary["margins"]  # The threshold row includes them.
    adapted_counts = {speaker: len(ids) for speaker, ids in group_adapted_clip_ids(model).items()}
    summary["adapted"] = _format_clip_counts(adapted_counts) if adapted_counts else False
    interval = model.false_accept_interval
    if interval:
        summary["false_accept_interval"] = format_rate_interval(interval)
    rows = [(name.replace("_", " "), str(value)) for name, value in summary.items()]
    return rows + [("audit", str(finding)) for finding in model.findings]


def _count_target_clips(model: "Model") -> dict[str, int]:
    clip_counts = Counter(model.enrolment.targets.require_speakers().tolist())
    return {speaker: clip_counts[speaker] for speaker in model.speakers}


def _format_clip_counts(clip_counts: Mapping[str, int]) -> str:
    return ", ".join(
        f"{quote_speaker(speaker)} ({count} clips)" for speaker, count in clip_counts.items()
    )
