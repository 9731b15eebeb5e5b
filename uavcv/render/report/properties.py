"""The objects' properties as columns, by which the page colors and describes them."""

from collections import Counter
from typing import Any

import numpy as np

from uavcv.core.detections import Detections
from uavcv.render.report.paths import hide_directory

_MAX_PROPERTIES = 40
_OMITTED = {"image", "label", "score", "ignore", "area_px", "unplaced"}


def encode_properties(objects: Detections, first: str | None) -> dict[str, dict[str, Any]]:
    """Return the scalar properties that the most objects have, always with `first`.

    A text property has `categories`, by descending frequency, which its `values` index.
    """
    rows: list[dict[str, Any]] = [
        record["properties"] if record else {} for record in objects.records
    ]
    counts = Counter(name for row in rows for name in row)
    names = sorted(counts, key=lambda name: (name != first, -counts[name]))
    columns = {"score": _encode_numbers(objects.scores)}
    for name in [name for name in names if name not in _OMITTED][:_MAX_PROPERTIES]:
        values = [row.get(name) for row in rows]
        types = set(map(type, values)) - {type(None)}
        if types <= {int, float}:
            columns[name] = _encode_numbers(np.array(values, float))
        elif types <= {int, float, bool, str}:
            categories = [v for v, _ in Counter(values).most_common() if v is not None]
            indices = {value: index for index, value in enumerate(categories)}
            texts = [str(hide_directory(value)) for value in categories]
            columns[name] = {"values": list(map(indices.get, values)), "categories": texts}
    return {name: column for name, column in columns.items() if column}


def _encode_numbers(values: Any) -> dict[str, Any]:
    """Round to four digits of the color scale's range, which excludes outliers."""
    if not len(known := values[np.isfinite(values)]):
        return {}
    low, high = np.quantile(known, [0.02, 0.98], method="nearest").tolist()
    low, high = (low, high) if low < high else (known.min().item(), known.max().item())
    decimals = int(np.clip(3 - np.floor(np.log10(high - low or abs(high) or 1)), 0, 12))
    return {"values": values.round(decimals).tolist(), "range": [low, high]}
