"""The report's score tables."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from uavcv.core.errors import wrap_read_errors
from uavcv.metrics.comparison import FILE_TAG, read_results
from uavcv.render.report.paths import shorten_paths

_SCORE_COLUMNS = {"truth": "truth", "predicted": "predicted", "count_error": "count error"}
_SCORE_COLUMNS |= {"precision": "precision", "recall": "recall", "f1": "F1"}
_SCORE_COLUMNS |= {"map50": "AP50", "map": "AP", "accuracy": "accuracy"}


def read_score_tables(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the tables of each `eval --json` result in `path`."""
    with wrap_read_errors(path, "a result"):
        for tags, result in read_results(path.read_bytes(), str(path)):
            yield from build_score_tables(result, Path(tags[FILE_TAG]).name)


def build_score_tables(result: Mapping[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """Yield a table with a row for each class, and one with a row for each group, if any."""

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and math.isfinite(value)

    columns = {key: title for key, title in _SCORE_COLUMNS.items() if key in result}
    groups = result.get("groups") or {}
    results_by_heading = {
        "class": [*result["classes"].items(), ("all", result)],
        "group": list(zip(shorten_paths(groups).values(), groups.values(), strict=True)),
    }
    for heading, results in results_by_heading.items():
        rows = [(n, {key: r[key] for key in columns if is_number(r.get(key))}) for n, r in results]
        if rows:
            yield {"name": name, "heading": heading, "columns": columns, "rows": rows}
