"""Class rasters from `classify`, whose metadata names their classes and source image."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.imagery.files import open_image, read_image_size
from uavcv.labels.class_map import polygonize_mask
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.legend import to_hex
from uavcv.labels.mask import Legend, MaskFile

SUFFIXES = (".png", ".tif", ".tiff")


def is_format(layout: DatasetLayout) -> bool:
    """Test the first PNG or TIFF file. The directory may also contain the source JPEGs."""
    for path in layout.list_files(*SUFFIXES)[:1]:
        with suppress(UavcvError), open_image(Path(path)) as raster:
            return bool(raster.metadata.classes)
    return False


def read_dataset(layout: DatasetLayout) -> Dataset:
    samples = [
        _read_raster(Path(path), layout.polygonize_masks)
        for path in sorted(layout.list_files(*SUFFIXES))
    ]
    return Dataset(str(layout.path), samples)


def read_standalone_masks(layout: DatasetLayout, legend: Legend) -> Dataset:
    """Read masks without images. Each mask's path serves as its sample's image path."""

    def read_mask(path: str) -> Sample:
        sample = Sample.from_detections(
            path, Detections.from_arrays(), read_image_size(path)
        ).with_metadata(classes=legend.names)
        return replace(sample, mask=MaskFile(Path(path), legend, legend.colors))

    return Dataset(str(layout.path), list(map(read_mask, sorted(layout.list_files(*SUFFIXES)))))


def _read_raster(path: Path, polygonize: bool) -> Sample:
    try:
        with open_image(path) as raster:
            metadata, palette = raster.metadata, raster.bands.palette
            if not metadata.classes or not palette:
                raise UavcvError(f"{path}: is not a class raster, unlike the other files; move it")
            size, georef = (raster.width, raster.height), raster.georef
        names_by_id = dict(enumerate(metadata.classes, 1))
        colors: dict[str, Any] = {
            name: palette[class_id][:3] for class_id, name in names_by_id.items()
        }
        sample = Sample.from_detections(
            metadata.picture or str(path), Detections.from_arrays(), size, georef
        )
        sample = sample.with_metadata(
            classes=list(metadata.classes),
            colors={name: to_hex(color) for name, color in colors.items()},
            reliability=dict(zip(metadata.classes, metadata.reliability, strict=False)),
            recall=dict(zip(metadata.classes, metadata.recall, strict=False)),
        )
        sample = replace(sample, mask=MaskFile(path, Legend(dict(names_by_id.items())), colors))
        return polygonize_mask(sample) if polygonize else sample
    except UavcvError as error:
        return Sample.from_error(str(path), error)
