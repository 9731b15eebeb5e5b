"""`uavcv track`, and tracks in `dedupe`, `assess`, `alert` and `draw`."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pyogrio
import pytest

from tests.conftest import ROOT
from tests.integration.test_docs import extract_commands
from tests.support.flights import SIZE, CameraPose, format_mavic_cue, make_ground_texture
from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_terrain,
    save_photo,
    to_json_lines,
    write_text,
)
from tests.support.servers import run_in_background
from tests.support.videos import save_h264
from uavcv import load_dataset, track_detections

WALKER_COUNT, FRAME_COUNT, FRAME_RATE = 11, 30, 5
SPEEDS_M_S = np.linspace(0, 1.5, WALKER_COUNT)


@dataclass
class Flight:
    directory: Path
    detections: str
    tracks: str


def get_pose(time_s):
    """Fly east while climbing and yawing by 4 degrees a frame."""
    return CameraPose(1.5 * time_s, 0, height=45 + 2 * time_s, yaw=20 * time_s)


@pytest.fixture(scope="module")
def synthetic_flight(tmp_path_factory, uavcv):
    """Walkers of 7 px. A tenth of the boxes is missing, and walker 10 is hidden for a second."""
    rng, texture = np.random.default_rng(0), make_ground_texture()
    angles = np.linspace(0, 2 * np.pi, WALKER_COUNT, endpoint=False)
    starts = 8 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]) + [3, 0, 0]
    velocities = SPEEDS_M_S[:, None] * np.column_stack(
        [-np.sin(angles), np.cos(angles), 0 * angles]
    )
    frames, records, times_s = [], [], np.arange(FRAME_COUNT) / FRAME_RATE
    for index, time_s in enumerate(times_s):
        boxes, walkers = get_pose(time_s).project_boxes(starts + velocities * time_s, 0.6)
        frames.append(get_pose(time_s).render_image(texture, boxes))
        for box, walker in zip(boxes + rng.normal(0, 0.3, boxes.shape), walkers, strict=True):
            if rng.random() > 0.1 and not (walker == 10 and 12 <= index < 17):
                label = "bicycle" if (walker, index) == (3, 20) else "person"
                records.append(make_record(f"a.mp4#{index}", box, label, walker=int(walker)))
        records.append(make_metadata_record(f"a.mp4#{index}", width=SIZE[0], height=SIZE[1]))
    with chdir(directory := tmp_path_factory.mktemp("flight")):
        save_h264("a.mp4", frames, times_s)
        cues = (
            f"{n + 1}\n00:00:0{t:.3f} --> 00:00:0{t + 0.2:.3f}\n".replace(".", ",")
            + f"{format_mavic_cue(get_pose(t))} [gb_yaw: {get_pose(t).yaw} gb_pitch: -90]\n\n"
            for n, t in enumerate(times_s)
        )
        write_text("a.SRT", "".join(cues))
        result = uavcv("track", detections := to_json_lines(*records))
    assert result.has_message(f"person: {WALKER_COUNT}")
    return Flight(directory, detections, result.stdout)


@pytest.fixture
def flight(synthetic_flight):
    shutil.copytree(synthetic_flight.directory, ".", dirs_exist_ok=True)
    return synthetic_flight


def select_frames(stream, predicate):
    lines = [(json.loads(line), line) for line in stream.splitlines()]
    return to_json_lines(
        *(record for record, _ in lines if predicate(int(record["properties"]["image"][6:])))
    )


def assert_one_track_per_walker(objects):
    pairs = {(item["walker"], item["track_id"]) for item in objects}
    assert len(pairs) == len({id_ for _, id_ in pairs}) == len({walker for walker, _ in pairs})


@pytest.mark.parametrize("step", [1, 3, 5])
def test_walkers_keep_their_tracks_at_any_frame_step(uavcv, flight, step):
    detections = select_frames(flight.detections, lambda index: index % step == 0)
    result = uavcv("track", detections)
    assert_one_track_per_walker(result.objects)
    assert len(result.features) == len(detections.splitlines())
    assert [record["time_s"] for record in result.metadata_records] == pytest.approx(
        np.arange(0, FRAME_COUNT, step) / FRAME_RATE
    )


def test_python_api_gives_the_same_tracks(flight):
    write_text("detections.geojsonl", flight.detections)
    samples = track_detections(load_dataset("detections.geojsonl"))
    ids = [item["track_id"] for sample in samples for item in sample.objects.attributes]
    assert ids == [int(text) for text in re.findall(r'"track_id":(\d+)', flight.tracks)]


def test_frame_is_written_before_the_next_arrives(flight, environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with run_in_background("timeout 60 uavcv track -q", environment, **pipes) as process:
        for index in range(3):
            lines = select_frames(flight.detections, index.__eq__)
            print(lines, end="", file=process.stdin, flush=True)
            records = [json.loads(process.stdout.readline()) for _ in lines.splitlines()]
            assert "track_id" in records[0]["properties"]


def test_options_limit_track_age_and_drop_short_tracks(uavcv, flight):
    assert uavcv("track --max-age 0.9s", flight.detections).has_message("person: 12")
    false_positive = to_json_lines(make_record("a.mp4#0", [5, 5, 12, 12], "person"))
    assert uavcv("track", false_positive + flight.detections).has_message("12 (1 in only one")
    result = uavcv("track --min-hits 2", false_positive + flight.detections)
    assert result.has_message("person: 11") and all("walker" in item for item in result.objects)


def test_frames_out_of_order_fail_unless_sorted(uavcv, flight):
    halves = [select_frames(flight.detections, lambda n, k=k: n // 15 == k) for k in (1, 0)]
    assert uavcv("track", "".join(halves), status=1).has_message("a.mp4#0", "--sort")
    assert uavcv("track --sort", "".join(halves)).stdout == flight.tracks


def test_missing_frames_fall_back_to_motion_from_boxes(uavcv):
    rng = np.random.default_rng(1)
    corners, records = rng.uniform(200, 800, (12, 2)), []
    for index in range(10):
        corners += rng.uniform(-60, 60, 2)
        records += [
            make_record(f"frames/{index:03}.jpg", [*corner, *corner + 10], walker=walker)
            for walker, corner in enumerate(corners)
        ]
    result = uavcv("track", to_json_lines(*records))
    assert_one_track_per_walker(result.objects)
    assert "frames not found" in result.stderr


def test_directories_are_separate_sequences(uavcv):
    records = []
    for name in ("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"):
        save_photo(name, make_terrain(161, 121))
        records += [make_record(name, [20, 20, 40, 40]), make_metadata_record(name)]
    tracks = uavcv("track", to_json_lines(*records))
    assert [item["track_id"] for item in tracks.objects] == [1, 1, 2, 2]
    assert uavcv("draw -o a.mp4", tracks.stdout, status=2).stderr.count("one sequence") == 1
    uavcv("draw --fps 4 -o a.mp4", "".join(tracks.stdout.splitlines(True)[:4]))
    with av.open("a.mp4") as container:
        assert container.duration == 500_000
    assert uavcv("track", "").stdout == ""


def test_dedupe_assess_and_alert_count_a_track_once(uavcv, flight):
    unlocated = uavcv("dedupe", flight.tracks).objects
    assert [item["label"] for item in unlocated] == ["person"] * WALKER_COUNT
    assert sum(item["views"] for item in unlocated) == flight.tracks.count("track_id")
    located = uavcv("locate", flight.tracks).stdout
    assert len(uavcv("dedupe", located).objects) == WALKER_COUNT
    zones = uavcv("assess --grid 500", located).features
    assert sum(zone["properties"]["count"] or 0 for zone in zones) == WALKER_COUNT
    write_text("rules.toml", '[[rule]]\nname = "rescue"\nlabels = ["person"]\nmost = 99\n')
    for name, stream in {"located": located, "unlocated": flight.tracks}.items():
        command = f"alert --rules rules.toml --state {name}.sent"
        alerts = uavcv(command, select_frames(stream, lambda index: index < 15)).objects
        assert sorted(item["walker"] for item in alerts) == list(range(WALKER_COUNT))
        assert not uavcv(command, stream).objects
    other_flight = flight.tracks.replace('"score":0.9', '"score":0.8')
    assert len(uavcv(command, other_flight).objects) == WALKER_COUNT


def test_track_lines_have_times_and_ground_speeds(uavcv, flight):
    assert uavcv("dedupe --lines", flight.tracks, status=1).has_message("uavcv locate")
    located = uavcv("locate", flight.tracks)
    views = defaultdict(list)
    for item in located.objects:
        views[item["track_id"]].append(item)
    lines = uavcv("dedupe --lines", located.stdout).features
    assert len(lines) == WALKER_COUNT
    for line in lines:
        properties, items = line["properties"], views[line["properties"]["track_id"]]
        assert properties["speed_m_s"] == pytest.approx(SPEEDS_M_S[items[0]["walker"]], abs=0.05)
        assert properties["times_s"] == [item["time_s"] for item in items]
        assert len(line["geometry"]["coordinates"]) == len(items)
    for name in ("lines.gpkg", "lines.kml", "lines.csv"):
        uavcv(f"dedupe --lines -o {name}", located.stdout)


def test_video_shows_sampled_frames_at_their_times(uavcv, flight):
    tracks = uavcv("track", select_frames(flight.detections, lambda index: index % 4 == 0))
    assert uavcv("draw -o out.mp4", tracks.stdout).stdout == "out.mp4\n"
    with av.open("out.mp4") as container:
        codec, frames = container.streams.video[0].codec_context, list(container.decode(video=0))
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert container.duration == FRAME_COUNT / FRAME_RATE * 1e6
    assert [frame.time for frame in frames] == pytest.approx(np.arange(0, 6, 0.8))

    def count_bright_pixels(name):
        with av.open(name) as container:
            *_, last_frame = container.decode(video=0)
        return (last_frame.to_ndarray(format="gray") > 200).sum()

    uavcv("draw --trail 0 -o bare.mp4 --no-captions", tracks.stdout)
    assert count_bright_pixels("out.mp4") > count_bright_pixels("bare.mp4") + 500
    assert uavcv("draw -o a.mp4", tracks.stdout, status=2).has_message("also an input")


def test_search_job_counts_walkers_once(flight, fork_environment):
    page = ROOT / "docs/jobs/search.md"
    write_text("detections.geojsonl", flight.detections)
    write_text("rescue.toml", re.search(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)[1])
    script = re.sub(
        r"uavcv detect [^|]*", "cat detections.geojsonl ", "\n".join(extract_commands(page))
    )
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    output = subprocess.check_output(command, env=fork_environment, text=True)
    assert output.count('"rule":"person"') == WALKER_COUNT
    assert pyogrio.read_info("paths.gpkg", "tracks")["features"] == WALKER_COUNT
