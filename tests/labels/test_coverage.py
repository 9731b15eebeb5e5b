"""Missing, duplicate, resized or unrecognized labels never yield an incorrect dataset."""

import json
import random
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.scenes import make_scene, save_coco, save_photo, save_voc, write_text
from uavcv.core.errors import UavcvError
from uavcv.datasets.load import load_dataset
from uavcv.labels.read import LabelReader

pytestmark = pytest.mark.filterwarnings("ignore::uavcv.core.errors.UavcvWarning")
BOX = [20, 10, 60, 30]
YOLO_ROW = "0 0.4 0.4 0.4 0.4\n"
CSV_HEADER = "image_path,xmin,ymin,xmax,ymax,label\n"
FORMATS = ("yolo", "voc", "visdrone", "labelme", "coco", "csv", "masks")
LINE_SHAPE = {"label": "tree", "shape_type": "line", "points": [[5, 5], [9, 9]]}
RECTANGLE = {"label": "tree", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}


def save_image(path, width=100, height=50):
    """Images at different paths have different content."""
    save_photo(path, make_scene(width, height, []))
    with Path(path).open("ab") as file:
        file.write(str(path).encode())


def save_labels(directory, label_format, stems):
    """Label `directory`/images/STEM.png with BOX."""
    for stem in stems:
        match label_format:
            case "yolo":
                write_text(f"{directory}/labels/{stem}.txt", YOLO_ROW)
            case "visdrone":
                write_text(f"{directory}/annotations/{stem}.txt", "20,10,40,20,1,4,0,0\n")
            case "voc":
                save_voc(f"{directory}/xmls/{stem}.xml", [BOX])
            case "labelme":
                write_text(f"{directory}/json/{stem}.json", json.dumps({"shapes": [RECTANGLE]}))
            case "masks":
                save_photo(f"{directory}/masks/{stem}.png", make_scene(100, 50, [BOX], (0, 0, 0)))
                write_text("d/legend.csv", "name,color\ntree,#F02828\n")
    if label_format == "coco":
        annotations = {f"images/{stem}.png": [{"bbox": [20, 10, 40, 20]}] for stem in stems}
        save_coco(f"{directory}/labels.json", annotations)
    if label_format == "csv":
        rows = "".join(f"images/{stem}.png,20,10,60,30,tree\n" for stem in stems)
        write_text(f"{directory}/boxes.csv", CSV_HEADER + rows)


def save_dataset(directory, label_format, stems="ab"):
    for stem in stems:
        save_image(f"{directory}/images/{stem}.png")
    save_labels(directory, label_format, stems)


def load_boxes(path="d", **options):
    """Return the sorted image names with their boxes, as the dataset commands load them."""
    samples = load_dataset(LabelReader(read_georef=False, **options), Path(path)).samples
    assert not [sample.error for sample in samples if sample.error]
    return sorted((Path(sample.image).stem, sample.objects.boxes.tolist()) for sample in samples)


@pytest.mark.parametrize("label_format", FORMATS)
@pytest.mark.parametrize(("labeled", "unlabeled"), [("train", "valid"), ("north", "south")])
def test_directory_with_missing_labels_is_an_error(label_format, labeled, unlabeled):
    save_dataset(f"d/{labeled}", label_format)
    save_image(f"d/{unlabeled}/images/c.png")
    with pytest.raises(UavcvError, match=f"d/{unlabeled}/images"):
        load_boxes()
    if labeled == "train":
        assert load_boxes(split="train") == [("a", [BOX]), ("b", [BOX])]


@pytest.mark.parametrize("label_format", FORMATS)
def test_unlabeled_test_split_and_plots_are_excluded(label_format):
    save_dataset("d/train", label_format)
    save_image("d/test/images/c.png")
    save_image("d/runs/val/batch.png")
    assert load_boxes() == [("a", [BOX]), ("b", [BOX])]


@pytest.mark.parametrize("label_format", ["yolo", "voc", "labelme", "csv", "visdrone"])
def test_renamed_image_is_not_a_negative(label_format):
    save_dataset("d", label_format)
    Path("d/images/b.png").rename("d/images/b_final.png")
    with pytest.raises(UavcvError, match="b_final"):
        load_boxes()


def test_partially_labeled_directory_has_no_negatives():
    save_dataset("d", "voc")
    Path("d/images/b.png").unlink()
    for index in range(10):
        save_image(f"d/images/{index}.png")
    assert load_boxes() == [("a", [BOX]), ("b", [BOX])]


