"""Zipped datasets, and images that a label file embeds."""

import base64
import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest

from tests.support.scenes import make_scene, read_tree, save_photo, save_yolo, write_text
from uavcv.labels import extraction


@pytest.mark.parametrize("prefix", ["", "My Export/", "export\\"])
def test_zip_converts_like_its_directory(uavcv, prefix):
    save_yolo(Path("d"), {"train": 2, "val": 1})
    with zipfile.ZipFile("d.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._data.yaml", "resource fork")
        for name, content in read_tree("d").items():
            archive.writestr(prefix + name.replace("/", prefix[-1:] or "/"), content)
    trees = []
    for index, source in enumerate(("d", "d.zip")):
        uavcv(f"convert {source} --to coco -o out{index}/")
        trees.append({k: v for k, v in read_tree(f"out{index}").items() if k[0] != "."})
    assert trees[0] == trees[1] and len(trees[0]) == 5


def test_damaged_cache_and_changed_zip_are_extracted_again(uavcv):
    save_yolo(Path("d"), {"train": 2})
    shutil.make_archive("d", "zip", "d")
    objects = uavcv("filter d.zip").objects
    root = next(p for p in Path(objects[0]["image"]).parents if p.name == "d.zip")
    next(root.rglob("labels/**/*.txt")).unlink()
    assert uavcv("filter d.zip").objects == objects
    next(Path("d").rglob("labels/**/*.txt")).write_text("")
    shutil.make_archive("d", "zip", "d")
    assert len(uavcv("filter d.zip").objects) < len(objects)
    assert not root.exists()


def test_messages_name_the_zip_and_its_entry(uavcv, cache_directory):
    save_yolo(Path("d"), {"train": 2})
    label = min(Path("d").rglob("labels/**/*.txt"))
    label.write_text("0 .5 .5 .1 x\n")
    shutil.make_archive("my export", "zip", "d")
    location = f"uavcv: my export.zip/{label.relative_to('d')}: line 1"
    assert uavcv("convert 'my export.zip' -o out/", status=1).stderr.startswith(location)
    for options in ("", "--split val", "--from voc"):
        result = uavcv(f"filter 'my export.zip' {options}", status=1)
        assert "uavcv: my export.zip" in result.stderr and str(cache_directory) not in result.stderr
        assert not any(str(cache_directory) in r.get("error", "") for r in result.metadata_records)


@pytest.mark.parametrize("name", ["../outside.txt", "/tmp/outside.txt", "C:\\outside.txt"])
def test_entry_outside_archive_is_rejected(uavcv, name):
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr(name, "0 .5 .5 .1 .1")
    assert uavcv("filter d.zip", status=1).has_message("d.zip", "outside the archive")


def test_zip_over_size_limit_is_rejected(uavcv):
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("a.json", "{}")
    content = bytearray(Path("d.zip").read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 3 * 10**9)  # Its size.
    Path("d.zip").write_bytes(content)
    assert uavcv("filter d.zip", status=1).has_message("d.zip", "3,000 MB", "limit of 250 MB")


def test_zip_over_entry_limit_is_rejected():
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("a.txt", "")
    archive.filelist *= extraction.MAX_ENTRY_COUNT + 1
    with pytest.raises(ValueError, match="500,001 entries"):
        extraction.check_archive_limits(archive, 10**8)


def test_labelme_image_data_is_converted_with_other_images(uavcv):
    shape = {"label": "car", "points": [[20, 10], [60, 30]], "shape_type": "rectangle"}
    images = {}
    for name in ("train/a.jpg", "train/b.png", "val/c.png"):
        path = Path(save_photo(f"d/{name}", make_scene(100, 50, [[20, 10, 60, 30]])))
        images[f"images/{name}"] = path.read_bytes()
        data = base64.b64encode(path.read_bytes()).decode()
        document = {"shapes": [shape], "imagePath": f"..\\{path.name}", "imageData": data}
        write_text(path.with_suffix(".json"), json.dumps(document))
    Path("d/train/a.jpg").unlink()
    Path("d/val/c.png").unlink()
    source = read_tree("d")
    uavcv("convert d --to yolo -o out/")
    output = read_tree("out")
    assert {name: output[name] for name in images} == images
    assert output["labels/val/c.txt"] == b"0 0.4 0.4 0.4 0.4\n"
    assert read_tree("d") == source
