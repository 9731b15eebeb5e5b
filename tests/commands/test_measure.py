"""`uavcv measure`, against pixel fractions from Shapely and surfaces of known height."""

import csv
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from pyproj import Transformer
from rasterio.transform import Affine, from_origin

from tests.support.flights import CRS, save_shapes, to_geojson_geometry
from tests.support.scenes import make_metadata_record, make_record, save_raster, to_json_lines

SITE = {"crs": CRS, "transform": from_origin(0, 40, 0.5, 0.5)}
KEYS = ("v_mean", "v_min", "v_max", "v_std")


def to_stream(*shapes):
    features = (
        {"type": "Feature", "geometry": to_geojson_geometry(shape), "properties": {"label": "a"}}
        for shape in shapes
    )
    return to_json_lines(*features)


def compute_expected(values, transform, shape):
    rows, columns = np.indices(values.shape)
    shape = shapely.transform(shape, lambda xy: np.column_stack(~transform @ tuple(xy.T)))
    weights = shapely.area(shapely.box(columns, rows, columns + 1, rows + 1) & np.array(shape))
    is_used = (weights > 1e-9) & ~np.isnan(values)
    values, weights = values[is_used], weights[is_used]
    mean = np.average(values, weights=weights)
    return (
        mean,
        values.min(),
        values.max(),
        np.average((values - mean) ** 2, weights=weights) ** 0.5,
    )


@pytest.mark.parametrize("layout", ["strips", "tiles", "rotated", "degrees"])
def test_statistics_weight_pixels_by_covered_fraction(uavcv, layout):
    rng = np.random.default_rng(len(layout))
    stored = rng.integers(0, 9000, (40, 50)).astype("int16")
    stored[rng.random(stored.shape) < 0.2] = -1
    profile = {
        "strips": SITE,
        "tiles": SITE | {"tiled": True, "blockxsize": 16, "blockysize": 16},
        "rotated": SITE | {"transform": SITE["transform"] @ Affine.rotation(8)},
        "degrees": {"crs": "EPSG:4326", "transform": from_origin(151.2, -33.89964, 5e-6, 5e-6)},
    }[layout]
    save_raster("v.tif", stored[..., None], nodata=-1, **profile)
    with rasterio.open("v.tif", "r+") as file:
        file.scales, file.offsets = [0.01], [-3]
    disks = shapely.buffer(
        shapely.points(rng.uniform([0, 22], [22, 40], (9, 2))), rng.uniform(2, 7, 9)
    )
    ring = disks[0] - disks[0].centroid.buffer(1)
    shapes = [*disks, ring, shapely.MultiPolygon([ring, shapely.box(-99, 39, -50, 50)])]
    shapes += [shapely.box(-50, -50, 90, 90), shapely.box(9.1, 30.1, 9.9, 31.9)]
    objects = uavcv("measure --raster v=v.tif", to_stream(*shapes)).objects
    to_raster = Transformer.from_crs(CRS, profile["crs"], always_xy=True).transform
    values = np.where(stored < 0, np.nan, stored * 0.01 - 3)
    for item, shape in zip(objects, shapes, strict=True):
        shape = shapely.transform(shape, lambda xy: np.column_stack(to_raster(*xy.T)))
        expected = compute_expected(values, profile["transform"], shape)
        assert [item[key] for key in KEYS] == pytest.approx(expected, abs=1e-4)


def test_zone_across_blocks_and_band_selection(uavcv):
    values = np.random.default_rng(0).random((1100, 1100, 2), "f4")
    save_raster("v.tif", values, tiled=True, **SITE)
    save_shapes("zones.geojson", shapely.box(10, -505, 540, 30), attributes=[{"name": "north"}])
    uavcv("measure zones.geojson --raster v=v.tif#2 -o zones.csv")
    (row,) = csv.DictReader(Path("zones.csv").read_text().splitlines())
    inside = values[20:1090, 20:1080, 1].astype(float)
    expected = inside.mean(), inside.min(), inside.max(), inside.std()
    assert [float(row[key]) for key in KEYS] == pytest.approx(expected, rel=1e-6)
    assert row["name"] == "north"


def test_detected_box_excludes_adjacent_pixels(uavcv):
    values = np.full((50, 50, 1), 100, "f4")
    values[10:20, 10:30] = 7
    save_raster("v.tif", values)
    stream = to_json_lines(make_record("v.tif", [10, 10, 30, 20]), make_metadata_record("v.tif"))
    result = uavcv("measure --raster v=v.tif", uavcv("locate", stream).stdout)
    assert [result.objects[0][key] for key in KEYS] == [7, 7, 7, 0]
    assert len(result.metadata_records) == 1


