"""A loopback tile service. Each pixel's color encodes its global pixel coordinates."""

import io
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def encode_pixel_coordinates(x, y):
    return np.stack(np.broadcast_arrays(x % 251, y % 241, (x + 3 * y) % 239), axis=-1).astype("u1")


class TileServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.tile_size = [], 256
        self.get_response = lambda z, x, y: None
        """Returns an HTTP status or a response body that replaces the tile, or None."""
        self.get_headers = lambda z, x, y: {}
        self.url = f"http://127.0.0.1:{self.server_port}/{{z}}/{{x}}/{{y}}.png"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        z, x, y = map(int, self.path.partition(".")[0].split("/")[1:])
        self.server.requests.append((z, x, y, time.monotonic(), self.headers["User-Agent"]))
        tile_size, content = self.server.tile_size, self.server.get_response(z, x, y)
        if isinstance(content, int):
            return self.send_error(content)
        if content is None:
            tile = encode_pixel_coordinates(
                x * tile_size + np.arange(tile_size), y * tile_size + np.arange(tile_size)[:, None]
            )
            Image.fromarray(tile).save(file := io.BytesIO(), "PNG", compress_level=1)
            content = file.getvalue()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        for name, value in self.server.get_headers(z, x, y).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
