"""Converting scores to identification decisions and to verifications of a claimed identity."""

from itertools import compress

import numpy as np
from jaxtyping import Float

from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.system.decisions.records import Decisions, Verification
from rpl_jax.system.diarization.multiple_speakers import detect_multiple_speakers
from rpl_jax.system.enrollment.audit import list_other_names
from rpl_jax.system.inference.inputs import read_compatible_table
from rpl_jax.system.interface import ModelLike
from rpl_jax.system.reader import Reader
from rpl_jax.system.thresholds.novelty import detect_novel_clips


def identify_clips(
    model: ModelLike, clips: Source, reader: Reader, *, top: int, one_voice: bool
) -> Decisions:
    """Read, score and decide `clips`, and check them for multiple speakers unless `one_voice`."""
    table = read_compatible_table(clips, reader, model.enrolment)
    decisions = model.decide(table, model.candidates.scores(table), top=top)
    if one_voice:
        return decisions
    return decisions.replace(several=detect_multiple_speakers(table, reader))


def build_decisions(
    model: ModelLike, table: Table, scores: Float[np.ndarray, "clips speakers"], top: int
) -> Decisions:
    """Return the decisions of `model` on the clips in `table`, which have `scores`."""
    speech_seconds = table.speech_seconds
    is_outlier = np.zeros(len(table), bool)
    if speech_seconds is None:
        speech_seconds = np.full(len(table), np.nan)
    elif model.threshold is not None:
        is_outlier = detect_novel_clips(model.enrolment, table)
    return Decisions(
        ids=table.ids,
        speakers=model.speakers,
        scores=scores,
        speech_seconds=speech_seconds,
        unlike=is_outlier,
        threshold=model.threshold,
        top_k=top,
        margins=model.margins,
        confidence=model.confidence,
    )


def verify_claim(model: ModelLike, decisions: Decisions, speaker: str) -> list[Verification]:
    """Return, for each of `decisions`, whether it supports the claim to be `speaker`."""
    scores = decisions.scores[:, model.speakers.index(speaker)]
    exceeds_threshold = scores > model.thresholds[speaker]
    accepted_names = {speaker}
    competing_names = set(compress(decisions.names, exceeds_threshold)) - {speaker, None}
    if competing_names:
        accepted_names.update(list_other_names(model.enrolment.targets, speaker))
    verifications = []
    for decision, score, is_above in zip(
        decisions, scores.tolist(), exceeds_threshold.tolist(), strict=True
    ):
        is_alias = is_above and decision.speaker in accepted_names
        is_accepted = decision.speaker == speaker or is_alias
        reason = None if is_accepted else decision.reason or "another speaker"
        best_speaker, _ = decision.top[0]
        probability = decision.probability if best_speaker in accepted_names else None
        verifications.append(Verification(decision.id, is_accepted, score, reason, probability))
    return verifications
