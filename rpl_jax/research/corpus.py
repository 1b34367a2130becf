"""Locating and reading a labelled corpus: a local one, the demo table or a download."""

import os
from pathlib import Path
from typing import Unpack

from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.downloads import ARCHIVES, download_corpus
from rpl_jax.data.formats.paths import read_corpus_directory
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.system.reader import InputOptions, Reader

DEMO_TABLE = Path(__file__).with_name("librispeech_demo.npz")


class CorpusOptions(InputOptions, total=False):
    """The options of `as_table`."""

    frames: bool
    target_count: int | None


def read_corpus(source: Source, **options: Unpack[CorpusOptions]) -> Table | Clips:
    """Read a labelled corpus without embedding its audio.

    Args:
        source: Any input of `as_table`, or a directory with LibriSpeech, RAVDESS, VoxCeleb, ESD or
            3D-Speaker in its original layout. Unless such a path exists, `ravdess` and names like
            `librispeech-dev-other` are downloaded, and `demo` is the table of `demo_splits`.
        **options: The options of `as_table`.

    Returns:
        `Clips` if `source` is all audio, and otherwise a `Table`.

    Raises:
        InputError: If `source` cannot be read or downloaded, or an option has no effect on it.
    """
    reader = Reader(**options)
    corpus = load_corpus(source, reader)
    reader.check_options_are_used(corpus)
    return corpus


def load_corpus(source: Source, reader: Reader) -> Table | Clips:
    """Read `source` as `read_corpus` does, without checking that the options are used."""
    path = resolve_corpus_path(source)
    if path is not None:
        source = read_corpus_directory(path, frames=reader.frames) if path.is_dir() else path
    inputs = reader.list_components(source)
    if len(inputs) == 1 and isinstance(inputs[0], Clips):
        return inputs[0]
    return reader.read(inputs)


def resolve_corpus_path(source: Source) -> Path | None:
    """Return the path of `source`, downloading a named corpus, or None if it is not a path."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return None
    if isinstance(source, str) and not os.path.lexists(source):
        if source in ARCHIVES:
            return download_corpus(source)
        if source == "demo":
            return DEMO_TABLE
    return Path(source).expanduser()
