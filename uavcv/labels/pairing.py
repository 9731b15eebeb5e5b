"""Pairing of predicted samples with ground-truth samples."""

import filecmp
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, format_names, format_size, warn
from uavcv.imagery.files import open_image, read_image_size
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import count_common_suffix, to_portable_path

# Formats that list every image that was processed, with or without objects. None is a stream.
_EXHAUSTIVE_FORMATS = (None, "rasters", "masks")
# Two files of one image may differ in position by rounding or reprojection, up to this distance.
_MAX_OFFSET_PX = 2
# One file of an image may have the GPS time, and another only that of the camera clock.
_MAX_TIME_GAP = timedelta(minutes=10)


def pair_samples(
    predictions: Dataset, ground_truth: Dataset, only_run: bool = False
) -> list[tuple[Sample, Sample]]:
    """Return (prediction, target) pairs, in the order of `ground_truth`.

    An image that the predictions do not name is omitted if `only_run`. Otherwise it is an error if
    they list the images that were processed, and else an image without detections.
    """
    targets_by_image = group_by_image(
        replace(
            ground_truth, samples=[sample for sample in ground_truth.samples if not sample.error]
        )
    )
    matches: dict[str, str] = {}
    index = ImagePathIndex(list(targets_by_image))
    predictions_by_image = group_by_image(predictions)
    unmatched = []
    exact_matches = set(map(index.find_exact, predictions_by_image)) - {None}
    for image in predictions_by_image:
        counterpart = index.find(image)
        if counterpart is None or (counterpart in exact_matches and not index.find_exact(image)):
            unmatched.append(image)
        elif matches.setdefault(counterpart, image) != image:
            raise UavcvError(
                f"{counterpart}: both {matches[counterpart]} and {image} match this image"
            )
    if predictions_by_image and not matches:
        raise UavcvError(
            f"{predictions.name} and {ground_truth.name} share no image:"
            f" predictions are for {format_names(predictions_by_image)};"
            f" ground truth is for {format_names(targets_by_image)}"
        )
    _check_same_images(matches, predictions, ground_truth)
    unprocessed = [image for image in targets_by_image if image not in matches]
    is_exhaustive = predictions.format in _EXHAUSTIVE_FORMATS and any(
        sample.metadata for sample in predictions.samples
    )
    if unprocessed and is_exhaustive and not only_run:
        raise UavcvError(
            f"{predictions.name}:"
            f" has no result for {format_names(unprocessed)} of {ground_truth.name};"
            " run the model on them, or pass --only-run to score the other images"
        )
    if unmatched:
        warn(
            f"{ground_truth.name}: has no ground truth for {format_names(unmatched)};"
            " those predictions are omitted"
        )
    return [
        (predictions_by_image[matches[image]] if image in matches else Sample(image), target)
        for image, target in targets_by_image.items()
        if image in matches or not only_run
    ]


def _check_same_images(
    matches: dict[str, str], predictions: Dataset, ground_truth: Dataset
) -> None:
    """Reject pairs of different images with the same name. Cameras reuse file names."""
    predicted_sizes, target_sizes = (
        {p.image: p.size for p in dataset.samples} for dataset in (predictions, ground_truth)
    )
    # A mask without an image represents that image, but has different pixels.
    mask_paths = {
        p.mask.path for dataset in (predictions, ground_truth) for p in dataset.samples if p.mask
    }
    for target_image, predicted_image in matches.items():
        if (
            predicted_sizes[predicted_image]
            and target_sizes[target_image]
            and predicted_sizes[predicted_image] != target_sizes[target_image]
        ):
            predicted_size, target_size = map(
                format_size, (predicted_sizes[predicted_image], target_sizes[target_image])
            )
            raise UavcvError(
                f"{predicted_image}: is {predicted_size}, but its ground truth, {target_image},"
                f" is {target_size}"
            )
        paths = Path(predicted_image), Path(target_image)
        if mask_paths.isdisjoint(paths) and (difference := _find_difference(*paths)):
            raise UavcvError(
                f"{predicted_image}: has the name of {target_image} in the ground truth,"
                f" but different {difference};"
                " pass the --truth that labels this image"
            )
    record_counts = Counter(p.image for p in predictions.samples if p.metadata and not p.error)
    if duplicates := [image for image, count in record_counts.items() if image and count > 1]:
        raise UavcvError(
            f"{predictions.name}: contains {format_names(duplicates)} more than once,"
            " so its objects would count"
            " repeatedly; score the output of a single run"
        )


