"""`crowns`: a detector for round objects of one scale, which needs few labels.

An ImageNet backbone feeds a single map at stride 8, so every crown trains the same small head.
Objects may be up to about 240 px across.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from uavcv.nn.backend import Detect, DetectionLoss
from uavcv.nn.pretrained import create_timm_model, standardize_input

BACKBONE = "mobilenetv3_large_100.ra_in1k"
WIDTH = 64
# Crown boundaries are ambiguous, so the IoU has a lower exponent than YOLO's 6.
_IOU_EXPONENT = 2.0


def make_conv_block(in_channels: int, kernel_size: int, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, WIDTH, kernel_size, 1, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True))


class CrownDetector(nn.Module):
    """A detector with the attributes that Ultralytics' loss reads: `model`, `args`, `stride`."""

    def __init__(self, class_count: int, pretrained: bool) -> None:
        super().__init__()
        classifier = create_timm_model(BACKBONE, pretrained)
        stages = list(classifier.blocks)
        self.backbone = nn.ModuleList(  # Ending at strides 8, 16 and 32.
            [
                nn.Sequential(classifier.conv_stem, classifier.bn1, *stages[:3]),
                nn.Sequential(*stages[3:5]),
                stages[5][:2],  # The last block is 25% of the weights and adds little accuracy.
            ]
        )
        self.lateral = nn.ModuleList(make_conv_block(width, 1) for width in (40, 112, 160))
        self.mixing = nn.ModuleList(make_conv_block(WIDTH, 3) for _ in range(3))
        Detect.legacy = False  # Building a YOLOv8 sets this for every later head.
        head = Detect(class_count, ch=[WIDTH])
        head.stride = self.stride = torch.tensor([8.0])
        head.bias_init()
        self.model = nn.ModuleList([head])
        self.args = SimpleNamespace(box=5.0, cls=2.0, dfl=1.0)

    def forward(self, rgb: torch.Tensor) -> Any:
        return self.model[0]([self.merge_levels(rgb)])

    def merge_levels(self, rgb: torch.Tensor) -> torch.Tensor:
        """Return the input of the head, at stride 8."""
        feature_maps = [standardize_input(rgb)]
        for stage in self.backbone:
            feature_maps.append(stage(feature_maps[-1]))
        merged = self.mixing[2](self.lateral[2](feature_maps[3]))
        for level in (1, 0):
            coarser = nn.functional.interpolate(merged, scale_factor=2)
            merged = self.mixing[level](self.lateral[level](feature_maps[level + 1]) + coarser)
        return merged

    def init_criterion(self) -> Any:
        criterion = DetectionLoss(self)
        criterion.assigner.beta = _IOU_EXPONENT
        return criterion

    def fuse(self, verbose: bool = False) -> None:
        """Fold the head's batch norms, as Ultralytics does; the ONNX exporter folds the others."""
        layers: list[Any] = list(self.model.modules())
        for layer in layers:
            if hasattr(layer, "forward_fuse"):
                layer.conv = fuse_conv_bn_eval(layer.conv, layer.bn)
                layer.bn = nn.Identity()
