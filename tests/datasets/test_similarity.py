"""Pixel matching, on synthetic views with known transforms."""

import cv2
import numpy as np
import pytest

from tests.support.scenes import make_terrain
from uavcv.datasets.similarity import ImageFeatures, find_candidate_pairs, is_same_scene


def find_matches(images):
    features = [ImageFeatures.from_gray(image) for image in images]
    pairs = find_candidate_pairs(features, np.arange(len(images)))
    return {(a, b) for a, b, flip in pairs if is_same_scene(features[a], features[b], flip)}


def test_only_views_of_one_scene_match():
    rng, images = np.random.default_rng(0), []
    for seed in range(20):
        scene = cv2.cvtColor(make_terrain(256, 256, seed), cv2.COLOR_RGB2GRAY)
        matrix = cv2.getRotationMatrix2D((128, 128), rng.uniform(0, 360), rng.uniform(0.8, 1.3))
        matrix[:, 2] += rng.uniform(-25, 25, 2) - 64
        view = cv2.warpAffine(scene, matrix, (128, 128))[:, :: rng.choice((-1, 1))]
        images += [scene[64:192, 64:192], (view * rng.uniform(0.5, 1)).astype(np.uint8)]
    assert find_matches(images) == {(index, index + 1) for index in range(0, 40, 2)}


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (14, 15), (128, 128)])
def test_images_without_keypoints_do_not_match(shape):
    assert find_matches([np.full(shape, 90, np.uint8)] * 2) == set()
