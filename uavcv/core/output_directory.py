"""An output directory whose manifest records which files uavcv wrote and which are up to date."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from uavcv import __version__
from uavcv.core.cache import hash_file, write_and_hash
from uavcv.core.errors import UavcvError, UsageError, format_names, warn, wrap_read_errors
from uavcv.core.inputs import check_not_input, suspend_tracking
from uavcv.core.output import check_distinct_files, wrap_write_errors, write_atomically
from uavcv.core.provenance import identify_source, is_other_source, read_stream_image
from uavcv.core.serialization import check_version

MANIFEST_NAME = ".uavcv.json"
JOURNAL_NAME = ".uavcv.journal"
MANIFEST_VERSION = 1

PLACEHOLDER_SUFFIX = ".new"
"""For a target whose format is not known yet. Its writer must call `check_source`."""
EMPTY_ORIGIN = "empty input"
"""An origin that any other may replace."""
ManifestEntry = dict[str, str]
"""A file's fingerprint (`recipe`) and `digest`; for a dataset member, its origin (`of`); and for
the result of one image, its `source`, `source_digest` and any `capture_time`."""
_STAT_PREFIX = "stat:"
_PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError)


def compute_fingerprint(sources: list[Path], *options: object) -> str:
    """Hash the size and mtime of `sources`, the uavcv version and all result-affecting options."""
    stat_results = [source.stat() for source in sources if source.exists()]
    signatures = [(stat_result.st_size, stat_result.st_mtime_ns) for stat_result in stat_results]
    return hashlib.sha256(repr((__version__, signatures, options)).encode()).hexdigest()[:32]


def format_stat_digest(stat_result: os.stat_result) -> str:
    """Format size and mtime as a substitute digest, so that a copied image need not be read."""
    return f"{_STAT_PREFIX}{stat_result.st_size}:{stat_result.st_mtime_ns}"


def _validate_entries(entries: Any) -> dict[str, ManifestEntry]:
    if not all(isinstance(text, str) for entry in entries.values() for text in entry.values()):
        raise TypeError
    return entries


class OutputDirectory:
    """A directory of results tracked by a manifest.

    Each file is journaled before it is renamed into place, so a killed run leaves none untracked.
    Only `write_manifest` writes the manifest, so make can use it as a completion marker.
    """

    def __init__(self, path: Path, force: bool = False) -> None:
        self.path, self.force = path, force
        self._entries: dict[str, ManifestEntry] = {}
        self._source_by_name: dict[Path, str] = {}
        self._sources: dict[str, ManifestEntry] = {}
        self._live_keys: set[str] = set()
        self._is_manifest_corrupt = False
        self._lock = threading.Lock()
        if path.is_file():
            raise UavcvError(f"{path}: is a file, not a directory; name another output")
        nearest = next(filter(os.path.exists, (path, *path.parents)), path)
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):  # Fail once, not per image.
            reason = "is read-only" if nearest.is_dir() else "is not a directory"
            raise UavcvError(f"{path}: cannot be written: {nearest.absolute()} {reason}")
        with wrap_read_errors(path / MANIFEST_NAME, "a manifest"):
            if (path / MANIFEST_NAME).exists():
                self._entries = self._read_manifest(path / MANIFEST_NAME)
            if (path / JOURNAL_NAME).exists():
                for line in (path / JOURNAL_NAME).read_bytes().splitlines():
                    with suppress(*_PARSE_ERRORS):  # A killed run may leave a truncated line.
                        self._entries.update(_validate_entries(json.loads(line)))

    def _read_manifest(self, path: Path) -> dict[str, ManifestEntry]:
        version, entries = MANIFEST_VERSION, None
        with suppress(*_PARSE_ERRORS):
            version = int((manifest := json.loads(path.read_bytes()))["version"])
            entries = _validate_entries(manifest["files"])
        check_version(version, MANIFEST_VERSION)
        if entries is None and not self.force:
            raise UavcvError(f"{path}: is damaged; name another output, or pass --force")
        if entries is None:
            self._is_manifest_corrupt = True
            warn(f"{path}: was damaged, so the outputs of earlier runs are not removed")
        return entries or {}

    def get_origin(self, source: Path | str) -> str:
        """Return the manifest name of `source`, which is relative so that both can be moved."""
        if isinstance(source, str):
            return source
        return Path(os.path.relpath(source.resolve(), self.path.resolve())).as_posix()

    def reserve_for_dataset(self, source: Path | str) -> str:
        """Reserve the directory for one dataset derived from `source`, and return its origin."""
        if self._is_manifest_corrupt:
            raise UavcvError(
                f"{self.path}: its manifest is damaged, so files of an earlier run would remain"
                " in the dataset; name another output"
            )
        origin = self.get_origin(source)
        other_origins = {entry["of"] for entry in self._entries.values() if "of" in entry}
        other_origins -= {origin, EMPTY_ORIGIN}
        is_inside = isinstance(source, Path) and not origin.startswith("..")
        if is_inside and (other_origins or (self.path / origin).is_dir()):
            raise UsageError(f"{self.path}: contains the input, {source}; name another output")
        if other_origins and not self.force:
            raise UavcvError(
                f"{self.path}: contains outputs derived from {format_names(sorted(other_origins))};"
                " name another output, or replace them with --force"
            )
        return origin

    def reserve_target(
        self, relative_path: Path, suffix: str, source: Path, has_shared_stem: bool
    ) -> Path:
        """Reserve the output path for `source`. On a name collision, `suffix` is appended."""
        short_name = relative_path.with_suffix(suffix)
        long_name = relative_path.with_name(relative_path.name + suffix)
        resolved_source = str(source.resolve())
        for name in (long_name,) if has_shared_stem else (short_name, long_name):
            if self._source_by_name.setdefault(name, resolved_source) == resolved_source:
                check_distinct_files(self.path / name, source)
                if suffix != PLACEHOLDER_SUFFIX:
                    self.check_source(self.path / name, source)
                return self.path / name
        raise UavcvError(
            f"{source}: {self.path / long_name} is another input's result; pass --root"
        )

    def check_source(self, target: Path, source: Path) -> None:
        """Reserve `target` for the image `source`. Raises if it is the result of another image."""
        if previous := self._reserve(target, source):
            capture_text = (
                f", taken {previous['capture_time']}" if "capture_time" in previous else ""
            )
            raise UavcvError(
                f"{target}: is the result of another image"
                f" ({os.path.normpath(self.path / previous['source'])}{capture_text}),"
                f" not of {source};"
                " name another output, pass --root, or replace it with --force"
            )

    def choose_unique_target(self, target: Path, source: Path) -> Path:
        """Reserve `target` for `source`, or a name with its digest if another image has that."""
        if not source.is_file() or not self._reserve(target, source):
            return target
        short_digest = self._describe_source(source)["source_digest"][:8]
        unique_target = target.with_suffix(f".{short_digest}{target.suffix}")
        self._reserve(unique_target, source)
        return unique_target

    def _describe_source(self, source: Path) -> ManifestEntry:
        return {"source": self.get_origin(source)} | identify_source(source)

    def _reserve(self, target: Path, source: Path) -> ManifestEntry | None:
        """Reserve `target`, or return its existing entry if it is the result of another image."""
        key, current = self._get_key(target), self._describe_source(source)
        previous = self._entries.get(key, {})
        if previous and not self.force and target.exists():
            if "source" not in previous and "of" in previous:
                previous = previous | {"source": previous["of"]}
            elif "source" not in previous and target.suffix == ".geojsonl":
                with suspend_tracking():
                    image = read_stream_image(target)
                previous = previous | ({"source": self.get_origin(Path(image))} if image else {})
            if is_other_source(previous, current):
                return previous
        self._sources[key] = current
        return None

    def is_current(self, target: Path, fingerprint: str) -> bool:
        """Return whether `target` is up to date. Raises if uavcv did not write it."""
        if self.force or not target.exists():
            return False
        digest = self._verify_digest(key := self._get_key(target))
        entry = self._entries[key]
        if (entry.get("recipe"), entry.get("digest")) != (fingerprint, digest):
            return False
        self.mark_live(key)
        return True

    @suspend_tracking()
    def _verify_digest(self, key: str) -> str:
        """Return a file's digest. Raises if it does not match the manifest."""
        target, entry = self.path / key, self._entries.get(key, {})
        if entry.get("digest", "").startswith(_STAT_PREFIX):
            digest = format_stat_digest(stat_result := target.stat())
            # A hard link changes with its source; removal loses no data.
            if stat_result.st_nlink > 1:
                return digest
        else:
            digest = hash_file(target)
        known_digests = (entry.get("digest"), entry.get("replaces"))
        if digest not in known_digests and not (
            known_digests[1] and hash_file(target) == known_digests[1]
        ):
            raise UavcvError(f"{target}: was not written by uavcv; move it, or pass --force")
        return digest

    def write_if_stale[T](
        self,
        target: Path,
        fingerprint: str,
        write: Callable[[Path], T] | Iterable[Any],
        origin: str | None = None,
        *,
        refresh: bool = False,
    ) -> T | None:
        """Write `target` atomically unless it is up to date. Raises if uavcv did not write it.

        Args:
            write: A function that writes to a temporary path, or the content as chunks of bytes.
                A generator is not started if `target` is up to date.
            origin: The input that `target` is derived from, for `remove_stale_files`.
            refresh: If True, rewrite an up-to-date file too.

        Returns:
            The result of the function `write`, or None if it was not called.
        """
        if self.is_current(target, fingerprint) and not refresh:
            return None
        if not callable(write):
            self.write_chunks(target, write, fingerprint, origin)
            return None
        with self.write_atomically(target, fingerprint, origin) as temporary_path:
            return write(temporary_path)

    @contextmanager
    def write_atomically(
        self, target: Path, fingerprint: str, origin: str | None = None
    ) -> Iterator[Path]:
        """Yield a temporary path, then rename it to `target` and record it under `origin`."""
        with write_atomically(target) as temporary_path:
            yield temporary_path
            with suspend_tracking():
                self._record_file(target, fingerprint, hash_file(temporary_path), origin)

    def write_chunks(
        self, target: Path, chunks: Iterable[Any], fingerprint: str, origin: str | None
    ) -> None:
        """Write in-memory `chunks` like `write_atomically`, hashing them during the write."""
        with write_atomically(target) as temporary_path:
            self._record_file(target, fingerprint, write_and_hash(temporary_path, chunks), origin)

    def _record_file(self, target: Path, fingerprint: str, digest: str, origin: str | None) -> None:
        previous_origin = self._entries.get(key := self._get_key(target), {}).get("of", origin)
        if previous_origin != origin and target.exists() and not self.force:
            raise UavcvError(
                f"{target}: was derived from {previous_origin}; pass --root,"
                " or --force to replace it"
            )
        entry = {"recipe": fingerprint, "digest": digest} | ({"of": origin} if origin else {})
        self.record_entries({key: entry | self._sources.get(key, {})})

    @suspend_tracking()
    def record_entries(self, entries: dict[str, ManifestEntry], root: Path | None = None) -> None:
        """Journal files before they are renamed into place, or before `root` becomes `path`."""
        pending = dict(entries)
        for key in entries.keys() & self._entries.keys():
            if (self.path / key).exists():  # The old file must stay recognized until the rename.
                pending[key] = entries[key] | {"replaces": hash_file(self.path / key)}
        with self._lock, ((root or self.path) / JOURNAL_NAME).open("ab") as journal:
            journal.write(b"\n" + orjson.dumps(pending))
            self.add_entries(entries)

    def add_entries(self, entries: dict[str, ManifestEntry]) -> None:
        """Register files that are already journaled, perhaps by a child process."""
        self._entries.update(entries)
        self._live_keys.update(entries)

    def get_entries(self, targets: Iterable[Path]) -> dict[str, ManifestEntry]:
        return {key: self._entries[key] for key in map(self._get_key, targets)}

    def mark_live(self, key: str) -> None:
        self._live_keys.add(key)

    def remove_stale_files(
        self, origins: Iterable[str] | None = None, prefixes: tuple[str, ...] = ("",)
    ) -> None:
        """Remove earlier runs' outputs for `origins` (default: all) that this run did not produce.

        An image left over from another seed or tile size would become part of the new dataset.
        """
        selected_origins = None if origins is None else set(origins)
        stale = [
            key
            for key, entry in self._entries.items()
            if key not in self._live_keys
            and key.startswith(prefixes)
            and "of" in entry
            and (selected_origins is None or entry["of"] in selected_origins)
        ]
        root = self.path.resolve()
        # A manifest may have come with a downloaded dataset, and name any path.
        present = [
            key
            for key in stale
            if (self.path / key).parent.resolve().is_relative_to(root)
            and (self.path / key).is_file()
        ]
        for key in present:
            check_not_input(self.path / key)
            if not self.force:
                self._verify_digest(key)
        with wrap_write_errors(self.path):
            for key in present:
                (self.path / key).unlink()
        for name in sorted(
            {parent for key in present for parent in Path(key).parents[:-1]}, reverse=True
        ):
            with suppress(OSError):  # It is not empty.
                (self.path / name).rmdir()
        for key in stale:
            del self._entries[key]

    def write_manifest(self) -> None:
        """Write the manifest and remove the journal, which marks the directory complete."""
        manifest = {"version": MANIFEST_VERSION, "files": self._entries}
        options = orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE
        with write_atomically(self.path / MANIFEST_NAME) as temporary_path:
            temporary_path.write_bytes(orjson.dumps(manifest, option=options))
        (self.path / JOURNAL_NAME).unlink(missing_ok=True)

    def _get_key(self, target: Path) -> str:
        return target.relative_to(self.path).as_posix()
