"""Training with interruptions, multiple devices and 16-bit images."""

import csv
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.dng import save_dng
from tests.support.scenes import make_scene, save_photo, save_raster, save_yolo
from uavcv.models.loading import convert_model
from uavcv.nn import checkpoints

SMALL_RUN_OPTIONS = "--arch crowns --from-scratch --imgsz 64 --batch 4 -j 1"
# Converges on `save_yolo`'s rectangles within 80 steps, for any seed.
CONVERGING_RUN_OPTIONS = (
    "--arch yolov8n --from-scratch --imgsz 96 --batch 4 -j 1 --set mosaic=0 --set color=0"
)
CONVERGING_RUN_OPTIONS += " --set zoom_min=1 --set zoom_max=1"


def read_curves(name):
    with Path(f"{name}.curves.csv").open() as file:
        return list(csv.DictReader(file))


def interrupt_command(environment, command_line, signal_number):
    """Send a signal once the command reports 30% progress. Return its exit status and stderr."""
    command = ["uavcv", *command_line.split()]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(log_line for log_line in process.stderr if re.search(r" [3-9]\d%", log_line))
        process.send_signal(signal_number)
        return process.wait(60), process.stderr.read()


@pytest.mark.parametrize("options", [SMALL_RUN_OPTIONS, f"{SMALL_RUN_OPTIONS} --optimizer muon"])
def test_resume_after_sigkill_and_sigint_is_byte_identical(uavcv, environment, options):
    save_yolo(Path("d"), {"train": 4, "val": 2})
    command_line = f"train detector d {options} --epochs 12 --set checks=2 -o"
    uavcv(f"{command_line} whole.onnx")
    assert interrupt_command(environment, f"{command_line} m.onnx", signal.SIGKILL)[0] == -9
    assert not Path("m.onnx").exists()
    status, stderr = interrupt_command(
        environment, f"{command_line} m.onnx --resume", signal.SIGINT
    )
    assert status == 130 and "--resume" in stderr and "Traceback" not in stderr
    assert (
        convert_model(Path("m.onnx")).card.classes == ("tree",) and 2 < len(read_curves("m")) < 12
    )
    assert uavcv("train detector d --lr 0.5 --resume -o m.onnx", status=2).has_message("lr 0.002")
    uavcv("train detector d --resume -j 1 -o m.onnx")
    assert Path("m.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert [row["loss"] for row in read_curves("m")] == [
        row["loss"] for row in read_curves("whole")
    ]
    assert not Path("m.resume").exists()


def test_distributed_training_converges_and_stops_early(uavcv):
    save_yolo(Path("d"), {"train": 12, "val": 2})
    command_line = (
        f"train detector d {CONVERGING_RUN_OPTIONS} --device cpu,cpu --epochs 60 --patience 4"
        " --json -o m.onnx"
    )
    report, rows = uavcv(command_line).json, read_curves("m")
    best = max(rows, key=lambda row: float(row["map"]))
    assert len(rows) == max(int(best["epoch"]) + 4, 100 // 3 + 1) < 60
    assert report["map50"] > 0.5
    assert report["map"] == pytest.approx(float(best["map"]), abs=0.03)


def test_training_detects_contrast_below_8_bit_precision(uavcv):
    background, target = (30_100,) * 3, (30_160, 30_100, 30_100)
    assert (
        len({round(v / 257) for v in (*background, *target)}) == len({v >> 8 for v in target}) == 1
    )
    save_yolo(
        Path("d"), {"train": 16, "val": 4}, background=background, foreground=target, dtype="uint16"
    )
    assert (
        uavcv(f"train detector d {CONVERGING_RUN_OPTIONS} --epochs 20 --json -o m.onnx").json[
            "map50"
        ]
        > 0.9
    )
    card = convert_model(Path("m.onnx")).card
    assert card.mean[1] == pytest.approx(30_100 / 65_535, 1e-5) and card.deviation[0] < 5e-4
    # Padding and nodata must be filled with the mean, or their edges would dominate the input.
    pixels = make_scene(100, 75, [[60, 40, 82, 62]], background, target, "uint16")
    pixels[:, :20] = 0
    save_raster("odd.tif", pixels, nodata=0)
    (box,) = uavcv("detect odd.tif -m m.onnx").boxes
    assert box == pytest.approx([60, 40, 82, 62], abs=4)
    assert checkpoints.load_checkpoint(Path("m.pt"))[1] == card


def test_model_trained_on_developed_raw_runs_on_dng_with_resizing(uavcv):
    save_yolo(Path("d"), {"train": 2})
    for path in Path("d/images/train").iterdir():
        save_dng(path.with_suffix(".DNG"), make_scene(96, 96, [[9, 9, 40, 40]]) / 255)
        path.unlink()
    uavcv("colorspace d --to log -o log/")
    uavcv(f"train detector log {SMALL_RUN_OPTIONS} --epochs 1 --set whole=true -o m.onnx")
    raw, converted = (
        uavcv(f"detect {name} -m m.onnx --conf 0") for name in ("d/images", "log/images")
    )
    assert np.array(raw.boxes) == pytest.approx(np.array(converted.boxes), abs=0.05)
    assert raw.stdout == uavcv("detect d/images -m m.onnx --conf 0 --whole").stdout


def test_invalid_options_and_splits_fail_early(uavcv):
    save_yolo(Path("d"), {"train": 2, "val": 1})
    for options, expected_message in {
        "--set p2=false": "yolo11n has no such option",
        "--arch drone-yolo-nano --set p2=maybe": "expected true or false",
        "--arch fruit-yolo12n --set attention=se": "cbam",
        "--arch ddq --set shape_iou=true": "requires a YOLO architecture",
        "--preset paper": "drone-yolo",
    }.items():
        assert uavcv(f"train detector d {options} -o m.onnx", status=2).has_message(
            expected_message
        )
    Path("d/data.yaml").write_text("train: images/train\nval: images/val\nnames: [tree, bush]")
    Path("d/labels/val/0.txt").write_text("1 0.5 0.5 0.1 0.1")
    assert uavcv("train detector d -o m.onnx", status=1).has_message("train lacks: bush")
    for split in ("val", "train"):
        shutil.rmtree("e", ignore_errors=True)
        shutil.copytree("d", "e")
        for subdirectory in ("images", "labels"):
            shutil.rmtree(f"e/{subdirectory}/{split}")
            Path(f"e/{subdirectory}/{split}").mkdir()
        assert uavcv("train detector e -o m.onnx", status=1).has_message(
            f"images/{split}", "has no images"
        )
        Path("e/data.yaml").unlink()  # Without its entries, only the directories name the splits.
        assert uavcv("train detector e -o m.onnx", status=1).has_message(f"{split} split is empty")
    save_photo("bare/a.png", make_scene(64, 64, []))
    assert uavcv("train detector bare -o m.onnx", status=1).has_message("bare")
    assert not list(Path().glob("m.*"))
