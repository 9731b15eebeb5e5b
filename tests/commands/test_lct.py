"""Training and inspection of land color tables."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.conftest import ROOT
from tests.support.scenes import (
    CLASS_COLORS,
    make_class_map,
    render_class_map,
    save_landcover_dataset,
    save_photo,
    save_raster,
    write_text,
)

CLASS_MAPS = [make_class_map(160, 120, seed) for seed in range(3)]


def classify_scene(uavcv, classes, model="t.lct"):
    save_photo("new.png", render_class_map(classes, 99))
    uavcv(f"classify new.png -m {model} -o map.png")
    return np.array(Image.open("map.png"))


def test_info_counts_seen_removed_and_kept_colors(uavcv):
    classes, image = np.repeat([1, 2], 1600).reshape(80, 40), np.zeros((80, 40, 3), "uint8")
    ambiguous, dark = (100, 100, 100), (10, 20, 30)
    image[:] = np.repeat(
        [(0, 200, 0), (0, 210, 0), ambiguous, dark, ambiguous, dark, *[(200, 0, 0)] * 2], 10, 0
    )[:, None]
    built = uavcv(f"lct build {save_landcover_dataset('d', [classes], [image])} -o t.lct --json")
    assert built.has_message("no pixels of Water")
    report = uavcv("lct info t.lct --json -o palette.png").json
    assert report == built.json
    counts = [
        [c[k] for k in ("pixels", "seen", "removed", "kept")] for c in report["classes"].values()
    ]
    assert counts == [[1600, 4, 2, 2], [1600, 3, 2, 1], [0, 0, 0, 0]]
    assert (report["unassigned"], report["version"]) == (1, 1)
    drawn = {color for _, color in Image.open("palette.png").getcolors(2**24)}
    assert {(0, 200, 0), (0, 210, 0), (200, 0, 0)} <= drawn
    assert not {ambiguous, dark} & drawn
    assert "50.0%" in uavcv("lct info t.lct").stdout


def test_model_is_independent_of_format_and_jobs(uavcv):
    uavcv(f"lct build {save_landcover_dataset('d', CLASS_MAPS)} -j 1 -o t.lct")
    uavcv("lct build d -j 3 -o again.lct")
    assert Path("t.lct").read_bytes() == Path("again.lct").read_bytes()
    assert Path("t.lct").stat().st_size < 300_000
    for format_name in ("coco", "yolo", "labelme"):
        uavcv(f"convert d --to {format_name} -o {format_name}/")
        uavcv(f"lct build {format_name} -o {format_name}.lct")
        with np.load("t.lct") as expected, np.load(f"{format_name}.lct") as actual:
            assert all((expected[key] == actual[key]).all() for key in expected if key != "facts")


def test_build_uses_train_splits_of_all_datasets(uavcv):
    save_landcover_dataset("d/train", CLASS_MAPS)
    save_landcover_dataset("d/val", CLASS_MAPS[:1])
    save_landcover_dataset("e", CLASS_MAPS[:2])
    shutil.copy("e/legend.csv", "d")
    assert uavcv("lct build d e -o t.lct --json").json["pictures"] == 5


def test_unlabeled_pixels_become_background(uavcv):
    sparse = [make_class_map(240, 200, seed, class_count=4) % 4 for seed in range(3)]
    assert uavcv(f"lct build {save_landcover_dataset('d', sparse)} -o t.lct --json").json[
        "background"
    ]
    assert (
        classify_scene(uavcv, ground_truth := make_class_map(240, 200, 9, class_count=4) % 4)
        == ground_truth
    ).mean() > 0.98


def test_unknown_colors_in_dense_masks_are_ignored(uavcv):
    with_unknown_colors = [np.where(np.arange(160) < 6, 0, classes) for classes in CLASS_MAPS]
    assert not uavcv(
        f"lct build {save_landcover_dataset('d', with_unknown_colors)} -o t.lct --json"
    ).json["background"]
    assert classify_scene(uavcv, np.zeros((40, 40), int)).all()
    assert uavcv("lct build d --background -o t.lct --json").json["background"]


def test_reliability_is_held_out_precision(uavcv):
    """Grass and sand have different colors in each image, so held-out precision is low."""
    maps = [make_class_map(240, 200, seed) for seed in range(3)]
    class_colors = np.array([CLASS_COLORS["Grass"], CLASS_COLORS["Sand"], (200, 60, 60)])
    images = [
        np.uint8([(0, 0, 0), *np.roll(class_colors, n, 0)[:2], CLASS_COLORS["Water"]])[classes]
        for n, classes in enumerate(maps)
    ]
    report = uavcv(f"lct build {save_landcover_dataset('d', maps, images)} -o t.lct --json").json
    grass, sand, water = (row["reliability"] or 0 for row in report["classes"].values())
    assert max(grass, sand) < 0.2 and water > 0.9


def test_texture_separates_classes_of_equal_color(uavcv):
    def make_textured_image(classes, seed):
        grain = np.random.default_rng(seed).integers(-30, 31, classes.shape)
        smooth = np.broadcast_to(np.abs(np.arange(240) % 120 - 60) - 30, classes.shape)
        return np.uint8(np.where(classes == 1, grain, smooth)[..., None] + (90, 140, 70))

    *maps, ground_truth = (make_class_map(240, 240, seed, 80, class_count=2) for seed in range(4))
    save_landcover_dataset(
        "d", maps, [make_textured_image(classes, n) for n, classes in enumerate(maps)]
    )
    uavcv("lct build d -o t.lct")
    save_photo("new.png", make_textured_image(ground_truth, 9))
    uavcv("classify new.png -m t.lct -o map.png")
    assert (np.array(Image.open("map.png")) == ground_truth).mean() > 0.93


def test_build_accepts_orthomosaic_with_vector_labels(uavcv, color_table):
    save_raster("ortho.tif", render_class_map(ground_truth := make_class_map(480, 400)))
    uavcv(f"classify ortho.tif -m {color_table} -o labels.gpkg")
    report = uavcv("lct build labels.gpkg --images ortho.tif -o t.lct --json").json
    assert report["gsd_m"] == pytest.approx(0.1, rel=0.01)
    assert all(row["reliability"] > 0.95 for row in report["classes"].values())
    assert (classify_scene(uavcv, ground_truth) == ground_truth).mean() > 0.98
    assert uavcv("lct build map.png -o again.lct --json").json["pictures"] == 1


def test_invalid_labels_report_cause(uavcv):
    save_landcover_dataset("none", [np.zeros((40, 40), int)])
    assert uavcv("lct build none -o t.lct", status=1).has_message(
        "no class has any pixels", "legend"
    )
    save_photo(
        f"{save_landcover_dataset('d', CLASS_MAPS)}/masks/1.png", np.zeros((60, 90, 3), "uint8")
    )
    assert uavcv("lct build d -o t.lct", status=1).has_message("1.png", "90 x 60", "160 x 120")
    assert not Path("t.lct").exists()
    assert uavcv("lct build d --set dark=2 -o t.lct", status=2).has_message("dark")


def test_invalid_model_files_report_cause(uavcv, color_table):
    write_text("text.lct", "name,color")
    Path("cut.lct").write_bytes(color_table.read_bytes()[:5000])
    with np.load(color_table) as stored:
        arrays = dict(stored)
    metadata = json.dumps(json.loads(arrays["facts"].tobytes()) | {"version": 99}).encode()
    np.savez(newer := io.BytesIO(), **arrays | {"facts": np.frombuffer(metadata, "uint8")})
    Path("newer.lct").write_bytes(newer.getvalue())
    zipfile.ZipFile("zip.lct", "w").close()
    for name, fragment in {
        "text": "lct build",
        "cut": "truncated",
        "newer": "upgrade",
        "zip": "",
    }.items():
        assert uavcv(f"lct info {name}.lct", status=1).has_message(f"{name}.lct", fragment)


@pytest.mark.parametrize("preset", ["", "--preset paper"])
def test_version_1_model_reproduces_stored_map(uavcv, preset):
    stored = ROOT / "tests/stored"  # Synthetic fixtures that must never be regenerated.
    uavcv(f"classify {stored}/land.png -m {stored}/version-1.lct {preset} -o map.png")
    expected_map = Image.open(stored / f"version-1{preset and '-paper'}.png")
    assert (np.array(Image.open("map.png")) == np.array(expected_map)).mean() > 0.999


def test_model_generalizes_to_unseen_dubai_scenes(uavcv, shared_directory):
    dubai = shared_directory / "data/dubai-landcover-masks"
    tiles, legend = (
        " ".join(f"'{dubai}/Tile {n}'" for n in (1, 2, 5, 6, 7)),
        f"--legend {dubai}/legend.csv",
    )
    uavcv(f"lct build {tiles} {legend} -o t.lct")
    uavcv(f"classify '{dubai}/Tile 3' -m t.lct -o maps/")
    assert uavcv(f"eval maps --truth '{dubai}/Tile 3' {legend} --json").json["f1"] > 0.62
