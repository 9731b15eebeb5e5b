"""The handling of sample arguments that the public functions share."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from uavcv.core.arguments import (
    StrPath,
    reject_argument,
)
from uavcv.core.errors import UavcvError
from uavcv.core.inputs import registry
from uavcv.labels import write
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.read import LabelReader

type Samples = Dataset | Sample | Iterable[Sample]


def reject_failures(parts: Iterable[Sample]) -> Iterator[Sample]:
    return (raise_error(part.error) if part.error else part for part in parts)


def iter_samples(samples: Samples, name: str) -> Iterator[Sample]:
    if isinstance(samples, Dataset):
        samples = samples.samples
    for sample in samples if isinstance(samples, Iterable) else [samples]:
        if not isinstance(sample, Sample):
            reject_argument(name, type(samples), "samples from Detector.run or load_dataset")
        if sample.image and not sample.metadata:  # It is complete, unlike a part of a stream.
            metadata = Sample.from_detections(
                os.fspath(sample.image), sample.objects, None
            ).metadata
            sample = replace(sample, image=metadata["image"], metadata=metadata)
        yield sample


def read_parts(source: Samples | StrPath, name: str) -> Iterator[Sample]:
    """Read a file as a command does, without the images that `load_dataset` needs."""
    if not isinstance(source, str | os.PathLike):
        return iter_samples(source, name)
    path = Path(source).absolute()
    return (replace(part, source=path) for part in LabelReader().read_parts(Path(source)))


def raise_error(message: str) -> NoReturn:
    raise UavcvError(message)


def collect_samples(samples: Samples, name: str) -> Dataset:
    if isinstance(samples, Dataset):
        return samples
    return Dataset(f"<{name}>", list(iter_samples(samples, name)))


@contextmanager
def protect_inputs(samples: Sequence[Sample], target: Path) -> Iterator[None]:
    """Register the images and label files of `samples` as inputs, which no writer replaces."""
    sources = {sample.source for sample in samples if sample.source}
    for source in sources:
        LabelReader().check_not_input(target, source)
    write.check_not_input_image(target, sources)
    try:
        for path in (*sources, *(Path(sample.image) for sample in samples if sample.image)):
            with suppress(OSError):
                status = path.stat()
                registry.add((status.st_dev, status.st_ino), str(path))
        yield
    finally:
        registry.paths_by_file_id.clear()
