"""`jit`, `vmap` and `grad` from waveform to score."""

import os

import jax
import numpy as np
import pytest
import standins
from voices import RATE, synthesize_voice

import rpl_jax
from rpl_jax.recipes import Paper, Robust, Transformer

TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=20, test_clips=1)
# The tiny recipes and random weights cannot separate speakers, which no test here needs.
pytestmark = pytest.mark.filterwarnings("ignore:.*too few or too alike:rpl_jax.RplWarning")


@pytest.mark.parametrize(
    "recipe",
    [
        "cosine",
        "as_norm",
        "whitening",
        "plda",
        Robust(fusion="median"),
        Paper(adapter=rpl_jax.MLP(widths=(8, 8)), epochs=1),
    ],
)
def test_the_scorer_matches_the_model(recipe):
    model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=recipe, seeds=3)
    scores = jax.jit(jax.vmap(model.scorer()))(TEST.embeddings)
    np.testing.assert_allclose(scores, model.scores(TEST), atol=1e-4)
    scorer = jax.jit(model.scorer())
    shape = jax.export.symbolic_shape("batch, 24")
    exported = jax.export.export(scorer)(jax.ShapeDtypeStruct(shape, np.float32))
    for function in scorer, exported.call:
        np.testing.assert_allclose(function(TEST.embeddings[:4]), scores[:4], atol=1e-4)


def test_the_scorer_of_frames():
    frames = np.random.default_rng(0).normal(size=(3, 300, 2, 6)).astype(np.float32)
    model = rpl_jax.enroll(
        dict(zip("abc", frames, strict=True)), recipe=Transformer(steps=2, width=8), seeds=2
    )
    score, gradient = jax.jit(jax.value_and_grad(lambda x: model.scorer()(x)[1]))(frames[1])
    assert float(score) == pytest.approx(model.scores([frames[1]])[0, 1], abs=1e-5)
    assert 0 < np.abs(gradient).max() < np.inf


@pytest.mark.parametrize("name", ["logmel", "wavlm", "mockingjay", "eres2netv2"])
def test_apply_matches_embed(name, tmp_path):
    weights = {
        "logmel": lambda: None,
        "wavlm": lambda: standins.write_wav2vec2_checkpoint(tmp_path, num_hidden_layers=1),
        "mockingjay": lambda: standins.write_mockingjay_checkpoint(tmp_path, num_hidden_layers=1),
        "eres2netv2": lambda: standins.write_speaker_checkpoint(
            tmp_path, name, channels=8, depths=(1,) * 4
        ),
    }[name]()
    encoder = rpl_jax.load_encoder(name, weights=weights)
    (waveform,) = standins.generate_waveforms(10.5 if name == "logmel" else 0.9)
    embedding = jax.jit(encoder.apply)(encoder.params(), waveform)
    expected = encoder.embed([waveform])[0]
    assert standins.compute_relative_error(np.asarray(embedding), expected) < 1e-4


def test_the_gradient_through_campplus_agrees_with_finite_differences(tmp_path):
    weights = os.environ.get("RPL_TEST_CAMPPLUS")
    if not weights:
        weights = standins.write_speaker_checkpoint(tmp_path, "campplus")
    clips = {
        name: [synthesize_voice(speaker_index, take) for take in range(2)]
        for speaker_index, name in enumerate("abc")
    }
    options = {"sample_rate": RATE, "weights": weights}
    model = rpl_jax.enroll(clips, seeds=2, audit=False, prepare=False, **options)
    encoder = rpl_jax.load_encoder(weights=weights)
    scorer = model.scorer()
    waveform = synthesize_voice(1, 5)

    def score_waveform(samples, params):
        return scorer(encoder.apply(params, samples))[1]

    score, gradient = jax.jit(jax.value_and_grad(score_waveform))(waveform, encoder.params())
    assert float(score) == pytest.approx(model.scores(waveform, **options)[0, 1], abs=1e-4)
    step = 3e-4 * np.asarray(gradient / np.linalg.norm(gradient))
    forward_score = model.scores(waveform + step, **options)[0, 1]
    backward_score = model.scores(waveform - step, **options)[0, 1]
    central_difference = float(forward_score - backward_score) / 2
    assert central_difference == pytest.approx(float(gradient @ step), rel=0.03)
