"""Locating and hashing a checkpoint's files, which are local or published by its authors."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from rpl_jax.core.machine import get_cache_directory
from rpl_jax.core.reading import translate_read_errors
from rpl_jax.core.values import Value
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.encoders.hidden_states import resolve_layers
from rpl_jax.encoders.weights.download import fetch_hub_files, fetch_torch_file
from rpl_jax.encoders.weights.wav2vec2_config import Wav2Vec2Config
from rpl_jax.errors import InputError

MODELSCOPE_URL = "https://www.modelscope.cn/models/{repository}/resolve/{revision}/{file}"


@dataclass(frozen=True)
class Checkpoint(Value):
    """The files that hold a network's weights.

    Attributes:
        files: One file, or several shards.
        sha256: The hash of the file, or of the shards' concatenated hashes.
        revision: The commit, if the checkpoint is from the Hugging Face hub.
        file: The name of the weights file or shard index, if the checkpoint is from the hub.
        config: The settings of a checkpoint of the wav2vec 2.0 family.
    """

    files: Sequence[Path] = ()
    sha256: str | None = None
    revision: str | None = None
    file: str | None = None
    config: Wav2Vec2Config | None = None

    @classmethod
    def from_files(cls, files: Sequence[Path], hub_file: Path | None = None) -> Self:
        """Hash `files`, and take the revision and file name from the cache path `hub_file`."""
        digests = [_hash_file(file) for file in files]
        if len(digests) > 1:
            sha256 = hashlib.sha256("".join(digests).encode()).hexdigest()
        else:
            sha256 = digests[0]
        if hub_file is None:
            return cls(files, sha256)
        # The hub's cache stores a file under snapshots/COMMIT/.
        commits = (path.name for path in hub_file.parents if path.parent.name == "snapshots")
        return cls(files, sha256, revision=next(commits, None), file=hub_file.name)


class Published(NamedTuple):
    """A published file: on ModelScope if `revision` is set, or else on the Hugging Face hub."""

    repository: str
    file: str
    revision: str | None = None
    sha256: str | None = None

    def find_checkpoint(self, requested: EncoderRecord, local_path: Path | None) -> Checkpoint:
        """Return the checkpoint at `local_path`, or else the published one."""
        if local_path:
            files = find_local_files(local_path, [PurePosixPath(self.file).name])
            checkpoint = Checkpoint.from_files(files)
        elif self.revision:
            checkpoint = self._fetch_from_modelscope()
        else:
            from huggingface_hub import hf_hub_download

            path = next(
                fetch_hub_files(hf_hub_download, self.repository, [self.file], requested.revision)
            )
            checkpoint = Checkpoint.from_files([path], hub_file=path)
        return select_checkpoint([checkpoint], requested.sha256)

    def _fetch_from_modelscope(self) -> Checkpoint:
        path = get_cache_directory() / "weights" / self.file
        if self.sha256:
            # A cache hit, which is the usual case, avoids importing the HTTP client.
            with suppress(InputError):
                cached = Checkpoint.from_files([path])
                if cached.sha256 == self.sha256:
                    return cached
        url = MODELSCOPE_URL.format(
            repository=self.repository, revision=self.revision, file=self.file
        )
        return Checkpoint.from_files([fetch_torch_file(url, path, self.sha256)])


def get_empty_checkpoint(requested: EncoderRecord, local_path: Path | None) -> Checkpoint:
    """Validate the request for an encoder without weights, and return a checkpoint of no files."""
    resolve_layers(requested.name, requested.layers, depth=0, frames=True)
    if local_path:
        raise InputError(
            f"{local_path}: {requested.name} has no weights; set --encoder to the encoder that "
            "this file belongs to"
        )
    return Checkpoint()


def select_checkpoint(checkpoints: Iterable[Checkpoint], sha256: str | None) -> Checkpoint:
    """Return the first of `checkpoints` whose hash is `sha256`, or the first if that is None."""
    for checkpoint in checkpoints:
        if sha256 is None or checkpoint.sha256 == sha256:
            return checkpoint
    raise InputError(
        f"{checkpoint.files[0]}: not the expected weights (SHA-256 {checkpoint.sha256!s:.12}, not "
        f"{sha256!s:.12}); pass the correct file with --weights"
    )


def find_local_files(path: Path, names: Sequence[str]) -> list[Path]:
    """Return `path` if it is a file, or else the files in that directory with any of `names`."""
    if path.is_file():
        return [path]
    files = [path / name for name in names if (path / name).is_file()]
    if files:
        return files
    if path.is_dir():
        cause = f"contains no {' or '.join(names[:2])}"
    else:
        cause = "no such file or directory"
    raise InputError(f"{path}: {cause}; pass the path of the weights with --weights")


def _hash_file(path: Path) -> str:
    with translate_read_errors(path, "a checkpoint"), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
