"""Copy a dataset, and add a patch around each error that a model makes on its train split.

Usage: mine.py MODEL DATASET OUTPUT

Random crops are mostly easy. A patch is repeated in proportion to its error: the score of a false
positive, or 1 minus the score with which an object was detected.
"""

import os
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
from prepare import CLASSES, write_labels

from uavcv.core.boxes import FloatArray, compute_iou, find_intersecting_pairs, get_box_centers
from uavcv.core.detections import Detections
from uavcv.datasets.tiling import TileConfig
from uavcv.detect.detector import Detector, Settings
from uavcv.imagery.windows import Window
from uavcv.labels.dataset import Sample
from uavcv.labels.read import LabelReader
from uavcv.models.network import Network

PATCH_PX = 96
PATCH_CONFIG = TileConfig(min_visible=0.3)
MIN_FALSE_SCORE, MIN_MISS_ERROR = 0.15, 0.45
COPIES_PER_ERROR = {"person": 6, "vehicle": 2, "bicycle": 2}


def find_errors(predicted: Detections, target: Detections) -> tuple[Detections, FloatArray]:
    """Return the false positives and the weakly detected objects, and the error of each."""
    groups = predicted.get_class_ids(CLASSES), target.get_class_ids(CLASSES)
    a, b = find_intersecting_pairs(predicted.boxes, target.boxes, groups)
    is_match = compute_iou(predicted.boxes[a], target.boxes[b]) >= 0.5
    miss_errors = np.ones(len(target))
    np.minimum.at(miss_errors, b[is_match], 1 - predicted.scores[a[is_match]])
    false_positives = predicted[np.delete(np.arange(len(predicted)), a[is_match])]
    is_missed = miss_errors >= MIN_MISS_ERROR
    objects = Detections.concatenate([false_positives, target[is_missed]])
    return objects, np.concatenate([false_positives.scores, miss_errors[is_missed]])


def write_patches(predicted: Detections, target: Sample, directory: Path) -> None:
    source = Path(str(target.image))
    frame = cv2.imread(str(source), cv2.IMREAD_GRAYSCALE)
    objects, errors = find_errors(predicted, target.objects)
    frame_bounds = Window(0, 0, *frame.shape[::-1])
    max_origin = np.array(frame.shape[::-1]) - PATCH_PX
    origins = (get_box_centers(objects.boxes) - PATCH_PX / 2).clip(0, max_origin).astype(int)
    for index, (x, y) in enumerate(origins.tolist()):
        path = directory / f"{source.stem}_{index}.png"
        cv2.imwrite(str(path), frame[y : y + PATCH_PX, x : x + PATCH_PX])
        window = Window(x, y, x + PATCH_PX, y + PATCH_PX)
        clipped, is_visible = PATCH_CONFIG.clip_visible(target.objects, window, frame_bounds)
        visible = clipped[is_visible]
        copy_count = int(errors[index] * COPIES_PER_ERROR[objects.labels[index]])
        write_labels(
            path, visible.get_class_ids(CLASSES), visible.boxes - window[:2] * 2, copy_count
        )


def write_dataset(model: Path, dataset: Path, output: Path) -> None:
    job_count = os.process_cpu_count() or 1
    settings = Settings(conf=MIN_FALSE_SCORE, tile_px=1024)
    detector = Detector(Network.open(model, "cpu", job_count), settings, job_count)
    samples = LabelReader(split="train").read_dataset(dataset).samples
    frames = {path: sample for sample in samples if not (path := Path(sample.image)).is_symlink()}
    shutil.rmtree(output, ignore_errors=True)
    shutil.copytree(dataset, output, symlinks=True)
    for predicted, target in zip(detector.run(frames), frames.values(), strict=True):
        write_patches(predicted.objects, target, output / "images/train")


if __name__ == "__main__":
    write_dataset(*map(Path, sys.argv[1:]))
