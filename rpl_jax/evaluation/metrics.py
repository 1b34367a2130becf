"""Verification and open-set identification metrics, computed in O(n log n) time.

`scores` has a row per clip and a column per target. `labels` contains the column of each clip's
speaker, or -1 for an unknown speaker. Rates are fractions, not percentages. Tied scores cross a
threshold together, so the order of the rows never affects a result.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rpl_jax.core.values import Record
from rpl_jax.data.vectors import Labels
from rpl_jax.errors import InputError

Scores = Float[np.ndarray, "clips targets"]

_MAX_BLOCK_SCORES = 1 << 20


class Curve(NamedTuple):
    """The vertices of an operating curve, from rejecting everything to accepting everything.

    Attributes:
        false_accepts: The false-accept rate at each vertex.
        hits: The hit rate at each vertex, which is 1 minus the miss rate.
    """

    false_accepts: Float[np.ndarray, " points"]
    hits: Float[np.ndarray, " points"]

    def area(self) -> float:
        """Compute the area under the curve.

        Returns:
            The area by the trapezoidal rule, from 0 to 1.
        """
        return float(np.trapezoid(self.hits, self.false_accepts))

    def eer(self) -> float:
        """Compute the equal error rate.

        Returns:
            The rate at which the false-accept and miss rates cross, interpolated linearly.
        """
        misses = 1 - self.hits
        return float(np.interp(0, self.false_accepts - misses, self.false_accepts))

    def hits_at(self, false_accept_rate: float) -> float:
        """Compute the hit rate at a false-accept rate.

        Args:
            false_accept_rate: The maximum false-accept rate.

        Returns:
            The highest hit rate of any threshold that does not exceed `false_accept_rate`.

        Raises:
            InputError: If `false_accept_rate` is outside [0, 1].
        """
        if not 0 <= false_accept_rate <= 1:
            raise InputError(f"false_accept_rate must be from 0 to 1, not {false_accept_rate}")
        return float(self.hits[self.false_accepts <= false_accept_rate + 1e-12].max())

    def min_dcf(self, p_target: float = 0.1) -> float:
        """Compute the normalized minimum detection cost, with both error costs equal to 1.

        Args:
            p_target: The prior probability of a target trial.

        Returns:
            The minimum over thresholds of `p_target * misses + (1 - p_target) * false_accepts`,
            divided by the cost of the best constant decision.

        Raises:
            InputError: If `p_target` is not strictly between 0 and 1.
        """
        if not 0 < p_target < 1:
            raise InputError(f"p_target must be between 0 and 1, not {p_target}")
        costs = p_target * (1 - self.hits) + (1 - p_target) * self.false_accepts
        return float(costs.min() / min(p_target, 1 - p_target))


@dataclass(frozen=True, kw_only=True)
class Metrics(Record):
    """The result of an evaluation. Read a metric as `metrics.eer` or as `metrics["eer"]`.

    A metric is None if it is undefined for the test clips, as OSCR is without unknown speakers.

    Attributes:
        eer: The equal error rate over the verification trials.
        min_dcf: The normalized minimum detection cost over the verification trials.
        actual_dcf: The normalized detection cost of calibrated scores at the Bayes threshold.
        cllr: The log-likelihood-ratio cost of calibrated scores, in bits.
        accuracy: The fraction of target clips whose highest score is for the correct speaker.
        auroc: The area under the ROC curve for separating target clips from unknown clips.
        oscr: The area under the open-set classification rate curve.
        open_set_error: 1 − `oscr`.
        dir_at_far: The detection and identification rate at a false-accept rate of 1%.
        false_accepts: The fraction of unknown speakers' clips that are accepted at the threshold.
        misses: The fraction of target clips that are rejected or misidentified at the threshold.
    """

    eer: float | None
    min_dcf: float | None
    actual_dcf: float | None = None
    cllr: float | None = None
    accuracy: float | None
    auroc: float | None
    oscr: float | None
    open_set_error: float | None
    dir_at_far: float | None
    false_accepts: float | None
    misses: float | None


def row_blocks(scores: np.ndarray) -> list[slice]:
    """Partition the rows of a score matrix into blocks, to bound the size of temporary arrays.

    Args:
        scores: An array with a row per clip.

    Returns:
        At least one slice. Each selects about a million scores at most, or a single row.
    """
    rows_per_block = 1
    if scores.size:
        scores_per_row = scores.size // len(scores)
        rows_per_block = max(1, _MAX_BLOCK_SCORES // scores_per_row)
    starts = range(0, max(1, len(scores)), rows_per_block)
    return [slice(start, start + rows_per_block) for start in starts]


def roc_curve(positives: ArrayLike, negatives: ArrayLike) -> Curve:
    """Compute the ROC curve of two sets of scores.

    >>> roc_curve([2, 3, 4], [0, 1, 2]).eer()
    0.16666666666666669

    Args:
        positives: The scores that should be accepted.
        negatives: The scores that should be rejected.

    Returns:
        The hit rate on `positives` against the false-accept rate on `negatives`.

    Raises:
        InputError: If either set is empty or contains NaN.
    """
    return _compute_curve(np.ravel(positives), [np.ravel(negatives)], np.size(positives))


def trial_curve(scores: Scores, labels: Labels) -> Curve:
    """Compute the ROC curve of the verification trials, which pair every clip with every target.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.

    Returns:
        The hit rate on target trials against the false-accept rate on non-target trials.

    Raises:
        InputError: If the inputs are invalid, or lack target or non-target trials.
    """
    scores, labels = _validate_inputs(scores, labels)
    columns = np.arange(scores.shape[1])[None]
    target_rows = np.flatnonzero(labels >= 0)
    target_scores = scores[target_rows, labels[target_rows]]
    nontarget_blocks = (scores[rows][labels[rows, None] != columns] for rows in row_blocks(scores))
    return _compute_curve(target_scores, nontarget_blocks, len(target_rows))


def oscr_curve(scores: Scores, labels: Labels) -> Curve:
    """Compute the open-set classification rate (OSCR) curve.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.

    Returns:
        The fraction of target clips that are accepted and correctly identified, against the
        fraction of unknown speakers' clips that are accepted.

    Raises:
        InputError: If the inputs are invalid, or lack clips of targets or of unknown speakers.
    """
    scores, labels = _validate_inputs(scores, labels)
    is_target = labels >= 0
    target_count = int(is_target.sum())
    if not 0 < target_count < len(labels):
        raise InputError(
            "OSCR needs clips of both targets and unknown speakers, but labels has "
            f"{target_count} and {len(labels) - target_count}"
        )
    top_scores = scores.max(axis=1)
    is_correct = scores.argmax(axis=1) == labels
    return _compute_curve(top_scores[is_correct], [top_scores[~is_target]], target_count)


def eer(scores: Scores, labels: Labels) -> float:
    """Compute the equal error rate over every clip × target trial.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.

    Returns:
        The rate at which false accepts and misses are equally frequent.

    Raises:
        InputError: If the inputs are invalid, or lack target or non-target trials.
    """
    return trial_curve(scores, labels).eer()


def min_dcf(scores: Scores, labels: Labels, *, p_target: float = 0.1) -> float:
    """Compute the normalized minimum detection cost over every clip × target trial.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.
        p_target: The prior probability of a target trial.

    Returns:
        The cost as `Curve.min_dcf` defines it.

    Raises:
        InputError: If the inputs are invalid, or lack target or non-target trials.
    """
    return trial_curve(scores, labels).min_dcf(p_target)


def accuracy(scores: Scores, labels: Labels) -> float:
    """Compute the closed-set identification accuracy.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.

    Returns:
        The fraction of target clips whose highest score is for the correct speaker.

    Raises:
        InputError: If the inputs are invalid, or there are no target clips.
    """
    scores, labels = _validate_inputs(scores, labels)
    is_target = labels >= 0
    if not is_target.any():
        raise InputError("accuracy needs clips of the targets, but labels has none")
    is_correct = scores.argmax(axis=1) == labels
    return float(is_correct[is_target].mean())


def auroc(scores: Scores, labels: Labels) -> float:
    """Measure how well each clip's highest score separates targets from unknown speakers.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.

    Returns:
        The area under the ROC curve, with the target clips as positives.

    Raises:
        InputError: If the inputs are invalid, or lack clips of targets or of unknown speakers.
    """
    scores, labels = _validate_inputs(scores, labels)
    top_scores = scores.max(axis=1)
    is_target = labels >= 0
    return roc_curve(top_scores[is_target], top_scores[~is_target]).area()


def oscr(scores: Scores, labels: Labels) -> float:
    """Compute the open-set classification rate. The open-set error is 1 − OSCR.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.

    Returns:
        The area under `oscr_curve`.

    Raises:
        InputError: If the inputs are invalid, or lack clips of targets or of unknown speakers.
    """
    return oscr_curve(scores, labels).area()


def dir_at_far(scores: Scores, labels: Labels, far: float = 0.01) -> float:
    """Compute the detection and identification rate at a false-accept rate.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.
        far: The maximum fraction of unknown speakers' clips to accept.

    Returns:
        The fraction of target clips that are accepted and correctly identified.

    Raises:
        InputError: If the inputs are invalid, or lack clips of targets or of unknown speakers.
    """
    return oscr_curve(scores, labels).hits_at(far)


def validation_error(scores: Scores, labels: Labels, criterion: str = "open_set_error") -> float:
    """Compute the error that validation minimizes.

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.
        criterion: `open_set_error`, `eer` or `min_dcf`. Without unknown speakers,
            `open_set_error` falls back to the EER.

    Returns:
        The value of `criterion`.

    Raises:
        InputError: If the inputs are invalid, or `criterion` is undefined for them.
    """
    if criterion == "open_set_error" and (np.asarray(labels) < 0).any():
        return 1 - oscr(scores, labels)
    return min_dcf(scores, labels) if criterion == "min_dcf" else eer(scores, labels)


def named_columns(scores: Scores, threshold: float | None) -> Labels:
    """Identify each clip from its scores.

    Args:
        scores: A row per clip and a column per target.
        threshold: The score that a clip must exceed to be accepted, or None to accept every clip.

    Returns:
        The column of each clip's highest score, or -1 if the clip is rejected.
    """
    best_columns = scores.argmax(axis=1)
    if threshold is None:
        return best_columns
    return np.where(scores.max(axis=1) > threshold, best_columns, -1)


def evaluate(
    scores: Scores,
    labels: Labels,
    *,
    threshold: float | None = None,
    named: Labels | None = None,
    p_target: float = 0.1,
) -> Metrics:
    """Compute every metric except Cllr and actual DCF, which need `rpl_jax.measure`.

    >>> evaluate(np.array([[0.9, 0.1], [0.2, 0.8], [0.3, 0.4]]), np.array([0, 1, -1])).oscr
    1.0

    Args:
        scores: A row per clip and a column per target.
        labels: The column of each clip's speaker, or -1 for an unknown speaker.
        threshold: The decision threshold. False accepts and misses need this or `named`.
        named: The predicted column of each clip, or -1 for a rejection. It overrides `threshold`.
        p_target: The prior probability of a target trial, for the detection cost.

    Returns:
        The metrics, with None for each that is undefined for these clips.

    Raises:
        InputError: If `labels` are not columns of `scores`, or `scores` contains NaN.
    """
    scores, labels = _validate_inputs(scores, labels)
    is_target = labels >= 0
    has_targets = is_target.any()
    has_unknowns = not is_target.all()
    has_both_trial_kinds = 0 < is_target.sum() < scores.size
    detection_curve = trial_curve(scores, labels) if has_both_trial_kinds else None
    open_set_curve = oscr_curve(scores, labels) if has_targets and has_unknowns else None
    open_set_area = open_set_curve.area() if open_set_curve else None

    if named is None and threshold is not None:
        named = named_columns(scores, threshold)
    false_accepts = None
    if named is not None and has_unknowns:
        false_accepts = float((named >= 0)[~is_target].mean())
    misses = None
    if named is not None and has_targets:
        misses = float((named != labels)[is_target].mean())

    return Metrics(
        eer=detection_curve.eer() if detection_curve else None,
        min_dcf=detection_curve.min_dcf(p_target) if detection_curve else None,
        accuracy=accuracy(scores, labels) if has_targets else None,
        auroc=auroc(scores, labels) if open_set_curve else None,
        oscr=open_set_area,
        open_set_error=None if open_set_area is None else 1 - open_set_area,
        dir_at_far=open_set_curve.hits_at(0.01) if open_set_curve else None,
        false_accepts=false_accepts,
        misses=misses,
    )


def _validate_inputs(scores: ArrayLike, labels: ArrayLike) -> tuple[Scores, Labels]:
    """Return `scores` and `labels` as arrays, or raise unless each row has a valid label."""
    scores = np.asarray(scores)
    labels = np.asarray(labels)
    if not _has_valid_labels(scores, labels):
        raise InputError(
            "labels must contain a column of scores, or -1, for each row of scores; got scores of "
            f"shape {scores.shape} and {labels.dtype} labels of shape {labels.shape}; for trials "
            "marked true or false, use roc_curve(scores[same], scores[~same])"
        )
    return scores, labels.astype(int, copy=False)


def _has_valid_labels(scores: np.ndarray, labels: np.ndarray) -> bool:
    if scores.ndim != 2 or labels.shape != (len(scores),) or labels.dtype.kind not in "iuf":
        return False
    has_fractions = labels.dtype.kind == "f" and (labels % 1).any()
    return not has_fractions and not (labels >= scores.shape[1]).any()


def _compute_curve(
    positives: np.ndarray, negative_blocks: Iterable[np.ndarray], target_count: int
) -> Curve:
    """Compute the curve on which accepting all of `positives` hits that many of `target_count`."""
    # The curve turns only at the score of a positive. Each distinct score gives two vertices:
    # column 0 accepts the scores that equal it, and column 1 rejects them.
    thresholds, tie_counts = np.unique(positives, return_counts=True)
    rejected_negatives = np.zeros((len(thresholds), 2), int)
    negative_count = 0
    for block in negative_blocks:
        sorted_negatives = np.sort(block)
        # NaN sorts last.
        if np.isnan(thresholds).any() or np.isnan(sorted_negatives[-1:]).any():
            raise InputError("the scores contain NaN")
        rejected_negatives[:, 0] += np.searchsorted(sorted_negatives, thresholds, "left")
        rejected_negatives[:, 1] += np.searchsorted(sorted_negatives, thresholds, "right")
        negative_count += len(sorted_negatives)
    if not negative_count or not target_count:
        raise InputError(
            "a curve needs both target and non-target scores, but got "
            f"{target_count} and {negative_count}"
        )
    cumulative_counts = tie_counts.cumsum()
    rejected_positives = np.stack([cumulative_counts - tie_counts, cumulative_counts], axis=1)

    # Add the two end points, and order the vertices from the highest threshold to the lowest.
    rejection_counts = np.concatenate([[0], rejected_negatives.ravel(), [negative_count]])[::-1]
    miss_counts = np.concatenate([[0], rejected_positives.ravel(), [len(positives)]])[::-1]
    return Curve(
        false_accepts=1 - rejection_counts / negative_count,
        hits=(len(positives) - miss_counts) / target_count,
    )
