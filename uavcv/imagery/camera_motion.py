"""Estimation of the image motion that a moving camera causes between two frames."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import simplejpeg

from uavcv.core.boxes import Array, BoolArray, FloatArray
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image
from uavcv.imagery.jpeg import decode_jpeg
from uavcv.imagery.normalization import estimate_white_level, to_float_image
from uavcv.imagery.view import ScaledView

_MIN_THUMBNAIL_AREA_PX = 220 * 220
_CORNER_COUNT, _CORNER_CELL_PX = 64, 4
_FEATURE_COUNT = 700
_MIN_INLIER_COUNT = 12
# With a smaller fraction of inliers, the motion exceeded the range of optical flow.
_MIN_FLOW_INLIER_FRACTION = 0.3
# The first allows for parallax.
_SIMILARITY_TOLERANCE_PX, _HOMOGRAPHY_TOLERANCE_PX = 5.0, 0.75
_MAX_ZOOM = 2.0
_FLOW_OPTIONS: dict[str, Any] = {"winSize": (12, 12), "maxLevel": 3, "criteria": (3, 8, 0.05)}


@dataclass(frozen=True)
class Thumbnail:
    """A frame as 8-bit RGB, reduced by a power of two."""

    rgb: Array
    image_size: tuple[int, int]
    time_s: float | None = None
    """The time of a video frame."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        if path.suffix.lower() in (".jpg", ".jpeg"):
            # Parsing the tags would take half as long as decoding at a reduced size.
            with suppress(OSError, ValueError):
                content = path.read_bytes()
                height, width, *_ = simplejpeg.decode_jpeg_header(content)
                if b"Exif\0" not in content[: 2**16]:
                    rgb = decode_jpeg(content, _get_reduced_size(width, height))
                    if rgb is not None:
                        return cls(rgb, (width, height))
        with open_image(path) as image:
            return cls.from_image(image)

    @classmethod
    def from_image(cls, image: Image) -> Self:
        rgb = _read_resized(image, _get_reduced_size(image.width, image.height))
        time_s = getattr(image, "time_s", None)
        return cls(np.ascontiguousarray(rgb, np.uint8), (image.width, image.height), time_s)

    @cached_property
    def scale(self) -> FloatArray:
        """Thumbnail pixels per image pixel, along x and y."""
        return np.divide(self.rgb.shape[1::-1], self.image_size)

    @cached_property
    def gray(self) -> Array:
        return cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY)

    @cached_property
    def features(self) -> tuple[Any, Any]:
        """ORB keypoints and descriptors."""
        detector = cv2.ORB.create(_FEATURE_COUNT, nlevels=3, edgeThreshold=16, fastThreshold=7)
        return detector.detectAndCompute(self.gray, None)


def _get_reduced_size(width: int, height: int) -> tuple[int, int]:
    divisor = 2 ** max(0, int(math.log(width * height / _MIN_THUMBNAIL_AREA_PX, 4)))
    return math.ceil(width / divisor), math.ceil(height / divisor)


def _read_resized(image: Image, size: tuple[int, int]) -> Array:
    if read_resized := getattr(image, "read_resized", None):
        return read_resized(size)
    view = ScaledView(image, (size[0] / image.width, size[1] / image.height))
    if (pixels := view.read(view.bounds)).rgb.dtype == np.uint8:
        return pixels.rgb
    return to_float_image(pixels, estimate_white_level(image), image.nodata) * 255


def transform_points(points: FloatArray, homography: FloatArray) -> FloatArray:
    """Apply a 3 x 3 `homography` to an array of shape (..., 2)."""
    projected = points @ homography[:, :2].T + homography[:, 2]
    return projected[..., :2] / np.maximum(projected[..., 2:], 1e-6)


