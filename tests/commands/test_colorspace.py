"""Color space conversion, checked against colour-science, and its labels and metadata."""

import subprocess
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from tests.support.scenes import (
    UTM,
    make_metadata_record,
    make_scene,
    make_terrain,
    read_tree,
    save_oracle,
    save_photo,
    save_raster,
    save_yolo,
    to_json_lines,
)

SPACES = ("srgb", "linear", "log", "xyz", "lms", "dlog")
RANGES = {"log": (0, np.log(65535)), "xyz": (0, 1.09), "lms": (0, 1.09), "dlog": (0.0929, 0.584555)}


@pytest.fixture(scope="module")
def reference_colors():
    """Every gray, the RGB cube's corners and random colors, with their expected values."""
    with warnings.catch_warnings(action="ignore"):
        import colour
    pixels = np.random.default_rng(0).integers(256, size=(32, 256, 3), dtype="u1")
    pixels[0], pixels[1, :8] = np.arange(256)[:, None], np.indices((2, 2, 2)).reshape(3, 8).T * 255
    linear, xyz = colour.models.eotf_sRGB(pixels / 255), colour.sRGB_to_XYZ(pixels / 255)
    expected = {
        "srgb": pixels / 255,
        "linear": linear,
        "log": np.log(np.maximum(linear * 65535, 1)),
        "xyz": xyz,
    }
    return pixels, expected | {
        "lms": xyz @ colour.adaptation.CAT_BRADFORD.T,
        "dlog": colour.models.log_encoding_DJIDLog(linear),
    }


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read().transpose(1, 2, 0)


def test_values_match_reference_and_span_range(uavcv, reference_colors):
    pixels, expected = reference_colors
    paths = uavcv(
        f"colorspace {save_photo('a.png', pixels)} --to {','.join(SPACES)} -o out/"
    ).stdout.split()
    uavcv(f"colorspace a.png --to {','.join(SPACES)} --float -o floats/")
    assert (read_raster(paths[0]) == pixels).all() and paths[0] == "out/srgb/a.png"
    for name, path in zip(SPACES[1:], paths[1:], strict=True):
        stored, (low, high) = tifffile.imread(path), RANGES.get(name, (0, 1))
        assert stored.dtype == np.uint16 and stored.min() == 0 and stored.max() > 65400
        assert np.abs(stored / 65535 - (expected[name] - low) / (high - low)).max() < 0.001
    for name in SPACES:
        assert np.abs(tifffile.imread(f"floats/{name}/a.tif") - expected[name]).max() < 1e-4
    assert [
        properties["color_space"] for properties in uavcv(f"info {' '.join(paths)} --json").features
    ] == list(SPACES)


@pytest.mark.parametrize("options", ["", "--float"])
def test_chained_conversions_preserve_appearance(uavcv, reference_colors, options):
    source = save_photo("a.png", pixels := reference_colors[0])
    for name in (*np.random.default_rng(len(options)).permutation(SPACES[1:]), "log"):
        uavcv(f"colorspace {source} --to {name} {options} -o after-{Path(source).stem}/{name}.tif")
        source = f"after-{Path(source).stem}/{name}.tif"
        uavcv("draw -o drawn.png", to_json_lines(make_metadata_record(source)))
        assert np.abs(read_raster("drawn.png").astype(int) - pixels).max() <= 1


def test_from_option_applies_to_untagged_image(uavcv):
    save_raster("a.tif", make_scene(8, 8, [], (11796,) * 3, dtype="uint16"))
    uavcv("colorspace a.tif --from linear --to log -o log.tif")
    assert (read_raster("log.tif") == 55402).all()
    assert uavcv("colorspace log.tif --from xyz --to srgb -o b.png", status=1).has_message(
        "log.tif", "--from"
    )


def test_resize_uses_linear_values(uavcv):
    save_photo("a.png", (np.indices((64, 64)).sum(axis=0) % 2 * 255).astype("u1"))
    uavcv("colorspace a.png --to srgb --width 16 -o b.png")
    assert (read_raster("b.png") == 188).all()


@pytest.mark.parametrize("layout", [{}, {"tiled": True}])
@pytest.mark.parametrize("width", [333, 1100, 2600])
def test_resize_matches_opencv_and_keeps_bounds(uavcv, width, layout):
    linear = (make_terrain(1300, 1100) / np.float32(255)).astype("f4")
    save_raster("a.tif", linear, **layout)
    uavcv(f"colorspace a.tif --from linear --to linear --float --width {width} -o b.tif")
    with rasterio.open("a.tif") as before, rasterio.open("b.tif") as after:
        assert (
            np.allclose(before.bounds, after.bounds, rtol=0, atol=1e-6) and after.crs == UTM["crs"]
        )
        mode = cv2.INTER_AREA if width < 1300 else cv2.INTER_LINEAR
        assert (
            np.abs(
                read_raster("b.tif") - cv2.resize(linear, after.shape[::-1], interpolation=mode)
            ).max()
            < 2e-4
        )


