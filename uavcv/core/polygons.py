"""Geometry of shapely polygons in pixel coordinates, including holes and multiple parts."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import shapely
from numpy.typing import ArrayLike, NDArray

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray

Geometry = Any
GeometryArray = NDArray[np.object_]
"""None where an object has no polygon."""

COORDINATE_DECIMALS = 4
"""Pixel coordinates are rounded to this many decimals, so that integers survive a round trip."""
_POLYGON = shapely.GeometryType.POLYGON


def from_parts(parts: Sequence[Geometry] | GeometryArray) -> Geometry:
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(list(parts))


def extract_polygons(geometry: Geometry) -> Geometry:
    """Drop the points and lines that clipping or repairing a polygon may produce."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return from_parts(parts[(shapely.get_type_id(parts) == _POLYGON) & ~shapely.is_empty(parts)])


def repair_polygons(geometries: GeometryArray) -> GeometryArray:
    """Make invalid polygons valid, covering the same area. Valid ones are unchanged."""
    if not (is_invalid := ~shapely.is_valid(geometries) & ~shapely.is_missing(geometries)).any():
        return geometries
    geometries = geometries.copy()
    geometries[is_invalid] = shapely.make_valid(
        geometries[is_invalid], method="structure", keep_collapsed=False
    )
    return geometries


def clip_polygons(geometries: GeometryArray, bounds: Sequence[float]) -> GeometryArray:
    """Clip polygons to `bounds`. Those inside are unchanged."""
    polygon_bounds = shapely.bounds(geometries).reshape(-1, 4)
    is_clipped = ((polygon_bounds[:, :2] < bounds[:2]) | (polygon_bounds[:, 2:] > bounds[2:])).any(
        axis=1
    )
    geometries = geometries.copy()
    intersections = shapely.intersection(
        repair_polygons(geometries[is_clipped]), shapely.box(*bounds)
    )
    geometries[is_clipped] = [extract_polygons(intersection) for intersection in intersections]
    return geometries


def round_coordinates(geometries: GeometryArray) -> GeometryArray:
    return shapely.transform(geometries, lambda points: points.round(COORDINATE_DECIMALS) + 0.0)


def snap_to_grid(geometries: GeometryArray, grid_size: float) -> GeometryArray:
    """Snap vertices to a grid while preserving validity, which plain rounding does not."""
    return round_coordinates(shapely.set_precision(repair_polygons(geometries), grid_size))


def compute_intersection_areas(a: GeometryArray, b: GeometryArray) -> FloatArray:
    return shapely.area(shapely.intersection(a, b))


