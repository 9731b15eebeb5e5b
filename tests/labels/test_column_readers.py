"""Batches of regular labels are parsed as columns, with the same result as row by row."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.scenes import make_scene, save_photo, write_text

IMAGE_COUNT = 4


@pytest.fixture
def rows():
    """Random boxes as (image index, class index, x, y, width, height). The last image has none."""
    for index in range(IMAGE_COUNT):
        save_photo(f"d/{index}.png", make_scene(100, 50, []))
    write_text("d/Classes.TXT", "car\nR&D\n")
    limits = (IMAGE_COUNT - 1, 2, 60, 30, 30, 20)
    return np.random.default_rng(0).integers((0, 0, 0, 0, 1, 1), limits, (30, 6)).tolist()


def assert_objects_match(objects, rows):
    expected = [
        (f"d/{image}.png", ("car", "R&D")[class_id], [x, y, x + width, y + height])
        for image, class_id, x, y, width, height in sorted(rows, key=lambda row: row[0])
    ]
    assert [(o["image"], o["label"], o["box"]) for o in objects] == expected


def write_voc(rows, order=("xmin", "ymin", "xmax", "ymax"), extra=""):
    for index in range(IMAGE_COUNT):
        items = []
        for image, class_id, x, y, width, height in rows:
            values = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
            box = "".join(f"<{tag}>{values[tag]}</{tag}>\r\n" for tag in order)
            name, flags = ("car", "R&amp;D")[class_id], f"<difficult>{x % 2}</difficult>"
            fields = f"<name>{name}</name><bndbox>{box}</bndbox>{flags}<pose>{y % 3}</pose>"
            items += [f"<object>{fields}</object>\n"] * (image == index)
        write_text(f"d/{index}.xml", f"<annotation>{''.join(items)}{extra}</annotation>")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n\n", " # Checked.\n"])
def test_yolo_rows(uavcv, rows, line_end):
    for index in range(IMAGE_COUNT):
        lines = (
            f"{class_id} {(x + w / 2) / 100} {(y + h / 2) / 50} {w / 100} {h / 50}{line_end}"
            for image, class_id, x, y, w, h in rows
            if image == index
        )
        write_text(f"d/{index}.txt", "".join(lines))
    assert_objects_match(uavcv("filter d").objects, rows)


def test_voc_corner_order_and_commented_object(uavcv, rows):
    write_voc(rows)
    expected = uavcv("filter d").objects
    assert_objects_match(expected, rows)
    assert [o.get("ignore", False) for o in expected] == [o["box"][0] % 2 == 1 for o in expected]
    assert [o["pose"] for o in expected] == [o["box"][1] % 3 for o in expected]
    item = Path("d/0.xml").read_bytes().decode().partition("</object>")[0][12:] + "</object>"
    for options in ({"order": ("xmax", "xmin", "ymax", "ymin")}, {"extra": f"<!-- {item} -->"}):
        write_voc(rows, **options)
        assert uavcv("filter d").objects == expected


def test_coco_rings(uavcv, rows):
    annotations = [
        {
            "image_id": image,
            "category_id": class_id,
            "bbox": [x, y, w, h],
            "iscrowd": x % 2,
            "attributes": {"occluded": y % 2 == 1, "rotation": 0.0, "track_id": h % 3},
            "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h][: 6 + y % 2 * 2]] * (w % 2),
        }
        for image, class_id, x, y, w, h in rows
    ]
    document = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(IMAGE_COUNT)],
        "categories": [{"id": 0, "name": "car"}, {"id": 1, "name": "R&D"}],
        "annotations": annotations,
    }
    write_text("d/a.json", json.dumps(document))
    expected = uavcv("filter d").objects
    assert_objects_match(expected, rows)
    annotations[-1]["category_id"] = str(annotations[-1]["category_id"])  # It forces row parsing.
    write_text("d/a.json", json.dumps(document))
    assert uavcv("filter d").objects == expected
