"""Mosaics of map tiles, written without resampling as Web Mercator GeoTIFFs."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from affine import Affine

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError, warn
from uavcv.core.jobs import ProgressCallback, map_ordered
from uavcv.core.output_directory import OutputDirectory, compute_fingerprint
from uavcv.fetch.client import TileClient
from uavcv.imagery import tiff
from uavcv.imagery.exif import ImageTags
from uavcv.imagery.georef import Georef
from uavcv.imagery.image import Pixels
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.windows import Window

_EQUATOR_LENGTH_M = 2 * math.pi * 6_378_137
_CONNECTION_COUNT = 2


def to_normalized_mercator(latitude: float, longitude: float) -> tuple[float, float]:
    """Return Web Mercator x and y in [0, 1], measured from the northwest corner.

    >>> to_normalized_mercator(0, 90)
    (0.75, 0.5)
    """
    return longitude / 360 + 0.5, 0.5 - math.asinh(math.tan(math.radians(latitude))) / (2 * math.pi)


class FetchArea(NamedTuple):
    """A bounding box in degrees or, with `size`, a square of that many pixels around a point."""

    west: float
    south: float
    east: float
    north: float
    size: int | None = None

    @property
    def name(self) -> str:
        coordinates = (self.north, self.west) if self.size else self[:4]
        return "_".join(f"{coordinate:.6f}" for coordinate in coordinates)

    def to_window(self, world_px: int) -> Window:
        """Return the pixel window. Across the antimeridian, it extends beyond `world_px`."""
        east = self.east + 360 * (self.east < self.west)
        corners = (self.north, self.west), (self.south, east)
        x0, y0, x1, y1 = np.ravel([to_normalized_mercator(*point) for point in corners]) * world_px
        if self.size:
            left, top = round(x0 - self.size / 2), round(y0 - self.size / 2)
            return Window(left, top, left + self.size, top + self.size)
        return Window(math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1))


@dataclass(frozen=True)
class MosaicFetcher:
    client: TileClient
    zoom: int
    attribution: str
    max_tiles: int

    def write_directory(
        self,
        areas: Iterable[FetchArea],
        directory: OutputDirectory,
        on_error: Callable[[str], None],
        on_progress: ProgressCallback,
    ) -> Iterator[Path]:
        """Yield each area's up-to-date file, then write the manifest unless an area failed."""
        is_complete = True
        for area in dict.fromkeys(areas):
            target = directory.path / f"z{self.zoom}_{area.name}.tif"
            fingerprint = compute_fingerprint([], self.client.template, area, self.attribution)
            write = partial(self.save_mosaic, area, on_progress=on_progress)
            try:
                directory.write_if_stale(target, fingerprint, write, refresh=self.client.refresh)
            except UavcvError as error:
                is_complete = False
                on_error(str(error))
            else:
                yield target
        if is_complete:
            directory.write_manifest()

    def save_mosaic(self, area: FetchArea, path: Path, on_progress: ProgressCallback) -> None:
        tile_size = self._probe_tile_size(area)
        bounds, tile_indices = self._list_tiles(area, tile_size)
        pixel_size_m = _EQUATOR_LENGTH_M / (tile_size << self.zoom)
        west_m = bounds.x0 * pixel_size_m - _EQUATOR_LENGTH_M / 2
        north_m = _EQUATOR_LENGTH_M / 2 - bounds.y0 * pixel_size_m
        transform = Affine(pixel_size_m, 0, west_m, 0, -pixel_size_m, north_m)
        size, missing_count = (bounds.width, bounds.height), 0
        tags = {
            "TIFFTAG_COPYRIGHT": self.attribution,
            "SOURCE": self.client.host,
            "ZOOM": str(self.zoom),
        }
        profile = RasterProfile(
            georef=Georef(transform, "EPSG:3857", *size),
            metadata=ImageMetadata("srgb"),
            tags=ImageTags(text=tags),
        )
        with tiff.open_compressed_writer(path, size, np.uint8, profile, is_masked=True) as write:
            tiles = map_ordered(self._fetch_tile, tile_indices, _CONNECTION_COUNT)
            for done_count, ((y, x), rgba) in enumerate(zip(tile_indices, tiles, strict=True), 1):
                missing_count += rgba is None
                rgba = np.zeros((tile_size, tile_size, 4), np.uint8) if rgba is None else rgba
                if len(rgba) != tile_size:
                    raise UavcvError(
                        f"{self.client.host}:"
                        f" returned tiles of both {tile_size} px and {len(rgba)} px"
                    )
                tile_window = Window(*(edge * tile_size for edge in (x, y, x + 1, y + 1)))
                clipped_window = tile_window.clip_to(bounds)
                pixels = Pixels(rgba[..., :3], rgba[..., 3] > 0).crop(clipped_window, tile_window)
                write(Window(*np.subtract(clipped_window, bounds[:2] * 2).tolist()), pixels)
                on_progress(area.name, done_count, len(tile_indices))
        if missing_count:
            warn(f"{area.name}: {self.client.host} lacks {missing_count} tiles, left as no-data")

    def _list_tiles(self, area: FetchArea, tile_size: int) -> tuple[Window, list[tuple[int, int]]]:
        bounds = area.to_window(tile_size << self.zoom)
        rows, columns = (
            range(a // tile_size, math.ceil(b / tile_size)) for a, b in (bounds[1::2], bounds[::2])
        )
        if len(rows) * len(columns) > self.max_tiles:
            raise UavcvError(
                f"{area.name}: needs {len(rows) * len(columns):,} tiles at zoom {self.zoom};"
                " lower --zoom, or raise --max-tiles if the service allows so many"
            )
        return bounds, list(product(rows, columns))

    def _probe_tile_size(self, area: FetchArea) -> int:
        """Return the size in pixels of the available tile nearest to the area's center."""
        tile_indices = self._list_tiles(area, 256)[1]
        y, x = np.mean(tile_indices, axis=0)
        for tile_index in sorted(tile_indices, key=partial(math.dist, (y, x))):
            if (rgba := self._fetch_tile(tile_index)) is not None:
                return len(rgba)
        raise UavcvError(
            f"{area.name}: {self.client.host} has no tile there at zoom {self.zoom};"
            " check --source, or lower --zoom"
        )

    def _fetch_tile(self, tile_index: tuple[int, int]) -> Array | None:
        (y, x), count = tile_index, 1 << self.zoom
        return self.client.fetch_tile(self.zoom, x % count, y) if 0 <= y < count else None
