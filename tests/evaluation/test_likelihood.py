import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from rpl_jax.evaluation import likelihood


def compute_held_out_llrs(scores, is_target, groups):
    block = likelihood.TrialBlock(scores, is_target, likelihood.assign_folds(groups, is_target))
    calibration = likelihood.fit_held_out_calibration([block], scores.min(), scores.max())
    return None if calibration is None else block.compute_llrs(calibration)


def draw_gaussian_trials(trial_count=20_000):
    """Draw unit-variance scores with means 0 and 2, so that the true LLR is 2 · score − 2."""
    is_target = np.arange(trial_count) % 7 == 0
    return np.random.default_rng(0).normal(2.0 * is_target), is_target


def test_costs_match_closed_form_values():
    llrs = np.log([3, 15, 1, 1 / 7])
    blocks = [(llrs, np.array([True, True, False, False]))]
    expected_cllr = np.log2([4 / 3, 16 / 15, 2, 8 / 7]).mean()
    assert likelihood.compute_calibration_costs(blocks, 0.1) == pytest.approx((expected_cllr, 0.5))
    _, actual_dcf = likelihood.compute_calibration_costs(blocks, 0.9)
    assert actual_dcf == pytest.approx(1)


def test_calibration_is_balanced_logistic_regression():
    scores, is_target = draw_gaussian_trials()
    reference = LogisticRegression(class_weight="balanced").fit(scores[:, None], is_target)
    blocks = [
        likelihood.TrialBlock(scores, is_target, np.full(len(scores), fold)) for fold in (0, 1)
    ]
    coefficients = likelihood.fit_held_out_calibration(blocks, scores.min(), scores.max())[0]
    expected = (reference.coef_.item(), reference.intercept_.item())
    assert coefficients == pytest.approx(expected, rel=0.01)
    assert coefficients == pytest.approx((2, -2), rel=0.1)


def test_calibration_excludes_the_group_of_each_trial():
    scores, is_target = draw_gaussian_trials(500)
    groups = np.arange(500) % 5
    in_group = groups == 2
    original_llrs = compute_held_out_llrs(scores, is_target, groups)
    relabelled_llrs = compute_held_out_llrs(scores, is_target ^ in_group, groups)
    np.testing.assert_array_equal(relabelled_llrs[in_group], original_llrs[in_group])
    assert compute_held_out_llrs(scores, is_target & in_group, groups) is None


@pytest.mark.parametrize(
    ("score_gap", "min_cllr", "max_cllr"), [(1e-6, 0, 0.1), (1e6, 0, 0.1), (0, 0.99, 1.01)]
)
def test_separable_and_constant_scores_give_a_finite_cllr(score_gap, min_cllr, max_cllr):
    is_target = np.arange(200) % 2 == 0
    scores = score_gap * is_target.astype(float)
    llrs = compute_held_out_llrs(scores, is_target, np.arange(200) // 2)
    cllr, _ = likelihood.compute_calibration_costs([(llrs, is_target)])
    assert min_cllr < cllr < max_cllr
