"""Per-pixel class ids of a sample, read by window from its objects or its mask."""

from collections.abc import Mapping, Sequence
from contextlib import closing as closed
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from uavcv.core.boxes import Array
from uavcv.core.class_names import fold_keys
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.imagery.files import open_image
from uavcv.imagery.polygonize import Regions, rasterize
from uavcv.imagery.windowed_polygonize import polygonize_windows
from uavcv.imagery.windows import Window, split_into_strips
from uavcv.labels.dataset import Sample

IGNORE_INDEX = 255
MAX_CLASSES = 254
_MIN_BACKGROUND_FRACTION = 0.1


def has_background(counts: Array) -> bool:
    """Return whether unlabeled pixels are a background class, not just gaps and stray colors.

    `counts` has shape (images, classes + 1): the pixel count of each class id.
    """
    labeled_counts = counts[counts[:, 1:].any(axis=1)]
    return bool(labeled_counts[:, 0].sum() >= _MIN_BACKGROUND_FRACTION * labeled_counts.sum())


class ClassMap:
    """A windowed map of class ids. Ids start at 1, in the order of `classes`; 0 is unlabeled."""

    def __init__(self, sample: Sample, classes: Sequence[str]) -> None:
        if len(classes) > MAX_CLASSES:
            raise UavcvError(f"{sample.image}: has over {MAX_CLASSES} classes; pass --rename")
        self._objects = sample.objects
        self._classes = classes
        self._mask = sample.mask
        self._mask_image = sample.mask and open_image(sample.mask.path)

    def close(self) -> None:
        if self._mask_image:
            self._mask_image.close()

    def read(self, window: Window) -> Array:
        if not (self._mask and self._mask_image):
            return self._rasterize_window(window)
        ids_by_name = {name.casefold(): class_id for class_id, name in enumerate(self._classes, 1)}
        id_lookup = [0, *(ids_by_name.get(name.casefold(), 0) for name in self._mask.legend.names)]
        with wrap_read_errors(self._mask.path, "a mask"):
            mask_ids = self._mask.legend.read_class_ids(self._mask_image, window)
        return (
            mask_ids
            if id_lookup == list(range(len(id_lookup)))
            else np.array(id_lookup, np.uint8).take(mask_ids)
        )

    @cached_property
    def _shape_index(self) -> tuple[shapely.STRtree, Array]:
        """An STRtree and class ids in draw order: ignored objects first, then by decreasing area.

        Small objects thus cover large ones, such as a solar panel on a roof.
        """
        objects, shapes = self._objects, self._objects.geometries
        ignore = objects.ignore | (objects.labels == IGNORE_REGION_LABEL)
        order = np.lexsort((-shapely.area(shapes), ~ignore))
        class_ids = np.where(ignore, IGNORE_INDEX, objects.get_class_ids(self._classes) + 1)
        return shapely.STRtree(shapes[order]), class_ids[order]

    def _rasterize_window(self, window: Window) -> Array:
        tree, class_ids = self._shape_index
        indices = np.sort(tree.query(shapely.box(*window)))
        return rasterize(tree.geometries[indices], class_ids[indices], window)


def regions_to_detections(regions: Regions, metadata: Mapping[str, Any]) -> Detections:
    """Convert regions to detections, scored by the `reliability` of their class in `metadata`."""
    classes = metadata["classes"]
    reliability = fold_keys(metadata.get("reliability", {}))
    scores = np.array([reliability.get(name.casefold(), np.nan) for name in classes], float)
    shapes, rows = regions.polygons, regions.values - 1
    return Detections.from_arrays(
        shapely.bounds(shapes),
        np.array(classes, object)[rows],
        scores=scores[rows],
        polygons=shapes,
        annotated_areas=shapely.area(shapes),
    )


def polygonize_mask(sample: Sample) -> Sample:
    """Return `sample` with its mask converted to polygon objects."""
    if not sample.mask or not sample.size:
        return sample
    classes = sample.mask.legend.names
    bounds = Window(0, 0, *sample.size)
    with closed(ClassMap(sample, classes)) as class_map:
        region_batches = polygonize_windows(
            ((window, class_map.read(window)) for window in split_into_strips(bounds, 2**22, 256)),
            bounds,
        )
        metadata = {**sample.metadata, "classes": classes}
        objects = Detections.concatenate(
            [regions_to_detections(batch, metadata) for batch in region_batches]
        )
    return replace(sample, objects=objects, mask=None)
