"""Fusion of detections and land cover by the rules of the YOLO-C3 paper (section 4.3).

Once the inputs have been compared for a class, a clearly better one prevails where they disagree.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, chain, islice, starmap
from pathlib import Path

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.class_names import deduplicate_names, fold_keys
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.forks import map_images
from uavcv.core.jobs import map_ordered
from uavcv.core.polygons import repair_polygons
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import resolve_image_path
from uavcv.labels.pairing import check_same_image
from uavcv.labels.projection import read_georef
from uavcv.landcover.ranking import ClassTotals, InputRanker, Ranking
from uavcv.landcover.region_index import RegionIndex

_BATCH_SIZE, _MAX_BATCHED_IMAGE_PX = 1000, 640**2
_DEFAULT_CONF = 0.45
# Added pixels raise F1 if their precision exceeds F1 / 2, so this suits F1 = 0.7.
_DEFAULT_MIN_RELIABILITY = 0.35
# Small regions are more often false positives.
_DEFAULT_MIN_AREA_PX = 256
# Land cover of another class that covers this fraction of a kept detection is overruled there.
# A smaller region is treated as an object on top of it, such as a solar panel on a roof.
_OVERRULED_FRACTION = 0.9
# A remainder of under half a region is treated as a detection's margin, unless it is this large.
_LARGE_REMAINDER_PX = 15_000
# Land cover that covers this fraction of an image is taken to have no background class.
_EXHAUSTIVE_FRACTION = 0.99


@dataclass(frozen=True)
class FusionConfig:
    """A threshold of None has a default that the ranking of the inputs may override."""

    conf: float | None = None
    """A detection with at least this score is kept regardless of the land cover."""
    min_overlap: float = 0.3
    """Land cover supports a class if that class covers this fraction of a detection."""
    min_reliability: float | None = None
    """The minimum reliability of a class that relabels a detection or adds a region."""
    min_area_px: float | None = None
    """The minimum area of an added region."""
    adapt: bool = True
    """If True, rank the inputs by their accuracy on the images so far."""

    def get_min_reliability(self, ranking: Ranking) -> FloatArray:
        """Return the threshold for each class; infinity if the detector is better without it."""
        thresholds = np.where(ranking.is_compared, 1e-9, _DEFAULT_MIN_RELIABILITY)
        if self.min_reliability is not None:
            thresholds[:] = self.min_reliability
        return np.where(ranking.prefers_detector, np.inf, thresholds)

    def get_conf(self, ranking: Ranking, model_threshold: float) -> FloatArray:
        """Return the threshold for each class; infinity if every detection needs support."""
        if self.conf is not None:
            return np.full(len(ranking.min_scores), self.conf)
        ceilings = np.where(ranking.prefers_detector, _DEFAULT_CONF, np.inf)
        conf = np.minimum(ranking.min_scores.clip(model_threshold), ceilings)
        return np.where(np.isnan(conf), _DEFAULT_CONF, conf)

    def get_min_area_px(self, ranking: Ranking) -> FloatArray:
        """Return the minimum area of an added region, for each class."""
        if self.min_area_px is not None:
            return np.full(len(ranking.min_scores), max(self.min_area_px, 1e-9))
        return np.where(ranking.has_small_objects, 1.0, _DEFAULT_MIN_AREA_PX)


class _Coverage:
    """The intersections of one image's detections with its regions."""

    def __init__(self, detections: Detections, regions: Detections, classes: list[str]) -> None:
        self.detections, self.classes = detections, classes
        self.region_index = index = RegionIndex(regions, classes, detections)
        self.class_ids = detections.get_class_ids(classes)
        self.scores = np.nan_to_num(detections.scores, nan=1.0)
        self.shapes = repair_polygons(detections.geometries)
        points = detections.points[detections.is_point]  # Each covers one pixel.
        self.shapes[detections.is_point] = shapely.box(*(points - 0.5).T, *(points + 0.5).T)
        self.areas = shapely.area(self.shapes)
        self.rows, self.region_rows, intersections = index.intersect_shapes(self.shapes)
        # Of shape (detections, classes): the fraction that each class covers, and its reliability.
        self.fractions, self.reliability = np.zeros((2, len(detections), max(1, len(classes))))
        indices = self.rows, index.class_ids[self.region_rows]
        np.add.at(self.fractions, indices, intersections / self.areas[self.rows])
        np.maximum.at(self.reliability, indices, index.regions.scores[self.region_rows])

    def sum_class(
        self, class_id: int, min_score: float, recall: float | None, image_area: float
    ) -> ClassTotals:
        """Return a class's totals. An unknown `recall` is taken to equal the reliability."""
        is_counted = (self.class_ids == class_id) & (self.scores >= min_score)
        areas, scores, index = self.areas[is_counted], self.scores[is_counted], self.region_index
        overlaps = areas * self.fractions[is_counted, class_id]
        is_region = index.class_ids == class_id
        region_areas = index.areas[is_region]
        correct_area = region_areas @ index.regions.scores[is_region]
        return ClassTotals(
            detection_count=len(areas),
            detected_area=areas.sum(),
            overlap_area=overlaps.sum(),
            scored_area=areas @ scores,
            squared_scored_area=areas @ scores**2,
            scored_overlap_area=overlaps @ scores,
            region_count=np.sum(region_areas >= _DEFAULT_MIN_AREA_PX),
            region_area=region_areas.sum(),
            small_region_area=region_areas[region_areas < _DEFAULT_MIN_AREA_PX].sum(),
            correct_region_area=correct_area,
            true_area=correct_area / recall if recall else region_areas.sum(),
            image_area=image_area,
        )


