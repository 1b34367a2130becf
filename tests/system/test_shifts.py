import json
import os

import numpy as np
import pytest
from click.testing import CliRunner
from voices import RATE, normalize_rows, save_audio, synthesize_voice, write_speaker_directory

import rpl_jax
from rpl_jax import AudioArray, Clips, InputError, RplWarning
from rpl_jax.cli.main import main
from rpl_jax.recipes.projection import FrontEnd
from rpl_jax.synthesis import augmentation, copy_origins
from rpl_jax.system.enrollment import assembly

CAMPPLUS = os.environ.get("RPL_TEST_CAMPPLUS")
FAST_OPTIONS = {"encoder": "logmel", "seeds": 1}


def make_clips(names, take_count=2, first_voice=0):
    """Return synthetic speech for `names`, with ids in the format of augmented copies."""
    audio = [
        AudioArray(synthesize_voice(voice, take), RATE, f"{voice}/{take}#band-0")
        for voice in range(first_voice, first_voice + len(names))
        for take in range(take_count)
    ]
    return Clips(audio, np.repeat(names, take_count))


TARGETS = make_clips(["ann", "bo", "cy"])
NEW_SPEAKER = make_clips(["di"], first_voice=3)


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(TARGETS, make_clips(["eve"], first_voice=4), **FAST_OPTIONS)


def test_each_target_clip_gives_two_shifts_and_stays_a_clip(model):
    shifts, targets = model.enrolment.shifts, model.enrolment.targets
    origins, kinds = copy_origins(shifts)
    assert targets.ids.tolist() == TARGETS.ids.tolist() == origins[::2].tolist()
    assert kinds.tolist() == ["noise+band", "shout"] * 6
    original_rows = normalize_rows(targets.embeddings).repeat(2, axis=0)
    copy_rows = normalize_rows(rpl_jax.embed_augmented(TARGETS, kinds, encoder="logmel").embeddings)
    rebuilt = (
        shifts.embeddings + (copy_rows * original_rows).sum(axis=1, keepdims=True) * original_rows
    )
    np.testing.assert_allclose(rebuilt, copy_rows, atol=1e-5)


def test_without_copies_audio_scores_as_its_embeddings_do(model):
    table = rpl_jax.embed(TARGETS, encoder="logmel")
    unaugmented = rpl_jax.enroll(TARGETS, augment=False, **FAST_OPTIONS)
    assert np.array_equal(unaugmented.scores(table), rpl_jax.enroll(table, seeds=1).scores(table))
    assert not np.allclose(
        unaugmented.scores(table), rpl_jax.enroll(TARGETS, **FAST_OPTIONS).scores(table)
    )
    assert unaugmented.add(NEW_SPEAKER).enrolment.shifts is None


def test_other_recipes_ignore_copies(model):
    cosine = rpl_jax.enroll(TARGETS, model.enrolment.negatives, recipe="cosine", **FAST_OPTIONS)
    baseline = model.cosine_baseline()
    assert cosine.enrolment.shifts is None
    assert baseline.threshold == cosine.threshold
    assert np.array_equal(baseline.scores(NEW_SPEAKER), cosine.scores(NEW_SPEAKER))


