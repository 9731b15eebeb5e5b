"""A pipeline of enhancement steps in any order, each using whole-image statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.model_card import ModelCard
from uavcv.core.output import make_temporary_name
from uavcv.datasets.transform import PlannedOutput
from uavcv.enhance.clahe import apply_clahe
from uavcv.enhance.color import SourceOptions
from uavcv.enhance.lab import LabImage, RgbFromLabImage
from uavcv.enhance.white_balance import WhiteBalancedImage
from uavcv.imagery.color_spaces import COLOR_SPACES
from uavcv.imagery.derived import Canvas, DerivedImage, InMemoryImage, to_color_space, to_srgb8
from uavcv.imagery.encoders import JPEG_SUFFIXES, TIFF_SUFFIXES, ImageEncoder, get_default_suffix
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.windows import Window
from uavcv.imagery.writer import OutputSpec, WindowCallback, map_pixels, save_images

if TYPE_CHECKING:
    from uavcv.models.upscaler import Upscaler

ESRGAN = "esrgan"
# An image up to this size is cached in memory; a larger one is recomputed for each pass.
_MAX_IN_MEMORY_BYTES = 200_000_000


@dataclass(frozen=True)
class ToneCorrection:
    """CLAHE and white balance, with the paper's default settings."""

    clip: float = 3.0
    grid: int = 8
    strength: float = 1.2

    def apply(self, image: Image, steps: Sequence[str], jobs: int = 1) -> Image:
        """Apply `clahe` and `wb` steps in order, without converting to RGB between them."""
        origin = LabImage(image)
        lab = _try_materialize(origin, jobs) or origin
        for step in steps:
            if step == "clahe":
                lab = apply_clahe(_try_materialize(lab, jobs) or lab, self.clip, self.grid, jobs)
            else:
                lab = WhiteBalancedImage(lab, self.strength, jobs)
        return _record_steps(RgbFromLabImage(lab, origin), steps, origin.white)


def _record_steps(image: Image, steps: Sequence[str], white: float) -> Image:
    image.metadata = replace(image.metadata, steps=(*image.metadata.steps, *steps), white=white)
    return image


def _try_materialize(
    image: Image, jobs: int, on_progress: WindowCallback | None = None
) -> Image | None:
    if isinstance(image, InMemoryImage):
        return image
    if image.width * image.height * 3 * image.dtype.itemsize > _MAX_IN_MEMORY_BYTES:
        return None
    return _materialize_image(image, jobs, on_progress)


def _materialize_image(
    image: Image, jobs: int, on_progress: WindowCallback | None = None
) -> InMemoryImage:
    canvas = Canvas(image.bounds)
    for window, pixels in map_pixels(image, jobs, lambda pixels: pixels, on_progress):
        canvas.paste(window, pixels)
    return InMemoryImage(image, canvas.pixels)


class _SpooledImage(DerivedImage):
    """An image cached in a temporary file: too large for memory and too slow to recompute."""

    def __init__(
        self,
        source: Image,
        original: Image,
        temporary_directory: Path,
        jobs: int,
        on_progress: WindowCallback | None,
    ) -> None:
        super().__init__(source)
        path, self.is_striped = temporary_directory / make_temporary_name(TIFF_SUFFIXES[0]), False
        try:
            encoder = ImageEncoder(TIFF_SUFFIXES[0], compress=True)
            spec = OutputSpec.from_image(source, original, encoder)
            save_images(source, [(spec, path)], jobs, on_progress)
            self._file = open_image(path)
        finally:
            path.unlink(missing_ok=True)  # The open handle keeps the file readable.

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        return self._file.read(window)

    def close(self) -> None:
        self._file.close()
        super().close()


@dataclass(frozen=True)
class EnhancementPipeline:
    steps: tuple[str, ...]
    source: SourceOptions = field(default_factory=SourceOptions)
    tone: ToneCorrection = field(default_factory=ToneCorrection)
    upscaler: Upscaler | None = None
    suffix: str | None = None
    quality: int = 95
    compress: bool = False

    def open(self, path: Path) -> Image:
        return self.source.open(path)

    def _get_pending_steps(self, image: Image) -> list[str]:
        if applied_steps := [step for step in self.steps if step in image.metadata.steps]:
            warn(
                f"{image.path}: already has {format_names(applied_steps)} applied,"
                " which is not repeated"
            )
        return [step for step in self.steps if step not in applied_steps]

    def plan_outputs(self, image: Image) -> list[PlannedOutput]:
        factor = (
            self.upscaler.factor
            if self.upscaler and ESRGAN in self._get_pending_steps(image)
            else 1
        )
        suffix = self.suffix or get_default_suffix(image)
        dtype = (
            np.uint8
            if image.bands.palette or (image.is_raw and suffix in JPEG_SUFFIXES)
            else image.dtype
        )
        ImageEncoder(suffix).check_supported(image.path, dtype)
        return [PlannedOutput("", suffix, (image.width * factor, image.height * factor), dtype)]

    def is_divisible(self, image: Image) -> bool:
        """Return False if a step follows ESRGAN, since it needs statistics of the whole output."""
        return ESRGAN not in self._get_pending_steps(image)[:-1]

    def apply(
        self,
        image: Image,
        planned_outputs: list[PlannedOutput],
        temporary_directory: Path,
        jobs: int,
        on_progress: WindowCallback | None,
    ) -> tuple[Image, list[OutputSpec]]:
        (planned,), result, steps = planned_outputs, image, self._get_pending_steps(image)
        if image.is_raw and planned.dtype != image.dtype:
            result = to_srgb8(image)
        for is_network, group in groupby(steps, ESRGAN.__eq__):
            if not is_network:
                result = self.tone.apply(result, list(group), jobs)
            elif self.upscaler:
                from uavcv.enhance.super_resolution import UpscaledImage

                result = _record_steps(
                    UpscaledImage(result, self.upscaler), [ESRGAN], estimate_white_level(result)
                )
                if steps[-1] != ESRGAN:
                    result = _try_materialize(result, jobs, on_progress) or _SpooledImage(
                        result, image, temporary_directory, jobs, on_progress
                    )
        encoding = ImageEncoder(planned.suffix, self.quality, self.compress, image.is_subsampled)
        return result, [OutputSpec.from_image(result, image, encoding, keep_gray=True)]


def enhance_crop(
    crop: InMemoryImage, steps: Sequence[str], upscaler: Upscaler | None
) -> InMemoryImage:
    """Apply `steps` to an image that fits in memory at every step."""
    for is_network, group in groupby(steps, ESRGAN.__eq__):
        if is_network and upscaler:
            from uavcv.enhance.super_resolution import UpscaledImage

            crop = _materialize_image(UpscaledImage(crop, upscaler), 1)
        else:
            crop = _materialize_image(ToneCorrection().apply(crop, list(group)), 1)
    return crop


def apply_model_preprocessing(image: Image, card: ModelCard, jobs: int = 1) -> Image:
    """Convert `image` to the model's color space, and apply its missing enhancement steps."""
    if card.color_space not in COLOR_SPACES or set(card.steps) - {"clahe", "wb", ESRGAN}:
        required = " + ".join((card.color_space, *card.steps))
        raise UavcvError(
            f"{image.path}: the model needs {required}, which this uavcv does not support; upgrade"
        )
    missing = [step for step in card.steps if step not in image.metadata.steps]
    if ESRGAN in missing:
        raise UavcvError(f"{image.path}: the model needs uavcv enhance --steps {','.join(missing)}")
    image = to_color_space(image, COLOR_SPACES[card.color_space])
    return ToneCorrection().apply(image, missing, jobs) if missing else image
