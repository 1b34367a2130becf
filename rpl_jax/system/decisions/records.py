"""The results of identification and verification, with their scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike, write_file_atomically
from rpl_jax.evaluation.metrics import named_columns, row_blocks
from rpl_jax.system.decisions.probability import Confidence

# With less speech than this, many of a speaker's true clips score below the threshold.
SHORT_SECONDS = 1.0
MAX_NAMES_IN_REPR = 10


class Decision(NamedTuple):
    """The identification of one clip.

    Attributes:
        id: The clip's id.
        speaker: The identified speaker, or None if the clip is rejected.
        score: The best speaker's score.
        top: The best (speaker, score) pairs, best first.
        reason: Why the clip is rejected: "unknown voice", "no speech", "too short to be sure",
            "unlike the enrolment", "several voices" or "no threshold". It is None otherwise.
        probability: The probability that the first speaker in `top` is correct, whether or not the
            clip is rejected. It is None until `calibrate` fits it.
    """

    id: str
    speaker: str | None
    score: float
    top: list[tuple[str, float]]
    reason: str | None = None
    probability: float | None = None


class Verification(NamedTuple):
    """The verification of a claimed identity for one clip.

    Attributes:
        id: The clip's id.
        accepted: Whether the clip is accepted as the claimed speaker's.
        score: The clip's score for the claimed speaker.
        reason: Why the claim is rejected: a reason of `Decision`, or "another speaker". It is None
            if the claim is accepted.
        probability: The probability in `Decision` if the claimed speaker is the best one, and
            otherwise None.
    """

    id: str
    accepted: bool
    score: float
    reason: str | None = None
    probability: float | None = None


@dataclass(frozen=True, eq=False)
class Decisions(Value):
    """A sequence of `Decision`s in input order. Without a threshold, every clip is named.

    The best speaker is the one whose score is furthest above their threshold. Clips without speech
    and those marked in `unlike` or `several` are rejected regardless of their scores.

    Attributes:
        ids: Each clip's id.
        speakers: The enrolled names, in the order of the score columns.
        scores: The score of each clip for each speaker.
        speech_seconds: Each clip's duration of speech, or NaN where it is unknown.
        unlike: The mask of the clips that are unlike all the enrolled speech.
        threshold: The score that a clip must exceed to be named, or None for a closed set.
        top_k: The number of speakers in each decision's `top`.
        margins: The amount added to `threshold` for each speaker. It is empty if all are 0.
        several: The mask of the clips with multiple speakers, or None if that was not checked.
        confidence: The mapping from scores to probabilities, or None.
    """

    ids: np.ndarray
    speakers: tuple[str, ...]
    scores: Float[np.ndarray, "clips targets"]
    speech_seconds: Float[np.ndarray, " clips"]
    unlike: Bool[np.ndarray, " clips"]
    threshold: float | None
    top_k: int = 3
    margins: tuple[float, ...] = ()
    several: Bool[np.ndarray, " clips"] | None = None
    confidence: Confidence | None = None

    @cached_property
    def best_levels(self) -> Float[np.ndarray, " clips"]:
        """Each clip's highest score after subtracting margins, to compare with `threshold`."""
        return np.concatenate([block.max(axis=1) for _, block in self._iterate_adjusted_scores()])

    @cached_property
    def columns(self) -> Int[np.ndarray, " clips"]:
        """The score column of each clip's speaker, or -1 for a rejection."""
        blocks = self._iterate_adjusted_scores()
        columns = np.concatenate([named_columns(block, self.threshold) for _, block in blocks])
        return np.where(self._is_excluded, -1, columns)

    @property
    def probabilities(self) -> Float[np.ndarray, " clips"] | None:
        """The probability that each clip's best speaker is correct, or None if uncalibrated."""
        if self.confidence is None:
            return None
        probabilities = self.confidence(self.best_levels, self.speech_seconds)
        return np.where(self._is_excluded, 0, probabilities)

    @property
    def _is_excluded(self) -> Bool[np.ndarray, " clips"]:
        """The mask of the clips that are rejected regardless of their scores."""
        is_open_set = self.threshold is not None
        is_excluded = ((self.speech_seconds == 0) | self.unlike) & is_open_set
        return is_excluded if self.several is None else is_excluded | self.several

    @property
    def names(self) -> list[str | None]:
        """Each clip's speaker, or None for a rejection."""
        return np.array([*self.speakers, None], object)[self.columns].tolist()

    @property
    def reasons(self) -> list[str | None]:
        """The reason why each clip was rejected, or None if it was named."""
        # The first mask that includes a clip determines its reason.
        masks = {
            None: self.columns >= 0,
            "no speech": self.speech_seconds == 0,
            "several voices": np.zeros(len(self), bool) if self.several is None else self.several,
            "no threshold": np.full(len(self), self.threshold == math.inf),
            "too short to be sure": self.speech_seconds < SHORT_SECONDS,
            "unlike the enrolment": self.unlike,
            "unknown voice": self.columns < 0,
        }
        reason_indices = np.argmax(list(masks.values()), axis=0)
        return np.array(list(masks), object)[reason_indices].tolist()

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> Decision:
        return next(iter(self._select_rows([row])))

    def __iter__(self) -> Iterator[Decision]:
        speakers = np.array(self.speakers, object)
        names = self.names
        reasons = self.reasons
        probabilities = [None] * len(self)
        if self.confidence is not None:
            probabilities = np.asarray(self.probabilities).tolist()
        for rows, block in self._iterate_adjusted_scores():
            top_columns = _find_top_columns(block, max(1, self.top_k))
            for clip_id, name, top_speakers, top_scores, reason, probability in zip(
                self.ids[rows].tolist(),
                names[rows],
                speakers[top_columns].tolist(),
                np.take_along_axis(self.scores[rows], top_columns, axis=1).tolist(),
                reasons[rows],
                probabilities[rows],
                strict=True,
            ):
                top = list(zip(top_speakers, top_scores, strict=True))
                yield Decision(clip_id, name, top_scores[0], top, reason, probability)

    def __repr__(self) -> str:
        names = self._select_rows(slice(MAX_NAMES_IN_REPR)).names
        ellipsis = ", ..." if len(self) > MAX_NAMES_IN_REPR else ""
        return f"Decisions([{', '.join(map(repr, names))}{ellipsis}])"

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the decisions to an .npz file.

        Its arrays are `scores`, `speakers`, `ids`, `decisions` and `reasons`, with "" for None,
        and `probabilities` if the model is calibrated.

        Args:
            path: The file to write.
            overwrite: Whether to replace an existing file. An input file is never replaced.

        Raises:
            InputError: If `path` is in use or cannot be written.
        """
        arrays = {
            "scores": self.scores,
            "speakers": np.array(self.speakers),
            "ids": self.ids,
            "decisions": np.array([name or "" for name in self.names]),
            "reasons": np.array([reason or "" for reason in self.reasons]),
        }
        probabilities = self.probabilities
        if probabilities is not None:
            arrays["probabilities"] = probabilities
        with (
            write_file_atomically(path, overwrite=overwrite) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, **arrays)  # type: ignore[arg-type]

    def _iterate_adjusted_scores(self) -> Iterator[tuple[slice, Float[np.ndarray, "rows targets"]]]:
        """Yield each block of rows with its scores less the margins."""
        margins = np.array([self.margins], np.float32)
        for rows in row_blocks(self.scores):
            scores = self.scores[rows]
            yield rows, scores - margins if self.margins else scores

    def _select_rows(self, rows: list[int] | slice) -> Self:
        return self.replace(
            ids=self.ids[rows],
            scores=self.scores[rows],
            speech_seconds=self.speech_seconds[rows],
            unlike=self.unlike[rows],
            several=None if self.several is None else self.several[rows],
        )


def _find_top_columns(
    scores: Float[np.ndarray, "rows targets"], count: int
) -> Int[np.ndarray, "rows top"]:
    """Return the columns of each row's `count` highest `scores`, with ties in column order."""
    if 10 * count > scores.shape[1]:
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    # Repeated argmax is faster than sorting when `count` is small.
    remaining_scores = scores.astype(np.result_type(scores, np.float32))
    top_columns = []
    for _ in range(count):
        best_columns = remaining_scores.argmax(axis=1)
        remaining_scores[np.arange(len(scores)), best_columns] = -np.inf
        top_columns.append(best_columns)
    return np.stack(top_columns, axis=1)
