"""Sampling of batches of random crops. Images are cropped at full resolution, not resized."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from uavcv.core import oriented_boxes
from uavcv.core.boxes import (
    FloatArray,
    IndexArray,
    clip_boxes,
    compute_box_areas,
    get_box_centers,
    get_box_sizes,
)
from uavcv.core.errors import UsageError
from uavcv.core.polygons import GeometryArray, clip_polygons
from uavcv.imagery.normalization import NODATA_GRAY
from uavcv.imagery.polygonize import get_covering_window, rasterize
from uavcv.imagery.windows import Window
from uavcv.models.decoding import Float32Array
from uavcv.models.inputs import UINT8_FILL_VALUE
from uavcv.training import transforms as training_transforms
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainImage
from uavcv.training.palettes import apply_random_palette

# For a larger polygon, `min_visible` is a fraction of `_LARGE_AREA_PX`.
_MIN_BOX_SIZE_PX, _LARGE_AREA_PX = 2, 32**2
# In an image much larger than a crop, the probability that a crop is positioned on an object.
_OBJECT_CROP_PROBABILITY = 0.6
_MAX_STRETCH = 0.08
# The stride of a segmentation model's mask prototypes.
_MASK_STRIDE = 4
_MAX_REGION_COUNT = 4


class Batch(NamedTuple):
    rgb: NDArray[Any]
    """(crop, row, column, RGB) before the color transforms. It is uint8 if all images are plain
    8-bit, and otherwise float32: from 0 to 1, or unbounded if it is normalized."""
    regions: Float32Array
    """(crop, region, 4): the box that each source image fills. Unused regions are empty."""
    color_parameters: Float32Array
    """(crop, region, 7): the `ColorTransform.parameters` of each region."""
    targets: Float32Array
    """(object, 6): crop index, class ID, then center and size as fractions of the crop. An
    oriented box also has its angle."""
    masks: Float32Array
    """(object, row, column): the covered fraction of each cell. Empty unless segmenting."""


class CropSampler:
    def __init__(
        self,
        examples: list[TrainImage],
        image_size: int,
        config: TrainConfig,
        task: str = "detect",
    ) -> None:
        self.task = task
        """`ModelCard.task`, which selects the type of the targets."""
        self.is_normalized = bool(examples[0].normalization)
        self.dtype = np.dtype("uint8" if all(item.fits_uint8 for item in examples) else "float32")
        if config.palette and self.dtype != np.uint8:
            raise UsageError("--set palette: requires 8-bit images that are not normalized")
        self.examples, self.image_size, self.config = examples, image_size, config
        crop_counts = np.array(
            [
                max(1, example.bounds.width * example.bounds.height / image_size**2)
                for example in examples
            ]
        )
        self.crops_per_epoch = float(crop_counts.sum())
        """An epoch samples about as many pixels as the images contain."""
        self.steps_per_epoch = math.ceil(self.crops_per_epoch / config.batch)
        self._cumulative_weights = crop_counts.cumsum() / crop_counts.sum()
        self._last_order: tuple[int, IndexArray] = -1, np.empty(0, np.intp)

    def sample_batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Return the part of a step's batch for `rank`. It is deterministic for a given seed."""
        rng = np.random.default_rng([self.config.seed, step, rank])
        epoch, epoch_step = divmod(step, self.steps_per_epoch)
        example_indices = self._get_epoch_order(epoch)[epoch_step, rank::world_size]
        batch_size = len(example_indices)
        rgb = np.empty((batch_size, self.image_size, self.image_size, 3), self.dtype)
        regions = np.zeros((batch_size, _MAX_REGION_COUNT, 4), np.float32)
        colors = np.zeros((batch_size, _MAX_REGION_COUNT, 7), np.float32)
        fill_value = UINT8_FILL_VALUE if self.dtype == np.uint8 else NODATA_GRAY
        targets = []
        masks = []
        for index in range(batch_size):
            canvas = np.full(rgb.shape[1:], fill_value, self.dtype)
            cells = self._sample_cells(rng)
            cell_example_indices = [
                example_indices[index],
                *self._sample_examples(rng.random(len(cells) - 1)),
            ]
            cell_results = [
                self._fill_cell(canvas, cell, self.examples[example_index], rng)
                for cell, example_index in zip(cells, cell_example_indices, strict=True)
            ]
            windows, transforms, cell_labels, cell_shapes = zip(*cell_results, strict=True)
            labels, shapes = np.concatenate(cell_labels), np.concatenate(cell_shapes)
            boxes = labels[:, 1:]
            if self.task == "obb":  # Each corner is flipped as a box of zero size.
                boxes = np.tile(oriented_boxes.get_corners(shapes).reshape(-1, 2), 2)
                shapes = shapes[:0]
            boxes = np.vstack([windows, boxes])
            rgb[index], crop_masks, boxes = training_transforms.flip_randomly(
                canvas, self._rasterize_masks(shapes), boxes, self.config.turn, rng
            )
            regions[index, : len(cells)], boxes = boxes[: len(cells)], boxes[len(cells) :]
            colors[index, : len(cells)] = [transform.parameters for transform in transforms]
            masks.append(crop_masks)
            rows = self._encode_boxes(boxes / self.image_size)
            targets.append(np.column_stack([np.full(len(labels), index), labels[:, 0], rows]))
        return Batch(
            rgb, regions, colors, np.vstack(targets).astype(np.float32), np.concatenate(masks)
        )

    def _encode_boxes(self, boxes: FloatArray) -> FloatArray:
        if self.task != "obb":
            return np.hstack([get_box_centers(boxes), get_box_sizes(boxes)])
        corners = boxes[:, :2].reshape(-1, 4, 2)
        return oriented_boxes.to_long_edge(oriented_boxes.to_cxcywhr(corners))

    def _get_epoch_order(self, epoch: int) -> IndexArray:
        """Return shuffled image indices as (step, crop), sampled in proportion to image area."""
        if (cached := self._last_order)[0] != epoch:
            rng = np.random.default_rng([self.config.seed, epoch, 0, 1])
            batch_size = self.steps_per_epoch * self.config.batch
            order = self._sample_examples((rng.permutation(batch_size) + rng.random()) / batch_size)
            self._last_order = cached = epoch, order.reshape(self.steps_per_epoch, -1)
        return cached[1]

    def _sample_examples(self, quantiles: FloatArray) -> IndexArray:
        return np.searchsorted(self._cumulative_weights[:-1], quantiles, "right")

    def estimate_max_object_count(self) -> int:
        """Return the maximum number of objects in a crop, over about 100 sampled crops."""
        steps = range(math.ceil(100 / self.config.batch))
        crop_indices = (self.sample_batch(step).targets[:, 0].astype(int) for step in steps)
        return max(int(np.bincount(indices, minlength=1).max()) for indices in crop_indices)

    def _rasterize_masks(self, shapes: GeometryArray) -> Float32Array:
        """Return masks of shape (object, row, column)."""
        bounds = Window(0, 0, self.image_size // _MASK_STRIDE, self.image_size // _MASK_STRIDE)
        masks = np.zeros((len(shapes), bounds.height, bounds.width), np.float32)
        for mask, shape in zip(masks, shapes, strict=True):
            cells = get_covering_window(
                shapely.transform(shape, lambda points: points / _MASK_STRIDE), bounds
            )
            pixels = rasterize(
                [shape], [1], Window(*(edge * _MASK_STRIDE for edge in cells)), np.float32
            )
            size = cells.width, cells.height
            mask[cells.get_slices(bounds)] = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        return masks

    def _sample_cells(self, rng: np.random.Generator) -> list[Window]:
        image_size = self.image_size
        if rng.random() >= self.config.mosaic:
            return [Window(0, 0, image_size, image_size)]
        x, y = rng.integers(image_size // 4, image_size - image_size // 4, 2).tolist()
        return [
            Window(a, b, c, d)
            for a, c in ((0, x), (x, image_size))
            for b, d in ((0, y), (y, image_size))
        ]

    def _fill_cell(
        self, canvas: NDArray[Any], cell: Window, example: TrainImage, rng: np.random.Generator
    ) -> tuple[Window, training_transforms.ColorTransform, FloatArray, GeometryArray]:
        """Copy a random part of `example` into `cell`.

        Returns the filled region, its color transform, rows of class and box, and any polygons.
        """
        log_zoom_range = np.log([self.config.zoom_min, self.config.zoom_max])
        stretch = min(_MAX_STRETCH, np.ptp(log_zoom_range))
        zoom = np.exp(rng.uniform(*log_zoom_range) + rng.uniform(-stretch, stretch, 2))
        cell_size = np.array([cell.width, cell.height])
        source_size = np.array(example.bounds[2:])
        crop_size = np.clip((cell_size / zoom).round(), 1, source_size).astype(int)
        output_size = np.where(
            crop_size < source_size, cell_size, np.clip((crop_size * zoom).round(), 1, cell_size)
        ).astype(int)
        # Sample beyond the bounds and clip, so that borders are sampled as often as the center.
        crop_origin = rng.uniform(-crop_size / 4, source_size - crop_size * 3 / 4)
        if (focus := self.config.focus) is None:
            focus = _OBJECT_CROP_PROBABILITY * (source_size.prod() > 9 * self.image_size**2)
        if len(example.boxes) and focus and rng.random() < focus:
            crop_origin = rng.choice(get_box_centers(example.boxes)) - rng.uniform(0, crop_size)
        crop_origin = np.clip(crop_origin, 0, source_size - crop_size).astype(int)
        rgb = example.read(
            Window(*crop_origin.tolist(), *(crop_origin + crop_size).tolist()), self.dtype
        )
        interpolation = cv2.INTER_AREA if zoom.max() < 1 else cv2.INTER_LINEAR
        rgb = cv2.resize(rgb, output_size.tolist(), interpolation=interpolation)
        hue = (
            training_transforms.sample_hue_matrix(self.config.hue, rng)
            if self.config.hue
            else np.eye(3)
        )
        output_origin = cell[:2] + rng.integers(0, cell_size - output_size + 1)
        region = Window(*output_origin.tolist(), *(output_origin + output_size).tolist())
        if self.is_normalized:
            transform = training_transforms.sample_normalized_transform(self.config.color, rng)
        else:
            rgb = training_transforms.blur_randomly(rgb, self.config.color, rng)
            transform = training_transforms.sample_photo_transform(rgb, self.config.color, rng)
        if self.config.palette:
            rgb = apply_random_palette(rgb, transform, self.config.palette, rng)
            transform = training_transforms.ColorTransform(np.eye(3), np.zeros(3))
        transform = transform._replace(matrix=transform.matrix @ hue)
        canvas[region.y0 : region.y1, region.x0 : region.x1] = rgb

        boxes = (example.boxes - np.tile(crop_origin, 2)) * np.tile(
            output_size / crop_size, 2
        ) + np.tile(output_origin, 2)
        clipped_boxes, shapes = clip_boxes(boxes, region), np.empty(0, object)
        visible_areas, full_areas = compute_box_areas(clipped_boxes), compute_box_areas(boxes)
        if self.task != "detect":
            is_visible = visible_areas > 0
            shapes = np.full(len(is_visible), None)
            shapes[is_visible] = shapely.transform(
                example.shapes[is_visible],
                lambda points: (points - crop_origin) * output_size / crop_size + output_origin,
            )
            full_shapes, shapes = shapes, clip_polygons(shapes, region)
            # A large polygon, such as a field, is kept even if a small fraction of it is visible.
            visible_areas = shapely.area(shapes)
            full_areas = np.minimum(shapely.area(full_shapes), _LARGE_AREA_PX)
            clipped_boxes = shapely.bounds(shapes).reshape(-1, 4)
        keep_mask = (visible_areas > self.config.min_visible * full_areas) & (
            get_box_sizes(clipped_boxes).min(axis=1) >= _MIN_BOX_SIZE_PX
        )
        labels = np.column_stack([example.class_ids, clipped_boxes])[keep_mask]
        if self.task == "obb":
            corners = oriented_boxes.fit_corners(full_shapes[keep_mask])
            corners = oriented_boxes.clip_corners(corners, region)
            shapes[keep_mask] = oriented_boxes.to_quadrilaterals(corners)
        return region, transform, labels, shapes[keep_mask[: len(shapes)]]
