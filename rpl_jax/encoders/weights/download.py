"""Fetching a checkpoint's files from ModelScope or the Hugging Face hub, unless they are cached."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path

from rpl_jax.core.download import DownloadError, download_file

# `huggingface_hub.hf_hub_download` or `transformers.utils.cached_file`.
HubFetcher = Callable[..., str | None]
# The first bytes of the zip format and of the legacy pickle format of `torch.save`.
_TORCH_MAGIC = (b"PK\x03\x04", b"\x80")


def fetch_torch_file(url: str, path: Path, sha256: str | None) -> Path:
    """Download the PyTorch file at `url` to `path`, unless a valid copy is already there."""
    if path.exists() and not _is_torch_file(path):
        path.unlink()
    return download_file(url, path, sha256, _require_torch_file)


def fetch_hub_files(
    fetch: HubFetcher, repository: str, files: Sequence[str], revision: str | None
) -> Iterator[Path]:
    """Yield the local paths of those `files` that are cached, and then of those on the hub.

    All of `files` are looked up in the cache first, so later runs do not use the network.

    Raises:
        DownloadError: If none of `files` is available.
    """
    failure: BaseException | None = None
    has_file = False
    for is_offline, file in product((True, False), files):
        try:
            path = fetch(repository, file, revision=revision, local_files_only=is_offline)
        except Exception as error:  # The hub's HTTP client, and thus its errors, vary by version.
            failure = error.__cause__ or error
            continue
        if path:
            has_file = True
            yield Path(path)
    if not has_file:
        cause = f"no {' or '.join(files)} was found"
        if failure:
            cause += f", {type(failure).__name__}"
        raise DownloadError(f"huggingface.co/{repository}: {cause}") from failure


def fetch_optional_file(fetch: HubFetcher, repository: str, file: str, revision: str) -> bool:
    """Fetch `file`, which `repository` may lack, and return whether it exists.

    Raises:
        DownloadError: If the hub does not respond, since the file may exist and change the results.
    """
    from huggingface_hub import errors, try_to_load_from_cache

    # Besides a path or None, this returns a sentinel for a file that the hub has reported missing.
    cache_entry = try_to_load_from_cache(repository, file, revision=revision)
    if not isinstance(cache_entry, str | None):
        return False
    try:
        next(fetch_hub_files(fetch, repository, [file], revision))
    except DownloadError as error:
        if isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
            return False
        raise
    return True


def _require_torch_file(path: Path) -> None:
    if not _is_torch_file(path):
        raise DownloadError("the response is a web page, not a checkpoint")


def _is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith(_TORCH_MAGIC)