class LandCoverFusion:
    """Stateful fusion: call it on images in order. `images` is searched for georeferences."""

    def __init__(self, config: FusionConfig | None = None, images: Path | None = None) -> None:
        self.config, self._images = config or FusionConfig(), images
        self._ranker = InputRanker()
        self._detector_classes, self._measured_classes = set[str](), set[str]()

    def __call__(self, sample: Sample, landcover: Sample) -> Sample:
        """Fuse one image's detections with its land cover, whose polygons must be valid.

        A region's score is the reliability of its class; a missing score counts as 1.
        """
        try:
            return sample if sample.error else self._fuse_sample(sample, landcover)
        except UavcvError as error:
            return Sample.from_error(sample.image, error)

    def fuse_samples(
        self,
        samples: Iterable[Sample],
        get_landcover: Callable[[str], Sample],
        jobs: int = 1,
        read_ahead: bool = False,
    ) -> Iterator[Sample]:
        """Fuse `samples` in order, calling `get_landcover` for up to `jobs` images concurrently.

        With `read_ahead`, small images are classified in batches, which can be forked.
        """

        def try_get_landcover(sample: Sample) -> Sample:
            try:
                return sample if sample.error else get_landcover(str(sample.image))
            except UavcvError as error:
                return Sample.from_error(sample.image, error)

        first = list(islice(samples := iter(samples), read_ahead))
        samples = chain(first, samples)
        if any(sample.size and math.prod(sample.size) <= _MAX_BATCHED_IMAGE_PX for sample in first):
            for batch in batched(samples, _BATCH_SIZE, strict=False):
                yield from map(self, batch, map_images(try_get_landcover, batch, jobs), strict=True)
        else:
            yield from starmap(
                self, map_ordered(lambda s: (s, try_get_landcover(s)), samples, jobs)
            )

    def _fuse_sample(self, sample: Sample, landcover: Sample) -> Sample:
        if landcover.error:
            raise UavcvError(landcover.error)
        path = resolve_image_path(str(sample.image), self._images)
        check_same_image(path, sample.size, landcover, "land cover")
        detector_classes, landcover_classes = (
            Dataset("", [entry]).classes for entry in (sample, landcover)
        )
        labels = [*sample.objects.labels, *landcover.objects.labels]
        classes = deduplicate_names([*detector_classes, *landcover_classes, *labels])
        if (
            "classes" in sample.metadata
            and "classes" in landcover.metadata
            and len(classes) == len(detector_classes) + len(landcover_classes)
        ):
            warn(
                f"the detector has {format_names(detector_classes)} and the land cover"
                f" {format_names(landcover_classes)},"
                f" so they never agree; --rename matches classes"
            )
        coverage = _Coverage(sample.objects, landcover.objects, classes)
        model_threshold = sample.metadata.get("threshold", 0.0)
        image_area = math.prod(sample.size or landcover.size or [math.inf])
        if self.config.adapt:
            self._detector_classes.update(map(str.casefold, detector_classes))
            self._update_ranker(coverage, landcover, model_threshold, image_area)
        ranking = self._ranker.rank([name.casefold() for name in classes])
        kept, fractions = self._rescore_detections(coverage, ranking, model_threshold)
        detections = Detections.concatenate(
            [kept, self._select_missed_regions(kept, fractions, coverage, ranking, image_area)]
        )
        georef = sample.georef or landcover.georef
        was_georeferenced = _count_georeferenced(sample.objects) or _count_georeferenced(
            landcover.objects
        )
        if (
            not georef
            and was_georeferenced
            and _count_georeferenced(detections) < len(detections)
            and not (georef := read_georef(path))
            and "pose" not in sample.metadata  # For a photo, `locate` can be run again.
        ):
            raise UavcvError(
                f"{path}: cannot be opened to georeference the clipped objects; pass --images"
            )
        fused = replace(sample, objects=detections, georef=georef)
        # Every remaining detection counts, regardless of its score.
        score_threshold = min(
            sample.metadata.get("cutoff", 0.0),
            _DEFAULT_MIN_RELIABILITY,
            float(np.nanmin(detections.scores, initial=1)),
        )
        metadata = {
            key: landcover.metadata[key] for key in ("colors",) if key in landcover.metadata
        }
        return fused.with_metadata(
            classes=classes, threshold=0.0, cutoff=score_threshold, **metadata
        )

    def _update_ranker(
        self, coverage: _Coverage, landcover: Sample, min_score: float, image_area: float
    ) -> None:
        """Add the detector's classes for which the land cover has a measured reliability."""
        regions = landcover.objects
        names = {*landcover.metadata.get("reliability", ()), *regions.labels[regions.scores >= 0]}
        self._measured_classes.update(map(str.casefold, names))
        recall = fold_keys(landcover.metadata.get("recall", {}))
        self._ranker.add(
            {
                name: coverage.sum_class(class_id, min_score, recall.get(name), image_area)
                for class_id, name in enumerate(map(str.casefold, coverage.classes))
                if name in self._detector_classes and name in self._measured_classes
            }
        )

    def _rescore_detections(
        self, coverage: _Coverage, ranking: Ranking, model_threshold: float
    ) -> tuple[Detections, FloatArray]:
        """Return the kept detections, and the fraction of each that each class covers."""
        detections, fractions, scores = coverage.detections, coverage.fractions, coverage.scores
        config, class_ids, rows = self.config, coverage.class_ids, np.arange(len(detections))
        is_supported = (fractions >= config.min_overlap - 1e-9) & (fractions > 0)
        is_confirmed = is_supported[rows, class_ids]
        is_confident = scores >= config.get_conf(ranking, model_threshold)[class_ids]
        best_ids = np.where(is_confirmed, class_ids, fractions.argmax(axis=1))
        best_reliability = coverage.reliability[rows, best_ids]
        is_reliable = best_reliability >= config.get_min_reliability(ranking)[best_ids]
        is_relabeled = ~is_confirmed & ~is_confident & is_supported[rows, best_ids] & is_reliable
        # Noisy-OR: two independent sources are both wrong with the product of their error rates.
        combined_scores = np.maximum(scores, (1 - (1 - scores) * (1 - best_reliability)).round(5))
        best_labels = np.array(coverage.classes or [""], object)[best_ids]
        new_labels = np.where(is_relabeled, best_labels, detections.labels)
        new_scores = np.select(
            [is_confirmed, is_relabeled], [combined_scores, best_reliability], detections.scores
        )
        sources = np.select([is_confirmed, is_relabeled], ["both", "landcover"], "detector")
        keep = is_confirmed | is_confident | is_relabeled
        rescored = _reshape_detections(
            replace(detections, labels=new_labels, scores=new_scores),
            coverage,
            best_ids,
            is_uncertain=keep & ~is_confident,
            is_bounded=ranking.prefers_landcover[best_ids]
            | (is_relabeled & ranking.is_compared[best_ids]),
            ranking=ranking,
        )
        return rescored.with_properties(source=sources.tolist())[keep], fractions[keep]

    def _select_missed_regions(
        self,
        kept: Detections,
        fractions: FloatArray,
        coverage: _Coverage,
        ranking: Ranking,
        image_area: float,
    ) -> Detections:
        """Return the regions that the detector missed, minus the detected parts."""
        index, class_ids = coverage.region_index, kept.get_class_ids(coverage.classes)
        is_subtracted = (class_ids[:, None] == np.arange(fractions.shape[1])) | (
            fractions >= _OVERRULED_FRACTION
        )
        is_subtracted[:, np.flatnonzero(ranking.is_compared & ~ranking.prefers_landcover)] = True
        # Without a background class, a dropped remainder would leave a hole that is always wrong.
        is_exhaustive = index.areas.sum() >= _EXHAUSTIVE_FRACTION * image_area
        keeps_remainder = (ranking.is_compared if is_exhaustive else ranking.prefers_landcover)[
            index.class_ids
        ]
        min_areas = self.config.get_min_area_px(ranking)[index.class_ids]
        keep = index.regions.scores >= self.config.get_min_reliability(ranking)[index.class_ids]
        keep &= index.areas >= min_areas
        shapes = repair_polygons(kept.geometries)
        polygons, is_clipped = index.subtract_shapes(shapes, is_subtracted, keep)
        areas = shapely.area(polygons)
        keep &= areas >= (self.config.min_area_px or np.where(keeps_remainder, 1, min_areas))
        keep &= keeps_remainder | (areas > np.minimum(index.areas / 2, _LARGE_REMAINDER_PX))
        added = index.regions.with_geometry(index.regions.boxes, polygons, is_clipped)
        # Otherwise, writing would validate each polygon again to compute its area.
        added = replace(added, annotated_areas=np.where(is_clipped, areas, added.annotated_areas))[
            keep
        ]
        return added.with_properties(source=["landcover"] * len(added))


