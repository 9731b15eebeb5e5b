"""Image preprocessing: surveyed from the training images, and reproduced at inference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from uavcv.core.errors import UavcvError, format_names
from uavcv.core.model_card import ModelCard
from uavcv.detect.modality import check_modality
from uavcv.imagery.derived import get_color_space, to_color_space
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image, RawOptions
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.stretch import ContrastStretch, ValueRange, stretch_contrast


@dataclass(frozen=True)
class ImageSurvey:
    """The properties of the training images that the model card records."""

    gsd_m: float | None
    white_levels: Mapping[str, float]
    """The maximum white level of the images, by dtype other than uint8."""
    rendering: ImageMetadata
    """The color space, the enhancement steps and the exposure."""
    stretch: bool = False
    """Whether `open_training_image` stretches any of the images."""

    @classmethod
    def from_paths(
        cls,
        paths: Iterable[Path],
        gsd_m: float | Literal["native"] | None = None,
        bands: tuple[int, ...] | None = None,
    ) -> Self:
        """Survey the images. `gsd_m` defaults to their median GSD, if most of them have one."""
        gsd_values = list[float]()
        white_levels = dict[str, float]()
        paths_by_rendering, stretch = dict[ImageMetadata, Path](), False
        for path in (paths := list(paths)):
            with open_image(path, bands) as image:
                gsd_values += image.gsd_m or ()
                image_metadata, key = image.metadata, image.dtype.name
                rendering = ImageMetadata(
                    get_color_space(image).name,
                    image_metadata.steps,
                    exposure=image_metadata.exposure,
                )
                paths_by_rendering.setdefault(rendering, path)
                if image.dtype != np.uint8 and not image_metadata.color_space:
                    white_levels[key] = max(white_levels.get(key, 0), estimate_white_level(image))
                    stretch = stretch or _stretch_offset_values(image) is not image
        paths_by_key = {
            (rendering.color_space, *rendering.steps): path
            for rendering, path in paths_by_rendering.items()
        }
        if len(paths_by_key) > 1:
            description = format_names(
                f"{path} is {' + '.join(map(str, key))}" for key, path in paths_by_key.items()
            )
            raise UavcvError(
                f"training needs one color space and one set of steps, but {description}"
            )
        if gsd_m is None and len(gsd_values) > len(paths):
            gsd_m = float(f"{np.median(gsd_values):.3g}")
        return cls(
            None if gsd_m == "native" else gsd_m,
            white_levels,
            next(iter(paths_by_rendering)),
            stretch,
        )

    @property
    def card_fields(self) -> dict[str, Any]:
        rendering = self.rendering
        rendering_fields = {
            "color_space": rendering.color_space,
            "steps": rendering.steps,
            "exposure": rendering.exposure,
            "stretch": self.stretch,
        }
        return {"gsd_m": self.gsd_m, "white": self.white_levels or None, **rendering_fields}

    def get_white_level(self, image: Image) -> float:
        dataset_level = (
            None if image.metadata.color_space else self.white_levels.get(image.dtype.name)
        )
        return dataset_level or estimate_white_level(image)


def open_training_image(path: Path, bands: tuple[int, ...] | None) -> Image:
    """Open an image in its stored color space, with values offset to start at 0."""
    image = open_image(path, bands)
    return to_color_space(_stretch_offset_values(image), get_color_space(image))


def _stretch_offset_values(image: Image) -> Image:
    """Stretch thermal counts and kelvin, whose contrast a white level would reduce to about 1%."""
    is_single_band = sum(name != "alpha" for name in image.band_names) == 1
    value_range = ValueRange.from_image(image) if is_single_band else None
    return (
        ContrastStretch(image, value_range)
        if value_range and value_range.has_large_offset
        else image
    )


def open_inference_image(
    card: ModelCard,
    path: Path,
    bands: tuple[int, ...] | None,
    jobs: int,
    white: float | None = None,
) -> Image:
    image = open_image(path, bands, RawOptions(*card.exposure or ()))
    return prepare_inference_image(card, image, bands, jobs, white)


def prepare_inference_image(
    card: ModelCard,
    image: Image,
    bands: tuple[int, ...] | None,
    jobs: int,
    white: float | None = None,
) -> Image:
    """Check the modality of `image`, and apply the model's preprocessing.

    An explicit `white` level disables contrast stretching.
    """
    if not bands:
        check_modality(card, image)
    if not white and card.stretch:
        image = _stretch_offset_values(image)
    elif not white and not card.white and card.color_space == "srgb":  # Trained on 8 bits.
        image = stretch_contrast(image, check_median=card.modality == "rgb")
    if card.steps or {card.color_space, image.metadata.color_space} - {None, "srgb"}:
        from uavcv.enhance.pipeline import apply_model_preprocessing

        image = apply_model_preprocessing(image, card, jobs)
    _ = image.georef  # Raises for an invalid georeference before inference starts.
    return image


def choose_white_level(card: ModelCard, image: Image) -> float:
    """Return the model's white level, unless the image's is higher or at least 5 times lower."""
    image_level = estimate_white_level(image)
    if image.metadata.color_space:
        return image_level
    model_level = (card.white or {}).get(image.dtype.name, image_level)
    return model_level if model_level / 5 < image_level <= model_level else image_level
