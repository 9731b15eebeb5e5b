"""The object stream: one Feature per line, and a metadata record after each image.

A line that is known not to be the last ends in a continuation marker, so a stream that ends in one
was truncated. The marker is JSON white space: other readers ignore it, and jq, which may drop the
metadata records, drops it too. The first line begins with `START`, which a command may write before
it starts processing, so a stream that contains only `START` indicates a killed command.
"""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched, chain, tee
from typing import Any, BinaryIO, NamedTuple, cast

import orjson

from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.core.forks import imap_forked
from uavcv.core.serialization import check_version
from uavcv.labels.dataset import Sample, SampleMetadata
from uavcv.labels.features import PART_SIZE, build_features
from uavcv.labels.record_lines import (
    BOX_ROW,
    MAX_NESTING_DEPTH,
    decode_box_columns,
    from_box_columns,
)
from uavcv.labels.records import HAS_SUCCESSOR, from_features, to_metadata_feature

VERSION = 1
"""A metadata record states the version only if it is not 1."""
SUFFIXES = (".geojsonl", ".geojsons", ".jsonl", ".ndjson")
PADDING = "\x1e\ufeff \t\r\n"
"""Characters allowed around a record: RFC 8142's separator, a byte-order mark, white space."""
START = b" "
_CONTINUATION = b" \t"
_BLOCK_SIZE = 2**16  # Its records stay in the CPU cache.
_TYPICAL_LINE_BYTES = 256
_EMPTY_RESULT: SampleMetadata = {"kind": "picture", "image": None, "status": "ok"}


class _BoxRun(NamedTuple):
    image: str
    labels: list[str]
    values: bytes
    lines: list[bytes]


def serialize_features(features: Iterable[Feature]) -> Iterator[bytes]:
    return (orjson.dumps(item, option=orjson.OPT_APPEND_NEWLINE) for item in features)


def mark_successors(parts: Iterable[Sample], image_count: int) -> Iterator[Sample]:
    """Mark every image but the last, so that a reader detects truncation between two images."""
    completed_count = 0
    for part in parts:
        completed_count += bool(part.metadata)
        yield part.with_metadata(**{HAS_SUCCESSOR: True}) if completed_count < image_count else part


def write_stream(parts: Iterable[Sample], sink: BinaryIO, start_early: bool = False) -> bool:
    """Write and flush each part, so that the next command can process images incrementally.

    `start_early` is for `parts` that cannot be empty. Returns whether any line was written.
    """
    continuation = _CONTINUATION + b"\n"
    has_lines = has_successor = False
    if start_early:
        sink.write(START)
        sink.flush()
    for part in parts:
        if not (start_early or has_lines) and (part.metadata or len(part.objects)):
            sink.write(START)
        line_end = continuation if part.metadata else b"\n"
        for lines in _serialize_objects(part):
            sink.write(line_end.join([*lines, b""]))
            has_lines, has_successor = True, False
        if part.metadata:
            has_lines, has_successor = True, bool(part.metadata.get(HAS_SUCCESSOR))
            line_end = continuation if has_successor else b"\n"
            sink.write(orjson.dumps(to_metadata_feature(part)) + line_end)
        sink.flush()
    if has_successor:  # The command dropped the images that followed.
        write_empty_result(sink)
    return has_lines


def get_current_lines(part: Sample) -> list[bytes]:
    """Return the lines that were read, or an empty list if the records may have changed."""
    lines = part.objects.record_lines
    if lines and not part.georef and orjson.loads(lines[0])["properties"]["image"] == part.image:
        return lines
    return []


def _serialize_objects(part: Sample) -> Iterable[Iterable[bytes]]:
    """Return batches of lines."""
    if lines := get_current_lines(part):
        return [lines]
    features = build_features(part.objects, part.image, part.georef, None, as_json=True)
    texts = map(partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY), features)
    return batched(texts, PART_SIZE, strict=False)


def write_empty_result(sink: BinaryIO) -> None:
    """Write a metadata record without an image, which marks the stream as complete."""
    sink.writelines(serialize_features([to_metadata_feature(Sample(None, metadata=_EMPTY_RESULT))]))


