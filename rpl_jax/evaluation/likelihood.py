"""Calibration of scores to log-likelihood ratios (LLRs), and its metrics: Cllr and actual DCF."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

TrialValues = Float[np.ndarray, " trials"]
TrialMask = Bool[np.ndarray, " trials"]
TrialIndices = Int[np.ndarray, " trials"]
# Class 0 is the non-target trials, and class 1 is the target trials.
Histogram = Float[np.ndarray, "*folds classes bins"]
# The slope and the offset that map each fold's scores to LLRs.
Calibration = Float[np.ndarray, "folds 2"]

_FOLD_COUNT = 5
_BIN_COUNT = 2048
_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-4


class TrialBlock(NamedTuple):
    """A block of trials, with the cross-validation fold of each."""

    scores: TrialValues
    is_target: TrialMask
    folds: TrialIndices

    def compute_llrs(self, calibration: Calibration) -> TrialValues:
        """Return the LLR of each trial under the row of `calibration` for its fold."""
        slopes, offsets = calibration.T
        return slopes[self.folds] * self.scores + offsets[self.folds]


def assign_folds(groups: TrialIndices, is_target: TrialMask) -> TrialIndices:
    """Return a fold for each trial, such that trials with equal `groups` share a fold.

    The groups that contain a target trial are distributed evenly over the folds.
    """
    has_targets = np.bincount(groups, is_target) > 0
    group_ranks = np.argsort(~has_targets, kind="stable").argsort()
    group_folds = (group_ranks % _FOLD_COUNT).astype(np.int8)
    return group_folds[groups]


def fit_held_out_calibration(
    blocks: Iterable[TrialBlock], min_score: float, max_score: float
) -> Calibration | None:
    """Fit each fold's slope and offset to the trials of the other folds.

    The fit is a logistic regression with both classes weighted equally. It uses Platt's smoothed
    targets, which keep the slope finite.

    Args:
        blocks: The trials.
        min_score: A lower bound on the scores in `blocks`.
        max_score: An upper bound on the scores in `blocks`.

    Returns:
        The calibration, or None if holding out some fold leaves a class with no trials.
    """
    counts, score_sums = _compute_histograms(blocks, min_score, max_score)
    calibration = []
    for held_out_fold in range(_FOLD_COUNT):
        is_training_fold = np.arange(_FOLD_COUNT) != held_out_fold
        training_counts = counts[is_training_fold].sum(axis=0)
        has_both_classes = training_counts.any(axis=1).all()
        if not has_both_classes:
            return None
        training_sums = score_sums[is_training_fold].sum(axis=0)
        calibration.append(_fit_affine_map(training_counts, training_sums))
    return np.array(calibration)


def compute_calibration_costs(
    blocks: Iterable[tuple[TrialValues, TrialMask]], p_target: float = 0.1
) -> tuple[float, float]:
    """Return the Cllr in bits and the actual DCF of `blocks` of (LLRs, target mask) pairs.

    The actual DCF is the normalized detection cost at the Bayes threshold for the prior
    `p_target`, with both error costs equal to 1.

    >>> compute_calibration_costs([(np.zeros(3), np.array([True, False, False]))])
    (1.0, 1.0)
    """
    threshold = np.log((1 - p_target) / p_target)
    # Each total has two elements: the target trials' and the non-target trials'.
    trial_counts = np.zeros(2)
    log_losses = np.zeros(2)
    error_counts = np.zeros(2)
    for llrs, is_target in blocks:
        target_llrs = llrs[is_target]
        nontarget_llrs = llrs[~is_target]
        trial_counts += [len(target_llrs), len(nontarget_llrs)]
        log_losses += [np.logaddexp(0, -target_llrs).sum(), np.logaddexp(0, nontarget_llrs).sum()]
        error_counts += [np.sum(target_llrs < threshold), np.sum(nontarget_llrs >= threshold)]
    cllr = (log_losses / trial_counts).mean() / np.log(2)
    detection_cost = (error_counts / trial_counts) @ [p_target, 1 - p_target]
    return float(cllr), float(detection_cost / min(p_target, 1 - p_target))


def _compute_histograms(
    blocks: Iterable[TrialBlock], min_score: float, max_score: float
) -> tuple[Histogram, Histogram]:
    """Return the count and the sum of the scores in narrow bins, so a fit takes constant time."""
    shape = (_FOLD_COUNT, 2, _BIN_COUNT)
    counts = np.zeros(shape)
    score_sums = np.zeros(shape)
    score_range = (max_score - min_score) or 1
    for scores, is_target, folds in blocks:
        flat_indices = ((scores - min_score) / score_range * (_BIN_COUNT - 1)).astype(np.intp)
        flat_indices += (2 * folds + is_target).astype(np.intp) * _BIN_COUNT
        counts += np.bincount(flat_indices, minlength=counts.size).reshape(shape)
        score_sums += np.bincount(flat_indices, scores, minlength=counts.size).reshape(shape)
    return counts, score_sums


def _fit_affine_map(counts: Histogram, score_sums: Histogram) -> tuple[float, float]:
    """Return the slope and the offset that map the binned scores to LLRs."""
    nonempty_bins = np.nonzero(counts)
    labels = nonempty_bins[0]
    mean_scores = score_sums[nonempty_bins] / counts[nonempty_bins]
    class_sizes = counts.sum(axis=1)[labels]
    weights = counts[nonempty_bins] / class_sizes
    platt_targets = (labels * class_sizes + 1) / (class_sizes + 2)

    # An infinite scale gives constant scores a slope of 0.
    scores_vary = np.ptp(mean_scores) > 1e-9 * abs(mean_scores[0])
    scale = mean_scores.std() if scores_vary else np.inf
    location = mean_scores.mean()
    features = np.stack([(mean_scores - location) / scale, np.ones_like(mean_scores)], axis=1)
    slope, offset = fit_logistic_regression(features, platt_targets, weights)
    return float(slope / scale), float(offset - slope * location / scale)


def fit_logistic_regression(
    features: Float[np.ndarray, "rows features"],
    targets: np.ndarray,
    weights: np.ndarray | float = 1,
    ridge: np.ndarray | float = 0,
) -> Float[np.ndarray, " features"]:
    """Fit a logistic regression by Newton's method with step halving.

    Args:
        features: The design matrix. Include a column of ones for an intercept.
        targets: The target probability of each row, from 0 to 1.
        weights: The weight of each row, or one weight for all.
        ridge: The L2 penalty on each coefficient, or one penalty for all.

    Returns:
        The coefficient of each column of `features`.
    """

    def compute_loss(coefficients: np.ndarray) -> float:
        logits = features @ coefficients
        cross_entropies = np.logaddexp(0, logits) - targets * logits
        return np.sum(weights * cross_entropies) + np.sum(ridge * coefficients**2) / 2

    coefficients = np.zeros(features.shape[1])
    loss = compute_loss(coefficients)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = (1 + np.tanh(features @ coefficients / 2)) / 2
        gradient = features.T @ (weights * (probabilities - targets)) + ridge * coefficients
        hessian = (features.T * weights * probabilities * (1 - probabilities)) @ features
        hessian = hessian + (ridge + 1e-12) * np.eye(len(coefficients))
        step = np.linalg.solve(hessian, gradient)
        next_loss = compute_loss(coefficients - step)
        while next_loss > loss:
            step /= 2
            next_loss = compute_loss(coefficients - step)
        coefficients = coefficients - step
        loss = next_loss
        if np.abs(step).max() < _NEWTON_TOLERANCE:
            break
    return coefficients
