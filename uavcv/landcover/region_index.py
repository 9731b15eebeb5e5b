"""A spatial index of one image's land cover regions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.detections import Detections
from uavcv.core.polygons import (
    GeometryArray,
    compute_intersection_areas,
    extract_polygons,
    repair_polygons,
    round_coordinates,
    snap_to_grid,
)

PairFilter = Callable[[IndexArray, IndexArray], BoolArray]
"""Selects among pairs of a shape index and a region index."""
Overlay = Callable[[shapely.Geometry, shapely.Geometry], shapely.Geometry]

# The vertex limits of a fragment. Clipping to a box is far cheaper than a polygon's overlay.
_MAX_VERTICES_FOR_POLYGONS, _MAX_VERTICES_FOR_BOXES = 200, 4000
# GEOS can clip wrongly if a vertex lies on the rectangle, or an edge passes through its corner.
_INSETS_PX = np.array([1, 1.13, -1.31, -1.73]) * 1e-9


class RegionIndex:
    """Valid regions, subdivided near `detections` so that a large one is cheap to intersect."""

    def __init__(self, regions: Detections, classes: list[str], detections: Detections) -> None:
        self.class_ids, self.shapes = regions.get_class_ids(classes), regions.geometries
        self.areas = shapely.area(self.shapes)
        labels = np.array(classes, object)[self.class_ids]
        self.regions = replace(regions, labels=labels, scores=np.nan_to_num(regions.scores, nan=1))
        self._has_only_boxes = not detections.has_polygon.any()
        max_vertices = (
            _MAX_VERTICES_FOR_BOXES if self._has_only_boxes else _MAX_VERTICES_FOR_POLYGONS
        )
        fragments, self._region_indices = _subdivide_shapes(
            self.shapes, shapely.STRtree(detections.geometries), max_vertices
        )
        self._fragments = fragments if self._has_only_boxes else repair_polygons(fragments)
        self._tree = shapely.STRtree(self._fragments)

    def intersect_shapes(
        self, shapes: GeometryArray, is_pair_used: PairFilter = lambda shapes, regions: shapes >= 0
    ) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Return parallel arrays of shape index, region index and intersection area."""
        pairs = self._tree.query(shapes)
        shape_indices, fragment_indices = pairs[
            :, is_pair_used(pairs[0], self._region_indices[pairs[1]])
        ]
        compute_areas = (
            _compute_clipped_areas if self._has_only_boxes else compute_intersection_areas
        )
        intersections = compute_areas(shapes[shape_indices], self._fragments[fragment_indices])
        overlaps = intersections > 0
        region_indices = self._region_indices[fragment_indices[overlaps]]
        return shape_indices[overlaps], region_indices, intersections[overlaps]

    def subtract_shapes(
        self, shapes: GeometryArray, class_mask: BoolArray, region_mask: BoolArray
    ) -> tuple[GeometryArray, BoolArray]:
        """Subtract the shapes from the regions in `region_mask`. Also return which changed.

        `class_mask`, of shape (shapes, classes), restricts each shape to some classes.
        """
        shape_indices, region_indices, _ = self.intersect_shapes(
            shapes,
            lambda rows, regions: class_mask[rows, self.class_ids[regions]] & region_mask[regions],
        )
        return _overlay_pairs(
            self.shapes, region_indices, shapes, shape_indices, shapely.difference
        )

    def overlay_detections(
        self,
        detections: Detections,
        shapes: GeometryArray,
        rows: IndexArray,
        regions: IndexArray,
        operation: Overlay,
    ) -> Detections:
        """Apply `operation` to detection `rows[i]` and its `regions[i]`, unless nothing remains."""
        shape_indices, fragment_indices = self._tree.query(shapes)
        count = len(self.shapes)
        is_selected = np.isin(
            shape_indices * count + self._region_indices[fragment_indices], rows * count + regions
        )
        fragments = repair_polygons(self._fragments) if self._has_only_boxes else self._fragments
        polygons, is_clipped = _overlay_pairs(
            shapes, shape_indices[is_selected], fragments, fragment_indices[is_selected], operation
        )
        return detections.with_geometry(
            detections.boxes, polygons, is_clipped & ~shapely.is_empty(polygons)
        )


def _compute_clipped_areas(boxes: GeometryArray, shapes: GeometryArray) -> FloatArray:
    """As `compute_intersection_areas`, for axis-aligned `boxes`."""
    areas, bounds = np.zeros(len(boxes)), shapely.bounds(boxes) + _INSETS_PX
    for row in np.flatnonzero((bounds[:, :2] < bounds[:, 2:]).all(axis=1)).tolist():
        areas[row] = shapely.area(shapely.clip_by_rect(shapes[row], *bounds[row].tolist()))
    return areas.round(6)  # Removes the effect of the insets, so that ties at a threshold hold.


def _subdivide_shapes(
    shapes: GeometryArray, query_tree: shapely.STRtree, max_vertices: int
) -> tuple[GeometryArray, IndexArray]:
    """Bisect shapes near `query_tree` into small fragments, each with its shape's index."""
    fragments, shape_indices = [], []
    nearby = np.unique(query_tree.query(shapes)[0])
    pending = list(zip(nearby, shapes[nearby], strict=True))
    while pending:
        index, shape = pending.pop()
        if not len(query_tree.query(shape)):
            continue
        bounds = shapely.bounds(shape)
        axis = int((bounds[2:] - bounds[:2]).argmax())
        if shapely.get_num_coordinates(shape) <= max_vertices or np.ptp(bounds[axis::2]) < 4:
            fragments.append(shape)
            shape_indices.append(index)
            continue
        low, high = bounds + np.array([[-1, -1, 1, 1]] * 2)
        # Cut off the pixel grid, so that no polygon edge lies along the cut.
        low[axis + 2] = high[axis] = np.floor(bounds[axis::2].mean()) + 0.4321
        pending += [(index, shapely.clip_by_rect(shape, *half)) for half in (low, high)]
    return np.fromiter(fragments, object, len(fragments)), np.array(shape_indices, np.intp)


def _overlay_pairs(
    shapes: GeometryArray,
    rows: IndexArray,
    others: GeometryArray,
    other_rows: IndexArray,
    operation: Overlay,
) -> tuple[GeometryArray, BoolArray]:
    """Apply `operation` to each shape and the union of its `others`. Also return which changed."""
    operands = defaultdict[int, set[int]](set)
    for row, other_row in zip(rows.tolist(), other_rows.tolist(), strict=True):
        operands[row].add(other_row)
    polygons = shapes.copy()
    is_clipped = np.isin(np.arange(len(shapes)), rows)
    for row, indices in operands.items():
        polygons[row] = extract_polygons(
            operation(shapes[row], shapely.union_all(others[sorted(indices)]))
        )
    # Most results are already on the grid, and snapping a large polygon is slow.
    points, shape_indices = shapely.get_coordinates(polygons[is_clipped], return_index=True)
    is_off_grid = (np.abs(points - points.round(2)) > 1e-9).any(axis=1)
    off_grid_rows = np.flatnonzero(is_clipped)[np.unique(shape_indices[is_off_grid])]
    polygons[off_grid_rows] = snap_to_grid(polygons[off_grid_rows], 0.01)
    polygons[is_clipped] = round_coordinates(polygons[is_clipped])
    return polygons, is_clipped
