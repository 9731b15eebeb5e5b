"""Atomic file output that never overwrites an input."""

import filecmp
import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from pathlib import Path

from uavcv.core.containers import (
    check_no_other_layers,
    check_shapefile_parts,
    list_shapefile_parts,
    move_shapefile_parts,
    zip_shapefile,
)
from uavcv.core.errors import UavcvError, UsageError, describe_error
from uavcv.core.inputs import check_not_input, is_input, registry, suspend_tracking

PARTIAL_SUFFIX = ".partial"
_PROBE_BYTES = 2**16


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix that identifies a file's format.

    >>> get_format_suffix(Path("Trees.GeoJSON.partial"))
    '.geojson'
    """
    return Path(path.name.removesuffix(PARTIAL_SUFFIX)).suffix.lower()


def check_format(target: Path, suffixes: tuple[str, ...]) -> str:
    if (suffix := get_format_suffix(target)) not in suffixes:
        raise UsageError(f"{target}: the name must end in one of {' '.join(suffixes)}")
    return suffix


def check_distinct_files(target: Path, source: Path) -> None:
    """Raise if `target` is the same file as the input `source`."""
    if target.exists() and source.exists() and target.samefile(source):
        raise UsageError(f"{target}: is also an input; write to another name")


@cache
def _get_temporary_prefix() -> str:
    """Return a prefix shared only by processes on the same machine and in one PID namespace."""
    identifiers = [os.uname().nodename] if os.name == "posix" else []
    with suppress(OSError):
        identifiers.append(str(Path("/proc/self/ns/pid").readlink()))
        identifiers.append(Path("/etc/machine-id").read_text())
    return f".uavcv-{hashlib.sha256(repr(identifiers).encode()).hexdigest()[:8]}-"


def make_temporary_name(suffix: str = "") -> str:
    return f"{_get_temporary_prefix()}{os.getpid()}-{secrets.token_hex(4)}{suffix}"


@lru_cache(4096)
def remove_orphaned_files(directory: Path) -> None:
    """Remove temporary files of killed runs. Those of other machines may still be in use."""
    pattern = re.compile(re.escape(_get_temporary_prefix()) + r"(\d{1,9})-[0-9a-f]{8}\b")
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if (match := pattern.match(entry.name)) and _has_exited(int(match[1])):
                with suppress(OSError):
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)


def _has_exited(pid: int) -> bool:
    try:
        if os.name == "posix":  # On Windows, any signal terminates the process.
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def check_disk_space(temporary_path: Path) -> None:
    """Append a probe to `temporary_path`, corrupting it, to raise OSError if the disk is full."""
    with temporary_path.open("ab") as file:
        file.write(bytes(_PROBE_BYTES))


@contextmanager
def _diagnose_disk_errors(list_temporary_paths: Callable[[], list[Path]]) -> Iterator[None]:
    """Raise the file system's error on a full disk, which few libraries' own exceptions report."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, UavcvError) or getattr(error, "errno", None)):
            for temporary_path in filter(Path.is_file, list_temporary_paths()):
                check_disk_space(temporary_path)
        raise


@contextmanager
def wrap_write_errors(target: Path | str) -> Iterator[None]:
    """Convert an OSError to a `UavcvError` that names `target`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UavcvError(f"{target}: cannot be written: {describe_error(error)}") from error


def check_replaceable(target: Path) -> None:
    """Raise if replacing `target` would lose data. Call it to fail before a long computation."""
    check_shapefile_parts(target)
    if target.exists() and not _is_internal(target):
        check_not_input(target)
        check_no_other_layers(target)


def _is_internal(target: Path) -> bool:
    """Whether `target` is a manifest or a cache entry, which is read and then rewritten."""
    import platformdirs

    return target.name.startswith(".uavcv") or target.is_relative_to(
        platformdirs.user_cache_path("uavcv")
    )


def _check_empty_stdin(target: Path, temporary_path: Path) -> None:
    """Reject overwriting `target` after empty stdin, which suggests that the producer crashed."""
    if not registry.is_stdin_empty or not target.stat().st_size:
        return
    with suspend_tracking():
        if not filecmp.cmp(target, temporary_path, shallow=False):
            raise UavcvError(
                f"{target}: is not replaced, because stdin had 0 bytes, as after a failed command;"
                " to write an empty result, remove the file first or pipe in a blank line"
            )


@contextmanager
def write_atomically(
    target: Path, is_complete: Callable[[], bool] = lambda: True
) -> Iterator[Path]:
    """Yield a path beside `target` to write to, and rename it on success.

    If `is_complete()` is false after writing, the result becomes `TARGET.partial` and `target` is
    unchanged. A file that the command has read is never replaced.
    """
    final = Path(os.path.realpath(target))  # Write through a symbolic link, as a shell does.
    if final.exists() and not final.is_file():
        raise UavcvError(f"{target}: is not a regular file; name another output")
    temporary_path = final.with_name(make_temporary_name(target.suffix))
    partial = target.with_name(target.name + PARTIAL_SUFFIX)
    with wrap_write_errors(target):
        check_replaceable(target)
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            remove_orphaned_files(final.parent)
            temporary_path.touch()  # Fail before the work, not after it.
            temporary_path.unlink()
            with _diagnose_disk_errors(lambda: [temporary_path]):
                yield temporary_path
            if is_complete():
                if final.exists() and not _is_internal(target):
                    check_not_input(target)  # Streaming commands read while they write.
                    _check_empty_stdin(target, temporary_path)
                    with suppress(OSError):  # FAT has no permissions.
                        shutil.copymode(final, temporary_path)
                move_shapefile_parts(temporary_path, final)
                temporary_path.replace(final)
                if not is_input(partial):
                    partial.unlink(missing_ok=True)
            else:
                partial = final.with_name(partial.name) if target.is_symlink() else partial
                check_not_input(partial)
                zip_shapefile(temporary_path, target.stem)
                temporary_path.replace(partial)
        finally:
            for path in (temporary_path, *list_shapefile_parts(temporary_path)):
                with suppress(OSError):
                    path.unlink()


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, or else in $TMPDIR, which errors then name."""
    with wrap_write_errors("$TMPDIR"):
        root = parent or Path(tempfile.gettempdir())
    remove_orphaned_files(root)
    with (
        nullcontext() if parent else wrap_write_errors(root),
        tempfile.TemporaryDirectory(prefix=make_temporary_name("-"), dir=root) as name,
        _diagnose_disk_errors(lambda: list(Path(name).iterdir())),
    ):
        yield Path(name)
