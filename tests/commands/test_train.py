"""Detector training on synthetic scenes."""

import http.server
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support.scenes import make_scene, save_raster, save_voc, save_yolo
from uavcv.core.errors import UavcvError
from uavcv.labels.read import LabelReader
from uavcv.models.loading import convert_model
from uavcv.nn import architectures
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainDataset
from uavcv.training.sampler import CropSampler


def snapshot_directory(directory):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
    }


def test_training_converges_without_modifying_dataset(uavcv):
    initial_snapshot = snapshot_directory(dataset := save_yolo(Path("d"), {"train": 16, "val": 6}))
    options = "--from-scratch --epochs 35 --batch 4 --set checks=3 -j 1"
    report = uavcv(f"train detector d {options} -o out/m.onnx --json").json
    assert report["f1"] > 0.9
    assert snapshot_directory(dataset) == initial_snapshot
    assert sorted(map(str, [*Path().glob("*"), *Path("out").glob("*")])) == [
        "d",
        "out",
        "out/m.curves.csv",
        "out/m.curves.png",
        "out/m.onnx",
        "out/m.pt",
    ]
    for model in ("out/m.onnx", "out/m.pt"):
        result = uavcv(f"detect d/images/val -m {model}")
        assert result.metadata_records[0]["threshold"] == report["conf"]
        assert uavcv("eval --truth d --split val --json", result.stdout).json["f1"] == report["f1"]
    reloaded_report = uavcv("train detector d --weights out/m.pt --epochs 0 -o n.onnx --json").json
    assert reloaded_report["map"] == report["map"]
    assert uavcv("train detector d --weights out/m.pt -o out/m.onnx", status=2).has_message("input")


@pytest.mark.parametrize("arch", ["yolov8n", "yolo12n", "yolo26n", "crowns"])
def test_architecture_trains_and_predicts(uavcv, arch):
    save_yolo(Path("d"), {"train": 4})
    # With as many classes as in models/test_loading.py, the ONNX graph is traced only once.
    Path("d/data.yaml").write_text("train: images/train\nnames: [tree, bush, rock]")
    uavcv(f"train detector d --arch {arch} --from-scratch --epochs 2 --batch 2 -j 1 -o m.onnx")
    assert convert_model(Path("m.onnx")).card.architecture == arch
    assert [len(branch) for branch in convert_model(Path("m.pt")).head.branches][:1] == [3]
    assert uavcv("detect d/images -m m.onnx --conf 0").objects


def test_training_is_deterministic(uavcv):
    save_yolo(Path("d"), {"train": 4})
    for name in "ab":
        uavcv(f"train detector d --from-scratch --epochs 2 --batch 2 -j 1 -o {name}.onnx")
    for suffix in ("onnx", "pt"):
        assert Path(f"a.{suffix}").read_bytes() == Path(f"b.{suffix}").read_bytes()


def test_unused_split_adds_no_class(uavcv):
    for split, label in (("train", "Tree"), ("val", "tree"), ("other", "Dead")):
        save_voc(f"d/{split}/a.xml", [[9, 9, 40, 40]], label)
        save_raster(f"d/{split}/a.tif", make_scene(64, 64, [[9, 9, 40, 40]]))
    uavcv("train detector d --from-scratch --epochs 0 -o m.onnx")
    assert convert_model(Path("m.onnx")).card.classes == ("Tree",)


def test_card_records_color_space_and_steps(uavcv):
    save_yolo(Path("d"), {"train": 2})
    uavcv("colorspace d --to log -o log/")
    uavcv("enhance log --steps clahe -o both/")
    uavcv("train detector both --from-scratch --epochs 0 -o m.onnx")
    card = convert_model(Path("m.onnx")).card
    assert (card.color_space, card.steps) == ("log", ("clahe",))
    Path("both/images/train/0.tif").write_bytes(Path("log/images/train/0.tif").read_bytes())
    assert uavcv("train detector both --from-scratch -o n.onnx", status=1).has_message(
        "log + clahe"
    )


