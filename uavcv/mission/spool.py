"""Directory sync over an intermittent link: results first, then previews, then originals."""

import io
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from uavcv.core.errors import UavcvError, UsageError, describe_error, warn
from uavcv.imagery.files import VIDEO_SUFFIXES, is_image
from uavcv.labels import stream, write
from uavcv.mission.remote_versions import HEAD_BYTES, compute_digest, find_target
from uavcv.mission.sent_files import SentFile, SentFileLog, open_sent_db
from uavcv.mission.transport import Destination, redact_url
from uavcv.mission.watcher import (
    PREVIEW_DIRECTORY,
    FileSignature,
    get_file_signature,
    get_versioned_name,
    is_being_written,
)

_RESCAN_INTERVAL_S, _DEBOUNCE_S, _MAX_BACKOFF_S = 1, 2, 30


class Transfer(NamedTuple):
    priority: int
    name: str
    """Path relative to the destination."""
    source: Path
    signature: FileSignature


@dataclass
class Spool:
    directory: Path
    url: str
    connect: Callable[[], Destination]
    report_error: Callable[[str], None]
    """Called for each file that cannot be sent. The other files are still sent."""
    preview_px: int | None = None
    force: bool = False
    _handled: dict[str, FileSignature] = field(default_factory=dict)
    """Files that this run has sent, found at the destination, or skipped after an error."""
    _scan_errors: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if not self.directory.is_dir():
            raise UavcvError(f"{self.directory}: is not a directory")
        source_path = self.directory.resolve()
        destination_path = Path(self.url.removeprefix("file://")).resolve()
        if "://" not in self.url.removeprefix("file://") and destination_path.is_relative_to(
            source_path
        ):
            raise UsageError(f"{self.url}: is inside the spool; choose another destination")
        destination_name = redact_url(self.url) if "://" in self.url else destination_path
        self._state_db = open_sent_db(source_path, destination_name)
        self._sent_files = SentFileLog(self._state_db)

    def sync_once(self, debounce_s: float = 0) -> Iterator[str]:
        """Yield the name of each file sent. Connection errors propagate unwrapped."""
        if not (queue := deque(self._list_transfers(debounce_s))):
            return
        with closing(self.connect()) as destination:
            scan_time = time.monotonic()
            while queue:
                if remote_name := self._send_file(transfer := queue.popleft(), destination):
                    yield remote_name
                # Rescan, so that new results take priority.
                if transfer.priority and time.monotonic() > scan_time + _RESCAN_INTERVAL_S:
                    scan_start, queue = time.monotonic(), deque(self._list_transfers(debounce_s))
                    scan_time = time.monotonic() + 20 * (time.monotonic() - scan_start)

    def sync_forever(self, log: Callable[[str], None]) -> Iterator[str]:
        backoff_s = 0.0
        while True:
            started = time.monotonic()
            try:
                for name in self.sync_once(_DEBOUNCE_S):
                    backoff_s = 0
                    yield name
            except UavcvError:
                raise
            except Exception as error:
                backoff_s = min(_MAX_BACKOFF_S, 2 * backoff_s or 0.5)
                log(f"{redact_url(self.url)}: {describe_error(error)}; retrying in {backoff_s:g} s")
                time.sleep(backoff_s)
            else:
                backoff_s = 0
                time.sleep(min(_RESCAN_INTERVAL_S * 5, 0.25 + 10 * (time.monotonic() - started)))

    def list_unsent(self) -> list[Path]:
        """Return the files that were not sent because they are still being written."""
        return [
            path
            for name, path, signature in self._iter_files()
            if self._handled.get(name) != signature
        ]

    def _iter_files(self) -> Iterator[tuple[str, Path, FileSignature]]:
        for directory, subdirectories, names in os.walk(
            self.directory,
            onerror=lambda e: self._report_scan_error(f"{e.filename}: {describe_error(e)}"),
        ):
            for link in filter(Path.is_symlink, (Path(directory, name) for name in subdirectories)):
                if not link.resolve().is_relative_to(self.directory.resolve()):
                    self._report_scan_error(
                        f"{link}: is a symbolic link to a directory outside SPOOL;"
                        " send that directory separately"
                    )
            for path in (Path(directory, name) for name in names if not name.startswith(".uavcv")):
                try:
                    if path.is_file():
                        relative_name = path.relative_to(self.directory).as_posix()
                        yield relative_name, path, get_file_signature(path)
                except FileNotFoundError:
                    continue

    def _report_scan_error(self, message: str) -> None:
        if message not in self._scan_errors:
            self._scan_errors.add(message)
            self.report_error(message)

    def _list_transfers(self, debounce_s: float) -> list[Transfer]:
        queue = []
        # A name that was removed may return with the same signature and different content.
        previously_handled, self._handled = self._handled, {}
        for name, path, signature in self._iter_files():
            preview = f"{PREVIEW_DIRECTORY}/{name}.jpg"
            for remote_name in (name, preview):
                if remote_name in previously_handled:
                    self._handled[remote_name] = previously_handled[remote_name]
            if self._handled.get(name) == signature:
                continue
            is_original = is_image(name) or name.lower().endswith(VIDEO_SUFFIXES)
            priority = 3 if is_original else 0 if name.lower().endswith(write.SUFFIXES) else 2
            # A program may close a file between two writes.
            if priority and 0 <= time.time() - signature[1] / 1e9 < debounce_s:
                continue
            queue.append(Transfer(priority, name, path, signature))
            if self.preview_px and is_image(name) and self._handled.get(preview) != signature:
                queue.append(Transfer(1, preview, path, signature))
        return sorted(queue)

    def _send_file(self, transfer: Transfer, destination: Destination) -> str | None:
        """Return the remote name if the file was transferred."""
        is_preview = transfer.priority == 1
        previous = self._sent_files.get_entry(transfer.name)
        if self.force and previous.version > 1:
            previous = SentFile()
        previous_name = get_versioned_name(transfer.name, previous.version)
        is_unchanged = previous.local_signature == repr(transfer.signature) and (
            previous.remote_signature == repr(destination.get_signature(previous_name))
        )
        try:
            with transfer.source.open("rb") as source:
                head_digest = compute_digest(source, HEAD_BYTES)
            if is_unchanged and previous.head_digest in (None, head_digest):
                self._handled[transfer.name] = transfer.signature
                return None
            file, size = self._open_source(transfer)
        except (OSError, UavcvError) as error:
            self._skip_transfer(transfer, error)
            return None
        with file:
            if size is None:
                return None
            digest = compute_digest(file, size)
            target = find_target(
                transfer.name, file, size, digest, previous.version, destination, self.force
            )
            remote_name = get_versioned_name(transfer.name, target.version)
            if not target.is_identical:
                temporary_name = destination.upload_temporary(remote_name, file, size, digest)
                may_grow = transfer.name.endswith(stream.SUFFIXES)
                if (
                    not (may_grow or is_preview)
                    and _get_open_file_signature(file) != transfer.signature
                ):
                    return None
                if destination.get_signature(remote_name) != target.remote_signature:
                    raise OSError(f"{remote_name} was written by another program during the upload")
                destination.rename_file(temporary_name, remote_name)
        local_signature = (
            repr(transfer.signature) if size == transfer.signature[0] or is_preview else ""
        )
        remote_signature = repr(destination.get_signature(remote_name))
        self._sent_files.record_entry(
            transfer.name, SentFile(local_signature, remote_signature, target.version, head_digest)
        )
        self._handled[transfer.name] = transfer.signature
        return None if target.is_identical else remote_name

    def _skip_transfer(self, transfer: Transfer, error: Exception) -> None:
        self._handled[transfer.name] = transfer.signature
        if transfer.priority == 1:
            warn(f"{transfer.source}: no preview can be created: {describe_error(error)}")
        elif not isinstance(error, FileNotFoundError):
            self.report_error(
                str(error)
                if isinstance(error, UavcvError)
                else f"{transfer.source}: cannot be read: {describe_error(error)}"
            )

    def _open_source(self, transfer: Transfer) -> tuple[BinaryIO, int | None]:
        """Return the file and the number of bytes ready to send, or None if none are.

        A stream that is still being written is ready up to its last metadata record.
        """
        is_open, size = is_being_written(transfer.source), transfer.signature[0]
        if transfer.priority == 1 and not is_open:
            content = _encode_preview(transfer.source, self.preview_px or 0)
            return io.BytesIO(content), len(content)
        file = transfer.source.open("rb")
        if not is_open:
            return file, size
        if transfer.name.endswith(stream.SUFFIXES) and size:
            with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as text:
                last = text.rfind(b'"picture"', 0, text.rfind(b"\n") + 1)
                return file, None if last < 0 else text.find(b"\n", last) + 1
        return file, None


def _get_open_file_signature(file: BinaryIO) -> FileSignature:
    return (stat_result := os.fstat(file.fileno())).st_size, stat_result.st_mtime_ns


def _encode_preview(path: Path, image_size: int) -> bytes:
    from PIL import Image

    from uavcv.render.thumbnails import ThumbnailRenderer, encode_jpeg

    with (thumbnails := ThumbnailRenderer(path)).image:
        return encode_jpeg(Image.fromarray(thumbnails.render_image(image_size)[0].rgb))
