"""Label Studio's JSON, JSON-MIN, CSV and TSV exports, as one list of tasks."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from uavcv.core.errors import wrap_read_errors
from uavcv.core.inputs import suspend_tracking
from uavcv.labels import tables
from uavcv.labels.label_files import read_bytes, read_file_head
from uavcv.labels.layout import get_directory

Json = dict[str, Any]

_TASK_SIGNATURE = (
    rb'"data"\s*:\s*\{',
    rb'"(?:annotations|completions|predictions|result)"\s*:\s*\[',
)
_SHAPE_KEYS = ("x", "y", "width", "height", "radiusX", "points", "vertices", "rle")
_MIN_SIGNATURE = (rb"\A\W*\[", rb'"annotation_id"', rb'"(?:annotator|lead_time|original_width)"')


@suspend_tracking()
def is_export(path: str) -> bool:
    if not path.lower().endswith(".json"):
        return tables.has_header(path, _is_header)
    if not re.search(rb'\A\W*\[\s*\{|"(?:result|data)"\s*:', read_file_head(path)):
        return False
    text = read_bytes(path)
    return any(
        all(re.search(pattern, text) for pattern in signature)
        for signature in (_TASK_SIGNATURE, _MIN_SIGNATURE)
    )


def _is_header(names: list[str]) -> bool:
    return {"annotation_id", "annotator", "lead_time"} <= set(map(_to_key, names))


def _to_key(column_name: str) -> str:
    return column_name.lower().replace(" ", "_")


def load_tasks(paths: list[str]) -> Iterator[tuple[str, Json]]:
    """Yield each task with its file. The records of one task's annotations are merged."""
    tasks: dict[Any, tuple[str, Json]] = {}
    for path in paths:
        with wrap_read_errors(path, "a Label Studio export"):
            for record in _load_records(path):
                if isinstance(record.get("data"), dict):
                    tasks[len(tasks)] = path, record
                    continue
                # Cloud storage has a file for each annotation, and JSON-MIN a record.
                is_stored = isinstance(record.get("task"), dict)
                task = record["task"] if is_stored else {"id": record.get("id"), "data": record}
                scope = get_directory(path) if is_stored else path
                key = (scope, task["id"]) if task.get("id") else len(tasks)
                _, task = tasks.setdefault(key, (path, task | {"annotations": []}))
                annotations = task["annotations"]
                if is_stored or record.get("annotation_id"):
                    annotations.append(record if is_stored else _expand_annotation(record))
                    annotations.sort(key=lambda annotation: int(float(annotation["id"])))
    yield from tasks.values()


def _load_records(path: str) -> list[Json]:
    if path.lower().endswith(".json"):
        document = orjson.loads(read_bytes(path).decode("utf-8-sig"))
        return document if isinstance(document, list) else [document]
    if (table := tables.read_table(Path(path), _is_header)) is None:
        raise ValueError("no line names the columns annotation_id, annotator and lead_time")
    return [
        {
            _to_key(name): orjson.loads(text) if re.match(r"\[\s*\{", text) else text
            for name, text in zip(table.names, cells, strict=False)
        }
        for _, cells in table.rows
    ]


def _expand_annotation(record: Json) -> Json:
    """Restore the results of a flat record, which has no region ids.

    A shape and its label are separate values with equal coordinates, if their controls differ.
    """
    results = []
    for name, values in record.items():
        occurrences = Counter[bytes]()
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict) and "original_width" in value:
                shape = orjson.dumps([value.get(key) for key in _SHAPE_KEYS])
                occurrences[shape] += 1
                region_id = (shape, occurrences[shape])
                results.append(value | {"id": region_id, "from_name": name, "value": value})
    return {"id": record["annotation_id"], "result": results}
