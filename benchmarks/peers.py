"""Third-party tools, each run as its documentation shows, on all cores.

Usage: peers.py NAME MODEL.pt INPUT OUT.csv. `export` converts the model to their formats.
SAHI also writes a segmentation model's polygons to sahi.json.
"""

import csv
import json
import os
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# Each of these libraries would otherwise use the network.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", ORT_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None

CONF, TILE_PX = 0.25, 640
DEVICE = os.getenv("BENCH_DEVICE", "cuda")
Row = tuple[Any, ...]  # Image path, score, x0, y0, x1, y1.


def run_export(model: Path, _: str) -> Iterable[Row]:
    import onnx
    from ultralytics import YOLO

    YOLO(model).export(format="openvino", imgsz=TILE_PX)
    network = onnx.load(YOLO(model).export(format="onnx", imgsz=TILE_PX))
    # GeoDeep's own defaults for overlap; its converter's for suppression.
    settings = {"det_type": '"YOLO_v8"', "det_iou_thresh": "0.3", "tiles_overlap": "5"}
    onnx.helper.set_model_props(network, settings | {"class_names": '{"0": "tree"}'})
    onnx.save(network, model.with_suffix(".geodeep.onnx"))
    return []


def _predict_with_sahi(model: Path, image: str, **slicing: Any) -> Iterator[Row]:
    import torch
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    network = AutoDetectionModel.from_pretrained(
        "ultralytics", str(model), confidence_threshold=CONF, device="cpu", image_size=TILE_PX
    )
    # Ultralytics leaves a core idle, and sets that again when it first predicts.
    network.model.add_callback("on_predict_start", lambda _: torch.set_num_threads(os.cpu_count()))
    result = get_sliced_prediction(image, network, TILE_PX, TILE_PX, verbose=0, **slicing)
    if network.has_mask:
        Path("sahi.json").write_text(json.dumps(result.to_coco_predictions(1), default=float))
    for prediction in result.object_prediction_list:
        yield image, prediction.score.value, *prediction.bbox.to_xyxy()


def run_sahi(model: Path, image: str) -> Iterable[Row]:
    return _predict_with_sahi(model, image)


def run_sahi_openvino(model: Path, image: str) -> Iterable[Row]:
    options = {
        "overlap_height_ratio": 0.1,
        "overlap_width_ratio": 0.1,
        "perform_standard_pred": False,
    }
    return _predict_with_sahi(model.with_name(f"{model.stem}_openvino_model"), image, **options)


def run_sahi_cuda(model: Path, source: str) -> Iterator[Row]:
    """SAHI tuned for a GPU: batches of 32, float16, 10% overlap and no full-image pass."""
    from PIL import Image
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    Image.MAX_IMAGE_PIXELS = None
    network = AutoDetectionModel.from_pretrained(
        "ultralytics", str(model), confidence_threshold=CONF, device=DEVICE, image_size=TILE_PX
    )
    network.model.overrides["quantize"] = 16
    options = {"overlap_height_ratio": 0.1, "overlap_width_ratio": 0.1, "batch_size": 32}
    for path in sorted(Path(source).glob("*.jpg")) or [source]:
        result = get_sliced_prediction(
            str(path), network, TILE_PX, TILE_PX, perform_standard_pred=False, verbose=0, **options
        )
        for prediction in result.object_prediction_list:
            yield path, prediction.score.value, *prediction.bbox.to_xyxy()


def run_geodeep(model: Path, image: str) -> Iterable[Row]:
    from geodeep import detect

    boxes, scores, _ = detect(image, str(model.with_suffix(".geodeep.onnx")), conf_threshold=CONF)
    return [(image, score, *box) for box, score in zip(boxes, scores, strict=True)]


def run_pytorch(model: Path, directory: str, **options: Any) -> Iterator[Row]:
    """Run Ultralytics in float32, without tiling."""
    import torch
    from ultralytics import YOLO

    network = YOLO(model)
    network.add_callback("on_predict_start", lambda _: torch.set_num_threads(os.cpu_count()))
    for result in network.predict(directory, stream=True, device="cpu", verbose=False, **options):
        for box, score in zip(result.boxes.xyxy.tolist(), result.boxes.conf.tolist(), strict=True):
            yield result.path, score, *box


def run_pytorch_for_ap(model: Path, directory: str) -> Iterable[Row]:
    return run_pytorch(model, directory, conf=0.001, max_det=10_000)


def run_train(model: Path, dataset: str) -> Iterable[Row]:
    """YOLO11n from scratch with Ultralytics' defaults, for MINUTES. It alters the dataset."""
    import torch
    from ultralytics import YOLO
    from ultralytics.utils import USER_CONFIG_DIR

    (USER_CONFIG_DIR / "Arial.ttf").touch()  # Prevents a download of this unused font.
    network = YOLO("yolo11n.yaml")
    network.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count()))
    starts, ends = [], []
    network.add_callback("on_train_epoch_start", lambda _: starts.append(time.monotonic()))
    network.add_callback("on_train_epoch_end", lambda _: ends.append(time.monotonic()))
    output_options = {"project": Path.cwd(), "name": "runs", "exist_ok": True, "plots": False}
    network.train(
        data=dataset,
        time=float(os.environ["MINUTES"]) / 60,
        imgsz=416,
        device="cpu",
        **output_options,
    )
    network.trainer.best.replace(model)
    # Over whole epochs, and without the validation that follows each.
    seconds = statistics.median(end - start for start, end in zip(starts, ends[:-1], strict=False))
    model.with_suffix(".rate").write_text(str(len(network.trainer.train_loader.dataset) / seconds))
    return []


def run_train_cuda(model: Path, dataset: str) -> Iterable[Row]:
    """Train from scratch with AMP, a RAM cache and all cores. TRAIN_OPTIONS holds JSON arguments.

    Saves the averaged weights after each epoch, and skips validation.
    """
    import torch
    from ultralytics import YOLO
    from ultralytics.utils import USER_CONFIG_DIR

    (USER_CONFIG_DIR / "Arial.ttf").touch()
    sys.modules["ultralytics.engine.trainer"].check_amp = lambda _: DEVICE != "cpu"  # It downloads.
    options = {"data": dataset, "imgsz": TILE_PX, "device": DEVICE, "workers": os.cpu_count()}
    options |= {"amp": True, "cache": "ram", "deterministic": False, "close_mosaic": 0}
    options |= {"val": False, "save": False, "plots": False, "project": Path.cwd() / "runs"}
    options |= json.loads(os.environ["TRAIN_OPTIONS"])
    network, start_times, rates = YOLO(options.pop("model")), [], []

    def on_epoch_end(trainer: Any) -> None:
        rates.append(len(trainer.train_loader.dataset) / (time.monotonic() - start_times[-1]))
        model.with_suffix(".rates").write_text(json.dumps(rates))
        torch.save({"model": trainer.ema.ema, "train_args": {"imgsz": TILE_PX}}, model)
        if trainer.epoch + 1 == trainer.epochs:
            sys.exit()

    network.add_callback("on_train_epoch_start", lambda _: start_times.append(time.monotonic()))
    network.add_callback("on_train_epoch_end", on_epoch_end)
    network.train(**options)
    return []


if __name__ == "__main__":
    name, model_path, source, output_path = sys.argv[1:]
    with Path(output_path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["label", "image", "score", "xmin", "ymin", "xmax", "ymax"])
        rows = globals()[f"run_{name}"](Path(model_path), source)
        writer.writerows(["tree", *row] for row in rows)
