"""`index`, `measure`, `diff` and `gaps`, on synthetic plantations and rasters."""

import sys
from pathlib import Path

import numpy as np
import orjson
import rasterio
import shapely
from measure import WORK_DIRECTORY, measure_interleaved, print_costs, print_table

from uavcv.analysis.vacancies import find_vacancies
from uavcv.core.detections import Detections
from uavcv.imagery.files import open_image
from uavcv.labels.dataset import Sample
from uavcv.labels.write import write_objects

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.plantations import PATTERNS, compute_f1, make_plantation
from tests.support.scenes import UTM, make_terrain

PEER = f"python {Path(__file__).resolve().with_name('analysis_peers.py')}"


def save_raster(name: str, side_px: int, band_count: int, dtype: str) -> None:
    """Write a tiled GeoTIFF at 10 cm that repeats a block of noise."""
    block = make_terrain(512, 512).transpose(2, 0, 1)[:band_count].astype(dtype)
    shape = (side_px, side_px, band_count)
    options = {"tiled": True, "compress": "zstd", "zstd_level": 1, "dtype": dtype, **UTM}
    with rasterio.open(WORK_DIRECTORY / name, "w", "GTiff", *shape, **options) as file:
        for y, x in np.ndindex(side_px // 512, side_px // 512):
            file.write(block, window=((y * 512, y * 512 + 512), (x * 512, x * 512 + 512)))


def save_objects(
    name: str, raster: str, centers: np.ndarray, radius_px: float, is_round: bool
) -> None:
    boxes = (np.tile(centers, 2) + radius_px * np.array([-1, -1, 1, 1])).round(2)
    polygons = shapely.buffer(shapely.points(centers), radius_px) if is_round else None
    objects = Detections.from_arrays(boxes, ["tree"] * len(boxes), scores=0.9, polygons=polygons)
    with open_image(WORK_DIRECTORY / raster) as image:
        sample = Sample.from_detections(raster, objects, image.bounds[2:], image.georef)
    write_objects([sample], WORK_DIRECTORY / name, ".geojsonl")


def _read_statistics(name: str) -> np.ndarray:
    lines = (WORK_DIRECTORY / name).read_bytes().splitlines()
    records = [orjson.loads(line)["properties"] for line in lines if b"v_mean" in line]
    return np.array([[row[f"v_{key}"] for key in ("mean", "min", "max", "std")] for row in records])


def benchmark_measure(data: Path) -> None:
    """`measure` on a float32 raster of 26 MP, against rasterstats and exactextract."""
    save_raster("v.tif", 5120, 1, "float32")
    cases = {
        "10,000 boxes of 40 px": (10_000, 20, False),
        "5,000 crowns of 60 px, with 64 vertices": (5000, 30, True),
        "100 plots of 1,000 px": (100, 500, True),
    }
    rows = []
    for name, (count, radius_px, is_round) in cases.items():
        centers = np.random.default_rng(0).uniform(radius_px, 5120 - radius_px, (count, 2))
        save_objects("zones.geojsonl", "v.tif", centers, radius_px, is_round)
        commands = {"uavcv": "uavcv measure zones.geojsonl --raster v=v.tif -o uavcv.geojsonl"}
        for peer in ("rasterstats", "exactextract"):
            commands[peer] = f"{PEER} {peer} zones.geojsonl v.tif {peer}.geojsonl"
        seconds = [cost.seconds for cost in measure_interleaved(commands, 1).values()]
        errors = _read_statistics("uavcv.geojsonl") - _read_statistics("exactextract.geojsonl")
        ratio, error = seconds[1] / seconds[0], np.abs(errors).max()
        rows.append([name, *(f"{value:.2f}" for value in seconds), f"{ratio:.1f}", f"{error:.1g}"])
    header = ["Objects", "uavcv, seconds", "rasterstats", "exactextract", "rasterstats' ratio"]
    print_table([*header, "Largest difference from exactextract"], rows)


def benchmark_gaps(data: Path) -> None:
    """F1 of `gaps` on synthetic fields of 30 rows, over 5 rotations each."""
    cases = {
        "8% missing, position noise of 5% of the spacing": {},
        "Noise of 10%": {"jitter": 0.1},
        "Noise of 15%": {"jitter": 0.15},
        "20% missing": {"missing": 0.2},
        "A diagonal road": {"road": (35, 2)},
        "An L-shaped field": {"outline": "corner"},
        "Rows of unequal length": {"outline": "ragged"},
    }

    def compute_mean_f1(pattern: str, settings: dict) -> float:
        fields = [make_plantation(pattern, seed, **settings) for seed in range(100, 105)]
        radius = PATTERNS[pattern][0] / 2
        return np.mean([compute_f1(find_vacancies(a).points, b, radius) for a, b in fields])

    rows = (
        [name, *(f"{compute_mean_f1(pattern, settings):.2f}" for pattern in PATTERNS)]
        for name, settings in cases.items()
    )
    print_table(["Field", *map(str.capitalize, PATTERNS)], rows)


def save_large_survey() -> None:
    save_raster("rgb600.tif", 24_576, 3, "uint8")
    save_raster("dsm600.tif", 24_576, 1, "float32")
    rng = np.random.default_rng(0)
    centers = np.mgrid[100:24_500:23.7, 100:24_500:23.7].reshape(2, -1).T[:, ::-1]
    centers += rng.normal(0, 1, centers.shape)
    for name, shift_px in (("before.geojsonl", 0), ("after.geojsonl", 35)):
        selected = centers[rng.random(len(centers)) > 0.05]
        save_objects(name, "rgb600.tif", selected + shift_px, 8, False)
    with open_image(WORK_DIRECTORY / "rgb600.tif") as image:
        zone = shapely.segmentize(shapely.Polygon(image.georef.footprint), 1e-3)
    (WORK_DIRECTORY / "zone.geojson").write_text(shapely.to_geojson(zone))


def benchmark_analysis_size(data: Path) -> None:
    """Time and memory on 600 MP and a million objects."""
    save_large_survey()
    commands = [
        "uavcv index rgb600.tif --index vari -o out.tif",
        "uavcv measure after.geojsonl --raster v=dsm600.tif --dsm dsm600.tif -o out.geojsonl",
        "uavcv diff before.geojsonl after.geojsonl -o out.geojsonl",
        "uavcv gaps after.geojsonl -o out.geojsonl",
        "uavcv assess after.geojsonl --group image -o out.csv",
        "uavcv assess after.geojsonl --zones zone.geojson -o out.csv",
        "uavcv report after.geojsonl -o out.html",
    ]
    print_costs(commands)


PARTS = (benchmark_measure, benchmark_gaps, benchmark_analysis_size)
