"""A temporary file of samples, for commands that need two passes over a stream."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator

from uavcv.core.output import wrap_write_errors
from uavcv.labels.dataset import Sample

_MAX_IN_MEMORY_BYTES = 2**24


class SampleSpool:
    """Samples in order of arrival. In memory, their records would take about 3 kB each."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._sample_count = 0
        weakref.finalize(self, self._file.close)

    def append(self, sample: Sample) -> None:
        with wrap_write_errors("$TMPDIR"):
            pickle.dump(sample, self._file)
        self._sample_count += 1

    def __iter__(self) -> Iterator[Sample]:
        self._file.seek(0)
        for _ in range(self._sample_count):
            yield pickle.load(self._file)
