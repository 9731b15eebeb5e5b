"""Fine-tuning on a few images: the defaults, the synthetic variants and `crowns-dino`."""

import copy
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from scipy import ndimage

import uavcv as api
from tests.support.downloads import download_model
from tests.support.scenes import make_scene, make_terrain, save_coco, save_photo, save_yolo
from uavcv.imagery.polygonize import rasterize
from uavcv.imagery.windows import Window
from uavcv.models.components import decode_components
from uavcv.models.loading import write_model_card
from uavcv.nn.backbones import load_backbone
from uavcv.nn.detectors.dino_crowns import DINO_REPOSITORY, DinoCrownDetector
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainDataset
from uavcv.training.feature_cache import CachedTrainStep
from uavcv.training.few_shot import (
    apply_few_shot_defaults,
    has_disjoint_polygons,
    should_use_dino,
)
from uavcv.training.sampler import CropSampler
from uavcv.training.synthesis import synthesize_images

SHORT_RUN = "train detector five --weights tree-crowns --set rotate=0 --set paste=0 --batch 4 -j 1"


@pytest.mark.parametrize("seed", range(2))
def test_labels_of_variants_follow_their_pixels(seed):
    save_photo("a.png", make_scene(300, 200, [[40, 30, 90, 50]]))
    ring = [40, 30, 90, 30, 90, 50, 46, 50, 40, 44]  # Without one corner, so it is not a box.
    annotation = {"bbox": [40, 30, 50, 20], "segmentation": [ring]}
    save_coco("labels.json", {"a.png": [annotation]}, size=(300, 200))
    examples = TrainDataset.load(api.load_dataset("labels.json").samples, ["tree"]).items
    variants = synthesize_images(examples, 96, TrainConfig(rotate=0.5, paste=1, seed=seed))
    assert max(len(variant.boxes) for variant in variants) > 2
    assert len({round(shapely.area(shapely.envelope(v.shapes)).sum()) for v in variants}) > 50
    for variant in variants:
        is_red = variant.pixels.rgb[..., 0] > 150
        is_labeled = rasterize(variant.shapes, [1] * len(variant.shapes), variant.bounds) > 0
        assert (is_labeled & ~is_red).sum() <= 0.04 * is_labeled.sum()
        # An object with less than 30% inside the variant has no label.
        assert (is_red & ~is_labeled).sum() <= 300 + 0.15 * is_labeled.sum()


def test_explicit_settings_override_the_defaults():
    save_yolo(Path("dataset"), {"train": 2})
    config = TrainConfig(batch=4, turn=0)
    config = apply_few_shot_defaults(config, api.load_dataset("dataset"), {"batch", "turn"})
    assert (config.batch, config.rotate, config.imgsz) == (4, 0, 128)


def test_offline_run_trains_crowns_and_resizes_large_objects(uavcv):
    pixels = make_terrain(96, 96)
    save_photo("small.png", pixels)
    save_photo("five/images/a.png", pixels.repeat(4, 0).repeat(4, 1))
    Path("five/labels").mkdir()
    Path("five/labels/a.txt").write_text("0 0.5 0.5 0.375 0.375\n")  # 144 px, four times 36.
    result = uavcv(f"{SHORT_RUN} --epochs 10 -o m.onnx", HF_HUB_OFFLINE="1")
    assert "training crowns instead" in result.stderr
    card = api.load_detector("m.onnx").network.card
    assert card.scale == 0.25 and "threshold" not in result.stderr
    shutil.copy("m.onnx", "unscaled.onnx")
    write_model_card(Path("unscaled.onnx"), replace(card, scale=1))
    actual = uavcv("detect five/images -m m.onnx --conf 0.02").boxes
    expected = uavcv("detect small.png -m unscaled.onnx --conf 0.02").boxes
    assert expected and np.array(actual) == pytest.approx(4 * np.array(expected), abs=0.1)


def save_squares(side_px):
    """Write the dataset `five`: one image with a red square."""
    save_photo("five/images/a.png", make_scene(192, 128, [[32, 32, 32 + side_px, 32 + side_px]]))
    row = np.array([32 + side_px / 2] * 2 + [side_px] * 2) / [192, 128, 192, 128]
    Path("five/labels").mkdir()
    Path("five/labels/a.txt").write_text(f"0 {' '.join(map(str, row))}\n")
    return api.load_dataset("five")


@pytest.mark.parametrize(
    ("side_px", "duration", "expected"),
    [(64, {"minutes": 2}, True), (20, {"minutes": 2}, False), (64, {"epochs": 1}, False)],
)
def test_dino_needs_large_objects_and_time(side_px, duration, expected):
    assert should_use_dino(TrainConfig(**duration), save_squares(side_px)) == expected


def test_dino_model_detects_in_a_new_image(uavcv):
    download_model(DINO_REPOSITORY)
    save_squares(64)
    # With the cached weights, it needs no network.
    uavcv(f"{SHORT_RUN} --epochs 50 --imgsz 128 -o m.onnx", HF_HOME=os.environ["HF_HOME"])
    assert api.load_detector("m.onnx").network.card.architecture == "crowns-dino"
    # Half of each side is no multiple of 32 px, so the network pads it.
    save_photo("new.png", make_scene(288, 160, [[180, 60, 244, 124]]))
    box = uavcv("detect new.png -m m.onnx").boxes[0]
    assert box == pytest.approx([180, 60, 244, 124], abs=16)
    assert uavcv("export m.onnx --format ncnn -o n/", status=1).has_message("NCNN")


