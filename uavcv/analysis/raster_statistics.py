"""Statistics and heights of a raster under shapes, which are in its pixel coordinates."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import shapely

from uavcv.analysis.coverage_runs import Runs, compute_runs, enumerate_repeats, group_indices
from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.errors import UavcvError
from uavcv.core.jobs import count_usable_cores, map_ordered
from uavcv.core.polygons import GeometryArray
from uavcv.imagery.image import Image
from uavcv.imagery.physical import BandReader
from uavcv.imagery.windows import Window

STATISTICS = ("mean", "min", "max", "std")
# A surface model may lie this far below its terrain model, from noise in both.
_MAX_DEPTH_M = 1
_BLOCK_PX, _BATCH_PERIMETER_PX, _MIN_PERIMETER_PX = 1024, 100_000, 40
_MAX_THREAD_COUNT = 8
# The ground is sampled on these rings around an object, in its radii.
_RING_RADII, _RING_POINT_COUNT = np.array([1.25, 1.6, 2.2, 3.0]), 16
_MIN_RADIUS_M, _POINT_RADIUS_M = 0.5, 2.0
# The height above the fitted ground at which a sample's weight falls, in successive fits.
_GROUND_TOLERANCES_M = (2, 2, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.15, 0.15)


def compute_statistics(reader: BandReader, shapes: GeometryArray) -> FloatArray:
    """Return (N, 4) `STATISTICS`, weighted by the covered fraction of each pixel; NaN if none."""
    function = partial(_compute_batch_statistics, reader)
    return _map_batches(function, shapes, reader.image, len(STATISTICS))


def _compute_batch_statistics(reader: BandReader, shapes: GeometryArray) -> FloatArray:
    sums, (minima, maxima) = np.zeros((3, len(shapes))), np.full((2, len(shapes)), np.nan)
    for window, runs, starts in _iter_blocks(shapes, reader.image):
        # `reduceat` also reduces the intervals between runs, and needs one more element.
        values = np.append(reader.read(window)[0], 0)
        edges = np.column_stack([starts, starts + runs.lengths]).ravel()
        counts = runs.lengths
        if (is_nodata := np.isnan(values)).any():
            counts = counts - np.add.reduceat(is_nodata, edges, dtype=np.int32)[::2]
        for extrema, function in ((minima, np.fmin), (maxima, np.fmax)):
            function.at(extrema, runs.shape_indices, function.reduceat(values, edges)[::2])
        values[is_nodata] = 0
        totals = (np.add.reduceat(terms, edges)[::2] for terms in (values, values**2))
        for total, run_totals in zip(sums, (counts, *totals), strict=True):
            np.add.at(total, runs.shape_indices, run_totals * runs.fractions)
    with np.errstate(invalid="ignore"):
        means, mean_squares = sums[1:] / sums[0]
    stds = np.minimum(np.sqrt((mean_squares - means**2).clip(0)), (maxima - minima) / 2)
    return np.column_stack([means.clip(minima, maxima), minima, maxima, stds])


def compute_heights(dsm: BandReader, dtm: BandReader | None, shapes: GeometryArray) -> FloatArray:
    """Return each shape's greatest height above `dtm`, or else above the ground around it."""
    function = partial(_compute_batch_heights, dsm, dtm)
    heights, pixel_counts, below_counts = _map_batches(function, shapes, dsm.image, 3).T
    if dtm and np.nansum(below_counts) > np.nansum(pixel_counts) / 2:
        raise UavcvError(
            f"{dsm.image.path}: lies over {_MAX_DEPTH_M} m below {dtm.image.path} under most of the"
            " objects; check that --dsm and --dtm are not swapped, and share a vertical datum"
        )
    return heights.clip(0)


def _compute_batch_heights(
    dsm: BandReader, dtm: BandReader | None, shapes: GeometryArray
) -> FloatArray:
    """Return (N, 3) heights and, with `dtm`, the counts of all pixels and of those far below it."""
    heights, counts = np.full(len(shapes), np.nan), np.zeros((2, len(shapes)))
    planes = np.empty(0) if dtm else _fit_ground_planes(dsm, shapes)
    for window, runs, starts in _iter_blocks(shapes, dsm.image):
        values = dsm.read(window)[0]
        run_indices, steps = enumerate_repeats(runs.lengths)
        if dtm:
            values -= _resample_window(dtm, dsm.image, window)
        values = values.ravel()[starts[run_indices] + steps]
        if dtm:
            for total, is_counted in zip(
                counts, (np.isfinite(values), values < -_MAX_DEPTH_M), strict=True
            ):
                total += np.bincount(runs.shape_indices[run_indices], is_counted, len(shapes))
        else:
            x_slopes, y_slopes, intercepts = planes.T.take(runs.shape_indices, axis=1)
            ground = x_slopes * (runs.x + 0.5) + y_slopes * (runs.y + 0.5) + intercepts
            values -= ground.repeat(runs.lengths) + x_slopes.repeat(runs.lengths) * steps
        maxima = np.fmax.reduceat(values, runs.lengths.cumsum() - runs.lengths)
        np.fmax.at(heights, runs.shape_indices, maxima)
    return np.column_stack([heights, *counts])


def _map_batches(
    function: Callable[[GeometryArray], FloatArray],
    shapes: GeometryArray,
    image: Image,
    column_count: int,
) -> FloatArray:
    """Apply `function` to batches of nearby shapes, on threads. Shapes outside `image` get NaN."""
    values, batches = np.full((len(shapes), column_count), np.nan), _split_batches(shapes, image)
    thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
    for rows, result in map_ordered(lambda r: (r, function(shapes[r])), batches, thread_count):
        values[rows] = result
    return values


