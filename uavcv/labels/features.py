"""Construction of GeoJSON Features from detections."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray, compute_box_areas
from uavcv.core.detections import Detections, Feature
from uavcv.core.polygons import PolygonRings
from uavcv.imagery.georef import Georef, PixelLocator, compute_geodesic_areas_m2

PART_SIZE = 5000
"""The batch size for reading and writing records, which bounds memory use for large images."""

_REQUIRED_KEYS = {"type", "geometry"}


def build_features(
    objects: Detections,
    image: str | None,
    georef: Georef | None,
    split: str | None,
    as_json: bool = False,
) -> Iterator[Feature]:
    """Yield a record for each object, with a geometry if `georef` is given.

    See `PolygonRings.to_coordinates` for `as_json`.
    """
    image_properties = {"image": image} if image else {}
    split_properties = {"split": split} if split else {}
    for start in range(0, len(objects), PART_SIZE):
        part = objects[start : start + PART_SIZE]
        if not georef and not split_properties and _are_records_current(part, image):
            yield from part.records
            continue
        rings = PolygonRings.from_geometries(part.polygons)
        geometries = (
            _project_shapes(part, rings, georef, as_json) if georef else [(None, 0.0)] * len(part)
        )
        shapes = _build_shapes(part, rings.to_coordinates(as_json))
        columns = (part.labels, part.scores, part.boxes, part.areas_px.round(2), part.ignore)
        rows = zip(*(column.tolist() for column in columns), shapes, strict=True)
        for row, record, (geometry, area) in zip(rows, part.records, geometries, strict=True):
            feature = {"type": "Feature", "geometry": None, **(record or {})}
            feature["properties"] = (
                _build_properties(image_properties, feature.get("properties"), *row)
                | split_properties
            )
            if geometry and not feature["geometry"]:
                feature["geometry"] = geometry
                feature["properties"].setdefault("area_m2", area)
            yield feature


def _build_shapes(objects: Detections, outlines: list[Any]) -> list[dict[str, Any]]:
    """Return each object's `outline`, `oriented_box` and `point`, where it has them."""
    shapes = [{"outline": parts} if parts else {} for parts in outlines]
    if len(rows := np.flatnonzero(objects.is_oriented)):
        for row, corners in zip(rows.tolist(), objects[rows].oriented_boxes.tolist(), strict=True):
            shapes[row]["oriented_box"] = corners
    for row in np.flatnonzero(~np.isnan(objects.points[:, 0])).tolist():
        shapes[row]["point"] = objects.points[row].tolist()
    return shapes


def _are_records_current(objects: Detections, image: str | None) -> bool:
    """Return whether the source records can be written unchanged, as in most pipelines."""
    columns = objects.labels, objects.scores.tolist(), objects.has_polygon.tolist()
    return not objects.ignore.any() and all(
        record
        and record.keys() >= _REQUIRED_KEYS
        and "box" in (properties := record["properties"])
        and "area_px" in properties
        and (properties.get("image"), properties.get("label"), "outline" in properties)
        == (image, label, has_polygon)
        and (properties.get("score") == score or score != score)
        for record, label, score, has_polygon in zip(objects.records, *columns, strict=True)
    )


def project_boxes(objects: Detections, locator: PixelLocator) -> tuple[FloatArray, FloatArray]:
    """Return each box's ring, rounded to about a millimeter, and each object's area in m2."""
    rings, areas_m2 = locator.project_boxes(objects.boxes)
    filled_fractions = objects.areas_px / np.maximum(compute_box_areas(objects.boxes), 1e-12)
    return np.ascontiguousarray(rings.round(8)), areas_m2 * filled_fractions


def compute_geometries(objects: Detections, locator: PixelLocator) -> list[tuple[Any, float]]:
    """Return each object's geometry and area in m2. The geometry is None if not fully located."""
    return _project_shapes(objects, PolygonRings.from_geometries(objects.polygons), locator, False)


def _project_shapes(
    objects: Detections, rings: PolygonRings, locator: PixelLocator, as_json: bool
) -> list[tuple[Any, float]]:
    box_rings, areas_m2 = project_boxes(objects, locator)
    outlines: list[Any] = [[]] * len(objects)
    if len(rings.points):
        lonlat = locator.to_lonlat(rings.points).round(8)
        outlines = rings._replace(points=lonlat).orient().to_coordinates(as_json)
        if not isinstance(locator, Georef):  # The GSD varies across a photo.
            shapes = shapely.transform(objects.polygons, lambda _: np.nan_to_num(lonlat))
            areas_m2 = np.where(objects.has_polygon, compute_geodesic_areas_m2(shapes), areas_m2)
        point_ends = shapely.get_num_coordinates(objects.polygons).cumsum()
        unlocated_points = np.flatnonzero(np.isnan(lonlat[:, 0]))
        areas_m2[np.searchsorted(point_ends, unlocated_points, "right")] = np.nan
    geometries: list[Any] = [
        {"type": "MultiPolygon", "coordinates": parts}
        if len(parts) > 1
        else {"type": "Polygon", "coordinates": parts[0] if parts else [box_ring]}
        for parts, box_ring in zip(
            outlines, box_rings if as_json else box_rings.tolist(), strict=True
        )
    ]
    for row in np.flatnonzero(objects.is_point):
        geometries[row] = {"type": "Point", "coordinates": geometries[row]["coordinates"][0][0]}
    for row in np.flatnonzero(np.isnan(areas_m2)):
        geometries[row] = None
    return list(zip(geometries, areas_m2.round(4).tolist(), strict=True))


def _build_properties(
    image_properties: dict[str, str],
    source_properties: dict[str, Any] | None,
    label: str,
    score: float,
    box: list[float],
    area_px: float,
    ignore: bool,
    shapes: dict[str, Any],
) -> dict[str, Any]:
    properties: dict[str, Any] = {**image_properties, "label": label}
    if not math.isnan(score):
        properties["score"] = score
    if not math.isnan(box[0]):
        properties |= {"box": box, "area_px": area_px}
    properties |= shapes
    if ignore:
        properties["ignore"] = True
    if not source_properties:
        return properties
    is_rescored = "score" in properties and source_properties.get("score") != score
    properties = {**properties, **source_properties, "label": label, **image_properties}
    if "point" in shapes and properties["point"] != shapes["point"]:  # A survey point's name.
        properties |= {"point_name": properties["point"], "point": shapes["point"]}
    return properties | {"score": score} if is_rescored else properties
