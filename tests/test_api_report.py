"""The API's counts, errors and report equal those of the commands."""

from pathlib import Path

import numpy as np
import pytest

import uavcv as api
from tests.support.scenes import make_scene, save_photo
from tests.support.stands import save_stands


def test_results_equal_the_commands(uavcv):
    images = [save_photo(f"{stand}_1.png", make_scene(5000, 200, [])) for stand in "AB"]
    save_stands("a", dict.fromkeys(images, np.array([[9, 1, 1], [1, 5, 4], [2, 0, 0]])))
    uavcv("eval a.geojsonl --truth a-truth.geojsonl --group '^.' -o s.json --errors e.geojsonl")
    expected = uavcv("assess a.geojsonl --group '^.' --scores s.json --picture-gsd 0.1")
    Path("z.geojsonl").write_text(expected.stdout)
    options = (
        "--zones z.geojsonl --scores s.json --errors e.geojsonl --notes Hi --color damaged=red"
    )
    uavcv(f"report a.geojsonl {options} --title Larch -o command.html")

    scores = api.evaluate_predictions("a.geojsonl", "a-truth.geojsonl", group="^.")
    rows = api.assess_detections("a.geojsonl", group="^.", scores=scores, image_gsd=0.1)
    api.save_report(
        "a.geojsonl",
        "api.html",
        title="Larch",
        zones=rows,
        scores=scores,
        errors=api.list_errors(scores),
        notes="Hi",
        colors={"damaged": "red"},
    )

    assert rows == expected.features
    assert Path("api.html").read_bytes() == Path("command.html").read_bytes()


def test_failed_sample_is_never_counted_as_empty():
    failure = api.Sample.from_error("a.jpg", "a.jpg: is truncated")
    with pytest.raises(api.UavcvError, match="truncated"):
        api.assess_detections([failure], group="image")
    with pytest.raises(api.UavcvError, match="truncated"):
        api.save_report([failure], "a.html")
    assert not Path("a.html").exists()
