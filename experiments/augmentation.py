"""Compare enrolment from audio with cosine scoring, and measure each kind of synthetic data.

TARGETS and TEST are labelled audio, and TEST includes unknown speakers. With --degrade, TEST is
also scored in seven degraded conditions, produced by code that the augmentation does not use.
Figures are percentages.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack

import click
import numpy as np
import soundfile
from scipy.signal import fftconvolve

import rpl_jax
from rpl_jax import Clips, Model, Table, synthesis

if TYPE_CHECKING:
    from option_types import InputOptions

SAMPLE_RATE = 16_000
HEADER = ["test", "cosine's error", "no copies", "default", "ratio", "false accepts", "misses"]
HEADER += ["false accepts, no copies", "misses, no copies"]


class Variant(TypedDict, total=False):
    """The arguments of `enroll` that a row of the results changes."""

    targets: Clips | list[Clips]
    negatives: list[Clips] | None
    recipe: str
    augment: bool | list[str]
    audit: bool


def add_babble(
    waveform: np.ndarray, interferers: list[np.ndarray], random: np.random.Generator
) -> np.ndarray:
    """Mix five of the `interferers` into `waveform`, 5 dB below the speech."""
    talkers = [interferers[index] for index in random.choice(len(interferers), 5, replace=False)]
    noise = np.sum([np.resize(talker / talker.std(), len(waveform)) for talker in talkers], axis=0)
    return waveform + noise * (waveform.std() / noise.std() / 10 ** (5 / 20))


def clip_samples(waveform: np.ndarray) -> np.ndarray:
    """Clip half of the samples of `waveform`."""
    limit = np.median(np.abs(waveform))
    return waveform.clip(-limit, limit) * (0.5 / limit)


def apply_opus(waveform: np.ndarray) -> np.ndarray:
    """Pass `waveform` through Opus at its lowest bit rate."""
    return apply_codec(waveform, format="OGG", subtype="OPUS", compression_level=1.0)


def drop_packets(waveform: np.ndarray) -> np.ndarray:
    """Zero a random quarter of the 20 ms packets of `waveform`."""
    packet_length = 320
    random = np.random.default_rng(len(waveform))
    is_received = random.random(len(waveform) // packet_length + 1) > 0.25
    return waveform * is_received.repeat(packet_length)[: len(waveform)]


def apply_mp3(waveform: np.ndarray) -> np.ndarray:
    """Pass `waveform` through MP3 at 8 kbit/s."""
    return apply_codec(waveform, format="MP3", bitrate_mode="CONSTANT", compression_level=0.99)


def add_reverberation(waveform: np.ndarray) -> np.ndarray:
    """Add sparse echoes that decay by 60 dB in 0.6 s, with four times the direct sound's energy."""
    random = np.random.default_rng(len(waveform))
    times = np.linspace(0, 0.6, int(0.6 * SAMPLE_RATE))
    response = random.normal(size=len(times)) * (random.random(len(times)) < times + 0.02)
    response *= 1e-3 ** (times / 0.6)
    response[0] = np.linalg.norm(response) / 2
    reverberant = fftconvolve(waveform, response)[: len(waveform)]
    return reverberant * (0.5 / np.abs(reverberant).max())


def apply_codec(waveform: np.ndarray, **codec_options: str | float) -> np.ndarray:
    """Encode `waveform` with soundfile's `codec_options`, and decode it again."""
    file = io.BytesIO()
    soundfile.write(file, waveform * (0.5 / np.abs(waveform).max()), SAMPLE_RATE, **codec_options)
    file.seek(0)
    decoded, _ = soundfile.read(file, dtype="float32")
    return decoded


DEGRADATIONS = {
    "clipping": clip_samples,
    "opus": apply_opus,
    "dropouts": drop_packets,
    "mp3": apply_mp3,
    "room": add_reverberation,
}


def replace_audio(clips: Clips, waveforms: list[np.ndarray]) -> Clips:
    """Return `clips` with `waveforms` as their audio."""
    audio = [
        rpl_jax.AudioArray(waveform, SAMPLE_RATE, clip_id)
        for waveform, clip_id in zip(waveforms, clips.ids, strict=True)
    ]
    return clips.replace(audio=tuple(audio))


def degrade_test_clips(test: Clips, targets: Clips) -> Iterator[tuple[str, Clips]]:
    """Yield the name of each degraded condition, and `test` in that condition."""
    waveforms = [audio.decode() for audio in test.audio]
    speakers = test.require_speakers()
    is_unknown = ~np.isin(speakers, targets.require_speakers())
    random = np.random.default_rng(0)
    mixtures = []
    for waveform, speaker in zip(waveforms, speakers, strict=True):
        interferer_rows = np.flatnonzero(is_unknown & (speakers != speaker))
        mixtures.append(add_babble(waveform, [waveforms[row] for row in interferer_rows], random))
    yield "babble", replace_audio(test, mixtures)
    yield "gsm", synthesis.degrade(test, "telephone")
    for name, degrade in DEGRADATIONS.items():
        yield name, replace_audio(test, [degrade(waveform) for waveform in waveforms])


