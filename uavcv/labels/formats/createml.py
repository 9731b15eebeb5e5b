"""CreateML's JSON: a list of images, whose boxes have a center and a size. Read-only."""

import math
import re
from typing import Any

import orjson

from uavcv.core.errors import wrap_read_errors
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.label_files import read_bytes, read_file_head
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.rows import LabelRow

_IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "path")
_SIGNATURES = (
    rb"\A\W*\[\s*\{",
    rb'"annotations?"\s*:\s*\[\s*(?:\]|\{\s*"(?:label|coordinates|confidence|type)")',
    rb'"coordinates"\s*:\s*\{|\A[^{]*\{[^{]*"image(?:[fF]ilename)?"\s*:',
)


def _list_label_files(layout: DatasetLayout) -> list[str]:
    def is_export(head: bytes) -> bool:
        return all(re.search(signature, head) for signature in _SIGNATURES)

    return [path for path in layout.list_files(".json") if is_export(read_file_head(path))]


def is_format(layout: DatasetLayout) -> bool:
    return bool(_list_label_files(layout))


def read_dataset(layout: DatasetLayout) -> Dataset:
    builder = DatasetBuilder(layout, "annotation")
    for path in _list_label_files(layout):
        with wrap_read_errors(path, "CreateML"):
            split = layout.infer_split(path, by_file_name=not layout.find_image(path, path))
            for item in orjson.loads(read_bytes(path).decode("utf-8-sig")):
                name = next(filter(None, map(item.get, _IMAGE_KEYS)), None) or item["image"]
                annotations = item["annotation" if "annotation" in item else "annotations"] or []
                entry = builder.add_image(path, layout.resolve_image(path, name), split)
                rows = ((f"{n} of {name}", row) for n, row in enumerate(annotations, 1))
                builder.add_rows(entry, rows, _parse_annotation)
    builder.add_negatives()
    return builder.build_dataset("createml")


def _parse_annotation(annotation: dict[str, Any]) -> LabelRow:
    coordinates = annotation["coordinates"]
    x, y, width, height = (float(coordinates[key]) for key in ("x", "y", "width", "height"))
    if annotation["label"] is None or not (label := str(annotation["label"]).strip()):
        raise ValueError("it has no label")
    box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return LabelRow(box, label, float(annotation.get("confidence", math.nan)))
