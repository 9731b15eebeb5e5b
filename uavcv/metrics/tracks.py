"""Evaluation of tracks: the pairing of sequences, frames and classes, and ignored objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from uavcv.core.boxes import FloatArray, clip_boxes, compute_box_areas, compute_iou
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.pairing import group_by_image
from uavcv.labels.points import drop_points
from uavcv.labels.sequences import get_sequence_name, group_sequences, parse_frame_name
from uavcv.labels.tracks import get_track_ids
from uavcv.metrics.track_scores import EPSILON, FrameOverlaps, TrackCounts, match_by_score

# MOTChallenge does not penalize a prediction that matches one of these.
_DISTRACTORS = {"person_on_vehicle", "static_person", "distractor", "reflection"}
_MEAN_KEYS = ("hota", "deta", "assa", "idf1", "mota", "precision", "recall")

type _FramePair = tuple[Detections, Detections]
"""The targets and the predictions."""


@dataclass(frozen=True)
class TrackEvaluation:
    counts: dict[tuple[str, str], TrackCounts]
    """By sequence and class."""
    frame_count: int
    iou_threshold: float

    @classmethod
    def from_datasets(
        cls,
        predictions: Dataset,
        ground_truth: Dataset,
        iou_threshold: float = 0.5,
        min_score: float | None = None,
        only_processed: bool = False,
    ) -> Self:
        predictions, ground_truth = (
            drop_points(dataset, "tracks are matched by the IoU of their boxes")
            for dataset in (predictions, ground_truth)
        )
        classes = sorted(set(ground_truth.objects.labels[~ground_truth.objects.ignore]))
        if not classes:
            raise UavcvError(f"{ground_truth.name}: has no objects")
        # MOTChallenge has no class names, so two sides of one class each always correspond.
        is_single = len(classes) == len(set(predictions.objects.labels)) == 1
        counts, frame_count = {}, 0
        for sequence, samples in _pair_sequences(predictions, ground_truth, only_processed):
            pairs = [_drop_ignored(*pair, min_score, sequence) for pair in samples]
            frame_count += len(pairs)
            for label in classes:
                selected = [pair if is_single else _select_class(pair, label) for pair in pairs]
                overlaps = _compute_overlaps(selected)
                counts[sequence, label] = TrackCounts.from_sequence(overlaps, iou_threshold)
        return cls(counts, frame_count, iou_threshold)

    def to_dict(self) -> dict[str, Any]:
        """Combine sequences by their counts, and classes by the mean of their scores."""
        sequences, classes = (dict.fromkeys(names) for names in zip(*self.counts, strict=True))

        def combine_counts(sequences: Any) -> dict[str, Any]:
            totals = {
                label: sum((self.counts[name, label] for name in sequences), TrackCounts())
                for label in classes
            }
            rows = {label: total.to_dict() for label, total in totals.items()}
            scored = [row for row in rows.values() if row["truth"]] or list(rows.values())
            means = {key: float(np.mean([row[key] for row in scored])) for key in _MEAN_KEYS}
            return sum(totals.values(), TrackCounts()).to_dict() | means | {"classes": rows}

        header = {"task": "tracks", "pictures": self.frame_count, "iou": self.iou_threshold}
        by_sequence = {name: combine_counts([name]) for name in sequences}
        return header | combine_counts(sequences) | {"sequences": by_sequence}


def _pair_sequences(
    predictions: Dataset, ground_truth: Dataset, only_processed: bool
) -> Iterator[tuple[str, list[tuple[Sample, Sample]]]]:
    """Yield each sequence's (target, prediction) frames. Sequences pair by path, then by name."""
    predicted, targets = (
        group_sequences(s for s in group_by_image(dataset).values() if not s.error)
        for dataset in (predictions, ground_truth)
    )
    # A stream lists the frames that were processed. In a result file, a frame may have no rows.
    is_exhaustive = not predictions.format and any(s.metadata for s in predictions.samples)
    matches = {name: _find_sequence(name, list(predicted), len(targets)) for name in targets}
    if predicted and not any(name is not None for name in matches.values()):
        raise UavcvError(
            f"{predictions.name} and {ground_truth.name} share no sequence: predictions are for"
            f" {format_names(predicted)}; ground truth is for {format_names(targets)}"
        )
    for name, match in matches.items():
        samples = [] if match is None else predicted[match]
        target_frames = _index_frames(targets[name], [] if _is_mot(ground_truth) else samples)
        frames = _index_frames(samples, [] if _is_mot(predictions) else targets[name])
        missing = [sample.image for key, sample in target_frames.items() if key not in frames]
        if missing and (is_exhaustive or match is None) and predicted and not only_processed:
            raise UavcvError(
                f"{predictions.name}: has no result for {format_names(missing)};"
                " track them too, or pass --only-run to score the other frames"
            )
        keys = [key for key in target_frames if key in frames or not only_processed]
        # A file without its images does not show how many empty frames end the sequence.
        keys += [key for key in frames if key not in target_frames and isinstance(key, int)]
        empty = Sample(None)
        if keys:
            yield name, [(target_frames.get(key, empty), frames.get(key, empty)) for key in keys]
    if unmatched := predicted.keys() - matches.values():
        warn(f"{ground_truth.name}: has no ground truth for {format_names(sorted(unmatched))}")


