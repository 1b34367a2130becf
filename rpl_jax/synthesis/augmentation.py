"""Synthetic data without a speech synthesizer: augmented copies of clips, and pseudo-speakers.

A copy is computed when it is decoded, from only the content of its origin and the seed. It is
therefore independent of the rest of the input, and the feature cache can look it up without
computing it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.audio.waveform import SAMPLE_RATE, Report, Waveform
from rpl_jax.data.clips import Clips
from rpl_jax.data.labels import check_rows
from rpl_jax.data.sources import Source, as_clips
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError, warn
from rpl_jax.synthesis import effects
from rpl_jax.synthesis.derived_audio import (
    MIN_SAMPLE_COUNT,
    DerivedAudio,
    create_keyed_rng,
    decode_speech,
)

_EFFECTS = {
    "reverb": effects.add_reverberation,
    "noise": effects.add_noise,
    "band": effects.limit_band,
    "style": effects.shift_style,
    "shout": effects.simulate_shout,
    "telephone": effects.simulate_telephone_call,
}
# The default kinds. The embedding of a shout is too far from its speaker to be enrolled as a clip.
KINDS = ("reverb", "noise", "band", "style")
# The (speed, pitch) factors of each pseudo-speaker. The speed scales formants, pitch and tempo
# together, and the pitch is then corrected to its own factor.
_PSEUDO_SPEAKER_FACTORS = {
    "voice1": (0.85, 0.85),
    "voice2": (1.15, 1.15),
    "voice3": (0.75, 0.9),
    "voice4": (1.3, 1.1),
    "voice5": (0.9, 1.35),
    "voice6": (1.1, 0.72),
}
_MAX_COPY_SECONDS = 30


@dataclass(frozen=True)
class _AugmentedCopy(DerivedAudio):
    kind: str
    copy_index: int = 0
    seed: int = 0

    @property
    def transform_key(self) -> str:
        return f"{self.kind}:{self.copy_index}:{self.seed}"

    def estimate_seconds(self) -> float:
        return min(self.origin.estimate_seconds(), _MAX_COPY_SECONDS)

    def decode(self, report: Report = warn) -> Waveform:
        waveform, messages = _decode_origin(self.origin, self.origin.compute_cache_key())
        for message in messages:
            report(message)
        return apply_effects(waveform, self.kind, create_keyed_rng(self.compute_cache_key()))


def apply_effects(waveform: Waveform, kind: str, rng: np.random.Generator) -> Waveform:
    """Transform `waveform` by `kind`, which is a pseudo-speaker or a `+`-separated effect chain."""
    if kind in _PSEUDO_SPEAKER_FACTORS:
        speed, pitch = _PSEUDO_SPEAKER_FACTORS[kind]
        waveform = effects.change_voice(waveform, formants=speed, pitch=pitch, tempo=speed)
    else:
        for effect in kind.split("+"):
            waveform = _EFFECTS[effect](waveform, rng)
    # A faster copy of a usable clip must still have the minimum usable length.
    waveform = np.pad(waveform, (0, max(0, MIN_SAMPLE_COUNT - len(waveform))))
    return (waveform * (0.5 / np.abs(waveform).max())).astype(np.float32)


def augment(
    source: Source,
    kinds: Sequence[str] = KINDS,
    *,
    copies: int = 1,
    seed: int = 0,
    sample_rate: int | None = None,
) -> Clips:
    """Create augmented copies of each clip, labelled with the same speaker.

    Args:
        source: Audio in any form that `as_table` accepts.
        kinds: `reverb`, `noise`, `band`, `style`, `shout`, `telephone`, or chains of them such
            as `reverb+noise`.
        copies: The number of copies of each kind for each clip.
        seed: The random seed. Together with a clip's content, it determines each copy.
        sample_rate: The sample rate of any arrays in `source`.

    Returns:
        The copies, without the original clips. Each is computed when it is decoded.

    Raises:
        InputError: If `kinds` is empty or contains an unknown kind, or `copies` is less than 1.
    """
    kinds = check_kinds(kinds)
    if copies < 1 or not kinds:
        raise InputError(
            f"augment needs at least one kind and one copy, but kinds={kinds} and copies={copies}"
        )
    clips = as_clips(source, sample_rate=sample_rate)
    check_rows(len(clips) * len(kinds) * copies, clips.source)
    variants = [(kind, copy_index) for kind in kinds for copy_index in range(copies)]
    return _create_copies(clips, variants, seed)


def check_kinds(kinds: Sequence[str]) -> list[str]:
    """Return `kinds` without duplicates, or raise `InputError` if one names an unknown effect."""
    kinds = [kinds] if isinstance(kinds, str) else list(dict.fromkeys(kinds))
    for kind in kinds:
        for effect in kind.split("+"):
            if effect not in _EFFECTS:
                raise InputError(
                    f"no kind of copy is named {effect!r}; choose from {', '.join(_EFFECTS)}"
                )
    return kinds


def pseudo_speakers(source: Source, voices: int = 4, *, sample_rate: int | None = None) -> Clips:
    """Derive new speakers from existing ones by changing their speed and pitch.

    Args:
        source: Labelled audio in any form that `as_table` accepts.
        voices: The number of pseudo-speakers per speaker, from 1 to 6.
        sample_rate: The sample rate of any arrays in `source`.

    Returns:
        A copy of each clip for each pseudo-speaker, labelled `<speaker>#voice1` and so on.

    Raises:
        InputError: If `voices` is out of range, or `source` has no speaker labels.
    """
    max_voices = len(_PSEUDO_SPEAKER_FACTORS)
    if not 1 <= voices <= max_voices:
        raise InputError(f"voices must be from 1 to {max_voices}, not {voices}")
    clips = as_clips(source, sample_rate=sample_rate)
    kinds = list(_PSEUDO_SPEAKER_FACTORS)[:voices]
    speakers = [f"{speaker}#{kind}" for speaker in clips.require_speakers() for kind in kinds]
    copies = _create_copies(clips, [(kind, 0) for kind in kinds], seed=0)
    return copies.replace(speakers=speakers)


def copy_origins(copies: Table | Clips) -> tuple[np.ndarray, np.ndarray]:
    """Parse the ids of augmented copies, which have the form `<origin>#<kind>-<number>`.

    Args:
        copies: The result of `augment`, or its embeddings.

    Returns:
        The id of each copy's original clip, and the kind of each copy.

    Raises:
        InputError: If an id does not name an origin.
    """
    origin_ids = []
    kinds = []
    for copy_id in copies.ids.tolist():
        origin_id, _, suffix = copy_id.rpartition("#")
        if not origin_id:
            raise InputError(
                f"{copies.source}: {copy_id} is not a copy; the id of a copy has the form "
                "<origin>#<kind>-<number>"
            )
        kind, _, _ = suffix.rpartition("-")
        origin_ids.append(origin_id)
        kinds.append(kind)
    return np.array(origin_ids), np.array(kinds)


def _create_copies(clips: Clips, variants: list[tuple[str, int]], seed: int) -> Clips:
    """Return a copy of each of `clips` for each (kind, copy index) pair in `variants`."""
    origins = clips[np.repeat(np.arange(len(clips)), len(variants))]
    copies = [
        _AugmentedCopy(audio, kind, copy_index, seed)
        for audio in clips.audio
        for kind, copy_index in variants
    ]
    copy_ids = [
        f"{clip_id}#{kind}-{copy_index}" for clip_id in clips.ids for kind, copy_index in variants
    ]
    return Clips(
        copies, origins.speakers, origins.sessions, copy_ids, source=f"copies of {clips.source}"
    )


@lru_cache(maxsize=8)
def _decode_origin(origin: Audio, cache_key: str) -> tuple[Waveform, list[str]]:
    """Return the start of the speech in `origin`, and the decoder's warning messages.

    The result is cached so that all copies share one decoding. `cache_key` invalidates the entry
    if the content changes.
    """
    messages: list[str] = []
    waveform = decode_speech(origin, messages.append)
    return waveform[: _MAX_COPY_SECONDS * SAMPLE_RATE].copy(), messages
