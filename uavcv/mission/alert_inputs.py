"""The samples that alert rules are applied to, and the image files that belong to them."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

from uavcv.core.errors import UavcvError
from uavcv.core.jobs import poll_sources
from uavcv.imagery.files import get_container_path, open_image
from uavcv.labels.dataset import Sample, merge_sample_parts
from uavcv.labels.layout import resolve_image_path
from uavcv.labels.read import LabelReader, LabelSource
from uavcv.labels.stream import SUFFIXES
from uavcv.mission.rules import get_capture_time
from uavcv.mission.watcher import (
    PREVIEW_DIRECTORY,
    DirectoryWatcher,
    get_version_directory,
    get_versioned_name,
)

# A stream may have the camera clock time, which GPS time corrects by up to 7.5 minutes.
_CAPTURE_TIME_TOLERANCE_S = 450


class AlertInput(NamedTuple):
    sample: Sample
    version_directory: Path | None = None
    """The `version-N` directory that `send` put the sample in. Its image must be there too."""


def iter_stream_batches(source: LabelSource, follow: bool) -> Iterator[Iterable[AlertInput]]:
    """Yield one batch or, with `follow`, the samples that have arrived, at least every second."""
    inputs = map(AlertInput, merge_sample_parts(LabelReader().read_parts(source)))
    yield from poll_sources([inputs], 1) if follow else [inputs]


def iter_directory_batches(
    path: Path, follow: bool, image_directory: Path, wait_s: float, on_error: Callable[[str], None]
) -> Iterator[Iterable[AlertInput]]:
    """Yield the object files in `path` as one batch or, with `follow`, as they arrive."""

    def read_inputs(name: str) -> Iterator[AlertInput]:
        if directory := get_version_directory(Path(name), path):
            directory = image_directory / directory.relative_to(path)
        try:
            for sample in merge_sample_parts(LabelReader().read_parts(Path(name))):
                yield AlertInput(sample, directory)
        except UavcvError as error:
            yield AlertInput(Sample.from_error(None, error))

    watcher = DirectoryWatcher(path, lambda name: name.lower().endswith((*SUFFIXES, ".geojson")))
    batches = (
        [alert_input for name in names for alert_input in read_inputs(name)]
        for names in (watcher.watch_batches() if follow else [list(watcher.iter_existing())])
    )
    yield from _wait_for_images(batches, image_directory, wait_s * follow)
    for message in watcher.errors:
        on_error(f"{message}; run alert again, or pass --follow")


def find_image_file(source: AlertInput, image_directory: Path | None) -> Path | None:
    """Return the sample's image or preview, and not another flight's of the same name."""
    sample, directory = source.sample, source.version_directory or image_directory
    versions = count(2)
    while True:
        paths = [resolve_image_path(str(sample.image), directory)]
        if directory and sample.size:
            paths.append(directory / PREVIEW_DIRECTORY / f"{sample.image}.jpg")
        if directory and directory != image_directory:
            paths = [path for path in paths if path.is_relative_to(directory)]
        path = next((path for path in paths if get_container_path(path).is_file()), None)
        if not (path and _has_other_capture_time(path, sample)):
            return path
        if not image_directory:
            return None
        directory = image_directory / get_versioned_name("", next(versions))


def _has_other_capture_time(path: Path, sample: Sample) -> bool:
    """Compare local times, since only one of the two may have a UTC offset."""
    if (expected := get_capture_time(sample)) and path.is_file():
        with suppress(UavcvError, ValueError), open_image(path) as image:
            if image.camera and image.camera.time:
                actual = datetime.fromisoformat(image.camera.time)
                difference = actual.replace(tzinfo=None) - expected.replace(tzinfo=None)
                return abs(difference.total_seconds()) > _CAPTURE_TIME_TOLERANCE_S
    return False


def _wait_for_images(
    batches: Iterable[list[AlertInput]], image_directory: Path, timeout_s: float
) -> Iterator[list[AlertInput]]:
    """Delay each input until its image arrives or `timeout_s` elapses, so alerts have crops."""
    pending: list[tuple[float, AlertInput]] = []
    for batch in batches:
        pending += [(time.monotonic() + timeout_s, alert_input) for alert_input in batch]
        is_ready = [
            time.monotonic() >= deadline or find_image_file(alert_input, image_directory)
            for deadline, alert_input in pending
        ]
        yield [
            alert_input for (_, alert_input), ready in zip(pending, is_ready, strict=True) if ready
        ]
        pending = [entry for entry, ready in zip(pending, is_ready, strict=True) if not ready]
