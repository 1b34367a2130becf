"""Audio effects on 16 kHz waveforms. An effect that takes `rng` draws its parameters from it."""

import io
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction

import numpy as np
from numpy.random import Generator

from rpl_jax.data.audio.waveform import SAMPLE_RATE, Waveform

_WINDOW_SIZE = 512
_HOP_SIZE = 128
# The cepstral coefficients that describe formants span 2 ms, which is less than a pitch period.
_ENVELOPE_COEFFICIENT_COUNT = 32
_TELEPHONE_RATE = 8_000


def add_reverberation(waveform: Waveform, rng: Generator) -> Waveform:
    """Convolve `waveform` with a synthetic room impulse response.

    The RT60 is 0.2 to 0.9 s, and the direct-to-reverberant ratio is -6 to 8 dB.
    """
    rt60 = rng.uniform(0.2, 0.9)
    direct_db = rng.uniform(-6, 8)
    times = np.arange(int(rt60 * SAMPLE_RATE)) / SAMPLE_RATE
    white_noise = rng.standard_normal(len(times))
    low_band = _apply_filter(white_noise, lambda hertz: 1 / np.hypot(1, hertz / 2_000))
    high_band = white_noise - low_band
    # Walls and air absorb high frequencies faster.
    tail = low_band * 1e-3 ** (times / rt60) + high_band * 1e-3 ** (times / (0.6 * rt60))
    pre_delay = rng.uniform(0.002, 0.015)
    tail *= times > pre_delay
    response = tail / np.linalg.norm(tail)
    response[0] = _convert_decibels_to_gain(direct_db)
    fft_size = _compute_fft_size(len(waveform) + len(response))
    spectrum = np.fft.rfft(waveform, fft_size) * np.fft.rfft(response.astype(np.float32), fft_size)
    return np.fft.irfft(spectrum, fft_size)[: len(waveform)]


def add_noise(waveform: Waveform, rng: Generator) -> Waveform:
    """Add noise between white and brown, with a time-varying gain, at an SNR of 3 to 20 dB."""
    snr_db = rng.uniform(3, 20)
    spectral_slope = rng.uniform(0, 1)
    white_noise = rng.standard_normal(len(waveform), np.float32)
    noise = _apply_filter(white_noise, lambda hertz: np.maximum(hertz, 100) ** -spectral_slope)
    # The gain is interpolated between random values about half a second apart.
    knot_count = 2 + 2 * len(waveform) // SAMPLE_RATE
    knot_gains = [_convert_decibels_to_gain(decibels) for decibels in rng.normal(0, 3, knot_count)]
    positions = np.linspace(0, knot_count - 1, len(waveform))
    noise *= np.interp(positions, range(knot_count), knot_gains)
    return waveform + noise * (waveform.std() / noise.std() / _convert_decibels_to_gain(snr_db))


def limit_band(waveform: Waveform, rng: Generator) -> Waveform:
    """Band-pass `waveform` like a telephone or a cheap microphone.

    The lower cutoff is 100 to 400 Hz, and the upper cutoff is 3 to 5 kHz.
    """
    low_cutoff = rng.uniform(100, 400)
    high_cutoff = rng.uniform(3_000, 5_000)

    def compute_gains(hertz: np.ndarray) -> np.ndarray:
        return 1 / np.hypot(1, (low_cutoff / (hertz + 1)) ** 4 + (hertz / high_cutoff) ** 24)

    return _apply_filter(waveform, compute_gains)


def simulate_telephone_call(waveform: Waveform, rng: Generator) -> Waveform:
    """Simulate a mobile call: pass `waveform` through the 13 kbit/s GSM codec at 8 kHz."""
    import soundfile
    import soxr

    narrowband = soxr.resample(waveform, SAMPLE_RATE, _TELEPHONE_RATE)
    normalized = narrowband * (0.5 / np.abs(narrowband).max())
    encoded = io.BytesIO()
    soundfile.write(encoded, normalized, _TELEPHONE_RATE, "GSM610", format="WAV")
    decoded, _ = soundfile.read(io.BytesIO(encoded.getvalue()), dtype="float32")
    return soxr.resample(decoded, _TELEPHONE_RATE, SAMPLE_RATE)[: len(waveform)]


def shift_style(waveform: Waveform, rng: Generator) -> Waveform:
    """Make the voice in `waveform` sound more or less excited.

    The pitch shifts by -3 to +9 semitones while the formants are preserved. The spectral tilt
    rises with the pitch, as it does with vocal effort, and the tempo changes by up to 20%.
    """
    semitones = rng.uniform(-3, 9)
    tempo = rng.uniform(0.8, 1.2)
    return _change_vocal_effort(waveform, rng, semitones, tempo)


