"""Architectures and losses, compared with published counts and independent implementations."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.scenes import save_yolo
from uavcv.core.model_card import ModelCard
from uavcv.labels.read import LabelReader
from uavcv.models.decoding import ScoreThresholds
from uavcv.models.loading import convert_model
from uavcv.models.network import Network
from uavcv.nn import architectures, checkpoints
from uavcv.nn.backend import TaskAlignedAssigner
from uavcv.nn.config import ModelConfig, get_architecture_task
from uavcv.nn.detectors import atss, co_detr, ddq, detr_losses, two_stage
from uavcv.nn.onnx_export import export_onnx
from uavcv.training.assigner import SparseAssigner
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainDataset
from uavcv.training.losses import Criterion
from uavcv.training.presets import PRESETS, Preset, get_preset, resolve_configs
from uavcv.training.sampler import CropSampler
from uavcv.training.torch_engine import make_torch_network
from uavcv.training.train_step import TrainStep

TINY_DETR = {"backbone": "test_resnet", "width": "64", "layers": "2", "queries": "12", "rois": "8"}


def count_parameters(network):
    return sum(item.numel() for item in network.parameters())


@pytest.mark.parametrize(
    ("name", "class_count", "expected_count", "published_millions"),
    [
        ("drone-yolo-nano", 10, 3_008_520, 3.05),
        ("drone-yolo-tiny", 10, 5_321_176, 5.35),
        ("drone-yolo-small", 10, 10_904_024, 10.9),
        ("drone-yolo-medium", 10, 33_536_552, 33.9),
        ("drone-yolo-large", 10, 76_279_416, 76.2),
        ("fruit-yolo12n", 1, 2_567_732, 2.57),
        ("yolov5s", 10, 9_126_062, 9.12),
    ],
)
def test_parameter_counts_match_publications(name, class_count, expected_count, published_millions):
    assert (
        count_parameters(architectures.build_network(name, class_count))
        == expected_count
        == pytest.approx(published_millions * 1e6, 0.015)
    )


def test_drone_yolo_without_options_matches_yolov8():
    baseline = architectures.build_network("drone-yolo-nano", 10, ModelConfig(False, False, False))
    stock_network = architectures.build_network("yolov8n", 10)
    assert count_parameters(baseline) == count_parameters(stock_network)
    assert baseline.stride.tolist() == stock_network.stride.tolist()


@pytest.mark.parametrize(
    ("name", "source_name", "target_key", "source_key"),
    [
        ("drone-yolo-nano", "yolov8n", "model.3.conv1.conv.weight", "model.3.conv.weight"),
        ("fruit-yolo12n", "yolo12n", "model.8.cv2.conv.weight", "model.8.cv2.conv.weight"),
    ],
)
def test_stock_weights_transfer_to_custom_architecture(name, source_name, target_key, source_key):
    network, stock_network = (
        architectures.build_network(name, 2),
        architectures.build_network(source_name, 80),
    )
    architectures.transfer_weights(network, stock_network, Path("stock.pt"))
    assert torch.equal(network.state_dict()[target_key], stock_network.state_dict()[source_key])


def test_fft_convolution_matches_direct_convolution():
    layers = architectures.build_network("drone-yolo-nano", 1).modules()
    (layer,) = (item for item in layers if getattr(item, "kernel_size", 0) == (33, 33))
    x = torch.randn(2, 16, 48, 80)
    assert torch.allclose(layer.train()(x), layer.eval()(x), atol=1e-4)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    dataset = LabelReader().read_dataset(save_yolo(tmp_path_factory.mktemp("d"), {"train": 4}))
    return TrainDataset.load(dataset.samples, dataset.classes).items


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("drone-yolo-nano", {}),
        ("fruit-yolo12n", {}),
        ("fruit-yolo12n", {"attention": "eca", "bifpn": "false"}),
        ("ddq", {key: text for key, text in TINY_DETR.items() if key != "rois"}),
        ("co-detr", TINY_DETR),
    ],
)
def test_all_weights_update_and_export_matches_pytorch(examples, name, options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config, model_config = resolve_configs(
        name, Preset(), options | {"batch": "2", "warm_up": "0", "weight_decay": "0"}, {}
    )
    network = architectures.build_network(name, 1, model_config)
    initial_weights = copy.deepcopy(dict(network.named_parameters()))
    train_step = TrainStep(network, CropSampler(examples, 96, config), torch.device("cpu"), 1, {})
    for _ in range(4):
        train_step.step(0)
    unchanged_keys = [
        k for k, v in network.named_parameters() if v.requires_grad and v.equal(initial_weights[k])
    ]
    assert not [
        key for key in unchanged_keys if ".cv2." not in key
    ]  # Coarse levels have no targets.

    for norm in (item for item in network.modules() if isinstance(item, torch.nn.BatchNorm2d)):
        norm.momentum = 1
        norm.weight.data.fill_(0.3)
    width = 96 if "queries" in options else 160
    network(torch.rand(4, 3, 96, width))  # So that its outputs on noise are neither 0 nor 1.
    card = ModelCard(("tree",), 96, architecture=name, design=model_config.get_options(name))
    checkpoints.save_checkpoint(network, card, Path("m.pt"))
    export_onnx(*checkpoints.load_checkpoint(Path("m.pt")), Path("m.onnx"))
    rgb = np.random.default_rng(0).random((96, width, 3), "f4")
    thresholds = ScoreThresholds(
        1e-5
    )  # Lower scores underflow to 0, in each runtime at another point.
    actual = Network.from_model(convert_model(Path("m.onnx")), force_float32=True)(rgb, thresholds)
    # In float32, a YOLO's box distributions give PyTorch itself rounding errors near 0.01 px.
    dtype = torch.float32 if "queries" in options else torch.float64
    reference_rgb = torch.from_numpy(rgb).to(dtype).numpy()
    expected = make_torch_network(network.to(dtype), card)(reference_rgb, thresholds)
    assert len(expected.scores) >= 12
    assert actual.scores == pytest.approx(expected.scores, rel=1e-2, abs=1e-6)
    assert actual.boxes == pytest.approx(expected.boxes, abs=0.01)


@pytest.mark.parametrize("attention", ["eca", "cbam", "simam"])
def test_attention_changes_the_output(attention):
    baseline = architectures.build_network("fruit-yolo12n", 1, ModelConfig(attention="none"))
    network = architectures.build_network("fruit-yolo12n", 1, ModelConfig(attention=attention))
    network.load_state_dict(baseline.state_dict(), strict=False)
    x = torch.rand(2, 3, 64, 64)
    assert not torch.allclose(baseline(x)["scores"], network(x)["scores"])


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n", "yolo11n-seg"])
def test_shape_iou_replaces_the_box_loss_of_any_yolo(examples, name):
    network = architectures.build_network(name, 1)
    batch = CropSampler(
        examples, 96, TrainConfig(batch=2), get_architecture_task(name)
    ).sample_batch(0)
    inputs = [torch.tensor(array) for array in (batch.rgb / np.float32(255), *batch[-2:])]
    baseline, shape_iou_terms = (
        Criterion(network, TrainConfig(shape_iou=enabled, shape_scale=1), False)(*inputs)[1]
        for enabled in (False, True)
    )
    assert baseline["box"] != shape_iou_terms["box"] and baseline["cls"] == shape_iou_terms["cls"]


@pytest.mark.parametrize(("seed", "topk2"), [(0, None), (1, None), (2, 1)])
def test_sparse_assigner_matches_ultralytics(seed, topk2):
    torch.manual_seed(seed)
    points = torch.cartesian_prod(*[torch.arange(4.0, 128, 8)] * 2)
    boxes = torch.cat(
        [points - 9 - 20 * torch.rand(3, 256, 2), points + 9 + 20 * torch.rand(3, 256, 2)], 2
    )
    top_left = 90 * torch.rand(3, 12, 2)
    valid_mask = (torch.arange(12) < torch.tensor([[12], [0], [5]]))[..., None].float()
    ground_truth = torch.cat([top_left, top_left + 14 + 20 * torch.rand(3, 12, 2)], 2) * valid_mask
    inputs = (
        torch.rand(3, 256, 4),
        boxes,
        points,
        torch.randint(4, (3, 12, 1)),
        ground_truth,
        valid_mask,
    )
    # The default epsilon exceeds the alignment of a poor box, which SparseAssigner preserves.
    reference_assigner = TaskAlignedAssigner(10, 4, 0.5, 6.0, eps=1e-30, topk2=topk2)
    _, targets, scores, is_foreground, _ = SparseAssigner(reference_assigner)(*inputs)
    _, expected_targets, expected_scores, expected_foreground, _ = reference_assigner(*inputs)
    assert is_foreground.any() and torch.equal(is_foreground, expected_foreground)
    assert torch.allclose(scores, expected_scores) and torch.equal(
        targets[is_foreground], expected_targets[is_foreground]
    )


def make_prediction(centers, scores, is_active=None):
    boxes = torch.tensor([[[x, 0.5, 0.2, 0.2] for x in centers]])
    is_active = torch.tensor([is_active or [True] * len(scores)])
    return detr_losses.Prediction(torch.tensor([scores]).logit()[..., None], boxes, is_active)


SINGLE_TARGET = detr_losses.Targets(
    torch.tensor([0]), torch.tensor([0]), torch.tensor([[0.2, 0.5, 0.2, 0.2]])
)


def test_inactive_query_stays_inactive_and_suppresses_nothing():
    prediction = make_prediction(
        [0.2, 0.21, 0.6, 0.61], [0.5, 0.9, 0.9, 0.5], [True, True, False, True]
    )
    assert ddq.select_distinct_queries(prediction).tolist() == [[False, True, False, True]]


def test_matching_skips_inactive_queries_and_limits_matches():
    prediction = make_prediction(
        [0.2, 0.21, 0.22, 0.23, 0.24, 0.9], [0.5] * 6, [False] + [True] * 5
    )
    assert detr_losses.match_queries(prediction, SINGLE_TARGET).tolist() == [
        [-1, 0, -1, -1, -1, -1]
    ]
    assert detr_losses.match_queries(prediction, SINGLE_TARGET, 4).tolist() == [
        [-1, 0, 0, 0, 0, -1]
    ]


def test_dense_loss_is_zero_when_score_equals_iou():
    assert ddq.compute_dense_loss(
        make_prediction([0.2], [1 - 1e-6]), SINGLE_TARGET
    ) == pytest.approx(0, abs=1e-4)
    # A box with IoU 1 and score 0.5 has a loss of ln(2) / 4.
    assert ddq.compute_dense_loss(make_prediction([0.2], [0.5]), SINGLE_TARGET) == pytest.approx(
        np.log(2) / 4, abs=1e-4
    )


def test_auxiliary_heads_select_only_matching_boxes():
    anchors = atss.generate_anchors([torch.empty(1, 1, 32, 32), torch.empty(1, 1, 16, 16)], 8)
    is_positive = atss.assign_anchors(anchors, [1024, 256], SINGLE_TARGET.boxes) == 0
    assert 0 < is_positive.sum() <= 9 and not is_positive[1024:].any()
    assert (anchors[is_positive, :2] - SINGLE_TARGET.boxes[:, :2]).abs().max() < 0.05
    proposals = torch.tensor([[0.0, 0, 10, 9], [0, 0, 10, 4], [30, 30, 40, 40]])
    boxes, assignments = two_stage.sample_proposals(proposals, torch.tensor([[0.0, 0, 10, 10]]), 8)
    assert set(boxes[assignments == 0, 3].tolist()) == {9, 10}
    indices = co_detr.sample_positive_queries(torch.tensor([[-1] * 20 + [3, 4]]), 300)
    assert indices.shape == (1, 9) and set(indices[0, :2].tolist()) == {20, 21}


@pytest.mark.parametrize("name", ["ddq", "co-detr"])
def test_detr_accepts_batch_without_objects(name):
    network = architectures.build_network(
        name, 2, ModelConfig(backbone="test_resnet", width=64, layers=1)
    )
    loss, _ = Criterion(network, TrainConfig(), False)(
        torch.rand(2, 64, 64, 3), torch.empty(0, 6), None
    )
    assert loss.isfinite() and loss > 0


def test_presets_match_publications_and_flags_override_them():
    assert all(resolve_configs(item.architecture, item, {}, {}) for item in PRESETS.values())
    config, _ = resolve_configs(
        "fruit-yolo12n", get_preset("paper", "fruit-yolo12n"), {"minutes": "1"}, {}
    )
    assert (config.optimizer, config.lr, config.batch, config.patience) == ("adam", 0.001, 16, 30)
    assert config.shape_iou and (config.epochs, config.minutes) == (None, 1)
    config, model_config = resolve_configs("ddq", PRESETS["wildfire"], {"layers": "2"}, {})
    assert (model_config.queries, model_config.layers, config.batch, config.normalize) == (
        900,
        2,
        2,
        True,
    )
