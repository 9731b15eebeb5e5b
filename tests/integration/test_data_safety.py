"""No output destroys an input, an earlier result or other layers."""

import io
import json
import os
import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from PIL import ExifTags, Image

from tests.support.scenes import make_record, make_scene, save_photo, to_json_lines, write_text
from uavcv.core.errors import UavcvError
from uavcv.core.output import write_atomically
from uavcv.labels import stream

BOX = [30, 20, 50, 44]
SQUARE = shapely.box(15, 45, 15.0001, 45.0001)


def format_feature(geometry=None, **properties):
    geometry = geometry or shapely.geometry.mapping(SQUARE)
    feature = {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"label": "tree"} | properties,
    }
    return json.dumps(feature) + "\n"


def format_metadata_record(image):
    properties = {"kind": "picture", "image": image, "status": "ok"}
    return to_json_lines({"type": "Feature", "geometry": None, "properties": properties})


def write_photo(path, month=5, box=BOX):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2025:{month:02}:01 09:00:00"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_scene(96, 96, [box])).save(path, exif=exif, quality=95)


def write_dataset():
    write_photo("data/a.jpg")
    write_text("data/a.txt", "0 .5 .5 .2 .2")
    write_text("data/classes.txt", "tree")


def write_layer(path, layer):
    geometries = np.array([SQUARE.wkb], object)
    pyogrio.raw.write(
        path, geometries, [], [], layer=layer, geometry_type="Polygon", crs="EPSG:4326"
    )


def read_results(directory):
    paths = Path(directory).rglob("[!.]*")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_dataset_images_are_copies_unless_linked_and_a_rerun_unlinks_them(uavcv):
    write_dataset()
    for option, is_linked in (("", False), ("--link", True), ("", False), ("--copy", False)):
        uavcv(f"convert data --to coco {option} -o out/")
        (image,) = Path("out").rglob("a.jpg")
        assert image.samefile("data/a.jpg") == is_linked
        assert image.read_bytes() == Path("data/a.jpg").read_bytes()


def test_geopackage_keeps_other_layers_rasters_and_tables(uavcv):
    transform = rasterio.Affine(0.001, 0, 15, 0, -0.001, 45)
    with rasterio.open("farm.gpkg", "w", "GPKG", 8, 8, 1, "EPSG:4326", transform, "uint8") as file:
        file.write(np.full((1, 8, 8), 7, np.uint8))
    uavcv("filter -o farm.gpkg", format_feature() * 3)
    write_layer("farm.gpkg", "fields")
    with closing(sqlite3.connect("farm.gpkg")) as database:
        database.executescript("CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept')")
    uavcv("filter -o farm.gpkg", format_feature() * 2)
    uavcv("assess --grid 1000 -o farm.gpkg", format_feature())
    with closing(sqlite3.connect("farm.gpkg")) as database:
        for table, row_count in {"objects": 2, "zones": 1, "fields": 1, "notes": 1}.items():
            assert database.execute(f"SELECT count(*) FROM {table}").fetchone() == (row_count,)
    with rasterio.open("farm.gpkg") as file:
        assert (file.read(1) == 7).all()
    assert [path.name for path in Path().iterdir()] == ["farm.gpkg"]


