"""The report's input: each object once, with a sample of them if a page cannot hold all."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from uavcv.analysis.inventory import Inventory
from uavcv.ground.overlap import deduplicate_overlaps
from uavcv.labels.dataset import Dataset, Sample, merge_sample_parts
from uavcv.labels.projection import project_dataset
from uavcv.labels.spool import SampleSpool
from uavcv.labels.tracks import collapse_streamed_tracks
from uavcv.render.report.error_crops import has_only_errors

# In boxes. A polygon takes the memory of another box for every `_VERTICES_PER_BOX` vertices.
_MAX_SIZE, _SAMPLE_SIZE, _VERTICES_PER_BOX = 100_000, 50_000, 10
_MIN_OBJECTS_PER_CLASS = 500


@dataclass(frozen=True)
class SampledSurvey:
    shown: Dataset
    parts: Iterable[Sample]
    """All objects. It can be iterated repeatedly."""
    label_counts: Counter[str]

    @classmethod
    def from_parts(cls, parts: Iterable[Sample], name: str, images: Path | None, jobs: int) -> Self:
        """Merge the views of each object in overlapping images, and drop ignored objects."""
        spool, size = SampleSpool(), 0
        for part in parts:
            spool.append(replace(part, objects=part.objects[~part.objects.ignore]))
            vertex_count = shapely.get_num_coordinates(part.objects.polygons).sum()
            size += len(part.objects) + vertex_count // _VERTICES_PER_BOX
        if size > _MAX_SIZE:
            inventory = Inventory.from_samples(collapse_streamed_tracks(spool), name, images)
            return cls._sample(inventory, _SAMPLE_SIZE / size)
        dataset = Dataset(name, list(merge_sample_parts(spool)))
        if images and images.is_file():
            dataset = project_dataset(dataset, images)
        if not has_only_errors(dataset):
            dataset = deduplicate_overlaps(dataset, images, jobs)
        return cls(dataset, dataset.samples, Counter(dataset.objects.labels))

    @classmethod
    def _sample(cls, inventory: Inventory, fraction: float) -> Self:
        counts, rng = Counter(inventory.labels), np.random.default_rng(0)
        rates = {label: max(fraction, _MIN_OBJECTS_PER_CLASS / n) for label, n in counts.items()}
        keep = rng.random(len(inventory.labels)) < list(map(rates.__getitem__, inventory.labels))
        parts = (replace(p, objects=p.objects[keep[rows]]) for p, rows in inventory.iter_parts())
        return cls(
            Dataset(inventory.name, list(merge_sample_parts(parts))), inventory.parts, counts
        )
