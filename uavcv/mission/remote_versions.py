"""Selection of the remote version that a file can be written to without losing data."""

import hashlib
from itertools import count
from typing import BinaryIO, NamedTuple

from uavcv.mission.transport import BLOCK_SIZE, Destination
from uavcv.mission.watcher import get_versioned_name

HEAD_BYTES = 16_384


class RemoteTarget(NamedTuple):
    """The version under which a file is stored, and the signature of the remote file there."""

    version: int
    remote_signature: tuple[int, str] | None
    is_identical: bool = False


def find_target(
    name: str,
    file: BinaryIO,
    size: int,
    digest: str,
    last_version: int,
    destination: Destination,
    force: bool,
) -> RemoteTarget:
    """Select a version whose remote file is absent, identical to `file`, or a prefix of it.

    Only content permits a replacement, so the state database cannot cause data loss.
    With `force`, the version is always 1.
    """

    def check_version(version: int) -> RemoteTarget | None:
        remote_name = get_versioned_name(name, version)
        if not (remote_signature := destination.get_signature(remote_name)):
            return RemoteTarget(version, None)
        remote_size = remote_signature[0]
        head_size = min(HEAD_BYTES, remote_size)
        file.seek(0)
        # Comparing the heads avoids downloading a file that obviously differs.
        is_prefix = remote_size == 0 or (
            remote_size <= size
            and destination.read_head(remote_name, head_size) == file.read(head_size)
            and destination.compute_digest(remote_name)
            == (digest if remote_size == size else compute_digest(file, remote_size))
        )
        if is_prefix or force:
            return RemoteTarget(version, remote_signature, is_prefix and remote_size == size)
        return None

    # Lower versions may have been removed since the file was sent as `last_version`.
    if last_version > 1 and not force:
        target = check_version(last_version)
        if target and target.remote_signature:
            return target
    return next(filter(None, map(check_version, count(1))))


def compute_digest(file: BinaryIO, size: int) -> str:
    checksum = hashlib.sha256()
    file.seek(0)
    while block := file.read(min(BLOCK_SIZE, size - file.tell())):
        checksum.update(block)
    return checksum.hexdigest()
