"""A registry of the files that this process has read, which no output may replace.

After `start_tracking`, an audit hook records every file that Python opens for reading. Code that
passes a path to a native library, such as GDAL, calls `record_input` itself.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from uavcv.core.errors import UsageError

type FileId = tuple[int, int]
"""The device and inode numbers."""

# Training inspects and rewrites these, and checks them against --weights itself.
_CHECKPOINT_SUFFIXES = (".resume", ".pt", ".onnx")
_is_suspended = ContextVar("is_suspended", default=False)


@dataclass
class InputRegistry:
    is_tracking: bool = False
    paths_by_file_id: dict[FileId, tuple[str, ...]] = field(default_factory=dict)
    is_stdin_empty: bool = False
    """Whether objects were expected on stdin, and it ended after zero bytes."""

    def add(self, file_id: FileId, path: str) -> None:
        if path not in (paths := self.paths_by_file_id.get(file_id, ())):
            self.paths_by_file_id[file_id] = (*paths, path)


registry = InputRegistry()


def start_tracking() -> None:
    """Start an empty registry for one command. Library calls alone track nothing."""
    vars(registry).update(vars(InputRegistry(is_tracking=True)))
    _install_audit_hook()
    record_input("/dev/stdin")


@cache
def _install_audit_hook() -> None:
    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_CREAT):
                record_input(path)

    sys.addaudithook(record_open)


def record_input(path: str | bytes | os.PathLike[str]) -> None:
    """Protect `path` from outputs. A path that does not exist is ignored."""
    if not registry.is_tracking or _is_suspended.get():
        return
    if not (name := os.fsdecode(path)).endswith((".pyc", *_CHECKPOINT_SUFFIXES)):
        try:
            status = os.stat(name)  # noqa: PTH116
        except OSError, ValueError:
            return
        registry.add((status.st_dev, status.st_ino), name)


@contextmanager
def suspend_tracking() -> Iterator[None]:
    """Do not record this thread's reads, which only inspect an earlier output or a file's type."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def is_input(path: Path | str) -> bool:
    """Whether replacing or removing `path` would change a file that was read.

    Another hard link to an input is not an input: a rename over it leaves the input as it is.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return False
    for input_path in registry.paths_by_file_id.get((status.st_dev, status.st_ino), ()):
        with suppress(OSError):  # A temporary file was removed, and its inode reused.
            if Path(input_path).samefile(path) and (
                status.st_nlink == 1 or os.path.realpath(input_path) == os.path.realpath(path)
            ):
                return True
    return False


def check_not_input(target: Path | str) -> None:
    if is_input(target):
        raise UsageError(f"{target}: is also an input; write to another name")
