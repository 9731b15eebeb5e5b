"""Training of a head on frozen networks, whose features of each crop are reused in many steps."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uavcv.training.train_step import TrainStep

# A step draws its crops from the newest batches. Adding one every 10 steps takes about as long
# as those steps.
_STEPS_PER_BATCH, _MIN_BATCH_COUNT, _MAX_BATCH_COUNT = 10, 4, 32


class CachedTrainStep(TrainStep):
    """A `TrainStep` for a network with `extract_features`. A resumed run refills the cache."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._get_features = lru_cache(2 * _MAX_BATCH_COUNT)(self._compute_features)

    def _load_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        rng = np.random.default_rng([self.sampler.config.seed, self.step_count, self._rank, 2])
        stop = _MIN_BATCH_COUNT + self.step_count // _STEPS_PER_BATCH
        crop_count = len(range(self._rank, self.sampler.config.batch, self._world_size))
        features, targets, masks = [], [], []
        for index, batch_index in enumerate(
            rng.integers(max(0, stop - _MAX_BATCH_COUNT), stop, crop_count).tolist()
        ):
            batch_features, batch_targets, batch_masks = self._get_features(batch_index)
            is_in_crop = batch_targets[:, 0] == index
            features.append(batch_features[index])
            targets.append(batch_targets[is_in_crop])
            masks.append(batch_masks[is_in_crop[: len(batch_masks)]])
        return torch.stack(features).float(), torch.cat(targets), torch.cat(masks)

    @torch.no_grad()
    def _compute_features(self, batch_index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a batch's float16 features as (crop, row, column, channel), targets and masks."""
        batch = self.sampler.sample_batch(batch_index, self._rank, self._world_size)
        tensors = [torch.tensor(array, device=self.device) for array in batch]
        rgb, targets, masks = self._transform_batch(tensors)
        with torch.autocast(self.device.type, torch.bfloat16, self._criterion.in_bfloat16):
            features = self.network.extract_features(rgb.permute(0, 3, 1, 2))
        return features.permute(0, 2, 3, 1).half().contiguous(), targets, masks