def _get_block_size(image: Image) -> tuple[int, int]:
    if image.is_striped:
        return image.width, max(1, _BLOCK_PX**2 // image.width)
    return _BLOCK_PX, _BLOCK_PX


def _split_batches(shapes: GeometryArray, image: Image) -> Iterator[IndexArray]:
    """Yield the indices of nearby shapes on the raster, so that a block is rarely read twice."""
    x0, y0, x1, y1 = shapely.bounds(shapes).T
    rows = np.flatnonzero((x1 > 0) & (y1 > 0) & (x0 < image.width) & (y0 < image.height))
    rows = rows[np.lexsort([x0[rows], y0[rows] // _get_block_size(image)[1]])]
    perimeters = shapely.length(shapes[rows]).clip(_MIN_PERIMETER_PX)
    starts = np.unique(perimeters.cumsum() // _BATCH_PERIMETER_PX, return_index=True)[1]
    return (rows[start:stop] for start, stop in pairwise([*starts, len(rows)]))


def _iter_blocks(shapes: GeometryArray, image: Image) -> Iterator[tuple[Window, Runs, IndexArray]]:
    return compute_runs(shapes, image.bounds).iter_blocks(_get_block_size(image))


def _resample_window(source: BandReader, target: Image, window: Window) -> FloatArray:
    """Interpolate `source` bilinearly at the pixels of `target`'s `window`."""
    from rasterio import Affine, warp

    assert source.image.georef and target.georef
    georefs = source.image.georef, target.georef
    corners = np.array(window, float)[[[0, 1], [0, 3], [2, 3], [2, 1]]]
    corners = np.nan_to_num(georefs[0].to_pixels(georefs[1].to_lonlat(corners))).clip(-1e9, 1e9)
    edges = np.concatenate([corners.min(axis=0), corners.max(axis=0)]).astype(int).tolist()
    source_window = Window(*edges).pad(4).clip_to(source.image.bounds)
    values = np.full((window.height, window.width), np.nan)
    if min(source_window.width, source_window.height) > 0:
        warp.reproject(
            source.read(source_window)[0],
            values,
            src_transform=georefs[0].transform @ Affine.translation(*source_window[:2]),
            src_crs=georefs[0].crs,
            src_nodata=np.nan,
            dst_transform=georefs[1].transform @ Affine.translation(*window[:2]),
            dst_crs=georefs[1].crs,
            resampling=warp.Resampling.bilinear,
            XSCALE=1,  # Otherwise, GDAL widens the kernel by the shape of each window.
            YSCALE=1,
        )
    return values


def _sample_points(reader: BandReader, points: IndexArray) -> FloatArray:
    """Return the values at (N, 2) pixel indices; NaN outside the raster."""
    values, (x, y), image = np.full(len(points), np.nan), points.T.copy(), reader.image
    rows = np.flatnonzero((x >= 0) & (y >= 0) & (x < image.width) & (y < image.height))
    width, height = _get_block_size(image)
    for group in group_indices(y[rows] // height * image.width + x[rows] // width):
        block_x, block_y = x[rows[group]], y[rows[group]]
        window = Window(
            *map(int, (block_x.min(), block_y.min(), block_x.max() + 1, block_y.max() + 1))
        )
        values[rows[group]] = reader.read(window)[0][block_y - window.y0, block_x - window.x0]
    return values


def _fit_ground_planes(dsm: BandReader, shapes: GeometryArray) -> FloatArray:
    """Return (N, 3) x slopes, y slopes and intercepts of the ground around each shape.

    The plane is fitted to the lowest sample in each direction, with falling weights for those above
    it, so it follows a slope and ignores neighboring crowns.
    """
    bounds, gsd_m = shapely.bounds(shapes), np.array(dsm.image.gsd_m)
    centers, radii = (bounds[:, :2] + bounds[:, 2:]) / 2, (bounds[:, 2:] - bounds[:, :2]) / 2
    min_radii_m = np.where(radii.max(axis=1, keepdims=True) < 0.01, _POINT_RADIUS_M, _MIN_RADIUS_M)
    radii = np.maximum(radii, min_radii_m / gsd_m) + 1
    angles = np.linspace(0, 2 * np.pi, _RING_POINT_COUNT, endpoint=False)
    rings = np.column_stack([np.cos(angles), np.sin(angles)])[:, None] * _RING_RADII[:, None]
    points = np.floor(centers[:, None, None] + radii[:, None, None] * rings).astype(np.intp)
    samples = _sample_points(dsm, points.reshape(-1, 2)).reshape(points.shape[:3])
    lowest = np.nan_to_num(samples, nan=np.inf).argmin(axis=2)[..., None]
    elevations = np.take_along_axis(samples, lowest, axis=2)[..., 0]
    points = np.take_along_axis(points, lowest[..., None], axis=2)[:, :, 0] + 0.5
    offsets = (points - centers[:, None]) / radii[:, None]
    design = np.dstack([offsets, np.ones(elevations.shape)])
    base = np.fmin.reduce(elevations, axis=1)
    is_valid, elevations = ~np.isnan(elevations), np.nan_to_num(elevations - base[:, None])
    planes = np.zeros((len(shapes), 3, 1))
    for tolerance_m in _GROUND_TOLERANCES_M:
        residuals = (elevations - (design @ planes)[..., 0]).clip(0) / tolerance_m
        weighted = design.mT * (is_valid / (1 + residuals**2) ** 2)[:, None]
        ridge = np.diag([0.02, 0.02, 1e-9])  # Prefers level ground where little of it is visible.
        planes = np.linalg.solve(weighted @ design + ridge, weighted @ elevations[..., None])
    slopes = planes[:, :2, 0] / radii
    return np.column_stack([slopes, base + planes[:, 2, 0] - (slopes * centers).sum(axis=1)])
