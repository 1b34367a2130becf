"""Detection of out-of-distribution clips, for which a trained network's score is unreliable."""

import numpy as np
from jaxtyping import Bool

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import normalize_rows
from rpl_jax.encoders.architectures import is_pooled
from rpl_jax.system.thresholds.impostors import sample_enrolment_rows

_MAX_NON_SPEECH_CLIPS = 256
_BLOCK_SIZE = 1024


def detect_novel_clips(enrolment: Enrolment, table: Table) -> Bool[np.ndarray, " clips"]:
    """Return which audio clips of `table` are non-speech that passed voice activity detection.

    Such a clip is twice as far from all speech in `enrolment` as its speakers are from each other,
    which never happens with a speaker encoder. Or it is nearer to an enrolled non-speech clip.
    """
    clips = enrolment.clips
    is_non_speech = clips.without_speech()
    if table.speech_seconds is None or not (is_pooled(table.encoder) or is_non_speech.any()):
        return np.zeros(len(table), bool)
    sample = sample_enrolment_rows(enrolment)
    sample = sample[~is_non_speech[sample]]
    speech_rows = normalize_rows(clips.embeddings[sample])
    non_speech_rows = normalize_rows(clips.embeddings[is_non_speech][:_MAX_NON_SPEECH_CLIPS])
    labels = enrolment.labels[sample]
    between_distances = 1 - (speech_rows @ speech_rows.T)[labels[:, None] != labels[None]]
    min_cosine = 1 - 2 * np.median(between_distances) if between_distances.size else -1

    block_masks = []
    for block in np.array_split(normalize_rows(table.embeddings), 1 + len(table) // _BLOCK_SIZE):
        speech_cosines = (block @ speech_rows.T).max(axis=1, initial=-1)
        required_cosines = (block @ non_speech_rows.T).max(axis=1, initial=min_cosine)
        block_masks.append(speech_cosines < required_cosines)
    return np.concatenate(block_masks) & (table.speech_seconds > 0)