def simulate_shout(waveform: Waveform, rng: Generator) -> Waveform:
    """Raise the pitch of `waveform` by 8 to 14 semitones, and its formants by up to 10%."""
    semitones = rng.uniform(8, 14)
    formants = rng.uniform(1, 1.1)
    tempo = rng.uniform(0.9, 1.2)
    return _change_vocal_effort(waveform, rng, semitones, tempo, formants)


def _change_vocal_effort(
    waveform: Waveform, rng: Generator, semitones: float, tempo: float, formants: float = 1
) -> Waveform:
    """Shift the pitch by `semitones`, and tilt the spectrum in proportion."""
    tilt_db_per_octave = 0.3 * semitones + rng.normal(0, 0.5)
    tilt_exponent = tilt_db_per_octave / 6
    pitch = 2 ** (semitones / 12)
    # FFmpeg's atempo filter can at most double the duration.
    shifted = change_voice(waveform, formants=formants, pitch=pitch, tempo=max(tempo, pitch / 2))
    return _apply_filter(
        shifted, lambda hertz: (np.clip(hertz, 300, 4_000) / 1_000) ** tilt_exponent
    )


def change_voice(
    waveform: Waveform, *, formants: float = 1, pitch: float = 1, tempo: float = 1
) -> Waveform:
    """Scale the `formants`, `pitch` and `tempo` of `waveform`. Equal factors only resample it."""
    import soxr

    waveform = soxr.resample(waveform.astype(np.float32), SAMPLE_RATE * pitch, SAMPLE_RATE)
    if tempo != pitch:
        waveform = _change_tempo(waveform, tempo / pitch)
    if formants != pitch:
        waveform = _shift_formants(waveform, formants / pitch)
    return waveform


def _change_tempo(waveform: Waveform, factor: float) -> Waveform:
    """Scale the tempo by `factor` and preserve the pitch."""
    import av.filter

    graph = av.filter.Graph()
    source = graph.add_abuffer(
        sample_rate=SAMPLE_RATE, format="flt", layout="mono", time_base=Fraction(1, SAMPLE_RATE)
    )
    graph.link_nodes(source, graph.add("atempo", f"{factor:f}"), graph.add("abuffersink"))
    graph.configure()
    frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
    frame.rate = SAMPLE_RATE
    frame.pts = 0
    graph.push(frame)
    graph.push(None)
    chunks = []
    with suppress(EOFError):
        while True:
            chunks.append(graph.pull().to_ndarray()[0])
    return np.concatenate(chunks)


def _shift_formants(waveform: Waveform, factor: float) -> Waveform:
    """Scale the frequency axis of each frame's spectral envelope, and preserve its harmonics."""
    from scipy import fft, signal

    overlap = _WINDOW_SIZE - _HOP_SIZE
    _, _, spectra = signal.stft(waveform, nperseg=_WINDOW_SIZE, noverlap=overlap)
    magnitudes = np.abs(spectra)
    cepstra = fft.dct(np.log(magnitudes + 1e-4 * magnitudes.max()), type=1, axis=0, norm="forward")
    quefrencies = np.arange(1, _ENVELOPE_COEFFICIENT_COUNT)[None]
    frequencies = np.linspace(0, np.pi, len(spectra))[:, None]
    source_frequencies = np.minimum(frequencies / factor, np.pi)
    # This maps cepstra to the difference between the shifted and the original log envelope.
    basis = 2 * (np.cos(quefrencies * source_frequencies) - np.cos(quefrencies * frequencies))
    log_gains = basis.astype(np.float32) @ cepstra[1:_ENVELOPE_COEFFICIENT_COUNT]
    gains = np.exp(np.clip(log_gains, -3, 3))
    _, shifted = signal.istft(spectra * gains, nperseg=_WINDOW_SIZE, noverlap=overlap)
    return shifted[: len(waveform)]


def _apply_filter(
    waveform: Waveform, compute_gains: Callable[[np.ndarray], np.ndarray]
) -> Waveform:
    """Apply a zero-phase filter, where `compute_gains` maps frequencies in Hz to magnitudes."""
    fft_size = _compute_fft_size(len(waveform) + _WINDOW_SIZE)
    gains = compute_gains(np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)).astype(np.float32)
    return np.fft.irfft(np.fft.rfft(waveform, fft_size) * gains, fft_size)[: len(waveform)]


def _compute_fft_size(sample_count: int) -> int:
    """Round `sample_count` up to a power of two."""
    return 1 << (sample_count - 1).bit_length()


def _convert_decibels_to_gain(decibels: float) -> float:
    return 10 ** (decibels / 20)
