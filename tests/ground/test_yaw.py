"""The yaw check of `locate`, on rendered photos and on the Brighton flight."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from rasterio.transform import from_origin

from tests.support.flights import CameraPose, compute_centroids, make_ground_texture, make_xmp
from tests.support.scenes import make_metadata_record, make_record, save_raster, to_json_lines

TARGET = np.array([5.0, 8, 0])


@pytest.fixture(scope="module")
def texture():
    return make_ground_texture()


def write_dji_photo(path, pose, texture, yaw_error=0):
    """Write a photo of TARGET from an aircraft that heads north, and return its stream."""
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "DJI"
    xmp = make_xmp(replace(pose, yaw=pose.yaw + yaw_error).make_tags(FlightYawDegree=0))
    Path(path).parent.mkdir(exist_ok=True)
    pixels = pose.render_image(texture, np.empty((0, 4)))
    Image.fromarray(pixels).save(path, quality=95, exif=exif, xmp=xmp.encode())
    (center,) = pose.project_points(TARGET)
    return to_json_lines(
        make_record(path, [*(center - 1), *(center + 1)]), make_metadata_record(path)
    )


def test_wrong_yaw_is_corrected_and_rotated_gimbal_is_kept(uavcv, texture):
    poses = [(0, 0, 180), (12, 180, 0), (12, 90, 0), (2, 0, 70), (13, 30, 180)]
    stream = "".join(
        write_dji_photo(f"{index}.jpg", CameraPose(index, north, yaw=yaw), texture, yaw_error)
        for index, (north, yaw, yaw_error) in enumerate(poses)
    )
    result = uavcv("locate", stream)
    assert np.abs(compute_centroids(result.features) - TARGET[:2]).max() < 0.3
    corrections = [item["pose"].get("yaw_correction") for item in result.metadata_records]
    assert corrections == pytest.approx([180, None, None, -70, 180], abs=1)
    assert max(item["error_m"] for item in result.objects) < 5
    uavcv("locate -o located.gpkg", stream)
    assert len(uavcv("dedupe located.gpkg").objects) == 1


@pytest.mark.parametrize("height", [20, 38, 50])
def test_yaw_is_corrected_by_a_photo_from_another_height(uavcv, texture, height):
    stream = write_dji_photo("0.jpg", CameraPose(), texture)
    stream += write_dji_photo("1.jpg", CameraPose(0, 12, height, yaw=40), texture, 180)
    result = uavcv("locate", stream)
    assert np.abs(compute_centroids(result.features) - TARGET[:2]).max() < 0.3


def test_error_m_covers_unconfirmed_yaw(uavcv, texture):
    """The photos are in separate directories, so the first has no reference, as in a live pipe."""
    stream = write_dji_photo("a/0.jpg", CameraPose(), texture, 180)
    stream += write_dji_photo("b/1.jpg", CameraPose(0, 12), texture, 180)
    result = uavcv("locate", stream)
    first_m, second_m = np.hypot(*(compute_centroids(result.features) - TARGET[:2]).T)
    assert 15 < first_m < result.objects[0]["error_m"] and second_m < 0.1
    assert [item["pose"]["yaw_check"] for item in result.metadata_records] == [
        "unconfirmed",
        "corrected",
    ]
    assert uavcv("locate --no-check-yaw", stream).objects[0]["error_m"] < 5


def test_brighton_second_strip_is_reversed(uavcv, shared_directory):
    """In the orthophoto, the top of every photo of both strips faces north-east."""
    paths = sorted((shared_directory / "data/flight-brighton-dji/images").iterdir())[3:7]
    result = uavcv("locate", to_json_lines(*(make_metadata_record(str(path)) for path in paths)))
    assert [item["pose"]["yaw"] for item in result.metadata_records] == pytest.approx(
        [45] * 4, abs=6
    )


def test_dem_vertical_datum_and_unit_are_applied(uavcv):
    def write_dem(vertical_crs, elevation):
        elevations = np.full((40, 40, 1), elevation, "float32")
        elevations[0, 0] = 0
        transform = from_origin(151.198, -33.898, 1e-4, 1e-4)
        save_raster("dem.tif", elevations, crs=f"EPSG:4326{vertical_crs}", transform=transform)

    path = CameraPose().save_photo("a.jpg", AbsoluteAltitude=110, RtkFlag=50)
    stream = to_json_lines(make_record(path, [0, 0, 2, 2]), make_metadata_record(path))
    write_dem("+6360", 100 / 0.3048006)  # NAVD88 in US survey feet.
    assert uavcv("locate --dem dem.tif", stream, status=1).has_message("ellipsoid", "--takeoff")
    result = uavcv("locate --dem dem.tif --takeoff 100", stream)
    assert result.metadata_records[0]["pose"]["height_m"] == pytest.approx(30, abs=0.01)
    write_dem("", 100)
    result = uavcv("locate --dem dem.tif", stream)
    assert result.has_message("10.0 m above") and result.objects[0]["error_m"] > 14
