"""Seeded property tests of polygons, run-length encoding and rings, against pycocotools."""

import json

import cv2
import numpy as np
import pytest
import shapely
from pycocotools import mask as cocomask

from uavcv.core import polygons
from uavcv.core.detections import Detections
from uavcv.core.polygons import PolygonRings
from uavcv.imagery.polygonize import polygonize, polygonize_mask, rasterize
from uavcv.imagery.windows import Window
from uavcv.labels.formats import rle

pytestmark = pytest.mark.parametrize("seed", range(25))


def make_random_mask(seed):
    """Return a mask with holes, islands, and parts that touch at corners and at the border."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 50, 2)
    mask = cv2.GaussianBlur(rng.random((height, width)), (0, 0), rng.uniform(0.1, 2)) > 0.5
    mask[tuple(rng.integers((height, width)))] = True
    return mask, Window(0, 0, int(width), int(height))


def test_polygonize_rasterize_round_trip(seed):
    mask, bounds = make_random_mask(seed)
    polygon = polygonize_mask(mask)
    assert polygon.area == mask.sum()
    assert polygons.is_pixel_aligned(polygon, bounds)
    assert (rasterize([polygon], [1], bounds) == mask).all()


def test_rle_matches_pycocotools(seed):
    mask, bounds = make_random_mask(seed)
    reference = cocomask.encode(np.asfortranarray(mask, np.uint8))
    packed, uncompressed = (
        rle.encode_rle(polygonize_mask(mask), *bounds[2:], packed) for packed in (True, False)
    )
    assert packed["counts"] == reference["counts"].decode()
    assert cocomask.frPyObjects(uncompressed, *mask.shape)["counts"] == reference["counts"]
    for encoding in (packed, uncompressed):
        assert (rasterize([rle.decode_rle(encoding)], [1], bounds) == mask).all()


def test_ring_round_trip_preserves_parts_and_holes(seed):
    mask, bounds = make_random_mask(seed)
    ring = polygons.to_ring(polygonize_mask(mask))
    restored = polygons.from_ring(ring)
    assert shapely.Polygon(ring).area == restored.area == mask.sum()
    assert (rasterize([restored], [1], bounds) == mask).all()


def test_clipped_areas_sum_to_polygon_area(seed):
    rng = np.random.default_rng(seed)
    polygon = shapely.Point(rng.uniform(10, 50, 2)).buffer(9) - shapely.box(25, 25, 32, 35)
    detections = Detections.from_arrays([polygon.bounds], ["a"], polygons=[polygon])
    x, y = rng.uniform(0, 60, 2)
    quadrants = [(0, 0, x, y), (x, 0, 60, y), (0, y, x, 60), (x, y, 60, 60)]
    assert sum(detections.clip(bounds).geometry_areas[0] for bounds in quadrants) == pytest.approx(
        polygon.area, abs=0.01
    )


def test_rings_match_shapely_geojson_with_and_without_orientation(seed):
    mask = np.random.default_rng(seed).random((14, 14)) < 0.7
    shapes = np.array([None, *polygonize(mask.view(np.uint8)).polygons, polygonize_mask(mask)])
    shapes = np.concatenate([shapes, shapely.reverse(shapes)])
    rings = PolygonRings.from_geometries(shapes)
    for actual, expected in ((rings, shapes), (rings.orient(), shapely.orient_polygons(shapes))):
        texts = [shapely.to_geojson(shapely.get_parts(shape)) for shape in expected]
        assert actual.to_coordinates() == [[json.loads(t)["coordinates"] for t in r] for r in texts]