def read_stream(file: BinaryIO, name: str, head: bytes = b"") -> Iterator[Sample]:
    """Yield the samples of `file`, of which `head` has been read already."""
    return group_features(_parse_lines(_read_blocks(file, head), name, file.seekable()), name)


def _read_blocks(file: BinaryIO, head: bytes) -> Iterator[bytes]:
    """Yield the complete lines that are available, and last any unterminated line."""
    pending: list[bytes] = []
    for chunk in chain([head], iter(partial(file.read1, _BLOCK_SIZE), b"")):  # type: ignore[attr-defined]
        if end := chunk.rfind(b"\n") + 1:
            yield b"".join([*pending, memoryview(chunk)[:end]])
            pending.clear()
        pending.append(chunk[end:])
    yield b"".join(pending)


def _parse_lines(blocks: Iterable[bytes], name: str, fork: bool) -> Iterator[Any]:
    """Yield a `_BoxRun` for consecutive box records of one image, and a dict for other lines.

    With `fork`, children decode the blocks of a large input, which is read ahead.
    """
    line_count, is_continued = 0, False
    blocks, blocks_ahead = tee(blocks)
    decoded = imap_forked(
        lambda block: decode_box_columns(_split_lines(block)[1]),
        blocks_ahead,
        lambda block: 1 + len(block) // _TYPICAL_LINE_BYTES,
        fork,
    )
    for (runs, labels, values), block in zip(decoded, blocks, strict=True):
        if not block.isascii():
            block.decode()  # msgspec does not validate the strings that it skips.
        (lines, texts), stop = _split_lines(block), 0
        for image, count in runs:
            start, stop = stop, stop + count
            if image:
                is_continued = _is_continued(lines[stop - 1])
                run_values = values[start * BOX_ROW.size : stop * BOX_ROW.size]
                yield _BoxRun(image, labels[start:stop], run_values, texts[start:stop])
                continue
            for index in range(start, stop):
                if not (text := texts[index].decode().strip(PADDING)):
                    continue
                try:
                    feature = orjson.loads(text)
                except orjson.JSONDecodeError as error:
                    is_complete = lines[index].endswith(b"\n")
                    reason = f"is not JSON ({error.msg})" if is_complete else "is truncated"
                    raise UavcvError(
                        f"{name}: line {line_count + index + 1} {reason}; regenerate the stream"
                    ) from error
                is_continued = _is_continued(lines[index])
                if (
                    is_continued
                    and '"picture"' in text
                    and _is_metadata_record(properties := _validate_feature(feature))
                ):
                    properties[HAS_SUCCESSOR] = True
                yield feature
        line_count += len(lines)
    if is_continued:
        raise UavcvError(
            f"{name}: is truncated after line {line_count}; regenerate the stream,"
            " or if lines were removed on purpose, pass it through jq -c"
        )


def _split_lines(block: bytes) -> tuple[list[bytes], list[bytes]]:
    """Return the lines, with and without their surrounding white space."""
    lines = io.BytesIO(block).readlines()  # Faster than `split` and `splitlines`.
    return lines, list(map(bytes.strip, lines))


def _is_continued(line: bytes) -> bool:
    return line.rstrip(b"\r\n").endswith(_CONTINUATION)


