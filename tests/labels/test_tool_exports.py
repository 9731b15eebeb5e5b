"""Datasets in the export layouts of labeling tools."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.scenes import (
    make_scene,
    save_coco,
    save_photo,
    save_raster,
    save_voc,
    write_text,
)

BOX = [20, 10, 60, 30]


def save_image(path):
    return save_photo(path, make_scene(100, 50, [BOX]))


def summarize_objects(result):
    return [
        (o["label"], np.round(o["box"], 2).tolist(), round(o["area_px"])) for o in result.objects
    ]


def test_cvat_for_images_reads_all_shape_types(uavcv):
    save_image("d/images/Train/a.jpg")
    save_image("d/images/Validation/a.jpg")
    shapes = """<box label="car" occluded="1" xtl="20" ytl="10" xbr="60" ybr="30">
        <attribute name="parked">true</attribute></box>
      <box label="car" xtl="30" ytl="20" xbr="50" ybr="30" rotation="90.0"/>
      <polygon label="roof" points="0,0;10,0;10,10"/>
      <mask label="roof" rle="1, 2, 2, 1" left="70" top="40" width="3" height="2"/>
      <polyline label="road" points="0,0;9,9"/>"""
    labels = "".join(
        f"<label><name>{name}</name><color>#0000f{n}</color></label>"
        for n, name in enumerate(("roof", "car"))
    )
    text = f"""<annotations><meta><project><labels>{labels}</labels></project></meta>
      <image id="0" name="a.jpg" subset="Train" width="100" height="50">{shapes}</image>
      <image id="1" name="a.jpg" subset="Validation" width="100" height="50"/></annotations>"""
    write_text("d/annotations.xml", text)
    result = uavcv("filter d")
    assert summarize_objects(result) == [
        ("car", BOX, 800),
        ("car", [35, 15, 45, 35], 200),
        ("roof", [0, 0, 10, 10], 50),
        ("roof", [71, 40, 73, 42], 3),
    ]
    assert (result.objects[0]["occluded"], result.objects[0]["parked"]) == (1, True)
    assert [(c["image"], c["split"], c["classes"]) for c in result.metadata_records] == [
        (f"d/images/{directory}/a.jpg", split, ["roof", "car"])
        for directory, split in (("Train", "train"), ("Validation", "val"))
    ]
    assert result.has_message("1 labels of type polyline", "not read")
    write_text("d/annotations.xml", text.replace("10,0;", "10,x;"))
    assert "annotations.xml: line 5" in uavcv("filter d", status=1).stderr


def test_cvat_yolo_export_is_read(uavcv):
    save_image("d/obj_train_data/a.jpg")
    write_text("d/obj_train_data/a.txt", "1 0.4 0.4 0.4 0.4\n")
    write_text("d/obj.names", "car\nbus\n")
    write_text("d/train.txt", "data/obj_train_data/a.jpg\n")
    write_text("d/obj.data", "classes = 2\ntrain = data/train.txt\n")
    assert summarize_objects(uavcv("filter d --split train")) == [("bus", BOX, 800)]


def test_label_studio_json_reads_regions(uavcv):
    def build_region(region_type, **value):
        return {
            "original_width": 100,
            "original_height": 50,
            "type": region_type,
            "value": {region_type: ["car"], **value},
        }

    results = [
        build_region("rectanglelabels", x=20, y=20, width=40, height=40, rotation=0),
        build_region("rectanglelabels", x=50, y=20, width=20, height=20, rotation=90),
        build_region("polygonlabels", points=[[0, 0], [10, 0], [10, 20]]),
    ]
    tasks = [
        {
            "annotations": [{"result": results}],
            "data": {"image": "/data/upload/3/0a1b2c3d-a%20b.jpg"},
        },
        {"annotations": [{"result": []}], "data": {"image": "/data/local-files/?d=x/bare.jpg"}},
        {"annotations": [{"result": [], "was_cancelled": True}], "data": {"image": "skipped.jpg"}},
    ]
    write_text("d/project-3.json", json.dumps(tasks))
    save_image("d/a b.jpg")
    save_image("d/bare.jpg")
    result = uavcv("filter d")
    assert summarize_objects(result) == [
        ("car", BOX, 800),
        ("car", [40, 10, 50, 30], 200),
        ("car", [0, 0, 10, 10], 50),
    ]
    assert [c["image"] for c in result.metadata_records] == ["d/a b.jpg", "d/bare.jpg"]
    assert result.has_message("skipped.jpg")


def test_label_studio_yolo_is_not_detected_as_coco(uavcv):
    save_image("d/images/a.jpg")
    write_text("d/labels/a.txt", "0 0.4 0.4 0.4 0.4\n")
    write_text("d/classes.txt", "car\n")
    write_text("d/notes.json", json.dumps({"categories": [{"id": 0, "name": "car"}], "info": {}}))
    assert summarize_objects(uavcv("filter d")) == [("car", BOX, 800)]


def test_labelme_reads_all_shape_types(uavcv):
    Image.new("1", (3, 2), 1).save(mask := io.BytesIO(), "PNG")
    shapes = [
        {
            "label": "car",
            "points": [[60, 30], [20, 10]],
            "shape_type": "rectangle",
            "flags": {"difficult": True},
        },
        {"label": "roof", "points": [[0, 0], [10, 0], [10, 10]], "group_id": 1},
        {"label": "tree", "points": [[50, 25], [53, 29]], "shape_type": "circle"},
        {
            "label": "roof",
            "points": [[20, 0], [30, 0], [30, 10]],
            "group_id": 1,
            "shape_type": "polygon",
        },
        {
            "label": "pond",
            "points": [[70, 40], [72, 41]],
            "shape_type": "mask",
            "mask": base64.b64encode(mask.getvalue()).decode(),
        },
        {"label": "top", "points": [[1, 1]], "shape_type": "point"},
    ]
    text = json.dumps({"shapes": shapes, "imagePath": "..\\images\\a.JPG", "imageData": None})
    write_text("d/json/a.json", "\ufeff" + text)
    save_image("d/images/a.JPG")
    save_image("d/images/bare.JPG")
    result = uavcv("filter d")
    assert summarize_objects(result) == [
        ("car", BOX, 800),
        ("roof", [0, 0, 30, 10], 100),
        ("tree", [45, 20, 55, 30], 78),
        ("pond", [70, 40, 73, 42], 6),
        ("top", [1, 1, 1, 1], 0),
    ]
    assert result.objects[0]["ignore"] and len(result.metadata_records) == 2
    write_text("d/json/bare.json", text[:5])
    assert "bare.json" in uavcv("filter d", status=1).stderr


@pytest.mark.parametrize(
    "legend_text",
    [
        "name,color\ncar,#F02828\n",
        "\ufeffSite 7\r\n\r\nColour;Class\r\nf02828;car\r\n;\r\n",
        'name,color\nbackground,#000000\ncar,"240, 40, 40"',
        "name,color\ncar,240,40,40",
        "name\tr\tg\tb\ncar\t240\t40\t40",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:240,40,40::\n",
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_masks_are_read_with_any_legend_layout(uavcv, legend_text, mode):
    save_image("d/Tile 1/images/a.jpg")
    write_text("d/legend.csv", legend_text)
    Path("d/Tile 1/masks").mkdir()
    Image.fromarray(make_scene(100, 50, [BOX])).quantize(2).convert(mode).save(
        "d/Tile 1/masks/a.png"
    )
    assert summarize_objects(uavcv("filter d")) == [("car", BOX, 800)]


def test_roboflow_index_masks_are_read(uavcv):
    save_image("d/train/a.rf.1.jpg")
    write_text("d/train/_classes.csv", "Pixel Value, Class\n0, background\n1, car")
    save_photo("d/train/a.rf.1_mask.png", make_scene(100, 50, [BOX], (0,), 1)[..., 0])
    result = uavcv("filter d")
    assert (summarize_objects(result), len(result.metadata_records)) == ([("car", BOX, 800)], 1)


def test_mask_errors_name_the_cause(uavcv):
    save_image("d/images/a.jpg")
    save_photo("d/masks/a.png", make_scene(50, 50, []))
    assert uavcv("filter d", status=1).has_message("legend.csv")
    write_text("key.csv", "name,color\ncar,#F02828\nbus,reddish")
    assert uavcv("filter d --legend key.csv", status=1).has_message("key.csv: line 3", "reddish")
    write_text("key.csv", "name,color\ncar,#F02828")
    assert uavcv("filter d --legend key.csv", status=1).has_message("a.png", "50 x 50", "100 x 50")
    save_photo("d/masks/a.png", make_scene(100, 50, []))
    assert uavcv("filter d --legend key.csv", status=1).has_message("none of its colors")


def test_class_directories_give_image_level_labels(uavcv):
    for name in ("train/oak/a.jpg", "train/ash/site/b.png", "val/oak/a.jpg"):
        save_image(f"d/{name}")
    write_text("d/train/oak/.DS_Store", "x")
    assert summarize_objects(uavcv("filter d --split train")) == [
        (name, [0, 0, 100, 50], 5000) for name in ("ash", "oak")
    ]


def test_image_without_label_file_is_negative(uavcv):
    save_image("d/a.jpg")
    save_image("d/bare.jpg")
    save_image("d/plots/chart.png")
    save_voc("d/a.xml", [BOX])
    assert [c["image"] for c in uavcv("filter d").metadata_records] == ["d/a.jpg", "d/bare.jpg"]


@pytest.mark.parametrize(
    ("name", "text", "location"),
    [
        ("annotations/a.txt", "1,1,5,5,1,4,0,0\n1,1,5,5,1,40,0,0", "a.txt: line 2"),
        ("annotations/a.txt", "1,1,5,5,1,4,0,0\n\n1,1,5", "a.txt: line 3"),
        (
            "a.xml",
            "<annotation>\n<size/>\n<object><name>x</name></object></annotation>",
            "a.xml: line 3",
        ),
        ("a.json", '{"shapes": [{"label": "x", "points": [[1, 2], [3, 4]]}]}', "a.json: shape 1"),
    ],
)
def test_invalid_row_error_names_location(uavcv, name, text, location):
    save_image("d/images/a.jpg")
    write_text(f"d/{name}", text)
    assert uavcv("convert d --to coco -o out/", status=1).has_message(location)


@pytest.mark.parametrize(
    "row",
    [
        {"bbox": [1, 2, 3]},
        {"bbox": [1, 2, float("nan"), 4]},
        {"bbox": [9, 9, -2, 4]},
        {"bbox": BOX, "category_id": 7},
        {"segmentation": {"size": [50, 100], "counts": [1, 2]}},
    ],
)
def test_invalid_coco_annotation_error_names_id(uavcv, row):
    save_coco("a.json", {"a.jpg": [{"bbox": BOX}, row]})
    assert uavcv("convert a.json --to voc -o out/", status=1).has_message("a.json: annotation 2")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_match_pixels_in_every_exif_orientation(uavcv, orientation, suffix):
    (exif := Image.Exif())[0x0112] = orientation
    Path("d").mkdir()
    Image.fromarray(make_scene(100, 50, [BOX])).save(path := f"d/a.{suffix}", exif=exif)
    transposed = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    rows, columns = np.nonzero(transposed[..., 0] > 150)
    x, y, width, height = (
        int(columns.min()),
        int(rows.min()),
        int(np.ptp(columns)) + 1,
        int(np.ptp(rows)) + 1,
    )
    save_coco(
        "d/labels.json",
        {f"a.{suffix}": [{"bbox": [x, y, width, height]}]},
        size=transposed.shape[1::-1],
    )
    if orientation > 4:  # Labels that give the stored size were drawn on the stored pixels.
        save_coco("stored.json", {path: [{"bbox": [20, 10, 40, 20]}]})
        assert uavcv("filter stored.json").boxes == [[x, y, x + width, y + height]]
    uavcv("convert d --to yolo -o yolo/")
    uavcv("tile yolo --size 48 --min-visible 0 -o tiles/")
    objects = uavcv("filter tiles").objects
    for record in objects:
        (x0, y0, x1, y1), is_red = (
            map(round, record["box"]),
            np.asarray(Image.open(record["image"]))[..., 0] > 150,
        )
        assert is_red[y0:y1, x0:x1].all() and is_red.sum() == (x1 - x0) * (y1 - y0)
    assert len(objects) > 1


def test_vrt_opens_from_output_directory(uavcv):
    save_raster("parts/a.tif", make_scene(100, 50, [BOX]))
    save_voc("d/a.xml", [BOX])
    name = '<SourceFilename relativeToVRT="1">../parts/a.tif</SourceFilename>'
    source = f"<SimpleSource>{name}</SimpleSource>"
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    write_text("d/a.vrt", f'<VRTDataset rasterXSize="100" rasterYSize="50">{band}</VRTDataset>')
    uavcv("convert d --to voc -o deep/out/")
    assert uavcv("stats deep/out --json").json["channels"]["mean"][0] == pytest.approx(
        (60 + 180 * 0.16) / 255, abs=1e-5
    )


def test_cvat_mask_voc_and_coco_exports_are_read(uavcv):
    write_text("d/labelmap.txt", "# label:color_rgb:parts:actions\nbus:0,0,9::\ncar:240,40,40::\n")
    save_image("d/JPEGImages/a.jpg")
    save_image("d/SegmentationClass/a.png")
    save_image("d/SegmentationObject/a.png")
    assert summarize_objects(uavcv("filter d")) == [("car", BOX, 800)]
    save_voc("d/Annotations/a.xml", [BOX], "car")
    assert uavcv("filter d").metadata_records[0]["classes"] == ["bus", "car"]
    save_coco("c.json", {"a.jpg": [{"bbox": [30, 20, 20, 10], "attributes": {"rotation": 90.0}}]})
    assert uavcv("filter c.json").boxes == [[35, 15, 45, 35]]


def test_csv_images_without_rows_are_negatives(uavcv):
    save_image("d/train/a.jpg")
    save_image("d/train/bare.jpg")
    write_text(
        "d/train/_annotations.csv", "filename,class,xmin,ymin,xmax,ymax\na.jpg,car,20,10,60,30"
    )
    assert uavcv("convert d --to yolo --json -o out/").json["splits"] == {"train": 2}


@pytest.mark.parametrize(
    "row",
    [
        "20.0,10.0,40.0,20.0,1.0,4.0,0.0,0.0",
        "2e1\t1e1\t4e1\t2e1\t1\t4\t0\t0\r",
        '"20","10","40","20","1","4","0","0"',
    ],
)
def test_visdrone_accepts_number_format_variants(uavcv, row):
    save_image("d/images/a.jpg")
    write_text("d/annotations/a.txt", row)
    assert summarize_objects(uavcv("filter d")) == [("car", BOX, 800)]


def test_incomplete_gis_features_are_reported_and_skipped(uavcv):
    save_raster("a.tif", make_scene(100, 50, []))
    save_voc("a.xml", [BOX] * 3)
    features = [f | {"properties": {"class": 2.0}} for f in uavcv("filter a.xml").features[:3]]
    features[1]["geometry"], features[2]["properties"]["class"] = None, ""
    write_text("a.geojson", json.dumps({"type": "FeatureCollection", "features": features}))
    result = uavcv("convert a.geojson --json -o out/")
    assert result.json["classes"] == ["2", "object"]
    assert "number 2" in result.stderr and "1 objects have no class" in result.stderr


@pytest.mark.parametrize(
    ("values", "key", "expected"),
    [
        ("0 1 2", "track_id", [1, 2, 3]),
        ("1 7", "track_id", [1, 7]),
        ("0", "track_id", [1]),
        ("1 0.5", "score", [1, 0.5]),
    ],
)
def test_yolo_sixth_column_is_track_id_or_score(uavcv, values, key, expected):
    save_image("d/images/a.jpg")
    write_text("d/labels/a.txt", "".join(f"0 .4 .4 .4 .4 {value}\n" for value in values.split()))
    objects = uavcv("filter d").objects
    assert [o[key] for o in objects] == expected
    assert not any({"track_id", "score"} <= o.keys() for o in objects)


@pytest.mark.parametrize(
    ("coordinates", "track_ids"),
    [
        (".4 .4 .4 .4", [1]),
        (".4 .4 .4 .4", [1, None, 12]),
        (".2 .2 .6 .2 .6 .6 .2 .6", [1, 2]),
        (".2 .2 .6 .2 .6 .6", [1] * 10),
    ],
)
def test_yolo_row_ends_in_score_and_track_id(uavcv, coordinates, track_ids):
    save_image("d/images/a.jpg")
    rows = (f"0 {coordinates} 0.75 {track_id or ''}\n" for track_id in track_ids)
    write_text("d/labels/a.txt", "".join(rows))
    objects = [(o["box"], o["score"], o.get("track_id")) for o in uavcv("filter d").objects]
    assert objects == [(BOX, 0.75, track_id) for track_id in track_ids]


def test_yolo_vertex_on_bottom_edge_is_not_a_track_id(uavcv):
    save_image("d/images/a.jpg")
    write_text("d/labels/a.txt", "0 .2 .2 .6 .2 .6 1\n0 .2 .2 .6 .2 .6 .6\n")
    assert all("outline" in o and "track_id" not in o for o in uavcv("filter d").objects)


@pytest.mark.parametrize("stem", ["3f9a1c07-plot_1", "0a1b2c3d__plot%20%281%29"])
def test_label_studio_file_names_pair_with_original_images(uavcv, stem):
    save_image("originals/plot (1).jpg")
    write_text(f"yolo/labels/{stem}.txt", "0 .4 .4 .4 .4")
    save_voc(f"voc/Annotations/{stem}.xml", [BOX])
    for export in ("yolo", "voc"):
        (record,) = uavcv(f"filter {export} --images originals").objects
        assert (record["image"], record["box"]) == ("originals/plot (1).jpg", BOX)


def test_two_uploads_of_one_name_are_rejected(uavcv):
    save_image("originals/a.jpg")
    for prefix in ("3f9a1c07", "b27e55d0"):
        write_text(f"d/labels/{prefix}-a.txt", "0 .4 .4 .4 .4")
    assert uavcv("filter d --images originals", status=1).has_message("a.jpg", "b27e55d0")


@pytest.mark.parametrize("keys", [("image", "annotations"), ("imagefilename", "annotation")])
def test_createml_boxes_have_centers(uavcv, keys):
    box = {"label": "car", "coordinates": {"x": 40, "y": 20, "width": 40, "height": 20}}
    items = [dict(zip(keys, item, strict=True)) for item in (("a.jpg", []), ("b.jpg", [box]))]
    write_text("d/valid/_annotations.createml.json", json.dumps(items))
    for name in "ab":
        save_image(f"d/valid/{name}.jpg")
    result = uavcv("filter d --split val")
    assert (summarize_objects(result), len(result.metadata_records)) == ([("car", BOX, 800)], 2)


def test_confidence_property_is_a_score_unless_it_is_a_rating(uavcv):
    records = [
        {"type": "Feature", "properties": {"image": "a.jpg", "label": "car", "box": BOX} | extra}
        for extra in ({"Confidence": 0.2}, {"conf": 0.9}, {"confidence": "low"})
    ]
    objects = uavcv("filter --min-score 0.5", "\n".join(map(json.dumps, records))).objects
    assert [o.get("score") for o in objects] == [0.9, None]


def test_voc_object_without_name_needs_a_single_class(uavcv):
    for name in "abc":
        save_image(f"d/{name}.jpg")
    save_voc("d/a.xml", [BOX], "tree")
    save_voc("d/b.xml", [BOX], "")
    result = uavcv("filter d")
    assert [o["label"] for o in result.objects] == ["tree", "tree"]
    assert result.has_message("b.xml", "'tree'")
    save_voc("d/c.xml", [BOX], "shrub")
    assert uavcv("filter d", status=1).has_message("b.xml", "no <name>")


def test_class_names_are_unicode_normalized(uavcv):
    for name, label in (("a", "ch\xeane vert"), ("b", "che\u0302ne\xa0vert")):
        save_image(f"d/{name}.jpg")
        save_voc(f"d/{name}.xml", [BOX], label)
    assert uavcv("stats d --json --no-pixels").json["classes"] == {"ch\xeane vert": 2}


def test_cvat_labelme_export_and_label_map_without_colors_are_read(uavcv):
    def format_object(name, points, fields=""):
        ring = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in points)
        return f"<object><name>{name}</name>{fields}<polygon>{ring}<username/></polygon></object>"

    corners = [(20, 10), (60, 10), (60, 30), (20, 30)]
    objects = (
        format_object("car", corners, "<type>bounding_box</type>"),
        format_object("van", corners[:3]),
        format_object("van", corners, "<deleted>1</deleted>"),
    )
    save_image("d/a.jpg")
    write_text("d/a.xml", f"<annotation>{''.join(objects)}</annotation>")
    write_text("d/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:::\nvan:::\ncar:::\n")
    assert summarize_objects(uavcv("filter d")) == [("car", BOX, 800), ("van", BOX, 400)]
    assert uavcv("convert d -o out.json --json").json["classes"] == ["van", "car"]


def test_dota_row_with_column_after_difficulty_is_rejected(uavcv):
    save_image("d/images/a.jpg")
    write_text("d/labelTxt/a.txt", "20 10 60 10 60 30 20 30 car 0 checked\n")
    assert uavcv("filter d", status=1).has_message("line 1", "'checked'")
