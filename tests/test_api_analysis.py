"""The analysis functions of the Python API give the results of their commands."""

from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio.transform import from_origin

import uavcv as api
from tests.ground.test_reconstruction import save_project
from tests.support.flights import CRS
from tests.support.plantations import make_plantation, make_survey
from tests.support.scenes import make_terrain, save_raster


def get_objects(samples):
    return [f["properties"] for sample in samples for f in sample.__geo_interface__["features"]]


@pytest.fixture(autouse=True)
def survey(use_temporary_directory):
    plants, area = make_plantation("square", 3, size=8)[0], shapely.box(-50, -50, 50, 50)
    Path("a.geojsonl").write_text(make_survey(plants, 2, "ortho.tif", area))
    Path("b.geojsonl").write_text(make_survey(plants[3:] + 2, 3, "later.tif", area))
    profile = {"crs": CRS, "transform": from_origin(-50, 50, 1, 1)}
    save_raster("rgb.tif", pixels := make_terrain(100, 100), **profile)
    save_raster("dsm.tif", pixels[..., :1].astype(np.float32), **profile)


@pytest.mark.parametrize(
    ("command", "call"),
    [
        ("gaps a.geojsonl --keep", lambda: api.find_gaps("a.geojsonl", keep=True)),
        ("diff a.geojsonl b.geojsonl", lambda: api.compare_surveys("a.geojsonl", "b.geojsonl")),
        (
            "measure a.geojsonl --raster g=rgb.tif#2 --dsm dsm.tif",
            lambda: api.measure_detections("a.geojsonl", rasters={"g": "rgb.tif#2"}, dsm="dsm.tif"),
        ),
    ],
)
def test_objects_equal_those_of_the_command(uavcv, command, call):
    samples = call()
    assert get_objects(samples) == uavcv(command).objects
    with pytest.raises(api.UavcvError, match="input"):
        api.save_detections(samples, command.split()[2 if "diff" in command else 1])


def test_index_equals_that_of_the_command_and_keeps_its_input(uavcv):
    api.save_vegetation_index("rgb.tif", "api.tif", index="gli")
    uavcv("index rgb.tif --index gli -o cli.tif")
    assert Path("api.tif").read_bytes() == Path("cli.tif").read_bytes()
    with pytest.raises(api.UavcvError, match="also an input"):
        api.save_vegetation_index("rgb.tif", "rgb.tif", index="gli")


def test_poses_serve_geolocation_and_mosaic(uavcv):
    Path("photos.geojsonl").write_text(save_project("brown", "utm"))
    located = api.geolocate_detections(api.load_dataset("photos.geojsonl"), poses="odm")
    assert get_objects(located) == uavcv("locate photos.geojsonl --poses odm").objects
    api.save_mosaic(["DJI 0.JPG", "DJI 1.JPG"], "api.tif", gsd=0.5, poses="odm")
    uavcv("mosaic 'DJI 0.JPG' 'DJI 1.JPG' --gsd 0.5 --poses odm -o cli.tif")
    assert Path("api.tif").read_bytes() == Path("cli.tif").read_bytes()
