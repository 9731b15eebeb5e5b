"""Dataset output: a directory of images and labels, or a single label file."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from uavcv.core.errors import UavcvError, UsageError, format_names, warn
from uavcv.core.file_batch import FileBatch, open_file_batch
from uavcv.core.forks import map_forked
from uavcv.core.jobs import ProgressCallback
from uavcv.core.output import check_distinct_files, write_atomically
from uavcv.core.output_directory import EMPTY_ORIGIN, ManifestEntry, OutputDirectory
from uavcv.imagery.files import get_path_prefix, is_image
from uavcv.imagery.sidecars import SidecarIndex, make_standalone_vrt
from uavcv.labels import layer_output, legend, stream
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import LOSS_MESSAGES, DatasetExport, ExportItem
from uavcv.labels.formats import coco_writer, geojson, get_writer_module
from uavcv.labels.formats.coco_documents import build_location_keys
from uavcv.labels.layout import get_basename, get_directory
from uavcv.labels.output_geometry import OutputGeometry
from uavcv.labels.output_names import assign_output_names
from uavcv.labels.projection import attach_georef
from uavcv.labels.sequences import parse_frame_name
from uavcv.labels.write import write_objects

WRITABLE_FORMATS = (
    "coco",
    "coco-instances",
    "yolo",
    "yolo-obb",
    "dota",
    "voc",
    "voc-devkit",
    "visdrone",
    "visdrone-mot",
    "mot",
    "labelme",
    "cvat",
    "labelstudio",
    "geojson",
    "masks",
    "csv",
    "folders",
)
_FORMAT_BY_SUFFIX = {".json": "coco", ".csv": "csv"} | dict.fromkeys(
    (".geojson", *layer_output.SUFFIXES, ".geojsonl", ".geojsons", ".jsonl", ".ndjson"), "geojson"
)
_SUFFIX_BY_EDITOR = {"cvat": ".xml", "labelstudio": ".json", "mot": ".txt", "visdrone-mot": ".txt"}
"""The formats that editors or track evaluators import. They are written only on request."""
_UNWRITABLE_SUFFIXES = (".xml", ".txt", ".yaml", ".png", ".zip")
_FRAME_QUALITY = 95
_FORK_THRESHOLD = 250
_MAX_COPY_JOBS = 4
DatasetPart = tuple[str, Dataset, list[str] | None]
"""(output subdirectory, dataset, image file names or None for the defaults)."""


def save_dataset(
    dataset: Dataset,
    output: str | os.PathLike[str],
    *,
    format_name: str | None = None,
    source: str | None = None,
    force: bool = False,
    link: bool = False,
    jobs: int = 1,
    is_complete: bool = True,
    geometry: OutputGeometry | None = None,
    on_progress: ProgressCallback = lambda *_: None,
) -> dict[str, int]:
    """Write images and labels to a directory, or only labels to a file with a label suffix.

    Args:
        format_name: One of `WRITABLE_FORMATS`. By default, that of the suffix or of `dataset`.
        source: The path that `dataset` was read from, or "-" for stdin. By default, its name.
        force: If True, replace files that were not derived from `source`.
        link: If True, hard-link the images instead of copying them.
        is_complete: If False, a file is named NAME.partial, and a directory gets no manifest.

    Returns:
        Counts of the data that the format cannot store, by key of `LOSS_MESSAGES`.
    """
    target = Path(output)
    if error := next((sample.error for sample in dataset.samples if sample.error), None):
        raise UavcvError(error)
    if source is None and dataset.name and Path(dataset.name).exists():
        source = dataset.name
    if suffix := select_label_suffix(output, format_name):
        if source and source != "-":
            check_distinct_files(target, Path(source))
        with write_atomically(target, lambda: is_complete) as temporary_path:
            if format_name in _SUFFIX_BY_EDITOR:
                return _sort_losses(_write_editor_file(dataset, temporary_path, format_name))
            return _sort_losses(
                _write_label_file(dataset, temporary_path, target, suffix, geometry)
            )
    writer = DatasetWriter.open(
        dataset, target, format_name, source, force=force, link=link, jobs=jobs
    )
    return writer.write([("", dataset, None)], on_progress, is_complete=is_complete)


def select_format(dataset: Dataset, format_name: str | None) -> str:
    """Return `format_name`, or else the dataset's format if it is writable, or else COCO."""
    if format_name and format_name not in WRITABLE_FORMATS:
        raise UsageError(f"format {format_name}: expected one of {' '.join(WRITABLE_FORMATS)}")
    if not format_name and dataset.format == "yolo" and dataset.objects.is_oriented.any():
        return "yolo-obb"
    is_reusable = dataset.format in WRITABLE_FORMATS and dataset.format not in _SUFFIX_BY_EDITOR
    return str(format_name or (dataset.format if is_reusable else "coco"))


