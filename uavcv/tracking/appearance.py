"""Color descriptors of objects, weighted by how well they separate the objects of a sequence."""

from dataclasses import dataclass

import cv2
import numpy as np

from uavcv.core.boxes import Array, FloatArray
from uavcv.imagery.camera_motion import Thumbnail

_STRIPE_COUNT = 3
# Sample positions in box sizes. They omit the border, which is mostly background.
_SAMPLE_GRID = np.dstack(np.meshgrid(np.linspace(-0.27, 0.27, 9), np.linspace(-0.4, 0.4, 18)))
_QUANTILE_INDICES = [8, 27, 45]
DESCRIPTOR_SIZE = _STRIPE_COUNT * len(_QUANTILE_INDICES) * 3
_WEIGHT, _MAX_LOG_RATIO, _MIN_VARIANCE = 1.5, 6, 0.06


def compute_descriptors(thumbnail: Thumbnail, centers: FloatArray, sizes: FloatArray) -> Array:
    """Return three quantiles of luma and chroma in each horizontal stripe of each box."""
    points = (centers[:, None, None] + sizes[:, None, None] * _SAMPLE_GRID) * thumbnail.scale - 0.5
    coordinates = points.reshape(len(centers), -1, 2).astype(np.float32)
    rgb = cv2.remap(thumbnail.rgb, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    stripes = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb).reshape(len(centers), _STRIPE_COUNT, -1, 3)
    quantiles = np.sort(stripes, axis=2, kind="stable")[:, :, _QUANTILE_INDICES].astype(np.float32)
    quantiles[..., 0] = 3 * np.sqrt(quantiles[..., 0])  # Lighting changes luma more than chroma.
    return quantiles.reshape(len(centers), DESCRIPTOR_SIZE)


def compute_log_distances(first: Array, second: Array) -> FloatArray:
    """Compare corresponding descriptors."""
    return np.log(np.abs(first - second).mean(axis=-1) + 0.4)


@dataclass
class AppearanceModel:
    """A linear discriminant between the log distances of matching and of different objects.

    It is fitted online, so it has no weight where objects look alike, as in thermal video.
    """

    match_mean: float = 1.8
    mismatch_mean: float = 2.4
    variance: float = 0.15

    def compute_log_ratios(self, log_distances: FloatArray) -> FloatArray:
        slope = max(self.mismatch_mean - self.match_mean, 0) / max(self.variance, _MIN_VARIANCE)
        margins = (self.match_mean + self.mismatch_mean) / 2 - log_distances
        return np.nan_to_num(_WEIGHT * slope * margins).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)

    def update(self, tracked: Array, detected: Array) -> None:
        """Learn from the descriptors of matched tracks and of their detections."""
        matches = compute_log_distances(tracked, detected)
        if len(matches) < 2 or np.isnan(matches).any():
            return
        mismatches = compute_log_distances(tracked, np.roll(detected, 1, axis=0))
        rate = min(0.5, 0.02 * len(matches))
        self.variance += rate * (((matches - self.match_mean) ** 2).mean() - self.variance)
        self.match_mean += rate * (matches.mean() - self.match_mean)
        self.mismatch_mean += rate * (mismatches.mean() - self.mismatch_mean)
