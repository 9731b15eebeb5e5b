"""Tracks in samples: the objects of one sequence that have the same `track_id`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.detections import Detections
from uavcv.labels.dataset import Dataset, Sample, merge_sample_parts
from uavcv.labels.sequences import parse_frame_name


def get_track_ids(objects: Detections) -> FloatArray:
    """Return each object's `track_id`, or NaN."""
    return objects.get_numeric_property("track_id")


def has_tracks(objects: Detections) -> bool:
    return not np.isnan(get_track_ids(objects)).all()


@dataclass
class TrackCounter:
    """The number of distinct tracks of each class. A track has its most frequent class."""

    counts: Counter[str] = field(default_factory=Counter)
    _votes: defaultdict[float, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))

    def add_objects(self, objects: Detections) -> None:
        for track_id, label in zip(get_track_ids(objects).tolist(), objects.labels, strict=True):
            if track_id == track_id:
                if votes := self._votes[track_id]:
                    self.counts[max(votes, key=votes.__getitem__)] -= 1
                votes[label] = votes.get(label, 0) + 1
                self.counts[max(votes, key=votes.__getitem__)] += 1

    def count_singletons(self, label: str) -> int:
        """Count the tracks that consist of one detection of class `label`."""
        return sum(votes == {label: 1} for votes in self._votes.values())


def group_tracks(dataset: Dataset) -> dict[tuple[str, int], IndexArray]:
    """Return the rows of `dataset.objects` for each pair of a sequence and a track id."""
    sequences = [parse_frame_name(sample.image).sequence for sample in dataset.samples]
    ids, image_indices = get_track_ids(dataset.objects), dataset.image_indices
    rows_by_track = defaultdict(list)
    for row in np.flatnonzero(np.isfinite(ids)).tolist():
        rows_by_track[sequences[image_indices[row]], int(ids[row])].append(row)
    return {track: np.array(rows) for track, rows in rows_by_track.items()}


def get_majority_label(labels: Iterable[str]) -> str:
    return Counter(labels).most_common(1)[0][0]


def collapse_tracks(dataset: Dataset) -> Dataset:
    """Keep one view of each track, with `views`, the number of its detections.

    The view has the track's most frequent class. Of those, one with a location is preferred, then
    one that the image border does not clip, and then the one with the highest score.
    """
    if not (tracks := group_tracks(dataset)):
        return dataset
    objects, records = dataset.objects, dataset.objects.records.copy()
    sizes = np.array([sample.size or (np.inf, np.inf) for sample in dataset.samples])
    margins = np.minimum(objects.boxes[:, :2], sizes[dataset.image_indices] - objects.boxes[:, 2:])
    is_located = [bool(record and record.get("geometry")) for record in records]
    ranks = np.column_stack([np.nan_to_num(objects.scores), margins.min(axis=1) >= 1, is_located])
    view_counts = np.nan_to_num(objects.get_numeric_property("views"), nan=1)
    keep = np.ones(len(objects), bool)
    for rows in tracks.values():
        candidates = rows[objects.labels[rows] == get_majority_label(objects.labels[rows])]
        best = candidates[np.lexsort(-ranks[candidates].T)[0]]
        keep[rows] = rows == best
        properties = records[best]["properties"] | {"views": int(view_counts[rows].sum())}
        records[best] = records[best] | {"properties": properties}
    return dataset.with_objects(objects.with_records(records), keep)


def collapse_streamed_tracks(parts: Iterable[Sample]) -> Iterator[Sample]:
    """Apply `collapse_tracks` from the first part that starts with a tracked object onward."""
    for part in (parts := iter(parts)):
        if len(part.objects) and has_tracks(part.objects[:1]):
            samples = list(merge_sample_parts(chain([part], parts)))
            yield from collapse_tracks(Dataset("", samples)).samples
        else:
            yield part
