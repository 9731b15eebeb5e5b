"""Parsing of camera pose and intrinsics from vendor-specific EXIF and XMP tags."""

import math
import re
from collections.abc import Mapping

from uavcv.imagery.camera import Camera, Lens, compute_focal_px, replace_placeholder_angles
from uavcv.imagery.timestamps import parse_capture_time

Size = tuple[int, int]
# An attribute or an element, with the items of a list in it.
_XMP_TAG = re.compile(
    r"""(?<![/\w-])([\w-]+:\w+)(?:\s*=\s*["']([^"']*)|>((?:[^<]|</?rdf:(?:Seq|li)>)*))"""
)
_SKYDIO = re.compile(
    r"<drone-skydio:CameraOrientationNED(.*?)(?:/>|</drone-skydio:CameraO)", re.DOTALL
)
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)(?:/(\d*[1-9]\d*))?")
# Angles in north, east and down, by DJI, by newer Autels, and by Parrot.
_GIMBAL_TAGS = ("drone-dji:Gimbal{}Degree", "drone:Gimbal{}Degree", "drone-parrot:Camera{}Degree")
_ANGLES = ("Yaw", "Pitch", "Roll")
_SENSEFLY_ANGLES = ("Heading", "PitchAngle", "RollAngle")
# Below this, an Autel's Camera:Pitch is measured from the horizon and not from the nadir.
_MAX_AUTEL_GIMBAL_PITCH = -10
_MIN_DIGITAL_ZOOM = 1.01
# The 35 mm equivalent without digital zoom, by EXIF model, for DJI cameras with a prime lens.
_NATIVE_EQUIVALENT_MM = {
    **dict.fromkeys(("FC7203", "FC7303", "FC3170", "FC3582", "FC8482", "L2D-20c"), 24),
    "FC3411": 22,
    "L1D-20c": 28,
}
_MIN_DJI_EQUIVALENT_MM = 14
_UNIT_MM = {"2": 25.4, "3": 10, "4": 1, "5": 0.001}
# Focal length over image width. Outside this range, the tag predates a resize of the image.
_MIN_FOCAL_RATIO, _MAX_FOCAL_RATIO = 0.2, 6


class _TagReader:
    def __init__(self, exif: Mapping[str, str], xmp: str) -> None:
        self.texts = {name: a or b for name, a, b in _XMP_TAG.findall(xmp)[::-1]} | dict(exif)

    def get_numbers(self, *names: str) -> list[float]:
        """Return the numbers in the first of `names` that has any."""
        return next(filter(None, (_parse_numbers(self.texts.get(name, "")) for name in names)), [])

    def get_number(self, *names: str) -> float | None:
        return next(iter(self.get_numbers(*names)), None)

    def get_drone_number(self, *names: str) -> float | None:
        """Look up `names` under the DJI, Autel and Skydio prefixes, which share tag names."""
        prefixes = ("drone-dji", "drone", "drone-skydio")
        return self.get_number(*(f"{prefix}:{name}" for name in names for prefix in prefixes))


def _parse_numbers(text: str) -> list[float]:
    return [
        float(numerator) / float(denominator or 1)
        for numerator, denominator in _NUMBER.findall(text)
    ]


