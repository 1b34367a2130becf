import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

import rpl_jax
from rpl_jax import InputError
from rpl_jax.evaluation import metrics


@st.composite
def draw_scores_and_labels(draw):
    """Draw scores with many ties, and labels with both targets and unknown speakers."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    clip_count = draw(st.integers(2, 40))
    target_count = draw(st.integers(1, 4))
    labels = np.concatenate([[0, -1], rng.integers(-1, target_count, clip_count - 2)])
    distinct_score_count = draw(st.sampled_from([1, 3, 1000]))
    scores = rng.integers(0, distinct_score_count, (clip_count, target_count))
    target_margin = draw(st.integers(0, 2))
    return scores + target_margin * (labels[:, None] == np.arange(target_count)), labels


@given(draw_scores_and_labels())
def test_metrics_agree_with_scikit_learn(case):
    scores, labels = case
    result = metrics.evaluate(scores, labels, p_target=0.3)
    is_target_trial = (labels[:, None] == np.arange(scores.shape[1])).ravel()
    false_accepts, hits, _ = sklearn_metrics.roc_curve(
        is_target_trial, scores.ravel(), drop_intermediate=False
    )
    assert result.eer == pytest.approx(np.interp(0, false_accepts + hits - 1, false_accepts))
    assert result.min_dcf == pytest.approx((0.3 * (1 - hits) + 0.7 * false_accepts).min() / 0.3)
    is_target = labels >= 0
    expected_auroc = sklearn_metrics.roc_auc_score(is_target, scores.max(axis=1))
    assert result.auroc == pytest.approx(expected_auroc)
    predictions = scores.argmax(axis=1)
    expected_accuracy = sklearn_metrics.accuracy_score(labels[is_target], predictions[is_target])
    assert result.accuracy == pytest.approx(expected_accuracy)


@given(draw_scores_and_labels())
def test_oscr_counts_pairs_with_ties_as_half(case):
    scores, labels = case
    top_scores = scores.max(axis=1)
    is_target = labels >= 0
    differences = top_scores[is_target, None] - top_scores[None, ~is_target]
    pair_credits = (np.sign(differences) + 1) / 2
    is_correct = (scores.argmax(axis=1) == labels)[is_target]
    expected = (pair_credits * is_correct[:, None]).mean()
    assert metrics.oscr(scores, labels) == pytest.approx(expected)


@given(draw_scores_and_labels())
def test_metrics_are_independent_of_row_order(case):
    scores, labels = case
    assert metrics.evaluate(scores[::-1], labels[::-1]) == metrics.evaluate(scores, labels)


def test_error_rates_at_a_threshold():
    scores = np.array([[0.9, 0.1], [0.8, 0.2], [0.1, 0.5], [0.6, 0.0], [0.1, 0.2]])
    result = metrics.evaluate(scores, np.array([0, 1, 1, -1, -1]), threshold=0.5)
    assert result.false_accepts == pytest.approx(1 / 2)
    assert result.misses == pytest.approx(2 / 3)


def test_undefined_metrics_are_none():
    targets_only = metrics.evaluate(np.eye(2), np.array([0, 1]), threshold=0.5)
    assert targets_only.accuracy == 1
    assert targets_only.oscr is None
    assert targets_only.auroc is None
    assert targets_only.false_accepts is None

    impostors_only = metrics.evaluate(np.eye(2), np.array([-1, -1]), threshold=0.5)
    assert impostors_only.eer is None
    assert impostors_only.accuracy is None
    assert impostors_only.false_accepts == 1


def test_nan_scores_are_rejected():
    with pytest.raises(InputError, match="NaN"):
        metrics.eer(np.array([[1, np.nan]]), np.array([0]))


def test_the_block_size_changes_no_metric_or_decision(monkeypatch):
    targets, negatives, test = rpl_jax.simulated_speakers(targets=40, dimension=8, test_clips=3)
    model = rpl_jax.enroll(targets, negatives, recipe="cosine")
    expected_metrics = rpl_jax.measure(model, test).figures()
    expected_decisions = list(model.identify(test))
    monkeypatch.setattr(metrics, "_MAX_BLOCK_SCORES", 100)
    assert rpl_jax.measure(model, test).figures() == pytest.approx(expected_metrics)
    assert list(model.identify(test)) == expected_decisions
    truncated_rankings = [decision.top[:3] for decision in model.identify(test, top=9)]
    assert truncated_rankings == [decision.top for decision in expected_decisions]


@pytest.mark.parametrize(
    "name", ["eer", "min_dcf", "accuracy", "auroc", "oscr", "dir_at_far", "evaluate"]
)
def test_labels_that_are_not_columns_are_rejected(name):
    scores = np.array([[0.9], [0.1], [0.8]])
    is_target = np.array([True, False, True])
    cases = [(scores, is_target), (scores[:, 0], is_target), (scores, is_target.astype(int))]
    for arguments in cases:
        with pytest.raises(InputError, match=r"use roc_curve\(scores\[same\]"):
            getattr(metrics, name)(*arguments)


def test_dir_at_far_on_a_worked_example():
    scores = np.array([[9, 0], [7, 8], [0, 5], [3, 0], [6, 0], [4, 0], [2, 0], [1, 0]], float)
    labels = np.array([0, 0, 1, 0, -1, -1, -1, -1])
    rates = [metrics.dir_at_far(scores, labels, far) for far in (0, 0.25, 0.4, 0.5)]
    assert rates == [0.25, 0.5, 0.5, 0.75]
    assert metrics.evaluate(scores, labels).dir_at_far == 0.25