def _reshape_detections(
    detections: Detections,
    coverage: _Coverage,
    class_ids: IndexArray,
    is_uncertain: BoolArray,
    is_bounded: BoolArray,
    ranking: Ranking,
) -> Detections:
    """Clip uncertain detections to their class if `is_bounded`, or else remove better classes."""
    index, rows, region_rows = coverage.region_index, coverage.rows, coverage.region_rows
    is_same_class = index.class_ids[region_rows] == class_ids[rows]
    is_inside = coverage.fractions[np.arange(len(detections)), class_ids] > 1 - 1e-6
    is_clipped = (is_uncertain & is_bounded & ~is_inside)[rows] & is_same_class
    is_trimmed = (is_uncertain & ~is_bounded & detections.has_polygon)[rows] & ~is_same_class
    is_trimmed &= np.where(
        ranking.is_compared[index.class_ids[region_rows]],
        ranking.prefers_landcover[index.class_ids[region_rows]],
        index.regions.scores[region_rows] > coverage.scores[rows],
    )
    for pairs, operation in ((is_clipped, shapely.intersection), (is_trimmed, shapely.difference)):
        if pairs.any():
            detections = index.overlay_detections(
                detections, coverage.shapes, rows[pairs], region_rows[pairs], operation
            )
    return detections


def _count_georeferenced(detections: Detections) -> int:
    return sum(bool(record and record.get("geometry")) for record in detections.records)
