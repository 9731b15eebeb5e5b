"""The object stream, its file formats, and `filter`."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely

from tests.support.flights import save_shapes
from tests.support.plantations import make_survey
from tests.support.scenes import (
    make_feature_collection,
    make_metadata_record,
    make_record,
    make_scene,
    save_raster,
    to_json_lines,
)

SMALL, LARGE = [5, 5, 15, 15], [50, 50, 90, 90]


@pytest.fixture
def detect_result(run_detect):
    return run_detect(save_raster("a.tif", make_scene(96, 96, [SMALL, LARGE])))


def test_object_and_metadata_records_have_expected_fields(detect_result):
    assert detect_result.objects[0] == {
        "image": "a.tif",
        "label": "tree",
        "score": 0.9,
        "box": SMALL,
        "area_px": 100,
        "area_m2": pytest.approx(1, rel=0.002),
    }
    metadata_record = detect_result.features[-1]
    assert (
        metadata_record["geometry"],
        metadata_record["properties"].pop("footprint")["type"],
    ) == (None, "Polygon")
    expected_properties = {
        "width": 96,
        "height": 96,
        "classes": ["tree"],
        "threshold": 0.25,
        "cutoff": 0.25,
    }
    assert metadata_record == make_metadata_record("a.tif", **expected_properties)


def test_stream_passes_through_unchanged(uavcv, detect_result):
    assert uavcv("filter", detect_result.stdout).stdout == detect_result.stdout
    custom_record = make_record("a.jpg", SMALL, area_px=7, notes={"by": ["é", None]}) | {"id": 4}
    assert uavcv(
        "filter", to_json_lines(custom_record, make_metadata_record("a.jpg", pilot="x"))
    ).features == [
        custom_record,
        make_metadata_record("a.jpg", pilot="x"),
    ]
    assert uavcv("filter", "").stdout == ""


@pytest.mark.parametrize(
    ("options", "boxes"),
    [
        ("--min-area 101px", [LARGE]),
        ("--min-area 100px", [SMALL, LARGE]),
        ("--min-area 2m2", [LARGE]),
        ("--max-area 2m2", [SMALL]),
        ("--min-score 0.95", []),
        ("--label TREE --label car", [SMALL, LARGE]),
        ("--rename tree=oak --label oak --min-score 0.9", [SMALL, LARGE]),
    ],
)
def test_filter_options_select_objects(uavcv, detect_result, options, boxes):
    result = uavcv(f"filter {options}", detect_result.stdout)
    assert (result.boxes, len(result.metadata_records)) == (boxes, 1)


def test_min_score_updates_cutoff_and_misspelled_label_fails(uavcv, detect_result):
    assert (
        uavcv("filter --min-score 0.5", detect_result.stdout).metadata_records[0]["cutoff"] == 0.5
    )
    assert uavcv("filter --label tre", detect_result.stdout, 1).has_message("tre", "tree")


def test_within_selects_objects_in_polygon(uavcv, detect_result):
    ring = detect_result.features[1]["geometry"]["coordinates"][0]
    Path("plot.geojson").write_text(make_feature_collection(ring))
    uavcv("filter plot.geojson -o plot.gpkg")
    for name in ("plot.geojson", "plot.gpkg"):
        assert uavcv(f"filter --within {name}", detect_result.stdout).boxes == [LARGE]
    assert len(uavcv("filter plot.geojson --min-area 15.9m2 --max-area 16.1m2").objects) == 1


def test_metric_area_filter_rejects_unlocated_objects(uavcv, detect_result):
    result = uavcv(
        "filter --min-area 2m2",
        to_json_lines(make_record("b.jpg", SMALL), make_metadata_record("b.jpg"))
        + detect_result.stdout,
        1,
    )
    assert result.has_message("b.jpg", "no location")
    assert result.boxes == [LARGE]
    assert uavcv("filter --min-area 2", detect_result.stdout, 2).has_message("unit")


def test_failed_images_and_truncated_streams_exit_1(uavcv, detect_result):
    result = uavcv(
        "filter", to_json_lines(make_metadata_record("b.jpg", "failed")) + detect_result.stdout, 1
    )
    assert result.has_message("b.jpg")
    assert [c["status"] for c in result.metadata_records] == ["failed", "ok"]
    incomplete_stream = to_json_lines(make_record("c.jpg", SMALL))
    for tail in (incomplete_stream, incomplete_stream[:40]):
        result = uavcv("filter", detect_result.stdout + tail, 1)
        assert result.has_message("truncated")
        assert [c["status"] for c in result.metadata_records] == ["ok", "failed"]


@pytest.mark.parametrize("suffix", ["geojson", "gpkg", "csv", "kml", "geojsonl"])
def test_output_formats_round_trip_deterministically(uavcv, detect_result, suffix):
    for name in ("x", "y"):
        uavcv(f"filter -o {name}.{suffix}", detect_result.stdout)
    assert Path(f"x.{suffix}").read_bytes() == Path(f"y.{suffix}").read_bytes()
    assert uavcv(f"filter x.{suffix}").objects == detect_result.objects
    uavcv(f"filter -o none.{suffix}", "")
    assert uavcv(f"filter none.{suffix}").stdout == ""


@pytest.mark.parametrize("suffix", ["geojson", "gpkg", "kml"])
def test_gdal_reads_only_object_records(uavcv, detect_result, suffix):
    uavcv(f"filter -o x.{suffix}", detect_result.stdout)
    info = pyogrio.read_info(f"x.{suffix}", force_total_bounds=True)
    assert (info["features"], info["crs"]) == (2, "EPSG:4326")
    assert info["total_bounds"][:2] == pytest.approx((-81.992, 29.691), abs=0.002)


def test_labels_are_escaped_in_csv_and_kml(uavcv, detect_result):
    label = "=1+1</name><b>&"
    stream = detect_result.stdout.replace('"tree"', json.dumps(label))
    for name in ("x.csv", "x.kml"):
        uavcv(f"filter -o {name}", stream)
        assert uavcv(f"filter {name}").objects[0]["label"] == label
    row = next(csv.DictReader(Path("x.csv").read_text().splitlines()))
    assert (row["label"], float(row["longitude"]) < 0) == (f"'{label}", True)


def test_ground_outside_within_does_not_count_as_surveyed(uavcv):
    points = (np.arange(5, 100, 10) + 1j * np.arange(5, 100, 10)[:, None]).ravel()
    survey = make_survey(points, footprint=shapely.box(0, 0, 100, 100))
    save_shapes("west.geojson", shapely.box(-10, -10, 50, 110))
    save_shapes("south.geojson", shapely.box(-10, -10, 110, 50))
    save_shapes("zones.geojson", shapely.box(0, 0, 100, 100), shapely.box(60, 0, 100, 100))
    west = uavcv("filter --within west.geojson", survey).stdout
    southwest = uavcv("filter --within south.geojson", west).stdout
    for stream, fraction in ((west, 0.5), (southwest, 0.25)):
        whole, east = (
            zone["properties"] for zone in uavcv("assess --zones zones.geojson", stream).features
        )
        assert (whole["flown"], whole["per_ha"]) == pytest.approx((fraction, 100), rel=0.01)
        assert east["count"] is None
    Path("before.geojsonl").write_text(survey)
    changes = Counter(
        item["change"] for item in uavcv("diff before.geojsonl - --max-shift 2", west).objects
    )
    assert changes == {"matched": 50, "unobserved": 50}


def test_within_that_misses_a_raster_leaves_no_surveyed_ground(uavcv, detect_result):
    save_shapes("far.geojson", shapely.box(5000, 5000, 5100, 5100))
    stream = uavcv("filter --within far.geojson", detect_result.stdout).stdout
    assert not uavcv("assess --grid 10", stream).features
