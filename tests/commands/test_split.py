"""Splits, and the audit that finds leaks in them."""

import re
import shutil
from collections import Counter
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import shapely

from tests.support.flights import CameraPose
from tests.support.scenes import (
    make_scene,
    make_terrain,
    read_tree,
    save_coco,
    save_photo,
    save_raster,
    save_voc,
    save_yolo,
    write_text,
)


def read_splits(uavcv, directory):
    return {
        Path(metadata["image"]).stem: metadata["split"]
        for metadata in uavcv(f"filter {directory}").metadata_records
    }


def save_uniform_dataset(count, names=("common", "rare"), name="{}.png"):
    """Save uniform images. One in ten has the rare class, and one in five has no objects."""
    annotations = {
        name.format(n): []
        if n % 5 == 1
        else [{"bbox": [1, 1, 5, 5], "category_id": 1 + (n % 10 == 0)}] * (1 + n % 3)
        for n in range(count)
    }
    for entry in annotations:
        save_photo(f"d/{entry}", make_scene(100, 50, []))
    save_coco("d/labels.json", annotations, names)


def test_split_is_proportional_stratified_and_seeded(uavcv):
    save_uniform_dataset(100)
    report = uavcv("split d --ratio 70,20,10 --json -o a/").json["splits"]
    assert [(entry["pictures"], entry["negatives"]) for entry in report.values()] == [
        (70, 14),
        (20, 4),
        (10, 2),
    ]
    for name in ("common", "rare"):
        counts = np.array([entry["classes"][name] for entry in report.values()])
        assert np.allclose(counts / counts.sum(), [0.7, 0.2, 0.1], atol=0.04)
    uavcv("split d -j 1 -o b/")
    assert read_tree("a") == read_tree("b")
    uavcv("split d --seed 1 -o b/")
    assert read_splits(uavcv, "a") != read_splits(uavcv, "b")
    assert len(list(Path("b").rglob("*.png"))) == 100  # None is left over from the other seed.


def test_folds_validate_every_image_once(uavcv):
    save_uniform_dataset(50)
    uavcv("split d --folds 5 --to yolo -o out/")
    folds = [read_splits(uavcv, f"out/fold-{index}") for index in range(1, 6)]
    assert all(Counter(fold.values()) == {"train": 40, "val": 10} for fold in folds)
    assert len({name for fold in folds for name, split in fold.items() if split == "val"}) == 50


def test_class_directory_layout_is_preserved(uavcv):
    for index in range(30):
        save_photo(f"d/{'abc'[index % 3]}/{index}.png", make_scene(20, 20, [], (index,) * 3))
    uavcv("split d --ratio 0.8,0.2 -o out/")
    counts = Counter(path.parent.as_posix() for path in Path("out").rglob("*.png"))
    assert counts == {
        f"out/{split}/{name}": n for split, n in (("train", 8), ("val", 2)) for name in "abc"
    }


@pytest.mark.parametrize("pattern", [r"^p(\d)", r"p\d"])
def test_groups_stay_together(uavcv, pattern):
    save_uniform_dataset(60, name="p{:02}.png")
    uavcv(f"split d --ratio 50,50 --group '{pattern}' -o out/")
    assert len({(name[:2], split) for name, split in read_splits(uavcv, "out").items()}) == 6
    assert uavcv("split d --group nothing -o other/", status=2).has_message("matches no")


def save_tiled_mosaic(uavcv, overlap, suffix="tif", side=480, count=1):
    boxes = [[x, y, x + 9, y + 9] for x in range(5, side, 30) for y in range(5, side, 30)]
    for index in range(count):
        name, pixels = f"d/m{index}.{suffix}", make_terrain(side, side, index)
        transform = rasterio.Affine(0.1, 0, 404000 + 1000 * index, 0, -0.1, 3285000)
        save_raster(name, pixels, transform=transform) if suffix == "tif" else save_photo(
            name, pixels
        )
        save_voc(f"d/m{index}.xml", boxes)
    uavcv(f"tile d --size 48 --overlap {overlap} -o tiles/")


def build_tile_boxes(splits):
    corners = {name: list(map(int, re.findall(r"_[xy](\d+)", name))) for name in splits}
    return [(shapely.box(x, y, x + 48, y + 48), splits[name]) for name, (x, y) in corners.items()]


