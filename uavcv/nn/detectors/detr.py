"""The base of DDQ and Co-DETR: a timm backbone, an RT-DETR-style encoder, and DINO's decoder.

Its position embeddings require square inputs of a fixed size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uavcv.nn.backend import AIFI, MLP, Conv, DecoderLayer
from uavcv.nn.config import ModelConfig
from uavcv.nn.detectors.detr_losses import (
    UNASSIGNED,
    Prediction,
    Targets,
    apply_deltas,
    compute_set_loss,
    match_queries,
    to_cxcywh,
    to_xyxy,
)
from uavcv.nn.pretrained import create_timm_model, standardize_input

STRIDES = (8, 16, 32)
PRIOR_LOGIT = math.log(0.01 / 0.99)
_HEAD_WIDTH = 32
_ANCHOR_SCALE = 4
_MAX_DENOISING_COUNT, _LABEL_NOISE = 100, 0.5


class EncoderMemory(NamedTuple):
    """The encoder's output: as feature maps, and flattened to (image, position, channel)."""

    feature_maps: list[Tensor]
    values: Tensor


def generate_anchors(feature_maps: list[Tensor], anchor_scale: float) -> Tensor:
    """Return a square box, `anchor_scale` cells wide, for each cell of each feature map."""
    boxes = []
    for level in feature_maps:
        cell_count = int(level.shape[-1])
        coordinates = (torch.arange(cell_count, device=level.device) + 0.5) / cell_count
        centers = torch.cartesian_prod(coordinates, coordinates).flip(1)
        boxes.append(torch.cat([centers, torch.full_like(centers, anchor_scale / cell_count)], 1))
    return torch.cat(boxes)


