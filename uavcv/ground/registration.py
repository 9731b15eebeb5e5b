"""Joint registration of photos: minimize tie point residuals, with the metadata as a prior.

Each correction is a ground-plane homography, which can undo errors in position, height and angle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from uavcv.core.boxes import FloatArray
from uavcv.ground.camera_model import POSITION_STD_M
from uavcv.ground.photo_features import Photo
from uavcv.ground.tie_points import TiePoints

_ITERATION_COUNT, _MAX_TIE_POINTS_PER_PAIR, _TIE_POINT_STD_PX = 8, 40, 3
# Standard deviations of rotation (radians), log scale, stretch, shear and two tilts (radians).
_PRIOR_STDS = (math.radians(15), 0.04, 0.01, 0.01, 0.05, 0.05)
_GROSS_ROTATION_RAD = math.radians(40)


@dataclass
class Correction:
    origin: FloatArray
    matrix: FloatArray

    @property
    def is_gross(self) -> bool:
        return abs(math.atan2(self.matrix[1, 0], self.matrix[0, 0])) > _GROSS_ROTATION_RAD

    def __call__(self, points: FloatArray) -> FloatArray:
        homogeneous = (points - self.origin) @ self.matrix[:, :2].T + self.matrix[:, 2]
        return self.origin + homogeneous[..., :2] / homogeneous[..., 2:]


def _build_homography(parameters: FloatArray) -> FloatArray:
    east, north, rotation, log_scale, stretch, shear, *tilts = parameters
    cos, sin = (math.exp(log_scale) * function(rotation) for function in (math.cos, math.sin))
    return np.array(
        [[cos + stretch, shear - sin, east], [sin + shear, cos - stretch, north], [*tilts, 1]]
    )


def _compute_jacobian(points: FloatArray) -> FloatArray:
    """Return d(east, north) / d(`_build_homography` parameters), with shape (N, 2, 8)."""
    x, y = points.T
    one = np.ones(len(points))
    zero = np.zeros(len(points))
    east = [one, zero, -y, x, x, y, -x * x, -x * y]
    return np.array([east, [zero, one, x, y, -y, x, -x * y, -y * y]]).transpose(2, 0, 1)


def estimate_corrections(
    photos: Sequence[Photo], tie_point_sets: Sequence[TiePoints]
) -> list[Correction]:
    origins = np.array([photo.footprint_circle[0] for photo in photos]).reshape(-1, 2)
    prior_corrections = -np.radians(
        [photo.camera_model.quality.yaw_correction or 0 for photo in photos]
    )
    rotations = _estimate_gross_rotations(origins, tie_point_sets, prior_corrections)
    corrections = [
        Correction(origin, _build_homography(np.array([0, 0, rotation, 0, 0, 0, 0, 0])))
        for origin, rotation in zip(origins, rotations, strict=True)
    ]
    if not tie_point_sets:
        return corrections
    prior_precisions = np.array([_get_prior_stds(photo) for photo in photos]) ** -2
    gsds_m = np.array([photo.gsd_m for photo in photos])
    total_update = np.zeros((len(photos), 8))
    for iteration in range(_ITERATION_COUNT):
        step = _solve_gauss_newton_step(
            corrections,
            tie_point_sets,
            gsds_m,
            prior_precisions,
            total_update,
            is_robust=iteration > 1,
        )
        for correction, update in zip(corrections, step, strict=True):
            translation = _build_homography(np.append(correction.matrix[:2, 2], np.zeros(6)))
            centered_update = translation @ _build_homography(update) @ np.linalg.inv(translation)
            matrix = centered_update @ correction.matrix
            correction.matrix = matrix / matrix[2, 2]
        total_update += step
    return corrections


def _get_prior_stds(photo: Photo) -> list[float]:
    camera_model = photo.camera_model
    position_std_m = math.hypot(
        camera_model.camera.accuracy_m or POSITION_STD_M, camera_model.height_m * math.radians(1.5)
    )
    perspective_stds = [std / camera_model.height_m for std in _PRIOR_STDS[4:]]
    return [position_std_m, position_std_m, *_PRIOR_STDS[:4], *perspective_stds]


def _estimate_gross_rotations(
    origins: FloatArray, tie_point_sets: Sequence[TiePoints], prior_corrections: FloatArray
) -> FloatArray:
    """Estimate each photo's rotation from the angle between its image and GPS baselines.

    `prior_corrections` are those of `locate`, in radians counterclockwise. They used only a subset
    of the photos, so all except reversals are estimated again from the recorded yaw.
    """
    sums = np.zeros(len(origins), complex)
    squared_lengths = np.zeros(len(origins))
    for tie_points in tie_point_sets:
        a, b = tie_points.photo_indices
        rotation, shift = (tie_points.similarity @ [[1, 0], [0, 0], [0, 1]]).T @ [1, 1j]
        origin_a, origin_b = origins[[a, b]] @ [1, 1j]
        image_baselines = {
            a: (origin_b - shift) / rotation - origin_a,
            b: rotation * origin_a + shift - origin_b,
        }
        for index, gps_baseline in ((a, origin_b - origin_a), (b, origin_a - origin_b)):
            sums[index] += gps_baseline * np.conj(image_baselines[index])
            squared_lengths[index] += abs(image_baselines[index]) ** 2
    reverted = prior_corrections * (
        (squared_lengths > 0) & ~np.isclose(np.abs(prior_corrections), math.pi)
    )
    sums *= np.exp(1j * reverted)
    is_significant = np.sqrt(squared_lengths) > 4 * POSITION_STD_M
    is_gross = is_significant & (np.abs(np.angle(sums)) > _GROSS_ROTATION_RAD)
    # Compass bias is constant, so the remaining photos get one common rotation if significant.
    rotations = np.angle(sums) * is_gross
    if (is_remaining := ~is_gross & (squared_lengths > 0)).any():
        common_rotation = np.angle(sums[is_remaining].sum())
        displacement_m = abs(common_rotation) * np.linalg.norm(
            origins[is_remaining] - origins[is_remaining].mean(axis=0)
        )
        rotations[is_remaining] = common_rotation * (displacement_m > 3 * POSITION_STD_M)
    return rotations - reverted


def _solve_gauss_newton_step(
    corrections: list[Correction],
    tie_point_sets: Sequence[TiePoints],
    gsds_m: FloatArray,
    prior_precisions: FloatArray,
    total_update: FloatArray,
    is_robust: bool,
) -> FloatArray:
    blocks, parameter_indices, right_side = [], [], -prior_precisions * total_update
    for tie_points in tie_point_sets:
        pair = list(tie_points.photo_indices)
        points = tie_points.points[
            :, :: math.ceil(tie_points.points.shape[1] / _MAX_TIE_POINTS_PER_PAIR)
        ]
        first_points, second_points = (
            corrections[index](photo_points)
            for index, photo_points in zip(pair, points, strict=True)
        )
        residuals, std_m = second_points - first_points, _TIE_POINT_STD_PX * gsds_m[pair].max()
        # Parallax is not noise, but it must not outweigh the tie points at ground level.
        weights = 1 / (
            std_m**2 + (residuals**2).sum(axis=1)
            if is_robust
            else np.full(len(residuals), std_m**2)
        )
        # Linearize at the midpoint; otherwise shrinking the survey would reduce the residuals.
        midpoints = (first_points + second_points) / 2
        first_jacobian, second_jacobian = (
            _compute_jacobian(midpoints - corrections[n](corrections[n].origin)) for n in pair
        )
        jacobian = np.concatenate([first_jacobian, -second_jacobian], axis=2).reshape(-1, 16)
        weighted = jacobian.T * weights.repeat(2)
        blocks.append(weighted @ jacobian)
        parameter_indices.append((8 * np.array(pair)[:, None] + np.arange(8)).ravel())
        right_side[pair] += (weighted @ residuals.ravel()).reshape(2, 8)
    rows = np.repeat(parameter_indices, 16, axis=1).ravel()
    columns = np.tile(parameter_indices, 16).ravel()
    normal_matrix = sparse.csc_array((np.ravel(blocks), (rows, columns)), (right_side.size,) * 2)
    return spsolve(
        normal_matrix + sparse.diags_array(prior_precisions.ravel()), right_side.ravel()
    ).reshape(-1, 8)
