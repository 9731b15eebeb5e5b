"""Oriented boxes in `detect` and `train detector`, against Ultralytics and exact references."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from tests.support.oriented import (
    compute_corners,
    compute_polygon_iou,
    compute_red_fraction,
    make_oriented_scene,
)
from tests.support.scenes import make_terrain, save_photo, write_text
from uavcv.core.model_card import ModelCard
from uavcv.detect.detector import Detector, Settings
from uavcv.labels.read import LabelReader
from uavcv.models.decoding import Candidates
from uavcv.nn import architectures, checkpoints
from uavcv.nn.backend import RotatedTaskAlignedAssigner
from uavcv.training.assigner import SparseAssigner
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainDataset
from uavcv.training.losses import Criterion
from uavcv.training.sampler import CropSampler


class RedRectanglePredictor:
    """Predicts the minimum-area rectangle of each red region that is visible in a window."""

    card, max_input_size, is_batched = ModelCard(("ship",), task="obb"), None, False

    def warm_up(self, width, height):
        return

    def __call__(self, rgb, thresholds, filter_candidates):
        count, regions = cv2.connectedComponents(np.uint8(rgb[..., 0] > 0.6))
        pixels = (np.argwhere(regions == n)[:, ::-1] + 0.5 for n in range(1, count))
        rectangles = [cv2.minAreaRect(centers.astype("f4")) for centers in pixels]
        corners = [compute_corners(*c, w + 0.2, h + 0.2, a) for c, (w, h), a in rectangles]
        corners = np.reshape(corners, (-1, 4, 2))
        boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        scores, class_ids = np.full(len(boxes), 0.9), np.zeros(len(boxes), np.intp)
        return filter_candidates(Candidates(boxes, scores, class_ids, corners=corners))


@pytest.mark.parametrize("length", [30, 150])
@pytest.mark.parametrize("seed", range(3))
def test_objects_are_detected_once_across_tile_boundaries(length, seed):
    """Pairs lie side by side, so that their bounds overlap. The long ones exceed a tile."""
    rng, expected = np.random.default_rng(seed), []
    for center in np.indices((3, 3)).reshape(2, -1).T * 200 + 100 + rng.uniform(-9, 9, (9, 2)):
        angle = rng.uniform(0, np.pi)
        for offset in np.outer([-10, 10], [-np.sin(angle), np.cos(angle)]):
            expected.append(compute_corners(*center + offset, length, 14, np.degrees(angle)))
    detector = Detector(RedRectanglePredictor(), Settings(tile_px=128))
    objects = detector.predict(make_oriented_scene(600, 600, expected))
    assert len(objects) == len(expected) and objects.is_oriented.all()
    for corners in expected:
        assert max(compute_polygon_iou(corners, actual) for actual in objects.oriented_boxes) > 0.85


def test_detections_equal_those_of_ultralytics(uavcv):
    from ultralytics import YOLO

    torch.manual_seed(0)
    pixels, network = make_terrain(128, 96), architectures.build_network("yolo11n-obb", 2)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # Normalize the random features, so that the outputs vary.
    batch = np.stack([make_terrain(128, 96, seed) for seed in range(8)])
    network(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255)
    card = ModelCard(("car", "bus"), 128, architecture="yolo11n-obb", task="obb")
    checkpoints.save_checkpoint(network.eval(), card, Path("m.pt"))
    save_photo("a.png", pixels)
    expected = YOLO("m.pt").predict("a.png", conf=0.002, max_det=1000)[0].obb
    objects = uavcv("detect a.png -m m.pt --whole --conf 0.002 --precision f32").objects
    assert 10 < len(objects) == len(expected)
    for corners, score in zip(expected.xyxyxyxy.numpy(), expected.conf.tolist(), strict=True):
        best = max(objects, key=lambda record: compute_polygon_iou(record["oriented_box"], corners))
        assert compute_polygon_iou(best["oriented_box"], corners) > 0.99
        assert best["score"] == pytest.approx(score, abs=1e-4)


def test_training_targets_cover_the_objects():
    boxes = [compute_corners(x, y, 40, 14, x + y) for x in (40, 110, 180) for y in (40, 110)]
    save_photo("d/images/a.png", make_oriented_scene(220, 150, boxes))
    write_text("d/labelTxt/a.txt", "".join(f"{' '.join(map(str, c.flat))} car\n" for c in boxes))
    dataset = LabelReader().read_dataset(Path("d"))
    examples = TrainDataset.load(dataset.samples, dataset.classes).items
    config = TrainConfig(color=0)
    rgb, _, _, targets, masks = CropSampler(examples, 96, config, "obb").sample_batch(0)
    fractions = [
        compute_red_fraction(
            rgb[int(index)], compute_corners(*np.array(row) * 96, np.degrees(angle))
        )
        for index, _, *row, angle in targets.tolist()
    ]
    assert len(targets) > 8 and min(fractions) > 0.5 and np.median(fractions) > 0.85
    criterion = Criterion(architectures.build_network("yolo11n-obb", 1), config, False)
    terms = criterion(*map(torch.tensor, (rgb / np.float32(255), targets, masks)))[1]
    assert terms.keys() == {"box", "cls", "dfl", "angle"} and min(terms.values()) > 0


def test_sparse_assigner_matches_ultralytics_for_oriented_boxes():
    torch.manual_seed(0)
    points = torch.cartesian_prod(*[torch.arange(4.0, 128, 8)] * 2)
    shapes = torch.rand(2, 256 + 12, 3) * torch.tensor([30, 10, 3]) + torch.tensor([20, 10, 0])
    boxes = torch.cat([points.expand(2, -1, -1), shapes[:, :256]], 2)
    targets = torch.cat([128 * torch.rand(2, 12, 2), shapes[:, 256:]], 2)
    classes, valid_mask = torch.randint(4, (2, 12, 1)), torch.ones(2, 12, 1)
    inputs = torch.rand(2, 256, 4), boxes, points, classes, targets, valid_mask
    reference_assigner = RotatedTaskAlignedAssigner(10, 4, 0.5, 6.0, eps=1e-30)
    actual, expected = SparseAssigner(reference_assigner)(*inputs), reference_assigner(*inputs)
    assert actual[3].any() and torch.equal(actual[3], expected[3])
    assert torch.allclose(actual[2], expected[2], atol=1e-6)
