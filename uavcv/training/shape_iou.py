"""Shape-IoU (Zhang and Zhang, 2023), in place of a YOLO's CIoU loss."""

from typing import Any

import torch
from torch import Tensor

from uavcv.nn.backend import BboxLoss


def compute_shape_iou_losses(predictions: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Return the loss of each x0, y0, x1, y1 row. With `scale` 0, the target's shape has no effect.

    >>> predictions, targets = torch.tensor([[7.0, 7, 17, 15]]), torch.tensor([[2.0, 8, 18, 12]])
    >>> [round(compute_shape_iou_losses(predictions, targets, scale).item(), 5) for scale in (0, 1)]
    [0.64778, 0.67155]
    """
    top_left, bottom_right = predictions.chunk(2, 1)
    target_top_left, target_bottom_right = targets.chunk(2, 1)
    size = bottom_right - top_left
    target_size = (target_bottom_right - target_top_left).clamp(min=1e-7)
    intersection = (
        (bottom_right.minimum(target_bottom_right) - top_left.maximum(target_top_left))
        .clamp(min=0)
        .prod(1)
    )
    iou = intersection / (size.prod(1) + target_size.prod(1) - intersection)
    # The weights are swapped: a tall box is penalized more for an error in x or in width.
    weights = (2 * target_size**scale / (target_size**scale).sum(1, keepdim=True)).flip(1)
    diagonal = (
        (bottom_right.maximum(target_bottom_right) - top_left.minimum(target_top_left))
        .square()
        .sum(1)
    )
    distance = (
        weights * ((top_left + bottom_right - target_top_left - target_bottom_right) / 2).square()
    ).sum(1) / diagonal
    shape_errors = weights * (size - target_size).abs() / size.maximum(target_size)
    return 1 - iou + distance + ((1 - torch.exp(-shape_errors)) ** 4).sum(1) / 2


class ShapeIouLoss(BboxLoss):
    def __init__(self, bin_count: int, scale: float) -> None:
        super().__init__(bin_count)
        self.scale = scale

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, predictions, _, targets, scores, score_sum, is_foreground = arguments[:7]
        losses = compute_shape_iou_losses(
            predictions[is_foreground], targets[is_foreground], self.scale
        )
        return (losses * scores[is_foreground].sum(-1)).sum() / score_sum, super().forward(
            *arguments
        )[1]
