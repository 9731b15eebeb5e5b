"""`crowns-dino`: a small head on two frozen networks, which learns a class from a few images.

DINOv2 (Oquab et al., 2023) supplies semantic features. `crowns` runs at half the resolution, so
that its cells coincide with DINOv2's patches, and supplies what it has learned about boxes.
"""

from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from uavcv.core.model_card import IMAGENET_MEAN
from uavcv.nn.backbones import load_backbone
from uavcv.nn.backend import DetectionLoss
from uavcv.nn.detectors.crowns import WIDTH, CrownDetector, make_conv_block
from uavcv.nn.pretrained import download_repository, standardize_input

DINO_REPOSITORY = "facebook/dinov2-small"
_PATCH_PX, _PRETRAINED_PATCH_PX, _GRID_SIZE = 16, 14, 16
_BLOCK_INDICES = (5, 9, 11)
_MASK_LOSS_GAIN = 10


def download_dino() -> Path:
    return download_repository(DINO_REPOSITORY)


class DinoCrownDetector(CrownDetector):
    def __init__(self, class_count: int, pretrained: bool) -> None:
        super().__init__(class_count, pretrained)
        self.dino: Any = timm.create_model(
            "vit_small_patch14_dinov2", patch_size=_PATCH_PX, img_size=_GRID_SIZE * _PATCH_PX
        )
        # Without this much dropout, the head memorizes a few images.
        self.projection = nn.Sequential(
            nn.Dropout2d(0.5),
            make_conv_block(len(_BLOCK_INDICES) * self.dino.embed_dim, 1),
            nn.Dropout(0.2),
        )
        self.crown_dropout = nn.Dropout2d(0.2)
        self.context = nn.ModuleList(make_conv_block(WIDTH, 3, dilation=2) for _ in range(2))
        self.model[0].stride = self.stride = torch.tensor([float(_PATCH_PX)])
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in (self.dino, self.backbone, self.lateral, self.mixing):
            module.requires_grad_(False).eval()
        return self

    def load_pretrained_dino(self) -> None:
        """Load DINOv2, and fold the resizing of each patch to 14 px into its first layer."""
        directory = download_dino()
        state = load_backbone(directory, _GRID_SIZE * _PRETRAINED_PATCH_PX).network.state_dict()
        identity, key = torch.eye(_PATCH_PX)[None], "patch_embed.proj.weight"
        resizing = nn.functional.interpolate(identity, _PRETRAINED_PATCH_PX, mode="linear")[0]
        self.dino.load_state_dict(state | {key: resizing @ state[key] @ resizing.T})

    def extract_features(self, rgb: Tensor) -> Tensor:
        """Return the outputs of the frozen networks, as one map at stride 16."""
        rows, columns = rgb.shape[2] // _PATCH_PX, rgb.shape[3] // _PATCH_PX
        # `crowns` takes multiples of 32 px, and the half-size image is a multiple of 16 px.
        padded = nn.functional.pad(
            nn.functional.avg_pool2d(rgb, 2),
            (0, 8 * (columns % 4), 0, 8 * (rows % 4)),
            value=IMAGENET_MEAN,
        )
        crown_features = self.merge_levels(padded)[..., :rows, :columns]
        return torch.cat([crown_features, self._run_dino(rgb)], 1)

    def _run_dino(self, rgb: Tensor) -> Tensor:
        """Run the transformer on any input size, with operators that every engine supports."""
        dino = self.dino
        patches = dino.patch_embed.proj(standardize_input(rgb))
        grid = dino.pos_embed[:, 1:].mT.unflatten(2, (_GRID_SIZE, _GRID_SIZE))
        patches = patches + nn.functional.interpolate(grid, patches.shape[2:], mode="bilinear")
        class_token = (dino.cls_token + dino.pos_embed[:, :1]).expand(len(rgb), -1, -1)
        tokens, outputs = torch.cat([class_token, patches.flatten(2).mT], 1), []
        for index, block in enumerate(dino.blocks):
            tokens = block(tokens)
            if index in _BLOCK_INDICES:
                outputs.append(dino.norm(tokens[:, 1:]))
        return torch.cat(outputs, 2).mT.unflatten(2, patches.shape[2:])

    def forward(self, inputs: Tensor) -> Any:
        """Detect objects in RGB images, or in the result of `extract_features` for them."""
        return self.model[0]([self._merge_features(inputs)])

    def _merge_features(self, inputs: Tensor) -> Tensor:
        features = self.extract_features(inputs) if inputs.shape[1] == 3 else inputs
        merged = self.crown_dropout(features[:, :WIDTH]) + self.projection(features[:, WIDTH:])
        for block in self.context:
            merged = merged + block(merged)
        return merged


class DinoComponentDetector(DinoCrownDetector):
    """Predicts a probability map at stride 8 for each class, instead of boxes.

    A few images teach which pixels belong to a class much better than where its boxes end.
    """

    def __init__(self, class_count: int, pretrained: bool) -> None:
        super().__init__(class_count, pretrained)
        self.model.requires_grad_(False)
        self.mask_head = nn.Sequential(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
            nn.PixelShuffle(2),
            nn.BatchNorm2d(WIDTH // 4),
            nn.ReLU(inplace=True),
            nn.Conv2d(WIDTH // 4, class_count, 3, padding=1),
        )

    def forward(self, inputs: Tensor) -> Any:
        logits = self.mask_head(self._merge_features(inputs))
        return {"logits": logits, "feats": []} if self.training else logits.sigmoid()

    def init_criterion(self) -> Any:
        return _MaskLoss(self)


class _MaskLoss(DetectionLoss):
    """Binary cross-entropy with the union of each class's masks, as a loss of Ultralytics."""

    def loss(self, preds: Any, batch: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logits, masks = preds["logits"], batch["masks"]
        batch_size, class_count = logits.shape[:2]
        indices = (batch["batch_idx"] * class_count + batch["cls"]).long()
        unions = masks.new_zeros(batch_size * class_count, *masks.shape[1:])
        unions = unions.index_add_(0, indices, masks).clamp_(max=1)
        targets = nn.functional.avg_pool2d(unions, 2).view(logits.shape)
        loss = _MASK_LOSS_GAIN * nn.functional.binary_cross_entropy_with_logits(logits, targets)
        return loss * batch_size, {"mask_loss": loss.detach()}
