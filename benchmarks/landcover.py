"""Land cover, instance segmentation and fusion."""

import os
import shutil
import statistics
from pathlib import Path

import cv2
import mosaic
import numpy as np
from measure import (
    DETECTION_PEER,
    WORK_DIRECTORY,
    evaluate_predictions,
    measure_command,
    measure_interleaved,
    print_costs,
    print_table,
)

DECODE_COMMAND = (
    "python -c \"import cv2, glob; any(cv2.imread(p) is None for p in glob.glob('{}/*'))\""
)
_IMAGE_SIZE_PX, _IMAGE_COUNT = 1024, 143


def build_crops(data: Path) -> None:
    """Write 150 MP of JPEGs and masks to `land`, cropped at random from the larger Dubai scenes."""
    if (root := WORK_DIRECTORY / "land").exists():
        return
    (root / "images").mkdir(parents=True)
    (root / "masks").mkdir()
    dubai, rng = data / "dubai-landcover-masks", np.random.default_rng(0)
    scenes = sorted(dubai.glob("Tile [57]/images/*"))
    for index in range(_IMAGE_COUNT):
        scene = scenes[index * len(scenes) // _IMAGE_COUNT]
        mask = scene.parent.with_name("masks") / f"{scene.stem}.png"
        image_and_mask = [cv2.imread(str(path)) for path in (scene, mask)]
        y, x = rng.integers(np.subtract(image_and_mask[0].shape[:2], _IMAGE_SIZE_PX))
        for pixels, name in zip(
            image_and_mask, ("images/{:03}.jpg", "masks/{:03}.png"), strict=True
        ):
            crop = np.rot90(pixels[y : y + _IMAGE_SIZE_PX, x : x + _IMAGE_SIZE_PX], index)
            cv2.imwrite(str(root / name.format(index)), crop)
    shutil.copyfile(dubai / "legend.csv", root / "legend.csv")


def benchmark_scenes(data: Path) -> None:
    """Mean F1 by pixel on each Dubai scene, with a table built from the other five."""
    dubai, rows = data / "dubai-landcover-masks", []
    tiles, legend = sorted(dubai.glob("Tile *")), f"--legend {dubai}/legend.csv"
    measure_command("rm -rf unseen-*")
    for tile in tiles:
        training_tiles = " ".join(f"'{other}'" for other in tiles if other != tile)
        measure_command(f"uavcv lct build {training_tiles} {legend} -o unseen.lct")
        for name, preset in (("default", ""), ("paper", "--preset paper")):
            measure_command(
                f"uavcv classify '{tile}' -m unseen.lct {preset} -o 'unseen-{name}/{tile.name}/'"
            )
    for name in ("default", "paper"):
        f1 = [
            evaluate_predictions(f"'unseen-{name}/{t.name}' --truth '{t}' {legend}")["f1"]
            for t in tiles
        ]
        pooled = evaluate_predictions(f"unseen-{name} --truth {dubai}")["f1"]
        rows.append([name, *(f"{score:.3f}" for score in (*f1, statistics.fmean(f1), pooled))])
    print_table(["Method", *(tile.name for tile in tiles), "Mean", "All pixels together"], rows)


def benchmark_landcover(data: Path) -> None:
    """143 JPEGs of 1024 px to class rasters, against only decoding them; then larger jobs."""
    build_crops(data)
    measure_command("uavcv lct build land -o land.lct")
    command = "uavcv classify land/images -m land.lct -o out/"
    jobs = {
        "OpenCV, decoding only": DECODE_COMMAND.format("land/images"),
        "uavcv": command,
        "uavcv --preset paper": f"{command} --preset paper",
    }
    measurements = measure_interleaved(jobs, 5)
    decode_seconds = measurements["OpenCV, decoding only"].seconds
    rows = [
        [name, *cost.cells, f"{cost.seconds / decode_seconds:.1f}"]
        for name, cost in measurements.items()
    ]
    print_table(["Job", "Seconds", "Peak MB", "Times the decoding"], rows)
    mosaic.build_mosaic(data, WORK_DIRECTORY / "600.tif", 600)
    (build_cost,) = measure_interleaved({"": "uavcv lct build land -o out.lct"}, 5).values()
    print_table(["lct build, seconds", "Peak MB"], [build_cost.cells])
    print_costs(
        [
            "uavcv classify land/images -m land.lct -o out.geojsonl",
            "uavcv classify 600.tif -m land.lct -o out.tif",
            "uavcv classify 600.tif -m land.lct --preset paper -o out.tif",
            "uavcv classify 600.tif -m land.lct -o out.geojsonl",
        ]
    )


def benchmark_outlines(data: Path) -> None:
    """Real roofs in a 26 MP GeoTIFF, with the .pt that SEGMENTER names, against SAHI."""
    if not (weights := os.environ.get("SEGMENTER")):
        return
    shutil.copyfile(weights, WORK_DIRECTORY / "seg.pt")
    mosaic.build_mosaic(data, WORK_DIRECTORY / "roofs-26.tif", 26, source="tyrol-roofs-yoloseg")
    uavcv_command = "uavcv detect roofs-26.tif -m seg.pt --conf 0.25 --tile 640 -o ours.geojsonl"
    measure_command(uavcv_command)
    measure_command(f"{DETECTION_PEER} export seg.pt - none.csv")
    peer = "{} {} seg.pt roofs-26.tif none.csv && mv sahi.json {}"
    tools = {
        "uavcv": ("ours.geojsonl", uavcv_command),
        "uavcv --precision f32": (
            "f32.geojsonl",
            uavcv_command.replace("-o ours", "--precision f32 -o f32"),
        ),
        "SAHI, defaults": ("a.json", peer.format(DETECTION_PEER, "sahi", "a.json")),
        "SAHI, OpenVINO": ("b.json", peer.format(DETECTION_PEER, "sahi_openvino", "b.json")),
    }
    measurements, rows = (
        measure_interleaved({name: command for name, (_, command) in tools.items()}),
        [],
    )
    for name, (output_name, _) in tools.items():
        command = f"{output_name} --truth roofs-26.json --conf 0.25 --task"
        f1 = (
            f"{evaluate_predictions(f'{command} {task}')['f1']:.3f}" for task in ("masks", "pixels")
        )
        rows.append(
            [
                name,
                *measurements[name].cells,
                f"{measurements[name].seconds / measurements['uavcv'].seconds:.1f}",
                *f1,
            ]
        )
    print_table(
        ["Tool", "Seconds", "Peak MB", "Times uavcv's", "F1 by outline", "F1 by pixel"], rows
    )


PARTS = (benchmark_scenes, benchmark_landcover, benchmark_outlines)