def build_sampler(path, image_size, **settings):
    dataset = LabelReader().read_dataset(Path(path))
    examples = TrainDataset.load(dataset.samples, dataset.classes)
    return examples, CropSampler(examples.items, image_size, TrainConfig(color=0, **settings))


def test_sampler_preserves_16_bit_values():
    save_yolo(
        Path("d"),
        {"train": 2},
        background=(1024,) * 3,
        foreground=(1200, 1024, 1024),
        dtype="uint16",
    )
    examples, sampler = build_sampler("d", 64)
    assert (examples.survey.white_levels, examples.survey.gsd_m) == ({"uint16": 4095}, 0.1)
    assert {1024, 1200} <= set((sampler.sample_batch(0).rgb[..., 0] * 4095).round().ravel())


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_crop_labels_align_with_pixels_of_large_image(monkeypatch, cache_bytes):
    monkeypatch.setattr("uavcv.training.dataset._MIN_CACHE_BYTES", cache_bytes)
    boxes = [[x, y, x + 30, y + 16] for x in range(10, 900, 110) for y in range(10, 500, 90)]
    save_raster("a.tif", make_scene(1000, 600, boxes))
    save_voc("a.xml", boxes)
    _, sampler = build_sampler("a.xml", 128)
    for step in range(4):
        rgb, _, _, targets, _ = sampler.sample_batch(step)
        assert len(targets) > 4
        for crop_index, _, x, y, width, height in targets * [1, 1, 128, 128, 128, 128]:
            x0, y0, x1, y1 = np.round(
                [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            ).astype(int)
            assert (rgb[int(crop_index), y0:y1, x0:x1, 0] > 127).mean() > 0.6
            assert max(width, height) < 30 * 1.55


def test_rerun_renames_unfinished_run(uavcv):
    save_yolo(Path("d"), {"train": 2})
    command = "train detector d --arch crowns --from-scratch --imgsz 64 --batch 2 -j 1"
    assert "diverged" in uavcv(f"{command} --epochs 9 --lr 1e30 -o m.onnx", status=1).stderr
    expected = Path("m.resume").read_bytes()
    Path("m.1.onnx").touch()
    assert "--resume -o m.2.onnx" in uavcv(f"{command} --epochs 0 -o m.onnx").stderr
    assert Path("m.2.resume").read_bytes() == expected


def test_corrupt_val_image_fails_before_training(uavcv):
    save_yolo(Path("d"), {"train": 2, "val": 2})
    image_path = Path("d/images/val/1.png")
    image_path.write_bytes(image_path.read_bytes()[:150])
    result = uavcv("train detector d --arch crowns --from-scratch -o m.onnx", status=1)
    assert result.has_message("val/1.png") and not list(Path().glob("m.*"))


def test_invalid_inputs_fail_before_training(uavcv):
    save_yolo(Path("d"), {"train": 2})
    assert uavcv("train detector d --arch yolo99 -o m.onnx", status=2).has_message("yolo11n")
    Path("best.pt").write_text("somebody's weights")
    assert uavcv("train detector d --from-scratch -o best.onnx", status=1).has_message("best.pt")
    corrupt_path = Path("d/images/train/1.png")
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:150])
    assert uavcv("train detector d --from-scratch -o m.onnx", status=1).has_message("1.png")
    assert not list(Path().glob("*m*"))


@pytest.mark.filterwarnings("ignore:downloading")
def test_published_weights_download_once_or_fail_clearly(monkeypatch, tmp_path):
    Path("yolo11n.pt").write_bytes(b"weights")
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    base_url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(architectures, "WEIGHTS_BASE_URL", base_url)
    with pytest.raises(UavcvError, match="--weights FILE, or --from-scratch"):
        architectures.download_pretrained_weights("yolo12n")
    path = architectures.download_pretrained_weights("yolo11n")
    server.shutdown()
    server.server_close()
    assert architectures.download_pretrained_weights("yolo11n").read_bytes() == b"weights"
    assert list(path.parent.iterdir()) == [path]