class PolygonRings(NamedTuple):
    """The points of all rings of (multi)polygons, and the sizes that group them."""

    points: FloatArray
    point_counts: IndexArray
    """Of each ring."""
    ring_counts: IndexArray
    """Of each part."""
    part_counts: IndexArray
    """Of each geometry; 0 for None."""

    @classmethod
    def from_geometries(cls, geometries: GeometryArray) -> Self:
        """Shapely copies each part and ring that it returns, so simple polygons bypass that."""
        part_counts = shapely.get_num_geometries(geometries)
        parts, is_multi = geometries.repeat(part_counts), shapely.get_type_id(geometries) > _POLYGON
        parts[is_multi.repeat(part_counts)] = shapely.get_parts(geometries[is_multi])
        has_shell = (shapely.get_type_id(parts) == _POLYGON) & ~shapely.is_empty(parts)
        ring_counts = shapely.get_num_interior_rings(parts) + has_shell
        point_counts = shapely.get_num_coordinates(parts).repeat(ring_counts)
        rings = shapely.get_rings(parts[ring_counts > 1])
        point_counts[(ring_counts > 1).repeat(ring_counts)] = shapely.get_num_coordinates(rings)
        return cls(
            shapely.get_coordinates(parts[has_shell]), point_counts, ring_counts, part_counts
        )

    def orient(self) -> Self:
        """Return a copy with counterclockwise shells and clockwise holes."""
        counts = self.point_counts
        starts = counts.cumsum() - counts
        x, y = (self.points - self.points[starts].repeat(counts, axis=0)).T
        # Every ring starts and ends at the origin, so no term joins two rings.
        is_clockwise = np.add.reduceat(x[:-1] * y[1:] - x[1:] * y[:-1], starts) < 0
        is_shell = np.isin(np.arange(len(counts)), self.ring_counts.cumsum() - self.ring_counts)
        indices = np.arange(len(self.points))
        reversed_indices = (2 * starts + counts - 1).repeat(counts) - indices
        indices = np.where((is_clockwise == is_shell).repeat(counts), reversed_indices, indices)
        return self._replace(points=self.points.take(indices, axis=0))

    def to_coordinates(self, as_json: bool = False) -> list[Any]:
        """Return each geometry's GeoJSON MultiPolygon coordinates, or an empty list for None.

        With `as_json`, each part is an `orjson.Fragment`, which takes half as long as its lists.
        """
        if as_json and len(self.points) and self.ring_counts.all():
            return _split_list(self._serialize_parts(), self.part_counts)
        return reduce(_split_list, self[1:], self.points.tolist())

    def _serialize_parts(self) -> list[orjson.Fragment]:
        """Serialize all numbers at once. Markers then replace the commas that need brackets."""
        text = bytearray(orjson.dumps(self.points.ravel(), option=orjson.OPT_SERIALIZE_NUMPY))
        characters = np.frombuffer(text, np.uint8)
        point_ends = np.flatnonzero(characters == ord(","))[1::2]
        ring_ends = point_ends[self.point_counts.cumsum()[:-1] - 1]
        characters[point_ends], characters[ring_ends] = b";|"
        characters[ring_ends[self.ring_counts.cumsum()[:-1] - 1]] = ord("\n")
        parts = bytes(characters[1:-1]).replace(b";", b"],[").replace(b"|", b"]],[[").split(b"\n")
        return [orjson.Fragment(b"[[[%b]]]" % part) for part in parts]


def _split_list(items: list[Any], counts: IndexArray) -> list[Any]:
    return [items[a:b] for a, b in pairwise([0, *counts.cumsum().tolist()])]


def to_coordinates(geometries: GeometryArray) -> list[Any]:
    return PolygonRings.from_geometries(geometries).to_coordinates()


def from_coordinates(parts: list[Any]) -> Geometry:
    nested = ([shapely.linearrings(ring) for ring in rings] for rings in parts)
    return from_parts([shapely.polygons(shell, holes or None) for shell, *holes in nested])


def has_holes(geometry: Geometry) -> bool:
    return bool(shapely.get_num_interior_rings(shapely.get_parts(geometry)).any())


def is_pixel_aligned(geometry: Geometry, bounds: Sequence[float] | FloatArray) -> bool:
    """Return whether all edges follow pixel borders within `bounds`, so a mask is lossless."""
    points, rings = shapely.get_coordinates(
        shapely.get_rings(shapely.get_parts(geometry)), return_index=True
    )
    is_straight = (np.diff(points, axis=0) == 0).any(axis=1) | (np.diff(rings) != 0)
    return bool(is_straight.all() and (points == points.round().clip(bounds[:2], bounds[2:])).all())


def to_ring(geometry: Geometry) -> FloatArray:
    """Convert to one open ring, joining holes and parts with zero-width bridges.

    >>> frame = shapely.box(0, 0, 20, 20) - shapely.box(5, 5, 15, 15)
    >>> shapely.Polygon(to_ring(frame)).area, from_ring(to_ring(frame)).equals(frame)
    (300.0, True)
    """
    if shapely.get_type_id(geometry) == _POLYGON and not shapely.get_num_interior_rings(geometry):
        return shapely.get_coordinates(geometry)[:-1]
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(geometry)))
    main, *others = (shapely.get_coordinates(ring)[:-1] for ring in rings)
    tree = shapely.STRtree(shapely.points(main))
    bridges = defaultdict[int, list[FloatArray]](list)
    for ring in others:
        nearest = tree.nearest(shapely.points(ring))
        start = np.hypot(*(ring - main[nearest]).T).argmin()
        anchor = nearest[start]
        bridges[anchor] += [ring[start:], ring[: start + 1], main[anchor : anchor + 1]]
    segments, cursor = [], 0
    for anchor in sorted(bridges):
        segments += [main[cursor : anchor + 1], *bridges[anchor]]
        cursor = anchor + 1
    return np.vstack([*segments, main[cursor:]])