def has_leak(splits):
    return any(
        a != b and (one & other).area
        for (one, a), (other, b) in combinations(build_tile_boxes(splits), 2)
    )


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_overlapping_tiles_split_in_blocks_with_few_dropped(uavcv, suffix):
    save_tiled_mosaic(uavcv, 12, suffix)
    report, splits = uavcv("split tiles --json -o out/").json, read_splits(uavcv, "out")
    assert not has_leak(splits)
    # Of 13 x 13 tiles, one straight cut across and a short one from it to the edge cost 13 and 4.
    assert len(report["dropped"]) == 169 - len(splits) <= 17
    fractions = [count / len(splits) for _, count in sorted(Counter(splits.values()).items())]
    assert np.allclose(fractions, [0.1, 0.7, 0.2], atol=0.03)
    assert uavcv("stats out --strict --json").json["audit"]["leaks"] == []
    uavcv("split tiles --folds 3 -o folds/")
    folds = [read_splits(uavcv, f"folds/fold-{index}") for index in (1, 2, 3)]
    assert not any(map(has_leak, folds))
    assert sum(Counter(fold.values())["val"] for fold in folds) == 169


def test_renamed_adjacent_tiles_split_in_blocks(uavcv):
    save_tiled_mosaic(uavcv, 0)
    names = {path.stem: f"{hash(path.stem) % 10**9}" for path in Path("tiles/images").iterdir()}
    for old, new in names.items():
        save_voc(f"renamed/{new}.xml", [])
        shutil.copy(f"tiles/images/{old}.tif", f"renamed/{new}.tif")
    assert uavcv("split renamed --json -o out/").json["dropped"] == []
    splits = read_splits(uavcv, "out")
    tile_boxes = build_tile_boxes({old: splits[new] for old, new in names.items()})
    for split in ("train", "val", "test"):
        assert (
            shapely.union_all(
                [box for box, tile_split in tile_boxes if tile_split == split]
            ).geom_type
            == "Polygon"
        )


def test_mosaics_stay_intact_when_numerous(uavcv):
    save_tiled_mosaic(uavcv, 12, side=96, count=10)
    assert uavcv("split tiles --json -o out/").json["dropped"] == []
    assert len({(name[:2], split) for name, split in read_splits(uavcv, "out").items()}) == 10


def test_stats_reports_leak_between_overlapping_tiles(uavcv):
    save_tiled_mosaic(uavcv, 12, "png", side=120)
    for index, path in enumerate(sorted(Path("tiles/images").iterdir())):
        save_voc(f"bad/{'val' if index == 4 else 'train'}/{path.stem}.xml", [])
        shutil.copy(path, f"bad/{'val' if index == 4 else 'train'}")
    result = uavcv("stats bad --strict --json", status=3)
    assert [leak["splits"] for leak in result.json["audit"]["leaks"]] == [["val", "train"]]
    assert result.has_message("leaks")


def test_copies_are_grouped_by_name(uavcv):
    for index in range(8):
        for copy in (f"_jpg.rf.{index:032x}", f"_jpg.rf.{index + 50:032x}", "", "_aug1_blur"):
            save_photo(f"d/{index}{copy}.png", make_scene(20, 20, []))
            save_voc(f"d/{index}{copy}.xml", [])
    uavcv("split d --ratio 50,25,25 -o out/")
    assert len({(name[0], split) for name, split in read_splits(uavcv, "out").items()}) == 8


@pytest.mark.parametrize("link_type", ["pose", "name"])
def test_overlapping_photos_and_copies_are_reported_and_grouped(uavcv, link_type):
    """Six pairs have one image in each split. Their pixels are unrelated."""
    for pair, side in np.ndindex(6, 2):
        stem = f"{pair}_aug1_blur" if side and link_type == "name" else f"{pair}" + "b" * side
        name, pixels = f"bad/{('train', 'val')[side]}/{stem}", make_terrain(64, 48, 2 * pair + side)
        shot = CameraPose(500 * pair + side * (2 if link_type == "pose" else 250))
        shot.save_photo(f"{name}.jpg", pixels, CalibratedFocalLength=56)
        save_voc(f"{name}.xml", [])
    assert len(uavcv("stats bad --strict --json", status=3).json["audit"]["leaks"]) == 6
    uavcv("split bad --ratio 50,50 -o out/")
    splits = read_splits(uavcv, "out")
    assert Counter(splits.values()) == {"train": 6, "val": 6}
    assert len({(name[0], split) for name, split in splits.items()}) == 6
    assert uavcv("stats out --strict --json").json["audit"]["leaks"] == []


