"""Zonal statistics with other libraries. Usage: analysis_peers.py PEER OBJECTS RASTER OUTPUT"""

import sys
from pathlib import Path

import numpy as np
import orjson
import pyproj
import rasterio
import shapely


def main(peer: str, objects_path: str, raster_path: str, output_path: str) -> None:
    features = list(map(orjson.loads, Path(objects_path).read_bytes().splitlines()))
    features = [feature for feature in features if feature["geometry"]]
    with rasterio.open(raster_path) as file:
        # Both peers are fastest with the raster in memory, and neither reprojects.
        values, transform = file.read(1), file.transform
        to_raster = pyproj.Transformer.from_crs(4326, file.crs, always_xy=True).transform
    shapes = shapely.from_geojson([orjson.dumps(feature["geometry"]) for feature in features])
    shapes = shapely.transform(shapes, lambda xy: np.column_stack(to_raster(*xy.T)))
    if peer == "rasterstats":
        from rasterstats import zonal_stats

        names = ["mean", "min", "max", "std"]
        rows = zonal_stats(list(shapes), values, affine=transform, nodata=-9999, stats=names)
    else:
        from exactextract import exact_extract
        from exactextract.raster import NumPyRasterSource

        source = NumPyRasterSource(
            values, *rasterio.transform.array_bounds(*values.shape, transform)
        )
        geometries = map(orjson.loads, shapely.to_geojson(shapes))
        zones = [{"type": "Feature", "geometry": item, "properties": {}} for item in geometries]
        results = exact_extract(source, zones, ["mean", "min", "max", "std=stdev"])
        rows = [result["properties"] for result in results]
    with Path(output_path).open("wb") as output:
        for feature, row in zip(features, rows, strict=True):
            feature["properties"] |= {f"v_{name}": value for name, value in row.items()}
            output.write(orjson.dumps(feature) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