def _is_mot(dataset: Dataset) -> bool:
    return dataset.format in ("mot", "visdrone-mot")


def _find_sequence(target: str, candidates: list[str], target_count: int) -> str | None:
    if target_count == len(candidates) == 1:
        return candidates[0]
    for get_key in (lambda name: Path(name).resolve(), get_sequence_name):
        matches = [name for name in candidates if get_key(name) == get_key(target)]
        if len(matches) > 1:
            raise UavcvError(f"{target}: could be {format_names(matches)}; rename one")
        if matches:
            return matches[0]
    return None


def _index_frames(samples: list[Sample], others: list[Sample]) -> dict[int | str, Sample]:
    """Key the frames by their number from 1, which MOTChallenge uses, or else by their stem.

    Files that are numbered from 0, as CVAT's are, are renumbered in both inputs.

    Args:
        others: The same sequence in the other input, or none if `samples` are MOTChallenge's.
    """
    stems = [Path(str(sample.image)).stem for sample in samples]
    has_same_files = not {Path(str(sample.image)).stem for sample in others}.isdisjoint(stems)
    related = samples + others if has_same_files else samples
    is_zero_based = any(parse_frame_name(sample.image).number == 0 for sample in related)
    frames: dict[int | str, Sample] = {}
    for sample, stem in zip(samples, stems, strict=True):
        _, number, is_video = parse_frame_name(sample.image)
        frames[stem if number is None else number + (is_video or is_zero_based)] = sample
    return frames


def _compute_ious(targets: Detections, predictions: Detections) -> FloatArray:
    first = targets.boxes.repeat(len(predictions), axis=0)
    second = np.tile(predictions.boxes, (len(targets), 1))
    return compute_iou(first, second).reshape(len(targets), len(predictions))


def _drop_ignored(
    target: Sample, prediction: Sample, min_score: float | None, sequence: str
) -> _FramePair:
    targets, predictions = target.objects, prediction.objects
    if min_score:
        predictions = predictions[~(predictions.scores < min_score)]
    distractors = _DISTRACTORS | ({"non_mot_vehicle"} if "MOT20" in sequence else set())
    is_distractor = targets.ignore & (targets.get_class_ids(list(distractors)) >= 0)
    if is_distractor.any():
        ious = _compute_ious(targets, predictions)
        rows, columns = match_by_score(ious * (ious >= 0.5 - EPSILON))
        predictions = predictions[~np.isin(range(len(predictions)), columns[is_distractor[rows]])]
    regions = targets.boxes[targets.labels == IGNORE_REGION_LABEL]

    def select_objects(objects: Detections, image: str | None) -> Detections:
        if len(regions):
            covered = sum(compute_box_areas(clip_boxes(objects.boxes, box)) for box in regions)
            objects = objects[covered < compute_box_areas(objects.boxes) / 2]
        if np.isnan(ids := get_track_ids(objects)).any():
            raise UavcvError(f"{image}: an object has no track_id; run uavcv track first")
        if len(set(zip(ids.tolist(), objects.labels, strict=True))) < len(ids):
            raise UavcvError(f"{image}: two objects have the same track_id")
        return objects

    is_scored = predictions.labels != IGNORE_REGION_LABEL
    return (
        select_objects(targets[~targets.ignore], target.image),
        select_objects(predictions[is_scored], prediction.image),
    )


def _select_class(pair: _FramePair, label: str) -> _FramePair:
    targets, predictions = (objects[objects.get_class_ids([label]) == 0] for objects in pair)
    return targets, predictions


def _compute_overlaps(pairs: list[_FramePair]) -> list[FrameOverlaps]:
    def index_ids(side: int) -> list[Any]:
        ids = [get_track_ids(pair[side]) for pair in pairs]
        indices = np.unique(np.concatenate(ids), return_inverse=True)[1]
        return np.split(indices, np.cumsum(list(map(len, ids)))[:-1])

    ious = (_compute_ious(*pair) for pair in pairs)
    return list(map(FrameOverlaps, index_ids(0), index_ids(1), ious, strict=True))
