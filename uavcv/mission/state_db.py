"""Crash-safe SQLite databases that record what was sent."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from uavcv.core.errors import UavcvError, describe_error, warn, wrap_read_errors
from uavcv.core.output import wrap_write_errors
from uavcv.core.serialization import check_version

SCHEMA_VERSION = 2
"""Version 2 only adds tables, so creating them migrates a version 1 database."""
_WRITE_ERROR_CODES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
)


class _DatabaseBusyError(UavcvError):
    pass


class _DatabaseCorruptError(UavcvError):
    pass


class _StateConnection(sqlite3.Connection):
    """A connection whose failed transactions raise a UavcvError that names the file."""

    path: Path

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> Any:
        try:
            super().__exit__(error_type, error, traceback)
        except sqlite3.Error as commit_error:
            error = commit_error
        if isinstance(error, sqlite3.Error):
            raise _translate_error(error, self.path) from error


def _translate_error(error: Exception, path: Path) -> UavcvError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The primary result code.
    if code == sqlite3.SQLITE_BUSY:
        return _DatabaseBusyError(f"{path}: is in use by another uavcv process; stop that process")
    if code in _WRITE_ERROR_CODES:
        return UavcvError(f"{path}: cannot be written: {describe_error(error)}")
    return _DatabaseCorruptError(f"{path}: is damaged, or is not a state database; move it")


def open_state_db(path: Path, schema: str, dry_run: bool = False) -> sqlite3.Connection:
    """Open the database with an exclusive lock. With `dry_run`, open an in-memory copy."""
    if not dry_run:
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
    with wrap_read_errors(path, "a state database"):
        try:
            connection = sqlite3.connect(
                ":memory:" if dry_run else path, timeout=3, factory=_StateConnection
            )
            connection.path = path
            if dry_run and path.exists() and (content := path.read_bytes()):
                connection.deserialize(content)
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            if connection.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError
            check_version(connection.execute("PRAGMA user_version").fetchone()[0], SCHEMA_VERSION)
            connection.executescript(
                f"BEGIN; {schema}; PRAGMA user_version = {SCHEMA_VERSION}; COMMIT"
            )
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise _translate_error(error, path) from error
    return connection


def open_optional_state_db(path: Path, schema: str) -> sqlite3.Connection:
    """Open a nonessential database. Recreate it if corrupt, and use memory if it is unwritable."""
    try:
        with suppress(_DatabaseCorruptError):
            return open_state_db(path, schema)
        with wrap_write_errors(path):
            path.unlink()
        return open_state_db(path, schema)
    except _DatabaseBusyError:
        raise
    except UavcvError as error:
        warn(f"{error}; sent files are not recorded")
    (connection := sqlite3.connect(":memory:")).executescript(schema)
    return connection
