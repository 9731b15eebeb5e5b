"""ONNX graph optimizations that preserve the outputs and reduce memory traffic on a CPU."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from uavcv.core.model_card import Normalization
from uavcv.models.graph_index import (
    GraphIndex,
    get_attributes,
    get_input_shape,
    make_transpose_node,
)


def make_input_channels_last(model: onnx.ModelProto) -> None:
    """Change the input to NHWC, the layout of decoded images and of CPU kernels."""
    value = model.graph.input[0]
    batch_size, _, rows, columns = get_input_shape(model)
    model.graph.node.insert(0, make_transpose_node(f"{value.name}.last", value.name, (0, 3, 1, 2)))
    sizes: list[str | int] = [batch_size or 1, rows or "rows", columns or "columns", 3]
    element_type = value.type.tensor_type.elem_type
    value.CopyFrom(helper.make_tensor_value_info(f"{value.name}.last", element_type, sizes))


def standardize_input(model: onnx.ModelProto, normalization: Normalization) -> None:
    """Make the graph compute (input - mean) / std, which it expects its caller to do."""
    value = model.graph.input[0]
    name, dtype = value.name, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    value.name = f"{name}.unit"
    for key, values in zip(("mean", "std"), normalization, strict=True):
        array = np.array(values, dtype).reshape(1, -1, 1, 1)
        model.graph.initializer.append(numpy_helper.from_array(array, f"{name}.{key}"))
    model.graph.node.insert(0, helper.make_node("Div", [f"{name}.centered", f"{name}.std"], [name]))
    model.graph.node.insert(
        0, helper.make_node("Sub", [value.name, f"{name}.mean"], [f"{name}.centered"])
    )


def remove_redundant_splits(model: onnx.ModelProto) -> None:
    """Replace both outputs of a Split with its input, where a Concat rejoins them."""
    graph_index = GraphIndex(model)
    for node in model.graph.node:
        split = (
            graph_index.get_producer(node.input[0], "Split") if node.op_type == "Concat" else None
        )
        is_same_axis = split and get_attributes(split).get("axis") == get_attributes(node).get(
            "axis"
        )
        if split and is_same_axis and list(split.output) == node.input[:2]:
            node.input[:2] = [split.input[0]]


def defer_upsampling(model: onnx.ModelProto) -> None:
    """Rewrite conv(concat(up(a), b)) as up(conv(a)) + conv(b), for 1 x 1 convolutions."""
    graph_index, nodes = GraphIndex(model), list[onnx.NodeProto]()
    for node in model.graph.node:
        nodes += _swap_conv_and_resize(node, graph_index, model) or [node]
    graph = model.graph
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def _swap_conv_and_resize(
    conv: onnx.NodeProto, graph_index: GraphIndex, model: onnx.ModelProto
) -> list[onnx.NodeProto] | None:
    concat = graph_index.get_producer(conv.input[0], "Concat") if conv.op_type == "Conv" else None
    resize = (
        concat and len(concat.input) == 2 and graph_index.get_producer(concat.input[0], "Resize")
    )
    if not concat or not resize or len(resize.input) != 3:  # A fourth would fix the channels.
        return None
    source = graph_index.get_silu_input(resize.input[0])
    layer = graph_index.to_conv_layer(conv, has_activation=False)
    source_layer = source and graph_index.to_conv_layer(source, has_activation=True)
    if (
        not layer
        or not source_layer
        or layer.kernel_size != 1
        or conv.input[1] not in graph_index.constants
    ):
        return None
    name = conv.output[0]
    weights = numpy_helper.to_array(graph_index.constants[conv.input[1]])
    weight_parts = {
        "coarse": weights[:, : len(source_layer.bias)],
        "fine": weights[:, len(source_layer.bias) :],
    }
    for key, weight_part in weight_parts.items():
        model.graph.initializer.append(numpy_helper.from_array(weight_part, f"{name}.{key}"))
    deferred_resize = helper.make_node(
        "Resize", [f"{name}.small", *resize.input[1:]], [f"{name}.large"]
    )
    deferred_resize.attribute.extend(resize.attribute)
    return [
        helper.make_node("Conv", [resize.input[0], f"{name}.coarse"], [f"{name}.small"]),
        deferred_resize,
        helper.make_node("Conv", [concat.input[1], f"{name}.fine", conv.input[2]], [f"{name}.own"]),
        helper.make_node("Add", [f"{name}.own", f"{name}.large"], [name]),
    ]


def fold_splits(model: onnx.ModelProto) -> None:
    """Rewrite split(silu(conv(x))) as one convolution for each part, which copies nothing."""
    graph_index, graph = GraphIndex(model), model.graph
    nodes = [new for node in graph.node for new in _fold_split(node, graph_index, model) or [node]]
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def _fold_split(
    split: onnx.NodeProto, graph_index: GraphIndex, model: onnx.ModelProto
) -> list[onnx.NodeProto] | None:
    attributes = get_attributes(split) if split.op_type == "Split" else {}
    conv = attributes.get("axis") == 1 and graph_index.get_silu_input(split.input[0])
    if not conv or not graph_index.to_conv_layer(conv, has_activation=True):
        return None
    sizes: Any = attributes.get("split")
    for name in map(graph_index.resolve_alias, split.input[1:]):
        if name not in graph_index.constants:
            return None
        sizes = numpy_helper.to_array(graph_index.constants[name])
    sections = len(split.output) if sizes is None else np.cumsum(sizes)[:-1]
    weights, biases = (
        np.array_split(
            numpy_helper.to_array(graph_index.constants[graph_index.resolve_alias(name)]), sections
        )
        for name in conv.input[1:]
    )
    nodes = []
    for name, *arrays in zip(split.output, weights, biases, strict=True):
        names = [f"{name}.weights", f"{name}.biases"]
        model.graph.initializer.extend(map(numpy_helper.from_array, arrays, names, strict=True))
        nodes += [
            helper.make_node("Conv", [conv.input[0], *names], [f"{name}.linear"]),
            helper.make_node("Sigmoid", [f"{name}.linear"], [f"{name}.gate"]),
            helper.make_node("Mul", [f"{name}.linear", f"{name}.gate"], [name]),
        ]
        nodes[-3].attribute.extend(conv.attribute)
    return nodes
