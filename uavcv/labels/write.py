"""Writing of object files, in the format given by the suffix."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, UsageError
from uavcv.core.inputs import suspend_tracking
from uavcv.core.output_directory import OutputDirectory
from uavcv.imagery.files import ImageSource, is_image, open_image
from uavcv.imagery.metadata import ImageMetadata
from uavcv.labels import layer_output, stream, vector
from uavcv.labels.csv_output import write_csv
from uavcv.labels.dataset import Sample, merge_sample_parts
from uavcv.labels.feature_table import Record, parse_record
from uavcv.labels.features import PART_SIZE
from uavcv.labels.output_geometry import LOCAL_UTM, WGS84, OutputGeometry
from uavcv.labels.records import HAS_SUCCESSOR, to_features

SUFFIXES = (*stream.SUFFIXES, ".geojson", ".json", ".csv", *layer_output.SUFFIXES)


def is_directory(output: str | os.PathLike[str]) -> bool:
    """Return whether `output` is a directory, or ends in a separator to request one."""
    return os.fspath(output).endswith(("/", os.sep)) or Path(output).is_dir()


def check_not_input_image(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is an image that uavcv did not write, in a directory of `inputs`."""
    if not (is_image(output) and output.is_file()):
        return
    if any(output.resolve().is_relative_to(path.resolve()) for path in inputs if path.is_dir()):
        with suspend_tracking(), open_image(output) as image:
            if image.metadata == ImageMetadata():  # An earlier output has uavcv's metadata.
                raise UsageError(f"{output}: is also an input; write to another name")


def write_directory(
    parts: Iterable[Sample], directory: OutputDirectory, on_error: Callable[[str], None]
) -> Iterator[Path]:
    """Write one stream per image that has no error, and yield its path."""
    for sample in merge_sample_parts(parts):
        if sample.error:
            continue
        name = f"{ImageSource(sample.image or 'objects').relative_path}{stream.SUFFIXES[0]}"
        # A live pipeline must store the results of a second flight, so a collision is no error.
        target = directory.choose_unique_target(directory.path / name, Path(sample.image or ""))
        try:
            directory.is_current(target, "")
        except UavcvError:
            on_error(f"{target}: was not written by uavcv; move it")
            continue
        with directory.write_atomically(target, "") as path, path.open("wb") as file:
            stream.write_stream([sample.with_metadata(**{HAS_SUCCESSOR: False})], file)
            os.fsync(file.fileno())  # Before the rename, so that a power loss cannot truncate it.
        yield target


def reduce_to_centroids(sample: Sample) -> Sample:
    """Replace each object's geometry with its centroid. Its pixel coordinates are kept."""
    records = _convert_features(to_features(sample), OutputGeometry(centroids=True))
    return replace(sample, objects=sample.objects.with_records(records))


def _convert_features(features: Iterable[Feature], geometry: OutputGeometry) -> Iterator[Feature]:
    for batch in batched(features, PART_SIZE, strict=False):
        yield from geometry.convert_features(list(batch))


def write_objects(
    parts: Iterable[Sample],
    path: Path,
    suffix: str,
    with_splits: bool = False,
    existing_path: Path | None = None,
    geometry: OutputGeometry | None = None,
) -> None:
    """Write the objects of `parts` to `path`. Only stream formats keep the metadata records.

    `existing_path` is the file that `path` will replace. A GeoPackage keeps its other layers.
    """
    if suffix in stream.SUFFIXES:
        with path.open("wb") as sink:
            is_reduced = geometry and geometry.centroids
            stream.write_stream(map(reduce_to_centroids, parts) if is_reduced else parts, sink)
    else:
        records: Iterable[Any] = chain.from_iterable(
            (not (with_splits and part.split) and stream.get_current_lines(part))
            or to_features(part, with_splits)
            for part in parts
        )
        write_features(records, path, suffix, existing_path=existing_path, geometry=geometry)


def write_features(
    records: Iterable[Record],
    path: Path,
    suffix: str,
    layer: str = layer_output.OBJECTS_LAYER,
    existing_path: Path | None = None,
    geometry: OutputGeometry | None = None,
) -> None:
    geometry = geometry or OutputGeometry()
    if suffix in layer_output.SUFFIXES:
        layer_output.write_layer(records, path, suffix, layer, existing_path or path, geometry)
    elif suffix == ".csv":
        write_csv(records, path, layer == layer_output.OBJECTS_LAYER, geometry)
    else:
        with path.open("wb") as sink:
            sink.writelines(serialize_geojson(records, suffix in stream.SUFFIXES, geometry))


def serialize_geojson(
    records: Iterable[Record], is_sequence: bool, geometry: OutputGeometry
) -> Iterator[bytes]:
    """Yield a line for each feature if `is_sequence`, and otherwise a FeatureCollection."""
    features: Iterator[Feature] = map(parse_record, records)
    if geometry != OutputGeometry():
        features = _convert_features(features, geometry)
    if is_sequence:
        return stream.serialize_features(features)
    first_features = []
    while geometry.crs == LOCAL_UTM and (feature := next(features, None)):
        first_features.append(feature)  # The header needs the zone of the first geometry.
    urn = f"urn:ogc:def:crs:{geometry.resolved_crs.replace(':', '::')}"
    members = {"crs": {"type": "name", "properties": {"name": urn}}}
    return vector.serialize_collection(
        chain(first_features, features), **({} if geometry.resolved_crs == WGS84 else members)
    )
