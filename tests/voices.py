"""Synthetic speech and non-speech signals, and helpers that write them to audio files."""

from functools import lru_cache

import av
import numpy as np
import soundfile
import soxr

RATE = 16_000
VOWEL_FORMANTS = np.array(
    [[730, 1090, 2440], [270, 2290, 3010], [570, 840, 2410], [530, 1840, 2480]]
)


def synthesize_voice(speaker=0, take=0, seconds=1.0):
    """Return a sequence of vowels that the speech detector accepts.

    `speaker` seeds the pitch and the formants, and `take` seeds the timing and the noise.
    """
    return _compute_voice(speaker, take, seconds).copy()


@lru_cache(maxsize=256)
def _compute_voice(speaker, take, seconds):
    speaker_rng = np.random.default_rng(speaker)
    take_rng = np.random.default_rng([speaker, take])
    syllables = 3 * np.arange(round(seconds * RATE)) / RATE + take_rng.uniform(0, 1)
    pitch = speaker_rng.uniform(100, 220) * (1 + 0.25 * np.sin(np.pi * syllables + 1))
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    vowels = VOWEL_FORMANTS * speaker_rng.uniform(0.85, 1.2, (1, 3))
    formants = [np.interp(syllables, range(4), track, period=4) for track in vowels.T]
    waveform = np.zeros(len(phase))
    for harmonic in range(1, 50):
        frequency = harmonic * pitch
        gain = 0.01 + sum(1 / (1 + ((frequency - formant) / 90) ** 2) for formant in formants)
        waveform += np.sin(harmonic * phase) * gain / harmonic**0.5 * (frequency < 7_800)
    envelope = np.sin(np.pi * syllables) ** 2 + 0.1
    waveform = waveform * envelope + 0.003 * take_rng.normal(size=len(waveform))
    return (0.3 * waveform / np.abs(waveform).max()).astype(np.float32)


def save_audio(path, waveform, rate=RATE, *, subtype=None, codec=None, container=None):
    """Resample the 16 kHz `waveform` to `rate` and write it, with FFmpeg if `codec` is set."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = soxr.resample(waveform, RATE, rate) if rate != RATE else waveform
    if codec is None:
        soundfile.write(path, samples, rate, subtype, format=container)
        return path
    layout = "mono" if samples.ndim == 1 else "stereo"
    with av.open(path, "w", container) as file:
        track = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.rate = rate
        frame.pts = 0
        file.mux([*track.encode(frame), *track.encode(None)])
    return path


def write_speaker_directory(directory, speakers=("ann", "bo"), takes=2):
    """Write `takes` clips for each of `speakers`, as `<speaker>/<take>.wav` in `directory`."""
    for speaker_index, name in enumerate(speakers):
        for take in range(takes):
            save_audio(directory / name / f"{take}.wav", synthesize_voice(speaker_index, take))
    return directory


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def generate_non_speech(seconds=3):
    """Return waveforms without speech that last `seconds`, by name."""
    rng = np.random.default_rng(0)
    time = np.arange(round(seconds * RATE)) / RATE
    white_noise = rng.normal(size=len(time))
    unit_phase = 2 * np.pi * time
    notes = 220 * 2 ** (rng.choice([0, 2, 4, 7, 9], 2 * round(seconds) + 1) / 12)
    melody = notes[(2 * time).astype(int)] * unit_phase
    waveforms = {
        "pink noise": np.fft.irfft(
            np.fft.rfft(white_noise) / np.arange(1, len(time) // 2 + 2) ** 0.5
        ),
        "hum": np.sign(np.sin(50 * unit_phase)) + 0.01 * white_noise,
        "ring tone": (np.sin(440 * unit_phase) + np.sin(480 * unit_phase)) * (time % 1.5 < 1),
        "clicks": white_noise * np.exp(-200 * (time % 0.3)),
        "organ": np.sin(melody) + np.sin(2 * melody) / 2 + np.sin(3 * melody) / 3,
    }
    return {
        name: (0.1 * waveform / np.abs(waveform).max()).astype(np.float32)
        for name, waveform in waveforms.items()
    }
