"""Rewrite a detector's ONNX graph to take a batch of windows and return only the candidates.

The result converts uint8 input, decodes boxes in float32 and applies the score thresholds, so that
neither float32 pixels nor dense outputs are transferred between the host and the GPU.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper, numpy_helper

from uavcv.models.engines import CPU, create_session, run_session
from uavcv.models.loading import DetectorModel


class _GraphBuilder:
    """Collects nodes. An input that is not a name becomes an initializer of `graph`."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        output, names = f"{self.prefix}.{len(self.nodes)}", list(inputs)
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                names[index] = f"{output}.{index}"
                array = np.asarray(value)
                array = array.astype(np.float32) if array.dtype.kind == "f" else array
                self.graph.initializer.append(numpy_helper.from_array(array, names[index]))
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output


class BatchGraph:
    """A graph from `split_head` without `sparse`, whose head has box branches."""

    def __init__(self, model: DetectorModel) -> None:
        self._level_count = len(model.head.branches)
        self._has_masks = bool(model.head.extra_branches)
        self._network = onnx.load_from_string(model.graph)
        self._input_type = self._network.graph.input[0].type.tensor_type.elem_type
        self.fixed_batch_size: int | None = model.input_shape[0] or 1
        """None if the graph takes any batch size."""
        # Exports have a constant batch size. Compare the results before relying on the rewrite.
        size = [length or 2 * model.card.stride for length in model.input_shape[2:]]
        pixels = np.random.default_rng(0).random((self.fixed_batch_size + 1, *size, 3))
        pixels = pixels.astype(helper.tensor_dtype_to_np_dtype(self._input_type))
        expected = _run_on_cpu(self._network, pixels[1:])
        self._strides = [size[0] // output.shape[1] for output in expected]
        self._bin_count = expected[self._level_count].shape[3] // 4
        rewritten = _make_batch_dynamic(self._network)
        try:
            actual = _run_on_cpu(rewritten, pixels)
        except RuntimeError:
            return
        if all(
            batched[1:].shape == single.shape and np.allclose(batched[1:], single, 1e-2, 1e-2)
            for batched, single in zip(actual, expected, strict=True)
        ):
            self._network, self.fixed_batch_size = rewritten, None

    def build(self, shape: tuple[int, int, int], dtype: DTypeLike, use_float16: bool) -> bytes:
        """Return the serialized graph for `shape`, which is (window count, rows, columns).

        Inputs: `window.N` (row, column, RGB) of `dtype`; `thresholds`, one pair per window.
        Outputs: each candidate's window index; its box, score, class and mask weights; and a
        segmenter's prototypes.
        """
        count, rows, columns = shape
        model = onnx.ModelProto()
        model.CopyFrom(self._network)
        if use_float16 and self._input_type == TensorProto.FLOAT:
            from onnxruntime.transformers.float16 import convert_float_to_float16

            model = convert_float_to_float16(model, min_positive_val=6e-8, keep_io_types=True)
        graph = model.graph
        input_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        inputs = [
            helper.make_tensor_value_info(f"window.{index}", input_type, [rows, columns, 3])
            for index in range(count)
        ]
        add = _GraphBuilder(graph, "preprocess")
        pixels = add("Concat", *(value.name for value in inputs), axis=0)
        pixels = add("Cast", add("Reshape", pixels, [*shape, 3]), to=TensorProto.FLOAT)
        if input_type == TensorProto.UINT8:
            pixels = add("Mul", pixels, 1 / 255)
        cast = helper.make_node("Cast", [pixels], [graph.input[0].name], to=self._input_type)
        nodes = [*add.nodes, cast, *graph.node]

        add = _GraphBuilder(graph, "postprocess")
        dense = [add("Cast", value.name, to=TensorProto.FLOAT) for value in graph.output]
        outputs = self._select_candidates(add, dense, shape)
        inputs += [helper.make_tensor_value_info("thresholds", TensorProto.FLOAT, [count, 2, 1, 1])]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph.CopyFrom(
            helper.make_graph(nodes + add.nodes, "batched", inputs, results, graph.initializer)
        )
        return model.SerializeToString()

    def _select_candidates(
        self, add: _GraphBuilder, dense: list[str], shape: tuple[int, int, int]
    ) -> list[str]:
        """Add the equivalent of `DetectionHead.decode`, and return the names of the outputs."""
        count, tables, selections, position_count = shape[0], [], [], 0
        min_scores, min_peak_scores = (
            add("Gather", "thresholds", [index], axis=1) for index in range(2)
        )
        for level, stride in enumerate(self._strides[: self._level_count]):
            rows, columns = shape[1] // stride, shape[2] // stride
            by_position = [count, rows * columns, -1]
            logits, distances, *masks = dense[level : 3 * self._level_count : self._level_count]
            class_ids = add("ArgMax", logits, axis=3)
            scores = add("Sigmoid", add("GatherElements", logits, class_ids, axis=3))
            score_map = add("Reshape", scores, [count, 1, rows, columns])
            maxima = add("MaxPool", score_map, kernel_shape=[3, 3], pads=[1] * 4)
            is_no_peak = add("Less", score_map, add("Max", maxima, min_peak_scores))
            # A NaN is not less than anything, so it is selected, and the caller can report it.
            is_selected = add("Not", add("And", add("Less", score_map, min_scores), is_no_peak))
            selections.append(add("Reshape", is_selected, by_position))
            if self._bin_count > 1:
                weights = add("Softmax", add("Reshape", distances, [-1, self._bin_count]), axis=1)
                distances = add("MatMul", weights, np.arange(float(self._bin_count))[:, None])
            offsets = add(
                "Mul", add("Reshape", distances, by_position), np.array([-1.0, -1, 1, 1]) * stride
            )
            centers = (np.indices((rows, columns)).reshape(2, -1).T + 0.5) * stride
            fields = [scores, add("Cast", class_ids, to=TensorProto.FLOAT), *masks]
            fields = [add("Reshape", field, by_position) for field in fields]
            boxes = add("Add", offsets, centers[:, [1, 0, 1, 0]])
            tables.append(add("Concat", boxes, *fields, axis=2))
            position_count += rows * columns
        table = add("Reshape", add("Concat", *tables, axis=1), [count * position_count, -1])
        indices = add("NonZero", add("Reshape", add("Concat", *selections, axis=1), [-1]))
        window_indices = add("Gather", np.arange(count).repeat(position_count), indices)
        return [window_indices, add("Gather", table, indices), *dense[-1:] * self._has_masks]


def _run_on_cpu(model: onnx.ModelProto, pixels: Any) -> list[Any]:
    session = create_session(model.SerializeToString(), CPU)
    return run_session(session, {model.graph.input[0].name: pixels})


def _make_batch_dynamic(original: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which each Reshape infers its first dimension, or copies it if it must."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    add = _GraphBuilder(graph, "batch")
    for node in graph.node:
        if node.op_type == "Reshape":
            other_sizes = add("Slice", node.input[1], [1], [2**31])
            smallest = add("ReduceMin", add("Concat", other_sizes, [1], axis=0))
            first_size = add("Where", add("Less", smallest, 0), [0], [-1])
            node.input[1] = add("Concat", first_size, other_sizes, axis=0)
            del node.attribute[:]  # `allowzero`
        add.nodes.append(node)
    graph.CopyFrom(
        helper.make_graph(add.nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    return model
