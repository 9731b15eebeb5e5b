"""Safe parsing of XML label files."""

import math
import re
from typing import Any
from xml.etree import ElementTree

from uavcv.labels.label_files import read_bytes

Element = ElementTree.Element


def read_xml(path: str) -> bytes:
    """Return a file's text. Entities are rejected, as they can be XML bombs."""
    text = read_bytes(path)
    if b"<!ENTITY" in text.replace(b"\0", b""):
        raise ValueError("it declares entities")
    return text


def parse_xml(path: str) -> tuple[Element, bytes]:
    """Return the root element and the raw text."""
    return ElementTree.fromstring(text := read_xml(path)), text


def find_element_line(text: bytes, tags: str, index: int) -> int:
    """Return the line of the element at `index` among `tags`, which ElementTree does not record."""
    offsets = [match.start() for match in re.finditer(rf"<(?:{tags})[\s/>]".encode(), text)]
    return text.count(b"\n", 0, offsets[index] if index < len(offsets) else 0) + 1


def parse_number(text: str | None, name: str) -> float:
    if text is None:
        raise ValueError(f"it has no {name}")
    if not math.isfinite(value := float(text.replace(",", "."))):
        raise ValueError(f"its {name}, '{text}', is not a number")
    return value


def parse_attribute_value(text: str) -> Any:
    """Parse a number or a boolean. Non-canonical numbers, such as 007, remain strings."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,15})(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
