"""Splits of a labelled corpus into enrolment clips, negatives and test clips."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
from jaxtyping import Bool, Int

from rpl_jax.core.reading import translate_read_errors
from rpl_jax.core.values import Value
from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.bandwidth import warn_of_band_mismatch
from rpl_jax.data.clips import Clips
from rpl_jax.data.concatenation import check_comparable, concatenate
from rpl_jax.data.formats.trials import Trials
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError
from rpl_jax.synthesis.augmentation import check_kinds

ROLE_COUNT = 5
UNUSED, ENROL, TEST, NEGATIVE, VALIDATION = range(ROLE_COUNT)
MAX_DEFAULT_NEGATIVE_SPEAKERS = 50
# Each kind of draw has a separate random stream, so that one setting does not affect other draws.
_VALIDATION_STREAM, _NEGATIVE_STREAM, _DEGRADATION_STREAM = 1, 2, 3

Roles = Int[np.ndarray, "splits clips"]
RowIndices = Int[np.ndarray, " rows"]


@dataclass(frozen=True, eq=False)
class Split(Value):
    """The clips of one experiment. It unpacks as `targets, negatives, test`.

    Attributes:
        targets: The labelled clips to enrol.
        negatives: The labelled clips to train against.
        test: The labelled clips to test. A speaker who is not a target is unknown.
        trials: If set, the verification metrics use these trials, not every clip × target pair.
        validation: Labelled clips for `keep_best`, for selection and for `Results.best`.
        cache: The `cache` option of `as_table`, for a sweep that embeds audio.
        audio_by_id: The audio of the test and validation clips, for a sweep over `layers`.
    """

    targets: Table
    negatives: Table | None
    test: Table
    trials: Trials | None = None
    validation: Table | None = None
    cache: bool | None = None
    audio_by_id: Mapping[str, Audio] = field(default_factory=dict, repr=False)

    def __iter__(self) -> Iterator[Table]:
        # An iterator has one element type, and `Table | None` would apply to all three tables.
        return iter((self.targets, cast(Table, self.negatives), self.test))

    def comparable(self) -> "Split":
        """Check that the tables can be compared, and normalize their speaker names.

        Returns:
            A copy in which each speaker's name has one spelling.

        Raises:
            InputError: If a table's dimension or encoder differs from that of `targets`.
        """
        tables = get_split_tables(self)
        for table in tables.values():
            check_comparable(table, self.targets)
        warn_of_band_mismatch(self.targets, self.test)
        return self.replace(**{name: table.normalize_speakers() for name, table in tables.items()})

    def fewer(self, *, shots: int | None = None, negative_speakers: int | None = None) -> "Split":
        """Subsample the enrolment. The sample for a smaller count is a subset of a larger one's.

        Args:
            shots: The number of clips to keep for each target. By default, all.
            negative_speakers: The number of negative speakers to keep. By default, all.

        Returns:
            A split with the same test clips.

        Raises:
            InputError: If a count is not an integer, or is outside the range that the split has.
        """
        targets = self.targets
        if shots is not None:
            rows_by_speaker = _group_rows_by_speaker(targets)
            max_shots = min(len(rows) for rows in rows_by_speaker)
            _require_count("shots", shots, 1, max_shots, targets.source)
            kept_rows = [_shuffle_rows(rows)[:shots] for rows in rows_by_speaker]
            targets = targets[np.concatenate(kept_rows)]
        negatives = self.negatives
        if negative_speakers is not None:
            rows_by_speaker = [] if negatives is None else _group_rows_by_speaker(negatives)
            speaker_count = len(rows_by_speaker)
            _require_count("negative_speakers", negative_speakers, 0, speaker_count, targets.source)
            kept_speakers = _shuffle_rows(np.arange(speaker_count))[:negative_speakers]
            kept_rows = [rows_by_speaker[speaker_index] for speaker_index in kept_speakers]
            if negatives and kept_rows:
                negatives = negatives[np.sort(np.concatenate(kept_rows))]
            else:
                negatives = None
        return self.replace(targets=targets, negatives=negatives)


@dataclass(frozen=True, kw_only=True)
class Protocol(Value):
    """The settings for drawing splits. Targets, negatives and unknown speakers are disjoint.

    Attributes:
        splits: The number of splits. Increasing it does not change the first splits.
        targets: The number of speakers to enrol.
        shots: The number of enrolment clips for each target.
        negative_speakers: The number of negative speakers. By default, half of the speakers who
            are not targets, up to 50. The remaining speakers are unknown.
        negative_clips: The maximum number of clips of each negative speaker.
        test_clips: The maximum number of test clips of each speaker.
        enrol_on: The conditions to enrol from: case-insensitive patterns of sessions or clip ids,
            with the wildcards `*` and `?`.
        test_on: The conditions to test. By default, all that `enrol_on` does not match.
        by_session: Whether to test a target only in sessions that have none of its enrolment clips.
        validation: The fraction of the unknown speakers, and of each target's test clips, to use
            for validation instead. If a target has several sessions, whole sessions are moved.
        crop: The seconds of speech to take from each audio clip, at a random offset.
        degrade: The degradation of the test and validation clips: a kind of `synthesis.augment`,
            or a chain such as `reverb+noise`. The targets' enrolment clips are not degraded.
        degrade_test: The fraction of the test and validation clips to degrade.
        degrade_negatives: The fraction of the negatives' clips to degrade.
        seed: The seed of all random draws.
    """

    splits: int = 10
    targets: int = 5
    shots: int = 6
    negative_speakers: int | None = None
    negative_clips: int = 6
    test_clips: int | None = None
    enrol_on: str | Sequence[str] = ()
    test_on: str | Sequence[str] = ()
    by_session: bool = True
    validation: float = 0.0
    crop: float | None = None
    degrade: str = ""
    degrade_test: float = 1.0
    degrade_negatives: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name in "degrade_test", "degrade_negatives":
            fraction = getattr(self, name)
            if not 0 <= fraction <= 1:
                raise InputError(f"{name} must be a fraction from 0 to 1, not {fraction}")
            if not self.degrade and fraction != getattr(Protocol, name):
                raise InputError(
                    f"{name}={fraction} needs a kind to degrade with: set --degrade (degrade=)"
                )
        if self.degrade:
            check_kinds([self.degrade])
        if not 0 <= self.validation < 1:
            raise InputError(
                f"validation must be a fraction from 0 to below 1, not {self.validation}"
            )
        for name, value in vars(self).items():
            minimum = 0 if name in ("negative_speakers", "seed") else 1
            is_count = type(value) is int and not name.startswith(("validation", "crop", "degrade"))
            if is_count and value < minimum:
                raise InputError(f"{name} must be at least {minimum}, not {value}")

    def roles(self, corpus: Table | Clips) -> Roles:
        """Draw the role of each clip in each split.

        Args:
            corpus: The labelled clips.

        Returns:
            A splits × clips array: 0 unused, 1 enrol, 2 test, 3 negative or 4 validation.

        Raises:
            InputError: If `corpus` has too few speakers or clips, or a condition matches no clip.
        """
        rows_by_speaker = _group_rows_by_speaker(corpus)
        is_enrollable = _match_conditions(corpus, self.enrol_on)
        is_testable = _match_conditions(corpus, self.test_on)
        if self.enrol_on and not self.test_on:
            is_testable = ~is_enrollable
        sessions = self._label_sessions(corpus)
        roles = np.full((self.splits, len(corpus)), UNUSED, np.int8)
        for split_index, split_roles in enumerate(roles):
            random = np.random.default_rng([self.seed, split_index])
            target_count = 0
            non_targets = []
            for speaker_index in random.permutation(len(rows_by_speaker)):
                rows = random.permutation(rows_by_speaker[speaker_index])
                partition = None
                if target_count != self.targets:
                    partition = self._partition_target_rows(
                        rows[is_enrollable[rows]], rows[is_testable[rows]], sessions
                    )
                if partition is None:
                    non_targets.append(rows)
                    continue
                enrolment_rows, test_rows = partition
                split_roles[enrolment_rows] = ENROL
                split_roles[test_rows[: self.test_clips]] = TEST
                target_count += 1
            if target_count != self.targets:
                raise self._build_shortage_error(corpus, target_count, len(rows_by_speaker))

            negative_count = self.negative_speakers
            if negative_count is None:
                negative_count = min(len(non_targets) // 2, MAX_DEFAULT_NEGATIVE_SPEAKERS)
            _require_count("negative_speakers", negative_count, 0, len(non_targets), corpus.source)
            for rank, speaker_index in enumerate(random.permutation(len(non_targets))):
                rows = non_targets[speaker_index]
                if rank < negative_count:
                    split_roles[rows[: self.negative_clips]] = NEGATIVE
                else:
                    split_roles[rows[is_testable[rows]][: self.test_clips]] = TEST
        return self.with_validation(corpus, roles)

    def negative_roles(self, others: Table | Clips) -> Roles:
        """Draw the roles in a corpus of negatives. By default, all its speakers are used.

        Args:
            others: The labelled clips of the negatives.

        Returns:
            A splits × clips array: 0 unused or 3 negative.

        Raises:
            InputError: If `others` has fewer speakers than `negative_speakers`.
        """
        rows_by_speaker = _group_rows_by_speaker(others)
        speaker_count = len(rows_by_speaker)
        negative_count = speaker_count if self.negative_speakers is None else self.negative_speakers
        _require_count("negative_speakers", negative_count, 0, speaker_count, others.source)
        roles = np.full((self.splits, len(others)), UNUSED, np.int8)
        for split_index, split_roles in enumerate(roles):
            random = np.random.default_rng([self.seed, split_index, _NEGATIVE_STREAM])
            for speaker_index in random.permutation(speaker_count)[:negative_count]:
                rows = random.permutation(rows_by_speaker[speaker_index])
                split_roles[rows[: self.negative_clips]] = NEGATIVE
        return roles

    def is_degraded(self, corpus: Table | Clips, roles: Roles) -> Bool[np.ndarray, "splits clips"]:
        """Draw the clips to degrade. The fractions hold for each speaker's clips.

        Args:
            corpus: The labelled clips.
            roles: The role of each clip of `corpus` in each split.

        Returns:
            A splits × clips mask.
        """
        if not self.degrade:
            return np.zeros(roles.shape, bool)
        random = np.random.default_rng([self.seed, 0, _DEGRADATION_STREAM])
        # Systematic sampling: each speaker's clips get evenly spaced quantiles in a random order.
        quantiles = np.empty(len(corpus))
        for rows in _group_rows_by_speaker(corpus):
            quantiles[rows] = (random.permutation(len(rows)) + random.random()) / len(rows)
        fraction_by_role = np.zeros(ROLE_COUNT)
        fraction_by_role[[TEST, VALIDATION]] = self.degrade_test
        fraction_by_role[NEGATIVE] = self.degrade_negatives
        return quantiles[None] < fraction_by_role[roles]

    def with_validation(self, corpus: Table | Clips, roles: Roles) -> Roles:
        """Move the fraction `validation` of the test clips to validation.

        The test keeps a clip of every target, and at least one unknown speaker if it had any.

        Args:
            corpus: The labelled clips.
            roles: The role of each clip of `corpus` in each split. It is not modified.

        Returns:
            The new roles.
        """
        if not self.validation:
            return roles
        roles = roles.copy()
        rows_by_speaker = _group_rows_by_speaker(corpus)
        sessions = self._label_sessions(corpus)
        for split_index, split_roles in enumerate(roles):
            random = np.random.default_rng([self.seed, split_index, _VALIDATION_STREAM])
            unknown_speakers = []
            for rows in rows_by_speaker:
                test_rows = rows[split_roles[rows] == TEST]
                if ENROL in split_roles[rows]:
                    has_several_sessions = len(set(sessions[test_rows])) > 1
                    groups = sessions[test_rows] if has_several_sessions else test_rows
                    validation_groups = self._sample_validation_groups(np.unique(groups), random)
                    split_roles[test_rows[np.isin(groups, validation_groups)]] = VALIDATION
                elif len(test_rows) > 0:
                    unknown_speakers.append(test_rows)
            speaker_indices = np.arange(len(unknown_speakers))
            for speaker_index in self._sample_validation_groups(speaker_indices, random):
                split_roles[unknown_speakers[speaker_index]] = VALIDATION
        return roles

    def _sample_validation_groups(
        self, groups: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Return the fraction `validation` of `groups`, rounded up, but never all of them."""
        group_count = min(math.ceil(self.validation * len(groups)), len(groups) - 1)
        return random.permutation(groups)[: max(0, group_count)]

    def _label_sessions(self, corpus: Table | Clips) -> np.ndarray:
        """Return an integer session label for each clip, unique for a clip without a session."""
        unique_labels = np.arange(len(corpus))
        if not self.by_session or corpus.sessions is None:
            return unique_labels
        _, session_indices = np.unique(corpus.sessions, return_inverse=True)
        return np.where(corpus.sessions == "", unique_labels, len(corpus) + session_indices)

    def _partition_target_rows(
        self, enrollable_rows: RowIndices, testable_rows: RowIndices, sessions: np.ndarray
    ) -> tuple[RowIndices, RowIndices] | None:
        """Return a speaker's enrolment and test rows from disjoint sessions, or None if too few."""
        _, first_positions, session_indices, session_sizes = np.unique(
            sessions[enrollable_rows], return_index=True, return_inverse=True, return_counts=True
        )
        # Sessions are enrolled one after another: in random order, or else the largest first.
        for priorities in first_positions, -session_sizes:
            order = np.lexsort((session_indices, priorities[session_indices]))
            enrolment_rows = enrollable_rows[order][: self.shots]
            test_rows = testable_rows[~np.isin(sessions[testable_rows], sessions[enrolment_rows])]
            if len(enrolment_rows) == self.shots and len(test_rows) > 0:
                return enrolment_rows, test_rows
        return None

    def _build_shortage_error(
        self, corpus: Table | Clips, eligible_count: int, speaker_count: int
    ) -> InputError:
        requirement = f"{self.shots} clips to enrol and more to test"
        remedy = "lower targets or shots"
        if self.by_session and corpus.sessions is not None:
            requirement += " in another session"
            remedy += ", or pass --no-by-session (by_session=False)"
        return InputError(
            f"{corpus.source}: {eligible_count} of {speaker_count} speakers have {requirement}, "
            f"but targets={self.targets}; {remedy}"
        )


