"""GIS output, read back with GDAL and the csv module: formats, `--crs` and `--centroids`."""

import csv
import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from arro3.io import read_parquet

from tests.support.scenes import (
    UTM,
    make_metadata_record,
    make_record,
    make_scene,
    save_raster,
    save_voc,
    to_json_lines,
)

BOXES = [[10, 20, 30, 50], [60, 60, 80, 90]]
SUFFIXES = ["gpkg", "shp", "fgb", "parquet", "geojson"]
MAP_BOXES = shapely.transform(
    shapely.box(*np.transpose(BOXES)), lambda xy: np.transpose(UTM["transform"] @ tuple(xy.T))
)


def read_layer(name):
    """Return the CRS, the shapes and the columns of a file."""
    if not name.endswith(".parquet"):
        meta, _, wkb, arrays = pyogrio.raw.read(name)
        columns = {key: array.tolist() for key, array in zip(meta["fields"], arrays, strict=True)}
        return pyproj.CRS(meta["crs"]), shapely.from_wkb(wkb), columns
    table = read_parquet(name).read_all()
    geo = json.loads(table.schema.metadata[b"geo"])
    columns = {key: table[key].to_pylist() for key in table.column_names}
    crs = pyproj.CRS(geo["columns"]["geometry"].get("crs", "EPSG:4326"))
    return crs, shapely.from_wkb(columns.pop(geo["primary_column"])), columns


def make_square_record(index=0, **properties):
    square = shapely.box(-81 + index * 1e-4, 29, -81 + (index + 1) * 1e-4, 29.0001)
    geometry = json.loads(shapely.to_geojson(square))
    return make_record("a.tif", BOXES[0], geometry=geometry, area_px=600.0, **properties)


@pytest.fixture
def ortho():
    return save_raster("a.tif", make_scene(96, 96, BOXES))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_projected_output_has_raster_coordinates_and_reads_back(uavcv, run_detect, ortho, suffix):
    original = run_detect(ortho)
    uavcv(f"filter --crs {UTM['crs']} -o out.{suffix}", original.stdout)
    crs, shapes, columns = read_layer(f"out.{suffix}")
    assert (crs, columns["label"]) == (pyproj.CRS(UTM["crs"]), ["tree"] * 2)
    assert (shapely.hausdorff_distance(shapes, MAP_BOXES) < 0.002).all()
    restored = uavcv(f"filter out.{suffix}")
    assert restored.objects == original.objects
    rings = [result.features[0]["geometry"] for result in (restored, original)]
    assert shapely.hausdorff_distance(*map(shapely.geometry.shape, rings)) < 1e-9


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_convert_writes_centroids_in_local_utm_zone(uavcv, ortho, suffix):
    save_voc("a.xml", BOXES)
    uavcv(f"convert a.xml --centroids --crs utm -o out.{suffix}")
    crs, shapes, _ = read_layer(f"out.{suffix}")
    assert (crs, shapely.get_type_id(shapes).tolist()) == (pyproj.CRS(UTM["crs"]), [0, 0])
    assert (shapely.distance(shapes, shapely.centroid(MAP_BOXES)) < 0.002).all()
    assert uavcv(f"filter out.{suffix} --images a.tif").boxes == BOXES


def test_options_apply_to_streams_tables_and_zones(uavcv, run_detect, ortho):
    points = run_detect(f"{ortho} --centroids")
    assert ([f["geometry"]["type"] for f in points.features[:2]], points.boxes) == (
        ["Point"] * 2,
        BOXES,
    )
    run_detect(f"{ortho} --crs utm -o out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    expected = shapely.get_coordinates(shapely.centroid(MAP_BOXES))
    actual = [[float(row[name]) for name in ("easting", "northing")] for row in rows]
    assert np.array(actual) == pytest.approx(expected, abs=0.002)
    assert uavcv("filter out.csv").boxes == BOXES
    uavcv("assess --grid 50 --crs EPSG:3857 -o zones.shp", points.stdout)
    crs, _, columns = read_layer("zones.shp")
    assert (crs.to_epsg(), sum(columns["count"])) == (3857, 2)


@pytest.mark.parametrize(
    "options",
    [
        "--crs utm",
        "--crs utm -o a.kml",
        "--crs EPSG:1 -o a.gpkg",
        "--crs EPSG:5703 -o a.gpkg",
        "--crs '+proj=tmerc +lon_0=1.5' -o a.geojson",
        "--centroids -o out/",
    ],
)
def test_inapplicable_option_is_usage_error(uavcv, options):
    assert uavcv(f"filter {options}", status=2).has_message(options.split()[0])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "fgb", "parquet", "csv"])
