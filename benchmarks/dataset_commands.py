"""The dataset commands. Their inputs are real NEON plots with synthetic labels.

DATASETS in the environment names the directory with `visdrone` and `hit-uav`, for `convert_real`.
"""

import os
import shutil
from itertools import permutations, product
from pathlib import Path

import mosaic
import numpy as np
from measure import WORK_DIRECTORY, measure_command, print_comparison, print_costs

CLASSES = ("oak", "ash", "elm", "fir", "yew")
SLICE_COMMAND = (
    "python -c \"from sahi.slicing import {0}; {0}({1}, output_dir='out', slice_height=512,"
    " slice_width=512, overlap_height_ratio=0, overlap_width_ratio=0, out_ext='.{2}')\""
)


def _build_dataset(data: Path, name: str, image_count: int, box_count: int) -> None:
    """Write YOLO to NAME, COCO to NAME-coco and VOC to NAME-voc, unless they exist."""
    if (WORK_DIRECTORY / f"{name}-voc").exists():
        return
    plots, rng = (
        sorted((data / "neon-treetops-yolo/train/images").iterdir()),
        np.random.default_rng(0),
    )
    shutil.rmtree(root := WORK_DIRECTORY / name, ignore_errors=True)
    (root / "images").mkdir(parents=True)
    (root / "labels").mkdir()
    for index in range(image_count):
        shutil.copyfile(plots[index % len(plots)], root / f"images/{index:05}.jpg")
        rows = rng.uniform(
            [0, 0.2, 0.2, 0.02, 0.02], [5, 0.8, 0.8, 0.2, 0.2], (box_count // image_count, 5)
        )
        np.savetxt(root / f"labels/{index:05}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    (root / "classes.txt").write_text("\n".join(CLASSES))
    _convert_from_yolo(name)


def _convert_from_yolo(name: str) -> None:
    for output_format in ("coco", "voc"):
        measure_command(f"uavcv convert {name} --to {output_format} -o {name}-{output_format}/")


def _compare_conversions(name: str, split: str = "") -> None:
    """Convert in every direction. Where uavcv copies the images, `cp` runs beside globox."""
    images, names = f"{name}/images/{split}", f"{name}/classes.txt"
    inputs = {
        "yolo": (name, f"{name}/labels/{split} -f yolov5 -d {images} -m {names}"),
        "voc": (f"{name}-voc", f"{name}-voc/{split}/annotations -f pascalvoc"),
        "coco": (f"{name}-coco", f"{name}-coco/{split}/_annotations.coco.json -f coco"),
    }
    outputs = {
        "yolo": f"out -F yolov5 -R {names}",
        "voc": "out -F pascalvoc",
        "coco": "out.json -F coco -A",
    }
    jobs = {}
    for source, target in permutations(inputs, 2):
        title = f"{source.upper()} to {target.upper()}"
        command = f"uavcv convert {inputs[source][0]}"
        peer_command = f"globox -q convert {inputs[source][1]} {outputs[target]}"
        if target == "coco":
            jobs[f"{title}, labels only"] = (f"{command} -o out.json", peer_command)
        jobs[title] = (
            f"{command} --to {target} -o out/",
            f"{{ {peer_command} & cp -r {images} out.images && wait $!; }}",
        )
    print_comparison(jobs, "globox")


def benchmark_convert(data: Path) -> None:
    """5,000 images with 40,000 boxes, against globox."""
    _build_dataset(data, "forty", 5000, 40_000)
    _compare_conversions("forty")


def benchmark_convert_real(data: Path) -> None:
    """The boxes of VisDrone's val split, then of HIT-UAV's train split, against globox."""
    directory = Path(os.getenv("DATASETS", data)).resolve()
    for name, source, split in (
        ("visdrone", "visdrone/VisDrone2019-DET-val", ""),
        ("hit-uav", "hit-uav/voc --split train", "train"),
    ):
        if not (WORK_DIRECTORY / f"{name}-voc").exists():
            measure_command(f"uavcv convert {directory}/{source} --to yolo -o {name}/")
            _convert_from_yolo(name)
            shutil.copy(WORK_DIRECTORY / f"{name}-voc/classes.txt", WORK_DIRECTORY / name)
        _compare_conversions(name, split)


def benchmark_million(data: Path) -> None:
    """A million boxes on 5,000 images."""
    _build_dataset(data, "million", 5000, 1_000_000)
    pairs = (("", "coco"), ("-coco", "yolo"), ("-coco", "voc"), ("-voc", "coco"), ("", "geojson"))
    print_costs(
        [
            f"uavcv convert million{source} --to {output_format} -o out/"
            for source, output_format in pairs
        ]
    )


def benchmark_tile(data: Path) -> None:
    """Deflate GeoTIFFs into tiles of 512 px, against SAHI's slicer; then 600 MP."""
    mosaic.build_mosaic(data, WORK_DIRECTORY / "60.tif", 60)
    mosaic.build_mosaic(data, WORK_DIRECTORY / "600.tif", 600)
    mosaic.build_mosaic(data, WORK_DIRECTORY / "170.tif", 170)  # Pillow refuses over 179 MP.
    jobs = {
        f"{size} MP to .{output_format}": (
            f"uavcv tile {size}.tif --format {output_format} --quality 75 -o out/",
            SLICE_COMMAND.format(
                "slice_image", f"'{size}.tif', output_file_name='a'", output_format
            ),
        )
        for size, output_format in product((60, 170), ("tif", "jpg", "png"))
    }
    measure_command("uavcv convert 60.json -o 60.coco.json")
    slice_coco_command = SLICE_COMMAND.format("slice_coco", "'60.coco.json', '.', 'tiles'", "tif")
    jobs["60 MP to .tif, with 8,557 boxes"] = (
        "uavcv tile 60.tif --labels 60.coco.json -o out/",
        slice_coco_command,
    )
    print_comparison(jobs, "SAHI")
    print_costs(
        ["uavcv tile 600.tif -o out/", "uavcv tile 600.tif --labels 600.json --overlap 64 -o out/"]
    )


PARTS = (benchmark_convert, benchmark_convert_real, benchmark_million, benchmark_tile)
