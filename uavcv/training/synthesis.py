"""Synthetic variants of a few training images, by rotation and copy-paste of their objects."""

from dataclasses import replace

import cv2
import numpy as np
import shapely

from uavcv.core.boxes import Array, FloatArray, get_box_centers, get_box_sizes
from uavcv.core.polygons import GeometryArray, clip_polygons
from uavcv.imagery.image import Pixels
from uavcv.imagery.polygonize import get_covering_window, rasterize
from uavcv.imagery.windows import Window
from uavcv.models.inputs import UINT8_FILL_VALUE
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainImage

_VARIANT_COUNT = 120
_SIDE_PER_CROP = 1.7
_OBJECT_CENTER_PROBABILITY = 0.5
_FEATHER_PX, _MAX_LOG_ZOOM = 1, 0.3


def synthesize_images(
    examples: list[TrainImage], crop_px: int, config: TrainConfig
) -> list[TrainImage]:
    """Return variants by `config.rotate` and `config.paste`, if all images are plain 8-bit."""
    if not (config.rotate or config.paste) or not all(item.fits_uint8 for item in examples):
        return []
    rng = np.random.default_rng(config.seed)
    examples = [replace(example, shapes=_replace_boxes(example)) for example in examples]
    sources = [(example, row) for example in examples for row in range(len(example.boxes))]
    variants = []
    for index in rng.permutation(max(_VARIANT_COUNT, len(examples)))[:_VARIANT_COUNT]:
        example = examples[index % len(examples)]
        variant = _sample_window(example, round(_SIDE_PER_CROP * crop_px), config, rng)
        crop_count = variant.bounds.width * variant.bounds.height / crop_px**2
        for _ in range(rng.poisson(config.paste * crop_count) if sources else 0):
            source, row = sources[rng.integers(len(sources))]
            variant = _paste_object(variant, source, row, config.rotate, rng)
        variants.append(replace(variant, boxes=shapely.bounds(variant.shapes).reshape(-1, 4)))
    return variants


def _replace_boxes(example: TrainImage) -> GeometryArray:
    """Replace each box by its inscribed ellipse, whose bounds do not grow when it is rotated."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)]) / 2
    sizes = get_box_sizes(example.boxes)
    ellipses = shapely.polygons(get_box_centers(example.boxes)[:, None] + sizes[:, None] * circle)
    return np.where(shapely.area(example.shapes) > 0.99 * sizes.prod(1), ellipses, example.shapes)


def _sample_window(
    example: TrainImage, side_px: int, config: TrainConfig, rng: np.random.Generator
) -> TrainImage:
    image_size = np.array(example.bounds[2:])
    size, center = np.minimum(side_px, image_size), rng.uniform(0, image_size)
    if len(example.boxes) and rng.random() < _OBJECT_CENTER_PROBABILITY:
        center = rng.choice(get_box_centers(example.boxes))
    center = np.clip(center, size / 2, image_size - size / 2)
    rgb, shapes = _warp_image(example, center, size, _sample_angle(config.rotate, rng), 1)
    clipped = clip_polygons(shapes, bounds := Window(0, 0, *size.tolist()))
    is_visible = shapely.area(clipped) > config.min_visible * shapely.area(shapes)
    return replace(
        example,
        bounds=bounds,
        pixels=Pixels(rgb),
        shapes=clipped[is_visible],
        class_ids=example.class_ids[is_visible],
        ignored_boxes=np.empty((0, 4)),
    )


def _paste_object(
    target: TrainImage, source: TrainImage, row: int, rotate: float, rng: np.random.Generator
) -> TrainImage:
    """Blend one object into `target` at a random position, unless it would touch another."""
    box, zoom = source.boxes[[row]], np.exp(rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM))
    side = int(zoom * np.hypot(*get_box_sizes(box)[0])) + 8 * _FEATHER_PX
    if side >= min(target.bounds[2:]):
        return target
    source, angle = replace(source, shapes=source.shapes[[row]]), _sample_angle(rotate, rng)
    patch, (shape,) = _warp_image(source, get_box_centers(box)[0], np.full(2, side), angle, zoom)
    x, y = rng.integers(0, np.subtract(target.bounds[2:], side)).tolist()
    shape = shapely.transform(shape, lambda points: np.add(points, (x, y)))
    if shape.is_empty or shapely.intersects(target.shapes, shape).any():
        return target
    window, rgb = Window(x, y, x + side, y + side), target.read(target.bounds, np.uint8).copy()
    mask = rasterize([shape.buffer(_FEATHER_PX)], [1], window, np.float32)
    alpha, background = cv2.GaussianBlur(mask, (0, 0), _FEATHER_PX), rgb[y : y + side, x : x + side]
    background[:] = cv2.blendLinear(patch, background, alpha, 1 - alpha)
    class_ids = np.append(target.class_ids, source.class_ids[row])
    shapes = np.append(target.shapes, shape)
    return replace(target, pixels=Pixels(rgb), shapes=shapes, class_ids=class_ids)


def _sample_angle(probability: float, rng: np.random.Generator) -> float:
    return rng.uniform(0, 360) if rng.random() < probability else 0


def _warp_image(
    example: TrainImage, center: FloatArray, size: Array, angle: float, zoom: float
) -> tuple[Array, GeometryArray]:
    """Return `size` pixels around `center`, rotated by `angle` degrees, and the moved shapes."""
    reach = shapely.Point(center).buffer(np.hypot(*size) / 2 / zoom + 2)
    window = get_covering_window(reach, example.bounds)
    linear = cv2.getRotationMatrix2D((0, 0), angle, zoom)[:, :2]
    offset = np.round(size / 2 - linear @ center)
    # OpenCV's coordinates are those of pixel centers.
    matrix = np.column_stack([linear, offset + linear @ np.add(window[:2], 0.5) - 0.5])
    rgb = cv2.warpAffine(
        example.read(window, np.uint8),
        matrix,
        size.tolist(),
        flags=cv2.INTER_CUBIC,
        borderValue=(UINT8_FILL_VALUE,) * 3,
    )
    return rgb, shapely.transform(example.shapes, lambda points: points @ linear.T + offset)
