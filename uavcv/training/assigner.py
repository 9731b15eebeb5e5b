"""Assignment of ground truth objects to a YOLO's anchor points."""

from typing import Any

import torch
from torch import Tensor

# Ultralytics' 1e-9 exceeds the alignment metric of a small object, which is then never learned.
_EPSILON = 1e-30


def _rank_within_groups(groups: Tensor, values: Tensor) -> Tensor:
    """Return each value's rank within its group, where 0 is the highest value."""
    order = values.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    indices = torch.arange(len(order), device=order.device)
    return torch.empty_like(order).scatter_(
        0, order, indices - torch.searchsorted(groups[order], groups[order])
    )


def _contains_points(boxes: Tensor, points: Tensor, min_size: float) -> Tensor:
    """Return a (box, point) mask. A box is two corners, or a center, a size and an angle."""
    is_oriented = boxes.shape[1] == 5
    centers, sizes = boxes[:, :2], boxes[:, 2:4]
    if not is_oriented:
        centers, sizes = (centers + sizes) / 2, sizes - centers
    x, y = points[:, 0] - centers[:, :1], points[:, 1] - centers[:, 1:]
    if is_oriented:
        cosine, sine = boxes[:, 4:].cos(), boxes[:, 4:].sin()
        x, y = x * cosine + y * sine, y * cosine - x * sine
    half_sizes = sizes.clamp(min=min_size) / 2
    return (x.abs_() < half_sizes[:, :1]) & (y.abs_() < half_sizes[:, 1:])


class SparseAssigner:
    """Ultralytics' task-aligned assigner, evaluated only for anchor points inside an object.

    Ultralytics evaluates all pairs, which in a dense scene takes longer than the forward pass.
    """

    def __init__(self, base_assigner: Any) -> None:
        self.base_assigner = base_assigner

    @torch.no_grad()
    def __call__(
        self,
        scores: Tensor,
        boxes: Tensor,
        points: Tensor,
        classes: Tensor,
        padded_boxes: Tensor,
        valid_mask: Tensor,
    ) -> tuple[None, Tensor, Tensor, Tensor, Tensor]:
        """Return each anchor's target box, target scores, foreground flag and target index."""
        base_assigner, (batch_size, anchor_count, _) = self.base_assigner, scores.shape
        image_indices, slots = valid_mask[..., 0].nonzero().T
        true_boxes = padded_boxes[image_indices, slots]
        true_classes = classes[image_indices, slots, 0].long()
        is_inside = _contains_points(true_boxes, points, base_assigner.stride_val)
        object_indices, anchor_indices = is_inside.nonzero().T
        anchor_indices += image_indices[object_indices] * anchor_count

        ious = base_assigner.iou_calculation(
            true_boxes[object_indices], boxes.flatten(0, 1)[anchor_indices]
        )
        alignment = (
            scores.flatten(0, 1)[anchor_indices, true_classes[object_indices]]
            ** base_assigner.alpha
            * ious**base_assigner.beta
        )
        is_selected = _rank_within_groups(object_indices, alignment) < base_assigner.topk
        # An anchor selected by several objects is assigned to the one with the highest IoU.
        has_multiple_targets = (
            torch.bincount(anchor_indices[is_selected], minlength=batch_size * anchor_count)[
                anchor_indices
            ]
            > 1
        )
        is_selected = torch.where(
            has_multiple_targets, _rank_within_groups(anchor_indices, ious) == 0, is_selected
        )
        if base_assigner.topk2 != base_assigner.topk:
            is_selected &= (
                _rank_within_groups(object_indices, alignment * is_selected) < base_assigner.topk2
            )
        object_indices, anchor_indices, ious, alignment = (
            values[is_selected] for values in (object_indices, anchor_indices, ious, alignment)
        )

        def get_object_max(values: Tensor) -> Tensor:
            return values.new_zeros(len(slots)).scatter_reduce(0, object_indices, values, "amax")[
                object_indices
            ]

        target_scores = torch.zeros_like(scores)
        target_indices = slots.new_zeros(batch_size, anchor_count)
        target_scores.flatten(0, 1)[anchor_indices, true_classes[object_indices]] = (
            alignment * get_object_max(ious) / (get_object_max(alignment) + _EPSILON)
        )
        target_boxes = torch.zeros_like(boxes)
        is_foreground = torch.zeros_like(target_indices, dtype=torch.bool)
        target_boxes.flatten(0, 1)[anchor_indices] = true_boxes[object_indices]
        target_indices.view(-1)[anchor_indices] = slots[object_indices]
        is_foreground.view(-1)[anchor_indices] = True
        return None, target_boxes, target_scores, is_foreground, target_indices
