import json

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import multivariate_normal
from voices import normalize_rows

import rpl_jax
from rpl_jax import InputError, Trials, score_trials
from rpl_jax.cli.main import main
from rpl_jax.recipes.baselines import compute_cohort_statistics
from rpl_jax.research import trial_scoring

_, COHORT, CLIPS = rpl_jax.simulated_speakers(dimension=6, negatives=30, test_clips=3)
LEFT, RIGHT = np.random.default_rng(0).integers(len(CLIPS), size=(2, 200))
TRIALS = Trials(CLIPS.ids[LEFT], CLIPS.ids[RIGHT], CLIPS.speakers[LEFT] == CLIPS.speakers[RIGHT])
ROWS = normalize_rows(CLIPS.embeddings)
COHORT_ROWS = normalize_rows(COHORT.embeddings).astype(float)


@pytest.fixture(autouse=True)
def small_block_size(monkeypatch):
    monkeypatch.setattr(trial_scoring, "LEFT_CLIP_BLOCK_SIZE", 32)
    monkeypatch.setattr(trial_scoring, "TRIAL_BLOCK_SIZE", 32)


def test_cosine_and_as_norm_follow_their_formulas():
    cosines = (ROWS[LEFT] * ROWS[RIGHT]).sum(axis=1)
    np.testing.assert_allclose(
        score_trials(CLIPS.replace(speakers=None), TRIALS).scores, cosines, atol=1e-6
    )
    top_cosines = np.sort(ROWS @ COHORT_ROWS.T)[:, -100:]
    expected = (
        sum(
            (cosines - top_cosines[side].mean(1)) / top_cosines[side].std(1)
            for side in (LEFT, RIGHT)
        )
        / 2
    )
    np.testing.assert_allclose(
        score_trials(CLIPS, TRIALS, "as_norm", cohort=COHORT).scores, expected, atol=1e-4
    )
    with pytest.raises(InputError, match="paper trains"):
        score_trials(CLIPS, TRIALS, "paper")


@pytest.mark.filterwarnings("ignore:.*too few or too alike:rpl_jax.RplWarning")
@pytest.mark.parametrize("shots", [1, 2])
def test_plda_is_the_ratio_of_two_gaussians(shots):
    means = COHORT_ROWS.reshape(30, 6, 6).mean(axis=1)
    residuals = COHORT_ROWS - means.repeat(6, axis=0)
    covariances = residuals.T @ residuals / 150, np.cov(means.T, ddof=0)
    within, between = (
        0.7 * covariance + 0.3 * covariance.trace() / 6 * np.eye(6) for covariance in covariances
    )

    def compute_log_likelihood(*rows):
        joint_covariance = np.kron(np.ones((len(rows),) * 2), between) + np.kron(
            np.eye(len(rows)), within
        )
        joint_mean = np.tile(means.mean(axis=0), len(rows))
        return multivariate_normal(joint_mean, joint_covariance).logpdf(np.ravel(rows))

    recipe = rpl_jax.recipes.PLDA(shrinkage=0.3)
    scores = rpl_jax.enroll(CLIPS[:shots], COHORT, recipe=recipe).scores(CLIPS[2:9])[:, 0]
    expected = [
        compute_log_likelihood(*ROWS[:shots], row)
        - compute_log_likelihood(*ROWS[:shots])
        - compute_log_likelihood(row)
        for row in ROWS[2:9]
    ]
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["as_norm", "plda", "whitening"])
def test_a_baseline_scores_pairs_as_its_subclass_does_by_enrolling(name):
    recipe = rpl_jax.recipes.Recipe.of(name)

    class Doubled(type(recipe)):
        def score(self, shared, params, x):
            return 2 * super().score(shared, params, x)

    trials = Trials(TRIALS.left[:40], TRIALS.right[:40], TRIALS.same[:40])
    with rpl_jax.record_programs() as programs:
        scores = score_trials(CLIPS, trials, recipe, cohort=COHORT).scores
    assert not programs
    expected = score_trials(CLIPS, trials, Doubled(), cohort=COHORT).scores / 2
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)


def test_as_norm_compares_each_clip_with_the_cohort_once(monkeypatch):
    row_counts = []

    def count_rows(rows, cohort, top):
        row_counts.append(len(rows))
        return compute_cohort_statistics(rows, cohort, top)

    monkeypatch.setattr("rpl_jax.recipes.baselines.compute_cohort_statistics", count_rows)
    score_trials(CLIPS, TRIALS, "as_norm", cohort=COHORT)
    assert row_counts == [len({*LEFT, *RIGHT})]


def test_voxceleb_in_one_call(real_data, monkeypatch):
    monkeypatch.undo()
    files = [
        str(real_data / "tables" / name) for name in ("voxceleb1-test.npz", "veri_test2.txt.gz")
    ]
    assert f"{score_trials(*files).eer:.2%}" == "0.90%"
    result = CliRunner().invoke(main, ["score", *files, "--json"])
    assert json.loads(result.stdout)["trials"] == 37_611
