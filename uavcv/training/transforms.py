"""Random augmentations of training crops.

Color transforms are sampled on the host, and applied to a whole batch in float32 on the training
device. Crops of 8-bit images therefore stay uint8 until they are on that device.
"""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from uavcv.core.boxes import FloatArray
from uavcv.core.model_card import IMAGENET_MEAN, IMAGENET_STD

# The mean and standard deviation of a region are estimated from about this many rows and columns.
_STATISTICS_SIZE = 48


class ColorTransform(NamedTuple):
    """`(matrix @ rgb + offset) ** gamma`, for RGB from 0 to 1."""

    matrix: FloatArray
    """Circulant, because it is symmetric about the gray axis."""
    offset: FloatArray
    gamma: float = 1.0

    @property
    def parameters(self) -> FloatArray:
        """The differences from the identity: 3 of the first matrix row, 3 offsets and gamma."""
        return np.array([*(self.matrix[0] - (1, 0, 0)), *self.offset, self.gamma - 1])


def apply_color_transforms(
    rgb: torch.Tensor, regions: torch.Tensor, parameters: torch.Tensor, clip: bool
) -> torch.Tensor:
    """Return the crops as float32, with a `ColorTransform` applied to each region.

    Args:
        rgb: (crop, row, column, RGB), either uint8 or float32.
        regions: (crop, region, 4), disjoint boxes in pixels. Other pixels keep their values.
        parameters: (crop, region, 7), from `ColorTransform.parameters`.
        clip: If True, clip to the range 0 to 1 and apply gamma.
    """
    batch_size, image_size = rgb.shape[:2]
    indices = torch.arange(max(image_size, batch_size), device=rgb.device)
    is_inside = (indices[:image_size] >= regions[..., :2, None]) & (
        indices[:image_size] < regions[..., 2:, None]
    )
    in_columns, in_rows = is_inside.unbind(2)
    # Rows that cross the same subset of regions have the same parameters, so tabulate each subset.
    bits = 1 << indices[: regions.shape[1], None]
    subsets = indices[: 2 ** regions.shape[1]]
    weights = parameters[..., None] * in_columns[:, :, None]
    tables = (
        torch.einsum("ks,nkpx->pnsx", (subsets & bits).bool().float(), weights)
        .flatten(1, 2)
        .contiguous()
    )
    row_indices = ((in_rows * bits).sum(1) + len(subsets) * indices[:batch_size, None]).flatten()

    def expand_to_pixels(table: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, row_indices).unflatten(0, (batch_size, image_size))

    scale = 1 / 255 if rgb.dtype == torch.uint8 else 1
    source = rgb.permute(3, 0, 1, 2).contiguous().float()
    matrix_row = [expand_to_pixels(table * scale) for table in (tables[0] + 1, *tables[1:3])]
    gamma = expand_to_pixels(tables[6] + 1)
    result = torch.empty_like(rgb, dtype=torch.float32)
    for channel in range(3):
        plane = expand_to_pixels(tables[3 + channel])
        for shift, weight in enumerate(matrix_row):
            plane.addcmul_(source[(channel + shift) % 3], weight)
        if clip:  # On a CPU, log and exp together are three times as fast as pow.
            plane.clamp_(1e-12, 1).log_().mul_(gamma).exp_()
        result[..., channel] = plane
    return result


def blur_randomly(rgb: NDArray[Any], strength: float, rng: np.random.Generator) -> NDArray[Any]:
    if rng.random() < 0.4 * strength:
        return cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.4, 1.2))
    return rgb


def sample_photo_transform(
    rgb: NDArray[Any], strength: float, rng: np.random.Generator
) -> ColorTransform:
    """Sample a change of brightness, contrast, saturation and gamma for the region `rgb`."""

    def sample_factor(max_log: float) -> float:
        return math.exp(strength * rng.uniform(-max_log, max_log))

    stride = max(1, min(rgb.shape[:2]) // _STATISTICS_SIZE)
    weights = np.full(3, 1 / (3 * 255 if rgb.dtype == np.uint8 else 3), np.float32)
    gray = rgb[::stride, ::stride].reshape(-1, 3) @ weights
    mean, std = (float(value.flat[0]) for value in cv2.meanStdDev(gray))
    contrast, target_mean = 1.0, mean
    if rng.random() < 0.7:
        # Interpolate toward a mean and a standard deviation that are independent of the region's.
        target_std = math.exp(rng.uniform(math.log(0.07), math.log(0.27)))
        contrast = min(2.5, target_std / (std + 0.02)) ** strength
        target_mean += strength * (rng.uniform(0.3, 0.65) - mean)
    saturation = math.sqrt(contrast) * sample_factor(0.5)
    matrix = saturation * np.eye(3) + (contrast - saturation) / 3
    offset = target_mean - contrast * mean + strength * rng.normal(0, 0.02, 3)
    return ColorTransform(matrix, offset, sample_factor(0.3))


def sample_normalized_transform(strength: float, rng: np.random.Generator) -> ColorTransform:
    """Sample a change of contrast and mean for a normalized crop, whose values are unbounded."""
    contrast = math.exp(strength * rng.uniform(-0.7, 0.7))
    target_mean = IMAGENET_MEAN + strength * rng.normal(0, IMAGENET_STD)
    return ColorTransform(contrast * np.eye(3), np.full(3, target_mean - contrast * IMAGENET_MEAN))


def sample_hue_matrix(strength: float, rng: np.random.Generator) -> FloatArray:
    """Sample a rotation about the gray axis, which occasionally also desaturates."""
    matrix = cv2.Rodrigues(np.full(3, strength * rng.normal(0, 0.45) / math.sqrt(3)))[0]
    return 1 / 3 + 0.15 * (matrix - 1 / 3) if rng.random() < 0.15 * strength else matrix


def flip_randomly(
    rgb: NDArray[Any],
    masks: NDArray[Any],
    boxes: FloatArray,
    transpose_probability: float,
    rng: np.random.Generator,
) -> tuple[NDArray[Any], NDArray[Any], FloatArray]:
    """Apply one of a square's eight symmetries to a crop, its masks and its boxes.

    `masks` is (object, row, column). `transpose_probability` is the probability that vertical
    flips and transposes are enabled in addition to horizontal flips.
    """
    image_size, can_transpose = len(rgb), rng.random() < transpose_probability
    if rng.random() < 0.5:
        rgb, masks = cv2.flip(rgb, 1), masks[:, :, ::-1]
        boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image_size, 0, image_size, 0]
    if can_transpose and rng.random() < 0.5:
        rgb, masks = rgb[::-1], masks[:, ::-1]
        boxes = boxes[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, image_size, 0, image_size]
    if can_transpose and rng.random() < 0.5:
        rgb, masks = cv2.transpose(rgb), masks.swapaxes(1, 2)
        boxes = boxes[:, [1, 0, 3, 2]]
    return rgb, masks, boxes
