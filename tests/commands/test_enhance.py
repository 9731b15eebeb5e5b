"""Enhancement, against OpenCV as the paper uses it, and against spandrel."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import spandrel
import torch
from PIL import Image
from spandrel.architectures.ESRGAN import ESRGAN

from tests.support.scenes import (
    compute_psnr,
    make_scene,
    make_terrain,
    save_photo,
    save_raster,
    save_yolo,
)
from uavcv.enhance import pipeline as enhance_pipeline
from uavcv.imagery.files import open_image
from uavcv.imagery.windows import Window
from uavcv.models import upscaler as upscalers


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read().transpose(1, 2, 0)


def make_low_contrast_image(width, height):
    """Return a low-contrast image with a brightness gradient and a color cast."""
    gain = np.linspace(0.6, 1, width)[:, None]
    return ((make_terrain(width, height) * 0.3 + [110, 90, 60]) * gain).astype("u1")


def apply_reference_steps(rgb, order):
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab)
    for step in order.split(","):
        if step == "clahe":
            lab[..., 0] = cv2.createCLAHE(3.0, (8, 8)).apply(lab[..., 0])
        else:
            cast = lab[..., 1:].mean(axis=(0, 1)) - 128
            lab[..., 1:] = np.rint(lab[..., 1:] - cast * (lab[..., :1] / 255) * 1.2)
    return cv2.cvtColor(lab, cv2.COLOR_Lab2RGB)


@pytest.mark.parametrize("order", ["clahe", "wb", "clahe,wb", "wb,clahe"])
def test_8_bit_output_matches_paper(uavcv, order):
    uavcv(
        f"enhance {save_photo('a.png', pixels := make_low_contrast_image(301, 203))} --steps"
        f" {order} -o b.png"
    )
    assert compute_psnr(read_raster("b.png") / 255, apply_reference_steps(pixels, order) / 255) > (
        50 if "wb" in order else 99
    )
    assert uavcv("info b.png --json").json["steps"] == order.split(",")


@pytest.mark.parametrize("size", [(1296, 1104), (1301, 1104)])
def test_windowed_output_matches_whole_image(monkeypatch, size):
    monkeypatch.setattr(enhance_pipeline, "_MAX_IN_MEMORY_BYTES", 0)
    image = open_image(
        Path(save_raster("a.tif", pixels := make_low_contrast_image(*size), tiled=True))
    )
    enhanced = enhance_pipeline.ToneCorrection().apply(image, ["clahe", "wb"], jobs=2)
    full_image = enhanced.read().rgb
    assert compute_psnr(full_image / 255, apply_reference_steps(pixels, "clahe,wb") / 255) > 46
    assert (enhanced.read(Window(500, 77, 1100, 700)).rgb == full_image[77:700, 500:1100]).all()


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("uint16", 4095), ("float32", 1)])
def test_high_depth_output_matches_8_bit_and_keeps_dtype(uavcv, dtype, white):
    pixels = make_low_contrast_image(640, 480)
    high_depth = (
        (pixels + np.random.default_rng(0).uniform(-0.5, 0.5, pixels.shape)) / 255 * white
    ).astype(dtype)
    uavcv(f"enhance {save_raster('a.tif', high_depth)} --steps clahe,wb -o b.tif")
    result = read_raster("b.tif")
    assert result.dtype == dtype and len(np.unique(result[..., 1])) > 1500
    assert compute_psnr(result / white, apply_reference_steps(pixels, "clahe,wb") / 255) > 40


def test_log_image_keeps_color_space(uavcv):
    uavcv(
        f"colorspace {save_photo('a.png', pixels := make_low_contrast_image(640, 480))} --to log -o"
        " log.tif"
    )
    uavcv("enhance log.tif --steps clahe -o b.tif")
    uavcv("colorspace b.tif --to srgb -o c.png")
    assert (
        compute_psnr(read_raster("c.png") / 255, apply_reference_steps(pixels, "clahe") / 255) > 40
    )
    assert "log + clahe" in uavcv("info b.tif").stdout
    assert uavcv("enhance b.tif --steps clahe -o twice.tif").has_message("b.tif", "already")
    assert (read_raster("twice.tif") == read_raster("b.tif")).all()


@pytest.mark.parametrize("order", ["clahe,wb", "esrgan"])
def test_nodata_does_not_affect_output(uavcv, upscaler, order):
    results, weights = [], f"--weights {upscaler}" if order == "esrgan" else ""
    for color in ((0, 0, 0), (255, 0, 255)):
        pixels = np.dstack([make_low_contrast_image(256, 128), np.full((128, 256), 255, "u1")])
        pixels[:, :100] = (*color, 0)
        save_raster("a.tif", pixels, photometric="rgb", alpha="yes")
        uavcv(f"enhance a.tif --steps {order} {weights} -o b.tif")
        results.append(read_raster("b.tif"))
    assert (results[0] == results[1]).all() and (results[0][..., 3] == 0).mean() == 100 / 256


def test_output_keeps_grayscale_mode_and_jpeg_format(uavcv):
    save_photo("d/grey.png", make_low_contrast_image(64, 64)[..., 1])
    save_photo("d/a.JPG", make_low_contrast_image(64, 64))
    outputs = [Image.open(path) for path in uavcv("enhance d --steps clahe -o out/").stdout.split()]
    assert [(item.format, item.mode) for item in outputs] == [("JPEG", "RGB"), ("PNG", "L")]


def upscale_with_spandrel(weights, pixels):
    with torch.no_grad():
        batch = torch.from_numpy(pixels / np.float32(255)).permute(2, 0, 1)[None]
        return (
            spandrel.ModelLoader().load_from_file(weights).eval()(batch)[0].permute(1, 2, 0).numpy()
        )


@pytest.mark.parametrize("size", [(61, 37), (530, 300)])
def test_tiled_upscaling_matches_spandrel(uavcv, upscaler, size):
    save_raster("a.tif", pixels := make_terrain(*size))
    uavcv(f"enhance a.tif --steps esrgan --weights {upscaler} --precision f32 -o b.tif")
    assert (
        np.abs(read_raster("b.tif") / 255 - upscale_with_spandrel(upscaler, pixels)).max()
        < 0.51 / 255
    )
    with rasterio.open("a.tif") as before, rasterio.open("b.tif") as after:
        assert np.allclose(before.bounds, after.bounds, rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"in_nc": 12, "shuffle_factor": 2}])
def test_full_network_matches_spandrel(uavcv, options):
    torch.manual_seed(0)
    network = ESRGAN(num_filters=32, num_blocks=2, **options)
    for layer in (item for item in network.modules() if isinstance(item, torch.nn.Conv2d)):
        torch.nn.init.kaiming_normal_(layer.weight, a=1.5)
    torch.save(network.state_dict(), "w.pth")
    save_photo("a.png", pixels := make_terrain(44, 28))
    uavcv("enhance a.png --steps esrgan --weights w.pth --precision f32 -o b.png")
    expected = upscale_with_spandrel("w.pth", pixels)
    assert expected.std() > 0.02 and compute_psnr(read_raster("b.png") / 255, expected) > 55


def test_spooled_output_matches_in_memory_output(monkeypatch, upscaler):
    image = save_raster("a.tif", make_low_contrast_image(400, 48).astype("u2") * 257)
    pipeline = enhance_pipeline.EnhancementPipeline(
        ("esrgan", "wb"),
        upscaler=upscalers.Upscaler(upscalers.UpscalerWeights.open(str(upscaler)), "cpu"),
    )
    results = []
    for limit in (10**9, 0):
        monkeypatch.setattr(enhance_pipeline, "_MAX_IN_MEMORY_BYTES", limit)
        opened = pipeline.open(Path(image))
        results.append(
            pipeline.apply(opened, pipeline.plan_outputs(opened), Path(), 2, None)[0].read().rgb
        )
    assert (results[0] == results[1]).all() and not list(Path().glob(".uavcv*"))


def test_labels_scale_with_image(uavcv, upscaler):
    save_yolo(Path("d"), {"train": 1, "val": 1})
    uavcv("convert d --to coco -o coco/")
    uavcv(f"enhance coco --steps wb,esrgan --weights {upscaler} -o out/")
    assert np.allclose(uavcv("filter out").boxes, np.multiply(uavcv("filter d").boxes, 4))


def test_missing_or_unsafe_weights_are_rejected(uavcv):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, ("made",)

    save_photo("a.png", make_scene(8, 8, []))
    torch.save({"params": PicklePayload()}, "trap.pth")
    for weights in ("gone.pth", "trap.pth"):
        assert uavcv(
            f"enhance a.png --steps esrgan --weights {weights} -o b.png", status=1
        ).has_message(weights)
    assert sorted(path.name for path in Path().iterdir()) == ["a.png", "trap.pth"]


def test_published_weights_are_downloaded_once(monkeypatch, tile_server, upscaler):
    monkeypatch.setattr(upscalers, "RELEASES_URL", tile_server.url.partition("/{")[0])
    monkeypatch.setattr(upscalers, "PUBLISHED_WEIGHTS", {"general": "1/2/3.pth"})
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    tile_server.get_response = lambda *tile_index: 404
    with (
        pytest.warns(match="downloading"),
        pytest.raises(Exception, match="pass a file with --weights"),
    ):
        upscalers.UpscalerWeights.open("general")
    tile_server.get_response = lambda *tile_index: upscaler.read_bytes()
    with pytest.warns(match="downloading"):
        assert [upscalers.UpscalerWeights.open("general").factor for _ in range(2)] == [4, 4]
    assert len(tile_server.requests) == 2
