"""Leak-free groups and cross-validation folds for samples: objects or blocks of images.

`SampleGroups` finds the images that overlap or share a source, and `Partitioner` divides a site
into blocks, both as for `uavcv split`. This module applies them to regions of images.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.datasets.blocks import DROPPED
from uavcv.datasets.grouping import SampleGroups
from uavcv.datasets.splitting import Partitioner

MAX_GROUP_FRACTION = 0.75
"""A group with a larger fraction of the samples leaves too few to train on when it is held out."""
_MIN_TESTABLE_FRACTION = 0.5
# Boxes shrink by this margin, so that those that only touch do not overlap.
_MARGIN_PX = 0.3


@dataclass(frozen=True)
class SampleRegions:
    """Arrays with one row per sample."""

    image_indices: IndexArray
    boxes: FloatArray
    """(x0, y0, x1, y1) as fractions of the image size."""
    class_ids: IndexArray

    @classmethod
    def from_pixel_boxes(
        cls,
        image_indices: IndexArray,
        boxes: FloatArray,
        image_sizes: FloatArray,
        class_ids: IndexArray,
    ) -> Self:
        """`image_sizes` has one (width, height) per image."""
        shrunk_boxes = boxes + _MARGIN_PX * np.array([1, 1, -1, -1])
        return cls(image_indices, shrunk_boxes / np.tile(image_sizes, 2)[image_indices], class_ids)

    def __getitem__(self, mask: BoolArray) -> Self:
        return type(self)(self.image_indices[mask], self.boxes[mask], self.class_ids[mask])


def group_samples(grouping: SampleGroups, samples: SampleRegions, block_count: int) -> IndexArray:
    """Return a group for each sample, such that no two groups share ground.

    A group is a whole site if the sites allow cross-validation. Otherwise the largest sites are cut
    into at most `block_count` blocks, and samples that overlap another block get `DROPPED`. If that
    fails too, one image is cut into blocks, and the samples of all other images get `DROPPED`.
    """
    sites = grouping.sites[samples.image_indices]
    best_groups, best_fraction = sites, _compute_testable_fraction(sites, samples.class_ids)
    for use_one_image in (False, True):
        for count in sorted({block_count, min(block_count, 3), 2}, reverse=True):
            if best_fraction >= _MIN_TESTABLE_FRACTION:
                return best_groups
            groups = (_partition_one_image if use_one_image else _partition_sites)(
                grouping, samples, count
            )
            if (fraction := _compute_testable_fraction(groups, samples.class_ids)) > best_fraction:
                best_groups, best_fraction = groups, fraction
    return best_groups


def assign_folds(groups: IndexArray, class_ids: IndexArray, fold_count: int) -> IndexArray:
    """Return a fold for each sample, or `DROPPED` where its group is `DROPPED`.

    A fold takes consecutive groups of each class, because consecutive files often show adjacent
    ground that no metadata reveals. Groups with several classes form a stratum of their own.

    >>> assign_folds(np.array([0, 1, 1, 2, 3, -1, 4, 5]), np.array([0] * 6 + [1] * 2), 2).tolist()
    [0, 0, 0, 1, 1, -1, 0, 1]
    """
    is_kept = groups != DROPPED
    kept_ids = class_ids[is_kept]
    _, first_rows, inverse = np.unique(groups[is_kept], return_index=True, return_inverse=True)
    strata = kept_ids[first_rows]
    strata[inverse[kept_ids != strata[inverse]]] = -1
    group_folds = np.zeros(len(strata), np.intp)
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        members = members[first_rows[members].argsort()]
        ranks = np.arange(len(members)) * min(fold_count, len(members)) // len(members)
        # With few groups, the mixed ones take the folds that the single-class ones leave empty.
        group_folds[members] = fold_count - 1 - ranks if stratum < 0 else ranks
    folds = np.full(len(groups), DROPPED)
    folds[is_kept] = group_folds[inverse]
    return folds


def find_testable(partitions: IndexArray, class_ids: IndexArray) -> BoolArray:
    """Return which samples have a class that occurs in at least two groups or folds."""
    pairs = np.unique(np.array([class_ids, partitions])[:, partitions != DROPPED], axis=1)
    return np.bincount(pairs[0], minlength=class_ids.max() + 1)[class_ids] > 1


def find_leaks(grouping: SampleGroups, samples: SampleRegions, is_train: BoolArray) -> BoolArray:
    """Return which samples outside `is_train` share ground or a source with a training sample."""
    region_grouping, regions = _build_region_grouping(grouping, samples)
    groups = region_grouping.groups
    is_seen = np.isin(groups, groups[regions[is_train]])
    pairs = region_grouping.overlaps
    is_seen[pairs[is_seen[pairs].any(axis=1)]] = True
    return is_seen[regions] & ~is_train


def _compute_testable_fraction(groups: IndexArray, class_ids: IndexArray) -> float:
    """Return the fraction of samples that can be scored, less a penalty for a dominant group."""
    is_kept = groups != DROPPED
    if not is_kept.any():
        return 0.0
    fraction = (find_testable(groups, class_ids) & is_kept).mean()
    largest_fraction = np.bincount(groups[is_kept]).max() / is_kept.sum()
    return float(fraction * (1 - largest_fraction if largest_fraction > MAX_GROUP_FRACTION else 1))


def _build_region_grouping(
    grouping: SampleGroups, samples: SampleRegions
) -> tuple[SampleGroups, IndexArray]:
    """Return the grouping of the regions, and the region index of each sample.

    A sample is its own region where its ground position is exact. In a photo or a linked image it
    is not, so all samples of that image share one region.
    """
    images, groups = samples.image_indices, grouping.groups
    is_exact = ((np.bincount(groups)[groups] == 1) & ~grouping.is_photo)[images]
    keys = np.where(is_exact, len(groups) + np.arange(len(images)), images)
    _, rows, regions = np.unique(keys, return_index=True, return_inverse=True)
    boxes = np.where(is_exact[:, None], samples.boxes, [0, 0, 1, 1])
    return grouping.select_regions(images[rows], boxes[rows]), regions


def _partition_sites(
    grouping: SampleGroups, samples: SampleRegions, block_count: int
) -> IndexArray:
    region_grouping, regions = _build_region_grouping(grouping, samples)
    counts = np.zeros((regions.max() + 1, samples.class_ids.max() + 1))
    np.add.at(counts, (regions, samples.class_ids), 1)
    counts = np.column_stack([counts.sum(axis=1), counts[:, counts.any(axis=0)]])
    partitioner = Partitioner(region_grouping, counts / counts.sum(axis=0))
    return partitioner.partition(np.ones(block_count), drop_overlapping=True).parts[regions]


def _partition_one_image(
    grouping: SampleGroups, samples: SampleRegions, block_count: int
) -> IndexArray:
    """Cut the image with the most samples, unless `--group` forbids it."""
    groups = np.full(len(samples.image_indices), DROPPED)
    if not any(link.reason == "group" for link in grouping.links):
        is_selected = samples.image_indices == np.bincount(samples.image_indices).argmax()
        independent_grouping = replace(
            grouping, links=[], is_photo=np.zeros_like(grouping.is_photo)
        )
        groups[is_selected] = _partition_sites(
            independent_grouping, samples[is_selected], block_count
        )
    return groups
