"""The table: one embedding per clip, with its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.labels import LABEL_COLUMNS, Labelled
from rpl_jax.data.vectors import freeze_array
from rpl_jax.errors import InputError

# The columns that are measured from audio. They are NaN for a clip that was passed as an embedding.
MEASURED_COLUMNS = ("bandwidths", "speech_seconds")
COLUMNS = ("embeddings", *LABEL_COLUMNS, *MEASURED_COLUMNS)
MAX_DIMENSION = 16_384


@dataclass(frozen=True, eq=False, init=False)
class Table(Labelled):
    """An immutable table with one float32 embedding per clip, and string labels.

    Index it with a slice, a boolean mask or a list of indices to select rows.

    >>> Table([[1, 0], [0, 1]], speakers=[7, 8]).speakers.tolist()
    ['7', '8']

    Attributes:
        embeddings: The embeddings, of shape (clips, dimension).
        speakers: The speaker of each clip, or None if the clips are unlabelled.
        sessions: The recording session of each clip, or None.
        ids: The identifier of each clip. The default is the row index.
        bandwidths: The bandwidth of each clip's audio in Hz, or None.
        speech_seconds: The duration of the speech in each clip, or None. It is 0 for audio
            without speech.
        frames: One (time, layers, width) array per clip, usually memory-mapped, or None. If it is
            set, `embeddings` are pooled from it.
        audio: The audio from which each row was embedded, or None. It is dropped once an
            enrolment has been augmented.
        encoder: The record of the encoder that produced the embeddings, or None if it is unknown.
        source: The name of the table in error messages.

    Raises:
        InputError: If the table is empty or too large, an embedding is zero or not finite, a
            speaker or an id is missing, or a column has the wrong length.
    """

    embeddings: Float[np.ndarray, "clips dimension"]
    bandwidths: Float[np.ndarray, " clips"] | None
    speech_seconds: Float[np.ndarray, " clips"] | None
    frames: tuple[Float[np.ndarray, "time layers width"], ...] | None
    audio: tuple[Audio | None, ...] | None
    encoder: EncoderRecord | None

    def __init__(
        self,
        embeddings: ArrayLike,
        speakers: ArrayLike | None = None,
        sessions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        *,
        bandwidths: ArrayLike | None = None,
        speech_seconds: ArrayLike | None = None,
        frames: Sequence[np.ndarray] | None = None,
        audio: Sequence[Audio | None] | None = None,
        encoder: Mapping[str, object] | None = None,
        source: str = "the embeddings",
    ) -> None:
        matrix = _to_matrix(embeddings, source)
        row_count = len(matrix)
        if ids is None:
            ids = np.arange(row_count)
        self._set_labels(row_count, source, speakers=speakers, sessions=sessions, ids=ids)
        optional_columns = {
            "bandwidths": _to_float_column(bandwidths),
            "speech_seconds": _to_float_column(speech_seconds),
            "frames": None if frames is None else tuple(map(_freeze_frames, frames)),
            "audio": None if audio is None else tuple(audio),
        }
        for name, column in optional_columns.items():
            if column is not None and len(column) != row_count:
                raise InputError(f"{source}: {len(column)} `{name}` for {row_count} clips")
        self._set_fields(embeddings=matrix, encoder=EncoderRecord.of(encoder), **optional_columns)
        self._reject_rows(~np.isfinite(matrix).all(axis=1), "holds NaN or infinity")
        self._reject_rows(~matrix.any(axis=1), "is all zeros")
        if self.speakers is not None:
            self._reject_rows(self.speakers == "", "has an empty speaker name")

    @property
    def dimension(self) -> int:
        return self.embeddings.shape[1]

    def columns(self) -> dict[str, Any]:
        """Return the per-clip arrays, for use as keyword arguments of `Table` or `numpy.savez`.

        Returns:
            The columns that are not None, by name, without `frames` and `audio`.
        """
        return self._get_columns(COLUMNS)

    def drop_audio(self) -> Self:
        return self.replace(audio=None) if self.audio else self

    def without_speech(self) -> np.ndarray:
        """Find the clips whose audio was measured to contain no speech.

        Returns:
            A boolean mask with one element per clip. It is false for unmeasured clips.
        """
        if self.speech_seconds is None:
            return np.zeros(len(self), bool)
        return self.speech_seconds == 0

    def _reject_rows(self, is_invalid: np.ndarray | np.bool, cause: str) -> None:
        """Raise an `InputError` that names `cause` and the first row of the mask `is_invalid`."""
        if is_invalid.any():
            row = int(is_invalid.argmax())
            id_suffix = "" if self.ids[row] == str(row) else f" ({self.ids[row]})"
            count_suffix = f", as do {is_invalid.sum() - 1} more" if is_invalid.sum() > 1 else ""
            raise InputError(f"{self.source}: row {row}{id_suffix} {cause}{count_suffix}")


def _to_float_column(values: ArrayLike | None) -> np.ndarray | None:
    return None if values is None else np.array(values, np.float32).reshape(-1)


def _freeze_frames(frames: np.ndarray) -> np.ndarray:
    """Return `frames` read-only. Frames are large, so read-only or mapped ones are not copied."""
    frames = np.asanyarray(frames)
    return freeze_array(frames) if frames.flags.writeable else frames


def _to_matrix(embeddings: ArrayLike, source: str) -> np.ndarray:
    """Validate `embeddings`, and convert them to a read-only (clips, dimension) float32 array."""
    try:
        matrix = np.asarray(embeddings)
        if matrix.dtype == object:  # Vectors in a pandas Series.
            matrix = np.array(matrix.tolist())
    except ValueError as error:
        raise InputError(f"{source}: the rows differ in dimension") from error
    if not np.can_cast(matrix.dtype, np.float32, "same_kind"):
        raise InputError(f"{source}: embeddings must be real numbers, not {matrix.dtype}")
    if matrix.size == 0:
        raise InputError(f"{source}: the table is empty")
    if matrix.ndim == 3 and matrix.shape[1] == 1:
        matrix = matrix[:, 0]
    if matrix.ndim not in (1, 2):
        raise InputError(
            f"{source}: embeddings must have the shape (clips, dimension), not {matrix.shape}"
        )
    if matrix.shape[-1] > MAX_DIMENSION:
        raise InputError(
            f"{source}: {matrix.shape[-1]:,} dimensions exceed the limit of {MAX_DIMENSION:,}; "
            "lower the dimension, or pass sample_rate if this is audio"
        )
    with np.errstate(over="ignore"):
        return freeze_array(np.atleast_2d(matrix), np.float32)
