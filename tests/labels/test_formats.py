"""Real-world variants of each label format."""

import json
from pathlib import Path

import pytest

from tests.support.scenes import (
    make_record,
    make_scene,
    save_photo,
    save_voc,
    to_json_lines,
    write_text,
)

BOX = [20, 10, 60, 30]
LINE = "1 0.4 0.4 0.4 0.4"


def save_image(path):
    save_photo(path, make_scene(100, 50, [BOX]))


def summarize_objects(result):
    return [(Path(o["image"]).stem, o["label"], o["box"]) for o in result.objects]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n\r\n",
        LINE.replace(" ", "\t"),
        LINE.replace(" ", ","),
        LINE.replace(".", ","),
        f"# class x y w h\n1.0{LINE[1:]}",
        "1 0.2 0.2 0.6 0.2 0.6 0.6 0.3 0.5",
    ],
)
def test_yolo_accepts_line_format_variants(uavcv, text):
    save_image("d/images/a.JPG")
    write_text("d/labels/a.txt", text)
    write_text("d/classes.txt", "car\r\nbus\r\n")
    assert summarize_objects(uavcv("filter d")) == [("a", "bus", BOX)]


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("5 .4 .4 .4 .4", "class 5"),
        ("1 40 20 40 20", "not normalized"),
        ("1 .4 .4", "few"),
        ("1 nan 0 0 0", ""),
    ],
)
def test_invalid_yolo_line_error_names_location(uavcv, text, fragment):
    save_image("d/images/a.jpg")
    write_text("d/labels/a.txt", f"{LINE}\n{text}")
    write_text("d/classes.txt", "car\nbus")
    assert uavcv("filter d", status=1).has_message("a.txt: line 2", fragment)


@pytest.mark.parametrize(
    "config",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [yes, no]",
        "\ufeffpath: /gone\r\ntrain: train\\images\r\nval: [valid/images]\r\n"
        "names:\r\n  0: yes\r\n  1: no",
        "train: C:\\data\\d\\train\\images\nval: val.txt\ntest:\nnames: {1: no, 0: yes}",
    ],
)
def test_yolo_config_resolves_images_and_keeps_negatives(uavcv, config):
    write_text("d/data.yaml", config)
    write_text("d/val.txt", "./valid/images/b.png\nvalid\\images\\bare.png\n")
    for name in ("train/images/a.jpg", "valid/images/b.png", "valid/images/bare.png"):
        save_image(f"d/{name}")
    write_text("d/train/labels/a.txt", LINE)
    write_text("d/valid/labels/B.TXT", LINE)
    for source in (
        "d --split val",
        "d/data.yaml --split valid",
        "d/valid",
        "d/valid/labels",
        "d/valid/images",
    ):
        result = uavcv(f"filter {source}")
        assert (summarize_objects(result), len(result.metadata_records), result.stderr) == (
            [("b", "no", BOX)],
            2,
            "",
        )


def test_voc_preserves_coordinates_and_pairs_by_stem(uavcv):
    save_image("d/JPEGImages/a.PNG")
    save_voc(
        "d/Annotations/a.xml", [[0, 1, "53.66", " 30 "], [-1, 9, "20,5", 2]], filename="b.tiff"
    )
    for source in ("d", "d/Annotations", "d/Annotations/a.xml"):
        result = uavcv(f"filter {source}")
        assert result.boxes == [[0, 1, 53.66, 30], [0, 2, 20.5, 9]]
        assert (result.metadata_records[0]["image"], result.metadata_records[0]["width"]) == (
            "d/JPEGImages/a.PNG",
            100,
        )


def test_image_search_skips_unrelated_sibling_directories(uavcv):
    save_image("test/a.jpg")
    save_image("images/a.jpg")
    save_voc("site/a.xml", [BOX])
    assert uavcv("filter site").metadata_records[0]["image"] == "site/a.jpg"


def test_roboflow_coco_supercategory_is_not_a_class(uavcv):
    names = {0: "trees", 1: "oak", 13: "ash", 95: "elm"}
    document = {
        "images": [{"id": 0, "file_name": "sub\\a.jpg"}, {"id": 1, "file_name": "bare.jpg"}],
        "categories": [
            {"id": n, "name": name, "supercategory": "trees"} for n, name in names.items()
        ],
        "annotations": [{"image_id": 0, "category_id": 95, "bbox": [20, 10, "40", 20]}],
    }
    for split in ("train", "valid"):
        write_text(f"d/{split}/_annotations.coco.json", "\ufeff" + json.dumps(document))
        save_image(f"d/{split}/sub/a.jpg")
    result = uavcv("filter d --split val")
    assert summarize_objects(result) == [("a", "elm", BOX)]
    assert [(c["image"], c["classes"]) for c in result.metadata_records] == [
        (image, ["oak", "ash", "elm"]) for image in ("d/valid/sub/a.jpg", "d/valid/bare.jpg")
    ]


