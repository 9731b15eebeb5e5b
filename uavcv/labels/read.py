"""`LabelReader`, which reads any object or label input with the reader of its format.

Format modules are imported on first use, since reading a stream needs none of them.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from uavcv.core.class_names import normalize_name
from uavcv.core.errors import UavcvError, UsageError, format_names, warn, wrap_read_errors
from uavcv.core.inputs import suspend_tracking
from uavcv.core.output import check_distinct_files, get_format_suffix
from uavcv.imagery.files import is_image
from uavcv.labels import legend, stream, vector_layers
from uavcv.labels.conflicts import find_omitted_labels, separate_train_and_val
from uavcv.labels.coverage import find_omitted_images
from uavcv.labels.dataset import Dataset, Sample, Severity, merge_sample_parts
from uavcv.labels.extraction import resolve_archive
from uavcv.labels.format_detection import (
    CANDIDATE_FORMATS,
    DATASET_FORMATS,
    LABEL_SUFFIXES,
    UNSUPPORTED_FILE_HINTS,
    detect_format,
    find_omitted_table,
    list_object_files,
    list_tables,
)
from uavcv.labels.formats import get_format_module
from uavcv.labels.json_input import read_json
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.records import drop_geometry, to_label
from uavcv.labels.tables import TEXT_SUFFIXES, WORKBOOK_SUFFIXES

_BRUSH_MASK_PATTERN = r"\btask-\d+-annotation-\d+-by-"

LabelSource = Path | BinaryIO


@dataclass(frozen=True)
class LabelReader:
    format: str | None = None
    """The `--from` format name, or None to detect the format."""
    split: str | None = None
    images: Path | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    """New class names, by the case-folded old ones."""
    ground_truth: Dataset | None = None
    """Resolves the ids in a COCO results list."""
    legend: Path | None = None
    label_field: str | None = None
    """The attribute that contains the class name, if it has a nonstandard name."""
    skip: Path | None = None
    lenient: bool = False
    read_georef: bool = True
    jobs: int = 1
    polygonize_masks: bool = True
    """See `DatasetLayout` for the last five fields."""

    def read_parts(self, source: LabelSource) -> Iterator[Sample]:
        """Yield samples, or parts of samples, as they are read."""
        source = resolve_source(source)
        result = self._open(source)
        if not isinstance(result, Dataset) and not self.split:
            return (self._apply_label_field(part).rename_classes(self.rename) for part in result)
        dataset = self._assemble_dataset(result, source)
        return (sample.with_metadata(classes=dataset.classes) for sample in dataset.samples)

    def read_dataset(self, source: LabelSource) -> Dataset:
        """Read the entire input, merging the parts of each sample."""
        source = resolve_source(source)
        return self._assemble_dataset(self._open(source), source)

    def has_labels(self, path: Path) -> bool:
        """Return whether `path` has labels. Class directories and class rasters do not count."""
        if not path.is_dir():
            path, _ = vector_layers.split_layer_path(path)
            return (
                path.exists() and not is_image(path) and get_format_suffix(path) in LABEL_SUFFIXES
            )
        with wrap_read_errors(path, "labels"):
            return detect_format(self._build_layout(path)) not in (None, "folders", "rasters")

    def check_not_input(self, target: Path, source: Path) -> None:
        """Raise if `target` is the label input `source` or one of its files."""
        check_distinct_files(target, vector_layers.split_layer_path(source)[0])
        with suspend_tracking():
            if self.is_input_file(source, target):
                raise UsageError(
                    f"{target}: is one of the input's label files; write to another name"
                )

    def is_input_file(self, source: Path, target: Path) -> bool:
        """Return whether `target` is a label file of a directory `source`, or has its layer."""
        file, layer = vector_layers.split_layer_path(source)
        if layer:
            return file.exists() and target.exists() and target.samefile(file)
        if not (
            source.is_dir()
            and target.is_file()
            and target.resolve().is_relative_to(source.resolve())
        ):
            return False
        layout = replace(self, skip=None)._build_layout(source)
        format_name = self.format or detect_format(layout)
        object_paths = list_object_files(layout)
        files = (
            object_paths
            if format_name in ("geojson", "csv", "gis")
            else layout.list_files(".json")
            if format_name in CANDIDATE_FORMATS[".json"]
            else []
        )
        return any(target.samefile(path) for path in (*files, legend.find_legend(layout)) if path)

    def _build_layout(self, path: Path) -> DatasetLayout:
        """Build the layout of `path`, excluding outputs of uavcv if other labels remain."""
        layout = DatasetLayout(
            path,
            self.images,
            self.legend,
            self.skip,
            self.lenient,
            self.read_georef,
            self.jobs,
            self.polygonize_masks,
        )
        if (
            path.is_dir()
            and layout.derived_outputs
            and detect_format(
                source_layout := replace(layout, excluded_prefixes=layout.derived_outputs)
            )
        ):
            return source_layout
        return layout

    def _assemble_dataset(self, result: Dataset | Iterator[Sample], source: LabelSource) -> Dataset:
        if not isinstance(result, Dataset):
            parts = (
                part if self.read_georef or not part.metadata else drop_geometry(part)
                for part in map(self._apply_label_field, result)
            )
            result = Dataset(_get_source_name(source), list(merge_sample_parts(parts)))
            if (
                len(result.samples) == 1
                and (sample := result.samples[0]).error
                and not sample.image
            ):
                raise UavcvError(sample.error)
        elif self.label_field:
            result = replace(
                result,
                samples=list(map(self._apply_label_field, result.samples)),
                declared_classes=[],
            )
        if isinstance(source, Path):
            is_table = not result.format and (
                _is_table(source)
                or (
                    source.is_dir()
                    and any(map(_is_table, list_object_files(self._build_layout(source))[:1]))
                )
            )
            result = replace(result, format="csv") if is_table else result
            result = legend.apply_legend(result, DatasetLayout(source, legend=self.legend))
        result = result if self.lenient else separate_train_and_val(result)
        result = result.select_split(self.split) if self.split else result
        return _normalize_classes(self._report_defects(result)).rename_classes(self.rename)

    def check_coverage(self, dataset: Dataset, directory: Path) -> Dataset:
        """Check the images of a directory of object files, once their paths are resolved."""
        omitted = find_omitted_images(dataset, self._build_layout(directory), (), bool(self.format))
        selected = () if self.split else tuple(omitted)
        dataset = replace(dataset, defects=dataset.defects + selected)
        if not self.lenient:
            dataset.raise_for_defects()
        return self._report_defects(dataset)

    def _report_defects(self, dataset: Dataset) -> Dataset:
        """Turn each defect into a warning or, unless lenient, a failed sample."""
        failures = []
        for defect in dataset.defects:
            if defect.severity is not Severity.ERROR:
                warn(defect.message)
            elif not self.lenient:
                failure = Sample.from_error(defect.path, defect.message)
                failures.append(replace(failure, split=defect.split))
        return replace(dataset, samples=dataset.samples + failures) if failures else dataset

    def _read_format(self, format_name: str, layout: DatasetLayout) -> Dataset:
        from uavcv.labels.formats import masks, yolo

        dataset: Dataset = get_format_module(format_name).read_dataset(layout)
        if not dataset.samples:
            dataset.raise_for_defects()
            errors = (defect.message for defect in dataset.defects)
            raise UavcvError(
                next(errors, f"{layout.path}: has no {format_name} labels; check --from")
            )
        format_name = format_name.removesuffix("-obb")
        if format_name not in DATASET_FORMATS or not layout.path.is_dir():
            return dataset
        if not self.format:
            self._check_other_formats(dataset, layout)
        if format_name == "yolo" and yolo.has_config(layout):  # It lists the dataset's directories.
            return dataset
        mask_paths = masks.list_mask_files(layout) if format_name == "masks" else []
        if format_name == "mot":  # MOT15 has a preview beside each det.txt.
            mask_paths = [path for path in layout.image_paths if "/det/" in f"/{path}"]
        omitted = find_omitted_images(dataset, layout, mask_paths, bool(self.format))
        return replace(dataset, defects=(*dataset.defects, *omitted))

    def _check_other_formats(self, dataset: Dataset, layout: DatasetLayout) -> None:
        """Fail if the directory has labels in another format that `dataset` lacks."""
        with warnings.catch_warnings(action="ignore"), suspend_tracking():
            for format_name, other in _read_other_formats(dataset, layout):
                if sample := find_omitted_labels(dataset, other):
                    raise UavcvError(
                        f"{layout.path}: has {dataset.format} and {format_name} labels,"
                        " which differ for"
                        f" {sample.image}; name one dataset's directory, or choose with --from"
                    )

    def _apply_label_field(self, part: Sample) -> Sample:
        if not self.label_field or not len(part.objects):
            return part
        records: list[Any] = [
            record["properties"] if record else {} for record in part.objects.records
        ]
        if incomplete := [
            record for record in records if record.get(self.label_field) in (None, "")
        ]:
            fields = format_names(incomplete[0], 9)
            raise UavcvError(f"--label-field {self.label_field}: an object has only {fields}")
        return part.with_labels([to_label(record[self.label_field]) for record in records])

    def _open(self, source: LabelSource) -> Dataset | Iterator[Sample]:
        name = _get_source_name(source)
        with wrap_read_errors(name, "labels"):
            if not isinstance(source, Path):
                return read_json(source, name, self._build_layout(Path(name)), self.ground_truth)
            file, layer = vector_layers.split_layer_path(source)
            file.stat()
            if file.is_file() and (hint := UNSUPPORTED_FILE_HINTS.get(get_format_suffix(file))):
                raise UavcvError(f"{file}: {hint}")
            if get_format_suffix(file) in WORKBOOK_SUFFIXES:
                return get_format_module("csv").read_samples(file, self._build_layout(file), layer)
            if layer or (file.is_file() and get_format_suffix(file) == ".zip"):
                return stream.group_features(vector_layers.read_features(source), name)
            layout = self._build_layout(source)
            if is_image(source):
                from uavcv.labels.formats import class_rasters

                if class_rasters.is_format(layout):
                    return class_rasters.read_dataset(layout)
                raise UavcvError(f"{source}: is an image, not objects; run uavcv detect on it")
            if subdatasets := layout.subdatasets:
                raise UavcvError(
                    f"{source}: contains several datasets; name one,"
                    f" such as {source / subdatasets[0]}"
                )
            format_name = self.format or detect_format(layout)
            is_json = format_name == "coco" and not (
                source.is_dir() or get_format_module("coco").is_format(layout)
            )
            if format_name in (*DATASET_FORMATS, "yolo-obb", "folders", "rasters") and not is_json:
                return self._read_format(format_name, layout)
            if source.is_dir():
                return self._read_directory(layout)
            if format_name == "csv":
                return get_format_module("csv").read_samples(source, layout)
            if format_name == "gis":
                return stream.group_features(vector_layers.read_features(source), name)
            is_collection = get_format_suffix(source) in (".geojson", ".json") and source.is_file()
            result = (
                get_format_module("geojson").read_file(source, layout) if is_collection else None
            )
            return result or read_json(source.open("rb"), name, layout, self.ground_truth)

    def _read_directory(self, layout: DatasetLayout) -> Iterator[Sample]:
        """Read a directory of object files, such as the output of `detect -o DIRECTORY/`."""
        paths = list_tables(layout) if self.format == "csv" else list_object_files(layout)
        if not paths:
            hint = "; for YOLO text files, pass --images" if layout.list_files(".txt") else ""
            if files := layout.list_files(".zip", *WORKBOOK_SUFFIXES):
                hint = f"; pass {files[0]} itself"
            if any(
                re.search(_BRUSH_MASK_PATTERN, path) for path in layout.list_files(".npy", ".png")
            ):
                hint = "; Label Studio's brush masks name no image, so export its JSON"
            hint = "; masks must be PNG, TIFF or BMP" if legend.find_legend(layout) else hint
            raise UavcvError(f"{layout.path}: has no labels in a known format{hint}")
        if not self.format and (path := find_omitted_table(layout, paths)):
            raise UavcvError(
                f"{layout.path}: has labels in two formats, {paths[0]} and {path};"
                " name one dataset's directory, or choose with --from"
            )
        reader = LabelReader(images=self.images, lenient=self.lenient, read_georef=self.read_georef)
        return (
            replace(part, split=part.split or layout.infer_split(path, by_file_name=True))
            for path in paths
            for part in reader.read_parts(Path(path))
        )


def _read_other_formats(dataset: Dataset, layout: DatasetLayout) -> Iterator[tuple[str, Dataset]]:
    """Yield the name and the labels of each other format in the directory."""
    layout = layout.copy_for_probing({"voc": ".xml", "labelme": ".json"}.get(str(dataset.format)))
    # The rows of a track file may also parse as those of another text format.
    is_track_file = str(dataset.format).endswith("mot")
    for format_name in DATASET_FORMATS:
        if is_track_file and format_name in CANDIDATE_FORMATS[".txt"] and not layout.image_paths:
            continue
        module = get_format_module(format_name)
        recognizes = module.has_label_files if format_name == "yolo" else module.is_format
        with suppress(UavcvError):  # Its images are reported as unlabeled instead.
            if format_name != dataset.format and recognizes(layout):
                yield format_name, module.read_dataset(layout)
    labeled_images = {sample.image for sample in dataset.samples if len(sample.objects)}
    if labeled_images.issuperset(layout.image_paths):
        return
    for path in (*list_tables(layout), *layout.list_files(".geojson")):
        with suppress(UavcvError):
            other = LabelReader(images=layout.images, lenient=True, read_georef=False).read_dataset(
                Path(path)
            )
            yield get_format_suffix(Path(path))[1:], replace(other, format=None)


def resolve_source(source: LabelSource) -> LabelSource:
    """Return the extracted copy of a zipped dataset, and any other source unchanged."""
    return resolve_archive(source) if isinstance(source, Path) else source


def _normalize_classes(dataset: Dataset) -> Dataset:
    names = set(dataset.declared_classes).union(*(s.objects.labels for s in dataset.samples))
    changed_names = (name for name in sorted(names) if normalize_name(name) != name)
    return dataset.rename_classes({name.casefold(): normalize_name(name) for name in changed_names})


def _is_table(path: Path | str) -> bool:
    file, _ = vector_layers.split_layer_path(Path(path))
    return get_format_suffix(file) in TEXT_SUFFIXES + WORKBOOK_SUFFIXES


def _get_source_name(source: LabelSource) -> str:
    return str(source) if isinstance(source, Path) else "stdin"
