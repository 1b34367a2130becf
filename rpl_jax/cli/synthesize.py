"""The `rpl synthesize` commands, which write synthetic speech as directories or tables."""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import click

import rpl_jax
from rpl_jax.cli.options import INPUT_OPTIONS, input_options, overwrite_option
from rpl_jax.cli.printing import echo_written_clips

if TYPE_CHECKING:
    from rpl_jax import Clips, Table
    from rpl_jax.system.reader import InputOptions

_count_option = partial(click.option, type=click.IntRange(1, 100_000), show_default=True)
_audio_argument = click.argument("audio", metavar="AUDIO...", nargs=-1, required=True)
_synthetic_argument = click.argument("synthetic", nargs=-1, required=True)
_seed_option = click.option("--seed", default=0, show_default=True, help="Random seed.")
_texts_option = click.option("--texts", metavar="FILE", help="Texts to synthesize, one per line.")
_targets_option = click.option(
    "--for", "targets", required=True, metavar="TARGETS", help="Real clips of the targets."
)
_table_output_option = click.option(
    "-o", "--output", "output_path", required=True, metavar="TABLE.npz", help="Output table."
)


@click.group("synthesize")
def synthesize_speech() -> None:
    """Generate synthetic target clips or synthetic negatives."""


def _write_generated_clips(generate_clips: Callable[..., "Clips"]) -> Callable[..., None]:
    """Wrap `generate_clips` in a command function that writes its result as audio or a table.

    `generate_clips` receives the arguments `audio` and `references` as `Clips`, and `texts` as
    the lines of that file.
    """

    @click.option(
        "-o",
        "--output",
        "output_path",
        required=True,
        help="A new directory for the audio, or TABLE.npz for its embeddings.",
    )
    @overwrite_option
    @input_options(numbered=False)
    @wraps(generate_clips)
    def run_command(output_path: str, overwrite: bool, **arguments: Any) -> None:
        from rpl_jax.core.reading import read_text
        from rpl_jax.data.formats.paths import TABLE_SUFFIXES, check_table_output
        from rpl_jax.data.formats.wav_directory import check_output_directory
        from rpl_jax.encoders.architectures import DEFAULT_ENCODER
        from rpl_jax.system.reader import check_no_embedding_options

        options = {name: arguments.pop(name) for name in INPUT_OPTIONS}
        channel = options.pop("channel")
        audio_parameters = arguments.keys() & {"audio", "references"}
        if channel is not None and not audio_parameters:
            raise click.UsageError("--channel has no effect, because this command reads no audio")
        for name in audio_parameters:
            arguments[name] = rpl_jax.as_clips(arguments[name], channel=channel)
        if arguments.get("texts"):
            arguments["texts"] = read_text(Path(arguments["texts"])).splitlines()

        if Path(output_path).suffix.lower() in TABLE_SUFFIXES:
            check_table_output(output_path, overwrite=overwrite)
            # Load the encoder first, so that missing weights fail before the slow synthesis.
            encoder = options["encoder"] or DEFAULT_ENCODER
            rpl_jax.load_encoder(encoder, weights=options["weights"], layers=options["layers"])
            table = rpl_jax.embed(generate_clips(**arguments), **options)
            rpl_jax.write_table(table, output_path, overwrite=overwrite)
            echo_written_clips(table, output_path)
        else:
            check_output_directory(output_path)
            check_no_embedding_options(options, output_path)
            clips = generate_clips(**arguments)
            written_clips = rpl_jax.write_clips(clips, output_path, skip_bad=options["skip_bad"])
            echo_written_clips(written_clips, output_path)

    return run_command


@synthesize_speech.command("augment")
@_write_generated_clips
@_audio_argument
@click.option(
    "--kinds",
    default="reverb,noise,band,style",
    show_default=True,
    help="Kinds of augmentation. Chain them with +, as in reverb+noise.",
)
@_count_option("--copies", default=1, help="Number of copies of each kind.")
@_seed_option
def augment_clips(audio: "Clips", kinds: str, copies: int, seed: int) -> "Clips":
    """Generate augmented copies of clips.

    By default, the copies are reverberant, noisy, band-limited and style-shifted.
    """
    kind_names = kinds.replace(",", " ").split()
    return rpl_jax.synthesis.augment(audio, kind_names, copies=copies, seed=seed)


@synthesize_speech.command("speakers")
@_write_generated_clips
@_audio_argument
@click.option(
    "--voices", default=4, show_default=True, help="Pseudo-speakers per speaker, at most 6."
)
def generate_pseudo_speakers(audio: "Clips", voices: int) -> "Clips":
    """Generate negatives by changing speed and pitch."""
    return rpl_jax.synthesis.pseudo_speakers(audio, voices)