def from_ring(points: ArrayLike) -> Geometry:
    """Build a polygon from one ring, recovering parts and holes joined by zero-width bridges."""
    ring = np.asarray(points, np.float64).reshape(-1, 2)
    if len(ring) < 3:
        raise ValueError("a polygon has fewer than three points")
    if not np.isfinite(ring).all():
        raise ValueError("a polygon has a point that is not finite")
    vertices = ring.ravel().view(np.complex128).tolist()
    if len(set(vertices)) < len(vertices) - 1 and len(loops := _split_loops(vertices)) > 1:
        return _assemble_polygon(
            [shapely.Polygon(np.array(loop).view(np.float64).reshape(-1, 2)) for loop in loops]
        )
    return shapely.polygons(np.vstack([ring, ring[:1]]) if len(ring) == 3 else ring)


def from_rings(rings: Sequence[Sequence[float]]) -> GeometryArray:
    """Build a polygon from each flat list of x and y, as `from_ring` does but in one call."""
    points = np.fromiter(chain.from_iterable(rings), np.float64).reshape(-1, 2)
    counts, remainders = np.divmod(np.array(list(map(len, rings)), np.intp), 2)
    if remainders.any() or (counts < 3).any() or not np.isfinite(points).all():
        raise ValueError("expected three or more finite points in each ring")
    indices = np.arange(len(rings)).repeat(counts)
    geometries = shapely.polygons(shapely.linearrings(points, indices=indices))
    vertices, stops = points.ravel().view(np.complex128), counts.cumsum()
    for index in np.flatnonzero(counts > 4).tolist():
        ring = vertices[stops[index] - counts[index] : stops[index]].tolist()
        if len(set(ring)) < len(ring) - 1:  # It may have bridges.
            geometries[index] = from_ring(rings[index])
    return geometries


def has_single_ring(geometries: GeometryArray) -> BoolArray:
    is_polygon = (shapely.get_type_id(geometries) == _POLYGON) & ~shapely.is_empty(geometries)
    return is_polygon & (shapely.get_num_interior_rings(geometries) == 0)


def to_flat_rings(geometries: GeometryArray, units: FloatArray | None = None) -> list[list[float]]:
    """Return each single-ring polygon as an open ring of x and y, divided by its row of `units`."""
    points, indices = shapely.get_coordinates(geometries, return_index=True)
    values = (points if units is None else points / units[indices]).ravel().tolist()
    stops = 2 * shapely.get_num_coordinates(geometries).cumsum()
    return [values[start : stop - 2] for start, stop in pairwise([0, *stops.tolist()])]


def _split_loops(vertices: list[complex]) -> list[list[complex]]:
    """Split a ring into the loops that remain without the edges traversed in both directions."""
    loops = []
    path = vertices[:1]
    edges = dict[tuple[complex, complex], int]()
    for vertex in [*vertices[1:], vertices[0]]:
        index = edges.get((vertex, path[-1]), 0)
        if index and path[index - 1 : index + 1] == [vertex, path[-1]]:
            loops.append(path[index:])
            del path[index:]
        else:
            edges[path[-1], vertex] = len(path)
            path.append(vertex)
    return [loop for loop in (path, *loops) if len(set(loop)) > 2]


def _assemble_polygon(loops: list[Geometry]) -> Geometry:
    """Combine loops. One inside an odd number of others is a hole in the smallest of them."""
    inner, outer = shapely.STRtree(loops).query(loops, predicate="covered_by")
    areas = shapely.area(loops)
    inner, outer = (side[areas[inner] < areas[outer]] for side in (inner, outer))
    depth = np.bincount(inner, minlength=len(loops))
    holes = defaultdict(list)
    for hole, shell in zip(inner, outer, strict=True):
        if depth[hole] % 2 and depth[shell] == depth[hole] - 1:
            holes[shell].append(loops[hole].exterior)
    shells = np.flatnonzero(depth % 2 == 0)
    return from_parts([shapely.Polygon(loops[shell].exterior, holes[shell]) for shell in shells])
