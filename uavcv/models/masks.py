"""Decoding of mask prototypes to polygons, without allocating full-size masks."""

from itertools import pairwise

import numpy as np
import shapely
from contourpy import contour_generator
from numpy.typing import NDArray

from uavcv.core.boxes import FloatArray
from uavcv.core.polygons import (
    Geometry,
    GeometryArray,
    extract_polygons,
    from_parts,
    repair_polygons,
)

# The tolerance of polygon simplification.
_TOLERANCE_PX = 0.25


def decode_polygons(
    weights: NDArray[np.float32], prototypes: NDArray[np.float32], boxes: FloatArray, stride: float
) -> GeometryArray:
    """Return the region of each box in which its weighted sum of `prototypes` is positive.

    The zero contour is interpolated between cells, which matches bilinear upsampling.
    """
    spans = np.hstack([np.floor(boxes[:, :2] / stride - 0.5), np.ceil(boxes[:, 2:] / stride + 0.5)])
    max_indices = np.array(prototypes.shape[1::-1]) - 1
    shapes = np.full(len(boxes), None)
    for row, (x0, y0, x1, y1) in enumerate(spans.astype(int).tolist()):
        # Replicate the edge values beyond the centers of the outermost cells.
        x, y = np.arange(x0, x1), np.arange(y0, y1)
        left, top = max(x0, 0), max(y0, 0)
        logits = prototypes[top:y1, left:x1] @ weights[row]
        logits = logits[y.clip(0, max_indices[1]) - top][:, x.clip(0, max_indices[0]) - left]
        shapes[row] = polygonize_positive((x + 0.5) * stride, (y + 0.5) * stride, logits)
    shapes = repair_polygons(shapely.simplify(shapes, _TOLERANCE_PX))
    clipped_shapes = shapely.intersection(shapes, shapely.box(*boxes.T))
    return np.fromiter(map(extract_polygons, clipped_shapes), object, len(clipped_shapes))


def polygonize_positive(x: FloatArray, y: FloatArray, values: NDArray[np.float32]) -> Geometry:
    """Return the region in which `values`, sampled on the grid of `x` and `y`, are positive."""
    parts = []
    generator = contour_generator(x, y, values, fill_type="OuterOffset")
    for points, offsets in zip(*generator.filled(0, np.inf), strict=True):
        shell, *holes = (points[start:stop] for start, stop in pairwise(offsets))
        parts.append(shapely.Polygon(shell, holes))
    return from_parts(parts)
