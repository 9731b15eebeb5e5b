"""Shortest paths that stay inside an area and never cross its holes. Coordinates are in meters."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from scipy.sparse import csgraph

from uavcv.core.boxes import BoolArray, FloatArray
from uavcv.core.errors import UavcvError

_EDGE_TOLERANCE_M, _SNAP_DISTANCE_M = 0.05, 10


class NoPathError(UavcvError):
    """Every path between two points crosses a hole."""


def fill_holes(area: Any) -> Any:
    """Return the union of the polygons that the interior rings of `area` enclose."""
    parts = shapely.get_parts(area)
    return shapely.union_all([shapely.Polygon(ring) for part in parts for ring in part.interiors])


class VisibilityGraph:
    """A shortest path inside a polygon turns only at its reflex vertices."""

    def __init__(self, area: Any) -> None:
        # Paths may follow edges.
        self._free_space = area.buffer(_EDGE_TOLERANCE_M, join_style="mitre")
        shapely.prepare(self._free_space)
        corners = [np.empty((0, 2))]
        for ring in shapely.get_rings(shapely.get_parts(shapely.orient_polygons(area))):
            points = shapely.get_coordinates(ring)[:-1]
            x0, y0 = (points - np.roll(points, 1, 0)).T
            x1, y1 = (np.roll(points, -1, 0) - points).T
            corners.append(points[x0 * y1 - y0 * x1 < 0])
        self._corners = np.concatenate(corners)

    @cached_property
    def _shortest_paths(self) -> tuple[FloatArray, Any]:
        lengths = np.array([self._measure_to_corners(corner) for corner in self._corners])
        return csgraph.shortest_path(lengths, return_predecessors=True)

    def _are_visible(self, start: FloatArray, ends: FloatArray) -> BoolArray:
        segments = shapely.linestrings(np.stack(np.broadcast_arrays(start, ends), axis=1))
        return shapely.covers(self._free_space, segments)

    def _measure_to_corners(self, start: FloatArray) -> FloatArray:
        """Return the distance to each corner, or infinity where it is not visible."""
        distances = np.hypot(*(self._corners - start).T)
        return np.where(self._are_visible(start, self._corners), distances, np.inf)

    def find_path(self, start: FloatArray, end: FloatArray) -> list[FloatArray] | None:
        """Return the turns between `start` and `end`, or None if no path is inside the area."""
        if self._are_visible(start, end[None])[0]:
            return []
        if (
            not len(self._corners)
            or not shapely.intersects_xy(self._free_space, [start, end]).all()
        ):
            return None
        lengths, predecessors = self._shortest_paths
        totals = self._measure_to_corners(start)[:, None] + lengths + self._measure_to_corners(end)
        first, last = np.unravel_index(totals.argmin(), totals.shape)
        if np.isinf(totals[first, last]):
            return None
        indices = [last]
        while indices[-1] != first:
            indices.append(predecessors[first, indices[-1]])
        return list(self._corners[indices[::-1]])


class DetourPlanner:
    """Paths leave `area` only to reach a point outside it or in another of its polygons."""

    def __init__(self, area: Any, holes: Any = None) -> None:
        """`holes` are polygons to avoid in addition to the interior rings of `area`."""
        self._area = area
        self._holes = shapely.union_all([fill_holes(area), holes]).difference(area)
        self._hole_interiors = self._holes.buffer(-_EDGE_TOLERANCE_M)
        shapely.prepare([self._area, self._hole_interiors])
        self._inside_graph = VisibilityGraph(area)

    @cached_property
    def _outside_graph(self) -> VisibilityGraph:
        extent_m = 1e8  # Beyond any point of the local frame.
        plane = shapely.box(-extent_m, -extent_m, extent_m, extent_m)
        return VisibilityGraph(plane.difference(self._holes))

    def crosses_hole(self, start: FloatArray, end: FloatArray) -> bool:
        return bool(self._hole_interiors.intersects(shapely.LineString([start, end])))

    def _snap_to_area(self, point: FloatArray) -> FloatArray:
        """Return the area's nearest point if `point` is in a hole or just outside the area."""
        if shapely.intersects_xy(self._area, *point):
            return point
        line = shapely.shortest_line(self._area, shapely.Point(point))
        if line.length <= _SNAP_DISTANCE_M or shapely.intersects_xy(self._holes, *point):
            return np.array(line.coords[0])
        return point

    def find_path(self, start: FloatArray, end: FloatArray) -> list[FloatArray]:
        """Return the turns between `start` and `end`."""
        if (turns := self._inside_graph.find_path(start, end)) is not None:
            return turns
        first, last = self._snap_to_area(start), self._snap_to_area(end)
        turns = self._inside_graph.find_path(first, last)
        if turns is None and (turns := self._outside_graph.find_path(first, last)) is None:
            raise NoPathError(
                "a polygon of the area lies inside a hole, and cannot be reached without crossing"
                " it; connect the polygons, or plan them separately"
            )
        return [
            *[first] * (math.dist(start, first) > _EDGE_TOLERANCE_M),
            *turns,
            *[last] * (math.dist(end, last) > _EDGE_TOLERANCE_M),
        ]
