"""Time long recordings, concatenated from speech. The peer is `Model.read` on the same file."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

import rpl_jax

from .harness import Row, Workload, build_row, run_in_subprocess, time_command, time_python

SAMPLE_RATE = 16_000


def measure_cases(audio: Path | None, weights: Path | None, quick: bool) -> list[Row]:
    """Time the cases, which need labelled speech in `audio` and the trained CAM++ `weights`."""
    if audio is None or weights is None:
        return []
    rows = []
    for minutes in (3, 10 if quick else 60):
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory, "model")
            recording_path = Path(directory, "recording.flac")
            run_in_subprocess(_write_inputs, audio, weights, minutes, model_path, recording_path)
            read_seconds = time_python(_prepare_method, model_path, "read", recording_path).warm
            for method in ("timeline", "identify", "adapt"):
                timing = time_python(_prepare_method, model_path, method, recording_path)
                rows.append(build_row(f"{method}, {minutes} minutes", timing, read_seconds))
            timing = time_command("timeline", model_path, recording_path)
            rows.append(build_row(f"rpl timeline, {minutes} minutes", timing))
    return rows


def _prepare_method(model_path: Path, method: str, recording_path: Path) -> Workload:
    return partial(getattr(rpl_jax.load(model_path), method), recording_path, cache=False)


def _write_inputs(
    audio: Path, weights: Path, minutes: int, model_path: Path, recording_path: Path
) -> None:
    """Write a model of five speakers of `audio`, and a recording of random clips and pauses."""
    clips = rpl_jax.as_clips(audio)
    speakers = clips.require_speakers()
    is_target = np.isin(speakers, np.unique(speakers)[:5])
    rpl_jax.enroll(clips[is_target][::4], weights=weights).save(model_path)
    random = np.random.default_rng(0)
    with soundfile.SoundFile(recording_path, "w", SAMPLE_RATE, 1) as recording:
        while recording.frames < 60 * minutes * SAMPLE_RATE:
            recording.write(clips.audio[random.integers(len(clips))].decode())
            recording.write(np.zeros(random.integers(SAMPLE_RATE)))
