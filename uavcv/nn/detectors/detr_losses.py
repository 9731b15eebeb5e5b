"""Matching and losses for DETR set prediction.

Boxes are center and size, as fractions of the square crop.
"""

from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss
from torchvision import ops

UNASSIGNED = -1
"""The assignment of a query that matches no target."""
_ALPHA = 0.25
_CLASS_COST, _L1_WEIGHT, _GIOU_WEIGHT = 2, 5, 2


class Targets(NamedTuple):
    """The ground truth of a batch, with one row per object."""

    image_indices: Tensor
    class_ids: Tensor
    boxes: Tensor

    def get_rows(self, image_index: int) -> Tensor:
        return (self.image_indices == image_index).nonzero()[:, 0]


class Prediction(NamedTuple):
    """Tensors whose leading axes are (image, query)."""

    logits: Tensor
    boxes: Tensor
    is_active: Tensor
    """Inactive queries are excluded from losses."""

    @property
    def scores(self) -> Tensor:
        return self.logits.detach().amax(-1).sigmoid()


def to_xyxy(boxes: Tensor) -> Tensor:
    return ops.box_convert(boxes, "cxcywh", "xyxy")


def to_cxcywh(boxes: Tensor) -> Tensor:
    return ops.box_convert(boxes, "xyxy", "cxcywh")


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply `deltas` relative to each box's size, so that small boxes get small updates."""
    centers, sizes = boxes[..., :2], boxes[..., 2:]
    scales = deltas[..., 2:].clamp(-4, 4).exp()
    # The ONNX exporter fails on a clamp with one float and one integer bound.
    return torch.cat([centers + deltas[..., :2] * sizes, (sizes * scales).clamp(1e-4, 2.0)], -1)


def compute_paired_ious(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of corresponding rows."""
    first, second = to_xyxy(a), to_xyxy(b)
    intersection_sizes = first[:, 2:].minimum(second[:, 2:]) - first[:, :2].maximum(second[:, :2])
    intersection = intersection_sizes.clamp(min=0).prod(1)
    return intersection / (a[:, 2:].prod(1) + b[:, 2:].prod(1) - intersection)


def compute_giou_losses(a: Tensor, b: Tensor) -> Tensor:
    return ops.generalized_box_iou_loss(to_xyxy(a), to_xyxy(b), eps=1e-12)


@torch.no_grad()
def match_queries(prediction: Prediction, targets: Targets, max_matches: int = 1) -> Tensor:
    """Return each query's target index by Hungarian matching, up to `max_matches` per target."""
    assignments = torch.full_like(prediction.is_active, UNASSIGNED, dtype=torch.long)
    for image_index, (logits, boxes, is_active) in enumerate(zip(*prediction, strict=True)):
        queries, rows = is_active.nonzero()[:, 0], targets.get_rows(image_index)
        if not len(rows):
            continue
        probabilities = logits[queries][:, targets.class_ids[rows]].sigmoid().clamp(1e-6, 1 - 1e-6)
        focal = (1 - _ALPHA) * probabilities**2 * (1 - probabilities).log()
        focal -= _ALPHA * (1 - probabilities) ** 2 * probabilities.log()
        predicted_boxes, target_boxes = boxes[queries], targets.boxes[rows]
        costs = _CLASS_COST * focal + _L1_WEIGHT * torch.cdist(predicted_boxes, target_boxes, p=1)
        costs -= _GIOU_WEIGHT * ops.generalized_box_iou(
            to_xyxy(predicted_boxes), to_xyxy(target_boxes)
        )
        repeat_count = max(1, min(max_matches, len(queries) // len(rows)))
        query_indices, target_indices = linear_sum_assignment(
            costs.nan_to_num().repeat(1, repeat_count).cpu()
        )
        assignments[image_index, queries[query_indices]] = rows[target_indices % len(rows)]
    return assignments


def build_score_targets(
    prediction: Prediction, assignments: Tensor, targets: Targets, values: Tensor | float
) -> Tensor:
    """Return zeros, with `values` at the target class of each assigned query."""
    score_targets = torch.zeros_like(prediction.logits)
    image_indices, queries = (assignments != UNASSIGNED).nonzero().T
    score_targets[
        image_indices, queries, targets.class_ids[assignments[image_indices, queries]]
    ] = values
    return score_targets


def compute_quality_focal_losses(logits: Tensor, score_targets: Tensor) -> Tensor:
    entropies = binary_cross_entropy_with_logits(logits, score_targets, reduction="none")
    return entropies * (score_targets - logits.sigmoid()).square()


def compute_set_loss(
    prediction: Prediction, assignments: Tensor, targets: Targets, uses_quality_loss: bool
) -> Tensor:
    """Return DINO's focal, L1 and GIoU loss. With `uses_quality_loss`, score targets are IoUs."""
    is_positive = assignments != UNASSIGNED
    predicted_boxes, target_boxes = (
        prediction.boxes[is_positive],
        targets.boxes[assignments[is_positive]],
    )
    score_targets = build_score_targets(
        prediction,
        assignments,
        targets,
        compute_paired_ious(predicted_boxes.detach(), target_boxes) if uses_quality_loss else 1,
    )
    focal = compute_quality_focal_losses if uses_quality_loss else ops.sigmoid_focal_loss
    loss = focal(prediction.logits, score_targets)[prediction.is_active].sum()
    loss += _L1_WEIGHT * l1_loss(predicted_boxes, target_boxes, reduction="sum")
    return (loss + _GIOU_WEIGHT * compute_giou_losses(predicted_boxes, target_boxes).sum()) / max(
        1, len(predicted_boxes)
    )
