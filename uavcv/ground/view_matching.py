"""Matching of the views of one object across images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.disjoint_set import DisjointSet

# Two views match if their center distance is within this fraction of the larger view's size.
_MAX_DISTANCE_FRACTION = 0.6
_CANDIDATE_COUNT = 12
_MIN_BASELINE_M = 1
# Limits for parallax matching: two relative to the object's size, one to the flight height.
_MAX_LATERAL_FRACTION, _MAX_HEIGHT_TO_SIZE, _MAX_HEIGHT_FRACTION = 0.25, 3, 0.6
Links = tuple[IndexArray, IndexArray, FloatArray]
"""Indices of the first and second views, and the cost of each link."""


@dataclass(frozen=True)
class Views:
    """One row per object per image. Lengths are in meters."""

    image_indices: IndexArray
    class_ids: IndexArray
    centers: FloatArray
    camera_positions: FloatArray
    """Nadir point of the camera; NaN unless the image is a registered photo."""
    sizes: FloatArray
    tolerances: FloatArray
    """Position tolerance relative to images in the same block."""
    errors: FloatArray
    """Position error relative to images in other blocks."""
    block_ids: IndexArray
    """Images that are registered with each other have the same ID."""
    is_truncated: BoolArray
    """Whether the image border truncates the view."""

    def filter_links(self, a: IndexArray, b: IndexArray, distances: FloatArray) -> Links:
        max_distances = np.maximum(
            _MAX_DISTANCE_FRACTION * np.maximum(self.sizes[a], self.sizes[b]),
            self.tolerances[a] + self.tolerances[b],
        )
        max_distances += (
            (self.block_ids[a] != self.block_ids[b]) * np.hypot(self.errors[a], self.errors[b]) * 2
        )
        is_link = (distances <= max_distances) & (self.class_ids[a] == self.class_ids[b])
        is_link &= self.image_indices[a] != self.image_indices[b]
        # Untruncated views are matched first.
        is_either_truncated = self.is_truncated[a] | self.is_truncated[b]
        is_other_block = self.block_ids[a] != self.block_ids[b]
        costs = distances / max_distances + 0.3 * is_either_truncated + 2 * is_other_block
        return a[is_link], b[is_link], costs[is_link]

    def match_nearest(
        self,
        source_indices: IndexArray,
        source_points: FloatArray,
        target_indices: IndexArray,
        target_points: FloatArray,
        max_neighbors: int = 3,
    ) -> Links:
        count = min(max_neighbors, len(target_indices))
        distances, nearest = KDTree(target_points).query(source_points, range(1, count + 1))
        return self.filter_links(
            source_indices.repeat(count), target_indices[nearest.ravel()], distances.ravel()
        )

    def match_by_parallax(
        self, source_indices: IndexArray, target_indices: IndexArray, height_m: float
    ) -> Links:
        """Match objects of unknown height, such as trees in a closed canopy, between two photos.

        Each photo projects such an object beyond its base, away from the camera. The offset between
        the two projections is parallel to the baseline, and its length gives the height.
        """
        baseline_vector = (
            self.camera_positions[source_indices[0]] - self.camera_positions[target_indices[0]]
        )
        baseline = max(np.hypot(*baseline_vector), 1e-9)
        count = min(_CANDIDATE_COUNT * 3, len(target_indices))
        nearest = KDTree(self.centers[target_indices]).query(
            self.centers[source_indices], range(1, count + 1)
        )[1]
        a, b = source_indices.repeat(count), target_indices[nearest.ravel()]
        offsets = self.centers[b] - self.centers[a]
        sizes = np.maximum(self.sizes[a], self.sizes[b])
        longitudinal, lateral = (
            offsets @ axis / baseline for axis in (baseline_vector, baseline_vector[::-1] * [-1, 1])
        )
        heights = height_m * longitudinal.clip(0) / (longitudinal.clip(0) + baseline)
        size_mismatch = np.abs(np.log(self.sizes[a].clip(1e-9) / self.sizes[b].clip(1e-9)))
        # The size and center of a truncated view are unreliable.
        is_truncated = self.is_truncated[a] | self.is_truncated[b]
        size_mismatch[is_truncated], lateral[is_truncated] = 0.4, lateral[is_truncated] / 2
        is_link = (longitudinal > 0) & (
            heights < np.minimum(_MAX_HEIGHT_TO_SIZE * sizes, _MAX_HEIGHT_FRACTION * height_m)
        )
        is_link &= (
            (np.abs(lateral) < _MAX_LATERAL_FRACTION * sizes)
            & (size_mismatch < 0.5)
            & (self.class_ids[a] == self.class_ids[b])
        )
        costs = 0.3 + np.abs(lateral) / sizes.clip(1e-9) + size_mismatch + heights / height_m
        return a[is_link], b[is_link], costs[is_link]


class ViewMerger:
    """Greedy clustering of views by link cost, with at most one view per image in a cluster."""

    def __init__(self, views: Views) -> None:
        self.views, self._disjoint_set = views, DisjointSet(len(views.image_indices))
        self._images_by_root: dict[int, set[int]] = {}

    def merge_links(self, links: Sequence[Links]) -> int:
        """Merge linked views in order of cost, and return the number of merges."""
        if not links:
            return 0
        a, b, costs = map(np.concatenate, zip(*links, strict=True))
        image_indices = self.views.image_indices
        merge_count = 0
        order = np.argsort(costs, kind="stable")
        for pair in zip(a[order].tolist(), b[order].tolist(), strict=True):
            if (first := self._disjoint_set.find(pair[0])) == (
                second := self._disjoint_set.find(pair[1])
            ):
                continue
            first_images, second_images = (
                self._images_by_root.get(n) or {image_indices[n]} for n in (first, second)
            )
            if first_images.isdisjoint(second_images):
                self._disjoint_set.union(first, second)
                self._images_by_root.pop(first, None)
                self._images_by_root[second] = first_images | second_images
                merge_count += 1
        return merge_count

    def finalize(self) -> tuple[IndexArray, FloatArray]:
        """Merge nearby clusters. Return each view's object ID and each object's center."""
        while True:
            object_ids = self._disjoint_set.labels
            centers = self._triangulate_centers(object_ids)
            best = select_best_views(object_ids, self.views.is_truncated, -self.views.sizes)
            groups = [
                np.flatnonzero(self.views.class_ids[best] == class_id)
                for class_id in np.unique(self.views.class_ids)
            ]
            links = [
                self.views.match_nearest(
                    best[group], centers[group], best[group], centers[group], _CANDIDATE_COUNT
                )
                for group in groups
            ]
            if not self.merge_links(links):
                return object_ids, centers

    def _triangulate_centers(self, object_ids: IndexArray) -> FloatArray:
        """Intersect the rays of each object's views, which removes relief displacement."""
        views = self.views
        weights = np.where(self.views.is_truncated, 1e-6, 1)

        def average_by_object(values: FloatArray) -> FloatArray:
            sums = [np.bincount(object_ids, weights * column) for column in values.T]
            return np.column_stack(sums) / np.bincount(object_ids, weights)[:, None]

        centers = average_by_object(views.centers)
        cameras = average_by_object(views.camera_positions)
        camera_offsets = views.camera_positions - cameras[object_ids]
        camera_variance = average_by_object(camera_offsets**2).sum(axis=1) + _MIN_BASELINE_M**2
        covariance = average_by_object((views.centers - centers[object_ids]) * camera_offsets)
        parallax_scale = 1 - covariance.sum(axis=1) / camera_variance
        parallax_scale = np.nan_to_num(parallax_scale, nan=1).clip(
            1, 1 / (1 - _MAX_HEIGHT_FRACTION)
        )
        return centers + np.nan_to_num(cameras - centers) * (1 - 1 / parallax_scale)[:, None]


def select_best_views(object_ids: IndexArray, *keys: BoolArray | FloatArray) -> IndexArray:
    """Return the index of each object's first view in ascending order of `keys`."""
    order = np.lexsort([*keys[::-1], object_ids])
    return order[np.unique(object_ids[order], return_index=True)[1]]
