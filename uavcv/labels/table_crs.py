"""The coordinate system of a table's x and y, or WKT: pixels, degrees or a raster's CRS."""

import re
from pathlib import Path

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.imagery.files import read_image_size
from uavcv.labels.projection import read_georef

_DEGREES = "OGC:CRS84"
_MAX_SIDE_PX = 1_000_000
_MAX_SURVEY_DEGREES = 1


def find_crs(points: FloatArray, path: Path, image: str | None, stated_crs: set[str]) -> str | None:
    """Return the CRS of `points`, or None if they are pixels of `image`.

    Args:
        path: The table, which may have a `.prj` sidecar.
        stated_crs: The values of the table's CRS column.
    """
    if len(stated_crs) > 1:
        raise ValueError(f"its rows are in {len(stated_crs)} different CRSs; split it by CRS")
    for text in stated_crs:
        code = re.sub(r"[.,]0$|[.,\s]", "", text)  # A spreadsheet may format it as a quantity.
        return f"EPSG:{code}" if code.isdecimal() else text
    for sidecar in filter(Path.is_file, map(path.with_suffix, (".prj", ".PRJ"))):
        if not image or Path(image).with_suffix("") != path.with_suffix(""):  # Else the image's.
            return sidecar.read_text("utf-8-sig")
    if not len(points):
        return None
    is_file = bool(image) and Path(str(image)).is_file()
    size = read_image_size(str(image)) if is_file else (_MAX_SIDE_PX, _MAX_SIDE_PX)
    if is_file and (georef := read_georef(Path(str(image)))):
        pixels = np.column_stack(~georef.transform @ tuple(points.T))
        if _has_point_within(pixels, size):
            return georef.crs
        if _has_point_within(points - georef.footprint.min(0), np.ptp(georef.footprint, axis=0)):
            return _DEGREES
    is_survey_in_degrees = (
        (np.abs(points) <= (180, 90)).all()
        and np.ptp(points, axis=0).max() < _MAX_SURVEY_DEGREES
        and (points.round(2) != points).any()
    )
    if is_survey_in_degrees and (not image or len(points) > 1):
        return _DEGREES
    if image and _has_point_within(points, size):
        return None
    if image:
        raise ValueError(f"its coordinates are not on {image}; state their CRS in an epsg column")
    raise ValueError(
        "its coordinates name no CRS or image; pass their raster with --images,"
        " or add an epsg column"
    )


def _has_point_within(points: FloatArray, size: FloatArray | tuple[int, int]) -> bool:
    return bool(((points >= 0) & (points <= size)).all(axis=1).any())
