"""Directory watching that emits each file once it is completely written."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from uavcv.core.errors import UavcvError, describe_error, warn
from uavcv.imagery.files import get_path_prefix, is_raw, open_image, walk_file_names
from uavcv.labels.stream import SUFFIXES

FileSignature = tuple[int, int]
"""A file's size in bytes and mtime in nanoseconds."""
PREVIEW_DIRECTORY = "previews"
"""The destination's subdirectory for previews, which are sent before the full images."""
_RESCAN_INTERVAL_S, _STALL_WARNING_S = 5, 60
_END_MARKERS = (b"\xff\xd9", b"IEND\xaeB`\x82")


def get_versioned_name(name: str, version: int) -> str:
    """Return the path, relative to a destination, of a version of the file `name`.

    >>> get_versioned_name("a/b.jpg", 1), get_versioned_name("a/b.jpg", 2)
    ('a/b.jpg', 'version-2/a/b.jpg')
    """
    return name if version == 1 else f"version-{version}/{name}"


def get_version_directory(path: Path, root: Path) -> Path | None:
    """Return the innermost `version-N` directory below `root` that contains `path`, if any."""
    parents = path.relative_to(root).parents
    return next((root / p for p in parents if re.fullmatch(r"version-\d+", p.name)), None)


def get_file_signature(path: str | Path) -> FileSignature:
    stat_result = os.stat(path)
    return stat_result.st_size, stat_result.st_mtime_ns


def is_being_written(path: str | Path) -> bool | None:
    """Return whether a process has `path` open for writing; None unless on Linux and its owner."""
    if sys.platform != "linux":
        return None
    import fcntl

    with open(path, "rb", buffering=0) as file:
        try:  # A read lease fails while there is a writer. Closing the file releases it.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGURG is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return True if isinstance(error, BlockingIOError) else None
    return False


def validate_image(path: str) -> bool:
    """Raise if the image is truncated. Return whether an end marker proves it complete."""
    with open_image(Path(path)) as image, open(path, "rb") as file:
        image.check_complete()
        file.seek(max(0, os.path.getsize(path) - 8))
        return not is_raw(path) and file.read().endswith(_END_MARKERS)


