"""Removal of the box decoding from an ONNX detector.

That decoding runs for every anchor, limits the detection count in some exports, and is imprecise
in bfloat16. `DetectionHead` replaces it, in float32 and only for anchors above the threshold.
"""

import re
from pathlib import Path

import onnx

from uavcv.core.model_card import ModelCard
from uavcv.models import graph_rewrite
from uavcv.models.decoding import AngleEncoding, DetectionHead
from uavcv.models.graph_index import GraphIndex, make_transpose_node

# Ultralytics' names for the last layer of each level's box (2), class (3) and mask or angle (4)
# branch.
_LAST_LAYER_PATTERN = re.compile(r"cv([234])\.(\d+)\.2\.weight$")
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def load_onnx(path: Path) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return the model, which takes RGB from 0 to 1, and its metadata."""
    model = onnx.load(path, format="protobuf")
    graph, constant_names = model.graph, {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in graph.input if value.name not in constant_names]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        raise ValueError("its input is not a single batch of images")
    if inputs[0].type.tensor_type.elem_type not in _FLOAT_TYPES:
        raise ValueError("its input is not float32 or float16; export it without preprocessing")
    del graph.input[:]  # Early exporters also list the weights as inputs.
    graph.input.extend(inputs)
    metadata = {item.key: item.value for item in model.metadata_props}
    if "standardization_mean" in metadata and (
        normalization := ModelCard.from_metadata(metadata, ["object"]).normalization
    ):
        graph_rewrite.standardize_input(model, normalization)
    return model, metadata


def split_head(model: onnx.ModelProto, card: ModelCard, sparse: bool) -> DetectionHead:
    """Rewrite `model` to take channels-last input and omit decoding, and return the decoder.

    With `sparse`, the head also evaluates the box branches, which are 20% of YOLO11n's CPU time,
    almost all of it for background anchors. An unrecognized architecture keeps its own decoding.
    """
    graph_rewrite.make_input_channels_last(model)
    if sparse:  # On a CPU, copying the parts takes a tenth of the time.
        graph_rewrite.fold_splits(model)
    graph_rewrite.remove_redundant_splits(model)
    graph_rewrite.defer_upsampling(model)
    graph_index = GraphIndex(model)
    used_names = graph_index.find_dependencies([model.graph.output[0].name])
    last_layers: dict[str, dict[int, onnx.NodeProto]] = {"2": {}, "3": {}, "4": {}}
    for node in model.graph.node:
        is_used_conv = node.op_type == "Conv" and node.output[0] in used_names
        if is_used_conv and (
            match := _LAST_LAYER_PATTERN.search(graph_index.resolve_alias(node.input[1]))
        ):
            last_layers[match[1]][int(match[2])] = node
    if not last_layers["2"] or last_layers["2"].keys() != last_layers["3"].keys():
        return DetectionHead.from_card(card)
    class_count, is_oriented = len(card.classes), card.task == "obb"
    class_weights = graph_index.constants.get(
        graph_index.resolve_alias(last_layers["3"][0].input[1])
    )
    if class_weights and class_weights.dims[0] != class_count:
        raise ValueError(f"it has {class_weights.dims[0]} classes, but {class_count} class names")
    boxes, extras = (
        [
            graph_index.extract_tail_layers(last_node, 3 if sparse else 0)
            for _, last_node in sorted(last_layers[type_id].items())
        ]
        for type_id in "24"
    )
    outputs = [last_node.output[0] for _, last_node in sorted(last_layers["3"].items())]
    outputs += [input_name for input_name, _ in boxes + extras]
    outputs += [model.graph.output[1].name] if extras and not is_oriented else []
    angle_encoding = _find_angle_encoding(model, last_layers["4"][0]) if is_oriented else None
    used_names = graph_index.find_dependencies(outputs)
    names = [f"result.{n}" for n in range(len(outputs))]
    nodes = [node for node in model.graph.node if used_names.intersection(node.output)]
    nodes += [make_transpose_node(*pair, (0, 2, 3, 1)) for pair in zip(outputs, names, strict=True)]
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in used_names]
    type_id = model.graph.input[0].type.tensor_type.elem_type
    results = [onnx.helper.make_tensor_value_info(name, type_id, None) for name in names]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "cut", model.graph.input, results, tensors))
    return DetectionHead(
        [layers for _, layers in boxes],
        class_count,
        [layers for _, layers in extras],
        angle_encoding=angle_encoding,
    )


def _find_angle_encoding(model: onnx.ModelProto, last_layer: onnx.NodeProto) -> AngleEncoding:
    """Return "logit" if a sigmoid follows an angle branch, after only changes of shape or type."""
    names = set(last_layer.output)
    for node in model.graph.node:  # They are sorted topologically.
        if node.op_type in ("Reshape", "Concat", "Cast") and names.intersection(node.input):
            names.update(node.output)
        elif node.op_type == "Sigmoid" and node.input[0] in names:
            return "logit"
    return "radians"
