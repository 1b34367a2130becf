"""The inputs and weights on which this package is compared with PyTorch."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import standins
from standins import generate_named_weight
from voices import synthesize_voice

STEP_COUNT = 20
# The longer clip spans several of CAM++'s segments, and two of Mockingjay's chunks.
CLIPS = [synthesize_voice(0, 0, 0.6), synthesize_voice(1, 0, 5.3)]
# Only every 23rd frame is stored and compared.
FRAME_STEP = 23
_TWO_LAYERS = {"seed": None, "num_hidden_layers": 2}
CHECKPOINT_WRITERS = {
    "campplus": partial(standins.write_speaker_checkpoint, name="campplus", seed=None),
    "eres2netv2": partial(
        standins.write_speaker_checkpoint, name="eres2netv2", seed=None, channels=16
    ),
    "mockingjay": partial(standins.write_mockingjay_checkpoint, **_TWO_LAYERS),
    "wav2vec2": partial(standins.write_wav2vec2_checkpoint, model_type="wav2vec2", **_TWO_LAYERS),
    "wavlm": partial(standins.write_wav2vec2_checkpoint, model_type="wavlm", **_TWO_LAYERS),
}


class PaperCase(NamedTuple):
    """Labelled embeddings, and initial parameters in the layout of the `paper` recipe."""

    embeddings: np.ndarray
    labels: np.ndarray
    layers: list[np.ndarray]
    reciprocal_points: np.ndarray
    central_points: np.ndarray


def generate_batch_indices(row_count, batch_size):
    return np.random.RandomState(0).randint(row_count, size=(STEP_COUNT, batch_size))


def generate_paper_case():
    """Return two embeddings for each of 55 speakers, with initial parameters."""
    labels = np.arange(110) % 55
    speaker_means = 7 * generate_named_weight("voices", 55, 192)
    noise = 4 * generate_named_weight("clips", 110, 192)
    layers = [
        generate_named_weight(f"layer{index}", output_width, input_width).T
        for index, (input_width, output_width) in enumerate(pairwise((192, 512, 256, 256, 192)))
    ]
    return PaperCase(
        embeddings=speaker_means[labels] + noise,
        labels=labels,
        layers=layers,
        reciprocal_points=generate_named_weight("reciprocal", 105, 192),
        central_points=generate_named_weight("central", 55, 192),
    )


def generate_frames():
    """Return clips of 7 to 16 frames of 2 layers from 6 speakers, and their labels."""
    labels = np.arange(30) % 6
    speaker_means = 3 * generate_named_weight("voices", 6, 768)
    clips = []
    for index, label in enumerate(labels):
        noise = 40 * generate_named_weight(f"clip{index}", 7 + index % 10, 2, 768)
        clips.append(speaker_means[label] + noise)
    return clips, labels


def generate_transformer_weights(width, feed_forward_width):
    """Return tensors under PyTorch's names, with each matrix as (outputs, inputs)."""
    shapes = {"project.weight": (width, 768), "head.weight": (6, width)}
    layer_shapes = {
        "self_attn.out_proj.": (width, width),
        "self_attn.in_proj_": (3 * width, width),
        "linear1.": (feed_forward_width, width),
        "linear2.": (width, feed_forward_width),
        "norm1.": (width,),
        "norm2.": (width,),
    }
    for prefix, shape in layer_shapes.items():
        shapes[f"layer.{prefix}weight"] = shape
        shapes[f"layer.{prefix}bias"] = shape[:1]
    return {name: generate_named_weight(name, *shape) for name, shape in shapes.items()}
