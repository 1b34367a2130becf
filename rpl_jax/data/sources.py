"""Conversion of every supported kind of input to tables of embeddings and clips of audio."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from numbers import Number, Real
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import ArrayLike

from rpl_jax.core.reading import translate_read_errors
from rpl_jax.core.writing import PathLike
from rpl_jax.data.audio.clip import Audio, AudioArray, AudioBytes, AudioFile, parse_channel
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.data.clips import Clips
from rpl_jax.data.concatenation import join_clips
from rpl_jax.data.formats.paths import read_path
from rpl_jax.data.frames import build_table_from_arrays
from rpl_jax.data.labels import convert_labels, normalize_name, normalize_names
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError

# `Mapping` is invariant in its key type, so no narrower type accepts both string and integer keys.
type Source = (
    Table
    | Clips
    | PathLike
    | bytes
    | BinaryIO
    | ArrayLike
    | Mapping[Any, "Source"]
    | Sequence["Source"]
)
Channel = int | str | None

# An array without a sample rate is never taken for audio if its rows are shorter than this.
_MIN_WAVEFORM_SAMPLES = 3_000


def read_source(
    source: Source, sample_rate: int | None, channel: Channel, *, frames: bool = False
) -> list[Table | Clips]:
    """Return the tables and the clips in `source`, in order, without decoding any audio.

    Consecutive audio is merged into one `Clips`. `sample_rate` and `channel` are as in `as_clips`.
    If `frames` is true, arrays are read as frame features.
    """
    collections: list[Table | Clips] = []
    for kind, group in groupby(_iterate_collections(source, "", sample_rate, frames), key=type):
        if kind is Clips:
            clips = join_clips(cast(list[Clips], list(group)))
            collections.append(_set_default_channel(clips, channel))
        else:
            collections.extend(group)
    if not collections:
        raise InputError("no clips were given")
    return [collection.normalize_speakers() for collection in collections]


def as_clips(source: Source, *, sample_rate: int | None = None, channel: Channel = None) -> Clips:
    """Convert any supported source of audio to `Clips`, without decoding it.

    Args:
        source: Audio in any of the forms that `as_table` accepts.
        sample_rate: The sample rate, in Hz, of the arrays in `source` that do not state one.
        channel: The channel to read from the clips that do not select one: a zero-based index,
            "left", "right", "A" or "B". The default is to downmix the channels.

    Returns:
        The clips, in order, with the labels that `source` provides.

    Raises:
        InputError: If `source` cannot be read, is empty or holds embeddings, or if `sample_rate`
            or `channel` applies to no clip.
    """
    audio_collections = []
    for collection in read_source(source, sample_rate, channel):
        if isinstance(collection, Table):
            raise InputError(f"{collection.source}: holds embeddings, but audio is needed here")
        audio_collections.append(collection)
    clips = join_clips(audio_collections)
    check_audio_options(clips.audio, sample_rate, channel, clips.source)
    return clips


def check_audio_options(
    audio: Sequence[Audio], sample_rate: int | None, channel: Channel, source: str
) -> None:
    """Raise an `InputError` if `sample_rate` or `channel` applied to no clip of `audio`."""
    sample_rates = {getattr(clip, "sample_rate", None) for clip in audio}
    if audio:  # All audio is resampled to SAMPLE_RATE, so that rate is valid for any clip.
        sample_rates.add(SAMPLE_RATE)
    if sample_rate is not None and sample_rate not in sample_rates:
        raise InputError(
            f"{source}: has no audio array without a sample rate, so sample_rate={sample_rate} "
            "has no effect; omit it"
        )
    channels = {getattr(clip, "channel", None) for clip in audio}
    if channel is not None and parse_channel(channel, "channel") not in channels:
        raise InputError(
            f"{source}: has no audio without a selected channel, so channel={channel!r} "
            "has no effect; omit it"
        )


def _set_default_channel(clips: Clips, channel: Channel) -> Clips:
    """Select `channel` in each of `clips` that has channels and does not select one."""
    if channel is None:
        return clips
    channel_index = parse_channel(channel, "channel")
    audio = []
    for clip in clips.audio:
        if isinstance(clip, AudioFile | AudioBytes | AudioArray) and clip.channel is None:
            clip = clip.replace(channel=channel_index)
        audio.append(clip)
    return clips.replace(audio=tuple(audio))


def _iterate_collections(
    source: object, key_path: str, sample_rate: int | None, frames: bool
) -> Iterator[Table | Clips]:
    """Yield the leaves of `source`, which is at `key_path`, such as `['ann'][2]`, in the input."""
    if isinstance(source, Table | Clips):
        yield source
    elif isinstance(source, str | os.PathLike):
        if not os.fspath(source):
            raise InputError("an input path is empty")
        yield read_path(Path(source).expanduser(), frames=frames)
    elif isinstance(source, Mapping):
        for speaker, clips in source.items():
            yield from _iterate_speaker_collections(speaker, clips, key_path, sample_rate, frames)
    elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
        yield Clips([_read_audio_bytes(source, f"audio{key_path}")])
    elif isinstance(source, AudioFile | AudioBytes | AudioArray):
        yield Clips([source])
    elif samples_and_rate := _parse_samples_and_rate(source):
        yield Clips([AudioArray(*samples_and_rate, f"audio{key_path}")])
    elif _is_string_or_object_array(source):
        elements = cast(np.ndarray, source).tolist()
        yield from _iterate_collections(elements, key_path, sample_rate, frames)
    elif hasattr(source, "__array__") or _is_number_list(source):
        yield _convert_array(source, key_path, sample_rate, frames)
    elif isinstance(source, list | tuple | Iterator):
        for index, element in enumerate(source):
            yield from _iterate_collections(element, f"{key_path}[{index}]", sample_rate, frames)
    else:
        raise InputError(
            f"input{key_path}: expected a path, bytes, an array, a table, or a list or mapping of "
            f"those, not {type(source).__name__}"
        )


def _iterate_speaker_collections(
    speaker: Any, source: object, key_path: str, sample_rate: int | None, frames: bool
) -> Iterator[Table | Clips]:
    """Yield the leaves of `source`, labelled with the mapping key `speaker`."""
    (label,) = convert_labels([speaker], "speakers", 1, f"the mapping's key {speaker!r}")
    name = normalize_name(label)
    collections = list(_iterate_collections(source, f"{key_path}[{name!r}]", sample_rate, frames))
    if not collections or not name:
        raise InputError(f"speaker {name!r}: needs a name and at least one clip")
    for collection in collections:
        if collection.speakers is not None:
            speaker_count = len(set(normalize_names(collection.speakers).tolist()))
            # The subdirectories of one speaker's directory are sessions, not speakers.
            if speaker_count > 1 and not Path(collection.source).is_dir():
                raise InputError(
                    f"{collection.source}: is labelled with {speaker_count} speakers, so its clips "
                    f"cannot all be {name!r}; pass it without a name, or pass only that speaker's "
                    "clips"
                )
        yield collection.replace(speakers=np.full(len(collection), name))


def _read_audio_bytes(source: Any, default_name: str) -> AudioBytes:
    """Read bytes or a file object. A file is rewound, as an upload has often just been written."""
    file_name = getattr(source, "name", None)
    name = file_name if isinstance(file_name, str) else default_name
    with translate_read_errors(name, "the bytes of an audio file"):
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        content = source.read() if hasattr(source, "read") else source
        return AudioBytes(bytes(content), name)


def _parse_samples_and_rate(source: object) -> tuple[np.ndarray, int] | None:
    """Parse the `(samples, rate)` of librosa and soundfile, or the `(rate, samples)` of SciPy."""
    if isinstance(source, tuple) and len(source) == 2:
        for samples, sample_rate in (source, source[::-1]):
            if isinstance(sample_rate, Real) and len(getattr(samples, "shape", ())) > 0:
                return np.asarray(samples), round(float(sample_rate))
    return None


def _is_string_or_object_array(source: object) -> bool:
    """Return whether `source` is a non-scalar array or series of strings or Python objects."""
    dtype = getattr(source, "dtype", None)
    return getattr(dtype, "kind", None) in ("U", "O", "T") and getattr(source, "ndim", 0) > 0


def _is_number_list(source: object) -> bool:
    """Return whether `source` is a list or tuple of numbers, possibly nested."""
    if not isinstance(source, list | tuple) or not source:
        return False
    return isinstance(source[0], Number) or _is_number_list(source[0])


def _convert_array(
    source: object, key_path: str, sample_rate: int | None, frames: bool
) -> Table | Clips:
    """Convert the array-like `source` to clips if `sample_rate` is set, or else to a table."""
    name = f"embeddings{key_path}" if sample_rate is None else f"audio{key_path}"
    if isinstance(source, list | tuple) and len({np.size(row) for row in source[:1000]}) > 1:
        if sample_rate is None:
            raise InputError(f"{name}: the rows differ in dimension")
        return as_clips([np.asarray(row) for row in source], sample_rate=sample_rate)
    with translate_read_errors(name, "an array"):
        array = np.asarray(source)
    if sample_rate is not None:
        return Clips([AudioArray(array, sample_rate, name)], source="the audio")
    if _is_probably_audio(array):
        raise InputError(
            f"input{key_path}: an array of audio needs its sample rate, as in sample_rate=16000; "
            "if it holds embeddings, wrap it in a Table"
        )
    if frames:
        return build_table_from_arrays([(name, array)], frames=True)
    # Validation errors name `key_path`, but all arrays of one input then share one source.
    return Table(array, source=f"the {name}").replace(source="the embeddings")


def _is_probably_audio(array: np.ndarray) -> bool:
    """Return whether `array` has long, autocorrelated rows, which embeddings never have."""
    has_channels_last = array.ndim == 2 and array.shape[1] <= 2
    rows = np.atleast_2d(array.T if has_channels_last else array)
    if rows.ndim != 2 or rows.dtype.kind not in "fiu" or rows.shape[1] < _MIN_WAVEFORM_SAMPLES:
        return False
    with np.errstate(all="ignore"):
        first_rows = rows[:2].astype(np.float64)
        return bool(np.diff(first_rows).var() < first_rows.var(axis=1).mean())
