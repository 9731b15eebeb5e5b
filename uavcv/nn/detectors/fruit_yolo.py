"""The fallen-fruit paper's YOLO12n, with a BiFPN neck and attention after each backbone stage.

The paper does not say where its modules go. This placement gives its parameter count.
"""

from typing import Any

import torch
from torch import Tensor, nn

from uavcv.nn.attention import ATTENTION_MODULES
from uavcv.nn.backend import DetectionModel, yaml_model_load
from uavcv.nn.config import ModelConfig
from uavcv.nn.layers import append_attention, replace_layer

# The paper's baseline is YOLOv12-turbo, whose first two downsampling layers are grouped.
_GROUPS = {1: 2, 3: 4}
_STAGES = (2, 4, 6, 8)
_BACKBONE_P4, _BOTTOM_UP_P4 = 6, 16


class WeightedConcat(nn.Module):
    """BiFPN's fast normalized fusion, by concatenation: a sum would need equal widths."""

    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(input_count))

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        normalized_weights = self.weights.relu() / (self.weights.relu().sum() + 1e-4)
        return torch.cat(
            [
                feature_map * normalized_weights[index]
                for index, feature_map in enumerate(feature_maps)
            ],
            1,
        )


def build_fruit_yolo(class_count: int, model_config: ModelConfig) -> Any:
    model_yaml = yaml_model_load("yolo12n.yaml")
    layers = model_yaml["backbone"] + model_yaml["head"]
    for index, groups in _GROUPS.items():
        layers[index][3] += [None, groups]
    if model_config.bifpn:
        layers[_BOTTOM_UP_P4][0].append(_BACKBONE_P4)
    network = DetectionModel(model_yaml, nc=class_count, verbose=False)
    for index, (sources, _, module_name, _) in enumerate(layers):
        if model_config.bifpn and module_name == "Concat":
            replace_layer(network, index, WeightedConcat(len(sources)))
    for index in _STAGES if model_config.attention in ATTENTION_MODULES else ():
        channels = network.model[index].cv2.conv.out_channels
        append_attention(network, index, ATTENTION_MODULES[model_config.attention](channels))
    return network
