"""`eval --task tracks` against TrackEval, on random MOTChallenge files."""

import numpy as np
import pytest

from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_scene,
    save_photo,
    to_json_lines,
    write_text,
)

FRAME_COUNT, SEQUENCES = 25, [f"s{index}" for index in range(6)]
METRICS = {"hota": "HOTA", "deta": "DetA", "assa": "AssA", "idf1": "IDF1", "mota": "MOTA"}
METRICS |= {"id_switches": "IDSW"}
# From TrackEval 1.3.0, which is not a dependency: it requires a second build of OpenCV.
TRACKEVAL_SCORES = {
    "MOT15": (0.3234336881, 0.3109997532, 0.3437179933, 0.4032921811, -0.1513292434, 50),
    "MOT17": (0.3449699199, 0.3525768042, 0.3450141412, 0.4414414414, 0.063394683, 48),
}


def save_random_sequence(rng, name, has_classes):
    """Write crowded ground truth, and results with misses, false positives and id switches."""
    targets, results = [], []
    for track_id in range(1, 13):
        corner, size, predicted_id = rng.uniform(0, 90, 2), rng.uniform(20, 40, 2), 100 * track_id
        class_id, flag = [(1, 1), (1, 1), (1, 1), (1, 0), (7, 0), (3, 0)][track_id % 6]
        tail = [class_id, 0.5] if has_classes else [-1, -1, -1]
        for frame in range(rng.integers(2, 9), rng.integers(12, FRAME_COUNT)):
            box = np.r_[corner := corner + rng.normal(0, 2, 2), size]
            targets.append([frame, track_id, *box, flag, *tail])
            predicted_id += rng.random() < 0.1
            if rng.random() > 0.15 and frame != 10:
                results.append([frame, predicted_id, *box + rng.normal(0, 3, 4), 0.7, -1, -1, -1])
    results.append([FRAME_COUNT, 1, 5, 5, 20, 20, 0.4, -1, -1, -1])
    for path, rows in {f"gt/{name}/gt/gt.txt": targets, f"runs/a/data/{name}.txt": results}.items():
        write_text(path, "".join(",".join(f"{v:.6g}" for v in row) + "\n" for row in rows))


def run_trackeval(benchmark, names):
    trackeval = pytest.importorskip("trackeval", reason="needs pip install --no-deps trackeval")
    config = {"GT_FOLDER": "gt", "TRACKERS_FOLDER": "runs", "SKIP_SPLIT_FOL": True}
    config |= {"BENCHMARK": benchmark, "SEQ_INFO": dict.fromkeys(names, FRAME_COUNT)}
    dataset = trackeval.datasets.MotChallenge2DBox(config)
    sequences = {
        name: dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("a", name), "pedestrian")
        for name in names
    }
    scores = {}
    for metric in trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity():
        scores |= metric.combine_sequences(
            {k: metric.eval_sequence(v) for k, v in sequences.items()}
        )
    return {key: np.mean(scores[name]) for key, name in METRICS.items()}


def save_benchmark(benchmark):
    rng = np.random.default_rng(0)
    for name in SEQUENCES:
        save_random_sequence(rng, name, has_classes=benchmark == "MOT17")
    return dict(zip(METRICS, TRACKEVAL_SCORES[benchmark], strict=True))


@pytest.mark.parametrize("benchmark", TRACKEVAL_SCORES)
def test_recorded_scores_are_those_of_trackeval(benchmark):
    recorded_scores = save_benchmark(benchmark)
    assert run_trackeval(benchmark, SEQUENCES) == pytest.approx(recorded_scores, abs=1e-9)


@pytest.mark.parametrize("benchmark", TRACKEVAL_SCORES)
def test_scores_equal_trackeval(uavcv, benchmark):
    expected = save_benchmark(benchmark)
    report = uavcv("eval runs/a/data --truth gt --task tracks --json").json
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    table = uavcv("eval runs/a/data --truth gt --task tracks --require idf1=0.99", status=3).stdout
    assert f"{expected['hota']:.3f}" in table


def test_sampled_video_frames_pair_with_frame_numbers(uavcv):
    write_text("a/gt/gt.txt", "".join(f"{n},1,{10 * n},5,20,20,1,-1,-1,-1\n" for n in range(1, 8)))
    records = []
    for index in (0, 3, 6):
        box = [10 * index + 10, 5, 10 * index + 30, 25]
        records.append(make_record(f"a.mp4#{index}", box, "pedestrian", track_id=4))
        records.append(make_metadata_record(f"a.mp4#{index}"))
    command, stream = "eval --truth a --task tracks --json", to_json_lines(*records)
    assert uavcv(command, stream, status=1).has_message("--only-run")
    report = uavcv(f"{command} --only-run", stream).json
    assert [report[key] for key in ("hota", "idf1", "mota")] == [1, 1, 1]
    untracked = stream.replace("track_id", "id")
    assert uavcv(f"{command} --only-run", untracked, status=1).has_message("uavcv track")


@pytest.mark.parametrize("name", ["frame_{:06}.PNG", "frame_{:06}"])
@pytest.mark.parametrize("predicted_name", ["a.mp4#{}", None])
def test_frames_numbered_from_zero_pair_with_their_predictions(uavcv, name, predicted_name):
    def make_track(template, indices):
        boxes = {template.format(n): [30 * n, 5, 30 * n + 20, 25] for n in indices}
        return to_json_lines(*(make_record(*item, track_id=1) for item in boxes.items()))

    write_text("truth.geojsonl", make_track(name, range(4)))
    stream = make_track(predicted_name or name, range(1, 4))
    report = uavcv("eval --truth truth.geojsonl --task tracks --json", stream).json
    assert (report["precision"], report["recall"]) == (1, 0.75)


def test_tracked_points_are_rejected(uavcv):
    stream = to_json_lines(make_record("a.mp4#0", [5, 5, 5, 5], track_id=1, point=[5, 5]))
    write_text("truth.geojsonl", stream)
    result = uavcv("eval --truth truth.geojsonl --task tracks", stream, status=1)
    assert result.has_message("are points", "IoU")


def test_result_file_pairs_with_images_numbered_from_zero(uavcv):
    for path in ("a/gt/gt.txt", "run/a.txt"):
        write_text(path, "".join(f"{n},1,{30 * n},5,20,20,1,-1,-1,-1\n" for n in (1, 2, 3)))
    for index in range(3):
        save_photo(f"a/img1/{index:06}.jpg", make_scene(128, 48, []))
    assert uavcv("eval run/a.txt --truth a --task tracks --json").json["hota"] == 1
