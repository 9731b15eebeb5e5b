"""A module that combines a network with its loss function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from uavcv.core.errors import UavcvError, describe_error
from uavcv.nn.architectures import is_detr
from uavcv.nn.backend import RotatedTaskAlignedAssigner, TaskAlignedAssigner
from uavcv.training.assigner import SparseAssigner
from uavcv.training.config import TrainConfig
from uavcv.training.cuda_graph import GraphedForward
from uavcv.training.shape_iou import ShapeIouLoss


class Criterion(nn.Module):
    def __init__(self, network: Any, config: TrainConfig, in_bfloat16: bool) -> None:
        super().__init__()
        self.network, self.in_bfloat16 = network, in_bfloat16
        self.criterion: Any = None if is_detr(network) else network.init_criterion()
        self.use_cuda_graph = False
        """If True, the next call captures the network, with the input shape of that call."""
        self._graphed: Callable[[Tensor], Any] | None = None
        heads = () if is_detr(network) else ("one2many", "one2one")  # An end-to-end YOLO has both.
        criteria: set[Any] = {getattr(self.criterion, head, self.criterion) for head in heads}
        for criterion in criteria:
            # A segmenter has an assigner of its own.
            if type(criterion.assigner) in (TaskAlignedAssigner, RotatedTaskAlignedAssigner):
                criterion.assigner = SparseAssigner(criterion.assigner)
            if config.shape_iou:
                criterion.bbox_loss = ShapeIouLoss(criterion.reg_max, config.shape_scale)

    def forward(self, rgb: Tensor, targets: Tensor, masks: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the total loss of a `Batch`, and the loss terms per crop."""
        rgb = rgb.permute(0, 3, 1, 2)
        image_indices, classes = targets.T[:2]
        boxes = targets[:, 2:]
        if self.criterion is None:
            from uavcv.nn.detectors.detr_losses import Targets  # Deferred: it loads torchvision.

            with self._make_autocast(rgb):
                loss_terms = self.network.compute_losses(
                    rgb, Targets(image_indices.long(), classes.long(), boxes)
                )
            loss = len(rgb) * torch.stack(list(loss_terms.values())).sum()
            return loss, {name: term.detach() for name, term in loss_terms.items()}
        if self.use_cuda_graph and not self._graphed:
            try:
                self._graphed = GraphedForward(self._predict, self.network, rgb)
            except RuntimeError as error:
                raise UavcvError(
                    f"CUDA graph capture failed: {describe_error(error)};"
                    " unset UAVCV_CUDA_GRAPHS and rerun with --resume"
                ) from error
        labels = {"batch_idx": image_indices, "cls": classes, "bboxes": boxes, "masks": masks}
        loss, loss_terms = self.criterion((self._graphed or self._predict)(rgb), labels)
        return loss.sum(), {name.removesuffix("_loss"): term for name, term in loss_terms.items()}

    def _make_autocast(self, rgb: Tensor) -> torch.autocast:
        # A CUDA graph must recompute the bfloat16 weights in each replay.
        return torch.autocast(
            rgb.device.type, torch.bfloat16, self.in_bfloat16, cache_enabled=not self.use_cuda_graph
        )

    def _predict(self, rgb: Tensor) -> dict[str, Any]:
        with self._make_autocast(rgb):
            outputs = self.network(rgb)
        return _to_float32(outputs)


def _to_float32(outputs: dict[str, Any]) -> dict[str, Any]:
    """Convert to float32: the loss uses pixel coordinates, for which bfloat16 is too coarse.

    It reads only the shapes of the feature maps.
    """
    if "one2many" in outputs:
        return {name: _to_float32(head) for name, head in outputs.items()}
    converted = {name: output.float() for name, output in outputs.items() if name != "feats"}
    return converted | {"feats": [feature_map.detach() for feature_map in outputs["feats"]]}