@synthesize_speech.command("piper")
@_write_generated_clips
@click.option(
    "--voice",
    default="en_US-libritts_r-medium",
    show_default=True,
    help="Name of a Piper voice, or an .onnx file.",
)
@_count_option("--speakers", default=100, help="Maximum number of speakers.")
@_count_option("--clips", default=6, help="Clips per speaker.")
@_texts_option
@_seed_option
def generate_piper_voices(
    voice: str, speakers: int, clips: int, texts: list[str] | None, seed: int
) -> "Clips":
    """Generate negatives with the Piper synthesizer."""
    return rpl_jax.synthesis.piper_voices(
        voice, speakers=speakers, clips=clips, texts=texts, seed=seed
    )


@synthesize_speech.command("clone")
@_write_generated_clips
@click.argument("references", nargs=-1, required=True)
@click.option(
    "--server", required=True, metavar="URL", help="Server URL, such as http://127.0.0.1:9880."
)
@click.option(
    "--server-folder",
    "server_directory",
    metavar="PATH",
    help="Path of the REFERENCES directory on the server.",
)
@_count_option("--clips", default=10, help="Clips per speaker.")
@_texts_option
@click.option("--language", default="en", show_default=True, help="Language of the texts.")
@click.option("--reference-language", help="Language of the references, if it differs.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 1e6),
    default=120,
    help="Timeout for each clip, in seconds.",
)
@_seed_option
def clone_voices(
    references: "Clips",
    server: str,
    server_directory: str | None,
    clips: int,
    texts: list[str] | None,
    language: str,
    reference_language: str | None,
    timeout: float,
    seed: int,
) -> "Clips":
    """Clone voices with a GPT-SoVITS server that you run."""
    return rpl_jax.synthesis.clone_voices(
        references,
        server,
        clips=clips,
        texts=texts,
        language=language,
        reference_language=reference_language,
        server_folder=server_directory,
        timeout=timeout,
        seed=seed,
    )


@synthesize_speech.command("choose-unknowns")
@_synthetic_argument
@_targets_option
@_count_option("--count", default=50, help="Number of synthetic speakers to keep.")
@click.option(
    "--max-cosine",
    default=0.3,
    show_default=True,
    help="Upper bound on a synthetic speaker's mean cosine to the targets.",
)
@_table_output_option
@overwrite_option
@input_options(numbered=False)
def choose_unknowns(
    synthetic: tuple[str, ...],
    targets: str,
    count: int,
    max_cosine: float,
    output_path: str,
    overwrite: bool,
    **options: Unpack["InputOptions"],
) -> None:
    """Select synthetic negatives by the paper's policy."""
    select_clips = partial(rpl_jax.synthesis.choose_unknowns, count=count, max_cosine=max_cosine)
    _write_selection(select_clips, synthetic, targets, output_path, overwrite, options)


@synthesize_speech.command("choose-clips")
@_synthetic_argument
@_targets_option
@_count_option("--keep", default=3, help="Number of clips to keep per target.")
@_table_output_option
@overwrite_option
@input_options(numbered=False)
def choose_clips(
    synthetic: tuple[str, ...],
    targets: str,
    keep: int,
    output_path: str,
    overwrite: bool,
    **options: Unpack["InputOptions"],
) -> None:
    """Select the synthetic clips nearest to each target."""
    select_clips = partial(rpl_jax.synthesis.choose_target_clips, keep=keep)
    _write_selection(select_clips, synthetic, targets, output_path, overwrite, options)


def _write_selection(
    select_clips: Callable[["Table", "Table"], "Table"],
    synthetic: tuple[str, ...],
    targets: str,
    output_path: str,
    overwrite: bool,
    options: "InputOptions",
) -> None:
    """Embed `synthetic` and `targets` alike, and write the clips that `select_clips` returns."""
    from rpl_jax.data.formats.paths import check_table_output
    from rpl_jax.system.reader import Reader

    check_table_output(output_path, overwrite=overwrite)
    reader = Reader(**options)
    target_table = reader.read(targets)
    synthetic_table = reader.match_table(target_table).read(synthetic)
    reader.check_options_are_used(target_table, synthetic_table)
    selected_table = select_clips(synthetic_table, target_table)
    rpl_jax.write_table(selected_table, output_path, overwrite=overwrite)
    echo_written_clips(selected_table, output_path)
