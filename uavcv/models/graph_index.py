"""Lookup and traversal of the nodes of an ONNX graph."""

import numpy as np
import onnx
from onnx import numpy_helper

from uavcv.models.decoding import ConvLayer


class GraphIndex:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def get_producer(self, name: str, operator_type: str) -> onnx.NodeProto | None:
        node = self.producers.get(name)
        return node if node and node.op_type == operator_type else None

    def resolve_alias(self, name: str) -> str:
        while name in self.producers and self.producers[name].op_type in ("Identity", "Cast"):
            name = self.producers[name].input[0]
        return name

    def find_dependencies(self, outputs: list[str]) -> set[str]:
        """Return the names of all values that `outputs` depend on."""
        names, unvisited = set(), list(outputs)
        while unvisited:
            if (name := unvisited.pop()) not in names:
                names.add(name)
                unvisited += self.producers[name].input if name in self.producers else ()
        return names

    def to_conv_layer(self, conv: onnx.NodeProto, has_activation: bool) -> ConvLayer | None:
        """Return `conv` as a `ConvLayer`, or None if its attributes are unsupported."""
        tensors = [self.constants.get(self.resolve_alias(name)) for name in conv.input[1:]]
        arrays = [numpy_helper.to_array(t).astype(np.float32) for t in tensors if t is not None]
        if conv.op_type != "Conv" or len(arrays) != 2:
            return None
        (weights, bias), size = arrays, arrays[0].shape[-1]
        supported_attributes = {
            "group": 1,
            "strides": [1, 1],
            "dilations": [1, 1],
            "pads": [size // 2] * 4,
        }
        node_attributes = get_attributes(conv)
        if size not in (1, 3) or any(
            node_attributes.get(key, value) != value for key, value in supported_attributes.items()
        ):
            return None
        return ConvLayer(
            weights.transpose(2, 3, 1, 0).reshape(-1, len(bias)), bias, size, has_activation
        )

    def get_silu_input(self, name: str) -> onnx.NodeProto | None:
        """Return the node that produces x if `name` is x * sigmoid(x), else None."""
        if not (product := self.get_producer(name, "Mul")):
            return None
        value, gate = (self.producers.get(operand) for operand in product.input)
        is_silu = gate and gate.op_type == "Sigmoid" and gate.input[0] == product.input[0]
        return value if is_silu else None

    def extract_tail_layers(
        self, last_node: onnx.NodeProto, depth: int
    ) -> tuple[str, list[ConvLayer]]:
        """Return the input name and the layers of up to `depth` final convolutions of a branch."""
        input_name, layers = last_node.output[0], list[ConvLayer]()
        node: onnx.NodeProto | None = last_node
        while (
            len(layers) < depth and node and (conv_layer := self.to_conv_layer(node, bool(layers)))
        ):
            input_name, layers = node.input[0], [conv_layer, *layers]
            node = self.get_silu_input(input_name)
        return input_name, layers


def make_transpose_node(source: str, result: str, order: tuple[int, ...]) -> onnx.NodeProto:
    return onnx.helper.make_node("Transpose", [source], [result], perm=order)


def get_input_shape(model: onnx.ModelProto) -> tuple[int, ...]:
    """Return (batch, channels, height, width), with 0 for a dynamic axis."""
    return tuple(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)


def get_attributes(node: onnx.NodeProto) -> dict[str, object]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