def select_label_suffix(output: str | os.PathLike[str], format_name: str | None) -> str:
    """Return the suffix that selects the format of the file `output`, or "" for a directory."""
    suffix = Path(output).suffix.lower()
    is_directory = os.fspath(output).endswith(("/", os.sep)) or Path(output).is_dir()
    if is_directory or suffix not in (*_FORMAT_BY_SUFFIX, *_UNWRITABLE_SUFFIXES):
        return ""
    if suffix == _SUFFIX_BY_EDITOR.get(format_name or ""):
        return suffix
    if suffix == ".json" and format_name == "geojson":
        return ".geojson"
    if suffix not in _FORMAT_BY_SUFFIX or format_name not in (None, _FORMAT_BY_SUFFIX[suffix]):
        raise UsageError(
            f"{output}: cannot hold {format_name or 'a dataset'}; end -o in / for a directory"
        )
    return suffix


def check_outside_output(source: Path, output_directory: Path) -> None:
    """Raise if `source` is in `output_directory`, where its files would be removed as stale."""
    if source.resolve().is_relative_to(output_directory.resolve()):
        raise UsageError(f"{output_directory}: contains the input, {source}; name another output")


def needs_georef(suffix: str, format_name: str | None) -> bool:
    """Whether the output has map coordinates. `suffix` is from `select_label_suffix`."""
    return _FORMAT_BY_SUFFIX.get(suffix) in ("geojson", "csv") or format_name == "geojson"


def _sort_losses(losses: Counter[str]) -> dict[str, int]:
    return {name: losses[name] for name in LOSS_MESSAGES if losses[name]}


class _WorkerResult(NamedTuple):
    entries: dict[str, ManifestEntry | None]
    losses: Counter[str]
    missing_images: list[str]


