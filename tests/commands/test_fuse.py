"""Fusion of detections and land cover."""

import json
import subprocess

import numpy as np
import pytest
import shapely

from tests.support.scenes import (
    get_polygon,
    make_metadata_record,
    make_polygon_record,
    make_record,
    make_terrain,
    render_class_map,
    save_photo,
    save_raster,
    to_json_lines,
    write_text,
)
from uavcv.core.detections import Detections
from uavcv.imagery.polygonize import Regions, polygonize
from uavcv.labels.class_map import regions_to_detections
from uavcv.landcover.region_index import RegionIndex

BOX, SIZE = [20, 20, 60, 60], {"width": 200, "height": 100}


@pytest.fixture
def run_fuse(uavcv):
    def run(detections, regions, options=""):
        write_text("cover.geojsonl", to_json_lines(*regions, make_metadata_record("a.png", **SIZE)))
        stream = to_json_lines(*detections, make_metadata_record("a.png", **SIZE))
        return uavcv(f"fuse --landcover cover.geojsonl {options}", stream).objects

    return run


def make_region(label, reliability, box=BOX):
    return make_polygon_record("a.png", shapely.box(*box), label, reliability)


@pytest.mark.parametrize(
    ("score", "landcover", "expected"),
    [
        (0.9, ("roof", 0.2), [("roof", "both")]),
        (0.1, ("ROOF", 0.8), [("roof", "both")]),
        (0.45, ("road", 0.9), [("roof", "detector")]),
        (0.45, None, [("roof", "detector")]),
        (0.44, ("road", 0.9), [("road", "landcover")]),
        (0.44, ("road", 0.2), []),
        (0.44, None, []),
        (None, ("road", 0.9), [("road", "landcover")]),
        (None, ("road", 0.2), []),
    ],
)
def test_fusion_follows_rule_table(run_fuse, score, landcover, expected):
    detections = [make_record("a.png", BOX, "roof", score, note="kept")] if score else []
    fused = run_fuse(detections, [make_region(*landcover)] if landcover else [])
    assert [(item["label"], item["source"]) for item in fused] == expected
    for item in fused:
        assert item["box"] == BOX and item.get("note") == (score and "kept")
        expected_score = {"detector": score, "landcover": landcover and landcover[1]}.get(
            item["source"]
        )
        assert item["score"] == expected_score if expected_score else score <= item["score"] <= 1


def test_point_takes_the_land_cover_of_its_pixel(run_fuse):
    points = [make_record("a.png", [x, 30, x, 30], "roof", 0.1, point=[x, 30]) for x in (30, 90)]
    fused = run_fuse(points, [make_region("roof", 0.2)])
    assert [(item["point"], item["source"]) for item in fused] == [([30, 30], "both")]


def test_overlap_uses_polygon_and_sums_regions(run_fuse):
    ring = shapely.box(*BOX) - shapely.box(22, 22, 58, 58)
    assert not run_fuse(
        [make_polygon_record("a.png", ring, "roof", 0.3)],
        [make_region("roof", 0.3, [22, 22, 58, 58])],
    )
    weak_detections, stripes = (
        [make_record("a.png", BOX, "roof", 0.3)],
        ([20, 0, 32, 90], [48, 0, 60, 90]),
    )
    regions = [make_region("roof", 0.3, box) for box in stripes]
    assert run_fuse(weak_detections, regions)[0]["source"] == "both"
    assert not run_fuse(weak_detections, regions, "--min-overlap 0.7")
    assert (
        run_fuse(weak_detections, regions, "--min-overlap 0.7 --conf 0.3")[0]["source"]
        == "detector"
    )


def test_added_region_excludes_detections(run_fuse):
    well, field = run_fuse(
        [make_record("a.png", BOX, "well", 0.9)], [make_region("field", 0.9, [0, 0, 200, 100])]
    )
    assert (well["source"], field["source"]) == ("detector", "landcover")
    assert get_polygon(field).equals(shapely.box(0, 0, 200, 100) - shapely.box(*BOX))


