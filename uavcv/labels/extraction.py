"""Extraction of zipped datasets and embedded images to the cache, where any command opens them."""

import base64
import hashlib
import os
import shutil
import zipfile
from pathlib import Path, PurePosixPath

from uavcv.core.cache import get_cache_directory
from uavcv.core.errors import hide_parent_directory, wrap_read_errors
from uavcv.core.inputs import suspend_tracking
from uavcv.core.output import get_format_suffix, write_atomically
from uavcv.imagery.files import is_image
from uavcv.labels.layout import IMAGE_DIRECTORIES, LABEL_DIRECTORIES, parse_split_name

MAX_ENTRY_COUNT = 500_000
MAX_EXPANDED_BYTES = 200 * 10**9
MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 250 * 10**6
_LAYER_SUFFIXES = (".gpkg", ".shp", ".fgb", ".kml")


def resolve_archive(path: Path) -> Path:
    """Return the extracted copy of a zipped dataset, or `path` if it is anything else.

    A zip of GIS layers without images is not extracted, since GDAL reads it in place.
    """
    if get_format_suffix(path) != ".zip" or not path.is_file():
        return path
    with wrap_read_errors(path, "a zip"), zipfile.ZipFile(path) as archive:
        check_archive_limits(archive, path.stat().st_size)
        entries = _list_entries(archive)
        has_layers = any(name.suffix.lower() in _LAYER_SUFFIXES for name in entries)
        if has_layers and not any(is_image(str(name)) for name in entries):
            return path
        directory = _prepare_directory(path, archive)
        hide_parent_directory(directory)  # Messages name NAME.zip/ENTRY.
        # An entry is extracted again if it is missing, so a damaged cache loses no label.
        pending = [
            (directory / name, entry)
            for name, entry in entries.items()
            if _get_file_size(directory / name) != entry.file_size
        ]
        required_bytes = sum(entry.file_size for _, entry in pending)
        if required_bytes > shutil.disk_usage(directory).free:
            raise ValueError(f"it needs {required_bytes / 1e9:.1f} GB in {directory.parent}")
        for target, entry in pending:
            if entry.flag_bits & 1:
                raise ValueError("it is encrypted; unzip it")
            with (
                write_atomically(target) as temporary_path,
                archive.open(entry) as source,
                temporary_path.open("wb") as sink,
            ):
                shutil.copyfileobj(source, sink)
    if len(entries) == 1:
        return directory / next(iter(entries))
    return directory / _find_dataset_root(list(entries))


def check_archive_limits(archive: zipfile.ZipFile, archive_bytes: int) -> None:
    """Raise `ValueError` past a limit. `zipfile` never returns more than an entry's stated size."""
    entries = archive.infolist()
    if len(entries) > MAX_ENTRY_COUNT:
        raise ValueError(f"it has {len(entries):,} entries, over the limit of {MAX_ENTRY_COUNT:,}")
    expanded_bytes = sum(entry.file_size for entry in entries)
    limit = min(max(MAX_COMPRESSION_RATIO * archive_bytes, _RATIO_EXEMPT_BYTES), MAX_EXPANDED_BYTES)
    if expanded_bytes > limit:
        raise ValueError(
            f"it expands to {expanded_bytes / 1e6:,.0f} MB,"
            f" over the limit of {limit / 1e6:,.0f} MB for an archive of its size"
        )


def _list_entries(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    """Return the files that are not hidden, by relative path."""
    entries: dict[PurePosixPath, zipfile.ZipInfo] = {}
    for entry in archive.infolist():
        name = PurePosixPath(entry.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or ":" in "".join(name.parts[:1]):
            raise ValueError(f"its entry {entry.filename!r} points outside the archive")
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
        if is_hidden or entry.filename.endswith(("/", "\\")):
            continue
        if entries.setdefault(name, entry).CRC != entry.CRC:
            raise ValueError(f"it has two different entries named {name}")
    if not entries:
        raise ValueError("it contains no files")
    return entries


def _prepare_directory(path: Path, archive: zipfile.ZipFile) -> Path:
    """Create the directory for this content of `path`, and remove those for earlier content."""
    content = [(entry.filename, entry.CRC, entry.file_size) for entry in archive.infolist()]
    path_key, content_key = (
        hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
        for value in (os.fspath(path.resolve()), content)
    )
    cache = get_cache_directory("archives")
    for stale_directory in cache.glob(f"{path_key}-*"):
        if not stale_directory.name.endswith(content_key):
            shutil.rmtree(stale_directory, ignore_errors=True)
    directory = cache / f"{path_key}-{content_key}" / path.name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _get_file_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _find_dataset_root(names: list[PurePosixPath]) -> Path:
    """Return the directories that enclose all of `names`, except those of a role or a split."""
    root = Path()
    for part in PurePosixPath(os.path.commonpath(names)).parts:
        if part.lower() in IMAGE_DIRECTORIES + LABEL_DIRECTORIES or parse_split_name(part) == part:
            break
        root /= part
    return root


@suspend_tracking()
def extract_embedded_image(label_path: str, base64_data: str) -> str:
    """Write an image that `label_path` embeds, and return its path, which mirrors `label_path`."""
    data = base64.b64decode(base64_data.rpartition(",")[2])  # It may be a data URL.
    mirrored_path = Path(get_embedded_root(), *Path(label_path).resolve().parts[1:])
    target = mirrored_path.with_suffix(".jpg" if data.startswith(b"\xff\xd8") else ".png")
    if not target.is_file() or target.read_bytes() != data:
        with write_atomically(target) as temporary_path:
            temporary_path.write_bytes(data)
    return target.as_posix()


def get_embedded_root() -> str:
    return os.fspath(get_cache_directory("embedded"))
