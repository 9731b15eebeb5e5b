"""PyTorch modules as ONNX graphs, through the `torch.export`-based exporter.

Tracing takes about ten seconds for a detector and does not depend on the weights. So the traced
graph is cached without them, and each later export of the same architecture only inserts its own.
"""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from torch import nn

from uavcv.core.archive import load_graph, save_graph
from uavcv.core.cache import get_cache_directory, load_or_compute
from uavcv.core.output_directory import compute_fingerprint
from uavcv.core.runtime import ignore_log_warnings

_OPSET_VERSION = 18
_CACHE_VERSION = 1
_BOOKKEEPING_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}


def export_graph(
    module: nn.Module,
    input_shape: Sequence[int],
    input_name: str,
    output_names: Sequence[str],
    dynamic_axes: Mapping[int, str] | None = None,
) -> onnx.ModelProto:
    """Export `module`, which takes one float32 tensor.

    Args:
        input_shape: The shape of the tensor that is traced.
        dynamic_axes: A name for each axis of the input whose size is not fixed.
    """
    # The exporter gives an invalid graph if a top-level buffer is named like an operator, as in
    # `mean`. Nesting prefixes every name.
    module = nn.Sequential(module).eval()
    options = {
        "input_names": [input_name],
        "output_names": output_names,
        "dynamic_shapes": [dynamic_axes] if dynamic_axes else None,
    }
    model = onnx.load_from_string(_load_or_trace(module, input_shape, options))
    weights = _get_weights(module)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            array = weights[initializer.name].numpy(force=True)
            initializer.CopyFrom(onnx.numpy_helper.from_array(array, initializer.name))
    return onnxscript.optimizer.optimize(model)


def _get_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return every parameter and buffer, by the name that the exporter gives its initializer."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def _load_or_trace(module: nn.Module, input_shape: Sequence[int], options: dict[str, Any]) -> bytes:
    return load_or_compute(
        get_cache_directory("graphs") / f"{_compute_key(module, input_shape, options)}.npz",
        lambda: _trace_graph(module, input_shape, options),
        lambda path: load_graph(path, _CACHE_VERSION)[0],
        lambda path, graph: save_graph(path, _CACHE_VERSION, graph),
    )


def _compute_key(module: nn.Module, *arguments: object) -> str:
    """Fingerprint all that decides the traced graph: code, attributes and weight shapes."""
    layers = dict(module.named_modules(remove_duplicate=False))
    source_paths = {Path(inspect.getfile(type(layer))) for layer in layers.values()}
    source_paths |= {*Path(__file__).parent.rglob("*.py"), Path(onnxscript.__file__)}
    attributes = [
        (name, type(layer), key, value.tolist() if torch.is_tensor(value) else value)
        for name, layer in layers.items()
        for key, value in vars(layer).items()
        if key not in _BOOKKEEPING_ATTRIBUTES
    ]
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in _get_weights(module).items()}
    return compute_fingerprint(
        sorted(source_paths), torch.__version__, attributes, shapes, arguments
    )


def _trace_graph(module: nn.Module, input_shape: Sequence[int], options: dict[str, Any]) -> bytes:
    """Return the serialized, unoptimized graph. The initializers of the weights are empty."""
    # The exporter logs each optional operator that it skips.
    with (
        ignore_log_warnings("torch.onnx"),
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
    ):
        program = torch.onnx.export(
            module,
            (torch.zeros(input_shape),),
            opset_version=_OPSET_VERSION,
            optimize=False,
            verbose=False,
            **options,
        )
    assert program
    model, weights = program.model_proto, _get_weights(module)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.ClearField("raw_data")
    graph = model.graph
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        item.ClearField("metadata_props")  # It holds stack traces, with this machine's paths.
    return model.SerializeToString()
