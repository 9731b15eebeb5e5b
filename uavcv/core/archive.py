"""`.npz` archives of arrays with JSON metadata. Nothing in them is unpickled."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.serialization import check_version


def save_archive(
    path: Path, metadata: dict[str, Any], arrays: dict[str, Any], compress: bool = False
) -> None:
    metadata_bytes = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    with path.open("wb") as file:
        (np.savez_compressed if compress else np.savez)(file, facts=metadata_bytes, **arrays)


def load_archive(path: Path, version: int, creator: str) -> tuple[Any, dict[str, Array]]:
    """Return the metadata and the arrays. `creator` names the command that writes such files."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"it is truncated, or is not from {creator}")
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except zipfile.BadZipFile, zlib.error, NotImplementedError:
        raise ValueError("it is damaged") from None
    if "facts" not in arrays:
        raise ValueError(f"it is not from {creator}")
    metadata = json.loads(arrays["facts"].tobytes())
    check_version(metadata["version"], version)
    return metadata, arrays


def save_graph(path: Path, version: int, graph: bytes, **metadata: Any) -> None:
    """Write a serialized ONNX graph as a cache entry."""
    save_archive(path, {"version": version, **metadata}, {"graph": np.frombuffer(graph, np.uint8)})


def load_graph(path: Path, version: int) -> tuple[bytes, Any]:
    metadata, arrays = load_archive(path, version, "uavcv")
    return arrays["graph"].tobytes(), metadata


def check_checkpoint(path: Path) -> None:
    """Verify the CRCs of a checkpoint, which PyTorch ignores. Raise `ValueError` if one fails."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # The legacy format has no checksums.
            return
    if not zipfile.is_zipfile(path):
        raise ValueError("it is truncated")
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise ValueError("it is damaged")


def select_by_prefix(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Return the arrays whose keys start with `prefix/`, with that prefix removed."""
    return {
        k.removeprefix(f"{prefix}/"): v for k, v in arrays.items() if k.startswith(f"{prefix}/")
    }
