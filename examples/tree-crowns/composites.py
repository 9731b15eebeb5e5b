"""Synthetic hard negatives: built-up and open ground without trees, with real crowns pasted on.

Empty backgrounds alone would teach the model that there are no trees near roads or roofs.
"""

from pathlib import Path

import cv2
import numpy as np

from uavcv.core.boxes import FloatArray, compute_iou, get_box_sizes
from uavcv.imagery.image import Array

# The file numbers of UC Merced images that show no trees, or almost none, chosen from thumbnails.
BACKGROUND_NUMBERS = {
    "agricultural": [0, 2, 5, 7, 10, 12, 15, 16, 17, 19, 20, 25, 26, 27, 29, 32, 34, 36, 37, 39],
    "airplane": range(0, 38, 2),
    "baseballdiamond": [3, 8, 9, 11, 13, 15, 16, 17, 21, 23, 24, *range(31, 37)],
    "beach": range(0, 40, 4),
    "buildings": [1, 2, 4, 8, 15, 20, 21, *range(23, 31), 33, 35, 36, 38, 39],
    "harbor": range(0, 40, 4),
    "overpass": [4, 7, 8, 9, 15, 17, 21, 22, 23, 26, 27, 28, 29, 34, 35, 36, 38],
    "parkinglot": [1, *range(20, 30), 33, 36, 37, 38],
    "runway": range(0, 40, 4),
    "storagetanks": [1, 2, 4, *range(8, 14), *range(27, 40)],
    "tenniscourt": [10, 13, 23, 37, 38],
}
IMAGE_SIZE = 384
MIN_CROWN_PX = 40
MAX_PASTE_COUNT = 9


def read_backgrounds(data: Path) -> list[Array]:
    directory = data / "ucmerced-classes/train"
    return [
        cv2.imread(str(directory / name / f"{name}{number:02}.jpg"), cv2.IMREAD_COLOR_RGB)
        for name, numbers in BACKGROUND_NUMBERS.items()
        for number in numbers
    ]


def crop_crowns(rgb: Array, boxes: FloatArray) -> list[Array]:
    """Crop the crowns that are roughly round, clear of the image border and of black corners."""
    is_inside = (boxes[:, :2] > 2).all(1) & (boxes[:, 2:] < np.array(rgb.shape[1::-1]) - 2).all(1)
    is_round = get_box_sizes(boxes).min(1) >= np.maximum(
        MIN_CROWN_PX, 0.7 * get_box_sizes(boxes).max(1)
    )
    crops = [rgb[y0:y1, x0:x1] for x0, y0, x1, y1 in boxes[is_inside & is_round].astype(int)]
    return [crop.copy() for crop in crops if (crop.max(2) < 12).mean() < 0.02]


def draw_mask(width: int, height: int, random: np.random.Generator) -> Array:
    """Return the opacity of an ellipse with a lobed, soft edge that fills `width` x `height`."""
    radius = np.hypot(*np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))
    for cell_count, amplitude in ((6, 0.09), (20, 0.05)):
        noise = random.normal(0, amplitude, (cell_count, cell_count))
        radius += cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return ((1 - radius) * 10).clip(0, 1).astype(np.float32)


def draw_lattice(background: Array, random: np.random.Generator) -> Array:
    """Return `background` with a band of cross-braced steelwork, whose joints resemble palms."""
    canvas = cv2.resize(background, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    angle, cell_size = (
        random.uniform(0, np.pi),
        random.uniform(25, 90) * random.uniform(0.7, 1.4, 2),
    )
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    starts = np.mgrid[-12:12, -1 : random.integers(3)].reshape(2, -1).T
    braces = [
        [0, 0, 1, 1],
        [1, 0, 0, 1],
        [0, 0, 0, 1],
        [0, 0, 1, 0],
        [0, 1, 1, 1],
        [0.5, 0, 0.5, 1],
    ]
    segments = starts[:, None, None] + np.reshape(braces[: random.integers(4, 7)], (-1, 2, 2))
    lines = (segments.reshape(-1, 2, 2) * cell_size) @ axes + IMAGE_SIZE / 2
    thickness, color = (
        int(random.integers(1, 6)),
        random.uniform(120, 255) * random.uniform(0.8, 1, 3),
    )
    for offset, rgb in ((random.uniform(-4, 4, 2), color / 5), (0, color)):  # The shadow first.
        cv2.polylines(
            canvas, (lines + offset).astype(np.int32), False, rgb.tolist(), thickness, cv2.LINE_AA
        )
    return cv2.GaussianBlur(canvas, (0, 0), random.uniform(0.3, 1))


def render_composite(
    backgrounds: list[Array], crowns: list[Array], random: np.random.Generator
) -> tuple[Array, FloatArray]:
    """Return an RGB image and the boxes of the crowns that were pasted on it."""
    shape = IMAGE_SIZE, IMAGE_SIZE
    background = backgrounds[random.integers(len(backgrounds))]
    canvas = cv2.resize(background, shape, interpolation=cv2.INTER_CUBIC).astype(np.float32)
    # Shadows of one image share a direction, and are not part of the box.
    shadow_offset, shadow_opacity = random.uniform(-0.4, 0.4, 2), random.uniform(0.3, 0.75)
    occupied, boxes = np.empty((0, 4)), []
    for _ in range(random.integers(MAX_PASTE_COUNT + 1)):
        # Unlabelled patches of background keep the pasted edge from being a cue for a tree.
        is_tree = random.random() < 0.75
        if is_tree:
            patch = crowns[random.integers(len(crowns))]
        else:
            top, left = random.integers(0, 170, 2)
            patch = backgrounds[random.integers(len(backgrounds))][top:, left:][:70, :70]
        size = np.array(patch.shape[1::-1]) * random.uniform(0.5, 1.6)
        width, height = (size * min(1, 190 / size.max())).astype(int).tolist()
        x, y = random.integers(0, [IMAGE_SIZE - width, IMAGE_SIZE - height]).tolist()
        box = np.array([[x, y, x + width, y + height]], float)
        if compute_iou(box, occupied).max(initial=0) > 0.03:
            continue
        occupied = np.vstack([occupied, box])
        mask = draw_mask(width, height, random)
        shift = np.column_stack([np.eye(2), shadow_offset * width + (x, y)])
        canvas *= 1 - shadow_opacity * cv2.warpAffine(mask, shift, shape)[..., None]
        # Sunlit crowns are usually darker than pavement, unlike those of the hazy NEON plots.
        gain = random.uniform(0.5, 1) * random.uniform([0.8, 0.95, 0.7], [1, 1.1, 1])
        region = canvas[y : y + height, x : x + width]
        region += mask[..., None] * (cv2.resize(patch, (width, height)) * gain - region)
        boxes += [box[0]] if is_tree else []
    return canvas.clip(0, 255).astype(np.uint8), np.reshape(boxes, (-1, 4))
