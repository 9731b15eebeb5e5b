import json
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
from PIL import Image

from tests.support.scenes import (
    UTM,
    make_feature_collection,
    make_scene,
    make_terrain,
    read_tree,
    save_coco,
    save_photo,
    save_raster,
    save_voc,
    save_yolo,
    write_text,
)


def get_tile_offset(path, source):
    """Where a tile lies in its source, by their georeferences alone."""
    with rasterio.open(path) as tile, rasterio.open(source) as original:
        assert tile.crs == original.crs
        offset = np.array(~original.transform * (tile.transform * (0, 0)))
    assert np.allclose(offset, offset.round(), atol=1e-6)
    return offset.round().astype(int)


@pytest.mark.parametrize(
    ("dtype", "count", "profile", "options"),
    [
        ("uint8", 3, {}, ""),
        ("uint8", 3, {"tiled": True}, "--format png --overlap 20"),
        ("uint8", 4, {"photometric": "rgb", "alpha": "yes"}, "--edge crop"),
        ("uint8", 4, {"photometric": "rgb", "alpha": "unspecified"}, "--compress"),
        ("uint16", 3, {"photometric": "rgb"}, "--format png"),
        ("uint16", 5, {"nodata": 7, "describe": ("blue", "green", "red", "edge", "nir")}, ""),
        (
            "float32",
            1,
            {"transform": UTM["transform"] * rasterio.Affine.rotation(30)},
            "--compress",
        ),
    ],
)
def test_tiles_preserve_bands_values_and_georeference(uavcv, dtype, count, profile, options):
    max_value = 255 if dtype == "uint8" else 60000
    pixels = np.random.default_rng(0).uniform(8, max_value, (130, 201, count)).astype(dtype)
    covered = np.zeros(pixels.shape[:2], bool)
    paths = uavcv(
        f"tile {save_raster('a.tif', pixels, **profile)} --size 64 {options} -o out/"
    ).stdout.split()
    for path in paths:
        x, y = get_tile_offset(path, "a.tif")
        with rasterio.open(path) as tile, rasterio.open("a.tif") as original:
            window = np.s_[y : y + tile.height, x : x + tile.width]
            assert (tile.read().transpose(1, 2, 0) == pixels[window]).all()
            assert tile.shape == (64, 64) or "crop" in options
            for attribute in ("dtypes", "nodata", "descriptions", "mask_flag_enums"):
                assert getattr(tile, attribute) == getattr(original, attribute)
        covered[window] = True
    assert covered.all() and len(paths) == (15 if "overlap" in options else 12)


def test_paper_preset_pads_with_nodata(uavcv):
    paths = uavcv(
        f"tile {save_raster('a.tif', make_terrain(70, 64))} --size 64 --preset paper -o out/"
    ).stdout.split()
    with rasterio.open(paths[1]) as tile:
        assert (get_tile_offset(paths[1], "a.tif").tolist(), tile.shape) == ([64, 0], (64, 64))
        assert (tile.read_masks(1) > 0).sum(axis=1).tolist() == [6] * 64


def test_photo_tiles_are_lossless_and_small_photo_is_one_tile(uavcv):
    save_photo("photos/a/x.jpg", make_terrain(100, 64))
    save_photo("photos/b/x.jpg", make_terrain(30, 20))
    paths = uavcv("tile photos --size 64 -o out/").stdout.split()
    assert paths == ["out/a/x_x000_y000.png", "out/a/x_x036_y000.png", "out/b/x_x00_y00.png"]
    assert (
        np.asarray(Image.open(paths[1])) == np.asarray(Image.open("photos/a/x.jpg"))[:, 36:]
    ).all()


def test_lossy_depth_and_excess_overlap_are_rejected(uavcv):
    save_raster("a.tif", make_scene(64, 64, [], dtype="uint16"))
    assert uavcv("tile a.tif --format jpg -o out/", status=1).has_message("a.tif", "uint16", ".tif")
    assert uavcv("tile a.tif --size 64 --overlap 64 -o out/", status=2).has_message("--overlap")


