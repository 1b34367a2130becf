"""A metric against ensemble size: its estimates, their coverage, and the members' diversity."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from rpl_jax import InputError
from rpl_jax.ensemble.analysis import analyze_outputs

OUTPUTS = np.random.default_rng(0).normal(size=(6, 40, 3))
LABELS = OUTPUTS.mean(axis=0).argmax(axis=1)


def compute_accuracy(fused):
    return np.mean(fused.argmax(axis=1) == LABELS)


def test_each_size_estimates_the_mean_over_all_subsets():
    def fuse_by_median(outputs):
        return np.median(outputs, axis=0)

    analysis = analyze_outputs(OUTPUTS, compute_accuracy, fusion=fuse_by_median, subset_count=600)
    assert [row["size"] for row in analysis.rows] == [1, 2, 3, 5, 6]
    for row in analysis.rows:
        subsets = combinations(OUTPUTS, row["size"])
        expected = np.mean([compute_accuracy(fuse_by_median(subset)) for subset in subsets])
        assert row["mean"] == pytest.approx(expected, abs=0.005)
    assert [row["std"] is None for row in analysis.rows] == [False] * 3 + [True] * 2


def test_single_members_have_the_t_interval_and_the_sample_variance():
    analysis = analyze_outputs(OUTPUTS, compute_accuracy)
    accuracies = [compute_accuracy(member) for member in OUTPUTS]
    low, high = stats.ttest_1samp(accuracies, 0).confidence_interval()
    assert analysis.rows[0]["ci"] == pytest.approx((high - low) / 2)
    assert analysis.member_metrics.tolist() == accuracies
    assert analysis.seed_variance == pytest.approx(np.var(accuracies, ddof=1))


@pytest.mark.parametrize("is_discrete", [False, True])
def test_intervals_cover_the_expected_metric_of_new_seeds(is_discrete):
    random = np.random.default_rng(1)
    margins = np.linspace(-0.5, 2, 60)
    sizes = np.array([1, 4, 8])
    if is_discrete:
        expected = stats.norm.cdf(-np.outer(np.sqrt(sizes), margins)).mean(axis=1)
    else:
        expected = np.mean(margins**2) + 1 / sizes

    def compute_error(fused):
        return np.mean(fused < 0 if is_discrete else fused**2)

    means, half_widths = [], []
    for _ in range(150):
        outputs = random.normal(margins, 1, (8, 60))
        rows = analyze_outputs(outputs, compute_error, sizes=sizes, subset_count=20).rows
        means.append([row["mean"] for row in rows])
        half_widths.append([row["ci"] for row in rows])
    assert (np.mean(abs(means - expected) <= half_widths, axis=0) >= 0.9).all()
    assert (np.mean(half_widths, axis=0) < 2 * 1.96 * np.std(means, axis=0)).all()


def test_the_interval_is_not_empty_if_only_large_ensembles_agree():
    outputs = np.array([[-1.0], [5], [5], [5]])
    rows = analyze_outputs(outputs, lambda fused: fused[0] > 0).rows
    assert [row["mean"] for row in rows] == [0.75, 1, 1, 1]
    assert all(row["ci"] > 0.1 for row in rows)


def test_diversity_is_the_mean_over_pairs_of_members():
    classes = OUTPUTS.argmax(axis=2)
    disagreement = np.mean([first != second for first, second in combinations(classes, 2)])
    squares = [(first - second) ** 2 for first, second in combinations(OUTPUTS, 2)]
    analysis = analyze_outputs(OUTPUTS, compute_accuracy)
    assert analysis.disagreement == pytest.approx(disagreement)
    assert analysis.output_variance == pytest.approx(np.mean(squares) / 2)
    assert analyze_outputs(classes - 1, np.mean).disagreement == pytest.approx(disagreement)
    assert analyze_outputs(OUTPUTS[..., :1], np.mean).disagreement is None


def test_the_text_holds_every_figure():
    analysis = analyze_outputs(OUTPUTS, compute_accuracy)
    assert repr(analysis) == "Analysis('compute_accuracy', 6 members)"
    assert all(f"{row['mean']:.3f} ± {row['ci']:.3f}" in str(analysis) for row in analysis.rows)
    assert f"{analysis.disagreement:.2%}" in str(analysis)
    assert "1.0000 ± 0.0000" in str(analyze_outputs(np.ones((2, 3)), np.mean))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": OUTPUTS[:1]}, "at least 2 members"),
        ({"outputs": {"logits": OUTPUTS}}, "must be numbers of shape"),
        ({"outputs": [[1.0], [np.nan], [2.0]]}, r"members \[1\] hold NaN"),
        ({"metric": np.square}, r"square must return one finite number.*\(40, 3\)"),
        ({"metric": lambda fused: None}, "metric must return one finite number, not None"),
        ({"sizes": [7]}, "sizes must be from 1 to 6"),
        ({"sizes": 3}, "sizes must be a list"),
        ({"subset_count": 0}, "subset_count must be at least 1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        analyze_outputs(**{"outputs": OUTPUTS, "metric": compute_accuracy} | arguments)
