"""Write a YOLO dataset of NEON's unlabeled plots, with a teacher model's detections as labels.

Usage: distill.py TEACHER DATA DATASETS OUTPUT
"""

import shutil
import sys
from pathlib import Path

from prepare_drones import EXCLUDED_PATTERN, HOLDOUT_PATTERN, read_rgb, write_image

import uavcv

MIN_SCORE, REPEAT_COUNT = 0.45, 3


def write_dataset(teacher: Path, data: Path, datasets: Path, output: Path) -> None:
    detector = uavcv.load_detector(teacher, conf=MIN_SCORE, gsd="native")
    annotations = [*datasets.glob("neon-evaluation/annotations/*"), *data.glob("neon-*/**/*.xml")]
    labeled_stems = {path.stem for path in annotations}
    shutil.rmtree(output, ignore_errors=True)
    for path in sorted(datasets.glob("neon-evaluation/RGB/*.tif")):
        is_excluded = EXCLUDED_PATTERN.search(path.name) or HOLDOUT_PATTERN.search(path.name)
        if not is_excluded and path.stem not in labeled_stems:
            rgb, image_path = read_rgb(path), output / f"images/train/neon/{path.stem}.jpg"
            write_image(image_path, rgb, detector.predict(rgb).boxes, REPEAT_COUNT)
    (output / "data.yaml").write_text("train: images/train\nnames: [tree]\n")


if __name__ == "__main__":
    write_dataset(*map(Path, sys.argv[1:]))
