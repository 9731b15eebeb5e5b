"""The stored rows of `uavcv models` equal those that are computed."""

import pytest

from uavcv.models.registry import BUNDLED_MODELS
from uavcv.nn.config import LISTED_ARCHITECTURES
from uavcv.training.catalog import describe_model, get_stored_row, list_model_names


def test_every_listed_model_has_a_stored_row():
    assert list_model_names() == (*BUNDLED_MODELS, *LISTED_ARCHITECTURES), "make catalog"


@pytest.mark.parametrize("name", [*BUNDLED_MODELS, LISTED_ARCHITECTURES[0], "yolo11n"])
def test_stored_row_equals_computed_row(name):
    assert get_stored_row(name) == describe_model(name), "make catalog"


def test_options_bypass_the_stored_row(uavcv):
    assert uavcv("models yolo11n --json").json == get_stored_row("yolo11n")
    row = uavcv("models yolo11n --classes 1 --json").json
    assert row["parameters"] < get_stored_row("yolo11n")["parameters"]


def test_models_lists_every_variant_of_a_stock_architecture(uavcv):
    rows = {row["name"]: row for row in uavcv("models --json").features}
    assert {"yolov5x", "yolov9c", "yolov10m", "yolov8s-p2", "yolo26l-obb"} <= rows.keys()
    # Ultralytics publishes 62.1 M parameters for this network.
    assert rows["yolo11x-seg"]["parameters_folded"] == pytest.approx(62.1e6, rel=1e-3)
