"""Measure how similar each kind of augmented copy, and each pseudo-speaker, is to its source.

Each clip of AUDIO is transformed, and compared with the centroid of its speaker's other clips.
"""

from typing import TYPE_CHECKING, Unpack

import click
import numpy as np

import rpl_jax
from rpl_jax import synthesis

if TYPE_CHECKING:
    from option_types import InputOptions


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each of `rows` to unit length."""
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("audio")
@rpl_jax.input_options(numbered=False)
def main(audio: str, **options: Unpack["InputOptions"]) -> None:
    clips = rpl_jax.as_clips(audio)
    originals = normalize_rows(rpl_jax.embed(clips, **options).embeddings)
    speakers = clips.require_speakers()
    is_same_speaker = speakers[:, None] == speakers[None]
    centroids = normalize_rows(is_same_speaker @ originals - originals)
    augmented = synthesis.augment(clips, [*synthesis.KINDS, "shout", "telephone"])
    copies = rpl_jax.embed([augmented, synthesis.pseudo_speakers(clips, 6)], **options)
    _, kinds = synthesis.copy_origins(copies)
    embeddings = {"none": originals}
    for kind in dict.fromkeys(kinds):
        embeddings[kind] = normalize_rows(copies.embeddings[kinds == kind])
    cosines = {kind: (rows * centroids).sum(axis=1).mean() for kind, rows in embeddings.items()}
    cosines["another speaker"] = (originals @ centroids.T)[~is_same_speaker].mean()
    print(rpl_jax.table_text([(kind, f"{cosine:.2f}") for kind, cosine in cosines.items()]))


if __name__ == "__main__":
    main()