def estimate_camera_motion(
    previous: Thumbnail, current: Thumbnail, boxes: FloatArray
) -> FloatArray | None:
    """Return the homography between two frames in image pixels, or None if they do not match.

    Args:
        previous: The source frame.
        current: The target frame.
        boxes: The objects in `previous`, whose own motion is excluded.
    """
    if previous.rgb.shape != current.rgb.shape:
        return None
    corners = _find_background_corners(previous, boxes)
    homography = _fit_homography(*_compute_flow(previous, current, corners), len(corners))
    if homography is None:
        homography = _fit_homography(*_match_features(previous, current))
    if homography is None:
        return None
    # OpenCV's coordinates start at the center of a pixel, and those of boxes at its corner.
    scaling = np.array([[previous.scale[0], 0, -0.5], [0, previous.scale[1], -0.5], [0, 0, 1]])
    return np.linalg.inv(scaling) @ homography @ scaling


def _find_background_corners(thumbnail: Thumbnail, boxes: FloatArray) -> Array:
    """Return textured points outside `boxes`. Flow does not need exact corners."""
    factors = {"fx": 1 / _CORNER_CELL_PX, "fy": 1 / _CORNER_CELL_PX}
    gray = cv2.resize(thumbnail.gray, None, interpolation=cv2.INTER_AREA, **factors)
    mask, scale = np.ones_like(gray), np.tile(thumbnail.scale, 2) / _CORNER_CELL_PX
    for x0, y0, x1, y1 in (boxes * scale + [-1, -1, 2, 2]).clip(0, 1e6).astype(int).tolist():
        mask[y0:y1, x0:x1] = 0
    spacing = np.sqrt(gray.size / _CORNER_COUNT) * 0.6
    corners = cv2.goodFeaturesToTrack(gray, _CORNER_COUNT, 0.002, spacing, mask=mask)
    if corners is None:
        return np.empty((0, 2), np.float32)
    return (corners.reshape(-1, 2) + 0.5) * _CORNER_CELL_PX


def _compute_flow(previous: Thumbnail, current: Thumbnail, points: Array) -> tuple[Array, Array]:
    if not len(points):
        return points, points
    targets, status, _ = cv2.calcOpticalFlowPyrLK(
        previous.gray, current.gray, points, None, **_FLOW_OPTIONS
    )
    is_tracked: BoolArray = status.ravel() > 0
    return points[is_tracked], targets[is_tracked]


def _match_features(previous: Thumbnail, current: Thumbnail) -> tuple[Array, Array]:
    (sources, source_descriptors), (targets, target_descriptors) = (
        previous.features,
        current.features,
    )
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(source_descriptors, target_descriptors) if sources and targets else ()
    pairs = [(sources[match.queryIdx].pt, targets[match.trainIdx].pt) for match in matches]
    points = np.array(pairs, np.float32).reshape(-1, 2, 2)
    return points[:, 0].copy(), points[:, 1].copy()


def _fit_homography(sources: Array, targets: Array, candidate_count: int = 0) -> FloatArray | None:
    """Fit a similarity, or a homography if it explains nearly all points, as flat ground does."""
    if len(sources) < _MIN_INLIER_COUNT:
        return None
    similarity, inliers = cv2.estimateAffinePartial2D(
        sources, targets, ransacReprojThreshold=_SIMILARITY_TOLERANCE_PX
    )
    min_count = max(_MIN_INLIER_COUNT, _MIN_FLOW_INLIER_FRACTION * candidate_count)
    if similarity is None or inliers.sum() < min_count:
        return None
    if not 1 / _MAX_ZOOM < np.hypot(*similarity[0, :2]) < _MAX_ZOOM:
        return None
    homography, planar = cv2.findHomography(
        sources, targets, cv2.RANSAC, _HOMOGRAPHY_TOLERANCE_PX, maxIters=12
    )
    if homography is not None and planar.sum() >= max(0.9 * inliers.sum(), 3 * _MIN_INLIER_COUNT):
        return homography
    return np.vstack([similarity, [0, 0, 1]])
