"""Deduplication of objects across overlapping photos, video frames or rasters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray, get_box_centers, get_box_sizes
from uavcv.core.detections import Detections
from uavcv.core.disjoint_set import DisjointSet
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.polygons import GeometryArray
from uavcv.ground.camera_model import CameraModel, PoseQuality
from uavcv.ground.enu import EnuFrame
from uavcv.ground.photo_features import Photo
from uavcv.ground.poses import PoseOverrides, parse_camera_model
from uavcv.ground.registration import Correction, estimate_corrections
from uavcv.ground.tie_points import TiePoints, find_tie_points
from uavcv.ground.view_matching import ViewMerger, Views, select_best_views
from uavcv.imagery.files import open_image
from uavcv.imagery.georef import to_geojson_polygon
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import resolve_image_path
from uavcv.labels.projection import check_located, get_lonlat_shapes
from uavcv.labels.tracks import collapse_tracks, get_track_ids
from uavcv.labels.vector import to_geometries

_TOLERANCE_PX, _EDGE_MARGIN_FRACTION, _MIN_TOLERANCE_M = 3, 0.002, 0.01
_MAX_POINT_SIZE_M = 2


@dataclass(frozen=True)
class Deduplicator:
    image_directory: Path | None = None
    register: bool = True
    across_classes: bool = False
    jobs: int = 1

    def run(
        self, dataset: Dataset, on_progress: Callable[[int, int], None] = lambda *_: None
    ) -> Iterator[Sample]:
        """Return the samples in order. Each object is kept in the sample with its best view."""
        dataset = collapse_tracks(
            replace(dataset, samples=_merge_repeated_samples(dataset.samples))
        )
        samples, is_untracked = dataset.samples, np.isnan(get_track_ids(dataset.objects))
        if not is_untracked.any():
            return iter(samples)
        shapes = np.concatenate([np.empty(0, object), *map(get_lonlat_shapes, samples)])
        is_located = ~shapely.is_missing(shapes) & ~shapely.is_empty(shapes) & is_untracked
        check_located(dataset.name, dataset.objects[is_untracked], is_located[is_untracked])
        if not np.isnan(
            dataset.objects.get_numeric_property("views")[is_located]
        ).any():  # Empty, or merged.
            return iter(samples)
        enu_frame = EnuFrame.from_points(
            shapely.get_coordinates(shapes[is_located][:: max(1, len(shapes) // 100)])
        )
        photos = dict(self._iter_photos(samples, enu_frame))
        sample_indices = list(photos)
        photo_list = list(photos.values())
        tie_point_sets = list[TiePoints]()
        for item in find_tie_points(photo_list, self.jobs) if self.register else ():
            tie_point_sets.append(item)
            on_progress(item.photo_indices[1], len(photo_list))
        corrections = dict(
            zip(sample_indices, estimate_corrections(photo_list, tie_point_sets), strict=True)
        )
        uncorrected = [
            n for n, photo in photos.items() if not photo.camera_model.quality.yaw_correction
        ]
        if misoriented_images := [samples[n].image for n in uncorrected if corrections[n].is_gross]:
            warn(
                f"{format_names(misoriented_images)}: the recorded yaw has a large error;"
                " corrected from the overlaps"
            )
        block_ids = DisjointSet(
            len(samples),
            ([sample_indices[n] for n in item.photo_indices] for item in tie_point_sets),
        ).labels
        is_registered = np.bincount(block_ids)[block_ids] > 1

        rows = np.flatnonzero(is_located)
        recorded_shapes = enu_frame.project_shapes(shapes[is_located])
        image_indices = dataset.image_indices[rows]
        view_indices = np.split(
            np.arange(len(rows)), np.searchsorted(image_indices, range(1, len(samples)))
        )
        corrected_shapes, camera_positions = recorded_shapes.copy(), np.full((len(rows), 2), np.nan)
        for index, correction in corrections.items():
            corrected_shapes[view_indices[index]] = shapely.transform(
                recorded_shapes[view_indices[index]], correction
            )
            camera_positions[view_indices[index]] = (
                correction(photos[index].camera_position_m) if is_registered[index] else np.nan
            )
        # A possibly reversed yaw must not widen the radius within which views merge.
        errors_m = np.nan_to_num(dataset.objects[rows].get_numeric_property("error_m"))
        for index, photo in photos.items():
            if photo.camera_model.quality != PoseQuality():
                nominal = CameraModel(photo.camera_model.camera, photo.camera_model.size)
                offsets = (
                    _compute_centroids(recorded_shapes[view_indices[index]])
                    - photo.camera_position_m
                )
                errors_m[view_indices[index]] = nominal.estimate_errors_m(offsets)
        views = self._build_views(
            dataset, rows, corrected_shapes, camera_positions, photos, block_ids, errors_m
        )
        merger, recorded_centers, links = ViewMerger(views), _compute_centroids(recorded_shapes), []
        for item in tie_point_sets:
            a, b = (view_indices[sample_indices[n]] for n in item.photo_indices)
            if len(a) and len(b):
                links.append(
                    views.match_nearest(
                        a, item.transfer_points(recorded_centers[a]), b, recorded_centers[b]
                    )
                )
                if len(
                    unknown_height := a[~item.has_tie_point(recorded_centers[a], views.sizes[a])]
                ):
                    height_m = photo_list[item.photo_indices[0]].camera_model.height_m
                    links.append(views.match_by_parallax(unknown_height, b, height_m))
        merger.merge_links(links)
        object_ids, object_centers = merger.finalize()
        if unregistered := self.register and _find_unregistered_photos(photos, block_ids):
            warn(
                f"{format_names(samples[n].image for n in unregistered)}:"
                " no features are shared with"
                " overlapping photos, so their objects are matched by metadata only"
            )
        merged = _merge_objects(
            dataset,
            rows,
            views,
            corrected_shapes,
            object_ids,
            object_centers,
            enu_frame,
            is_registered[image_indices],
        )
        return (
            _correct_footprint(item, corrections[n], enu_frame, bool(is_registered[n]))
            if n in corrections
            else item
            for n, item in enumerate(merged)
        )

    def _iter_photos(
        self, samples: Sequence[Sample], enu_frame: EnuFrame
    ) -> Iterator[tuple[int, Photo]]:
        for index, sample in enumerate(samples):
            path = resolve_image_path(str(sample.image), self.image_directory)
            # `load_dataset` gives metadata, without a pose, to the samples of a file that has none.
            has_no_record = not sample.metadata or sample.source
            camera_model = parse_camera_model(sample.metadata) or (
                _recover_camera_model(sample, path) if has_no_record else None
            )
            if camera_model and camera_model.footprint is not None:
                yield index, Photo(path, camera_model, enu_frame)

    def _build_views(
        self,
        dataset: Dataset,
        rows: IndexArray,
        shapes: GeometryArray,
        camera_positions: FloatArray,
        photos: dict[int, Photo],
        block_ids: IndexArray,
        errors_m: FloatArray,
    ) -> Views:
        objects = dataset.objects[rows]
        image_indices = dataset.image_indices[rows]
        image_sizes = np.array(
            [
                sample.size or (photos[n].camera_model.size if n in photos else (np.inf,) * 2)
                for n, sample in enumerate(dataset.samples)
            ]
        )[image_indices]
        margins = np.minimum(objects.boxes[:, :2], image_sizes - objects.boxes[:, 2:]).min(axis=1)
        gsds_m = np.array(
            [photos[n].gsd_m if n in photos else 0 for n in range(len(dataset.samples))]
        )
        return Views(
            image_indices=image_indices,
            class_ids=objects.get_class_ids(dataset.classes) * (not self.across_classes),
            centers=_compute_centroids(shapes),
            camera_positions=camera_positions,
            sizes=_compute_sizes_m(shapes, image_indices),
            tolerances=np.maximum(_TOLERANCE_PX * gsds_m, _MIN_TOLERANCE_M)[image_indices],
            errors=errors_m,
            block_ids=block_ids[image_indices],
            is_truncated=margins
            < np.nan_to_num(_EDGE_MARGIN_FRACTION * image_sizes[:, 0], posinf=1).clip(1),
        )


def _merge_repeated_samples(samples: list[Sample]) -> list[Sample]:
    """Merge repeated runs on one image. For each class, the last run that has it is kept."""
    by_image: dict[str | int, Sample] = {}
    for index, sample in enumerate(samples):
        key = sample.image or index
        earlier, by_image[key] = by_image.get(key), sample
        if earlier:
            classes = [*sample.metadata.get("classes", ()), *set(sample.objects.labels)]
            kept = earlier.objects[earlier.objects.get_class_ids(classes) < 0]
            by_image[key] = replace(sample, objects=Detections.concatenate([kept, sample.objects]))
    return list(by_image.values())


def _recover_camera_model(sample: Sample, path: Path) -> CameraModel | None:
    """Rebuild the camera model from the photo, for input without metadata records.

    Return None unless it reproduces the objects' locations.

    A yaw that `locate` corrected is recovered from the objects' positions.
    """
    with suppress(UavcvError), open_image(path) as image:
        camera_model, pixels = (
            PoseOverrides().build_camera_model(image),
            get_box_centers(sample.objects.boxes),
        )
        located = _compute_centroids(
            camera_model.enu_frame.project_shapes(get_lonlat_shapes(sample))
        ) @ [1, 1j]
        recorded = camera_model.to_meters(pixels) @ [1, 1j]
        angle = float(np.angle(np.nansum(located * recorded.conj())))
        if np.nanmedian(np.abs(recorded - located)) < 0.3:
            return camera_model
        if np.nanmedian(np.abs(recorded * np.exp(1j * angle) - located)) < 0.3:
            return PoseOverrides(yaw_offset=-np.degrees(angle).item()).build_camera_model(image)
    return None


def _compute_sizes_m(shapes: GeometryArray, image_indices: IndexArray) -> FloatArray:
    """Return each shape's size. That of a point is half the spacing of the points in its image."""
    extents = get_box_sizes(shapely.bounds(shapes)).max(axis=1)
    sizes = np.maximum(np.sqrt(shapely.area(shapes)), extents / 2)
    points = np.flatnonzero(extents == 0)
    for rows in np.split(points, np.flatnonzero(np.diff(image_indices[points])) + 1):
        _, spacings = shapely.STRtree(shapes[rows]).query_nearest(
            shapes[rows], return_distance=True, exclusive=True
        )
        spacing = np.median(spacings) if len(spacings) else np.inf
        sizes[rows] = min(spacing / 2, _MAX_POINT_SIZE_M)
    return sizes