def measure_model(model: Model, tests: dict[str, Table]) -> np.ndarray:
    """Return a row of open-set error, false accepts and misses for each of `tests`."""
    results = [model.evaluate(test) for test in tests.values()]
    rows = [[metrics.oscr, metrics.false_accepts, metrics.misses] for metrics in results]
    oscr, false_accepts, misses = np.array(rows, float).T
    return 100 * np.column_stack([1 - oscr, false_accepts, misses])


def build_variants(
    targets: Clips, negatives: list[Clips], voices: Sequence[str]
) -> dict[str, Variant]:
    """Return the variant for each row of the ablation."""
    default_kinds = ["noise+band", "shout"]
    variants: dict[str, Variant] = {"default": {}, "no copies": {"augment": False}}
    for kind in (*synthesis.KINDS, *default_kinds):
        variants[f"only {kind}"] = {"augment": [kind]}
    for kind in ("reverb+noise", "style"):
        variants[f"plus {kind}"] = {"augment": [*default_kinds, kind]}
    variants["copies enrolled as clips instead"] = {
        "targets": [targets, synthesis.augment(targets, default_kinds)],
        "augment": False,
        "audit": False,
    }
    pseudo_speakers = synthesis.pseudo_speakers(targets)
    variants["plus pseudo-speakers"] = {"negatives": [*negatives, pseudo_speakers]}
    if voices:
        variants["plus Piper"] = {"negatives": [*negatives, *map(synthesis.piper_voices, voices)]}
    return variants


def format_comparison(
    conditions: Sequence[str],
    cosine_errors: np.ndarray,
    augmented: np.ndarray,
    unaugmented: np.ndarray,
) -> str:
    """Return the table that compares two results of `measure_model` with `cosine_errors`."""
    ratios = augmented[:, 0] / cosine_errors
    errors = np.column_stack([cosine_errors, unaugmented[:, 0], augmented[:, 0], ratios])
    rates = np.column_stack([augmented[:, 1:], unaugmented[:, 1:]])
    rows = [HEADER]
    for condition, error_row, rate_row in zip(conditions, errors, rates, strict=True):
        error_cells = [f"{error:.2f}" for error in error_row]
        rate_cells = [f"{rate:.1f}" for rate in rate_row]
        rows.append([condition, *error_cells, *rate_cells])
    return rpl_jax.table_text(rows)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("targets")
@click.argument("test")
@click.option("--negatives", help="Audio of speakers who are neither enrolled nor tested.")
@click.option("--degrade", is_flag=True, help="Also test with babble, codecs and other distortion.")
@click.option("--ablation", is_flag=True, help="Also measure each kind of synthetic data.")
@click.option("--piper", multiple=True, metavar="VOICE", help="A voice for the ablation.")
@click.option("--seeds", default=30, show_default=True, help="Candidates for each model.")
@rpl_jax.input_options(numbered=False)
def main(
    targets: str,
    test: str,
    negatives: str | None,
    degrade: bool,
    ablation: bool,
    piper: tuple[str, ...],
    seeds: int,
    **options: Unpack["InputOptions"],
) -> None:
    warnings.filterwarnings("ignore", ".*telephone-band", rpl_jax.RplWarning)
    target_clips = rpl_jax.as_clips(targets)
    test_clips = rpl_jax.as_clips(test)
    negative_clips = [rpl_jax.as_clips(negatives)] if negatives else []
    conditions = {"as recorded": test_clips}
    if degrade:
        conditions.update(degrade_test_clips(test_clips, target_clips))
    tests = {name: rpl_jax.embed(clips, **options) for name, clips in conditions.items()}

    def measure_variant(**changes: Unpack[Variant]) -> np.ndarray:
        defaults: Variant = {"targets": target_clips, "negatives": negative_clips or None}
        model = rpl_jax.enroll(**(defaults | changes), seeds=seeds, **options)
        return measure_model(model, tests)

    cosine_errors = measure_variant(recipe="cosine")[:, 0]
    cases: dict[str, list[Clips] | None] = {}
    if negative_clips:
        cases["With negatives"] = negative_clips
    cases["Without negatives"] = None
    for title, case_negatives in cases.items():
        augmented = measure_variant(negatives=case_negatives)
        unaugmented = measure_variant(negatives=case_negatives, augment=False)
        table = format_comparison(list(tests), cosine_errors, augmented, unaugmented)
        print(f"{title}\n{table}\n", flush=True)
    if ablation:
        rows = [["synthetic data", *tests]]
        for title, variant in build_variants(target_clips, negative_clips, piper).items():
            ratios = measure_variant(**variant)[:, 0] / cosine_errors
            rows.append([title, *(f"{ratio:.2f}" for ratio in ratios)])
        print("Open-set error as a multiple of cosine's")
        print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
