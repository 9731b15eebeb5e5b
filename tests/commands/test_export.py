"""The `export` and `models` commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.scenes import make_terrain, save_photo, save_yolo, write_text
from uavcv.models.loading import BUNDLED_MODEL_PATH, convert_model


@pytest.mark.parametrize(("export_format", "tolerance"), [("openvino", 0.002), ("ncnn", 0.02)])
def test_exported_model_matches_onnx_detections(uavcv, export_format, tolerance):
    # NCNN's input size is fixed, so it would see a smaller image with padding.
    card = convert_model(BUNDLED_MODEL_PATH).card
    side_px = round(card.tile_px / card.scale)
    save_photo("a.png", make_terrain(side_px, side_px))
    assert uavcv(f"export {BUNDLED_MODEL_PATH} --format {export_format} -o out/").stdout == "out\n"
    expected, actual = (
        uavcv(f"detect a.png -m {model} --precision f32 --conf 0.02 -q").objects[:3]
        for model in (BUNDLED_MODEL_PATH, "out")
    )
    assert len(actual) == 3
    for key, unit in (("score", 1), ("box", 50)):
        values = [
            np.array([detection[key] for detection in detections])
            for detections in (actual, expected)
        ]
        assert values[0] == pytest.approx(values[1], abs=unit * tolerance)


def test_int8_export_reports_ap_loss(uavcv, shared_directory):
    plots = shared_directory / "data/neon-treetops-yolo"
    for split in ("train", "valid"):
        for image_path in sorted((plots / split / "images").iterdir())[::25]:
            label = plots / split / "labels" / f"{image_path.stem}.txt"
            write_text(f"d/{split}/labels/{label.name}", label.read_text())
            Path(f"d/{split}/images").mkdir(exist_ok=True)
            shutil.copy(image_path, f"d/{split}/images")
    model = shared_directory / "models/trees-yolo11n.pt"
    command = f"export {model} --format openvino-int8 --data d --json -o int8/"
    report = uavcv(f"{command} --rename 0=tree").json
    assert report["before"]["map50"] > 0.3 and 0 < abs(report["lost"]["map"]) < 0.05
    assert Path("int8/model.bin").stat().st_size < 4e6
    assert uavcv(command, status=1).has_message("--rename")


def test_export_never_overwrites_existing_files(uavcv, oracle):
    write_text("out/model.xml", "mine")
    assert uavcv(f"export {oracle} --format openvino -o out/", status=1).has_message("model.xml")
    assert uavcv(f"export {oracle} -o {oracle}", status=2).has_message("input")
    assert uavcv(f"export {oracle} --format openvino-int8 -o new/", status=2).has_message("--data")
    save_yolo(Path("d"), {"val": 1})
    assert uavcv("detect d -m d", status=1).has_message("uavcv export")
    assert Path("out/model.xml").read_text() == "mine"


def test_models_reports_published_complexity(uavcv):
    nano, baseline = uavcv("models drone-yolo-nano yolov8n --json").features
    assert (nano["name"], nano["parameters"]) == ("drone-yolo-nano", 3_008_520)
    assert (nano["parameters_folded"], nano["gflops"]) == (2_958_352, pytest.approx(13.3, 0.02))
    assert (baseline["parameters"], baseline["gflops"]) == (3_157_200, pytest.approx(8.7, 0.02))
    assert "3,008,520" in uavcv("models drone-yolo-nano").stdout
    assert uavcv("models yolo99", status=2).has_message("yolo99")