def embed_boxes(boxes: Tensor, width: int) -> Tensor:
    """Return the sinusoidal embedding of each box's four coordinates."""
    frequencies = math.pi * 256 ** torch.linspace(0, 1, width // 8, device=boxes.device)
    phases = (boxes[..., None] * frequencies).flatten(-2)
    return torch.cat([phases.sin(), phases.cos()], -1)


def gather_queries(values: Tensor, indices: Tensor) -> Tensor:
    """Gather from (image, query, channel) `values` at the (image, query) `indices`."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


class Encoder(nn.Module):
    """Self-attention on the coarsest feature map, followed by a top-down convolutional pathway."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            Conv(channel_count, width, act=False) for channel_count in channels
        )
        self.attention = AIFI(width, 4 * width, width // _HEAD_WIDTH)
        self.mixing = nn.ModuleList(Conv(width, width, 3) for _ in channels)

    def forward(self, feature_maps: list[Tensor]) -> EncoderMemory:
        *finer, coarsest = (
            layer(feature_map)
            for layer, feature_map in zip(self.lateral, feature_maps, strict=True)
        )
        merged = [self.mixing[-1](self.attention(coarsest))]
        for level in reversed(range(len(finer))):
            upsampled = nn.functional.interpolate(merged[0], scale_factor=2)
            merged.insert(0, self.mixing[level](finer[level] + upsampled))
        merged = [feature_map.float() for feature_map in merged]
        return EncoderMemory(
            merged, torch.cat([feature_map.flatten(2) for feature_map in merged], 2).transpose(1, 2)
        )


class QueryBranch(nn.Module):
    """The class and box heads of one query type, for the encoder and each decoder layer."""

    def __init__(self, classes: int, model_config: ModelConfig) -> None:
        super().__init__()
        width, stages = model_config.width, range(model_config.layers + 1)
        self.features = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.content = nn.Linear(width, width)
        classifiers = [nn.Linear(width, classes) for _ in stages]
        regressors = [MLP(width, width, 4, 3) for _ in stages]
        for classifier, regressor in zip(classifiers, regressors, strict=True):
            nn.init.constant_(classifier.bias, PRIOR_LOGIT)
            nn.init.zeros_(regressor.layers[-1].weight)
            nn.init.zeros_(regressor.layers[-1].bias)
        self.classes = nn.ModuleList(classifiers)
        self.boxes = nn.ModuleList(regressors)

    def select_proposals(self, memory: EncoderMemory, count: int) -> tuple[Tensor, Prediction]:
        """Return the content and prediction of the `count` best anchors, by descending score."""
        features = self.features(memory.values)
        logits = self.classes[0](features)
        indices = logits.amax(-1).topk(min(count, int(logits.shape[1]))).indices
        features = gather_queries(features, indices)
        boxes = apply_deltas(
            generate_anchors(memory.feature_maps, _ANCHOR_SCALE)[indices], self.boxes[0](features)
        )
        return self.content(features.detach()), Prediction(
            gather_queries(logits, indices), boxes, indices >= 0
        )


class Detr(nn.Module):
    uses_quality_loss = False
    """See `compute_set_loss`."""

    def __init__(self, classes: int, model_config: ModelConfig, pretrained: bool) -> None:
        super().__init__()
        self.class_count = classes
        self.design = model_config
        width = model_config.width
        self.stride = torch.tensor(STRIDES)
        self.backbone = create_timm_model(model_config.backbone, pretrained, STRIDES)
        self.encoder = Encoder(self.backbone.feature_info.channels(), width)
        self.main = QueryBranch(classes, model_config)
        self.position = MLP(width, width, width, 2)
        self.layers = nn.ModuleList(
            DecoderLayer(width, width // _HEAD_WIDTH, 4 * width, n_levels=len(STRIDES))
            for _ in range(model_config.layers)
        )
        self.teachers = nn.ModuleDict({"labels": nn.Embedding(classes, width)})
        """Modules that are used only in training."""

    def forward(self, rgb: Tensor) -> Tensor:
        """Return YOLO's output layout: a column per query, with its box in pixels and scores."""
        prediction = self.predict_stages(self.encoder(self.backbone(standardize_input(rgb))))[-1]
        scores = prediction.logits.sigmoid() * prediction.is_active[..., None]
        return torch.cat([prediction.boxes * int(rgb.shape[-1]), scores], -1).transpose(1, 2)

    def fuse(self, verbose: bool = False) -> None:
        self.teachers.clear()

    def predict_stages(self, memory: EncoderMemory) -> list[Prediction]:
        """Return the predictions of the encoder and of each decoder layer."""
        content, proposals = self.main.select_proposals(memory, self.design.queries)
        return [proposals, *self.decode(self.main, memory, content, proposals.boxes)]

    def decode(
        self,
        branch: QueryBranch,
        memory: EncoderMemory,
        content: Tensor,
        boxes: Tensor,
        attention_mask: Tensor | None = None,
    ) -> list[Prediction]:
        """Run one group of queries through all decoder layers, independently of other groups."""
        predictions, boxes = [], boxes.detach()
        for layer_index in range(len(self.layers)):
            content, prediction, boxes = self.run_decoder_layer(
                layer_index, branch, memory, content, boxes, attention_mask
            )
            predictions.append(prediction)
        return predictions

    def run_decoder_layer(
        self,
        layer_index: int,
        branch: QueryBranch,
        memory: EncoderMemory,
        content: Tensor,
        boxes: Tensor,
        attention_mask: Tensor | None,
    ) -> tuple[Tensor, Prediction, Tensor]:
        """Return the updated content, the prediction, and the boxes for the next layer.

        A prediction's gradient reaches only the previous layer: DINO's "look forward twice".
        """
        reference = boxes.detach()
        shapes = [
            [int(size) for size in feature_map.shape[2:]] for feature_map in memory.feature_maps
        ]
        position = self.position(embed_boxes(reference, self.design.width))
        content = self.layers[layer_index](
            content, reference, memory.values, shapes, attn_mask=attention_mask, query_pos=position
        )
        logits = branch.classes[layer_index + 1](content)
        deltas = branch.boxes[layer_index + 1](content)
        prediction = Prediction(logits, apply_deltas(boxes, deltas), reference[..., 2] > 0)
        return content, prediction, apply_deltas(reference, deltas)

    def compute_losses(self, rgb: Tensor, targets: Targets) -> dict[str, Tensor]:
        memory = self.encoder(self.backbone(standardize_input(rgb)))
        with torch.autocast(rgb.device.type, enabled=False):  # Positions need float32.
            predictions = self.predict_stages(memory)
            stage_losses = [
                compute_set_loss(
                    stage_prediction,
                    match_queries(stage_prediction, targets),
                    targets,
                    self.uses_quality_loss,
                )
                for stage_prediction in predictions
            ]
            loss_terms = {
                "set": torch.stack(stage_losses).sum(),
                "denoising": self._compute_denoising_loss(memory, targets),
            }
            return loss_terms | self.compute_auxiliary_losses(memory, targets)

    def compute_auxiliary_losses(
        self, memory: EncoderMemory, targets: Targets
    ) -> dict[str, Tensor]:
        return {}

    def compute_assigned_loss(
        self, predictions: list[Prediction], assignments: Tensor, targets: Targets
    ) -> Tensor:
        """Return the loss of queries whose `assignments` need no matching."""
        return torch.stack(
            [
                compute_set_loss(stage_prediction, assignments, targets, self.uses_quality_loss)
                for stage_prediction in predictions
            ]
        ).sum()

    def _compute_denoising_loss(self, memory: EncoderMemory, targets: Targets) -> Tensor:
        """Return the contrastive denoising loss: lightly noised targets are the positives."""
        if not len(targets.class_ids):
            return memory.values.new_zeros(())
        max_count = max(1, min(_MAX_DENOISING_COUNT, self.design.queries // 3))
        rows_by_image = [targets.get_rows(image_index) for image_index in range(len(memory.values))]
        sampled_rows = [rows[torch.randperm(len(rows))[:max_count]] for rows in rows_by_image]
        rows = nn.utils.rnn.pad_sequence(sampled_rows, batch_first=True, padding_value=UNASSIGNED)
        size = rows.shape[1]
        rows = rows.repeat(1, 2 * (max_count // size))
        block_indices = torch.arange(rows.shape[1], device=rows.device) // size
        is_negative, groups = block_indices % 2 == 1, block_indices // 2

        boxes = targets.boxes[rows]
        noise = (torch.rand_like(boxes) + is_negative[:, None]) * torch.randn_like(boxes).sign()
        boxes = to_cxcywh(to_xyxy(boxes) + noise * boxes[..., 2:].repeat(1, 1, 2) / 2)
        boxes[..., 2:] = boxes[..., 2:].abs().clamp(min=1e-3)
        is_changed = torch.rand_like(boxes[..., 0]) < _LABEL_NOISE / 2
        labels = torch.randint_like(rows, self.class_count).where(
            is_changed, targets.class_ids[rows]
        )

        content = self.teachers["labels"](labels)
        attention_mask = groups[:, None] != groups
        predictions = self.decode(self.main, memory, content, boxes, attention_mask)
        predictions = [
            stage_prediction._replace(is_active=rows != UNASSIGNED)
            for stage_prediction in predictions
        ]
        return self.compute_assigned_loss(
            predictions, rows.masked_fill(is_negative, UNASSIGNED), targets
        )
