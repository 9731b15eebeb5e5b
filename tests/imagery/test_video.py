"""Video frames as images, and DJI flight logs."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.flights import SIZE, CameraPose, compute_centroids, format_mavic_cue, save_video
from tests.support.scenes import make_scene, write_text
from uavcv.imagery.files import open_image
from uavcv.imagery.flight_log import FlightLog


def test_frames_follow_interval_and_support_random_access(uavcv):
    save_video("v/a.MP4", [np.full((48, 64, 3), 20 + 5 * n, "uint8") for n in range(40)])
    for option, indices in {
        "": [0, 10, 20, 30],
        "--every 1.5s": [0, 15, 30],
        "--every 13f": [0, 13, 26, 39],
    }.items():
        names = [item["image"] for item in uavcv(f"info v/a.MP4 {option} --json").features]
        assert names == [f"v/a.MP4#{n}" for n in indices]
    for index in (39, 3, 4, 4, 25, 11, 12, 0):
        assert open_image(Path(f"v/a.MP4#{index}")).read().rgb.mean() == pytest.approx(
            20 + 5 * index, abs=2
        )
    assert uavcv("info v", status=1).has_message("--every")
    assert len(uavcv("info v --every 2 --json").features) == 2
    assert uavcv("info v/a.MP4#40", status=1).has_message("only 40 frames")
    write_text("bad.mp4", "#EXTM3U\n#EXTINF:1,\nv/a.MP4\n")
    assert uavcv("info bad.mp4", status=1).has_message("bad.mp4", "video")


def test_video_pipeline_detects_locates_deduplicates_and_draws(uavcv, run_detect):
    shots, tree = [CameraPose(0.3 * n, 0, yaw=90) for n in range(30)], np.array([[4.0, 3, 0]])
    frames = [
        make_scene(*SIZE, shot.project_boxes(tree, 2)[0].round().astype(int)) for shot in shots
    ]
    save_video("a.mp4", frames, cue=lambda second: format_mavic_cue(CameraPose(3 * second, 0)))
    predictions = run_detect("a.mp4 --every 7f --gsd native").stdout
    assert "--pitch" in uavcv("locate", predictions, status=1).stderr
    located = uavcv("locate --pitch -90 --yaw course", predictions)
    assert compute_centroids(located.features) == pytest.approx(tree[[0] * 5, :2], abs=0.1)
    assert [item["views"] for item in uavcv("dedupe", located.stdout).objects] == [5]
    assert len(set(uavcv("draw -o drawn/", predictions).stdout.split())) == 5
    assert len(set(run_detect("a.mp4 -o found/").stdout.split())) == 3
    stills = uavcv("colorspace a.mp4 --every 2 --to srgb -o stills/").stdout
    relocated = uavcv(
        "locate --pitch -90 --yaw 90", run_detect("- --gsd native", stdin=stills).stdout
    )
    assert compute_centroids(relocated.features) == pytest.approx(tree[[0, 0], :2], abs=0.1)


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        (
            "HOME(9.0,4.0) 2017.08.05 14:11:51\nGPS(149.02511,-20.25331,16) Hb:31.9 Hs:2",
            {"height_m": 31.9, "time": "2017-08-05T14:11:51"},
        ),
        (
            "F/2.8, GPS (149.02511, -20.25331, n/a), D 9m, H 20.70m, H.S 3.1m/s",
            {"height_m": 20.7, "yaw": None},
        ),
        ("GPS(-20.25331,149.02511,0.0M) BAROMETER:50.5M", {"height_m": 50.5}),
        (
            "[fnum : 280] [focal_len : 240] [latitude : -20.25331]"
            " [longtitude : 149.02511] [altitude: 117.0]",
            {"altitude_m": 117, "height_m": None, "focal_px": 24 * 5000 / 43.27},
        ),
        ("[latitude: -0.35348694] [longitude: 2.60097884]", {}),
        (
            "[focal_len: 24.00] [dzoom_ratio: 2.00], [latitude: -20.25331] [longitude: 149.02511]"
            " [rel_alt: 60.5 abs_alt: 99] [gb_yaw: -12.5 gb_pitch: -90.0 gb_roll: 0.0]",
            {
                "height_m": 60.5,
                "altitude_m": 99,
                "yaw": -12.5,
                "pitch": -90,
                "focal_px": 48 * 5000 / 43.27,
            },
        ),
        (
            "[latitude: 0.000000] [longitude: 0.000000] [rel_alt: 1.0]",
            {"latitude": None, "longitude": None},
        ),
    ],
)
def test_flight_log_parses_all_layouts(cue, expected):
    write_text("a.srt", f"\ufeff1\r\n00:00:00,000 --> 00:00:01,000\r\n{cue}\r\n\r\n")
    log = FlightLog.from_file(Path("a.srt"), (4000, 2250))
    expected = {"latitude": -20.25331, "longitude": 149.02511} | expected
    assert {key: getattr(log.get_camera(0.5), key) for key in expected} == pytest.approx(
        expected, abs=1e-5
    )
    assert log.get_camera(9) is None


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("mavic_pro.SRT", 468, {"latitude": -20.2533, "height_m": 1.9, "accuracy_m": 5.6}),
        ("mavic_mini.SRT", 117, {"longitude": -121.7458, "height_m": 200.7}),
        (
            "p4_rtk.SRT",
            55,
            {"latitude": -34.237922, "pitch": -24.4, "yaw": 110.4, "flight_yaw": 110.1},
        ),
        ("air2s.srt", 17, {"longitude": 2.234156, "altitude_m": 117}),
    ],
)
def test_flight_log_parses_real_files(shared_directory, name, count, expected):
    log = FlightLog.from_file(
        shared_directory / "data/telemetry-and-plans/srt" / name, (3840, 2160)
    )
    assert len(log.cameras) == count and all(item.latitude for item in log.cameras)
    assert {key: getattr(log.cameras[0], key) for key in expected} == pytest.approx(expected)
