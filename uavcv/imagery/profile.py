"""The profile of an output image: bands, georeference, metadata and tags."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from uavcv.imagery.exif import ImageTags
from uavcv.imagery.georef import Georef
from uavcv.imagery.image import RGB, BandInfo, Image
from uavcv.imagery.metadata import ImageMetadata


@dataclass(frozen=True)
class RasterProfile:
    bands: BandInfo = BandInfo(RGB)  # noqa: RUF009
    georef: Georef | None = None
    metadata: ImageMetadata = ImageMetadata()  # noqa: RUF009
    tags: ImageTags = field(default_factory=ImageTags)

    @classmethod
    def from_cropped_image(cls, image: Image) -> Self:
        """Build the profile for crops. Camera tags would be wrong, so keep only derived values."""
        gsd_xy_m = None if image.declared_georef else image.gsd_m
        gsd_m = gsd_xy_m and float(f"{(gsd_xy_m[0] * gsd_xy_m[1]) ** 0.5:.6g}")
        ring = image.camera.estimate_footprint(image.width, image.height) if image.camera else None
        photo_footprint = (
            image.metadata.photo if ring is None else tuple(ring.round(7).ravel().tolist())
        )
        attribution = {
            key: text for key, text in image.tags.text.items() if key.startswith("TIFFTAG")
        }
        return cls(
            image.bands,
            image.declared_georef,
            replace(image.metadata, gsd_m=gsd_m, photo=photo_footprint),
            ImageTags(text=attribution),
        )

    def apply_affine(self, matrix: Any, width: int, height: int) -> Self:
        """Return the profile for pixels transformed by the 2 x 3 affine `matrix`."""
        return replace(self, georef=self.georef and self.georef.apply_affine(matrix, width, height))
