"""The YOLO-C3 color voting method, checked against a naive reference implementation."""

import colorsys
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from PIL import Image

from tests.support.scenes import make_class_map, save_landcover_dataset, save_photo, save_raster

UNASSIGNED, CLASSES = -1, (1, 2, 3)


def assign_reference_colors(image, classes):
    counts, totals = defaultdict(Counter), Counter()
    for color, class_id in zip(
        map(tuple, image.reshape(-1, 3).tolist()), classes.flat, strict=True
    ):
        if colorsys.rgb_to_hls(*np.divide(color, 255))[1] >= 0.16:
            counts[color][int(class_id)] += 1
            totals[int(class_id)] += 1
    labels = {}
    for color, class_counts in counts.items():
        fractions = sorted(
            ((Fraction(n, totals[c]), c) for c, n in class_counts.items()), reverse=True
        )
        (best, winner), other_fractions = fractions[0], [fraction for fraction, _ in fractions[1:]]
        is_dominant = (
            max(other_fractions, default=0) <= best * 3 / 4
            and sum(other_fractions) <= best * 135 / 100
        )
        labels[color] = winner if is_dominant else UNASSIGNED
    return labels


def iter_tiles(labels, size):
    for y, x in product(*(range(0, length, size) for length in labels.shape)):
        yield y, x, labels[y : y + size, x : x + size]


def classify_reference(image, table):
    labels = np.array([[table.get(tuple(color), 0) for color in row] for row in image.tolist()])
    for size in (3, 9, 25):
        for _, _, tile in iter_tiles(labels, size):
            class_counts, unassigned_count = (
                {c: (tile == c).sum() for c in CLASSES},
                (tile == UNASSIGNED).sum(),
            )
            majority_ids = [c for c in CLASSES if class_counts[c] > tile.size / 2]
            assisted_ids = [
                c for c in CLASSES if class_counts[c] + unassigned_count > tile.size / 2
            ]
            if majority_ids or (len(assisted_ids) == 1 and class_counts[assisted_ids[0]]):
                tile[:] = (majority_ids or assisted_ids)[0]
    labels[labels == UNASSIGNED] = 0
    for (_, _, tile), class_id in product(iter_tiles(labels, 75), CLASSES):
        if (tile == class_id).sum() < tile.size / 3:
            tile[tile == class_id] = 0
    frozen = labels.copy()
    for (y, x, tile), radius in product(iter_tiles(labels, 25), (25, 50)):
        neighborhood = frozen[
            max(y - radius, 0) : y + 25 + radius, max(x - radius, 0) : x + 25 + radius
        ]
        for class_id in CLASSES:
            if not tile.any() and (neighborhood == class_id).sum() > neighborhood.size * 2 / 3:
                tile[:] = class_id
    return labels


def make_mottled_image(classes, seed):
    """Draw each class from its own range of 400 colors, overlapping those of its neighbors."""
    colors = np.random.default_rng(0).integers(0, [120, 256, 120], (400, 3), "uint8")
    rng = np.random.default_rng(seed)
    std = 20 * make_class_map(*classes.shape[::-1], seed, 31, 5)
    return colors[np.int64(rng.normal(50 + 100.0 * classes, std)) % 400]


@pytest.fixture
def color_labels(uavcv):
    classes = make_class_map(240, 200, class_count=4) % 4
    uavcv(
        f"lct build {save_landcover_dataset('d', [classes], [make_mottled_image(classes, 0)])}"
        " --preset paper -o t.lct"
    )
    return assign_reference_colors(make_mottled_image(classes, 0), classes)


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_classification_matches_reference(uavcv, color_labels, seed):
    size = 430 + seed, 310 + 7 * seed
    image = make_mottled_image(
        make_class_map(*size, seed, 150) * (make_class_map(*size, seed, 20, 9) > 1), seed + 1
    )
    image[make_class_map(*size, seed, 25, 12) == 1] = 0  # Shadows, for the closing to fill.
    save_photo("a.png", image)
    uavcv("classify a.png -m t.lct -o map.png")
    expected = classify_reference(image, color_labels)
    assert len(np.unique(expected)) > 2
    assert (np.array(Image.open("map.png")) == expected).all()
    uavcv("classify a.png -m t.lct --set closing=0 -o open.png")
    assert (np.array(Image.open("open.png")) != expected).any()


def test_color_sets_match_reference(uavcv, color_labels):
    report, sizes = uavcv("lct info t.lct --json").json, Counter(color_labels.values())
    assert [row["kept"] for row in report["classes"].values()] == [sizes[c] for c in CLASSES]
    assert report["unassigned"] == sizes[UNASSIGNED] > 0


def test_windowed_output_matches_reference(uavcv, color_labels):
    save_raster(
        "a.tif", image := make_mottled_image(make_class_map(2400, 130, 1, 110), 1), tiled=True
    )
    uavcv("classify a.tif -m t.lct -o map.tif")
    assert (np.array(Image.open("map.tif")) == classify_reference(image, color_labels)).all()
