"""Tests of the default recipe and of its projection."""

import numpy as np
import pytest

import rpl_jax
from rpl_jax import Enrolment, Table
from rpl_jax.data.vectors import compute_principal_axes, normalize_rows, sample_balanced_rows
from rpl_jax.recipes import DEFAULT_RECIPE, Robust
from rpl_jax.recipes.projection import FrontEnd, _fit_nonincreasing_sequence

WIDTH = 192


def simulate_rows(speaker_count, clip_count, *, seed=0, width=WIDTH):
    """Return the rows and labels of independent speakers whose clips differ by white noise."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(speaker_count), clip_count)
    noise = 0.7 * random.normal(size=(len(labels), width))
    return (random.normal(size=(speaker_count, width))[labels] + noise).astype(np.float32), labels


@pytest.fixture(scope="module")
def simulated():
    return rpl_jax.simulated_speakers()


@pytest.fixture(scope="module")
def model(simulated):
    return rpl_jax.enroll(*simulated[:2], seeds=6)


def test_front_end_is_the_identity_without_evidence():
    rows, labels = simulate_rows(55, 6)
    projection, mismatch = FrontEnd().fit(rows, labels, 5)
    assert mismatch == 0
    np.testing.assert_allclose(projection(rows)[0], normalize_rows(rows), atol=1e-6)


def test_front_end_shrinks_a_nuisance_that_speakers_share():
    rows, labels = simulate_rows(55, 6)
    rows[:, 0] += 4 * np.random.default_rng(1).normal(size=len(rows))
    projection, mismatch = FrontEnd().fit(rows, labels, 5)
    norm_ratios = projection(np.eye(WIDTH, dtype=np.float32))[1]
    assert mismatch == 1
    assert norm_ratios[0] < 0.35 < 0.9 < norm_ratios[1:].min()


def test_front_end_shrinks_what_only_the_targets_share():
    rows, labels = simulate_rows(55, 6)
    rows[labels < 5, 0] += 12
    projection, mismatch = FrontEnd().fit(rows, labels, 5)
    assert mismatch > 0.9
    assert np.linalg.norm(projection.domain(np.eye(1, WIDTH))) < 0.6


def test_one_speaker_under_two_names_is_not_a_domain():
    rows, labels = simulate_rows(3, 12)
    labels[:6] = 3
    assert FrontEnd().fit(rows, labels, 4)[1] == 0


def test_many_slightly_similar_speakers_are_not_a_domain():
    rows, labels = simulate_rows(40, 6)
    rows[:, 0] += 5  # A mean cosine of 0.08, as in a group of one sex.
    assert FrontEnd().fit(rows, labels, 40)[1] == 0


def test_neither_copies_nor_an_outlying_speaker_count_as_a_nuisance():
    rows, labels = simulate_rows(55, 3)
    rows[labels == 9, 0] += [-30, 0, 30]
    copies = np.repeat(rows, 5, axis=0)
    copies += 0.01 * np.random.default_rng(1).normal(size=copies.shape)
    assert FrontEnd().fit(copies, np.repeat(labels, 5), 5)[1] == 0


def test_many_targets_in_one_session_each_do_not_hide_the_negatives_nuisance():
    targets, negatives, _ = rpl_jax.simulated_speakers(targets=1000, test_clips=1)
    assert Robust().prepare(Enrolment(targets, negatives))["strength"] == 1


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
def test_principal_axes_match_the_singular_vectors(shape):
    rows = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    axes = compute_principal_axes(rows, 8)
    np.testing.assert_allclose(abs(axes[:6] @ np.linalg.svd(rows)[2][:6].T), np.eye(6), atol=1e-3)
    assert not axes[6:].any()


def test_isotonic_regression_pools_increasing_values():
    fitted = _fit_nonincreasing_sequence(np.array([5.0, 1, 3, 2, 0, 1]))
    np.testing.assert_allclose(fitted, [5, 2, 2, 2, 0.5, 0.5])


def test_balanced_sample_caps_classes_and_each_side():
    labels = np.repeat(np.arange(6), [200, 2, 9, 9, 9, 9])
    counts = np.bincount(labels[sample_balanced_rows(labels, 2, per_class=4, totals=(99, 8))])
    assert counts[:2].tolist() == [4, 2]
    assert counts[2:].sum() == 8


def test_it_is_the_default_and_a_trained_selected_ensemble(model, simulated):
    candidates = model.candidates
    candidate_scores = model.candidate_scores(simulated[2])
    assert model.recipe.name == DEFAULT_RECIPE == "robust"
    assert candidates.kept.sum() == 4
    assert candidates.losses[:, -10:].mean() < candidates.losses[:, :10].mean()
    assert candidate_scores.std(axis=0).mean() > 1e-4
    fused = candidate_scores[candidates.kept].mean(axis=0)
    np.testing.assert_allclose(model.scores(simulated[2]), fused, atol=1e-5)


def test_it_starts_at_cosine(model, simulated):
    untrained_recipe = Robust(
        front_end=FrontEnd(nuisance=0, domain=0, speakers=0),
        learning_rate=0,
        speaker_gain=0,
    )
    scores = model.refit(recipe=untrained_recipe).scores(simulated[2])
    np.testing.assert_allclose(scores, model.cosine_baseline().scores(simulated[2]), atol=1e-5)


def test_gains_favour_scattered_speakers_and_clips_with_nuisance():
    rows, labels = simulate_rows(55, 6)
    random = np.random.default_rng(1)
    rows[labels == 0] += random.normal(size=(6, WIDTH))
    rows[labels >= 5, 0] += 5 * random.normal(size=300)
    table = Table(rows, labels)
    recipe = Robust()
    shared = recipe.prepare(Enrolment(table[labels < 5], table[labels >= 5]))
    assert shared["speaker_gains"][0] > 1.04 > shared["speaker_gains"][1:].max()
    clips = Table(rows[0] + np.outer([0, 10, 1000], np.eye(1, WIDTH)))
    clean_gain, noisy_gain, saturated_gain = np.linalg.norm(recipe.features(shared, clips), axis=1)
    assert clean_gain + 0.1 < noisy_gain < saturated_gain == pytest.approx(1.5)


def test_scale_sessions_and_ids_change_nothing(model, simulated):
    def rescale_table(table):
        scales = 10 ** np.random.default_rng(0).uniform(-20, 20, (len(table), 1))
        return Table(scales * table.embeddings, table.speakers)

    targets, negatives, test = map(rescale_table, simulated)
    rescaled_model = rpl_jax.enroll(targets, negatives, seeds=6)
    np.testing.assert_allclose(rescaled_model.scores(test), model.scores(simulated[2]), atol=1e-3)
    assert rescaled_model.threshold == pytest.approx(model.threshold, abs=1e-3)


def test_an_adapter_that_changes_the_dimension_is_refused(model):
    with pytest.raises(rpl_jax.InputError, match="must keep the 192 dimensions"):
        model.refit(recipe=Robust(adapter=rpl_jax.MLP(widths=(8,))))


def test_a_clip_scores_the_same_alone(model, simulated):
    test = simulated[2]
    np.testing.assert_allclose(model.scores(test[700])[0], model.scores(test)[700], atol=1e-5)


@pytest.mark.parametrize(
    ("clips", "width", "copies"),
    [
        ([1], WIDTH, 1),
        ([1] * 6, WIDTH, 1),
        ([1] * 6, WIDTH, 4),
        ([200, 2, 2, 2, 2], WIDTH, 1),
        ([3] * 6, 3, 1),
        ([3] * 6, 3000, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*; enrol with negatives:rpl_jax.RplWarning")
@pytest.mark.filterwarnings("ignore:.*it repeats clip")
def test_degenerate_enrolments_identify_their_enrolled_clips(clips, width, copies):
    labels = np.repeat(np.arange(len(clips)), clips)
    centres = np.vstack([np.eye(3), -np.eye(3)]) if width == 3 else np.eye(6, width)
    rows = centres[labels] + np.random.default_rng(0).normal(0, 0.02, (len(labels), width)) / 3
    targets = Table(np.tile(rows, (copies, 1)), np.tile(labels, copies))
    model = rpl_jax.enroll(targets, seeds=2)
    assert model.scores(targets).argmax(axis=1).tolist() == np.tile(labels, copies).tolist()
    assert np.isfinite(model.threshold)


@pytest.mark.parametrize(
    ("task", "max_ratio", "max_false_accepts", "max_misses"),
    [
        ("voxceleb", 1.1, 0.03, 0.03),
        ("librispeech", 1.1, 0.03, 0.03),
        ("emotion", 0.8, 0.05, 0.33),
        ("emotion-matched", 0.62, 0.05, 0.3),
        ("farfield", 0.98, 0.05, 0.3),
    ],
)
def test_real_tasks_against_cosine(task_split, task, max_ratio, max_false_accepts, max_misses):
    robust_metrics, cosine_metrics = [], []
    for split_index in range(5):
        targets, test, negatives = task_split(task, split_index)
        model = rpl_jax.enroll(targets, negatives, seeds=9)
        robust_metrics.append(model.evaluate(test))
        cosine_metrics.append(model.cosine_baseline().evaluate(test))

    def compute_mean(name, split_metrics=robust_metrics):
        return np.mean([metrics[name] for metrics in split_metrics])

    for name in "open_set_error", "eer":
        assert compute_mean(name) <= max_ratio * compute_mean(name, cosine_metrics)
    assert compute_mean("false_accepts") <= max_false_accepts
    best_threshold_misses = 1 - compute_mean("dir_at_far")
    assert compute_mean("misses") <= min(max_misses, best_threshold_misses + 0.08)
