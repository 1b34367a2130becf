"""Compare `model.timeline` with fixed 1.5 s windows, on conversations concatenated from clips.

DIRECTORY contains `enroll`, `negatives` and `test`, as `rpl prepare` writes them. Each conversation
has 40 turns by four targets and two impostors. Figures are percentages of the clips' duration,
including the silences within the clips.
"""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click
import numpy as np

import rpl_jax
from rpl_jax import Clips, Model, Turn

if TYPE_CHECKING:
    from option_types import ReadOptions

SAMPLE_RATE = 16_000
STEP_SECONDS = 0.01
WINDOW_SECONDS = 1.5
# The maximum turn and pause in seconds, and whether the audio passes through a telephone channel.
CASES = {
    "whole clips": (None, 1.5, False),
    "no pauses": (None, 0, False),
    "turns of 1 to 2 s": (2, 1.5, False),
    "telephone": (None, 1.5, True),
}
HEADER = [
    "conversations",
    "method",
    "named rightly",
    "misnamed",
    "strangers named",
    "pauses covered",
]
SPEAKER_ORDERS = ("AAAA", "AB", "ABAB", "AABAA")


def build_conversation(
    test: Clips,
    model: Model,
    seed: int,
    max_turn_seconds: float | None,
    max_pause_seconds: float,
    is_telephone: bool,
) -> tuple[np.ndarray, list[Turn]]:
    """Return the waveform of a random conversation from `test`, and its reference turns."""
    random = np.random.default_rng(seed)
    clip_speakers = test.require_speakers()
    speakers = np.unique(clip_speakers)
    is_target = np.isin(speakers, model.speakers)
    targets = random.permutation(speakers[is_target])[:4]
    impostors = random.permutation(speakers[~is_target])[:2]
    rows = np.flatnonzero(np.isin(clip_speakers, [*targets, *impostors]))
    segments = []
    turns = []
    start = 0.0
    for row in random.permutation(rows)[:40]:
        clip = test[row]
        if max_turn_seconds:
            clip = rpl_jax.synthesis.crop(clip, random.uniform(1, max_turn_seconds))
        speech = clip.audio[0].decode()
        pause_length = int(SAMPLE_RATE * random.uniform(0, max_pause_seconds))
        segments += [speech, 1e-4 * random.standard_normal(pause_length)]
        turns.append(Turn(start, start + len(speech) / SAMPLE_RATE, str(clip_speakers[row]), 0))
        start += (len(speech) + pause_length) / SAMPLE_RATE
    waveform = np.concatenate(segments, dtype=np.float32)
    if is_telephone:
        waveform = rpl_jax.synthesis.effects.simulate_telephone_call(waveform, random)
    return waveform, turns


def identify_windows(model: Model, waveform: np.ndarray, options: "ReadOptions") -> list[Turn]:
    """Return a turn for each half window, with the decision on the window centred on it."""
    hop_seconds = WINDOW_SECONDS / 2
    centres = np.arange(hop_seconds / 2, len(waveform) / SAMPLE_RATE, hop_seconds)
    spans = (SAMPLE_RATE * (centres[:, None] + [[-hop_seconds, hop_seconds]])).astype(int).clip(0)
    windows = [waveform[start:end] for start, end in spans]
    decisions = model.identify(windows, sample_rate=SAMPLE_RATE, **options)
    return [
        Turn(centre - hop_seconds / 2, centre + hop_seconds / 2, decision.speaker, decision.score)
        for centre, decision in zip(centres, decisions, strict=True)
        if decision.reason != "no speech"
    ]


def label_steps(turns: list[Turn], seconds: float) -> np.ndarray:
    """Return the label of each time step: a speaker's name, "?" if unknown, or "" in a pause."""
    labels = np.full(int(seconds / STEP_SECONDS), "", object)
    for turn in turns:
        start = round(turn.start / STEP_SECONDS)
        end = round(turn.end / STEP_SECONDS)
        labels[start:end] = turn.speaker or "?"
    return labels


def format_rates(model: Model, reference: np.ndarray, predicted: np.ndarray) -> list[str]:
    """Return the four rates in `HEADER`, from the `reference` and `predicted` step labels."""
    is_target = np.isin(reference, model.speakers)
    is_named = ~np.isin(predicted, ["", "?"])
    outcomes = [
        (predicted == reference)[is_target],
        (is_named & (predicted != reference))[is_target],
        is_named[~is_target & (reference != "")],
        (predicted != "")[reference == ""],
    ]
    return [f"{100 * outcome.mean():.1f}" if outcome.size else "n/a" for outcome in outcomes]


def count_multi_speaker_decisions(
    model: Model, test: Clips, order: str, is_telephone: bool, options: "ReadOptions"
) -> int:
    """Count the "several voices" decisions on 100 concatenations of speakers A and B in `order`."""
    random = np.random.default_rng(0)
    clip_speakers = test.require_speakers()
    waveforms = []
    for _ in range(100):
        unused_rows = [
            random.permutation(np.flatnonzero(clip_speakers == speaker)).tolist()
            for speaker in random.permutation(np.unique(clip_speakers))
        ]
        rows = [unused_rows["AB".index(letter)].pop() for letter in order]
        waveform = np.concatenate([test.audio[row].decode() for row in rows])
        if is_telephone:
            waveform = rpl_jax.synthesis.effects.simulate_telephone_call(waveform, random)
        waveforms.append(waveform)
    decisions = model.identify(waveforms, sample_rate=SAMPLE_RATE, **options)
    return decisions.reasons.count("several voices")


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("directory", type=Path)
@click.option(
    "--conversations",
    "conversation_count",
    default=10,
    show_default=True,
    help="Conversations for each row.",
)
@rpl_jax.input_options(choose_encoder=False, numbered=False)
def main(directory: Path, conversation_count: int, **options: Unpack["ReadOptions"]) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    model = rpl_jax.enroll(directory / "enroll", directory / "negatives", **options)
    test = rpl_jax.as_clips(directory / "test")
    rows = [HEADER]
    for case, settings in CASES.items():
        step_labels = []
        for seed in range(conversation_count):
            waveform, reference_turns = build_conversation(test, model, seed, *settings)
            timelines = (
                reference_turns,
                model.timeline((waveform, SAMPLE_RATE), **options),
                identify_windows(model, waveform, options),
            )
            seconds = len(waveform) / SAMPLE_RATE
            step_labels.append([label_steps(turns, seconds) for turns in timelines])
        reference, *predictions = np.hstack(step_labels)
        for method, predicted in zip(("timeline", "windows"), predictions, strict=True):
            rows.append([case, method, *format_rates(model, reference, predicted)])
    print(rpl_jax.table_text(rows), end="\n\n")

    rows = [["several voices in", *SPEAKER_ORDERS]]
    for channel, is_telephone in (("as recorded", False), ("telephone", True)):
        counts = [
            count_multi_speaker_decisions(model, test, order, is_telephone, options)
            for order in SPEAKER_ORDERS
        ]
        rows.append([channel, *map(str, counts)])
    print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
