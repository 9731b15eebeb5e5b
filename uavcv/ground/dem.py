"""Ray intersection with a digital elevation model (DEM)."""

import math
from pathlib import Path

import numpy as np
import pyproj

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError
from uavcv.ground.enu import EnuFrame
from uavcv.imagery.elevation import open_elevation_raster
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window

# Maximum side, in cells, of the DEM patch that is read for one photo.
_MAX_PATCH_SIZE = 1024
_MAX_STEPS = 2000


class Dem:
    """A raster of elevations, which are read in meters."""

    def __init__(self, path: Path) -> None:
        self.path, (self._image, self._unit_m) = path, open_elevation_raster(path)
        assert self._image.georef
        self.georef = georef = self._image.georef
        vertical = next(
            (crs for crs in pyproj.CRS(georef.crs).sub_crs_list if crs.is_vertical), None
        )
        self.vertical_crs = vertical.name if vertical else None
        """The name of the gravity-related height system that the raster declares."""
        elevations, _ = self.read(self._image.bounds)
        if np.isnan(elevations).all():
            raise UavcvError(f"{path}: contains no elevations")
        self.min_elevation = float(np.nanmin(elevations))
        self.max_elevation = float(np.nanmax(elevations))

    def read(self, window: Window) -> tuple[FloatArray, FloatArray]:
        """Return elevations (NaN for nodata), and the scale and offset from pixels to cells."""
        scale = min(1, _MAX_PATCH_SIZE / max(window.width, window.height))
        view = ScaledView(self._image, (scale, scale))
        edges = np.floor(window * view.scale).astype(int) + np.array([0, 0, 1, 1])
        pixels = view.read(cells := Window(*edges.tolist()).clip_to(view.bounds))
        values = self._image.bands.to_physical(pixels.rgb[..., 0], 0)
        values = (
            values if pixels.valid_mask is None else np.where(pixels.valid_mask, values, np.nan)
        )
        return values * self._unit_m, np.array([view.scale[:2], np.negative(cells[:2])])

    def read_patch(self, enu_frame: EnuFrame, points: FloatArray) -> DemPatch | None:
        """Read the patch that contains `points`, which are in meters in `enu_frame`."""
        pixels = self.georef.to_pixels(enu_frame.to_lonlat(points))
        if not np.isfinite(pixels).all():
            return None
        edges = np.concatenate([pixels.min(axis=0) - 2, pixels.max(axis=0) + 3]).clip(-1e9, 1e9)
        window = Window(*edges.astype(int).tolist()).clip_to(self._image.bounds)
        if min(window.width, window.height) < 1:
            return None
        elevations, (scale, shift) = self.read(window)
        if np.isnan(elevations).all():
            return None
        # Any map projection is approximately affine over one photo's footprint.
        steps = np.array([[0.0, 0], [50, 0], [-50, 0], [0, 50], [0, -50]])
        cells = self.georef.to_pixels(enu_frame.to_lonlat(steps)) * scale + shift - 0.5
        return DemPatch(elevations, (cells[1::2] - cells[2::2]) / 100, cells[0])

    def get_elevation(self, longitude: float, latitude: float) -> float | None:
        patch = self.read_patch(EnuFrame(longitude, latitude), origin := np.zeros((1, 2)))
        return (
            None if not patch or math.isnan(value := float(patch.interpolate(origin)[0])) else value
        )


class DemPatch:
    def __init__(self, elevations: FloatArray, to_cells: FloatArray, origin: FloatArray) -> None:
        self._elevations = np.pad(elevations, 1, "edge")
        self._to_cells = to_cells
        self._origin = origin
        self.min_elevation = float(np.nanmin(elevations))
        self.max_elevation = float(np.nanmax(elevations))

    def interpolate(self, points: FloatArray) -> FloatArray:
        """Interpolate bilinearly between cell centers. Return NaN outside the raster."""
        grid = self._elevations
        cells = points @ self._to_cells + self._origin + 1
        last = np.array(grid.shape[::-1]) - 1.5
        clipped = cells.clip(0.5, last)
        (x, y), (right, down) = clipped.astype(int).T, (clipped % 1).T
        top = grid[y, x] * (1 - right) + grid[y, x + 1] * right
        bottom = grid[y + 1, x] * (1 - right) + grid[y + 1, x + 1] * right
        return np.where((clipped == cells).all(axis=1), top * (1 - down) + bottom * down, np.nan)

    def intersect_rays(self, rays: FloatArray, altitude: float, max_range_m: float) -> FloatArray:
        """Return the ray parameter at which each (east, north, down) ray hits the DEM, or NaN."""
        down = np.maximum(rays[:, 2], 1e-9)
        horizontal = np.hypot(rays[:, 0], rays[:, 1])
        start = max(0, altitude - self.max_elevation - 0.01) / down
        end = np.minimum(
            (altitude - self.min_elevation + 0.01) / down,
            max_range_m / np.maximum(horizontal, 1e-9),
        )
        half_cells = 2 * (end - start).clip(0) * horizontal * np.linalg.norm(self._to_cells[0])
        steps = (end - start) / half_cells.clip(2, _MAX_STEPS)
        distances = np.full(len(rays), np.nan)
        rows = np.flatnonzero(end > start)
        distance, previous_clearance = start[rows], np.full(len(rows), np.nan)
        while len(rows):
            ground_elevation = self.interpolate(distance[:, None] * rays[rows, :2])
            clearance = altitude - distance * rays[rows, 2] - ground_elevation
            is_below_ground = clearance < 0
            # A ray that crosses the surface in a nodata area gets NaN from `previous_clearance`.
            clearance_change = np.where(is_below_ground, clearance - previous_clearance, 1)
            overshoot = steps[rows] * clearance / clearance_change
            distances[rows[is_below_ground]] = (distance - overshoot)[is_below_ground]
            is_active = ~is_below_ground & (distance < end[rows])
            distance, previous_clearance = (distance + steps[rows])[is_active], clearance[is_active]
            rows = rows[is_active]
        return distances
