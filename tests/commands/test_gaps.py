"""`uavcv gaps` on synthetic plantations."""

import numpy as np
import pytest

from tests.support.flights import compute_centroids
from tests.support.plantations import PATTERNS, compute_f1, make_plantation, make_survey
from tests.support.scenes import make_metadata_record, make_record, to_json_lines


def get_gap_points(result):
    return compute_centroids(result.features).reshape(-1, 2) @ [1, 1j]


def get_box_centers(objects):
    return np.array([item["box"] for item in objects]) @ [0.5, 0.5j, 0.5, 0.5j]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("road", [None, (0, 1), (35, 2)])
def test_missing_plants_are_found_at_any_rotation(uavcv, pattern, road):
    plants, missing = make_plantation(pattern, seed=len(pattern) + len(road or ()), road=road)
    result, (spacing, row_spacing, _) = uavcv("gaps", make_survey(plants, 1)), PATTERNS[pattern]
    assert compute_f1(get_gap_points(result), missing, spacing / 3) >= 0.95
    spacings = [[gap["spacing_m"], gap["row_spacing_m"]] for gap in result.objects]
    assert np.median(spacings, axis=0) == pytest.approx([spacing, row_spacing], rel=0.02)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("layout", [{"road": (90, 2)}, {"outline": "corner"}, {"outline": "disk"}])
def test_roads_and_headlands_are_not_gaps(uavcv, pattern, layout):
    plants, _ = make_plantation(pattern, seed=1, size=20, missing=0, **layout)
    assert uavcv("gaps", make_survey(plants, 1)).objects == []


@pytest.mark.parametrize("pattern", PATTERNS)
def test_weeds_and_duplicate_detections_do_not_break_the_pattern(uavcv, pattern):
    (plants, missing), rng = make_plantation(pattern, 7, size=20), np.random.default_rng(0)
    spacing, row_spacing, _ = PATTERNS[pattern]
    count = len(plants) // 30
    weeds = rng.choice(plants, count) + rng.uniform(-1, 1, (count, 2)) @ [1, 1j] * row_spacing
    stream = make_survey(np.concatenate([plants, weeds, plants[::20] + 0.1]), 1)
    assert compute_f1(get_gap_points(uavcv("gaps", stream)), missing, spacing / 2) >= 0.9


def test_blocks_have_their_own_patterns(uavcv):
    first, second = make_plantation("square", 1), make_plantation("triangular", 2, size=20)
    plants, missing = (np.append(a, b + 240) for a, b in zip(first, second, strict=True))
    assert compute_f1(get_gap_points(uavcv("gaps", make_survey(plants))), missing, 2) >= 0.95


def test_long_run_in_single_row_is_divided_evenly(uavcv):
    row = np.arange(40) * 2 * np.exp(0.4j)
    gaps = get_gap_points(uavcv("gaps", make_survey(np.delete(row, range(10, 19)), 1)))
    assert np.sort(gaps) == pytest.approx(row[10:19], abs=0.01)


def test_keep_writes_plants_and_gaps_in_one_image(uavcv):
    plants, _ = make_plantation("square", 3, size=12)
    stream = make_survey(plants)
    gaps = uavcv("gaps", stream)
    pixels = get_gap_points(gaps).conj() * 10 + 5000 + 5000j
    assert get_box_centers(gaps.objects) == pytest.approx(pixels, abs=0.1)
    combined = uavcv("filter", uavcv("gaps --keep", stream).stdout)
    assert len(combined.objects) == len(plants) + len(gaps.objects) > len(plants)
    assert len(combined.metadata_records) == 1
    assert uavcv("gaps", combined.stdout).objects == gaps.objects


def test_images_without_location_are_searched_in_pixels(uavcv):
    fields = {name: make_plantation("square", n, size=15) for n, name in enumerate("ab")}
    features = []
    for name, (plants, _) in fields.items():
        boxes = (plants[:, None].view(float)[:, [0, 1, 0, 1]] + [-1, -1, 1, 1]).tolist()
        features += [*(make_record(name, box) for box in boxes), make_metadata_record(name)]
    gaps = uavcv("gaps", to_json_lines(*features)).objects
    for name, (_, missing) in fields.items():
        centers = get_box_centers([gap for gap in gaps if gap["image"] == name])
        assert compute_f1(centers, missing, 1) >= 0.9


@pytest.mark.parametrize("count", [1, 6, 500])
def test_natural_stand_has_no_gaps(uavcv, count):
    result = uavcv("gaps", make_survey(np.random.default_rng(0).random((count, 2)) @ [90, 90j]))
    assert result.objects == []
    assert result.has_message("stdin", "no rows or grid")


def test_empty_input_is_valid(uavcv):
    assert uavcv("gaps").stdout == ""
