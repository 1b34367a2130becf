"""The `rpl embed` command."""

from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import input_options, overwrite_option
from rpl_jax.cli.printing import echo_written_clips

if TYPE_CHECKING:
    from rpl_jax.system.reader import InputOptions


@click.command("embed")
@click.argument("audio", nargs=-1, required=True, type=click.Path())
@click.option(
    "-o",
    "--output",
    "output_path",
    required=True,
    type=click.Path(),
    help="Output table: TABLE.npz or NAME.ark.",
)
@click.option(
    "--frames", is_flag=True, help="Also store frame features, which are memory-mapped when read."
)
@input_options(numbered=False)
@overwrite_option
def embed_audio(
    audio: tuple[str, ...],
    output_path: str,
    frames: bool,
    overwrite: bool,
    **options: Unpack["InputOptions"],
) -> None:
    """Compute a table of embeddings from audio.

    AUDIO is any number of files, <speaker>/<clip> directories, CSV or TSV manifests and wav.scp
    files. Embeddings in another format are converted.
    """
    from rpl_jax.data.formats.paths import check_table_output

    check_table_output(output_path, overwrite=overwrite, frames=frames)
    table = rpl_jax.as_table(audio, frames=frames, **options)
    rpl_jax.write_table(table, output_path, overwrite=overwrite)
    echo_written_clips(table, output_path)
