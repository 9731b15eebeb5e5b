"""Projection of objects between map coordinates and image pixels."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, IndexArray, compute_box_areas
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, format_names, warn, wrap_read_errors
from uavcv.core.polygons import GeometryArray
from uavcv.imagery.files import is_image, open_image, walk_files
from uavcv.imagery.georef import Georef
from uavcv.imagery.windows import Window
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import require_image_path, resolve_image_path
from uavcv.labels.record_lines import parse_quadrilaterals
from uavcv.labels.vector import to_shapes

_ROUNDING_PX = 0.3


def get_lonlat_shapes(sample: Sample) -> GeometryArray:
    """Return each object's shape in longitude and latitude, or None if it has no location."""
    with wrap_read_errors(sample.image or "the input", "objects"):
        if parsed := parse_quadrilaterals(sample.objects.record_lines):
            return shapely.polygons(parsed[1])
        shapes = to_shapes(record and record.get("geometry") for record in sample.objects.records)
    if sample.georef:
        projected_shapes = shapely.transform(sample.objects.geometries, sample.georef.to_lonlat)
        return np.where(shapely.is_missing(shapes), projected_shapes, shapes)
    return shapes


def read_metadata_shape(sample: Sample, key: Literal["footprint", "within"]) -> Any:
    """Return a geometry of the metadata record in longitude and latitude, or None if absent."""
    with wrap_read_errors(str(sample.image), "objects"):
        geometry = sample.metadata.get(key)
        return shapely.make_valid(shapely.geometry.shape(geometry)) if geometry else None


def check_located(name: str | None, objects: Detections, is_located: BoolArray) -> None:
    """Raise if an object has no location, unless `locate` marked it as `unplaced`."""
    if not all(
        record and "unplaced" in record["properties"] for record in objects[~is_located].records
    ):
        raise UavcvError(f"{name or 'the input'}: has objects with no location; run uavcv locate")


def needs_projection(sample: Sample) -> bool:
    """Return whether any object has only map coordinates."""
    return bool(len(sample.objects)) and (
        sample.image is None or bool(np.isnan(sample.objects.boxes).any())
    )


def _uses_map_geometry(sample: Sample) -> bool:
    """Return whether to derive boxes from geometry: they are absent, or stale after a GIS edit."""
    if needs_projection(sample):
        return True
    if sample.metadata or not len(sample.objects):
        return False
    geometries = (record and record.get("geometry") for record in sample.objects.records)
    return all(  # The Point of a box is only its centroid.
        geometry and ("Point" if is_point else "Polygon") in str(geometry.get("type"))
        for geometry, is_point in zip(geometries, sample.objects.is_point, strict=True)
    )


def project_to_rasters(
    sample: Sample, rasters: Iterable[Path], name: str, warn_outside: bool = False
) -> list[Sample]:
    """Project map objects to the pixels of each raster, clipped to its bounds."""
    shapes, samples = get_lonlat_shapes(sample), []
    is_object = np.isin(shapely.get_dimensions(shapes), (0, 2)) & ~shapely.is_empty(shapes)
    if not is_object.any():
        raise UavcvError(f"{name}: each object needs a polygon or a point, or an image and a box")
    if not is_object.all():
        _check_omitted_features(sample.objects, shapes, is_object, name)
        feature_ids = format_names(np.flatnonzero(~is_object) + 1)
        warn(f"{name}: features that are not polygons or points are omitted: number {feature_ids}")
    rows, shapes = _split_multipoints(shapes[is_object])
    sample = replace(sample, objects=sample.objects[is_object][rows])
    tree = shapely.STRtree(shapes)
    is_projected = np.zeros(len(shapes), bool)
    for path in rasters:
        with open_image(path) as image:
            if not (georef := image.georef):
                raise UavcvError(
                    f"{path}: has no georeference, so {name} cannot be projected to it"
                )
        indices = np.sort(tree.query(shapely.polygons(georef.footprint)))
        objects = _clip_to_image(
            sample.objects[indices],
            shapely.transform(shapes[indices], georef.to_pixels),
            image.bounds,
        )
        size = (image.width, image.height)
        samples.append(Sample.from_detections(str(path), objects, size, georef, sample.split))
        is_projected[indices] = True
    if not samples:
        raise UavcvError(f"{name}: names no image; pass the raster that it covers as --images")
    if not any(len(image.objects) for image in samples):
        image_names = format_names(image.image for image in samples)
        raise UavcvError(f"{name}: none of its objects lie on {image_names}; check the CRS of both")
    if warn_outside and not is_projected.all():
        warn(f"{name}: {np.count_nonzero(~is_projected)} objects lie on no image, and are omitted")
    return samples


def _split_multipoints(shapes: GeometryArray) -> tuple[IndexArray, GeometryArray]:
    """Return the source index of each shape, and the shapes with one for each point."""
    is_point = shapely.get_dimensions(shapes) == 0
    counts = np.where(is_point, shapely.get_num_coordinates(shapes), 1)
    rows = np.arange(len(shapes)).repeat(counts)
    result = shapes[rows]
    result[is_point[rows]] = shapely.points(shapely.get_coordinates(shapes[is_point]))
    return rows, result