def _compute_centroids(shapes: GeometryArray) -> FloatArray:
    points = shapely.centroid(shapes)
    return np.column_stack([shapely.get_x(points), shapely.get_y(points)])


def _find_unregistered_photos(photos: dict[int, Photo], block_ids: IndexArray) -> list[int]:
    """Return the indices of photos that overlap another block at least as large as theirs."""
    sample_indices = np.array(list(photos), np.intp)
    footprints = [
        shapely.Polygon(photo.enu_frame.to_meters(photo.camera_model.footprint))
        for photo in photos.values()
        if photo.camera_model.footprint is not None
    ]
    a, b = (
        sample_indices[
            shapely.STRtree(footprints).query(shapely.centroid(footprints), "intersects")
        ]
        if footprints
        else np.empty((2, 0), int)
    )
    sizes = np.bincount(block_ids)[block_ids]
    return sorted(set(a[(block_ids[a] != block_ids[b]) & (sizes[a] <= sizes[b])].tolist()))


def _merge_objects(
    dataset: Dataset,
    rows: IndexArray,
    views: Views,
    shapes: GeometryArray,
    object_ids: IndexArray,
    object_centers: FloatArray,
    enu_frame: EnuFrame,
    may_move: BoolArray,
) -> list[Sample]:
    """Keep each object's best untruncated view, translated to the center of all its views."""
    detections = dataset.objects
    best = select_best_views(
        object_ids, views.is_truncated, -np.nan_to_num(detections.scores[rows]), -views.sizes
    )
    counts = np.bincount(
        object_ids, np.nan_to_num(detections[rows].get_numeric_property("views"), nan=1)
    ).astype(int)
    shifts = (object_centers - views.centers[best]).repeat(
        shapely.get_num_coordinates(shapes[best]), axis=0
    )
    geometries = to_geometries(
        enu_frame.unproject_shapes(shapely.transform(shapes[best], lambda points: points + shifts)),
        None,
    )
    records, keep = detections.records.copy(), np.ones(len(detections), bool)
    keep[rows], keep[rows[best]] = False, True
    is_moved = may_move[best] | (views.errors[best] > 0)
    for row, geometry, count, should_move in zip(
        rows[best], geometries, counts.tolist(), is_moved, strict=True
    ):
        record = records[row] or {"properties": {}}
        records[row] = record | {"properties": record["properties"] | {"views": count}}
        records[row] |= {"geometry": geometry} if should_move else {}
    return dataset.with_objects(detections.with_records(records), keep).samples


def _correct_footprint(
    sample: Sample, correction: Correction, enu_frame: EnuFrame, is_registered: bool
) -> Sample:
    if "footprint" not in sample.metadata:
        return sample
    ring = correction(enu_frame.to_meters(np.array(sample.metadata["footprint"]["coordinates"][0])))
    return sample.with_metadata(
        footprint=to_geojson_polygon(enu_frame.to_lonlat(ring)), registered=is_registered
    )
