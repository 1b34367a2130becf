from types import SimpleNamespace

import numpy as np
import pytest
from voices import RATE, synthesize_voice

from rpl_jax.synthesis import effects

HERTZ = np.fft.rfftfreq(2 * RATE, 1 / RATE)
# The vowel is two seconds of a 125 Hz pulse train with one formant at 1.5 kHz.
PULSE_TRAIN = np.arange(2 * RATE) % 128 == 0
ENVELOPE = 0.03 + 1 / (1 + ((HERTZ - 1500) / 250) ** 2)
VOWEL = np.fft.irfft(np.fft.rfft(PULSE_TRAIN) * ENVELOPE).astype(np.float32)


def compute_power_spectrum(waveform):
    return np.abs(np.fft.rfft(waveform, 2 * RATE)) ** 2


def estimate_pitch(waveform):
    """Estimate the pitch in Hz from the first peak of the 8x oversampled autocorrelation."""
    min_lag = 480
    max_lag = 1600
    autocorrelation = np.fft.irfft(compute_power_spectrum(waveform), 16 * RATE)[min_lag:max_lag]
    period = min_lag + (autocorrelation > 0.9 * autocorrelation.max()).argmax()
    return 8 * RATE / period


@pytest.mark.parametrize(
    ("formants", "pitch", "tempo"), [(1.2, 1.2, 1.2), (1, 1.4, 1), (1, 1, 0.8), (1.1, 0.8, 1.1)]
)
def test_formants_pitch_and_tempo_change_independently(formants, pitch, tempo):
    waveform = effects.change_voice(VOWEL, formants=formants, pitch=pitch, tempo=tempo)
    assert len(waveform) == pytest.approx(len(VOWEL) / tempo, rel=0.03)
    assert estimate_pitch(waveform) == pytest.approx(125 * pitch, rel=0.02)
    spectral_centroid = np.average(HERTZ, weights=compute_power_spectrum(waveform))
    assert spectral_centroid == pytest.approx(1500 * formants, rel=0.07)


def test_style_supports_the_highest_pitch_with_the_slowest_tempo():
    extreme_rng = SimpleNamespace(uniform=lambda low, high: 9 if high == 9 else low, normal=min)
    waveform = effects.shift_style(VOWEL, extreme_rng)
    assert len(waveform) == pytest.approx(1.19 * len(VOWEL), rel=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_effects_stay_in_their_documented_ranges(seed):
    rng = np.random.default_rng(seed)
    speech = synthesize_voice(seconds=2)
    noise = effects.add_noise(speech, rng) - speech
    snr_db = 20 * np.log10(speech.std() / noise.std())
    assert 3 <= snr_db <= 20

    impulse = (np.arange(RATE) == 0).astype(np.float32)
    response = effects.add_reverberation(impulse, rng)
    tail_power = response[1:] ** 2
    direct_to_reverberant_db = 10 * np.log10(response[0] ** 2 / tail_power.sum())
    assert -6 <= direct_to_reverberant_db <= 8
    decay_curve = np.cumsum(tail_power[::-1])[::-1]
    seconds_to_decay_20_db = (decay_curve > 0.01 * decay_curve[0]).mean()
    assert 0.1 < 3 * seconds_to_decay_20_db < 1

    power_response = compute_power_spectrum(effects.limit_band(np.roll(impulse, RATE // 2), rng))
    assert power_response[(HERTZ > 800) & (HERTZ < 2_500)].min() > 0.8
    assert power_response[(HERTZ < 30) | (HERTZ > 6_500)].max() < 1e-3

    semitones = 12 * np.log2(estimate_pitch(effects.shift_style(VOWEL, rng)) / 125)
    assert -3.2 < semitones < 9.2
    assert len(VOWEL) / 1.25 < len(effects.simulate_shout(VOWEL, rng)) < len(VOWEL) / 0.85
