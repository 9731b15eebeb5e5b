"""Live H.264 on localhost: an RTSP server (RFC 2326, RFC 6184) and an MPEG-TS sender over UDP."""

import base64
import itertools
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av

FRAME_RATE = 25
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "g": "5", "crf": "18"}
_SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
)


def _iter_packets(encoder, make_frame, is_running):
    """Encode `make_frame(index)` in real time."""
    encoder.height, encoder.width = make_frame(0).shape[:2]
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, FRAME_RATE)
    encoder.options, start = _ENCODER_OPTIONS, time.monotonic()
    for index in itertools.takewhile(is_running, itertools.count()):
        time.sleep(max(0, start + index / FRAME_RATE - time.monotonic()))
        frame = av.VideoFrame.from_ndarray(make_frame(index), "rgb24")
        frame.pts = index
        yield from encoder.encode(frame)


def send_udp(port, make_frame, stop):
    with av.open(f"udp://127.0.0.1:{port}?pkt_size=1316", "w", "mpegts") as container:
        stream = container.add_stream("libx264", FRAME_RATE)
        for packet in _iter_packets(stream.codec_context, make_frame, lambda _: not stop.is_set()):
            packet.stream = stream
            container.mux(packet)


class RtspServer:
    """Requires Basic authentication, and drops its first session after `first_frame_count`."""

    def __init__(self, make_frame, credentials, first_frame_count):
        self._make_frame, self._first_frame_count = make_frame, first_frame_count
        self._token = base64.b64encode(credentials.encode()).decode()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.session_count = self._listener.getsockname()[1], 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while connection := self._listener.accept()[0]:
                with connection, suppress(OSError):
                    self._handle_requests(connection)

    def _handle_requests(self, connection):
        with connection.makefile("r", newline="\r\n") as lines:
            while request := "".join(itertools.takewhile(str.strip, lines)):
                method, status, body = request.split()[0], "200 OK", ""
                headers = [re.search(r"CSeq: \d+", request)[0], "Session: 1"]
                if self._token not in request:
                    status = "401 Unauthorized"
                    headers.append('WWW-Authenticate: Basic realm="camera"')
                elif method == "DESCRIBE":
                    body = _SDP
                    headers.append("Content-Type: application/sdp")
                elif method == "SETUP":
                    headers.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
                headers.append(f"Content-Length: {len(body)}")
                connection.sendall("\r\n".join([f"RTSP/1.0 {status}", *headers, "", body]).encode())
                if method == "PLAY" and status == "200 OK":
                    return self._send_video(connection)

    def _send_video(self, connection):
        self.session_count += 1
        frame_count = self._first_frame_count if self.session_count == 1 else float("inf")
        encoder, sequence_numbers = av.CodecContext.create("libx264", "w"), itertools.count()
        for packet in _iter_packets(encoder, self._make_frame, lambda index: index < frame_count):
            units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            for index, unit in enumerate(units, 1):
                payload_type = 96 | (0x80 if index == len(units) else 0)  # With the marker bit.
                fields = (next(sequence_numbers), packet.pts * 90_000 // FRAME_RATE, 1)
                rtp = struct.pack(">BBHII", 0x80, payload_type, *fields) + unit
                connection.sendall(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
