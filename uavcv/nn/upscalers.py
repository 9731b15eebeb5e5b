"""ONNX export of pretrained super-resolution models."""

from pathlib import Path
from typing import Any

import safetensors.torch
import spandrel
import torch
from torch import nn

from uavcv.nn.onnx_graph import export_graph

_ARCHITECTURES = ("ESRGAN", "Compact")


class _ChannelsLastWrapper(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def load_upscaler(path: Path) -> Any:
    """Load a state dict, unpickling only tensors. spandrel's loader would also run TorchScript."""
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        state = (
            safetensors.torch.load_file(path)
            if is_safetensors
            else torch.load(path, "cpu", weights_only=True)
        )
        model = spandrel.ModelLoader().load_from_state_dict(spandrel.canonicalize_state_dict(state))
    except Exception:
        raise ValueError("it is damaged, or holds more than an upscaler's tensors") from None
    if model.architecture.id not in _ARCHITECTURES or (
        model.input_channels,
        model.output_channels,
    ) != (3, 3):
        raise ValueError(
            f"it is {model.architecture.name}, and not ESRGAN or its compact form for RGB"
        )
    return model


def export_upscaler(path: Path) -> tuple[bytes, int]:
    """Return an ONNX graph for channels-last RGB of any size, and its scale factor."""
    model = load_upscaler(path)
    module = _ChannelsLastWrapper(model.model.float()).eval()
    dynamic_axes = {1: "height", 2: "width"}
    graph = export_graph(module, (1, 8, 12, 3), "small", ["large"], dynamic_axes)
    return graph.SerializeToString(), model.scale
