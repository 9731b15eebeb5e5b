"""Stratified splits and folds that keep overlapping or related images together."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.class_names import find_missing_names
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.datasets.blocks import DROPPED, Site
from uavcv.datasets.grouping import REASONS, SampleGroups
from uavcv.datasets.lineage import parse_lineages
from uavcv.datasets.stratification import assign_stratified, compute_sample_weights
from uavcv.labels.dataset import Dataset

# Sites stay intact while each part is within this difference and ratio of its target fraction.
_MAX_DEVIATION, _MAX_RATIO = 0.1, 2.0
# Photos overlap so much that dividing a flight drops many, so a larger ratio is tolerated.
_MAX_FLIGHT_RATIO = 4.0


def drop_duplicate_samples(dataset: Dataset) -> Dataset:
    """Keep one sample for each image that is listed in several splits."""
    if not dataset.samples:
        raise UavcvError(f"{dataset.name}: has no images to split")
    samples = {sample.image: sample for sample in dataset.samples}
    return replace(dataset, samples=list(samples.values()), declared_classes=dataset.classes)


def split_dataset(
    dataset: Dataset, groups: SampleGroups, ratios: dict[str, float], folds: int | None, seed: int
) -> dict[str, Dataset]:
    """Return a dataset for each fold by name, or without `folds`, one under the key ""."""
    splitter = Splitter(dataset, groups, seed)
    if folds:
        results = {f"fold-{n}": result for n, result in enumerate(splitter.iter_folds(folds), 1)}
    else:
        results = {"": splitter.split_by_ratio(ratios)}
    _warn_about_holdout(list(results.values()))
    return results


def _warn_about_holdout(results: list[Dataset]) -> None:
    """Warn about classes that are in no val or test split, and about copies that are."""
    held_out = [
        sample for entry in results for sample in entry.samples if sample.split in ("val", "test")
    ]
    class_names = Dataset("", [sample for entry in results for sample in entry.samples]).classes
    val_labels = set(Dataset("", held_out).objects.labels)
    if held_out and (absent := find_missing_names(class_names, val_labels)):
        warn(f"{format_names(absent)}: found only in train, so never evaluated")
    if copy_count := len(held_out) - len({entry.original for entry in parse_lineages(held_out)}):
        warn(f"copies of an image are each evaluated; extra copies in val and test: {copy_count}")


class Partition(NamedTuple):
    parts: IndexArray
    fractions: FloatArray
    """Each part's fraction of the rows that are not dropped."""
    max_ratio: float
    """The largest ratio between a part's actual and target fractions."""
    is_balanced: bool


@dataclass(frozen=True)
class Partitioner:
    """An assignment of the rows of `grouping` to parts, weighted by `compute_sample_weights`."""

    grouping: SampleGroups
    weights: FloatArray
    seed: int = 0

    def partition(self, target_fractions: FloatArray, drop_overlapping: bool) -> Partition:
        """Assign whole sites, dividing as few of the largest as the target fractions require."""
        target_fractions = target_fractions / target_fractions.sum()
        weights, sites = self.weights, self.grouping.sites
        totals = np.zeros((sites.max() + 1, weights.shape[1]))
        np.add.at(totals, sites, weights)
        mosaics, flights = self._find_divisible_sites(np.argsort(-totals[:, 0], kind="stable"))
        choices = [mosaics[:count] for count in (0, 1, 2, 4, 8) if count <= 2 * len(mosaics)]
        results: list[Partition] = []
        for selected_sites in [
            *choices,
            *([mosaics[:8] + flights[:count] for count in (1, 2, 4)] if flights else []),
        ]:
            if (
                set(selected_sites) & set(flights)
                and min(result.max_ratio for result in results) <= _MAX_FLIGHT_RATIO
            ):
                break
            parts = self._assign_parts(
                target_fractions, weights, totals, selected_sites, drop_overlapping
            )
            actual_fractions = (
                np.bincount(parts[parts != DROPPED], minlength=len(target_fractions))
                / (parts != DROPPED).sum()
            )
            max_ratio = np.maximum(
                actual_fractions / target_fractions,
                target_fractions / np.maximum(actual_fractions, 1e-12),
            ).max()
            is_balanced = (
                max_ratio <= _MAX_RATIO + 1e-9
                and np.abs(actual_fractions - target_fractions).max() <= _MAX_DEVIATION + 1e-9
            )
            results.append(Partition(parts, actual_fractions, max_ratio, is_balanced))
            if is_balanced:
                return results[-1]
        return min(results, key=lambda result: result.max_ratio)

    def _find_divisible_sites(self, largest_first: IndexArray) -> tuple[list[int], list[int]]:
        """Return the mosaics and the flights: sites whose groups are all located on one plane."""
        grouping, groups = self.grouping, self.grouping.groups
        mosaics, flights = list[int](), list[int]()
        for site in largest_first[:64].tolist():
            members = np.flatnonzero(grouping.sites == site)
            on_plane = members[
                grouping.planes[members] == np.bincount(grouping.planes[members]).argmax()
            ]
            off_plane = np.setdiff1d(members, on_plane)
            is_located = (
                np.isin(groups[off_plane], groups[on_plane]).all()
                and not np.isin(off_plane, grouping.overlaps).any()
            )
            if is_located and len(set(groups[members])) > 1:
                (flights if grouping.is_photo[members].any() else mosaics).append(site)
        return mosaics, flights

    def _assign_parts(
        self,
        target_fractions: FloatArray,
        weights: FloatArray,
        totals: FloatArray,
        divided_sites: list[int],
        drop_overlapping: bool,
    ) -> IndexArray:
        rng = np.random.default_rng(self.seed)
        sites = self.grouping.sites
        intact_sites = np.setdiff1d(np.arange(len(totals)), divided_sites)
        site_parts = np.full(len(totals), DROPPED)
        site_parts[intact_sites] = assign_stratified(
            totals[intact_sites], target_fractions, rng, fill_empty=not divided_sites
        )
        parts = site_parts[sites]
        # Divided sites fill the deficits. A part with a small deficit gets no block.
        deficits = target_fractions - np.bincount(
            site_parts[intact_sites], totals[intact_sites, 0], len(target_fractions)
        )
        deficits[
            (deficits < np.minimum(_MAX_DEVIATION, target_fractions / 2) / 2)
            & (deficits < deficits.max())
        ] = 0
        for site in divided_sites:
            members = np.flatnonzero(sites == site)
            block, groups = self._build_site(members, weights)
            parts[members] = block.partition(deficits / deficits.sum(), drop_overlapping, rng)[
                groups
            ]
        return parts

    def _build_site(self, members: IndexArray, weights: FloatArray) -> tuple[Site, IndexArray]:
        """Return a site with one row per image group, and the group index of each member."""
        grouping = self.grouping
        groups = np.unique(grouping.groups[members], return_inverse=True)[1]
        is_on_plane = grouping.planes[members] == np.bincount(grouping.planes[members]).argmax()
        corners = grouping.corners[members[is_on_plane]]
        # Image edges give the grid axes, regardless of the map's rotation or scale.
        axes = np.array([corners[0, 1] - corners[0, 0], corners[0, 3] - corners[0, 0]])
        centers = np.zeros((groups.max() + 1, 2))
        summed = np.zeros((groups.max() + 1, weights.shape[1]))
        centers[groups[is_on_plane]] = (corners.mean(axis=1) - corners[0, 0]) @ np.linalg.pinv(axes)
        np.add.at(summed, groups, weights[members])
        summed = summed[:, summed.any(axis=0)]
        lookup = np.full(len(grouping.sites), -1)
        lookup[members] = groups
        overlaps = np.unique(lookup[grouping.overlaps], axis=0)
        return Site(centers, summed / summed.sum(axis=0), overlaps[overlaps[:, 0] >= 0]), groups


