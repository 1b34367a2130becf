"""Assembly of an enrolment for `enroll` and `Model.add`: the audit, then augmentation.

An augmented copy is stored as its shift: the component of its unit-length embedding that is
orthogonal to that of the original clip. Shifts have a separate table, so none is used as a clip.
"""

import math
from collections.abc import Sequence

import numpy as np

from rpl_jax.data.clips import Clips
from rpl_jax.data.concatenation import concatenate
from rpl_jax.data.enrolment import Enrolment, check_disjoint_speakers
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import normalize_rows, sample_balanced_rows
from rpl_jax.errors import InputError
from rpl_jax.synthesis.augmentation import augment
from rpl_jax.system.enrollment.audit import Finding, audit_clips
from rpl_jax.system.reader import Reader

MAX_AUGMENTED_CLIPS = 200
# A shorter shift is rounding error: the augmentation had no effect on the embedding.
MIN_SHIFT_NORM = 1e-3
DEFAULT_KINDS = ("noise+band", "shout")


def assemble_enrolment(
    clips: Table,
    negatives: Table | None,
    reader: Reader,
    *,
    audit: bool,
    kinds: Sequence[str],
    previous: Enrolment | None = None,
) -> tuple[Enrolment, tuple[Finding, ...]]:
    """Build an enrolment from `clips`, or add them to an existing one.

    Args:
        clips: Labelled clips of the targets.
        negatives: Labelled clips of the negatives.
        reader: The reader that embeds the augmented copies.
        audit: Whether to exclude the clips that fail the audit.
        kinds: The kinds of augmented copy from which to compute shifts.
        previous: The enrolment to extend. It is returned unchanged if the audit keeps no clip.

    Returns:
        The enrolment and the audit's findings.
    """
    check_disjoint_speakers(clips, negatives)
    findings: tuple[Finding, ...] = ()
    if audit:
        is_kept, findings = audit_clips(clips, previous.targets if previous else None)
        if previous and not is_kept.any():
            return previous, findings
        clips = clips[is_kept]
    shifts = _compute_shifts(clips, kinds, reader)
    validation = None
    if previous:
        clips = concatenate([previous.targets, clips]).replace(source=clips.source)
        validation = previous.validation
        if previous.shifts:
            shifts = concatenate([previous.shifts, shifts] if shifts else [previous.shifts])
        else:
            shifts = None
    if negatives:
        negatives = negatives.drop_audio()
    return Enrolment(clips.drop_audio(), negatives, shifts, validation), findings


def _compute_shifts(clips: Table, kinds: Sequence[str], reader: Reader) -> Table | None:
    """Return a shift of each of `kinds` for a bounded sample of the `clips` that have audio."""
    if not kinds or not clips.audio or not any(clips.audio):
        return None
    originals = _sample_clips(clips[[audio is not None for audio in clips.audio]])
    original_audio = [audio for audio in originals.audio or () if audio]
    augmented = augment(Clips(original_audio, **originals.get_labels()), kinds)
    # A copy that the encoder rejects is not an error in the user's clip, so it is not reported.
    silent_reader = reader.match_table(clips).replace(skip_bad=True, report=lambda message: None)
    try:
        copies = silent_reader.read(augmented)
    except InputError:
        return None
    original_indices = {
        audio: copy_index * len(originals) // len(augmented)
        for copy_index, audio in enumerate(augmented.audio)
    }
    originals = originals[[original_indices[audio] for audio in copies.audio or () if audio]]

    original_rows = normalize_rows(originals.embeddings)
    copy_rows = normalize_rows(copies.embeddings)
    shifts = copy_rows - (copy_rows * original_rows).sum(axis=1, keepdims=True) * original_rows
    is_nonzero = np.linalg.norm(shifts, axis=1) > MIN_SHIFT_NORM
    if not is_nonzero.any():
        return None
    labels = originals[is_nonzero].get_labels() | {"ids": copies.ids[is_nonzero]}
    return Table(shifts[is_nonzero], **labels, encoder=copies.encoder, source=copies.source)


def _sample_clips(clips: Table) -> Table:
    """Return at most `MAX_AUGMENTED_CLIPS` of `clips`, balanced across speakers."""
    names, labels = np.unique(clips.require_speakers(), return_inverse=True)
    clips_per_speaker = math.ceil(MAX_AUGMENTED_CLIPS / len(names))
    sample = sample_balanced_rows(
        labels, len(names), per_class=clips_per_speaker, totals=(MAX_AUGMENTED_CLIPS, 0)
    )
    return clips[sample]
