"""Faster R-CNN's proposal network and box head, as an auxiliary head of Co-DETR."""

import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead

from uavcv.nn.detectors.detr import STRIDES
from uavcv.nn.detectors.detr_losses import (
    UNASSIGNED,
    Targets,
    apply_deltas,
    compute_giou_losses,
    to_cxcywh,
    to_xyxy,
)

_POOL_SIZE, _POSITIVE_IOU, _POSITIVE_FRACTION, _GIOU_WEIGHT = 7, 0.5, 0.25, 10
_DELTA_STDS = (0.1, 0.1, 0.2, 0.2)


def sample_proposals(proposals: Tensor, target_boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sample `count` proposals and targets, at most 25% positive, with their assignments."""
    boxes = torch.cat([proposals, target_boxes])
    assignments = torch.full((len(boxes),), UNASSIGNED, device=boxes.device)
    if len(target_boxes):
        best_ious, nearest = ops.box_iou(boxes, target_boxes).max(1)
        assignments = nearest.where(best_ious >= _POSITIVE_IOU, UNASSIGNED)
    order = torch.randperm(len(boxes), device=boxes.device)
    is_positive = assignments[order] != UNASSIGNED
    rows = torch.cat([order[is_positive][: int(_POSITIVE_FRACTION * count)], order[~is_positive]])
    rows = rows[torch.arange(count) % len(rows)]  # Repeat rows if a small crop has too few.
    return boxes[rows], assignments[rows]


class TwoStageHead(nn.Module):
    def __init__(self, classes: int, width: int, rois: int) -> None:
        super().__init__()
        self.rois, strides = rois, (*STRIDES, 2 * STRIDES[-1])
        sizes = [[4 * stride * 2 ** (third / 3) for third in range(3)] for stride in strides]
        self.proposer = RegionProposalNetwork(
            AnchorGenerator(sizes, [(0.5, 1.0, 2.0)] * len(strides)),
            RPNHead(width, 9),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 4 * rois},
            post_nms_top_n={"training": 2 * rois},
            nms_thresh=0.7,
        )
        self.pool = ops.MultiScaleRoIAlign(list(map(str, range(len(STRIDES)))), _POOL_SIZE, 1)
        self.hidden = TwoMLPHead(width * _POOL_SIZE**2, 4 * width)
        self.classes = nn.Linear(4 * width, classes + 1)
        self.boxes = nn.Linear(4 * width, 4)
        nn.init.normal_(self.boxes.weight, std=0.001)

    def forward(
        self, feature_maps: list[Tensor], targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss and, for each image, the sampled proposals and their target indices."""
        batch_size, image_size = len(feature_maps[0]), feature_maps[0].shape[-1] * STRIDES[0]
        image_list = ImageList(
            torch.empty(batch_size, 0, image_size, image_size),
            [(image_size, image_size)] * batch_size,
        )
        features = {str(level): item for level, item in enumerate(feature_maps)}
        rows = [targets.get_rows(image_index) for image_index in range(batch_size)]
        target_boxes = [to_xyxy(targets.boxes[item]) * image_size for item in rows]
        proposals, losses = self.proposer(
            image_list, features, [{"boxes": item} for item in target_boxes]
        )
        samples = [
            sample_proposals(*item, self.rois) for item in zip(proposals, target_boxes, strict=True)
        ]
        regions = [boxes for boxes, _ in samples]
        hidden = self.hidden(self.pool(features, regions, image_list.image_sizes))

        proposal_boxes = to_cxcywh(torch.stack(regions) / image_size)
        assignments = torch.stack([indices for _, indices in samples])
        is_positive = assignments != UNASSIGNED
        for image_index, image_rows in enumerate(rows):
            assignments[image_index, is_positive[image_index]] = image_rows[
                assignments[image_index, is_positive[image_index]]
            ]
        labels = torch.zeros_like(assignments).masked_scatter(
            is_positive, targets.class_ids[assignments[is_positive]] + 1
        )
        deltas = self.boxes(hidden[is_positive.flatten()]) * hidden.new_tensor(_DELTA_STDS)
        box_loss = compute_giou_losses(
            apply_deltas(proposal_boxes[is_positive], deltas),
            targets.boxes[assignments[is_positive]],
        ).sum()
        loss = nn.functional.cross_entropy(self.classes(hidden), labels.flatten())
        return (
            loss + _GIOU_WEIGHT * box_loss / len(hidden) + sum(losses.values()),
            proposal_boxes,
            assignments,
        )
