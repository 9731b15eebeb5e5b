"""Every command on a small input and on ten times a typical input, compared with plain I/O."""

import json
import os
import shutil
import sys
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import mosaic
import shapely
from geolocation import write_objects
from measure import WORK_DIRECTORY, Cost, measure_clean_run, measure_command, print_table

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support import flights
from tests.support.tile_server import TileServer

PLAIN_IO = f"python {Path(__file__).resolve().with_name('plain_io.py')}"


class InputSize(NamedTuple):
    photos: int
    megapixels: int
    tiles: int
    species: int
    objects: int
    strips: int


SIZES = {
    "small": InputSize(2, 4, 50, 63, 1000, 1),
    "large": InputSize(200, 400, 3000, 1092, 10**6, 10),
}
BASELINE_COMMANDS = {
    "photos": f"{PLAIN_IO} photos photos",
    "ortho.tif": f"{PLAIN_IO} raster ortho.tif",
    "cars": f"{PLAIN_IO} photos cars",
    "labels": "cp -r cars out",
    "species": f"{PLAIN_IO} photos species",
    "objects": f"{PLAIN_IO} lines placed.geojsonl >out.geojsonl",
    "flown": f"{PLAIN_IO} photos flown",
    "copy": "cp -r photos out; sync",
}
# Each job is a command, its key in `BASELINE_COMMANDS`, and a command that pipes its input.
LIST_PHOTOS, CAT_LABELS = "find photos -name '*.jpg'", "cat cars.geojsonl"
CAT_DETECTIONS, CAT_LOCATED, CAT_TREES = (
    f"cat {name}.geojsonl" for name in ("found", "placed", "trees")
)
JOBS = [
    ("info photos --json", "", LIST_PHOTOS),
    ("fetch --at 46,11 --size $SIDE --source $TILES --rate 9999 --refresh -o out.tif", "", ""),
    ("colorspace photos --to log --width 1024 -o out/", "photos", LIST_PHOTOS),
    ("enhance photos --steps clahe,wb -o out/", "photos", LIST_PHOTOS),
    ("convert cars --to coco -o out/", "labels", CAT_LABELS),
    ("tile ortho.tif -o out/", "ortho.tif", "echo ortho.tif"),
    ("split cars -o out/", "cars", CAT_LABELS),
    ("clean cars -o out/", "labels", CAT_LABELS),
    ("augment cars -o out/", "cars", CAT_LABELS),
    ("stats cars", "cars", CAT_LABELS),
    ("features species --no-cache -o out.npz", "species", "find species -name '*.jpg'"),
    ("train classifier species.npz -o out.clf", "species", ""),
    ("train detector cars --from-scratch --imgsz 256 --epochs 1 -o out.onnx", "cars", ""),
    ("models", "", ""),
    ("export ../m.onnx --format openvino -o out/", "", ""),
    ("detect ortho.tif -m ../m.onnx -o out.geojsonl", "ortho.tif", "echo ortho.tif"),
    ("lct build cars -o out.lct", "cars", CAT_LABELS),
    ("classify ortho.tif -m ../roofs.lct -o out.tif", "ortho.tif", "echo ortho.tif"),
    ("fuse cars.geojsonl --table ../cars.lct -o out.geojsonl", "cars", CAT_LABELS),
    ("filter placed.geojsonl --min-score 0.5 -o out.geojsonl", "objects", CAT_LOCATED),
    ("filter placed.geojsonl -o out.gpkg", "objects", CAT_LOCATED),
    ("filter placed.geojsonl -o out.csv", "objects", CAT_LOCATED),
    ("locate found.geojsonl -o out.geojsonl", "objects", CAT_DETECTIONS),
    ("dedupe flown.geojsonl -o out.geojsonl", "flown", "cat flown.geojsonl"),
    ("assess placed.geojsonl --grid 10 -o out.gpkg", "objects", CAT_LOCATED),
    ("plan survey field.geojson --camera mavic-3e --height 40 -o out.kmz", "", ""),
    ("plan revisit flown.geojsonl --height 20 -o out.plan", "", "cat flown.geojsonl"),
    ("watch photos --once", "", ""),
    ("send photos out", "copy", ""),
    ("alert placed.geojsonl --rules ../rules.toml --dry-run", "objects", CAT_LOCATED),
    ("draw trees.geojsonl -o out.jpg", "ortho.tif", CAT_TREES),
    ("report trees.geojsonl -o out.html", "ortho.tif", CAT_TREES),
    ("eval trees.geojsonl --truth ortho.json", "", CAT_TREES),
    ("compare results --rows model --over fold", "", "cat results/*"),
]


def build_car_tiles(data: Path) -> Path:
    measure_command(f"uavcv tile {data}/aerial-cars-yolo --size 256 --format jpg -o car-tiles/")
    return WORK_DIRECTORY / "car-tiles"


