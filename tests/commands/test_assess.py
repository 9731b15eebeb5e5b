"""Tests of `assess` against hand-computed values and Shapely unions."""

import csv
import re
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely

from tests.support.flights import (
    make_located_record,
    make_orchard,
    save_shapes,
    simulate_flight,
    to_geojson_geometry,
)
from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_scene,
    save_raster,
    to_json_lines,
)
from uavcv.analysis.clipping import Edges, ZoneClipper
from uavcv.analysis.covered_area import compute_covered_area
from uavcv.core.shape_array import ShapeArray

FOOTPRINT_RECORD = make_metadata_record(
    "ortho.tif", footprint=to_geojson_geometry(shapely.box(0, 0, 150, 100))
)


@pytest.fixture
def plots():
    """Save four plots: surveyed, half surveyed, not surveyed, and surveyed but empty."""
    shapes = [
        shapely.box(0, 0, 100, 100),
        shapely.box(100, 0, 200, 100),
        shapely.box(200, 0, 300, 100),
    ]
    names = [
        {"name": "=A1", "count": "mine"},
        {"name": "B", "Yield_t_ha": "0,02"},
        {"name": "C"},
        {"name": "D"},
    ]
    save_shapes("plots.geojson", *shapes, shapely.box(60, 60, 90, 90), attributes=names)


def get_columns(result, *keys):
    return [[item["properties"][key] for key in keys] for item in result.features]


def test_counts_density_and_cover_use_surveyed_area(uavcv, plots):
    stream = to_json_lines(
        make_located_record(20, 20, 10),
        make_located_record(25, 20, 10),
        make_located_record(101, 50, 10, "Bush"),
        make_located_record(120, 9, 5, "bush"),
        FOOTPRINT_RECORD,
    )
    result = uavcv("assess --zones plots.geojson", stream)
    keys = ("flown", "count", "count_tree", "count_Bush", "per_ha", "cover", "cover_tree")
    expected = [
        [1, 2, 2, 0, 2, 0.019, 0.015],
        [0.5, 2, 0, 2, 4, 0.017, 0],
        [0, *[None] * 6],
        [1, *[0] * 6],
    ]
    assert get_columns(result, *keys) == [pytest.approx(row, abs=2e-4) for row in expected]
    assert result.features[0]["properties"]["zone_count"] == "mine"
    uavcv("assess --zones plots.geojson -o a.csv --heatmap a.png", stream)
    with Path("a.csv").open() as file:
        assert [(row["name"], row["count"]) for row in csv.DictReader(file)][::2] == [
            ("'=A1", "2"),
            ("C", ""),
        ]
    uavcv("assess --zones plots.geojson -o a.gpkg", stream)
    assert pyogrio.read_info("a.gpkg")["features"] == 4 and Path("a.png").exists()


def test_grid_counts_objects_once(uavcv):
    points = np.random.default_rng(0).uniform([1, 1], [149, 99], (500, 2))
    cells = uavcv(
        "assess --grid 25",
        to_json_lines(*(make_located_record(*item) for item in points), FOOTPRINT_RECORD),
    )
    areas, surveyed_fractions, counts = zip(
        *get_columns(cells, "area_m2", "flown", "count"), strict=True
    )
    assert areas == pytest.approx([625] * len(areas), 2e-3) and sum(filter(None, counts)) == 500
    assert np.dot(areas, surveyed_fractions) == pytest.approx(15_000, 2e-3)
    assert uavcv("assess --grid 0.01", to_json_lines(FOOTPRINT_RECORD), status=2).has_message(
        "cells"
    )
    assert uavcv("assess --grid 10").stdout == ""


def test_fruit_loss_computes_mass_fraction_and_value(uavcv, plots):
    stream = to_json_lines(
        *(make_located_record(x, 9) for x in (5, 15, 25, 35, 110)), FOOTPRINT_RECORD
    )
    options = (
        "--zones plots.geojson --model fruit-loss --yield 0.01 --price 2 --set found_share=0.8"
    )
    actual = get_columns(
        uavcv(f"assess {options} --fruit-kg 0.2", stream), "loss_kg", "loss_share", "loss_value"
    )
    assert actual == [
        pytest.approx(row, abs=1e-3)
        for row in ([1, 0.1, 2], [0.25, 0.025, 0.5], [None] * 3, [0] * 3)
    ]
    assert uavcv(f"assess {options}", stream, status=2).has_message("--fruit-kg")


