"""`uavcv diff` on synthetic surveys with known changes."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.support.flights import save_shapes
from tests.support.plantations import make_plantation, make_survey
from tests.support.scenes import make_metadata_record, make_record, to_json_lines

AREA = shapely.box(-500, -500, 500, 500)


def run_diff(uavcv, before, after, flags="", status=0):
    Path("before.geojsonl").write_text(before)
    return uavcv(f"diff before.geojsonl - {flags}", after, status)


def make_stand(layout, rng):
    if layout == "forest":
        return make_plantation("square", 0, missing=0.4, jitter=0.2)[0]
    return make_plantation(layout, int(rng.integers(99)), jitter=0.02)[0]


@pytest.mark.parametrize("layout", ["forest", "square", "triangular", "rows"])
@pytest.mark.parametrize("shift", [0, 3 - 2j, -7 + 6j])
def test_objects_are_matched_despite_shift_over_the_spacing(uavcv, layout, shift):
    rng = np.random.default_rng(len(layout))
    points = make_stand(layout, rng)
    ids, size = np.arange(len(points)), 1 if layout == "rows" else 3
    expected = rng.choice(["matched", "added", "removed"], len(points), p=[0.9, 0.05, 0.05])
    moved = points * np.exp(0.003j) + shift + rng.normal(0, size / 20, (len(points), 2)) @ [1, 1j]
    is_before, is_after = expected != "added", expected != "removed"
    before = make_survey(points[is_before], size, "a.tif", AREA, id=ids[is_before])
    after = make_survey(moved[is_after], size, "b.tif", AREA, id=ids[is_after])
    result = run_diff(uavcv, before, after)
    changes = sorted((item["id"], item["change"]) for item in result.objects)
    assert changes == list(enumerate(expected))
    assert result.has_message(f"{sum(expected == 'matched')} matched", "0 unobserved")


def test_match_has_growth_and_earlier_label(uavcv):
    points = np.array([0, 11, 25j, 30 + 7j])
    before = make_survey(points, 2, footprint=AREA, height_m=[5, 6, 7, None], label=["alive"] * 4)
    after = make_survey(points + 4, 3, footprint=AREA, height_m=[6.5] * 4, label=["dead"] * 4)
    matches = run_diff(uavcv, before, after).objects
    assert [item.get("height_change_m") for item in matches] == [1.5, 0.5, -0.5, None]
    assert [item["area_change_m2"] for item in matches] == pytest.approx([5] * 4, abs=0.01)
    assert {(item["label_before"], item["label"]) for item in matches} == {("alive", "dead")}


@pytest.mark.parametrize("coverage", ["footprint", "hull", "option"])
def test_ground_of_one_survey_is_unobserved(uavcv, coverage):
    points = make_plantation("square", 5, jitter=0.02)[0]
    west, east = shapely.box(-200, -200, 20, 200), shapely.box(-20, -200, 200, 200)
    shifted_east = shapely.affinity.translate(east, 4)
    save_shapes("west.geojson", west)
    save_shapes("east.geojson", shifted_east)
    footprints = (west, shifted_east) if coverage == "footprint" else (None, None)
    before = make_survey(points[points.real < 20], 3, "a.tif", footprints[0])
    after = make_survey(points[points.real > -20] + 4, 3, "b.tif", footprints[1])
    flags = "--flown-before west.geojson --flown-after east.geojson" * (coverage == "option")
    counts = Counter(item["change"] for item in run_diff(uavcv, before, after, flags).objects)
    common_count = sum(abs(points.real) < 20)
    assert counts == {"matched": common_count, "unobserved": len(points) - common_count}


def test_failed_image_is_unobserved_and_empty_image_is_removed(uavcv):
    before = make_survey(np.array([0, 9, 20j]), footprint=AREA)
    failed = to_json_lines(make_metadata_record("b.tif", "failed", error="b.tif: is truncated"))
    empty = make_survey(np.empty(0, complex), footprint=AREA)
    for after, status, expected in ((failed, 1, "unobserved"), (empty, 0, "removed")):
        objects = run_diff(uavcv, before, after, status=status).objects
        assert [item["change"] for item in objects] == [expected] * 3


@pytest.mark.parametrize("after_image", ["ortho.tif", "later.tif"])
def test_later_commands_count_every_record(uavcv, after_image):
    points = make_plantation("square", 2, size=8)[0]
    after = make_survey(points[5:] + 2, 3, after_image, AREA)
    stream = run_diff(uavcv, make_survey(points, 3, footprint=AREA), after).stdout
    save_shapes("area.geojson", AREA)
    (zone,) = uavcv("assess --zones area.geojson", stream).features
    assert zone["properties"]["count"] == len(points)
    assert len(uavcv("filter --where change=removed", stream).objects) == 5


def test_shift_beyond_the_limit_is_an_error(uavcv):
    points = np.random.default_rng(0).random((200, 2)) @ [200, 200j]
    before, after = (make_survey(points + shift, 3, footprint=AREA) for shift in (0, 40))
    assert run_diff(uavcv, before, after, status=1).has_message("before.geojsonl", "--max-shift")
    assert run_diff(uavcv, before, after, "--max-shift 50").has_message("200 matched")


def test_distant_or_unlocated_survey_is_an_error(uavcv):
    before = make_survey(np.array([0j]), footprint=AREA)
    distant = make_survey(np.array([5e5j]), footprint=shapely.affinity.translate(AREA, 0, 5e5))
    assert run_diff(uavcv, before, distant, status=1).has_message("before.geojsonl", "CRS")
    unlocated = to_json_lines(make_record("a.jpg", [0, 0, 5, 5]))
    assert run_diff(uavcv, before, unlocated, status=1).has_message("stdin", "uavcv locate")


@pytest.mark.parametrize("name", ["utm.geojsonl", "utm.geojson"])
def test_survey_in_undeclared_crs_gives_no_comparison(uavcv, name):
    geometry = {"type": "Point", "coordinates": [5e5, 4e6]}
    feature = {"type": "Feature", "geometry": geometry, "properties": {}}
    collection = {"type": "FeatureCollection", "features": [feature]}
    Path(name).write_text(to_json_lines(feature if name.endswith("l") else collection))
    result = uavcv(f"diff {name} -", make_survey(np.array([0j]), footprint=AREA), 1)
    assert result.has_message(name, "CRS") and not result.objects
