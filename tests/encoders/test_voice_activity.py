import runpy
from pathlib import Path

import numpy as np
import pytest
from voices import RATE, generate_non_speech, synthesize_voice

import rpl_jax
from rpl_jax.encoders import voice_activity
from rpl_jax.recipes import Paper, Transformer

NON_SPEECH = list(generate_non_speech().values())


def measure_speech_seconds(source, **options):
    return rpl_jax.embed(source, sample_rate=RATE, encoder="logmel", **options).speech_seconds


@pytest.fixture
def speaker_clips():
    return {
        name: [synthesize_voice(index), synthesize_voice(index, 1)]
        for index, name in enumerate(["ann", "bo", "cy"])
    }


@pytest.mark.parametrize("prepare", [True, False])
def test_speech_seconds_exclude_silence_and_are_zero_for_non_speech(prepare):
    speech = [
        synthesize_voice(seconds=2),
        np.pad(synthesize_voice(seconds=2), RATE) / 300,
        synthesize_voice(seconds=0.5),
    ]
    assert measure_speech_seconds(speech, prepare=prepare) == pytest.approx([2, 2, 0.5], rel=0.35)
    assert measure_speech_seconds(NON_SPEECH, prepare=prepare).tolist() == [0] * len(NON_SPEECH)


def test_a_long_clip_is_speech_only_if_enough_of_its_segments_are():
    hum = generate_non_speech(60)["hum"]
    clips = [np.concatenate([hum, synthesize_voice(seconds=seconds)]) for seconds in (1, 30)]
    assert (measure_speech_seconds(clips) > 0).tolist() == [False, True]


# The enrolment is tiny, and the ring tone has no high frequencies.
@pytest.mark.filterwarnings("ignore:.*too few or too alike:rpl_jax.RplWarning")
@pytest.mark.filterwarnings("ignore:.*telephone-band:rpl_jax.RplWarning")
@pytest.mark.parametrize(
    "recipe",
    [
        "robust",
        "cosine",
        Paper(adapter=rpl_jax.MLP(widths=(32, 16)), epochs=1, batch_size=20),
        Transformer(width=8, hidden=8, steps=2, loss="rpl"),
    ],
    ids=["robust", "cosine", "paper", "transformer"],
)
def test_every_open_set_recipe_rejects_non_speech(recipe, speaker_clips):
    speaker_clips["ann"].append(NON_SPEECH[0])
    options = {"sample_rate": RATE, "encoder": "logmel", "seeds": 1}
    model = rpl_jax.enroll(speaker_clips, recipe=recipe, audit=False, augment=False, **options)
    clips = [synthesize_voice(), *NON_SPEECH]
    decisions = model.identify(clips, threshold=-np.inf, sample_rate=RATE)
    assert decisions.reasons == [None] + ["no speech"] * len(NON_SPEECH)


def test_non_speech_that_passes_the_detector_is_rejected_as_an_outlier(speaker_clips):
    model = rpl_jax.enroll(speaker_clips, recipe="cosine", sample_rate=RATE, encoder="logmel")
    table = model.read([synthesize_voice(0, 2), NON_SPEECH[3]], sample_rate=RATE)
    decisions = model.identify(table.replace(speech_seconds=[1.5, 1.5]), threshold=-np.inf)
    assert decisions.reasons == [None, "unlike the enrolment"]
    assert decisions[1].reason == "unlike the enrolment"
    assert None not in model.identify(table.embeddings, threshold=-np.inf).names


def test_the_detector_accepts_real_speech(real_data):
    clips = [
        rpl_jax.as_clips(real_data / name / "test")[::6] for name in ("audio", "audio-emotion")
    ]
    assert (measure_speech_seconds(clips) > 0).mean() > 0.97


def test_the_packaged_non_speech_direction_matches_its_script(campplus_weights, full_size):
    script = runpy.run_path(Path(__file__).parents[2] / "experiments/non_speech.py")
    table = rpl_jax.embed(
        list(script["generate_sounds"](3)), sample_rate=RATE, weights=campplus_weights
    )
    mean = table.embeddings.mean(axis=0)
    assert mean @ voice_activity._load_non_speech_direction() > 0.98 * np.linalg.norm(mean)