def _find_difference(path: Path, other_path: Path) -> str | None:
    """Return what shows that two files are different images, or None if nothing does.

    Copies, conversions and enhanced versions are the same image. A missing file shows nothing.
    """
    with suppress(OSError):
        if path.samefile(other_path) or filecmp.cmp(path, other_path, shallow=False):
            return None
    # A repeat flight can have nearly the same pixels, so metadata is compared first.
    with suppress(UavcvError), open_image(path) as image, open_image(other_path) as other:
        times = [source.camera and source.camera.time for source in (image, other)]
        if times[0] and times[1] and _are_different_times(times[0], times[1]):
            return f"capture times ({times[0]} and {times[1]})"
        if image.georef and other.georef and image.bounds == other.bounds:
            points = np.array([[0, 0], [image.width, image.height]], float)
            lonlat, other_lonlat = image.georef.to_lonlat(points), other.georef.to_lonlat(points)
            pixel_degrees = np.linalg.norm(lonlat[1] - lonlat[0]) / np.linalg.norm(points[1])
            if np.abs(lonlat - other_lonlat).max() > _MAX_OFFSET_PX * pixel_degrees:
                return "georeferences"
        from uavcv.imagery.similarity import (
            are_different_scenes,  # Imported lazily: it loads OpenCV.
        )

        if are_different_scenes(path, other_path):
            return "pixels"
    return None


def _are_different_times(iso_time: str, other_iso_time: str) -> bool:
    """A time with a UTC offset and one without come from different tags, and are not compared."""
    time, other_time = map(datetime.fromisoformat, (iso_time, other_iso_time))
    return bool(time.tzinfo) == bool(other_time.tzinfo) and abs(time - other_time) > _MAX_TIME_GAP


def check_same_image(
    image: Path, size: tuple[int, int] | None, counterpart: Sample, description: str
) -> None:
    """Reject land cover or ground truth made for a different image with the same name."""
    size = size or (read_image_size(str(image)) if image.is_file() else None)
    if size and counterpart.size and size != counterpart.size:
        size_text, other_size_text = map(format_size, (size, counterpart.size))
        raise UavcvError(
            f"{image}: is {size_text}, but its {description} is for an image of {other_size_text}"
        )
    if difference := _find_difference(image, Path(str(counterpart.image))):
        raise UavcvError(
            f"{image}: its {description} is for another image of that name, {counterpart.image},"
            f" with different {difference}"
        )


def group_by_image(dataset: Dataset) -> dict[str, Sample]:
    parts = defaultdict(list)
    for sample in dataset.samples:
        if sample.image:
            parts[sample.image].append(sample)
    return {
        image: replace(
            image_parts[-1], objects=Detections.concatenate([p.objects for p in image_parts])
        )
        for image, image_parts in parts.items()
    }


class ImagePathIndex:
    """An index of images by resolved path, with a fallback to the longest unique path suffix."""

    def __init__(self, images: list[str]) -> None:
        self._resolved = {Path(image).resolve(): image for image in images}
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[to_portable_path(image).stem.casefold()].append(image)

    def find_exact(self, image: str) -> str | None:
        return self._resolved.get(Path(image).resolve())

    def find(self, image: str) -> str | None:
        if exact_match := self.find_exact(image):
            return exact_match
        path = to_portable_path(image)
        if path.stem.casefold() not in self._by_stem:  # A bare stem may contain dots.
            path = Path(f"{path}.suffix")
        candidates = self._by_stem.get(path.stem.casefold(), [])
        suffix_lengths = {
            other: count_common_suffix(path, to_portable_path(other)) for other in candidates
        }
        longest = max(suffix_lengths.values(), default=0)
        best = [other for other, length in suffix_lengths.items() if length == longest]
        if len(best) > 1:
            raise UavcvError(
                f"{image}: could be {format_names(best)} in the ground truth; use longer paths"
            )
        return best[0] if best else None
