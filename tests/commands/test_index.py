"""`uavcv index`, against the published formulas."""

from pathlib import Path

import numpy as np
import pytest
import rasterio

from tests.support.scenes import UTM, save_photo, save_raster

NAMES = ("NIR", "Blue", "Red edge", "Green", "Red")
WAVELENGTHS = ("842 nm", "475 nm", "717 nm", "560 nm", "668 nm")
STORED = np.array([6000, 1400, 4000, 2200, 1800], "uint16")
# For the reflectances 0.5, 0.04, 0.3, 0.12 and 0.08.
EXPECTED = {
    "ndvi": 0.42 / 0.58,
    "ndre": 0.2 / 0.8,
    "gndvi": 0.38 / 0.62,
    "savi": 1.5 * 0.42 / 1.08,
    "exg": 0.12 / 0.24,
    "vari": 0.04 / 0.16,
    "gli": 0.12 / 0.36,
}


def read_index(path="out.tif"):
    with rasterio.open(path) as file:
        return file.read(1)


@pytest.mark.parametrize("descriptions", [NAMES, WAVELENGTHS])
@pytest.mark.parametrize("name", EXPECTED)
def test_bands_are_found_and_scaled(uavcv, name, descriptions):
    pixels = np.tile(STORED, (2, 3, 1))
    pixels[0, 0], pixels[0, 1, [0, 3]] = 0, 0
    save_raster("in.tif", pixels, descriptions=descriptions, nodata=0)
    with rasterio.open("in.tif", "r+") as file:
        file.scales, file.offsets = [1e-4] * 5, [-0.1] * 5
    uavcv(f"index in.tif --index {name} -o out.tif")
    expected = [np.nan] * 2 + [EXPECTED[name]] * 4
    assert read_index().ravel() == pytest.approx(expected, rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_output_is_cloud_optimized_and_keeps_the_grid(uavcv, is_tiled):
    pixels = np.random.default_rng(0).integers(0, 255, (700, 1100, 4), "uint8")
    pixels[0, 0] = 0  # GDAL marks the fourth band as alpha.
    save_raster("in.tif", pixels, tiled=is_tiled)
    assert uavcv("index in.tif --bands red=1,NIR=4 -o out.tif").stdout == "out.tif\n"
    red, nir = pixels[..., 0].astype(float), pixels[..., 3]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(read_index(), (nir - red) / (nir + red), atol=1e-6)
    with rasterio.open("out.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.crs, file.transform, file.dtypes) == (*UTM.values(), ("float32",))
        assert file.overviews(1) and np.isnan(file.nodata)
    assert sorted(path.name for path in Path().iterdir()) == ["in.tif", "out.tif"]


def test_photo_with_alpha_and_raster_without_crs(uavcv):
    pixels = np.array([[[50, 100, 25, 255], [50, 100, 25, 0]]], "uint8")
    for path in (save_photo("in.png", pixels), save_raster("in.tif", pixels, crs=None)):
        uavcv(f"index {path} --index vari -o out.tif")
        assert read_index()[0] == pytest.approx([0.4, np.nan], nan_ok=True)
    with rasterio.open("out.tif") as file:
        assert file.transform == UTM["transform"]


def test_savi_requires_reflectance(uavcv):
    save_raster("in.tif", np.tile(STORED - 1000, (2, 2, 1)), descriptions=NAMES)
    assert uavcv("index in.tif --index savi -o out.tif", status=1).has_message("in.tif", "--white")
    uavcv("index in.tif --index savi --white 10000 -o out.tif")
    assert read_index() == pytest.approx(EXPECTED["savi"])


@pytest.mark.parametrize(
    ("flags", "status", "fragments"),
    [
        ("-o out.tif", 1, ["in.tif", "--bands nir=N,red=N"]),
        ("--bands nir=6,red=1 -o out.tif", 1, ["in.tif", "no band 6"]),
        ("--bands 3,4 -o out.tif", 2, ["red=3,nir=4"]),
        ("--bands nir=4,red=1 -o in.tif", 2, ["also an input"]),
    ],
)
def test_unusable_bands_or_output_are_errors(uavcv, flags, status, fragments):
    save_raster("in.tif", np.tile(STORED, (2, 2, 1)))
    assert uavcv(f"index in.tif {flags}", status=status).has_message(*fragments)
    assert [path.name for path in Path().iterdir()] == ["in.tif"]