def test_a_saved_model_refits_from_itself(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model")
    for equivalent in (
        loaded,
        loaded.refit(),
        loaded.cosine_baseline().refit(recipe="robust", seeds=1),
    ):
        np.testing.assert_allclose(
            equivalent.scores(NEW_SPEAKER), model.scores(NEW_SPEAKER), atol=1e-5
        )


def test_shifts_are_added_and_removed_with_their_speaker(model):
    extended = model.add(NEW_SPEAKER)
    assert extended.enrolment.shifts.speakers.tolist() == np.repeat(extended.speakers, 4).tolist()
    restored = extended.remove("di")
    assert np.array_equal(restored.enrolment.shifts.embeddings, model.enrolment.shifts.embeddings)
    assert np.array_equal(restored.scores(NEW_SPEAKER), model.scores(NEW_SPEAKER))
    from_table = model.add(model.read(NEW_SPEAKER))
    with pytest.warns(RplWarning, match="nothing shows how impostors score"):
        assert from_table.remove("ann", "bo", "cy").enrolment.shifts is None


def test_added_audio_gets_the_kinds_that_were_chosen():
    extended = rpl_jax.enroll(TARGETS, augment=["noise"], **FAST_OPTIONS).add(NEW_SPEAKER)
    assert copy_origins(extended.enrolment.shifts)[1].tolist() == ["noise"] * 8


def test_only_a_sample_of_the_targets_audio_is_copied(monkeypatch):
    monkeypatch.setattr(assembly, "MAX_AUGMENTED_CLIPS", 2)
    sources = [
        make_clips(["0", "1", "3"]),
        rpl_jax.embed(make_clips(["2"], first_voice=3), encoder="logmel"),
    ]
    shifts = rpl_jax.enroll(sources, target_count=3, **FAST_OPTIONS).enrolment.shifts
    assert shifts.speakers.tolist() == ["0", "0", "1", "1"]


def test_a_bad_clip_is_reported_once_and_keeps_shifts_aligned(model):
    silent = AudioArray(np.zeros(RATE, np.float32), RATE, "silent")
    mixed = Clips([silent, *TARGETS.audio], ["ann", *TARGETS.speakers], ids=["same"] * 7)
    with pytest.warns(RplWarning, match="left out silent") as caught:
        shifts = rpl_jax.enroll(mixed, skip_bad=True, **FAST_OPTIONS).enrolment.shifts
    assert len(caught) == 1
    np.testing.assert_allclose(shifts.embeddings, model.enrolment.shifts.embeddings, atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kinds", "shift_count"), [(["band"], 0), (["band", "noise"], 6)])
def test_a_copy_that_cannot_be_embedded_is_skipped_without_a_warning(
    monkeypatch, kinds, shift_count
):
    monkeypatch.setitem(augmentation._EFFECTS, "band", lambda waveform, rng: np.eye(1, RATE)[0])
    enrolment = rpl_jax.enroll(TARGETS, augment=kinds, cache=False, **FAST_OPTIONS).enrolment
    assert (len(enrolment.targets), len(enrolment.shifts or ())) == (6, shift_count)


def test_augment_is_refused_where_it_would_do_nothing(model):
    with pytest.raises(InputError, match="augment needs audio"):
        rpl_jax.enroll(model.enrolment.targets, augment=True)
    with pytest.raises(InputError, match="paper recipe does not use augment"):
        rpl_jax.enroll(TARGETS, recipe="paper", augment=True)
    with pytest.raises(InputError, match="no kind of copy is named 'echo'"):
        rpl_jax.enroll("no-such-directory", augment=["echo"])


@pytest.mark.parametrize(("flags", "shift_count"), [([], 8), (["--no-augment"], 0)])
def test_the_command_counts_copies_separately(tmp_path, flags, shift_count):
    audio_directory = str(write_speaker_directory(tmp_path / "audio"))
    model_path = str(tmp_path / "model")
    CliRunner().invoke(
        main, ["enroll", audio_directory, "-o", model_path, "--encoder=logmel", "--seeds=1", *flags]
    )
    model_info = json.loads(CliRunner().invoke(main, ["info", model_path, "--json"]).stdout)
    assert (model_info["speakers"], model_info["altered_copies"]) == (
        {"ann": 2, "bo": 2},
        shift_count,
    )


def test_the_front_end_weights_many_shifts_more_than_few():
    rows = np.random.default_rng(0).normal(size=(4, 32))
    axes = np.eye(32, dtype=np.float32)

    def compute_axis_gains(shift_count):
        project = FrontEnd().fit(rows, np.arange(4), 4, axes[[0] * shift_count])[0]
        return project(axes)[2]

    few_shift_gains = compute_axis_gains(1)
    many_shift_gains = compute_axis_gains(200)
    assert many_shift_gains[0] < 0.2 < 0.7 < few_shift_gains[0] < 0.8
    np.testing.assert_allclose(many_shift_gains[1:], 1, atol=1e-5)


@pytest.mark.skipif(not CAMPPLUS, reason="needs the trained CAM++ file: set RPL_TEST_CAMPPLUS")
@pytest.mark.filterwarnings("ignore:.*telephone-band")
def test_copies_lower_the_error_on_gsm_speech(real_data, tmp_path):
    test = rpl_jax.as_clips(real_data / "audio/test")[::2]
    files = [
        save_audio(tmp_path / f"{index}.wav", audio.decode(), 8_000, subtype="GSM610")
        for index, audio in enumerate(test.audio)
    ]
    model = rpl_jax.enroll(real_data / "audio/enroll", weights=CAMPPLUS, seeds=1)
    table = model.read(Clips(files, test.speakers))
    robust = model.evaluate(table)
    cosine = model.cosine_baseline().evaluate(table)
    assert 1 - robust.oscr < 0.85 * (1 - cosine.oscr)
    assert robust.misses < cosine.misses
    assert robust.false_accepts <= 0.05
