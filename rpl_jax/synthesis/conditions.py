"""Test conditions: cropped or degraded clips, determined by each clip's id and a seed.

The random draws do not depend on a file's bytes, so a corpus gives the same task in any audio
format.
"""

import math
from dataclasses import dataclass

from rpl_jax.data.audio.waveform import SAMPLE_RATE, Report, Waveform
from rpl_jax.data.clips import Clips
from rpl_jax.data.sources import Source, as_clips
from rpl_jax.errors import InputError, warn
from rpl_jax.synthesis.augmentation import apply_effects, check_kinds
from rpl_jax.synthesis.derived_audio import (
    MIN_SAMPLE_COUNT,
    DerivedAudio,
    create_keyed_rng,
    decode_speech,
)


@dataclass(frozen=True)
class _CroppedAudio(DerivedAudio):
    seconds: float
    random_key: str

    @property
    def transform_key(self) -> str:
        return f"crop:{self.seconds}:{self.random_key}"

    def estimate_seconds(self) -> float:
        return min(self.origin.estimate_seconds(), self.seconds)

    def decode(self, report: Report = warn) -> Waveform:
        waveform = decode_speech(self.origin, report)
        sample_count = round(self.seconds * SAMPLE_RATE)
        max_start = max(0, len(waveform) - sample_count)
        start = int(create_keyed_rng(self.transform_key).random() * max_start)
        return waveform[start : start + sample_count].copy()


@dataclass(frozen=True)
class _DegradedAudio(DerivedAudio):
    kind: str
    random_key: str

    @property
    def transform_key(self) -> str:
        return f"degrade:{self.kind}:{self.random_key}"

    def decode(self, report: Report = warn) -> Waveform:
        waveform = decode_speech(self.origin, report)
        return apply_effects(waveform, self.kind, create_keyed_rng(self.transform_key))


def crop(source: Source, seconds: float, *, seed: int = 0) -> Clips:
    """Crop each clip to a random segment, after shortening its long silences.

    Args:
        source: Audio in any form that `as_table` accepts.
        seconds: The duration of the segment. A shorter clip is not cropped.
        seed: The random seed. Together with a clip's id, it determines the segment.

    Returns:
        The cropped clips, with their ids and labels unchanged.

    Raises:
        InputError: If `seconds` is less than 0.25 or is not finite.
    """
    min_seconds = MIN_SAMPLE_COUNT / SAMPLE_RATE
    if not min_seconds <= seconds < math.inf:
        raise InputError(
            f"the duration of a crop must be finite and {min_seconds} s or more, not {seconds}"
        )
    clips = as_clips(source)
    cropped_audio = tuple(
        _CroppedAudio(audio, float(seconds), f"{clip_id}:{seed}")
        for audio, clip_id in zip(clips.audio, clips.ids, strict=True)
    )
    return clips.replace(audio=cropped_audio)


def degrade(source: Source, kind: str, *, seed: int = 0) -> Clips:
    """Apply an effect to the full length of each clip.

    Args:
        source: Audio in any form that `as_table` accepts.
        kind: One of the kinds that `augment` accepts, or a chain such as `reverb+noise`.
        seed: The random seed. Together with a clip's id, it determines the effect's parameters.

    Returns:
        The degraded clips, with their ids and labels unchanged.

    Raises:
        InputError: If `kind` is unknown.
    """
    check_kinds([kind])
    clips = as_clips(source)
    degraded_audio = tuple(
        _DegradedAudio(audio, kind, f"{clip_id}:{seed}")
        for audio, clip_id in zip(clips.audio, clips.ids, strict=True)
    )
    return clips.replace(audio=degraded_audio)
