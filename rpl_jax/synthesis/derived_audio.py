"""The base class of audio that is computed lazily from another clip."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rpl_jax.data.audio.clip import Audio, AudioArray
from rpl_jax.data.audio.decoders import Block
from rpl_jax.data.audio.preparation import prepare_waveform
from rpl_jax.data.audio.waveform import SAMPLE_RATE, Report, Waveform
from rpl_jax.errors import warn

MIN_SAMPLE_COUNT = SAMPLE_RATE // 4
# Increment this when an effect changes, to invalidate the cached features of derived audio.
_CACHE_VERSION = 1


@dataclass(frozen=True)
class DerivedAudio:
    """Audio that is computed from the clip `origin` when it is decoded."""

    origin: Audio

    def __str__(self) -> str:
        return str(self.origin)

    @property
    def transform_key(self) -> str:
        """A string that, together with `origin`, determines the waveform."""
        raise NotImplementedError

    @property
    def on_disk(self) -> bool:
        return self.origin.on_disk

    def compute_cache_key(self) -> str:
        return f"{self.origin.compute_cache_key()}#{self.transform_key}:{_CACHE_VERSION}"

    def estimate_seconds(self) -> float:
        return self.origin.estimate_seconds()

    def decode(self, report: Report = warn) -> Waveform:
        raise NotImplementedError

    def iterate_blocks(self, report: Report = warn) -> Iterator[Block]:
        return AudioArray(self.decode(report), SAMPLE_RATE).iterate_blocks()


def decode_speech(audio: Audio, report: Report) -> Waveform:
    """Decode `audio`, normalize its level and shorten its long silences."""
    return prepare_waveform(audio.decode(report), audio, MIN_SAMPLE_COUNT)


def create_keyed_rng(key: str) -> np.random.Generator:
    """Return a random generator that is seeded with a hash of `key`."""
    digest = hashlib.sha256(key.encode(errors="replace")).digest()
    return np.random.default_rng(list(digest))
