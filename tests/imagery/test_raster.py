"""Bit depths, bands, nodata, orientation and corrupt files."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from tests.support.scenes import (
    BACKGROUND,
    RED,
    make_record,
    make_scene,
    make_terrain,
    save_oracle,
    save_photo,
    save_raster,
    to_json_lines,
)
from uavcv.imagery.files import open_image
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.windows import Window

BOX = [[30, 20, 50, 44]]


def test_detect_preserves_16_bit_precision(uavcv):
    pixels = make_scene(96, 96, BOX, (1024,) * 3, (1200, 1024, 1024), "uint16")
    save_raster("a.tif", pixels)
    save_raster("a.png", pixels, driver="PNG")
    Path("a.png.aux.xml").unlink()
    assert uavcv(f"detect . -m {save_oracle('m.onnx', threshold=0.03)}").boxes == BOX * 2


@pytest.mark.parametrize(
    ("dtype", "factor", "white_level"),
    [
        ("uint16", 16, 4095),
        ("uint16", 257, 65535),
        ("uint16", 1, 255),
        ("int16", 40, 16383),
        ("float32", 1 / 255, 1),
        ("float64", 1, 255),
        ("uint32", 257, 65535),
    ],
)
def test_white_level_is_estimated_per_value_range(run_detect, dtype, factor, white_level):
    save_raster("a.tif", (make_scene(96, 96, BOX).astype(float) * factor).astype(dtype))
    assert estimate_white_level(open_image(Path("a.tif"))) == white_level
    assert run_detect("a.tif").boxes == BOX
    assert run_detect("a.tif --gsd 0.2").boxes == BOX


def test_white_level_ignores_hot_pixel(run_detect):
    pixels = make_scene(96, 96, BOX, dtype="uint16") * 16
    pixels[90, 90] = 65535
    assert run_detect(save_raster("a.tif", pixels)).boxes == BOX


def test_float_scaling_is_independent_of_tiling(run_detect):
    boxes = [[10, 10, 30, 30], [200, 200, 220, 220]]
    pixels = make_scene(256, 256, boxes, (0.05,) * 3, (0.4, 0.05, 0.05), "float32")
    pixels[100:120, 100:120, 0] = 0.2  # Per-window normalization would make this a detection.
    pixels[5, 5] = 1.2
    save_raster("a.tif", pixels)
    assert run_detect("a.tif --tile 64").boxes == run_detect("a.tif").boxes == boxes


def test_alpha_band_masks_pixels_but_infrared_does_not(run_detect):
    boxes = [*BOX, [60, 60, 80, 80]]
    pixels = make_scene(96, 96, boxes, (*BACKGROUND, 255), (*RED, 255))
    pixels[50:, :, 3] = 0
    save_raster("alpha.tif", pixels, photometric="RGB", alpha="YES")
    save_photo("alpha.png", pixels)
    save_raster("nir.tif", pixels, photometric="RGB", alpha="UNSPECIFIED")
    save_raster("named-nir.tif", pixels, descriptions=("Red", "Green", "Blue", "NIR"))
    assert run_detect("alpha.tif alpha.png").boxes == BOX * 2
    assert run_detect("nir.tif").boxes == run_detect("named-nir.tif").boxes == boxes


def test_ambiguous_bands_require_bands_option(run_detect):
    pixels = make_scene(96, 96, BOX, (60,) * 5, (40, 40, 240, 0, 0))
    save_raster("five.tif", pixels)
    save_raster("named.tif", pixels, descriptions=("Blue", "Green", "Red", "Red edge", "NIR"))
    assert run_detect("five.tif", status=1).has_message("five.tif", "--bands")
    assert run_detect("five.tif --bands 6,2,1", status=1).has_message("five.tif", "no band 6")
    assert run_detect("five.tif --bands 3,2,1").boxes == run_detect("named.tif").boxes == BOX


def test_band_order_follows_color_interpretation(run_detect):
    save_raster("a.tif", make_scene(96, 96, BOX)[..., ::-1])
    with rasterio.open("a.tif", "r+") as file:
        file.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]
    assert run_detect("a.tif").boxes == BOX


def test_gray_and_palette_images_are_read_as_rgb():
    indices = make_scene(8, 8, [[0, 0, 4, 4]], (0,), (1,))
    save_raster("grey.tif", indices)
    save_raster("palette.tif", indices)
    with rasterio.open("palette.tif", "r+") as file:
        file.write_colormap(1, {0: BACKGROUND, 1: RED})
    assert (open_image(Path("grey.tif")).read().rgb == indices.repeat(3, axis=2)).all()
    assert (open_image(Path("palette.tif")).read().rgb == make_scene(8, 8, [[0, 0, 4, 4]])).all()


@pytest.mark.parametrize("nodata", [np.nan, -9999, -3.4028234663852886e38])
def test_detect_finds_object_adjacent_to_nodata(run_detect, nodata):
    pixels = make_scene(200, 96, BOX, dtype="float32") / 255
    pixels[:, 50:] = nodata
    pixels[19, 29, 1] = np.nan
    save_raster("a.tif", pixels, nodata=nodata)
    assert run_detect("a.tif --tile 64").boxes == run_detect("a.tif --gsd 0.2").boxes == BOX


def test_single_saturated_channel_is_not_nodata(run_detect):
    pixels = make_scene(96, 96, BOX, foreground=(255, 40, 40))
    pixels[:, 60:] = 255
    assert run_detect(save_raster("a.tif", pixels, nodata=255)).boxes == BOX


def test_internal_mask_excludes_pixels(run_detect):
    save_raster("a.tif", make_scene(96, 96, [*BOX, [60, 60, 80, 80]]))
    with rasterio.open("a.tif", "r+") as file:
        file.write_mask(np.indices((96, 96))[0] < 50)
    assert run_detect("a.tif").boxes == BOX


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".png"])
def test_exif_orientations_are_applied(run_detect, uavcv, suffix):
    expected = {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        name = save_photo(f"in/{orientation}{suffix}", make_scene(120, 80, BOX), exif=exif)
        with Image.open(name) as image:
            displayed = np.asarray(ImageOps.exif_transpose(image))
        window = Window(5, 9, 70, 60)
        assert (open_image(Path(name)).read(window).rgb == displayed[9:60, 5:70]).all()
        red = np.argwhere(displayed[..., 0] > 150)[:, ::-1]
        expected[name] = [*red.min(axis=0).tolist(), *(red.max(axis=0) + 1).tolist()]
    result = run_detect("in")
    assert {detection["image"]: detection["box"] for detection in result.objects} == expected
    uavcv("draw -o out/ --root in --to png --no-captions", result.stdout)
    for name, (x0, y0, x1, y1) in expected.items():
        drawn = np.asarray(Image.open(f"out/{Path(name).stem}.png"))
        assert drawn[y0, x0].tolist() == drawn[y1 - 1, x1 - 1].tolist() == [255, 214, 0]
        assert drawn[y0 + 8, x0 + 8].tolist() == pytest.approx(RED, abs=3)


def test_truncated_files_are_reported_and_others_processed(run_detect, uavcv):
    noise = np.random.default_rng(0).integers(0, 60, (600, 600, 3), dtype="uint8")
    broken = [save_photo(f"cut{suffix}", noise) for suffix in (".jpg", ".png", ".webp")]
    broken += [
        save_raster("strips.tif", noise),
        save_raster("tiles.tif", noise, tiled=True, compress="deflate"),
        save_raster("deep.png", noise.astype("uint16"), driver="PNG"),
        save_raster("placed.jpg", noise, driver="JPEG"),
    ]
    for path in map(Path, broken):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Path("empty.tif").touch()
    Path("text.jpg").write_text("not a picture")
    broken += ["empty.tif", "text.jpg", "absent.png"]
    save_photo("good.png", make_scene(96, 96, BOX))
    names = " ".join([*broken, "good.png"])
    result = run_detect(names, status=1)
    assert result.boxes == BOX
    assert [c["status"] for c in result.metadata_records] == ["failed"] * len(broken) + ["ok"]
    for outcome in (result, uavcv(f"info {names}", status=1)):
        assert [line.split(": ")[1] for line in outcome.stderr.splitlines()] == broken


@pytest.mark.parametrize(
    "line", ["colorspace --to log --width 64", "enhance --steps clahe", "draw"]
)
def test_truncated_file_produces_no_output(uavcv, line):
    paths = [
        save_photo("a.jpg", make_terrain(400, 400)),
        save_raster("b.tif", make_terrain(400, 400)),
    ]
    for path in map(Path, paths):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    inputs = "" if line == "draw" else " ".join(paths)
    stream = to_json_lines(*(make_record(path, BOX[0]) for path in paths))
    result = uavcv(f"{line} {inputs} -o out/", stream, status=1)
    assert [item.split(": ")[1] for item in result.stderr.splitlines()] == paths
    assert not list(Path("out").glob("[!.]*"))


def test_invalid_raw_is_not_read_as_tiff(uavcv):
    Path(save_raster("a.tif", make_scene(9, 9, []))).rename("a.DNG")
    assert uavcv("info a.DNG", status=1).has_message("a.DNG", "RAW")


def test_white_level_ignores_highlights_and_white_border(run_detect):
    glints, border = (
        make_scene(96, 96, BOX, dtype="float32") / 255,
        make_scene(96, 96, BOX, dtype="uint16") * 16,
    )
    glints[0, :6], border[:9] = 3, 65535
    save_raster("a.tif", glints)
    save_raster("b.tif", border)
    assert run_detect("a.tif b.tif").boxes == BOX * 2


def test_vrt_tiles_are_tracked_as_inputs(run_detect, uavcv):
    save_raster("tile.tif", make_scene(96, 96, BOX))
    rasterio.shutil.copy("tile.tif", "a.vrt", driver="VRT")
    assert uavcv("draw -o tile.tif", run_detect("a.vrt").stdout, 2).has_message("input")
    run_detect("a.vrt -o out/")
    save_raster("tile.tif", make_scene(96, 96, []))
    run_detect("a.vrt -o out/")
    assert uavcv("filter out").boxes == []


def test_models_white_level_applies_only_to_matching_dtype(uavcv):
    for name, factor in (("10-bit", 4), ("12-bit", 16), ("16-bit", 257)):
        save_raster(f"{name}.tif", make_scene(96, 96, BOX, dtype="uint16") * factor)
    detections = uavcv(f"detect . -m {save_oracle('m.onnx', white={'uint16': 4095})}").objects
    assert [item["image"] for item in detections] == ["12-bit.tif", "16-bit.tif"]  # 10-bit is dim.
