"""Writes COCO in the original dataset's layout, which CVAT and Datumaro's `coco` require."""

from uavcv.labels.export import DEFAULT_SPLIT, DatasetExport, ExportItem, OutputFiles
from uavcv.labels.formats import coco_writer
from uavcv.labels.formats.coco_documents import build_location_keys

CAPABILITIES = coco_writer.CAPABILITIES


def get_image_path(item: ExportItem) -> str:
    return f"images/{item.sample.split or DEFAULT_SPLIT}/{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    for prefix, items in export.group_by_split().items():
        keys = [build_location_keys(f"../{get_image_path(i)}", i.sample.split) for i in items]
        path = f"annotations/instances_{prefix[:-1] or DEFAULT_SPLIT}.json"
        yield path, coco_writer.serialize_document(export, items, keys, has_images=True)
