"""The `rpl export` command."""

import click

import rpl_jax
from rpl_jax.cli.options import model_argument, overwrite_option
from rpl_jax.core.text import escape_control_characters


@click.command("export")
@model_argument
@click.option(
    "-o",
    "--output",
    "output_path",
    required=True,
    metavar="FILE",
    help="An .npz file for jax.export, or an .onnx file.",
)
@click.option(
    "--frame-count",
    type=click.IntRange(1),
    help="Fixed number of frames in a clip, for a recipe that reads frames.  [default: any]",
)
@overwrite_option
def export_model(
    model_path: str, output_path: str, frame_count: int | None, overwrite: bool
) -> None:
    """Write a model's scorer to one file that runs without rpl_jax.

    The file also holds the speakers' names and thresholds.
    """
    model = rpl_jax.load(model_path)
    model.export(output_path, frame_count=frame_count, overwrite=overwrite)
    click.echo(f"Wrote {escape_control_characters(output_path)} (speakers: {len(model.speakers)})")
