"""The resampling factor between an image's resolution and a network's."""

from dataclasses import dataclass
from typing import Literal, Self

from uavcv.core.errors import UavcvError, warn
from uavcv.imagery.image import Image

MAX_UPSCALE_FACTOR = 8
# Scales this close to 1 are ignored: networks tolerate them, and resampling would only blur.
_SCALE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Resolution:
    """Ground sample distances in meters per pixel. If either is unknown, the scale is 1."""

    network_gsd_m: float | None = None
    image_gsd_m: float | None = None
    """Overrides the GSD in the image's metadata."""

    @classmethod
    def from_image(
        cls,
        image: Image,
        model_gsd_m: float | None,
        requested_gsd_m: float | Literal["native"] | None,
        override_gsd_m: float | None,
    ) -> Self:
        """Resolve the model's GSD with the values of `--gsd` and `--picture-gsd`."""
        if requested_gsd_m == "native":
            return cls()
        if image.gsd_m or override_gsd_m:
            return cls(requested_gsd_m or model_gsd_m, override_gsd_m)
        if requested_gsd_m and not model_gsd_m:
            raise UavcvError(
                f"{image.path}: records no ground resolution, so it cannot be resampled to"
                f" --gsd {requested_gsd_m:g};"
                " pass --picture-gsd with its resolution in meters per pixel"
            )
        if model_gsd_m and not requested_gsd_m:
            warn(
                "images that record no ground resolution are assumed to have the model's,"
                f" {model_gsd_m:g} m; if they do not, pass --picture-gsd"
            )
        return cls(model_gsd_m, requested_gsd_m)

    def compute_scale(self, image: Image, factor: float = 1) -> tuple[float, float]:
        """Return the scales along x and y, multiplied by `factor`, a model's own scale."""
        pixel_sizes = (self.image_gsd_m, self.image_gsd_m) if self.image_gsd_m else image.gsd_m
        if not self.network_gsd_m or not pixel_sizes:
            return factor, factor
        x, y = (size / self.network_gsd_m for size in pixel_sizes)
        if max(x, y) > MAX_UPSCALE_FACTOR:
            raise UavcvError(
                f"{image.path}: at {max(x, y) * self.network_gsd_m:.3g} m per pixel, it is too"
                f" coarse for a model made for {self.network_gsd_m:g} m;"
                " --gsd native runs it anyway"
            )
        x, y = x * factor, y * factor
        return (1 if abs(x - 1) < _SCALE_TOLERANCE else x), (
            1 if abs(y - 1) < _SCALE_TOLERANCE else y
        )
