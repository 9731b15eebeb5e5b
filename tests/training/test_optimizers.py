"""Muon against PyTorch's optimizers, and the choice of the default optimizer."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from uavcv.core.model_card import ModelCard
from uavcv.training.config import TrainConfig
from uavcv.training.optimizers import build_optimizer
from uavcv.training.presets import PRESETS, Preset
from uavcv.training.resume import InitialWeights


@pytest.mark.parametrize("shape", [(16, 32, 3), (64, 16, 1)])
def test_muon_matches_pytorch_on_flattened_kernels(shape):
    torch.manual_seed(0)
    output_count, input_count, kernel_size = shape
    layer = nn.Conv2d(input_count, output_count, kernel_size).to(memory_format=torch.channels_last)
    initial = layer.weight.detach().flatten(1).clone()
    matrix, bias = nn.Parameter(initial.clone()), copy.deepcopy(layer.bias)
    optimizers = [
        build_optimizer(layer, TrainConfig(optimizer="muon", weight_decay=0.5)),
        # PyTorch's updates have a root mean square of 0.2 times its learning rate.
        torch.optim.Muon([matrix], 0.005, 0.2, 0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], weight_decay=0),
    ]
    for group in (*optimizers[0].param_groups, *optimizers[2].param_groups):
        group["lr"] = 0.002
    for _ in range(5):
        layer.weight.grad, layer.bias.grad = map(torch.randn_like, (layer.weight, bias))
        matrix.grad, bias.grad = layer.weight.grad.flatten(1).clone(), layer.bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    error = (layer.weight.flatten(1) - matrix).norm() / (matrix - initial).norm()
    assert error < 0.03  # PyTorch computes in bfloat16.
    torch.testing.assert_close(layer.bias, bias)


@pytest.mark.parametrize(
    ("architecture", "path", "preset", "overrides", "expected"),
    [
        ("yolo11n", None, Preset(), {}, "muon"),
        ("drone-yolo-nano", None, Preset(), {}, "muon"),
        ("yolo11n", None, Preset(), {"optimizer": "adam"}, "adam"),
        ("yolo11n", Path("yolo11n.pt"), Preset(), {}, "adamw"),
        ("yolo11n", None, PRESETS["wildfire"], {}, "adamw"),
        ("ddq", None, Preset(), {}, "adamw"),
    ],
)
def test_muon_is_the_default_only_for_a_random_yolo(
    architecture, path, preset, overrides, expected
):
    weights = InitialWeights(architecture, path, None, ModelCard(()), is_random=not path)
    assert weights.resolve_configs(preset, overrides)[0].optimizer == expected
