"""Camera poses and calibrations from an OpenDroneMap project or an OpenSfM reconstruction.

OpenSfM stores the rotation from world axes (east, north, up) to camera axes (right, down, forward)
as an axis-angle vector, and lens parameters in units of the image's longer side. Its world is the
tangent plane at `reference_lla`. OpenDroneMap keeps that as reconstruction.topocentric.json, and
converts reconstruction.json and shots.geojson to the UTM grid, whose north differs by up to 3°.
"""

import codecs
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, format_size, warn, wrap_read_errors
from uavcv.ground.enu import EnuFrame, get_utm_crs
from uavcv.imagery.camera import Camera, Lens
from uavcv.imagery.georef import get_transformer
from uavcv.imagery.image import Image

type Vector = tuple[float, float, float]

_TOPOCENTRIC_NAME = "reconstruction.topocentric.json"
_PROJECT_FILES = ("opensfm/reconstruction.json", "odm_report/shots.geojson", "shots.geojson")
_GROUND_POINT_COUNT, _MAX_GPS_DISTANCE_M = 200, 50


class _Shot(msgspec.Struct):
    rotation: Vector
    translation: Vector
    camera: str = ""
    gps_position: Vector | None = None


class _Point(msgspec.Struct, gc=False):
    coordinates: Vector


class _Component(msgspec.Struct):
    cameras: dict[str, dict[str, Any]]
    shots: dict[str, _Shot]
    reference_lla: dict[str, float]
    points: dict[str, _Point] = {}


@dataclass(frozen=True)
class Reconstruction:
    path: Path
    shots: dict[str, tuple[Camera, dict[str, Any]]]
    """The pose and the OpenSfM camera of each photo, by `_normalize_name`."""

    def get_camera(self, image: Image) -> Camera:
        """Return the reconstructed camera of `image`. Its `height_m` is None without 3D points."""
        keys = (_normalize_name(image.path.name), _normalize_name(image.path.stem))
        if not (shot := self.shots.get(keys[0]) or self.shots.get(keys[1])):
            raise UavcvError(f"{image.path}: is not in {self.path}; locate it without --poses")
        (pose, calibration), tags = shot, image.camera or Camera()
        if tags.latitude and tags.longitude:
            position = np.array([pose.longitude, pose.latitude])
            distance_m = np.hypot(*EnuFrame(tags.longitude, tags.latitude).to_meters(position))
            if distance_m > _MAX_GPS_DISTANCE_M:
                raise UavcvError(
                    f"{image.path}: is {distance_m:,.0f} m from the photo of that name in"
                    f" {self.path}, which may be of another flight"
                )
        size = image.stored_size[:: -1 if (image.metadata.turned or 1) > 4 else 1]
        expected_size = (calibration.get("width") or size[0], calibration.get("height") or size[1])
        if not math.isclose(size[0] * expected_size[1], size[1] * expected_size[0], rel_tol=0.01):
            raise UavcvError(
                f"{image.path}: is {format_size(size)}, but {self.path} is for"
                f" {format_size(expected_size)}; pass the uncropped photo"
            )
        with wrap_read_errors(self.path, "camera poses"):
            focal = calibration.get("focal_x") or calibration["focal"]
            lens = (
                _parse_lens(calibration, focal) if "projection_type" in calibration else tags.lens
            )
        copied_tags = {name: getattr(tags, name) for name in ("model", "time", "accuracy_m")}
        return replace(pose, focal_px=focal * max(size), lens=lens, **copied_tags)


@lru_cache(1)
def read_reconstruction(path: Path) -> Reconstruction:
    """Read a project directory, a reconstruction.json or a shots.geojson."""
    if path.is_dir():
        candidates = (path / name for name in (*_PROJECT_FILES, "reconstruction.json"))
        if not (file := next(filter(Path.is_file, candidates), None)):
            raise UavcvError(f"{path}: has none of {', '.join(_PROJECT_FILES)}")
        path = file
    if path.name == "reconstruction.json" and path.with_name(_TOPOCENTRIC_NAME).is_file():
        path = path.with_name(_TOPOCENTRIC_NAME)
    with wrap_read_errors(path, "camera poses"):
        content = _read_json_bytes(path)
        read_shots = _read_components if content.lstrip().startswith(b"[") else _read_features
        shots = {_normalize_name(name): (pose, c) for name, pose, c in read_shots(content, path)}
    # A photo that was converted to another format keeps its stem.
    return Reconstruction(path, {Path(name).stem: shot for name, shot in shots.items()} | shots)


def _read_json_bytes(path: Path) -> bytes:
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


def _normalize_name(name: str) -> str:
    return name.replace(" ", "_").casefold()  # OpenDroneMap replaces spaces.


def _read_components(content: bytes, path: Path) -> Iterator[tuple[str, Camera, dict[str, Any]]]:
    for component in reversed(msgspec.json.decode(content, type=list[_Component])):
        shots, reference = list(component.shots.values()), component.reference_lla
        if not (reference["longitude"] or reference["latitude"]):
            raise ValueError("it is not georeferenced")
        rotations = Rotation.from_rotvec([shot.rotation for shot in shots])
        origins = -rotations.inv().apply([shot.translation for shot in shots])
        to_lonlat = _select_frame(component, origins[:, :2], path)
        heights = [None] * len(shots)
        if component.points:
            points = np.array([point.coordinates for point in component.points.values()])
            ranks = range(1, min(_GROUND_POINT_COUNT, len(points)) + 1)
            nearest = KDTree(points[:, :2]).query(origins[:, :2], ranks)[1]
            heights = (origins[:, 2] - np.median(points[nearest, 2], axis=1)).tolist()
        for (name, shot), origin, height_m in zip(
            component.shots.items(), origins, heights, strict=True
        ):
            pose = _build_pose(
                shot.rotation, origin + np.eye(3)[2] * reference["altitude"], to_lonlat
            )
            yield name, replace(pose, height_m=height_m), component.cameras[shot.camera]


