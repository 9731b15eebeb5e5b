"""`detect` rejects images of another type than the model's, and scales radiometric images."""

import cv2
import numpy as np
import pytest

from tests.support.scenes import make_scene, make_terrain, save_oracle, save_photo, save_raster
from uavcv.core.model_card import ModelCard
from uavcv.detect.preprocess import open_inference_image

GRAY = make_terrain(96, 64)[..., :1]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_elevation_raster_is_rejected_without_bands_option(uavcv, oracle, dtype):
    save_raster("dsm.tif", GRAY.astype(dtype) + 300)
    assert uavcv(f"detect dsm.tif -m {oracle}", status=1).has_message("dsm.tif", dtype, "elevation")
    uavcv(f"detect dsm.tif -m {oracle} --bands 1,1,1")


def test_model_trained_on_float_rasters_accepts_them(uavcv):
    save_raster("dsm.tif", GRAY.astype("float32"))
    uavcv(f"detect dsm.tif -m {save_oracle('model.onnx', white={'float32': 255})}")


def test_rgb_model_rejects_grayscale_images_but_not_blank_ones(uavcv):
    model = save_oracle("model.onnx", modality="rgb")
    save_photo("one-band.png", GRAY[..., 0])
    save_photo("three-bands.jpg", GRAY.repeat(3, axis=2))
    for name in ("one-band.png", "three-bands.jpg"):
        assert uavcv(f"detect {name} -m {model}", status=1).has_message(name, "grayscale")
    save_photo("blank.png", make_scene(96, 64, []))
    save_photo("color.png", make_scene(96, 64, [[9, 9, 40, 40]]))
    assert uavcv(f"detect blank.png color.png -m {model}").boxes == [[9, 9, 40, 40]]


@pytest.mark.parametrize("name", ["DJI_H20T.jpg", "DJI_XT2.jpg"])
def test_thermal_camera_files_require_thermal_model(uavcv, shared_directory, name):
    path = shared_directory / "data/camera-singles/dji-thermal" / name
    rgb_model = save_oracle("rgb.onnx", modality="rgb")
    assert uavcv(f"detect {path} -m {rgb_model}", status=1).has_message(name, "is a thermal image")
    uavcv(f"detect {path} -m {save_oracle('thermal.onnx', modality='thermal')}")


def test_thermal_model_accepts_palettes_and_rejects_photos(uavcv):
    model = save_oracle("model.onnx", modality="thermal")
    save_photo("thermal/gray.jpg", GRAY[..., 0])
    for name in ("INFERNO", "JET", "BONE", "PINK"):
        colormap = getattr(cv2, f"COLORMAP_{name}")
        save_photo(f"thermal/{name}.jpg", cv2.applyColorMap(GRAY, colormap)[..., ::-1])
    assert len(uavcv(f"detect thermal -m {model}").metadata_records) == 5
    save_photo("photo.jpg", make_terrain(96, 64) // 2)
    assert uavcv(f"detect photo.jpg -m {model}", status=1).has_message("photo.jpg", "thermal")


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"), [("uint16", 2, 29000), ("float32", 0.1, -12), ("int16", 3, -200)]
)
def test_radiometric_values_are_stretched_to_8_bits(tmp_path, dtype, gain, offset):
    expected = np.tile(np.arange(256), (64, 1))[..., None]
    save_raster("frame.tif", (expected * gain + offset).astype(dtype))
    with open_inference_image(
        ModelCard((), modality="thermal"), tmp_path / "frame.tif", None, 1
    ) as image:
        assert (image.read().rgb == expected).all()


def test_gsd_option_fails_without_source_resolution(uavcv, oracle):
    save_photo("a.png", make_terrain(96, 64))
    assert uavcv(f"detect a.png -m {oracle} --gsd 0.1", status=1).has_message(
        "a.png", "--picture-gsd"
    )


def test_palette_augmentation_yields_white_hot_black_hot_and_color():
    from uavcv.training.palettes import apply_random_palette
    from uavcv.training.transforms import ColorTransform

    white_hot = make_terrain(32, 32)[..., :1].repeat(3, axis=2)
    identity, rng = ColorTransform(np.eye(3), np.zeros(3)), np.random.default_rng(0)
    assert (apply_random_palette(white_hot, identity, 0, rng) == white_hot).all()
    images = [apply_random_palette(white_hot, identity, 1, rng) for _ in range(40)]
    is_black_hot = [(image == 255 - white_hot).all() for image in images]
    is_colored = [np.ptp(image, axis=2).max() > 20 for image in images]
    assert 0 < sum(is_black_hot) < sum(is_colored)