@pytest.mark.parametrize(("score", "right"), [(0.3, 50), (0.5, 60)])
def test_low_score_polygon_is_trimmed_by_land_cover(run_fuse, score, right):
    regions = [
        make_region("roof", 0.9, [20, 20, 50, 60]),
        make_region("road", 0.9, [50, 20, 90, 60]),
    ]
    roof, road = run_fuse([make_polygon_record("a.png", shapely.box(*BOX), "roof", score)], regions)
    assert (roof["source"], roof["box"], road["label"]) == ("both", [20, 20, right, 60], "road")


def test_region_on_detection_is_added_above_min_area(run_fuse):
    regions = [make_region("solar", 0.9, box) for box in ([24, 24, 44, 44], [50, 50, 58, 58])]
    fused = run_fuse([make_record("a.png", BOX, "roof", 0.9)], regions)
    assert [item["box"] for item in fused] == [BOX, [24, 24, 44, 44]]


@pytest.mark.parametrize(
    ("reliability", "option", "added"), [(0.6, "", 0), (0.6, "--no-adapt", 4), (0.95, "", 4)]
)
def test_adapt_drops_unreliable_residual_regions(run_fuse, reliability, option, added):
    """At precision 0.6, the regions that remain after 75% are confirmed must be wrong."""
    boxes = [[20 * n, y, 20 * n + 18, y + 20] for y in range(0, 100, 25) for n in range(4)]
    regions = [make_region("roof", reliability, box) for box in boxes]
    fused = run_fuse([make_record("a.png", box, "roof") for box in boxes[:12]], regions, option)
    assert [item["source"] for item in fused] == ["both"] * 12 + ["landcover"] * added


GRID = [[20 * n, y, 20 * n + 18, y + 20] for y in range(0, 100, 25) for n in range(10)]


@pytest.mark.parametrize(
    ("option", "kept_count"), [("", 0), ("--conf 0.45", 20), ("--no-adapt", 20)]
)
def test_confident_detections_yield_to_more_accurate_land_cover(run_fuse, option, kept_count):
    regions = [make_region("roof", 0.9, box) for box in GRID[:20]]
    detections = [make_record("a.png", box, "roof", 0.9) for box in GRID[18:]]
    well = make_record("a.png", BOX, "well", 0.9)  # The land cover lacks this class.
    sources = [item["source"] for item in run_fuse([*detections, well], regions, option)]
    assert sources == ["both"] * 2 + ["detector"] * (kept_count + 1) + ["landcover"] * 18


def test_land_cover_without_reliability_does_not_overrule_detections(run_fuse):
    regions = [make_region("roof", None, box) for box in GRID[:20]]
    fused = run_fuse([make_record("a.png", box, "roof", 0.9) for box in GRID[20:]], regions)
    assert [item["source"] for item in fused].count("detector") == 20


@pytest.mark.parametrize(("option", "added_count"), [("", 30), ("--min-reliability 0.35", 0)])
def test_unreliable_class_is_added_if_detector_is_worse(run_fuse, option, added_count):
    regions = [make_region("roof", 0.3, box) for box in GRID[:30]]
    fused = run_fuse([make_record("a.png", GRID[35], "roof", 0.3)], regions, option)
    assert [item["source"] for item in fused] == ["landcover"] * added_count


@pytest.mark.parametrize(("large_count", "small_added_count"), [(30, 0), (2, 10)])
def test_small_regions_are_added_only_if_typical_of_class(run_fuse, large_count, small_added_count):
    small_boxes = [[x, y, x + 10, y + 10] for x, y, _, _ in GRID[30:]]
    regions = [make_region("roof", 0.9, box) for box in GRID[:large_count] + small_boxes]
    detections = [make_record("a.png", [x, 96, x + 2, 98], "roof", 0.3) for x in range(0, 200, 10)]
    assert len(run_fuse(detections, regions)) == large_count + small_added_count


@pytest.mark.parametrize(("score", "added_count"), [(0.9, 0), (0.35, 16)])
def test_detector_with_low_scores_does_not_prevail(run_fuse, score, added_count):
    """The overlap is that of a perfect detector, which shared errors would also give."""
    regions = [make_region("roof", 0.6, box) for box in GRID]
    fused = run_fuse([make_record("a.png", box, "roof", score) for box in GRID[:24]], regions)
    assert [item["source"] for item in fused] == ["both"] * 24 + ["landcover"] * added_count


