"""Resolution of input paths that may be images, directories of images or one dataset."""

import os
from collections.abc import Sequence
from pathlib import Path

from uavcv.core.errors import UsageError
from uavcv.labels.read import LabelReader


def find_dataset_input(inputs: Sequence[str], reader: LabelReader) -> str | None:
    """Return the input that has labels, or None. Raises if it is not the only input."""
    names = (name for name in inputs if reader.format or reader.has_labels(Path(name)))
    if (dataset := next(names, None)) and len(inputs) > 1:
        raise UsageError(f"{dataset}: is a dataset; pass it alone, or pass --no-labels")
    return dataset


def find_common_root(inputs: Sequence[str]) -> Path | None:
    """Return the common parent of `inputs` if all are files outside the working directory."""
    paths = [Path(name).resolve() for name in inputs]
    if not all(path.is_file() and not path.is_relative_to(Path.cwd()) for path in paths):
        return None
    parents = [os.path.normpath(Path(name).absolute().parent) for name in inputs]
    return Path(os.path.commonpath(parents))
