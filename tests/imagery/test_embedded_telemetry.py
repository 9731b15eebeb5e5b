"""Telemetry inside synthetic video files, and placeholder gimbal angles."""

import math
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from uavcv.imagery.files import open_image
from uavcv.imagery.vendor_tags import read_camera

CUE = (
    "F/5.6, SS 320, ISO 100, EV 0, GPS (-105.000000, 40.50{0}000, 18), HOME (-105.1, 40.5, 15.0m),"
    " D 84.75m, H 8{0}.00m, H.S 0.00m/s, V.S 0.00m/s, F.PRY (0.5°, -1.0°, 170.0°), G.PRY ({1})"
)


def save_video(name, codec, payloads):
    """Write 3 s of video at 2 frames a second, and a stream with one payload each second."""
    with av.open(name, "w") as container:
        video = container.add_stream("mpeg4", rate=2, width=64, height=48)
        stream = container.add_mux_stream("mov_text" if codec == "djmd" else codec)
        stream.time_base = Fraction(1, 1000)
        frame = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), format="rgb24")
        for frame.pts in range(6):
            container.mux(video.encode(frame))
        container.mux(video.encode())
        for second, data in enumerate(payloads):
            packet = av.Packet(len(data).to_bytes(2) + data if codec == "mov_text" else data)
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 1000), 1000
            packet.pts = packet.dts = 1000 * second
            container.mux(packet)
    if codec == "djmd":  # PyAV cannot mux a data track, so relabel a subtitle track.
        content = Path(name).read_bytes()
        Path(name).write_bytes(content.replace(b"sbtl", b"meta").replace(b"tx3g", b"djmd"))
    return name


def encode_varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_message(fields):
    """Encode integers, doubles, float32 values, bytes and nested messages by field number."""
    data = b""
    for number, value in fields.items():
        value = encode_message(value) if isinstance(value, dict) else value
        match value:
            case np.float32():
                wire_type, body = 5, value.tobytes()
            case float():
                wire_type, body = 1, struct.pack("<d", value)
            case int():
                wire_type, body = 0, encode_varint(value)
            case _:
                wire_type, body = 2, encode_varint(len(value)) + value
        data += encode_varint(number << 3 | wire_type) + body
    return data


def assert_pose_at_half_second(name):
    camera = open_image(Path(f"{name}#1")).camera
    pose = (camera.latitude, camera.longitude, camera.height_m, camera.pitch, camera.yaw)
    assert pose == pytest.approx((40.5005, -105, 80.5, -90, -30))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.MP4", "mov_text"), ("a.mov", "mov_text"), ("a.mkv", "subrip")]
)
def test_subtitle_stream_gives_pose_unless_sidecar_exists(uavcv, name, codec):
    save_video(name, codec, [CUE.format(n, "-90.0°, 0.0°, -30.0°").encode() for n in range(3)])
    assert_pose_at_half_second(name)
    Path("A.Srt").write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{CUE.format(7, '0, 0, 0')}\n")
    camera = uavcv(f"info {name}#0 --json").json["camera"]
    assert (camera["height_m"], camera["pitch"], camera["yaw"]) == (87, None, 170)


def test_captions_are_not_telemetry():
    assert open_image(Path(save_video("a.mp4", "mov_text", [b"Field H 12"]))).camera is None


@pytest.mark.parametrize("protocol", ["wm265e", "Mini4_Pro", "unknown"])
def test_protobuf_stream_gives_pose(protocol):
    payloads = []
    for second in range(2):
        position = {2: math.radians(40.5 + second / 1000), 3: math.radians(-105)}
        aircraft = {
            3: {3: 1700},
            4: {1: position, 2: -5000},
            5: {1: np.float32(8e4 + 1e3 * second)},
        }
        header = {} if second else {1: {1: {1: f"dvtm_{protocol}.proto".encode()}}}
        payloads.append(encode_message(header | {3: {3: aircraft, 4: {3: {1: -900, 3: -300}}}}))
    save_video("a.mp4", "djmd", [*payloads, payloads[1][:20]])
    if protocol == "unknown":
        assert open_image(Path("a.mp4")).camera is None
    else:
        assert_pose_at_half_second("a.mp4")


@pytest.mark.parametrize(
    ("model", "yaw", "pitch", "expected"),
    [
        ("FC7303", 0, 0, (170, None)),
        ("ZenmuseP1", 0, 0, (170, None)),
        ("FC3582", 0, -90, (170, -90)),
        ("ZenmuseP1", 0, -90, (0, -90)),
        ("FC7303", 168, 0, (168, 0)),
    ],
)
def test_placeholder_gimbal_angles_are_discarded(model, yaw, pitch, expected):
    angles = {"GimbalYaw": yaw, "GimbalPitch": pitch, "GimbalRoll": 0, "FlightYaw": 170}
    xmp = " ".join(f'drone-dji:{name}Degree="{value:+.2f}"' for name, value in angles.items())
    camera = read_camera({"Make": "DJI", "Model": model}, xmp, (4000, 3000))
    assert (camera.yaw, camera.pitch) == expected
