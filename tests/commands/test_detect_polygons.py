"""Polygon detection with segmentation models."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch

from tests.models.test_loading import RGB, export_with_ultralytics, save_untrained_network
from tests.support.scenes import (
    RED,
    UTM,
    get_polygon,
    make_scene,
    save_oracle,
    save_raster,
    save_yolo,
)
from uavcv.imagery.polygonize import rasterize
from uavcv.imagery.windows import Window
from uavcv.models.decoding import ScoreThresholds
from uavcv.models.loading import convert_model
from uavcv.models.network import Network


def save_shapes(path, width, height, shapes):
    """Draw each shape in blue, inside the red bounding box that the oracle model detects."""
    pixels = make_scene(width, height, shapely.bounds(shapes).astype(int))
    pixels[rasterize(shapes, [1] * len(shapes), Window(0, 0, width, height)) > 0] = (*RED[:2], 255)
    pixels[..., 2] *= pixels[..., 2] == 255
    save_raster(path, pixels)


@pytest.mark.parametrize("tile", [128, 160, 640])
def test_polygons_are_merged_across_tile_boundaries(uavcv, tile):
    centers = shapely.points([(x, y) for x in range(35, 500, 67) for y in range(35, 400, 71)])
    rings = shapely.difference(shapely.buffer(centers, 29), shapely.buffer(centers, 10))
    save_shapes("a.tif", 530, 430, rings)
    save_oracle("m.onnx", with_masks=True)
    result = uavcv(f"detect a.tif -m m.onnx --tile {tile} --overlap 24")
    assert len(result.objects) == len(rings)
    for detection, feature in zip(result.objects, result.features, strict=False):
        shape = get_polygon(detection)
        ring = rings[shapely.distance(centers, shape.centroid).argmin()]
        assert (shape & ring).area / (shape | ring).area > 0.95
        assert [len(part.interiors) for part in shape.geoms] == [1]
        assert detection["area_m2"] == pytest.approx(ring.area * 0.01, rel=0.02)
        assert len(feature["geometry"]["coordinates"]) == 2


def test_large_raster_yields_one_polygon_per_disc(uavcv):
    centers = shapely.points(np.mgrid[10:1000:20, 10:800:20].reshape(2, -1).T)
    save_shapes("patch.tif", 1000, 800, discs := shapely.buffer(centers, 7))
    options = {"dtype": "uint8", "tiled": True, "sparse_ok": True, **UTM}
    with (
        rasterio.open("patch.tif") as patch,
        rasterio.open("a.tif", "w", "GTiff", 10_000, 10_000, 3, **options) as file,
    ):
        file.write(patch.read(), window=((9200, 10_000), (9000, 10_000)))
    result = uavcv(f"detect a.tif -m {save_oracle('m.onnx', with_masks=True)}")
    assert result.boxes == (shapely.bounds(discs) + np.tile([9000, 9200], 2)).tolist()
    areas = [get_polygon(detection).area for detection in result.objects]
    assert areas == pytest.approx([discs[0].area] * 2000, rel=0.05)


def test_pt_and_onnx_masks_match_ultralytics():
    network = save_untrained_network("yolo11n-seg")
    with torch.no_grad():
        (table, prototypes), _ = network(torch.from_numpy(RGB).permute(2, 0, 1)[None])
    scores = table[0, 4:7].max(axis=0).values
    best = scores.argsort(descending=True)[:5]
    logits = torch.einsum("kn,khw->nhw", table[0, 7:, best], prototypes[0])
    y, x = (np.indices(logits.shape[1:]) + 0.5) * len(RGB) / logits.shape[1]
    for path in (Path("m.pt"), export_with_ultralytics("m.pt", imgsz=(96, 160))):
        candidates = Network.from_model(convert_model(path), force_float32=True)(
            RGB, ScoreThresholds(float(scores[best[-1]]) - 1e-6)
        )
        candidates = candidates.select(np.argsort(-candidates.scores))
        assert candidates.scores == pytest.approx(scores[best].numpy(), abs=1e-4)
        for shape, box, mask in zip(
            candidates.polygons, candidates.boxes, logits.numpy(), strict=True
        ):
            is_clear = shapely.contains_xy(shapely.box(*box), x, y) & (abs(mask) > mask.std() / 3)
            assert is_clear.sum() > 50
            assert (shapely.contains_xy(shape, x, y) == (mask > 0))[is_clear].all()


def test_segmentation_training_converges(uavcv):
    save_yolo(Path("boxes"), {"train": 12, "val": 4}, image_size=64 + 8)
    uavcv("convert boxes --to masks -o d/")
    report = uavcv(
        "train detector d --arch yolo11n-seg --from-scratch --epochs 70 -j 1 -o m.onnx --json"
    ).json
    assert report["task"] == "masks" and report["f1"] > 0.8
    result = uavcv("detect d/val/images -m m.onnx")
    assert uavcv("eval --truth d --split val --task pixels --json", result.stdout).json["f1"] > 0.8
    assert all("outline" in detection for detection in result.objects)


def test_segmentation_training_rejects_box_labels(uavcv):
    save_yolo(Path("d"), {"train": 2})
    command = "train detector d --arch yolo11n-seg --from-scratch --epochs 0 -o m.onnx"
    assert uavcv(command, status=1).has_message("only boxes")