def test_coco_split_is_inferred_from_file_name(uavcv):
    for split in ("train", "val"):
        save_image(f"d/{split}2017/a.jpg")
        document = {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "categories": [],
            "annotations": [],
        }
        write_text(f"d/annotations/instances_{split}2017.json", json.dumps(document))
    for source in ("d --split val", "d/annotations/instances_val2017.json"):
        assert [c["image"] for c in uavcv(f"filter {source}").metadata_records] == [
            "d/val2017/a.jpg"
        ]


@pytest.mark.parametrize(
    "text",
    [
        "image_path,xmin,ymin,xmax,ymax,label\na.tif,20,10,60,30,Tree\n",
        "\ufeffPlot 7\r\n\r\nLabel;Image_Path;XMIN;YMIN;XMAX;YMAX\r\n"
        "Tree;x\\a.tif;20,0;10;60;30\r\n;;\r\n",
        '"image"\t"xmin"\t"ymin"\t"xmax"\t"ymax"\t"class"\n\n a.tif\t20\t10\t60\t30\tTree',
    ],
)
def test_csv_accepts_dialect_variants(uavcv, text):
    write_text("a.csv", text)
    assert summarize_objects(uavcv("filter a.csv")) == [("a", "Tree", BOX)]


def test_csv_files_resolve_splits_and_images(uavcv):
    for split, name in (("train", "a"), ("val", "b")):
        write_text(
            f"d/{split}.csv", f"image_path,xmin,ymin,xmax,ymax,label\n{name}.jpg,20,10,60,30,x"
        )
        save_image(f"d/{name}.jpg")
        save_image(f"{name}.jpg")
    assert [properties["image"] for properties in uavcv("filter d --split val").objects] == [
        "d/b.jpg"
    ]
    assert uavcv("filter d --split test", status=1).has_message("train, val")


def test_listed_voc_image_without_labels_is_negative(uavcv):
    save_image("d/JPEGImages/a.jpg")
    save_image("d/JPEGImages/b.jpg")
    save_voc("d/Annotations/a.xml", [BOX])
    write_text("d/ImageSets/Main/val.txt", "a\nb\n")
    assert len(uavcv("filter d --split val").metadata_records) == 2


def test_reader_accepts_every_json_framing(uavcv):
    features = [make_record("a.jpg", BOX), make_record("b.jpg", BOX)]
    for text in (
        "\ufeff\n" + to_json_lines(*features).replace("\n", "\r\n\r\n"),
        "".join(f"\x1e{json.dumps(feature)}\n" for feature in features),
        "\n".join(json.dumps(feature, indent=2) for feature in features),
        json.dumps(features),
        json.dumps({"type": "FeatureCollection", "features": features}, indent=1),
    ):
        assert summarize_objects(uavcv("filter", text)) == [("a", "tree", BOX), ("b", "tree", BOX)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", "<annotation><object>"),
        ("a.xml", "<annotation><object><name>x</name></object></annotation>"),
        ("a.json", '{"images": [], "categories": [{"id": 1}]}'),
        ("a.json", "[" * 100_000),
        ("a.geojsonl", '{"type": "Feature", "properties": {"box": [1, 2]}}'),
        ("a.geojsonl", '{"type": "Feature", "properties": {"box": [0, 0, 9, 9], "score": "high"}}'),
        ("a.geojsonl", '{"type": "Feature", "properties": [1]}'),
        ("a.geojsonl", '{"type": "Feature", "properties": {"kind": "picture", "version": 2}}'),
        ("a.yaml", "names: [a\n"),
        ("a.csv", "x,y\n1,2"),
        ("a.csv", "image,xmin,ymin,xmax,ymax,label\na.tif,NaN,2,3,4,x"),
        ("a.csv", "image,xmin,ymin,xmax,ymax,label\na.tif,1,2,3,4,x\nTotal,1,2,3,4,"),
        ("a.yaml", "names:\n  0: car\n  1:"),
        ("a.gpkg", "no"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_file_gives_one_line_error(uavcv, name, text):
    write_text(name, text)
    assert uavcv(f"filter {name}", status=1).has_message(name)


@pytest.mark.parametrize(
    ("dataset", "split", "image_count", "object_count"),
    [
        ("neon-treetops-yolo", "val", 73, 1907),
        ("neon-trees-voc", "train", 30, 511),
        ("neon-trees-voc", "alive-dead", 1, 37),
        ("aerial-cars-yolo", "val", 24, 573),
        ("tyrol-roofs-yoloseg", "train", 163, 895),
    ],
)
def test_real_datasets_match_published_counts(
    uavcv, shared_directory, dataset, split, image_count, object_count
):
    result = uavcv(f"filter {shared_directory}/data/{dataset} --split {split}")
    assert (len(result.metadata_records), len(result.objects), result.stderr) == (
        image_count,
        object_count,
        "",
    )