def test_overlap_is_detected_from_pixels(uavcv):
    rotation = cv2.getRotationMatrix2D((128, 128), 45, 1)
    for index in range(6):
        mosaic = make_terrain(400, 256, index)
        views = [
            mosaic[:, :256],
            mosaic[:, 120:376],
            mosaic[:, 255::-1] // 2,
            cv2.warpAffine(mosaic, rotation, (256, 256)),
        ]
        for view, pixels in enumerate(views):
            for name in (f"all/{view}{index}", f"bad/{'val' if view else 'train'}/{view}{index}"):
                save_photo(f"{name}.jpg", np.ascontiguousarray(pixels))
                save_voc(f"{name}.xml", [])
    assert len(uavcv("stats bad --json").json["audit"]["leaks"]) == 18
    assert uavcv("stats bad --no-match --json").json["audit"]["leaks"] == []
    uavcv("split all --folds 6 -o out/")
    for index in range(1, 7):
        val_names = [
            name
            for name, split in read_splits(uavcv, f"out/fold-{index}").items()
            if split == "val"
        ]
        assert len(val_names) == 4 and len({name[1] for name in val_names}) == 1
    assert uavcv("split all --folds 7 -o more/", status=1).has_message(
        "7 parts", "same ground", "--no-match"
    )


def test_real_overlapping_photos_stay_together(uavcv, shared_directory):
    save_yolo(Path("d"), {"train": 20})
    for path in (shared_directory / "data/flight-brighton-dji/images").iterdir():
        Path("d/images/train", path.name).symlink_to(path)
    assert uavcv("split d --no-match --json -o out/").json["dropped"] == []
    assert len({split for name, split in read_splits(uavcv, "out").items() if "DJI" in name}) == 1


def test_stats_finds_leak_between_real_videos(uavcv, shared_directory):
    leaks = uavcv(f"stats {shared_directory}/data/aerial-cars-yolo --json").json["audit"]["leaks"]
    assert leaks and all("/val/DJI_0013" in leak["pictures"][0] for leak in leaks)


@pytest.mark.parametrize(
    "options", ["--ratio 70", "--ratio a,b", "--ratio 0,0", "--ratio 1,1 --folds 2"]
)
def test_invalid_ratio_is_rejected(uavcv, options):
    write_text("d.geojsonl", "")
    assert uavcv(f"split d.geojsonl {options} -o out/", status=2).has_message("--ratio")


def test_tiles_of_real_overlapping_photos_stay_together(uavcv, shared_directory):
    for index in (21, 23):
        save_voc(f"d/{index}.xml", [])
        Path(f"d/{index}.jpg").symlink_to(
            shared_directory / f"data/flight-brighton-dji/images/DJI_00{index}.JPG"
        )
    uavcv("tile d --size 2048 --format jpg -o tiles/")
    assert uavcv("split tiles --ratio 50,50 -o out/", status=1).has_message("overlap")


def test_tiles_of_augmented_tiles_follow_their_parents(uavcv):
    save_tiled_mosaic(uavcv, 0, "png", side=192)
    uavcv("augment tiles --times 2 -o copies/")
    uavcv("tile copies --size 24 -o small/")
    uavcv("split small --ratio 75,25 -o out/")
    splits = read_splits(uavcv, "out")
    assert len({(name[:12], split) for name, split in splits.items()}) == 16
    assert Counter(splits.values()) == {"train": 96, "val": 32}


def test_folds_are_not_read_as_one_dataset(uavcv):
    save_uniform_dataset(4)
    uavcv("split d --folds 2 -o folds/")
    assert uavcv("augment folds -o out/", status=1).has_message("folds/fold-1")
