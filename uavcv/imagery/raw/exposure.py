"""Auto-exposure as in LibRaw: the gain at which a given fraction of pixels clip.

The fraction refers to full resolution, where specular highlights and noise determine it. For speed,
only small patches are demosaiced: the brightest ones, or a uniform sample if the fraction is large.
"""

from collections.abc import Callable

import cv2
import numpy as np

from uavcv.core.boxes import Array, FloatArray
from uavcv.imagery.raw.demosaic import HALO
from uavcv.imagery.raw.sensor import Mosaic
from uavcv.imagery.windows import Window

_PATCH_PX, _PATCH_COUNT, _MIN_SAMPLE_RANK = 16, 900, 100


def find_ranked_value(linear: Array, rank: float) -> float:
    """Return the highest value that more than `rank` pixels reach in any one channel."""
    channels = linear.reshape(-1, 3).T
    index = max(0, channels.shape[1] - 1 - int(rank))
    return max(float(np.partition(channel, index)[index]) for channel in channels)


def estimate_peak(
    mosaic: Mosaic,
    matrix: Array,
    shading: Callable[[FloatArray, FloatArray], Array],
    clip_fraction: float,
) -> float:
    values = mosaic.values
    rows, columns = ((side - 2 * HALO) // _PATCH_PX for side in values.shape)
    if rows * columns <= _PATCH_COUNT:
        xs, ys = (np.arange(side, dtype=np.float64) + 0.5 for side in values.shape[::-1])
        linear = mosaic.read_demosaiced(Window(0, 0, len(xs), len(ys))) * shading(xs, ys)
        return find_ranked_value(linear @ matrix.T, clip_fraction * values.size)
    gains = shading(*(HALO + (np.arange(count) + 0.5) * _PATCH_PX for count in (columns, rows)))
    gains = np.broadcast_to(gains, (rows, columns, 3)).reshape(-1, 3)
    rank = clip_fraction * _PATCH_COUNT * _PATCH_PX**2
    if rank >= _MIN_SAMPLE_RANK:
        patch_indices = np.random.default_rng(0).choice(rows * columns, _PATCH_COUNT, replace=False)
    else:
        maxima = _compute_patch_maxima(mosaic, rows, columns) * gains
        scores = np.maximum(maxima, maxima @ matrix.T).max(axis=1)
        patch_indices = np.argpartition(-scores, _PATCH_COUNT)[:_PATCH_COUNT]
        rank = clip_fraction * values.size
    side = _PATCH_PX + 2 * HALO
    patches = np.lib.stride_tricks.sliding_window_view(values, (side, side))[
        ::_PATCH_PX, ::_PATCH_PX
    ]
    stacked = patches[np.divmod(patch_indices, columns)].transpose(1, 0, 2).reshape(side, -1)
    rgb = mosaic.interpolate_rgb(np.pad(stacked, ((0, 0), (0, 2 * HALO)))).reshape(
        _PATCH_PX, -1, side, 3
    )[:, :, :_PATCH_PX]
    return find_ranked_value(
        (rgb * gains[patch_indices, None].astype(np.float32)).reshape(-1, 3)
        @ matrix.T.astype(np.float32),
        rank,
    )


def _compute_patch_maxima(mosaic: Mosaic, rows: int, columns: int) -> Array:
    """Return the (rows * columns, 3) maximum of each color in each patch."""
    inner = mosaic.values[HALO : HALO + rows * _PATCH_PX, HALO : HALO + columns * _PATCH_PX]
    row_maxima = inner.reshape(rows, _PATCH_PX // 2, 2, -1).max(axis=1).reshape(rows * 2, -1, 2)
    # Dilating and taking every eighth value is faster than a reduction over so short an axis.
    kernel = np.ones((1, _PATCH_PX // 2), np.uint8)
    half = _PATCH_PX // 2
    sites = cv2.dilate(row_maxima, kernel, anchor=(0, 0))[:, ::half].reshape(rows, 2, columns, 2)
    scaled = (
        np.minimum(sites.transpose(0, 2, 1, 3), mosaic.clip_level) - mosaic.black_level
    ) * mosaic.gain
    return np.stack(
        [scaled[..., mosaic.pattern == c].max(axis=2) for c in range(3)], axis=2
    ).reshape(-1, 3)
