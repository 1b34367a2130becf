"""Write the direction of non-speech audio in CAM++'s embedding space.

It is the mean embedding of generated noise, hum, tones, sweeps and music. The result is packaged
as rpl_jax/encoders/campplus_non_speech.txt.
"""

from collections.abc import Iterator
from typing import TextIO

import click
import numpy as np
from scipy import signal

import rpl_jax

SAMPLE_RATE = 16_000
SECONDS = 3
TIMES = np.arange(SECONDS * SAMPLE_RATE) / SAMPLE_RATE


def generate_noise(random: np.random.Generator) -> np.ndarray:
    """Return noise with a random spectral slope between white and brown."""
    gains = np.fft.rfftfreq(len(TIMES), 1 / SAMPLE_RATE).clip(20) ** -random.uniform(0, 1)
    return np.fft.irfft(np.fft.rfft(random.normal(size=len(TIMES))) * gains)


def sum_harmonics(phase: np.ndarray, count: int, decay: float) -> np.ndarray:
    """Return the sum of `count` harmonics of `phase`, each with amplitude `order ** -decay`."""
    return np.sum([np.sin(order * phase) / order**decay for order in range(1, count + 1)], axis=0)


def generate_music(random: np.random.Generator, decay: float) -> np.ndarray:
    """Return plucked two-note chords, some with vibrato."""
    waveform = np.zeros(len(TIMES))
    for onset in np.arange(0, SECONDS, random.uniform(0.12, 0.6)).repeat(2):
        elapsed = (TIMES - onset).clip(0)
        frequency = 110 * 2 ** (random.integers(30) / 12)
        vibrato = random.choice([0, 2]) * np.sin(2 * np.pi * 5.5 * elapsed)
        envelope = np.exp(-elapsed / random.uniform(0.1, 0.6))
        waveform += envelope * sum_harmonics(2 * np.pi * frequency * elapsed + vibrato, 8, decay)
    return waveform


def generate_sounds(count_per_kind: int = 12) -> Iterator[np.ndarray]:
    """Yield `count_per_kind` waveforms of each of eight kinds of non-speech audio."""
    random = np.random.default_rng(0)
    phase_per_hertz = 2 * np.pi * TIMES
    for _ in range(count_per_kind):
        yield generate_noise(random)
        yield generate_noise(random) * (1.05 + np.sin(random.uniform(1, 6) * phase_per_hertz))
        hum_phase = random.choice([50, 60, 100, 120]) * phase_per_hertz
        yield sum_harmonics(hum_phase, int(random.integers(2, 30)), 1)
        tone = np.sin(random.uniform(100, 2_000) * phase_per_hertz)
        duty_cycle = random.uniform(0.5, 1.5)
        yield tone * (duty_cycle > (3 * TIMES) % 1)
        yield signal.sawtooth(random.uniform(90, 400) * phase_per_hertz)
        yield signal.chirp(TIMES, random.uniform(80, 400), SECONDS, random.uniform(400, 4_000))
        yield generate_music(random, 1)
        yield generate_music(random, 2.5)


def compute_direction(weights: str | None) -> np.ndarray:
    """Return the unit mean of the normalized embeddings of the generated audio."""
    embeddings = rpl_jax.embed(
        list(generate_sounds()), sample_rate=SAMPLE_RATE, weights=weights
    ).embeddings
    mean = (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).mean(axis=0)
    return mean / np.linalg.norm(mean)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("output", type=click.File("w"))
@click.option("--weights", help="The CAM++ checkpoint, if it is a local file.")
def main(output: TextIO, weights: str | None) -> None:
    rows = compute_direction(weights).reshape(-1, 12)
    np.savetxt(output, rows, "%7.4f", header="Written by experiments/non_speech.py")


if __name__ == "__main__":
    main()
