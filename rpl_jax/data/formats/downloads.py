"""Downloads of corpora, by name, from their publishers."""

import shutil
from pathlib import Path
from typing import NamedTuple

from rpl_jax.core.download import DownloadError, download_file
from rpl_jax.core.machine import get_cache_directory
from rpl_jax.core.writing import write_directory_atomically
from rpl_jax.errors import InputError


class Archive(NamedTuple):
    url: str
    checksum: str


_LIBRISPEECH_CHECKSUMS = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
}
ARCHIVES = {
    f"librispeech-{subset}": Archive(
        f"https://www.openslr.org/resources/12/{subset}.tar.gz", sha256
    )
    for subset, sha256 in _LIBRISPEECH_CHECKSUMS.items()
} | {
    "ravdess": Archive(
        "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip",
        "md5:bc696df654c87fed845eb13823edef8a",
    )
}


def download_corpus(name: str) -> Path:
    """Return the cache directory of the corpus `name`, downloading and unpacking it if needed."""
    from filelock import FileLock

    url, checksum = ARCHIVES[name]
    directory = get_cache_directory() / "corpora" / name
    if directory.exists():
        return directory
    with FileLock(directory.with_name(f".{name}.lock")):
        if directory.exists():  # Another process downloaded it while this one waited.
            return directory
        archive_name = url.rpartition("/")[2]
        try:
            archive_path = download_file(url, directory.with_name(archive_name), checksum)
        except DownloadError as error:
            raise InputError(
                f"cannot download {name} ({error}); unpack a copy, and pass its directory instead"
            ) from error
        with write_directory_atomically(directory) as temporary_directory:
            shutil.unpack_archive(archive_path, temporary_directory)
        archive_path.unlink()
    return directory