class DatasetWriter:
    """A writer of the datasets derived from one input, which also removes stale files."""

    def __init__(
        self,
        output_directory: OutputDirectory,
        source: Path | str,
        format_name: str,
        link: bool = False,
        jobs: int = 1,
    ) -> None:
        self.output_directory = output_directory
        self.origin = output_directory.reserve_for_dataset(source)
        self.format_name = format_name
        self._format_module = get_writer_module(format_name)
        self.link = link
        self.jobs = jobs
        self.losses: Counter[str] = Counter()
        self.missing: dict[str, None] = {}
        self._sidecars = SidecarIndex()

    @classmethod
    def open(
        cls,
        dataset: Dataset,
        output: Path,
        format_name: str | None,
        source: str | None,
        *,
        force: bool,
        link: bool = False,
        jobs: int = 1,
    ) -> Self:
        """Reserve `output` for data derived from `dataset`; see `save_dataset`.

        Without a source path, the origin is the images' common directory. An empty dataset never
        replaces existing output.
        """
        format_name = select_format(dataset, format_name)
        directory = OutputDirectory(output, force)
        origin: Path | str
        if not dataset.samples:
            origin = EMPTY_ORIGIN
        elif source and source != "-":
            origin = Path(source)
        else:
            parents = {Path(str(sample.image)).absolute().parent for sample in dataset.samples}
            image_directory = directory.get_origin(Path(os.path.commonpath(parents)))
            origin = f"{'stdin' if source else 'memory'}, on {image_directory}"
        return cls(directory, origin, format_name, link, jobs)

    def get_image_path(self, item: ExportItem) -> Path:
        """Return the output path of an image that will be generated."""
        relative_path: str = self._format_module.get_image_path(item)
        return self.output_directory.path / item.subdirectory / relative_path

    def write(
        self,
        datasets: Iterable[DatasetPart],
        on_progress: ProgressCallback,
        subdirectories: tuple[str, ...] = ("",),
        *,
        is_complete: bool = True,
    ) -> dict[str, int]:
        """Write `datasets`, then remove files of earlier runs from `subdirectories`.

        `is_complete` and the result are those of `save_dataset`.
        """
        with open_file_batch(self.output_directory, self.origin, self.link) as files:
            for prefix, dataset, names in datasets:
                names = names or assign_output_names(dataset.samples)
                export = DatasetExport(dataset, names, self.losses, self.jobs)
                self._write_dataset(
                    files, prefix, _adapt_export(export, self.format_name), on_progress
                )
        self.output_directory.remove_stale_files(prefixes=subdirectories)
        if self.missing:
            count, names_text = len(self.missing), format_names(self.missing)
            warn(f"{count} images are missing, so only their labels are written: {names_text}")
        if is_complete:
            self.output_directory.write_manifest()
        return _sort_losses(self.losses)

    def _write_dataset(
        self, files: FileBatch, prefix: str, export: DatasetExport, on_progress: ProgressCallback
    ) -> None:
        format_module = self._format_module
        root, items = f"{self.output_directory.path.as_posix()}/", export.items

        def copy_images(chunk: list[ExportItem]) -> _WorkerResult:
            result = _WorkerResult({}, Counter(), [])
            for done, item in enumerate(chunk, 1):
                name, image = prefix + format_module.get_image_path(item), str(item.sample.image)
                if image != root + name:  # Otherwise it was generated at this path.
                    self._copy_image(files, name, image, result)
                if chunk is chunks[0]:  # The others advance at the same rate, in other processes.
                    on_progress("", done * len(items) // len(chunk), len(items))
            return result

        def write_labels() -> _WorkerResult:
            local_export = replace(export, losses=Counter())
            entries = {
                prefix + name: files.write_file(prefix + name, text)
                for name, text in format_module.write_dataset(local_export)
            }
            return _WorkerResult(entries, local_export.losses, [])

        should_fork = self.jobs > 1 and len(items) > _FORK_THRESHOLD
        chunk_size = -(-len(items) // (min(self.jobs, _MAX_COPY_JOBS) if should_fork else 1)) or 1
        chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
        jobs: list[Callable[[], _WorkerResult]] = [
            *(partial(copy_images, chunk) for chunk in chunks),
            write_labels,
        ]
        for entries, losses, missing_images in map_forked(lambda job: job(), jobs, should_fork):
            files.add_entries(entries)
            self.losses += losses
            self.missing |= dict.fromkeys(missing_images)
        if export.dataset.colors and self.format_name != "masks" and "coco" not in self.format_name:
            name = prefix + legend.LEGEND_FILE
            content = legend.serialize_legend(legend.assign_colors(export.dataset))
            files.add_entries({name: files.write_file(name, content)})

    def _copy_image(self, files: FileBatch, name: str, image: str, result: _WorkerResult) -> None:
        position = parse_frame_name(image) if "#" in image else None
        if position and position.is_video and Path(position.sequence).is_file():
            result.entries[name] = files.write_file(name, _encode_frame(image))
            return
        try:
            if not is_image(image):
                raise FileNotFoundError
            is_vrt = image.lower().endswith(".vrt") and Path(image).is_file()
            result.entries[name] = (
                files.write_file(name, make_standalone_vrt(Path(image)))
                if is_vrt
                else files.copy_file(name, image)
            )
        except FileNotFoundError, NotADirectoryError:
            result.entries[name] = None  # An earlier copy stays: it may be the only one.
            result.missing_images.append(image)
        for sidecar, renamed in self._sidecars.find_sidecars(image, name):
            result.entries[renamed] = files.copy_file(renamed, sidecar)


def _adapt_export(export: DatasetExport, format_name: str) -> DatasetExport:
    """Drop what the format cannot store, and check that it has the image sizes that it needs."""
    format_module = get_writer_module(format_name)
    unsized = [sample.image for sample in export.dataset.samples if not sample.size]
    if unsized and getattr(format_module, "NEEDS_SIZE", False):
        raise UavcvError(
            f"{unsized[0]}: is missing, and {format_name} needs its size; pass --images"
        )
    return export.drop_unsupported(format_module.CAPABILITIES)


def _write_editor_file(dataset: Dataset, path: Path, format_name: str) -> Counter[str]:
    names = assign_output_names(dataset.samples, unique_across_splits=True)
    export = _adapt_export(DatasetExport(dataset, names), format_name)
    with path.open("wb") as sink:
        sink.writelines(get_writer_module(format_name).serialize_label_file(export))
    return export.losses


def _make_relative_paths(images: list[str], start: Path) -> list[str]:
    """Resolve each directory once, which is many times faster than resolving each image."""
    prefixes = {
        directory: get_path_prefix(Path(directory).resolve().relative_to(start, walk_up=True))
        for directory in set(map(get_directory, images))
    }
    return [prefixes[get_directory(image)] + get_basename(image) for image in images]


def _encode_frame(image: str) -> bytes:
    import simplejpeg

    from uavcv.imagery.video import VideoFrame

    position = parse_frame_name(image)
    with VideoFrame(Path(image), Path(position.sequence), position.number or 0) as frame:
        pixels = np.ascontiguousarray(frame.read_resized((frame.width, frame.height)))
    content: bytes = simplejpeg.encode_jpeg(pixels, _FRAME_QUALITY)
    return content


def _write_label_file(
    dataset: Dataset, path: Path, target: Path, suffix: str, geometry: OutputGeometry | None
) -> Counter[str]:
    """Write only the labels to `path`, with image paths relative to the final path `target`.

    Returns:
        Counts of the data that the format cannot store.
    """
    is_converted = geometry not in (None, OutputGeometry())
    if suffix == ".json" and is_converted:
        raise UsageError(f"{target}: COCO has no map geometry, so it takes no --centroids")
    if suffix in (".json", ".geojson") and not is_converted:
        images = [str(sample.image) for sample in dataset.samples]
        relative_paths = _make_relative_paths(images, target.resolve().parent)
        extra_fields = [
            build_location_keys(relative_path, sample.split)
            for relative_path, sample in zip(relative_paths, dataset.samples, strict=True)
        ]
        export = DatasetExport(
            dataset,
            assign_output_names(dataset.samples, unique_across_splits=True)
            if suffix == ".json"
            else images,
        )
        chunks = (coco_writer if suffix == ".json" else geojson).serialize_document(
            export, export.items, extra_fields
        )
    else:
        annotated = (
            attach_georef(sample).with_metadata(classes=dataset.classes)
            for sample in dataset.samples
        )
        write_objects(
            annotated, path, suffix, with_splits=True, existing_path=target, geometry=geometry
        )
        negatives = sum(not len(sample.objects) for sample in dataset.samples)
        return Counter({} if suffix in stream.SUFFIXES else {"negatives": negatives})
    with path.open("wb") as sink:
        sink.writelines(chunks)
    return export.losses
