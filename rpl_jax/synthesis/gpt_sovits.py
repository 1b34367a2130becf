"""Voice cloning with a GPT-SoVITS server (`api_v2.py`) that the user runs."""

import http.client
import io
import json
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from rpl_jax.core.progress import open_progress_bar
from rpl_jax.core.reading import read_text, translate_read_errors
from rpl_jax.data.audio.clip import Audio, AudioArray, AudioFile
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.data.clips import Clips
from rpl_jax.data.sources import Source, as_clips
from rpl_jax.errors import InputError
from rpl_jax.synthesis.sentences import create_rng, draw_texts

# The request fields that describe one reference clip: `ref_audio_path` and `prompt_text`.
_Prompt = dict[str, str]

_MIN_REFERENCE_SECONDS = 3
_MAX_REFERENCE_SECONDS = 10


def clone_voices(
    references: Source,
    server: str,
    *,
    clips: int = 10,
    texts: Sequence[str] | None = None,
    language: str = "en",
    reference_language: str | None = None,
    server_folder: str | None = None,
    timeout: float = 120.0,
    seed: int = 0,
) -> Clips:
    """Synthesize new clips in the voice of each reference speaker with a GPT-SoVITS server.

    Args:
        references: Labelled audio files, which the server opens itself. Those of 3 to 10 s are
            used in rotation. A `.txt` or `.lab` file with the same stem is a file's transcript.
            If a speaker has references with transcripts, only those are used.
        server: The server's URL, such as `http://127.0.0.1:9880`.
        clips: The number of clips per speaker.
        texts: The texts to synthesize. The default is 20 English sentences.
        language: The server's code for the language of `texts`.
        reference_language: The language of `references`, if it differs from `language`.
        server_folder: The path of the references' directory on the server, if it differs.
        timeout: The timeout for each response, in seconds.
        seed: The random seed for the choice of texts and for the seeds sent to the server.

    Returns:
        The synthesized clips, labelled with the speakers of `references`.

    Raises:
        InputError: If a speaker has no usable reference, or a request fails.
    """
    if not server.startswith(("http://", "https://")):
        raise InputError(f"{server}: the server's URL must start with http:// or https://")
    url = server.rstrip("/").removesuffix("/tts") + "/tts"
    prompts_by_speaker = _collect_prompts(as_clips(references), server_folder)
    rng = create_rng(seed)
    audio = []
    speakers = []
    with open_progress_bar("Cloning", len(prompts_by_speaker) * clips) as advance:
        for speaker, prompts in prompts_by_speaker.items():
            for clip_index, text in enumerate(draw_texts(texts, clips, rng)):
                fields = {
                    "text": text,
                    "seed": int(rng.integers(2**31)),
                    "media_type": "wav",
                    "text_lang": language,
                    "prompt_lang": reference_language or language,
                    **prompts[clip_index % len(prompts)],
                }
                response_body = _post_request(url, fields, timeout)
                audio.append(_decode_response(response_body, url, f"{speaker}/clone-{clip_index}"))
                speakers.append(speaker)
                advance(1)
    return Clips(audio, speakers, source=f"clones from {server}")


def _collect_prompts(references: Clips, server_directory: str | None) -> dict[str, list[_Prompt]]:
    """Return a prompt for each of `references` that the server accepts, by speaker."""
    speakers = references.require_speakers().tolist()
    prompts_by_speaker: dict[str, list[_Prompt]] = {speaker: [] for speaker in speakers}
    for clip, speaker, clip_id in zip(references.audio, speakers, references.ids, strict=True):
        if not _MIN_REFERENCE_SECONDS <= _measure_file_seconds(clip) <= _MAX_REFERENCE_SECONDS:
            continue
        assert isinstance(clip, AudioFile)
        if server_directory:
            path = f"{server_directory.rstrip('/')}/{clip_id.removesuffix(clip.part)}"
        else:
            path = str(clip.path.absolute())
        prompt = {"ref_audio_path": path, "prompt_text": _read_transcript(clip.path)}
        prompts_by_speaker[speaker].append(prompt)

    unusable_speakers = [speaker for speaker, prompts in prompts_by_speaker.items() if not prompts]
    if unusable_speakers:
        raise InputError(
            f"{references.source}: {', '.join(map(repr, unusable_speakers[:5]))} has no clip of "
            f"{_MIN_REFERENCE_SECONDS} to {_MAX_REFERENCE_SECONDS} s, which GPT-SoVITS needs as a "
            "reference"
        )
    # Versions 3 and 4 need a transcript. Speakers without one come first, so a failure is early.
    untranscribed = {}
    transcribed = {}
    for speaker, prompts in prompts_by_speaker.items():
        transcribed_prompts = [prompt for prompt in prompts if prompt["prompt_text"]]
        if transcribed_prompts:
            transcribed[speaker] = transcribed_prompts
        else:
            untranscribed[speaker] = prompts
    return untranscribed | transcribed


def _read_transcript(audio_path: Path) -> str:
    """Return the transcript beside `audio_path`, or the empty string if there is none."""
    for suffix in (".txt", ".lab"):
        transcript_path = audio_path.with_suffix(suffix)
        if transcript_path.exists():
            return read_text(transcript_path).strip()
    return ""


def _measure_file_seconds(clip: Audio) -> float:
    """Return the duration of `clip`, or raise `InputError` unless it is an entire file."""
    if isinstance(clip, AudioFile) and clip.start == 0 and clip.channel is None:
        entire_file = AudioFile(clip.path)
        seconds = entire_file.estimate_seconds()
        # The duration in the header is approximate, and the server's limits are exact.
        if seconds < 6 * _MAX_REFERENCE_SECONDS + 1:
            seconds = len(entire_file.decode()) / SAMPLE_RATE
        if clip.end > seconds - 0.1:
            return seconds
    raise InputError(f"{clip}: the server needs a whole file; save the clip with write_clips")


def _post_request(url: str, fields: Mapping[str, object], timeout: float) -> bytes:
    """Post `fields` to `url` as JSON, and return the response body."""
    # The user runs the server, so paths and transcripts are not sent through a proxy.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        body = json.dumps(fields).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with opener.open(request, timeout=timeout) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        with error:
            message = _read_error_message(error)
        cause = f"returned HTTP {error.code} for {fields['ref_audio_path']}: {message}"
        if not fields["prompt_text"]:
            cause += " (versions 3 and 4 need its transcript, in a .txt file beside it)"
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, TimeoutError):
            cause = f"timed out after {timeout:g} s; increase --timeout if the server is slow"
        else:
            cause = f"no complete response ({reason}); is GPT-SoVITS's api_v2.py running there?"
    single_line_cause = " ".join(cause.split())
    raise InputError(f"{url}: {single_line_cause}")


def _read_error_message(error: urllib.error.HTTPError) -> str:
    """Return the message in the JSON body of `error`, or else its HTTP reason phrase."""
    try:
        return ": ".join(map(str, json.load(error).values()))[:500]
    except (OSError, ValueError, AttributeError, http.client.HTTPException):
        return error.reason


def _decode_response(body: bytes, url: str, clip_id: str) -> AudioArray:
    import soundfile

    with translate_read_errors(f"{url}: the response for {clip_id}", "audio"):
        samples, sample_rate = soundfile.read(io.BytesIO(body), dtype="float32")
    if not samples.any():
        raise InputError(f"{url}: returned silence for {clip_id}; see the server's log")
    return AudioArray(samples, sample_rate, clip_id)
