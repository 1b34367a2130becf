"""Timelines and the check for multiple speakers, on synthetic speech and then on real speech."""

import json
import os
import runpy
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from voices import RATE, generate_non_speech, save_audio, synthesize_voice

import rpl_jax
from rpl_jax import InputError
from rpl_jax.cli.main import main
from rpl_jax.data.audio import tracks

SPEAKER_INDICES = {"ann lee": 0, "unknown": 1, "cy": 2}
SPEAKER_EMBEDDINGS = np.random.default_rng(0).normal(size=(8, 192))
# (speaker index, seconds, the following pause). Speaker 5 is not enrolled.
SCRIPT = [(0, 4, 1.2), (1, 3, 0), (5, 4, 0.4), (0, 3, 1.5), (0, 3, 0.3), (2, 4, 0)]
EXPECTED_TURNS = [
    (0, 4, "ann lee"),
    (5.2, 8.2, "unknown"),
    (8.2, 12.2, None),
    (12.6, 15.6, "ann lee"),
    (17.1, 20.1, "ann lee"),
    (20.4, 24.4, "cy"),
]


def get_pilot_frequency(speaker):
    return 7_000 + 100 * speaker


@cache
def synthesize_speech(speaker, take=0, seconds=2):
    """Return a voice with a faint pilot tone, from which `embed_pilot_tones` identifies it."""
    waveform = synthesize_voice(speaker, take, seconds)
    phase = 2 * np.pi * np.arange(len(waveform)) / RATE
    tone = np.sin(get_pilot_frequency(speaker) * phase)
    return np.float32(waveform + 0.3 * np.abs(waveform) * tone)


def embed_pilot_tones(waveform):
    """Return the speakers' embeddings, weighted by their tones' power in `waveform`, plus noise."""
    power = np.abs(np.fft.rfft(waveform)) ** 2
    frequencies = np.fft.rfftfreq(len(waveform), 1 / RATE)
    bands = [np.abs(frequencies - get_pilot_frequency(speaker)) < 15 for speaker in range(8)]
    tone_powers = np.array([power[band].sum() for band in bands]) + 1e-12
    noise = np.random.default_rng(zlib.crc32(waveform.tobytes())).normal(size=192)
    noise_scale = (RATE / len(waveform)) ** 0.5
    return tone_powers / tone_powers.max() @ SPEAKER_EMBEDDINGS + noise * noise_scale


def synthesize_conversation(script=SCRIPT):
    segments = []
    for take, (speaker, seconds, pause) in enumerate(script, start=10):
        segments += [synthesize_speech(speaker, take, seconds), np.zeros(round(pause * RATE))]
    return np.concatenate(segments, dtype=np.float32)


@pytest.fixture(scope="module")
def model():
    clips = {
        name: [synthesize_speech(speaker, take) for take in range(4)]
        for name, speaker in SPEAKER_INDICES.items()
    }
    return rpl_jax.enroll(clips, sample_rate=RATE, encoder=embed_pilot_tones, recipe="cosine")


def assert_turns(turns, expected):
    assert [turn.speaker for turn in turns] == [name for _, _, name in expected]
    times = [(turn.start, turn.end) for turn in turns]
    np.testing.assert_allclose(times, [(start, end) for start, end, _ in expected], atol=0.55)


def test_turns_have_their_names_and_times_and_exclude_silence(model):
    timeline = model.timeline(synthesize_conversation(), sample_rate=RATE)
    assert_turns(timeline, EXPECTED_TURNS)
    assert timeline[0].end < 4.3
    assert timeline[1].start > 4.9
    assert timeline[-1].end <= 24.4
    assert all((turn.score > model.threshold) == bool(turn.speaker) for turn in timeline)
    assert len(model.timeline(np.zeros(3 * RATE), sample_rate=RATE)) == 0
    assert len(model.timeline(np.ones(100), sample_rate=RATE)) == 0


def test_non_speech_is_in_no_turn_and_a_quiet_speaker_is_detected(model):
    silence = np.zeros(3 * RATE)
    music = generate_non_speech(4)["organ"]
    quiet_speech = 0.03 * synthesize_speech(2, 9, 3)
    waveform = np.concatenate([synthesize_speech(0, 9, 3), silence, music, silence, quiet_speech])
    assert_turns(model.timeline(waveform, sample_rate=RATE), [(0, 3, "ann lee"), (13, 16, "cy")])


def test_a_short_turn_is_scored_with_its_speakers_other_turns(model):
    waveform = synthesize_conversation([(0, 0.6, 2.5), (5, 0.6, 2.5), (0, 6, 2.5), (5, 6, 0)])
    short_timeline = model.timeline(waveform[: 6 * RATE], sample_rate=RATE)
    full_timeline = model.timeline(waveform, sample_rate=RATE)
    assert [turn.speaker for turn in full_timeline] == ["ann lee", None] * 2
    assert full_timeline[0].score > short_timeline[0].score + 0.15


def test_chunking_sample_rate_and_start_offset_change_no_turn(model, tmp_path, monkeypatch):
    stereo = np.stack([synthesize_conversation()] * 2, axis=1)
    path = save_audio(tmp_path / "talk.flac", stereo, 44_100)
    assert_turns(model.timeline(rpl_jax.AudioFile(path, start=12.4)), EXPECTED_TURNS[3:])
    monkeypatch.setattr(tracks, "MAX_CHUNK_SECONDS", 7)
    monkeypatch.setattr(tracks, "TAIL_SECONDS", 5)
    assert len(list(tracks.iterate_tracks(rpl_jax.AudioFile(path), print))) > 1
    assert_turns(model.timeline(path.read_bytes()), EXPECTED_TURNS)


