"""Replacing one layer of a GeoPackage, and keeping its other layers and tables."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.core.inputs import suspend_tracking

LAST_CHANGE = "2000-01-01T00:00:00.000Z"
"""A fixed date keeps the bytes repeatable, and identifies the layers that uavcv wrote."""
_SQLITE_HEADER = b"SQLite format 3\0"
_SYSTEM_PREFIXES = ("gpkg_", "rtree_", "sqlite_")


def update_layer(
    existing_path: Path, path: Path, layer: str, write_layer: Callable[[], None]
) -> bool:
    """Copy `existing_path` to `path`, and call `write_layer` to replace `layer` in the copy.

    Returns False, and writes nothing, if `existing_path` has no other layer or table.
    """
    if not _is_database(existing_path):
        return False
    with (
        wrap_read_errors(existing_path, "a GeoPackage"),
        closing(sqlite3.connect(existing_path)) as database,
    ):
        tables = _list_tables(database)
        last_changes = database.execute(
            "SELECT last_change FROM gpkg_contents WHERE lower(table_name) = ?", (layer,)
        ).fetchall()
    other_tables = {name for name in tables if name.lower() != layer}
    if other_tables and other_tables != tables and last_changes != [(LAST_CHANGE,)]:
        raise UavcvError(
            f"{existing_path}: its layer '{layer}' was written or edited by another program;"
            " rename that layer, or write to another file"
        )
    _check_closed(existing_path)
    if not other_tables:
        return False
    with closing(sqlite3.connect(existing_path)) as source, closing(sqlite3.connect(path)) as copy:
        source.backup(copy)
    modified_ns = existing_path.stat().st_mtime_ns
    write_layer()
    with closing(sqlite3.connect(path)) as copy:
        tables = _list_tables(copy)
    if not tables > other_tables:  # GDAL starts a new file if it cannot update the copy.
        raise UavcvError(f"{existing_path}: GDAL cannot add a layer to it; write to another file")
    _check_closed(existing_path)
    if existing_path.stat().st_mtime_ns != modified_ns:
        raise UavcvError(
            f"{existing_path}: another program changed it meanwhile; run the command again"
        )
    return True


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with suspend_tracking(), path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _list_tables(database: sqlite3.Connection) -> set[str]:
    rows = database.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
    return {name for (name,) in rows if not name.startswith(_SYSTEM_PREFIXES)}


def _check_closed(path: Path) -> None:
    """SQLite would apply the log of an open connection to the new file, and corrupt it."""
    logs = [Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "journal")]
    if logs[0].exists() or (logs[1].exists() and logs[1].stat().st_size):
        raise UavcvError(f"{path}: is open in another program; close it, or write to another file")
