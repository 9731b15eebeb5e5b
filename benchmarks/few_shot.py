"""Fine-tuning `tree-crowns` on five images of roofs. `DRAW` seeds the choice of the images."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
from measure import WORK_DIRECTORY, evaluate_predictions, measure_command, print_table

_MIN_ROOF_COUNT = 3


def _read_roofs(label_path: Path) -> list[str]:
    return [line for line in label_path.read_text().splitlines(True) if line.startswith("0 ")]


def _convert_to_box(line: str) -> str:
    points = np.array(line.split()[1:], float).reshape(-1, 2).clip(0, 1)
    values = *(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)
    return f"0 {' '.join(map(str, values))}\n"


def _copy_roofs(label_paths: list[Path], directory: Path, as_boxes: bool = False) -> None:
    """Write a dataset without the class of solar panels."""
    shutil.rmtree(directory, ignore_errors=True)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text("roof\n")
    for path in label_paths:
        image_path = path.parents[2] / "images" / path.parent.name / f"{path.stem}.jpg"
        shutil.copyfile(image_path, directory / "images" / image_path.name)
        lines = map(_convert_to_box, _read_roofs(path)) if as_boxes else _read_roofs(path)
        (directory / "labels" / path.name).write_text("".join(lines))


def benchmark_five(data: Path) -> None:
    """Two minutes on five images of roofs, then F1 at IoU 0.4 on the 47 images of val."""
    labels = data / "tyrol-roofs-yoloseg/labels"
    paths = [p for p in sorted(labels.glob("train/*")) if len(_read_roofs(p)) >= _MIN_ROOF_COUNT]
    paths = random.Random(int(os.getenv("DRAW", "0"))).sample(paths, 5)
    _copy_roofs(sorted(labels.glob("val/*")), WORK_DIRECTORY / "roofs")
    rows = []
    for name in ("Polygons", "Boxes"):
        _copy_roofs(paths, WORK_DIRECTORY / "five", as_boxes=name == "Boxes")
        training = measure_command(
            "uavcv train detector five --weights tree-crowns --minutes 2 -o five.onnx"
        )
        detection = measure_command(
            "uavcv detect roofs/images -m five.onnx --conf 0.01 -o five.geojsonl"
        )
        report = evaluate_predictions("five.geojsonl --truth roofs --iou 0.4")
        scores = (f"{report[key]:.3f}" for key in ("f1", "conf", "best_f1"))
        rows.append([name, *training.cells, *detection.cells, *scores])
    header = ["Training, seconds", "MB", "Detection, seconds", "MB", "F1", "Threshold", "Best F1"]
    print_table(["Labels", *header], rows)


PARTS = (benchmark_five,)
