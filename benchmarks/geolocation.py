"""Geolocation and deduplication with `locate` and `dedupe`."""

import json
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import orjson
from measure import WORK_DIRECTORY, measure_command, print_table
from scipy.spatial import KDTree

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support import flights
from tests.support.scenes import make_metadata_record, to_json_lines


def _read_features(name: str) -> list[dict]:
    return [json.loads(line) for line in (WORK_DIRECTORY / name).read_bytes().splitlines()]


def write_objects(name: str, count: int) -> None:
    """Write synthetic detections, 1,000 per photo, for photos with 20% overlap."""
    rng = np.random.default_rng(0)
    with Path(name).open("wb") as file:
        for index in range(count // 1000):
            image = flights.CameraPose(index % 32 * 32, index // 32 * 24).save_photo(
                f"many/{index}.jpg"
            )
            corners = rng.uniform(0, [630, 470], (1000, 2))
            boxes = np.hstack([corners, corners + 10]).round(2).tolist()
            for box, score in zip(boxes, rng.random(1000).round(5).tolist(), strict=True):
                record = {"image": image, "label": "pear", "score": score, "box": box}
                feature = {"type": "Feature", "geometry": None, "properties": record}
                file.write(orjson.dumps(feature) + b"\n")
            file.write(to_json_lines(make_metadata_record(image)).encode())


def benchmark_counting(data: Path) -> None:
    """Rendered flights at 30 m, with 3 m of GPS noise and 10 degrees of yaw error."""
    cases = {
        "On the ground": (0, 0),
        "A fifth missed in each photo": (0, 0.2),
        "Up to 5 m tall": (5, 0),
        "Up to 8 m tall": (8, 0),
    }
    rows = []
    for name, (height, miss_rate) in cases.items():
        with chdir(WORK_DIRECTORY):
            stream, ground_truth = flights.simulate_flight(
                "flown",
                flights.make_orchard(height=height, seed=11),
                5,
                9,
                miss_rate=miss_rate,
                seed=11,
            )
            Path("flown.geojsonl").write_text(stream)
        measure_command("uavcv locate flown.geojsonl | uavcv dedupe -o once.geojsonl")
        locations = flights.compute_centroids(_read_features("once.geojsonl"))
        median_error_m = np.median(KDTree(ground_truth[:, :2]).query(locations)[0])
        rows.append(
            [
                name,
                str(stream.count('"label"')),
                str(len(ground_truth)),
                str(len(locations)),
                f"{median_error_m:.2f}",
            ]
        )
    print_table(["Objects", "Views", "Ground truth", "Counted", "Median error, meters"], rows)


def benchmark_registering(data: Path) -> None:
    """The Brighton flight of ten 9 MP photos, repeated side by side."""
    measure_command(
        f"uavcv detect {data}/flight-brighton-dji/images | uavcv locate -o brighton.geojsonl"
    )
    rows = []
    for copy_count in (1, 4, 16):
        with (WORK_DIRECTORY / "repeated.geojsonl").open("w") as file:
            for copy_index in range(copy_count):
                for feature in _read_features("brighton.geojsonl"):
                    properties = feature["properties"]
                    link = (
                        WORK_DIRECTORY / f"repeated/{copy_index}/{Path(properties['image']).name}"
                    )
                    link.parent.mkdir(parents=True, exist_ok=True)
                    if not link.exists():
                        link.symlink_to(properties["image"])
                    properties["image"], shift = str(link), [copy_index * 0.003, 0]
                    shape = feature["geometry"] or properties["footprint"]
                    shape["coordinates"] = np.add(shape["coordinates"], shift).tolist()
                    if "pose" in properties:
                        properties["pose"]["longitude"] += shift[0]
                    print(json.dumps(feature), file=file)
        cost = measure_command("uavcv dedupe repeated.geojsonl -o once.geojsonl")
        rows.append([str(10 * copy_count), *cost.cells, f"{cost.seconds / 10 / copy_count:.2f}"])
    print_table(["Photos", "Seconds", "Peak MB", "Seconds a photo"], rows)


PARTS = (benchmark_counting, benchmark_registering)
