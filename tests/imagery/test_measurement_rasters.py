"""Thermal, multispectral and elevation rasters, and sidecars, as their tools write them."""

from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
from PIL import Image

from tests.support.scenes import (
    make_record,
    make_scene,
    make_terrain,
    save_photo,
    save_raster,
    to_json_lines,
)
from uavcv.core.errors import UavcvError
from uavcv.core.model_card import ModelCard
from uavcv.detect.preprocess import ImageSurvey, open_inference_image, open_training_image
from uavcv.ground.dem import Dem
from uavcv.imagery.files import open_image

BOX = [[30, 20, 50, 44]]
RAMP = np.tile(np.arange(256.0), (64, 1))[..., None]
SURVEY_FOOT_M = 1200 / 3937


def draw_last_row(uavcv, name, options=""):
    record = to_json_lines(make_record(name, [2, 2, 6, 6]))
    uavcv(f"draw --no-captions -o drawn.png {options}", record)
    return np.asarray(Image.open("drawn.png").convert("RGB"))[-1].astype(int)


@pytest.mark.parametrize(
    ("dtype", "gain", "offset", "fill_value"),
    [("float32", 0.08, 15, -9999), ("uint16", 4, 29000, 0), ("float32", 0.1, -30, np.nan)],
)
def test_draw_stretches_thermal_values(uavcv, dtype, gain, offset, fill_value):
    pixels = (RAMP * gain + offset).astype(dtype)
    pixels[:20] = fill_value
    save_raster("a.tif", pixels)
    assert (draw_last_row(uavcv, "a.tif") == RAMP[0]).all()
    assert np.ptp(draw_last_row(uavcv, "a.tif", "--white 65535")) < 6


def test_fire_does_not_flatten_thermal_scene(uavcv):
    pixels = (RAMP * 0.02 + 10).astype("float32")
    pixels[30:34, :100] = np.linspace(200, 600, 100)[:, None]
    save_raster("a.tif", pixels)
    assert len(np.unique(draw_last_row(uavcv, "a.tif"))) > 25


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("int16", 1e4), ("uint16", 32768)])
def test_linear_reflectance_is_rendered_like_photo(uavcv, dtype, scale):
    photo = make_terrain(96, 64)
    reflectance = 0.2 * (photo / 255) ** 2.2
    reflectance[0, :2] = 0.9  # Glints.
    save_raster("a.tif", (reflectance * scale).astype(dtype))
    assert np.abs(draw_last_row(uavcv, "a.tif") - photo[-1]).mean() < 20


def test_detect_stretches_reflectance_unless_white_is_given(run_detect):
    save_raster("a.tif", make_scene(96, 96, BOX, dtype="float32") / 255 * 0.15)
    assert run_detect("a.tif").boxes == BOX
    assert run_detect("a.tif --white 1").boxes == []


def test_training_and_inference_stretch_centikelvin_identically():
    path = Path(save_raster("a.tif", (RAMP * 4 + 29000).astype("uint16")))
    card = ModelCard(("person",), **ImageSurvey.from_paths([path]).card_fields)
    for image in (open_training_image(path, None), open_inference_image(card, path, None, 1)):
        assert (image.read().rgb == RAMP).all()


@pytest.mark.parametrize(
    "descriptions",
    [
        ("Blue-475", "Green-560", "Red-668", "Red edge-717", "NIR-842"),
        ("B", "G", "R", "RE", "N"),
        ("band1_blue", "band2_green", "band3_red", "band4_rededge", "band5_nir"),
        ("480 nm", "550 nm", "670 nm", "720 nm", "840 nm"),
        tuple(f"Band ({value} Micrometers)" for value in (0.48, 0.55, 0.67, 0.72, 0.84)),
    ],
)
def test_bands_are_found_by_description(descriptions):
    image = open_image(
        Path(save_raster("a.tif", np.zeros((8, 8, 5), "uint8"), descriptions=descriptions))
    )
    names = ("blue", "green", "red", "rededge", "nir", "thermal")
    assert [image.bands.find_index(name) for name in names] == [0, 1, 2, 3, 4, None]
    assert image.bands.rgb_indices == [2, 1, 0]


