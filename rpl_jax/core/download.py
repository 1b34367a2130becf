"""Downloads whose file appears only once it is complete and has the expected checksum."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rpl_jax.core.progress import mute_logger, open_progress_bar
from rpl_jax.errors import InputError

RETRY_COUNT = 2
TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**16


class DownloadError(InputError):
    """A failed download. The message names the URL and the cause."""


def download_file(
    url: str, path: Path, checksum: str | None, check: Callable[[Path], None] | None = None
) -> Path:
    """Download `url` to `path`, unless that file exists and has the expected checksum.

    Args:
        url: The address of the file.
        path: The destination.
        checksum: A SHA-256 digest, `md5:` followed by an MD5 digest, or None to accept any content.
        check: A function that raises `InputError` if the temporary file at its argument is invalid.

    Returns:
        The path of the file.

    Raises:
        DownloadError: If the transfer, the checksum or `check` fails on every attempt.
    """
    import pooch
    import requests

    def stream_to_file(url: str, temporary_name: str, _registry: object) -> None:
        temporary_path = Path(temporary_name)
        with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            total_bytes = int(response.headers.get("Content-Length", 0))
            with (
                temporary_path.open("wb") as file,
                open_progress_bar("Downloading", total_bytes) as advance_progress,
            ):
                for chunk in response.iter_content(CHUNK_BYTES):
                    advance_progress(file.write(chunk))
        if check:
            check(temporary_path)

    file_options: dict[str, Any] = {"registry": {path.name: checksum}, "urls": {path.name: url}}
    try:
        with mute_logger(pooch.get_logger()):
            registry = pooch.create(path.parent, "", retry_if_failed=RETRY_COUNT, **file_options)
            return Path(registry.fetch(path.name, downloader=stream_to_file))
    except (OSError, ValueError) as error:
        raise DownloadError(f"{url}: {_describe_failure(error)}") from error


def _describe_failure(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if "hash of downloaded" in str(error):
        return "wrong checksum"
    return getattr(error, "strerror", None) or type(error).__name__
