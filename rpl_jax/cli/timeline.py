"""The `rpl timeline` command."""

from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import input_options, json_option, model_argument, overwrite_option
from rpl_jax.cli.printing import check_plot_output, echo_json, echo_table, quote_speaker, save_plot
from rpl_jax.core.text import escape_control_characters
from rpl_jax.core.writing import check_output

if TYPE_CHECKING:
    from rpl_jax import Timeline
    from rpl_jax.system.reader import ReadOptions


@click.command("timeline")
@model_argument
@click.argument("audio", metavar="AUDIO...", nargs=-1, required=True)
@json_option
@click.option("--rttm", "rttm_path", metavar="FILE", help="Also write the turns as RTTM.")
@click.option(
    "--plot", "plot_path", metavar="FILE", help="Also plot the turns, as .png, .svg or .pdf."
)
@input_options(choose_encoder=False, numbered=False)
@overwrite_option
def diarize_recordings(
    model_path: str,
    audio: tuple[str, ...],
    as_json: bool,
    rttm_path: str | None,
    plot_path: str | None,
    overwrite: bool,
    **options: Unpack["ReadOptions"],
) -> None:
    """List the speaker turns in each recording.

    For one recording, the JSON output is a list of turns. For several, it is a list of objects
    with the keys `id` and `turns`.
    """
    from rpl_jax.data.formats.rttm import write_rttm

    if rttm_path:
        check_output(rttm_path, overwrite=overwrite)
    if plot_path:
        check_plot_output(plot_path, overwrite=overwrite)
    timelines = rpl_jax.load(model_path).timelines(audio, **options)
    if rttm_path:
        write_rttm(timelines, rttm_path, overwrite=overwrite)
    if plot_path:
        figure = rpl_jax.plots.timelines([(timeline.id, timeline) for timeline in timelines])
        save_plot(figure, plot_path, overwrite=overwrite)
    if as_json:
        recordings = [
            {"id": timeline.id, "turns": [turn._asdict() for turn in timeline]}
            for timeline in timelines
        ]
        echo_json(recordings if len(recordings) > 1 else recordings[0]["turns"])
        return
    for timeline in timelines:
        _echo_timeline(timeline)


def _echo_timeline(timeline: "Timeline") -> None:
    title = escape_control_characters(timeline.id)
    if not timeline:
        click.echo(f"{title}: no speech")
        return
    rows = [("start", "end", "speaker", "score")]
    for start, end, speaker, score in timeline:
        label = quote_speaker(speaker) if speaker else "unknown"
        rows.append((_format_timestamp(start), _format_timestamp(end), label, f"{score:.3f}"))
    click.echo(title)
    echo_table(rows)


def _format_timestamp(seconds: float) -> str:
    """Format `seconds` as H:MM:SS.S."""
    total_minutes, deciseconds = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{deciseconds / 10:04.1f}"
