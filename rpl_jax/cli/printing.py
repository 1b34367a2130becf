"""The output that several commands share: terminal text, JSON and plot files."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import TYPE_CHECKING

import click

from rpl_jax.core.text import escape_control_characters, table_text
from rpl_jax.core.writing import check_output, write_file_atomically
from rpl_jax.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rpl_jax import Clips, Model, Table

_PLOT_SUFFIXES = (".png", ".pdf", ".svg")
_JSON_BATCH_SIZE = 1_000
_MAX_LISTED_THRESHOLDS = 3


def quote_speaker(speaker: str) -> str:
    """Return `speaker` in quotes, so that it cannot be mistaken for a word such as `rejected`."""
    return f'"{escape_control_characters(speaker)}"'


def echo_json(value: object) -> None:
    """Print `value` as JSON on one line."""
    click.echo(json.dumps(value, allow_nan=False))


def echo_json_list(elements: Iterable[object]) -> None:
    """Print `elements` as a JSON array, in batches so that memory use is bounded."""
    prefix = "["
    for batch in batched(elements, _JSON_BATCH_SIZE):
        without_brackets = json.dumps(batch, allow_nan=False)[1:-1]
        click.echo(prefix + without_brackets, nl=False)
        prefix = ", "
    click.echo("[]" if prefix == "[" else "]")


def echo_table(rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` with aligned columns."""
    click.echo(table_text(rows))


def format_threshold(model: "Model") -> str:
    """Describe the threshold of `model`, and the per-speaker thresholds that exceed it."""
    if model.threshold is None:
        return "closed set"
    if model.threshold == math.inf:
        return "no threshold"
    raised_thresholds = [
        f"{quote_speaker(speaker)} {threshold:.3f}"
        for speaker, threshold in model.thresholds.items()
        if threshold > model.threshold
    ]
    phrases = [f"threshold {model.threshold:.3f}", *raised_thresholds[:_MAX_LISTED_THRESHOLDS]]
    omitted_count = len(raised_thresholds) - _MAX_LISTED_THRESHOLDS
    if omitted_count > 0:
        phrases.append(f"{omitted_count} more")
    return ", ".join(phrases)


def format_rate_interval(interval: tuple[float, float]) -> str:
    """Format the lower and upper bounds in `interval` as percentages."""
    lower_bound, upper_bound = interval
    return f"{lower_bound:.2%} to {upper_bound:.2%}"


def get_json_threshold(model: "Model") -> float | None:
    """Return the threshold of `model`, or None for infinity, which JSON cannot represent."""
    return None if model.threshold == math.inf else model.threshold


def group_adapted_clip_ids(model: "Model") -> dict[str, list[str]]:
    """Return the ids of the clips that adaptation added to `model`, by speaker."""
    clips = model.adapted_clips
    if not clips:
        return {}
    speakers = clips.require_speakers()
    return {
        speaker: clips.ids[speakers == speaker].tolist()
        for speaker in sorted(set(speakers.tolist()))
    }


def echo_saved_model(model: "Model", path: str) -> None:
    """Print a one-line summary of `model`, which was saved to `path`."""
    kept = model.candidates.kept
    if model.threshold is None:
        decision_rule = "closed-set: every voice is given a name"
    else:
        decision_rule = f"{format_threshold(model)} for {model.false_accept_rate:.2%} false accepts"
    interval = model.false_accept_interval
    if interval:
        decision_rule += f" (90% interval: {format_rate_interval(interval)})"
    click.echo(
        f"Saved {escape_control_characters(path)}: {len(model.speakers)} speakers, "
        f"{model.recipe.name} recipe, "
        f"{kept.sum()} of {len(kept)} candidates fused, {decision_rule}"
    )


def echo_written_clips(clips: "Table | Clips", path: str) -> None:
    """Print the clip and speaker counts of `clips`, which were written to `path`."""
    speaker_count = "none" if clips.speakers is None else len(set(clips.speakers))
    click.echo(
        f"Wrote {escape_control_characters(path)} (clips: {len(clips)}, speakers: {speaker_count})"
    )


def check_plot_output(path: str, *, overwrite: bool) -> None:
    """Raise `InputError` unless a plot can be written to `path`."""
    if check_output(path, overwrite=overwrite).suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"{path}: the name of a plot file must end in {', '.join(_PLOT_SUFFIXES)}")


def save_plot(figure: "Figure", path: str, *, overwrite: bool) -> None:
    """Write `figure` to `path` atomically."""
    with write_file_atomically(path, overwrite=overwrite) as temporary_path:
        figure.savefig(temporary_path)