def test_nearest_of_repeated_colors_is_used():
    descriptions = ("Blue-444", "Blue-475", "Green-531", "Green-560", "Red-650", "Red-668")
    save_raster("a.tif", np.zeros((8, 8, 6), "uint16"), descriptions=descriptions)
    assert open_image(Path("a.tif")).bands.rgb_indices == [5, 3, 1]


def test_hyperspectral_wavelengths_select_rgb_and_survive_tiling(uavcv, run_detect):
    wavelengths_nm = np.arange(380, 2510, 5)
    pixels = np.full((64, 64, 426), 40, "int16")
    pixels[20:44, 30:50, wavelengths_nm == 660] = 240
    save_raster("a.tif", pixels)
    assert max(map(len, uavcv("info a.tif").stdout.splitlines())) < 120
    with rasterio.open("a.tif", "r+") as file:
        for band, wavelength_nm in enumerate(wavelengths_nm, 1):
            file.update_tags(band, wavelength=wavelength_nm / 1000, wavelength_units="Micrometers")
    assert "426 bands, 380 to 2505 nm" in uavcv("info a.tif").stdout
    uavcv("tile a.tif --size 64 -o tiles/")
    assert run_detect("a.tif tiles").boxes == BOX * 2


@pytest.mark.parametrize(
    ("crs", "unit", "suffix", "expected_m"),
    [
        ("EPSG:6430+6360", None, "", SURVEY_FOOT_M),
        ("EPSG:6430+5703", None, "", 1),
        ("EPSG:6430", "US survey foot", "", SURVEY_FOOT_M),
        ("EPSG:6430", "metre", "", 1),
        ("EPSG:6430", None, "#us-ft", SURVEY_FOOT_M),
        ("EPSG:32617", "ft", "", 0.3048),
        ("EPSG:32617", "cm", "#m", 1),
        ("EPSG:32617", None, "", 1),
        ("EPSG:6430", None, "", None),
        ("EPSG:32617", "degC", "", None),
    ],
)
def test_vertical_unit_is_declared_or_required(crs, unit, suffix, expected_m):
    save_raster("dem.tif", np.full((8, 8, 1), 1000, "float32"), crs=crs)
    if unit:
        with rasterio.open("dem.tif", "r+") as file:
            file.units = [unit]
    if expected_m:
        assert Dem(Path(f"dem.tif{suffix}")).max_elevation == pytest.approx(1000 * expected_m, 1e-7)
    else:
        with pytest.raises(UavcvError, match=r"dem\.tif#m"):
            Dem(Path("dem.tif"))


@pytest.mark.parametrize(
    ("name", "world_name", "crs_name"),
    [
        ("ORTHO.JPG", "ORTHO.JGW", "ORTHO.PRJ"),
        ("Ortho.png", "ortho.Pgw", "ORTHO.Prj"),
        ("ORTHO.TIF", "ORTHO.TFW", "ORTHO.PRJ"),
        ("ORTHO.JPG", "ORTHO.JGW", "ORTHO.JPG.AUX.XML"),
        ("ORTHO.JPG", None, "ORTHO.JPG.AUX.XML"),
    ],
)
def test_sidecars_are_found_in_any_letter_case(uavcv, name, world_name, crs_name):
    Image.fromarray(make_terrain(32, 32)).save(name)
    text = pyproj.CRS("EPSG:32617").to_wkt("WKT1_ESRI")
    if world_name:
        Path(world_name).write_text("0.1\n0\n0\n-0.1\n400000.05\n3284999.95\n")
    if crs_name.endswith("XML"):
        transform = "" if world_name else "<GeoTransform>4e5,.1,0,3285e3,0,-.1</GeoTransform>"
        text = f"<PAMDataset><SRS>{text}</SRS>{transform}</PAMDataset>"
    Path(crs_name).write_text(text)
    info = uavcv(f"info {name} --json").json
    assert (info["crs"], info["gsd_m"]) == ("EPSG:32617", pytest.approx(0.1, 0.01))


def test_truncated_world_file_is_an_error(uavcv):
    save_photo("a.jpg", make_terrain(32, 32))
    Path("a.prj").write_text(pyproj.CRS("EPSG:32617").to_wkt("WKT1_ESRI"))
    Path("a.jgw").write_text("0.1\n0\n0\n-0.1\n")
    assert uavcv("info a.jpg", status=1).has_message("a.jgw", "six")
