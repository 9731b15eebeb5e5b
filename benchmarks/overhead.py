"""Commands against the decoding and encoding that they cannot avoid, and against their peers."""

import os
import shutil
from pathlib import Path

import color
import mosaic
from all_commands import PLAIN_IO, build_car_tiles, copy_subset
from dataset_commands import SLICE_COMMAND
from measure import (
    WORK_DIRECTORY,
    measure_command,
    measure_interleaved,
    print_comparison,
    print_table,
)


def _print_relative_times(commands: dict[str, str], round_count: int = 3) -> None:
    """Print each command's cost, and its time relative to the first command's."""
    costs = measure_interleaved(commands, round_count)
    reference = next(iter(costs.values())).seconds
    rows = ([name, *cost.cells, f"{cost.seconds / reference:.2f}"] for name, cost in costs.items())
    print_table(["Job", "Seconds", "Peak MB", "Relative time"], rows)


def benchmark_small_tiles(data: Path) -> None:
    """IMAGES (2,100) labeled tiles of 256 px against decoding them, and a third as many."""
    count = int(os.getenv("IMAGES", 2100))
    for name, image_count in (("tiles-all", count), ("tiles-third", count // 3)):
        shutil.rmtree(WORK_DIRECTORY / name, ignore_errors=True)
        copy_subset(build_car_tiles(data), WORK_DIRECTORY / name, image_count)
    measure_command(
        "uavcv filter tiles-all -o tiles.geojsonl && uavcv lct build tiles-third -o tiles.lct"
    )
    commands = {
        "Decoding only": f"{PLAIN_IO} photos tiles-all",
        "`split`, a third": "uavcv split tiles-third -o out/",
        "`split`": "uavcv split tiles-all -o out/",
        "`stats`": "uavcv stats tiles-all",
        "`fuse`": "uavcv fuse tiles.geojsonl --table tiles.lct -o out.geojsonl",
        "`augment`": "uavcv augment tiles-all -o out/",
        "Decoding, and five copies": f"{PLAIN_IO} copies tiles-all",
    }
    _print_relative_times(commands, 1)


def benchmark_regions(data: Path) -> None:
    """Land cover of MEGAPIXELS (600) of forest, as regions and as a class raster."""
    megapixels = int(os.getenv("MEGAPIXELS", 600))
    raster = mosaic.build_mosaic(data, WORK_DIRECTORY / f"{megapixels}.tif", megapixels)
    if not (WORK_DIRECTORY / "site.lct").exists():
        measure_command(f"uavcv lct build {data}/dubai-landcover-masks -o site.lct")
    command = f"uavcv classify {raster.name} -m site.lct -o"
    _print_relative_times(
        {"Class raster": f"{command} out.tif", "Regions": f"{command} out.geojsonl"}, 1
    )


def benchmark_recoding(data: Path) -> None:
    """Two linear DNGs of 45 MP, tiles of a 60 MP raster, and CLAHE of ten 9 MP photos."""
    dngs, photos = color.build_dngs(data, "linear"), data / "flight-brighton-dji/images"
    jobs = {
        name: (f"uavcv colorspace {dngs} --to {space} -o out/", f"{color.PEER} {peer} {dngs}")
        for name, space, peer in (
            ("1024 px", "log --preset paper", "log"),
            ("Full size", "linear", "linear"),
        )
    }
    print_comparison(jobs, "rawpy")
    mosaic.build_mosaic(data, WORK_DIRECTORY / "60.tif", 60)
    _print_relative_times(
        {
            "`tile`": "uavcv tile 60.tif --format jpg --quality 75 -o out/",
            "Decoding and encoding only": f"{PLAIN_IO} tiles 60.tif",
            "SAHI": SLICE_COMMAND.format("slice_image", "'60.tif', output_file_name='a'", "jpg"),
        }
    )
    _print_relative_times(
        {
            "`enhance --steps clahe`": f"uavcv enhance {photos} --steps clahe -o out/",
            "Decoding and encoding only": f"{PLAIN_IO} recode {photos}",
            "OpenCV": f"{color.PEER} tone {photos} clahe",
        }
    )


def benchmark_models(data: Path) -> None:
    """`uavcv models` with an empty cache, against `--help`."""
    commands = {
        "`--help`": "uavcv --help",
        "`models`": "XDG_CACHE_HOME=$PWD/out uavcv models",
    }
    _print_relative_times(commands, 5)


PARTS = (benchmark_small_tiles, benchmark_regions, benchmark_recoding, benchmark_models)
