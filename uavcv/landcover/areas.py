"""Per-class areas of a class raster."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uavcv.core.boxes import Array
from uavcv.imagery.files import open_image
from uavcv.imagery.georef import Georef
from uavcv.imagery.windows import Window, split_into_blocks
from uavcv.labels.dataset import Sample
from uavcv.labels.mask import NODATA, compute_histogram


class ClassAreas:
    def __init__(self, classes: Sequence[str], georef: Georef | None) -> None:
        self._classes, self._georef = classes, georef
        self._pixel_counts = np.zeros(256, np.int64)
        self._square_meters = np.zeros(256)

    def add(self, window: Window, values: Array) -> None:
        """Accumulate one window, with its own pixel area, which varies over a raster."""
        self._pixel_counts += (counts := compute_histogram(values))
        if self._georef:
            (area,) = self._georef.project_boxes(np.array([window], float))[1]
            self._square_meters += counts * area / values.size

    def accumulate_windows(
        self, parts: Iterable[tuple[Window, Array]]
    ) -> Iterator[tuple[Window, Array]]:
        for part in parts:
            self.add(*part)
            yield part

    def to_dict(self) -> dict[str, Any]:
        """Return the areas by class name. `share` is a fraction of the valid pixels."""
        valid_count = max(1, int(self._pixel_counts[:NODATA].sum()))
        return {
            name: {
                "area_px": int(self._pixel_counts[class_id]),
                "area_m2": round(float(self._square_meters[class_id]), 2) if self._georef else None,
                "share": round(int(self._pixel_counts[class_id]) / valid_count, 6),
            }
            for class_id, name in enumerate(self._classes, 1)
        }


def measure_class_areas(path: Path) -> dict[str, Any]:
    """Return the area of each class in the class raster at `path`."""
    with open_image(path) as raster:
        areas = ClassAreas(raster.metadata.classes, raster.georef)
        for window in split_into_blocks(raster.bounds, 2048):
            areas.add(window, raster.read(window, all_bands=True).rgb[..., 0])
    return areas.to_dict()


class AreaTotals:
    """The area of each class, summed over class rasters."""

    def __init__(self) -> None:
        self._areas_px = Counter[str]()
        self._areas_m2 = Counter[str]()
        self._is_georeferenced = True

    def add(self, areas: dict[str, Any]) -> None:
        for name, area in areas.items():
            self._areas_px[name] += area["area_px"]
            self._areas_m2[name] += area["area_m2"] or 0
            self._is_georeferenced &= area["area_m2"] is not None

    def accumulate_samples(self, parts: Iterable[Sample]) -> Iterator[Sample]:
        for part in parts:
            self.add(part.metadata.get("areas", {}))
            yield part

    def format_lines(self) -> Iterator[str]:
        for name, pixels in self._areas_px.items():
            area = f"{self._areas_m2[name]:,.1f} m2" if self._is_georeferenced else f"{pixels:,} px"
            yield f"{name}: {area}"
