"""Class rasters of input images, written to a file or to a directory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from uavcv.core.errors import UavcvError
from uavcv.core.jobs import map_ordered
from uavcv.core.output import check_distinct_files, get_format_suffix, write_atomically
from uavcv.core.output_directory import PLACEHOLDER_SUFFIX, OutputDirectory, compute_fingerprint
from uavcv.imagery.encoders import SIDECAR_SUFFIX, TIFF_SUFFIXES, encode_sidecar
from uavcv.imagery.files import ImageSource, list_image_files
from uavcv.imagery.image import Image
from uavcv.landcover.areas import measure_class_areas
from uavcv.landcover.class_rasters import ClassRasterPredictor


class RasterResult(TypedDict):
    image: str
    path: str
    areas: dict[str, Any]


def write_raster_file(
    predictor: ClassRasterPredictor, source: ImageSource, target: Path
) -> RasterResult:
    for part in list_image_files(source.path):
        check_distinct_files(target, part)
    with predictor.open(source.name) as image, write_atomically(target) as temporary_path:
        areas = predictor.save(image, source.name, temporary_path, get_format_suffix(target))
        if sidecar_content := _encode_georef_sidecar(image, target):
            with write_atomically(Path(f"{target}{SIDECAR_SUFFIX}")) as sidecar_path:
                sidecar_path.write_bytes(sidecar_content)
    return RasterResult(image=source.name, path=str(target), areas=areas)


@dataclass(frozen=True)
class RasterDirectoryWriter:
    predictor: ClassRasterPredictor
    directory: OutputDirectory
    model_digest: str
    suffix: str | None = None
    """By default, .png for a photo without a georeference, and otherwise .tif."""

    def write_rasters(
        self, sources: Iterable[ImageSource], on_error: Callable[[str], None]
    ) -> Iterator[RasterResult]:
        """Write the rasters that are out of date, then the manifest unless an image failed."""
        is_complete, tasks = True, map(self._reserve_target, sources)
        for result in map_ordered(self._try_write, tasks, self.predictor.jobs):
            if isinstance(result, UavcvError):
                is_complete = False
                on_error(str(result))
            else:
                yield result
        if is_complete:
            self.directory.write_manifest()

    def _reserve_target(self, source: ImageSource) -> tuple[ImageSource, Path] | UavcvError:
        try:  # In input order, so that name collisions are resolved deterministically.
            return source, self.directory.reserve_target(
                source.relative_path, PLACEHOLDER_SUFFIX, source.path, source.has_shared_stem
            )
        except UavcvError as error:
            return error

    def _try_write(self, task: tuple[ImageSource, Path] | UavcvError) -> RasterResult | UavcvError:
        try:
            return task if isinstance(task, UavcvError) else self._write_raster(*task)
        except UavcvError as error:
            return error

    def _write_raster(self, source: ImageSource, reserved_path: Path) -> RasterResult:
        predictor, directory = self.predictor, self.directory
        parameters = (self.model_digest, predictor.settings)
        with predictor.open(source.name) as image:
            is_photo = image.format not in ("GTiff", "VRT") and not image.georef
            target = reserved_path.with_suffix(self.suffix or (".png" if is_photo else ".tif"))
            check_distinct_files(target, source.path)
            directory.check_source(target, source.path)
            fingerprint = compute_fingerprint(
                list_image_files(source.path), source.name, parameters
            )
            if content := _encode_georef_sidecar(image, target):
                directory.write_if_stale(Path(f"{target}{SIDECAR_SUFFIX}"), fingerprint, [content])
            areas = directory.write_if_stale(
                target,
                fingerprint,
                lambda path: predictor.save(image, source.name, path, target.suffix),
            ) or measure_class_areas(target)
        return RasterResult(image=source.name, path=str(target), areas=areas)


def _encode_georef_sidecar(image: Image, target: Path) -> bytes | None:
    needs_sidecar = get_format_suffix(target) not in TIFF_SUFFIXES
    return encode_sidecar(image.georef) if image.georef and needs_sidecar else None
