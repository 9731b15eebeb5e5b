"""Writes Pascal VOC in the challenge's layout, which torchvision, CVAT and Datumaro require."""

import orjson

from uavcv.core.detections import IGNORE_REGION_LABEL
from uavcv.labels import legend
from uavcv.labels.export import DEFAULT_SPLIT, DatasetExport, ExportItem, OutputFiles
from uavcv.labels.formats import voc_writer

CAPABILITIES = voc_writer.CAPABILITIES


def get_image_path(item: ExportItem) -> str:
    """Each split has a subdirectory, since two splits may have images of the same name."""
    return f"JPEGImages/{item.split_prefix}{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    files = voc_writer.serialize_files(
        export, "JPEGImages", lambda item: item.split_prefix + item.name
    )
    for item, content in files:
        yield f"Annotations/{item.split_prefix}{item.stem}.xml", content
    for prefix, items in export.group_by_split().items():
        image_ids = "".join(f"{prefix}{item.stem}\n" for item in items)
        yield f"ImageSets/Main/{prefix[:-1] or DEFAULT_SPLIT}.txt", image_ids.encode()
    yield from legend.serialize_class_list(export.dataset)
    # Without this file, Datumaro accepts only the challenge's twenty classes.
    labels = sorted(set(export.dataset.objects.labels) - {IGNORE_REGION_LABEL})
    names = list(dict.fromkeys([*export.dataset.classes, *labels]))
    yield "dataset_meta.json", orjson.dumps({"labels": names})
