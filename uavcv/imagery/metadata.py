"""The processing metadata that uavcv embeds in the images that it writes."""

import json
from dataclasses import dataclass
from typing import Self

import msgspec

from uavcv.core.serialization import check_version

METADATA_KEY = "UAVCV"
METADATA_VERSION = 1


@dataclass(frozen=True)
class ImageMetadata:
    color_space: str | None = None
    steps: tuple[str, ...] = ()
    """The enhancements that were applied, in order."""
    white: int | float | None = None
    """The white level: the stored value that represents 1.0."""
    gsd_m: float | None = None
    """The ground resolution of an image that has neither a georeference nor a camera pose."""
    photo: tuple[float, ...] | None = None
    """For a crop of a photo: four longitude, latitude pairs bounding the photo's footprint."""
    exposure: tuple[float, float | None] | None = None
    """For developed RAW: the exposure compensation in stops, and the clip fraction."""
    turned: int | None = None
    """The EXIF orientation that was applied to the camera's frame."""
    classes: tuple[str, ...] = ()
    """In a class raster: the class names of the values, starting at 1."""
    reliability: tuple[float, ...] = ()
    recall: tuple[float, ...] = ()
    picture: str | None = None
    """In a class raster: the source image."""

    def to_text(self) -> str:
        values = {name: value for name, value in vars(self).items() if value}
        return json.dumps({"uavcv": METADATA_VERSION, **values})

    @classmethod
    def from_text(cls, text: str | bytes | None) -> Self:
        """Parse embedded metadata. Comments from other software give the defaults."""
        text = text.decode(errors="replace") if isinstance(text, bytes) else text or ""
        if not text.startswith('{"uavcv":'):
            return cls()
        stored = json.loads(text)
        check_version(stored["uavcv"], METADATA_VERSION)
        return msgspec.convert(stored, cls)  # Ignores the keys that a later release adds.
