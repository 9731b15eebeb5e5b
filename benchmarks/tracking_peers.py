"""Ultralytics' trackers on given detections, and its `yolo track` command.

Usage: tracking_peers.py TRACKER IN.geojsonl OUT.geojsonl, or tracking_peers.py yolo ARGUMENT...
The first form writes the CPU seconds of its loop, without the imports, to OUT.geojsonl.seconds.
"""

import json
import sys
import time
from itertools import groupby
from pathlib import Path

import peers  # noqa: F401  It disables the network use of the libraries below.

# isort: split
import cv2
import numpy as np
from ultralytics.cfg import entrypoint
from ultralytics.engine.results import Boxes
from ultralytics.trackers.track import TRACKER_MAP
from ultralytics.utils import ROOT, YAML, IterableSimpleNamespace

TUNED_SETTINGS = {"match_thresh": 0.95, "fuse_score": False}


def track_frames(name: str, frames: list[list[dict]]) -> None:
    """Add `track_id` to the records that the tracker outputs. Each frame ends with its metadata."""
    tracker_type, _, variant = name.partition("-")
    settings = YAML.load(ROOT / f"cfg/trackers/{tracker_type}.yaml")
    settings |= TUNED_SETTINGS if variant else {}
    tracker = TRACKER_MAP[tracker_type](IterableSimpleNamespace(**settings))
    for *objects, metadata in frames:
        image = None if tracker_type == "bytetrack" else cv2.imread(metadata["image"])
        rows = np.array([[*item["box"], item["score"], 0] for item in objects]).reshape(-1, 6)
        for row in tracker.update(Boxes(rows, (metadata["height"], metadata["width"])), image):
            objects[int(row[-1])]["track_id"] = int(row[4])


def main(name: str, source: Path, target: Path) -> None:
    features = list(map(json.loads, source.read_text().splitlines()))
    records = (feature["properties"] for feature in features)
    frames = [list(group) for _, group in groupby(records, lambda record: record["image"])]
    cv2.setNumThreads(1)  # It is faster for each CPU second.
    start = time.process_time()
    for _, sequence in groupby(frames, lambda frame: Path(frame[0]["image"]).parent):
        track_frames(name, list(sequence))
    Path(f"{target}.seconds").write_text(str(time.process_time() - start))
    kept = (f for f in features if f["properties"].keys() & {"track_id", "kind"})
    target.write_text("".join(json.dumps(feature) + "\n" for feature in kept))


if __name__ == "__main__":
    if sys.argv[1] == "yolo":
        entrypoint(" ".join(sys.argv[1:]))
    else:
        main(sys.argv[1], *map(Path, sys.argv[2:]))
