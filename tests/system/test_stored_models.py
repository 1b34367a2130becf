"""Models saved by earlier releases must keep their scores. Never regenerate tests/stored/."""

import json
from pathlib import Path

import numpy as np
import pytest

import rpl_jax
from rpl_jax.system.storage.serialization import FORMAT

STORED = Path(__file__).parents[1] / "stored"
MODELS = sorted(record.parent for record in STORED.glob("format-*/*/model.json"))


def test_every_format_has_models():
    expected = {f"format-{version}" for version in range(1, FORMAT + 1)}
    assert {path.parent.name for path in MODELS} == expected


# The stored paper models are trained too briefly to separate their speakers.
@pytest.mark.filterwarnings(
    "ignore:.*paper .targets.. these speakers are too few:rpl_jax.RplWarning"
)
@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_model_scores_as_it_did_and_refits(path):
    model = rpl_jax.load(path)
    expected = np.load(path.with_name("expected.npz"))
    clips = list(expected["frames"]) if model.recipe.needs_frames else expected["embeddings"]
    assert model.speakers == ("007", "Zoë", "王芳")
    np.testing.assert_allclose(model.scores(clips), expected[path.name], rtol=1e-4, atol=1e-5)
    assert model.remove("007").scores(clips).shape == (5, 2)


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("format-1/*/model.json")), ids=lambda path: path.parent.name
)
def test_a_model_of_format_1_decides_by_its_single_threshold(path):
    model = rpl_jax.load(path.parent)
    threshold = json.loads(path.read_bytes())["settings"]["threshold"]
    assert (model.threshold, model.margins, model.findings) == (threshold, (), ())
    if threshold is not None:
        decisions = model.identify(model.enrolment.clips)
        best_speakers = np.array(model.speakers, object)[decisions.scores.argmax(axis=1)]
        is_accepted = decisions.scores.max(axis=1) > threshold
        assert decisions.names == np.where(is_accepted, best_speakers, None).tolist()


def test_a_model_of_format_2_keeps_its_margins_and_findings():
    model = rpl_jax.load(STORED / "format-2/robust")
    assert np.flatnonzero(model.margins).tolist() == [1]
    assert model.findings == (rpl_jax.Finding("no_speech", "007", "hum.wav"),)
    assert model.enrolment.targets.speech_seconds.tolist() == [2] * 9


def test_a_model_of_format_4_keeps_its_probabilities_and_adaptation():
    model = rpl_jax.load(STORED / "format-4/cosine")
    expected = np.load(STORED / "format-4/expected.npz")
    probabilities = model.identify(expected["embeddings"]).probabilities
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
    assert model.adapted_clips.speakers.tolist() == ["Zoë"] * 6
    assert len(model.refit().adapted_clips) == 6
    scores = model.unadapted().scores(expected["embeddings"])
    np.testing.assert_allclose(scores, expected["unadapted"], atol=1e-5)


def test_a_table_of_format_1_keeps_every_column():
    table = rpl_jax.as_table(STORED / "format-1/table.npz")
    expected = np.load(STORED / "format-1/expected.npz")
    assert table.speakers.tolist() == ["007", "Zoë", "王芳", "007", "x"]
    assert table.sessions.tolist() == ["a", "b", "", "a", "c"]
    assert table.ids.tolist() == list("vwxyz")
    assert table.bandwidths.tolist() == [8000, 4000, 8000, 8000, 8000]
    np.testing.assert_array_equal(
        table.frames, expected["frames"].reshape(5, -1, *table.frames[0].shape[1:])
    )
    scores = rpl_jax.load(STORED / "format-1/cosine").scores(table)
    np.testing.assert_allclose(scores, expected["cosine"], rtol=1e-4, atol=1e-5)


def test_a_model_of_format_5_keeps_its_precision_and_its_encoders_settings():
    model = rpl_jax.load(STORED / "format-5/paper")
    record = model.enrolment.targets.encoder
    assert (model.candidates.precision, record.precision) == ("bfloat16", "tf32")
    assert record.settings == "do_normalize=false"
