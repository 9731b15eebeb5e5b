"""Geolocation of photos and their detections."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from uavcv.api.samples import (
    Samples,
    collect_samples,
    iter_samples,
    protect_inputs,
    raise_error,
)
from uavcv.core.arguments import (
    StrPath,
    check_choice,
    check_range,
    validate_path,
)
from uavcv.core.errors import UsageError, warn
from uavcv.core.jobs import count_usable_cores
from uavcv.core.output import check_format, write_atomically
from uavcv.imagery import files
from uavcv.imagery.encoders import TIFF_SUFFIXES
from uavcv.labels import write
from uavcv.labels.dataset import Sample


def geolocate_detections(
    samples: Samples,
    *,
    height: float | None = None,
    dem: StrPath | None = None,
    yaw: float | Literal["gimbal", "flight", "course"] | None = None,
    pitch: float | None = None,
    takeoff: float | tuple[float, float] | None = None,
    focal: float | None = None,
    poses: StrPath | None = None,
) -> Iterator[Sample]:
    """Lazily give the objects in photos WGS 84 geometries, as `uavcv locate` does.

    The arguments override each photo's metadata. A photo without a pose causes a warning, and its
    sample has an `error`. Samples of georeferenced rasters pass through.

    Args:
        height: The camera's height above the ground, in meters.
        dem: An elevation raster in meters. By default, the ground is flat.
        yaw: Degrees clockwise from north, or the tag to read: "gimbal" (default), "flight" or
            "course".
        pitch: Degrees above the horizon; -90 is straight down.
        takeoff: With `dem`, the take-off point's elevation in meters, or its (latitude, longitude).
        focal: The 35 mm equivalent focal length, in millimeters.
        poses: An OpenDroneMap project directory, or its reconstruction.json or shots.geojson.
    """
    from uavcv.ground.geolocation import Geolocator
    from uavcv.ground.poses import PoseOverrides

    check_range("height", height, 1e-6, math.inf)
    check_range("pitch", pitch, -math.inf, math.inf)
    check_range("focal", focal, 1e-6, math.inf)
    if takeoff is not None and (height or not dem):
        raise UsageError("takeoff: requires dem, and cannot be combined with height")
    takeoff_point = () if takeoff is None else tuple(np.atleast_1d(takeoff).tolist())
    for value in takeoff_point:
        check_range("takeoff", value, -math.inf, math.inf)
    if isinstance(yaw, str):
        check_choice("yaw", yaw, ("gimbal", "flight", "course"))
    else:
        check_range("yaw", yaw, -math.inf, math.inf)
    dem_path, poses_path = Path(dem) if dem else None, validate_path("poses", poses)
    yaw_source = "gimbal" if yaw is None else yaw
    overrides = PoseOverrides(
        height, dem_path, takeoff_point, yaw_source, 0, pitch, focal, poses_path
    )
    overrides.validate()

    def round_areas(sample: Sample) -> Sample:
        """Round as a stream does, so that `area_m2` equals the command's."""
        areas_px = sample.objects.areas_px.round(2)
        objects = replace(sample.objects, annotated_areas=areas_px)
        return sample if sample.georef else replace(sample, objects=objects)

    def mark_failure(sample: Sample) -> Sample:
        if not (reason := sample.metadata.get("unplaced")):
            return sample
        return sample.with_metadata(status="failed", error=reason)

    rounded_samples = map(round_areas, iter_samples(samples, "samples"))
    return map(mark_failure, Geolocator(overrides).run(rounded_samples, warn))


def deduplicate_detections(
    samples: Samples, *, register: bool = True, across_classes: bool = False
) -> list[Sample]:
    """Merge the views of each geolocated object in overlapping images, as `uavcv dedupe` does.

    Each object stays in the sample with its best view, and gets the property `views`.

    Args:
        register: If True, first correct the photos' positions by feature matching.
        across_classes: If True, merge views even if their classes differ.
    """
    from uavcv.ground.deduplication import Deduplicator

    deduplicator = Deduplicator(None, register, across_classes, count_usable_cores())
    return list(deduplicator.run(collect_samples(samples, "samples")))


def save_mosaic(
    photos: StrPath | Iterable[StrPath],
    path: StrPath,
    *,
    gsd: float | None = None,
    register: bool = True,
    height: float | None = None,
    dem: StrPath | None = None,
    poses: StrPath | None = None,
) -> None:
    """Write a quick mosaic of photos as a GeoTIFF, as `uavcv mosaic` does.

    It is not a true orthophoto. A photo without a pose is an error. `height`, `dem` and `poses` are
    as in `geolocate_detections`.

    Args:
        gsd: Meters per pixel. By default that of the photos, up to 8192 pixels on a side.
        register: If True, first correct the photos' recorded poses by feature matching.
    """
    from uavcv.ground.geolocation import Geolocator
    from uavcv.ground.poses import PoseOverrides
    from uavcv.render.photo_mosaic import PhotoMosaic

    check_range("gsd", gsd, 1e-6, math.inf)
    check_range("height", height, 1e-6, math.inf)
    check_format(target := Path(path), TIFF_SUFFIXES)
    dem_path, poses_path = Path(dem) if dem else None, validate_path("poses", poses)
    (overrides := PoseOverrides(height, dem_path, reconstruction=poses_path)).validate()
    arguments = [photos] if isinstance(photos, str | os.PathLike) else photos
    write.check_not_input_image(target, paths := list(map(Path, arguments)))
    names = [source.name for source in files.find_images(list(map(str, paths)), (), None, target)]
    jobs, inputs = count_usable_cores(), [*paths, *filter(None, [dem_path])]
    with protect_inputs([Sample(str(name)) for name in inputs], target):
        mosaic = PhotoMosaic.from_photos(names, Geolocator(overrides), register, jobs, raise_error)
        with write_atomically(target) as temporary_path:
            mosaic.save(temporary_path, gsd, jobs)
