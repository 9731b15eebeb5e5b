"""The plantation inventory gives the counts, heights and changes of a synthetic stand."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pyogrio
import pytest

from tests.conftest import ROOT
from tests.integration.test_docs import extract_commands
from tests.integration.test_jobs_field import read_columns, run_pipeline, save_layer
from tests.support.scenes import make_scene, save_raster

SIZE, RADIUS_PX = (720, 480), 12


def save_survey(suffix, centers, height_m, pale_centers=()):
    def to_boxes(points):
        return np.tile(np.reshape(points, (-1, 2)), 2) + np.array([-1, -1, 1, 1]) * RADIUS_PX

    boxes = to_boxes(centers)
    pixels = make_scene(*SIZE, boxes, foreground=(240, 40, 40))
    for x0, y0, x1, y1 in to_boxes(pale_centers).astype(int):
        pixels[y0:y1, x0:x1, 1] = 10
    save_raster(f"ortho{suffix}.tif", pixels)
    slope = np.arange(SIZE[0], dtype="f4")[:, None] / 100
    save_raster(f"dsm{suffix}.tif", make_scene(*SIZE, boxes, [50], [50 + height_m], "f4") + slope)


def test_plantation_tutorial(uavcv, oracle):
    rows, columns = np.mgrid[:9, :12].reshape(2, -1)
    sites = np.column_stack([60 + 50 * columns + 25 * (rows % 2), 60 + 43 * rows])
    sites += np.random.default_rng(0).integers(-2, 3, sites.shape)
    never_planted, died, replanted = [26, 27], [56], [81]
    save_survey("", np.delete(sites, never_planted + died, axis=0), 6.5, sites[[40, 41, 90]])
    save_survey(
        "-before", np.delete(sites, never_planted + replanted, axis=0) + np.array([31, -22]), 6
    )
    blocks = [[0, 0, 347, 480], [347, 0, 720, 480]]
    save_layer("blocks.gpkg", blocks, name=np.array(["West", "East"], object))

    for line in extract_commands(ROOT / "docs/jobs/plantation.md"):
        # The GLI of the red palms is -0.56, and of the pale ones -0.87.
        line = line.replace("uavcv detect", f"uavcv detect -m {oracle}").replace("<0.1", "<-0.7")
        run_pipeline(uavcv, line)

    table = csv.DictReader(Path("blocks.csv").read_text("utf-8-sig").splitlines())
    counts = [(row["name"], row["count_tree"], row["count_gap"]) for row in table]
    assert counts == [("West", "52", "2"), ("East", "53", "1")]
    assert [pyogrio.read_info(f"{name}.kml")["features"] for name in ("replant", "inspect")] == [
        3,
        3,
    ]
    change = read_columns("change.gpkg")
    assert Counter(change["change"]) == {"matched": 104, "removed": 1, "added": 1}
    is_matched = change["change"] == "matched"
    assert change["height_m"][is_matched] == pytest.approx(6.5, abs=0.05)
    assert change["height_change_m"][is_matched] == pytest.approx(0.5, abs=0.05)
    assert "Palm inventory" in Path("inventory.html").read_text()
