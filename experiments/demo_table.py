"""Write the table that `rpl demo` reads, packaged as rpl_jax/research/librispeech_demo.npz.

It is a task in the format of `rpl prepare`, built from 30 recordings of each speaker of LibriSpeech
dev-other and stored as float16.
"""

import json
import tempfile
from pathlib import Path

import click
import numpy as np

import rpl_jax

RECORDINGS_PER_SPEAKER = 30
PROTOCOL = {"crop": 2, "negative_clips": 12, "degrade": "telephone"}
PROTOCOL |= {"degrade_test": 0.5, "degrade_negatives": 0.5}
CREDIT = (
    "From the LibriSpeech ASR corpus, by Vassil Panayotov, Guoguo Chen, Daniel Povey and Sanjeev "
    "Khudanpur: https://www.openslr.org/12. Licensed under CC BY 4.0: "
    "https://creativecommons.org/licenses/by/4.0/. Changes: recordings of dev-other were cropped, "
    "half of them put through a telephone codec, and all reduced to CAM++ speaker embeddings."
)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("output", type=click.File("wb", atomic=True))
@click.option("--corpus", default="librispeech-dev-other", show_default=True)
@click.option("--weights", help="The CAM++ checkpoint, if it is a local file.")
def main(output: click.File, corpus: str, weights: str | None) -> None:
    clips = rpl_jax.read_corpus(corpus)
    speakers = clips.require_speakers()
    random = np.random.default_rng(0)
    speaker_rows = [
        random.permutation(np.flatnonzero(speakers == speaker))[:RECORDINGS_PER_SPEAKER]
        for speaker in np.unique(speakers)
    ]
    rows = np.sort(np.concatenate(speaker_rows))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "task.npz")
        table = rpl_jax.prepare_task(clips[rows], path, weights=weights, **PROTOCOL)
        with np.load(path) as task:
            roles = task["roles"]
    np.savez_compressed(
        output,
        embeddings=table.embeddings.astype(np.float16),
        **table.get_labels(),
        roles=roles,
        encoder=json.dumps(dict(table.encoder.replace(weights=None))),
        credit=CREDIT,
    )


if __name__ == "__main__":
    main()
