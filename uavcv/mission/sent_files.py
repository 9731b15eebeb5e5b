"""The state database of `send`. If it is lost, file contents are compared instead."""

import hashlib
import os
import sqlite3
from pathlib import Path
from typing import NamedTuple

from uavcv.core.cache import get_cache_directory
from uavcv.core.errors import UavcvError, warn
from uavcv.mission.state_db import open_optional_state_db

_SCHEMA = """
CREATE TABLE IF NOT EXISTS sent (name BLOB PRIMARY KEY, ours TEXT, theirs TEXT);
CREATE TABLE IF NOT EXISTS versions (name BLOB PRIMARY KEY, version INTEGER, head_digest TEXT)
"""


class SentFile(NamedTuple):
    """A row of the state database. A version 1 database has only the signatures."""

    local_signature: str = ""
    remote_signature: str = ""
    version: int = 1
    head_digest: str | None = None
    """Distinguishes files of equal size and mtime, as a camera with an unset clock writes."""


def open_sent_db(source: Path, destination: Path | str) -> sqlite3.Connection:
    key = hashlib.sha256(os.fsencode(f"{source} {destination}")).hexdigest()[:32]
    return open_optional_state_db(get_cache_directory("sent") / f"{key}.sqlite", _SCHEMA)


class SentFileLog:
    """The files sent from one directory to one destination."""

    def __init__(self, state_db: sqlite3.Connection) -> None:
        self._state_db = state_db
        # Read once: after a write has failed, it may not be readable either.
        rows = self._state_db.execute(
            "SELECT name, ours, theirs, coalesce(version, 1), head_digest"
            " FROM sent LEFT JOIN versions USING (name)"
        )
        self._entries = {row[0]: SentFile(*row[1:]) for row in rows}

    def get_entry(self, name: str) -> SentFile:
        return self._entries.get(os.fsencode(name), SentFile())

    def record_entry(self, name: str, entry: SentFile) -> None:
        self._entries[key := os.fsencode(name)] = entry
        try:
            with self._state_db:
                self._state_db.execute("REPLACE INTO sent VALUES (?, ?, ?)", (key, *entry[:2]))
                self._state_db.execute("REPLACE INTO versions VALUES (?, ?, ?)", (key, *entry[2:]))
        except UavcvError as error:  # A full disk must not block transfers.
            warn(f"{error}; sent files are not recorded")
