"""ATSS (Zhang et al., 2020), as an auxiliary head of Co-DETR."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision import ops

from uavcv.nn.detectors.detr import PRIOR_LOGIT, generate_anchors
from uavcv.nn.detectors.detr_losses import (
    UNASSIGNED,
    Prediction,
    Targets,
    apply_deltas,
    build_score_targets,
    compute_giou_losses,
    to_xyxy,
)

_ANCHOR_SCALE, _CANDIDATES_PER_LEVEL = 8, 9
_DELTA_STDS = (0.1, 0.1, 0.2, 0.2)


def _compute_edge_distances(centers: Tensor, boxes: Tensor) -> Tensor:
    """Return the distances from points to the left, top, right and bottom edges of `boxes`."""
    edges = to_xyxy(boxes)
    return torch.cat([centers - edges[..., :2], edges[..., 2:] - centers], -1)


def assign_anchors(anchor_boxes: Tensor, level_sizes: list[int], boxes: Tensor) -> Tensor:
    """Return the index of each anchor's box, or `UNASSIGNED`.

    A box's candidates are the nearest anchors of each level. Those inside it are assigned if their
    IoU is at least one standard deviation above the candidates' mean.
    """
    ious = ops.box_iou(to_xyxy(anchor_boxes), to_xyxy(boxes))
    distances = torch.cdist(anchor_boxes[:, :2], boxes[:, :2]).split(level_sizes)
    nearest = [
        level.topk(min(_CANDIDATES_PER_LEVEL, len(level)), 0, largest=False).indices
        + sum(level_sizes[:n])
        for n, level in enumerate(distances)
    ]
    candidates = torch.cat(nearest)
    candidate_ious = ious.gather(0, candidates)
    is_inside = _compute_edge_distances(anchor_boxes[candidates][..., :2], boxes).amin(-1) > 0
    positive_ious = candidate_ious * (
        is_inside & (candidate_ious >= candidate_ious.mean(0) + candidate_ious.std(0))
    )
    best_ious, assignments = torch.zeros_like(ious).scatter(0, candidates, positive_ious).max(1)
    return assignments.where(best_ious > 0, UNASSIGNED)


class AtssHead(nn.Module):
    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()

        def make_tower(channel_count: int, bias: float) -> nn.Module:
            output_layer: Any = nn.Conv2d(width, channel_count, 3, padding=1)
            nn.init.normal_(output_layer.weight, std=0.01)
            nn.init.constant_(output_layer.bias, bias)
            hidden_layer = nn.Conv2d(width, width, 3, padding=1, bias=False)
            return nn.Sequential(hidden_layer, nn.GroupNorm(32, width), nn.ReLU(), output_layer)

        self.classes = make_tower(class_count, PRIOR_LOGIT)
        self.boxes = make_tower(5, 0)

    def forward(
        self, feature_maps: list[Tensor], targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss and, for each image, the anchors and their target indices."""
        logits, regression = (
            torch.cat([tower(level).flatten(2) for level in feature_maps], 2).transpose(1, 2)
            for tower in (self.classes, self.boxes)
        )
        anchor_boxes = generate_anchors(feature_maps, _ANCHOR_SCALE).expand(len(logits), -1, -1)
        assignments = torch.full(anchor_boxes.shape[:2], UNASSIGNED, device=anchor_boxes.device)
        level_sizes = [level[0, 0].numel() for level in feature_maps]
        for image_index in targets.image_indices.unique().tolist():
            rows = targets.get_rows(image_index)
            image_assignments = assign_anchors(anchor_boxes[0], level_sizes, targets.boxes[rows])
            assignments[image_index] = rows[image_assignments].where(
                image_assignments != UNASSIGNED, UNASSIGNED
            )

        is_positive = assignments != UNASSIGNED
        positive_anchors = anchor_boxes[is_positive]
        target_boxes = targets.boxes[assignments[is_positive]]
        deltas = regression[is_positive]
        left_top, right_bottom = _compute_edge_distances(
            positive_anchors[:, :2], target_boxes
        ).split(2, 1)
        centerness = (
            (left_top.minimum(right_bottom) / left_top.maximum(right_bottom)).prod(1).sqrt()
        )
        score_targets = build_score_targets(
            Prediction(logits, anchor_boxes, is_positive), assignments, targets, 1
        )
        loss = ops.sigmoid_focal_loss(logits, score_targets, reduction="sum")
        loss += binary_cross_entropy_with_logits(deltas[:, 4], centerness, reduction="sum")
        boxes = apply_deltas(positive_anchors, deltas[:, :4] * deltas.new_tensor(_DELTA_STDS))
        box_loss = (
            centerness * compute_giou_losses(boxes, target_boxes)
        ).sum() / centerness.sum().clamp(min=1)
        return loss / max(1, len(target_boxes)) + 2 * box_loss, anchor_boxes, assignments
