"""Conversion between polygons and encoded masks: PNG, and the RLE of each labeling tool."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uavcv.core.polygons import Geometry
from uavcv.imagery.polygonize import get_covering_window, polygonize_mask, rasterize
from uavcv.imagery.windows import Window

Counts = NDArray[np.int64]

_MAX_MASK_PX = 500_000_000
_ASCII_OFFSET, _CONTINUATION_BIT, _SIGN_BIT = 48, 0x20, 0x10


def decode_rle(rle: dict[str, Any]) -> Geometry:
    """Decode an RLE to a polygon. Runs are column-major and start with background."""
    (height, width), encoded_counts = map(int, rle["size"]), rle["counts"]
    counts = (
        _decompress_counts(encoded_counts)
        if isinstance(encoded_counts, str)
        else np.array(encoded_counts, np.int64)
    )
    if (counts < 0).any() or counts.sum() != height * width:
        raise ValueError("its run lengths do not add up to its size")
    ends = counts.cumsum()
    starts = ends[:-1:2][counts[1::2] > 0]
    stops = ends[1::2][counts[1::2] > 0]
    if not len(starts):
        raise ValueError("its mask is empty")
    left, right = starts[0] // height, (stops[-1] - 1) // height + 1
    if (right - left) * height > _MAX_MASK_PX:
        raise ValueError(f"its mask spans over {_MAX_MASK_PX // 10**6} MP")
    edges = np.column_stack([starts, stops]).ravel()
    lengths = np.diff(edges, prepend=left * height, append=right * height)
    mask = (np.arange(len(lengths)) % 2).astype(bool).repeat(lengths).reshape(-1, height).T
    rows = np.flatnonzero(mask.any(axis=1))
    return polygonize_mask(mask[rows[0] : rows[-1] + 1], int(left), int(rows[0]))


def decode_row_major_rle(
    counts: list[int], width: float, height: float, left: float = 0, top: float = 0
) -> Geometry:
    """Decode runs along the rows of a window, as CVAT writes them."""
    from shapely import affinity

    transposed = decode_rle({"size": [width, height], "counts": counts})
    return affinity.affine_transform(transposed, [0, 1, 1, 0, left, top])


def decode_brush_rle(data: list[int], width: int, height: int) -> Geometry:
    """Decode Label Studio's bit-packed runs of RGBA values. The mask is the alpha channel."""
    bits = io.StringIO(f"{int.from_bytes(bytes(data)):0{8 * len(data)}b}")

    def read_integer(bit_count: int) -> int:
        if len(text := bits.read(bit_count)) < bit_count:
            raise ValueError("its rle is truncated")
        return int(text, 2)

    value_count, value_bits = read_integer(32), read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    if value_count != 4 * width * height:
        raise ValueError("its rle does not have the size of the image")
    ends, values = [0], []
    while ends[-1] < value_count:
        is_repeated, length = read_integer(1), read_integer(length_bits[read_integer(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            ends.append(ends[-1] + run_length)
            values.append(read_integer(value_bits))
    pixel_counts = np.diff(np.minimum(ends, value_count) // 4)
    alphas, pixel_counts = np.array(values)[pixel_counts > 0], pixel_counts[pixel_counts > 0]
    is_set = alphas > alphas.max() // 2  # The edge of a stroke is antialiased.
    edges = (pixel_counts.cumsum() - pixel_counts)[np.diff(is_set, prepend=False)]
    counts = np.diff(edges, prepend=0, append=width * height).tolist()
    return decode_row_major_rle(counts, width, height)


def decode_png(base64_data: str, left: int = 0, top: int = 0) -> Geometry:
    """Decode a mask from a PNG's alpha channel, or else its brightness. It may be a data URL."""
    from PIL import Image

    data = base64.b64decode(base64_data.rpartition(",")[2])
    try:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            channel = image.getchannel("A") if "A" in image.mode else image.convert("L")
            return polygonize_mask(np.asarray(channel), left, top)
    except OSError as error:
        raise ValueError("its mask is not a PNG") from error


def encode_rle(shape: Geometry, width: int, height: int, compressed: bool) -> dict[str, Any]:
    window = get_covering_window(shape, Window(0, 0, width, height))
    changes = np.diff(rasterize([shape], [1], window).T, axis=1, prepend=0, append=0)
    columns, rows = np.nonzero(changes)
    # A run that ends at the bottom of a column merges with one at the top of the next.
    edges, occurrences = np.unique(
        (columns + window.x0) * height + rows + window.y0, return_counts=True
    )
    counts = np.diff(
        np.append(edges[(occurrences == 1) & (edges < width * height)], width * height), prepend=0
    )
    return {
        "size": [height, width],
        "counts": _compress_counts(counts) if compressed else counts.tolist(),
    }


def _compress_counts(counts: Counts) -> str:
    """Encode 5 bits per character, low bits first. From index 3, store `counts[i] - counts[i - 2]`.

    >>> _decompress_counts(_compress_counts(np.array([0, 700, 3, 12, 40]))).tolist()
    [0, 700, 3, 12, 40]
    """
    codes = []
    for value in np.append(counts[:3], counts[3:] - counts[1:-2]).tolist():
        while not -_SIGN_BIT <= value < _SIGN_BIT:
            codes.append(value & 0x1F | _CONTINUATION_BIT)
            value >>= 5
        codes.append(value & 0x1F)
    return bytes(code + _ASCII_OFFSET for code in codes).decode()


def _decompress_counts(text: str) -> Counts:
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - _ASCII_OFFSET
    last_indices = np.flatnonzero(codes & _CONTINUATION_BIT == 0)
    first_indices = np.append(0, last_indices[:-1] + 1)
    shifts = 5 * (np.arange(len(codes)) - first_indices.repeat(last_indices - first_indices + 1))
    digits = codes & 0x1F
    digits[last_indices] -= 2 * (digits[last_indices] & _SIGN_BIT)
    counts = np.add.reduceat(digits << shifts, first_indices)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
