"""Export of clips as a directory of `<speaker>/<clip>.wav` files."""

import io
import re
from pathlib import Path

import numpy as np

from rpl_jax.core.progress import open_progress_bar
from rpl_jax.core.writing import PathLike, require_local_path, write_directory_atomically
from rpl_jax.data.audio.clip_errors import ClipErrorCollector
from rpl_jax.data.audio.waveform import SAMPLE_RATE, Waveform
from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.directories import is_visible
from rpl_jax.errors import InputError


def check_output_directory(directory: PathLike) -> None:
    """Require that `directory` is new or empty, so that recordings are never overwritten."""
    path = require_local_path(directory)
    if path.exists() and (not path.is_dir() or any(map(is_visible, path.iterdir()))):
        raise InputError(
            f"{directory}: already exists; audio is written only to a new or empty directory"
        )


def write_clips(clips: Clips, folder: PathLike, *, skip_bad: bool = False) -> Clips:
    """Write `clips` as 16-bit, 16 kHz WAV files, in directories for their speakers and sessions.

    Args:
        clips: The clips to decode and write.
        folder: The output directory, which must be new or empty.
        skip_bad: Whether to skip the clips that cannot be decoded, with a warning for each.

    Returns:
        The rows of `clips` that were written.

    Raises:
        InputError: If `folder` is not empty, a speaker or a session is not a valid directory name,
            or a clip cannot be decoded and `skip_bad` is false.
    """
    check_output_directory(folder)
    relative_paths = _build_relative_paths(clips)
    error_collector = ClipErrorCollector(skip_bad)
    written_rows = []
    with (
        write_directory_atomically(folder) as temporary_directory,
        open_progress_bar("Writing", len(clips)) as advance_progress,
    ):
        for row, relative_path in enumerate(relative_paths):
            advance_progress(1)
            waveform = error_collector.collect_errors(clips.audio[row].decode)
            if waveform is not None:
                _write_wav(waveform, temporary_directory / relative_path)
                written_rows.append(row)
        error_collector.report_errors()
        return clips[written_rows]


def _write_wav(waveform: Waveform, path: Path) -> None:
    """Write `waveform` to `path`, scaled down if it exceeds full scale."""
    import soundfile

    peak = np.abs(waveform).max(initial=1)
    # Encode in memory first, because libsndfile does not report why a write failed.
    buffer = io.BytesIO()
    soundfile.write(buffer, waveform / peak, SAMPLE_RATE, "PCM_16", format="WAV")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(buffer.getvalue())


def _build_relative_paths(clips: Clips) -> list[Path]:
    """Return a path for each of `clips` that is unique even on a case-insensitive file system."""
    paths: dict[str, Path] = {}
    for row, clip_id in enumerate(clips.ids):
        parent_names = []
        if clips.speakers is not None:
            session = "" if clips.sessions is None else clips.sessions[row]
            parent_names = [clips.speakers[row], *filter(None, session.split("/"))]
        for name in parent_names:
            if name.startswith(".") or re.search(r"[/\\\0]", name):
                raise InputError(
                    f"the speaker or session {str(name)!r} cannot name a directory; rename it, or "
                    "write a table"
                )
        file_name = clip_id.rpartition("/")[2]
        stem = re.sub(r"[^\w#+.-]", "_", file_name).lstrip(".") or "clip"
        path = Path(*parent_names, f"{stem}.wav")
        while str(path).casefold() in paths:
            path = path.with_stem(f"{path.stem}.{row}")
        paths[str(path).casefold()] = path
    return list(paths.values())
