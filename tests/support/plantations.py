"""Synthetic plantations with known missing plants. Positions are complex numbers in meters."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from tests.support.flights import to_geojson_geometry, to_lonlat
from tests.support.scenes import make_metadata_record, make_record, to_json_lines

# The spacing in the row, the spacing of the rows, and each row's shift; None for a random one.
PATTERNS = {
    "square": (5, 5, 0),
    "triangular": (9, 9 * 3**0.5 / 2, 0.5),
    "rectangular": (4, 6, 0),
    "rows": (1.5, 4, None),
}


def make_plantation(pattern, seed, size=30, missing=0.08, jitter=0.05, road=None, outline=None):
    """Return the plants and the missing plants of a field of `size` rows, at a random rotation.

    Args:
        jitter: The standard deviation of each coordinate, in spacings.
        road: The angle to the rows in degrees and the width in row spacings of an unplanted strip.
        outline: "disk", "corner" for an L-shaped field, or "ragged" for rows of unequal length.
    """
    rng, (spacing, row_spacing, shift) = np.random.default_rng(seed), PATTERNS[pattern]
    rows, columns = np.mgrid[:size, : round(size * row_spacing / spacing)]
    shifts = rng.random((size, 1)) if shift is None else rows * shift % 1
    sites = (columns + shifts) * spacing + 1j * rows * row_spacing
    sites -= sites.mean() + 0.2 * spacing * (1 + 1j)
    is_planted = {
        None: np.ones(sites.shape, bool),
        "disk": abs(sites) < size * row_spacing / 2,
        "corner": (sites.real < 0) | (sites.imag < 0),
        "ragged": columns >= rng.integers(0, 4, (size, 1)),
    }[outline]
    if road:
        is_planted &= (
            abs((sites / np.exp(1j * np.radians(road[0]))).imag) > road[1] * row_spacing / 2
        )
    sites = sites[is_planted] * np.exp(2j * np.pi * rng.random())
    is_missing = rng.random(len(sites)) < missing
    noise = rng.normal(0, jitter * spacing, (len(sites), 2)) @ [1, 1j]
    return (sites + noise)[~is_missing], sites[is_missing]


def compute_f1(predicted, expected, radius):
    if not len(predicted):
        return 0
    distances, _ = KDTree(np.c_[predicted.real, predicted.imag]).query(
        np.c_[expected.real, expected.imag]
    )
    return 2 * (distances < radius).sum() / (len(predicted) + len(expected))


def make_survey(points, sizes=2, image="ortho.tif", footprint=None, **columns):
    """Return a stream of squares at `points`, in an image of 0.1 m pixels, with their `id`."""
    sizes = np.broadcast_to(sizes, len(points))
    x, y = points.real, points.imag
    bounds = np.column_stack([x - sizes / 2, y - sizes / 2, x + sizes / 2, y + sizes / 2])
    squares = shapely.transform(shapely.box(*bounds.T), lambda xy: to_lonlat(xy).round(8))
    boxes = (bounds[:, [0, 3, 2, 1]] * [10, -10, 10, -10] + 5000).round(2).tolist()
    columns = {"id": range(len(points))} | columns
    features = [
        make_record(
            image,
            box,
            geometry=square.__geo_interface__,
            **{key: np.array(values[n]).item() for key, values in columns.items()},
        )
        for n, (box, square) in enumerate(zip(boxes, squares, strict=True))
    ]
    metadata = {"footprint": to_geojson_geometry(footprint)} if footprint else {}
    return to_json_lines(*features, make_metadata_record(image, **metadata))