def get_split_tables(split: Split) -> dict[str, Table]:
    """Return the tables that `split` has, by field name."""
    return {name: value for name, value in vars(split).items() if isinstance(value, Table)}


def index_audio(table: Table) -> dict[str, Audio]:
    """Return the audio of the clips in `table` by id, except for ids that several clips share."""
    if not table.audio:
        return {}
    ids = table.ids.tolist()
    id_counts = Counter(ids)
    pairs = zip(ids, table.audio, strict=True)
    return {clip_id: audio for clip_id, audio in pairs if audio and id_counts[clip_id] == 1}


def read_roles(path: Path, clip_count: int) -> Roles | None:
    """Return the `roles` array of the .npz table at `path`, or None if it has none."""
    with translate_read_errors(path, "an .npz table"), np.load(path) as arrays:
        if "roles" not in arrays:
            return None
        roles = np.atleast_2d(arrays["roles"])
    has_valid_shape = roles.shape[1:] == (clip_count,) and len(roles) > 0
    if not has_valid_shape or not np.isin(roles, range(ROLE_COUNT)).all():
        raise InputError(f"{path}: `roles` must be splits × {clip_count} integers from 0 to 4")
    return roles


def check_roles(roles: Roles, source: str) -> None:
    """Raise `InputError` if a split in `roles` has no enrolment clips or no test clips."""
    for split_index, split_roles in enumerate(roles):
        if ENROL not in split_roles or TEST not in split_roles:
            raise InputError(f"{source}: split {split_index} needs clips to enrol and to test")


