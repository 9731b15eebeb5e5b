"""Tracking with `track`, and annotated video with `detect | track | draw`.

MOT15 in the environment names a directory of MOTChallenge sequences with their frames.
"""

import os
import sys
from pathlib import Path

import cv2
import numpy as np
from measure import (
    DETECTION_PEER,
    WORK_DIRECTORY,
    evaluate_predictions,
    measure_command,
    measure_interleaved,
    print_table,
)

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.scenes import make_metadata_record, make_record, to_json_lines
from tests.support.videos import save_h264
from uavcv import load_dataset

PEER = DETECTION_PEER.replace("peers.py", "tracking_peers.py")
PEER_TRACKERS = {
    "ByteTrack": "bytetrack",
    "BoT-SORT": "botsort",
    "BoT-SORT, tuned": "botsort-tuned",
}


def write_noisy_detections(directory: Path, path: Path) -> int:
    """Write every third frame's true boxes with 3% noise and a tenth dropped. Count the frames."""
    rng, records, frame_count = np.random.default_rng(0), [], 0
    for sample in load_dataset(directory).samples:
        if int(Path(sample.image).stem) % 3 != 1:
            continue
        for box in sample.objects.boxes[~sample.objects.ignore]:
            noisy_box = box + rng.normal(0, 0.03, 4) * np.tile(box[2:] - box[:2], 2)
            if rng.random() > 0.1:
                score = rng.uniform(0.3, 0.95)
                records.append(make_record(sample.image, noisy_box.round(2), "person", score))
        width, height = sample.size
        records.append(make_metadata_record(sample.image, width=width, height=height))
        frame_count += 1
    path.write_text(to_json_lines(*records))
    return frame_count


def benchmark_tracking(data: Path) -> None:
    """IDF1 by sequence, and frames per CPU second. Only uavcv's time includes its start-up."""
    directory = Path(os.getenv("MOT15", data / "mot15")).resolve()
    if not directory.is_dir():
        return print(f"Skipped: {directory} does not exist; set MOT15.\n")
    frame_count = write_noisy_detections(directory, WORK_DIRECTORY / "mot.geojsonl")
    output_path, rows = WORK_DIRECTORY / "tracks.geojsonl", []
    for name, tracker in {"uavcv": None, **PEER_TRACKERS}.items():
        if tracker:
            measure_command(f"{PEER} {tracker} mot.geojsonl {output_path}")
        else:
            timer = f"TIMEFORMAT='%U %S'; (time uavcv track -q mot.geojsonl -o {output_path})"
            measure_command(f"{timer} 2> {output_path}.seconds")
        seconds = sum(map(float, Path(f"{output_path}.seconds").read_text().split()))
        report = evaluate_predictions(f"{output_path} --truth {directory} --task tracks --only-run")
        scores = [sequence["idf1"] for sequence in report["sequences"].values()]
        cells = (f"{score:.3f}" for score in (*scores, np.mean(scores)))
        rows.append([name, *cells, f"{frame_count / seconds:.0f}"])
    names = (Path(sequence).parent.name for sequence in report["sequences"])
    print_table(["Tracker", *names, "Mean", "Frames per CPU second"], rows)


def benchmark_video(data: Path) -> None:
    """300 frames of 1280 x 720 that pan over a photo, detected, tracked and drawn."""
    photo = cv2.imread(min((data / "flight-brighton-dji/images").iterdir()), cv2.IMREAD_COLOR_RGB)
    photo = cv2.resize(photo, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    frames = (photo[n : n + 720, 2 * n : 2 * n + 1280].copy() for n in range(300))
    save_h264(WORK_DIRECTORY / "pan.mp4", frames, np.arange(300) / 30)
    measure_command(f"{DETECTION_PEER} export m.pt - none.csv")
    measure_command("uavcv detect pan.mp4#0 -m m.pt --whole")  # It converts the model.
    yolo = f"{PEER} yolo track source=pan.mp4 conf=0.25 save=True project=$PWD/out model="
    costs = measure_interleaved(
        {
            "uavcv": "uavcv detect pan.mp4 -m m.pt --whole --conf 0.25 --every 1f"
            " | uavcv track | uavcv draw -o out.mp4",
            "yolo track": f"{yolo}m.pt",
            "yolo track, OpenVINO and BoT-SORT": f"{yolo}m_openvino_model tracker=botsort.yaml",
        },
        round_count=1,
    )
    rows = (
        [name, *cost.cells, f"{cost.seconds / costs['uavcv'].seconds:.1f}"]
        for name, cost in costs.items()
    )
    print_table(["Tool", "Seconds", "Peak MB of one process", "Times uavcv's"], rows)


PARTS = (benchmark_tracking, benchmark_video)
