"""One directory per class. An image's class is read as one object that covers the image."""

import math

from uavcv.core.class_names import deduplicate_names
from uavcv.core.errors import UavcvError, format_names
from uavcv.imagery.files import get_path_prefix
from uavcv.labels import legend
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.coverage import build_unlabeled_defect
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.layout import IMAGE_DIRECTORIES, DatasetLayout, get_directory, parse_split_name
from uavcv.labels.output_names import sanitize_name
from uavcv.labels.rows import LabelRow

CAPABILITIES = frozenset[str]()


def _map_image_classes(layout: DatasetLayout) -> dict[str, str]:
    """Return the class of each labeled image: its first directory below any split directory."""
    start, classes = len(get_path_prefix(layout.root)), {}
    for path in layout.image_paths:
        directories = path[start:].split("/")[:-1]
        if directories and layout.infer_split(path) in (
            directories[0],
            parse_split_name(directories[0]) or "",
        ):
            directories = directories[1:]
        if (
            directories
            and directories[0].lower() not in IMAGE_DIRECTORIES
            and not parse_split_name(directories[0])
        ):
            classes[path] = directories[0]
    return classes


def is_format(layout: DatasetLayout) -> bool:
    classes = _map_image_classes(layout)
    has_class_list = bool(legend.read_class_list(layout.root))
    return len(set(classes.values())) > (0 if has_class_list else 1)


def read_dataset(layout: DatasetLayout) -> Dataset:
    builder, classes = DatasetBuilder(layout), _map_image_classes(layout)
    labeled_splits = set(map(layout.infer_split, classes))
    has_class_list = bool(legend.read_class_list(layout.root))
    defects = {}
    for path in layout.image_paths:
        split = layout.infer_split(path)
        if split and split not in labeled_splits and not has_class_list:
            directory = get_directory(path).rstrip("/")
            defects[split] = build_unlabeled_defect(directory, split, "has no class directories")
            continue
        entry = builder.add_image(path, path, split)
        if path in classes:
            builder.add_rows(
                entry,
                [(1, LabelRow((0, 0, *(entry.size or (0, 0))), classes[path]))],
                lambda row: row,
            )
    builder.defects += defects.values()
    return builder.build_dataset("folders")


def _get_class_name(sample: Sample) -> str | None:
    if len(names := deduplicate_names(sample.objects.labels)) > 1:
        raise UavcvError(
            f"{sample.image}: has the classes {format_names(names)};"
            " a class directory allows only one"
        )
    if names and (sanitize_name(names[0]) != names[0] or parse_split_name(names[0])):
        raise UavcvError(f"the class '{names[0]}' is not a valid directory name; pass --rename")
    return names[0] if names else None


def get_image_path(item: ExportItem) -> str:
    """Return the image's output path. An unlabeled image is outside the class directories."""
    if (label := _get_class_name(item.sample)) is None:
        return item.split_prefix + item.name.replace("/", "_")
    return f"{item.split_prefix}{label}/{item.name.removeprefix(f'{label}/')}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    for sample in export.dataset.samples:
        bounds = [0, 0, *(sample.size or (math.nan, math.nan))]
        export.losses["places"] += int((sample.objects.boxes != bounds).any(axis=1).sum())
    yield from legend.serialize_class_list(export.dataset)
