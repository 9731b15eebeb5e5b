"""The local features of a photo, with their positions on the ground."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from uavcv.core.boxes import Array, FloatArray
from uavcv.core.errors import UavcvError
from uavcv.ground.camera_model import CameraModel
from uavcv.ground.enu import EnuFrame
from uavcv.imagery.files import open_image
from uavcv.imagery.keypoints import Keypoints
from uavcv.imagery.view import ScaledView

type Features = tuple[FloatArray, Array]
"""(N, 2) positions, and 8-bit descriptors that are compared by their cosine."""

_SIFT_IMAGE_SIZE_PX, _COARSE_IMAGE_SIZE_PX = 1000, 640
_SIFT_FEATURE_COUNT = 2000
_NO_FEATURES = np.empty((0, 2)), np.empty((0, 0), np.uint8)


@dataclass(frozen=True)
class Photo:
    path: Path
    camera_model: CameraModel
    enu_frame: EnuFrame
    """The frame of the whole survey, used for all ground coordinates."""

    def to_meters(self, pixels: FloatArray) -> FloatArray:
        return self.enu_frame.to_meters(self.camera_model.to_lonlat(pixels))

    @property
    def camera_position_m(self) -> FloatArray:
        return self.enu_frame.to_meters(self.camera_model.enu_frame.to_lonlat(np.zeros(2)))

    @cached_property
    def footprint_circle(self) -> tuple[FloatArray, float]:
        """Approximate center and radius of the footprint, in meters."""
        assert self.camera_model.footprint is not None
        ring = self.enu_frame.to_meters(self.camera_model.footprint[:-1])
        center = np.median(
            self.to_meters(
                self.camera_model.sample_border(4) * 0.2 + np.multiply(self.camera_model.size, 0.4)
            ),
            0,
        )
        center = ring.mean(axis=0) if np.isnan(center).any() else center
        return center, float(np.median(np.hypot(*(ring - center).T)))

    @property
    def gsd_m(self) -> float:
        """Ground sample distance at the resolution used for feature extraction."""
        return (
            2
            * self.footprint_circle[1]
            / min(math.hypot(*self.camera_model.size), 1.2 * _SIFT_IMAGE_SIZE_PX)
        )


def extract_features(photo: Photo) -> Features:
    """Return SIFT features, which match at any difference in scale."""
    return _extract_features(photo, _SIFT_IMAGE_SIZE_PX, _detect_sift_features)


def extract_coarse_features(photo: Photo) -> Features:
    """Return features that are ten times as fast, for scales that differ by under a factor of 2."""
    return _extract_features(photo, _COARSE_IMAGE_SIZE_PX, _detect_polar_features)


def _detect_sift_features(gray: Array) -> Features:
    detector = cv2.SIFT.create(_SIFT_FEATURE_COUNT, contrastThreshold=0.02)
    points, descriptors = detector.detectAndCompute(gray, None)
    if not points:
        return _NO_FEATURES
    # OpenCV puts pixel centers at integers, and its SIFT keypoints are offset by 0.25 px.
    pixels = cv2.KeyPoint.convert(points).astype(float) + 0.25
    # With the square root, cosine similarity is the Hellinger kernel of RootSIFT.
    return pixels, cv2.convertScaleAbs(np.sqrt(descriptors), alpha=16)


def _detect_polar_features(gray: Array) -> Features:
    keypoints = Keypoints.from_gray(gray)
    return keypoints.points[:, None].view(np.float32).astype(float) + 0.5, keypoints.descriptors


def _extract_features(
    photo: Photo, image_size: int, detect_features: Callable[[Array], Features]
) -> Features:
    try:
        with open_image(photo.path) as image:
            view = ScaledView.from_max_side(image, min(image_size, max(image.bounds)))
            rgb = view.read(view.bounds).rgb
            scale = view.scale[:2] * image.bounds[2:] / photo.camera_model.size
    except UavcvError as error:
        raise UavcvError(
            f"{error}; pass --images DIRECTORY, or match by metadata with dedupe --no-register"
        ) from None
    if (rgb == rgb[:1]).all():  # Detection takes as long on a uniform image as on any other.
        return _NO_FEATURES
    gray = np.nan_to_num(rgb @ np.full(3, 1 / 3, np.float32))
    low, high = np.percentile(gray[::4, ::4], [0.1, 99.9])
    gray = cv2.convertScaleAbs(np.maximum(gray - low, 0), alpha=255 / max(high - low, 1e-9))
    pixels, descriptors = detect_features(gray)
    positions = photo.to_meters(pixels / scale)
    is_on_ground = ~np.isnan(positions[:, 0])
    return positions[is_on_ground], descriptors[is_on_ground]
