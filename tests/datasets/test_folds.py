"""Cross-validation folds keep overlapping samples together, for classifiers and color tables."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import Affine

from tests.support.scenes import (
    UTM,
    make_terrain,
    save_classification_dataset,
    save_coco,
    save_landcover_dataset,
    save_raster,
)
from uavcv.core.detections import Detections
from uavcv.datasets.folds import SampleRegions, assign_folds, group_samples
from uavcv.datasets.grouping import SampleGroups
from uavcv.labels.dataset import Sample

CELL_PX = 32


def save_shifted_raster(path, pixels, x_px, y_px=0):
    return save_raster(path, pixels, transform=UTM["transform"] * Affine.translation(x_px, y_px))


def save_overlapping_views(site_count, cell_count):
    """Save two GeoTIFFs per site. Each cell has a random color and a label unrelated to it."""
    generator, annotations = np.random.default_rng(0), {}
    for site in range(site_count):
        colors = generator.integers(0, 255, (1, cell_count + 2, 3), np.uint8)
        pixels = colors.repeat(CELL_PX, 0).repeat(CELL_PX, 1)
        labels = generator.permutation(np.arange(cell_count) % 2 + 1).tolist()
        for offset in (0, CELL_PX):
            name = f"view{offset}-{site}.tif"
            view = pixels[:, offset : offset + (cell_count + 1) * CELL_PX]
            save_shifted_raster(f"dataset/{name}", view, offset, 1000 * site)
            annotations[name] = [
                {"bbox": [index * CELL_PX - offset, 0, CELL_PX, CELL_PX], "category_id": label}
                for index, label in enumerate(labels, 1)
            ]
    size = ((cell_count + 1) * CELL_PX, CELL_PX)
    save_coco("dataset/labels.json", dict(sorted(annotations.items())), ("oak", "ash"), size)


@pytest.mark.parametrize("seed", range(4))
def test_samples_in_different_folds_never_overlap(seed):
    generator = np.random.default_rng(seed)
    origins = generator.integers(0, 50 * 4**seed, (2 + 2 * seed, 2))
    pixels = np.zeros((200, 200, 3), np.uint8)
    paths = [
        save_shifted_raster(f"{index}.tif", pixels + index, *origin)
        for index, origin in enumerate(origins)
    ]
    grouping = SampleGroups.from_samples(
        [Sample.from_detections(path, Detections.from_arrays(), (200, 200)) for path in paths]
    )
    image_indices = np.sort(generator.integers(len(paths), size=200))
    boxes = np.tile(generator.integers(0, 180, (200, 2)), 2) + np.array([0, 0, 20, 20])
    class_ids = generator.integers(3, size=200)
    samples = SampleRegions.from_pixel_boxes(
        image_indices, boxes, np.full(origins.shape, 200), class_ids
    )
    folds = assign_folds(group_samples(grouping, samples, 5), class_ids, 5)
    shapes = shapely.box(*(boxes + np.tile(origins[image_indices], 2)).T)
    overlaps = shapely.area(shapely.intersection(shapes[:, None], shapes)) > 0
    assert not (overlaps & (folds[:, None] > folds) & (folds >= 0)).any()
    assert (folds >= 0).mean() >= 0.5 and len(set(folds[folds >= 0])) > 1


@pytest.mark.parametrize(("site_count", "cell_count"), [(10, 4), (1, 40)])
def test_classifier_cannot_memorize_overlapping_views(uavcv, backbone, site_count, cell_count):
    save_overlapping_views(site_count, cell_count)
    uavcv(f"features dataset/labels.json --backbone {backbone} --views 1 -o new.npz")
    with np.load("new.npz") as stored:
        arrays = {key: stored[key] for key in stored if key != "leaks"}
    metadata = json.loads(arrays["facts"].tobytes())
    del metadata["grouped"]  # As version 0.3.0 wrote it, with one negative group per example.
    arrays["facts"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    np.savez("old.npz", **arrays | {"groups": -1 - np.arange(80)})
    command = "train classifier --head rf --set trees=9 -o model.clf --json"
    report = uavcv(f"{command} old.npz").json
    assert report["accuracy"] < 0.75 and report["truth"] >= 70
    shutil.rmtree("dataset")
    assert uavcv(f"{command} new.npz").json == report


def test_classifier_does_not_score_val_copies_of_train_images(uavcv, backbone):
    save_classification_dataset("dataset/train", 3)
    save_classification_dataset("dataset/val", 1, seed=50)
    shutil.copy("dataset/train/Sand/Sand1.png", "dataset/val/Sand/renamed.png")
    result = uavcv(f"train classifier dataset --backbone {backbone} -o model.clf --json")
    assert result.has_message("1 of 4 val", "renamed.png") and result.json["truth"] == 3


@pytest.mark.parametrize("link", ["copy", "group"])
def test_lct_reliability_keeps_linked_images_together(uavcv, link):
    """Each site's colors contradict those of the others, so only a leak gives reliability."""
    classes = np.repeat([1, 2, 3], 24 * 72).reshape(72, 72)
    colors = np.uint8([(200, 40, 40), (40, 200, 40), (40, 40, 200)])
    images = [
        np.roll(colors, index // 2, 0)[classes - 1] + np.uint8(index * (link == "group"))
        for index in range(6)
    ]
    save_landcover_dataset("dataset", [classes] * 6, images)
    for path in list(Path("dataset").rglob("*.png")):
        path.rename(path.with_stem(f"site{int(path.stem) // 2}-{path.stem}"))
    options = "--group 'site.'" if link == "group" else ""
    report = uavcv(f"lct build dataset {options} -o site.lct --json").json
    assert all((row["reliability"] or 0) < 0.2 for row in report["classes"].values())


def test_lct_scores_one_image_when_all_images_overlap(uavcv):
    mosaic = make_terrain(300, 240) // 4
    classes = np.tile(np.repeat([1, 2, 3], 20), (240, 5))
    mosaic += np.uint8([(0, 0, 0), (150, 0, 0), (0, 150, 0), (0, 0, 150)])[classes]
    save_landcover_dataset(
        "dataset", [classes[:, :240], classes[:, 60:]], [mosaic[:, :240], mosaic[:, 60:]]
    )
    report = uavcv("lct build dataset -o site.lct --json").json
    assert all(row["reliability"] > 0.8 for row in report["classes"].values())
    assert uavcv("lct build dataset --group folder -o site.lct").has_message(
        "reliability is undefined"
    )