@pytest.mark.parametrize("nodata_style", ["value", "alpha", "mask", "nan"])
@pytest.mark.parametrize("options", ["", "--float"])
def test_resize_preserves_nodata_without_bleeding(uavcv, nodata_style, options):
    pixels, valid_mask = (
        make_scene(64, 64, [[40, 0, 64, 8]], (128,) * 3, (0, 0, 0)),
        np.broadcast_to(np.arange(64) >= 21, (64, 64)),
    )
    pixels[~valid_mask] = 9
    match nodata_style:
        case "value":
            save_raster("a.tif", pixels, nodata=9)
        case "alpha":
            save_raster(
                "a.tif",
                np.dstack([pixels, valid_mask * np.uint8(255)]),
                photometric="rgb",
                alpha="yes",
            )
        case "nan":
            save_raster("a.tif", np.where(valid_mask[..., None], pixels / 255, np.nan).astype("f4"))
        case "mask":
            with rasterio.open(save_raster("a.tif", pixels), "r+") as file:
                file.write_mask(np.array(valid_mask))
    uavcv(f"colorspace a.tif --to linear --width 16 {options} -o b.tif")
    with rasterio.open("b.tif") as file:
        assert ((file.dataset_mask() > 0) == (np.arange(16) >= 5)).all()
    assert np.allclose(
        read_raster("b.tif")[2:, 5:, :3] / (1 if options else 65535), 0.21586, atol=1e-4
    )


@pytest.mark.parametrize("name", ["b.tif", "b.png", "b.jpg"])
def test_real_photo_keeps_exif_and_xmp(uavcv, shared_directory, name):
    photo = shared_directory / "data/flight-brighton-dji/images/DJI_0019.JPG"
    uavcv(f"colorspace {photo} --to srgb --width 500 -o {name}")
    before, after = Image.open(photo), Image.open(name)
    assert after.getexif().get_ifd(0x8825) == before.getexif().get_ifd(0x8825)
    assert after.getexif()[272] == before.getexif()[272] and after.info["xmp"] == before.info["xmp"]
    old, new = uavcv(f"info {photo} {name} --json").features
    assert new["gsd_m"] == pytest.approx(8 * old["gsd_m"], rel=1e-4)


def test_orientation_is_applied_once(uavcv):
    (exif := Image.Exif()).update({274: 6, 271: "Maker"})
    uavcv(
        f"colorspace {save_photo('a.jpg', make_scene(40, 20, []), exif=exif)} --to log,srgb -o out/"
    )
    assert [
        (feature["width"], feature["orientation"]) for feature in uavcv("info out --json").features
    ] == [(20, 1)] * 2


def test_rerun_adds_one_dataset_per_space(uavcv):
    save_yolo(Path("d"), {"train": 2, "val": 1})
    uavcv("colorspace d --to srgb,log --width 48 -o out/")
    before = read_tree("out/log")
    assert np.allclose(
        uavcv("filter out/log --split val").boxes, np.divide(uavcv("filter d --split val").boxes, 2)
    )
    uavcv("colorspace d --to xyz,lms --width 48 -j 1 -o out/")
    assert read_tree("out/log") == before and len(read_tree("out/lms")) == len(before) == 7
    assert uavcv("stats out/log --json").json["channels"]["white"] == {"uint16": 65535}


def test_detector_input_matches_training_space_and_steps(uavcv):
    box, models = [20, 20, 50, 50], {"srgb": 0.3, "log": 0.2, "linear": 0.8}
    uavcv(
        f"colorspace {save_photo('a.png', make_scene(96, 96, [box]))} --to {','.join(SPACES)} -o"
        " out/"
    )
    for space, threshold in models.items():
        save_oracle("m.onnx", threshold, color_space=space)
        assert uavcv("detect out -m m.onnx").boxes == [box] * 6
    save_oracle("m.onnx", steps=["wb"])
    save_oracle("large.onnx", steps=["esrgan"])
    assert uavcv("detect out/log -m m.onnx").boxes == [box]
    assert uavcv("detect a.png -m large.onnx", status=1).has_message("a.png", "--steps esrgan")


def test_insufficient_disk_space_fails_before_writing(environment):
    for index in range(3):
        save_photo(f"d/{index}.png", make_scene(100, 100, []))
    script = (
        "import shutil, uavcv.cli\n"
        "usage = shutil.disk_usage('.')._replace(free=150_000)\n"
        "shutil.disk_usage = lambda path: usage\n"
        "uavcv.cli.main()"
    )
    command = [sys.executable, "-c", script, "colorspace", "d", "--to", "log", "-o", "out/"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert "0.00018 GB" in process.stderr and not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "fragment"),
    [
        ("--to hsv -o out/", 2, "hsv"),
        ("--to log,xyz -o b.tif", 2, "directory"),
        ("--to log -o b.jpg", 1, "uint16"),
        ("--to srgb -o a.png", 2, "input"),
        ("--to log --exposure high -o out/", 2, "--exposure"),
        ("--to log --width 900000 -o b.tif", 1, "disk"),
    ],
)
def test_invalid_arguments_report_cause(uavcv, arguments, status, fragment):
    save_photo("a.png", make_scene(8, 8, []))
    assert uavcv(f"colorspace a.png {arguments}", status=status).has_message(fragment)