def test_listed_split_without_labels_fails_before_writing(uavcv):
    for split in ("train", "val"):
        save_dataset(f"d/{split}", "yolo")
    write_text("d/data.yaml", "train: [train/images, backgrounds]\nval: val/images\nnames: [tree]")
    save_image("d/backgrounds/c.png")
    assert load_boxes(split="train")[-1] == ("c", [])
    shutil.rmtree("d/val/labels")
    for command in ("convert", "clean"):
        assert uavcv(f"{command} d -o out/", status=1).has_message("d/val/images", "--split")
    assert not Path("out").exists()
    assert "d/val/images" in uavcv("stats d --no-pixels --strict", status=3).stderr
    assert len(uavcv("filter d", status=1).objects) == 2
    shutil.rmtree("d/val")
    with pytest.raises(UavcvError, match="does not exist"):
        load_boxes()


def test_coco_file_without_annotations_is_not_a_file_of_negatives(uavcv):
    for split in ("train", "val"):
        save_dataset(f"d/{split}", "coco")
    document = json.loads(Path("d/val/labels.json").read_text())
    write_text("d/val/labels.json", json.dumps(document | {"annotations": []}))
    assert "val has no objects" in uavcv("stats d --no-pixels --strict", status=3).stderr
    del document["annotations"]
    write_text("d/val/labels.json", json.dumps(document))
    with pytest.raises(UavcvError, match="'annotations'"):
        load_boxes()


def test_labels_option_does_not_make_unlisted_images_negatives(uavcv):
    save_dataset("d", "coco")
    save_image("d/images/c.png")
    result = uavcv("tile d/images --labels d/labels.json --size 64 -o out/", status=1)
    assert "no labels for d/images/c.png" in result.stderr


@pytest.mark.parametrize("first", FORMATS)
def test_two_formats_are_read_once_or_rejected(first):
    for second in (name for name in FORMATS if name != first):
        shutil.rmtree("d", ignore_errors=True)
        save_dataset("d", first)
        save_labels("d", second, "ab")
        assert load_boxes() == [("a", [BOX]), ("b", [BOX])], second
        shutil.rmtree("d")
        save_dataset("d/north", first)
        save_dataset("d/south", second, "c")
        with pytest.raises(UavcvError, match="format="):
            load_boxes()
        assert load_boxes(format=first) == [("a", [BOX]), ("b", [BOX])], second


def test_format_with_more_objects_is_not_ignored():
    save_dataset("d", "labelme")
    save_voc("d/xmls/a.xml", [BOX, [1, 1, 9, 9]])
    with pytest.raises(UavcvError, match="labelme and voc"):
        load_boxes()


def test_image_in_two_files_of_one_format_is_read_once():
    save_dataset("d", "coco")
    shutil.copy("d/labels.json", "d/copy.json")
    assert load_boxes() == [("a", [BOX]), ("b", [BOX])]
    save_coco("d/copy.json", {"images/a.png": [{"bbox": [1, 1, 9, 9]}]})
    assert "two different sets" in LabelReader().read_dataset(Path("d")).samples[0].error


def test_nested_yolo_datasets_need_the_same_classes():
    for site in ("north", "south"):
        save_dataset(f"d/{site}", "yolo")
        write_text(f"d/{site}/data.yaml", "train: images\nnames: [oak]")
    assert LabelReader().read_dataset(Path("d")).classes == ["oak"]
    write_text("d/south/data.yaml", "train: images\nnames: [ash]")
    with pytest.raises(UavcvError, match="different classes"):
        load_boxes()


@pytest.mark.parametrize("config_name", ["data.yaml", "cows.yml"])
def test_pose_rows_give_boxes_from_any_path(config_name):
    save_image("d/train/images/a.png")
    write_text("d/train/labels/a.txt", "0 0.4 0.4 0.4 0.4 0.1 0.1 0.9 0.9")
    write_text("d/train/classes.txt", "cow")
    write_text(f"d/{config_name}", "train: train/images\nkpt_shape: [2, 2]\nnames: [cow]")
    for path in ("d", "d/train", "d/train/labels", "d/train/images", "d/train/labels/a.txt"):
        assert load_boxes(path) == [("a", [BOX])], path


