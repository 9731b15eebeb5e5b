"""Input arguments and `-o` handling shared by the commands."""

import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared.gis_options import get_output_geometry
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, UsageError
from uavcv.core.inputs import registry
from uavcv.core.output import (
    PARTIAL_SUFFIX,
    check_distinct_files,
    check_format,
    check_replaceable,
    write_atomically,
)
from uavcv.core.output_directory import OutputDirectory
from uavcv.imagery.files import FrameInterval, ImageSource, find_images
from uavcv.labels import stream
from uavcv.labels import write as writers
from uavcv.labels.dataset import Sample
from uavcv.labels.read import LabelReader, LabelSource
from uavcv.labels.vector_layers import split_layer_path
from uavcv.labels.write import is_directory as is_directory


class _Stdin(io.RawIOBase):
    """A stdin reader that records empty input, which must not clear an existing output."""

    _prefix = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = os.read(sys.stdin.fileno(), len(buffer))
        buffer[: len(data)] = data
        self._prefix += data[: 2 - len(self._prefix)]
        registry.is_stdin_empty = not self._prefix
        if not data:
            _check_started("stdin", self._prefix)
        return len(data)


def _check_started(name: str, content: bytes) -> None:
    if content == stream.START:
        raise UavcvError(f"{name}: is truncated before its first record; regenerate the stream")


def find_image_sources(
    arguments: list[str], root: Path | None = None, skip: str = "-", every: str | None = None
) -> Iterator[ImageSource]:
    lines = map(os.fsdecode, io.BufferedReader(_Stdin())) if "-" in arguments else ()
    step = parsers.parse_frame_step(every)
    writers.check_not_input_image(Path(skip), map(Path, arguments))
    return find_images(
        arguments, lines, root, None if skip == "-" else Path(skip), step and FrameInterval(*step)
    )


def get_input_path(argument: str) -> Path:
    """Return the file that `argument` refers to. Stdin may be redirected from a file."""
    return Path("/dev/stdin") if argument == "-" else split_layer_path(Path(argument))[0]


def open_objects(argument: str) -> LabelSource:
    if argument != "-":
        with suppress(OSError):  # The reader reports it.
            if (path := Path(argument)).stat().st_size == len(stream.START):
                _check_started(argument, path.read_bytes())
        return Path(argument)
    if sys.stdin.isatty():
        raise UsageError("expected an object file, or objects piped to stdin; see --help")
    return io.BufferedReader(_Stdin(), 2**16)


def report_failures(parts: Iterable[Sample]) -> Iterator[Sample]:
    """Yield `parts` unchanged, and report the error of each failed image."""
    for part in parts:
        if part.error:
            console.report_error(part.error)
        yield part


def check_output(output: str, inputs: Iterable[str] = (), allow_directory: bool = False) -> None:
    """Validate `-o` for object output before any work starts."""
    if output != "-" and not (allow_directory and is_directory(output)):
        check_format(Path(output), writers.SUFFIXES)
        check_replaceable(Path(output))
        for name in inputs:
            check_distinct_files(Path(output), get_input_path(name))


def _finish_stream(has_lines: bool) -> None:
    """Write one line for an empty result in a pipe, to distinguish it from a crash."""
    mode = os.fstat(sys.stdout.fileno()).st_mode
    if not (has_lines or registry.is_stdin_empty) and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        stream.write_empty_result(sys.stdout.buffer)
    console.state.is_streaming = False


def write_samples(parts: Iterable[Sample], output: str) -> None:
    """Write objects to stdout, a directory, or a file (NAME.partial if any input failed)."""
    parts = stream.mark_successors(parts, console.state.image_count)
    if output == "-":
        parts = map(writers.reduce_to_centroids, parts) if console.state.centroids else parts
        start_early = console.state.image_count > 0
        return _finish_stream(
            stream.write_stream(report_failures(parts), sys.stdout.buffer, start_early)
        )
    if is_directory(output):
        directory, samples = OutputDirectory(Path(output)), report_failures(parts)
        for path in writers.write_directory(samples, directory, console.report_error):
            console.print_path(path)
        return None if console.state.failed else directory.write_manifest()
    with _open_output_file(output) as (temporary_path, suffix):
        writers.write_objects(
            report_failures(parts),
            temporary_path,
            suffix,
            existing_path=Path(output),
            geometry=get_output_geometry(output),
        )


def write_features(features: Iterable[Feature], output: str, layer: str = "zones") -> None:
    """Write zone or route features to stdout or a file, like `write_samples`."""
    if output == "-":
        has_lines = False
        for line in writers.serialize_geojson(features, True, get_output_geometry(output)):
            sys.stdout.buffer.write(line)
            has_lines = True
        if console.state.is_streaming and not console.state.failed:
            _finish_stream(has_lines)
        return
    with _open_output_file(output) as (temporary_path, suffix):
        writers.write_features(
            features, temporary_path, suffix, layer, Path(output), get_output_geometry(output)
        )


@contextmanager
def _open_output_file(output: str) -> Iterator[tuple[Path, str]]:
    with write_atomically(Path(output), lambda: not console.state.failed) as temporary_path:
        yield temporary_path, check_format(Path(output), writers.SUFFIXES)
    if console.state.failed:
        console.log_message(f"the other results are in {output}{PARTIAL_SUFFIX}")


def protect_labels(output: Path, reader: LabelReader, argument: str) -> None:
    """Raise if `output` is the label input or one of its files."""
    reader.check_not_input(output, Path("/dev/stdin" if argument == "-" else argument))
