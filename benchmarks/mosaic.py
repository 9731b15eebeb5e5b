"""Large test rasters: random grids of real plots, with their labels."""

import json
from pathlib import Path

import numpy as np
import rasterio
import shapely

from uavcv.imagery.files import open_image
from uavcv.labels.read import LabelReader

NEON = "neon-treetops-yolo"


def build_mosaic(
    data: Path, path: Path, megapixels: float, seed: int = 0, source: str = NEON, **layout: object
) -> Path:
    """Write a deflate GeoTIFF at 10 cm and a COCO ground truth sidecar, unless they exist."""
    if path.with_suffix(".json").exists():
        return path
    dataset = LabelReader(split="val").read_dataset(data / source)
    plots, names = dataset.samples, ["tree"] if source == NEON else dataset.classes
    pixels = [open_image(Path(str(plot.image))).read().rgb for plot in plots]
    plot_px = len(pixels[0])
    count = round(megapixels**0.5 * 1000 / plot_px)
    size, rng, labels = count * plot_px, np.random.default_rng(seed), []
    georeference = {
        "crs": "EPSG:32617",
        "transform": rasterio.Affine(0.1, 0, 404000, 0, -0.1, 3285000),
    }
    options = {
        "tiled": True,
        "compress": "deflate",
        "bigtiff": "if_safer",
        "num_threads": "all_cpus",
    }
    with rasterio.open(
        path, "w", "GTiff", size, size, 3, dtype="uint8", **georeference, **options | layout
    ) as file:
        for top in range(0, size, plot_px):
            plot_indices = rng.integers(len(plots), size=count)
            row = np.hstack([pixels[index] for index in plot_indices])
            file.write(row.transpose(2, 0, 1), window=((top, top + plot_px), (0, size)))
            for column, index in enumerate(plot_indices):
                detections = plots[index].objects.apply_affine(
                    [[1, 0, column * plot_px], [0, 1, top]]
                )
                labels += map(
                    _make_annotation,
                    detections.boxes.tolist(),
                    detections.polygons,
                    detections.get_class_ids(dataset.classes).tolist(),
                    strict=False,
                )
    ground_truth = {
        "images": [{"id": 1, "file_name": path.name, "width": size, "height": size}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": labels,
    }
    path.with_suffix(".json").write_text(json.dumps(ground_truth))
    return path


def _make_annotation(box: list[float], polygon: shapely.Geometry | None, class_id: int) -> dict:
    x0, y0, x1, y1 = box
    rings = [np.ravel(part.exterior.coords).tolist() for part in shapely.get_parts(polygon)]
    label = {"image_id": 1, "category_id": class_id, "bbox": [x0, y0, x1 - x0, y1 - y0]}
    return label | ({"segmentation": rings} if rings else {})


def read_megapixels(path: Path) -> float:
    with open_image(path) as image:
        return image.width * image.height / 1e6