@pytest.mark.parametrize("profile", [{"nodata": 0}, {}])
def test_min_data_skips_nodata_tiles(uavcv, profile):
    pixels = make_terrain(192, 64)
    pixels[:, :120] = 0
    save_raster("a.tif", pixels, **profile)
    result = uavcv("tile a.tif --size 64 -o out/")
    assert len(result.stdout.split()) == 2 and result.has_message("1 tiles have no data")
    assert len(uavcv("tile a.tif --size 64 --min-data 0 -o out/").stdout.split()) == 3
    assert len(uavcv("tile a.tif --size 64 --min-data 0.5 -o out/").stdout.split()) == (
        1 if profile else 2
    )
    assert len(list(Path("out").glob("*.tif"))) == (1 if profile else 2)


def test_min_visible_drops_only_small_fragments(uavcv):
    boxes = [[90, 10, 110, 30], [82, 40, 102, 60], [0, 60, 900, 100]]
    save_raster("a.tif", make_terrain(900, 100))
    save_voc("a.xml", boxes)
    result = uavcv("tile a.tif --labels a.xml --size 100 -o out/")
    assert result.has_message("1 clipped objects")
    expected = [[0, 10, 10, 30], [82, 40, 100, 60], [90, 10, 100, 30], *[[0, 60, 100, 100]] * 9]
    assert uavcv("filter out").boxes == sorted(expected)
    uavcv("tile a.tif --labels a.xml --size 100 --min-visible 0.6 -o out/")
    assert uavcv("filter out").boxes == [[82, 40, 100, 60]]


def test_empty_option_subsamples_negative_tiles(uavcv):
    save_raster("d/a.tif", make_terrain(320, 320))
    save_voc("d/a.xml", [[5, 5, 20, 20]])
    counts = {}
    for fraction in (1, 0.3, 0):
        uavcv(f"tile d --size 32 --empty {fraction} -o out/")
        result = uavcv("filter out")
        counts[fraction] = len(result.metadata_records)
        assert (
            len(result.objects) == 1 and len(list(Path("out/images").iterdir())) == counts[fraction]
        )
    assert (counts[1], counts[0]) == (100, 1) and 18 < counts[0.3] < 44


@pytest.mark.parametrize("crs", ["OGC:CRS84", "EPSG:3857", "EPSG:32617"])
def test_vector_labels_align_in_any_crs(uavcv, crs):
    pixels = make_scene(200, 100, [])
    pixels[
        np.tril(np.ones((100, 200), bool), 60)
        & (np.arange(200) >= 70)
        & (np.arange(100)[:, None] < 70)
    ] = 240
    ring = [UTM["transform"] * point for point in ((70, 9.5), (130.5, 70), (70, 70), (70, 9.5))]
    ring = list(pyproj.Transformer.from_crs(UTM["crs"], crs, always_xy=True).itransform(ring))
    save_raster("a.tif", pixels)
    write_text("a.geojson", make_feature_collection(ring, crs={"properties": {"name": crs}}))
    uavcv("tile a.tif --labels a.geojson --size 100 --min-visible 0 --to masks -o out/")
    for name in ("a_x000_y000", "a_x100_y000"):
        tile, mask = (
            np.asarray(Image.open(f"out/{relative_path}"))
            for relative_path in (f"images/{name}.tif", f"masks/{name}.png")
        )
        assert mask.any() and (mask.any(axis=2) == (tile[..., 0] == 240)).all()
    save_raster(
        "far.tif", pixels, transform=rasterio.Affine.translation(9000, 0) * UTM["transform"]
    )
    assert uavcv("tile far.tif --labels a.geojson -o far/", status=1).has_message("far.tif", "CRS")


