"""The default window size of a model."""

import pytest

from uavcv.core.model_card import ModelCard
from uavcv.detect.detector import Detector, Settings


class StubPredictor:
    max_input_size, is_batched = None, False

    def __init__(self, card):
        self.card = card


@pytest.mark.parametrize(
    ("architecture", "crop_px", "requested_px", "expected_px"),
    [
        ("yolo11n", 128, None, 640),
        (None, 1024, None, 1024),
        ("yolo12s-seg", 256, None, 512),
        ("yolo12n", 416, None, 640),
        ("fruit-yolo12n", 128, None, 256),
        ("fruit-yolo12n", 128, 512, 512),
    ],
)
def test_yolo12_windows_are_at_most_twice_its_crop_size(
    architecture, crop_px, requested_px, expected_px
):
    card = ModelCard(("tree",), tile_px=crop_px, architecture=architecture)
    assert Detector(StubPredictor(card), Settings(tile_px=requested_px)).tile_px == expected_px
