"""Print F1 at IoU 0.4 for each source in a dataset's val split, at several image scales.

Usage: score.py DATASET MODEL...

A scale other than 1 resamples the images, as if their resolution were unknown and that far off.
"""

import os
import sys
from itertools import groupby
from pathlib import Path

from uavcv.detect.detector import Detector, Settings
from uavcv.labels.read import LabelReader
from uavcv.metrics.detection import DetectionEvaluation
from uavcv.models.network import Network

SCALES = (1, 0.5, 2)


def main(dataset: Path, *models: Path) -> None:
    job_count = os.process_cpu_count() or 1
    samples = [
        sample for sample in LabelReader().read_dataset(dataset).samples if sample.split == "val"
    ]
    for model in models:
        network = Network.open(model, "cpu", job_count)
        card = network.card
        print(f"{model.name}, threshold {card.threshold}")
        for source, group in groupby(samples, lambda sample: Path(str(sample.image)).parent.name):
            targets = list(group)
            for scale in SCALES:
                settings = Settings(conf=0.1, image_gsd_m=scale * card.gsd_m)
                detector = Detector(network, settings, job_count)
                predictions = detector.run(str(target.image) for target in targets)
                pairs = [(p.objects, t.objects) for p, t in zip(predictions, targets, strict=True)]
                report = DetectionEvaluation.from_pairs(
                    pairs, ["tree"], 0.4, card.threshold
                ).to_dict()
                keys = ("precision", "recall", "f1", "best_f1", "best_conf")
                cells = ", ".join(f"{key} {report[key] or 0:.3f}" for key in keys)
                print(f"  {source} at scale {scale}: {cells}, {report['truth']} crowns", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
