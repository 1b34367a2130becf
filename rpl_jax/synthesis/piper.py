"""Synthetic speakers from Piper, which is an optional dependency because of its GPL licence."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rpl_jax.core.progress import open_progress_bar
from rpl_jax.core.reading import translate_read_errors
from rpl_jax.core.writing import PathLike
from rpl_jax.data.audio.clip import AudioArray
from rpl_jax.data.clips import Clips
from rpl_jax.errors import InputError
from rpl_jax.synthesis.sentences import create_rng, draw_texts

if TYPE_CHECKING:
    from piper import PiperVoice

DEFAULT_VOICE = "en_US-libritts_r-medium"
_REPOSITORY = "rhasspy/piper-voices"


def piper_voices(
    voice: PathLike = DEFAULT_VOICE,
    *,
    speakers: int = 100,
    clips: int = 6,
    texts: Sequence[str] | None = None,
    seed: int = 0,
) -> Clips:
    """Synthesize speech from randomly drawn speakers of a Piper voice.

    Args:
        voice: A name in `rhasspy/piper-voices`, or an .onnx file with its .onnx.json beside it.
        speakers: The maximum number of speakers to draw from a multi-speaker voice.
        clips: The number of clips per speaker.
        texts: The texts to synthesize, in the voice's language. The default is 20 English
            sentences.
        seed: The random seed for the speakers, their texts and the synthesizer's noise.

    Returns:
        The synthesized clips, with speakers labelled `<voice>-<number>`.

    Raises:
        InputError: If Piper is not installed, `voice` cannot be loaded, `texts` is empty, or a
            count is less than 1.
    """
    if speakers < 1:
        raise InputError(f"speakers must be at least 1, not {speakers}")
    rng = create_rng(seed)
    model = _load_voice(voice, int(rng.integers(2**31)))
    voice_name = Path(voice).name.removesuffix(".onnx")
    speaker_ids = sorted(rng.permutation(model.config.num_speakers)[:speakers].tolist())
    audio = []
    labels = []
    with open_progress_bar("Synthesising", len(speaker_ids) * clips) as advance:
        for speaker_id in speaker_ids:
            label = f"{voice_name}-{speaker_id}"
            for clip_index, text in enumerate(draw_texts(texts, clips, rng)):
                samples = _synthesize_text(model, text, speaker_id, voice)
                audio.append(AudioArray(samples, model.config.sample_rate, f"{label}/{clip_index}"))
                labels.append(label)
                advance(1)
    return Clips(audio, labels, source=voice_name)


def _load_voice(voice: PathLike, seed: int) -> "PiperVoice":
    try:
        import onnxruntime
        from piper import PiperVoice
    except ImportError as error:
        raise InputError("Piper is not installed; run: pip install piper-tts") from error
    if Path(voice).suffix == ".onnx":
        model_path = str(voice)
        config_path = f"{voice}.json"
    else:
        model_path, config_path = _download_voice(str(voice))
    onnxruntime.set_seed(seed)  # ONNX Runtime reads the seed when it loads a model.
    with translate_read_errors(voice, "a Piper voice with its .onnx.json"):
        return PiperVoice.load(model_path, config_path)


def _download_voice(name: str) -> tuple[str, str]:
    """Download the voice `name`, and return the paths of its model and its configuration."""
    from huggingface_hub import hf_hub_download

    match = re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", name)
    if match is None:
        raise InputError(f"{name}: is neither an .onnx file nor a voice such as {DEFAULT_VOICE}")
    locale, language, dataset, quality = match.groups()
    filename = f"{language}/{locale}/{dataset}/{quality}/{name}.onnx"
    try:
        model_path = hf_hub_download(_REPOSITORY, filename)
        config_path = hf_hub_download(_REPOSITORY, f"{filename}.json")
    except Exception as error:  # The hub's HTTP client, and so its error types, vary by version.
        raise InputError(
            f"{name}: cannot be downloaded from {_REPOSITORY} ({type(error).__name__}); "
            "check the name, or pass the path of a local .onnx file"
        ) from error
    return model_path, config_path


def _synthesize_text(
    model: "PiperVoice", text: str, speaker_id: int, voice: PathLike
) -> np.ndarray:
    """Return the 16-bit samples of `text`. `voice` names `model` in error messages."""
    from piper import SynthesisConfig

    is_multi_speaker = model.config.num_speakers > 1
    config = SynthesisConfig(speaker_id=speaker_id if is_multi_speaker else None)
    chunks = [chunk.audio_int16_array for chunk in model.synthesize(text, config)]
    if not chunks:
        raise InputError(f"{voice}: produced no audio for the text {text!r}")
    return np.concatenate(chunks)