def test_columns_and_geometry_types_are_unified_across_batches(uavcv, suffix):
    records = [make_square_record(index, mixed=index, number=index) for index in range(1500)]
    records[-1]["properties"] |= {"mixed": '=é,"x"\n', "number": 0.5, "late": True}
    geometry = records[-1]["geometry"]
    geometry |= {"type": "MultiPolygon", "coordinates": [geometry["coordinates"]]}
    records[-2]["geometry"] = None
    uavcv(f"filter -o 'a!b/out.{suffix}'", to_json_lines(*records))
    if suffix == "csv":
        with Path("a!b/out.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        assert (rows[-1]["mixed"], rows[-1]["late"], rows[0]["late"]) == ('\'=é,"x"\n', "true", "")
        assert (rows[3]["longitude"], rows[-2]["longitude"]) == ("-80.99965", "")
        return
    Path("a!b").rename("out")
    _, shapes, columns = read_layer(f"out/out.{suffix}")
    assert columns["number"] == [*range(1499), 0.5]
    assert (columns["mixed"][3], columns["mixed"][-1].strip()) == ("3", '=é,"x"')
    assert (columns["late"][-1], shapes[-2]) == (True, None)
    assert len(set(shapely.get_type_id(shapes[[0, -1]]))) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_output_is_readable_and_reproducible(uavcv, suffix):
    for stream in (to_json_lines(make_square_record()), "\n"):
        for directory in "ab":
            uavcv(f"filter -o {directory}/out.{suffix}", stream)
        first, second = ({p.name: p.read_bytes() for p in Path(d).iterdir()} for d in "ab")
        assert first == second
    assert uavcv(f"filter a/out.{suffix}").objects == []


def test_integer_beyond_64_bits_is_kept_as_text(uavcv):
    uavcv("filter -o out.gpkg", to_json_lines(make_square_record(serial=2**63 + 1)))
    assert read_layer("out.gpkg")[2]["serial"] == [str(2**63 + 1)]


def test_shapefile_limits_lose_nothing_silently(uavcv):
    record = make_square_record(canopy_height=1.5, canopy_heights=2.5)
    result = uavcv("filter -o out.shp", to_json_lines(record))
    assert result.has_message("canopy_height to canopy_hei", "canopy_heights to canopy_h_2")
    assert read_layer("out.shp")[2]["canopy_h_2"] == [2.5]
    before = {path: path.read_bytes() for path in Path().iterdir()}
    stream = to_json_lines(make_square_record(note="é" * 128))
    assert uavcv("filter -o out.shp", stream, status=1).has_message("note", "254", ".gpkg")
    point = record | {"geometry": {"type": "Point", "coordinates": [-81, 29]}}
    assert uavcv("filter -o out.shp", to_json_lines(record, point), status=1).has_message("mix")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_shapefile_is_replaced_as_a_whole(uavcv):
    stream = to_json_lines(make_square_record())
    Path("photo.prj").write_text("An image's CRS.")
    assert uavcv("filter -o photo.shp", stream, status=1).has_message("photo.prj")
    uavcv("filter -o out.shp", stream)
    Path("out.qix").touch()
    uavcv("filter -o out.shp", stream * 2)
    assert {path.suffix for path in Path().glob("out.*")} == {
        ".shp",
        ".shx",
        ".dbf",
        ".prj",
        ".cpg",
    }
    metadata = make_metadata_record("a.tif"), make_metadata_record("b.tif", "failed", error="bad")
    uavcv("filter -o out.shp", stream + to_json_lines(*metadata), status=1)
    assert [len(uavcv(f"filter {name}").objects) for name in ("out.shp", "out.shp.partial")] == [
        2,
        1,
    ]
    assert not list(Path().glob(".uavcv*"))


def test_output_of_forked_chunks_equals_that_of_one_process(uavcv):
    """`--crs utm` is converted without forking, since the first object chooses its zone."""
    records = [make_square_record(index % 1000, number=index) for index in range(41_000)]
    records[30_000]["properties"]["late"] = "x"
    Path("in.geojsonl").write_text(to_json_lines(*records))
    for name, crs in (("serial", "utm"), ("forked", "EPSG:32617")):
        uavcv(f"filter in.geojsonl --crs {crs} -o {name}.csv")
    assert Path("forked.csv").read_bytes() == Path("serial.csv").read_bytes()
    with Path("forked.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["number"]) for row in rows] == list(range(41_000))
    assert [row["number"] for row in rows if row["late"]] == ["30000"]
