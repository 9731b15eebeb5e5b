"""Real-world variants of GIS and text files, including truncated and malformed ones."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely

from tests.support.flights import make_located_record, save_shapes, save_video
from tests.support.scenes import (
    make_feature_collection,
    make_metadata_record,
    make_record,
    make_scene,
    save_coco,
    save_photo,
    save_raster,
    to_json_lines,
    write_text,
)
from uavcv.analysis.zones import Zones

WEST, EAST = shapely.box(15, 37, 15.001, 37.001), shapely.box(15.002, 37, 15.003, 37.001)
TO_UTM = pyproj.Transformer.from_crs(4326, 32633, always_xy=True).transform
IN_UTM = shapely.transform([WEST, EAST], TO_UTM, interleaved=False)
COUNTS = {"Süd": 1, "Nord": 2}


def build_tree_record(longitude, left=0):
    geometry = {"type": "Point", "coordinates": [longitude, 37.0005]}
    return make_record("a.jpg", [left, 0, left + 9, 9], geometry=geometry, area_m2=3)


TREES = to_json_lines(
    *map(build_tree_record, (15.0005, 15.0025, 15.0026, 15.01), range(0, 40, 10), strict=False),
    make_metadata_record("a.jpg", classes=["tree"]),
)


def save_layer(path, shapes=IN_UTM, names=COUNTS, **options):
    Path(path).parent.mkdir(exist_ok=True)
    columns, options = [np.array(list(names), object)], {"crs": "EPSG:32633", **options}
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), columns, ["name"], geometry_type="Polygon", **options
    )


def save_zip(path, files):
    Path(path).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def build_shapefile(name, **layer):
    save_layer("made/a.shp", **layer)
    return {name + path.suffix: path.read_bytes() for path in Path("made").iterdir()}


def build_placemark(name, points):
    text = " ".join(f"{x},{y},0" for x, y in points)
    ring = f"<LinearRing><coordinates>{text}</coordinates></LinearRing>"
    polygon = f"<Polygon><outerBoundaryIs>{ring}</outerBoundaryIs></Polygon>"
    return f"<Placemark><name>{name}</name>{polygon}</Placemark>"


def build_kml(body):
    return f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}</Document></kml>'


FARM = build_kml(
    f"<Folder><name>Old</name>{build_placemark('Süd', WEST.exterior.coords)}</Folder>"
    f"<Folder><name>New</name>{build_placemark('Nord', EAST.exterior.coords)}</Folder>"
    "<GroundOverlay><Icon><href>a.png</href></Icon><LatLonBox><north>38</north><south>36</south>"
    "<east>16</east><west>14</west></LatLonBox></GroundOverlay>"
)


@pytest.fixture
def count_by_zone(uavcv):
    def count_objects(zones):
        zone_properties = (
            f["properties"] for f in uavcv(f"assess --zones '{zones}'", TREES).features
        )
        return {
            properties.get("name") or properties.get("Name"): properties["count"]
            for properties in zone_properties
        }

    return count_objects


@pytest.fixture
def run_failing_filter(uavcv):
    return lambda zones: uavcv(f"filter --within '{zones}'", TREES, 1)


def test_zipped_shapefiles_are_read(count_by_zone, run_failing_filter):
    files = build_shapefile("my plots/é")
    save_zip("One é.ZIP", files | {"__MACOSX/my plots/._é.shp": "x", "readme.txt": "x"})
    assert count_by_zone("One é.ZIP") == COUNTS
    save_zip("two.zip", files | build_shapefile("roads", shapes=IN_UTM[:1], names=["A1"]))
    assert run_failing_filter("two.zip").has_message("é, roads", "two.zip#é")
    assert count_by_zone("two.zip#roads") == {"A1": 1}


def test_kml_folders_form_one_layer_without_overlays(uavcv, count_by_zone):
    write_text("farm.kml", "\ufeff" + FARM)
    save_zip("farm.kmz", {"doc.kml": FARM, "a.png": "x"})
    assert count_by_zone("farm.kml") == count_by_zone("farm.kmz") == COUNTS
    assert count_by_zone("farm.kmz#new") == {"Nord": 2}
    route = uavcv("plan survey farm.kmz#Old --camera mavic-3e --height 60").features[0]
    assert WEST.buffer(1e-6).contains(shapely.geometry.shape(route["geometry"]))


def test_geopackage_layer_is_selected_by_name(uavcv, count_by_zone, run_failing_filter):
    save_layer("a.gpkg", layer="plots")
    pyogrio.raw.write("a.gpkg", None, [np.array([1])], ["visits"], layer="notes")
    assert count_by_zone("a.gpkg") == COUNTS
    save_layer("a.gpkg", IN_UTM[1:], ["pond"], layer="Open water")
    assert run_failing_filter("a.gpkg").has_message("plots, Open water", "a.gpkg#plots")
    assert run_failing_filter("a.gpkg#roads").has_message("'roads'", "plots, Open water")
    assert count_by_zone("a.gpkg#Open water") == {"pond": 2}
    assert uavcv("filter a.gpkg#plots -o a.gpkg", status=2).has_message("input")


def test_geopackage_layer_is_read_as_labels(uavcv):
    save_raster("a.tif", make_scene(100, 100, []))
    crown = shapely.box(404001, 3284997, 404002, 3284999)
    save_layer("a.gpkg", layer="plots")
    save_layer("a.gpkg", [crown], ["oak"], layer="crowns", crs="EPSG:32617")
    uavcv("convert a.gpkg#crowns --images a.tif --label-field name --to coco -o out/")
    assert [
        (properties["label"], properties["box"]) for properties in uavcv("filter out").objects
    ] == [("oak", [10, 10, 20, 30])]


def test_url_like_path_is_read_as_file(count_by_zone):
    save_layer("plain/a.shp")
    save_layer("a.gpkg")
    Path("a.gpkg").rename("a;1.gpkg")
    Path("plain").rename("new! #2")
    assert count_by_zone("new! #2/a.shp") == count_by_zone("a;1.gpkg") == COUNTS


def test_incomplete_shapefile_error_names_missing_part(uavcv, run_failing_filter):
    save_layer("a.shp")
    assert run_failing_filter("a.dbf").has_message("a.dbf", ".shp")
    Path("a.dbf").unlink()
    assert run_failing_filter("a.shp").has_message("a.dbf", "copy")
    Path("a.shx").unlink()
    assert run_failing_filter("a.shp").has_message("a.shx", "copy")
    save_layer("b.shp")
    Path("b.shp").write_bytes(Path("b.shp").read_bytes()[:-60])
    assert run_failing_filter("b.shp").has_message("b.shp", "truncated")


def test_archive_and_workbook_errors_include_hint(uavcv):
    save_zip(
        "in/set.zip", {"data.yaml": "names: [tree]", "images/a.jpg": "x"} | build_shapefile("site")
    )
    write_text("a.xlsx", "PK")
    write_text("a.tar.gz", "x")
    write_text("cut.zip", "PK\3\4")
    hints = {"a.xlsx": "cannot be read", "a.tar.gz": "unpack", "cut.zip": "not a zip"}
    for name, hint in hints.items():
        assert uavcv(f"stats {name}", status=1).has_message(name, hint)
    assert uavcv("stats in", status=1).has_message("pass in/set.zip itself")


def test_unclosed_and_self_intersecting_rings_are_handled(uavcv, run_failing_filter):
    corners = WEST.exterior.coords[:-1]
    write_text("a.kml", build_kml(build_placemark("a", corners)))
    result = uavcv("filter --within a.kml", TREES)
    assert result.has_message("a.kml", "closed") and len(result.objects) == 1
    write_text("a.geojson", make_feature_collection(EAST.exterior.coords[:], corners))
    assert run_failing_filter("a.geojson").has_message("a.geojson", "ring is not closed")
    write_text(
        "b.geojson",
        make_feature_collection([(15, 37), (15.02, 37.001), (15.02, 37), (15, 37.001), (15, 37)]),
    )
    assert len(uavcv("filter --within b.geojson", TREES).objects) >= 3


def test_projected_geojson_requires_crs(uavcv, run_failing_filter):
    geometry = json.loads(shapely.to_geojson(IN_UTM[1]))
    feature = {"type": "Feature", "geometry": geometry}
    null_feature = feature | {"geometry": None}
    for document, crs in (
        (geometry, "EPSG:32633"),
        (feature, {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}),
        (
            {"type": "FeatureCollection", "features": [null_feature, feature]},
            {"type": "EPSG", "properties": {"code": 32633}},
        ),
    ):
        write_text("a.geojson", json.dumps(document))
        assert run_failing_filter("a.geojson").has_message(
            "a.geojson", "not longitude and latitude"
        )
        write_text("a.geojson", json.dumps(document | {"crs": crs}))
        assert len(uavcv("filter --within a.geojson", TREES).objects) == 2
    Path("a.geojson").write_bytes(
        make_feature_collection([], label="X").replace("X", "é").encode("latin-1")
    )
    assert run_failing_filter("a.geojson").has_message("a.geojson", "save it")


@pytest.mark.parametrize("options", ["--within a.geojson", "--min-area 2m2", "--max-area 9m2"])
def test_allow_unplaced_drops_unlocated_objects(uavcv, options):
    write_text("a.geojson", make_feature_collection(WEST.exterior.coords[:]))
    unlocated = make_record("a.jpg", [0, 0, 9, 9], unplaced="sky")
    other = make_record("b.jpg", [0, 0, 9, 9], unplaced="sky")
    stream = to_json_lines(
        unlocated,
        build_tree_record(15.0005),
        make_metadata_record("a.jpg"),
        other,
        make_metadata_record("b.jpg"),
    )
    result = uavcv(f"filter {options} --allow-unplaced", stream)
    assert result.has_message("2 objects have no location")
    assert result.objects == [build_tree_record(0)["properties"] | {"area_px": 81}]
    assert [properties["status"] for properties in result.metadata_records] == ["ok", "ok"]


def test_rules_accept_windows_paths_and_scalar_labels(uavcv):
    write_text("zones/a.geojson", make_feature_collection(EAST.exterior.coords[:]))
    rule = "\ufeff[[rule]]\r\nname = 'a'\r\nwithin = 'zones\\a.geojson'\r\n"
    write_text("r.toml", rule + "labels = 'Tree'")
    result = uavcv("alert --rules r.toml --dry-run", TREES)
    assert (len(result.objects), result.stderr) == (2, "")
    write_text("r.toml", rule + "labels = ['trees']")
    assert uavcv("alert --rules r.toml --dry-run", TREES, 1).has_message(
        "r.toml", "trees", "has tree"
    )


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("[rule]\nname = 'a'", ["[[rule]]"]),
        ("[[rule]]\nname = 'a'\n[[rule]]\nname = 'b'\nmax_age = '2 hours'", ["rule 2", "2h"]),
        ("[[rule]]\nname = 'a'\nmin_area_m2 = 5\nmax_area_m2 = 1", ["max_area_m2"]),
        ("[[rule]]\nname = 'a'\nwithin = ''", ["within"]),
    ],
)
def test_invalid_rules_are_rejected(uavcv, text, fragments):
    write_text("r.toml", text)
    assert uavcv("alert --rules r.toml --dry-run", TREES, 1).has_message("r.toml", *fragments)


def test_zone_names_accept_numeric_attributes():
    zones = json.loads(make_feature_collection(WEST.exterior.coords[:], EAST.exterior.coords[:]))
    for feature, plot_id in zip(zones["features"], (0, 1.0), strict=True):
        feature["properties"] = {"Plot": plot_id}
    write_text("a.geojson", json.dumps(zones))
    assert Zones.from_file(Path("a.geojson")).names == ["0", "1"]


def build_cue(second, text):
    return f"{second + 1}\r\n00:00:0{second},000 --> 00:00:0{second + 1},000\r\n{text}\r\n\r\n"


@pytest.fixture
def run_info_with_log(uavcv):
    """Return a function that writes a flight log and runs `info` on the frame at 1 s."""
    save_video("a.mp4", [np.zeros((48, 64, 3), "uint8")] * 12)

    def run_info(log, status=0):
        write_text("a.srt", log)
        return uavcv("info a.mp4#10 --json", status=status)

    return run_info


def test_flight_log_accepts_truncation_and_feet(run_info_with_log):
    text = "GPS (15.123456, 37.123456, 17), H 100.0"
    full_log = build_cue(0, f"{text}m") + build_cue(1, f"{text}m")
    for log in (full_log.rstrip(), full_log[:-9], full_log[:-9] + "\0" * 99):
        assert run_info_with_log(log).json["camera"]["height_m"] == 100
    assert run_info_with_log(build_cue(1, f"{text}ft")).json["camera"]["height_m"] == pytest.approx(
        30.48
    )
    assert (
        not run_info_with_log(build_cue(1, "[latitude: 37.123456] [longi"))
        .json["camera"]
        .get("latitude")
    )


def test_ambiguous_flight_log_is_rejected(run_info_with_log):
    assert run_info_with_log(
        build_cue(1, "[latitude: 37,123456] [longitude: 15,123456]"), 1
    ).has_message("a.srt", "commas")
    flight = "".join(build_cue(second, "GPS (15.123456, 37.123456, 17)") for second in range(4))
    assert run_info_with_log(flight * 2, 1).has_message("a.srt", "start again")


def build_result(f1, **fields):
    return json.dumps({"task": "boxes", "f1": f1, "tags": {"model": "a"}, **fields})


def test_compare_deduplicates_result_files(uavcv):
    def get_means(arguments, stdin=""):
        return [cell["mean"] for cell in uavcv(f"compare {arguments} --json", stdin).json]

    assert get_means("-", f"\ufeff{build_result(0.2)}\r\n\ufeff{build_result(0.4)}") == [0.2, 0.4]
    write_text("r/A.JSON", f"[{build_result(0.2)}, {build_result(0.4)}]")
    write_text("r/b.jsonl", build_result(0.6, tags=None))
    write_text("r/.ipynb_checkpoints/b.json", build_result(0.9))
    assert get_means("r r/b.jsonl --rows 'model, task'") == [0.2, 0.4, 0.6]


def test_compare_and_report_require_numeric_scores(uavcv):
    for text in (build_result("0,5"), build_result(0.5, classes=["oak"]), '{"classes": {}}'):
        write_text("a.json", text)
        assert uavcv("compare a.json --rows class", status=1).has_message("a.json")
        assert uavcv("report --scores a.json -o a.html", TREES, 1).has_message("a.json")
    write_text("a.json", f"{build_result(0.125)}\n{build_result(0.875)}\n")
    uavcv("report --scores a.json -o a.html", to_json_lines(build_tree_record(15)))
    assert all(f1 in Path("a.html").read_text("utf-8") for f1 in ("0.125", "0.875"))


def test_fetch_reads_spreadsheet_coordinates(uavcv, tile_server):
    command = f"fetch --source '{tile_server.url}' --at - --size 16 --rate 1000 -q -o sites/"
    expected = uavcv(command, "37.5,-15.08\n").stdout
    for text in (
        "\ufeffSites of 2026;\r\n;\r\nlat_wgs84;lon_wgs84\r\n37,5;-15,08\r\n;\r\n",
        '"Longitude","Latitude"\n"-15.08","37.5"',
        "37.5°, \u221215.08°",
    ):
        assert uavcv(command, text).stdout == expected
    assert uavcv(command, "37.5,-15.08\nn/a,n/a\n", 2).has_message("line 2")


def test_truncated_coco_split_is_an_error(uavcv):
    for split in ("train", "valid"):
        save_photo(f"d/{split}/a.png", make_scene(100, 50, []))
        save_coco(f"d/{split}/_annotations.coco.json", {"a.png": [{"bbox": [1, 2, 3, 4]}]})
    text = (path := Path("d/valid/_annotations.coco.json")).read_text()
    for content in (text[:60].encode(), b"", text.encode("utf-16")):
        path.write_bytes(content)
        assert uavcv("filter d", status=1).has_message(str(path))


def test_csv_matches_nfd_file_name_and_rejects_short_row(uavcv):
    save_photo("fore\u0302t.png", make_scene(100, 50, []))
    rows = "image;xmin;ymin;xmax;ymax;label\nfor\xeat.png;1;2;3;4;oak\n"
    write_text("a.csv", rows)
    assert [properties["image"] for properties in uavcv("filter a.csv").objects] == [
        "fore\u0302t.png"
    ]
    write_text("a.csv", rows + "for\xeat.png;1;2;30;4")
    assert uavcv("filter a.csv", status=1).has_message("a.csv: line 3", "label")


def test_visdrone_categories_accept_separator_variants(uavcv):
    save_photo("d/images/a.png", make_scene(100, 50, []))
    write_text("d/annotations/a.txt", "1,2,3,4,1,12,0,0\n")
    write_text("d/categories.txt", "12, oak \r\n \r\n13;ash;\r\n")
    assert uavcv("filter d").metadata_records[0]["classes"] == ["oak", "ash"]


def test_layer_path_is_protected_as_input(uavcv):
    save_shapes("plots.geojson", shapely.box(0, 0, 9, 9), attributes=[{"score": "good"}])
    uavcv("assess --zones plots.geojson -o plots.gpkg", to_json_lines(make_located_record(5, 5)))
    command = "assess --zones plots.gpkg#zones -o plots.gpkg"
    assert uavcv(command, to_json_lines(make_located_record(5, 5)), status=2).has_message(
        "also an input"
    )
