"""One module per dataset format.

A readable format defines `is_format(layout)` and `read_dataset(layout)`. A writable format defines
`CAPABILITIES`, the information that it can store; `get_image_path(item)`, an image's output path;
and `write_dataset(export)`. A long writer has its own module, which may also define
`serialize_label_file(export)`, for one file without images.
"""

from importlib import import_module
from typing import Any

FORMAT_MODULES = {
    "coco": "uavcv.labels.formats.coco",
    "createml": "uavcv.labels.formats.createml",
    "csv": "uavcv.labels.formats.csv",
    "cvat": "uavcv.labels.formats.cvat",
    "dota": "uavcv.labels.formats.dota",
    "folders": "uavcv.labels.formats.class_directories",
    "geojson": "uavcv.labels.formats.geojson",
    "labelme": "uavcv.labels.formats.labelme",
    "labelstudio": "uavcv.labels.formats.labelstudio",
    "masks": "uavcv.labels.formats.masks",
    "mot": "uavcv.labels.formats.mot",
    "rasters": "uavcv.labels.formats.class_rasters",
    "visdrone": "uavcv.labels.formats.visdrone",
    "visdrone-mot": "uavcv.labels.formats.visdrone_mot",
    "voc": "uavcv.labels.formats.voc",
    "yolo": "uavcv.labels.formats.yolo",
    "yolo-obb": "uavcv.labels.formats.yolo_obb",
}
_WRITER_MODULES = FORMAT_MODULES | {
    "coco": "uavcv.labels.formats.coco_writer",
    "coco-instances": "uavcv.labels.formats.coco_instances",
    "cvat": "uavcv.labels.formats.cvat_writer",
    "labelstudio": "uavcv.labels.formats.labelstudio_writer",
    "voc": "uavcv.labels.formats.voc_writer",
    "voc-devkit": "uavcv.labels.formats.voc_devkit",
    "yolo": "uavcv.labels.formats.yolo_writer",
}


def get_format_module(name: str) -> Any:
    """Import the module of a format, given its `--from` name."""
    return import_module(FORMAT_MODULES[name])


def get_writer_module(name: str) -> Any:
    """Import the module that writes a format, given its `--to` name."""
    return import_module(_WRITER_MODULES[name])
