"""Print a model's scores on a dataset's val split, by rendering, flight height and camera angle.

Usage: score.py MODEL DATASET

All renderings but white-hot are synthetic: they are computed from the 8-bit white-hot images.
"""

import os
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from matplotlib import colormaps

from uavcv.detect.detector import Detector, Settings
from uavcv.imagery.image import Array
from uavcv.labels.dataset import Sample
from uavcv.labels.read import LabelReader
from uavcv.metrics.detection import DetectionEvaluation
from uavcv.models.network import Network

# Matplotlib's names. Training uses neither gnuplot2 nor nipy_spectral.
RENDERINGS = ("white-hot", "gray_r", "inferno", "jet", "gnuplot2", "nipy_spectral", "16-bit")


def render_image(gray: Array, rendering: str, stem: Path) -> str:
    """Write `gray` in `rendering`, and return the file's path."""
    if rendering == "16-bit":
        path, image = f"{stem}.tif", 29000 + 7 * gray.astype(np.uint16)
    else:
        path, image = f"{stem}.jpg", colormaps[rendering](gray, bytes=True)[..., 2::-1]
    cv2.imwrite(path, image)
    return path


def print_scores(title: str, pairs: list[tuple[Sample, Sample]], network: Network) -> None:
    card = network.card
    objects = [(predicted.objects, target.objects) for predicted, target in pairs]
    classes = DetectionEvaluation.from_pairs(
        objects, list(card.classes), 0.5, card.threshold
    ).to_dict()["classes"]
    cells = [f"{name} AP50 {classes[name]['map50'] or 0:.3f}" for name in card.classes]
    cells += [f"person {key} {classes['person'][key] or 0:.3f}" for key in ("precision", "recall")]
    print(f"{title}: {', '.join(cells)}, {classes['person']['truth']} people", flush=True)


def main(model: Path, dataset: Path) -> None:
    job_count = os.process_cpu_count() or 1
    network = Network.open(model, "cpu", job_count)
    detector = Detector(network, Settings(conf=0.01), job_count)
    targets = [
        sample for sample in LabelReader().read_dataset(dataset).samples if sample.split == "val"
    ]
    print(f"{model.name}, threshold {network.card.threshold}, {len(targets)} images")
    for rendering in RENDERINGS:
        with tempfile.TemporaryDirectory() as directory:
            paths = (
                str(target.image)
                if rendering == "white-hot"
                else render_image(
                    cv2.imread(str(target.image), cv2.IMREAD_GRAYSCALE),
                    rendering,
                    Path(directory, str(index)),
                )
                for index, target in enumerate(targets)
            )
            pairs = list(zip(detector.run(paths), targets, strict=True))
        if errors := [predicted.error for predicted, _ in pairs if predicted.error]:
            print(f"{len(errors)} images failed and count as missed, such as {errors[0]}")
        print_scores(rendering, pairs, network)
        # A name is PERIOD_HEIGHT_ANGLE_WEATHER_SERIAL.
        for field, name in enumerate(("period", "height", "angle")):
            values = [int(Path(str(target.image)).name.split("_")[field]) for target in targets]
            for value in sorted(set(values)) if rendering == "white-hot" else ():
                group = [pair for pair, own in zip(pairs, values, strict=True) if own == value]
                print_scores(f"  {name} {value}", group, network)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
