"""Zones for zonal statistics: user-supplied polygons or grid cells."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from uavcv.analysis.clipping import ComplexArray
from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, UsageError, format_names
from uavcv.core.polygons import GeometryArray
from uavcv.ground.enu import get_utm_crs
from uavcv.imagery.georef import get_transformer
from uavcv.labels.dataset import Dataset
from uavcv.labels.filters import extract_polygons
from uavcv.labels.read import LabelReader
from uavcv.labels.records import to_label
from uavcv.labels.vector import to_shapes

MAX_GRID_CELLS, _MAX_UNUSED_CELLS = 1_000_000, 10_000
_BATCH_SIZE = 20_000
_NAME_KEYS = ("name", "plot", "zone", "id", "label")


@dataclass(frozen=True)
class Zones:
    shapes: GeometryArray
    """In longitude and latitude."""
    attributes: list[dict[str, Any]]

    @cached_property
    def names(self) -> list[str]:
        """Each zone's name: a `_NAME_KEYS` attribute, or else its first string attribute."""
        normalized = (
            {key.lower(): value for key, value in zone.items() if value not in (None, "")}
            for zone in self.attributes
        )
        return [
            to_label(
                next((zone[key] for key in _NAME_KEYS if key in zone), _get_first_string(zone))
            )
            for zone in normalized
        ]

    def with_aliases(self, names: Mapping[str, str]) -> Self:
        """Return a copy with attribute aliases. `names` maps each alias to an existing name."""
        keys_by_casefold = {key.casefold(): key for zone in self.attributes for key in zone}
        if unknown := [old for old in names.values() if old.casefold() not in keys_by_casefold]:
            raise UavcvError(
                f"--zones: has no attribute {format_names(unknown)}; available:"
                f" {format_names(keys_by_casefold, 12)}"
            )
        attributes = [
            zone | {new: zone.get(keys_by_casefold[old.casefold()]) for new, old in names.items()}
            for zone in self.attributes
        ]
        return replace(self, attributes=attributes)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the polygons of a GIS file in any CRS."""
        return cls(*extract_polygons(Dataset(str(path), list(LabelReader().read_parts(path)))))

    @classmethod
    def from_features(cls, features: Sequence[Feature]) -> Self:
        shapes = to_shapes(feature["geometry"] for feature in features)
        return cls(shapes, [dict(feature["properties"]) for feature in features])

    @classmethod
    def from_grid(cls, cell_size_m: float, centers: FloatArray, footprint: Any) -> Self:
        """Build square cells, row by row from the north, aligned to UTM so that flights agree.

        They fill the bounds of `centers` and `footprint`, which may be None, unless that takes more
        than `_MAX_UNUSED_CELLS` cells that contain neither.
        """
        points = np.vstack([centers, shapely.get_coordinates(footprint)])
        longitude, latitude = points[points[:, 1].argmin()]
        utm = get_utm_crs(longitude, latitude)

        def to_grid(lonlat: FloatArray) -> FloatArray:
            east, north = get_transformer("OGC:CRS84", utm).transform(*lonlat.T)
            return np.column_stack([east, north]) / cell_size_m

        # An overhang below 1 cm does not add a cell, and no rounding error loses an object.
        area = shapely.buffer(shapely.transform(footprint, to_grid), -0.01 / cell_size_m)
        batches = map(to_grid, np.array_split(centers, len(centers) // _BATCH_SIZE + 1))
        cells = _find_used_cells([_find_near_cells(b, 0.001 / cell_size_m) for b in batches], area)
        if cells is None:
            raise UsageError(
                f"--grid {cell_size_m:g}: produces over {MAX_GRID_CELLS:,} cells; use larger ones"
            )
        cells = cells if len(cells) else np.floor(to_grid(points[:1]))
        (west, south), (east, north) = cells.min(axis=0), cells.max(axis=0) + 1
        count = (east - west) * (north - south)
        indices = np.sort((north - 1 - cells[:, 1]) * (east - west) + cells[:, 0] - west)
        indices = np.arange(count) if count - len(cells) <= _MAX_UNUSED_CELLS else indices
        rows, columns = np.divmod(indices.astype(np.int64), int(east - west))
        x, y = (west + columns) * cell_size_m, (north - rows) * cell_size_m
        shapes = shapely.transform(
            shapely.box(x, y - cell_size_m, x + cell_size_m, y),
            lambda xy: np.column_stack(get_transformer(utm, "OGC:CRS84").transform(*xy.T)).round(9),
        )
        cell_indices = zip(rows.tolist(), columns.tolist(), strict=True)
        return cls(shapes, [{"row": r, "column": c} for r, c in cell_indices])


def _find_near_cells(points: FloatArray, margin: float) -> ComplexArray:
    """Return the lower left corners of the unit cells within `margin` of `points`."""
    lower, upper = np.floor(points - margin), np.floor(points + margin)
    is_near_border = (lower != upper).any(axis=1)
    x0, y0, x1, y1 = np.hstack([lower[is_near_border], upper[is_near_border]]).T
    cells = [lower.view(np.complex128)[:, 0], x0 + 1j * y1, x1 + 1j * y0, x1 + 1j * y1]
    return np.concatenate(cells)


def _find_used_cells(cells: list[ComplexArray], area: Any) -> FloatArray | None:
    """Return the lower left corners of the unit cells that are in `cells` or intersect `area`.

    Return None if there are more than `MAX_GRID_CELLS`.
    """
    if area:
        shapely.prepare(area)
        west, south, east, north = area.bounds
        blocks = np.array([complex(math.floor(west), math.floor(south))])
        level_count = math.ceil(math.log2(max(east - west, north - south) + 1))
        for size in 2.0 ** np.arange(level_count)[::-1]:  # Descend a quadtree.
            if max(area.area, len(blocks)) > MAX_GRID_CELLS:
                return None
            blocks = (blocks[:, None] + size * np.array([0, 1, 1j, 1 + 1j])).ravel()
            x, y = blocks.real, blocks.imag
            blocks = blocks[shapely.intersects(area, shapely.box(x, y, x + size, y + size))]
        cells.append(blocks)
    unique_cells = np.unique(np.concatenate(cells), sorted=False)
    if len(unique_cells) > MAX_GRID_CELLS or not np.isfinite(unique_cells).all():
        return None
    return unique_cells[:, None].view(np.float64)


def _get_first_string(attributes: dict[str, Any]) -> str:
    return next((value for value in attributes.values() if isinstance(value, str)), "")
