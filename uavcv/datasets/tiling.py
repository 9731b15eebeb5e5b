"""Tiling of images of any size, with their labels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, UsageError, format_names
from uavcv.core.jobs import call_on_worker, map_ordered, register_worker_factory
from uavcv.core.output_directory import OutputDirectory, compute_fingerprint
from uavcv.core.polygons import Geometry, clip_polygons
from uavcv.datasets.jobs import Job, JobResult
from uavcv.imagery.encoders import (
    JPEG_SUFFIXES,
    SIDECAR_SUFFIX,
    TIFF_SUFFIXES,
    ImageEncoder,
    encode_sidecar,
    get_default_suffix,
)
from uavcv.imagery.files import list_image_files, open_image
from uavcv.imagery.image import BandInfo, Image, Pixels
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.windows import Window
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.export import ExportItem
from uavcv.labels.filters import find_partially_labeled

DEFAULT_MIN_VISIBLE = 0.25
# By default, a fragment of this area is kept however small a fraction of its object it is.
LARGE_FRAGMENT_PX = 32 * 32
MAX_TILES = 10_000_000
SKIP_REASONS = {
    "outside": "tiles are not fully within the area",
    "no data": "tiles have no data",
    "empty": "tiles have no objects",
    "slivers": "clipped objects are slivers",
}
_BATCH_PIXELS = 2**22


@dataclass(frozen=True)
class TileConfig:
    size: int = 512
    overlap: int = 0
    edge: str = "shift"
    """How to handle the last tile of a row or column: `shift` inward, `crop` or `pad`."""
    min_visible: float | None = None
    """The minimum visible fraction of an object; None applies the two defaults above."""
    min_data: float | None = None
    """The minimum valid fraction of a tile without objects; None requires one valid pixel."""
    empty_fraction: float = 1.0
    """The fraction of tiles without objects to keep."""
    seed: int = 0
    suffix: str | None = None
    quality: int = 95
    compress: bool = False

    def __post_init__(self) -> None:
        if self.overlap >= self.size:
            raise UsageError(f"--overlap must be less than the size, which is {self.size} px")

    def adapt_to_dataset(self, dataset: Dataset | None) -> Self:
        """Keep every tile of unlabeled images, and by default every fragment of a mask."""
        if dataset is None:
            return replace(self, empty_fraction=1.0)
        if dataset.format == "masks" and self.min_visible is None:
            return replace(self, min_visible=0.0)
        return self

    def compute_spans(self, length: int) -> list[tuple[int, int]]:
        """Return the (start, stop) of each tile along an axis of `length` pixels.

        >>> TileConfig(512).compute_spans(1100), TileConfig(512, edge="crop").compute_spans(1100)[2]
        ([(0, 512), (512, 1024), (588, 1100)], (1024, 1100))
        """
        starts = list(range(0, max(length - self.overlap, 1), self.size - self.overlap))
        if self.edge == "shift":
            starts[-1] = max(length - self.size, 0)
        return [(start, min(start + self.size, length)) for start in starts]

    def clip_visible(
        self, detections: Detections, window: Window, image_bounds: Window
    ) -> tuple[Detections, BoolArray]:
        """Return the detections clipped to `window`, and a mask of those visible enough to keep.

        A point on the boundary between two windows belongs to the right or lower one.
        """
        clipped = detections.clip(window)
        areas, original_areas = clipped.geometry_areas, detections.geometry_areas
        if (rows := detections.is_oriented).any():  # Their corners may remain outside.
            areas[rows] = shapely.area(clip_polygons(detections.polygons[rows], window))
        min_fraction = DEFAULT_MIN_VISIBLE if self.min_visible is None else self.min_visible
        is_visible = (areas >= min_fraction * original_areas * (1 - 1e-9)) | clipped.ignore
        if self.min_visible is None:
            is_visible |= areas >= LARGE_FRAGMENT_PX
        is_inside = (clipped.points < window[2:]) | np.greater_equal(window[2:], image_bounds[2:])
        return clipped, (is_visible & (areas > 0)) | (clipped.is_point & is_inside.all(axis=1))


def check_fully_labeled(dataset: Dataset) -> None:
    """Raise if tiling would turn the unlabeled part of an image into negatives."""
    if names := list(find_partially_labeled(dataset)):
        raise UavcvError(
            f"{format_names(names)}: is labeled in one part, so its other tiles would become"
            " negatives; pass --within AREA, or --fully-labelled if they contain no objects"
        )


@dataclass(frozen=True)
class _TilePlan:
    job: Job
    image: Image
    profile: RasterProfile
    suffix: str
    fingerprint: str
    index: shapely.STRtree
    tile_count: int

    @property
    def needs_sidecar(self) -> bool:
        return bool(self.profile.georef) and self.suffix not in TIFF_SUFFIXES


@dataclass(frozen=True)
class Tiler:
    config: TileConfig
    output_directory: OutputDirectory
    get_output_path: Callable[[ExportItem], Path]
    jobs: int = 1
    within: Geometry = None
    """An area in longitude and latitude that must contain each tile entirely."""

    def run(self, jobs: Iterable[Job]) -> Iterator[JobResult]:
        """Write the tiles that are not up to date, and yield all of them in order."""
        for result, plan in map_ordered(self._process_batch, self._iter_batches(jobs), self.jobs):
            if plan and result.completed_steps == result.total_steps:
                plan.image.close()
            yield result

    def _iter_batches(
        self, jobs: Iterable[Job]
    ) -> Iterator[tuple[_TilePlan, list[Window], int] | JobResult]:
        """Yield batches of adjacent tiles to read at once: whole rows if the file is striped."""
        for job in jobs:
            try:
                plan = self._build_plan(job)
            except UavcvError as error:
                yield JobResult(job, error=error)
                continue
            image, done = plan.image, 0
            column_spans = self.config.compute_spans(image.width)
            batch_size = max(1, _BATCH_PIXELS // self.config.size**2)
            batch_size = len(column_spans) if image.is_striped else batch_size
            for y0, y1 in self.config.compute_spans(image.height):
                for spans in batched(column_spans, batch_size, strict=False):
                    windows = [Window(x0, y0, x1, y1) for x0, x1 in spans]
                    yield plan, windows, (done := done + len(windows))

    def _build_plan(self, job: Job) -> _TilePlan:
        path, config = Path(str(job.item.sample.image)), self.config
        image = register_worker_factory(
            _open_source(path, config.suffix), _open_source, path, config.suffix
        )
        if self.within and not image.georef:
            raise UavcvError(f"{path}: has no georeference, which --within needs")
        suffix = config.suffix or (".tif" if get_default_suffix(image) in TIFF_SUFFIXES else ".png")
        ImageEncoder(suffix).check_supported(path, image.dtype, image.bands)
        total = len(config.compute_spans(image.width)) * len(config.compute_spans(image.height))
        if total > MAX_TILES:
            raise UavcvError(f"{path}: would make over {MAX_TILES:,} tiles; increase --size")
        options = (job.origin, config.size, config.edge, config.quality, config.compress)
        fingerprint = compute_fingerprint(list_image_files(path), *options)
        index = shapely.STRtree(shapely.box(*job.item.sample.objects.boxes.T))
        return _TilePlan(
            job, image, RasterProfile.from_cropped_image(image), suffix, fingerprint, index, total
        )

    def _process_batch(
        self, batch: tuple[_TilePlan, list[Window], int] | JobResult
    ) -> tuple[JobResult, _TilePlan | None]:
        if isinstance(batch, JobResult):
            return batch, None
        plan, windows, done = batch
        result = JobResult(plan.job, completed_steps=done, total_steps=plan.tile_count)
        try:
            planned = [
                tile for window in windows if (tile := self._plan_tile(plan, window, result))
            ]
            for is_current, group in groupby(planned, lambda tile: self._is_current(plan, tile[1])):
                tiles = list(group)
                result.items += (
                    [item for _, item in tiles]
                    if is_current
                    else self._write_tiles(plan, tiles, result)
                )
        except UavcvError as error:
            result.error = error
        return result, plan

    def _plan_tile(
        self, plan: _TilePlan, window: Window, result: JobResult
    ) -> tuple[Window, ExportItem] | None:
        config, source = self.config, plan.job.item.sample
        if self.within and (georef := plan.image.georef):
            (ring,) = georef.project_boxes(np.array([window.pad(-1)], float))[0]
            if not shapely.covered_by(shapely.Polygon(ring), self.within):
                result.skipped["outside"] += 1
                return None
        detections = source.objects[np.sort(plan.index.query(shapely.box(*window)))]
        if len(detections):
            clipped, keep = config.clip_visible(detections, window, plan.image.bounds)
            result.skipped["slivers"] += int((~keep & (clipped.geometry_areas > 0)).sum())
            detections = clipped[keep].apply_affine([[1, 0, -window.x0], [0, 1, -window.y0]])
        digits = len(str(max(plan.image.stored_size)))
        name = f"{plan.job.item.stem}_x{window.x0:0{digits}}_y{window.y0:0{digits}}{plan.suffix}"
        if not len(detections):
            if config.min_data != 0 and plan.image.is_sparse_window(window):
                result.skipped["no data"] += 1
                return None
            if (
                config.empty_fraction < 1
                and np.random.default_rng([config.seed, *name.encode()]).random()
                >= config.empty_fraction
            ):
                result.skipped["empty"] += 1
                return None
        size = (config.size,) * 2 if config.edge == "pad" else (window.width, window.height)
        target = self.get_output_path(
            ExportItem(Sample(None, detections, split=source.split), name)
        )
        return window, ExportItem(
            Sample.from_detections(target.as_posix(), detections, size, split=source.split), name
        )

    def _get_fingerprint(self, plan: _TilePlan, tile: ExportItem) -> str:
        """Include `min_data` for a tile without objects, since it decides if that is written."""
        return f"{plan.fingerprint}{'' if len(tile.sample.objects) else f' {self.config.min_data}'}"

    def _is_current(self, plan: _TilePlan, tile: ExportItem) -> bool:
        names, source = [str(tile.sample.image)], plan.image.path
        # A raster has too many tiles to check here; `OutputDirectory` compares origins on write.
        if not plan.profile.georef and plan.job.origin == self.output_directory.get_origin(source):
            self.output_directory.check_source(Path(names[0]), source)
        names += [names[0] + SIDECAR_SUFFIX] if plan.needs_sidecar else []
        fingerprint = self._get_fingerprint(plan, tile)
        return all(self.output_directory.is_current(Path(name), fingerprint) for name in names)

    def _write_tiles(
        self, plan: _TilePlan, tiles: list[tuple[Window, ExportItem]], result: JobResult
    ) -> list[ExportItem]:
        min_fraction, specs = self.config.min_data, []
        for window, tile in tiles:
            width, height = size = tile.sample.size or (0, 0)
            profile = plan.profile.apply_affine(
                [[1, 0, -window.x0], [0, 1, -window.y0]], width, height
            )
            required_fraction = (
                0 if len(tile.sample.objects) else 1e-12 if min_fraction is None else min_fraction
            )
            specs.append(_TileSpec(window, size, profile, required_fraction))
        encoder = ImageEncoder(plan.suffix, self.config.quality, self.config.compress)
        written = []
        contents = call_on_worker(_encode_tiles, plan.image, specs, encoder)
        for (_, tile), spec, content in zip(tiles, specs, contents, strict=True):
            if not content:
                result.skipped["no data"] += 1
                continue
            target = Path(str(tile.sample.image))
            entry = (self._get_fingerprint(plan, tile), plan.job.origin)
            if plan.needs_sidecar and spec.profile.georef:
                self.output_directory.write_chunks(
                    Path(f"{target}{SIDECAR_SUFFIX}"), [encode_sidecar(spec.profile.georef)], *entry
                )
            self.output_directory.write_chunks(target, [content], *entry)
            written.append(tile)
        return written


class _TileSpec(NamedTuple):
    window: Window
    size: tuple[int, int]
    profile: RasterProfile
    min_data: float


def _open_source(path: Path, suffix: str | None) -> Image:
    image = open_image(path)
    if image.is_raw and suffix in JPEG_SUFFIXES:
        from uavcv.imagery.derived import to_srgb8

        return to_srgb8(image)
    return image


def _encode_tiles(image: Image, specs: list[_TileSpec], encoder: ImageEncoder) -> list[bytes]:
    """Encode horizontally adjacent tiles. A tile with too little valid data gives empty bytes."""
    outer = specs[0].window._replace(x1=specs[-1].window.x1)
    row, contents = image.read(outer, all_bands=True), []
    for window, size, profile, min_data in specs:
        pixels = row.crop(window, outer)
        is_kept = not min_data or _compute_data_fraction(pixels) >= min_data
        parts = (
            encoder.encode(_pad_pixels(pixels, *size, profile.bands), profile) if is_kept else []
        )
        contents.append(b"".join(parts))
    return contents


def _compute_data_fraction(pixels: Pixels) -> float:
    """Return the valid fraction. An all-black or all-white tile counts as undeclared nodata."""
    first = pixels.rgb[0, 0]
    is_saturated = first.dtype.kind in "ui" and {*first.tolist()} <= {0, np.iinfo(first.dtype).max}
    if is_saturated and len(set(first[:3].tolist())) == 1 and Pixels(pixels.rgb).is_empty:
        return 0.0
    return 1.0 if pixels.valid_mask is None else float(pixels.valid_mask.mean())


def _pad_pixels(pixels: Pixels, width: int, height: int, bands: BandInfo) -> Pixels:
    rows, columns = pixels.rgb.shape[:2]
    if (columns, rows) == (width, height):
        return pixels
    values = np.tile(bands.get_fill_value(pixels.rgb.dtype), (height, width, 1))
    valid_mask = np.zeros((height, width), bool)
    values[:rows, :columns] = pixels.rgb
    valid_mask[:rows, :columns] = True if pixels.valid_mask is None else pixels.valid_mask
    return Pixels(values, valid_mask)
