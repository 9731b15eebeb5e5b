"""Bayer demosaicing.

Green is interpolated along the lower gradient (Hamilton and Adams 1997) and clamped between its two
neighbors, as in LibRaw's AHD, with equal quality. Red and blue use their differences from green.
"""

import cv2
import numpy as np

from uavcv.core.boxes import Array

HALO = 4
"""The border, in photosites, that is needed as context and removed from the result."""
Site = tuple[int, int]


def demosaic_bayer(planes: dict[Site, Array], pattern: Array) -> Array:
    """Return RGB from `planes`, the four Bayer planes keyed by row and column in `pattern`."""
    rows, columns = planes[0, 0].shape
    rgb = np.empty((2 * (rows - HALO), 2 * (columns - HALO), 3), np.float32)
    greens = {
        site: _shift_plane(planes, site, 0, 0)
        if pattern[site] == 1
        else _interpolate_green(planes, site)
        for site in planes
    }
    for (row, column), green in greens.items():
        rgb[row::2, column::2, 1] = green[1:-1, 1:-1]
    for color_site in (site for site in planes if pattern[site] != 1):
        differences = {color_site: _shift_plane(planes, color_site, 0, 0) - greens[color_site]}
        for site, green in greens.items():
            y_offsets, x_offsets = (
                (0,) if a == b else (-1, 1) for a, b in zip(site, color_site, strict=True)
            )
            first, *others = (
                _shift_plane(differences, site, y, x) for y in y_offsets for x in x_offsets
            )
            interpolated = cv2.scaleAdd(
                sum(others, first), 1 / (1 + len(others)), green[1:-1, 1:-1]
            )
            rgb[site[0] :: 2, site[1] :: 2, pattern[color_site]] = interpolated
    return rgb


def _shift_plane(planes: dict[Site, Array], site: Site, dy: int, dx: int) -> Array:
    """Return the values at offset (`dy`, `dx`) from each `site`, excluding the border."""
    y, row = divmod(site[0] + dy, 2)
    x, column = divmod(site[1] + dx, 2)
    plane = planes[row, column]
    return plane[1 + y : len(plane) - 1 + y, 1 + x : plane.shape[1] - 1 + x]


def _interpolate_green(planes: dict[Site, Array], site: Site) -> Array:
    doubled = 2 * _shift_plane(planes, site, 0, 0)
    estimates = []
    gradients = []
    for y, x in ((0, 1), (1, 0)):
        a, b = _shift_plane(planes, site, y, x), _shift_plane(planes, site, -y, -x)
        low, high = np.minimum(a, b), np.maximum(a, b)
        laplacian = doubled - _shift_plane(planes, site, 2 * y, 2 * x)
        laplacian -= _shift_plane(planes, site, -2 * y, -2 * x)
        estimate = cv2.addWeighted(a + b, 0.5, laplacian, 0.25, 0)
        estimates.append(np.minimum(np.maximum(estimate, low, out=estimate), high, out=estimate))
        high -= low
        gradients.append(np.add(high, np.abs(laplacian, out=laplacian), out=high))
    return cv2.copyTo(estimates[0], (gradients[0] < gradients[1]).view(np.uint8), estimates[1])
