"""Voice activity detection: distinguishing speech from other sound.

The trained CAM++ maps noise, hum and music to one direction, far from every voice, so its embedding
classifies a clip at no extra cost. Other encoders do not, so their audio goes through a detector.
"""

import math
from functools import cache
from importlib import resources

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from rpl_jax.data.audio.waveform import SAMPLE_RATE, Waveform
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.encoders.architectures import CAMPPLUS

# The cosine with the non-speech direction is about 0.1 for speech, and 0.85 for other sound.
_NON_SPEECH_COSINE = 0.5
# The detector scores up to this many segments of a clip, and a quarter of them must be speech.
_MAX_SEGMENTS = 8
_SEGMENT_SAMPLES = 4 * SAMPLE_RATE
_FRAME_SAMPLES = 256
_WINDOW_SAMPLES = 1024
# A harmonic that is steady for this many frames, a quarter of a second, is a note or a hum.
_STEADY_FRAME_COUNT = 17
# The detector's mean score over the highest-scoring fifth of a segment must exceed this.
_SPEECH_THRESHOLD = 0.8
# At a higher gain, the detector classifies music as speech.
_GAIN = 0.6
# Without a noise floor, the detector misses narrowband speech.
_NOISE_FLOOR = 0.001


def can_detect_speech(record: EncoderRecord) -> bool:
    """Return whether `is_speech_embedding` applies to the encoder of `record`."""
    return record.sha256 == CAMPPLUS.sha256


def is_speech_embedding(embedding: Float[np.ndarray, " dimension"]) -> bool:
    """Return whether `embedding`, which must come from the trained CAM++, is of speech."""
    projection = embedding @ _load_non_speech_direction()
    return bool(projection < _NON_SPEECH_COSINE * np.linalg.norm(embedding))


def is_speech_waveform(waveform: Waveform) -> bool:
    """Return whether a prepared `waveform` contains speech, at a bounded cost for any length."""
    segment_count = min(_MAX_SEGMENTS, math.ceil(len(waveform) / _SEGMENT_SAMPLES))
    last_start = max(0, len(waveform) - _SEGMENT_SAMPLES)
    speech_count = 0
    for start in np.linspace(0, last_start, segment_count).astype(int):
        if _compute_speech_score(waveform[start : start + _SEGMENT_SAMPLES]) > _SPEECH_THRESHOLD:
            speech_count += 1
        if 4 * speech_count >= segment_count:
            return True
    return False


@cache
def _load_non_speech_direction() -> Float[np.ndarray, " dimension"]:
    with (resources.files(__package__) / "campplus_non_speech.txt").open() as file:
        return np.loadtxt(file).ravel()


def _compute_speech_score(segment: Waveform) -> float:
    """Return the detector's mean score over the highest-scoring frames of `segment`."""
    import earshot

    frames = _GAIN * _suppress_steady_harmonics(segment)
    frames += _NOISE_FLOOR * np.random.default_rng(0).standard_normal(frames.shape, np.float32)
    detector = earshot.Detector()
    scores = [detector.predict_f32(frame) for frame in frames.clip(-1, 1)]
    top_count = max(6, len(scores) // 5)
    return float(np.sort(scores)[-top_count:].mean())


def _suppress_steady_harmonics(waveform: Waveform) -> Float[np.ndarray, "frames samples"]:
    """Return `waveform` in frames without its steady spectrum, which is detected as a vowel."""
    from scipy import ndimage

    window = np.hanning(_WINDOW_SAMPLES).astype(np.float32)
    padded = np.pad(waveform, _WINDOW_SAMPLES - _FRAME_SAMPLES, "reflect")
    windowed = sliding_window_view(padded, _WINDOW_SAMPLES)[::_FRAME_SAMPLES] * window[None]
    spectra = np.fft.rfft(windowed)
    magnitudes = np.abs(spectra) + 1e-9
    steady_magnitudes = ndimage.grey_opening(magnitudes, size=(_STEADY_FRAME_COUNT, 1))
    gains = (1 - 1.5 * steady_magnitudes / magnitudes).clip(0.03)
    filtered = np.fft.irfft(spectra * gains) * window[None]

    # Overlap-add the windows, and drop the frames of the padding.
    overlap = _WINDOW_SAMPLES // _FRAME_SAMPLES
    frames = np.zeros((len(filtered) + overlap - 1, _FRAME_SAMPLES), np.float32)
    for offset, block in enumerate(np.split(filtered, overlap, axis=1)):
        frames[offset : offset + len(filtered)] += block
    return frames[overlap - 1 : 1 - overlap] * np.float32(_FRAME_SAMPLES / np.square(window).sum())
