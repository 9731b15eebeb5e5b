"""Content hashes, and reproducible files in the user's cache directory."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from uavcv.core.errors import UavcvError, describe_error, warn, wrap_read_errors
from uavcv.core.output import write_atomically


def get_cache_directory(name: str) -> Path:
    import platformdirs

    return platformdirs.user_cache_path("uavcv") / name


def load_or_compute[Value](
    path: Path,
    compute: Callable[[], Value],
    load: Callable[[Path], Value],
    save: Callable[[Path, Value], object],
) -> Value:
    """Return `load(path)`, or if that raises, cache and return `compute()`.

    `save` receives a temporary path with the suffix of `path`. A read-only cache is no error.
    """
    with suppress(UavcvError), wrap_read_errors(path, "a cache entry"):
        return load(path)
    value = compute()
    with suppress(UavcvError), write_atomically(path) as temporary_path:
        save(temporary_path, value)
    return value


def hash_file(path: Path) -> str:
    """Return the first 32 hexadecimal digits of the file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def write_and_hash(path: Path | str, chunks: Iterable[Any]) -> str:
    """Write a new file and return the same digest as `hash_file`, without reading it back."""
    checksum = hashlib.sha256()
    with open(path, "xb") as file:  # noqa: PTH123
        for chunk in chunks:
            checksum.update(chunk)
            file.write(chunk)
    return checksum.hexdigest()[:32]


def download_weights(url: str, hint: str) -> Path:
    """Return the cached path of `url`, downloading it on first use. Errors end with `hint`."""
    import urllib.request

    path = get_cache_directory("weights") / url.rpartition("/")[2]
    if not path.exists():
        warn(f"downloading {url}")
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            try:
                with urllib.request.urlopen(url, timeout=30) as response:
                    shutil.copyfileobj(response, file)
                    if response.length:
                        raise OSError("the connection closed early")
            except OSError as error:
                raise UavcvError(
                    f"{url}: cannot be downloaded: {describe_error(error)}; {hint}"
                ) from error
    return path
