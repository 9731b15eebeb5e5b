"""Missing plants as objects, on the map or in the pixels of images without a location."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely

from uavcv.analysis.clipping import ComplexArray, to_complex
from uavcv.analysis.inventory import Inventory
from uavcv.analysis.planting_pattern import to_xy
from uavcv.analysis.vacancies import Vacancies, find_vacancies
from uavcv.core.boxes import FloatArray, IndexArray, get_box_centers, get_box_sizes
from uavcv.core.detections import Detections, Feature
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.ground.enu import EnuFrame
from uavcv.labels.dataset import Sample
from uavcv.labels.features import PART_SIZE
from uavcv.labels.vector import to_geometries

GAP_LABEL = "gap"
_UNIT_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j, -1 - 1j]) / 2


@dataclass(frozen=True)
class _Gaps:
    vacancies: Vacancies
    """Its `plant_indices` are rows of the inventory."""
    sizes: FloatArray
    """The side of each gap's square: that of the median plant, and at most the spacing."""
    enu_frame: EnuFrame | None
    """None if the positions are pixels."""

    @classmethod
    def from_plants(
        cls, rows: IndexArray, points: ComplexArray, areas: FloatArray, enu_frame: EnuFrame | None
    ) -> Self | None:
        if (vacancies := find_vacancies(points)) is None:
            return None
        spacings = np.abs(vacancies.steps[:, 0])
        sizes = np.minimum(np.median(areas) ** 0.5 or spacings / 2, spacings)
        return cls(
            replace(vacancies, plant_indices=rows[vacancies.plant_indices]), sizes, enu_frame
        )

    def build_objects(self, rows: IndexArray, to_pixels: FloatArray | None) -> Detections:
        """Build the objects of `rows`. `to_pixels` is a 3 x 2 affine matrix, if one is known."""
        vacancies, unit = self.vacancies[rows], "m" if self.enu_frame else "px"
        rings = to_xy(vacancies.points[:, None] + self.sizes[rows, None] * _UNIT_SQUARE)
        corners = rings * np.nan if to_pixels is None else rings @ to_pixels[:2] + to_pixels[2]
        boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)]).round(2)
        columns = {
            f"spacing_{unit}": np.abs(vacancies.steps[:, 0]).round(2).tolist(),
            f"row_spacing_{unit}": vacancies.row_spacings.round(2).tolist(),
        }
        geometries = [None] * len(rows)
        if self.enu_frame:
            shapes = shapely.polygons(self.enu_frame.to_lonlat(rings).round(8))
            geometries = to_geometries(shapes, None)
            columns = {"area_m2": (self.sizes[rows] ** 2).round(4).tolist(), **columns}
        records: list[Feature] = [
            {"geometry": geometry, "properties": {}} for geometry in geometries
        ]
        objects = Detections.from_arrays(boxes, [GAP_LABEL] * len(rows), records=records)
        return objects.with_properties(**columns)


def find_gaps(inventory: Inventory, keep_plants: bool = False) -> Iterator[Sample]:
    """Yield the parts of `inventory` with its gaps, each in the image of an adjacent plant.

    Objects with a location form one plantation. Otherwise, each image is searched in its pixels.
    """
    names = list(inventory.images)
    indices_by_name = {name: index for index, name in enumerate(names)}
    part_images = [indices_by_name[header.image] for header in inventory.headers]
    image_indices = np.repeat(np.array(part_images, np.intp), inventory.counts)
    is_plant = ~inventory.ignore & (inventory.labels != GAP_LABEL)
    plant_rows = _group_rows(np.flatnonzero(is_plant), image_indices[is_plant], len(names))
    is_on_map = inventory.is_located.any()
    search = _search_map if is_on_map else _search_images
    results, irregular_names = search(inventory, plant_rows, image_indices)
    if irregular_names:
        warn(f"{format_names(irregular_names)}: the objects form no rows or grid, so no gaps")
    remaining_counts = np.bincount(part_images, minlength=len(names))
    for part, index in zip(
        inventory.parts if keep_plants else inventory.headers, part_images, strict=True
    ):
        remaining_counts[index] -= 1
        if not remaining_counts[index] and index in results:
            gaps, rows, to_pixels = results.pop(index)
            for start in range(0, len(rows), PART_SIZE):
                objects = gaps.build_objects(rows[start : start + PART_SIZE], to_pixels)
                if is_on_map and len(names) > 1:  # Later commands must not merge them as views.
                    objects = objects.with_properties(views=[1] * len(objects))
                yield Sample(part.image, objects, split=part.split)
        if "classes" in part.metadata:
            classes = part.metadata["classes"] if keep_plants else []
            part = part.with_metadata(classes=list(dict.fromkeys([*classes, GAP_LABEL])))
        yield part


type _GapsByImage = dict[int, tuple[_Gaps, IndexArray, FloatArray | None]]
"""By image index: the gaps, the rows of that image, and the matrix to its pixels."""
type _Results = tuple[_GapsByImage, list[str | None]]
"""The gaps, and the names of the inputs without a pattern."""


def _search_map(
    inventory: Inventory, plant_rows: list[IndexArray], image_indices: IndexArray
) -> _Results:
    inventory.check_located()
    plant_rows = [rows[inventory.is_located[rows]] for rows in plant_rows]
    if not len(rows := np.concatenate(plant_rows)):
        return {}, []
    enu_frame = EnuFrame.from_points(inventory.lonlat[rows])
    meters = enu_frame.to_meters(inventory.lonlat)
    gaps = _Gaps.from_plants(rows, to_complex(meters[rows]), inventory.areas_m2[rows], enu_frame)
    if not gaps:
        return {}, [inventory.name]
    gap_images = image_indices[gaps.vacancies.plant_indices]
    gap_rows = _group_rows(np.arange(len(gap_images)), gap_images, len(plant_rows))
    return {
        index: (gaps, gap_rows[index], _fit_affine(meters[rows], inventory.boxes[rows]))
        for index, rows in enumerate(plant_rows)
        if len(gap_rows[index])
    }, []


def _search_images(inventory: Inventory, plant_rows: list[IndexArray], _: IndexArray) -> _Results:
    if np.isnan(inventory.boxes).any():
        raise UavcvError(f"{inventory.name}: has objects with neither a geometry nor a box")
    results: _GapsByImage = {}
    irregular_names: list[str | None] = []
    for index, (name, rows) in enumerate(zip(inventory.images, plant_rows, strict=True)):
        boxes = inventory.boxes[rows]
        areas = get_box_sizes(boxes).prod(axis=1)
        if gaps := _Gaps.from_plants(rows, to_complex(get_box_centers(boxes)), areas, None):
            results[index] = gaps, np.arange(len(gaps.sizes)), np.eye(3, 2)
        elif len(rows):
            irregular_names.append(name or inventory.name)
    return results, irregular_names


def _group_rows(rows: IndexArray, groups: IndexArray, group_count: int) -> list[IndexArray]:
    stops = np.bincount(groups, minlength=group_count).cumsum()
    return np.split(rows[groups.argsort(kind="stable")], stops[:-1])[:group_count]


def _fit_affine(meters: FloatArray, boxes: FloatArray) -> FloatArray | None:
    """Fit the mapping from meters to an image's pixels, which therefore need not be readable."""
    if np.isnan(boxes).any():
        return None
    design = np.column_stack([meters, np.ones(len(meters))])
    matrix, _, rank, _ = np.linalg.lstsq(design, get_box_centers(boxes), rcond=1e-9)
    return matrix if rank == 3 else None
