"""Classifier inference on whole images, on their windows, or on detected objects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from uavcv.classify.classifier import Classifier
from uavcv.classify.crops import CropLoader, CropSpec
from uavcv.classify.extractor import FeatureExtractor
from uavcv.core.boxes import Array, FloatArray
from uavcv.core.class_names import Color
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.detect.scale import Resolution
from uavcv.imagery.derived import InMemoryImage
from uavcv.imagery.image import Image
from uavcv.imagery.windows import Window, split_into_blocks
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.legend import assign_colors, to_hex
from uavcv.labels.mask import NODATA
from uavcv.landcover.class_rasters import save_class_raster

MAX_WINDOWS = 2_000_000
_BLOCK_PX = 2048


@dataclass(frozen=True)
class TilingOptions:
    """By default, a georeferenced raster over twice as wide as the training examples is tiled."""

    whole_image: bool = False
    tile_px: int | None = None
    image_gsd_m: float | None = None


@dataclass(frozen=True)
class ClassifierPredictor:
    classifier: Classifier
    extractor: FeatureExtractor
    crop_loader: CropLoader
    tiling: TilingOptions = TilingOptions()

    # Part of the class raster predictor interface. One image at a time uses all the cores.
    jobs = 1

    @property
    def settings(self) -> object:
        return (
            self.tiling,
            self.crop_loader.bands,
            self.crop_loader.white_level,
            self.extractor.force_float32,
        )

    def open(self, image_path: str) -> Image:
        return self.crop_loader.open(image_path)

    def classify_images(self, image_paths: Iterable[str]) -> Iterator[Sample]:
        """Yield samples with one object per image, or per window that contains data."""
        classes = np.array(self.classifier.card.classes, object)
        for sample, probabilities in self.crop_loader.map_crops(
            map(Sample, image_paths), self._predict_probabilities, self._select_windows
        ):
            rows, class_ids, scores = _select_top_classes(probabilities)
            detections = Detections.from_arrays(
                sample.objects.boxes[rows], classes[class_ids], scores=scores
            )
            yield self._add_metadata(replace(sample, objects=detections))

    def classify_objects(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Relabel objects, keeping the old values as `detected_label` and `detected_score`."""
        for sample, probabilities in self.crop_loader.map_crops(
            samples, self._predict_probabilities
        ):
            original, (rows, class_ids, scores) = sample.objects, _select_top_classes(probabilities)
            class_ids, scores, rows = (
                array[~original.ignore[rows]] for array in (class_ids, scores, rows)
            )
            relabeled = replace(
                original, labels=original.labels.copy(), scores=original.scores.copy()
            )
            relabeled.labels[rows] = np.array(self.classifier.card.classes, object)[class_ids]
            relabeled.scores[rows] = scores
            detected_scores = [
                None if np.isnan(score) else score for score in original.scores.tolist()
            ]
            relabeled = relabeled.with_properties(
                detected_label=original.labels.tolist(), detected_score=detected_scores
            )
            yield self._add_metadata(replace(sample, objects=relabeled))

    def save(self, image: Image, image_path: str, path: Path, suffix: str) -> dict[str, Any]:
        """Write a class raster, and return the area of each class."""
        tile_size = self._get_tile_size(image, by_window=True)
        (sample,) = replace(self, tiling=replace(self.tiling, tile_px=tile_size)).classify_images(
            [image_path]
        )
        if sample.error:
            raise UavcvError(sample.error)
        tile_size = tile_size or max(image.bounds)
        grid = np.full(
            (-(-image.height // tile_size), -(-image.width // tile_size)), NODATA, np.uint8
        )
        columns, rows = (sample.objects.boxes[:, :2].T // tile_size).astype(int)
        grid[rows, columns] = sample.objects.get_class_ids(self.classifier.card.classes) + 1

        def render_window(window: Window) -> tuple[Window, Array]:
            y = np.arange(window.y0, window.y1) // tile_size
            x = np.arange(window.x0, window.x1) // tile_size
            classes = grid[y][:, x]
            valid_mask = image.read(window).valid_mask if (classes != NODATA).any() else None
            return window, classes if valid_mask is None else np.where(
                valid_mask, classes, np.uint8(NODATA)
            )

        parts = map(render_window, split_into_blocks(image.bounds, _BLOCK_PX))
        return save_class_raster(parts, image, image_path, self._colors, path, suffix)

    @cached_property
    def _colors(self) -> dict[str, Color]:
        return assign_colors(Dataset("", [], list(self.classifier.card.classes)))

    def _add_metadata(self, sample: Sample) -> Sample:
        if sample.error:
            return sample
        metadata = {"classes": self.classifier.card.classes, "threshold": 0.0, "cutoff": 0.0}
        if "tile_px" in sample.metadata:
            metadata["colors"] = {name: to_hex(color) for name, color in self._colors.items()}
        return sample.with_metadata(**metadata)

    def _predict_probabilities(self, crop: InMemoryImage) -> FloatArray:
        return self.classifier(self.extractor(crop)[None])[0]

    def _get_tile_size(self, image: Image, by_window: bool = False) -> int | None:
        """Return the tile size that covers a training example's ground extent, or None."""
        card, tiling = self.classifier.card, self.tiling
        if tiling.whole_image or tiling.tile_px or not (by_window or image.georef):
            return tiling.tile_px
        scale = Resolution.from_image(image, card.gsd_m, None, tiling.image_gsd_m).compute_scale(
            image
        )
        tile_size = max(1, round(card.tile_px / float(np.mean(scale))))
        return tile_size if by_window or max(image.bounds) > 2 * tile_size else None

    def _select_windows(self, sample: Sample, image: Image) -> CropSpec:
        """Select boxes. A truncated edge cell is classified by a full window that ends there."""
        size = (image.width, image.height)
        image_path = str(sample.image)
        if not (tile_size := self._get_tile_size(image)):
            detections = Detections.from_arrays([image.bounds], [""])
            return CropSpec(
                Sample.from_detections(image_path, detections, size, image.georef), detections.boxes
            )
        if image.width * image.height > MAX_WINDOWS * tile_size**2:
            raise UavcvError(
                f"{image_path}: has over {MAX_WINDOWS:,} windows of {tile_size} px; raise --tile"
            )
        cells = np.array(split_into_blocks(image.bounds, tile_size), float)
        crop_boxes = np.hstack([(cells[:, 2:] - tile_size).clip(0), cells[:, 2:]])
        grid_sample = Sample.from_detections(
            image_path, Detections.from_arrays(cells, [""] * len(cells)), size, image.georef
        )
        return CropSpec(grid_sample.with_metadata(tile_px=tile_size), crop_boxes, is_grid=True)


def _select_top_classes(probabilities: list[FloatArray | None]) -> tuple[Array, Array, Array]:
    """Return the indices of rows with a result, and their top class IDs and probabilities."""
    top_classes = [
        (row, array.argmax(), array.max())
        for row, array in enumerate(probabilities)
        if array is not None
    ]
    rows, class_ids, scores = np.array(top_classes, float).reshape(-1, 3).T
    return rows.astype(int), class_ids.astype(int), scores.round(5)
