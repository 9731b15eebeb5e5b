"""A camera's EXIF and XMP tags, for copying to derived images."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Self

from PIL import ExifTags
from PIL import Image as PilImage

from uavcv.core.runtime import share_across_threads
from uavcv.imagery.camera import Camera

Ifd = dict[int, Any]
_TAG, _IFD = ExifTags.Base, ExifTags.IFD
# The other tags in the first IFD describe the source file's pixel layout.
_DESCRIPTIVE_TAGS = (
    _TAG.ImageDescription,
    _TAG.Make,
    _TAG.Model,
    _TAG.Software,
    _TAG.DateTime,
    _TAG.Artist,
    _TAG.Copyright,
)
# These contain offsets into the source file, or describe its pixels.
_STALE_TAGS = (_TAG.MakerNote, _IFD.Interop, _TAG.CFAPattern, _TAG.ColorSpace, _TAG.SubjectLocation)
_PIXEL_UNIT_TAGS = (_TAG.FocalPlaneXResolution, _TAG.FocalPlaneYResolution)
_LENGTHS = re.compile(
    r"""(?<!/)(drone-dji:Calibrated(?:FocalLength|OpticalCenter[XY])(?:\s*=\s*["']|>))([^"'<]+)"""
)
_DEWARP = re.compile(
    r"""(?<!/)(drone-dji:DewarpData(?:\s*=\s*["']|>)[^;"'<]*;)((?:[^,"'<]+,){4})"""
)
_XMP_TEMPLATE = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/"{}/></rdf:RDF></x:xmpmeta>'
)


@dataclass(frozen=True)
class ImageTags:
    exif: Mapping[int, Any] = field(default_factory=dict)
    """The first IFD, with the EXIF and GPS IFDs nested in it."""
    xmp: str = ""
    text: Mapping[str, str] = field(default_factory=dict)
    """GDAL's metadata, in a TIFF."""

    @classmethod
    def from_exif(cls, exif: PilImage.Exif, xmp: str) -> Self:
        """Copy the tags that remain valid after the EXIF orientation is applied."""
        copied_tags: Ifd = _filter_writable(
            {tag: exif[tag] for tag in _DESCRIPTIVE_TAGS if tag in exif}
        )
        for group in (_IFD.Exif, _IFD.GPSInfo):
            sub_ifd = {
                tag: value for tag, value in exif.get_ifd(group).items() if tag not in _STALE_TAGS
            }
            copied_tags |= (
                {int(group): sub_ifd} if (sub_ifd := _filter_writable(sub_ifd, group)) else {}
            )
        return cls(copied_tags, _set_xmp_value(xmp, "tiff:Orientation", "1"))

    @classmethod
    def from_camera(cls, camera: Camera, size: tuple[int, int]) -> Self:
        """Encode a video frame's pose as DJI XMP tags."""
        values = {
            "GpsLatitude": camera.latitude,
            "GpsLongitude": camera.longitude,
            "AbsoluteAltitude": camera.altitude_m,
            "RelativeAltitude": camera.height_m,
            "GimbalYawDegree": camera.yaw,
            "GimbalPitchDegree": camera.pitch,
            "GimbalRollDegree": camera.roll,
            "FlightYawDegree": camera.flight_yaw,
            "CalibratedFocalLength": camera.focal_px,
            "CalibratedOpticalCenterX": size[0] / 2,
        }
        attributes = (f' drone-dji:{name}="{v:.8f}"' for name, v in values.items() if v is not None)
        return cls(xmp=_XMP_TEMPLATE.format("".join(attributes)))

    def rescale(self, factor: float, size: tuple[int, int]) -> Self:
        """Return the tags for an image resized to `size`, with pixel values scaled by `factor`."""

        def scale_match(match: re.Match[str]) -> str:
            return match[1] + re.sub(
                r"[-+]?\d+\.?\d*", lambda n: f"{float(n[0]) * factor:.6f}", match[2]
            )

        exif = dict(self.exif)
        if sub_ifd := dict(exif.get(_IFD.Exif, {})):
            sub_ifd |= {int(_TAG.ExifImageWidth): size[0], int(_TAG.ExifImageHeight): size[1]}
            with suppress(TypeError, ValueError):
                sub_ifd |= {
                    tag: float(sub_ifd[tag]) * factor for tag in _PIXEL_UNIT_TAGS if tag in sub_ifd
                }
            exif[_IFD.Exif] = sub_ifd
        xmp = (
            self.xmp
            if factor == 1
            else _DEWARP.sub(scale_match, _LENGTHS.sub(scale_match, self.xmp))
        )
        return replace(self, exif=exif, xmp=xmp)

    def mark_dewarped(self) -> Self:
        return replace(self, xmp=_set_xmp_value(self.xmp, "drone-dji:DewarpFlag", "1"))

    @property
    def exif_bytes(self) -> bytes:
        """The serialized EXIF block, without JPEG's `Exif` prefix."""
        return _pack_exif(self.exif) if self.exif else b""

    @property
    def gdal_tags(self) -> dict[str, str]:
        """The tags as GDAL metadata items."""
        (exif := PilImage.Exif()).load(self.exif_bytes)
        return {f"EXIF_{name}": text for name, text in format_exif(exif).items()} | dict(self.text)


@share_across_threads
def disable_pillow_limit() -> Iterator[None]:
    """Let Pillow open an image of any size. Its default limit is below a 200 MP camera's frame."""
    limit, PilImage.MAX_IMAGE_PIXELS = PilImage.MAX_IMAGE_PIXELS, None
    yield
    PilImage.MAX_IMAGE_PIXELS = limit


def read_tiff_exif(file: BinaryIO) -> PilImage.Exif:
    """Load a TIFF's EXIF eagerly, so that `file` can be closed."""
    file.seek(0)
    (exif := PilImage.Exif()).load_from_fp(file)
    for large_tag in (_TAG.StripOffsets, _TAG.StripByteCounts):
        exif.pop(large_tag, None)
    for group in (_IFD.Exif, _IFD.GPSInfo):
        exif.get_ifd(group)
    list(exif.values())  # Pillow loads each value on first access.
    return exif


def format_exif(exif: PilImage.Exif) -> dict[str, str]:
    """Return EXIF values as text, by tag name."""
    values = {**exif, **exif.get_ifd(_IFD.Exif)}
    return {
        names[tag]: str(value)
        for names, tags in ((ExifTags.TAGS, values), (ExifTags.GPSTAGS, exif.get_ifd(_IFD.GPSInfo)))
        for tag, value in tags.items()
        if tag in names and tag != _TAG.MakerNote
    }


def _pack_exif(directory: Mapping[int, Any]) -> bytes:
    (exif := PilImage.Exif()).update(directory)
    return exif.tobytes().removeprefix(b"Exif\0\0")


def _filter_writable(directory: Ifd, group: int | None = None) -> Ifd:
    """Drop values that do not match their tag's type, which some vendors write."""

    def is_writable(part: Ifd) -> bool:
        with suppress(Exception):  # Pillow's serializer raises arbitrary exception types.
            return bool(_pack_exif({group: part} if group else part))
        return False

    values = {int(tag): value for tag, value in directory.items()}
    if not values or is_writable(values):
        return values
    return {tag: value for tag, value in values.items() if is_writable({tag: value})}


def _set_xmp_value(xmp: str, name: str, value: str) -> str:
    return re.sub(rf"""(?<!/)({name}(?:\s*=\s*["']|>))[^"'<]*""", rf"\g<1>{value}", xmp)
