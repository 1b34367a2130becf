"""Synthetic and augmented speech, and policies for selecting from it."""

from rpl_jax.synthesis.augmentation import KINDS, augment, copy_origins, pseudo_speakers
from rpl_jax.synthesis.conditions import crop, degrade
from rpl_jax.synthesis.gpt_sovits import clone_voices
from rpl_jax.synthesis.piper import piper_voices
from rpl_jax.synthesis.voice_selection import choose_target_clips, choose_unknowns

__all__ = [
    "KINDS",
    "augment",
    "choose_target_clips",
    "choose_unknowns",
    "clone_voices",
    "copy_origins",
    "crop",
    "degrade",
    "piper_voices",
    "pseudo_speakers",
]
