"""Telemetry inside a video file: DJI's subtitle stream, or its `djmd` stream of protobuf messages.

DJI publishes no schema. The field numbers are those in ExifTool's tag tables.
"""

import math
import re
import struct
from contextlib import suppress
from typing import Any

from uavcv.imagery.camera import Camera, replace_placeholder_angles
from uavcv.imagery.flight_log import FlightLog, parse_camera

_PROTOCOL = re.compile(rb"dvtm_(\w+)\.proto")
# By protocol: the fields of a frame's message that hold the aircraft's and the gimbal's state.
_STATE_FIELDS = {
    **dict.fromkeys((b"wm265e", b"pm320", b"Mini4_Pro"), (3, 4)),
    **dict.fromkeys((b"AVATA2", b"dji_neo"), (4, None)),
}
_FIXED_SIZES = {1: 8, 5: 4}


def read_embedded_log(container: Any, size: tuple[int, int]) -> FlightLog | None:
    """Return the most complete log in a PyAV `container`, or None if no stream has positions."""
    from av.stream import Discard

    streams = [stream for stream in container.streams if stream.type in ("subtitle", "data")]
    video = container.streams.video[0]
    start_s = float((video.start_time or 0) * video.time_base)
    for stream in container.streams:  # The demuxer then skips the video's bytes.
        stream.discard = Discard.default if stream in streams else Discard.all
    logs = {stream.index: FlightLog([], []) for stream in streams}
    protocols: dict[int, bytes | None] = {}
    for packet in container.demux(streams) if streams else ():
        if packet.pts is None or packet.is_corrupt:
            continue
        data, index = bytes(packet), packet.stream.index
        if packet.stream.type == "subtitle":
            if packet.stream.codec_context.name == "mov_text":  # A uint16 length, then the text.
                data = data[2 : 2 + int.from_bytes(data[:2])]
            camera = parse_camera(data.decode(errors="replace"), size)
        else:
            if index not in protocols:
                protocols[index] = match[1] if (match := _PROTOCOL.search(data)) else None
            camera = _parse_frame_message(data, protocols[index])
        if camera != Camera():
            logs[index].start_times.append(float(packet.pts * packet.time_base) - start_s)
            logs[index].cameras.append(camera)
    return max(
        (log for log in logs.values() if any(c.latitude is not None for c in log.cameras)),
        key=lambda log: any(camera.pitch is not None for camera in log.cameras),
        default=None,
    )


def _parse_frame_message(data: bytes, protocol: bytes | None) -> Camera:
    """Return the pose in one `djmd` packet, which is empty if the packet is unknown or damaged."""
    if protocol not in _STATE_FIELDS:
        return Camera()
    aircraft_field, gimbal_field = _STATE_FIELDS[protocol]
    with suppress(LookupError, TypeError, struct.error):
        frame = _parse_message(data, 3)
        aircraft = _parse_message(frame[aircraft_field])
        position = _parse_message(aircraft[4], 1)
        latitude, longitude = struct.unpack("<2d", position[2] + position[3])
        if not position.get(1):
            latitude, longitude = math.degrees(latitude), math.degrees(longitude)
        if not (abs(latitude) <= 90 and abs(longitude) <= 180):
            return Camera()
        # Protobuf omits zeros. Lengths are in millimeters, and angles in tenths of a degree.
        gimbal = _parse_message(frame.get(gimbal_field or 0, b""), 3)
        pitch, roll, yaw = (gimbal.get(field, 0) / 10 for field in (1, 2, 3))
        camera = Camera(
            latitude=latitude,
            longitude=longitude,
            altitude_m=_parse_message(aircraft[4]).get(2, 0) / 1000,
            height_m=struct.unpack("<f", _parse_message(aircraft.get(5, b"")).get(1, bytes(4)))[0]
            / 1000,
            yaw=yaw,
            pitch=pitch,
            roll=roll,
            flight_yaw=_parse_message(aircraft[3]).get(3, 0) / 10 if 3 in aircraft else None,
        )
        return replace_placeholder_angles(camera, is_suspect=True)
    return Camera()


def _parse_message(data: bytes, field: int | None = None) -> dict[int, Any]:
    """Return a message's integers and bytes by field number, or those of its submessage `field`."""
    values: dict[int, Any] = {}
    offset = 0
    while offset < len(data):
        key, offset = _parse_varint(data, offset)
        size = _FIXED_SIZES.get(wire_type := key & 7)
        if size is None:
            size, offset = _parse_varint(data, offset)
        if wire_type == 0:
            values[key >> 3] = size - (size >> 63 << 64)  # Two's complement.
        else:
            values[key >> 3], offset = data[offset : offset + size], offset + size
    return values if field is None else _parse_message(values.get(field, b""))


def _parse_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, offset + count + 1
    raise IndexError("the varint is truncated")
