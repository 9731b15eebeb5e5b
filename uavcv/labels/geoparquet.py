"""GeoParquet 1.1 with WKB geometries. The GDAL in pyogrio's wheels has no Parquet driver."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

_JSON_TYPES = (str, int, float, list, dict, type(None))
_ROW_GROUP_SIZE = 2**16


def write_geoparquet(
    batches: Any, path: Path, geometry_name: str, geometry_types: list[str], crs: str | None
) -> None:
    """Write an Arrow stream. A `crs` of None is longitude and latitude in WGS 84."""
    import pyproj
    from arro3.io import write_parquet

    column: dict[str, Any] = {"encoding": "WKB", "geometry_types": geometry_types}
    column |= {"crs": pyproj.CRS(crs).to_json_dict()} if crs else {}
    geo = {"version": "1.1.0", "primary_column": geometry_name, "columns": {geometry_name: column}}
    write_parquet(
        batches,
        str(path),
        compression="snappy",
        key_value_metadata={"geo": orjson.dumps(geo).decode()},
        max_row_group_size=_ROW_GROUP_SIZE,
        skip_arrow_metadata=True,
    )


def read_geoparquet(path: Path) -> Iterator[tuple[dict[str, list[Any]], Any, str | None]]:
    """Yield batches of attributes by column, with their WKB geometries and the CRS."""
    from arro3.io import read_parquet

    with path.open("rb") as file:
        reader = read_parquet(file)
        if not (text := reader.schema.metadata.get(b"geo")):
            raise ValueError("it is Parquet without GeoParquet's 'geo' metadata")
        geo = orjson.loads(text)
        column = geo["columns"][geo["primary_column"]]
        if column["encoding"] != "WKB":
            raise ValueError(f"its geometry encoding is '{column['encoding']}'; save it as WKB")
        crs = orjson.dumps(column["crs"]).decode() if column.get("crs") else None
        bounds_name = column.get("covering", {}).get("bbox", {}).get("xmin", [None])[0]
        names = [n for n in reader.schema.names if n not in (*geo["columns"], bounds_name)]
        for batch in reader:
            columns = {
                name: [v if isinstance(v, _JSON_TYPES) else str(v) for v in batch[name].to_pylist()]
                for name in names
            }
            yield columns, batch[geo["primary_column"]].to_pylist(), crs