def test_wildfire_accepts_paper_class_names(uavcv, plots):
    labels = ["Alive Tree"] * 6 + ["Dead Tree"] * 2 + ["Beetle Fire Tree", "Debris"]
    stream = to_json_lines(
        *(make_located_record(5 * n + 5, 9, label=item) for n, item in enumerate(labels)),
        make_located_record(110, 9, label="Debris"),
        FOOTPRINT_RECORD,
    )
    command = "assess --zones plots.geojson --model wildfire"
    assert get_columns(uavcv(command, stream), "share_dead", "risk", "level") == [
        [0.2, 0.4, "high"],
        [0, 1, "extreme"],
        [None] * 3,
        [0, 0, "low"],
    ]
    assert (
        get_columns(uavcv(f"{command} --set debris=0.1 --set levels=0.1,0.5,0.9", stream), "level")[
            :2
        ]
        == [["moderate"]] * 2
    )
    assert uavcv(
        command, to_json_lines(make_located_record(5, 5), FOOTPRINT_RECORD), status=1
    ).has_message("--rename")
    uavcv(f"{command} --heatmap a.svg", stream)
    svg_text = Path("a.svg").read_text()
    assert [svg_text.count(f"<!-- {item} -->") for item in ("high", "moderate")] == [2, 1]


@pytest.mark.parametrize("profile", [{"nodata": 0}, {}])
def test_nodata_border_is_not_surveyed(uavcv, run_detect, profile):
    pixels = make_scene(400, 200, [[30, 30, 60, 60]])
    pixels[:, 200:] = 0
    run_detect(f"{save_raster('a.tif', pixels, **profile)} -o a.geojson")
    counts = [row[0] for row in get_columns(uavcv("assess a.geojson --grid 10"), "count")]
    assert counts == [1, 0, 0, 0]


def test_missing_location_footprint_or_overlap_is_reported(uavcv, plots):
    command = "assess --zones plots.geojson"
    assert uavcv(command, to_json_lines(make_record("a.jpg", [0, 0, 9, 9])), status=1).has_message(
        "uavcv locate"
    )
    without_footprint = uavcv(command, to_json_lines(make_located_record(5, 5)))
    assert without_footprint.has_message("--flown") and get_columns(without_footprint, "count") == [
        [1],
        [None],
        [None],
        [None],
    ]
    save_shapes("far.geojson", shapely.box(900, 900, 950, 950))
    assert uavcv(
        "assess --zones far.geojson",
        to_json_lines(make_located_record(5, 5), FOOTPRINT_RECORD),
        status=1,
    ).has_message("CRS")


def test_covered_area_is_within_one_percent_of_union():
    rng = np.random.default_rng(0)
    discs = shapely.buffer(shapely.points(rng.uniform(0, 30, (300, 2))), rng.uniform(0.3, 3, 300))
    shapes, groups = (
        shapely.difference(discs, shapely.buffer(discs, -1)),
        rng.integers(0, 3, 300),
    )
    unions = [shapely.union_all(shapes[groups == n]).area for n in range(4)]
    edges = Edges.from_shapes(shapes, np.arange(300))
    assert compute_covered_area([edges], groups, 4, 64) == pytest.approx(unions, 0.01)


def test_clipping_and_centroids_match_shapely_for_random_quadrilaterals():
    shapes, zones = shapely.polygons(np.random.default_rng(0).uniform(0, 9, (2, 900, 4, 2)))
    zones, indices = shapely.convex_hull(zones), np.arange(900)
    array, clipper = ShapeArray.from_shapes(shapes), ZoneClipper(zones)
    centroids = shapely.get_coordinates(shapely.centroid(shapes))
    assert array.centroids == pytest.approx(centroids)
    is_inside = shapely.contains_xy(zones, *centroids.T)
    assert (clipper.contains_points(centroids, indices) == is_inside).all()
    areas = compute_covered_area([clipper.clip(array, indices, indices)], indices, 900, 8)
    expected = shapely.area(shapely.intersection(shapely.make_valid(shapes), zones))
    is_valid = shapely.is_valid(shapes)
    assert areas[is_valid] == pytest.approx(expected[is_valid], abs=1e-9)


def test_sparse_grid_omits_cells_without_objects_or_footprint(uavcv):
    records = make_located_record(5, 5), make_located_record(9000, 9000)
    cells = uavcv("assess --grid 10", to_json_lines(*records))
    (first, second) = get_columns(cells, "count", "row", "column")
    assert (first[:2], second[::2]) == ([1, 0], [1, 0]) and min(first[2], second[1]) > 850
    cells = uavcv("assess --grid 10", to_json_lines(*records, FOOTPRINT_RECORD))
    areas, fractions, counts = zip(*get_columns(cells, "area_m2", "flown", "count"), strict=True)
    assert len(areas) < 200 and sum(filter(None, counts)) == 2
    assert np.dot(areas, fractions) == pytest.approx(15_000, 2e-3)


