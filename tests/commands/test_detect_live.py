"""`uavcv detect` on RTSP and UDP streams from localhost."""

import json
import signal
import socket
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support.rtsp_server import RtspServer, send_udp
from tests.support.scenes import RED, make_terrain
from tests.support.servers import run_in_background, wait_until

PASSWORD = "s3cret-Pw"
GROUND = make_terrain(400, 128)[..., [0, 0, 1]] // np.uint8([3, 1, 2])
GROUND[60:76, 130:146] = RED


def make_frame(index):
    """Pan back and forth over one stationary object."""
    left = 2 * abs(index % 80 - 40)
    return np.ascontiguousarray(GROUND[:, left : left + 192])


@pytest.fixture
def rtsp_server():
    with closing(RtspServer(make_frame, f"pilot:{PASSWORD}", first_frame_count=30)) as server:
        yield server


def test_rtsp_reconnects_and_never_writes_credentials(rtsp_server, oracle, environment, uavcv):
    url = f"rtsp://pilot:{PASSWORD}@127.0.0.1:{rtsp_server.port}/live?token={PASSWORD}"
    command = f"exec uavcv detect '{url}' -m {oracle} --gsd native --debug"
    command += " --save-frames frames -o live.geojsonl"
    with run_in_background(command, environment, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: any(int(path.stem) > 40 for path in Path().glob("frames/*/0*.jpg")))
        process.send_signal(signal.SIGINT)
        messages = process.stderr.read()
        assert process.wait() == 0
    assert rtsp_server.session_count == 2 and "reconnecting" in messages
    assert PASSWORD not in messages + Path("live.geojsonl").read_text()
    tracks = uavcv("track live.geojsonl")
    assert tracks.objects
    uavcv("draw -o live.mp4", tracks.stdout)


@pytest.mark.parametrize("command", ["detect -m ORACLE --debug", "info", "track", "locate x"])
def test_errors_do_not_contain_credentials(rtsp_server, uavcv, oracle, command, environment):
    url = f"rtsp://pilot:wrong@{PASSWORD}@127.0.0.1:{rtsp_server.port}/live"
    arguments = ["uavcv", *command.replace("ORACLE", str(oracle)).split(), url]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode in (1, 2) and "127.0.0.1" in result.stderr
    assert PASSWORD not in result.stdout + result.stderr


def test_udp_frames_are_skipped_and_tracked_without_their_pixels(run_detect, uavcv):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sender = threading.Thread(target=send_udp, args=(port, make_frame, stop := threading.Event()))
    sender.start()
    try:
        result = run_detect(f"udp://127.0.0.1:{port} --gsd native --every 5f --duration 2")
    finally:
        stop.set()
        sender.join()
    numbers = [int(record["image"].rpartition("#")[2]) for record in result.metadata_records]
    assert len(numbers) > 1 and min(np.diff(numbers)) >= 5
    assert "camera_motion" in json.dumps(result.metadata_records)
    assert uavcv("track", result.stdout).has_message(": 1")
    assert uavcv("draw -o a.mp4", result.stdout, status=1).has_message("--save-frames")
