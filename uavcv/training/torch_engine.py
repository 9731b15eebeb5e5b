"""Inference with a PyTorch network, for validation during training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from uavcv.core.model_card import ModelCard
from uavcv.models.decoding import DetectionHead, Float32Array
from uavcv.models.engines import Shape
from uavcv.models.loading import DetectorModel
from uavcv.models.network import Network
from uavcv.nn.onnx_export import InferenceModule


class _TorchEngine:
    """An `Engine` that runs a PyTorch module."""

    def __init__(self, module: InferenceModule) -> None:
        self._module = module.to(memory_format=torch.channels_last)

    def warm_up(self, shape: Shape) -> None:
        return

    @contextmanager
    def run(self, batch: Float32Array) -> Iterator[Sequence[Float32Array]]:
        device = next(self._module.parameters()).device
        with torch.inference_mode():
            outputs = self._module(torch.from_numpy(batch).to(device).permute(0, 3, 1, 2))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        yield [output.cpu().numpy() for output in outputs]


def make_torch_network(network: Any, card: ModelCard) -> Network:
    """Wrap a copy of `network` for single-threaded inference, without an ONNX export."""
    module = InferenceModule(network, card)
    shape = (1, 3, module.side_px, module.side_px)
    model = DetectorModel("the network", "", card, b"", DetectionHead.from_card(card), shape)
    return Network(model, _TorchEngine(module))