def group_features(features: Iterable[Any], name: str) -> Iterator[Sample]:
    """Group features into samples, yielding each when its metadata record is read.

    A corrupt stream ends with a failed sample, so the preceding samples remain usable.
    """
    records: list[Any] = []  # A dict, or the label of a box record.
    lines: list[bytes | None] = []  # None where the record is a dict.
    values = bytearray()
    image: str | None = None
    last_frame: str | None = None
    is_complete: dict[str | None, bool] = {}  # Whether each image's metadata record was read.

    def flush_part(metadata: dict[str, Any]) -> Sample:
        rows, row_bytes = slice(PART_SIZE), slice(PART_SIZE * BOX_ROW.size)
        sample = _build_sample(image, records[rows], lines[rows], values[row_bytes], metadata)
        del records[rows], lines[rows], values[row_bytes]
        return sample

    try:
        with wrap_read_errors(name, "objects"):
            for item in features:
                is_run = isinstance(item, _BoxRun)
                properties = {"image": item.image} if is_run else _validate_feature(item)
                is_metadata = _is_metadata_record(properties)
                if is_metadata and properties == _EMPTY_RESULT:
                    continue
                if records and properties.get("image") != image:
                    yield flush_part({})
                if is_metadata and last_frame:  # An endless video must not grow the dict.
                    is_complete.pop(last_frame, None)
                image = properties.get("image")
                last_frame = image if is_metadata and "#" in (image or "") else last_frame
                is_complete[image] = is_metadata or is_complete.get(image, False)
                if is_metadata:
                    yield flush_part(properties)
                    continue
                records += item.labels if is_run else [item]
                values += item.values if is_run else bytes(BOX_ROW.size)
                lines += item.lines if is_run else [None]
                while len(records) > PART_SIZE:
                    yield flush_part({})
            if records:
                yield flush_part({})
    except UavcvError as error:
        yield Sample.from_error(None if is_complete.get(image) else image, error)
        return
    if any(is_complete.values()):
        for image in (
            image for image, has_metadata in is_complete.items() if image and not has_metadata
        ):
            yield Sample.from_error(
                image, f"{name}: is truncated in {image}; regenerate the stream"
            )


def _build_sample(
    image: str | None,
    records: list[Any],
    lines: list[Any],
    values: bytearray,
    metadata: dict[str, Any],
) -> Sample:
    if lines and all(lines) and (objects := from_box_columns(records, values, lines)):
        _check_values([], metadata)
        first_split = orjson.loads(lines[0])["properties"].get("split")
    else:
        features = [
            orjson.loads(line) if line else r for r, line in zip(records, lines, strict=True)
        ]
        _check_values(features, metadata)
        objects = from_features(features)
        first_split = features and features[0]["properties"].get("split")
    split = metadata.pop("split", None) or first_split
    split = split if isinstance(split, str) else None
    return Sample(image, objects, cast("SampleMetadata", metadata), split=split)


def _is_metadata_record(properties: dict[str, Any]) -> bool:
    return properties.get("kind") == "picture" and "label" not in properties


def _check_values(features: list[Feature], metadata: dict[str, Any]) -> None:
    """Reject what could not be written as valid GeoJSON. One orjson call checks a whole batch."""
    geometries = [feature.get("geometry") or {} for feature in features]
    if not all(isinstance(geometry, dict) for geometry in geometries):
        raise ValueError("a geometry is not a GeoJSON object")
    try:
        orjson.dumps([metadata, *(feature["properties"] for feature in features)], default=str)
        coordinates = orjson.dumps(list(_iterate_coordinates(geometries)))
    except orjson.JSONEncodeError as error:
        if "Recursion" not in str(error):
            raise
        raise ValueError(f"a value is nested more than {MAX_NESTING_DEPTH} levels deep") from None
    if b'"' in coordinates or b"null" in coordinates:
        raise ValueError("a geometry has coordinates that are strings or null; expected numbers")
    if b'"' in orjson.dumps([feature["properties"].get("box") or None for feature in features]):
        raise ValueError("a box is not a list of four numbers")


def _iterate_coordinates(geometries: list[Any]) -> Iterator[Any]:
    for geometry in geometries:
        yield geometry.get("coordinates") or []
        if "geometries" in geometry:
            yield from _iterate_coordinates(geometry["geometries"])


def _validate_feature(feature: Any) -> dict[str, Any]:
    if not isinstance(feature, dict) or feature.get("type") != "Feature":
        raise ValueError("a record is not a GeoJSON Feature")
    properties = feature["properties"] = feature.get("properties") or {}
    if not isinstance(properties.get("image") or "", str):
        raise ValueError("an 'image' is not a path")
    if properties.get("kind") == "picture":
        check_version(properties.get("version", VERSION), VERSION)
    return properties
