"""File transfer to a directory or an fsspec URL. No other module imports fsspec or paramiko."""

import hashlib
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import paramiko

from uavcv.core.errors import UavcvError, UsageError, describe_error

BLOCK_SIZE = 2**20
_TIMEOUT_S = 20
# On these protocols, makedirs would create a new bucket if the name is mistyped.
_OBJECT_STORE_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "abfs", "az")


class PermanentError(UavcvError):
    """An error that a retry cannot resolve."""


class _RejectUnknownHostPolicy(paramiko.MissingHostKeyPolicy):
    """Like `paramiko.RejectPolicy`, but raises an error that `send --follow` does not retry."""

    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        raise PermanentError(
            f"{hostname}: its host key is not known; connect once with ssh, or pass --known-hosts"
        )


def _connect_sftp(url: str, identity: Path | None, known_hosts: Path | None) -> tuple[Any, str]:
    """Return the file system and root path of `url`. Unknown and changed host keys are rejected.

    If `known_hosts` is None, fsspec reads `~/.ssh/known_hosts`.
    """
    transports: list[paramiko.Transport] = []

    def create_transport(*args: Any, **kwargs: Any) -> paramiko.Transport:
        transports.append(paramiko.Transport(*args, **kwargs))
        return transports[-1]

    try:
        filesystem, root = fsspec.url_to_fs(
            url,
            skip_instance_cache=True,
            known_hosts=known_hosts and str(known_hosts),
            host_key_policy=_RejectUnknownHostPolicy(),
            key_filename=identity and str(identity),
            timeout=_TIMEOUT_S,
            banner_timeout=_TIMEOUT_S,
            channel_timeout=_TIMEOUT_S,
            transport_factory=create_transport,
        )
    except Exception as error:
        # paramiko raises the same exception types for a rejected login and a lost connection.
        is_login_pending = any(
            transport.is_active() and not transport.is_authenticated() for transport in transports
        )
        for transport in transports:
            transport.close()
        if isinstance(error, paramiko.BadHostKeyException):
            raise PermanentError(
                f"{error.hostname}: its host key differs from the known one; nothing was sent"
            ) from error
        if isinstance(error, paramiko.SSHException) and is_login_pending:
            raise PermanentError(
                f"{redact_url(url)}: rejected the login; pass --identity"
            ) from error
        raise
    filesystem.ftp.get_channel().settimeout(_TIMEOUT_S)
    return filesystem, root


def redact_url(url: str) -> str:
    """Return `url` without its password.

    >>> redact_url("sftp://pilot:p@ss@base/inbox")
    'sftp://pilot@base/inbox'
    """
    return re.sub(r"(://[^:/@]*):.*@", r"\1@", url)


class Destination:
    """A local or remote directory. The constructor opens the connection."""

    def __init__(
        self, url: str, identity: Path | None = None, known_hosts: Path | None = None
    ) -> None:
        protocol, self.name = fsspec.utils.get_protocol(url), redact_url(url)
        self._is_sftp = protocol in ("sftp", "ssh")
        self._is_local = protocol in ("file", "local")
        self._has_directories = protocol not in _OBJECT_STORE_PROTOCOLS
        if "::" in url:  # A chained URL could reach SFTP without host key verification.
            raise UsageError(f"{self.name}: expected one protocol, not a chain")
        if self._is_sftp:
            self._filesystem, self.root = _connect_sftp(url, identity, known_hosts)
        else:
            try:
                self._filesystem, self.root = fsspec.url_to_fs(
                    url, skip_instance_cache=True, use_listings_cache=False
                )
            except (ImportError, ValueError) as error:
                raise PermanentError(f"{self.name}: {describe_error(error)}") from error

    def close(self) -> None:
        if self._is_sftp:
            self._filesystem.client.close()

    def get_signature(self, name: str) -> tuple[int, str] | None:
        """Return a file's size and change token (mtime or ETag), or None if it does not exist."""
        try:
            info = self._filesystem.info(posixpath.join(self.root, name))
        except FileNotFoundError:
            return None
        return info["size"], str(info.get("mtime") or info.get("ETag") or info.get("created"))

    def read_head(self, name: str, size: int) -> bytes:
        """Return the first `size` bytes of the remote file `name`."""
        with self._filesystem.open(posixpath.join(self.root, name), "rb", block_size=size) as file:
            return bytes(file.read(size))

    def compute_digest(self, name: str) -> str:
        """Download the remote file `name` and return its SHA-256 digest."""
        checksum = hashlib.sha256()
        with self._filesystem.open(posixpath.join(self.root, name), "rb") as file:
            if self._is_sftp:
                file.prefetch(max_concurrent_requests=64)
            while block := file.read(BLOCK_SIZE):
                checksum.update(block)
        return checksum.hexdigest()

    def upload_temporary(self, name: str, source: BinaryIO, size: int, digest: str) -> str:
        """Upload the first `size` bytes of `source` to a hidden file, and return its name.

        The upload is verified against `digest`. Local and SFTP uploads resume a partial file.
        """
        directory, base = posixpath.split(name)
        temporary_name = posixpath.join(
            directory, f".uavcv-{hashlib.sha256(os.fsencode(base)).hexdigest()[:16]}.partial"
        )
        if self._has_directories:
            remote_directory = posixpath.join(self.root, directory).rstrip("/") or "/"
            self._filesystem.makedirs(remote_directory, exist_ok=True)
        partial_signature = (
            self.get_signature(temporary_name) if self._is_sftp or self._is_local else None
        )
        for start in (
            [partial_signature[0]] if partial_signature and 0 < partial_signature[0] <= size else []
        ) + [0]:
            source.seek(start)
            with self._filesystem.open(
                posixpath.join(self.root, temporary_name), "r+b" if start else "wb"
            ) as file:
                if start:
                    file.seek(start)
                if self._is_sftp:
                    file.set_pipelined()
                while block := source.read(min(BLOCK_SIZE, size - source.tell())):
                    file.write(block)
                if self._is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if self.compute_digest(temporary_name) == digest:
                return temporary_name
        with suppress(OSError):
            self._filesystem.rm_file(posixpath.join(self.root, temporary_name))
        raise OSError(f"{name}: checksum mismatch when read back from the destination")

    def rename_file(self, temporary_name: str, name: str) -> None:
        source_path, target_path = (
            posixpath.join(self.root, relative_path) for relative_path in (temporary_name, name)
        )
        if not self._is_sftp:
            if type(self._filesystem).mv is not fsspec.AbstractFileSystem.mv:
                return self._filesystem.mv(source_path, target_path)
            # The generic `mv` expands its paths as glob patterns.
            self._filesystem.cp_file(source_path, target_path)
            return self._filesystem.rm_file(source_path)
        # Standard SFTP renames only to an unused name; atomic replacement is an OpenSSH extension.
        ftp = self._filesystem.ftp
        rename = ftp.posix_rename if self.get_signature(name) else ftp.rename
        return rename(source_path, target_path)
