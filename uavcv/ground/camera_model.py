"""Camera model of one photo: back-projection of pixels and intersection with the ground."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.ground.dem import Dem, DemPatch
from uavcv.ground.enu import EnuFrame
from uavcv.imagery.camera import Camera, Lens
from uavcv.imagery.georef import PixelLocator
from uavcv.imagery.image import get_exif_transpose_matrix

# Beyond this range, one degree of tilt would move a point by a third of its distance.
MAX_RANGE_IN_HEIGHTS = 20
# Default standard deviations of a consumer drone's recorded pose.
POSITION_STD_M, _YAW_STD_DEG, _TILT_STD_DEG, _HEIGHT_STD_M = 3.0, 5.0, 1.5, 2.0
# A camera without a gimbal: on an airframe, the attitude at exposure is less certain.
_FIXED_YAW_STD_DEG, _FIXED_TILT_STD_DEG = 8.0, 4.0
_BORDER_POINTS_PER_SIDE = 8
# A DEM patch takes up to 8 MB, so the photos of a flight cannot each keep theirs.
_CACHED_PATCH_COUNT = 16


@dataclass(frozen=True)
class PoseQuality:
    """Pose uncertainty in addition to the camera's nominal accuracy."""

    yaw_check: str | None = None
    """`confirmed`, `corrected` or `unconfirmed`, by overlapping photos."""
    yaw_correction: float | None = None
    """Degrees added to the recorded yaw."""
    yaw_error: float | None = None
    """In degrees; 180 if the yaw may be reversed."""
    height_error_m: float | None = None
    angle_error: float | None = None
    """For a pose from bundle adjustment: degrees that replace the nominal accuracy of angles."""


