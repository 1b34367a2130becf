"""Frame features: pooling, storage in a temporary file, and conversion of per-clip arrays."""

import tempfile
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from rpl_jax.data.table import Table
from rpl_jax.errors import InputError

ClipFrames = Float[np.ndarray, "time layers width"]


class FrameSpool:
    """Collects clips' frames in a temporary file, which exists as long as the mapped arrays do."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._frame_counts: list[int] = []
        self._frame_shape: tuple[int, ...] = ()

    def __del__(self) -> None:
        self._file.close()

    def append(self, frames: ClipFrames) -> None:
        """Write the `frames` of one clip to the file."""
        try:
            np.ascontiguousarray(frames, np.float32).tofile(self._file)
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: has too little free space for the frames; "
                "select fewer layers, or set TMPDIR to a larger disk"
            ) from error
        self._frame_counts.append(len(frames))
        self._frame_shape = frames.shape[1:]

    def map_arrays(self) -> list[ClipFrames]:
        """Return a memory-mapped array for each clip that was appended."""
        shape = (sum(self._frame_counts), *self._frame_shape)
        return split_frames(np.memmap(self._file, np.float32, "r", shape=shape), self._frame_counts)


def split_frames(
    frames: Float[np.ndarray, "total layers width"],
    frame_counts: Int[np.ndarray, " clips"] | list[int],
) -> list[ClipFrames]:
    """Split concatenated `frames` into one view per clip, with the lengths `frame_counts`."""
    return np.split(frames, np.cumsum(frame_counts)[:-1])


def pool_frames(frames: ClipFrames) -> Float[np.ndarray, " dimension"]:
    """Average `frames` over layers, and return its mean and standard deviation over time."""
    with np.errstate(invalid="ignore", over="ignore"):
        layer_mean = frames.mean(axis=1, dtype=np.float32)
        statistics = [layer_mean.mean(axis=0), layer_mean.std(axis=0)]
        return frames.__array_namespace__().concatenate(statistics)


def select_layers(table: Table, layers: tuple[int, ...]) -> Table:
    """Return the table that the same encoder gives with `layers`, from the frames of `table`."""
    record = table.encoder
    if record and record.layers == layers:
        return table
    if not record or not table.frames or not record.frames:
        raise InputError(
            f"{table.source}: has no frames to take layers {list(layers)} from; embed the audio "
            "again with these layers"
        )
    # By default an encoder keeps consecutive layers from layer 1. Log-mel has only layer 0.
    first_layer = 0 if record.name == "logmel" else 1
    layer_count = table.frames[0].shape[1]
    stored_layers = record.layers or tuple(range(first_layer, first_layer + layer_count))
    if not layers or not set(layers) <= set(stored_layers):
        raise InputError(f"{table.source}: holds layers {list(stored_layers)}, not {list(layers)}")
    layer_indices = [stored_layers.index(layer) for layer in layers]
    spool = FrameSpool()
    for clip_frames in table.frames:
        spool.append(clip_frames[:, layer_indices])
    frames = spool.map_arrays()
    embeddings = [pool_frames(clip_frames) for clip_frames in frames]
    return table.replace(
        embeddings=embeddings, frames=frames, encoder=record.replace(layers=layers)
    )


def build_table_from_arrays(
    named_arrays: Iterable[tuple[str, np.ndarray]],
    *,
    frames: bool,
    speakers: ArrayLike | None = None,
    sessions: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    source: str = "the embeddings",
) -> Table:
    """Build a table from one array per clip, and keep the frames if `frames` is true.

    Each array of `named_arrays` is an embedding, (dimension,) or (1, dimension), or frames,
    (time, width) or (time, layers, width). Its name is used only in error messages. The remaining
    arguments are passed to `Table` after `named_arrays` is exhausted.
    """
    embeddings: list[np.ndarray] = []
    spool = FrameSpool() if frames else None
    for name, array in named_arrays:
        if array.dtype.kind not in "fiu" or array.size == 0 or not 1 <= array.ndim <= 3:
            raise InputError(
                f"{name}: an array of dtype {array.dtype} and shape {array.shape} is not an "
                "embedding or frames"
            )
        if array.ndim == 3 and len(array) == 1:  # A batch of one clip.
            array = array[0]
        if frames and array.ndim == 1:
            raise InputError(f"{name}: holds one embedding, but frames are needed here")
        if not frames and array.size == max(array.shape):
            embedding = array.reshape(-1)
            description = f"{len(embedding)} dimensions"
        else:
            array = array.reshape(len(array), -1, array.shape[-1])
            embedding = pool_frames(array)
            description = f"frames of {array.shape[1]} × {array.shape[2]}"
        if not embeddings:
            first_name = name
            first_description = description
        if description != first_description:
            raise InputError(f"{name}: has {description}, but {first_name} has {first_description}")
        embeddings.append(embedding)
        if spool:
            spool.append(array)
    clip_frames = spool.map_arrays() if spool and embeddings else None
    return Table(embeddings, speakers, sessions, ids, frames=clip_frames, source=source)
