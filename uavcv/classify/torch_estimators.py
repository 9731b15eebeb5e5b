"""Classifiers trained with PyTorch: an MLP head, and a fine-tuned backbone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uavcv.classify.heads import HeadSettings, LinearHead, MlpHead
from uavcv.core.boxes import Array, IndexArray
from uavcv.core.errors import UavcvError
from uavcv.core.runtime import configure_malloc
from uavcv.models.backbone import Backbone, load_torch_backbone
from uavcv.nn.devices import (
    TrainingCallback,
    preserve_torch_state,
    select_device,
    supports_bfloat16,
)

_BATCH_SIZE = 16
# The backbone's learning rate relative to `lr`, with and without batch normalization.
_LR_SCALE_WITH_NORM, _LR_SCALE_WITHOUT_NORM = 0.3, 0.02


def _run_training_loop(
    compute_loss: Callable[[Tensor], Tensor],
    parameter_groups: list[dict[str, Any]],
    sample_count: int,
    epochs: int,
    on_progress: TrainingCallback | None = None,
) -> None:
    """Run AdamW on shuffled batches of sample indices, with linear warm-up and linear decay."""
    batch_count = math.ceil(sample_count / _BATCH_SIZE)
    step_count = epochs * batch_count
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(10 * (n + 1) / step_count, 1 - n / step_count)
    )
    order = (
        rows
        for _ in range(epochs)
        for rows in torch.randperm(sample_count).tensor_split(batch_count)
    )
    for step, rows in enumerate(order, 1):
        (loss := compute_loss(rows)).backward()
        if not math.isfinite(value := loss.item()):
            raise UavcvError(f"training diverged at step {step}; lower the rate with --set lr=")
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if on_progress:
            on_progress(step / step_count, step / batch_count, value)


def _initialize_torch(seed: int, jobs: int) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(jobs)
    configure_malloc()


def _iter_parameter_arrays(*layers: nn.Module) -> Iterator[Array]:
    return (
        parameter.detach().cpu().numpy() for layer in layers for parameter in layer.parameters()
    )


@preserve_torch_state()
def fit_dense(
    features: Array, targets: IndexArray, settings: HeadSettings, seed: int, jobs: int
) -> MlpHead:
    """Fit an MLP on features scaled to unit std, then fold the scale into its weights."""
    _initialize_torch(seed, jobs)
    scale = 1 / (float(features.std()) or 1)
    rows = torch.from_numpy(features) * scale
    labels = torch.from_numpy(targets)
    hidden_layer = nn.Linear(rows.shape[1], settings.units)
    output_layer = nn.Linear(settings.units, int(targets.max()) + 1)
    network = nn.Sequential(hidden_layer, nn.ReLU(), nn.Dropout(settings.dropout), output_layer)
    # Adam's step size is independent of fan-in, so a wide layer needs a lower learning rate.
    lr_scales = ((hidden_layer, min(1, 1024 / rows.shape[1])), (output_layer, 1))
    _run_training_loop(
        lambda batch: nn.functional.cross_entropy(network(rows[batch]), labels[batch]),
        [
            {"params": layer.parameters(), "lr": settings.lr * lr_scale}
            for layer, lr_scale in lr_scales
        ],
        len(rows),
        settings.epochs,
    )
    head = MlpHead(*_iter_parameter_arrays(output_layer, hidden_layer))
    return replace(head, hidden_weights=head.hidden_weights * np.float32(scale))


class FineTunedClassifier:
    """A pretrained backbone with a new linear head. Images must have the backbone's input size.

    It seeds PyTorch and sets its thread count, so use it within `preserve_torch_state`.
    """

    def __init__(self, name: str, class_count: int, seed: int, jobs: int, device: str) -> None:
        _initialize_torch(seed, jobs)
        self._name, self._digest, self._backbone = load_torch_backbone(name)
        self._device, image_size = select_device(device), self._backbone.image_size
        self._head = nn.Linear(
            self._backbone(torch.zeros(1, image_size, image_size, 3)).shape[1], class_count
        )
        self._network = nn.Sequential(self._backbone, self._head).to(self._device)

    def _compute_logits(self, images: Tensor) -> Tensor:
        with torch.autocast(
            self._device.type, torch.bfloat16, enabled=supports_bfloat16(self._device)
        ):
            return self._network(images.to(self._device, torch.float32).contiguous()).float()

    def fit(
        self,
        images: Array,
        targets: IndexArray,
        settings: HeadSettings,
        on_progress: TrainingCallback | None,
    ) -> None:
        labels = torch.from_numpy(targets)

        def compute_loss(rows: Tensor) -> Tensor:
            view_ids = torch.randint(8, rows.shape).tolist()
            views = [
                image.rot90(view % 4).flip([1] * (view // 4))
                for image, view in zip(torch.from_numpy(images)[rows], view_ids, strict=True)
            ]
            return nn.functional.cross_entropy(
                self._compute_logits(torch.stack(views)), labels[rows].to(self._device)
            )

        has_batch_norm = any(
            isinstance(module, nn.BatchNorm2d) for module in self._backbone.modules()
        )
        lr_scales = (
            (self._backbone, _LR_SCALE_WITH_NORM if has_batch_norm else _LR_SCALE_WITHOUT_NORM),
            (self._head, min(1, 2048 / self._head.in_features)),
        )
        self._network.train()
        parameter_groups = [
            {"params": module.parameters(), "lr": settings.lr * lr_scale}
            for module, lr_scale in lr_scales
        ]
        _run_training_loop(
            compute_loss, parameter_groups, len(labels), settings.epochs, on_progress
        )
        self._network.eval()

    @torch.no_grad()
    def predict_logits(self, images: Array) -> Array:
        batches = torch.from_numpy(images).split(_BATCH_SIZE)
        return torch.cat([self._compute_logits(batch) for batch in batches]).cpu().numpy()

    def export_parts(self) -> tuple[Backbone, LinearHead]:
        backbone = Backbone.from_torch(self._name, self._digest, self._backbone)
        self._network.to(self._device)
        return backbone, LinearHead(*_iter_parameter_arrays(self._head))
