"""The settings that make a step cheaper or denser: `focus` and `freeze`."""

from pathlib import Path

import pytest
import torch

import uavcv as api
from tests.support.scenes import make_scene, save_coco, save_photo
from uavcv.nn.architectures import build_network
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainDataset
from uavcv.training.sampler import CropSampler
from uavcv.training.train_step import TrainStep


def create_sampler(**settings):
    save_photo("data/images/a.png", make_scene(190, 190, [[10, 10, 16, 16]]))
    Path("data/labels").mkdir(exist_ok=True)
    Path("data/labels/a.txt").write_text(f"0 {13 / 190} {13 / 190} {6 / 190} {6 / 190}\n")
    examples = TrainDataset.load(api.load_dataset("data").samples, ["0"]).items
    return CropSampler(examples, 64, TrainConfig(mosaic=0, **settings))


def test_focus_positions_crops_on_objects():
    assert len(create_sampler(batch=100).sample_batch(0).targets) < 30
    assert len(create_sampler(batch=100, focus=1).sample_batch(0).targets) > 90


@pytest.mark.parametrize("min_visible", [0.1, 0.5, 0.9])
def test_min_visible_drops_the_labels_of_smaller_fragments(min_visible):
    save_photo("a.png", make_scene(190, 190, [[80, 80, 110, 110]]))
    save_coco("labels.json", {"a.png": [{"bbox": [80, 80, 30, 30]}]}, size=(190, 190))
    examples = TrainDataset.load(api.load_dataset("labels.json").samples, ["tree"]).items
    config = TrainConfig(batch=400, mosaic=0, zoom_min=1, zoom_max=1, min_visible=min_visible)
    sizes_px = 64 * CropSampler(examples, 64, config).sample_batch(0).targets[:, 4:]
    assert min_visible - 1e-4 < sizes_px.prod(1).min() / 30**2 < min_visible + 0.08


@pytest.mark.parametrize(("name", "prefix"), [("crowns", "backbone.0."), ("yolo11n", "model.0.")])
def test_freeze_fixes_only_the_leading_layers(name, prefix):
    network = build_network(name, 1)
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    step = TrainStep(network, create_sampler(batch=2, freeze=1), torch.device("cpu"), 1, {})
    step.step(0)
    step.close()
    changed = [key for key, tensor in network.state_dict().items() if not tensor.equal(before[key])]
    assert any(key.startswith(prefix.replace("0", "1")) for key in changed)
    assert not any(key.startswith(prefix) for key in changed)