def build_splits(table: Table, roles: Roles) -> list[Split]:
    """Return a split of `table` for each row of `roles`."""
    check_roles(roles, table.source)
    audio_by_id = index_audio(table)
    splits = []
    for split_roles in roles:
        negatives = table[split_roles == NEGATIVE] if NEGATIVE in split_roles else None
        test = table[split_roles == TEST].drop_audio()
        validation = None
        if VALIDATION in split_roles:
            validation = table[split_roles == VALIDATION].drop_audio()
        targets = table[split_roles == ENROL]
        splits.append(
            Split(targets, negatives, test, validation=validation, audio_by_id=audio_by_id)
        )
    return splits


def trial_split(table: Table, trials: Trials, *, unknowns: Table | None = None) -> Split:
    """Build a split that enrols a trial list's left clips and tests the right, as Vox1-O* does.

    Args:
        table: The labelled clips that `trials` names.
        trials: A clip-to-clip trial list. Only its `one_sided` trials are used, each as its right
            clip against the speaker of its left clip.
        unknowns: Clips of other speakers, which are added to the test for the open-set metrics.

    Returns:
        A split with trials and without negatives.

    Raises:
        InputError: If `table` is unlabelled or lacks a clip that `trials` names.
    """
    trials = trials.one_sided()
    left_rows, right_rows = trials.rows_in(table)
    left_speakers = table.require_speakers()[left_rows]
    speaker_trials = Trials(left_speakers, trials.right, trials.same, trials.source)
    test = table[np.unique(right_rows)]
    if unknowns is not None:
        # Without the prefix, an id collision would rename the clips that the trials refer to.
        ids = np.strings.add("unknown/", unknowns.ids)
        test = concatenate([test, unknowns.replace(ids=ids)])
    return Split(table[np.unique(left_rows)], None, test, speaker_trials)


