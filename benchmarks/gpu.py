"""Detection and training on a CUDA device, against SAHI and Ultralytics.

Usage, on a host that lacks the other benchmarks' packages: gpu.py DATA MODEL.pt PART

BENCH_ROUNDS sets the number of detection rounds. To check the benchmark itself without a GPU, set
BENCH_DEVICE=cpu and scale the inputs down, as in BENCH_SCALE=0.004.
"""

import csv
import json
import os
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import mosaic
import numpy as np
from measure import (
    PEER,
    WORK_DIRECTORY,
    evaluate_predictions,
    measure_command,
    measure_interleaved,
    print_table,
)

from uavcv.core.boxes import clip_boxes, compute_box_areas, get_box_centers, get_box_sizes
from uavcv.labels.read import LabelReader

DEVICE = os.getenv("BENCH_DEVICE", "cuda")
SCALE = float(os.getenv("BENCH_SCALE", "1"))
ROUND_COUNT = int(os.getenv("BENCH_ROUNDS", "3"))


def build_dataset(data: Path, name: str, image_count: int, width: int, height: int) -> None:
    """Write a YOLO dataset of JPEGs, each a grid of random real plots, unless it exists."""
    directory = WORK_DIRECTORY / name
    if (directory / "data.yaml").exists():
        return
    plots = LabelReader(split="val").read_dataset(data / mosaic.NEON).samples
    images = [cv2.imread(str(plot.image)) for plot in plots]
    plot_px = len(images[0])
    for subdirectory in ("images/train", "labels/train"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)

    def write_sample(index: int) -> None:
        shape = -(-height // plot_px), -(-width // plot_px)
        grid = np.random.default_rng(index).integers(len(plots), size=shape)
        image = np.vstack([np.hstack([images[plot] for plot in row]) for row in grid])
        cv2.imwrite(str(directory / f"images/train/{index}.jpg"), image[:height, :width])
        boxes = np.vstack(
            [
                plots[plot].objects.boxes + np.array([column, row] * 2) * plot_px
                for (row, column), plot in np.ndenumerate(grid)
            ]
        )
        clipped = clip_boxes(boxes, (0, 0, width, height))
        clipped = clipped[compute_box_areas(clipped) > compute_box_areas(boxes) / 2]
        xywh = np.hstack([get_box_centers(clipped), get_box_sizes(clipped)]) / ([width, height] * 2)
        np.savetxt(directory / f"labels/train/{index}.txt", xywh, "0 %.6f %.6f %.6f %.6f")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_sample, range(image_count)))
    (directory / "data.yaml").write_text("train: images/train\nnames: [tree]\n")


def benchmark_gpu_detection(data: Path) -> None:
    """A 400 MP GeoTIFF and 500 JPEGs of 2 MP on a GPU, against SAHI with batches."""
    mosaic.build_mosaic(data, WORK_DIRECTORY / "400.tif", 400 * SCALE)
    build_dataset(data, "gpu-photos", round(500 * SCALE), 1664, 1248)
    detect = f"uavcv detect -m m.pt --conf 0.25 --device {DEVICE}"
    measure_command(f"{detect} gpu-photos/images/train/0.jpg")  # Converts the model.
    inputs = {"400.tif": "400.json", "gpu-photos/images/train": "gpu-photos"}
    for source, ground_truth in inputs.items():
        commands = {
            "uavcv": f"{detect} {source} -o uavcv.csv",
            "SAHI": f"{PEER} sahi_cuda m.pt {source} SAHI.csv",
        }
        costs = measure_interleaved(commands, ROUND_COUNT)
        arguments = [f"{name}.csv --truth {ground_truth} --iou 0.4" for name in commands]
        with ThreadPoolExecutor() as pool:
            reports = list(pool.map(evaluate_predictions, arguments))
        baseline = costs["uavcv"].seconds
        rows = [
            [name, *cost.cells, f"{cost.seconds / baseline:.2f}", f"{report['f1']:.4f}"]
            for (name, cost), report in zip(costs.items(), reports, strict=True)
        ]
        print_table([source, "Seconds", "Peak MB", "Times uavcv's", "F1 at IoU 0.4"], rows)


def benchmark_gpu_training(data: Path) -> None:
    """YOLO11n at 640 px with mosaics on a GPU, against Ultralytics with AMP and a RAM cache."""
    build_dataset(data, "gpu-tiles", round(2560 * SCALE), 640, 640)
    batch_size = max(2, round(64 * SCALE))
    epoch_counts = (12, 5) if DEVICE == "cuda" else (1, 2)
    measure_command(
        f"uavcv train detector gpu-tiles --from-scratch --set mosaic=1 --batch {batch_size}"
        f" --epochs {epoch_counts[0]} --device {DEVICE} -o gpu.onnx"
    )
    with (WORK_DIRECTORY / "gpu.curves.csv").open() as file:
        uavcv_rates = [float(row["crops_per_second"]) for row in csv.DictReader(file)]
    options = json.dumps({"model": "yolo11n.yaml", "batch": batch_size, "epochs": epoch_counts[1]})
    splits = {
        "path": str(WORK_DIRECTORY / "gpu-tiles"),
        "train": "images/train",
        "val": "images/train",
    }
    (WORK_DIRECTORY / "gpu-tiles.yaml").write_text(json.dumps(splits | {"names": ["tree"]}))
    measure_command(f"TRAIN_OPTIONS='{options}' {PEER} train_cuda stock.pt gpu-tiles.yaml none.csv")
    peer_rates = json.loads((WORK_DIRECTORY / "stock.rates").read_text())
    rows = [
        [name, f"{statistics.median(rates):.0f}", " ".join(f"{rate:.0f}" for rate in rates)]
        for name, rates in {"uavcv": uavcv_rates, "Ultralytics": peer_rates}.items()
    ]
    print_table(["Trainer", "Images a second, median", "By epoch"], rows)


PARTS = (benchmark_gpu_detection, benchmark_gpu_training)

if __name__ == "__main__":
    WORK_DIRECTORY.mkdir(exist_ok=True)
    shutil.copyfile(sys.argv[2], WORK_DIRECTORY / "m.pt")
    {part.__name__: part for part in PARTS}[f"benchmark_{sys.argv[3]}"](Path(sys.argv[1]).resolve())
