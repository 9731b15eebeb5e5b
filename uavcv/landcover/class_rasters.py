"""Encoding of a class raster, and the interface of the predictors that produce one."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.class_names import Color
from uavcv.core.errors import UavcvError
from uavcv.imagery.encoders import ImageEncoder
from uavcv.imagery.image import BandInfo, Image, Pixels
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.windows import Window
from uavcv.imagery.writer import open_writer
from uavcv.labels.legend import choose_background_color
from uavcv.labels.mask import NODATA
from uavcv.landcover.areas import ClassAreas


class ClassRasterPredictor(Protocol):
    @property
    def jobs(self) -> int:
        """The number of images that may be processed concurrently."""

    @property
    def settings(self) -> object:
        """Everything other than the model that determines the output."""

    def open(self, image_path: str) -> Image: ...

    def save(self, image: Image, image_path: str, path: Path, suffix: str) -> dict[str, Any]:
        """Write a class raster, and return the area of each class."""


def save_class_raster(
    parts: Iterable[tuple[Window, Array]],
    image: Image,
    image_path: str,
    colors: Mapping[str, Color],
    path: Path,
    suffix: str,
    reliability: tuple[float, ...] = (),
    recall: tuple[float, ...] = (),
) -> dict[str, Any]:
    """Write a class raster, and return the area of each class. `colors` is in class order."""
    if len(colors) >= NODATA:
        raise UavcvError(
            f"{image_path}: a class raster needs under {NODATA} classes; write objects"
        )
    entries = [choose_background_color(colors), *colors.values()]
    palette = {value: (*color, 255) for value, color in enumerate(entries)} | {
        NODATA: (*entries[0], 0)
    }
    metadata = ImageMetadata(
        classes=tuple(colors), reliability=reliability, recall=recall, picture=image_path
    )
    profile = RasterProfile(BandInfo(("palette",), NODATA, palette=palette), image.georef, metadata)
    areas = ClassAreas(metadata.classes, image.georef)
    encoding = ImageEncoder(suffix, compress=True)
    with open_writer(path, image, np.dtype(np.uint8), profile, encoding, is_striped=False) as write:
        for window, values in parts:
            areas.add(window, values)
            write(window, Pixels(values[..., None]))
    return areas.to_dict()
