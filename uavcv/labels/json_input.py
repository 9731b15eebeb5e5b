"""Reading JSON of unknown content from a file or a pipe: a stream, GeoJSON or COCO."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO

import orjson

from uavcv.labels import stream, vector
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.formats import get_format_module
from uavcv.labels.layout import DatasetLayout

_PADDING_PATTERN = re.compile(f"[{stream.PADDING}]*")


def read_json(
    file: BinaryIO, name: str, layout: DatasetLayout, ground_truth: Dataset | None
) -> Dataset | Iterator[Sample]:
    """Read a stream lazily, and any other JSON whole. `ground_truth` resolves COCO ids."""
    head, first_line = bytearray(), ""
    while not first_line and (line := file.readline()):
        head += line
        first_line = line.decode().strip(stream.PADDING)
    with suppress(orjson.JSONDecodeError, AttributeError):
        first_record = orjson.loads(first_line)
        if first_record.get("type") == "Feature" and "crs" not in first_record:
            return stream.read_stream(file, name, bytes(head))
    with file:
        documents = _parse_documents((head + file.read()).decode("utf-8-sig"))
    match documents:
        case [{"images": _, "categories": _} as document]:
            return get_format_module("coco").from_document(document, layout.path.as_posix(), layout)
        case [[{"annotation_id": _} | {"annotations": list()} | {"predictions": list()}, *_]]:
            raise ValueError("it is a Label Studio or CreateML export; pass it as a .json file")
        case [[{"image_id": _}, *_] as results]:
            from uavcv.labels.formats import coco_results

            return coco_results.from_results(results, name, ground_truth)
    return stream.group_features(chain.from_iterable(map(_extract_features, documents)), name)


def _parse_documents(text: str) -> list[Any]:
    """Parse concatenated JSON documents, as jq prints them without -c."""
    documents, decoder, position = [], json.JSONDecoder(), 0
    while (padding := _PADDING_PATTERN.match(text, position)) and padding.end() < len(text):
        document, position = decoder.raw_decode(text, padding.end())
        documents.append(document)
    return documents


def _extract_features(document: Any) -> list[Any]:
    match document:
        case {"type": "FeatureCollection"}:
            return vector.reproject_to_wgs84(document["features"], document.get("crs"))
        case {"type": "Feature"}:
            return vector.reproject_to_wgs84([document], document.pop("crs", None))
        case {"type": str(), "coordinates": _} | {"type": "GeometryCollection"}:
            crs = document.pop("crs", None)
            return vector.reproject_to_wgs84([{"type": "Feature", "geometry": document}], crs)
        case list():
            return document
    return [document]
