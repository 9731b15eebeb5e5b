"""Camera metadata: position, orientation and lens calibration."""

import math
from dataclasses import dataclass, replace

import numpy as np

from uavcv.core.boxes import FloatArray

FULL_FRAME_DIAGONAL_MM = 43.27
# Further from nadir, a single GSD no longer describes the whole image.
MAX_TILT_DEG = 35
# Height is measured from the take-off point, so a small one says little about the ground below.
MIN_HEIGHT_M = 2
# The ground may lie below the take-off point, and GNSS error may be several meters.
_MARGIN_FACTOR, _MARGIN_M = 1.15, 3.0
METERS_PER_DEGREE = 111_320
_MAX_SENSOR_ASPECT = 1.6
# The EXIF models of DJI's Mini series, whose gimbals cannot be panned.
_FIXED_YAW_MODELS = ("FC7203", "FC7303", "FC7503", "FC7703", "FC3582", "FC3682", "FC8482")


def compute_focal_px(equivalent_mm: float, size: tuple[int, int]) -> float:
    """Convert a 35 mm equivalent to pixels. Images wider than 3:2 are crops of a 4:3 sensor.

    >>> [round(compute_focal_px(24, (4000, rows))) for rows in (3000, 2250, 2667)]
    [2773, 2773, 2667]
    """
    long_side, short_side = max(size), min(size)
    diagonal = math.hypot(
        long_side, short_side if long_side < _MAX_SENSOR_ASPECT * short_side else 0.75 * long_side
    )
    return equivalent_mm * diagonal / FULL_FRAME_DIAGONAL_MM


@dataclass(frozen=True)
class Lens:
    """A calibration relative to a centered pinhole camera, in units of the focal length."""

    scale: tuple[float, ...] = (1, 1)
    offset: tuple[float, ...] = (0, 0)
    distortion: tuple[float, ...] = ()
    """Brown's k1, k2, p1, p2 and k3; or for a fisheye, Pix4D's polynomial."""
    is_fisheye: bool = False


@dataclass(frozen=True)
class Camera:
    """A camera's pose and intrinsics. Angles are in degrees: yaw from north, pitch -90 at nadir."""

    model: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    altitude_m: float | None = None
    height_m: float | None = None
    yaw: float | None = None
    pitch: float | None = None
    roll: float | None = None
    focal_px: float | None = None
    lens: Lens | None = None
    is_fixed: bool = False
    """Whether it rolls with the airframe about the flight axis, not about its optical axis."""
    flight_yaw: float | None = None
    course: float | None = None
    """The direction of travel, in a video."""
    accuracy_m: float | None = None
    """The position's accuracy, if recorded."""
    time: str | None = None
    """ISO 8601, with a UTC offset if the metadata determines one."""
    digital_zoom: float | None = None
    """DigitalZoomRatio, if above 1. `focal_px` includes it."""
    altitude_datum: str | None = None
    """`ellipsoid` if `altitude_m` is known to be above the WGS 84 ellipsoid."""

    @property
    def rotation(self) -> FloatArray:
        """The 3 x 3 rotation from camera axes (forward, right, down) to north, east, down."""
        yaw = self.yaw or 0
        pitch = self.pitch or 0
        roll = self.roll or 0
        if self.is_fixed:
            return (
                _make_rotation(2, yaw)
                @ _make_rotation(1, pitch + 90)
                @ _make_rotation(0, roll)
                @ _make_rotation(1, -90)
            )
        return _make_rotation(2, yaw) @ _make_rotation(1, pitch) @ _make_rotation(0, roll)

    @property
    def gsd_m(self) -> float | None:
        """The ground resolution at the image center, for a near-nadir view of flat ground.

        >>> round(Camera(height_m=19.7, pitch=-90, focal_px=3000).gsd_m * 100, 3)
        0.657
        """
        if self.height_m is None or self.pitch is None or not self.focal_px:
            return None
        down = float(self.rotation[2, 0])
        if down < math.cos(math.radians(MAX_TILT_DEG)) or self.height_m < MIN_HEIGHT_M:
            return None
        return self.height_m / down / self.focal_px

    def estimate_footprint(self, width: int, height: int) -> FloatArray | None:
        """Return (4, 2) longitude, latitude corners that bound a near-nadir view, with a margin."""
        gsd_m = self.gsd_m
        latitude = self.latitude
        longitude = self.longitude
        if not gsd_m or not latitude or not longitude:
            return None
        (north, east, down), right = self.rotation.T[:2]
        sides = np.array(
            [width, height] if self.yaw is not None else [math.hypot(width, height)] * 2
        )
        half_extents_m = sides / 2 * gsd_m * (_MARGIN_FACTOR + math.acos(min(1, down))) + _MARGIN_M
        axes = np.array([[right[1], right[0]], [-right[0], right[1]]]) / math.hypot(*right[:2])
        corners_m = np.array([[-1, 1], [1, 1], [1, -1], [-1, -1]]) * half_extents_m @ axes
        corners_m += np.array([east, north]) * (self.height_m or 0) / down
        return corners_m / [math.cos(math.radians(latitude)), 1] / METERS_PER_DEGREE + [
            longitude,
            latitude,
        ]


def replace_placeholder_angles(camera: Camera, is_suspect: bool = False) -> Camera:
    """Discard the zeros that some DJI cameras write in place of their gimbal angles.

    Three zeros are placeholders if `is_suspect`, on a Mini, or if the aircraft does not face north.
    The pitch is then unknown. The yaw is the aircraft's, which a gimbal follows by default.
    """
    has_fixed_yaw = (camera.model or "").endswith(_FIXED_YAW_MODELS)
    is_suspect = is_suspect or has_fixed_yaw or bool(camera.flight_yaw)
    if (camera.yaw, camera.pitch, camera.roll) == (0, 0, 0) and is_suspect:
        return replace(camera, yaw=camera.flight_yaw, pitch=None)
    if camera.yaw == 0 and camera.flight_yaw and has_fixed_yaw:
        return replace(camera, yaw=camera.flight_yaw)
    return camera


def _make_rotation(axis: int, degrees: float) -> FloatArray:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return np.roll([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], axis, (0, 1))
