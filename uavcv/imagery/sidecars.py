"""Sidecar files, which store an image's georeference or mask, or a video's flight log."""

# Paths are plain strings here: pathlib's overhead would exceed the cost of the system calls.
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

from uavcv.core.errors import wrap_read_errors

_NAME_SUFFIXES = (".aux.xml", ".msk")
_STEM_SUFFIXES = (
    *(".prj", ".wld", ".tfw", ".tifw", ".tiffw", ".jgw", ".jpgw", ".jpegw"),
    *(".pgw", ".pngw", ".j2w", ".bpw", ".bmpw"),
)


def find_flight_log(video: Path) -> Path | None:
    return _find_sibling(video, f"{video.stem}.srt")


def find_crs_sidecars(image_path: Path) -> list[Path]:
    """Return the existing sidecars that may hold the image's CRS."""
    names = (f"{image_path.name}.aux.xml", f"{image_path.stem}.prj")
    return [path for name in names if (path := _find_sibling(image_path, name))]


def find_world_file(image_path: Path) -> Path | None:
    suffix = image_path.suffix.lower()
    suffixes = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    return next(
        filter(None, (_find_sibling(image_path, image_path.stem + s) for s in suffixes)), None
    )


def _find_sibling(path: Path, name: str) -> Path | None:
    """Return the file beside `path` that has `name` in any letter case."""
    directory = os.path.abspath(os.path.dirname(path))
    if os.path.isfile(os.path.join(directory, name)):
        return path.with_name(name)
    with suppress(OSError):
        names = _list_sidecars(directory, os.stat(directory).st_mtime_ns)
        if sidecar := names.get(name.lower()):
            return path.with_name(sidecar)
    return None


@lru_cache(16)
def _list_sidecars(directory: str, mtime_ns: int = 0) -> dict[str, str]:
    """Return sidecar names by their lowercase form. A new `mtime_ns` invalidates the cache."""
    suffixes = (*_NAME_SUFFIXES, *_STEM_SUFFIXES, ".srt")
    return {name.lower(): name for name in os.listdir(directory) if name.lower().endswith(suffixes)}


class SidecarIndex:
    """A cache of the sidecar files in each directory, which is listed only once."""

    def __init__(self) -> None:
        self._sidecars_by_directory: dict[str, dict[str, str]] = {}

    def find_sidecars(self, image_path: str, new_name: str) -> Iterator[tuple[str, str]]:
        """Yield each sidecar's path, and its name if the image is renamed to `new_name`."""
        directory, name = os.path.split(image_path)
        if directory not in self._sidecars_by_directory:
            self._sidecars_by_directory[directory] = (
                _list_sidecars.__wrapped__(directory or ".")
                if os.path.isdir(directory or ".")
                else {}
            )
        if not self._sidecars_by_directory[directory]:
            return
        stem = os.path.splitext(name)[0]
        new_stem = os.path.splitext(new_name)[0]
        for suffixes, old, new in (
            (_NAME_SUFFIXES, name, new_name),
            (_STEM_SUFFIXES, stem, new_stem),
        ):
            for suffix in suffixes:
                if sidecar := self._sidecars_by_directory[directory].get(f"{old}{suffix}".lower()):
                    yield os.path.join(directory, sidecar), new + suffix


def make_standalone_vrt(path: Path) -> bytes:
    """Return the VRT's content with absolute source paths, so that it works in any directory."""
    with wrap_read_errors(path, "a VRT"):
        root = ElementTree.parse(path).getroot()
    for source in root.iterfind(".//*[@relativeToVRT='1']"):
        source.text = str(path.resolve().parent / (source.text or ""))
        source.set("relativeToVRT", "0")
    return ElementTree.tostring(root, "utf-8")
