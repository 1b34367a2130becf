"""Measure each encoder's speed in seconds of audio per second, on decoded clips of mixed length.

The peer of CAM++ is ONNX Runtime, with the faster of two thread configurations. For a model that
`transformers` implements, the peer is its fastest batch configuration at the same depth.
Speed does not depend on the weights, so random weights replace those that are not available.
"""

import runpy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np

import rpl_jax

from .harness import CORE_COUNT, Row, Workload, run_in_subprocess, time_on_every_core, time_python

SAMPLE_RATE = 16_000
WAV2VEC2 = "facebook/wav2vec2-base-960h"
PEER_BATCH_SIZES = (1, 4)
# Most of these sizes need nearly as much padding as any.
CLIP_COUNTS = (3, 13, 37)
CLIP_SECONDS = (0.3, 1, 1.3, 3, 5.2, 9, 13.1)
Precision = Literal["float32", "bfloat16"]


class EncoderOptions(TypedDict):
    """The arguments of `load_encoder`."""

    name: str
    weights: NotRequired[Path]
    layers: NotRequired[list[int]]


def measure_cases(
    audio: Path | None, weights: Path | None, onnx: Path | None, quick: bool
) -> list[Row]:
    """Time the encoders on `audio`, or else on noise; `weights` and `onnx` are CAM++'s files."""
    clips = _load_clips(audio, 60 if quick else 240)
    clip_subset = clips[::5]
    with tempfile.TemporaryDirectory() as directory:
        # A subprocess keeps this process's peak memory low, which its children would inherit.
        encoders = run_in_subprocess(write_checkpoints, Path(directory))
        campplus = encoders.pop("campplus")
        if weights:
            campplus["weights"] = weights
        logmel = encoders.pop("logmel")
        wav2vec2 = encoders["wav2vec 2.0 base, layer 3"]

        rows = [measure_speed("campplus", clips, campplus, _measure_onnx_speeds(onnx, clips))]
        for clip_count in () if quick else CLIP_COUNTS:
            peers = _measure_onnx_speeds(onnx, clips[:clip_count])
            rows.append(measure_speed("campplus", clips[:clip_count], campplus, peers))
        for seconds in (1, 3, 9) if quick else CLIP_SECONDS:
            single_clip = [np.concatenate(clips[:9])[: round(seconds * SAMPLE_RATE)]]
            peers = _measure_onnx_speeds(onnx, single_clip)
            rows.append(measure_speed(f"campplus, {seconds} s", single_clip, campplus, peers))
        rows.append(measure_speed("campplus, bfloat16", clips, campplus, precision="bfloat16"))
        rows.append(measure_speed("logmel", clips, logmel))
        case = "wav2vec 2.0 base, layer 3, bfloat16"
        rows.append(measure_speed(case, clip_subset, wav2vec2, precision="bfloat16"))

        if not quick:
            encoders["wav2vec 2.0 base, layer 12"] = {**wav2vec2, "layers": [12]}
        for case, options in encoders.items():
            has_peer = case.startswith("wav2vec") or (case.startswith("WavLM") and not quick)
            peers = _measure_transformers_speeds(clip_subset, options) if has_peer else {}
            rows.append(measure_speed(case, clip_subset, options, peers))
    return rows


def measure_speed(
    case: str,
    clips: list[np.ndarray],
    options: EncoderOptions,
    peers: dict[str, float] | None = None,
    precision: Precision = "float32",
) -> Row:
    """Time the encoding of `clips` to frames if `options` has `layers`, or else to embeddings."""
    timing = time_python(_prepare_encoder, clips, options, precision)
    noun = "clips" if len(clips) > 1 else "clip"
    return {
        "case": f"{case}, {len(clips)} {noun}",
        "unit": "s/s",
        "ours": _sum_seconds(clips) / timing.warm,
        "peer": max(peers.values()) if peers else None,
        "cold_seconds": timing.cold,
        "peak_bytes": timing.peak_bytes,
        "audio_seconds": _sum_seconds(clips),
        "peers": peers,
    }


