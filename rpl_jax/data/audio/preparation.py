"""Preparation of a decoded clip for an encoder: loudness normalization and silence trimming."""

import numpy as np
from jaxtyping import Bool, Float

from rpl_jax.data.audio.waveform import SAMPLE_RATE, Waveform
from rpl_jax.errors import InputError

FRAME_SIZE = SAMPLE_RATE // 50
# The RMS of the speech after normalization: -26 dBFS.
SPEECH_LEVEL = 0.05
# The frames that are kept on each side of speech, so that pauses of up to 0.6 s are unchanged.
_MARGIN_FRAMES = 15
# The peak level of a clip is that of its fifth loudest frame, which ignores clicks.
_PEAK_FRAME_RANK = 5
_SILENCE_DB = -160
_DITHER_DB = -85


def prepare_waveform(
    waveform: Waveform, name: object, min_samples: int, *, prepare: bool = True
) -> Waveform:
    """Validate `waveform` and, if `prepare` is true, trim long silences and normalize its level.

    Args:
        waveform: The 16 kHz samples. They may be overwritten if `prepare` is true.
        name: The name of the clip in error messages.
        min_samples: The minimum length of `waveform`.
        prepare: Whether to trim and normalize, or only to validate.

    Returns:
        The prepared waveform, or `waveform` itself if `prepare` is false.

    Raises:
        InputError: If `waveform` is too short or silent.
    """
    requirement = f"at least {min_samples / SAMPLE_RATE:g} s of speech is needed"
    if len(waveform) < max(min_samples, _PEAK_FRAME_RANK * FRAME_SIZE):
        raise InputError(f"{name}: lasts {len(waveform) / SAMPLE_RATE:.3g} s; {requirement}")
    power = compute_frame_power(waveform)
    is_speech = _detect_speech_frames(power)
    if not is_speech.any():
        raise InputError(f"{name}: is silent; {requirement}")
    if not prepare:
        return waveform
    window = np.ones(2 * _MARGIN_FRAMES + 1)
    is_near_speech = np.convolve(is_speech, window)[_MARGIN_FRAMES:-_MARGIN_FRAMES] > 0
    if not is_near_speech.all():
        waveform = _split_into_frames(waveform)[is_near_speech].reshape(-1)
    waveform -= waveform.mean(dtype=np.float64)
    waveform *= SPEECH_LEVEL / np.sqrt(power[is_speech].mean())
    return waveform


def measure_nonsilent_seconds(waveform: Waveform) -> float:
    """Return the duration of `waveform` without its silent frames."""
    is_speech = _detect_speech_frames(compute_frame_power(waveform))
    return float(is_speech.sum() * FRAME_SIZE / SAMPLE_RATE)


def compute_frame_power(waveform: Waveform) -> Float[np.ndarray, " frames"]:
    """Return the variance of each 20 ms frame of `waveform`."""
    chunk_count = 1 + len(waveform) // (4_096 * FRAME_SIZE)
    chunks = np.array_split(_split_into_frames(waveform), chunk_count)
    return np.concatenate([chunk.var(axis=1, dtype=np.float64) for chunk in chunks])


def _split_into_frames(waveform: Waveform) -> Float[np.ndarray, "frames samples"]:
    return waveform[: len(waveform) // FRAME_SIZE * FRAME_SIZE].reshape(-1, FRAME_SIZE)


def _detect_speech_frames(power: Float[np.ndarray, " frames"]) -> Bool[np.ndarray, " frames"]:
    """Return a mask of the frames whose `power` is above the noise floor or near the peak."""
    frame_db = 10 * np.log10(power + 1e-30)
    peak_db = np.partition(frame_db, -_PEAK_FRAME_RANK)[-_PEAK_FRAME_RANK]
    if peak_db < _SILENCE_DB:
        return np.zeros(len(power), bool)
    floor_db = np.percentile(frame_db[frame_db >= _SILENCE_DB], 10)
    if peak_db < _DITHER_DB and peak_db < floor_db + 6:
        return np.zeros(len(power), bool)
    return frame_db >= np.clip(floor_db + 6, peak_db - 45, peak_db - 15)
