import numpy as np
import pytest

from uavcv.core.boxes import clip_boxes
from uavcv.segment.windows import estimate_object_sizes, plan_windows


@pytest.mark.parametrize("seed", range(20))
def test_every_prompt_is_inside_exactly_one_window(seed):
    rng = np.random.default_rng(seed)
    size, count = rng.integers(20, 9000, 2), rng.integers(1, 300)
    starts = rng.uniform(0, size, (count, 2))
    extents = rng.lognormal(3.5, 1.5, (count, 2)) * (rng.random((count, 1)) < 0.7)
    boxes = clip_boxes(np.hstack([starts, starts + extents]), (0, 0, *size))
    side_px = 64 if seed % 3 == 0 else None
    windows = list(plan_windows(boxes, estimate_object_sizes(boxes), tuple(size), side_px))
    assert sorted(np.concatenate([window.rows for window in windows])) == list(range(count))
    for side_px, center, rows in windows:
        assert np.abs(boxes[rows] - np.tile(center, 2)).max() <= side_px / 2 + 1e-6
