"""The commands in the species and folds tutorials produce the expected results."""

import csv
import json
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio.warp import transform_geom

from tests.conftest import ROOT
from tests.support.scenes import UTM, make_scene, save_photo, save_raster, save_yolo, write_text

# Each color is red enough for the oracle to detect.
SPECIES = {"Chêne vert": (130, 20, 20), "Pin d'Alep": (220, 40, 220), "Érable, ô": (240, 130, 20)}
OAK, PINE, MAPLE = SPECIES
ARCHITECTURES = "yolo11n", "yolov8n"


def extract_shell_blocks(page, replacements):
    text = (ROOT / "docs/jobs" / page).read_text()
    for old, new in replacements.items():
        assert old in text, old
        text = text.replace(old, new)
    return re.findall(r"```sh\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def run_shell(fork_environment):
    """A function that runs a block in bash and returns the uavcv command lines that it ran."""

    def run(block):
        result = subprocess.run(
            ["bash", "-exc", block], env=fork_environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return re.findall(r"^\+ (uavcv .*)", result.stderr, re.MULTILINE)

    return run


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read_json(path):
    return json.loads(Path(path).read_text())


def make_crown(name, seed, width=40):
    pixels = make_scene(width, 40, [[2, 2, width - 2, 38]], foreground=SPECIES[name])
    return (pixels + np.random.default_rng(seed).integers(-9, 10, pixels.shape)).astype("uint8")


def save_site():
    """Write six crowns in 4 m squares: oaks in the west plot, and the others in the east."""
    stand = [OAK, PINE, PINE], [OAK, PINE, MAPLE]
    save_raster(
        "ortho.tif", np.vstack([np.hstack([make_crown(n, 0) for n in row]) for row in stand])
    )
    features = []
    for name, left, right in ("west", 0, 40), ("east", 40, 120):
        box = shapely.box(*UTM["transform"] * (left, 80), *UTM["transform"] * (right, 0))
        geometry = transform_geom(UTM["crs"], "EPSG:4326", box)
        features.append({"type": "Feature", "geometry": geometry, "properties": {"plot": name}})
    write_text("plots.geojson", json.dumps({"type": "FeatureCollection", "features": features}))


def test_species_tutorial(run_shell, backbone, oracle):
    for index, name in enumerate(SPECIES, 1):
        for n in range(8):
            width, suffix = 44 if n == 3 else 40, ("png", "JPG")[n % 2]
            save_photo(f"species/{name}/IMG {n}.{suffix}", make_crown(name, 10 * index + n, width))
        write_text(f"species/{name}/Thumbs.db", "no picture")
        save_photo(f"photos/été {index}.jpg", make_crown(name, index))
    shutil.copy(f"species/{OAK}/IMG 0.png", f"species/{OAK}/IMG 0 - copie.png")
    save_photo(f"species/{PINE}/misfiled.png", make_crown(OAK, 99))
    save_site()
    replacements = {
        "train classifier ": f"train classifier --backbone {backbone} -j 1 ",
        "detect ortho.tif": f"detect ortho.tif -m {oracle}",
    }
    for block in extract_shell_blocks("species.md", replacements):
        run_shell(block)

    scores = read_json("accuracy.json")
    assert scores["truth"] == scores["predicted"] == 26
    assert scores["accuracy"] == pytest.approx(25 / 26, abs=1e-4)
    assert scores["classes"][PINE]["recall"] == pytest.approx(8 / 9, abs=1e-4)
    assert Image.open("plots/mistakes.png").height > 100
    assert [row["label"] for row in read_csv_rows("photos.csv")] == list(SPECIES)

    assert Image.open("trees.jpg").size == (120, 80)
    assert Path("trees.gpkg").exists()
    counts = {
        row["plot"]: [int(row[f"count_{n}"]) for n in SPECIES]
        for row in read_csv_rows("counts.csv")
    }
    assert counts == {"west": [2, 0, 0], "east": [0, 3, 1]}
    for row, expected in zip(read_csv_rows("cover.csv"), ([32, 0, 0], [0, 48, 16]), strict=True):
        areas = [float(row[f"hectares_{name}"]) * 10_000 for name in SPECIES]
        assert areas == pytest.approx(expected, abs=1)


def save_export():
    """Write a Roboflow-style zip with a duplicate across splits and an invalid label row."""
    source = save_yolo(Path("source"), {"train": 6})
    for copy, (n, split) in enumerate(
        [*enumerate(["train"] * 4 + ["valid", "test"]), (0, "valid")]
    ):
        name, labels = f"{n}_png.rf.{copy:032x}", (source / f"labels/train/{n}.txt").read_text()
        pixels = np.array(Image.open(source / f"images/train/{n}.png"))
        save_photo(f"upload/{split}/images/{name}.jpg", pixels)
        write_text(f"upload/{split}/labels/{name}.txt", f"1{labels[1:]}" + "0 0.5 0.5" * (n == 1))
    split_lines = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_text("upload/data.yaml", f"{split_lines}nc: 2\nnames: [tree, dead_tree]\n")
    shutil.make_archive("export", "zip", "upload")


@pytest.mark.skipif(not shutil.which("unzip"), reason="needs unzip")
def test_folds_tutorial(run_shell, uavcv, run_detect):
    save_export()
    replacements = {
        "--folds 5": "--folds 2",
        "seq 5": "seq 2",
        "--epochs 100": "--epochs 1 --from-scratch --imgsz 64 -j 1",
    }
    prepare, loop, tabulate = extract_shell_blocks("folds.md", replacements)
    run_shell(prepare)
    audit = read_json("audit.json")["audit"]
    assert audit["leaks"]
    assert len(audit["invalid"]) == 1
    assert len(list(Path("folds").glob("*/images/val/*"))) == 7
    assert len({path.parent for path in Path("folds").glob("*/images/val/0_png*")}) == 1

    # Simulate an interrupted run: fold 1 has scores, well above those of one epoch of training.
    predictions = run_detect("folds/fold-1/images/val --conf 0.01").stdout
    for arch in ARCHITECTURES:
        tags = f"--tag model={arch} --tag fold=1"
        uavcv(f"eval --truth folds/fold-1 --split val {tags} -o scores/{arch}-1.json", predictions)
    command_lines = run_shell(loop)
    assert len(command_lines) == 2
    assert all("fold-2" in line for line in command_lines)
    assert run_shell(loop) == []
    run_shell(tabulate)
    for arch in ARCHITECTURES:
        scores = [read_json(f"scores/{arch}-{k}.json") for k in (1, 2)]
        assert sum(fold["truth"] for fold in scores) == 14
        values = [fold["map50"] for fold in scores]
        assert values[0] > 0.1
        cell = f"{statistics.mean(values):.3f} ({statistics.stdev(values):.3f})"
        assert f"| {arch} | {cell} |" in Path("by-model.md").read_text()
        assert f"{arch} & {cell} &" in Path("by-model.tex").read_text()
    for table in "by-class.md", "by-class.tex":
        assert re.search(r"dead\\_tree( [|&] [\d.]+ \([\d.]+\)){2}", Path(table).read_text())
