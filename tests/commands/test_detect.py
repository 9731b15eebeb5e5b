"""Tiled detection: boundaries, image sizes, TIFF layouts, detection counts and scale."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.transform import from_origin

from tests.support.scenes import UTM, make_scene, save_oracle, save_photo, save_raster
from uavcv.core.boxes import clip_boxes, compute_box_areas, compute_iou, match_greedily
from uavcv.core.model_card import ModelCard
from uavcv.detect.detector import Detector, Settings
from uavcv.detect.nms import apply_nms, drop_contained
from uavcv.detect.tile_merge import merge_tile_detections
from uavcv.imagery.files import open_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window, compute_tiles
from uavcv.models.decoding import Candidates


def simulate_detections(image_tiles, boxes):
    """Yield each tile with the candidates of a perfect detector."""
    for tile in image_tiles:
        clipped_boxes = clip_boxes(boxes, tile.window)
        clipped_boxes = clipped_boxes[compute_box_areas(clipped_boxes) > 0]
        yield (
            tile,
            Candidates(
                clipped_boxes,
                np.full(len(clipped_boxes), 0.9),
                np.zeros(len(clipped_boxes), np.intp),
            ),
        )


def merge_simulated_boxes(boxes, width, height, size=256, overlap=48):
    tile_results = list(
        simulate_detections(compute_tiles(width, height, size, overlap), np.array(boxes, float))
    )
    return sorted(merge_tile_detections(tile_results, width, height).boxes.tolist())


@pytest.mark.parametrize("seed", range(20))
def test_tile_cores_partition_image_with_minimum_overlap(seed):
    width, height, size = np.random.default_rng(seed).integers(1, 40, 3) * [53, 47, 32] + [0, 0, 96]
    image_tiles, coverage_counts = (
        compute_tiles(width, height, size, 48, 32),
        np.zeros((height, width), int),
    )
    for tile in image_tiles:
        coverage_counts[tile.core.get_slices(Window(0, 0, width, height))] += 1
        assert max(tile.window.width, tile.window.height) <= size
        margins = np.abs(np.subtract(tile.window, tile.core))
        assert ((margins >= 24) | (np.array(tile.window) == [0, 0, width, height])).all()
    assert (coverage_counts == 1).all()


@pytest.mark.parametrize("seed", range(20))
def test_merge_restores_boxes_of_any_size(seed):
    rng, boxes = np.random.default_rng(seed), np.empty((0, 4))
    for max_size in [600] * 2 + [150] * 20 + [40] * 300:
        corner = rng.uniform(0, 1000, 2)
        box = clip_boxes(
            np.hstack([corner, corner + rng.uniform(8, max_size, 2)])[None], [0, 0, 1100, 1030]
        )
        if not compute_box_areas(clip_boxes(boxes, box[0])).any():
            boxes = np.vstack([boxes, box])
    assert merge_simulated_boxes(boxes, 1100, 1030) == sorted(boxes.tolist())


@pytest.mark.parametrize("x", range(130, 270, 7))
def test_merge_keeps_overlapping_neighbors_at_any_boundary(x):
    boxes = [[x, 50, x + 80, 130], [x + 56, 70, x + 96, 110]]
    assert merge_simulated_boxes(boxes, 464, 200) == boxes


def test_suppression_drops_contained_box_and_keeps_neighbor():
    boxes = np.array([[0, 0, 80, 80], [56, 20, 96, 60], [5, 5, 35, 35]], float)
    predictions = Candidates(boxes, np.array([0.9, 0.8, 0.7]), np.zeros(3, np.intp))
    assert drop_contained(apply_nms(predictions, 0.55), 0.25).boxes.tolist() == boxes[:2].tolist()


def test_merge_scales_to_200_000_duplicates():
    image_tiles = compute_tiles(640, 592 * 2000 + 48, 640, 48)
    row = np.array([[x, y, x + 5, y + 5] for x in range(0, 600, 12) for y in (10, 30)], float)
    tile_results = []
    for index, tile in enumerate(image_tiles[:2000]):
        boundaries = [y for y in (index, index + 1) if 0 < y < 2000]
        boxes = np.vstack([row + np.array([0, 592, 0, 592]) * y for y in boundaries])
        tile_results.append(
            (tile, Candidates(boxes, np.ones(len(boxes)), np.zeros(len(boxes), np.intp)))
        )
    assert (
        len(merge_tile_detections(tile_results, 640, image_tiles[-1].window.y1).scores)
        == 1999 * 100
    )


@pytest.mark.parametrize("seed", range(10))
def test_greedy_matching_equals_reference_loop(seed):
    left, right = np.random.default_rng(seed).integers(0, 30, (2, 200))
    expected = []
    for index in range(200):
        if left[index] not in left[expected] and right[index] not in right[expected]:
            expected.append(index)
    assert match_greedily(left, right).tolist() == expected


@pytest.mark.parametrize(("width", "height"), [(1001, 777), (100, 100)])
def test_detect_finds_objects_in_corners(run_detect, width, height):
    boxes = sorted([x, y, x + 20, y + 20] for x in (0, width - 20) for y in (0, height - 20))
    assert run_detect(str(save_photo("a.png", make_scene(width, height, boxes)))).boxes == boxes


def test_detect_merges_objects_wider_than_overlap(run_detect):
    boxes = sorted([x, y, x + 60, y + 55] for x in range(3, 540, 67) for y in range(5, 340, 71))
    save_raster("a.tif", make_scene(600, 400, boxes))
    assert run_detect("a.tif --tile 128 --overlap 16").boxes == boxes


def test_detect_keeps_overlapping_neighbors(run_detect):
    boxes = [[20, 20, 80, 80], [62, 35, 92, 65]]
    # The oracle needs only the top and left edges, so the two can overlap.
    edges = [e for x0, y0, x1, y1 in boxes for e in ([x0, y0, x1, y0 + 1], [x0, y0, x0 + 1, y1])]
    assert run_detect(save_photo("a.png", make_scene(128, 128, edges))).boxes == boxes


def test_detect_returns_900_objects_in_one_tile(run_detect):
    boxes = [[x, y, x + 12, y + 12] for x in range(0, 600, 20) for y in range(0, 600, 20)]
    assert run_detect(save_photo("a.png", make_scene(640, 640, boxes))).boxes == boxes


def test_detector_skips_empty_tiles_of_sparse_bigtiff():
    corners = [(0, 0), (59_904, 59_904), (30_208, 256), (1024, 44_032), (20_480, 20_480)]
    options = {"tiled": True, "sparse_ok": True, "bigtiff": "yes", "compress": "deflate"}
    with rasterio.open(
        "a.tif", "w", "GTiff", 60_000, 60_000, 3, dtype="uint8", **UTM, **options
    ) as f:
        for x, y in corners:
            patch = make_scene(96, 96, [[30, 30, 60, 60]]).transpose(2, 0, 1)
            f.write(patch, window=((y, y + 96), (x, x + 96)))

    class FakePredictor:
        card, max_input_size, is_batched, call_count = ModelCard(("tree",)), None, False, 0

        def warm_up(self, width, height):
            assert max(width, height) <= 640

        def __call__(self, rgb, thresholds, filter_candidates):
            self.call_count += 1
            if not len(red := np.argwhere(rgb[..., 0] > 0.9)[:, ::-1]):
                return Candidates.concatenate([])
            box = np.hstack([red.min(axis=0), red.max(axis=0) + 1])[None].astype(float)
            return Candidates(box, np.ones(1), np.zeros(1, np.intp))

    (predictions,) = Detector(predictor := FakePredictor(), Settings()).run(["a.tif"])
    expected = sorted([x + 30, y + 30, x + 60, y + 60] for x, y in corners)
    assert sorted(predictions.objects.boxes.tolist()) == expected
    assert predictor.call_count <= 4 * len(corners)


@pytest.mark.parametrize("options", ["--tile 128", "--tile 128 --gsd 0.23"])
def test_detections_are_independent_of_tiff_layout(run_detect, options):
    boxes = [[x, y, x + 41, y + 37] for x in range(9, 1000, 130) for y in range(7, 700, 110)]
    pixels = make_scene(1100, 800, boxes)
    layouts = {
        "strips": {"compress": "lzw"},
        "one-strip": {"compress": "deflate", "blockysize": 800},
        "planes": {"interleave": "band"},
        "tiles": {"tiled": True},
        "cog": {"driver": "COG", "overview_resampling": "nearest"},
    }
    for name, layout in layouts.items():
        save_raster(f"{name}.tif", pixels, **layout)
    result = run_detect(f". {options}")
    predictions = [
        [o["box"] for o in result.objects if o["image"] == f"{name}.tif"] for name in layouts
    ]
    assert len(predictions[0]) == len(boxes)
    assert all(layout_boxes == predictions[0] for layout_boxes in predictions)


@pytest.mark.parametrize("scale", [(0.2, 0.2), (0.6, 0.6), (0.1745, 0.35), (2.5, 2.5), (0.5, 3)])
def test_resampling_is_independent_of_window(scale):
    rng = np.random.default_rng(0)
    save_raster("a.tif", rng.integers(0, 255, (333, 401, 3)).astype("float32"), tiled=True)
    view = ScaledView(open_image(Path("a.tif")), scale)
    full_image = view.read(view.bounds).rgb
    assert full_image.shape[:2] == pytest.approx((333 * scale[1], 401 * scale[0]), rel=0.02, abs=1)
    for tile in compute_tiles(view.width, view.height, 50, 8)[::3]:
        expected = full_image[tile.window.get_slices(view.bounds)]
        np.testing.assert_allclose(view.read(tile.window).rgb, expected, atol=0.05)


def test_count_and_area_are_independent_of_gsd(uavcv):
    boxes_m = np.array([[x, y, x + 3, y + 3] for x in (3, 12, 30) for y in (6, 21)])
    for cm in (2, 6, 10):
        pixels = make_scene(3600 // cm, 3000 // cm, boxes_m * 100 // cm)
        save_raster(f"{cm}.tif", pixels, transform=from_origin(404000, 3285000, cm / 100, cm / 100))
    result = uavcv(f"detect . -m {save_oracle('m.onnx', gsd_m=0.1)}")
    assert len(result.objects) == 3 * len(boxes_m)
    assert [predictions["area_m2"] for predictions in result.objects] == pytest.approx(
        [9] * 18, rel=0.01
    )


def test_detect_accepts_mixed_image_sizes(run_detect):
    for size in (64, 96, 128, 160):
        save_photo(f"{size}.png", make_scene(size, size, [[9, 9, 40, 40]]))
    assert run_detect(".").boxes == [[9, 9, 40, 40]] * 4


def test_gsd_and_whole_options_rescale_input(uavcv):
    box = [[200, 300, 400, 500]]  # Too large for the network until it is shrunk.
    save_photo("a.jpg", make_scene(1600, 1200, box))
    save_raster(
        "a.tif", make_scene(1600, 1200, box), transform=from_origin(404000, 3285000, 0.025, 0.025)
    )
    model_without_gsd, model_with_gsd = (
        save_oracle("bare.onnx"),
        save_oracle("knowing.onnx", gsd_m=0.1),
    )
    for arguments in (
        f"a.tif -m {model_without_gsd} --gsd 0.1",
        f"a.tif -m {model_with_gsd} --tile 64",
        f"a.jpg -m {model_with_gsd} --gsd 0.025",
        f"a.jpg -m {model_without_gsd} --gsd 0.1 --picture-gsd 0.025",
        f"a.jpg -m {model_without_gsd} --whole --tile 400",
    ):
        assert uavcv(f"detect {arguments}").boxes == box, arguments
    native = uavcv(f"detect a.tif -m {model_with_gsd} --gsd native").boxes
    assert compute_iou(np.array(native), np.array(box * len(native))).max() < 1


def test_detect_rejects_too_coarse_raster(uavcv):
    save_raster("a.tif", make_scene(50, 50, []), transform=from_origin(404000, 3285000, 10, 10))
    assert uavcv("detect a.tif", status=1).has_message("a.tif", "--gsd native")
