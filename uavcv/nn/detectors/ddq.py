"""DDQ (Zhang et al., 2023): distinct queries, with an auxiliary loss on dense queries."""

import torch
from torch import Tensor
from torchvision.ops import nms

from uavcv.nn.config import ModelConfig
from uavcv.nn.detectors.detr import Detr, EncoderMemory, QueryBranch, gather_queries
from uavcv.nn.detectors.detr_losses import (
    UNASSIGNED,
    Prediction,
    Targets,
    build_score_targets,
    compute_giou_losses,
    compute_paired_ious,
    compute_quality_focal_losses,
    match_queries,
    to_xyxy,
)

_DISTINCT_IOU = 0.8
# NMS takes quadratic time, so its input is limited to this many anchors per query.
_CANDIDATES_PER_QUERY = 5
_DENSE_QUERY_RATIO, _DENSE_REPEATS, _IOU_EXPONENT = 1.5, 4, 6


def select_distinct_queries(prediction: Prediction) -> Tensor:
    """Return a mask of the active queries that remain after class-agnostic NMS."""
    ranks = prediction.scores + prediction.is_active
    boxes = to_xyxy(prediction.boxes.detach())
    keep_masks = []
    for image_index in range(len(ranks)):
        rows = nms(boxes[image_index], ranks[image_index], _DISTINCT_IOU)
        keep_masks.append(torch.zeros_like(ranks[image_index]).scatter(0, rows, 1.0))
    return prediction.is_active & (torch.stack(keep_masks) > 0)


def compute_dense_loss(prediction: Prediction, targets: Targets) -> Tensor:
    """Match several queries to each target, weighted by the alignment of score and IoU."""
    assignments = match_queries(prediction, targets, _DENSE_REPEATS)
    is_positive = assignments != UNASSIGNED
    rows, predicted_boxes = assignments[is_positive], prediction.boxes[is_positive]

    def get_object_max(values: Tensor) -> Tensor:
        return values.new_zeros(len(targets.boxes)).scatter_reduce(0, rows, values, "amax")[rows]

    with torch.no_grad():
        ious = compute_paired_ious(predicted_boxes, targets.boxes[rows])
        scores = (
            prediction.logits[is_positive].gather(1, targets.class_ids[rows, None])[:, 0].sigmoid()
        )
        alignment = scores * ious**_IOU_EXPONENT
        alignment *= get_object_max(ious) / get_object_max(alignment).clamp(min=1e-30)
    loss = compute_quality_focal_losses(
        prediction.logits, build_score_targets(prediction, assignments, targets, alignment)
    ).sum()
    loss += 2 * (alignment * compute_giou_losses(predicted_boxes, targets.boxes[rows])).sum()
    return loss / alignment.sum().clamp(min=1)


class Ddq(Detr):
    def __init__(self, class_count: int, model_config: ModelConfig, pretrained: bool) -> None:
        super().__init__(class_count, model_config, pretrained)
        self.teachers["dense"] = QueryBranch(class_count, model_config)

    def predict_stages(self, memory: EncoderMemory) -> list[Prediction]:
        content, prediction = self.main.select_proposals(
            memory, _CANDIDATES_PER_QUERY * self.design.queries
        )
        is_active = select_distinct_queries(prediction)
        indices = (
            (prediction.scores + is_active)
            .topk(min(self.design.queries, int(is_active.shape[1])))
            .indices
        )
        content = gather_queries(content, indices)
        is_active = is_active.gather(1, indices)
        predictions = [
            Prediction(
                gather_queries(prediction.logits, indices),
                gather_queries(prediction.boxes, indices),
                is_active,
            )
        ]
        boxes = predictions[0].boxes.detach()
        for layer_index, layer in enumerate(self.layers):
            is_active = select_distinct_queries(predictions[-1]) if layer_index else is_active
            # Attention between two queries is masked only if both are inactive.
            attention_mask = ~(is_active[:, :, None] | is_active[:, None, :])
            attention_mask = attention_mask.repeat_interleave(layer.self_attn.num_heads, 0)  # type: ignore[union-attr,arg-type]
            content, prediction, boxes = self.run_decoder_layer(
                layer_index, self.main, memory, content, boxes, attention_mask
            )
            predictions.append(prediction._replace(is_active=is_active))
        return predictions

    def compute_auxiliary_losses(
        self, memory: EncoderMemory, targets: Targets
    ) -> dict[str, Tensor]:
        branch = self.teachers["dense"]
        assert isinstance(branch, QueryBranch)
        content, proposals = branch.select_proposals(
            memory, round(_DENSE_QUERY_RATIO * self.design.queries)
        )
        predictions = [proposals, *self.decode(branch, memory, content, proposals.boxes)]
        return {
            "dense": torch.stack(
                [compute_dense_loss(prediction, targets) for prediction in predictions]
            ).sum()
        }
