"""Damaged JPEGs fail on every decode path, and harmless irregularities do not."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.scenes import make_terrain, save_raster
from uavcv.core.errors import UavcvError
from uavcv.imagery.files import open_image

ENCODINGS = {
    "baseline": ("RGB", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_rows": 1}),
    "gray": ("L", {"optimize": True}),
    "cmyk": ("CMYK", {}),
}


def encode_jpeg(encoding):
    mode, options = ENCODINGS[encoding]
    image = Image.fromarray(make_terrain(256, 192, 0)).convert(mode)
    image.save(buffer := io.BytesIO(), "JPEG", quality=90, **options)
    return buffer.getvalue()


def read_pixels(content, decoder):
    Path("a.jpg").write_bytes(content)
    if decoder == "gdal":
        Path("a.jpg.aux.xml").write_text("<PAMDataset/>")
    with open_image(Path("a.jpg"), (1,) if decoder == "band" else None) as image:
        reduced = image.open_reduced(4 if decoder == "reduced" else 1)
        return reduced.read(reduced.bounds).rgb


def add_header_junk(content):
    return content.replace(b"\xff\xdb", b"\x01\x02\x03\xff\xdb", 1)


@pytest.mark.parametrize("decoder", ["full", "reduced", "band", "gdal"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_jpeg_with_lost_data_fails(encoding, decoder):
    content = encode_jpeg(encoding)
    third = len(content) // 3
    noise = np.random.default_rng(0).bytes(third)
    for damaged in (
        content[:third] + bytes(third) + content[2 * third :],
        content[:third] + noise + content[2 * third :],
        content[:third] + content[2 * third :],
        content[: -third - 2] + bytes(third) + content[-2:],
    ):
        for variant in (damaged, add_header_junk(damaged)):
            with pytest.raises(UavcvError, match=r"a\.jpg"):
                read_pixels(variant, decoder)


@pytest.mark.parametrize("decoder", ["full", "reduced", "band", "gdal"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_recoverable_irregularities_do_not_change_pixels(encoding, decoder):
    content = encode_jpeg(encoding)
    variants = [
        add_header_junk(content),
        content[:-2] + b"\x12\x34" * 6 + content[-2:],
        content[:-2] + bytes(500) + content[-2:],
        content + b"trailer\xff\xd8\xff\xda",
        content.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
    ]
    if encoding == "baseline":  # Samsung's cameras write zeros for the spectral selection.
        variants.append(content.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"))
    expected = read_pixels(content, decoder)
    for variant in variants:
        assert np.array_equal(read_pixels(variant, decoder), expected)


def test_corrupt_jpeg_block_in_tiff_fails():
    path = Path(save_raster("a.tif", make_terrain(256, 256, 0), compress="jpeg", tiled=True))
    content = path.read_bytes()
    third = len(content) // 3
    path.write_bytes(content[:third] + bytes(third) + content[2 * third :])
    with open_image(path) as image, pytest.raises(UavcvError, match=r"a\.tif.*damaged"):
        image.read(image.bounds)