def read_camera(exif: Mapping[str, str], xmp: str, size: Size) -> Camera | None:
    """Parse a camera from `exif` (text by tag name) and `xmp`. `size` is the stored size."""
    tags = _TagReader(exif, xmp)
    altitude = tags.get_number("GPSAltitude")
    if altitude is not None and exif.get("GPSAltitudeRef", "").rstrip("'").endswith("1"):
        altitude = -altitude
    make, model = (exif.get(tag, "").strip("\0 ") for tag in ("Make", "Model"))
    latitude = _get_first_present(
        _read_degrees(tags, "GPSLatitude"), tags.get_drone_number("GpsLatitude", "Latitude")
    )
    longitude = _get_first_present(
        _read_degrees(tags, "GPSLongitude"),
        tags.get_drone_number("GpsLongitude", "GpsLongtitude", "Longitude"),
    )
    if not (latitude or longitude) or abs(latitude or 0) > 90 or abs(longitude or 0) > 180:
        latitude = longitude = None  # Zeros mean that there was no GNSS fix.
    (yaw, pitch, roll), is_fixed = _read_angles(tags, xmp)
    zoom = tags.get_number("DigitalZoomRatio") or 1
    is_zoomed = zoom > _MIN_DIGITAL_ZOOM
    focal_px, lens = (
        (_compute_zoomed_focal(tags, size, zoom), None)
        if is_zoomed
        else _read_intrinsics(tags, size)
    )
    camera = Camera(
        model=f"{make} {model.removeprefix(make).strip()}".strip() or None,
        latitude=latitude,
        longitude=longitude,
        altitude_m=_get_first_present(tags.get_drone_number("AbsoluteAltitude"), altitude),
        height_m=_get_first_present(
            tags.get_drone_number("RelativeAltitude"),
            tags.get_number("Camera:AboveGroundAltitude", "sensefly:Height"),
        ),
        yaw=yaw,
        pitch=pitch,
        roll=roll,
        focal_px=focal_px,
        lens=lens,
        is_fixed=is_fixed,
        flight_yaw=tags.get_drone_number("FlightYawDegree"),
        accuracy_m=tags.get_number("drone-dji:RtkStdLon", "Camera:GPSXYAccuracy") or None,
        time=parse_capture_time(tags.texts, tags.get_numbers("GPSTimeStamp")),
        digital_zoom=zoom if is_zoomed else None,
        altitude_datum="ellipsoid" if _is_altitude_ellipsoidal(tags) else None,
    )
    return None if camera == Camera() else replace_placeholder_angles(camera)


def _read_angles(tags: _TagReader, xmp: str) -> tuple[list[float | None], bool]:
    """Return yaw, pitch and roll, and whether they describe the airframe, not a gimbal."""
    skydio = _TagReader({}, "".join(_SKYDIO.findall(xmp)[:1]))
    for source, pattern in (
        *((tags, template) for template in _GIMBAL_TAGS),
        (skydio, "drone-skydio:{}"),
    ):
        if (angles := [source.get_number(pattern.format(name)) for name in _ANGLES]) != [None] * 3:
            return angles, False
    # Pix4D's names, which senseFly and older Autels use too: a pitch of 0 looks straight down.
    yaw, pitch, roll = (
        tags.get_number(f"Camera:{name}", f"sensefly:{sensefly_name}")
        for name, sensefly_name in zip(_ANGLES, _SENSEFLY_ANGLES, strict=True)
    )
    is_autel = tags.texts.get("Make", "").lower().startswith("autel")
    if is_autel and pitch is not None and pitch < _MAX_AUTEL_GIMBAL_PITCH:
        return [yaw, pitch, roll], False
    return [yaw, None if pitch is None else pitch - 90, roll], pitch is not None


def _is_altitude_ellipsoidal(tags: _TagReader) -> bool:
    return (
        tags.texts.get("drone-dji:AltitudeType") in ("RtkAlt", "GpsFusionAlt")
        or bool(tags.get_number("drone-dji:RtkFlag"))
        or tags.texts.get("Camera:VertCS", "").lower() == "ellipsoidal"
        or abs(
            (tags.get_number("sensefly:AltitudeWGS84") or math.inf)
            - (tags.get_number("GPSAltitude") or 0)
        )
        < 1
    )


def _compute_zoomed_focal(tags: _TagReader, size: Size, zoom: float) -> float | None:
    """Return the focal length in pixels, or None if the tags may or may not include `zoom`."""
    if not (equivalent_mm := tags.get_number("FocalLengthIn35mmFilm")):
        return None
    make, model = (tags.texts.get(name, "").strip("\0 ") for name in ("Make", "Model"))
    native_mm = _NATIVE_EQUIVALENT_MM.get(model)
    if equivalent_mm == native_mm or (
        make == "DJI" and equivalent_mm / zoom < _MIN_DJI_EQUIVALENT_MM
    ):
        return compute_focal_px(equivalent_mm * zoom, size)
    if make == "Apple" or (
        native_mm and math.isclose(equivalent_mm, native_mm * zoom, rel_tol=0.05)
    ):
        return compute_focal_px(equivalent_mm, size)
    return None


