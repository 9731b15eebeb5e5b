"""A quick mosaic of a flight's photos, as a GeoTIFF of any size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from rasterio import Affine

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, UsageError
from uavcv.core.jobs import ProgressCallback, map_ordered
from uavcv.ground.camera_model import CameraModel
from uavcv.ground.enu import EnuFrame, get_utm_crs
from uavcv.ground.geolocation import Geolocator
from uavcv.ground.photo_features import Photo
from uavcv.ground.poses import parse_camera_model
from uavcv.ground.registration import estimate_corrections
from uavcv.ground.tie_points import find_tie_points
from uavcv.imagery.cog import save_cog
from uavcv.imagery.georef import Georef, get_transformer
from uavcv.imagery.image import RGB, BandInfo, Pixels
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.windows import Window, split_into_blocks
from uavcv.labels.dataset import Sample
from uavcv.render.mosaic import Mosaic
from uavcv.render.thumbnails import ThumbnailRenderer

DEFAULT_MAX_SIDE_PX, MAX_PIXELS = 8192, 10**10
_BLOCK_PX, _CACHED_PHOTO_COUNT, _MAX_UPSAMPLING = 2048, 4, 8
_CONTROL_GRID = np.mgrid[0:1:5j, 0:1:5j].reshape(2, -1).T


@dataclass(frozen=True)
class PhotoMosaic:
    paths: list[Path]
    pixels: FloatArray
    """(photo, point, 2) control points in each photo."""
    points_m: FloatArray
    """The same points in `crs`."""
    crs: str

    @classmethod
    def from_photos(
        cls,
        names: Iterable[str],
        locator: Geolocator,
        register: bool,
        jobs: int,
        on_error: Callable[[str], None],
        on_progress: ProgressCallback = lambda *_: None,
    ) -> Self:
        """Locate the photos and, if `register`, correct their poses as `dedupe` does."""
        models = dict(_iter_camera_models(names, locator, on_error))
        if not models:
            raise UavcvError("no photo has a usable pose, so there is no mosaic")
        enu_frame = EnuFrame.from_points(
            [(m.enu_frame.longitude, m.enu_frame.latitude) for m in models.values()]
        )
        photos = [Photo(path, model, enu_frame) for path, model in models.items()]
        register &= not locator.pose_overrides.reconstruction  # Those poses are adjusted already.
        tie_point_sets = []
        for item in find_tie_points(photos, jobs) if register else ():
            tie_point_sets.append(item)
            on_progress("registration", item.photo_indices[1], len(photos))
        pixels = np.array([_CONTROL_GRID * model.size for model in models.values()])
        points_m = np.array(list(map(Photo.to_meters, photos, pixels, strict=True)))
        for index, correct in enumerate(
            estimate_corrections(photos, tie_point_sets) if register else ()
        ):
            points_m[index] = correct(points_m[index])
        crs = get_utm_crs(enu_frame.longitude, enu_frame.latitude)
        utm = get_transformer("OGC:CRS84", crs).transform(*enu_frame.to_lonlat(points_m).T)
        return cls(list(models), pixels, np.array(utm).T, crs)

    def save(
        self,
        path: Path,
        gsd_m: float | None,
        jobs: int = 1,
        on_progress: ProgressCallback = lambda *_: None,
    ) -> None:
        """Write an RGBA GeoTIFF. `gsd_m` defaults to the photos', within `DEFAULT_MAX_SIDE_PX`."""
        hulls = (shapely.multipoints(p[~np.isnan(p[:, 0])]).convex_hull for p in self.points_m)
        tree = shapely.STRtree(list(hulls))
        west, south, east, north = shapely.total_bounds(tree.geometries)
        extent = np.array([east - west, north - south])
        native_gsd_m = (
            np.median(shapely.area(tree.geometries) / self.pixels[:, -1].prod(axis=1)) ** 0.5
        )
        gsd_m = gsd_m or float(
            f"{max(native_gsd_m, extent.max() / DEFAULT_MAX_SIDE_PX * 1.005):.3g}"
        )
        width, height = np.ceil(extent / gsd_m).tolist()
        if width * height > MAX_PIXELS or gsd_m * _MAX_UPSAMPLING < native_gsd_m:
            raise UsageError(
                f"--gsd {gsd_m:g}: is too fine for photos of {native_gsd_m:.2g} m over"
                f" {extent[0]:,.0f} x {extent[1]:,.0f} m"
            )
        size = int(width), int(height)
        georef = Georef(Affine(gsd_m, 0, west, 0, -gsd_m, north), self.crs, *size)
        windows = split_into_blocks(Window(0, 0, *size), _BLOCK_PX)
        read_thumbnail = lru_cache(_CACHED_PHOTO_COUNT)(_read_thumbnail)

        def iter_blocks() -> Iterator[tuple[Window, Pixels]]:
            for count, window in enumerate(windows):
                on_progress("mosaic", count, len(windows))
                origin = np.array([west + window.x0 * gsd_m, north - window.y0 * gsd_m])
                block = Mosaic(origin, gsd_m, (window.width, window.height))

                def warp_photo(index: int, block: Mosaic = block) -> Callable[[], None]:
                    is_located = ~np.isnan(self.points_m[index, :, 0])
                    points = self.pixels[index, is_located], self.points_m[index, is_located]
                    return block.warp_image(partial(read_thumbnail, self.paths[index]), *points)

                for paste_photo in map_ordered(warp_photo, self._select_photos(block, tree), jobs):
                    paste_photo()
                yield window, Pixels(block.to_rgba())

        profile = RasterProfile(BandInfo((*RGB, "alpha")), georef, ImageMetadata("srgb"))
        save_cog(path, size, np.uint8, profile, iter_blocks())

    def _select_photos(self, block: Mosaic, tree: shapely.STRtree) -> list[int]:
        """Return the photos that are nearest somewhere in `block`, or alone cover a part of it."""
        uncovered = shapely.box(*(bounds := block.bounds_m))
        if not len(candidates := np.sort(tree.query(uncovered, "intersects"))):
            return []
        footprints = tree.geometries[candidates]
        x, y = np.mgrid[bounds[0] : bounds[2] : 65j, bounds[1] : bounds[3] : 65j].reshape(2, -1, 1)
        center_x, center_y = np.nanmean(self.points_m[candidates], axis=1).T
        is_covered = shapely.intersects_xy(footprints, x, y)
        distances = np.where(is_covered, np.hypot(x - center_x, y - center_y), np.inf)
        selected = np.unique(distances[is_covered.any(axis=1)].argmin(axis=1))
        uncovered -= shapely.union_all(footprints[selected])
        is_needed = (
            shapely.area(shapely.intersection(footprints, uncovered)) > block.meters_per_px**2
        )
        return np.union1d(candidates[selected], candidates[is_needed]).tolist()


def _iter_camera_models(
    names: Iterable[str], locator: Geolocator, on_error: Callable[[str], None]
) -> Iterator[tuple[Path, CameraModel]]:
    samples = (Sample(name, metadata={"image": name}) for name in names)
    for sample in locator.run(samples, on_error):
        if not (model := parse_camera_model(sample.metadata)):
            if "unplaced" not in sample.metadata:
                on_error(f"{sample.image}: is already georeferenced; pass only photos")
        elif np.isnan(model.to_meters(_CONTROL_GRID * model.size)[:, 0]).mean() > 0.5:
            on_error(f"{sample.image}: shows mostly sky, or ground outside --dem")
        else:
            yield Path(str(sample.image)), model


def _read_thumbnail(path: Path, size_px: int) -> tuple[Pixels, FloatArray]:
    with (renderer := ThumbnailRenderer(path)).image:
        return renderer.render_image(size_px)
