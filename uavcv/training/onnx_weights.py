"""Restores a trainable network from an ONNX file, so that a bundled model needs no checkpoint.

The export folds each batch norm into the convolution before it. `embed_batch_norms` adds the batch
norms' tensors to the file, about 2% of its size, and `load_network` unfolds them again.
"""

from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import nn

from uavcv.core.errors import wrap_read_errors
from uavcv.core.model_card import ModelCard
from uavcv.models import graph
from uavcv.models.graph_index import GraphIndex
from uavcv.nn.architectures import build_network
from uavcv.nn.config import CROWNS

_PREFIX = "batch_norm/"


def _get_norm_tensors(norm: Any) -> list[torch.Tensor]:
    return [norm.weight, norm.bias, norm.running_mean, norm.running_var]


def _trace_layers(network: nn.Module) -> list[tuple[Any, Any]]:
    """Return each convolution with the batch norm that follows it or None, in execution order."""
    calls: list[nn.Module] = []
    hooks = [
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
        for module in network.modules()
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d)
    ]
    with torch.no_grad():
        network.eval()(torch.zeros(1, 3, 64, 64))
    for hook in hooks:
        hook.remove()
    return [
        (module, successor if isinstance(successor, nn.BatchNorm2d) else None)
        for module, successor in zip(calls, [*calls[1:], None], strict=True)
        if isinstance(module, nn.Conv2d)
    ]


def embed_batch_norms(network: nn.Module, model: onnx.ModelProto) -> None:
    """Add the batch norms of `network` to `model`, its export, as unused initializers."""
    for index, (_, norm) in enumerate(_trace_layers(network)):
        if norm:
            values = torch.stack(_get_norm_tensors(norm)).numpy(force=True)
            model.graph.initializer.append(numpy_helper.from_array(values, f"{_PREFIX}{index}"))


@torch.no_grad()
def load_network(path: Path) -> tuple[Any, ModelCard]:
    """Return the network and the card of an ONNX file that went through `embed_batch_norms`."""
    with wrap_read_errors(path, "starting weights"):
        model, metadata = graph.load_onnx(path)
        card = ModelCard.from_metadata(metadata)
        tensors = {
            tensor.name: torch.tensor(numpy_helper.to_array(tensor))
            for tensor in model.graph.initializer
        }
        if card.architecture != CROWNS or f"{_PREFIX}0" not in tensors:
            raise ValueError("it holds no batch norms; pass the .pt that was written beside it")
        network, graph_index = build_network(CROWNS, len(card.classes)), GraphIndex(model)
        nodes = [node for node in model.graph.node if node.op_type == "Conv"]
        for index, (convolution, norm) in enumerate(_trace_layers(network)):
            weight, *bias = (
                tensors[graph_index.resolve_alias(name)] for name in nodes[index].input[1:]
            )
            if norm:
                for target, values in zip(
                    _get_norm_tensors(norm), tensors[f"{_PREFIX}{index}"], strict=True
                ):
                    target.copy_(values)
                scale = norm.weight / (norm.running_var + norm.eps).sqrt()
                weight = (weight / scale[:, None, None, None]).nan_to_num(0, 0, 0)
            elif bias:
                convolution.bias.copy_(bias[0])
            convolution.weight.copy_(weight)
    return network, card
