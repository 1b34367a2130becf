"""Resampling and the mel filters compared with librosa's."""

import numpy as np
import pytest
from voices import RATE, save_audio, synthesize_voice

from rpl_jax import AudioFile, as_clips, load_encoder

librosa = pytest.importorskip("librosa")
WAVEFORM = synthesize_voice(seconds=2)


@pytest.mark.parametrize("rate", [8_000, 44_100, 48_000])
def test_resampling_matches_librosa(tmp_path, rate):
    path = save_audio(tmp_path / "a.wav", WAVEFORM, rate)
    np.testing.assert_allclose(AudioFile(path).decode(), librosa.load(path, sr=RATE)[0], atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"sr": None}, {"mono": False}])
def test_the_result_of_librosa_load_is_a_valid_source(tmp_path, options):
    path = save_audio(tmp_path / "a.wav", np.stack([WAVEFORM, WAVEFORM / 2], axis=1), 44_100)
    loaded = librosa.load(path, **options)
    samples, rate = loaded
    for clips in as_clips(loaded), as_clips(samples, sample_rate=rate):
        np.testing.assert_allclose(clips.audio[0].decode(), AudioFile(path).decode(), atol=5e-3)


def test_log_mel_matches_librosa():
    normalized = WAVEFORM * 10 ** (-25 / 20) / np.sqrt(np.mean(WAVEFORM**2))
    settings = {"n_fft": 400, "hop_length": 160, "n_mels": 80, "htk": True, "norm": None}
    power = librosa.feature.melspectrogram(y=normalized, sr=RATE, pad_mode="reflect", **settings)
    (frames,) = load_encoder("logmel").frames([WAVEFORM])
    np.testing.assert_allclose(frames[:, 0], np.log(power.T + 1e-10), atol=5e-3)
