"""Masks: one mask per image, whose colors or pixel values a legend maps to classes.

Each connected region of a class is an object. Colors that are not in the legend are unlabeled.
"""

import re
from collections.abc import Container
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from uavcv.core.boxes import Array, BoolArray
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.core.jobs import map_ordered
from uavcv.core.polygons import is_pixel_aligned, repair_polygons
from uavcv.imagery.files import get_path_prefix, open_image, read_image_size
from uavcv.imagery.polygonize import polygonize
from uavcv.imagery.windows import Window, split_into_strips
from uavcv.labels import legend
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.class_map import ClassMap
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.layout import LABEL_DIRECTORIES, DatasetLayout
from uavcv.labels.mask import Legend, MaskFile
from uavcv.labels.rows import build_polygon_row

CAPABILITIES = frozenset(("outlines",))
NEEDS_SIZE = True
MAX_MASK_PX = 250_000_000
_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
_MASK_DIRECTORY = re.compile(
    r"(?:^|/)(?:\w+[_ -])?(?:masks?|labels?|annotations?|gt|segmentationclass)/", re.I
)
_MASK_SUFFIX = re.compile(r"[_.-](?:mask|label|gt)(?=\.\w+$)", re.I)


def list_mask_files(layout: DatasetLayout) -> list[str]:
    """List masks by directory or file name, or all candidates if the root is a label directory."""
    start = len(get_path_prefix(layout.root))
    paths = layout.list_files(*_SUFFIXES)
    mask_paths = [
        path for path in paths if _MASK_DIRECTORY.search(path[start:]) or _MASK_SUFFIX.search(path)
    ]
    return mask_paths or (
        paths if layout.root.name.lower() in LABEL_DIRECTORIES or layout.images else []
    )


def is_format(layout: DatasetLayout) -> bool:
    return bool(list_mask_files(layout) and legend.find_legend(layout))


def needs_legend(layout: DatasetLayout) -> bool:
    start = len(get_path_prefix(layout.root))
    return any("mask" in path[start:].lower() for path in list_mask_files(layout))


def read_dataset(layout: DatasetLayout) -> Dataset:
    if not (path := legend.find_legend(layout)):
        raise UavcvError(
            f"{layout.path}: masks need a legend.csv with name,color; or pass --legend"
        )
    mask_legend = legend.read_legend(path)
    builder = DatasetBuilder(layout)
    masks = list_mask_files(layout)
    builder.read_parallel(
        masks,
        partial(_read_file, mask_legend, _NonMaskPaths(masks)),
        min_chunk_size=2 if layout.polygonize_masks else 250,
    )
    builder.add_negatives()
    dataset = builder.build_dataset(
        "masks", declared_classes=mask_legend.names, colors=mask_legend.colors
    )
    if not layout.polygonize_masks:
        samples = [
            sample
            if sample.error or entry.label_path == entry.image
            else replace(
                sample, mask=MaskFile(Path(entry.label_path), mask_legend, mask_legend.colors)
            )
            for sample, entry in zip(dataset.samples, builder.entries, strict=True)
        ]
        return replace(dataset, samples=samples)
    is_empty = not len(dataset.objects) and not any(entry.error for entry in builder.entries)
    if is_empty and (mask := next(filter(_has_foreground, masks), None)):
        raise UavcvError(f"{path}: none of its colors is in {mask} or any other mask; check it")
    return dataset


def _has_foreground(mask: str) -> bool:
    with open_image(Path(mask)) as image:
        return any(
            image.read(window).rgb.any() for window in split_into_strips(image.bounds, 2**22)
        )


def _read_file(
    mask_legend: Legend, image_paths: Container[str], builder: DatasetBuilder, mask: str
) -> None:
    with builder.capture_file_errors(mask, "a mask"):
        if not (image := builder.layout.find_image(mask, _MASK_SUFFIX.sub("", mask), image_paths)):
            raise UavcvError(f"{mask}: has no image of the same name; pass --images")
        entry = builder.add_image(mask, image, builder.layout.infer_split(mask))
        names = mask_legend.names
        if entry.size and entry.size != (size := read_image_size(mask)):
            raise UavcvError(
                f"{mask}: is {size[0]} x {size[1]}, but its image is"
                f" {entry.size[0]} x {entry.size[1]}; resize it with nearest-neighbor interpolation"
            )
        regions = (
            zip(*polygonize(_read_class_ids(Path(mask), mask_legend)), strict=True)
            if builder.layout.polygonize_masks and not entry.error
            else ()
        )
        builder.add_rows(
            entry, enumerate(regions), lambda pair: build_polygon_row(pair[0], names[pair[1] - 1])
        )


class _NonMaskPaths:
    """A container of all paths except class masks and Pascal VOC's instance masks."""

    def __init__(self, masks: list[str]) -> None:
        self._masks = set(masks)

    def __contains__(self, path: object) -> bool:
        return path not in self._masks and "/SegmentationObject/" not in f"/{path}"


def _read_class_ids(mask: Path, mask_legend: Legend) -> Array:
    """Return each pixel's 1-based class index in the legend, or 0 if it is unlabeled."""
    with open_image(mask) as image:
        _check_size(str(mask), image.width, image.height)
        class_ids = np.zeros(
            (image.height, image.width), np.min_scalar_type(len(mask_legend.names))
        )
        for window in split_into_strips(image.bounds, 2**22):
            class_ids[window.y0 : window.y1] = mask_legend.read_class_ids(image, window)
    return class_ids


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_MASK_PX:
        raise UavcvError(f"{name}: a mask is at most {MAX_MASK_PX // 10**6} MP; tile it first")


def get_image_path(item: ExportItem) -> str:
    return f"{item.split_prefix}images/{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    import cv2

    classes = export.dataset.classes
    colors = legend.assign_colors(export.dataset)
    bgr = np.array([legend.choose_background_color(colors), *colors.values()], np.uint8)[:, ::-1]

    def encode_mask(item: ExportItem) -> tuple[str, bytes]:
        bounds = Window(0, 0, *item.sample.size or (0, 0))
        _check_size(str(item.sample.image), bounds.width, bounds.height)
        class_ids = ClassMap(item.sample, classes).read(bounds)
        return f"{item.split_prefix}masks/{item.stem}.png", cv2.imencode(".png", bgr[class_ids])[
            1
        ].tobytes()

    yield from map_ordered(encode_mask, export.items, export.jobs)
    yield legend.LEGEND_FILE, legend.serialize_legend(colors)
    for sample in export.dataset.samples if export.dataset.format != "masks" else ():
        bounds = (0, 0, *(sample.size or ()))
        shapes = sample.objects.geometries
        export.losses["fractions"] += sum(not is_pixel_aligned(shape, bounds) for shape in shapes)
        export.losses["instances"] += int(_find_inseparable(sample.objects, classes).sum())


def _find_inseparable(objects: Detections, classes: list[str]) -> BoolArray:
    """Flag objects that overlap another, touch one of their class, or have multiple parts."""
    shapes, ids = objects.geometries, objects.get_class_ids(classes)
    is_inseparable = shapely.get_num_geometries(shapes) > 1
    a, b = shapely.STRtree(shapes := repair_polygons(shapes)).query(shapes, predicate="intersects")
    a, b = a[a != b], b[a != b]
    is_inseparable[a[(ids[a] == ids[b]) | ~shapely.touches(shapes[a], shapes[b])]] = True
    return is_inseparable
