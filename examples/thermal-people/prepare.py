"""Convert HIT-UAV's train and val splits to a YOLO dataset. Its test split is never read.

A training frame with N people gets sqrt(N) extra copies, since 43% of the frames have none.
"""

import argparse
import math
import shutil
from itertools import product
from pathlib import Path

import cv2
import imagesize
import numpy as np
from numpy.typing import ArrayLike

from uavcv.core.boxes import FloatArray, get_box_centers, get_box_sizes
from uavcv.imagery.normalization import NODATA_GRAY
from uavcv.labels.read import LabelReader

CLASSES = ("person", "vehicle", "bicycle")
CLASS_INDICES = {"Person": 0, "Car": 1, "OtherVehicle": 1, "Bicycle": 2}


def write_labels(
    image_path: Path, class_indices: ArrayLike, boxes: FloatArray, copy_count: int
) -> None:
    """Write the label file of `image_path`, and `copy_count` links to both files."""
    size = imagesize.get(image_path)
    rows = np.hstack([get_box_centers(boxes), get_box_sizes(boxes)]) / (size * 2)
    label_path = (
        image_path.parents[2] / "labels" / image_path.parent.name / f"{image_path.stem}.txt"
    )
    np.savetxt(label_path, np.column_stack([class_indices, rows]), "%d %.5f %.5f %.5f %.5f")
    for path, index in product((image_path, label_path), range(copy_count)):
        path.with_stem(f"{path.stem}-{index + 1}").symlink_to(path.name)


def write_sample(voc_directory: Path, name: str, output: Path, split: str) -> None:
    objects = LabelReader().read_dataset(voc_directory / f"Annotations/{name}.xml").objects
    is_labelled = np.isin(objects.labels, list(CLASS_INDICES))
    source = voc_directory / f"JPEGImages/{name}.jpg"
    destination = output / "images" / split / source.name
    if split == "val":
        shutil.copyfile(source, destination)
    else:
        image = cv2.imread(str(source), cv2.IMREAD_GRAYSCALE)
        for x0, y0, x1, y1 in objects.boxes[~is_labelled].clip(0).astype(int):  # DontCare regions.
            image[y0:y1, x0:x1] = round(255 * NODATA_GRAY)
        cv2.imwrite(str(destination), image, [cv2.IMWRITE_JPEG_QUALITY, 85])
    class_indices = [CLASS_INDICES[label] for label in objects.labels[is_labelled]]
    copy_count = math.isqrt(class_indices.count(0)) if split == "train" else 0
    write_labels(destination, class_indices, objects.boxes[is_labelled], copy_count)


def write_dataset(voc_directory: Path, output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    for directory in ("images/train", "images/val", "labels/train", "labels/val"):
        (output / directory).mkdir(parents=True)
    for split in ("train", "val"):
        for name in (voc_directory / f"ImageSets/Main/{split}.txt").read_text().split():
            write_sample(voc_directory, name, output, split)
    (output / "data.yaml").write_text(
        f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc_directory", type=Path)
    parser.add_argument("output", type=Path)
    write_dataset(**vars(parser.parse_args()))
