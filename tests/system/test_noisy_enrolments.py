"""Enrolments of real speech with bad clips and mixed channels, through CAM++ and the CLI."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from voices import RATE, generate_non_speech, save_audio

import rpl_jax
from rpl_jax.cli.main import main

CAMPPLUS = os.environ.get("RPL_TEST_CAMPPLUS")
pytestmark = pytest.mark.skipif(not CAMPPLUS, reason="needs CAM++: set RPL_TEST_CAMPPLUS")
TARGET_NAMES = ["116", "1255", "1585", "1630", "1650"]


def run_command(*arguments):
    command = [*map(str, arguments), f"--weights={CAMPPLUS}"]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_identify(model_directory, clip_directory):
    return json.loads(run_command("identify", model_directory, clip_directory, "--json").stdout)


def write_telephone_clips(clips, directory):
    for clip_id, audio in zip(clips.ids, clips.audio, strict=True):
        path = (directory / clip_id).with_suffix(".wav")
        save_audio(path, audio.decode(), 8_000, subtype="GSM610")
    return directory


@pytest.fixture
def target_directory(real_data, tmp_path):
    """A writable copy of the targets' enrolment clips."""
    directory = tmp_path / "targets"
    for name in TARGET_NAMES:
        source = real_data / "audio/enroll" / name
        shutil.copytree(source, directory / name, copy_function=shutil.copyfile)
        (directory / name).chmod(0o700)
    return directory


@pytest.fixture(scope="module")
def test_clips(real_data):
    """Every test clip of the targets, and a fifth of the other speakers'."""
    clips = rpl_jax.as_clips(real_data / "audio/test")
    return clips[np.isin(clips.speakers, TARGET_NAMES) | (np.arange(len(clips)) % 5 == 0)]


def test_noise_an_impostor_and_a_duplicate_speaker_are_reported(
    target_directory, test_clips, real_data, tmp_path
):
    sound_directory = tmp_path / "sounds"
    for name, waveform in generate_non_speech().items():
        save_audio(sound_directory / f"{name}.wav", waveform)
    shutil.copyfile(sound_directory / "pink noise.wav", target_directory / "116/room.wav")
    impostor_directory = real_data / "audio/test/2506"
    shutil.copyfile(min(impostor_directory.iterdir()), target_directory / "1255/odd.opus")
    shutil.copytree(target_directory / "1585", target_directory / "1585 copy")
    model_directory = tmp_path / "model"
    stderr = run_command("enroll", target_directory, "-o", model_directory, "--seeds=3").stderr
    assert "left out clip 116/room.wav of '116': it holds no speech" in stderr
    assert "left out clip 1255/odd.opus of '1255'" in stderr
    assert "'1585' and '1585 copy' sound like one person" in stderr
    assert len(stderr.splitlines()) == 3
    sound_decisions = run_identify(model_directory, sound_directory)
    assert {decision["reason"] for decision in sound_decisions} == {"no speech"}
    impostor_decisions = run_identify(model_directory, impostor_directory)
    assert {decision["speaker"] for decision in impostor_decisions} == {None}
    model = rpl_jax.load(model_directory)
    assert not any("odd" in name or "room" in name for name in model.enrolment.shifts.ids)
    metrics = model.evaluate(test_clips[test_clips.speakers != "1585"])
    assert metrics.misses <= 0.05
    assert metrics.false_accepts <= 0.03


def test_targets_enrolled_fully_and_partly_by_telephone(
    target_directory, test_clips, real_data, tmp_path
):
    enrolment_clips = rpl_jax.as_clips(real_data / "audio/enroll")
    replaced_clips = enrolment_clips[np.isin(enrolment_clips.speakers, TARGET_NAMES[:2])][:7]
    for clip_id in replaced_clips.ids:
        (target_directory / clip_id).unlink()
    write_telephone_clips(replaced_clips, target_directory)
    model_directory = tmp_path / "model"
    assert not run_command("enroll", target_directory, "-o", model_directory, "--seeds=3").stderr
    decisions = run_identify(model_directory, write_telephone_clips(test_clips, tmp_path / "calls"))
    names = np.array([decision["speaker"] for decision in decisions], object)
    true_names = np.array([decision["id"].split("/")[0] for decision in decisions])
    is_impostor = ~np.isin(true_names, TARGET_NAMES)
    assert np.mean([name is not None for name in names[is_impostor]]) <= 0.05
    assert np.mean(names[true_names == "116"] == "116") >= 0.7


def test_half_a_second_is_too_short_to_be_sure(target_directory, test_clips):
    model = rpl_jax.enroll(target_directory, weights=CAMPPLUS, seeds=3, augment=False)
    target_clips = test_clips[np.isin(test_clips.speakers, TARGET_NAMES)][::3]
    excerpts = [audio.decode()[RATE : RATE * 3 // 2] for audio in target_clips.audio]
    reasons = model.identify(excerpts, sample_rate=RATE).reasons
    assert reasons.count("too short to be sure") > 5
    assert "unknown voice" not in reasons
