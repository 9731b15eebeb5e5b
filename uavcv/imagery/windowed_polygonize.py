"""Streaming polygonization of a windowed raster. Each region is yielded once it is complete."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import shapely

from uavcv.core.boxes import Array
from uavcv.core.jobs import map_ordered
from uavcv.core.polygons import Geometry, GeometryArray
from uavcv.imagery.polygonize import Regions, polygonize
from uavcv.imagery.windows import Window

MAX_VERTICES = 250_000
"""Larger regions stay split, since one that spans a whole map could exhaust memory."""


@dataclass(eq=False)
class _PartialRegion:
    value: int
    fragments: list[Geometry]
    vertex_count: int
    parent: _PartialRegion | None = None

    @property
    def root(self) -> _PartialRegion:
        region = self
        while region.parent:
            region = region.parent
        return region

    def merge(self, other: _PartialRegion) -> None:
        is_within_limit = self.vertex_count + other.vertex_count <= MAX_VERTICES
        if other is not self and other.value == self.value and is_within_limit:
            self.fragments += other.fragments
            self.vertex_count += other.vertex_count
            other.fragments, other.parent = [], self

    @property
    def polygon(self) -> Geometry:
        """The union of the fragments. Holes never cross a window boundary, so they are excluded."""
        if len(self.fragments) == 1:
            return self.fragments[0]
        rings = [shapely.get_rings(fragment) for fragment in self.fragments]
        merged = shapely.union_all(
            shapely.polygons([fragment_rings[0] for fragment_rings in rings])
        )
        shell, *gaps = shapely.get_rings(shapely.simplify(merged, 0, preserve_topology=False))
        holes = [*gaps, *(hole for fragment_rings in rings for hole in fragment_rings[1:])]
        return shapely.polygons(shell, holes or None)


def polygonize_windows(
    parts: Iterable[tuple[Window, Array]], bounds: Window, jobs: int = 1
) -> Iterator[Regions]:
    """Yield batches of regions, as `polygonize` finds them, for windows in row-major order."""

    def trace_window(part: tuple[Window, Array]) -> tuple[Window, Regions]:
        return part[0], polygonize(part[1], part[0].x0, part[0].y0)

    results = map_ordered(trace_window, parts, jobs) if jobs > 1 else map(trace_window, parts)
    above, left = np.full(bounds.width, None), np.full(0, None)
    open_regions: list[_PartialRegion] = []
    for window, (polygons, class_values) in results:
        if window == bounds:
            yield Regions(polygons, class_values)
            continue
        is_on_boundary = ((shapely.bounds(polygons) == window) & np.not_equal(window, bounds)).any(
            axis=1
        )
        yield Regions(polygons[~is_on_boundary], class_values[~is_on_boundary])
        fragments = [
            _PartialRegion(int(class_value), [polygon], int(shapely.get_num_coordinates(polygon)))
            for polygon, class_value in zip(
                polygons[is_on_boundary], class_values[is_on_boundary], strict=True
            )
        ]
        x0, _, x1, y1 = window
        first, top, last, bottom = _iter_edge_fragments(window, polygons[is_on_boundary], fragments)
        adjacent_pairs = [*zip(above[x0:x1], top, strict=True), *zip(left, first, strict=False)]
        for earlier, later in dict.fromkeys(adjacent_pairs):
            if earlier and later:
                earlier.root.merge(later.root)
        open_regions += fragments
        above[x0:x1], left = bottom, last if x1 < bounds.x1 else last[:0]
        if x1 == bounds.x1:
            unfinished = {region.root for region in above if region and y1 < bounds.y1}
            yield from _iter_batches(
                [region for region in open_regions if region.fragments and region not in unfinished]
            )
            open_regions = [region for region in open_regions if region in unfinished]


def _iter_edge_fragments(
    window: Window, polygons: GeometryArray, fragments: list[_PartialRegion]
) -> Iterator[Array]:
    """Yield the fragment, or None, at each pixel of the left, top, right and bottom edge."""
    points, indices = shapely.get_coordinates(
        shapely.get_exterior_ring(polygons), return_index=True
    )
    for axis, position in zip((0, 1, 0, 1), window, strict=True):
        edge = np.full((window.height, window.width)[axis], None)
        is_on_edge, offsets = points[:, axis] == position, points[:, 1 - axis] - window[1 - axis]
        for row in np.flatnonzero(is_on_edge[:-1] & is_on_edge[1:] & (np.diff(indices) == 0)):
            start, stop = sorted(map(int, offsets[row : row + 2]))
            edge[start:stop] = fragments[indices[row]]
        yield edge


def _iter_batches(finished: list[_PartialRegion]) -> Iterator[Regions]:
    batch_indices = np.cumsum([region.vertex_count for region in finished]) // MAX_VERTICES
    for batch in (
        np.split(np.array(finished), np.flatnonzero(np.diff(batch_indices)) + 1) if finished else ()
    ):
        polygons = np.fromiter((region.polygon for region in batch), object, len(batch))
        yield Regions(polygons, np.array([region.value for region in batch]))
        for region in batch:
            region.fragments = []
