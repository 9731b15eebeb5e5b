"""Ground footprints of images."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from rasterio.features import shapes

from uavcv.core.boxes import BoolArray
from uavcv.core.errors import UavcvError
from uavcv.ground.poses import PoseOverrides
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image
from uavcv.imagery.view import ScaledView
from uavcv.labels.dataset import Sample
from uavcv.labels.layout import resolve_image_path
from uavcv.labels.projection import read_metadata_shape

_OVERVIEW_PX = 1500
# A uniform region that touches the raster's edge is nodata, unless it fills most of the raster.
_MIN_BORDER_FRACTION, _MAX_BORDER_FRACTION = 0.002, 0.6


def get_footprint(sample: Sample, image_directory: Path | None) -> Any:
    """Return the footprint as a geometry in longitude and latitude, or None if unknown.

    Ground that `filter --within` removed is excluded. If the raster is readable, so are its nodata
    pixels and its black or white border.
    """
    footprint = _get_image_footprint(sample, image_directory)
    if footprint and (kept_area := read_metadata_shape(sample, "within")) is not None:
        footprint = footprint.intersection(kept_area)
    return footprint or None


def _get_image_footprint(sample: Sample, image_directory: Path | None) -> Any:
    recorded_footprint = read_metadata_shape(sample, "footprint")
    if sample.image and not sample.error and not sample.metadata.keys() & {"pose", "unplaced"}:
        with (
            suppress(UavcvError),
            open_image(resolve_image_path(sample.image, image_directory)) as image,
        ):
            if image.georef:
                return _compute_data_footprint(image)
            if (
                not recorded_footprint
                and (ring := PoseOverrides().build_camera_model(image).footprint) is not None
            ):
                return shapely.make_valid(shapely.Polygon(ring))
    return recorded_footprint


def _compute_data_footprint(raster: Image) -> Any:
    assert raster.georef
    view = ScaledView.from_max_side(raster, min(_OVERVIEW_PX, max(raster.bounds)))
    pixels = view.read(view.bounds)
    valid_mask = (
        np.ones(pixels.rgb.shape[:2], bool) if pixels.valid_mask is None else pixels.valid_mask
    )
    if pixels.rgb.dtype == np.uint8:
        # Some rasters mark saturated pixels as nodata, and JPEG compression blurs the border.
        kernel = np.ones((5, 5), np.uint8)
        valid_mask = cv2.morphologyEx(valid_mask.astype(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
        valid_mask &= ~_find_nodata_border(pixels.rgb.max(axis=2) <= 2) & ~_find_nodata_border(
            pixels.rgb.min(axis=2) >= 253
        )
    if valid_mask.all():
        return shapely.Polygon(raster.georef.footprint)
    parts = [
        shapely.geometry.shape(geometry)
        for geometry, _ in shapes(valid_mask.astype(np.uint8), valid_mask)
    ]
    polygon = shapely.simplify(shapely.MultiPolygon(parts), 1)
    to_lonlat = raster.georef.to_lonlat
    scale = np.divide(view.bounds[2:], raster.bounds[2:])
    return shapely.make_valid(shapely.transform(polygon, lambda points: to_lonlat(points / scale)))


def _find_nodata_border(is_uniform: BoolArray) -> BoolArray:
    _, components = cv2.connectedComponents(is_uniform.astype(np.uint8))
    border_labels = np.unique(
        np.concatenate([components[0], components[-1], components[:, 0], components[:, -1]])
    )
    border_labels = border_labels[
        (border_labels > 0)
        & (np.bincount(components.ravel())[border_labels] > _MIN_BORDER_FRACTION * components.size)
    ]
    border_mask = np.isin(components, border_labels)
    return border_mask if border_mask.mean() < _MAX_BORDER_FRACTION else np.zeros_like(border_mask)
