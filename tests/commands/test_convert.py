"""Label format conversion, verified by round trips and third-party loaders."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image
from pycocotools import mask as cocomask
from pycocotools.coco import COCO

from tests.support.scenes import (
    make_feature_collection,
    make_scene,
    read_tree,
    save_coco,
    save_photo,
    save_raster,
    save_voc,
    save_yolo,
    write_text,
)

BOX = [20, 10, 60, 30]
LOSSLESS_FORMATS = ("coco", "labelme", "geojson", "csv")
FORMATS = (*LOSSLESS_FORMATS, "yolo", "voc", "visdrone", "masks")
NAMES = ("oak", 'Åsh, <old> & "grey"', "007", "no", "=1+1", "unused")


def save_image(path):
    return save_photo(path, make_scene(100, 50, [BOX]))


def to_shape(properties):
    if "outline" not in properties:
        return shapely.box(*properties["box"])
    return shapely.geometry.shape({"type": "MultiPolygon", "coordinates": properties["outline"]})


def read_contents(uavcv, source, *keys):
    """Return the sorted (split, image name, object rows) of each image."""
    result = uavcv(f"filter '{source}'")
    rows_by_image = {c["image"]: [] for c in result.metadata_records}
    splits = {c["image"]: c.get("split") for c in result.metadata_records}
    for properties in result.objects:
        splits.setdefault(properties["image"], properties.get("split"))
        row = [
            properties["label"],
            np.round(properties["box"], 3).tolist(),
            round(to_shape(properties).area, 2),
        ]
        rows_by_image.setdefault(properties["image"], []).append(
            row + [properties.get(key) for key in keys]
        )
    return sorted(
        (str(splits[k]), Path(k).name, sorted(rows, key=str)) for k, rows in rows_by_image.items()
    )


def read_classes(uavcv, source):
    return list(uavcv(f"stats '{source}' --no-pixels --json").json["classes"])


def save_random_dataset(seed, polygons, integer_boxes=False):
    rng = np.random.default_rng(seed)
    for split in ("train", "valid", "extra"):
        annotations_by_image = {"bare.png": []}
        for index in range(3):
            annotations_by_image[f"{index} é.JPG"] = annotations = []
            for _ in range(rng.integers(1, 6)):
                corner, size = (
                    rng.uniform(0, 25, 2).round(0 if integer_boxes else 3),
                    rng.uniform(3, 24, 2).round(0 if integer_boxes else 3),
                )
                annotations.append(
                    {
                        "category_id": int(rng.choice([0, 1, 13, 14, 95])),
                        "bbox": [*corner, *size],
                    }
                )
                if polygons:
                    ring = (
                        np.array([[0, 0], [1, 0.25], [0.5, 0.5], [1, 1], [0, 0.75]]) * size + corner
                    )
                    annotations[-1]["segmentation"] = [ring.round(4).ravel().tolist()]
        for name in annotations_by_image:
            save_image(f"d/{split}/{name}")
        save_coco(
            f"d/{split}/labels.json",
            annotations_by_image,
            dict(zip((0, 1, 13, 14, 95, 96), NAMES, strict=True)),
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("polygons", [False, True])
def test_conversion_chain_is_lossless(uavcv, seed, polygons):
    save_random_dataset(seed, polygons, integer_boxes=not polygons and seed == 0)
    chain = [*LOSSLESS_FORMATS, "yolo", *([] if polygons else ["voc"])]
    chain += ["visdrone"] if not polygons and seed == 0 else []
    source, before = "d", read_contents(uavcv, "d")
    for label_format in np.random.default_rng(seed).permutation(chain):
        assert (
            uavcv(f"convert {source} --to {label_format} --json -o {label_format}/").json["losses"]
            == {}
        )
        source = label_format
        assert read_contents(uavcv, label_format) == before, label_format
        assert read_classes(uavcv, label_format) == list(NAMES), label_format


@pytest.mark.parametrize("label_format", ["coco-instances", "voc-devkit"])
def test_original_layouts_keep_splits_whose_images_share_names(uavcv, label_format):
    save_random_dataset(0, polygons=False)
    uavcv(f"convert d --to {label_format} -o out/")
    assert read_contents(uavcv, "out") == read_contents(uavcv, "d")
    assert read_classes(uavcv, "out") == list(NAMES)
    if label_format == "coco-instances":
        names = [i["file_name"] for i in COCO("out/annotations/instances_val.json").imgs.values()]
        paths = [Path("out/images/val", name) for name in names]
    else:
        image_ids = Path("out/ImageSets/Main/val.txt").read_text().splitlines()
        roots = [ElementTree.parse(f"out/Annotations/{name}.xml") for name in image_ids]
        paths = [Path("out/JPEGImages", root.findtext("filename")) for root in roots]
        assert json.loads(Path("out/dataset_meta.json").read_text()) == {"labels": list(NAMES)}
    assert len(paths) == 4 and all(map(Path.is_file, paths))


def test_voc_trainval_is_train_where_no_other_list_applies(uavcv):
    for name in "abc":
        save_image(f"d/JPEGImages/{name}.jpg")
        write_text(f"d/Annotations/{name}.xml", "<annotation></annotation>")
    for split, text in {"trainval": "a\nb\n", "val": "b.jpg\n", "test": "JPEGImages/c\n"}.items():
        write_text(f"d/ImageSets/Main/{split}.txt", text)
    assert [r["split"] for r in uavcv("filter d").metadata_records] == ["train", "val", "test"]


def test_yolo_rows_have_no_exponent(uavcv):
    save_image("d/a.jpg")
    save_coco("d/labels.json", {"a.jpg": [{"bbox": [0, 0, 0.002, 10]}]})
    uavcv("convert d --to yolo -o out/")
    text = Path("out/labels/a.txt").read_text()
    assert "e" not in text and list(map(float, text.split())) == [0, 1e-5, 0.1, 2e-5, 0.2]


@pytest.mark.parametrize("name", ["all.json", "all.geojson", "all.geojsonl"])
def test_single_file_keeps_splits_negatives_and_image_paths(uavcv, name):
    save_random_dataset(0, polygons=True)
    uavcv(f"convert d -o labels/{name}")
    uavcv(f"convert labels/{name} --to yolo -o back/")
    assert read_contents(uavcv, "back") == read_contents(uavcv, "d")
    assert read_classes(uavcv, "back") == list(NAMES)


@pytest.mark.parametrize("label_format", [*LOSSLESS_FORMATS, "voc"])
def test_flags_scores_and_attributes_are_preserved(uavcv, label_format):
    rows = [
        {"bbox": [1, 2, 3, 4], "iscrowd": 1},
        {"bbox": [5, 6, 7, 8], "score": 0.25, "age": "old"},
    ]
    save_image("d/a.jpg")
    save_coco("d/labels.json", {"a.jpg": rows})
    assert uavcv(f"convert d --to {label_format} -o out/").stderr == ""
    keys = ("ignore", "score", "age")
    assert read_contents(uavcv, "out", *keys) == read_contents(uavcv, "d", *keys)


def test_conversion_losses_are_counted(uavcv):
    triangle = {"bbox": [0, 0, 9, 9.5], "segmentation": [[0, 0, 9, 0, 9, 9.5]], "age": 3}
    rows = [{"bbox": [1, 2, 3, 4], "iscrowd": 1}, {"bbox": [90, 6, 20, 8], "score": 0.5}, triangle]
    save_image("d/a.jpg")
    save_image("d/b.jpg")
    save_coco("d/labels.json", {"a.jpg": rows, "b.jpg": []})
    expected = {
        "--to yolo -o yolo/": {"ignore": 1, "scores": 1, "attributes": 1, "overhang": 1},
        "--to voc -o voc/": {"outlines": 1},
        "--to visdrone -o visdrone/": {"outlines": 1, "attributes": 1, "fractions": 1},
        "-o all.gpkg": {"negatives": 1},
    }
    for options, losses in expected.items():
        result = uavcv(f"convert d --json {options}")
        assert result.json["losses"] == losses
        assert result.stderr.count(", 1 ") == len(losses)


@pytest.fixture
def mask_with_hole():
    """A 20 x 20 mask with a 10 x 10 hole in both forms of RLE, and an object in two parts."""
    mask = np.zeros((50, 100), np.uint8, "F")
    mask[10:30, 20:40], mask[15:25, 25:35] = 1, 0
    edges = np.flatnonzero(np.diff(mask.ravel("F")))
    segmentations = {
        "packed.png": {"size": [50, 100], "counts": cocomask.encode(mask)["counts"].decode()},
        "plain.png": {
            "size": [50, 100],
            "counts": np.diff(edges + 1, prepend=0, append=5000).tolist(),
        },
        "parts.png": [[20, 10, 30, 10, 30, 20, 20, 20], [50, 10, 70, 10, 70, 20, 50, 20]],
    }
    for name in segmentations:
        save_image(f"d/{name}")
    save_coco(
        "d/labels.json",
        {name: [{"segmentation": segmentation}] for name, segmentation in segmentations.items()},
    )
    return mask


@pytest.mark.parametrize("label_format", [*LOSSLESS_FORMATS, "yolo"])
def test_holes_and_parts_stay_one_instance(uavcv, mask_with_hole, label_format):
    losses = uavcv(f"convert d --to {label_format} --json -o out/").json["losses"]
    assert losses == {"yolo": {"holes": 3}, "labelme": {"holes": 2}}.get(label_format, {})
    assert [properties["area_px"] for properties in uavcv("filter out").objects] == [300] * 3
    uavcv("convert out --to coco -o back.json")
    ground_truth = COCO("back.json")
    masks = {
        ground_truth.imgs[a["image_id"]]["file_name"]: ground_truth.annToMask(a)
        for a in ground_truth.anns.values()
    }
    assert (masks["packed.png"] == mask_with_hole).all() and (
        masks["plain.png"] == mask_with_hole
    ).all()
    assert masks["parts.png"].sum() == 300


def test_masks_use_legend_colors_with_small_objects_on_top(uavcv):
    rows = [{"category_id": 2, "bbox": [30, 15, 10, 10]}, {"bbox": [20, 10, 40, 20]}]
    save_image("d/a.jpg")
    save_coco("d/labels.json", {"a.jpg": rows}, ("roof", "solar"))
    write_text("legend.csv", "name,color\nSolar,#0000FF\nroof,#FF0000\n")
    assert uavcv("convert d --to masks --legend legend.csv --json -o out/").json["losses"] == {
        "instances": 2
    }
    expected = make_scene(100, 50, [BOX], (0, 0, 0), (255, 0, 0))
    expected[15:25, 30:40] = (0, 0, 255)
    assert (np.asarray(Image.open("out/masks/a.png")) == expected).all()
    assert sorted(properties["area_px"] for properties in uavcv("filter out").objects) == [100, 700]


def test_class_ids_and_names_are_preserved(uavcv):
    save_random_dataset(0, polygons=False)
    uavcv("convert d --split train -o out.json")
    assert {key: category["name"] for key, category in COCO("out.json").cats.items()} == dict(
        zip((0, 1, 13, 14, 95, 96), NAMES, strict=True)
    )


def test_unnamed_yolo_classes_keep_ids(uavcv):
    save_image("d/images/a.jpg")
    write_text("d/labels/a.txt", "10 .5 .5 .2 .2\n2 .5 .5 .2 .2")
    uavcv("convert d -o out/")
    assert [line.split()[0] for line in Path("out/labels/a.txt").read_text().splitlines()] == [
        "10",
        "2",
    ]


def test_voc_does_not_drift_in_ten_round_trips(uavcv):
    boxes = [[0, 1, 353.66, 30], [1, 1, 997, 333]]
    save_photo("0/a.jpg", make_scene(997, 333, []))
    save_voc("0/a.xml", boxes, filename="wrong.tiff")
    for step in range(20):
        label_format = "voc" if step % 2 else ("yolo", "coco")[step // 2 % 2]
        uavcv(f"convert {step} --to {label_format} -o {step + 1}/")
    assert uavcv("filter 20").boxes == boxes


def test_ignored_region_is_not_a_class_in_any_format(uavcv):
    rows = "0,0,50,50,0,0,0,1\n60,10,20,10,1,4,1,2\n80,30,5,5,0,11,0,0\n"
    save_image("d/images/a.jpg")
    write_text("d/annotations/a.txt", rows.replace("\n", ",\r\n"))
    for label_format in (*LOSSLESS_FORMATS, "voc"):
        uavcv(f"convert d --to {label_format} -o {label_format}/")
        assert len(read_classes(uavcv, label_format)) == 10
        uavcv(f"convert {label_format} --to visdrone -o back-{label_format}/")
        assert sorted(Path(f"back-{label_format}/annotations/a.txt").read_text().split()) == sorted(
            rows.split()
        )
    assert uavcv("convert d --to yolo --json -o yolo/").json["losses"] == {
        "ignore": 1,
        "regions": 1,
        "attributes": 1,
    }
    assert Path("yolo/labels/a.txt").read_text() == "3 0.7 0.3 0.2 0.2\n"


@pytest.mark.parametrize("label_format", FORMATS)
def test_duplicate_image_names_stay_distinct_and_rerun_is_idempotent(uavcv, label_format):
    names = ("a/DJI_0001.JPG", "b/DJI_0001.JPG", "a/DJI_0001.png")
    for name in names:
        save_image(f"d/{name}")
    save_coco("d/labels.json", {name: [{"bbox": [n, 0, 9, 9]}] for n, name in enumerate(names)})
    uavcv(f"convert d --to {label_format} --link -o out/")
    mtimes = {path: path.stat().st_mtime_ns for path in Path("out").rglob("[!.]*.*")}
    before = read_tree("out")
    uavcv(f"convert d --to {label_format} --link -o out/")
    assert read_tree("out") == before
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}
    for properties in (result := uavcv("filter out")).objects:
        assert Path(properties["image"]).samefile(f"d/{names[int(properties['box'][0])]}")
    assert len(result.objects) == 3


def test_images_are_linked_or_copied_with_sidecars(uavcv):
    save_raster("far/a.png", make_scene(100, 50, [BOX]), "PNG")
    save_voc("d/a.xml", [BOX])
    Path("far/a.png.aux.xml").rename("d/a.png.aux.xml")
    Path("d/a.png").symlink_to("../far/a.png")
    uavcv("convert d --to yolo --link -o linked/")
    uavcv("convert d --to yolo --copy -o copied/")
    linked, copied = Path("linked/images/a.png"), Path("copied/images/a.png")
    assert linked.samefile("far/a.png") and not linked.is_symlink()
    assert copied.read_bytes() == linked.read_bytes() and not copied.samefile(linked)
    assert (
        uavcv("filter copied").features[0]["geometry"] == uavcv("filter d").features[0]["geometry"]
    )


def test_xml_entities_and_yaml_tags_are_not_evaluated(uavcv):
    write_text("secret.txt", "private")
    save_image("d/a.jpg")
    body = "<annotation><object><name>&e;</name></object></annotation>"
    for entity in ('SYSTEM "secret.txt"', '"ha"'):
        for encoding in ("utf-8", "utf-16"):
            Path("d/a.xml").write_text(f"<!DOCTYPE a [<!ENTITY e {entity}>]>{body}", encoding)
            assert uavcv("convert d/a.xml --to coco -o out/", status=1).has_message(
                "a.xml", "entities"
            )
    save_yolo(Path("y"), {"train": 1})
    write_text(
        "y/data.yaml",
        "train: images/train\nnames: [tree]\nx: !!python/object/apply:os.mkdir [made]",
    )
    uavcv("convert y --to coco -o out/")
    assert not Path("made").exists()


def test_invalid_file_is_reported_and_others_are_converted(uavcv):
    save_yolo(Path("d"), {"train": 600, "val": 1}, image_size=70)  # Enough for multiprocessing.
    write_text("d/labels/train/99.txt", "0 .5 .5 .2 .2\n\n0 .5 oops .2 .2")
    for jobs in (1, 3):
        result = uavcv(f"convert d --to voc -j {jobs} -o {jobs}/", status=1)
        assert result.has_message("99.txt: line 3", "correct it")
    assert len(list(Path("3/train/annotations").iterdir())) == 599
    assert not Path("3/.uavcv.json").exists()
    assert read_tree("1/train") == read_tree("3/train")


def test_labels_convert_without_images(uavcv):
    save_coco("labels.json", {"a.jpg": [{"bbox": [20, 10, 40, 20]}]})
    assert uavcv("convert labels.json --to voc -o out/").has_message("1 images are missing")
    assert uavcv("filter out").boxes == [BOX]


def test_gis_labels_round_trip_through_pixels(uavcv):
    save_raster("d/ortho.tif", make_scene(100, 50, []))
    shell, hole = (
        [[1, -1], [7, -1], [7, -4], [1, -4], [1, -1]],
        [[2, -2], [3, -2], [3, -3], [2, -3], [2, -2]],
    )
    document = json.loads(make_feature_collection([], crs={"properties": {"name": "EPSG:32617"}}))
    document["features"][0]["geometry"]["coordinates"] = (
        np.array([shell, hole]) + np.array([404000, 3285000])
    ).tolist()
    document["features"][0]["properties"] = {"Art": "pond", "depth": 2}
    write_text("d/drawn.geojson", json.dumps(document))
    assert "--label-field" in uavcv("convert d -o unnamed/").stderr
    uavcv("convert d --label-field Art --to coco -o out/")
    (properties,) = uavcv("filter out").objects
    assert (properties["label"], properties["box"], properties["area_px"], properties["depth"]) == (
        "pond",
        [10, 10, 70, 40],
        1700,
        2,
    )
    for name in ("back.gpkg", "back.geojson", "back.kml"):
        uavcv(f"convert out -o {name}")
        assert pyogrio.read_info(name)["features"] == 1
        assert uavcv(f"filter {name}").objects[0]["area_m2"] == pytest.approx(17, rel=0.005)


def test_edited_geometry_overrides_box(uavcv):
    save_raster("d/a.tif", make_scene(100, 50, []))
    save_voc("d/a.xml", [BOX, [5, 5, 15, 15]])
    uavcv("convert d --to geojson -o out/")
    document = json.loads(Path("out/objects.geojson").read_text())
    document["features"][0]["geometry"] = document["features"].pop()["geometry"]
    write_text("out/objects.geojson", json.dumps(document))
    uavcv("convert out --to voc -o back/")
    assert np.allclose(uavcv("filter back").boxes, [[5, 5, 15, 15]], atol=0.02)


REAL_DATASET_FORMATS = {
    "aerial-cars-yolo": (*LOSSLESS_FORMATS, "voc", "yolo"),
    "neon-treetops-yolo": (*LOSSLESS_FORMATS, "voc", "yolo"),
    "neon-trees-voc": (*LOSSLESS_FORMATS, "yolo", "visdrone", "voc"),
    "tyrol-roofs-yoloseg": (*LOSSLESS_FORMATS, "yolo"),
    "visdrone-format-sample": (*LOSSLESS_FORMATS, "voc", "visdrone"),
    "ucmerced-classes": (*LOSSLESS_FORMATS, "voc", "yolo", "folders"),
}


@pytest.mark.parametrize("name", REAL_DATASET_FORMATS)
def test_real_datasets_convert_losslessly(uavcv, shared_directory, name):
    source = original = shared_directory / "data" / name
    for label_format in REAL_DATASET_FORMATS[name]:
        assert (
            uavcv(f"convert {source} --to {label_format} --json -o {label_format}/").json["losses"]
            == {}
        )
        source = label_format
    keys = ("ignore", "truncation", "occlusion") if "visdrone" in name else ()
    assert read_contents(uavcv, source, *keys) == read_contents(uavcv, original, *keys)
    assert read_classes(uavcv, source) == read_classes(uavcv, original)


def test_real_masks_round_trip_exactly(uavcv, shared_directory):
    source = original = shared_directory / "data/dubai-landcover-masks/Tile 2"
    for label_format in ("coco", "yolo", "labelme", "geojson", "masks"):
        uavcv(f"convert '{source}' --to {label_format} -o {label_format}/")
        source = label_format
    assert (
        Path("masks/legend.csv").read_text().split()
        == (original / "../legend.csv").read_text().split()
    )
    masks = list(original.glob("masks/*.png"))
    assert len(masks) == 9
    for path in masks:
        before, after = (
            np.asarray(Image.open(p).convert("RGB")) for p in (path, f"masks/masks/{path.name}")
        )
        assert (np.where((before == 155).all(axis=2, keepdims=True), 0, before) == after).all()


def test_ultralytics_loads_yolo_output(uavcv, environment, mask_with_hole):
    Path("d").rename("holed")
    save_random_dataset(1, polygons=False)
    uavcv("convert d --to yolo -o boxes/")
    uavcv("convert holed --to yolo -o outlines/")
    script = """
from uavcv.nn import backend
from ultralytics.data import YOLODataset, utils
utils.check_font = lambda *arguments: None
for name, task in (("boxes", "detect"), ("outlines", "segment")):
    data = utils.check_det_dataset(f"{name}/data.yaml", autodownload=False)
    loaded = YOLODataset(data["val"] or data["train"], data=data, task=task, augment=False)
    print("result", data["nc"], len(loaded), sum(len(loaded[n]["cls"]) for n in range(len(loaded))))
"""
    variables = environment | {"YOLO_CONFIG_DIR": os.fspath(Path.cwd())}
    out = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    count = len(uavcv("filter d --split val").objects)
    assert [line for line in out.splitlines() if line.startswith("result")] == [
        f"result 6 4 {count}",
        "result 1 3 3",
    ]
