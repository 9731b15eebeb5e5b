"""Transactional writes of many files into an output directory."""

# Paths are plain strings here: pathlib's overhead would exceed the cost of the system calls.
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISLNK

from uavcv.core.cache import write_and_hash
from uavcv.core.errors import UavcvError
from uavcv.core.inputs import check_not_input, suspend_tracking
from uavcv.core.output import make_temporary_name, remove_orphaned_files, wrap_write_errors
from uavcv.core.output_directory import ManifestEntry, OutputDirectory, format_stat_digest
from uavcv.core.provenance import identify_source, is_other_source


class FileBatch:
    """Files staged in a hidden directory. Up-to-date outputs are not rewritten."""

    def __init__(
        self, directory: OutputDirectory, staging_directory: str, origin: str, link: bool
    ) -> None:
        self._directory = directory
        self._staging_directory = staging_directory
        self._origin = origin
        self._link = link
        self._can_clone = True
        self._parent_has_files: dict[str, bool] = {}
        self._staged_parents: set[str] = set()
        self.entries: dict[str, ManifestEntry] = {}

    def write_file(self, name: str, content: bytes | Iterable[bytes]) -> ManifestEntry | None:
        """Stage a file and return its entry for `add_entries`, or None if it is up to date."""
        path, may_exist = self._prepare_path(name)
        digest = write_and_hash(path, [content] if isinstance(content, bytes) else content)
        if may_exist and self._directory.is_current(self._directory.path / name, digest):
            os.unlink(path)
            return None
        return {"recipe": digest, "digest": digest, "of": self._origin}

    def copy_file(self, name: str, source: str) -> ManifestEntry | None:
        """Stage a copy of `source`, like `write_file`. Copy-on-write file systems clone it.

        With `link`, it is a hard link where possible. The two have different fingerprints, so a
        rerun replaces one with the other.
        """
        if S_ISLNK((stat_result := os.lstat(source)).st_mode):
            stat_result = os.stat(source := os.path.realpath(source))
        path, may_exist = self._prepare_path(name)
        fingerprint = f"{'' if self._link else 'copy of '}{format_stat_digest(stat_result)}"
        if may_exist and self._directory.is_current(self._directory.path / name, fingerprint):
            return None
        if may_exist and not self._directory.force:
            _check_same_photo(self._directory.path / name, Path(source))
        if not (self._link and _try_hard_link(source, path)):
            stat_result = self._copy_content(source, path, stat_result)
        return {
            "recipe": fingerprint,
            "digest": format_stat_digest(stat_result),
            "of": self._origin,
        }

    def _copy_content(self, source: str, path: str, status: os.stat_result) -> os.stat_result:
        """Copy with the timestamps of `status`, and return the status of the copy."""
        if not (sys.platform == "linux" and self._copy_in_kernel(source, path, status.st_size)):
            Path(source).copy(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return os.stat(path)

    def _copy_in_kernel(self, source: str, path: str, size: int) -> bool:
        """Return whether it worked. `Path.copy` takes longer than a small file does."""
        reader = os.open(source, os.O_RDONLY)
        try:
            writer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                if self._can_clone:
                    self._can_clone = _try_clone(reader, writer)
                return self._can_clone or os.sendfile(writer, reader, 0, size + 1) == size
            except OSError:
                return False
            finally:
                os.close(writer)
        finally:
            os.close(reader)

    def add_entries(self, entries: dict[str, ManifestEntry | None]) -> None:
        """Register staged files. This is a separate step so that workers can do the writing."""
        for name, entry in entries.items():
            self._directory.mark_live(name)
            if entry:
                self.entries[name] = entry

    def has_possible_target(self, name: str) -> bool:
        """Return False if the output directory of `name` was empty, which saves a call to stat."""
        parent = name.rpartition("/")[0]
        if parent not in self._parent_has_files:
            directory = self._directory.path / parent
            names = os.listdir(directory) if directory.is_dir() else []
            self._parent_has_files[parent] = any(not n.startswith(".uavcv") for n in names)
        return self._parent_has_files[parent]

    def _prepare_path(self, name: str) -> tuple[str, bool]:
        """Return the staging path of `name`, whose directory exists, and `has_possible_target`."""
        parent = name.rpartition("/")[0]
        if parent not in self._staged_parents:
            os.makedirs(f"{self._staging_directory}/{parent}", exist_ok=True)
            self._staged_parents.add(parent)
        return f"{self._staging_directory}/{name}", self.has_possible_target(name)


def _check_same_photo(target: Path, source: Path) -> None:
    """After a card is formatted, `target` may be the only copy of the previous flight's photo."""
    with suspend_tracking():
        previous = identify_source(target)
    if previous and is_other_source(previous, identify_source(source)):
        raise UavcvError(
            f"{target}: is a photo taken {previous['capture_time']}, and {source} is another;"
            " name another output, or replace it with --force"
        )


def _try_clone(source_fd: int, target_fd: int) -> bool:
    import fcntl

    with suppress(OSError):  # The file system has no clones.
        fcntl.ioctl(target_fd, fcntl.FICLONE, source_fd)
        return True
    return False


def _try_hard_link(source: str, path: str) -> bool:
    try:
        os.link(source, path)
    except FileExistsError:
        raise
    except OSError:  # Another device, a file system without hard links, or another user's file.
        return False
    return True


@contextmanager
def open_file_batch(
    directory: OutputDirectory, origin: str, link: bool = False
) -> Iterator[FileBatch]:
    """Yield a `FileBatch` and commit it on success. `origin` is from `get_origin`."""
    is_new = not directory.path.exists()  # Then one rename commits all files.
    staging_directory = (
        directory.path.parent if is_new else directory.path
    ) / make_temporary_name()
    with wrap_write_errors(directory.path):
        try:
            staging_directory.mkdir(parents=True)
            remove_orphaned_files(directory.path)
            remove_orphaned_files(directory.path.parent)
            yield (files := FileBatch(directory, str(staging_directory), origin, link))
            if not directory.path.exists():
                directory.record_entries(files.entries, staging_directory)
                staging_directory.rename(directory.path)
                return
            for name in filter(files.has_possible_target, files.entries):
                check_not_input(f"{directory.path}/{name}")
            directory.record_entries(files.entries)
            _merge_directories(str(staging_directory), str(directory.path))
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _merge_directories(staging_directory: str, target: str) -> None:
    for entry in list(os.scandir(staging_directory)):
        if entry.is_dir() and os.path.isdir(target_path := f"{target}/{entry.name}"):
            _merge_directories(entry.path, target_path)
        else:
            os.replace(entry.path, f"{target}/{entry.name}")