def _read_intrinsics(tags: _TagReader, size: Size) -> tuple[float | None, Lens | None]:
    """Return the focal length in pixels and the lens calibration. Calibrated values go first."""
    side = max(size)
    equivalent_mm = tags.get_number("FocalLengthIn35mmFilm")
    approximate_px = compute_focal_px(equivalent_mm, size) if equivalent_mm else None
    if (dji := _read_dji_intrinsics(tags, size))[0]:
        return dji
    unit_mm = _UNIT_MM.get(tags.texts.get("FocalPlaneResolutionUnit", "2").strip("()"), 25.4)
    px_per_mm = (tags.get_number("FocalPlaneXResolution") or 0) / unit_mm
    if len(center_mm := tags.get_numbers("Camera:PrincipalPoint")) == 2 and center_mm[0] > 0:
        if abs(2 * center_mm[0] * px_per_mm / side - 1) > 0.1:  # A downscaled copy.
            px_per_mm = side / (2 * center_mm[0])
        if (pix4d := _read_pix4d_intrinsics(tags, size, center_mm, px_per_mm))[0]:
            return pix4d
    exact_px = (tags.get_number("FocalLength") or 0) * px_per_mm
    if approximate_px:  # It is rounded to millimeters, but valid for a copy of any size.
        return exact_px if abs(exact_px / approximate_px - 1) < 0.05 else approximate_px, None
    exact_px *= side / max(
        tags.get_number("ExifImageWidth") or side, tags.get_number("ExifImageHeight") or 0
    )
    return exact_px if _MIN_FOCAL_RATIO < exact_px / side < _MAX_FOCAL_RATIO else None, None


def _read_dji_intrinsics(tags: _TagReader, size: Size) -> tuple[float | None, Lens | None]:
    center = [tags.get_number(f"drone-dji:CalibratedOpticalCenter{axis}") or 0 for axis in "XY"]
    dewarp = _parse_numbers(tags.texts.get("drone-dji:DewarpData", "").partition(";")[2])
    if not (
        focal := tags.get_number("drone-dji:CalibratedFocalLength") or next(iter(dewarp), None)
    ):
        return None, None
    # The tags describe the full-size image, even in a downscaled copy.
    scale = max(size) / (2 * center[0]) if center[0] else 1.0
    scale = 1.0 if abs(scale - 1) < 0.05 else scale
    if len(dewarp) == 9 and min(dewarp[:2]) > 0 and tags.get_number("drone-dji:DewarpFlag") != 1:
        normalized = tuple(value / focal for value in dewarp[:4])
        return focal * scale, Lens(normalized[:2], normalized[2:], tuple(dewarp[4:]))
    offset = _compute_principal_offset([value * scale for value in center], size, focal * scale)
    return focal * scale, Lens(offset=offset) if any(offset) else None


def _read_pix4d_intrinsics(
    tags: _TagReader, size: Size, center_mm: list[float], px_per_mm: float
) -> tuple[float | None, Lens | None]:
    center = [value * px_per_mm for value in center_mm]
    affine, coefficients = (
        tags.get_numbers(f"Camera:Fisheye{name}") for name in ("AffineMatrix", "Polynomial")
    )
    if len(affine) == 4 and coefficients and min(affine[0], affine[3]) > 0:
        focal = affine[0] * 2 / math.pi  # The matrix is in pixels for a right angle.
        return focal, Lens(
            (1, affine[3] / affine[0]),
            _compute_principal_offset(center, size, focal),
            tuple(coefficients),
            True,
        )
    if not (focal := tags.get_number("Camera:PerspectiveFocalLength") or 0):
        return None, None
    focal *= 1 if tags.texts.get("Camera:PerspectiveFocalLengthUnits") == "px" else px_per_mm
    k1, k2, k3, p1, p2 = [*tags.get_numbers("Camera:PerspectiveDistortion"), *[0] * 5][:5]
    return focal, Lens(
        offset=_compute_principal_offset(center, size, focal), distortion=(k1, k2, p1, p2, k3)
    )


def _compute_principal_offset(
    center: list[float], size: Size, focal_px: float
) -> tuple[float, ...]:
    """Return the offset in focal lengths. A large one means a sensor crop, and is ignored."""
    shifts = (value - side / 2 for value, side in zip(center, sorted(size)[::-1], strict=True))
    return tuple(
        shift / focal_px if 1e-3 < abs(shift) < 0.04 * max(size) else 0 for shift in shifts
    )


def _read_degrees(tags: _TagReader, name: str) -> float | None:
    if len(parts := tags.get_numbers(name)) != 3:
        return None
    sign = -1 if tags.texts.get(f"{name}Ref", "").startswith(("S", "W")) else 1
    return sign * (parts[0] + parts[1] / 60 + parts[2] / 3600)


def _get_first_present(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)
