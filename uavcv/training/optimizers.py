"""The optimizers of `train detector`."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from uavcv.training.config import TrainConfig

_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 3
# The root mean square of an orthogonal update, relative to the learning rate.
_UPDATE_RMS = 0.5
# A narrower layer, such as a stem or a depthwise convolution, is not treated as a matrix.
_MIN_CHANNEL_COUNT = 8


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum (Jordan et al. 2024) for `is_matrix` groups, and AdamW for the rest.

    PyTorch's own takes no convolution kernels, and computes in bfloat16, which most CPUs emulate.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["is_matrix"]:
                by_shape = defaultdict[torch.Size, list[Tensor]](list)
                for weights in group["params"]:
                    if weights.grad is not None:
                        by_shape[weights.shape].append(weights)
                for parameters in by_shape.values():
                    self._update_matrices(parameters, group)
        return super().step(closure)

    def _update_matrices(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update `parameters` of one shape, and clear their gradients so that AdamW skips them."""
        directions, momentum = [], group["betas"][0]
        for weights in parameters:
            if not (state := self.state[weights]):  # AdamW loads no state without a `step`.
                state |= {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weights)}
            average = state["exp_avg"].lerp_(weights.grad, 1 - momentum)
            directions.append(weights.grad.lerp(average, momentum))
        matrices = torch.stack(directions).flatten(2)
        step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))
        for weights, update in zip(parameters, _orthogonalize_matrices(matrices), strict=True):
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(update.reshape(weights.shape), alpha=step_size)
            weights.grad = None


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each of (N, rows, columns) `matrices` toward 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = nn.functional.normalize(matrices, dim=(1, 2))
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


def build_optimizer(network: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    groups: dict[tuple[bool, bool, bool], list[nn.Parameter]] = {}
    for name, weights in network.named_parameters():
        if weights.requires_grad:
            is_wide = weights.ndim > 1 and min(weights.shape[:2]) >= _MIN_CHANNEL_COUNT
            is_matrix = is_wide and config.optimizer == "muon"
            key = name.startswith("backbone."), weights.ndim > 1, is_matrix
            groups.setdefault(key, []).append(weights)
    parameter_groups = [
        {
            "params": weights,
            "share": config.backbone_lr if in_backbone else 1,
            "weight_decay": config.weight_decay if has_decay else 0,
            "is_matrix": is_matrix,
        }
        for (in_backbone, has_decay, is_matrix), weights in groups.items()
    ]
    if config.optimizer == "sgd":
        nesterov = config.momentum > 0
        return torch.optim.SGD(
            parameter_groups, momentum=config.momentum, nesterov=nesterov, foreach=True
        )
    optimizer_class = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}
    return optimizer_class[config.optimizer](
        parameter_groups, betas=(config.momentum, 0.999), fused=True
    )