def test_zone_attribute_sets_yield_for_multiple_outputs(uavcv):
    shapes = shapely.box(0, 0, 100, 100), shapely.MultiPolygon([shapely.box(300, 0, 400, 100)])
    save_shapes("p.geojson", *shapes, attributes=[{"Rendement": 2, "found_shar": 0.5}, {}])
    command = "assess --zones p.geojson --model fruit-loss --fruit-kg 1 --attribute yield_t_ha="
    uavcv(
        f"{command}rendement -o a.csv -o a.gpkg",
        stream := to_json_lines(make_located_record(5, 5), FOOTPRINT_RECORD),
    )
    assert next(csv.DictReader(Path("a.csv").read_text().splitlines()))["loss_share"] == "0.001"
    layer = pyogrio.read_info("a.gpkg")
    assert dict(zip(layer["fields"], layer["dtypes"], strict=True))["count"] == "int64"
    assert layer["geometry_type"] == "MultiPolygon"
    assert uavcv(f"{command}harvest", stream, status=1).has_message("harvest", "rendement")


def test_overlapping_photos_are_merged_in_assess_and_report(uavcv):
    stream, expected = simulate_flight("flight", make_orchard(9), 1, 3, gps_m=1, yaw_deg=2)
    save_shapes("all.geojson", shapely.box(-90, -90, 90, 90))
    located = uavcv("locate", stream).stdout
    assert get_columns(uavcv("assess --zones all.geojson", located), "count") == [[len(expected)]]
    uavcv("report -o a.html", located)
    scores = re.search(r'"score":\{"values":\[(.*?)\]', Path("a.html").read_text())[1]
    assert len(scores.split(",")) == len(expected)
    Path("flight/1.jpg").unlink()
    assert uavcv("assess --zones all.geojson", located, status=1).has_message(
        "1.jpg", "--no-register"
    )


@pytest.mark.parametrize(
    ("second_run", "expected_count"),
    [
        (
            [
                make_located_record(5.1, 5, image="b.tif"),
                make_located_record(9, 9, image="b.tif"),
                make_metadata_record("b.tif"),
            ],
            2,
        ),
        ([make_located_record(5, 5), FOOTPRINT_RECORD], 1),
        ([make_located_record(5, 5, label="car"), FOOTPRINT_RECORD], 2),
    ],
    ids=["other raster", "repeated run", "other model"],
)
def test_overlapping_rasters_and_repeated_runs_count_once(uavcv, plots, second_run, expected_count):
    result = uavcv(
        "assess --zones plots.geojson",
        to_json_lines(make_located_record(5, 5), FOOTPRINT_RECORD, *second_run),
    )
    assert get_columns(result, "count")[0] == [expected_count]


def test_unlocated_objects_fail_unless_allowed(uavcv, plots):
    unlocated = make_record("a.jpg", [0, 0, 9, 9], unplaced="it reaches past dem.tif")
    stream = to_json_lines(
        make_located_record(5, 5), FOOTPRINT_RECORD, unlocated, make_metadata_record("a.jpg")
    )
    assert uavcv("assess --zones plots.geojson", stream, status=1).has_message("a.jpg", "dem.tif")
    assert get_columns(uavcv("assess --zones plots.geojson --allow-unplaced", stream), "count")[
        0
    ] == [1]


def test_models_reject_classes_of_unknown_meaning(uavcv, plots):
    labels = ["Spruce"] * 3 + ["dead spruce", "car"]
    stream = to_json_lines(
        *(make_located_record(5 * n + 5, 9, label=name) for n, name in enumerate(labels)),
        FOOTPRINT_RECORD,
    )
    wildfire = "assess --zones plots.geojson --model wildfire"
    assert uavcv(wildfire, stream, status=1).has_message("car", "--rename")
    assert get_columns(uavcv(f"{wildfire} --rename car=debris", stream), "risk")[0] == [0.4]
    fruit = "assess --zones plots.geojson --model fruit-loss --fruit-kg 2"
    assert uavcv(fruit, stream, status=1).has_message("car", "--label")
    assert get_columns(uavcv(f"{fruit} --label spruce", stream), "loss_kg")[0] == [6]
