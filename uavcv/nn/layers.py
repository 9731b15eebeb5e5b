"""Layer replacement in an Ultralytics network that preserves the other state dict keys."""

from typing import Any

from torch import Tensor, nn

from uavcv.nn.backend import initialize_weights


def replace_layer(network: Any, index: int, layer: Any) -> None:
    layer.i, layer.f = index, network.model[index].f
    initialize_weights(layer)  # Sets the batch norm momentum.
    network.model[index] = layer


def append_attention(network: Any, index: int, attention: nn.Module) -> None:
    """Pass a layer's output through `attention`."""
    initialize_weights(attention)
    network.model[index].attention = attention
    network.model[index].register_forward_hook(_apply_attention)


def _apply_attention(layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return layer.attention(output)
