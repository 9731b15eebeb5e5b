"""Loading of Ultralytics models, with PyTorch's outputs as the reference."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.scenes import make_scene, save_photo
from uavcv.core.boxes import from_cxcywh
from uavcv.core.model_card import ModelCard
from uavcv.models.decoding import ConvLayer, ScoreThresholds, apply_sparse_layers
from uavcv.models.engines import OnnxRuntimeEngine, import_onnxruntime
from uavcv.models.loading import BUNDLED_MODEL_PATH, convert_model
from uavcv.models.network import Network
from uavcv.nn import architectures, checkpoints

RGB = np.random.default_rng(0).random((96, 160, 3), np.float32)


def save_untrained_network(name):
    """Save a stock network as m.pt, with batch norm statistics that make its outputs vary."""
    torch.manual_seed(0)
    network = architectures.build_network(name, 3).train()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data.fill_(0.3)
    with torch.no_grad():
        network(torch.rand(4, 3, 96, 160))
    network.names, network.args = {0: "car", 1: "no", 2: "bus"}, {}
    torch.save({"model": network.eval(), "train_args": {"imgsz": 160, "task": "detect"}}, "m.pt")
    return network


def predict_with_torch(network):
    with torch.no_grad():
        table = network(torch.from_numpy(RGB).permute(2, 0, 1)[None])[0][0].numpy()
    return from_cxcywh(table[:4].T), table[4:].max(axis=0)


def export_with_ultralytics(path, **options):
    from ultralytics import YOLO  # After uavcv's backend, which disables its network access.

    import_onnxruntime()
    return Path(YOLO(path).export(format="onnx", simplify=False, **options))


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo12n", "yolo26n"])
def test_pt_and_onnx_match_pytorch(name):
    boxes, scores = predict_with_torch(save_untrained_network(name))
    exported = export_with_ultralytics("m.pt", imgsz=(96, 160))
    dense_model = convert_model(exported, sparse=False)
    networks = [
        Network.from_model(convert_model(path), force_float32=True)
        for path in (Path("m.pt"), exported)
    ]
    assert all(len(branch) == 3 for network in networks for branch in network.model.head.branches)
    for network in (
        *networks,
        Network(dense_model, OnnxRuntimeEngine(dense_model.graph, "CPUExecutionProvider")),
    ):
        assert network.card.classes == ("car", "no", "bus")
        assert len(network.model.head.branches) == 3
        predictions = network(RGB, ScoreThresholds(0))
        assert predictions.boxes == pytest.approx(boxes, abs=0.02)
        # With AVX-512, OpenVINO's float32 scores are up to 1.2e-5 from those in float64.
        assert predictions.scores == pytest.approx(scores, abs=3e-5)


@pytest.mark.parametrize(
    ("name", "options"), [("yolo26n", {"nms": False}), ("yolo11n", {"nms": True})]
)
def test_conversion_removes_max_det_limit(name, options):
    save_untrained_network(name)
    network = Network.from_model(
        convert_model(export_with_ultralytics("m.pt", imgsz=160, max_det=10, **options))
    )
    assert len(network(RGB, ScoreThresholds(0)).scores) == 20**2 + 10**2 + 5**2


@pytest.mark.parametrize("seed", range(5))
def test_sparse_layers_equal_dense_convolutions(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(7, 9, 4)).astype("float32")
    dense, layers = torch.from_numpy(features).permute(2, 0, 1), []
    for size in (3, 3, 1):
        weights, bias = torch.randn(4, 4, size, size) / 3, torch.randn(4)
        dense = torch.nn.functional.silu(torch.conv2d(dense, weights, bias, padding=size // 2))
        layers.append(
            ConvLayer(weights.permute(2, 3, 1, 0).reshape(-1, 4).numpy(), bias.numpy(), size, True)
        )
    positions = np.append(rng.choice(63, 5), [0, 62])
    expected = dense.reshape(4, -1).T[positions].numpy()
    assert apply_sparse_layers(layers, features, positions) == pytest.approx(expected, abs=1e-4)


def test_concurrent_first_inference_does_not_deadlock(environment):
    """The deadlock that `engines._BINDINGS_LOCK` prevents occurs only in a new process."""
    script = """
import sys, threading, numpy
from concurrent.futures import ThreadPoolExecutor
from uavcv.models.decoding import ScoreThresholds
from uavcv.models.network import Network
sys.setswitchinterval(1e-6)
network, barrier, rgb = Network.open(jobs=8), threading.Barrier(8), numpy.zeros((32, 32, 3), "f")
def count_candidates(_):
    barrier.wait()
    return len(network(rgb, ScoreThresholds(0)).scores)
print(*ThreadPoolExecutor(8).map(count_candidates, range(8)))
"""
    for _ in range(3):
        stdout = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, timeout=60
        )
        assert stdout.count(b"16") == 8


class CodeExecutionProbe:
    def __reduce__(self):
        return Path("executed").touch, ()


def test_checkpoint_loading_never_executes_code(uavcv):
    torch.save({"model": CodeExecutionProbe()}, "m.pt")
    assert uavcv("detect a.png -m m.pt", status=1).has_message("m.pt", "code")
    assert not Path("executed").exists()


def test_checkpoint_is_converted_once_without_side_effects(uavcv):
    save_untrained_network("yolo11n")
    save_photo("a.png", make_scene(64, 64, [[9, 9, 30, 30]]))
    home = Path("home").absolute()
    home.mkdir()
    first = uavcv("detect a.png -m m.pt --conf 0", HOME=str(home))
    assert (first.stderr, bool(first.objects)) == ("", True)
    assert sorted(path.name for path in Path().rglob("*")) == ["a.png", "home", "m.pt"]
    second = uavcv("detect a.png -m m.pt --conf 0", PYTHONPROFILEIMPORTTIME="1")
    assert (second.stdout, "torch" in second.stderr) == (first.stdout, False)


def test_card_rejects_newer_version():
    card = ModelCard(("a",), gsd_m=0.1, white={"uint16": 4095})
    assert ModelCard.from_json(card.to_json()) == card
    with pytest.raises(ValueError, match="newer"):
        ModelCard.from_json('{"version": 2}')


def test_trained_checkpoint_matches_ultralytics_predictions(uavcv, shared_directory):
    from ultralytics import YOLO

    path = Path(shutil.copy(shared_directory / "models/trees-yolo11n.pt", "m.pt"))
    assert checkpoints.load_checkpoint(path)[1].tile_px == 416
    for image_path in sorted((shared_directory / "data/neon-treetops-yolo/valid/images").iterdir())[
        10:13
    ]:
        reference = YOLO(path).predict(image_path, verbose=False)[0].boxes
        detections = uavcv(f"detect {image_path} -m m.pt --whole --precision f32").objects
        assert np.array([detection["box"] for detection in detections]) == pytest.approx(
            reference.xyxy.numpy(), abs=0.02
        )
        assert [detection["score"] for detection in detections] == pytest.approx(
            reference.conf.numpy(), abs=1e-4
        )


def test_bundled_model_has_card_and_detects_demo_trees(uavcv, shared_directory):
    card = convert_model(BUNDLED_MODEL_PATH).card
    assert BUNDLED_MODEL_PATH.stat().st_size <= 12_000_000
    assert (card.classes, card.gsd_m, "NEON" in card.training_data) == (("tree",), 0.1, True)
    plot = shared_directory / "data/neon-trees-voc/val"
    predictions = uavcv(f"detect {plot}/images/OSBS_029.tif").stdout
    uavcv(f"eval --truth {plot}/annotations/OSBS_029.xml --iou 0.4 --require f1=0.6", predictions)
