"""Descriptions of bundled models, model files and untrained architectures.

Building every network takes 20 s, so the rows for the default options are stored in
`catalog.json`, which `make catalog` rewrites. Reading them imports neither NumPy nor PyTorch.
"""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uavcv.core.errors import require_extra
from uavcv.models.registry import BUNDLED_MODELS

if TYPE_CHECKING:
    from uavcv.models.loading import DetectorModel

DEFAULT_IMAGE_SIZE = 640
_CATALOG_PATH = Path(__file__).with_suffix(".json")


def list_model_names() -> tuple[str, ...]:
    """Return the bundled models, and the architectures if the `ml` extra is installed."""
    return tuple(_load_catalog())


def get_stored_row(name: str) -> dict[str, Any] | None:
    """Return what `describe_model(name)` would, or None if that is not stored."""
    return None if Path(name).exists() else _load_catalog().get(name)


@cache
def _load_catalog() -> dict[str, dict[str, Any]]:
    rows = {row["name"]: row for row in json.loads(_CATALOG_PATH.read_bytes())}
    bundled_rows = {name: rows[name] | {"scores": m.scores} for name, m in BUNDLED_MODELS.items()}
    return rows | bundled_rows if find_spec("ultralytics") else bundled_rows


def save_catalog() -> None:
    from uavcv.nn.config import LISTED_ARCHITECTURES

    lines = (json.dumps(describe_model(name)) for name in (*BUNDLED_MODELS, *LISTED_ARCHITECTURES))
    _CATALOG_PATH.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def describe_model(
    name: str,
    *,
    class_count: int | None = None,
    image_size: int = DEFAULT_IMAGE_SIZE,
    switches: Mapping[str, str] | None = None,
    sparse: bool = True,
    measure_latency_ms: Callable[[DetectorModel], float] | None = None,
) -> dict[str, Any]:
    """Return one row of `uavcv models --json`.

    Args:
        name: A bundled model, a model file or an architecture.
        class_count: For an architecture; by default, the number that it was published with.
        switches: The `--set` options of an architecture.
        sparse: As in `open_model`.
        measure_latency_ms: If given, its result is added as `latency_ms`.
    """
    from uavcv.models.loading import convert_model, open_model
    from uavcv.training.complexity import UntrainedModel

    row: dict[str, Any] = {"name": name}
    if name in BUNDLED_MODELS or Path(name).exists() or Path(name).suffix:
        model = open_model(Path(name), sparse=sparse)
        row["classes"] = len(model.card.classes)
        row["imgsz"] = min(model.input_shape[2:]) or image_size
        row["card"] = json.loads(model.card.to_json())
        if bundled := BUNDLED_MODELS.get(name):
            row |= {"parameters": _count_parameters(bundled.path), "scores": bundled.scores}
    else:
        require_extra("ml", ("torch", "ultralytics", "timm"), f"measuring {name}")
        untrained = UntrainedModel(name, class_count, image_size, switches or {})
        row["classes"] = len(untrained.card.classes)
        row |= untrained.get_complexity() | {"imgsz": image_size}
        if measure_latency_ms:
            with untrained.export_temporarily() as path:
                model = convert_model(path, sparse=sparse)
    if measure_latency_ms:
        row["latency_ms"] = measure_latency_ms(model)
    return row


def _count_parameters(path: Path) -> int:
    import onnx

    return sum(math.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer)
