"""`locate --poses` on files that follow OpenSfM's camera model and OpenDroneMap's exports."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from pyproj import Transformer
from rasterio.transform import from_origin
from scipy.spatial.transform import Rotation

from tests.support.flights import CRS, SIZE, CameraPose, compute_centroids, to_lonlat
from tests.support.scenes import (
    make_metadata_record,
    make_record,
    save_raster,
    to_json_lines,
    write_text,
)

GROUND_M, TARGETS = 20, np.array([[3.0, 4, 20], [-12, 9, 20], [15, -8, 20]])
ORIGINS = np.array([[1.0, 2, 80], [9, -3, 82], [-30, 8, 79]])
# From east, north, up to right, down, forward: nadir, and two oblique views.
ROTATIONS = Rotation.from_euler("zxy", [[40, 180, 0], [-110, 172, 5], [3, 185, 20]], degrees=True)
BROWN = {"focal_x": 0.8, "focal_y": 0.81, "c_x": 0.01, "c_y": -0.02, "k1": -0.2, "k2": 0.05}
CAMERAS = {
    "brown": BROWN | {"p1": 0.004, "p2": -0.003, "k3": 0.01},
    "perspective": {"focal": 0.8, "k1": -0.1, "k2": 0.02},
    "fisheye": {"focal": 0.6, "k1": -0.1, "k2": 0.02},
}
TO_UTM = Transformer.from_crs(CRS, 32756, always_xy=True).transform


def project_targets(index, projection):
    camera, points = CAMERAS[projection], ROTATIONS[index].apply(TARGETS - ORIGINS[index])
    fx, fy = (camera.get(key, camera.get("focal")) for key in ("focal_x", "focal_y"))
    matrix = np.array([[fx, 0, camera.get("c_x", 0)], [0, fy, camera.get("c_y", 0)], [0, 0, 1]])
    terms = np.array([camera.get(key, 0.0) for key in ("k1", "k2", "p1", "p2", "k3")])
    arguments = (points[None], np.zeros(3), np.zeros(3), matrix)
    if projection == "fisheye":
        normalized = cv2.fisheye.projectPoints(*arguments, terms[:4])[0]
    else:
        normalized = cv2.projectPoints(*arguments, terms)[0]
    return normalized.reshape(-1, 2) * max(SIZE) + np.divide(SIZE, 2)


def save_project(projection, layout):
    """Write the poses, and photos whose tags are meters and degrees off. Return their stream."""
    camera = {"projection_type": projection, "width": 1280, "height": 960, **CAMERAS[projection]}
    offset = np.array([*TO_UTM(0, 0), 0])
    grid_angle = np.angle((np.array(TO_UTM(100, 0)) - offset[:2]) @ [1, 1j])
    to_grid = Rotation.from_rotvec([0, 0, grid_angle * (layout != "topocentric")])
    shots, features, records = {}, [], []
    for index, origin in enumerate(ORIGINS):
        name, rotation = f"DJI {index}.JPG", ROTATIONS[index] * to_grid.inv()
        shot = {"rotation": rotation.as_rotvec().tolist(), "camera": "v2 dji"}
        translation = -rotation.apply(to_grid.apply(origin))
        shots[f"DJI_{index}.JPG"] = shot | {
            "translation": translation.tolist(),
            "gps_position": origin.tolist(),
        }
        point = {"type": "Point", "coordinates": [*to_lonlat(origin[:2])[0], origin[2]]}
        properties = shot | {"filename": f"DJI_{index}.JPG", "focal": 0.8}
        features.append({"type": "Feature", "geometry": point, "properties": properties})
        CameraPose(origin[0] + 4, origin[1] - 3, 50, yaw=9).save_photo(name)
        boxes = np.tile(project_targets(index, projection), 2) + np.array([-1, -1, 1, 1])
        records += [*(make_record(name, box) for box in boxes.tolist()), make_metadata_record(name)]
    if layout == "shots":
        write_text("odm/cameras.json", json.dumps({"dji": camera}))
        write_text("odm/odm_report/shots.geojson", json.dumps({"features": features}))
    else:
        component = {
            "cameras": {"v2 dji": camera},
            "shots": shots,
            "points": {str(n): {"coordinates": xyz} for n, xyz in enumerate(TARGETS.tolist())},
            "reference_lla": {"latitude": -33.9, "longitude": 151.2, "altitude": 0},
        }
        write_text("odm/opensfm/reconstruction.json", json.dumps([component]))
    return to_json_lines(*records)


@pytest.mark.parametrize(
    ("projection", "layout", "flags"),
    [
        *((projection, "topocentric", "") for projection in CAMERAS),
        ("brown", "utm", ""),
        ("brown", "utm", "--dem dsm.tif"),
        ("brown", "shots", "--dem dsm.tif"),
    ],
)
def test_objects_are_located_to_centimeters(uavcv, projection, layout, flags):
    ground = np.full((40, 40, 1), GROUND_M, "f4")
    save_raster("dsm.tif", ground, crs=CRS, transform=from_origin(-200, 200, 10, 10))
    result = uavcv(f"locate --poses odm {flags}", save_project(projection, layout))
    expected = np.tile(TARGETS[:, :2], (len(ORIGINS), 1))
    assert compute_centroids(result.features) == pytest.approx(expected, abs=0.03)
    assert result.metadata_records[0]["pose"]["yaw_source"] == "reconstruction"
    assert not result.stderr


def test_photo_of_another_flight_is_not_located(uavcv):
    stream = save_project("brown", "utm")
    CameraPose(east=900).save_photo("DJI 1.JPG")
    Path("DJI 2.JPG").rename("other.JPG")
    result = uavcv("locate --poses odm", stream.replace("DJI 2", "other"), status=1)
    assert "another flight" in result.stderr and "other.JPG: is not in" in result.stderr
    assert len(compute_centroids(result.features)) == len(TARGETS)


@pytest.mark.parametrize("text", ["", "[{}]", '{"features": []}', "[1"])
def test_invalid_file_is_named(uavcv, text):
    Path("poses.json").write_text(text)
    assert "poses.json: cannot be read" in uavcv("locate --poses poses.json", status=1).stderr
