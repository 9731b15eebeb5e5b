"""`RegionIndex`, against Shapely's overlay."""

import numpy as np
import pytest
import shapely

from uavcv.core.detections import Detections
from uavcv.imagery.polygonize import polygonize
from uavcv.landcover.region_index import RegionIndex


def make_raster_regions(rng):
    """The largest region has more vertices than a fragment, and many holes."""
    return polygonize((rng.random((150, 150)) > 0.3).astype(np.uint8)).polygons


def make_diagonal_regions(rng):
    rings = shapely.polygons(rng.integers(0, 20, (30, 6, 2)))
    shapes = shapely.make_valid(rings, method="structure", keep_collapsed=False)
    return shapes[shapely.area(shapes) > 0]


@pytest.mark.parametrize("make_regions", [make_raster_regions, make_diagonal_regions])
@pytest.mark.parametrize("seed", [0, 3, 17])
def test_box_intersections_are_exact_where_edges_coincide(make_regions, seed):
    rng = np.random.default_rng(seed)
    shapes, corners = make_regions(rng), rng.integers(0, 20, (25, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 12, (25, 2))])
    detections = Detections.from_arrays(boxes, ["a"] * 25)
    regions = Detections.from_arrays(shapely.bounds(shapes), ["a"] * len(shapes), polygons=shapes)
    *pairs, areas = RegionIndex(regions, ["a"], detections).intersect_shapes(detections.geometries)
    actual = np.zeros((len(detections), len(regions)))
    np.add.at(actual, tuple(pairs), areas)
    expected = shapely.area(shapely.intersection(detections.geometries[:, None], shapes))
    assert actual == pytest.approx(expected, abs=1e-5)
