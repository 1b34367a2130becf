"""A distilled model must score like its ensemble, and behave like any other model."""

import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError, RplWarning
from rpl_jax.recipes import Distilled, Mean, Robust, Transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*(counted as speakers|sounds like the target)")
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=20, test_clips=12)
SETTINGS = {"widths": (16,), "mixtures": 1000, "steps": 300, "batch_size": 64}


@pytest.fixture(scope="module")
def teacher():
    return rpl_jax.enroll(TARGETS, NEGATIVES, seeds=[4, 7, 9], audit=False)


@pytest.fixture(scope="module")
def student(teacher):
    return teacher.distill(**SETTINGS)


def compute_unexplained_variance(model, reference):
    expected = reference.scores(TEST)
    return np.square(model.scores(TEST) - expected).mean() / expected.var(axis=0).mean()


def test_one_candidate_reproduces_the_scores_and_decisions(teacher, student):
    assert student.candidate_scores(TEST).shape == (1, len(TEST), 5)
    assert student.recipe == Distilled(teacher=Robust(), **SETTINGS)
    assert compute_unexplained_variance(student, teacher) < 0.05
    assert student.threshold != teacher.threshold
    agreements = np.equal(student.identify(TEST).columns, teacher.identify(TEST).columns)
    assert agreements.mean() > 0.9
    accepted = [result.accepted for result in student.verify(TARGETS, "target-2")]
    assert accepted == (TARGETS.speakers == "target-2").tolist()


def test_calibration_applies_before_or_after_distillation(teacher, student):
    calibrated_teacher = teacher.calibrate(TEST)
    expected = calibrated_teacher.identify(TEST).probabilities
    for model in calibrated_teacher.distill(**SETTINGS), student.calibrate(TEST):
        assert model.calibrated
        assert np.abs(model.identify(TEST).probabilities - expected).mean() < 0.03


def test_a_saved_model_keeps_its_scores_and_refits_without_training(student, tmp_path, monkeypatch):
    student.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model")
    assert (loaded.recipe, loaded.threshold) == (student.recipe, student.threshold)
    monkeypatch.delattr(rpl_jax.ensemble, "train")
    refitted = loaded.refit(false_accept_rate=0.1)
    np.testing.assert_array_equal(refitted.scores(TEST), student.scores(TEST))
    assert refitted.threshold < student.threshold


def test_refit_restores_the_ensemble_or_distills_other_seeds(teacher, student):
    restored = student.refit(recipe=student.recipe.teacher)
    np.testing.assert_allclose(restored.scores(TEST), teacher.scores(TEST), atol=1e-6)
    expected = teacher.refit(seeds=3).distill(**SETTINGS).scores(TEST)
    np.testing.assert_allclose(student.refit(seeds=3).scores(TEST), expected, atol=1e-5)


def test_remove_and_add_equal_distilling_a_new_enrolment(student):
    is_removed = TARGETS.speakers == "target-5"
    without = student.remove("target-5")
    expected = rpl_jax.enroll(TARGETS[~is_removed], NEGATIVES, seeds=[4, 7, 9], audit=False)
    np.testing.assert_array_equal(without.scores(TEST), expected.distill(**SETTINGS).scores(TEST))
    restored = without.add(TARGETS[is_removed], audit=False)
    np.testing.assert_allclose(restored.scores(TEST), student.scores(TEST), atol=1e-5)


def test_adapt_distills_the_adapted_ensemble(teacher, student):
    _, _, pool = rpl_jax.simulated_speakers(dimension=24, negatives=20, unknowns=2)
    clips = rpl_jax.Table(pool.embeddings)
    adapted = student.adapt(clips)
    assert adapted.adapted_clips
    expected = teacher.adapt(clips).distill(**SETTINGS)
    np.testing.assert_allclose(adapted.scores(TEST), expected.scores(TEST), atol=1e-5)


def test_a_teacher_with_custom_code_loads_with_its_own_recipe(teacher, tmp_path):
    class CustomMean(Mean):
        pass

    recipe = Robust(fusion=CustomMean())
    student = teacher.refit(recipe=recipe).distill(**SETTINGS)
    student.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model", recipe=recipe)
    np.testing.assert_array_equal(loaded.scores(TEST), student.scores(TEST))
    with pytest.raises(InputError, match="your own code"):
        rpl_jax.load(tmp_path / "model")
    with pytest.raises(InputError, match="another recipe"):
        rpl_jax.load(tmp_path / "model", recipe=Robust())


@pytest.mark.filterwarnings("ignore:.*too few or too alike")
def test_a_poor_fit_warns(teacher):
    with pytest.warns(RplWarning, match="of the variance of the ensemble's scores unexplained"):
        teacher.distill(**SETTINGS, learning_rate=1e-5)


def test_unsuitable_models_and_settings_are_refused(teacher, student):
    for message, call in {
        "already distilled": student.distill,
        "cosine recipe trains no ensemble": teacher.cosine_baseline().distill,
        "reads frames": lambda: student.refit(recipe=Distilled(teacher=Transformer())),
        "cannot change teacher": lambda: teacher.distill(teacher="paper"),
        "steps=0": lambda: teacher.distill(steps=0),
        "needs a fitted ensemble": lambda: teacher.refit(recipe="distilled"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
