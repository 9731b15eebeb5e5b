"""The commands in the hail and forest tutorials produce the expected results."""

import csv
import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import onnx
import pyogrio.raw
import pyproj
import pytest
import shapely

from tests.conftest import ROOT
from tests.integration.test_docs import extract_commands
from tests.support import dng
from tests.support.flights import (
    FOCAL_PX,
    SIZE,
    CameraPose,
    compute_centroids,
    make_ground_texture,
    make_xmp,
)
from tests.support.scenes import (
    RED,
    UTM,
    make_scene,
    make_terrain,
    save_oracle,
    save_raster,
    save_voc,
)

MINIMAL_TRAINING_FLAGS = "--minutes 0.001 --from-scratch --imgsz 64 --batch 2 -j 1"
RAW_SIZE = (1024, 768)


def run_pipeline(uavcv, line):
    """Run a shell pipeline through the fork server, to avoid the startup time of each command."""
    line = re.sub(
        r"\S*\*\S*", lambda word: shlex.join(sorted(map(str, Path().glob(word[0])))), line
    )
    stream = ""
    for command in line.replace("\\\n", "").split("|"):
        stream = uavcv(command.strip().removeprefix("uavcv"), stream).stdout


def run_page(uavcv, page):
    """Run the commands of `page`, and return the model card of the trained model.

    A minimally trained model detects nothing, so it is replaced by an oracle with the same classes
    and color space.
    """
    for line in extract_commands(ROOT / "docs/jobs" / page):
        run_pipeline(
            uavcv,
            re.sub(r"--minutes \d+", MINIMAL_TRAINING_FLAGS, line).replace(
                "--size 256", "--size 100"
            ),
        )
        if line.startswith("uavcv train"):
            model = line.split()[-1]
            metadata = {entry.key: entry.value for entry in onnx.load(model).metadata_props}
            card = json.loads(metadata["uavcv"])
            save_oracle(model, 0.2, classes=card["classes"], color_space=card["color_space"])
    return card


def save_layer(path, boxes, **fields):
    """Write boxes in orthomosaic pixels as polygons in a Florida State Plane CRS."""
    to_state = pyproj.Transformer.from_crs(UTM["crs"], 2779, always_xy=True).transform
    shapes = shapely.transform(
        shapely.box(*np.transpose(boxes)),
        lambda xy: np.column_stack(to_state(*UTM["transform"] * xy.T)),
    )
    columns = list(fields.values()), list(fields)
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), *columns, crs="EPSG:2779", geometry_type="Polygon"
    )


def read_columns(path):
    metadata, _, _, values = pyogrio.raw.read(path)
    return dict(zip(metadata["fields"], values, strict=True))


def test_hail_tutorial(uavcv):
    fruit = np.array(
        [[x, y, x + 12, y + 12] for x in range(20, 600, 50) for y in (20, 60, 140)[: 2 + (x > 300)]]
    )
    pixels = make_terrain(600, 200)[..., [0, 0, 1]]
    for x0, y0, x1, y1 in fruit:
        pixels[y0:y1, x0:x1] = RED
    save_raster("ortho.tif", pixels)
    save_layer("patches.gpkg", [[left, 0, left + 100, 100] for left in (0, 200, 400)])
    save_layer("fruit.gpkg", fruit[(fruit[:, 0] % 200 < 100) & (fruit[:, 1] < 100)])
    save_layer(
        "plots.shp",
        [[0, 0, 300, 200], [300, 0, 900, 200], [900, 0, 1000, 200]],
        name=np.array(["Pré-Château", "Les Chênes", "Côte Sud"], object),
        yield_t_ha=np.array([40, np.nan, 20]),
    )

    assert run_page(uavcv, "hail.md")["classes"] == ["fruit"]

    check = json.loads(Path("check.json").read_text())
    assert (check["truth"], check["count_error"], check["f1"]) == (4, 0, 1)
    rows = list(csv.DictReader(Path("loss.csv").read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows] == ["Pré-Château", "Les Chênes", "Côte Sud"]
    assert [row["count"] for row in rows] == ["12", "18", ""]
    plots, kg = read_columns("loss.gpkg"), np.array([12, 18, np.nan]) * 0.18
    expected = {
        "flown": [1, 0.5, 0],
        "loss_kg": kg,
        "loss_value": kg * 0.9,
        "loss_share": kg / 1000 / 0.06 / [40, 30, 20],
    }
    for name, values in expected.items():
        assert plots[name] == pytest.approx(values, rel=0.01, abs=1e-5, nan_ok=True), name
    assert cv2.imread("loss.png").std() > 0
    assert "Hail damage" in Path("report.html").read_text()


def save_pair(stem, shot, trees, ground, monkeypatch):
    """Write a DNG and a smaller JPEG with black trees. Return the boxes in JPEG pixels."""
    boxes, scale = shot.project_boxes(trees, 1.5)[0], RAW_SIZE[0] / SIZE[0]
    shot.save_photo(
        f"{stem}.JPG", make_scene(*SIZE, boxes.round().astype(int), foreground=(0, 0, 0))
    )
    pixels = cv2.resize(shot.render_image(ground, boxes[:0]), RAW_SIZE)
    for x0, y0, x1, y1 in (boxes * scale).round().astype(int):
        pixels[y0:y1, x0:x1] = RED
    monkeypatch.setattr(
        dng, "XMP", make_xmp(shot.make_tags(CalibratedFocalLength=FOCAL_PX * scale))
    )
    dng.save_dng(f"{stem}.DNG", (pixels / 255) ** 2.2 * 0.8 + 0.01, pattern=None)
    return boxes


def test_forest_tutorial(uavcv, monkeypatch):
    trees, ground = np.array([[-3.0, -5, 0], [2, 4, 0], [7, -2, 0]]), make_ground_texture()
    for index, east in enumerate([-60, -57, 0, 60]):
        stem, stand = f"labelled/DJI_{index}", trees + np.array([round(east, -1), 0, 0])
        boxes = save_pair(stem, CameraPose(east), stand, ground, monkeypatch)
        save_voc(f"{stem}.xml", boxes, "dead tree", f"DJI_{index}.JPG")
    for index, shot in enumerate([CameraPose(), CameraPose(east=5, yaw=180)]):
        save_pair(f"flight/DJI_{index}", shot, trees, ground, monkeypatch)

    card = run_page(uavcv, "forest.md")

    assert (card["classes"], card["color_space"]) == (["dead tree"], "log")
    assert card["gsd_m"] == pytest.approx(30 / FOCAL_PX * SIZE[0] / RAW_SIZE[0], rel=0.01)
    splits = {path.stem: path.parts[1] for path in Path("dataset").rglob("*.tif")}
    assert splits["DJI_0"] == splits["DJI_1"] and len(set(splits.values())) == 3
    assert len(list(Path("check").rglob("*.png"))) == list(splits.values()).count("val")
    assert json.loads(Path("scores.json").read_text())["f1"] == 1
    records = list(map(json.loads, Path("trees.geojsonl").read_text().splitlines()))
    assert np.array(sorted(compute_centroids(records).tolist())) == pytest.approx(
        trees[:, :2], abs=0.3
    )
    assert read_columns("trees.gpkg")["views"].tolist() == [2, 2, 2]
    cells = read_columns("cells.gpkg")
    assert np.nansum(cells["count"]) == 3
    assert set(cells["level"][cells["count"] > 0]) == {"extreme"}
    assert cv2.imread("risk.png").std() > 0
    assert "extreme" in Path("forest.html").read_text()
