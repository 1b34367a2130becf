"""Tests of the baseline recipes against their definitions."""

import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError
from rpl_jax.recipes import ASNorm, PaperV1, Recipe, Whitening

TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(negatives=7, test_clips=2, dimension=48)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def compute_centroids(rows):
    return normalize_rows(normalize_rows(rows).reshape(5, 6, -1).mean(axis=1))


@pytest.mark.parametrize("top", [10, 100])
def test_as_norm_follows_its_definition(top):
    speakers = compute_centroids(TARGETS.embeddings)
    clips = normalize_rows(TEST.embeddings)
    cohort = normalize_rows(NEGATIVES.embeddings)
    speaker_top, clip_top = (np.sort(rows @ cohort.T)[:, -top:] for rows in (speakers, clips))
    cosines = clips @ speakers.T
    speaker_z_scores = (cosines - speaker_top.mean(axis=1)) / speaker_top.std(axis=1)
    clip_z_scores = (cosines.T - clip_top.mean(axis=1)) / clip_top.std(axis=1)
    scores = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=ASNorm(top=top)).scores(TEST)
    np.testing.assert_allclose(scores, (speaker_z_scores + clip_z_scores.T) / 2, atol=1e-3)


def test_whitening_follows_its_definition(tmp_path):
    rows = normalize_rows(NEGATIVES.embeddings).reshape(7, 6, -1)
    within = np.cov((rows - rows.mean(axis=1, keepdims=True)).reshape(42, -1).T)
    shrunk = 0.7 * within + 0.3 * np.trace(within) / 48 * np.eye(48)
    whitener = np.linalg.cholesky(np.linalg.inv(shrunk))
    expected = (
        normalize_rows(TEST.embeddings @ whitener)
        @ compute_centroids(TARGETS.embeddings @ whitener).T
    )
    rpl_jax.enroll(TARGETS, NEGATIVES, recipe=Whitening(shrinkage=0.3)).save(tmp_path / "model")
    np.testing.assert_allclose(rpl_jax.load(tmp_path / "model").scores(TEST), expected, atol=1e-4)


@pytest.mark.parametrize("recipe", ["as_norm", "whitening"])
def test_missing_negatives_are_reported(recipe):
    with pytest.raises(InputError, match=f"{recipe} needs negatives"):
        rpl_jax.enroll(TARGETS, recipe=recipe)


def test_v1_learns_without_anchors():
    assert Recipe.of("paper_v1").decay_epochs == (50, 80)
    model = rpl_jax.enroll(TARGETS, recipe=PaperV1(adapter=rpl_jax.MLP(widths=(64, 32))), seeds=1)
    assert model.candidates.shared["anchored"].sum() == 5
    assert model.evaluate(TEST).accuracy > 0.6
