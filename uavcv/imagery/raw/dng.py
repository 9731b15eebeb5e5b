"""What LibRaw skips in a DNG: its default crop and its opcodes (DNG 1.6, chapters 4 and 7)."""

import io
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, BinaryIO

import numpy as np
from PIL import TiffImagePlugin

from uavcv.imagery.raw.lens import Correction, GainMap, RectilinearWarp, Vignette
from uavcv.imagery.windows import Window

_SUBFILE_TYPE, _SUB_IFDS, _VERSION = 254, 330, 50706
_CROP_ORIGIN, _CROP_SIZE, _ACTIVE_AREA = 50719, 50720, 50829
_DATA_TAGS = ((273, 279), (324, 325))  # The offsets and lengths of strips, and of tiles.
# The make, CFA pattern, levels, color matrices and white balance.
_COLOR_TAGS = (
    *(271, 272, 33421, 33422, 50706, 50708, 50710, 50713, 50714, 50717, 50778, 50779),
    *(*range(50721, 50725), *range(50727, 50730)),
)
_LINEARIZATION_TAGS = (50712, 50715, 50716)  # A curve, and black levels by row and by column.
_OPTIONAL_FLAG = 1
_CFA, _LINEAR_RAW = 32803, 34892  # Photometric interpretations.
_OPCODE_STAGE_BY_TAG = {51008: 1, 51009: 2, 51022: 3}
_OPCODE_NAMES = """WarpRectilinear WarpFisheye FixVignetteRadial FixBadPixelsConstant
FixBadPixelsList TrimBounds MapTable MapPolynomial GainMap DeltaPerRow DeltaPerColumn ScalePerRow
ScalePerColumn WarpRectilinear2""".split()  # noqa: SIM905


@dataclass(frozen=True)
class DngInfo:
    active_area: Window
    """The part of the stored values that was exposed to light."""
    crop: Window
    """The default crop, relative to `active_area`."""
    corrections: list[Correction]
    skipped_opcodes: list[str]
    uncompressed: UncompressedData | None


@dataclass(frozen=True)
class UncompressedData:
    """Contiguous values that can be memory-mapped. LibRaw's copy would take longer than the
    development, and LibRaw reports no color data before that copy."""

    offset: int
    shape: tuple[int, ...]
    proxy_dng: bytes
    """A minimal DNG with the same color tags, for LibRaw to parse."""


def _find_uncompressed_data(first_ifd: Any, tags: Any) -> UncompressedData | None:
    starts = np.ravel(tags.get(273, ()))
    lengths = np.ravel(tags.get(279, ()))
    band_count = 3 if tags[262] == _LINEAR_RAW else 1
    shape = (tags[257], tags[256], band_count)[: 2 if band_count == 1 else 3]
    is_uncompressed = (
        (tags.prefix, tags.get(259), tags.get(284, 1)) == (b"II", 1, 1)
        and tags.get(258) == (16,) * band_count
        and set(tags.get(339, (1,))) == {1}
    )
    is_contiguous = (
        len(starts)
        and (np.diff(starts) == lengths[:-1]).all()
        and lengths.sum() == 2 * math.prod(shape)
    )
    if (
        not is_uncompressed
        or not is_contiguous
        or starts[0] % 2
        or any(tag in tags for tag in _LINEARIZATION_TAGS)
    ):
        return None
    proxy = TiffImagePlugin.ImageFileDirectory_v2()
    for source, tag in product((first_ifd, tags), _COLOR_TAGS):
        if tag in source:
            proxy.tagtype[tag], proxy[tag] = source.tagtype[tag], source[tag]
    byte_count = 2 * 48 * 48 * band_count
    proxy.update({256: 48, 257: 48, 258: tags[258], 259: 1, 262: tags[262], 273: 0})
    proxy.update({277: band_count, 278: 48, 279: byte_count})
    proxy.save(file := io.BytesIO())
    return UncompressedData(int(starts[0]), shape, file.getvalue() + bytes(byte_count))