class CameraModel(PixelLocator):
    def __init__(
        self,
        camera: Camera,
        size: tuple[int, int],
        orientation: int = 1,
        dem: Dem | None = None,
        quality: PoseQuality | None = None,
    ) -> None:
        """Create the model from a complete pose.

        Args:
            camera: With `dem`, its altitude must be in the DEM's vertical datum.
            size: Width and height in pixels, after applying `orientation`.
            orientation: EXIF orientation, 1 to 8.
        """
        assert camera.longitude is not None and camera.latitude is not None and camera.height_m
        self.camera = camera
        self.size = size
        self.orientation = orientation
        self.dem = dem
        self.quality = quality or PoseQuality()
        self.enu_frame = EnuFrame(camera.longitude, camera.latitude)
        self.height_m = camera.height_m

    @property
    def pose(self) -> dict[str, Any]:
        """The constructor arguments except `size`, as JSON-serializable data."""
        fields = asdict(self.camera) | asdict(self.quality)
        fields["dem"] = self.dem and str(self.dem.path)
        fields["orientation"] = self.orientation if self.orientation > 1 else None
        return {
            key: value for key, value in fields.items() if value is not None and value is not False
        }

    def compute_rays(self, pixels: FloatArray) -> FloatArray:
        """Return (N, 3) east, north, down directions for (N, 2) pixel coordinates."""
        lens = self.camera.lens or Lens()
        matrix, offset = self._pixel_to_plane
        plane = matrix @ pixels.T + offset  # NumPy is several times as fast on rows of N values.
        forward = np.ones(len(pixels))
        if lens.is_fisheye:
            radii = np.hypot(*plane)
            angle_fractions = np.linspace(0, 1, 4096)
            table = np.polynomial.polynomial.polyval(angle_fractions, lens.distortion) * math.pi / 2
            angles = np.interp(radii, np.maximum.accumulate(table), angle_fractions * math.pi / 2)
            plane *= np.sin(angles) / radii.clip(1e-12)
            forward = np.cos(angles)
        elif any(lens.distortion) and len(pixels):
            criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-7)
            model = np.eye(3), np.array(lens.distortion)
            plane = cv2.undistortPoints(plane.T[:, None], *model, criteria=criteria)[:, 0].T
        return (self._rotation @ np.vstack([forward, plane])).T

    @cached_property
    def _pixel_to_plane(self) -> tuple[FloatArray, FloatArray]:
        """The matrix and the (2, 1) offset that map pixels to distorted, normalized coordinates."""
        lens = self.camera.lens or Lens()
        width, height = self.size[:: -1 if self.orientation > 4 else 1]
        rotation = get_exif_transpose_matrix(self.orientation, (width, height))[:, :2]
        matrix = rotation / float(self.camera.focal_px or 0) / lens.scale
        offset = -np.divide(self.size, 2) @ matrix - np.divide(lens.offset, lens.scale)
        return matrix.T, offset[:, None]

    @cached_property
    def _rotation(self) -> FloatArray:
        """From camera axes to east, north, down."""
        return self.camera.rotation[[1, 0, 2]]

    def to_meters(self, pixels: FloatArray) -> FloatArray:
        """Return meters east and north of the camera; NaN where no ground is within range."""
        rays = self.compute_rays(pixels.reshape(-1, 2))
        max_range_m = MAX_RANGE_IN_HEIGHTS * self.height_m
        if not self.dem:
            east, north, down = rays.T
            is_in_range = MAX_RANGE_IN_HEIGHTS * down > np.sqrt(east**2 + north**2)
            distances = self.height_m / np.where(is_in_range, down, np.nan)
        elif patch := self._read_dem_patch():
            distances = patch.intersect_rays(rays, self.camera.altitude_m or 0, max_range_m)
        else:
            distances = np.full(len(rays), np.nan)
        return (rays[:, :2] * distances[:, None]).reshape(pixels.shape)

    def to_lonlat(self, pixels: FloatArray) -> FloatArray:
        return self.enu_frame.to_lonlat(self.to_meters(pixels))

    @property
    def nadir_error_m(self) -> float:
        """The standard deviation of the point below the camera, which yaw does not affect."""
        return float(self.estimate_errors_m(np.zeros((1, 2)))[0])

    def estimate_errors_m(self, meters: FloatArray) -> FloatArray:
        """Return each ground point's standard deviation from position, angle and height errors."""
        distance, height = np.hypot(*meters.T), self.height_m
        yaw_deg, tilt_deg = (
            (_FIXED_YAW_STD_DEG, _FIXED_TILT_STD_DEG)
            if self.camera.is_fixed
            else (_YAW_STD_DEG, _TILT_STD_DEG)
        )
        yaw_deg, tilt_deg = (self.quality.angle_error or std for std in (yaw_deg, tilt_deg))
        yaw_error = (
            2 * distance * math.sin(math.radians(max(yaw_deg, self.quality.yaw_error or 0)) / 2)
        )
        tilt_error = (height**2 + distance**2) / height * math.radians(tilt_deg)
        height_error = distance / height * max(_HEIGHT_STD_M, self.quality.height_error_m or 0)
        position_error = self.camera.accuracy_m or POSITION_STD_M
        return np.sqrt(position_error**2 + yaw_error**2 + tilt_error**2 + height_error**2)

    def sample_border(self, points_per_side: int) -> FloatArray:
        """Return pixel coordinates along the image border, counterclockwise on the ground."""
        corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0], [0, 0]]) * self.size
        steps = np.diff(corners, axis=0)[:, None] / points_per_side
        return (corners[:-1, None] + steps * np.arange(points_per_side)[:, None]).reshape(-1, 2)

    @cached_property
    def footprint(self) -> FloatArray | None:
        """Closed ring of longitude and latitude around the visible ground, or None."""
        ring = self.to_lonlat(self.sample_border(1))
        if self.dem or (self.camera.lens and any(self.camera.lens.distortion)):
            ring = self.to_lonlat(self.sample_border(_BORDER_POINTS_PER_SIDE))
        if np.isnan(ring).any():  # Part of the border misses the ground, so sample a grid.
            grid = np.mgrid[0:1:33j, 0:1:33j].reshape(2, -1).T * self.size
            if len(ground_points := (meters := self.to_meters(grid))[~np.isnan(meters[:, 0])]) < 3:
                return None
            ring = self.enu_frame.to_lonlat(
                ground_points[
                    cv2.convexHull(ground_points.astype("f4"), returnPoints=False).ravel()
                ]
            )
        return np.vstack([ring, ring[:1]]) if len(ring) > 2 else None

    @lru_cache(_CACHED_PATCH_COUNT)  # noqa: B019
    def _read_dem_patch(self) -> DemPatch | None:
        """Read the DEM under the photo. A first read gives the lowest point, hence the extent."""
        assert self.dem
        rays = self.compute_rays(self.sample_border(_BORDER_POINTS_PER_SIDE))
        min_elevation = self.dem.min_elevation - 20
        patch = None
        max_distances = (
            MAX_RANGE_IN_HEIGHTS * self.height_m / np.hypot(rays[:, 0], rays[:, 1]).clip(1e-9)
        )
        for _ in range(2):
            max_descent = max(1, (self.camera.altitude_m or 0) - min_elevation)
            endpoints = (
                rays[:, :2]
                * np.minimum(max_descent / rays[:, 2].clip(1e-9), max_distances)[:, None]
            )
            if not (patch := self.dem.read_patch(self.enu_frame, np.vstack([endpoints, [0, 0]]))):
                break
            min_elevation = patch.min_elevation - 1
        return patch
