"""MOTChallenge and VisDrone-MOT."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_scene,
    save_photo,
    to_json_lines,
    write_text,
)
from tests.support.videos import make_numbered_frames, save_h264

MOT17_ROWS = "1,1,10,12,20,30,1,1,0.5\n1,2,30,5,8.5,9,0,7,1\n3,1,14,12,20,30,1,1,0.25\n"
VISDRONE_ROWS = "1,0,10,12,20,30,1,4,0,1\n1,5,30,5,8,9,0,0,0,0\n3,0,14,12,20,30,1,4,1,2\n"
LAYOUTS = {
    "mot": ("walk/gt/gt.txt", "walk/img1/{:06}.jpg", MOT17_ROWS, "person"),
    "visdrone-mot": ("annotations/walk.txt", "sequences/walk/{:07}.jpg", VISDRONE_ROWS, "car"),
}


@pytest.mark.parametrize("format_name", LAYOUTS)
def test_dataset_survives_a_round_trip_through_a_stream(uavcv, format_name):
    label_path, template, rows, label = LAYOUTS[format_name]
    write_text(f"in/{label_path}", rows)
    for number in range(1, 5):
        save_photo(f"in/{template.format(number)}", make_scene(64, 48, []))
    result = uavcv("filter in")
    assert len(result.metadata_records) == 4 and not result.stderr
    first, ignored, last = result.objects
    assert (first["label"], first["box"], ignored["ignore"]) == (label, [10, 12, 30, 42], True)
    assert (last["image"], last["track_id"]) == (f"in/{template.format(3)}", first["track_id"])
    assert uavcv(f"filter in/{label_path}").objects == result.objects
    uavcv(f"convert --to {format_name} -o out/", result.stdout)
    assert Path("out", label_path).read_text() == rows
    uavcv(f"convert in --to {format_name} -o out.txt")
    assert Path("out.txt").read_text() == rows
    assert uavcv("filter out").stdout == result.stdout.replace('"in/', '"out/')


@pytest.mark.parametrize("format_name", LAYOUTS)
def test_video_tracks_are_written_with_their_frames(uavcv, format_name):
    save_h264("walk.mp4", make_numbered_frames(6), np.arange(6) / 5)
    records = []
    for index in (0, 4):
        name = f"walk.mp4#{index}"
        records += [make_record(name, [index, 2, 20, 30], "deer", 0.8, track_id=7)]
        records += [make_metadata_record(name, width=64, height=48, time_s=index / 5)]
    uavcv(f"convert --to {format_name} -o out/", to_json_lines(*records))
    label_path = Path("out", LAYOUTS[format_name][0])
    assert label_path.read_text().splitlines()[1].startswith("5,7,4,2,16,28,0.8,")
    _, last = uavcv("filter out").objects
    assert (last["label"], last["score"]) == ("deer", 0.8) and Path(last["image"]).is_file()
    assert uavcv(f"filter {label_path} --images walk.mp4").objects[1]["image"] == "walk.mp4#4"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffframe,id,x,y,w,h,conf,x,y,z\r\n\r\n2,-1,1.5,2,3,4,0.9,-1,-1,-1\r\n",
        "2 -1 1.5 2 3 4 0.9 -1 -1 -1",
        "2;-1;1,5;2;3;4;0,9\n",
    ],
)
def test_detections_are_read_with_any_separator(uavcv, text):
    write_text("det.txt", text)
    (item,) = uavcv("filter det.txt").objects
    assert (item["box"], item["score"], "track_id" in item) == ([1.5, 2, 4.5, 6], 0.9, False)


@pytest.mark.parametrize("row", ["4,1,5,5", "0,1,1,1,9,9,1,1,1", "4,1,1,1,9,9,1,99,1"])
def test_invalid_row_is_reported_with_its_line(uavcv, row):
    write_text("walk/gt/gt.txt", f"{MOT17_ROWS}{row}\n")
    assert uavcv("filter walk", status=1).has_message("gt.txt: line 4")


def test_visdrone_row_with_empty_occlusion_is_not_a_track(uavcv):
    save_photo("d/images/a.jpg", make_scene(64, 48, []))
    write_text("d/annotations/a.txt", "10,12,20,30,1,4,0,\n")
    (item,) = uavcv("filter d").objects
    assert (item["label"], item["box"], "track_id" in item) == ("car", [10, 12, 30, 42], False)


@pytest.mark.parametrize(
    ("path", "row"),
    [("annotations/a.txt", "10,12,20,30,,4,1,1"), ("gt/gt.txt", "1,1,,9,9,9,1,1,1")],
)
def test_empty_value_does_not_shift_the_columns(uavcv, path, row):
    save_photo("d/images/a.jpg", make_scene(64, 48, []))
    write_text(f"d/{path}", row)
    assert uavcv("filter d", status=1).has_message(f"{path}: line 1")


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["logo.jpg", "map.jpg"], "d/img1/000002.jpg"), (["a_b_8.jpg", "a_b_9.jpg"], "d/a_b_9.jpg")],
)
def test_only_numbered_images_in_ground_truth_directory_are_frames(uavcv, names, expected):
    write_text("d/gt.txt", "2,1,10,12,20,30,1,-1,-1,-1\n")
    for name in names:
        save_photo(f"d/{name}", make_scene(64, 48, []))
    assert [item["image"] for item in uavcv("filter d/gt.txt").objects] == [expected]


@pytest.mark.parametrize(
    "row", ['1,7,"1,200",5,20.5,30,1,1,1', "1;7;1.200;5;20,5;30;1;1;1", "1;7;1 200;5;20,5;30;1;1;1"]
)
def test_thousands_separator_is_read_where_the_decimal_mark_is_known(uavcv, row):
    write_text("s/gt/gt.txt", row)
    assert uavcv("filter s").boxes == [[1200, 5, 1220.5, 35]]


@pytest.mark.parametrize(
    ("name", "row"), [("gt/gt.txt", "1;7;1.200;5;20;30;1;1;1"), ("a.txt", "1.200;5;20;30;1;4;0;0")]
)
def test_ambiguous_thousands_separator_is_rejected(uavcv, name, row):
    write_text(f"s/{name}", row)
    assert uavcv("filter s", status=1).has_message(name, "line 1", "'1.200' may be 1200")


def test_visdrone_mot_directory_is_read_without_frames(uavcv):
    write_text("d/annotations/s.txt", "1,7,20,10,40,30,1,4,0,0\n")
    assert [o["label"] for o in uavcv("filter d").objects] == ["car"]
