"""The commands that read object streams, on synthetic objects."""

import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
from affine import Affine
from geolocation import write_objects
from measure import WORK_DIRECTORY, print_comparison, print_costs

from uavcv.core.detections import Detections
from uavcv.imagery.georef import Georef
from uavcv.labels.dataset import Sample
from uavcv.labels.stream import write_stream

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.flights import make_located_record
from tests.support.scenes import to_json_lines


def write_located_objects(name: str, count: int, image_count: int = 1) -> str:
    """Write boxes of 0.3 to 0.8 m, one per square meter, of rasters that do not exist."""
    if (path := WORK_DIRECTORY / name).exists():
        return name
    rng, side_px = np.random.default_rng(0), round(100 * count**0.5)
    georef = Georef(Affine(0.01, 0, 404000, 0, -0.01, 3285000), "EPSG:32617", side_px, side_px)
    corners = rng.uniform(0, side_px - 80, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(30, 80, (count, 2))]).round(2)
    objects = Detections.from_arrays(boxes, ["pear"] * count, scores=rng.random(count).round(5))
    samples = (
        Sample.from_detections(f"{index}.tif", part, (side_px, side_px), georef)
        for index, part in enumerate(objects.split([count // image_count] * image_count))
    )
    with path.open("wb") as file:
        write_stream(samples, file)
    return name


def benchmark_filter(data: Path) -> None:
    """300,000 located objects, of which half are kept, against jq."""
    one_image = write_located_objects("one-image.geojsonl", 300_000)
    many_images = write_located_objects("many-images.geojsonl", 300_000, 3000)
    commands = "uavcv filter --min-score 0.5", "jq -c 'select(.properties.score >= 0.5)'"
    templates = {
        "One image": f"{{}} {one_image}",
        "One image, piped": f"cat {one_image} | {{}}",
        "3,000 images": f"{{}} {many_images}",
    }
    jobs = {
        name: tuple(f"{template.format(command)} >out.geojsonl" for command in commands)
        for name, template in templates.items()
    }
    print_comparison(jobs, "jq")


def benchmark_locate(data: Path) -> None:
    """A million objects in 1,000 blank photos. A given yaw is not checked."""
    with chdir(WORK_DIRECTORY):
        if not Path("photos.geojsonl").exists():
            write_objects("photos.geojsonl", 10**6)
    command = "uavcv locate photos.geojsonl -o out.geojsonl"
    print_costs([command, f"{command} --yaw 0"])


def benchmark_assess(data: Path) -> None:
    """A million objects in one raster; and two objects 13 km apart."""
    records = make_located_record(0, 0), make_located_record(9200, 9200)
    (WORK_DIRECTORY / "sparse.geojsonl").write_text(to_json_lines(*records))
    names = write_located_objects("raster.geojsonl", 10**6), "sparse.geojsonl"
    print_costs([f"uavcv assess {name} --grid 10 -o out.gpkg" for name in names])


def benchmark_objects(data: Path) -> None:
    """A million located boxes, written as a GeoPackage and as CSV."""
    raster = write_located_objects("raster.geojsonl", 10**6)
    print_costs([f"uavcv filter {raster} -o out.{suffix}" for suffix in ("gpkg", "csv")])


def benchmark_gis_output(data: Path) -> None:
    """A million located boxes, written in the formats that `objects` omits."""
    raster = write_located_objects("raster.geojsonl", 10**6)
    suffixes = ("shp", "fgb", "parquet")
    print_costs([f"uavcv filter {raster} -o out.{suffix}" for suffix in suffixes])


PARTS = (
    benchmark_filter,
    benchmark_locate,
    benchmark_assess,
    benchmark_objects,
    benchmark_gis_output,
)
