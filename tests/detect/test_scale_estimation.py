"""`detect` estimates the scale of a large image that records no ground resolution."""

import cv2
import numpy as np
import pytest

from tests.support.scenes import make_scene, save_oracle, save_photo


@pytest.mark.parametrize("factor", [2, 4])
def test_enlarged_forest_gives_about_the_count_of_the_original(uavcv, shared_directory, factor):
    path = next((shared_directory / "data/neon-trees-voc").rglob("*YELL*.png"))
    original = cv2.imread(str(path))[:720, :720]
    cv2.imwrite("original.png", original)
    cv2.imwrite("enlarged.jpg", cv2.resize(original, None, fx=factor, fy=factor))
    expected = np.array(uavcv("detect original.png").boxes)
    result = uavcv("detect enlarged.jpg")
    assert result.has_message("estimated", "--picture-gsd")
    actual = np.array(result.boxes) / factor
    assert len(actual) == pytest.approx(len(expected), rel=0.15)
    widths = [np.median(boxes[:, 2] - boxes[:, 0]) for boxes in (actual, expected)]
    assert widths[0] == pytest.approx(widths[1], rel=0.15)


@pytest.mark.parametrize("options", ["", "--gsd native", "--picture-gsd 0.1"])
def test_scale_is_kept_without_evidence_or_with_an_option(uavcv, options):
    box = [601, 603, 642, 645]
    save_photo("a.png", make_scene(1400, 1400, [box]))
    model = save_oracle("model.onnx", gsd_m=0.1, min_object_px=4)
    result = uavcv(f"detect a.png -m {model} {options}")
    assert result.boxes == [box]
    assert ("estimated" in result.stderr) == (not options)
