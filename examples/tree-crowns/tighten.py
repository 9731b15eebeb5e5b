"""Undo the enlargement of boxes by Roboflow's rotation and shear augmentation.

Each transform replaced every box with the bounds of its transformed corners, which makes a crown's
box up to 50% wider. Both transforms are estimated from the image's black corners.
"""

import itertools

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
MAX_ANGLE = np.radians(15)
GRID_PX = 104


def _make_matrices(angles: Array) -> tuple[Array, Array]:
    """Return rotation and shear matrices for rows of (rotation, x shear, y shear) in radians."""
    rotation_angle, (x, y) = angles[:, 0], np.tan(angles[:, 1:]).T
    rotation = np.array(
        [
            [np.cos(rotation_angle), -np.sin(rotation_angle)],
            [np.sin(rotation_angle), np.cos(rotation_angle)],
        ]
    )
    shear = np.array([[np.ones_like(x), x], [y, np.ones_like(x)]])
    return rotation.transpose(2, 0, 1), shear.transpose(2, 0, 1)


def fit_transforms(rgb: NDArray[np.uint8]) -> tuple[Array, Array]:
    """Search, coarse to fine, for the rotation and shear that explain the black corners."""
    thumbnail = cv2.resize(rgb.max(axis=2), (GRID_PX, GRID_PX), interpolation=cv2.INTER_AREA)
    points = (np.mgrid[:GRID_PX, :GRID_PX][::-1].reshape(2, -1) + 0.5) / GRID_PX * 2 - 1
    is_border = np.abs(points).max(axis=0) > 0.6
    points, is_black = points[:, is_border].astype(np.float32), thumbnail.ravel()[is_border] < 12
    best = np.zeros(3)
    for step, radius in ((MAX_ANGLE / 4, 4), (MAX_ANGLE / 9, 2), (MAX_ANGLE / 30, 2)):
        offsets = np.array(list(itertools.product(range(-radius, radius + 1), repeat=3)))
        angles = best + step * offsets
        rotation, shear = _make_matrices(angles)
        outside = np.zeros((len(angles), len(is_black)), bool)
        for matrix in (shear, shear @ rotation):  # The image was cropped after each transform.
            outside |= (np.abs(np.linalg.inv(matrix).astype(np.float32) @ points) > 1).any(axis=1)
        # Break ties toward the smallest angles, which change the labels least.
        best = angles[np.argmin((outside != is_black).sum(axis=1) + np.abs(angles).sum(axis=1))]
    rotation, shear = _make_matrices(best[None])
    return rotation[0], shear[0]


def tighten_boxes(rgb: NDArray[np.uint8], boxes: Array) -> Array:
    """Shrink `boxes` to the bounds of their original inscribed ellipses after both transforms."""
    rotation, shear = fit_transforms(rgb)
    loose_sizes = boxes[:, 2:] - boxes[:, :2]
    original_sizes = np.maximum(
        loose_sizes @ np.linalg.inv(np.abs(shear) @ np.abs(rotation)).T, loose_sizes / 2
    )
    tight_sizes = np.sqrt(original_sizes**2 @ ((shear @ rotation) ** 2).T)
    margin = np.maximum(loose_sizes - tight_sizes, 0) / 2
    bounds = np.array([0, 0, *rgb.shape[1::-1]])
    # An edge on the image border was clipped, so it has no margin to remove.
    return boxes + np.hstack([margin, -margin]) * (np.abs(boxes - bounds) > 1)