@pytest.mark.parametrize(
    ("landcover_accuracy", "detector_accuracy"),
    [(0.8, 0.3), (0.7, 0.5), (0.7, 0.8), (0.5, 0.95), (0.7, 1)],
)
def test_fusion_scores_no_lower_than_better_input(uavcv, landcover_accuracy, detector_accuracy):
    """Each input labels each of 400 cells wrongly at random; the detector's scores are noise."""
    rng, names = np.random.default_rng(0), np.array(["roof", "road", "field"])
    class_ids = rng.integers(3, size=400)
    boxes = [[x, y, x + 20, y + 20] for y in range(0, 400, 20) for x in range(0, 400, 20)]
    for name, accuracy, scores, shift in (
        ("truth", 1, [None] * 400, 0),
        ("cover", landcover_accuracy, [landcover_accuracy] * 400, 0),
        ("found", detector_accuracy, rng.uniform(0.3, 1, 400).tolist(), 1),
    ):
        errors = (rng.random(400) >= accuracy) * rng.integers(1, 3, 400)
        labels = names[(class_ids + errors) % 3].tolist()
        records = [
            make_polygon_record("a.png", shapely.box(*np.add(box, shift)), label, score)
            for box, label, score in zip(boxes, labels, scores, strict=True)
        ]
        metadata = make_metadata_record("a.png", width=401, height=401)
        write_text(f"{name}.geojsonl", to_json_lines(*records, metadata))
    uavcv("fuse found.geojsonl --landcover cover.geojsonl -o fused.geojsonl")
    fused_f1, *input_f1s = (
        uavcv(f"eval {name}.geojsonl --truth truth.geojsonl --task pixels --json").json["f1"]
        for name in ("fused", "found", "cover")
    )
    assert fused_f1 >= max(input_f1s) - 0.001


def test_land_cover_carries_the_recall_of_its_table(uavcv, color_table):
    save_photo("a.png", render_class_map(np.full((100, 200), 3)))
    (metadata,) = uavcv(f"classify a.png -m {color_table}").metadata_records
    uavcv(f"classify a.png -m {color_table} -o map.png")
    assert uavcv("filter map.png").metadata_records[0]["recall"] == metadata["recall"]
    assert metadata["recall"]["Water"] > 0.9


def test_land_cover_sources_give_equal_georeferenced_output(uavcv, color_table):
    class_ids = np.full((100, 200), 2)
    class_ids[20:60, 20:60], class_ids[70:, 100:] = 3, 1
    save_raster("a.tif", render_class_map(class_ids))
    records = (
        make_record("a.tif", BOX, "Grass", 0.3),
        make_record("a.tif", [70, 10, 90, 30], "Well", 0.9),
    )
    stream = to_json_lines(*records, make_metadata_record("a.tif", **SIZE))
    direct = uavcv(f"fuse --table {color_table}", stream)
    assert all(feature["geometry"] for feature in direct.features[:-1])
    assert sorted(item["label"] for item in direct.objects) == ["Grass", "Sand", "Water", "Well"]
    assert direct.objects[0]["area_m2"] == pytest.approx(16, rel=0.01)
    for name in ("map.tif", "map.geojsonl", "map.gpkg", "maps/"):
        uavcv(f"classify a.tif -m {color_table} -o {name}")
        assert uavcv(f"fuse --landcover {name}", stream).objects == direct.objects


def test_many_tiles_give_the_same_records_from_a_file_as_from_a_pipe(uavcv, color_table):
    records = [make_metadata_record(f"{n}.png", width=32, height=32) for n in range(101)]
    for index in range(100):  # The last image is missing.
        save_photo(f"{index}.png", render_class_map(np.full((32, 32), 1 + index % 3)))
    write_text("tiles.geojsonl", stream := to_json_lines(*records))
    piped = uavcv(f"fuse --table {color_table}", stream, status=1)
    result = uavcv(f"fuse tiles.geojsonl --table {color_table} -j 2", status=1)
    assert result.stdout == piped.stdout and len(result.objects) >= 50
    assert result.has_message("100.png")


