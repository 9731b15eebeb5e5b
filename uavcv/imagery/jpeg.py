"""JPEG decoding that fails on lost image data, which Pillow and GDAL replace without an error."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from uavcv.core.runtime import share_across_threads

_SOI, _EOI = b"\xff\xd8", b"\xff\xd9"
_SOS, _COMMENT, _ADOBE = 0xDA, 0xFE, 0xEE
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker")
# Limits of TurboJPEG's interface, which say nothing about the file.
_UNSUPPORTED = re.compile("subsampling|color conversion|colorspace|precision", re.IGNORECASE)
# Some cameras pad a scan. More unread bytes mean that the decoder lost synchronization.
_MAX_PADDING_BYTES = 16
# A scan's data may itself end in zero bytes.
_KEPT_ZERO_BYTES = 8
_LOST_DATA = re.compile("Corrupt JPEG data|Premature end of JPEG")
_gdal_warnings = ContextVar[list[str] | None]("gdal_warnings", default=None)


def decode_jpeg(content: bytes, size: tuple[int, int]) -> NDArray[np.uint8] | None:
    """Return RGB pixels at `size`, or None if the file is intact but needs a lenient decoder.

    Args:
        content: The file's bytes.
        size: The stored width and height, divided by 1, 2, 4 or 8.

    Raises:
        ValueError: Some of the image data is lost.
    """
    try:
        pixels = simplejpeg.decode_jpeg(content, min_width=size[0], min_height=size[1])
    except ValueError:
        check_jpeg(content)
        return None
    return pixels if pixels.shape[1::-1] == size else None


def check_jpeg(content: bytes) -> None:
    """Raise ValueError if some of the image data is lost."""
    # libjpeg reports only its first warning, so a harmless one would hide later damage.
    error = _get_decoder_error(_normalize_segments(content, strip_zeros=False))
    if error and _get_decoder_error(_normalize_segments(content, strip_zeros=True)):
        raise ValueError(f"it is damaged or truncated ({error}); copy it again")


def _get_decoder_error(content: bytes) -> str | None:
    try:
        is_cmyk = simplejpeg.decode_jpeg_header(content)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(content, "CMYK" if is_cmyk else "GRAY", min_width=1, min_height=1)
    except ValueError as error:
        return None if _is_padding(str(error)) or _UNSUPPORTED.search(str(error)) else str(error)
    return None


def _is_padding(message: str) -> bool:
    match = _EXTRANEOUS_BYTES.search(message)
    return bool(match and int(match[1]) <= _MAX_PADDING_BYTES)


@contextmanager
def check_gdal_jpeg_warnings() -> Iterator[None]:
    """Raise ValueError if GDAL warns, in this thread, of lost data in a TIFF's JPEG block."""
    token = _gdal_warnings.set(messages := list[str]())
    try:
        with _install_log_filter():
            yield
    finally:
        _gdal_warnings.reset(token)
    for message in messages:
        if _LOST_DATA.search(message) and not _is_padding(message):
            raise ValueError(f"it is damaged ({message.rpartition('JPEGLib:')[2]}); copy it again")


def _collect_gdal_warning(record: logging.LogRecord) -> bool:
    if (messages := _gdal_warnings.get()) is not None:
        messages.append(record.getMessage())
    return True


@share_across_threads
def _install_log_filter() -> Iterator[None]:
    (logger := logging.getLogger("rasterio._err")).addFilter(_collect_gdal_warning)
    yield
    logger.removeFilter(_collect_gdal_warning)


def _normalize_segments(content: bytes, strip_zeros: bool) -> bytes:
    """Return the first image without metadata, or scan parameters that decoders ignore.

    `strip_zeros` removes zero padding after each scan. Zeros that replaced data then give an error.
    """
    parts, position, is_sequential = [_SOI], len(_SOI), False
    while (match := _SEGMENT_MARKER.search(content, position)) and match[0] != _EOI:
        marker, start = match[0][1], match.start()
        position = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        segment = content[start:position]
        is_sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _SOS:
            end = _SEGMENT_MARKER.search(content, position)
            scan = content[position : end.start() if end else None]
            position += len(scan)
            _check_restart_markers(scan)
            parts += [
                segment[:-3] + b"\x00\x3f\x00" if is_sequential else segment,
                scan[: len(scan.rstrip(b"\0")) + _KEPT_ZERO_BYTES] if strip_zeros else scan,
            ]
        elif marker == _ADOBE or not (0xE0 <= marker <= 0xEF or marker == _COMMENT):
            parts.append(segment)
    return b"".join([*parts, _EOI])


def _check_restart_markers(scan: bytes) -> None:
    markers = _RESTART_MARKER.findall(scan)
    if any(marker[0] % 8 != index % 8 for index, marker in enumerate(markers)):
        raise ValueError("it is damaged (restart markers are missing); copy it again")
