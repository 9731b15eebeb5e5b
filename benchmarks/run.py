"""The figures of docs/benchmarks.md, as Markdown. Run it on an idle machine.

Usage: run.py DATA MODEL.pt [PART...]

The parts gpu_detection and gpu_training need a CUDA device, and run only when named.
"""

import os
import shutil
import sys
from pathlib import Path

import all_commands
import analysis
import classifiers
import color
import dataset_commands
import few_shot
import geolocation
import gpu
import landcover
import mosaic
import onboard
import overhead
import segmentation
import streams
import tracking
import training
from measure import (
    DETECTION_PEER,
    WORK_DIRECTORY,
    evaluate_predictions,
    measure_command,
    measure_interleaved,
    print_comparison,
    print_table,
)

COST_COLUMNS = ["Seconds", "Peak MB"]


def benchmark_peers(data: Path) -> None:
    """A dense GeoTIFF of MEGAPIXELS (60), against SAHI and GeoDeep."""
    size = int(os.getenv("MEGAPIXELS", 60))
    raster = mosaic.build_mosaic(data, WORK_DIRECTORY / f"{size}.tif", size).name
    measure_command(f"{DETECTION_PEER} export m.pt - none.csv")
    tools = {
        "uavcv": ("ours.geojson", f"uavcv detect {raster} -m m.pt --conf 0.25 --tile 640 -o"),
        "SAHI, defaults": ("sahi.csv", f"{DETECTION_PEER} sahi m.pt {raster}"),
        "SAHI, OpenVINO": ("sahi-openvino.csv", f"{DETECTION_PEER} sahi_openvino m.pt {raster}"),
        "GeoDeep": ("geodeep.csv", f"{DETECTION_PEER} geodeep m.pt {raster}"),
    }
    measurements = measure_interleaved(
        {name: f"{command} {output_name}" for name, (output_name, command) in tools.items()}
    )
    rows = []
    for name, (output_name, _) in tools.items():
        f1 = evaluate_predictions(f"{output_name} --truth {size}.json --iou 0.4")["f1"]
        ratio = measurements[name].seconds / measurements["uavcv"].seconds
        rows.append([name, *measurements[name].cells, f"{ratio:.2f}", f"{f1:.4f}"])
    print_table(["Tool", *COST_COLUMNS, "Times uavcv's", "F1 at IoU 0.4"], rows)


def benchmark_size(data: Path) -> None:
    """Time and memory by raster size, and the bundled model against YOLO11n."""
    cases = {
        "60 MP, tiles": (mosaic.build_mosaic(data, WORK_DIRECTORY / "60.tif", 60), "-m m.pt"),
        "60 MP, strips": (
            mosaic.build_mosaic(data, WORK_DIRECTORY / "60s.tif", 60, tiled=False),
            "-m m.pt",
        ),
        "600 MP, tiles": (mosaic.build_mosaic(data, WORK_DIRECTORY / "600.tif", 600), "-m m.pt"),
        "60 MP, bundled model": (WORK_DIRECTORY / "60.tif", ""),
    }
    rows = []
    for name, (path, model) in cases.items():
        cost = measure_command(f"uavcv detect {path.name} {model} -o {path.stem}.geojsonl")
        rows.append(
            [name, *cost.cells, f"{1000 * cost.seconds / mosaic.read_megapixels(path):.0f}"]
        )
    print_table(["Input", *COST_COLUMNS, "ms a megapixel"], rows)


def benchmark_accuracy(data: Path) -> None:
    """The default path against float32 PyTorch, on plots that fit one window."""
    plots = data / "neon-treetops-yolo/valid"
    tools = {
        "PyTorch, float32": f"{DETECTION_PEER} pytorch_for_ap m.pt {plots}/images",
        "uavcv, the same suppression": f"uavcv detect {plots} -m m.pt --conf 0.001 --iou 0.7 -o",
        "uavcv, its own suppression": f"uavcv detect {plots} -m m.pt --conf 0.001 -o",
    }
    rows, predictions_name = [], "plots.csv"
    for name, command in tools.items():
        measure_command(f"{command} {predictions_name}")
        report = evaluate_predictions(f"{predictions_name} --truth {plots} --rename tree-top=tree")
        rows.append([name, *(f"{report[key]:.4f}" for key in ("map50", "map75", "map"))])
    print_table(["Runtime", "AP50", "AP75", "AP"], rows)


def benchmark_small(data: Path) -> None:
    """Startup time, and many small images, against Ultralytics."""
    plots = data / "neon-treetops-yolo/train/images"
    photos = data / "flight-brighton-dji/images"
    jobs = {
        "Help": ("uavcv --help", "yolo help"),
        **{
            name: (
                f"uavcv detect {path} -m m.pt --whole",
                f"{DETECTION_PEER} pytorch m.pt {path} theirs.csv",
            )
            for name, path in {
                "One plot": min(plots.iterdir()),
                "292 plots": plots,
                "10 photos of 9 MP, whole": photos,
            }.items()
        },
    }
    print_comparison(jobs, "Ultralytics")


def main(data: Path, model: Path, names: list[str]) -> None:
    WORK_DIRECTORY.mkdir(exist_ok=True)
    shutil.rmtree(WORK_DIRECTORY / "cache", ignore_errors=True)
    shutil.copyfile(model, WORK_DIRECTORY / "m.pt")
    plot = min((data / "neon-treetops-yolo/valid/images").iterdir())
    print(
        f"First use of the .pt: {measure_command(f'uavcv detect {plot} -m m.pt').seconds:.1f} s\n"
    )
    measure_command(f"uavcv detect {plot}")
    for part in (
        benchmark_peers,
        benchmark_size,
        benchmark_accuracy,
        benchmark_small,
        *all_commands.PARTS,
        *streams.PARTS,
        *overhead.PARTS,
        *training.PARTS,
        *few_shot.PARTS,
        *dataset_commands.PARTS,
        *color.PARTS,
        *landcover.PARTS,
        *segmentation.PARTS,
        *classifiers.PARTS,
        *geolocation.PARTS,
        *analysis.PARTS,
        *tracking.PARTS,
        *onboard.PARTS,
        *gpu.PARTS,
    ):
        if (not names and part not in gpu.PARTS) or part.__name__.removeprefix(
            "benchmark_"
        ) in names:
            print(f"{part.__doc__}\n", flush=True)
            part(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:])
