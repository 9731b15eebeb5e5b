"""Camera poses from photo metadata and user overrides. Missing values are never guessed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from uavcv.core.errors import UavcvError, UsageError, wrap_read_errors
from uavcv.ground.camera_model import CameraModel, PoseQuality
from uavcv.ground.dem import Dem
from uavcv.imagery.camera import MIN_HEIGHT_M, Camera, Lens, compute_focal_px
from uavcv.imagery.image import Image

# Maximum distance of the takeoff elevation from the DEM's range, if both have the same datum.
_DATUM_TOLERANCE_M = 10
_RECONSTRUCTION_STD_DEG = 0.2
_YAW_FIELDS = {"gimbal": "yaw", "flight": "flight_yaw", "course": "course"}

open_dem = lru_cache(2)(Dem)


@dataclass(frozen=True)
class PoseOverrides:
    """User-supplied values that override a photo's metadata."""

    height_m: float | None = None
    """Height above the ground directly below the camera."""
    dem: Path | None = None
    takeoff: tuple[float, ...] = ()
    """Takeoff point: (elevation in the DEM's datum,) or (latitude, longitude)."""
    yaw: str | float = "gimbal"
    yaw_offset: float = 0.0
    pitch: float | None = None
    equivalent_mm: float | None = None
    reconstruction: Path | None = None
    """An OpenDroneMap project or file, whose cameras replace the photos' metadata."""

    def validate(self) -> None:
        """Read the files, so that an invalid one fails once instead of once per photo."""
        if self.dem:
            open_dem.cache_clear()  # The file may have changed since an earlier call.
            open_dem(self.dem)
        if self.reconstruction:
            from uavcv.ground.reconstruction import read_reconstruction  # Deferred: needs SciPy.

            if self != PoseOverrides(self.height_m, self.dem, reconstruction=self.reconstruction):
                raise UsageError("--poses: can be combined only with --dem and --height")
            read_reconstruction.cache_clear()
            read_reconstruction(self.reconstruction)

    @property
    def yaw_source(self) -> str:
        if self.reconstruction:
            return "reconstruction"
        return self.yaw if isinstance(self.yaw, str) else "given"

    def _read_camera(self, image: Image) -> Camera:
        tags = image.camera or Camera()
        if not self.reconstruction:
            return tags
        from uavcv.ground.reconstruction import read_reconstruction

        camera = read_reconstruction(self.reconstruction).get_camera(image)
        return camera if camera.height_m or self.dem else replace(camera, height_m=tags.height_m)

    def build_camera_model(self, image: Image) -> CameraModel:
        """Build the camera model, or raise UavcvError listing each missing value and its flag."""
        size = (image.width, image.height)
        camera = self._read_camera(image)
        if camera.latitude is None or camera.longitude is None:
            hint = " in an .SRT sidecar file" if image.format == "video" else ""
            raise UavcvError(f"{image.path}: has no GPS position{hint}")
        yaw = getattr(camera, _YAW_FIELDS[self.yaw]) if isinstance(self.yaw, str) else self.yaw
        camera = replace(
            camera,
            yaw=None if yaw is None else yaw + self.yaw_offset,
            pitch=camera.pitch if self.pitch is None else self.pitch,
            height_m=self.height_m or camera.height_m,
        )
        # At nadir, a roll of 180 degrees only compensates for a reversed gimbal yaw.
        if self.yaw != "gimbal" and abs(camera.roll or 0) > 90:
            camera = replace(camera, roll=(camera.roll or 0) % 360 - 180)
        if self.equivalent_mm:
            camera = replace(camera, focal_px=compute_focal_px(self.equivalent_mm, size), lens=None)
        self._validate_camera(image.path, camera)
        dem = open_dem(self.dem) if self.dem else None
        quality = PoseQuality()
        if dem:
            recorded_height_m = camera.height_m
            camera = self._reference_to_dem(dem, camera, image.path)
            if recorded_height_m is not None and not (self.height_m or self.takeoff):
                # The difference is relief or a datum offset; the two are indistinguishable.
                difference_m = abs((camera.height_m or 0) - recorded_height_m)
                quality = PoseQuality(height_error_m=round(difference_m, 1))
        if self.reconstruction:
            quality = PoseQuality(angle_error=_RECONSTRUCTION_STD_DEG)
        return CameraModel(camera, size, image.metadata.turned or image.orientation, dem, quality)

    def _validate_camera(self, path: Path, camera: Camera) -> None:
        if camera.digital_zoom and not camera.focal_px:
            raise UavcvError(
                f"{path}: has DigitalZoomRatio {camera.digital_zoom:g}, which its focal length may"
                " or may not include; pass --focal MM, the 35 mm equivalent with the zoom"
            )
        flag_by_field = {
            "height above the ground": not (camera.height_m or self.dem) and "--height METERS",
            f"{self.yaw_source} yaw": camera.yaw is None and "--yaw DEGREES|flight|course",
            "pitch": camera.pitch is None and "--pitch DEGREES (-90 is down)",
            "focal length": not camera.focal_px and "--focal MM",
        }
        if missing_flags := {
            field_name: flag for field_name, flag in flag_by_field.items() if flag
        }:
            raise UavcvError(
                f"{path}: records no {', '.join(missing_flags)};"
                f" pass {', '.join(missing_flags.values())}"
            )
        if not (self.height_m or self.dem) and (camera.height_m or 0) < MIN_HEIGHT_M:
            raise UavcvError(
                f"{path}: is {camera.height_m:g} m above take-off, too low to use as the height"
                " above the ground; pass --height METERS or --dem FILE"
            )

    def _reference_to_dem(self, dem: Dem, camera: Camera, path: Path) -> Camera:
        """Return `camera` with its altitude in the DEM's datum and its height above the DEM."""
        ground_elevation = dem.get_elevation(camera.longitude or 0, camera.latitude or 0)
        altitude, height = camera.altitude_m, camera.height_m
        if self.height_m:
            if ground_elevation is None:
                raise UavcvError(f"{path}: is outside {dem.path}; pass --takeoff, not --height")
            altitude = ground_elevation + self.height_m
        elif self.takeoff:
            if height is None:
                raise UavcvError(
                    f"{path}: records no height above take-off, which --takeoff needs;"
                    " pass --height METERS"
                )
            takeoff_elevation = (
                dem.get_elevation(*self.takeoff[::-1]) if self.takeoff[1:] else self.takeoff[0]
            )
            if takeoff_elevation is None:
                raise UavcvError(
                    f"--takeoff: {dem.path} has no elevation at that location;"
                    " pass the elevation in meters"
                )
            altitude = takeoff_elevation + height
        elif camera.altitude_datum == "ellipsoid" and dem.vertical_crs:
            raise UavcvError(
                f"{path}: its altitude is above the ellipsoid, but {dem.path} is in"
                f" {dem.vertical_crs}; pass --takeoff or --height"
            )
        elif altitude is None or (
            height is not None
            and not dem.min_elevation - _DATUM_TOLERANCE_M
            < altitude - height
            < dem.max_elevation + _DATUM_TOLERANCE_M
        ):
            raise UavcvError(
                f"{path}: records no altitude consistent with {dem.path};"
                " pass --takeoff or --height"
            )
        if (
            height := altitude
            - (dem.min_elevation if ground_elevation is None else ground_elevation)
        ) <= 0:
            raise UavcvError(
                f"{path}: the camera is below the surface of {dem.path}; pass --takeoff or --height"
            )
        return replace(camera, altitude_m=altitude, height_m=height, altitude_datum=None)


def parse_camera_model(metadata: Mapping[str, Any]) -> CameraModel | None:
    """Rebuild the camera model from a metadata record that `locate` wrote."""
    if "pose" not in metadata:
        return None
    with wrap_read_errors(str(metadata.get("image")), "a located image"):
        pose = metadata["pose"]
        size = (metadata["width"], metadata["height"])
        camera = Camera(**{key: pose[key] for key in vars(Camera()) if key in pose})
        camera = replace(camera, lens=Lens(**pose["lens"]) if "lens" in pose else None)
        dem = open_dem(Path(pose["dem"])) if "dem" in pose else None
        quality = PoseQuality(**{key: pose[key] for key in vars(PoseQuality()) if key in pose})
        return CameraModel(camera, size, pose.get("orientation", 1), dem, quality)
