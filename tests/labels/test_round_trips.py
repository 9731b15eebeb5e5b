"""Random objects of every shape survive the formats in which people correct them."""

import numpy as np
import pytest
import shapely
from shapely import affinity

from tests.support.scenes import make_record, make_scene, save_photo, to_json_lines


def make_random_records(image, generator):
    x, y, width, height, angle = generator.uniform((40, 30, 5, 5, 1), (60, 40, 20, 20, 359))
    box = shapely.box(x, y, x + width, y + height)
    corners = shapely.get_coordinates(affinity.rotate(box, angle))[:4].round(3).tolist()
    frame = shapely.MultiPolygon([box - box.centroid.buffer(2, quad_segs=1)])
    shapes = (
        {},
        {"oriented_box": corners},
        {"outline": shapely.geometry.mapping(frame)["coordinates"]},
    )
    records = [
        make_record(image, list(box.bounds), f"class {i}", **s) for i, s in enumerate(shapes)
    ]
    return [*records, make_record(image, [x, y, x, y], "stem", point=[x, y])]


@pytest.mark.parametrize(
    "options",
    [
        "cvat -o out/",
        "cvat -o out.xml",
        "labelstudio -o out/",
        "labelstudio -o out.json",
        "labelme -o out/",
        "csv -o out/",
    ],
)
def test_shapes_survive_conversion(uavcv, options):
    generator = np.random.default_rng(0)
    images = [save_photo(f"images/{index}.png", make_scene(120, 80, [])) for index in range(8)]
    stream = to_json_lines(*(r for image in images for r in make_random_records(image, generator)))
    uavcv(f"convert --to {options}", stream)
    expected, objects = (
        uavcv("filter", stream).objects,
        uavcv(f"filter {options.split()[-1]}").objects,
    )
    for before, after in zip(expected, objects, strict=True):
        assert after["image"].endswith(before["image"].removeprefix("images"))
        assert (after["label"], after["score"]) == (before["label"], before["score"])
        assert after["area_px"] == pytest.approx(before["area_px"], abs=0.1)
        for key in before.keys() & {"box", "point", "oriented_box"}:
            if key != "box" or "oriented_box" not in before:
                np.testing.assert_allclose(after[key], before[key], atol=0.01)
