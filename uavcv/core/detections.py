"""The container for an image's objects, both predictions and ground truth."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise, starmap
from operator import attrgetter
from typing import Any, Self

import msgspec
import numpy as np
import orjson
import shapely
from numpy.typing import ArrayLike, NDArray

from uavcv.core import polygons as polygon_ops
from uavcv.core.boxes import BoolArray, FloatArray, IndexArray, clip_boxes, compute_box_areas
from uavcv.core.errors import wrap_read_errors
from uavcv.core.oriented_boxes import clip_corners, fit_corners, get_corners, to_quadrilaterals
from uavcv.core.polygons import COORDINATE_DECIMALS, GeometryArray

Feature = dict[str, Any]

IGNORE_REGION_LABEL = "__ignore__"
"""The label of a region excluded from evaluation for all classes. It is not a class itself."""
GEOMETRY_PROPERTIES = frozenset(("box", "outline", "oriented_box", "point", "area_px", "area_m2"))
"""The record properties that are derived from the object's geometry."""
_RESERVED_PROPERTIES = GEOMETRY_PROPERTIES | {"image", "label", "score", "ignore", "split"}


@dataclass(frozen=True)
class Detections:
    """Parallel arrays with one row per object. Supports NumPy-style indexing.

    >>> boxes = [[0, 0, 9, 9], [5, 5, 8, 8]]
    >>> detections = Detections.from_arrays(boxes, ["car", "bus"], scores=[0.9, 0.3])
    >>> detections[detections.scores >= 0.4].labels.tolist()
    ['car']
    """

    boxes: FloatArray
    """(N, 4) x0, y0, x1, y1 in displayed-image pixels; NaN if only map coordinates are known."""
    labels: NDArray[np.object_]
    scores: FloatArray
    """NaN where there is no score, as in ground truth."""
    ignore: BoolArray
    """True for a crowd or region that evaluation counts as neither a true nor a false positive."""
    polygons: GeometryArray
    annotated_areas: FloatArray
    """Areas in pixels from the source annotation, or NaN."""
    records: NDArray[np.object_]
    """The source GeoJSON Feature, or None. Unrecognized members are preserved on output."""
    is_oriented: BoolArray
    """True if the polygon is an oriented box, and so has four corners."""
    points: FloatArray
    """(N, 2) x, y, or NaN. An object that is only a point has a box of zero size there."""

    @classmethod
    def from_arrays(
        cls,
        boxes: ArrayLike = (),
        labels: Sequence[str] | NDArray[np.object_] = (),
        *,
        scores: ArrayLike = np.nan,
        ignore: ArrayLike = False,
        polygons: Sequence[Any] | GeometryArray | None = None,
        annotated_areas: ArrayLike = np.nan,
        records: Sequence[Feature | bytes | None] | NDArray[np.object_] | None = None,
        is_oriented: ArrayLike = False,
        points: ArrayLike = np.nan,
    ) -> Self:
        count = len(labels)
        rows = np.asarray(boxes, np.float64).reshape(count, 4)
        is_valid = np.isfinite(rows) & (rows.take([2, 3, 2, 3], axis=1) >= rows)
        if not is_valid.all() and len(
            invalid_boxes := rows[~is_valid.all(axis=1) & ~np.isnan(rows).all(axis=1)]
        ):
            raise ValueError(
                f"the box {invalid_boxes[0].tolist()} is not finite or has a negative size"
            )

        def to_object_array(values: Any) -> NDArray[np.object_]:
            return np.empty(count, object) if values is None else np.fromiter(values, object, count)

        return cls(
            rows,
            to_object_array(labels),
            np.full(count, scores, np.float64),
            np.full(count, ignore, bool),
            to_object_array(polygons),
            np.full(count, annotated_areas, np.float64),
            to_object_array(records),
            np.full(count, is_oriented, bool),
            np.full((count, 2), points, np.float64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        parts = parts or [cls.from_arrays()]
        columns = zip(*map(attrgetter(*vars(parts[0])), parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def split(self, counts: Sequence[int]) -> Iterator[Self]:
        """Split into consecutive parts of `counts` rows. The inverse of `concatenate`."""
        slices = list(starmap(slice, pairwise(accumulate(counts, initial=0))))
        columns = (map(column.__getitem__, slices) for column in vars(self).values())
        return map(type(self), *columns, strict=True)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: BoolArray | IndexArray | slice) -> Self:
        return type(self)(*[column[rows] for column in vars(self).values()])

    @property
    def record_lines(self) -> list[bytes]:
        """The records as the lines of JSON that were read, or an empty list if they are parsed.

        Every modification but indexing reads `records`, so the lines agree with the other columns.
        """
        records = vars(self)["records"]
        return records.tolist() if len(records) and isinstance(records[0], bytes) else []

    def get_numeric_property(self, name: str) -> FloatArray:
        """Return the numeric record property `name` of each object, or NaN where it is absent."""
        if lines := self.record_lines:
            if name.isascii() and name.encode() not in b"".join(lines):
                return np.full(len(lines), np.nan)
            decode = _create_property_decoder(name)
            values = [decode(line).properties.value for line in lines]
        else:
            values = [record and record["properties"].get(name) for record in self.records]
        return np.array([v if isinstance(v, int | float) else np.nan for v in values], np.float64)

    def with_properties(self, **columns: Sequence[Any]) -> Self:
        """Return a copy with `columns` added to the records' properties."""
        records = [record or {"properties": {}} for record in self.records]
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        updated_records = (
            r | {"properties": r["properties"] | row} for r, row in zip(records, rows, strict=True)
        )
        return self.with_records(updated_records)

    def with_records(self, records: Iterable[Feature | bytes | None]) -> Self:
        return replace(self, records=np.fromiter(records, object, len(self)))

    @property
    def attributes(self) -> list[dict[str, Any] | None]:
        """Each object's non-reserved properties, such as its occlusion."""
        return [
            record and _drop_properties(record["properties"], _RESERVED_PROPERTIES)
            for record in self.records
        ]

    @property
    def has_polygon(self) -> BoolArray:
        return ~shapely.is_missing(self.polygons)

    @property
    def is_point(self) -> BoolArray:
        """True for an object that is only a point, with no extent."""
        return (self.boxes == self.points[:, [0, 1, 0, 1]]).all(axis=1)

    @property
    def geometries(self) -> GeometryArray:
        """Each object's polygon, or else its box or point."""
        shapes = np.where(self.has_polygon, self.polygons, shapely.box(*self.boxes.T, ccw=False))
        if (is_point := self.is_point).any():
            shapes[is_point] = shapely.points(self.points[is_point])
        return shapes

    @property
    def oriented_boxes(self) -> FloatArray:
        """(N, 4, 2) corners: each oriented box, a polygon's minimum-area rectangle, or the box."""
        corners = self.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        corners[self.is_oriented] = get_corners(self.polygons[self.is_oriented])
        if (is_fitted := self.has_polygon & ~self.is_oriented).any():
            corners[is_fitted] = fit_corners(self.polygons[is_fitted]).round(COORDINATE_DECIMALS)
        return corners

    @property
    def geometry_areas(self) -> FloatArray:
        """The area of each polygon, or of the box if there is none."""
        return np.where(
            self.has_polygon,
            shapely.area(polygon_ops.repair_polygons(self.polygons)),
            compute_box_areas(self.boxes),
        )

    @property
    def areas_px(self) -> FloatArray:
        is_missing = np.isnan(self.annotated_areas)
        return np.where(
            is_missing, self.geometry_areas if is_missing.any() else 0, self.annotated_areas
        )

    def get_class_ids(self, classes: Sequence[str]) -> IndexArray:
        """Return each label's index in `classes`, ignoring case, or -1."""
        ids = {name.casefold(): index for index, name in enumerate(classes)}
        id_by_label = {label: ids.get(label.casefold(), -1) for label in set(self.labels)}
        return np.fromiter(map(id_by_label.get, self.labels), np.intp, len(self))

    def with_geometry(
        self, boxes: FloatArray, polygons: GeometryArray, rows: BoolArray | None = None
    ) -> Self:
        """Return a copy with new geometry in `rows` (default: all). Polygons set their boxes.

        Those rows are no longer oriented boxes. They keep their points.
        """
        rows = np.ones(len(self), bool) if rows is None else rows
        polygons = np.where(rows, polygons, self.polygons)
        polygon_bounds = np.nan_to_num(shapely.bounds(polygons).reshape(-1, 4))
        boxes = np.where(shapely.is_missing(polygons)[:, None], boxes, polygon_bounds)
        records = self.records.copy()
        for row in np.flatnonzero(rows & records.astype(bool)):
            properties = _drop_properties(records[row]["properties"], GEOMETRY_PROPERTIES)
            records[row] = records[row] | {"geometry": None, "properties": properties}
        return replace(
            self,
            boxes=np.where(rows[:, None], boxes, self.boxes),
            polygons=polygons,
            annotated_areas=np.where(rows, np.nan, self.annotated_areas),
            records=records,
            is_oriented=self.is_oriented & ~rows,
        )

    def apply_affine(self, matrix: ArrayLike) -> Self:
        """Apply a 2 x 3 affine `matrix`. Each box becomes the bounds of its mapped corners."""
        linear, translation = np.hsplit(np.asarray(matrix, np.float64), [2])

        def transform_points(points: FloatArray) -> FloatArray:
            return (points @ linear.T + translation.T).round(COORDINATE_DECIMALS) + 0.0

        corners = transform_points(self.boxes[:, [[0, 1], [0, 3], [2, 3], [2, 1]]])
        boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        result = self.with_geometry(boxes, shapely.transform(self.polygons, transform_points))
        return replace(result, is_oriented=self.is_oriented, points=transform_points(self.points))

    def clip(self, bounds: Sequence[float]) -> Self:
        """Clip to `bounds`. Objects outside them remain, with zero area and no point.

        An oriented box keeps its angle, so a corner may remain outside `bounds`.
        """
        boxes = clip_boxes(self.boxes, bounds)
        polygons = polygon_ops.clip_polygons(self.polygons, bounds)
        is_clipped = (boxes != self.boxes).any(axis=1) | (polygons != self.polygons)
        polygons[is_clipped] = polygon_ops.round_coordinates(polygons[is_clipped])
        is_outside = ((self.points < bounds[:2]) | (self.points > bounds[2:])).any(axis=1)
        if not (is_clipped | is_outside).any():
            return self
        is_oriented = self.is_oriented & ~shapely.is_empty(polygons)
        if (rows := is_oriented & is_clipped).any():
            corners = get_corners(self.polygons[rows])
            clipped_corners = clip_corners(corners, bounds).round(COORDINATE_DECIMALS) + 0.0
            polygons[rows] = to_quadrilaterals(clipped_corners)
            is_clipped[rows] = (clipped_corners != corners).any(axis=(1, 2))
        return replace(
            self.with_geometry(boxes, polygons, is_clipped | is_outside),
            is_oriented=is_oriented,
            points=np.where(is_outside[:, None], np.nan, self.points),
        )


def _get_records(objects: Detections) -> NDArray[np.object_]:
    if lines := objects.record_lines:
        with wrap_read_errors("the input", "objects"):
            _set_records(objects, np.fromiter(map(orjson.loads, lines), object, len(lines)))
    return vars(objects)["records"]


def _set_records(objects: Detections, records: NDArray[np.object_]) -> None:
    vars(objects)["records"] = records


# The field parses `record_lines` on first access. In the class body, this would be its default.
setattr(Detections, "records", property(_get_records, _set_records))  # noqa: B010


@cache
def _create_property_decoder(name: str) -> Callable[[bytes], Any]:
    properties = msgspec.defstruct("Properties", [("value", Any, None)], rename={"value": name})
    return msgspec.json.Decoder(msgspec.defstruct("Feature", [("properties", properties)])).decode


def _drop_properties(properties: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Drop `names`, except a `point` that is not coordinates, such as a survey point's name."""
    return {
        name: value
        for name, value in properties.items()
        if name not in names or (name == "point" and not isinstance(value, list))
    }
