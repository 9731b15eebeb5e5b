"""The empty positions of a planting pattern. Positions are complex numbers, in any unit."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from uavcv.analysis.clipping import ComplexArray, to_complex
from uavcv.analysis.planting_pattern import PlantingPattern, to_xy
from uavcv.core.boxes import BoolArray, FloatArray, IndexArray

# The longest run of missing plants, in row spacings and in steps.
_MAX_RUN_ROWS, _MAX_RUN_STEPS = 12, 40
# A plant within this fraction of the spacing occupies a position.
_MATCH_RADIUS, _OCCUPIED_RADIUS = 0.5, 0.66
# A road is an empty strip of this size, and a clearing an empty disk, in spacings.
_ROAD_HALF_LENGTH, _MIN_ROAD_WIDTH, _MIN_CLEARING_RADIUS = 5, 0.85, 2.6
_ROAD_DIRECTIONS = np.exp(-1j * np.radians(np.arange(-90, 90, 2))).astype(np.complex64)
_MIN_ROAD_VACANCIES, _MIN_ROW_ASPECT, _BATCH_SIZE = 5, 1.2, 200


@dataclass(frozen=True)
class Vacancies:
    points: ComplexArray
    plant_indices: IndexArray
    """The plant from which each position was extrapolated."""
    steps: ComplexArray
    """(N, 3) as in `PlantingPattern`."""
    row_spacings: FloatArray
    axes: BoolArray
    """(N, 3): whether plants enclose the position along each axis of the pattern."""

    def __getitem__(self, rows: BoolArray | IndexArray) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))


def find_vacancies(points: ComplexArray) -> Vacancies | None:
    """Return the missing plants, or None if `points` follow no pattern.

    A position must lie between two plants of a row or of another grid axis, which excludes
    headlands. Positions in roads and clearings are then removed.
    """
    points, indices = np.unique(points, return_index=True)
    if len(points) < 5:
        return None
    tree = KDTree(to_xy(points))
    pattern = PlantingPattern.from_points(points, tree)
    if not pattern.is_regular.any():
        return None
    vacancies = _interpolate_runs(points, tree, pattern)
    vacancies = vacancies[tree.query(to_xy(vacancies.points))[0] > _get_radii(vacancies)]
    if not len(vacancies.points):
        return vacancies
    vacancies = _merge_duplicates(vacancies)
    vacancies = vacancies[~_is_in_clearing(vacancies, tree) & ~_is_on_road(vacancies, tree)]
    vacancies = vacancies[~_is_on_uneven_border(vacancies, int(pattern.is_regular.sum()))]
    vacancies.plant_indices[:] = indices[vacancies.plant_indices]
    return vacancies[np.lexsort([vacancies.points.real, -vacancies.points.imag])]


def _get_radii(vacancies: Vacancies) -> FloatArray:
    return _OCCUPIED_RADIUS * np.abs(vacancies.steps[:, 0])


def _interpolate_runs(points: ComplexArray, tree: KDTree, pattern: PlantingPattern) -> Vacancies:
    """Step from each plant along each axis to the next plant, and divide the distance evenly."""
    runs = []
    for axis, steps in enumerate(pattern.steps.T):
        for direction in (1, -1):
            rows = np.flatnonzero(pattern.is_regular & ~np.isnan(steps))
            for step_count in range(1, _MAX_RUN_STEPS + 1):
                targets = points[rows] + direction * step_count * steps[rows]
                spacings = np.abs(pattern.steps[rows, 0])
                distances, ends = tree.query(
                    to_xy(targets), distance_upper_bound=spacings.max(initial=0)
                )
                is_found = distances < _MATCH_RADIUS * spacings
                starts, ends = rows[is_found], ends[is_found]
                for index in range(1, step_count):
                    positions = (
                        points[starts] + (points[ends] - points[starts]) * index / step_count
                    )
                    runs.append((positions, starts, np.full(len(starts), axis)))
                rows = rows[distances > _OCCUPIED_RADIUS * spacings]
                is_open = step_count * abs(steps[rows]) < _MAX_RUN_ROWS * pattern.row_spacings[rows]
                if not len(rows := rows[is_open]):
                    break
    empty = (np.empty(0, complex), np.empty(0, np.intp), np.empty(0, np.intp))
    positions, starts, axes = map(np.concatenate, zip(empty, *runs, strict=True))
    spacings = pattern.steps[starts], pattern.row_spacings[starts]
    return Vacancies(positions, starts, *spacings, axes[:, None] == range(3))


def _merge_duplicates(vacancies: Vacancies) -> Vacancies:
    """Keep the first estimate of each position, with the axes of all its estimates."""
    tree, radii = KDTree(to_xy(vacancies.points)), _get_radii(vacancies)
    distances, neighbors = tree.query(tree.data, 8, distance_upper_bound=radii.max())
    rows = np.arange(tree.n)
    first = np.where(distances < radii[:, None], neighbors, rows[:, None]).min(axis=1)
    # The patterns of two plants may list the axes of a grid in different orders.
    with np.errstate(invalid="ignore"):
        ratios = vacancies.steps[first] / vacancies.steps[vacancies.axes][:, None]
    np.logical_or.at(vacancies.axes, first, np.abs(ratios.imag) < 0.3 * np.abs(ratios))
    return vacancies[first == rows]


def _is_in_clearing(vacancies: Vacancies, plant_tree: KDTree) -> BoolArray:
    """Test for a large empty disk, as in a pond or at an inner corner of the field."""
    xy, is_inside = to_xy(vacancies.points), np.zeros(len(vacancies.points), bool)
    radii = plant_tree.query(xy)[0]
    if (is_center := radii > _MIN_CLEARING_RADIUS * vacancies.row_spacings).any():
        for indices in KDTree(xy).query_ball_point(xy[is_center], radii[is_center]):
            is_inside[indices] = True
    return is_inside


def _is_on_road(vacancies: Vacancies, plant_tree: KDTree) -> BoolArray:
    """Test for a long empty strip, in any direction, that is centered on each position."""
    xy, is_on_road = to_xy(vacancies.points), np.zeros(len(vacancies.points), bool)
    tree = KDTree(xy)
    distances = tree.query(xy, [_MIN_ROAD_VACANCIES])[0][:, 0]
    rows = np.flatnonzero(
        distances < _ROAD_HALF_LENGTH * np.nan_to_num(vacancies.row_spacings, posinf=0)
    )
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = rows[start : start + _BATCH_SIZE]
        offsets = _get_lateral_offsets(vacancies[batch], plant_tree, 90)
        left, right = (
            np.where(side > -0.01, side, np.inf).min(axis=2) for side in (offsets, -offsets)
        )
        is_strip = (left + right > _MIN_ROAD_WIDTH) & (np.minimum(left, right) > 0.01)
        offsets = _get_lateral_offsets(vacancies[batch], tree, 30)
        is_inside = (offsets < left[..., None] - 0.1) & (offsets > 0.1 - right[..., None])
        is_strip &= is_inside.sum(axis=2) >= _MIN_ROAD_VACANCIES
        # A long run of missing plants is an empty strip too, but plants enclose it in its row.
        is_along_row = np.abs(_ROAD_DIRECTIONS.imag) < 0.15
        is_run = vacancies.axes[batch, :1] & is_along_row
        is_on_road[batch] = (is_strip & ~is_run).any(axis=1)
    return is_on_road


def _get_lateral_offsets(vacancies: Vacancies, tree: KDTree, count: int) -> FloatArray:
    """Return the offset of `count` nearby points from each strip's center line, in spacings.

    The shape is (vacancy, direction, point). Points beyond the ends of the strip are infinite.
    """
    steps = vacancies.steps[:, :1]
    aspects = vacancies.row_spacings[:, None] / np.abs(steps)
    candidate_count = min(int(count * np.median(aspects).clip(1, 10)), tree.n)
    neighbors = tree.query(to_xy(vacancies.points), range(1, candidate_count + 1))[1]
    offsets = (to_complex(tree.data[neighbors]) - vacancies.points[:, None]) / steps
    offsets.imag /= aspects
    offsets = np.take_along_axis(offsets, np.abs(offsets).argsort()[:, :count], axis=1)
    rotated = offsets.astype(np.complex64)[:, None] * _ROAD_DIRECTIONS[:, None]
    return np.where(np.abs(rotated.real) < _ROAD_HALF_LENGTH, rotated.imag, np.inf)


def _is_on_uneven_border(vacancies: Vacancies, plant_count: int) -> BoolArray:
    """Test for rows of unequal length: far more vacancies along the border than inside."""
    is_border = (~vacancies.axes & ~np.isnan(vacancies.steps)).any(axis=1)
    has_rows = vacancies.row_spacings > _MIN_ROW_ASPECT * np.abs(vacancies.steps[:, 0])
    is_border &= ~(has_rows & vacancies.axes[:, 0])
    expected_count = 2 * _ROAD_HALF_LENGTH * np.count_nonzero(~is_border) / plant_count
    xy, radii = to_xy(vacancies.points[is_border]), vacancies.row_spacings[is_border]
    counts = KDTree(xy).query_ball_point(xy, _ROAD_HALF_LENGTH * radii, return_length=True)
    is_border[is_border] = counts > max(3, 1 + expected_count + 3 * expected_count**0.5)
    return is_border
