"""Conversion of features to batches of columns, for formats whose header lists every property."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import orjson

from uavcv.core.boxes import Array
from uavcv.core.detections import Feature
from uavcv.core.forks import imap_forked
from uavcv.core.spreadsheet import to_text
from uavcv.labels.record_lines import parse_columns
from uavcv.labels.vector import to_shapes

Columns = dict[str, list[Any]]
Record = Feature | bytes
"""A feature, or its line of JSON."""
Geometries = list[bytes | None]
"""Little-endian WKB."""

_BATCH_SIZE = 1000
_LINES_PER_PARSED_RECORD = 5  # In time and memory.
_MAX_MEMORY_BYTES = 2**24


def parse_record(record: Record) -> Feature:
    return orjson.loads(record) if isinstance(record, bytes) else record


def to_columns(records: Sequence[Any], box_as_text: bool = False) -> tuple[Columns, Array]:
    """Return properties by column, and geometries as (N, 5, 2) rings if possible, else as shapes.

    `box_as_text` allows `box` to be left as JSON text.
    """
    if set(map(type, records)) == {bytes} and (result := parse_columns(records, box_as_text)):
        return result
    features = list(map(parse_record, records))
    rows = [feature["properties"] for feature in features]
    names = dict.fromkeys(chain.from_iterable(rows))
    shapes = to_shapes(feature["geometry"] for feature in features)
    return {name: [row.get(name) for row in rows] for name in names}, shapes


def to_texts(values: list[Any]) -> list[str | None]:
    return [None if value is None else to_text(value) for value in values]


def _encode_lists(values: list[Any]) -> list[Any]:
    """Encode flat lists, such as boxes, in one call, since each call to orjson has a fixed cost."""
    texts = orjson.dumps(values)[1:-1].decode().replace("],[", "]\n[").split("\n")
    return texts if len(texts) == len(values) else to_texts(values)


class _EncodedBatch(NamedTuple):
    content: bytes
    types: dict[str, set[type]]
    geometry_codes: set[int]
    row_count: int


def _encode_batch(columns: Columns, geometries: Geometries) -> _EncodedBatch:
    column_types = {}
    for name, values in columns.items():
        types = set(map(type, values))
        if not types <= {str, int, float, bool, type(None)}:
            columns[name] = _encode_lists(values) if types == {list} else to_texts(values)
        elif int in types and any(type(v) is int and abs(v) >= 2**63 for v in values):
            columns[name] = [str(v) if type(v) is int else v for v in values]
            types.add(str)
        column_types[name] = types - {type(None)}
    content, codes = msgspec.msgpack.encode((columns, geometries)), {g[1] for g in geometries if g}
    return _EncodedBatch(content, column_types, codes, len(geometries))


class ColumnSpool:
    """Batches of columns in a temporary file, and the types that each column contains."""

    def __init__(self, file: IO[bytes], leading_names: Iterable[str]) -> None:
        self._file, self._batch_sizes = file, list[int]()
        self.row_count = 0
        self.types = defaultdict[str, set[type]](set, {name: set() for name in leading_names})
        """By column, in order of appearance. Lists and objects are stored as JSON text."""
        self.geometry_codes = set[int]()
        """The WKB types."""

    def extend(
        self,
        records: Iterable[Record],
        convert: Callable[[Sequence[Record]], tuple[Columns, Geometries]],
        fork: bool,
    ) -> None:
        """Append `records` in batches. With `fork`, `convert` must have no side effects."""
        for batch in imap_forked(
            lambda batch: _encode_batch(*convert(batch)),
            batched(records, _BATCH_SIZE, strict=False),
            lambda batch: len(batch) * (1 if type(batch[0]) is bytes else _LINES_PER_PARSED_RECORD),
            fork,
        ):
            for name, types in batch.types.items():
                self.types[name] |= types
            self.geometry_codes |= batch.geometry_codes
            self.row_count += batch.row_count
            self._batch_sizes.append(self._file.write(batch.content))

    def __iter__(self) -> Iterator[tuple[Columns, Geometries]]:
        """Yield each batch with every column, and its geometries."""
        return map(self._decode_batch, self._read_batches())

    def map_columns(self, function: Callable[[Columns], bytes]) -> Iterator[bytes]:
        """Yield `function` of each batch's columns. It must have no side effects."""
        return imap_forked(
            lambda content: function(self._decode_batch(content)[0]),
            self._read_batches(),
            lambda content: _BATCH_SIZE,
        )

    def _read_batches(self) -> Iterator[bytes]:
        self._file.seek(0)
        return map(self._file.read, self._batch_sizes)

    def _decode_batch(self, content: bytes) -> tuple[Columns, Geometries]:
        columns, geometries = msgspec.msgpack.decode(content)
        nulls = [None] * len(geometries)
        return {name: columns.get(name, nulls) for name in self.types}, geometries


@contextmanager
def open_spool(output_path: Path, leading_names: Iterable[str]) -> Iterator[ColumnSpool]:
    """Spool beside `output_path`, since the temporary directory may be in memory."""
    with tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(output_path.parent)) as file:
        yield ColumnSpool(file, leading_names)