def test_dataset_keeps_splits_and_format_for_any_jobs(uavcv):
    save_yolo(Path("d"), {"train": 3, "val": 2})
    for jobs in (1, 3):
        uavcv(f"tile d --size 48 --overlap 8 -j {jobs} -o {jobs}/")
    assert read_tree("1") == read_tree("3")
    report = uavcv("stats 1 --json").json
    assert (report["format"], report["audit"]["leaks"]) == ("yolo", [])
    assert [split["pictures"] for split in report["splits"].values()] == [27, 18]
    for record in uavcv("filter 1").objects:
        x0, y0, x1, y1 = map(round, record["box"])
        assert (np.asarray(Image.open(record["image"]))[y0:y1, x0:x1, 0] == 240).all()


def test_mask_tiles_are_pixel_exact(uavcv):
    mask = (make_terrain(96, 64)[..., :1] > 127) * np.array([255, 0, 0], "u1")
    save_photo("d/images/a.png", make_terrain(96, 64))
    save_photo("d/masks/a.png", mask)
    write_text("d/legend.csv", "name,color\nland,#FF0000")
    uavcv("tile d --size 32 -o out/")
    rows = [
        [np.asarray(Image.open(f"out/masks/a_x{x:02}_y{y:02}.png")) for x in (0, 32, 64)]
        for y in (0, 32)
    ]
    assert (np.vstack(list(map(np.hstack, rows))) == mask).all()


def test_rerun_skips_current_tiles_and_removes_stale_ones(uavcv):
    save_raster("a.tif", make_terrain(128, 64))
    save_raster("b.tif", make_terrain(64, 64))
    first = uavcv("tile a.tif --size 32 -o out/").stdout
    inodes = [Path(path).stat().st_ino for path in first.split()]
    assert uavcv("tile a.tif --size 32 -o out/").stdout == first
    assert inodes == [Path(path).stat().st_ino for path in first.split()]
    uavcv("tile - --size 64 -o out/", "b.tif\n")
    uavcv("tile a.tif --size 64 -o out/")
    assert (
        sorted(json.loads(Path("out/.uavcv.json").read_text())["files"])
        == sorted(read_tree("out"))[1:]
    )
    assert sorted(read_tree("out"))[1:] == ["a_x000_y000.tif", "a_x064_y000.tif", "b_x00_y00.tif"]


def test_corrupt_image_does_not_stop_other_images(uavcv):
    save_raster("d/a.tif", make_terrain(64, 640))
    save_raster("d/b.tif", make_terrain(64, 64))
    Path("d/a.tif").write_bytes(Path("d/a.tif").read_bytes()[:20000])
    result = uavcv("tile d --size 64 -o out/", status=1)
    assert result.has_message("a.tif") and "out/b_x00_y00.tif" in result.stdout


def test_labels_for_other_images_are_rejected(uavcv):
    save_photo("a.png", make_terrain(100, 50))
    save_coco("x.json", {"b.jpg": [], "c.jpg": []})
    assert uavcv("tile a.png --labels x.json -o out/", status=1).has_message("x.json", "a.png")


def test_real_photo_tiles_keep_gsd(uavcv, shared_directory):
    photo = shared_directory / "data/flight-brighton-dji/images/DJI_0019.JPG"
    tile = uavcv(f"tile {photo} --size 2048 --format jpg -o out/").stdout.split()[0]
    original, part = (uavcv(f"info {path} --json").json for path in (photo, tile))
    assert (tile, part["gsd_m"], part["camera"]) == (
        "out/DJI_0019_x0000_y0000.jpg",
        original["gsd_m"],
        None,
    )


def test_self_intersecting_polygon_is_kept(uavcv):
    save_photo("d/a.png", make_terrain(100, 50))
    save_coco("d/labels.json", {"a.png": [{"segmentation": [[0, 0, 20, 20, 20, 0, 0, 20]]}]})
    uavcv("tile d --size 50 -o out/")
    assert [record["area_px"] for record in uavcv("filter out").objects] == [200]


def test_mask_becomes_png_alpha(uavcv):
    with rasterio.open(save_raster("a.tif", make_terrain(64, 64)), "r+") as file:
        file.write_mask(np.tri(64, dtype=bool))
    tile = Image.open(uavcv("tile a.tif --format png -o out/").stdout.strip())
    assert ((np.asarray(tile)[..., 3] > 0) == np.tri(64)).all()