def _check_omitted_features(
    objects: Detections, shapes: GeometryArray, is_object: BoolArray, name: str
) -> None:
    """Refuse to turn a line into background if its class has polygons or points too."""
    polygon_classes = {label.casefold() for label in objects.labels[is_object]}
    has_geometry = ~shapely.is_missing(shapes) & ~shapely.is_empty(shapes)
    for index in np.flatnonzero(has_geometry & ~is_object):
        if (label := objects.labels[index]).casefold() in polygon_classes:
            raise UavcvError(
                f"{name}: feature {index + 1} of class '{label}' is a {shapes[index].geom_type},"
                " expected a polygon; buffer it"
            )


def _clip_to_image(objects: Detections, shapes: GeometryArray, bounds: Window) -> Detections:
    """Replace the shapes that differ by more than rounding, and clip all objects to `bounds`."""
    shapes = shapely.transform(shapes, lambda points: points.round(2) + 0.0)
    boxes = shapely.bounds(shapes).reshape(-1, 4)
    is_point = (shapely.get_dimensions(shapes) == 0) & np.isfinite(boxes[:, 0])
    is_oriented = objects.is_oriented & (shapely.get_num_coordinates(shapes) == 5)
    is_box = _are_shapes_close(shapes, shapely.box(*boxes.T)) & ~is_oriented
    is_replaced = ~_are_shapes_close(shapes, objects.geometries)
    polygons = np.where(is_box | is_point, np.array(None), shapes)
    points = np.where(is_replaced[:, None], np.nan, objects.points)
    projected = replace(
        objects.with_geometry(boxes, polygons, is_replaced),
        is_oriented=is_oriented,
        points=np.where(is_point[:, None], boxes[:, :2], points),
    ).clip(bounds)
    return projected[(compute_box_areas(projected.boxes) > 0) | projected.is_point]


def _are_shapes_close(a: GeometryArray, b: GeometryArray) -> BoolArray:
    area_tolerance = _ROUNDING_PX * shapely.length(a) / 4
    same_bounds = (
        (np.abs(shapely.bounds(a) - shapely.bounds(b)) < _ROUNDING_PX).reshape(-1, 4).all(axis=1)
    )
    same_center = shapely.distance(shapely.centroid(a), shapely.centroid(b)) < _ROUNDING_PX / 2
    same_points = shapely.get_num_coordinates(a) == shapely.get_num_coordinates(b)
    return (
        same_bounds
        & same_center
        & same_points
        & (np.abs(shapely.area(a) - shapely.area(b)) < area_tolerance)
    )


def project_dataset(
    dataset: Dataset,
    images: Path | None,
    reference: Dataset | None = None,
    warn_outside: bool = False,
) -> Dataset:
    """Project map objects to `images`, else their own raster, else the images of `reference`."""
    if images and images.is_file():
        map_objects = [sample.objects for sample in dataset.samples if _uses_map_geometry(sample)]
        pixel_samples = [sample for sample in dataset.samples if not _uses_map_geometry(sample)]
        merged = Sample(None, Detections.concatenate(map_objects))
        projected_samples = (
            project_to_rasters(merged, [images], dataset.name, warn_outside) if map_objects else []
        )
        return replace(dataset, samples=projected_samples + pixel_samples)
    samples = []
    for sample in dataset.samples:
        image_path = (
            sample.image and _uses_map_geometry(sample) and resolve_image_path(sample.image, images)
        )
        if image_path and read_georef(image_path):
            projected = project_to_rasters(sample, [image_path], dataset.name)[0]
            samples.append(replace(sample, objects=projected.objects, georef=projected.georef))
        elif needs_projection(sample):
            samples += project_to_rasters(
                sample, _list_rasters(reference or dataset, images), dataset.name, warn_outside
            )
        else:
            samples.append(sample)
    return replace(dataset, samples=samples)


def iter_projected_samples(
    samples: Iterable[Sample], name: str, images: Path | None
) -> Iterator[Sample]:
    """Apply `project_dataset` lazily to each sample, or to all at once if `images` is a file."""
    is_single_raster = images and images.is_file()
    for group in [list(samples)] if is_single_raster else ([sample] for sample in samples):
        yield from project_dataset(Dataset(name, group), images).samples


def attach_georef(sample: Sample) -> Sample:
    """Return `sample` with its image's georeference, which a reader may have skipped."""
    if sample.georef or not (georef := read_georef(Path(str(sample.image)))):
        return sample
    return replace(sample, georef=georef)


def read_georef(path: Path) -> Georef | None:
    with suppress(UavcvError), open_image(path) as image:
        return image.georef
    return None


def _list_rasters(dataset: Dataset, images: Path | None) -> list[Path]:
    names = dict.fromkeys(
        sample.image for sample in dataset.samples if sample.image and not sample.error
    )
    paths = [require_image_path(image, images) for image in names]
    return paths or (list(filter(is_image, walk_files(images))) if images else [])
