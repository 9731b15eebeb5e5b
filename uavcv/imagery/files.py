"""Image file discovery, and selection of the reader for each format."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import simplejpeg

from uavcv.core.errors import UavcvError, UsageError, wrap_read_errors
from uavcv.core.urls import is_stream_url, redact_url
from uavcv.imagery.image import Image, RawOptions
from uavcv.imagery.sidecars import find_crs_sidecars, find_flight_log

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2", ".img")
RAW_SUFFIXES = (
    *(".dng", ".arw", ".cr2", ".cr3", ".nef", ".nrw", ".orf"),
    *(".pef", ".raf", ".rw2", ".srw", ".3fr", ".iiq", ".kdc"),
)
VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv")
_FRAME_PATTERN = re.compile(
    rf"(.*(?:{'|'.join(map(re.escape, VIDEO_SUFFIXES))}))(?:#(\d{{1,9}}))?",
    re.IGNORECASE | re.DOTALL,
)
_IMAGE_SUFFIXES = PHOTO_SUFFIXES + RASTER_SUFFIXES + RAW_SUFFIXES


class FrameInterval(NamedTuple):
    """The sampling interval for video frames."""

    amount: float = 1
    in_frames: bool = False
    """If False, `amount` is in seconds."""


def get_container_path(path: Path) -> Path:
    """Return the video's path for a frame name such as `a.mp4#12`, and otherwise `path`."""
    return Path(match[1]) if (match := _FRAME_PATTERN.fullmatch(str(path))) else path


def is_image(path: Path | str) -> bool:
    name = os.path.basename(path)
    return name.lower().endswith(_IMAGE_SUFFIXES) and not name.startswith(".")


def is_raw(path: str) -> bool:
    return path.lower().endswith(RAW_SUFFIXES)


def open_image(
    path: Path, bands: tuple[int, ...] | None = None, raw_options: RawOptions | None = None
) -> Image:
    """Open an image. `bands` selects its red, green and blue bands, or one gray band, from 1."""
    suffix = path.suffix.lower()
    if path.is_dir():
        raise UavcvError(
            f"{path}: contains no images ({', '.join(PHOTO_SUFFIXES + RASTER_SUFFIXES)} or RAW);"
            " for videos, pass --every"
        )
    with wrap_read_errors(path, "an image"), get_container_path(path).open("rb") as file:
        header = file.read(26)
        str(path).encode()  # Records are UTF-8, so a name must be too.
    if frame := _FRAME_PATTERN.fullmatch(str(path)):
        from uavcv.imagery.video import VideoFrame

        return VideoFrame(path, get_container_path(path), int(frame[2] or 0))
    if suffix in RAW_SUFFIXES:
        from uavcv.imagery.raw.image import RawImage

        return RawImage(path, raw_options)
    # Pillow would truncate a 16-bit PNG to 8 bits, and ignores a georeference in a sidecar.
    is_16_bit = header.startswith(b"\x89PNG") and header[24:25] == b"\x10"
    is_photo = header.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF", b"BM"))
    if is_photo and not is_16_bit and not find_crs_sidecars(path):
        from uavcv.imagery.photo import PhotoImage

        return PhotoImage(path, bands)
    from uavcv.imagery.raster import RasterImage  # Deferred: photos need not wait for GDAL to load.

    return RasterImage(path, bands)


def read_image_size(path: str) -> tuple[int, int]:
    """Return the displayed width and height, several times as fast as `open_image`."""
    with suppress(OSError, UnicodeError):
        if min(size := _read_header_size(path)) > 0:
            return size
    with open_image(Path(path)) as image:
        return image.width, image.height


def _read_header_size(path: str) -> tuple[int, int]:
    """Return the displayed size, or zeros if only `open_image` can tell it."""
    if not path.lower().endswith((".tif", ".tiff")):
        with open(path, "rb", buffering=0) as file:
            start = file.read(4096)
        if start.startswith(b"\xff\xd8") and b"Exif" not in start:  # It has no orientation.
            with suppress(ValueError):  # The header is longer, or irregular.
                height, width, *_ = simplejpeg.decode_jpeg_header(start)
                return width, height
        is_untagged_png = start.startswith(b"\x89PNG") and b"IDAT" in start and b"eXIf" not in start
        if not (is_untagged_png or path.lower().endswith((".jpg", ".jpeg"))):
            return 0, 0
    import imagesize  # Deferred: it loads urllib, which it would use on text that looks like a URL.

    width, height = imagesize.get(path.encode())
    return width, height


