"""Classifiers, on the 21 classes of UC Merced."""

import json
from pathlib import Path

import mosaic
import numpy as np
from measure import (
    WORK_DIRECTORY,
    evaluate_predictions,
    measure_command,
    print_comparison,
    print_costs,
    print_table,
)

PEER = f"python {Path(__file__).resolve().with_name('classifier_peers.py')}"


def benchmark_classifier(data: Path) -> None:
    """The default classifier, trained on 1,092 images and evaluated on 273; then on a raster."""
    scenes = data / "ucmerced-classes"
    measure_command(f"uavcv features {scenes}/val/forest -o out.npz")
    cost = measure_command(f"uavcv train classifier {scenes}/train --no-cache -o scenes.clf")
    inference_cost = measure_command(
        f"uavcv classify {scenes}/val -m scenes.clf -o scenes.geojsonl"
    )
    report = evaluate_predictions(f"scenes.geojsonl --truth {scenes}/val")
    metrics = [f"{report[key]:.3f}" for key in ("accuracy", "f1", "calibration_error")]
    header = [
        "Training, seconds",
        "MB",
        "Classifying, seconds",
        "MB",
        "Accuracy",
        "F1",
        "Calibration error",
    ]
    print_table(header, [[*cost.cells, *inference_cost.cells, *metrics]])
    mosaic.build_mosaic(data, WORK_DIRECTORY / "10.tif", 10)
    print_costs(["uavcv classify 10.tif -m scenes.clf -o out.tif"])


def benchmark_classifier_speed(data: Path) -> None:
    """The default classifier's training time on 273 images, to compare with `BASELINE`."""
    scenes = data / "ucmerced-classes/val"
    # The first command converts the backbone, so that the second one times only the training.
    print_costs(
        [
            f"uavcv features {scenes}/forest -o out.npz",
            f"uavcv train classifier {scenes} --no-cache -o out.clf",
        ]
    )


def benchmark_vgg(data: Path) -> None:
    """The paper's method against timm and scikit-learn."""
    scenes, command = (
        data / "ucmerced-classes",
        "uavcv features {} --preset paper --no-cache -o {}.npz",
    )
    measure_command(command.format(f"{scenes}/train", "train"))
    jobs = {
        "Features of 273 images": (
            command.format(f"{scenes}/val", "val"),
            f"{PEER} features {scenes}/val",
        ),
        "SVM on 1,092 rows": (
            "uavcv train classifier train.npz -o vgg.clf",
            f"{PEER} svm train.npz",
        ),
    }
    print_comparison(jobs, "Peer")
    measure_command(
        f"{PEER} svm train.npz val.npz; uavcv classify {scenes}/val -m vgg.clf -o vgg.geojsonl"
    )
    actual, expected = (
        np.load(WORK_DIRECTORY / name)["features"] for name in ("val.npz", "timm.npz")
    )
    cosines = (
        np.vecdot(actual, expected)
        / np.linalg.norm(actual, axis=1)
        / np.linalg.norm(expected, axis=1)
    )
    lines = (WORK_DIRECTORY / "vgg.geojsonl").read_text().splitlines()[::2]
    labels = [json.loads(record)["properties"]["label"] for record in lines]
    match_count = np.equal(labels, (WORK_DIRECTORY / "svc.txt").read_text().split()).sum()
    accuracy = evaluate_predictions(f"vgg.geojsonl --truth {scenes}/val")["accuracy"]
    header = ["Lowest cosine to timm's", "Predictions as SVC's", "Accuracy"]
    print_table(
        header, [[f"{cosines.min():.5f}", f"{match_count} of {len(labels)}", f"{accuracy:.3f}"]]
    )


PARTS = (benchmark_classifier, benchmark_classifier_speed, benchmark_vgg)
