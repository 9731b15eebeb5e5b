"""Drone-YOLO (Zhang, 2023): YOLOv8 with RepVGG downsampling, sandwich fusion and a P2 head.

The paper's table of widths has misprints. These are the large model's widths times one factor,
which gives its parameter counts to within 1.5%.
"""

from typing import Any

from torch import Tensor, channels_last, fft, nn

from uavcv.nn.backend import DetectionModel, RepConv
from uavcv.nn.config import ModelConfig
from uavcv.nn.layers import replace_layer

# The factors of depth and of width. Unlike YOLOv8's, the width of P5 has no cap.
SCALES = {
    "nano": (0.33, 0.25),
    "tiny": (0.33, 0.33),
    "small": (0.33, 0.5),
    "medium": (0.67, 0.75),
    "large": (1.0, 1.0),
}
_WIDTHS = {1: 64, 2: 128, 3: 256, 4: 512, 5: 1024}
_DEPTHS = {2: 3, 3: 6, 4: 6, 5: 3}
_SANDWICH_KERNELS = {4: 7, 3: 15, 2: 33}


class _LargeDepthwise(nn.Conv2d):
    """A depthwise convolution by FFT, whose backward pass on a CPU is ten times as fast."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu):
            return super().forward(x)
        (rows, columns), padding = x.shape[2:], self.kernel_size[0] // 2
        size = rows + 2 * padding, columns + 2 * padding
        input_spectrum, kernel_spectrum = (
            fft.rfft2(tensor, size) for tensor in (x.float(), self.weight[:, 0].flip(1, 2))
        )
        output = fft.irfft2(input_spectrum * kernel_spectrum, size)[
            ..., padding:-padding:2, padding:-padding:2
        ]
        return output.to(x.dtype).contiguous(memory_format=channels_last)


def build_drone_yolo(scale: str, class_count: int, model_config: ModelConfig) -> Any:
    layers: list[list[Any]] = []

    def add_layer(
        source: int | list[int], module_name: str, *arguments: Any, repeats: int = 1
    ) -> int:
        layers.append([source, repeats, module_name, list(arguments)])
        return len(layers) - 1

    backbone = {1: add_layer(-1, "Conv", _WIDTHS[1], 3, 2)}
    downsampling = []
    for level, depth in _DEPTHS.items():
        downsampling.append(add_layer(-1, "Conv", _WIDTHS[level], 3, 2))
        backbone[level] = add_layer(-1, "C2f", _WIDTHS[level], True, repeats=depth)

    finest = 2 if model_config.p2 else 3
    top_down = {5: add_layer(-1, "SPPF", _WIDTHS[5], 5)}
    for level in range(4, finest - 1, -1):
        sources = [
            backbone[level],
            add_layer(top_down[level + 1], "nn.Upsample", None, 2, "nearest"),
        ]
        if model_config.sandwich:
            add_layer(
                backbone[level - 1], "DWConv", _WIDTHS[level - 1], _SANDWICH_KERNELS[level], 2
            )
            sources.insert(0, add_layer(-1, "Conv", _WIDTHS[level] // 4, 1))
        add_layer(sources, "Concat", 1)
        top_down[level] = add_layer(-1, "C2f", _WIDTHS[level], repeats=3)

    outputs = [top_down[finest]]
    for level in range(finest + 1, 6):
        add_layer([add_layer(-1, "Conv", _WIDTHS[level - 1], 3, 2), top_down[level]], "Concat", 1)
        outputs.append(add_layer(-1, "C2f", _WIDTHS[level], repeats=3))
    add_layer(outputs, "Detect", "nc")

    multipliers = dict(zip(("depth_multiple", "width_multiple"), SCALES[scale], strict=True))
    network = DetectionModel(
        {**multipliers, "nc": class_count, "backbone": layers, "head": []}, verbose=False
    )
    for index in downsampling if model_config.repvgg else ():
        conv = network.model[index].conv
        replace_layer(network, index, RepConv(conv.in_channels, conv.out_channels, 3, 2))
    for layer in network.model:
        if type(layer).__name__ == "DWConv" and (size := layer.conv.kernel_size[0]) > 7:
            width = layer.conv.groups
            layer.conv = _LargeDepthwise(width, width, size, 2, size // 2, groups=width, bias=False)
    return network