def _group_rows_by_speaker(corpus: Table | Clips) -> list[RowIndices]:
    """Return each speaker's row indices, sorted by speaker name and then by clip id."""
    speakers = corpus.require_speakers()
    order = np.lexsort((corpus.ids, speakers))
    _, starts = np.unique(speakers[order], return_index=True)
    return np.split(order, starts[1:])


def _match_conditions(
    corpus: Table | Clips, conditions: str | Sequence[str]
) -> Bool[np.ndarray, " clips"]:
    """Return which clips have an id or a session that matches `conditions`; all if it is empty."""
    is_selected = np.full(len(corpus), not conditions)
    columns = [corpus.ids] if corpus.sessions is None else [corpus.ids, corpus.sessions]
    patterns = [conditions] if isinstance(conditions, str) else conditions
    for pattern in patterns:
        regex = re.compile(fnmatch.translate(pattern), re.IGNORECASE)
        is_match = np.vectorize(regex.match, otypes=[bool])(columns).any(axis=0)
        if not is_match.any():
            examples = ", ".join(np.unique(columns[-1])[:8])
            raise InputError(
                f"{corpus.source}: no session or clip id matches {pattern!r}; it has {examples}"
            )
        is_selected |= is_match
    return is_selected


def _shuffle_rows(rows: RowIndices) -> RowIndices:
    return np.random.default_rng(0).permutation(rows)


def _require_count(name: str, count: int, minimum: int, maximum: int, source: str) -> None:
    if not isinstance(count, int | np.integer) or not minimum <= count <= maximum:
        raise InputError(f"{source}: {name} can be from {minimum} to {maximum} here, not {count!r}")