def test_point_has_its_pixel_and_uncovered_object_has_null(uavcv):
    save_raster("v.tif", np.arange(100, dtype="f4").reshape(10, 10, 1), **SITE)
    stream = to_stream(shapely.Point(1.2, 38.8), shapely.box(50, 0, 52, 2))
    result = uavcv("measure --raster v=v.tif", stream)
    assert [[item[key] for key in KEYS] for item in result.objects] == [[22, 22, 22, 0], [None] * 4]
    assert result.has_message("v.tif", "1 objects")


def test_raster_without_crs_is_measured_in_pixels_of_its_image(uavcv):
    save_raster("v.tif", np.arange(12, dtype="f4").reshape(3, 4, 1), crs=None, transform=None)
    box = make_record("a.jpg", [1, 1, 3, 2])
    stream = to_json_lines(box, make_metadata_record("a.jpg", width=4, height=3))
    assert uavcv("measure --raster v=v.tif", stream).objects[0]["v_mean"] == 5.5
    stream = to_json_lines(box, make_metadata_record("a.jpg", width=8, height=6))
    assert uavcv("measure --raster v=v.tif", stream, 1).has_message("v.tif", "CRS", "8 x 6")


@pytest.mark.parametrize("slope", [0, 0.3])
@pytest.mark.parametrize("flags", ["", "--dtm dtm.tif", "--dtm feet.tif#ft"])
def test_height_is_above_sloping_ground_among_neighbors(uavcv, slope, flags):
    rng = np.random.default_rng(0)
    x, y = np.meshgrid(np.arange(0.1, 60, 0.2), np.arange(59.9, 0, -0.2))
    centers = np.mgrid[6:56:6, 6:56:6].reshape(2, -1).T
    heights = rng.uniform(2, 15, len(centers))
    canopy = sum(
        height * (np.hypot(x - cx, y - cy) < 2.4)
        for (cx, cy), height in zip(centers, heights, strict=True)
    )
    ground = 300 + slope * (x - y / 2)
    surface = (ground + canopy + rng.normal(0, 0.01, x.shape)).astype("f4")[..., None]
    save_raster("dsm.tif", surface, crs=CRS, transform=from_origin(0, 60, 0.2, 0.2))
    for name, unit_m in (("dtm.tif", 1), ("feet.tif", 0.3048)):
        terrain = ground[2::5, 2::5, None] / unit_m
        save_raster(name, terrain, crs=CRS, transform=from_origin(0, 60, 1, 1))
    stream = to_stream(*shapely.box(*(centers - 2.4).T, *(centers + 2.4).T))
    objects = uavcv(f"measure --dsm dsm.tif {flags}", stream).objects
    assert [item["height_m"] for item in objects] == pytest.approx(heights, abs=0.15)


@pytest.mark.parametrize(
    ("flags", "status", "fragments"),
    [
        ("--raster v=far.tif", 1, ["far.tif", "covers none"]),
        ("--dsm v.tif --dtm far.tif", 1, ["far.tif", "covers none"]),
        ("--dsm v.tif --dtm high.tif", 1, ["v.tif", "below high.tif", "swapped"]),
        ("--raster v=bare.tif", 1, ["bare.tif", "no CRS"]),
        ("--raster v=rgb.tif", 1, ["rgb.tif#1"]),
        ("--raster v=rgb.tif#4", 1, ["rgb.tif", "no band 4"]),
        ("--raster v=absent.tif", 1, ["absent.tif"]),
        ("--dtm v.tif", 2, ["--dsm"]),
    ],
)
def test_unusable_raster_is_named_and_nothing_is_written(uavcv, flags, status, fragments):
    pixels = np.ones((80, 80, 1), "f4")
    save_raster("v.tif", pixels, **SITE)
    save_raster("high.tif", pixels + 5, **SITE)
    save_raster("far.tif", pixels)
    save_raster("bare.tif", pixels, crs=None)
    save_raster("rgb.tif", pixels.repeat(3, axis=2), **SITE)
    result = uavcv(f"measure {flags} -o out.gpkg", to_stream(shapely.box(1, 1, 9, 9)), status)
    assert result.has_message(*fragments)
    assert not Path("out.gpkg").exists()
