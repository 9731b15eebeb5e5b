"""Preparation of a trained network for inference: layer fusion, normalization, ONNX export."""

import copy
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from uavcv.core.model_card import ModelCard
from uavcv.nn.architectures import is_detr
from uavcv.nn.onnx_graph import export_graph


class InferenceModule(nn.Module):
    """A fused network that maps RGB in [0, 1] to Ultralytics' center, size and scores by anchor."""

    def __init__(self, network: Any, card: ModelCard) -> None:
        super().__init__()
        self.network = network = copy.deepcopy(network).eval()
        self.side_px = card.tile_px if is_detr(network) else 0
        """The fixed input size, or 0 if it is dynamic."""
        if not is_detr(network):
            head = network.model[-1]
            head.export = True
            head.dynamic = True
            head.format = "onnx"
            head.xyxy = False
            if head.cv2 is None:  # Fused for end-to-end use: that head decodes the same way.
                head.cv2 = head.one2one_cv2
                head.cv3 = head.one2one_cv3
                head.one2one_cv2 = None
                head.cv4 = getattr(head, "one2one_cv4", None)
            head._end2end = False
            for name in ("anchors", "strides", "shape"):  # Cached by the last inference.
                vars(head).pop(name, None)
        network.fuse(verbose=False)
        # These differ between checkpoints of one architecture, which can share a traced graph.
        for name in ("args", "class_weights", "criterion", "names", "pt_path"):
            vars(network).pop(name, None)
        for layer in network.modules():
            if hasattr(layer, "forward_split"):  # One Split in the graph, in place of two Slices.
                layer.forward = layer.forward_split
            if isinstance(layer, nn.Upsample):
                layer.recompute_scale_factor = None  # Absent from old checkpoints.
        normalization = card.normalization
        self.affine = normalization and nn.Buffer(torch.from_numpy(normalization.affine))
        self.eval()

    def forward(self, rgb: torch.Tensor) -> Any:
        if self.affine is not None:
            gain, offset = self.affine.to(rgb.device)[..., None, None]
            rgb = rgb * gain + offset
        return self.network(rgb)


def export_onnx(network: Any, card: ModelCard, path: Path, image_size: int = 0) -> None:
    """Export with dynamic height and width, unless `image_size` or the network fixes them."""
    module = InferenceModule(network, card).cpu().to(memory_format=torch.contiguous_format)
    image_size = module.side_px or image_size
    # With equal sides, the exporter would take height and width to be one variable.
    input_shape = (1, 3, image_size or 4 * card.stride, image_size or 6 * card.stride)
    output_names = ["output0", "output1"] if card.task == "segment" else ["output0"]
    dynamic_axes = None if image_size else {2: "height", 3: "width"}
    model = export_graph(module, input_shape, "images", output_names, dynamic_axes)
    onnx.helper.set_model_props(model, card.to_metadata())
    path.write_bytes(model.SerializeToString())
