"""Polygons from the boxes of roofs, against SAM 2.1 in Transformers.

As a script, it is that peer: segmentation.py BOXES.geojsonl MASKS.npy
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
from measure import WORK_DIRECTORY, measure_command, measure_interleaved, print_table

MODEL = "facebook/sam2.1-hiera-tiny"
IMAGE_COUNT, IMAGE_SIZE = 12, 640


def read_objects(path: Path) -> list[dict]:
    records = (json.loads(line)["properties"] for line in path.read_text().splitlines())
    return [record for record in records if "label" in record]


def run_transformers(boxes_path: Path, masks_path: Path) -> None:
    import torch
    from PIL import Image
    from transformers import Sam2Model, Sam2Processor

    model = Sam2Model.from_pretrained(MODEL, use_kernels=False)  # Kernels are downloaded code.
    processor = Sam2Processor.from_pretrained(MODEL)
    masks = []
    for path, objects in groupby(read_objects(boxes_path), lambda record: record["image"]):
        boxes = [[record["box"] for record in objects]]
        inputs = processor(images=Image.open(path), input_boxes=boxes, return_tensors="pt")
        with torch.inference_mode():
            logits = model(**inputs, multimask_output=False).pred_masks
        masks += processor.post_process_masks(logits, inputs["original_sizes"])
    np.save(masks_path, torch.cat(masks)[:, 0].numpy())


def rasterize_outlines(objects: list[dict]) -> np.ndarray:
    from rasterio.features import rasterize

    shapes = ({"type": "MultiPolygon", "coordinates": record["outline"]} for record in objects)
    return np.array([rasterize([shape], (IMAGE_SIZE, IMAGE_SIZE)) > 0 for shape in shapes])


def benchmark_segment(data: Path) -> None:
    """The roofs of 12 images of 640 px, prompted with their true boxes."""
    measure_command(
        f"uavcv filter {data}/tyrol-roofs-yoloseg --split val --label roof > roofs.geojsonl"
    )
    roofs = read_objects(WORK_DIRECTORY / "roofs.geojsonl")
    images = list(dict.fromkeys(roof["image"] for roof in roofs))[:IMAGE_COUNT]
    roofs = [roof for roof in roofs if roof["image"] in images]
    boxes = ({key: roof[key] for key in ("image", "label", "box")} for roof in roofs)
    features = ({"type": "Feature", "geometry": None, "properties": box} for box in boxes)
    (WORK_DIRECTORY / "boxes.geojsonl").write_text("".join(json.dumps(f) + "\n" for f in features))
    measure_command("head -1 boxes.geojsonl | uavcv segment")
    commands = {
        "uavcv": "uavcv segment boxes.geojsonl -o polygons.geojsonl",
        "Transformers": f"python {Path(__file__).resolve()} boxes.geojsonl masks.npy",
    }
    costs, expected = measure_interleaved(commands, 1), rasterize_outlines(roofs)
    masks = {
        "uavcv": rasterize_outlines(read_objects(WORK_DIRECTORY / "polygons.geojsonl")),
        "Transformers": np.load(WORK_DIRECTORY / "masks.npy"),
    }
    rows = []
    for name, actual in masks.items():
        ious = (actual & expected).sum((1, 2)) / (actual | expected).sum((1, 2))
        rows.append([name, *costs[name].cells, f"{ious.mean():.3f}"])
    print_table(["Tool", "Seconds", "Peak MB", f"Mean IoU of {len(roofs)} roofs"], rows)


PARTS = (benchmark_segment,)

if __name__ == "__main__":
    run_transformers(*map(Path, sys.argv[1:]))