def _select_frame(
    component: _Component, origins: FloatArray, path: Path
) -> Callable[[FloatArray], FloatArray]:
    """Return the mapping to degrees. `gps_position`, always topocentric, shows a UTM frame."""
    frame = EnuFrame(component.reference_lla["longitude"], component.reference_lla["latitude"])
    positions = [shot.gps_position or (np.nan,) * 3 for shot in component.shots.values()]
    crs = get_utm_crs(frame.longitude, frame.latitude)
    offset = np.array(get_transformer("OGC:CRS84", crs).transform(frame.longitude, frame.latitude))
    coords_path = path.resolve().parent.parent / "odm_georeferencing/coords.txt"
    if coords_path.is_file():
        offset = np.array(coords_path.read_text().splitlines()[1].split()[:2], float)
    utm_to_lonlat = partial(_unproject_points, crs, offset)
    tangent_error, utm_error = (
        np.nansum(np.nanvar(points - np.array(positions)[:, :2], axis=0))
        for points in (origins, frame.to_meters(utm_to_lonlat(origins)))
    )
    is_utm = path.name != _TOPOCENTRIC_NAME and (coords_path.is_file() or utm_error < tangent_error)
    return utm_to_lonlat if is_utm else frame.to_lonlat


def _unproject_points(crs: str, offset: FloatArray, points: FloatArray) -> FloatArray:
    return np.column_stack(get_transformer(crs, "OGC:CRS84").transform(*(points + offset).T))


def _read_features(content: bytes, path: Path) -> Iterator[tuple[str, Camera, dict[str, Any]]]:
    """Read a shots.geojson, with the lens distortion of the project's cameras.json."""
    features, cameras = msgspec.json.decode(content)["features"], {}
    candidates = (directory / "cameras.json" for directory in path.resolve().parents[:2])
    if cameras_path := next(filter(Path.is_file, candidates), None):
        with wrap_read_errors(cameras_path, "camera calibrations"):
            cameras = msgspec.json.decode(
                _read_json_bytes(cameras_path), type=dict[str, dict[str, Any]]
            )
    else:
        warn(
            f"{path}: has no cameras.json beside it, so lens distortion is that of the photos' tags"
        )
    crs = get_utm_crs(*features[0]["geometry"]["coordinates"][:2])
    for feature in features:
        shot, (*lonlat, altitude) = feature["properties"], feature["geometry"]["coordinates"]
        offset = np.array(get_transformer("OGC:CRS84", crs).transform(*lonlat))
        origin = np.array([0, 0, altitude])
        pose = _build_pose(shot["rotation"], origin, partial(_unproject_points, crs, offset))
        # Older releases do not name a shot's camera, but its focal length identifies it.
        calibration = cameras.get(shot.get("camera", "").removeprefix("v2 ")) or next(
            (c for c in cameras.values() if c.get("focal_x", c.get("focal")) == shot["focal"]), shot
        )
        yield shot["filename"], pose, calibration


def _build_pose(
    rotation: Vector, origin: FloatArray, to_lonlat: Callable[[FloatArray], FloatArray]
) -> Camera:
    position, ahead = to_lonlat(origin[:2] + np.array([[0, 0], [0, 100]]))
    grid_north_deg = math.degrees(math.atan2(*EnuFrame(*position).to_meters(ahead)))
    # Its columns become forward, right and down, and its rows north, east and down.
    matrix = Rotation.from_rotvec(rotation).as_matrix().T[[1, 0, 2]][:, [2, 0, 1]] * [
        [1],
        [1],
        [-1],
    ]
    angles = Rotation.from_matrix(matrix).as_euler("ZYX", degrees=True, suppress_warnings=True)
    (longitude, latitude), (yaw, pitch, roll) = position.tolist(), angles.tolist()
    altitude_m = float(origin[2])
    return Camera(None, latitude, longitude, altitude_m, None, yaw + grid_north_deg, pitch, roll)


def _parse_lens(calibration: dict[str, Any], focal: float) -> Lens:
    k1, k2, p1, p2, k3, k4, center_x, center_y = (
        calibration.get(key, 0.0) for key in ("k1", "k2", "p1", "p2", "k3", "k4", "c_x", "c_y")
    )
    scale = (1, calibration.get("focal_y", focal) / focal)
    offset = (center_x / focal, center_y / focal)
    match calibration["projection_type"]:
        case "brown" | "perspective" | "radial" | "simple_radial":
            return Lens(scale, offset, (k1, k2, p1, p2, k3))
        case "fisheye" | "fisheye_opencv":  # `Lens` measures the angle in right angles.
            terms = (0, 1, 0, k1, 0, k2, 0, k3, 0, k4)
            polynomial = tuple(term * (math.pi / 2) ** (n - 1) for n, term in enumerate(terms))
            return Lens(scale, offset, polynomial, is_fisheye=True)
    raise ValueError(f"the projection type '{calibration['projection_type']}' is not supported")
