"""Rejects images of a type that a model was not trained on."""

import re

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError
from uavcv.core.model_card import ModelCard
from uavcv.imagery.image import Image
from uavcv.imagery.stretch import iterate_samples

# The largest frame that thermal drone cameras save.
_MAX_THERMAL_PIXEL_COUNT = 1280 * 1024
_THERMAL_XMP = re.compile(r"ImageSource\W+Infrared|BandName\W+(rdf:\w+\W+)*LWIR")
# These cameras also save visible images, but not with a thermal sensor's aspect ratio of 5:4.
_THERMAL_CAMERA = re.compile(r"\b(FLIR|XT[2S]?|ZH[23]0[TN]|M(3|30|4)TD?|ENTERPRISE-ADVANCED)\b")
# In 8-bit levels. Photos have a median chroma in this range; gray is lower and palettes are higher.
_PHOTO_CHROMA_RANGE = (5, 60)
# In a muted palette, such as sepia, luma determines the color to within this many levels.
_MAX_PALETTE_RESIDUAL = 3.5
_SAMPLE_COUNT = 2**14


def check_modality(card: ModelCard, image: Image) -> None:
    """Raise `UavcvError` if `image` is recognizably not the type of image that `card` expects."""
    if card.modality == "thermal":
        if image.dtype == np.uint8 and not _has_thermal_metadata(image) and _is_photo(image):
            raise UavcvError(
                f"{image.path}: is a visible-light RGB image, but the model expects thermal images;"
                " choose another model with -m, or pass --bands 1,2,3 to run it anyway"
            )
    elif description := _describe_non_rgb(card, image):
        raise UavcvError(
            f"{image.path}: is {description}, but the model expects RGB images; choose another"
            " model with -m, or pass --bands to run it anyway, such as --bands 1,1,1"
        )


def _describe_non_rgb(card: ModelCard, image: Image) -> str | None:
    is_single_band = sum(name != "alpha" for name in image.band_names) == 1
    # `card.white` lists the pixel types, other than 8-bit, that the model was trained on.
    if is_single_band and image.dtype.kind in "fi" and not card.white:
        return f"a single band of {image.dtype} values, such as elevation or temperature"
    if card.modality != "rgb":
        return None
    if _has_thermal_metadata(image):
        return "a thermal image"
    if (is_single_band and "palette" not in image.band_names) or _is_gray(image):
        return "a grayscale or thermal image"
    return None


def _has_thermal_metadata(image: Image) -> bool:
    if image.width * image.height > _MAX_THERMAL_PIXEL_COUNT:
        return False
    camera_model = (image.camera and image.camera.model) or ""
    if 4 * image.width == 5 * image.height and _THERMAL_CAMERA.search(camera_model):
        return True
    return bool(_THERMAL_XMP.search(image.tags.xmp))


def _collect_samples(image: Image) -> list[Array]:
    """Return rows of RGB for each window that is not blank."""
    return [rows for rows in iterate_samples(image, _SAMPLE_COUNT) if (rows != rows[0]).any()]


def _is_gray(image: Image) -> bool:
    """Whether the channels are equal. Larger images than a thermal frame are not decoded."""
    if image.width * image.height > _MAX_THERMAL_PIXEL_COUNT:
        return False
    samples = _collect_samples(image)
    return bool(samples) and all((rows[:, 1:] == rows[:, :1]).all() for rows in samples)


def _is_photo(image: Image) -> bool:
    """Whether the colors are those of a visible-light scene, and not of a thermal palette."""
    if not (samples := _collect_samples(image)):
        return False
    rgb = np.concatenate(samples).astype(np.float32)
    min_chroma, max_chroma = _PHOTO_CHROMA_RANGE
    if not min_chroma <= np.median(np.ptp(rgb, axis=1)) <= max_chroma:
        return False
    luma = rgb @ [0.299, 0.587, 0.114]
    bins = (luma // 4).astype(int)
    residuals = [
        chroma - np.bincount(bins, chroma)[bins] / np.bincount(bins)[bins]
        for chroma in (rgb[:, 0] - luma, rgb[:, 2] - luma)
    ]
    return bool(np.hypot(*residuals).mean() > _MAX_PALETTE_RESIDUAL)
