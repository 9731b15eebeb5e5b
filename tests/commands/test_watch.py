"""Tests of `watch`."""

import io
import json
import subprocess
import time
from pathlib import Path

from PIL import Image

from tests.support.flights import CameraPose
from tests.support.scenes import make_scene, make_terrain, save_photo, save_raster
from tests.support.servers import run_in_background


def test_image_is_emitted_only_when_complete(environment):
    save_photo("in/old.png", make_terrain(64, 64))
    Image.fromarray(make_terrain(300, 300)).save(content := io.BytesIO(), "JPEG")
    jpeg, tiff = content.getvalue(), Path(save_raster("a.tif", make_terrain(300, 300))).read_bytes()
    with run_in_background(
        "uavcv watch in --settle 0.2", environment, stdout=subprocess.PIPE, text=True
    ) as watch:
        assert watch.stdout.readline() == "in/old.png\n"
        Path("in/new").mkdir()
        Path("in/new/a.JPG").write_bytes(jpeg[:9000])
        Path("in/b.tif").write_bytes(tiff[:9000])
        with Path("in/open.jpg").open("wb", buffering=0) as file:
            file.write(jpeg)  # Ends with an end marker, as after an embedded thumbnail.
            time.sleep(0.6)
            Path("in/notes.txt").touch()
            Path("in/.hidden.jpg").write_bytes(jpeg)
            Path("in/.hidden.jpg").rename("in/moved.jpg")
            assert watch.stdout.readline() == "in/moved.jpg\n"
        assert watch.stdout.readline() == "in/open.jpg\n"
        for name, data in {"in/new/a.JPG": jpeg, "in/b.tif": tiff, "in/old.png": jpeg}.items():
            Path(name).write_bytes(data)
            assert watch.stdout.readline() == f"{name}\n"


def test_done_emits_only_images_without_results(uavcv, run_detect):
    for name in "abc":
        CameraPose().save_photo(f"in/{name}.jpg", make_scene(640, 480, [[9, 9, 99, 99]]))
    predictions = run_detect("in --gsd native").stdout
    Path("cut.geojsonl").write_text(predictions[:-40])
    assert uavcv("watch in --once --done cut.geojsonl").stdout == "in/c.jpg\n"
    assert uavcv("locate -o spool/", predictions).stdout.split()[0] == "spool/in/a.jpg.geojsonl"
    Path("spool/in/b.jpg.geojsonl").write_text("")
    time.sleep(0.02)
    CameraPose(yaw=5).save_photo("in/c.jpg")
    assert uavcv("watch in --once --done spool").stdout.split() == ["in/b.jpg", "in/c.jpg"]
    Path("in/cut.jpg").write_bytes(Path("in/a.jpg").read_bytes()[:2000])
    assert uavcv("watch in --once --settle 0", status=1).has_message("cut.jpg")
    assert uavcv("watch nowhere", status=1).has_message("nowhere")


def test_pipeline_emits_results_per_image(environment, oracle, color_table):
    Path("in").mkdir()
    command = f"uavcv watch in | uavcv detect - -m {oracle} --gsd native"
    command += f" | uavcv fuse --table {color_table} | uavcv locate"
    with run_in_background(command, environment, stdout=subprocess.PIPE) as pipeline:
        for name in ("in/a.jpg", "in/b.jpg"):
            CameraPose().save_photo(name, make_scene(640, 480, [[9, 9, 99, 99]]))
            first = json.loads(pipeline.stdout.readline())
            assert first["geometry"] and first["properties"]["image"] == name
            next(line for line in pipeline.stdout if b'"picture"' in line)