@dataclass
class DirectoryWatcher:
    directory: Path
    path_filter: Callable[[str], bool]
    validate: Callable[[str], bool] = lambda path: True
    """Has the same contract as `validate_image`."""
    debounce_s: float = 2
    """How long a file must be unchanged if `validate` cannot prove it complete."""
    emitted: dict[str, FileSignature] = field(default_factory=dict)
    pending: dict[str, tuple[FileSignature, float, str]] = field(default_factory=dict)
    """Each pending file's signature, the time of its last change, and why it is not ready."""
    directory_errors: list[str] = field(default_factory=list)
    """A message for each subdirectory that the last scan could not read."""

    @property
    def errors(self) -> list[str]:
        """A message for each file or subdirectory that has not been emitted."""
        return [*self.directory_errors, *(reason for _, _, reason in self.pending.values())]

    def iter_existing(self) -> Iterator[str]:
        """Yield the existing files. Those that do not become ready remain in `pending`."""
        yield from self._iter_ready(self._list_files())
        deadline = time.monotonic() + self.debounce_s + 0.1
        while self.pending and time.monotonic() < deadline:
            time.sleep(0.05)
            yield from self._iter_ready([])

    def watch_batches(self) -> Iterator[list[str]]:
        """Yield files as they become ready, and an empty list several times a second when idle."""
        import watchfiles

        events = watchfiles.watch(
            self.directory,
            watch_filter=None,
            debounce=20,
            step=3,
            rust_timeout=200,
            yield_on_timeout=True,
        )
        yield list(self._iter_ready(self._list_files()))
        root, next_scan_time = os.path.abspath(self.directory), 0.0
        for changes in events:
            paths = sorted(Path(os.path.relpath(path, root)) for _, path in changes)
            visible_paths = (path for path in paths if not any(map(_is_hidden, path.parts)))
            names = [(self.directory / path).as_posix() for path in visible_paths]
            # Events can be lost, and network file systems emit none.
            if time.monotonic() > next_scan_time:
                names, next_scan_time = self._list_files(), time.monotonic() + _RESCAN_INTERVAL_S
            yield list(self._iter_ready(names))
            for message in self.directory_errors:
                warn(f"{message}; retrying every {_RESCAN_INTERVAL_S} s")
            for _, stable_since, reason in self.pending.values():
                if time.monotonic() - stable_since > _STALL_WARNING_S:
                    warn(f"{reason}; it will be emitted once it is complete")

    def _list_files(self) -> list[str]:
        if not self.directory.is_dir():
            raise UavcvError(f"{self.directory}: is not a directory")
        self.directory_errors = []
        names = list(self._scan_directory(self.directory, {os.path.realpath(self.directory)}))
        self.emitted = {name: self.emitted[name] for name in names if name in self.emitted}
        return names

    def _scan_directory(self, directory: Path, visited: set[str]) -> Iterator[str]:
        """Like `names_below`, but continues after a subdirectory that cannot be read."""
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except FileNotFoundError:  # It was removed during the scan.
            return
        except OSError as error:
            self.directory_errors.append(f"{directory}: cannot be read: {describe_error(error)}")
            return
        prefix = get_path_prefix(directory)
        for entry in (entry for entry in entries if not _is_hidden(entry.name)):
            if not entry.is_dir():
                yield prefix + entry.name
            elif (real_path := os.path.realpath(entry)) not in visited:
                visited.add(real_path)
                yield from self._scan_directory(directory / entry.name, visited)

    def _iter_ready(self, names: list[str]) -> Iterator[str]:
        for name in filter(self.path_filter, dict.fromkeys([*self.pending, *names])):
            previous = self.pending.pop(name, None)
            with suppress(FileNotFoundError, IsADirectoryError):
                if (signature := get_file_signature(name)) == self.emitted.get(name):
                    continue
                stable_since = (
                    previous[1] if previous and previous[0] == signature else time.monotonic()
                )
                if reason := self._get_pending_reason(name, signature, stable_since):
                    self.pending[name] = signature, stable_since, reason
                else:
                    self.emitted[name] = signature
                    yield name

    def _get_pending_reason(
        self, name: str, signature: FileSignature, stable_since: float
    ) -> str | None:
        try:
            if is_being_written(name):
                return f"{name}: is still being written"
            is_complete = self.validate(name)
        except UavcvError as error:
            return str(error)
        except PermissionError as error:
            return f"{name}: cannot be read: {describe_error(error)}"
        age_s = time.monotonic() - stable_since
        is_ready = (is_complete or age_s >= self.debounce_s) and get_file_signature(
            name
        ) == signature
        return None if is_ready else f"{name}: is still changing"


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_completed_images(results: Path) -> dict[str, FileSignature]:
    """Return the unchanged images that have status `ok` in a stream or a directory of streams.

    A line truncated by a crash is ignored, so its image is processed again.
    """
    completed = {}
    streams = walk_file_names(results) if results.is_dir() else [str(results)] * results.exists()
    for stream in (name for name in streams if name.endswith(SUFFIXES)):
        with open(stream, "rb") as file:
            written_ns = get_file_signature(stream)[1]
            for line in (line for line in file if b'"picture"' in line):
                with suppress(ValueError, KeyError, TypeError, OSError):
                    metadata = orjson.loads(line)["properties"]
                    signature = get_file_signature(metadata["image"])
                    # The camera's clock may be wrong, so compare ctime instead of mtime.
                    if (
                        metadata["status"] == "ok"
                        and os.stat(metadata["image"]).st_ctime_ns <= written_ns
                    ):
                        completed[metadata["image"]] = signature
    return completed