def test_output_is_streamed_per_image(environment, color_table):
    command, pipe = ["uavcv", "fuse", "--table", color_table], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:
        for name in ("a.png", "b.png"):
            save_photo(name, render_class_map(np.full((100, 200), 3)))
            print(
                to_json_lines(make_metadata_record(name, **SIZE)),
                end="",
                file=process.stdin,
                flush=True,
            )
            water, metadata = (
                json.loads(process.stdout.readline())["properties"] for _ in range(2)
            )
            assert (water["label"], metadata["image"]) == ("Water", name)
    assert process.returncode == 0


def test_land_cover_for_other_images_is_rejected(uavcv):
    write_text(
        "cover.geojsonl",
        to_json_lines(make_region("roof", 0.9), make_metadata_record("a.png", **SIZE)),
    )
    command = "fuse --landcover cover.geojsonl"
    assert uavcv(
        command, to_json_lines(make_metadata_record("b.png", **SIZE)), status=1
    ).has_message("b.png", "other images")
    assert uavcv(
        command, to_json_lines(make_metadata_record("a.png", width=9, height=9)), status=1
    ).has_message("200 x 100")
    assert uavcv(
        command, to_json_lines(make_metadata_record("a.png", "failed", error="torn")), status=1
    ).has_message("torn")
    assert uavcv("fuse", status=2).has_message("--table", "--landcover")


def test_same_name_requires_same_content(uavcv, color_table):
    for seed in range(2):
        save_photo(f"{seed}/a.png", make_terrain(200, 100, seed))
    uavcv(f"classify 0 -m {color_table} -o maps/")
    uavcv("enhance 0 --steps clahe,wb -o copy/")
    uavcv("fuse --landcover maps", to_json_lines(make_metadata_record("copy/a.png", **SIZE)))
    other = to_json_lines(make_metadata_record("1/a.png", **SIZE))
    assert uavcv("fuse --landcover maps", other, status=1).has_message("another image", "0/a.png")
    assert uavcv("draw --truth maps -o x.png", other, status=1).has_message("another image")
    assert uavcv(
        f"fuse --table {color_table}",
        to_json_lines(make_metadata_record("0/a.png", classes=["car"])),
    ).has_message("--rename")


def test_filter_preset_applies_paper_thresholds(uavcv):
    cases = [(0.45, 150), (0.44, 150), (0.9, 149)]
    stream = to_json_lines(
        *(make_record("a.png", [0, 0, 100, height], score=score) for score, height in cases)
    )
    assert [item["score"] for item in uavcv("filter --preset yolo-c3", stream).objects] == [0.45]


@pytest.mark.parametrize("seed", range(5))
def test_region_index_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    shapes, values = polygonize((rng.random((120, 120)) < 0.7).astype(np.uint8) + 1)
    regions = regions_to_detections(Regions(shapes, values), {"classes": ["a", "b"]})
    corners = rng.uniform(-10, 110, (12, 2)).round(2 + seed % 2)
    detections = Detections.from_arrays(
        np.hstack([corners, corners + rng.integers(1, 30, (12, 2))]), ["a"] * 12
    )
    region_index = RegionIndex(regions, ["a", "b"], detections)
    shape_indices, region_indices, intersections = region_index.intersect_shapes(
        detections.geometries
    )
    areas = np.zeros((12, len(shapes)))
    np.add.at(areas, (shape_indices, region_indices), intersections)
    expected_areas = shapely.area(shapely.intersection(detections.geometries[:, None], shapes))
    assert shapely.get_num_coordinates(shapes).max() > 5000 and np.allclose(areas, expected_areas)
    remainders, _ = region_index.subtract_shapes(
        detections.geometries, np.ones((12, 2), bool), values > 0
    )
    expected = shapely.difference(shapes, shapely.union_all(detections.geometries))
    assert shapely.is_valid(remainders).all()
    assert np.allclose(
        shapely.area(remainders), shapely.area(expected), atol=1 if seed % 2 else 1e-6
    )


def test_self_intersecting_region_is_repaired(run_fuse):
    bowtie = make_polygon_record(
        "a.png", shapely.Polygon([(0, 0), (200, 100), (200, 0), (0, 100)]), "field", 0.9
    )
    _, field = run_fuse([make_record("a.png", [5, 30, 25, 60], "well", 0.9)], [bowtie])
    assert get_polygon(field).is_valid and get_polygon(field).area == pytest.approx(9400)