@dataclass(frozen=True)
class Splitter:
    dataset: Dataset
    grouping: SampleGroups
    seed: int = 0

    def split_by_ratio(self, target_fractions: Mapping[str, float]) -> Dataset:
        """Assign each sample to a split, dropping images that straddle a split boundary."""
        names = list(target_fractions)
        parts = self._partition(np.array(list(target_fractions.values())), drop_overlapping=True)
        return self._with_splits([None if part == DROPPED else names[part] for part in parts])

    def iter_folds(self, count: int) -> Iterator[Dataset]:
        """Yield folds. Each image is in `val` once, and in `train` unless it overlaps `val`."""
        parts = self._partition(np.ones(count), drop_overlapping=False)
        groups = self.grouping.groups
        for fold in range(count):
            is_held_out = parts == fold
            overlapping = self.grouping.overlaps[is_held_out[self.grouping.overlaps].any(axis=1)]
            if (is_excluded := np.isin(groups, groups[overlapping]) | is_held_out).all():
                raise self._build_size_error(count)
            yield self._with_splits(
                np.where(is_held_out, "val", np.where(is_excluded, "", "train")).tolist()
            )

    def _with_splits(self, splits: list[str | None]) -> Dataset:
        pairs = zip(self.dataset.samples, splits, strict=True)
        samples = [replace(sample, split=split) for sample, split in pairs if split]
        return replace(self.dataset, samples=samples, declared_classes=self.dataset.classes)

    def _partition(self, target_fractions: FloatArray, drop_overlapping: bool) -> IndexArray:
        partitioner = Partitioner(self.grouping, compute_sample_weights(self.dataset), self.seed)
        parts, fractions, _, is_balanced = partitioner.partition(target_fractions, drop_overlapping)
        if not fractions.all():
            raise self._build_size_error(len(target_fractions))
        if not is_balanced:
            split = ", ".join(f"{fraction:.0%}" for fraction in fractions)
            name = self.dataset.name
            warn(
                f"{name}: split as {split},"
                f" the nearest ratio without a leak{self._describe_largest_site()}"
            )
        return parts

    def _build_size_error(self, count: int) -> UavcvError:
        name, image_count = self.dataset.name, len(self.dataset.samples)
        problem = f"its {image_count} images cannot be split into {count} parts without a leak"
        return UavcvError(
            f"{name}: {problem}{self._describe_largest_site()}"
            if image_count >= count
            else f"{name}: has {image_count} images, too few for {count} parts"
        )

    def _describe_largest_site(self) -> str:
        """Return a message suffix with the most common reason for links in the largest site."""
        grouping, largest = self.grouping, np.bincount(self.grouping.sites).argmax()
        site_links = [link for link in grouping.links if grouping.sites[link.a] == largest]
        reasons = Counter(link.reason for link in site_links)
        reasons["overlap"] += int((grouping.sites[grouping.overlaps[:, 0]] == largest).sum())
        if not (reasons := +reasons):
            return ""
        members = np.flatnonzero(grouping.sites == largest)
        names = format_names((self.dataset.samples[member].image for member in members), 1)
        hint = (
            "; --no-match uses only locations and file names"
            if "pixels" in reasons
            else "; label more locations"
        )
        return f": {names} {REASONS[reasons.most_common(1)[0][0]]}{hint}"
