"""Scoring, identifying, verifying, calibrating and updating with a `Model`."""

import subprocess
import sys

import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError, RplWarning, Table

TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(unknowns=200, test_clips=10)


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(TARGETS, NEGATIVES, seeds=3)


def test_a_clip_has_the_same_scores_alone_and_in_a_batch(model):
    batch_scores = model.scores(TEST)
    np.testing.assert_allclose(model.scores(TEST.embeddings[7]), batch_scores[[7]], atol=1e-4)


def test_identify_names_rejects_and_ranks(model):
    decisions = model.identify(TEST, top=2)
    assert len(decisions) == len(TEST)
    assert [decision.speaker for decision in decisions] == decisions.names
    assert decisions.names[50:].count(None) > 0.9 * 2000
    target_decisions = model.identify(TARGETS, top=2)
    assert target_decisions.names == TARGETS.speakers.tolist()
    assert target_decisions[0].top[0] == ("target-1", target_decisions[0].score)
    assert target_decisions[0].top[1][1] == np.sort(target_decisions.scores[0])[-2]
    assert None not in model.identify(TEST, threshold=-np.inf).names


def test_verify_accepts_only_the_true_claim(model):
    clips = TARGETS[[0, 6]]
    verifications = model.verify(clips, "target-1")
    assert [verification.accepted for verification in verifications] == [True, False]
    with pytest.raises(InputError, match="no speaker named 'nobody'"):
        model.verify(clips, "nobody")


def test_calibration_holds_on_other_unknown_voices(model):
    calibrated = model.calibrate(TEST[:1050], false_accept_rate=0.1)
    assert calibrated.evaluate(TEST[:1050]).false_accepts == pytest.approx(0.1, abs=0.01)
    assert calibrated.evaluate(TEST[1050:]).false_accepts == pytest.approx(0.1, abs=0.06)
    with pytest.warns(RplWarning, match="needs 99"):
        model.calibrate(TEST[50:60])
    with pytest.raises(InputError, match="neither targets nor negatives"):
        model.calibrate([TARGETS, NEGATIVES])
    with pytest.warns(RplWarning, match="calibrate again"):
        assert not calibrated.refit(recipe="cosine").calibrated


def test_adding_a_speaker_equals_enrolling_them_at_the_start(model):
    reduced_model = model.remove("target-5")
    assert reduced_model.speakers == model.speakers[:4]
    assert "target-5" not in reduced_model.enrolment.clips.speakers
    restored_model = reduced_model.add({"target-5": TARGETS.embeddings[24:]})
    np.testing.assert_array_equal(restored_model.scores(TEST), model.scores(TEST))
    with pytest.raises(InputError, match="at least one speaker"):
        model.remove(*model.speakers)


def test_a_speaker_cannot_be_both_target_and_negative(model):
    with pytest.raises(InputError, match="'target-1' is also a target"):
        rpl_jax.enroll(TARGETS, [NEGATIVES, TARGETS[:1]])
    with pytest.raises(InputError, match="'negative-1' is also a target"):
        model.add(NEGATIVES[:1])


def test_testing_on_the_negatives_is_reported(model):
    with pytest.warns(RplWarning, match="model's negatives"):
        model.evaluate(NEGATIVES)


def test_another_dimension_or_encoder_is_rejected(model):
    with pytest.raises(InputError, match="has 3 dimensions"):
        model.scores([1, 2, 3])
    targets = Table(np.eye(2), ["a", "b"], encoder={"name": "first"})
    model_with_encoder = rpl_jax.enroll(targets, recipe="cosine")
    with pytest.raises(InputError, match="another encoder"):
        model_with_encoder.scores(Table(np.eye(2), encoder={"name": "second"}))


@pytest.mark.filterwarnings("ignore:.*one voice cannot show how impostors:rpl_jax.RplWarning")
@pytest.mark.filterwarnings("ignore:.*(repeats clip|more findings):rpl_jax.RplWarning")
@pytest.mark.parametrize("recipe", ["cosine", rpl_jax.recipes.DEFAULT_RECIPE])
@pytest.mark.parametrize("rows", [[0], [0, 1, 2], [0, 6], list(range(6)) * 33 + [6, 7]])
def test_few_and_unequal_clips_without_negatives(recipe, rows):
    targets = TARGETS[rows]
    model = rpl_jax.enroll(targets, recipe=recipe, seeds=3)
    assert model.identify(targets).names == targets.speakers.tolist()
    assert model.identify(TEST[50:]).names.count(None) > 0.8 * 2000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"false_accept_rate": 1}, "fraction"),
        ({"validation": {"a": [1, 2]}}, "has 2 dimensions"),
        ({"recipe": "transformer"}, "no frames"),
        ({"seeds": 0}, "number of seeds"),
        ({"base_seed": -1}, "seeds must be"),
        ({"recipe": "best"}, "choose from"),
    ],
)
def test_bad_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        rpl_jax.enroll(TARGETS, **arguments)


def test_importing_changes_no_jax_setting_and_help_imports_no_jax():
    script = """
import sys, rpl_jax.cli.main
assert not {"jax", "numpy"} & set(sys.modules)
import jax, os, rpl_jax
config, environment = dict(jax.config.values), dict(os.environ)
rpl_jax.enroll({"a": [1, 0]}, recipe="cosine")
assert config == {name: jax.config.values[name] for name in config}
assert environment == dict(os.environ)
assert not {"torch", "flax", "orbax", "soundfile", "av", "soxr", "matplotlib"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
