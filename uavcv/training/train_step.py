"""The optimizer step of a detector on one device. Each rank runs it on its own crops."""

import copy
import math
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import distributed, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from uavcv.core.errors import UavcvError, UsageError
from uavcv.core.runtime import configure_malloc
from uavcv.nn.devices import supports_bfloat16
from uavcv.training.loader import load_batches
from uavcv.training.losses import Criterion
from uavcv.training.optimizers import build_optimizer
from uavcv.training.sampler import CropSampler
from uavcv.training.transforms import apply_color_transforms

_WARM_UP_STEPS = 30
_FINAL_LR_SCALE = 0.02
_EMA_WINDOW_FRACTION = 0.1
_CALIBRATION_BATCH_COUNT = 8


class TrainStep:
    def __init__(
        self,
        network: Any,
        sampler: CropSampler,
        device: torch.device,
        jobs: int,
        state: dict[str, Any],
    ) -> None:
        """Initialize the optimizer from `state`, which is empty or a saved `TrainStep.state`."""
        configure_malloc()
        if device.index is not None:  # Streams and CUDA graphs belong to the current device.
            torch.cuda.set_device(device)
        config = sampler.config
        self.network = network
        self.sampler = sampler
        self.device = device
        self.step_count = 0
        network.to(device, memory_format=torch.channels_last).train()
        if config.freeze:
            _freeze_layers(network, config.freeze)
        if config.freeze_norms and hasattr(network, "backbone"):
            network.backbone.eval()
        self.ema = copy.deepcopy(network)
        """The moving average of the weights over about the last 10% of steps. Its AP is higher."""
        self._ema_tensors, self._network_tensors = (
            _get_float_tensors(self.ema),
            _get_float_tensors(network),
        )
        # bfloat16 holds 8 bits of a value, and a GPU's TF32 holds 11.
        torch.backends.cudnn.allow_tf32 = not sampler.is_normalized
        use_bfloat16 = supports_bfloat16(device) and not sampler.is_normalized
        self._criterion = Criterion(network, config, use_bfloat16)
        self._loss_module: nn.Module = self._criterion
        self._optimizer = build_optimizer(network, config)
        if state:
            self.step_count = state["steps"]
            self._optimizer.load_state_dict(state["optimiser"])
            self.ema.load_state_dict(state["average"])
        norms = (module for module in network.modules() if isinstance(module, nn.BatchNorm2d))
        self._momenta = {norm: norm.momentum or 0 for norm in norms}
        self._rank, self._world_size = 0, 1
        if distributed.is_initialized():
            self._rank = distributed.get_rank()
            self._world_size = distributed.get_world_size()
            self._loss_module = nn.parallel.DistributedDataParallel(
                self._loss_module, find_unused_parameters=True, broadcast_buffers=False
            )
        self._can_capture = (
            device.type == "cuda"
            and self._world_size == 1
            and os.getenv("UAVCV_CUDA_GRAPHS") == "1"
        )
        sample = partial(sampler.sample_batch, rank=self._rank, world_size=self._world_size)
        self._batches = load_batches(sample, self.step_count, device, jobs)

    def close(self) -> None:
        """Stop the data loader."""
        self._batches.close()

    @property
    def state(self) -> dict[str, Any]:
        parts = {"optimiser": self._optimizer, "average": self.ema}
        return {"steps": self.step_count} | {
            name: module.state_dict() for name, module in parts.items()
        }

    def _load_inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the network's channels-last input, the targets and the masks of this step."""
        return self._transform_batch(next(self._batches))

    def _transform_batch(
        self, batch: list[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the images with their color transforms applied, the targets and the masks."""
        rgb, regions, colors, targets, masks = batch
        rgb = apply_color_transforms(rgb, regions, colors, clip=not self.sampler.is_normalized)
        return rgb, targets, masks

    @torch.no_grad()
    def update_ema_norms(self) -> None:
        """With Muon, recompute the batch norm statistics of `ema`, which lag behind its weights."""
        if self.sampler.config.optimizer != "muon":
            return
        pairs = zip(self.ema.eval().modules(), self.network.modules(), strict=True)
        norms = [norm for norm, source in pairs if source in self._momenta and source.training]
        with closing(load_batches(self.sampler.sample_batch, 0, self.device, 1)) as batches:
            for count, batch in enumerate(islice(batches, _CALIBRATION_BATCH_COUNT), 1):
                for norm in norms:
                    norm.train().momentum = 1 / count
                self.ema(self._transform_batch(batch)[0].permute(0, 3, 1, 2))
        self.ema.eval()

    def step(self, completed_fraction: float) -> dict[str, float]:
        """Train on one batch at the learning rate for `completed_fraction`. Return the losses."""
        config = self.sampler.config
        inputs, targets, masks = self._load_inputs()
        warm_up_steps = _WARM_UP_STEPS
        if config.warm_up is not None:
            warm_up_steps = max(1, round(config.warm_up * self.sampler.steps_per_epoch))
        learning_rate = (
            config.lr
            * min(1, (self.step_count + 1) / warm_up_steps)
            * (1 - (1 - _FINAL_LR_SCALE) * completed_fraction)
        )
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["share"]
        # Batch norm statistics would lag far behind at first with the default momentum.
        min_momentum = 4 / (self.step_count + 4)
        overridden_momenta = {
            norm: default_momentum
            for norm, default_momentum in self._momenta.items()
            if default_momentum < min_momentum
        }
        for norm in overridden_momenta:
            norm.momentum = min_momentum
        # A captured graph fixes the momentum.
        self._criterion.use_cuda_graph = self._can_capture and not overridden_momenta
        # The seed is the same after a resume.
        torch.manual_seed(hash((config.seed, self.step_count, self._rank)))
        loss, loss_terms = self._loss_module(inputs, targets, masks)
        for norm, default_momentum in overridden_momenta.items():
            norm.momentum = default_momentum
        read_losses = _start_transfer(torch.stack([loss.detach(), *loss_terms.values()]))
        (
            loss * self._world_size
        ).backward()  # DDP averages the ranks' gradients instead of summing.
        nn.utils.clip_grad_norm_(self.network.parameters(), config.clip, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        value, *term_values = read_losses()
        if not math.isfinite(value):
            raise UavcvError(
                f"training diverged at step {self.step_count}; lower the rate with --lr"
            )
        self.step_count += 1
        decay = max(0, 1 - 1 / (_EMA_WINDOW_FRACTION * self.step_count))
        get_ema_multi_avg_fn(decay)(self._ema_tensors, self._network_tensors, None)
        losses = {f"{name}_loss": term for name, term in zip(loss_terms, term_values, strict=True)}
        return {"lr": learning_rate, "loss": value / len(inputs), **losses}


def _start_transfer(values: torch.Tensor) -> Callable[[], list[float]]:
    """Start copying `values` to the host, and return a function that waits for only that copy."""
    host_values = values.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read_values() -> list[float]:
        if event:
            event.synchronize()
        return host_values.tolist()

    return read_values


def _freeze_layers(network: Any, layer_count: int) -> None:
    """Fix the weights and batch norm statistics of the first `layer_count` layers."""
    layers = network.backbone if hasattr(network, "backbone") else network.model[:-1]
    if not isinstance(layers, nn.Sequential | nn.ModuleList):
        raise UsageError("--set freeze: requires a YOLO or crowns; for a DETR, set backbone_lr=0")
    layers[:layer_count].requires_grad_(False).eval()


def _get_float_tensors(network: nn.Module) -> list[torch.Tensor]:
    """Return the tensors that training can change."""
    weights = (tensor.detach() for tensor in network.parameters() if tensor.requires_grad)
    return [*weights, *(tensor for tensor in network.buffers() if tensor.is_floating_point())]
