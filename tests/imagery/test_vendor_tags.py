"""Capture time, digital zoom and vendor-specific angles, read from synthetic photos."""

from pathlib import Path

import pytest
from PIL import ExifTags, Image

from tests.support.flights import SIZE, make_xmp
from uavcv.imagery.files import open_image

TAG, GPS = ExifTags.Base, ExifTags.GPS


def write_and_read_camera(make="DJI", model="FC7303", exif_tags=None, gps_tags=None, xmp=""):
    exif = Image.Exif()
    exif.update({TAG.Make: make, TAG.Model: model})
    exif.get_ifd(ExifTags.IFD.Exif).update(exif_tags or {})
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps_tags or {})
    Image.new("RGB", SIZE).save(path := Path("a.jpg"), exif=exif, xmp=xmp.encode())
    with open_image(path) as image:
        return image.camera


@pytest.mark.parametrize(
    ("clock", "offset", "gps_date", "gps_time", "expected"),
    [
        ("2025:06:01 18:00:03", None, "2025:06:02", (2, 0, 0), "2025-06-01T18:00:00-08:00"),
        ("2025:06:01 18:00:00", None, "2025:06:01", (12, 15, 0), "2025-06-01T18:00:00+05:45"),
        ("2025:06:01 18:00:00", None, None, (2, 0, 0), "2025-06-01T18:00:00-08:00"),
        ("2025:06:01 18:00:00", None, None, (5, 0, 0), "2025-06-01T18:00:00"),
        ("2000:01:01 00:00:09", "+02:00", "2025:06:02", (2, 0, 0), "2025-06-02T02:00:00+00:00"),
        ("0000:00:00 00:00:00", None, "2025:06:02", (2, 0, 0), "2025-06-02T02:00:00+00:00"),
        ("2025:06:01 18:00:00", "+02:00", "1980:01:06", (0, 0, 0), "2025-06-01T18:00:00+02:00"),
        ("2025:06:01 18:00:00", "   :  ", None, None, "2025-06-01T18:00:00"),
    ],
)
def test_capture_time_has_utc_offset(clock, offset, gps_date, gps_time, expected):
    exif_tags = {TAG.DateTimeOriginal: clock, TAG.OffsetTimeOriginal: offset}
    gps_tags = {GPS.GPSDateStamp: gps_date, GPS.GPSTimeStamp: gps_time}
    camera = write_and_read_camera(
        exif_tags={tag: value for tag, value in exif_tags.items() if value},
        gps_tags={tag: value for tag, value in gps_tags.items() if value},
    )
    assert camera.time == expected


@pytest.mark.parametrize(
    ("make", "model", "recorded_mm", "zoom", "expected_mm"),
    [
        ("DJI", "FC7303", 24, 0, 24),
        ("DJI", "FC7303", 24, 1.5, 36),
        ("DJI", "FC7303", 48, 2, 48),
        ("DJI", "unlisted", 24, 4, 96),
        ("DJI", "unlisted", 162, 2, None),
        ("Apple", "iPhone 15", 52, 2, 52),
        ("Canon", "S110", 48, 2, None),
    ],
)
def test_digital_zoom_is_applied_once(make, model, recorded_mm, zoom, expected_mm):
    exif_tags = {TAG.FocalLengthIn35mmFilm: recorded_mm, TAG.DigitalZoomRatio: float(zoom)}
    focal_px = write_and_read_camera(make, model, exif_tags).focal_px
    assert focal_px == pytest.approx(expected_mm and expected_mm * 800 / 43.27)


@pytest.mark.parametrize(
    ("make", "recorded", "expected"),
    [("Autel Robotics", -90, -90), ("Autel Robotics", -2, -92), ("senseFly", -20, -110)],
)
def test_negative_pitch_is_from_horizon_only_for_autel(make, recorded, expected):
    xmp = make_xmp({"Yaw": 0, "Pitch": recorded, "Roll": 0}, "Camera")
    assert write_and_read_camera(make, xmp=xmp).pitch == expected


def test_sensefly_namespace_equals_pix4d_namespace():
    sensefly = {"Heading": 200, "PitchAngle": 7, "RollAngle": -11, "Height": 80}
    pix4d = {"Yaw": 200, "Pitch": 7, "Roll": -11, "AboveGroundAltitude": 80}
    expected = write_and_read_camera("Canon", xmp=make_xmp(pix4d, "Camera"))
    assert write_and_read_camera("Canon", xmp=make_xmp(sensefly, "sensefly")) == expected
