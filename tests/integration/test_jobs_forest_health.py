"""The commands of the forest health page, on synthetic stands."""

import csv
from pathlib import Path

import numpy as np

from tests.conftest import ROOT
from tests.integration.test_docs import extract_commands
from tests.integration.test_jobs_field import run_pipeline
from tests.support.scenes import make_scene, save_coco, save_photo

COLORS = {
    "healthy": (130, 20, 20),
    "light": (255, 140, 0),
    "heavy": (255, 0, 255),
    "other": (120, 0, 200),
}
UNDETECTED_COLOR = (90, 90, 90)


def save_stand_photo(name, rng):
    """Write two crowns of each class, and a third heavily damaged one that is not detected."""
    pixels, annotations = make_scene(200, 200, []), []
    crowns = [*enumerate(COLORS.values(), 1)] * 2 + [(3, UNDETECTED_COLOR)]
    for cell, (category_id, color) in zip(rng.permutation(16).tolist(), crowns, strict=False):
        x, y = 50 * (cell % 4) + 8, 50 * (cell // 4) + 8
        pixels[y : y + 32, x : x + 32] = color
        annotations.append({"bbox": [x, y, 32, 32], "category_id": category_id})
    save_photo(f"photos/{name}", pixels)
    return pixels, annotations


def test_forest_health_page(uavcv, oracle, backbone):
    rng, labels = np.random.default_rng(0), {}
    for name in (f"B0{stand}_{index}.png" for stand in (1, 2) for index in range(8)):
        pixels, annotations = save_stand_photo(name, rng)
        if int(name[4]) < 5:
            labels[name] = annotations
            save_photo(f"labelled/{name}", pixels)
    save_coco("labelled/labels.json", labels, tuple(COLORS), (200, 200))

    for line in extract_commands(ROOT / "docs/jobs/forest-health.md"):
        line = line.replace("uavcv detect", f"uavcv detect -m {oracle}")
        run_pipeline(uavcv, line.replace("classifier", f"classifier --backbone {backbone}"))

    rows = list(csv.DictReader(Path("stands.csv").read_text().splitlines()))
    assert [row["group"] for row in rows] == ["B01", "B02"]
    for row in rows:
        assert (row["count_heavy"], row["corrected_heavy"], row["corrected"]) == ("16", "24", "72")
        assert int(row["corrected_low_heavy"]) < 24 < int(row["corrected_high_heavy"])
    assert len(list(Path("check").rglob("*.png"))) == 16
    assert "Missed: 7" in Path("errors.html").read_text()
    page = Path("larch.html").read_text()
    assert all(text in page for text in ("2026-05-27", "33.3%", "before autumn", "0.16 ha"))