def save_triangles(gap_px):
    """Write `labels.json`: one image with two red triangles, `gap_px` apart."""
    rings = [[x, 30, x + 60, 30, x + 60, 100] for x in (20, 80 + gap_px)]
    polygons = [shapely.Polygon(np.reshape(ring, (3, 2))) for ring in rings]
    pixels = make_scene(192, 128, [])
    pixels[rasterize(polygons, [1, 1], Window(0, 0, 192, 128)) > 0] = 220, 30, 30
    save_photo("a.png", pixels)
    annotations = [{"bbox": [ring[0], 30, 60, 70], "segmentation": [ring]} for ring in rings]
    save_coco("labels.json", {"a.png": annotations}, size=(192, 128))
    return api.load_dataset("labels.json")


def test_components_require_polygons_that_do_not_touch():
    assert has_disjoint_polygons(save_triangles(20))
    assert not has_disjoint_polygons(save_triangles(20).drop_polygons())
    assert not has_disjoint_polygons(save_triangles(0))


@pytest.mark.parametrize("seed", range(3))
def test_components_equal_those_of_scipy(seed):
    is_object = np.random.default_rng(seed).random((2, 12, 20)) < 0.3
    boxes, scores, class_ids = decode_components(is_object.astype(np.float32), (40, 24))
    for class_id, mask in enumerate(is_object):
        slices = ndimage.find_objects(ndimage.label(mask)[0])
        expected = [[2 * x.start, 2 * y.start, 2 * x.stop, 2 * y.stop] for y, x in slices]
        assert sorted(boxes[class_ids == class_id].tolist()) == sorted(expected)
    assert ((scores > 0) & (scores <= 1)).all()


def test_components_are_split_at_a_saddle():
    probabilities = np.zeros((2, 10, 20), np.float32)  # The second class has no object.
    probabilities[0, 2:8, 2:18] = 0.9
    probabilities[0, 2:8, 9:11] = 0.6
    boxes = decode_components(probabilities, (40, 20))[0]
    assert boxes.tolist() == [[4, 4, 20, 16], [20, 4, 36, 16]]


def test_polygon_labels_train_a_component_model(uavcv):
    download_model(DINO_REPOSITORY)
    save_triangles(30)
    command = SHORT_RUN.replace("five", "labels.json")
    uavcv(f"{command} --epochs 40 --imgsz 128 -o m.onnx", HF_HOME=os.environ["HF_HOME"])
    assert api.load_detector("m.onnx").network.card.design == {"components": True}
    expected = np.array([[20, 30, 80, 100], [110, 30, 170, 100]])
    assert np.array(sorted(uavcv("detect a.png -m m.onnx").boxes)) == pytest.approx(
        expected, abs=16
    )


def test_component_model_separates_classes_across_windows(uavcv):
    download_model(DINO_REPOSITORY)
    save_triangles(30)
    document = json.loads(Path("labels.json").read_text())
    document["categories"].append({"id": 2, "name": "pond"})
    document["annotations"][1]["category_id"] = 2
    Path("labels.json").write_text(json.dumps(document))
    pixels = np.array(Image.open("a.png"))
    pixels[:, 100:][(pixels[:, 100:] == (220, 30, 30)).all(axis=2)] = 30, 30, 220
    save_photo("a.png", pixels)
    command = SHORT_RUN.replace("five", "labels.json")
    uavcv(f"{command} --epochs 140 --imgsz 128 -o m.onnx", HF_HOME=os.environ["HF_HOME"])
    detector = api.load_detector("m.onnx", tile=192)
    assert detector.network.card.design == {"components": True}
    objects = detector.predict(np.tile(pixels, (2, 2, 1)))
    for label, x in (("tree", 20), ("pond", 110)):
        expected = [[x + dx, 30 + dy, x + 60 + dx, 100 + dy] for dx in (0, 192) for dy in (0, 128)]
        boxes = objects.boxes[objects.labels == label]
        boxes = boxes[np.lexsort((boxes[:, 1] // 128, boxes[:, 0] // 192))]
        assert boxes == pytest.approx(np.array(expected), abs=16)


@torch.no_grad()
def test_dino_features_equal_those_of_timm_on_the_resized_image():
    reference = load_backbone(Path(download_model(DINO_REPOSITORY)), 224).network
    network, rgb = DinoCrownDetector(1, False), torch.rand(1, 3, 256, 256)
    network.load_pretrained_dino()
    resized = torch.nn.functional.interpolate((rgb - 0.45) / 0.225, 224, mode="bilinear")
    expected = reference.forward_features(resized)[0, 1:]
    actual = network.extract_features(rgb)[0, -384:].flatten(1).T
    assert torch.allclose(actual, expected, atol=0.01)


def test_resumed_run_refills_the_feature_cache():
    dataset, network = save_squares(64), DinoCrownDetector(1, False)
    examples = TrainDataset.load(dataset.samples, dataset.classes).items
    arguments = CropSampler(examples, 64, TrainConfig(batch=2)), torch.device("cpu"), 1
    original = CachedTrainStep(network, *arguments, {})
    for _ in range(11):
        original.step(0)
    resumed = CachedTrainStep(copy.deepcopy(network), *arguments, copy.deepcopy(original.state))
    assert resumed.step(0) == original.step(0)
