"""Speaker timelines in NIST's RTTM format."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Protocol

from rpl_jax.core.text import format_as_token
from rpl_jax.core.writing import PathLike, write_file_atomically


class TimelineLike(Protocol):
    """The id of a recording, and its turns as `(start, end, speaker, score)`."""

    @property
    def id(self) -> str: ...

    def __iter__(self) -> Iterator[tuple[float, float, str | None, object]]: ...


def write_rttm(
    timelines: Sequence[TimelineLike], path: PathLike, *, overwrite: bool = False
) -> None:
    """Write `timelines` to `path`, named by their file stems, or by their ids if stems collide."""
    ids = [timeline.id for timeline in timelines]
    stems = [PurePath(recording_id).stem for recording_id in ids]
    recording_tokens = _make_unique_tokens(stems if len(set(stems)) == len(stems) else ids)
    speakers = sorted(
        {speaker for timeline in timelines for _, _, speaker, _ in timeline if speaker}
    )
    tokens = _make_unique_tokens([*speakers, "unknown"])
    speaker_tokens = dict(zip([*speakers, None], tokens, strict=True))
    lines = [
        f"SPEAKER {recording_token} 1 {start:.3f} {end - start:.3f} <NA> <NA> "
        f"{speaker_tokens[speaker]} <NA> <NA>\n"
        for recording_token, timeline in zip(recording_tokens, timelines, strict=True)
        for start, end, speaker, _ in timeline
    ]
    with write_file_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text("".join(lines), "utf-8")


def _make_unique_tokens(names: Sequence[str]) -> list[str]:
    """Convert `names` to tokens without spaces, appending underscores to resolve collisions."""
    tokens: dict[str, None] = {}
    for token in map(format_as_token, names):
        while token in tokens:
            token += "_"
        tokens[token] = None
    return list(tokens)
