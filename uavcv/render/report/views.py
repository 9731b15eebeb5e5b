"""The report's imagery: a map of the located objects, other images, and crops."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from PIL import Image

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.errors import UavcvError, warn
from uavcv.core.jobs import map_ordered
from uavcv.core.polygons import GeometryArray
from uavcv.ground.enu import EnuFrame
from uavcv.ground.poses import parse_camera_model
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import require_image_path
from uavcv.render.mosaic import Mosaic
from uavcv.render.thumbnails import ThumbnailRenderer, encode_jpeg

MAX_VIEWS = 100
# The views share a pixel budget, so that the page stays small enough for email.
_MAX_VIEW_PX, _TOTAL_VIEW_PIXELS = 4096, 24_000_000
ViewData = dict[str, Any]


@dataclass(frozen=True)
class ImageLoader:
    directory: Path | None = None
    jobs: int = 1

    def open_renderer(self, sample: Sample) -> ThumbnailRenderer | None:
        if not sample.image or sample.error:
            return None
        try:
            return ThumbnailRenderer(require_image_path(sample.image, self.directory))
        except UavcvError as error:
            warn(f"{error}; it is not shown")
            return None

    def render_view(self, sample: Sample, size_px: int) -> ViewData | None:
        if not (renderer := self.open_renderer(sample)):
            return None
        with renderer.image as image:
            url = to_data_url(Image.fromarray(renderer.render_image(size_px)[0].rgb))
            return {
                "name": sample.image,
                "width": image.width,
                "height": image.height,
                "image": url,
            }

    def render_crops(
        self,
        dataset: Dataset,
        rows: IndexArray,
        render_crop: Callable[[ThumbnailRenderer, FloatArray], str],
    ) -> dict[int, str]:
        """Apply `render_crop` to the boxes of `rows` that lie in a readable image."""
        boxes, image_indices, rows = dataset.objects.boxes, dataset.image_indices, np.unique(rows)

        def crop_image(indices: IndexArray) -> dict[int, str]:
            if not (renderer := self.open_renderer(dataset.samples[image_indices[indices[0]]])):
                return {}
            with renderer.image as image:
                is_inside = (boxes[indices, :2] < image.bounds[2:]) & (boxes[indices, 2:] > 0)
                top_down = sorted(
                    indices[is_inside.all(axis=1)].tolist(), key=lambda n: boxes[n, 1]
                )
                return {row: render_crop(renderer, boxes[row]) for row in top_down}

        groups = np.split(rows, np.flatnonzero(np.diff(image_indices[rows])) + 1)
        results = map_ordered(crop_image, groups if len(rows) else [], self.jobs)
        return {row: crop for crops in results for row, crop in crops.items()}


@dataclass(frozen=True)
class Views:
    """The basemaps, and the shapes of objects and zones in their pixels."""

    basemaps: list[ViewData]
    view_indices: IndexArray
    """Each object's basemap, or -1."""
    object_shapes: GeometryArray
    zone_shapes: GeometryArray

    @classmethod
    def from_survey(
        cls,
        survey: Dataset,
        lonlat_shapes: GeometryArray,
        zone_shapes: GeometryArray,
        loader: ImageLoader,
    ) -> Self:
        is_located = ~shapely.is_missing(lonlat_shapes) & ~shapely.is_empty(lonlat_shapes)
        basemaps, shapes = [], survey.objects.geometries
        if map_result := _build_map(survey, np.append(lonlat_shapes, zone_shapes), loader):
            basemaps, to_pixels = [map_result[0]], map_result[1]
            shapes[is_located] = to_pixels(lonlat_shapes[is_located])
            zone_shapes = to_pixels(zone_shapes)
        image_indices = survey.image_indices
        unlocated = set(image_indices[~is_located].tolist())
        indices = [
            index
            for index, sample in enumerate(survey.samples)
            if sample.image and (index in unlocated or not map_result)
        ]
        if (count := len(indices)) > MAX_VIEWS:
            warn(f"{count} images have no location on the map; {MAX_VIEWS} of them are shown")
            indices = [indices[n * count // MAX_VIEWS] for n in range(MAX_VIEWS)]
        size_px = min(_MAX_VIEW_PX, math.isqrt(_TOTAL_VIEW_PIXELS // max(1, len(indices))))
        render_view = partial(loader.render_view, size_px=size_px)
        views = map_ordered(render_view, [survey.samples[n] for n in indices], loader.jobs)
        view_by_image = np.full(len(survey.samples), -1)
        for index, view in zip(indices, views, strict=True):
            if view:
                view_by_image[index] = len(basemaps)
                basemaps.append(view)
        view_indices = np.where(is_located, 0, view_by_image[image_indices])
        shapes[view_indices < 0] = None
        return cls(basemaps, view_indices, shapes, zone_shapes)


def _build_map(
    survey: Dataset, lonlat_shapes: GeometryArray, loader: ImageLoader
) -> tuple[ViewData, Callable[[GeometryArray], GeometryArray]] | None:
    """Return a mosaic that contains the footprints and `lonlat_shapes`, and its projection."""
    rings = [
        np.array(sample.metadata["footprint"]["coordinates"][0])
        for sample in survey.samples
        if "footprint" in sample.metadata
    ]
    if not len(lonlat := np.concatenate([*rings, shapely.get_coordinates(lonlat_shapes)])):
        return None
    points_m = (enu_frame := EnuFrame.from_points(lonlat)).to_meters(lonlat)
    margin = 0.02 * np.ptp(points_m, axis=0).max() + 1
    mosaic = Mosaic.from_bounds(
        np.concatenate([points_m.min(axis=0) - margin, points_m.max(axis=0) + margin])
    )

    def warp_sample(sample: Sample) -> Callable[[], None] | None:
        if not (renderer := loader.open_renderer(sample)):
            return None
        with renderer.image:
            control_points = _find_control_points(sample, renderer)
            return control_points and mosaic.warp_image(
                renderer.render_image, control_points[0], enu_frame.to_meters(control_points[1])
            )

    for paste_image in filter(None, map_ordered(warp_sample, survey.samples, loader.jobs)):
        paste_image()
    view = {
        "name": "Map",
        "width": mosaic.width,
        "height": mosaic.height,
        "metersPerPixel": mosaic.meters_per_px,
        "image": to_data_url(Image.fromarray(mosaic.rgb)),
    }
    return view, lambda shapes: shapely.transform(
        enu_frame.project_shapes(shapes), mosaic.to_pixels
    )


def _find_control_points(
    sample: Sample, renderer: ThumbnailRenderer
) -> tuple[FloatArray, FloatArray] | None:
    """Return points on the image border, and their longitudes and latitudes."""
    if georef := renderer.image.georef:
        corners = np.array([[0.0, 0], [0, 1], [1, 1], [1, 0]]) * renderer.image.bounds[2:]
        return corners, georef.to_lonlat(corners)
    flat_metadata = {
        **sample.metadata,
        "pose": {k: v for k, v in sample.metadata.get("pose", {}).items() if k != "dem"},
    }
    if (
        "pose" not in sample.metadata
        or "footprint" not in sample.metadata
        or not (camera_model := parse_camera_model(flat_metadata))
    ):
        return None
    ring = np.array(sample.metadata["footprint"]["coordinates"][0][:-1])
    border_points = camera_model.sample_border(len(ring) // 4)
    # The footprint of a photo that includes the horizon does not follow the image border.
    return (
        (border_points, ring)
        if len(border_points) == len(ring)
        and not np.isnan(camera_model.to_meters(border_points)).any()
        else None
    )


def flatten_rings(shapes: GeometryArray) -> list[list[list[float]]]:
    """Return each shape's rings as flat lists of x and y. A point is a ring with one vertex."""
    is_area = shapely.get_dimensions(shapes) == 2
    is_detailed = is_area & (shapely.get_num_coordinates(shapes) > 5)
    shapes = np.where(is_area, shapes, shapely.centroid(shapes))
    shapes[is_detailed] = shapely.simplify(shapes[is_detailed], 0.15)
    parts, part_indices = shapely.get_parts(shapes, return_index=True)
    rings, shape_indices = shapely.get_rings(parts, return_index=True)
    points = np.flatnonzero(shapely.get_dimensions(parts) == 0)
    rings = np.append(rings, parts[points])
    shape_indices = part_indices[np.append(shape_indices, points)]
    coordinates = shapely.get_coordinates(rings).round(1).ravel().tolist()
    ends = 2 * shapely.get_num_coordinates(rings).cumsum()
    result: list[list[list[float]]] = [[] for _ in shapes]
    for shape_index, start, end in zip(
        shape_indices.tolist(), [0, *ends.tolist()], ends.tolist(), strict=False
    ):
        result[shape_index].append(coordinates[start : max(start + 2, end - 2)])
    return result


def to_data_url(image: Image.Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(image)).decode()