def test_val_is_never_train(uavcv):
    save_dataset("d", "yolo")
    write_text("d/data.yaml", "train: images\nval: images\nnames: [tree]")
    uavcv("convert d -o out/")
    config = yaml.safe_load(Path("out/data.yaml").read_text())
    assert (config["train"], config["val"]) == ("images/train", None)
    assert load_boxes("out") == load_boxes(split="val") == [("a", [BOX]), ("b", [BOX])]


@pytest.mark.parametrize("label_format", ["coco", "csv"])
def test_labels_are_scaled_for_resize_and_rejected_for_crop(label_format):
    save_image("d/a.png", 50, 25)
    if label_format == "coco":
        save_coco("d/labels.json", {"a.png": [{"bbox": [20, 10, 40, 20]}]})
    else:
        header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        write_text("d/boxes.csv", f"{header}a.png,100,50,tree,20,10,60,30")
    assert load_boxes() == [("a", [[10, 5, 30, 15]])]
    save_image("d/a.png", 70, 50)
    assert "100 x 50" in LabelReader().read_dataset(Path("d")).samples[0].error


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/b.txt", "0 0.4 0.4 0.4 0.4\n0 0.5 0.5 0.1 0.1 17.5"),
        ("labels/b.txt", "0 40 20 40 20"),
        ("labels/b.txt", "0 0.5 0.5"),
        ("xmls/b.xml", "<annotation><object><name>x</name><robndbox/></object></annotation>"),
        ("xmls/b.xml", "<annotation><object>"),
        ("json/b.json", json.dumps({"shapes": [RECTANGLE, LINE_SHAPE]})),
        ("json/b.json", json.dumps({"shapes": [RECTANGLE, LINE_SHAPE | {"label": "top"}]})),
        ("boxes.csv", f"{CSV_HEADER}images/a.png,1,2,3,4,x\nimages/b.png,1px,2,3,4,x"),
    ],
    ids=range(8),
)
def test_clean_does_not_drop_unrecognized_labels_by_default(uavcv, name, text):
    formats = {"txt": "yolo", "xml": "voc", "json": "labelme", "csv": "csv"}
    save_dataset("d", formats[name.rpartition(".")[2]])
    write_text(f"d/{name}", text)
    result = uavcv("clean d -o out/", status=1)
    assert "drop" not in result.stderr and "unexpected" not in result.stderr
    assert not Path("out").exists()
    assert uavcv("clean d --drop-unrecognized -o out/").stdout
    assert all(boxes for _, boxes in load_boxes("out"))


def test_image_with_only_lines_is_not_a_negative():
    save_dataset("d", "labelme")
    write_text("d/json/b.json", json.dumps({"shapes": [LINE_SHAPE | {"label": "top"}]}))
    assert "'top' is a line" in LabelReader().read_dataset(Path("d")).samples[1].error


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u202f,", "'."])
def test_csv_numbers_in_any_locale(delimiter, marks):
    generator = random.Random(0)
    boxes = [[1010, 20.5, 1160, 90], [7.125, 1000, 1234567.25, 2000]]
    boxes += [sorted(generator.randrange(40000) / 8 for _ in range(4)) for _ in range(20)]
    translation = str.maketrans(",.", marks)
    rows = [
        ["a.tif", *(f'"{value:,.10g}"'.translate(translation) for value in box), "oak"]
        for box in boxes
    ]
    write_text("a.csv", "\n".join(map(delimiter.join, [CSV_HEADER.strip().split(","), *rows])))
    assert LabelReader().read_dataset(Path("a.csv")).objects.boxes.tolist() == boxes


@pytest.mark.parametrize(
    ("delimiter", "number_text"), [(",", "1,010"), (";", "1.010"), (";", "1,010")]
)
def test_ambiguous_csv_number_is_an_error(delimiter, number_text):
    write_text(
        "a.csv",
        (CSV_HEADER + "a.tif,X,20,1160,90,oak")
        .replace(",", delimiter)
        .replace("X", f'"{number_text}"'),
    )
    with pytest.raises(UavcvError, match=f"line 2.*xmin '{number_text}'"):
        LabelReader().read_dataset(Path("a.csv"))


def test_line_break_in_a_legend_does_not_change_a_class_name():
    save_dataset("d", "masks")
    write_text("d/legend.csv", 'name,color\n"dead\ntree",#F02828\n')
    with pytest.raises(UavcvError, match="line break"):
        load_boxes()
