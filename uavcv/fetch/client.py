"""Rate-limited, caching client of an XYZ tile service. No other module imports requests.

The URL may contain an API key, so messages and files name only its host.
"""

import hashlib
import io
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import requests
from PIL import Image
from urllib3.util import Retry

from uavcv import __version__
from uavcv.core.boxes import Array
from uavcv.core.cache import get_cache_directory, load_or_compute
from uavcv.core.errors import UavcvError, UsageError
from uavcv.imagery.jpeg import check_jpeg

CACHE_DAYS = 30
_NO_TILE = b"no tile"  # Not b"": an empty cache file counts as corrupt.
_NO_TILE_STATUSES = (204, 404)
# The response headers with which Esri and Bing mark a placeholder tile.
_PLACEHOLDER_HEADERS = {"blank-tile": "true", "X-VE-Tile-Info": "no-tile"}
# Version 1 of the cache may contain placeholder tiles.
_CACHE_VERSION = 2
_MAX_RESPONSE_BYTES, _MAX_TILE_PX = 20_000_000, 2048
_TIMEOUT_S, _MAX_RETRY_AFTER_S = 30, 120


class _Tile(NamedTuple):
    content: bytes
    rgba: Array | None


class TileClient:
    def __init__(self, template: str, rate: float, retries: int, refresh: bool = False) -> None:
        fields = set(re.findall(r"\{([^}]*)\}", template))
        has_tile_fields = "q" in fields or ({"x", "z"} <= fields and bool({"y", "-y"} & fields))
        if (
            urlsplit(template).scheme not in ("http", "https")
            or not has_tile_fields
            or fields - {"x", "y", "-y", "z", "q", "s"}
        ):
            raise UsageError(
                "--source: expected an http or https URL with {z}, {x} and {y}, or {-y} or {q}"
            )
        self.host = urlsplit(template.replace("{s}", "a")).hostname or ""
        self.template = template
        self.refresh = refresh
        self._request_interval_s = 1 / rate
        self._next_request_time = 0.0
        cache_key = hashlib.sha256(f"{_CACHE_VERSION} {template}".encode()).hexdigest()[:32]
        self._cache_directory = get_cache_directory("tiles") / cache_key
        self._lock, self._session = threading.Lock(), requests.Session()
        self._session.headers["User-Agent"] = f"uavcv/{__version__}"
        statuses = (408, 429, 500, 502, 503, 504)
        retry = Retry(
            retries,
            backoff_factor=0.5,
            status_forcelist=statuses,
            raise_on_status=False,
            retry_after_max=_MAX_RETRY_AFTER_S,
        )
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))

    def fetch_tile(self, zoom: int, x: int, y: int) -> Array | None:
        """Return RGBA pixels, or None if the service has no such tile."""
        name = f"{self.host}: tile {zoom}/{x}/{y}"

        def download_tile() -> _Tile:
            return _decode_tile(self._download_tile(self._build_url(zoom, x, y), name), name)

        def load_tile(path: Path) -> _Tile:
            if self.refresh or time.time() - path.stat().st_mtime >= CACHE_DAYS * 86400:
                raise ValueError("the cache entry has expired")
            return _decode_tile(path.read_bytes(), name)

        return load_or_compute(
            self._cache_directory / f"{zoom}/{x}/{y}",
            download_tile,
            load_tile,
            lambda path, tile: path.write_bytes(tile.content),
        ).rgba

    def _build_url(self, zoom: int, x: int, y: int) -> str:
        quadkey = "".join(str((x >> bit & 1) + 2 * (y >> bit & 1)) for bit in reversed(range(zoom)))
        values = {
            "z": zoom,
            "x": x,
            "y": y,
            "-y": 2**zoom - 1 - y,
            "q": quadkey,
            "s": "abc"[(x + y) % 3],
        }
        return re.sub(r"\{([^}]*)\}", lambda match: str(values[match[1]]), self.template)

    def _download_tile(self, url: str, name: str) -> bytes:
        with self._lock:
            time.sleep(max(0.0, self._next_request_time - time.monotonic()))
            self._next_request_time = time.monotonic() + self._request_interval_s
        try:
            with self._session.get(url, timeout=_TIMEOUT_S, stream=True) as response:
                if response.status_code in _NO_TILE_STATUSES:
                    return _NO_TILE
                if response.status_code != 200:
                    hint = (
                        "check the key" if response.status_code in (401, 403) else "try again later"
                    )
                    raise UavcvError(
                        f"{name}: the service returned {response.status_code} {response.reason};"
                        f" {hint}"
                    )
                if any(
                    response.headers.get(header, "").strip().lower() == value
                    for header, value in _PLACEHOLDER_HEADERS.items()
                ):
                    return _NO_TILE
                content = b""
                for chunk in response.iter_content(2**20):
                    if len(content := content + chunk) > _MAX_RESPONSE_BYTES:
                        raise UavcvError(
                            f"{name}: the response is too large for a tile; check --source"
                        )
                return content or _NO_TILE
        except requests.RequestException as error:
            raise UavcvError(
                f"{name}: no response ({type(error).__name__}); check --source and the network"
            ) from None


def _decode_tile(content: bytes, name: str) -> _Tile:
    if content == _NO_TILE:
        return _Tile(content, None)
    try:
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP")) as image:
            if image.width != image.height or image.width > _MAX_TILE_PX:
                raise UavcvError(
                    f"{name}: is {image.width} x {image.height} px; expected a square map tile"
                    f" of at most {_MAX_TILE_PX} px"
                )
            if image.format == "JPEG":
                check_jpeg(content)
            return _Tile(content, np.asarray(image.convert("RGBA")))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UavcvError(
            f"{name}: the response is not a complete PNG, JPEG or WebP image; check --source"
        ) from error
