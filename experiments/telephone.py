"""Measure false accepts and recognition when speakers are enrolled through a telephone codec.

TARGETS and TEST are labelled wideband audio. Some targets' clips, and all the test clips, pass
through each codec. Each cell is the percentage of impostor clips that are accepted / the percentage
of the telephone targets' clips that are identified, as means over random draws of the targets. If
no target is enrolled by telephone, the second figure covers all targets.
"""

import io
import warnings
from typing import TYPE_CHECKING, Unpack

import av
import click
import numpy as np
import soxr

import rpl_jax
from rpl_jax import AudioArray, Clips, Model, Table

if TYPE_CHECKING:
    from option_types import InputOptions

SAMPLE_RATE = 16_000
# FFmpeg's encoder, container, sample rate and bit rate.
CODECS = {
    "g711": ("pcm_alaw", "wav", 8_000, 64_000),
    "g726": ("g726", "wav", 8_000, 16_000),
    "g723": ("g723_1", "g723_1", 8_000, 6_300),
    "g722": ("g722", "wav", 16_000, 64_000),
}
# Targets enrolled wideband, targets enrolled by telephone, and whether there are negatives.
CASES = [(4, 1, False), (4, 1, True), (0, 1, False), (0, 1, True), (0, 5, False), (0, 5, True)]
WIDEBAND_CASES = [(5, 0, True)]


def transcode_waveform(waveform: np.ndarray, codec: str) -> tuple[np.ndarray, int]:
    """Encode and decode `waveform` with `codec`, and return the samples and their sample rate."""
    encoder, container, sample_rate, bit_rate = CODECS[codec]
    samples = soxr.resample(waveform * (0.5 / np.abs(waveform).max()), SAMPLE_RATE, sample_rate)
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(encoder, sample_rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate = sample_rate
        frame.pts = 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(file.getvalue()), format=container) as encoded:
        blocks = [decoded_frame.to_ndarray()[0] for decoded_frame in encoded.decode()]
    return np.concatenate(blocks), sample_rate


def apply_codec(codec: str, clips: Clips) -> Clips:
    """Return `clips` after encoding and decoding with `codec`."""
    if codec == "gsm":
        return rpl_jax.synthesis.degrade(clips, "telephone")
    audio = [
        AudioArray(*transcode_waveform(clip.decode(), codec), str(clip)) for clip in clips.audio
    ]
    return clips.replace(audio=tuple(audio))


def measure_model(model: Model, calls: Table, tested_targets: np.ndarray) -> list[float]:
    """Return the false-accept rate on `calls`, and the recognition rate of `tested_targets`."""
    speakers = calls.require_speakers()
    impostor_metrics = model.evaluate(calls[~np.isin(speakers, model.speakers)])
    target_metrics = model.evaluate(calls[np.isin(speakers, tested_targets)])
    return [impostor_metrics["false_accepts"], 1 - target_metrics["misses"]]


def format_case(wideband_count: int, telephone_count: int, has_negatives: bool) -> str:
    """Return the column title for one of the `CASES`."""
    title = f"{wideband_count} + {telephone_count}"
    return f"{title}, negatives" if has_negatives else title


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("targets")
@click.argument("test")
@click.option("--negatives", required=True, help="Wideband audio of other speakers.")
@click.option("--codec", "codecs", multiple=True, type=click.Choice(["gsm", *CODECS]))
@click.option("--recipe", default="robust", show_default=True)
@click.option(
    "--wideband", "is_wideband", is_flag=True, help="Enrol every target wideband, with negatives."
)
@click.option("--draws", "draw_count", default=20, show_default=True, help="Draws for each cell.")
@click.option("--seeds", default=3, show_default=True, help="Candidates for each model.")
@rpl_jax.input_options(numbered=False)
def main(
    targets: str,
    test: str,
    negatives: str,
    codecs: tuple[str, ...],
    recipe: str,
    is_wideband: bool,
    draw_count: int,
    seeds: int,
    **options: Unpack["InputOptions"],
) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    wideband_clips = rpl_jax.as_clips(targets)
    speakers = wideband_clips.require_speakers()
    negative_table = rpl_jax.embed(negatives, **options)
    random = np.random.default_rng(0)
    cases = WIDEBAND_CASES if is_wideband else CASES
    print("codec", *(format_case(*case) for case in cases), sep=" | ")
    for codec in codecs or ["gsm", *CODECS]:
        telephone_clips = apply_codec(codec, wideband_clips)
        calls = rpl_jax.embed(apply_codec(codec, rpl_jax.as_clips(test)), **options)
        cells = []
        for wideband_count, telephone_count, has_negatives in cases:
            case_negatives = negative_table if has_negatives else None
            rates = []
            for _ in range(draw_count):
                shuffled = random.permutation(np.unique(speakers))
                telephone_targets = shuffled[:telephone_count]
                wideband_targets = shuffled[telephone_count : telephone_count + wideband_count]
                clips = [
                    telephone_clips[telephone_clips.speakers == name] for name in telephone_targets
                ]
                clips += [wideband_clips[speakers == name] for name in wideband_targets]
                model = rpl_jax.enroll(clips, case_negatives, recipe=recipe, seeds=seeds, **options)
                tested_targets = telephone_targets if telephone_count else wideband_targets
                rates.append(measure_model(model, calls, tested_targets))
            false_accepts, recognition = 100 * np.mean(rates, axis=0)
            cells.append(f"{false_accepts:.1f} / {recognition:.0f}")
        print(codec, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