def list_image_files(path: Path) -> list[Path]:
    """Return an image's file and its dependencies, such as the tiles of a VRT."""
    if (video := get_container_path(path)) != path:
        return [
            dependency
            for dependency in (video, find_flight_log(video))
            if dependency and dependency.is_file()
        ]
    if not path.is_file():
        return []
    if (sidecars := find_crs_sidecars(path)) or path.suffix.lower() == ".vrt":
        with suppress(UavcvError), open_image(path) as image:
            return [*image.files, *sidecars]
    return [path]


def walk_files(directory: Path, excluded_path: Path | None = None) -> Iterator[Path]:
    """Yield all files under `directory`, sorted, except hidden ones and `excluded_path`."""
    return map(Path, walk_file_names(directory, excluded_path))


def walk_file_names(directory: Path, excluded_path: Path | None = None) -> Iterator[str]:
    """Yield the paths of `walk_files` as strings, which are much faster than Path objects."""
    seen = {os.path.realpath(root) for root in (directory, excluded_path) if root}
    excluded_name = excluded_path and excluded_path.name

    def walk_directory(prefix: str) -> Iterator[str]:
        with wrap_read_errors(prefix or ".", "a directory"):
            entries = sorted(os.scandir(prefix or "."), key=attrgetter("name"))
        for entry in entries:
            path = prefix + entry.name
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if not entry.is_dir():
                if not (entry.name == excluded_name and os.path.realpath(path) in seen):
                    yield path
            elif (real_path := os.path.realpath(path)) not in seen:  # Links may form a loop.
                seen.add(real_path)
                yield from walk_directory(path + "/")

    return walk_directory(get_path_prefix(directory))


def get_path_prefix(directory: Path) -> str:
    """Return the string prefix of all paths under `directory`."""
    return (directory / "_").as_posix()[:-1]


@dataclass(frozen=True, slots=True)
class ImageSource:
    """An input image, named as on the command line."""

    name: str
    base_directory: Path = Path()
    """The directory relative to which its path is reproduced in an output directory."""

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def relative_path(self) -> Path:
        """The path relative to `base_directory`, or to the file system root if outside it."""
        path, base_directory = (
            Path(os.path.normpath(p.absolute())) for p in (self.path, self.base_directory)
        )
        return path.relative_to(
            base_directory if path.is_relative_to(base_directory) else path.anchor
        )

    @property
    def has_shared_stem(self) -> bool:
        """Whether another image in the same directory differs only in its suffix."""
        is_frame = get_container_path(self.path) != self.path
        return is_frame or _count_stems(self.path.parent.absolute())[self.path.stem] > 1


@lru_cache(16)
def _count_stems(directory: Path) -> Counter[str]:
    return Counter(path.stem for path in directory.glob("*") if is_image(path))


def find_images(
    arguments: list[str],
    lines: Iterable[str],
    root: Path | None = None,
    excluded_path: Path | None = None,
    frame_interval: FrameInterval | None = None,
) -> Iterator[ImageSource]:
    """Yield the images in `arguments`: files, directories, or `-` for the paths in `lines`.

    A video expands to its frames. Videos in a directory are skipped unless `frame_interval` is set.
    """
    directories = [Path(argument).absolute() for argument in arguments if Path(argument).is_dir()]
    common_directory = Path(os.path.commonpath(directories)) if directories else None
    for argument in arguments:
        stdin_names = (line.removeprefix("\ufeff").rstrip("\r\n") for line in lines)
        for name in filter(str.strip, stdin_names) if argument == "-" else [argument]:
            if is_stream_url(name):
                raise UsageError(f"{redact_url(name)}: is a live stream; pass it to uavcv detect")
            if not Path(name).is_dir():
                base_directory = root or Path()
                yield from (
                    ImageSource(image_name, base_directory)
                    for image_name in _expand_video_frames(name, frame_interval)
                )
                continue
            base_directory = root or (common_directory if argument != "-" else None) or Path()
            file_names = walk_file_names(Path(name), excluded_path)
            media_names = [
                file_name
                for file_name in file_names
                if is_image(file_name)
                or (frame_interval and file_name.lower().endswith(VIDEO_SUFFIXES))
            ]
            # An empty directory is yielded, to be reported in order like any unreadable input.
            for path in media_names or [name]:
                yield from (
                    ImageSource(image_name, base_directory)
                    for image_name in _expand_video_frames(str(Path(path)), frame_interval)
                )


def _expand_video_frames(name: str, frame_interval: FrameInterval | None) -> list[str]:
    if name.lower().endswith(VIDEO_SUFFIXES):
        from uavcv.imagery.video import open_video

        with suppress(UavcvError):  # It is reported when its name is opened.
            interval = frame_interval or FrameInterval()
            indices = open_video(Path(name)).timeline.sample_frame_indices(*interval)
            return [f"{name}#{index}" for index in indices]
    return [name]
