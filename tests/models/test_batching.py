"""Batched inference, on ONNX Runtime's CPU provider and, where there is a device, on CUDA."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from PIL import Image

from tests.models.test_loading import save_untrained_network
from tests.support.scenes import save_photo
from uavcv.detect.detector import Detector, Settings
from uavcv.models import batching, engines
from uavcv.models.batch_graph import BatchGraph
from uavcv.models.decoding import ScoreThresholds
from uavcv.models.loading import BUNDLED_MODEL_PATH, convert_model
from uavcv.models.network import Network

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PROVIDERS = [engines.CPU, pytest.param(engines.CUDA, marks=[pytest.mark.gpu, requires_cuda])]
SIZE_PX = 128


def open_networks(path, provider, force_float32=True):
    """Return the batched network, and the one-window CPU network as its reference."""
    if provider == engines.CUDA:
        engines.choose_device("cuda")
    model = convert_model(path, sparse=False)
    assert BatchGraph(model).fixed_batch_size is None
    engine = batching.BatchEngine(model, force_float32, provider)
    return Network(model, engine), Network.from_model(model, force_float32=True)


def choose_thresholds(network, window):
    """Bisect the widest gap among the top scores, so that rounding moves no score across it."""
    scores = np.unique(network(window / np.float32(255), ScoreThresholds(0)).scores)[-30:]
    return ScoreThresholds(scores[np.diff(scores).argmax() :][:2].mean())


@pytest.mark.parametrize("provider", PROVIDERS)
def test_concurrent_windows_match_single_windows(provider):
    save_untrained_network("yolo11n-seg")
    batched, reference = open_networks(Path("m.pt"), provider)
    windows = np.random.default_rng(0).integers(0, 256, (11, SIZE_PX, SIZE_PX, 3), np.uint8)
    window_thresholds = [choose_thresholds(reference, window) for window in windows[:-1]]
    window_thresholds.append(ScoreThresholds(1))
    with ThreadPoolExecutor(len(windows)) as pool:
        results = list(pool.map(batched, windows, window_thresholds))
    assert len(results[0].scores) and not len(results[-1].scores)
    for window, thresholds, actual in zip(windows[:-1], window_thresholds, results, strict=False):
        expected = reference(window / np.float32(255), thresholds)
        assert actual.boxes == pytest.approx(expected.boxes, abs=0.02)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
        assert actual.class_ids.tolist() == expected.class_ids.tolist()
        if len(expected.scores):
            areas = shapely.area([actual.polygons, expected.polygons])
            assert areas[0] == pytest.approx(areas[1], rel=0.02, abs=0.5)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_float16_detector_matches_float32_across_images(shared_directory, provider, monkeypatch):

    monkeypatch.setattr(batching, "_MAX_SESSION_COUNT", 2)  # The third shape is not batched.
    plots = sorted((shared_directory / "data/neon-treetops-yolo/valid/images").iterdir())[10:31:10]
    for index, (path, height) in enumerate(zip(plots, (224, 90, 60), strict=True)):
        save_photo(f"{index}.png", np.asarray(Image.open(path))[:height])
    paths = ["0.png", "missing.png", "1.png", "2.png"]
    settings = Settings(tile_px=SIZE_PX, overlap_px=32, gsd_m="native", conf=0.25)
    actual, expected = (
        list(Detector(network, settings, 2).run(paths))
        for network in open_networks(BUNDLED_MODEL_PATH, provider, force_float32=False)
    )
    assert [sample.image for sample in actual] == paths and actual[1].error
    distances = np.concatenate(
        [
            np.abs(actual[index].objects.boxes[:, None] - expected[index].objects.boxes)
            .max(axis=2)
            .min(axis=0, initial=np.inf)
            for index in (0, 2, 3)
        ]
    )
    assert len(distances) > 15 and (distances < 0.5).mean() > 0.9
