"""An image's header properties, as JSON-serializable data."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyproj

from uavcv.core.errors import UavcvError
from uavcv.imagery.files import open_image
from uavcv.imagery.georef import to_geojson_polygon
from uavcv.imagery.image import Image


def describe_image(name: str) -> dict[str, Any]:
    """Return an image's properties, with None for unknown ones, or only `image` and `error`."""
    try:
        with open_image(Path(name)) as image:
            image.check_complete()
            return {"image": name, **_describe_pixels(image), **_describe_location(image)}
    except UavcvError as error:
        return {"image": name, "error": str(error)}


def _describe_pixels(image: Image) -> dict[str, Any]:
    # 8-bit data is sRGB by convention; there is no convention for higher bit depths.
    nodata = image.nodata
    default_space = "srgb" if image.dtype.name == "uint8" else None
    return {
        "format": image.format,
        "width": image.width,
        "height": image.height,
        "orientation": image.orientation,
        "dtype": image.dtype.name,
        "bits": image.bits or 8 * image.dtype.itemsize,
        "bands": len(image.band_names),
        "band_names": image.band_names,
        "wavelengths_nm": image.bands.wavelengths_nm or None,
        "units": image.bands.units or None,
        "nodata": nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        "color_space": "raw" if image.is_raw else image.metadata.color_space or default_space,
        "steps": image.metadata.steps,
    }


def _describe_location(image: Image) -> dict[str, Any]:
    georef = image.georef
    camera = image.camera
    gsd_xy_m = image.gsd_m
    properties: dict[str, Any] = dict.fromkeys(
        ("crs", "gsd_m", "latitude", "longitude", "footprint")
    )
    if gsd_xy_m:
        properties["gsd_m"] = float(f"{math.sqrt(gsd_xy_m[0] * gsd_xy_m[1]):.5g}")
    if georef:
        crs = pyproj.CRS(georef.crs)
        properties["crs"] = ":".join(crs.to_authority() or [crs.name])
        center = georef.to_lonlat(georef.bounds[0, 2:] / 2)
        properties["longitude"], properties["latitude"] = center.round(8).tolist()
        properties["footprint"] = to_geojson_polygon(georef.footprint)
    elif camera and camera.longitude is not None:
        properties["longitude"] = camera.longitude
        properties["latitude"] = camera.latitude
    return properties | {"camera": camera and asdict(camera)}
