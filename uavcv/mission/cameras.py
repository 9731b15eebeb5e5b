"""Camera specifications for survey planning."""

from pathlib import Path
from typing import NamedTuple

from uavcv.core.errors import UavcvError, UsageError
from uavcv.imagery.camera import compute_focal_px
from uavcv.imagery.files import open_image

# Published width and height in pixels, and 35 mm equivalent focal length.
CAMERAS = {
    "air-2s": (5472, 3648, 22),
    "mavic-2-pro": (5472, 3648, 28),
    "mavic-3e": (5280, 3956, 24),
    "mavic-3m": (5280, 3956, 24),
    "mini-2": (4000, 3000, 24),
    "mini-3-pro": (4032, 3024, 24),
    "mini-4-pro": (4032, 3024, 24),
    "phantom-3": (4000, 3000, 20),
    "phantom-4-pro": (5472, 3648, 24),
    "phantom-4-rtk": (5472, 3648, 24),
    "zenmuse-p1": (8192, 5460, 35),
}
_FAST_CAMERAS = ("mavic-3e", "zenmuse-p1", "DJI M3E", "DJI ZenmuseP1")


class CameraSpec(NamedTuple):
    across_px: int
    along_px: int
    """The image's short side, which is parallel to the flight direction."""
    focal_px: float
    model: str = "unknown"
    """A key of CAMERAS, or a photo's EXIF make and model."""

    @property
    def min_interval_s(self) -> float:
        """The shortest interval between JPEG photos."""
        return 0.7 if self.model in _FAST_CAMERAS else 2


def load_camera_spec(camera: str) -> CameraSpec:
    """Return the specification for `camera`: a preset name or the path of a photo."""
    name = "-".join(camera.lower().removeprefix("dji").replace("-", " ").split())
    if preset := CAMERAS.get(name):
        return CameraSpec(*preset[:2], compute_focal_px(preset[2], preset[:2]), name)
    if not Path(camera).suffix:
        raise UsageError(f"--camera {camera}: expected a photo, or one of {', '.join(CAMERAS)}")
    with open_image(Path(camera)) as image:
        if not image.camera or not image.camera.focal_px:
            raise UavcvError(f"{camera}: records no focal length; pass one of {', '.join(CAMERAS)}")
        size, model = image.stored_size, image.camera.model or camera
        return CameraSpec(max(size), min(size), image.camera.focal_px, model)
