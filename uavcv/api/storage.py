"""Opening images, and loading and saving labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from uavcv.api.samples import Samples, collect_samples, protect_inputs
from uavcv.core.arguments import (
    StrPath,
    check_choice,
    validate_bands,
    validate_path,
)
from uavcv.core.class_names import fold_keys
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.output import PARTIAL_SUFFIX, check_format, write_atomically
from uavcv.core.output_directory import OutputDirectory
from uavcv.datasets import load, store
from uavcv.imagery import files
from uavcv.imagery.image import Image
from uavcv.labels import stream, write
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import LOSS_MESSAGES
from uavcv.labels.formats import FORMAT_MODULES
from uavcv.labels.output_geometry import OutputGeometry
from uavcv.labels.read import LabelReader


def open_image(path: StrPath, *, bands: Sequence[int] | None = None) -> Image:
    """Open a photo, a raster, a RAW file or a video frame (`flight.mp4#12`), reading no pixels.

    `image.read((x0, y0, x1, y1)).rgb` is a (height, width, 3) array in the file's dtype.

    Args:
        bands: The numbers, from 1, of the red, green and blue bands, or of one gray band.
    """
    return files.open_image(Path(path), validate_bands(bands))


def load_dataset(
    path: StrPath,
    *,
    format: str | None = None,
    split: str | None = None,
    images: StrPath | None = None,
    rename: Mapping[str, str] | None = None,
    legend: StrPath | None = None,
    label_field: str | None = None,
) -> Dataset:
    """Read labels or saved detections, with one sample per image and boxes in pixels.

    An image that cannot be read causes a warning, and its sample has an `error`.

    Args:
        format: A name that `--from` accepts. By default, the format is detected.
        split: The only split to return.
        images: The image directory, or the raster to which map coordinates are projected.
        rename: New class names by old name, which is case-insensitive.
        legend: The class colors of masks, as a CSV file of name,color.
        label_field: The GIS attribute that contains the class name.
    """
    check_choice("format", format, (None, *FORMAT_MODULES, "gis"))
    images, legend = validate_path("images", images), validate_path("legend", legend)
    names = fold_keys(rename or {})
    reader = LabelReader(format, split, images, names, legend=legend, label_field=label_field)
    dataset = load.load_dataset(reader, Path(path), keep_metadata=True)
    errors = [sample.error for sample in dataset.samples if sample.error]
    if errors and len(errors) == len(dataset.samples):
        raise UavcvError(errors[0])
    for error in errors:
        warn(error)
    source = Path(path).absolute()
    return replace(dataset, samples=[replace(sample, source=source) for sample in dataset.samples])


def save_dataset(
    dataset: Samples, output_directory: StrPath, *, format: str = "coco", force: bool = False
) -> None:
    """Write labels and copies of their images, as `uavcv convert` does.

    Data that `format` cannot store causes a warning. Nothing is written if a sample has an `error`.

    Args:
        format: A name that `--to` accepts.
        force: If True, replace files that were not derived from this dataset, except its inputs.
    """
    dataset = collect_samples(dataset, "dataset")
    with protect_inputs(dataset.samples, Path(output_directory)):
        losses = store.save_dataset(dataset, output_directory, format_name=format, force=force)
    for name, count in losses.items():
        warn(f"in {format}, {count} {LOSS_MESSAGES[name]}")


def save_detections(
    samples: Samples, path: StrPath, *, crs: str | int | None = None, centroids: bool = False
) -> None:
    """Write objects to a file or a directory.

    Args:
        path: A .geojsonl, .geojson, .gpkg, .shp, .fgb, .parquet, .csv or .kml file. A directory
            must exist or end in a slash, and receives one .geojsonl file per image.
        crs: A file's CRS, such as "EPSG:32617", or "utm" for the local zone. By default, WGS 84.
        centroids: If True, write points instead of polygons.

    Raises:
        UavcvError: If a sample has an `error`. The other results are saved, but a file is then
            named `PATH.partial`, and an existing `path` is unchanged.
    """
    target = Path(path)
    suffix = None if write.is_directory(path) else check_format(target, write.SUFFIXES)
    parts = collect_samples(samples, "samples").samples
    errors = [sample.error for sample in parts if sample.error]
    geometry = OutputGeometry.from_options(crs, False, suffix or "")
    parts = list(map(write.reduce_to_centroids, parts)) if centroids else parts
    with protect_inputs(parts, target):
        if suffix:
            marked_parts = stream.mark_successors(parts, sum(bool(part.metadata) for part in parts))
            with write_atomically(target, lambda: not errors) as temporary_path:
                write.write_objects(
                    marked_parts, temporary_path, suffix, existing_path=target, geometry=geometry
                )
        else:
            list(write.write_directory(parts, directory := OutputDirectory(target), errors.append))
            if not errors:
                directory.write_manifest()
    if errors:
        location = f"{target}{PARTIAL_SUFFIX if suffix else ''}"
        raise UavcvError(f"{format_names(errors, 1)}; the other results are in {location}")
