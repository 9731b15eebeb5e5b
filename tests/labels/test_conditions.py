"""`filter --where`."""

import pytest

from tests.support.scenes import make_record, to_json_lines

PROPERTIES = [
    {"height_m": 2, "change": "added", "is_wet": True},
    {"height_m": 7.5, "change": "Removed", "plot name": "north 1"},
    {"height_m": None, "change": "matched"},
    {"height_m": "12"},
]
STREAM = to_json_lines(
    *(make_record("a.jpg", [0, 0, 9, 9], id=n, **item) for n, item in enumerate(PROPERTIES))
)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("'height_m>2'", [1, 3]),
        ("'height_m >= 2' --where 'height_m<1e1'", [0, 1]),
        ("height_m=7.50", [1]),
        ("height_m=null", [2]),
        ("change==added,removed", [0, 1]),
        ("change!=matched", [0, 1, 3]),
        ("is_wet=true", [0]),
        ("'plot name=North 1'", [1]),
        ("'id<=1' --where 'area_px>80' --where label=TREE", [0, 1]),
    ],
)
def test_conditions_select_objects(uavcv, flags, expected):
    assert [item["id"] for item in uavcv(f"filter --where {flags}", STREAM).objects] == expected


@pytest.mark.parametrize("text", ["height_m", "height_m>", "height_m>tall", "id=>1", "id<1,2"])
def test_invalid_condition_is_usage_error(uavcv, text):
    assert uavcv(f"filter --where '{text}'", STREAM, 2).has_message(text)


def test_property_that_no_object_has_is_an_error(uavcv):
    assert uavcv("filter --where 'height>2'", STREAM, 1).has_message("height;", "height_m")
    assert uavcv("filter --where 'height>2'").stdout == ""
