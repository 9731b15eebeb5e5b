"""Merge the two NEON datasets into one YOLO dataset of symlinks, for the first stage of training.

Usage: prepare.py DATA OUT
"""

import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tighten import tighten_boxes

from uavcv.core.boxes import FloatArray, get_box_centers, get_box_sizes
from uavcv.imagery.files import open_image
from uavcv.labels.read import LabelReader

DEMO_PLOT = "OSBS_029"
# Raw imagery is 10% of the data but the most common input, so it is oversampled. SJER is not: its
# labels miss trees, which would bias the scores downward.
RAW_COPIES = {"SJER": 1, "OSBS": 2, "SOAP": 4, "YELL": 4}


def iter_plots(data: Path) -> Iterator[tuple[bool, Path, FloatArray]]:
    """Yield whether each plot is raw and not equalized, its path and its normalized boxes."""
    for name in ("neon-treetops-yolo", "neon-trees-voc"):
        for plot in LabelReader().read_dataset(data / name).samples:
            path, boxes = Path(str(plot.image)), plot.objects.boxes
            is_raw = "voc" in name
            with open_image(path) as image:
                if not is_raw and plot.split == "train":
                    boxes = tighten_boxes(image.read().rgb, boxes)
                yield is_raw, path, boxes / (image.bounds[2:] * 2)


def main(data: Path, output_directory: Path) -> None:
    shutil.rmtree(output_directory, ignore_errors=True)
    images, labels = (output_directory / name / "train" for name in ("images", "labels"))
    for directory in (images, labels):
        directory.mkdir(parents=True)
    for is_raw, path, boxes in iter_plots(data):
        if path.stem == DEMO_PLOT:
            continue
        rows = np.hstack([get_box_centers(boxes), get_box_sizes(boxes)])
        for index in range(RAW_COPIES[re.findall("[A-Z]{4}", path.name)[0]] if is_raw else 1):
            (images / f"{path.stem}-{index}{path.suffix}").symlink_to(path.resolve())
            np.savetxt(labels / f"{path.stem}-{index}.txt", rows, "0 %.6f %.6f %.6f %.6f")
    (output_directory / "data.yaml").write_text("train: images/train\nnames: [tree]\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
