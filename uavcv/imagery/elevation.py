"""The vertical unit of an elevation raster. `FILE#UNIT` overrides it."""

import re
from pathlib import Path

import pyproj

from uavcv.core.errors import UavcvError
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image

# Each pattern matches a unit's spellings, in lowercase and without separators.
_METERS_PER_UNIT = {
    r"m|met(er|re)s?|mam?sl": 1.0,
    r"cm|centimet(er|re)s?": 0.01,
    r"dm|decimet(er|re)s?": 0.1,
    r"mm|millimet(er|re)s?": 0.001,
    r"(int(l|ernational)?)?(ft|foot|feet)(int(l|ernational)?)?": 0.3048,
    r"(us|ussurvey|survey)(ft|foot|feet)|(ft|foot|feet)us": 1200 / 3937,
}


def _parse_unit_m(text: str) -> float | None:
    name = re.sub(r"[\W_]", "", text.lower())
    return next((m for pattern, m in _METERS_PER_UNIT.items() if re.fullmatch(pattern, name)), None)


def open_elevation_raster(path: Path) -> tuple[Image, float]:
    """Open a DEM, DSM or DTM, and return it with the meters per unit of its physical values.

    The unit is that of `path`'s suffix, as in `dem.tif#ft`, else of the band, else of the vertical
    CRS, else meters. Raises `UavcvError` if none is declared and the horizontal unit is not meters.
    """
    file_name, _, unit_name = str(path).rpartition("#")
    unit_m = _parse_unit_m(unit_name) if file_name and not path.exists() else None
    image = open_image(Path(file_name) if unit_m else path, (1,))
    if not image.georef or len(image.band_names) > 2:
        raise UavcvError(f"{path}: expected a georeferenced raster of one band of elevations")
    return image, unit_m or _get_declared_unit_m(image, pyproj.CRS(image.georef.crs))


def _get_declared_unit_m(image: Image, crs: pyproj.CRS) -> float:
    hint = f"append the unit, as in '{image.path}#m', '#ft' or '#us-ft'"
    if unit_name := (*image.bands.units, None)[0]:
        if unit_m := _parse_unit_m(unit_name):
            return unit_m
        if len(crs.axis_info) < 3:
            raise UavcvError(f"{image.path}: its unit '{unit_name}' is not a length; {hint}")
    if len(crs.axis_info) == 3:
        return crs.axis_info[2].unit_conversion_factor
    if crs.is_projected and (axis := crs.axis_info[0]).unit_conversion_factor != 1:
        raise UavcvError(
            f"{image.path}: its coordinates are in the unit '{axis.unit_name}', and it declares no"
            f" vertical unit, so its elevations may be feet or meters; {hint}"
        )
    return 1.0