def test_geopackage_with_a_users_layer_of_the_same_name_or_an_open_connection_is_kept(uavcv):
    pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": None})
    write_layer("farm.gpkg", "fields")
    write_layer("farm.gpkg", "zones")
    expected = Path("farm.gpkg").read_bytes()
    assert uavcv("assess --grid 50 -qo farm.gpkg", format_feature(), 1).has_message(
        "'zones'", "rename"
    )
    assert Path("farm.gpkg").read_bytes() == expected
    with closing(sqlite3.connect("farm.gpkg")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        assert uavcv("filter -o farm.gpkg", format_feature(), 1).has_message(
            "open in another program"
        )


def test_kml_and_kmz_with_other_layers_are_not_replaced(uavcv):
    write_text("farm.kml", "<kml><Document><Folder></Folder><Folder></Folder></Document></kml>")
    assert uavcv("filter -o farm.kml", format_feature(), 1).has_message("farm.kml", "2 KML folders")
    with ZipFile("farm.kmz", "w") as archive:
        archive.write("farm.kml", "doc.kml")
    with pytest.raises(UavcvError, match=r"doc\.kml"), write_atomically(Path("farm.kmz")):
        pass


@pytest.mark.parametrize("command", ["detect", "enhance --steps wb", "tile --size 96"])
@pytest.mark.parametrize("second_flight", ["june", "card"])
def test_second_flight_does_not_replace_the_first(uavcv, oracle, command, second_flight):
    command += f" -m {oracle}" if command == "detect" else ""
    write_photo("card/DJI_1.jpg")
    uavcv(f"{command} card -o out/")
    expected = read_results("out")
    write_photo(f"{second_flight}/DJI_1.jpg", month=6, box=[10, 10, 40, 40])
    assert uavcv(f"{command} {second_flight} -o out/", status=1).has_message(
        "another image", "--force"
    )
    assert read_results("out") == expected


def test_moved_or_edited_photo_replaces_its_own_result(run_detect):
    write_photo("may/a.jpg")
    run_detect("may -o out/")
    shutil.move("may", "archive")
    run_detect("archive -o out/")
    write_photo("archive/a.jpg", box=[10, 10, 40, 40])
    assert run_detect("archive -o out/").stdout == "out/a.geojsonl\n"


def test_manifest_without_sources_still_protects_results(run_detect):
    write_photo("may/a.jpg")
    write_photo("june/a.jpg", month=6)
    run_detect("may -o out/")
    manifest = json.loads(Path("out/.uavcv.json").read_text())
    entry = manifest["files"]["a.geojsonl"]
    manifest["files"]["a.geojsonl"] = {key: entry[key] for key in ("recipe", "digest")}
    write_text("out/.uavcv.json", json.dumps(manifest))
    assert run_detect("june -o out/", status=1).has_message("may/a.jpg")
    run_detect("may -o out/")


def test_stream_directory_keeps_both_flights_and_a_dataset_keeps_the_first(uavcv):
    objects = to_json_lines(make_record("card/a.jpg", BOX))
    for month in (5, 6, 6):
        write_photo("card/a.jpg", month)
        uavcv("filter -o out/", objects)
        uavcv("convert --to coco -o dataset/", objects, status=int(month == 6))
    assert len(read_results("out")) == 2


@pytest.mark.parametrize(
    "line",
    [
        "dedupe results -o results/a.geojsonl",
        "assess results --grid 50 -o alias.geojsonl",
        "filter masks --legend legend.csv -o legend.csv",
        "draw found.geojsonl --truth masks --legend legend.csv -o masks/masks/a.png",
    ],
)
def test_output_never_replaces_a_file_that_was_read(uavcv, line):
    write_text("results/a.geojsonl", format_feature(image="ortho.tif", box=BOX))
    Path("alias.geojsonl").symlink_to("results/a.geojsonl")
    write_text("legend.csv", "name,color\ntree,#00ff00\n")
    write_photo("masks/images/a.jpg")
    save_photo("masks/masks/a.png", np.full((96, 96, 3), (0, 255, 0), np.uint8))
    write_text("found.geojsonl", to_json_lines(make_record("masks/images/a.jpg", BOX)))
    expected = read_results(".")
    assert "is also an input" in uavcv(line, status=2).stderr
    assert read_results(".") == expected


def test_partial_input_and_permissions_of_the_output_are_kept(uavcv):
    write_text("a.geojsonl.partial", format_feature())
    Path("a.geojsonl").touch(0o600)
    uavcv("filter a.geojsonl.partial -o a.geojsonl")
    assert Path("a.geojsonl.partial").exists()
    assert stat.S_IMODE(Path("a.geojsonl").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("upstream", "status"),
    [("detect a.png -m absent.onnx", 1), ("detect --unknown", 2), ("assess absent --grid 5", 1)],
)
def test_upstream_failure_fails_every_later_command(uavcv, upstream, status):
    piped = uavcv("filter", uavcv(upstream, status=status).stdout, 1).stdout
    assert "earlier command" in uavcv("filter -o trees.geojson", piped, 1).stderr
    assert not Path("trees.geojson").exists()


def test_zero_bytes_keep_the_output_and_an_empty_result_replaces_it(uavcv, environment):
    write_text("input.geojsonl", format_feature())
    pipeline = "uavcv filter input.geojsonl --label car | uavcv filter"
    empty_result = subprocess.check_output(pipeline, shell=True, env=environment, text=True)
    for stdin in (empty_result, "\n"):
        uavcv("filter input.geojsonl -o trees.geojson")
        assert uavcv("filter -o trees.geojson", "", 1).has_message("0 bytes")
        assert len(json.loads(Path("trees.geojson").read_text())["features"]) == 1
        uavcv("filter -o trees.geojson", stdin)
        assert json.loads(Path("trees.geojson").read_text())["features"] == []
    uavcv("filter -o trees.geojson")
    uavcv("filter -o new.geojson")


def test_stream_truncated_after_any_line_is_detected(uavcv, run_detect):
    for name in ("a.png", "b.png"):
        save_photo(name, make_scene(96, 96, [BOX, [60, 60, 80, 80]]))
    output = run_detect("a.png b.png").stdout
    assert uavcv("filter", output).stdout == output
    texts = output.splitlines(keepends=True)

    def has_error(selected):
        file = io.BytesIO("".join(selected).encode())
        return any(part.error for part in stream.read_stream(file, "in"))

    assert [has_error(texts[:end]) for end in range(1, 7)] == [True] * 5 + [False]
    reserialized = [json.dumps(json.loads(text)) + "\n" for text in texts]
    assert not has_error(reserialized)
    assert not has_error([text for text in reserialized if '"label"' in text])


@pytest.mark.parametrize("suffix", ["kml", "gpkg", "csv"])
def test_attribute_names_and_values_stay_text(uavcv, suffix):
    names = ["Row & block", 'DBH 12"', "h <2 m", "it's", "geom", "FID", "é;,"]
    attributes = dict.fromkeys(names, '<b>&amp; "=1+1"')
    uavcv(f"filter -o out.{suffix}", format_feature(**attributes))
    assert uavcv(f"filter out.{suffix}").objects[0].items() >= attributes.items()


def test_control_characters_and_names_that_differ_in_case_are_written(uavcv):
    feature = format_feature(**{"a\x01": "b\x02", "Label": "other"})
    uavcv("filter -o out.kml", feature)
    uavcv("filter -o out.gpkg", feature)
    ElementTree.parse("out.kml")
    assert uavcv("filter out.gpkg").objects[0]["Label_2"] == "other"


@pytest.mark.parametrize("coordinate", ["15.0", None])
def test_coordinates_that_are_not_numbers_are_rejected(uavcv, coordinate):
    point = {"type": "Point", "coordinates": [coordinate, 45]}
    write_text("in.geojsonl", format_feature() + format_feature(point))
    assert uavcv("filter in.geojsonl", status=1).has_message("in.geojsonl", "expected numbers")


@pytest.mark.parametrize(("depth", "status"), [(250, 0), (600, 1), (5000, 1)])
def test_nesting_limit(uavcv, depth, status):
    write_text("in.geojsonl", format_feature(nested="X").replace('"X"', "[" * depth + "]" * depth))
    result = uavcv("filter in.geojsonl -o out.geojson", status=status)
    assert not status or result.stderr.startswith("uavcv: in.geojsonl")


def test_filter_rejects_unlocated_objects_and_closed_lines(uavcv):
    write_text("area.geojson", format_feature())
    unplaced = json.loads(format_feature(image="a.jpg", box=BOX, unplaced="it has no GPS"))
    objects = json.dumps(unplaced | {"geometry": None})
    assert uavcv("filter --within area.geojson", objects, 1).has_message("a.jpg", "no GPS")
    assert uavcv("filter --within area.geojson --allow-unplaced", objects).objects == []
    boundary = format_feature(shapely.geometry.mapping(shapely.LineString(SQUARE.exterior)))
    write_text("area.geojsonl", format_feature() + boundary)
    assert uavcv("filter --within area.geojsonl", format_feature(), 1).has_message("closed lines")


def test_corrupt_manifest_blocks_dataset_output(uavcv):
    write_dataset()
    write_text("out/.uavcv.json", "{")
    assert "earlier run" in uavcv("convert data --to coco -o out/ --force", status=1).stderr


def test_detect_killed_before_its_first_record_writes_no_output(uavcv, environment, oracle):
    os.mkfifo("blocked.png")  # Opening a FIFO blocks, which simulates a slow raster.
    command = ["uavcv", "detect", "blocked.png", "-m", oracle]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as process:
        output = process.stdout.read(1)
        process.kill()
        output += process.stdout.read()
    write_text("killed.geojsonl", output)
    for source in ("-", "killed.geojsonl"):
        assert uavcv(f"filter {source} -o trees.geojson", output, 1).has_message("truncated")
    assert not Path("trees.geojson").exists()


def test_gdal_reads_a_stream_with_its_markers(uavcv):
    metadata_record = format_metadata_record("a.tif")
    uavcv("filter -o out.geojsonl", format_feature(image="a.tif") * 2 + metadata_record)
    assert pyogrio.read_info("out.geojsonl", force_feature_count=True)["features"] == 3


def test_output_does_not_hide_and_replace_an_image_of_the_input_directory(uavcv):
    write_photo("photos/a.jpg")
    write_photo("photos/b.jpg")
    line = "enhance photos --steps wb -o photos/b.jpg"
    assert uavcv(line, status=2).has_message("is also an input")
    Path("photos/b.jpg").unlink()
    uavcv(line)
    uavcv(line)
