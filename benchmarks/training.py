"""Training throughput, and the convergence and export of each architecture family."""

import csv
import json
import shutil
import statistics
from pathlib import Path

from measure import PEER, WORK_DIRECTORY, Cost, evaluate_predictions, measure_command, print_table

_NO_AUGMENTATION = "--set mosaic=0 --set color=0 --set turn=0 --set zoom_min=1 --set zoom_max=1"


def _read_throughput(curves: str) -> float:
    with (WORK_DIRECTORY / curves).open() as file:
        return statistics.median(float(row["crops_per_second"]) for row in csv.DictReader(file))


def _evaluate_model(model: str, images: object, ground_truth: object, options: str = "") -> dict:
    measure_command(
        f"uavcv detect {images} -m {model} --conf 0.001 -j 1 {options} -o {model}.geojsonl"
    )
    return evaluate_predictions(f"{model}.geojsonl --truth {ground_truth}")


def _train_both(
    plots: Path, peer_minutes: float, uavcv_minutes: float
) -> dict[str, tuple[str, Cost, float]]:
    """Train YOLO11n at 416 px with each trainer. Return its file, cost and images per second."""
    measure_command(f"rm -rf copy; cp -r --no-preserve=mode {plots} copy")
    peer_cost = measure_command(
        f"MINUTES={peer_minutes} {PEER} train stock.pt copy/data.yaml none.csv"
    )
    uavcv_cost = measure_command(
        f"uavcv train detector {plots} --from-scratch --minutes {uavcv_minutes} -o ours.onnx"
    )
    return {
        "Ultralytics, defaults": (
            "stock.pt",
            peer_cost,
            float((WORK_DIRECTORY / "stock.rate").read_text()),
        ),
        "uavcv": ("ours.onnx", uavcv_cost, _read_throughput("ours.curves.csv")),
    }


def benchmark_pace(data: Path) -> None:
    """Short interleaved runs, so that drift in machine speed affects both trainers equally."""
    rounds = (_train_both(data / "neon-treetops-yolo", 2, 1).values() for _ in range(3))
    rows = [[f"{n:.1f}" for n in (a, b, b / a)] for (*_, a), (*_, b) in rounds]
    print_table(["Ultralytics, images a second", "uavcv", "Ratio"], rows)


def benchmark_training(data: Path) -> None:
    """Ultralytics for 15 minutes, then uavcv for 5."""
    plots, rows = data / "neon-treetops-yolo", []
    for name, (model, cost, rate) in _train_both(plots, 15, 5).items():
        ap50 = _evaluate_model(model, plots / "valid", plots / "valid")["map50"]
        rows.append([name, *cost.cells, f"{rate:.1f}", f"{ap50:.3f}"])
    print_table(["Trainer", "Seconds", "Peak MB", "Images a second", "AP50"], rows)


def benchmark_overfit(data: Path, names: str = "drone-yolo-nano fruit-yolo12n ddq co-detr") -> None:
    """Four tiles of 256 px from real plots, overfitted in 300 steps on one core."""
    source = data / "neon-treetops-yolo/valid"
    if not (WORK_DIRECTORY / "few").exists():
        measure_command(f"uavcv tile {source} --size 256 --to yolo -o tiles/")
        for image_path in sorted((WORK_DIRECTORY / "tiles/images").rglob("*.*"))[::80]:
            (label,) = (WORK_DIRECTORY / "tiles").rglob(f"{image_path.stem}.txt")
            for subdirectory, path in (("images", image_path), ("labels", label)):
                (WORK_DIRECTORY / "few" / subdirectory).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, WORK_DIRECTORY / "few" / subdirectory / path.name)
    rows = []
    for name in names.split():
        query_option = "" if "yolo" in name else "--set queries=100"
        cost = measure_command(
            f"uavcv train detector few --arch {name} --imgsz 256 {_NO_AUGMENTATION} {query_option}"
            f" --batch 4 --epochs 300 -j 1 -o {name}.onnx"
        )
        measure_command(f"python {Path(__file__).resolve()} {name}.pt few/images >{name}.json")
        report, differences = (
            _evaluate_model(f"{name}.onnx", "few", "few"),
            json.loads((WORK_DIRECTORY / f"{name}.json").read_text()),
        )
        ap50_without_nms = _evaluate_model(f"{name}.onnx", "few", "few", "--iou 1")["map50"]
        aps = f"{report['map50']:.3f}", f"{ap50_without_nms:.3f}"
        rows.append(
            [
                name,
                f"{cost.seconds:.0f}",
                *aps,
                *(f"{difference:.0e}" for difference in differences),
            ]
        )
    differences = ["Export's gap: score", "pixels"]
    print_table(["Network", "Seconds", "AP50", "With no suppression", *differences], rows)


