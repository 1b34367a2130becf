"""The audit of an enrolment, which finds mislabelled clips and speakers with two names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from rpl_jax.core.values import Record
from rpl_jax.data.bandwidth import compute_narrowness
from rpl_jax.data.concatenation import concatenate
from rpl_jax.data.similarity import Similarity, remove_channel_shift
from rpl_jax.data.table import Table
from rpl_jax.data.vectors import Rows, find_first_duplicates, normalize_rows
from rpl_jax.encoders.architectures import is_centred, is_pooled
from rpl_jax.errors import InputError, warn

Kind = Literal[
    "no_speech",
    "repeat",
    "other_voice",
    "mixed_voices",
    "unlike_pair",
    "unlike_clips",
    "same_voice",
]
Mask = Bool[np.ndarray, " clips"]

_MESSAGE_TEMPLATES: dict[Kind, str] = {
    "no_speech": "left out clip {clip} of {speaker!r}: it holds no speech",
    "repeat": "left out clip {clip} of {speaker!r}: it repeats clip {other}",
    "other_voice": "left out clip {clip} of {speaker!r}: their other clips are another voice",
    # Only in the findings of models up to format 4.
    "mixed_voices": "left out {speaker!r}: their clips hold several voices, and none has most",
    "unlike_pair": "kept clips {clip} and {other} of {speaker!r}, but they sound like two speakers",
    "unlike_clips": "kept every clip of {speaker!r}, but no one voice is heard in most of them",
    "same_voice": "{speaker!r} and {other!r} sound like one person, who may get either name",
}
_MAX_WARNINGS = 20
# The `fraction` of `Similarity.find_same_speakers` for calibration. It is stricter than the
# audit's, because calibration needs the impostors who are merely similar to a target.
_CALIBRATION_ALIAS_FRACTION = 2 / 3


@dataclass(frozen=True)
class Finding(Record):
    """A problem that the audit found. `str(finding)` describes it and the action taken.

    Attributes:
        kind: The kind of problem, such as `no_speech`, `repeat`, `other_voice` or `same_voice`.
        speaker: The name of the speaker concerned.
        clip: The id of the clip concerned, if there is one.
        other: The id of a second clip, or for `same_voice` the second name.
    """

    kind: Kind
    speaker: str
    clip: str | None = None
    other: str | None = None

    def __str__(self) -> str:
        return _MESSAGE_TEMPLATES[self.kind].format(**self)

    def has_any_speaker(self, speakers: Sequence[str]) -> bool:
        return self.speaker in speakers or (self.kind == "same_voice" and self.other in speakers)


def audit_clips(clips: Table, enrolled: Table | None = None) -> tuple[Mask, tuple[Finding, ...]]:
    """Decide which of `clips` to enrol, and issue a warning for each finding.

    Args:
        clips: The new labelled clips.
        enrolled: Clips that are already enrolled. They are all kept, and are the reference for
            their speakers.

    Returns:
        A mask of the `clips` to keep, and the findings.

    Raises:
        InputError: If no clip is kept and none duplicates an enrolled clip.
    """
    tables = [clips] if enrolled is None else [enrolled, clips]
    combined = concatenate(tables)
    ids = np.concatenate([table.ids for table in tables]).tolist()
    speakers = combined.require_speakers()
    rows = normalize_rows(combined.embeddings)
    row_indices = np.arange(len(combined))
    is_new = row_indices >= len(combined) - len(clips)

    is_silent = is_new & combined.without_speech()
    _, labels = np.unique(speakers, return_inverse=True)
    first_rows = find_first_duplicates(rows, labels)
    is_duplicate = is_new & ~is_silent & (first_rows < row_indices)
    findings = [
        Finding("no_speech", str(speakers[row]), ids[row]) for row in np.flatnonzero(is_silent)
    ]
    findings += [
        Finding("repeat", str(speakers[row]), ids[row], ids[first_rows[row]])
        for row in np.flatnonzero(is_duplicate)
    ]
    is_kept = ~is_silent & ~is_duplicate
    # With pooled features, different speakers are too close together for these tests.
    if (is_kept & is_new).any() and not is_pooled(combined.encoder):
        narrowness = compute_narrowness(combined)
        audit = _SpeakerAudit(rows, speakers, ids, is_new, narrowness, is_centred(combined.encoder))
        findings += audit.exclude_outliers(is_kept)
        findings += audit.find_aliases(is_kept)

    # Adding a clip that is already enrolled is not an error.
    if not (is_kept[first_rows] & is_new).any():
        raise InputError(
            f"{clips.source}: nothing is left to enrol, as the audit {findings[-1]}; "
            "--no-audit (audit=False) keeps every clip"
        )
    _report_findings(findings, clips.source)
    return is_kept[is_new], tuple(findings)


def find_mislabelled_targets(impostors: Table, targets: Table) -> Mask:
    """Return which `impostors` are one of `targets` under another name, and warn of each name."""
    table = concatenate([targets, impostors])
    if is_pooled(table.encoder):
        return np.zeros(len(impostors), bool)
    names, similarity = _measure_similarity(table)
    pairs = similarity.find_same_speakers(_CALIBRATION_ALIAS_FRACTION)
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    is_target = np.isin(names, targets.require_speakers())[pairs]
    target_by_alias = dict(names[pairs[~is_target[:, 0] & is_target[:, 1]]].tolist())
    for alias, target in target_by_alias.items():
        warn(f"{impostors.source}: skipped {alias!r}, who sounds like the target {target!r}")
    return np.isin(impostors.require_speakers(), list(target_by_alias))


def list_other_names(targets: Table, speaker: str) -> list[str]:
    """Return the other names among `targets` that have the voice of `speaker`."""
    if is_pooled(targets.encoder):
        return []
    names, similarity = _measure_similarity(targets)
    pairs = names[similarity.find_aliases()]
    speaker_pairs = pairs[(pairs == speaker).any(axis=1)]
    return sorted(set(speaker_pairs.ravel().tolist()) - {speaker})


def _measure_similarity(table: Table) -> tuple[np.ndarray, Similarity]:
    """Return the sorted speaker names of `table`, and their cosine statistics."""
    names, labels = np.unique(table.require_speakers(), return_inverse=True)
    rows = normalize_rows(table.embeddings)
    centred = is_centred(table.encoder)
    return names, Similarity.from_rows(rows, labels, compute_narrowness(table), centred=centred)


class _SpeakerAudit(NamedTuple):
    """The tests that compare clips by cosine, and their inputs for each clip."""

    rows: Rows
    speakers: np.ndarray
    ids: list[str]
    is_new: Mask
    narrowness: np.ndarray
    centred: bool

    def exclude_outliers(self, is_kept: Mask) -> list[Finding]:
        """Clear `is_kept`, in place, for the new clips that are not of their labelled speaker."""
        names, labels, similarity = self._measure_kept_clips(is_kept)
        sorted_rows = np.flatnonzero(is_kept)[np.argsort(labels, kind="stable")]
        rows_by_speaker = np.split(sorted_rows, np.bincount(labels).cumsum()[:-1])
        findings = []
        for speaker_index, row_indices in enumerate(rows_by_speaker):
            name = names[speaker_index]
            is_new = self.is_new[row_indices]
            if len(row_indices) < 2 or not is_new.any():
                continue
            is_inlier = self._find_inliers(row_indices, similarity, speaker_index)
            has_majority = 2 * is_inlier.sum() > len(row_indices)
            if has_majority or not is_new.all():
                is_kept[row_indices] = is_inlier
                outliers = row_indices[~is_inlier]
                findings += [Finding("other_voice", name, self.ids[row]) for row in outliers]
            elif len(row_indices) == 2:
                first, second = row_indices
                findings.append(Finding("unlike_pair", name, self.ids[first], self.ids[second]))
            else:
                findings.append(Finding("unlike_clips", name))
        return findings

    def find_aliases(self, is_kept: Mask) -> list[Finding]:
        """Return a finding for each pair of names of the same speaker, if either has new clips."""
        if not is_kept.any():
            return []
        names, labels, similarity = self._measure_kept_clips(is_kept)
        has_new_clips = np.bincount(labels, self.is_new[is_kept]) > 0
        pairs = similarity.find_aliases()
        pairs = pairs[has_new_clips[pairs].any(axis=1)]
        return [Finding("same_voice", names[first], other=names[second]) for first, second in pairs]

    def _measure_kept_clips(self, is_kept: Mask) -> tuple[list[str], np.ndarray, Similarity]:
        names, labels = np.unique(self.speakers[is_kept], return_inverse=True)
        similarity = Similarity.from_rows(
            self.rows[is_kept], labels, self.narrowness[is_kept], centred=self.centred
        )
        return names.tolist(), labels, similarity

    def _find_inliers(
        self, row_indices: np.ndarray, similarity: Similarity, speaker_index: int
    ) -> Mask:
        """Grow a cluster from a speaker's enrolled clips, or else from the medoid's pair."""
        rows = self.rows[row_indices]
        narrowness = self.narrowness[row_indices]
        is_inlier = ~self.is_new[row_indices]
        has_enrolled_clips = is_inlier.any()
        if not has_enrolled_clips:
            medoid = rows[(rows @ rows.sum(axis=0)).argmax()]
            is_inlier[np.argsort(rows @ medoid)[-2:]] = True
        while True:
            inlier_count = is_inlier.sum()
            # An inlier's cosine of 1 with itself is left out of its mean.
            cosine_sums = rows @ rows[is_inlier].sum(axis=0) - is_inlier
            cosines = cosine_sums / (inlier_count - is_inlier).clip(1)
            cosines = remove_channel_shift(cosines, narrowness - narrowness[is_inlier].mean())
            within = cosines[is_inlier].mean() if inlier_count > 1 else similarity.within
            limit = similarity.compute_outlier_limit(speaker_index, within)
            is_inlier = is_inlier | (cosines > limit)
            if is_inlier.sum() == inlier_count:
                break
        is_coherent = within > similarity.compute_outlier_limit(speaker_index, similarity.within)
        return is_inlier & (is_coherent or has_enrolled_clips)


def _report_findings(findings: Sequence[Finding], source: str) -> None:
    """Issue at most `_MAX_WARNINGS` warnings, of which the last counts any omitted `findings`."""
    messages = [str(finding) for finding in findings]
    if len(messages) > _MAX_WARNINGS:
        omitted_count = len(messages) - _MAX_WARNINGS + 1
        summary = f"the audit has {omitted_count} more findings, which `rpl info` lists"
        messages[-omitted_count:] = [summary]
    for message in messages:
        warn(f"{source}: {message}")
