"""Write two CSV listings that the manual's results need, from the files of the corpora."""

import csv
import re
from pathlib import Path
from typing import TextIO

import click
import numpy as np

import rpl_jax

output_flag = click.option("-o", "--output", type=click.File("w", atomic=True), required=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("sexes", cls=rpl_jax.Command)
@click.argument("librispeech")
@output_flag
def write_sexes(librispeech: str, output: TextIO) -> None:
    """Write speaker,sex for all of LibriSpeech, from any subset of it, and for RAVDESS."""
    directory = Path(rpl_jax.read_corpus(librispeech).source)
    speakers_file = next(directory.rglob("SPEAKERS.TXT"), None)
    if speakers_file is None:
        raise rpl_jax.InputError(
            f"{directory}: contains no SPEAKERS.TXT; pass its parent directory as LIBRISPEECH"
        )
    readers = re.findall(r"^(\d+) *\| (\w)", speakers_file.read_text("utf-8"), re.M)
    actors = [(f"Actor_{number:02}", "M" if number % 2 else "F") for number in range(1, 25)]
    csv.writer(output).writerows(readers + actors)


@main.command("pieces", cls=rpl_jax.Command)
@click.argument("corpus")
@click.option("--seconds", default=2.0, show_default=True, help="The duration of each segment.")
@output_flag
def write_segments(corpus: str, seconds: float, output: TextIO) -> None:
    """Write a manifest of each speaker's first recording, cut into segments."""
    clips = rpl_jax.as_clips(rpl_jax.read_corpus(corpus))
    _, first_rows = np.unique(clips.require_speakers(), return_index=True)
    recordings = clips[first_rows]
    speakers = recordings.require_speakers()
    writer = csv.writer(output)
    writer.writerow(["path", "speaker", "id", "start", "end"])
    for audio, speaker, clip_id in zip(recordings.audio, speakers, recordings.ids, strict=True):
        for index in range(int(audio.estimate_seconds() / seconds)):
            start = index * seconds
            end = (index + 1) * seconds
            writer.writerow([audio.path.absolute(), speaker, f"{clip_id}-{index}", start, end])


if __name__ == "__main__":
    main()