def benchmark_cars(data: Path, names: str = "yolov8n drone-yolo-nano") -> None:
    """From scratch on the aerial cars: the same crops of 256 px, for two epochs on one core."""
    dataset, rows = data / "aerial-cars-yolo", []
    for name in names.split():
        cost = measure_command(
            f"uavcv train detector {dataset} --arch {name} --from-scratch --imgsz 256 --epochs 2"
            f" --set checks=0 -j 1 -o cars-{name}.onnx"
        )
        report = _evaluate_model(
            f"cars-{name}.onnx", dataset / "images/val", f"{dataset} --split val"
        )
        values = [report["classes"]["car"][key] for key in ("map50", "map")] + [report["map50"]]
        rows.append([name, f"{cost.seconds:.0f}", *(f"{value:.3f}" for value in values)])
    print_table(["Network", "Seconds", "Cars: AP50", "AP", "All classes: AP50"], rows)


def benchmark_exports(data: Path) -> None:
    """MODEL.pt, a YOLO11n, in each export format, on the tree tops."""
    plots, rows = data / "neon-treetops-yolo", []
    for export_format, name in {
        "onnx": "e.onnx",
        "openvino": "ov",
        "openvino-int8": "int8",
        "ncnn": "ncnn",
    }.items():
        cost = measure_command(
            f"uavcv export m.pt --format {export_format} --data {plots} --rename tree-top=tree -o"
            f" {name}"
            f" --json >e.json"
        )
        report = json.loads((WORK_DIRECTORY / "e.json").read_text())
        measure_command(f"uavcv models {name} --imgsz 416 --bench --json >e.json")
        latency = json.loads((WORK_DIRECTORY / "e.json").read_text())["latency_ms"]
        ap_losses = (f"{report['lost'][key]:.4f}" for key in ("map50", "map"))
        rows.append([export_format, f"{cost.seconds:.0f}", *ap_losses, f"{latency:.1f}"])
    print_table(
        ["Format", "Seconds to export and score", "AP50 lost", "AP lost", "ms at 416 px"], rows
    )


def _measure_export_error(checkpoint: Path, directory: Path) -> list[float]:
    """Return the maximum score and box errors of the ONNX export, for scores of at least 0.25."""
    import numpy as np

    from uavcv.imagery.files import open_image
    from uavcv.imagery.normalization import to_float_image
    from uavcv.imagery.view import ScaledView
    from uavcv.models.decoding import ScoreThresholds
    from uavcv.models.network import Network
    from uavcv.nn import checkpoints
    from uavcv.training.torch_engine import make_torch_network

    pytorch = make_torch_network(*checkpoints.load_checkpoint(checkpoint))
    exported, differences = (
        Network.open(checkpoint.with_suffix(".onnx"), "cpu", force_float32=True),
        [],
    )
    for path in directory.iterdir():
        view = ScaledView.from_max_side(open_image(path), 256)
        rgb = to_float_image(view.read(view.bounds), 255)
        actual, expected = exported(rgb, ScoreThresholds(0.2)), pytorch(rgb, ScoreThresholds(0.25))
        distances = np.abs(expected.boxes[:, None] - actual.boxes).max(axis=2)
        score_errors = np.abs(expected.scores - actual.scores[distances.argmin(axis=1)])
        differences.append([score_errors.max(), distances.min(axis=1).max()])
    return np.max(differences, axis=0).tolist()


PARTS = (benchmark_pace, benchmark_training, benchmark_overfit, benchmark_cars, benchmark_exports)

if __name__ == "__main__":
    import sys

    print(json.dumps(_measure_export_error(Path(sys.argv[1]), Path(sys.argv[2]))))