def copy_subset(source: Path, directory: Path, count: int) -> None:
    """Copy `count` evenly spaced images, with their YOLO labels if they have any."""
    images = sorted(source.rglob("*.jpg"))
    for index in range(count := min(count, len(images))):
        path = images[index * len(images) // count]
        label = Path(str(path).replace("/images/", "/labels/")).with_suffix(".txt")
        for item in filter(Path.exists, (path, label, source / "data.yaml")):
            (target := directory / item.relative_to(source)).parent.mkdir(0o777, True, True)
            shutil.copyfile(item, target)


def _prepare_inputs(data: Path, name: str, size: InputSize) -> None:
    if (root := WORK_DIRECTORY / name).joinpath("results").exists():
        return
    shutil.rmtree(root, ignore_errors=True)
    (root / "photos").mkdir(parents=True)
    sources = sorted((data / "flight-brighton-dji/images").iterdir())
    for index, path in enumerate(islice(cycle(sources), size.photos)):
        shutil.copyfile(path, root / f"photos/{index}.jpg")
    mosaic.build_mosaic(data, root / "ortho.tif", size.megapixels, 7, "tyrol-roofs-yoloseg")
    copy_subset(build_car_tiles(data), root / "cars", size.tiles)
    copy_subset(data / "ucmerced-classes/train", root / "species", size.species)
    with chdir(root):
        write_objects("found.geojsonl", size.objects)
        trees = flights.make_orchard(seed=3)
        Path("views.geojsonl").write_text(
            flights.simulate_flight("flown", trees, size.strips, 10, seed=3)[0]
        )
        flights.save_shapes("field.geojson", shapely.Point(0, 0).buffer(200 * size.strips))
    measure_command(
        f"cd {name}; uavcv filter cars -o cars.geojsonl && uavcv features species -o species.npz"
        " && uavcv locate found.geojsonl -o placed.geojsonl"
        " && uavcv locate views.geojsonl -o flown.geojsonl"
        " && uavcv filter ortho.json -o trees.geojsonl"
        " && uavcv eval trees.geojsonl --truth ortho.json -o scores.json"
    )
    (root / "results").mkdir()
    scores = json.loads((root / "scores.json").read_text())
    for index in range(5 * size.photos):
        tags = {"model": index // 5, "fold": index % 5}
        (root / f"results/{index}.json").write_text(json.dumps(scores | {"tags": tags}))


def _make_piped_command(command: str, stdin_command: str) -> str:
    """Rewrite `command` to read from stdin and write its records to stdout."""
    arguments = command.replace("-o out.geojsonl", ">out.geojsonl").split()
    arguments[2 if arguments[0] in ("lct", "plan") else 1] = "-"
    return f"{stdin_command} | uavcv {' '.join(arguments)}"


def benchmark_everything(data: Path) -> None:
    """Every command. ONLY="detect tile" in the environment runs only those."""
    if not (WORK_DIRECTORY / "cars.lct").exists():
        measure_command(
            f"uavcv export m.pt -o m.onnx && uavcv lct build {data}/tyrol-roofs-yoloseg"
            f" -o roofs.lct && uavcv lct build {build_car_tiles(data)} -o cars.lct"
        )
    (WORK_DIRECTORY / "rules.toml").write_text('[[rule]]\nname = "sure"\nmin_score = 0.999\n')
    for name, size in SIZES.items():
        _prepare_inputs(data, name, size)
    selected_commands = os.environ.get("ONLY", "").split()
    with TileServer() as server:

        def measure_cost(name: str, command: str) -> Cost:
            variables = f"SIDE={1024 * SIZES[name].strips} TILES='{server.url}'"
            return measure_clean_run(f"{variables}; {command}", name)

        baseline_costs: dict[str, Cost] = {}

        def measure_row(command: str, baseline_name: str, stdin_command: str) -> list[str]:
            if baseline_name and baseline_name not in baseline_costs:
                baseline_costs[baseline_name] = measure_cost(
                    "large", BASELINE_COMMANDS[baseline_name]
                )
            cells = [f"`{command}`".replace("../", "")]
            for name in SIZES:
                seconds, megabytes = (cost := measure_cost(name, f"uavcv {command}")).cells
                cells += [
                    seconds,
                    measure_cost(name, _make_piped_command(command, stdin_command)).cells[0]
                    if stdin_command
                    else "",
                    megabytes,
                ]
            return [
                *cells,
                f"{cost.seconds / baseline_costs[baseline_name].seconds:.1f}"
                if baseline_name
                else "",
            ]

        print_table(
            ["Command", "Small: s", "Piped", "MB", "Large: s", "Piped", "MB", "Times plain I/O"],
            (
                measure_row(*job)
                for job in JOBS
                if not selected_commands or job[0].split()[0] in selected_commands
            ),
        )
    print_table(
        ["Plain I/O", "Seconds"],
        [[baseline_name, item.cells[0]] for baseline_name, item in baseline_costs.items()],
    )


PARTS = (benchmark_everything,)
