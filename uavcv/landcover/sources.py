"""Land cover by image path, for fusion: predicted on demand, or read from a file."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.polygons import repair_polygons
from uavcv.labels.class_map import polygonize_mask
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import require_image_path
from uavcv.labels.pairing import ImagePathIndex
from uavcv.landcover.inference import LandCoverPredictor


@dataclass(frozen=True)
class PredictedLandCover:
    predictor: LandCoverPredictor
    image_directory: Path | None
    rename: Mapping[str, str]

    def get_sample(self, image: str) -> Sample:
        path = require_image_path(image, self.image_directory)
        return self.predictor.predict_regions(str(path)).rename_classes(self.rename)


class PrecomputedLandCover:
    def __init__(self, dataset: Dataset) -> None:
        self._name = dataset.name
        self._samples = {str(sample.image): sample for sample in dataset.samples}
        self._index = ImagePathIndex(list(self._samples))

    def get_sample(self, image: str) -> Sample:
        if (match := self._index.find(image)) is None:
            raise UavcvError(
                f"{image}: has no land cover in {self._name}, which is for other images:"
                f" {format_names(self._samples)}"
            )
        sample = polygonize_mask(self._samples[match])
        regions = replace(sample.objects, polygons=repair_polygons(sample.objects.polygons))
        return replace(sample, objects=regions)

    def append_missing_images(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yield `samples`, then the empty images that a stream without metadata records omits."""
        matched, has_metadata = set[str | None](), False
        for sample in samples:
            matched.add(self._index.find(str(sample.image)))
            has_metadata |= bool(sample.metadata)
            yield sample
        missing = [image for image in self._samples if image not in matched]
        if missing and not has_metadata and None not in matched:
            warn(f"the detections omit {format_names(missing)}, so no objects are assumed there")
            yield from map(Sample, missing)
