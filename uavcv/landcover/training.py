"""Single-pass training of a land cover model, with cross-validated reliability."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.jobs import ProgressCallback, map_ordered
from uavcv.core.model_card import ModelCard
from uavcv.core.runtime import limit_opencv_threads
from uavcv.datasets.blocks import DROPPED
from uavcv.datasets.folds import MAX_GROUP_FRACTION, SampleRegions, assign_folds, group_samples
from uavcv.datasets.grouping import SampleGroups
from uavcv.detect.preprocess import ImageSurvey, open_training_image
from uavcv.detect.scale import Resolution
from uavcv.imagery.image import Pixels
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window, split_into_blocks
from uavcv.labels.class_map import IGNORE_INDEX, ClassMap, has_background
from uavcv.labels.dataset import Dataset
from uavcv.labels.legend import assign_colors
from uavcv.labels.mask import compute_histogram
from uavcv.landcover.color_counts import ColorCounter, ColorCounts
from uavcv.landcover.color_voting import (
    ColorSets,
    ColorVotingClassifier,
    DominanceConfig,
    VotingConfig,
)
from uavcv.landcover.lookup import LookupClassifier
from uavcv.landcover.lookup_fitting import CellSamples, fit_lookup
from uavcv.landcover.model import DEFAULT_PRESET, PAPER_PRESET, LandCoverModel, PixelClassifier
from uavcv.landcover.preprocess import ScaledImage
from uavcv.metrics.segmentation import compute_confusion_matrix

_FOLD_COUNT = 3
# Each fold takes two runs of consecutive groups, so that it samples more than one area.
_RUN_COUNT = 2 * _FOLD_COUNT
# The pseudo-fold of blocks that overlap another fold. Only the final fit uses them.
_BUFFER_FOLD = _FOLD_COUNT
_MAX_SUBDIVIDED_IMAGES = 12
# The number of cells per class that are sampled, and the minimum that a fit uses.
_SAMPLED_CELLS_PER_CLASS, _MIN_CELLS_PER_CLASS = 150_000, 2000
_FITTED_CELLS = 50_000
# The approximate pixel count and the crop size of the data kept for validation.
_VALIDATION_PIXELS, _CROP_PX = 8_000_000, 300


class _BlockJob(NamedTuple):
    job_index: int
    image_index: int
    scene: ScaledImage
    class_map: ClassMap
    block: Window
    fold: int


class _BlockSample(NamedTuple):
    fold: int
    cells: CellSamples
    crops: list[tuple[Pixels, Array]]


@dataclass(frozen=True)
class LandCoverTrainer:
    preset: str = DEFAULT_PRESET
    rules: DominanceConfig = field(default_factory=DominanceConfig)
    background: bool | None = None
    """Whether unlabeled pixels form a class. None decides from their fraction."""
    gsd_m: float | Literal["native"] | None = None
    bands: tuple[int, ...] | None = None
    seed: int = 0
    jobs: int = 1
    group: str | None = None
    match: bool = True
    """`group` and `match` are passed to `SampleGroups.from_samples`."""

    def fit(
        self, dataset: Dataset, on_progress: ProgressCallback = lambda *_: None
    ) -> LandCoverModel:
        if not dataset.samples:
            raise UavcvError(f"{dataset.name}: has no images")
        with limit_opencv_threads():
            return self._fit_model(dataset, on_progress)

    def _fit_model(self, dataset: Dataset, on_progress: ProgressCallback) -> LandCoverModel:
        paths = [Path(str(sample.image)) for sample in dataset.samples]
        survey = ImageSurvey.from_paths(
            paths, "native" if self.preset == PAPER_PRESET else self.gsd_m, self.bands
        )
        samples, counter, pixels = self._collect_samples(dataset, survey, on_progress)
        background = has_background(pixels) if self.background is None else self.background
        totals = pixels.sum(axis=0)
        _check_class_pixels(dataset, totals)
        fit_methods = partial(self._fit_methods, background=background, class_count=len(totals))
        used_folds = sorted({sample.fold for sample in samples})

        def evaluate_fold(held_out: int | None) -> tuple[Any, Array]:
            """Fit on the other folds, and evaluate both methods on `held_out` (None fits all)."""
            folds = [
                fold
                for fold in used_folds
                if held_out is None or fold not in (held_out, _BUFFER_FOLD)
            ]
            if not folds or not (counts := counter.sum_folds(folds)).class_ids.any():
                return None, np.zeros((2, len(totals), len(totals)), np.int64)
            lookup, color_sets = fit_methods(
                counts, [entry.cells for entry in samples if entry.fold in folds]
            )
            methods: list[PixelClassifier] = [
                lookup,
                ColorVotingClassifier(color_sets, VotingConfig(), len(dataset.classes)),
            ]
            crops = [crop for entry in samples if entry.fold == held_out for crop in entry.crops]
            confusions = [_evaluate_crops(method, crops, len(totals)) for method in methods]
            color_statistics = (
                counts.count_colors(len(totals)),
                counts.count_black_pixels(len(totals)),
            )
            return (lookup, color_sets, *color_statistics), np.array(confusions)

        held_out_folds = [None, *(fold for fold in used_folds if fold != _BUFFER_FOLD)]
        fits, fold_confusions = zip(
            *map_ordered(evaluate_fold, held_out_folds, self.jobs), strict=True
        )
        lookup, color_sets, color_counts, black_counts = fits[0]
        confusions = dict(
            zip((DEFAULT_PRESET, PAPER_PRESET), np.sum(fold_confusions, axis=0), strict=True)
        )
        reliability = {
            key: _compute_precision(matrix, background) for key, matrix in confusions.items()
        }
        recall = {key: _compute_precision(matrix.T, True) for key, matrix in confusions.items()}
        if not np.any(fold_confusions):
            warn(
                f"{dataset.name}: has no two independent groups of labeled images, so reliability"
                " is undefined and counts as 0; add images of other locations"
            )
        training_stats = {
            "pictures": len(paths),
            "rules": asdict(self.rules),
            "pixels": totals.tolist(),
            "seen": color_counts.tolist(),
            "black": black_counts.tolist(),
        }
        card = ModelCard(tuple(dataset.classes), **survey.card_fields)
        class_colors = assign_colors(dataset)
        return LandCoverModel(
            card, class_colors, lookup, color_sets, self.preset, reliability, training_stats, recall
        )

    def _fit_methods(
        self, counts: ColorCounts, cells: Sequence[CellSamples], background: bool, class_count: int
    ) -> tuple[LookupClassifier, ColorSets]:
        counts = counts if background else counts[counts.class_ids > 0]
        candidate_ids = np.flatnonzero(counts.count_pixels(class_count)).tolist()
        cell_count = max(_FITTED_CELLS, _MIN_CELLS_PER_CLASS * len(candidate_ids))
        histogram = counts.to_quantized_histogram(class_count)
        lookup = fit_lookup(CellSamples.concatenate(cells), histogram, candidate_ids, cell_count)
        return lookup, ColorSets.from_counts(counts, self.rules)

    def _collect_samples(
        self, dataset: Dataset, survey: ImageSurvey, on_progress: ProgressCallback
    ) -> tuple[list[_BlockSample], ColorCounter, Array]:
        """Return the block samples, the color counts, and (images, classes) pixel counts."""
        sizes = [math.prod(sample.size or (1,)) for sample in dataset.samples]
        samples = []
        done = 0
        total = sum(sizes)
        class_count = len(dataset.classes) + 1
        block_folds = self._assign_blocks(dataset, survey)
        counter = ColorCounter(
            class_count, 1 + max(fold for pairs in block_folds for _, fold in pairs), total
        )
        pixels = np.zeros((len(sizes), class_count), np.int64)

        def process_block(
            job: _BlockJob,
        ) -> tuple[_BlockJob, tuple[_BlockSample, Array, Any] | None]:
            if not (labeled_block := _read_labeled_block(job)):
                return job, None
            sample = self._sample_block(
                job, *labeled_block, job.block.width * job.block.height / total
            )
            return job, (
                sample,
                compute_histogram(labeled_block[1]),
                counter.compute_keys(labeled_block[0].rgb, labeled_block[1]),
            )

        for job, result in map_ordered(
            process_block, self._iter_jobs(dataset, survey, block_folds), self.jobs
        ):
            if result:
                samples.append(result[0])
                pixels[job.image_index] += result[1][:class_count]
                counter.add(result[2], job.fold)
            if job.block[2:] == job.scene.view.image.bounds[2:]:
                job.scene.view.close()
                job.class_map.close()
            done += job.block.width * job.block.height
            on_progress(job.scene.view.image.path.name, round(done / 1e6), round(total / 1e6))
        return samples, counter, pixels

    def _open_scene(self, image_path: str | None, survey: ImageSurvey) -> ScaledImage:
        image = open_training_image(Path(str(image_path)), self.bands)
        view = ScaledView(image, Resolution(survey.gsd_m).compute_scale(image))
        return ScaledImage(view, survey.get_white_level(image))

    def _assign_blocks(
        self, dataset: Dataset, survey: ImageSurvey
    ) -> list[list[tuple[Window, int]]]:
        """Return each image's blocks with their folds. No two folds overlap."""
        grouping = SampleGroups.from_samples(dataset.samples, self.group, self.match, self.jobs)
        has_dominant_site = np.bincount(grouping.sites).max() > MAX_GROUP_FRACTION * len(
            grouping.sites
        )
        windows_by_image, sizes = [], []
        for index, sample in enumerate(dataset.samples):
            scene = self._open_scene(sample.image, survey)
            windows, bounds = scene.blocks, scene.view.image.bounds
            scene.view.close()
            if has_dominant_site and index < _MAX_SUBDIVIDED_IMAGES and len(windows) < _RUN_COUNT:
                windows = split_into_blocks(bounds, max(32, -(-max(bounds) // _FOLD_COUNT)))
            windows_by_image.append(windows)
            sizes.append((bounds.width, bounds.height))
        image_indices = np.repeat(np.arange(len(sizes)), list(map(len, windows_by_image)))
        boxes, class_ids = np.concatenate(windows_by_image), np.zeros_like(image_indices)
        samples = SampleRegions.from_pixel_boxes(image_indices, boxes, np.array(sizes), class_ids)
        runs = assign_folds(group_samples(grouping, samples, _RUN_COUNT), class_ids, _RUN_COUNT)
        folds = iter(np.where(runs == DROPPED, _BUFFER_FOLD, runs % _FOLD_COUNT).tolist())
        return [[(window, next(folds)) for window in windows] for windows in windows_by_image]

    def _iter_jobs(
        self, dataset: Dataset, survey: ImageSurvey, block_folds: list[list[tuple[Window, int]]]
    ) -> Iterator[_BlockJob]:
        job_index = 0
        for index, sample in enumerate(dataset.samples):
            scene = self._open_scene(sample.image, survey)
            class_map = ClassMap(sample, dataset.classes)
            for block, fold in block_folds[index]:
                yield _BlockJob(job_index := job_index + 1, index, scene, class_map, block, fold)

    def _sample_block(
        self, job: _BlockJob, pixels: Pixels, classes: Array, fraction: float
    ) -> _BlockSample:
        """Sample cells and validation crops. `fraction` is the block's part of all pixels."""
        rng = np.random.default_rng([self.seed, job.job_index])
        cells = CellSamples.from_image(
            pixels.rgb, classes, math.ceil(_SAMPLED_CELLS_PER_CLASS * fraction), rng
        )
        bounds = Window(0, 0, *classes.shape[::-1])
        probability = _VALIDATION_PIXELS * fraction / (bounds.width * bounds.height)
        crops = [
            (pixels.crop(crop, bounds).map(np.copy), classes[crop.get_slices(bounds)].copy())
            for crop in split_into_blocks(bounds, _CROP_PX if probability < 1 else max(bounds))
            if rng.random() < probability
        ]
        return _BlockSample(job.fold, cells, crops)


def _read_labeled_block(job: _BlockJob) -> tuple[Pixels, Array] | None:
    """Return a block's pixels and class IDs at the model's resolution, or None if it is absent."""
    window = job.scene.map_to_view(job.block).window
    if job.scene.view.is_sparse_window(window):
        return None
    pixels = job.scene.read(window)
    source = job.scene.map_to_image(window)
    classes = source.sample(job.class_map.read(source.window), source.window)
    if pixels.valid_mask is not None:
        classes = np.where(pixels.valid_mask, classes, np.uint8(IGNORE_INDEX))
    return pixels, classes


def _check_class_pixels(dataset: Dataset, totals: Array) -> None:
    if not totals[1:].any():
        reason = (
            "no mask has a color of its legend" if dataset.format == "masks" else "it has no labels"
        )
        raise UavcvError(f"{dataset.name}: no class has any pixels, since {reason}")
    if empty := [
        name
        for name, pixel_count in zip(dataset.classes, totals[1:], strict=True)
        if not pixel_count
    ]:
        warn(
            f"{dataset.name}: has no pixels of {format_names(empty, 9)},"
            " which will never be predicted"
        )


def _evaluate_crops(
    method: PixelClassifier, crops: list[tuple[Pixels, Array]], class_count: int
) -> Array:
    matrices = (
        compute_confusion_matrix(ground_truth, method(pixels.rgb, pixels.valid_mask), class_count)
        for pixels, ground_truth in crops
    )
    return sum(matrices, np.zeros((class_count, class_count), np.int64))


def _compute_precision(confusion: Array, background: bool) -> list[float | None]:
    """Return each class's precision, or its recall if `confusion` is transposed."""
    predicted_counts = confusion[0 if background else 1 :].sum(axis=0)
    pairs = zip(confusion.diagonal()[1:].tolist(), predicted_counts[1:].tolist(), strict=True)
    return [
        round(true_positives / predicted_count, 4) if predicted_count else None
        for true_positives, predicted_count in pairs
    ]
