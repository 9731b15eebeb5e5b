"""CVAT's video export, and the XML that `convert --to cvat` writes for it to import."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.support.flights import save_video
from tests.support.scenes import make_record, make_scene, save_photo, to_json_lines, write_text

BOX = [20, 10, 60, 30]


def save_video_export(frames_by_track, stop_frame, step=1):
    """Write tracks as CVAT does: with every frame, and `outside` on the one after the last."""
    tracks = "".join(
        f'<track id="{index}" label="car" source="manual">'
        + "".join(
            f'<box frame="{frame}" keyframe="1" outside="{frame not in frames:d}" occluded="0"'
            f' xtl="{frame}" ytl="10" xbr="60" ybr="30" z_order="0"/>'
            for frame in (*frames, frames[-1] + step)
        )
        + "</track>"
        for index, frames in enumerate(frames_by_track)
    )
    write_text(
        "d/annotations.xml",
        f"<annotations><version>1.1</version><meta><job><start_frame>0</start_frame>"
        f"<stop_frame>{stop_frame}</stop_frame><frame_filter>step={step}</frame_filter></job>"
        "<original_size><width>100</width><height>50</height></original_size></meta>"
        f"{tracks}</annotations>",
    )


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [
        (["frame_000000", "frame_000005", "frame_000010", "frame_000015"], None),
        (["DJI_1", "DJI_2", "DJI_3", "DJI_4"], None),
        ([], ["frame_000000", "frame_000005", "frame_000010", "frame_000015"]),
    ],
    ids=["frames", "task-images", "no-images"],
)
def test_tracks_are_read_with_negative_frames(uavcv, names, expected_names):
    save_video_export([(0, 5), (5,)], stop_frame=15, step=5)
    for name in names:
        save_photo(f"d/images/{name}.PNG", make_scene(100, 50, []))
    result, stems = uavcv("filter d"), expected_names or names
    assert [(Path(r["image"]).stem, r["width"]) for r in result.metadata_records] == [
        (stem, 100) for stem in stems
    ]
    assert [(Path(o["image"]).stem, o["track_id"], o["box"][0]) for o in result.objects] == [
        (stems[0], 1, 0),
        (stems[1], 1, 5),
        (stems[1], 2, 5),
    ]


def test_frame_count_over_limit_is_rejected(uavcv):
    save_video_export([(0,)], stop_frame=10**12)
    assert uavcv("filter d", status=1).has_message("annotations.xml", "limit of 1,000,000")


def test_multi_point_shape_is_split_into_objects(uavcv):
    shape = '<points label="stem" points="1.5,2;30,40"/>'
    image = f'<image id="0" name="a.jpg" width="100" height="50">{shape}</image>'
    write_text("a.xml", f"<annotations>{image}</annotations>")
    assert [o["point"] for o in uavcv("filter a.xml").objects] == [[1.5, 2], [30, 40]]


def test_written_track_is_outside_where_it_has_no_box(uavcv):
    for name in "abcd":
        save_photo(f"d/{name}.jpg", make_scene(100, 50, []))
    records = [make_record(f"d/{name}.jpg", BOX, track_id=3) for name in "ac"]
    records += [make_record(f"d/{name}.jpg", BOX, note="<&\x01") for name in "bd"]
    uavcv("convert --to cvat -o out/", to_json_lines(*records))
    root = ElementTree.parse("out/annotations.xml").getroot()
    (track,) = root.findall("track")
    assert track.get("id") == "2"
    assert [box.get("frame") + box.get("outside") for box in track] == ["00", "11", "20", "31"]
    assert {e.text for e in root.iterfind("meta//attribute/name")} == {"score", "note"}
    assert [
        (o.get("track_id"), o.get("note"), o["score"]) for o in uavcv("filter out").objects
    ] == [
        (3, None, 0.9),
        (None, "<&\ufffd", 0.9),
    ] * 2


def test_video_frames_are_written_as_images_or_by_number(uavcv):
    save_video("flight.mp4", [make_scene(96, 48, [BOX])] * 6)
    stream = to_json_lines(*(make_record(f"flight.mp4#{n}", BOX, track_id=1) for n in (2, 5)))
    uavcv("convert --to cvat -o out/", stream)
    assert [(o["image"], o["box"]) for o in uavcv("filter out").objects] == [
        (f"out/images/flight_00000{number}.jpg", BOX) for number in (2, 5)
    ]
    with Image.open("out/images/flight_000005.jpg") as image:
        assert np.abs(np.int16(image) - make_scene(96, 48, [BOX])).mean() < 8
    uavcv("convert --to cvat -o flight.xml", stream)
    boxes = ElementTree.parse("flight.xml").iterfind("track/box")
    assert [box.get("frame") for box in boxes] == ["2", "5"]
    uavcv("convert --to cvat -o single.xml", stream)
    objects = uavcv("filter single.xml --images flight.mp4").objects
    assert [o["image"] for o in objects] == ["flight.mp4#2", "flight.mp4#5"]
    save_video_export([(2, 3)], stop_frame=5)
    objects = uavcv("filter d --images flight.mp4").objects
    assert [o["image"] for o in objects] == ["flight.mp4#2", "flight.mp4#3"]
