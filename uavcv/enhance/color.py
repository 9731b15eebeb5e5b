"""Conversion of an image to several color spaces with a single decode."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from uavcv.core.errors import UavcvError, warn
from uavcv.datasets.transform import PlannedOutput
from uavcv.imagery.color_spaces import COLOR_SPACES, SRGB
from uavcv.imagery.derived import EncodedImage, to_linear_image
from uavcv.imagery.encoders import TIFF_SUFFIXES, ImageEncoder
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image, RawOptions
from uavcv.imagery.writer import OutputSpec, WindowCallback

PAPER_WIDTH_PX = 1024


@dataclass(frozen=True)
class SourceOptions:
    """Options for opening source images."""

    bands: tuple[int, ...] | None = None
    space: str | None = None
    """The color space assumed for images whose metadata has none."""
    white: float | None = None
    raw_options: RawOptions = field(default_factory=RawOptions)

    def open(self, path: Path) -> Image:
        image = open_image(path, self.bands, self.raw_options)
        if not image.is_raw:
            space = image.metadata.color_space or self.space
            if self.space not in (None, space):
                raise UavcvError(f"{path}: its metadata gives the color space {space}; omit --from")
            white = self.white or image.metadata.white
            if space not in (None, SRGB.name) and not white:
                is_float = image.dtype.kind == "f"
                white = (
                    COLOR_SPACES[str(space)].range[1]
                    if is_float
                    else 2 ** (image.bits or 8 * image.dtype.itemsize) - 1
                )
            image.metadata = replace(image.metadata, color_space=space, white=white)
        if not self.bands and len(image.bands.names) - (image.bands.alpha_index is not None) > 3:
            warn(f"{path}: only red, green and blue are kept of its {len(image.bands.names)} bands")
        return image


@dataclass(frozen=True)
class ColorSpaceConversion:
    spaces: tuple[str, ...]
    source: SourceOptions = field(default_factory=SourceOptions)
    width: int | None = None
    short_edge: int | None = None
    downscale_only: bool = False
    use_float: bool = False
    suffix: str | None = None
    """The output format for 8-bit sRGB, or for any space if `spaces` has only one."""
    quality: int = 95
    compress: bool = False

    def open(self, path: Path) -> Image:
        return self.source.open(path)

    def plan_outputs(self, image: Image) -> list[PlannedOutput]:
        size, planned_outputs = self._compute_output_size(image), []
        for name in self.spaces:
            is_8_bit = name == SRGB.name and not self.use_float
            is_photo = is_8_bit and not image.declared_georef and image.format != "GTiff"
            suffix = (self.suffix if is_8_bit or len(self.spaces) == 1 else None) or (
                ".png" if is_photo else TIFF_SUFFIXES[0]
            )
            dtype = np.uint8 if is_8_bit else np.float32 if self.use_float else np.uint16
            ImageEncoder(suffix).check_supported(image.path, dtype)
            planned_outputs.append(
                PlannedOutput(f"{name}/" if len(self.spaces) > 1 else "", suffix, size, dtype)
            )
        return planned_outputs

    def is_divisible(self, image: Image) -> bool:
        return True

    def _compute_output_size(self, image: Image) -> tuple[int, int]:
        size = image.width, image.height
        target_length, source_length = (
            (self.width, size[0]) if self.width else (self.short_edge, min(size))
        )
        if not target_length or (self.downscale_only and target_length > source_length):
            return size
        width, height = (max(1, round(side * target_length / source_length)) for side in size)
        return width, height

    def apply(
        self,
        image: Image,
        planned_outputs: list[PlannedOutput],
        temporary_directory: Path,
        jobs: int,
        on_progress: WindowCallback | None,
    ) -> tuple[Image, list[OutputSpec]]:
        linear, outputs = to_linear_image(image, planned_outputs[0].size), []
        for planned in planned_outputs:
            encoded = EncodedImage(
                linear, COLOR_SPACES[planned.subdirectory[:-1] or self.spaces[0]], planned.dtype
            )
            encoding = ImageEncoder(planned.suffix, self.quality, self.compress)
            outputs.append(OutputSpec.from_image(encoded, image, encoding, encoded.encode_pixels))
        return linear, outputs