def write_checkpoints(directory: Path) -> dict[str, EncoderOptions]:
    """Write checkpoints with random weights to `directory`, and return each encoder's options."""
    standins = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "standins.py"))
    write_wav2vec2 = standins["write_wav2vec2_checkpoint"]
    write_mockingjay = standins["write_mockingjay_checkpoint"]
    write_speaker_network = standins["write_speaker_checkpoint"]
    try:
        wav2vec2 = rpl_jax.load_encoder(WAV2VEC2).record["name"]
    except rpl_jax.InputError:
        wav2vec2 = str(write_wav2vec2(directory / "base", "wav2vec2", tiny=False))
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    mockingjay = write_mockingjay(directory, num_hidden_layers=3, **sizes)
    xvector = write_wav2vec2(directory / "xvector", xvector=True, tiny=False)
    campplus = write_speaker_network(directory, "campplus")
    eres2netv2 = write_speaker_network(directory, "eres2netv2")
    return {
        "campplus": {"name": "campplus", "weights": campplus},
        "eres2netv2": {"name": "eres2netv2", "weights": eres2netv2},
        "logmel": {"name": "logmel"},
        "mockingjay, layer 3": {"name": "mockingjay", "weights": mockingjay, "layers": [3]},
        "wav2vec 2.0 base, layer 3": {"name": wav2vec2, "layers": [3]},
        "WavLM base, x-vector head": {"name": str(xvector)},
    }


def _measure_onnx_speeds(model: Path | None, clips: list[np.ndarray]) -> dict[str, float]:
    if model is None:
        return {}
    speeds = {}
    for thread_count in {1, CORE_COUNT}:
        timing = time_python(_prepare_onnx_runtime, model, clips, thread_count)
        speeds[f"ONNX Runtime, {thread_count} threads a clip"] = _sum_seconds(clips) / timing.warm
    return speeds


def _prepare_onnx_runtime(model: Path, clips: list[np.ndarray], thread_count: int) -> Workload:
    """Prepare the network only: unlike rpl_jax, the peer receives precomputed filter banks."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model, options)
    input_name = session.get_inputs()[0].name
    random = np.random.default_rng(0)
    filter_banks = [random.standard_normal((1, len(clip) // 160, 80), np.float32) for clip in clips]
    executor = ThreadPoolExecutor(CORE_COUNT // thread_count)

    def run_session(filter_bank: np.ndarray) -> object:
        return session.run(None, {input_name: filter_bank})

    if len(clips) > 1:
        return lambda: list(executor.map(run_session, filter_banks))
    return lambda: list(map(run_session, filter_banks))


def _measure_transformers_speeds(
    clips: list[np.ndarray], options: EncoderOptions
) -> dict[str, float]:
    if not find_spec("torch"):
        return {}
    name = options["name"]
    layer = options["layers"][0] if "layers" in options else None
    # Clips near the median length, so that batches need as little padding as in a large corpus.
    median_clips = sorted(clips, key=len)[len(clips) // 2 - 4 :][:8]
    audio_seconds = _sum_seconds(median_clips)
    arguments = (median_clips, name, layer)
    speeds = {}
    for batch_size in PEER_BATCH_SIZES:
        timing = time_python(prepare_transformers, *arguments, batch_size, CORE_COUNT)
        speeds[f"batches of {batch_size}"] = audio_seconds / timing.warm
    timing = time_on_every_core(prepare_transformers, *arguments, 1, 1)
    speeds["a process per core"] = CORE_COUNT * audio_seconds / timing.warm
    return speeds


def _prepare_encoder(
    clips: list[np.ndarray], options: EncoderOptions, precision: Precision
) -> Workload:
    encoder = rpl_jax.load_encoder(**options)
    encode = encoder.frames if "layers" in options else encoder.embed
    return lambda: encode(clips, precision=precision)


def prepare_transformers(
    clips: list[np.ndarray], name: str, layer: int | None, batch_size: int, thread_count: int
) -> Workload:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(thread_count)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if layer is None:
        model = transformers.AutoModelForAudioXVector.from_pretrained(name)
    else:
        model = transformers.AutoModel.from_pretrained(name, num_hidden_layers=layer)
    model.to(device).eval()
    waveforms = [torch.from_numpy(clip) for clip in clips]

    @torch.inference_mode()
    def encode_clips() -> None:
        for start in range(0, len(waveforms), batch_size):
            batch = waveforms[start : start + batch_size]
            padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
            model(padded.to(device))[0].cpu()

    return encode_clips


def _load_clips(audio: Path | None, count: int) -> list[np.ndarray]:
    """Return up to `count` evenly spaced clips of `audio`, or `count` clips of noise."""
    if audio:
        sources = list(rpl_jax.as_clips(audio).audio)
        stride = max(len(sources) // count, 1)
        return [source.decode() for source in sources[::stride][:count]]
    random = np.random.default_rng(0)
    lengths = random.integers(2 * SAMPLE_RATE, 8 * SAMPLE_RATE, count)
    return [0.1 * random.standard_normal(length, np.float32) for length in lengths]


def _sum_seconds(clips: list[np.ndarray]) -> float:
    return sum(map(len, clips)) / SAMPLE_RATE
