"""Tests of `fetch` against a loopback tile service whose pixels encode their coordinates."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio

from tests.support.scenes import make_terrain, save_photo
from tests.support.tile_server import encode_pixel_coordinates

HALF_WORLD_M = 20037508.342789244
TO_MAP = pyproj.Transformer.from_crs(4326, 3857, always_xy=True).transform


@pytest.fixture
def run_fetch(uavcv, tile_server, request):
    """Run `fetch` with a URL that is unique to the test, which isolates its cache."""
    source = f"{tile_server.url}?key=SECRET{abs(hash(request.node.name))}"
    return lambda arguments, **options: uavcv(
        f"fetch --source '{source}' --rate 1000 {arguments}", **options
    )


def is_georeferenced_correctly(path, zoom, tile_size=256):
    with rasterio.open(path) as file:
        east, north = file.transform * (
            np.arange(file.width) + 0.5,
            np.arange(file.height)[:, None] + 0.5,
        )
        x, y = (
            ((meters / HALF_WORLD_M + 1) / 2 % 1 * (tile_size << zoom)).astype(int)
            for meters in (east, -north)
        )
        return (
            file.crs == "EPSG:3857"
            and (file.read().transpose(1, 2, 0) == encode_pixel_coordinates(x, y)).all()
        )


@pytest.mark.parametrize("tile_size", [256, 512])
@pytest.mark.parametrize(
    ("latitude", "longitude"), [(37.5021, 15.0873), (-33.9, -70.6), (-16.8, 179.99999)]
)
def test_at_fetches_image_centered_on_point(run_fetch, tile_server, latitude, longitude, tile_size):
    tile_server.tile_size = tile_size
    result = run_fetch(f"--at {latitude},{longitude} --zoom 21 --attribution '© Loopback' -o a.tif")
    with rasterio.open("a.tif") as file:
        assert file.shape == (1024, 1024) and file.tags()["TIFFTAG_COPYRIGHT"] == "© Loopback"
        assert np.allclose(~file.transform * TO_MAP(longitude, latitude), 512, atol=0.501)
    assert is_georeferenced_correctly("a.tif", 21, tile_size) and result.stdout == "a.tif\n"
    assert result.has_message("127.0.0.1", "Loopback") and "SECRET" not in result.stderr
    assert b"SECRET" not in Path("a.tif").read_bytes()


def test_bbox_is_covered_within_one_pixel(run_fetch):
    run_fetch("--bbox 15.08,37.50,15.09,37.505 --zoom 17 -o a.tif")
    with rasterio.open("a.tif") as file:
        margins = (np.array(file.bounds) - [*TO_MAP(15.08, 37.50), *TO_MAP(15.09, 37.505)]) * [
            -1,
            -1,
            1,
            1,
        ]
        assert ((margins >= 0) & (margins < file.res[0])).all()
    assert is_georeferenced_correctly("a.tif", 17)


def test_requests_are_cached_and_rate_limited(run_fetch, tile_server):
    points = "lat;lon\r\n37.5;15.08\r\n\r\n37.50001 15.08001\n"
    paths = run_fetch("--at - --size 512 --rate 20 -o sites/", stdin=points).stdout.split()
    run_fetch("--at 37.5,15.08 --size 512 -o again.tif")
    assert len(paths) == 2 and Path(paths[0]).read_bytes() == Path("again.tif").read_bytes()
    assert set(Counter(request[:3] for request in tile_server.requests).values()) == {1}
    times, agents = zip(*(request[3:] for request in tile_server.requests), strict=True)
    assert times[-1] - times[0] > (len(times) - 1) / 20 * 0.7 and agents[0].startswith("uavcv/")


def test_busy_service_is_retried(run_fetch, tile_server):
    tile_server.get_response = lambda *tile: (
        (429, 503)[len(tile_server.requests) % 2] if len(tile_server.requests) < 3 else None
    )
    run_fetch("--at 37.5,15.08 --size 64 -o a.tif")
    assert is_georeferenced_correctly("a.tif", 21)


def test_missing_tiles_are_nodata(run_fetch, tile_server):
    tile_server.get_response = lambda z, x, y: 404 if x % 2 else None
    assert "lacks" in run_fetch("--at 37.5,15.08 --size 512 -o a.tif").stderr
    with rasterio.open("a.tif") as file:
        assert (file.read_masks(1) > 0).mean() == 0.5


@pytest.mark.parametrize("headers", [{"Blank-Tile": "True"}, {"x-ve-tile-info": "no-tile"}])
def test_placeholder_tiles_are_nodata(run_fetch, tile_server, headers):
    tile_server.get_headers = lambda z, x, y: headers if x % 2 else {"blank-tile": "false"}
    run_fetch("--at 37.5,15.08 --size 512 -o a.tif")
    with rasterio.open("a.tif") as raster:
        assert (raster.read_masks(1) > 0).mean() == 0.5
    tile_server.get_headers = lambda z, x, y: headers
    assert "--zoom" in run_fetch("--at 10,10 --size 64 -o b.tif", status=1).stderr
    assert not Path("b.tif").exists()


def test_empty_cache_entry_is_fetched_again(run_fetch, tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    run_fetch("--at 37.5,15.08 --size 64 -o a.tif", **cache)
    for path in tmp_path.glob("cache/uavcv/tiles/*/*/*/*"):
        path.write_bytes(b"")
    assert "lacks" not in run_fetch("--at 37.5,15.08 --size 64 -o b.tif", **cache).stderr
    assert is_georeferenced_correctly("b.tif", 21)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [(404, "no tile"), (403, "403"), (500, "500"), (b"<html>", "not a complete")],
)
def test_failure_is_reported_and_writes_no_file(run_fetch, tile_server, response, expected_message):
    tile_server.get_response = lambda *tile: response
    result = run_fetch("--at 37.5,15.08 --size 64 --retries 1 -q -o a.tif", status=1)
    assert (
        result.has_message("127.0.0.1", expected_message)
        and "SECRET" not in result.stderr
        and not list(Path().iterdir())
    )
    tile_server.get_response = lambda *tile: None
    run_fetch(f"--at 37.5,15.08 --size 64 {'--refresh' if response == 404 else ''} -o a.tif")


def test_damaged_jpeg_tile_is_rejected(run_fetch, tile_server):
    content = Path(save_photo("tile.jpg", make_terrain(256, 256))).read_bytes()
    third = len(content) // 3
    tile_server.get_response = lambda *tile: content[:third] + bytes(third) + content[2 * third :]
    assert run_fetch("--at 37.5,15.08 --size 64 -q -o a.tif", status=1).has_message("JPEG")


def test_connection_failure_is_reported(run_fetch, tile_server):
    tile_server.__exit__()
    result = run_fetch("--at 37.5,15.08 --retries 1 -q -o a.tif", status=1)
    assert result.has_message("no response") and "SECRET" not in result.stderr


def test_tile_limit_is_checked_before_any_request(run_fetch, tile_server):
    assert run_fetch("--bbox 0,0,50,50 -q -o a.tif", status=1).has_message("tiles", "--max-tiles")
    assert tile_server.requests == []


@pytest.mark.parametrize(
    "arguments",
    [
        "--at 95,10",
        "--at 1",
        "--bbox 2,1,1,2",
        "--at 1,1 --at 2,2",
        "--at 1,1 --source file:///{z}/{x}/{y}",
        "",
    ],
)
def test_invalid_options_are_usage_errors(run_fetch, arguments):
    assert run_fetch(f"{arguments} -o a.tif", status=2).has_message("--")
