"""Escaping of user text in spreadsheet cells, to prevent formula injection."""

from typing import Any

import orjson

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def escape_cell(value: Any) -> str:
    """Format a cell, prefixing an apostrophe to text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return "" if value is None else to_text(value)


def unescape_cell(text: str) -> str:
    return text[1:] if text[:1] == "'" and text[1:].startswith(_FORMULA_PREFIXES) else text