def read_dng_info(file: BinaryIO) -> DngInfo | None:
    """Parse a DNG's crop and opcodes, or return None for any other file type."""
    file.seek(0)
    if (start := file.read(8))[:4] not in (b"II*\0", b"MM\0*"):
        return None
    first_ifd = _read_ifd(file, start)
    if _VERSION not in first_ifd:
        return None
    ifds = [
        first_ifd,
        *(
            _read_ifd(file, start, offset)
            for offset in np.ravel(first_ifd.get(_SUB_IFDS, ())).tolist()
        ),
    ]
    tags = next(
        entry
        for entry in ifds
        if not entry.get(_SUBFILE_TYPE) and entry.get(262) in (_CFA, _LINEAR_RAW)
    )
    ends = (np.add(tags[start], tags[length]) for start, length in _DATA_TAGS if start in tags)
    if max((np.max(entry) for entry in ends), default=math.inf) > file.seek(0, os.SEEK_END):
        raise ValueError("it is truncated")
    top, left, bottom, right = map(int, tags.get(_ACTIVE_AREA, (0, 0, tags[257], tags[256])))
    bounds = Window(0, 0, right - left, bottom - top)
    x, y = (round(float(entry)) for entry in tags.get(_CROP_ORIGIN, (0, 0)))
    width, height = (round(float(entry)) for entry in tags.get(_CROP_SIZE, bounds[2:]))
    corrections, skipped_opcodes = [], []
    for stage, opcode_id, flags, data in (
        entry
        for tag, n in _OPCODE_STAGE_BY_TAG.items()
        for entry in _parse_opcodes(n, tags.get(tag))
    ):
        if correction := _parse_correction(stage, opcode_id, data):
            corrections.append(correction)
            continue
        name = (
            _OPCODE_NAMES[opcode_id - 1]
            if 0 < opcode_id <= len(_OPCODE_NAMES)
            else f"opcode {opcode_id}"
        )
        # Any other mandatory opcode changes the geometry or the values of the whole image.
        if not (flags & _OPTIONAL_FLAG or name.startswith("FixBadPixels")):
            raise ValueError(f"it requires {name}, which is not supported; export it as a TIFF")
        skipped_opcodes.append(name)
    crop = Window(x, y, x + width, y + height).clip_to(bounds)
    if crop.width < 1 or crop.height < 1:
        raise ValueError("its default crop lies outside it")
    return DngInfo(
        Window(left, top, right, bottom),
        crop,
        corrections,
        skipped_opcodes,
        _find_uncompressed_data(first_ifd, tags),
    )


def _read_ifd(file: BinaryIO, start: bytes, offset: int | None = None) -> Any:
    tags = TiffImagePlugin.ImageFileDirectory_v2(start)
    file.seek(tags.next if offset is None else offset)
    tags.load(file)
    return tags


def _parse_opcodes(stage: int, data: bytes | None) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the stage, ID, flags and data of each opcode. Lists are big-endian in any file."""
    offset = 4
    for _ in range(int.from_bytes((data := bytes(data or b""))[:4])):
        opcode_id, _, flags, length = struct.unpack_from(">4I", data, offset)
        yield stage, opcode_id, flags, data[offset + 16 : (offset := offset + 16 + length)]


def _parse_correction(stage: int, opcode_id: int, data: bytes) -> Correction | None:
    if stage == 1:
        return None
    match _OPCODE_NAMES[opcode_id - 1 : opcode_id]:
        case ["GainMap"]:
            top, left, bottom, right, plane, planes, *pitch, row_count, column_count = (
                struct.unpack_from(">10I", data)
            )
            *grid, count = struct.unpack_from(">4dI", data, 40)
            gains = np.frombuffer(data, ">f4", row_count * column_count * count, 76).reshape(
                row_count, column_count, count
            )
            if not np.isfinite(gains).all() or not gains.size:
                raise ValueError("its gain map is empty or not finite")
            area = Window(left, top, right, bottom)
            bands = range(plane, plane + planes)
            return GainMap(
                gains.astype(np.float32), grid[:2], grid[2:], area, bands, pitch, stage == 2
            )
        case ["WarpRectilinear"] if stage == 3:
            parameters = np.frombuffer(data, ">f8", 6 * int.from_bytes(data[:4]) + 2, 4).astype(
                float
            )
            return RectilinearWarp(parameters[:-2].reshape(-1, 6), parameters[-2:].tolist())
        case ["FixVignetteRadial"]:
            *coefficients, x, y = struct.unpack_from(">7d", data)
            return Vignette(coefficients, [x, y])
    return None
