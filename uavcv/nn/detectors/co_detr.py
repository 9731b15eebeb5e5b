"""Co-DETR (Zong, Song and Liu, 2023): one-to-many heads supervise the encoder and add queries."""

import torch
from torch import Tensor, nn

from uavcv.nn.config import ModelConfig
from uavcv.nn.detectors.atss import AtssHead
from uavcv.nn.detectors.detr import Detr, EncoderMemory, embed_boxes, gather_queries
from uavcv.nn.detectors.detr_losses import UNASSIGNED, Targets
from uavcv.nn.detectors.two_stage import TwoStageHead

_HEADS = ("atss", "two_stage")
_LOSS_WEIGHT_PER_LAYER = 2
_MIN_QUERY_COUNT, _MAX_QUERY_COUNT = 9, 300


def sample_positive_queries(assignments: Tensor, max_count: int) -> Tensor:
    """Return the indices of random positives for each image, padded with negatives."""
    is_positive = assignments != UNASSIGNED
    query_count = max(_MIN_QUERY_COUNT, min(max_count, int(is_positive.sum(1).max())))
    ranks = is_positive + torch.rand(assignments.shape, device=assignments.device)
    return ranks.topk(min(query_count, assignments.shape[1])).indices


class CoDetr(Detr):
    uses_quality_loss = True

    def __init__(self, class_count: int, model_config: ModelConfig, pretrained: bool) -> None:
        super().__init__(class_count, model_config, pretrained)
        width = model_config.width
        coarser = nn.Sequential(nn.Conv2d(width, width, 3, 2, 1), nn.GroupNorm(32, width))
        heads = {
            "atss": AtssHead(class_count, width),
            "two_stage": TwoStageHead(class_count, width, model_config.rois),
        }
        self.teachers.update({"coarser": coarser, **heads})
        for name in _HEADS:
            content = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
            self.teachers[f"{name}_content"] = content

    def compute_auxiliary_losses(
        self, memory: EncoderMemory, targets: Targets
    ) -> dict[str, Tensor]:
        feature_maps = [*memory.feature_maps, self.teachers["coarser"](memory.feature_maps[-1])]
        losses, query_losses = {}, []
        for name in _HEADS:
            loss, boxes, assignments = self.teachers[name](feature_maps, targets)
            losses[name] = _LOSS_WEIGHT_PER_LAYER * len(self.layers) * loss
            indices = sample_positive_queries(
                assignments, min(_MAX_QUERY_COUNT, self.design.queries)
            )
            boxes = gather_queries(boxes, indices)
            content = self.teachers[f"{name}_content"](
                embed_boxes(boxes.logit(1e-4), self.design.width)
            )
            predictions = self.decode(self.main, memory, content, boxes)
            query_losses.append(
                self.compute_assigned_loss(predictions, assignments.gather(1, indices), targets)
            )
        return losses | {"positive_queries": torch.stack(query_losses).sum()}