def test_speakers_on_separate_channels_can_overlap(model):
    left = synthesize_conversation([(0, 4, 4), (0, 3, 0)])
    right = np.concatenate([np.zeros(3 * RATE), synthesize_conversation([(2, 4, 4)])])
    stereo = np.stack([left + 0.03 * right, right + 0.03 * left], axis=1)
    expected = [(0, 4, "ann lee"), (3, 7, "cy"), (8, 11, "ann lee")]
    assert_turns(model.timeline((stereo, RATE)), expected)


def test_the_command_writes_json_rttm_and_a_plot(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    save_audio(Path("a call.wav"), synthesize_conversation())
    Path("bad.wav").write_text("text")

    def run_timeline(*arguments):
        return CliRunner().invoke(main, ["timeline", "model", *arguments])

    turns = json.loads(run_timeline("a call.wav", "--json", "--rttm=a.rttm", "--plot=a.svg").stdout)
    assert_turns([rpl_jax.Turn(**turn) for turn in turns], EXPECTED_TURNS)
    assert "<svg" in Path("a.svg").read_text("utf-8")
    assert "0:00:00.0  0:00:04" in run_timeline("a call.wav").stdout
    assert "already exists" in run_timeline("a call.wav", "--rttm=a.rttm").stderr
    assert "bad.wav" in run_timeline("a call.wav", "bad.wav").stderr
    result = run_timeline("a call.wav", "bad.wav", "a call.wav", "--json", "--skip-bad")
    assert [recording["turns"] for recording in json.loads(result.stdout)] == [turns, turns]
    with pytest.raises(InputError, match="holds 2 recordings"):
        model.timeline(["a call.wav"] * 2)
    rttm_rows = [line.split() for line in Path("a.rttm").read_text("utf-8").splitlines()]
    assert [fields[1] for fields in rttm_rows[:3]] == ["a_call"] * 3
    assert [fields[7] for fields in rttm_rows[:3]] == ["ann_lee", "unknown", "unknown_"]

    metrics = pytest.importorskip(
        "pyannote.metrics.identification", reason="needs the parity extra"
    )
    from pyannote.core import Annotation, Segment
    from pyannote.database.util import load_rttm

    reference = Annotation()
    for start, end, name in EXPECTED_TURNS:
        reference[Segment(start, end)] = (name or "unknown_").replace(" ", "_")
    hypothesis = load_rttm("a.rttm")["a_call"]
    assert metrics.IdentificationErrorRate()(reference, hypothesis, uem=Segment(0, 25)) < 0.12


def test_a_long_clip_with_multiple_speakers_is_rejected(model, tmp_path):
    dialogue = save_audio(tmp_path / "two.wav", synthesize_conversation([(0, 9, 0.3), (2, 3, 0)]))
    monologue = save_audio(tmp_path / "one.wav", synthesize_conversation([(0, 6, 0.5), (0, 6, 0)]))
    for _ in "computed", "cached":
        decisions = model.identify([monologue, dialogue])
        assert decisions.names == ["ann lee", None]
        assert decisions.reasons == [None, "several voices"]
    assert decisions[1].top[0][0] == "ann lee"
    assert decisions[1].score > model.threshold
    verifications = model.verify([monologue, dialogue], "ann lee")
    assert [verification.reason for verification in verifications] == [None, "several voices"]
    assert model.identify(dialogue, one_voice=True).names == ["ann lee"]


def test_adapting_to_a_recording_adds_each_targets_turns(model):
    script = [(speaker, 3, 0.5) for speaker in [0, 5, 2, 6] * 4]
    adapted_clips = model.adapt(synthesize_conversation(script), sample_rate=RATE).adapted_clips
    assert sorted(adapted_clips.speakers) == ["ann lee"] * 4 + ["cy"] * 4
    start_times = [float(clip_id.partition("(")[2].split()[0]) for clip_id in adapted_clips.ids]
    true_speakers = [script[round(start / 3.5)][0] for start in start_times]
    assert true_speakers == [SPEAKER_INDICES[name] for name in adapted_clips.speakers]


def test_real_conversations(real_data):
    weights = os.environ.get("RPL_TEST_CAMPPLUS")
    if not weights:
        pytest.skip("needs the trained CAM++ file: set RPL_TEST_CAMPPLUS")
    script = runpy.run_path(str(Path(__file__).parents[2] / "experiments/conversations.py"))
    model = rpl_jax.enroll(real_data / "audio/enroll", weights=weights)
    test_clips = rpl_jax.as_clips(real_data / "audio/test")
    step_labels = []
    for seed in range(3):
        waveform, reference = script["build_conversation"](
            test_clips, model, seed, None, 1.5, False
        )
        hypothesis = model.timeline((waveform, RATE))
        seconds = len(waveform) / RATE
        step_labels.append(
            [script["label_steps"](turns, seconds) for turns in (reference, hypothesis)]
        )
    percentages = script["format_rates"](model, *np.hstack(step_labels))
    correct_percent, _, false_accept_percent, _ = map(float, percentages)
    assert correct_percent > 95
    assert false_accept_percent < 3

    utterances = [audio.decode() for audio in test_clips[test_clips.speakers == "116"].audio]
    interrupted = np.concatenate([utterances[0], generate_non_speech(6)["organ"], utterances[1]])
    first_turn, second_turn = model.timeline((interrupted, RATE))
    assert first_turn.speaker == second_turn.speaker == "116"
    assert second_turn.start - first_turn.end > 4.5
    monologue = np.concatenate([*utterances, generate_non_speech(8)["organ"]])
    decisions = model.identify([waveform, monologue], sample_rate=RATE)
    assert decisions.reasons == ["several voices", None]
