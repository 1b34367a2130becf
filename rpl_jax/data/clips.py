"""Labelled audio clips that are not yet decoded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import ArrayLike

from rpl_jax.core.writing import PathLike
from rpl_jax.data.audio.clip import Audio, AudioFile
from rpl_jax.data.labels import Labelled
from rpl_jax.errors import InputError


@dataclass(frozen=True, eq=False, init=False)
class Clips(Labelled):
    """Audio clips with the same labels as a `Table`.

    Nothing is decoded until it is needed, so select rows first to embed only those clips.

    >>> Clips(["a.wav", "b.wav"], speakers=["ann", "bo"])[1:].ids.tolist()
    ['b.wav']

    Attributes:
        audio: The clips. The constructor accepts paths, `AudioFile`s and `AudioArray`s.
        speakers: The speaker of each clip, or None if the clips are unlabelled.
        sessions: The recording session of each clip, or None.
        ids: The identifier of each clip. The default is the clip's name.
        source: The name of the clips in error messages.

    Raises:
        InputError: If `audio` is empty, or a label column has the wrong length or a missing value.
    """

    audio: tuple[Audio, ...]

    def __init__(
        self,
        audio: Sequence[Audio | PathLike],
        speakers: ArrayLike | None = None,
        sessions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        *,
        source: str = "the audio",
    ) -> None:
        if len(audio) == 0:
            raise InputError(f"{source}: holds no clips")
        clips = tuple(
            AudioFile(Path(clip)) if isinstance(clip, str | os.PathLike) else clip for clip in audio
        )
        self._set_fields(audio=clips)
        if ids is None:
            ids = [str(clip) for clip in clips]
        self._set_labels(len(clips), source, speakers=speakers, sessions=sessions, ids=ids)
