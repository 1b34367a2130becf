"""The `rpl prepare` command."""

from typing import Any

import click

import rpl_jax
from rpl_jax.cli.options import (
    combine_decorators,
    compute_options,
    overwrite_option,
    select_explicit_options,
)
from rpl_jax.cli.printing import echo_written_clips
from rpl_jax.cli.protocol_options import PROTOCOL_OPTIONS


@click.command("prepare")
@click.argument("corpus")
@click.option(
    "-o",
    "--output",
    "output_path",
    required=True,
    help="TASK.npz, or a new directory for the audio of one split.",
)
@click.option("--frames", is_flag=True, help="Also store frame features.")
@combine_decorators(*PROTOCOL_OPTIONS.values())
@compute_options
@overwrite_option
def prepare_task(corpus: str, output_path: str, **options: Any) -> None:
    """Create a task: crop, degrade, embed and split a corpus.

    CORPUS is labelled audio or embeddings in any supported form. It can also be ravdess,
    librispeech-dev-clean, librispeech-dev-other, librispeech-test-clean, librispeech-test-other or
    librispeech-train-clean-100, which is downloaded unless a directory of that name exists. NEG
    takes the same forms. The feature cache is used only with --cache.
    """
    clips = rpl_jax.prepare_task(corpus, output_path, **select_explicit_options(options))
    echo_written_clips(clips, output_path)
