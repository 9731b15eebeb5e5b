"""An evaluation's false positives, misses and confusions, as objects."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from uavcv.core.detections import Detections
from uavcv.core.errors import UsageError
from uavcv.labels.dataset import Sample
from uavcv.labels.projection import attach_georef
from uavcv.metrics.classification import ClassificationEvaluation
from uavcv.metrics.detection import DetectionEvaluation
from uavcv.metrics.groups import Evaluation, get_overall

FALSE_POSITIVE, MISS, CONFUSION = ERROR_TYPES = ("false_positive", "miss", "confusion")
"""The values of the property `error`."""


def list_errors(evaluation: Evaluation) -> list[Sample]:
    """Return the errors by image, with the properties `error` and `true_label`.

    A miss is the ground truth object. A false positive or a confusion is the prediction.
    """
    match get_overall(evaluation):
        case DetectionEvaluation() as overall:
            return list(_iter_detection_errors(overall))
        case ClassificationEvaluation() as overall:
            return list(_iter_classification_errors(overall))
    raise UsageError("--errors: does not apply to --task pixels or tracks")


def _iter_detection_errors(evaluation: DetectionEvaluation) -> Iterator[Sample]:
    counts = evaluation.match_counts
    pairs = counts.pair_objects(evaluation.conf)
    pairs = pairs[pairs["true_id"] != pairs["predicted_id"]]
    pairs = pairs[np.argsort(pairs["image"], kind="stable")]
    is_miss, has_target = pairs["prediction"] < 0, pairs["target"] >= 0
    predicted = counts.predictions.detections[pairs["prediction"][~is_miss]]
    missed = counts.targets.detections[pairs["target"][is_miss]]
    order = np.argsort(np.argsort(is_miss, kind="stable"))
    true_labels = np.append(counts.targets.detections.labels, np.array([None]))[pairs["target"]]
    types = np.select([is_miss, has_target], [MISS, CONFUSION], FALSE_POSITIVE)
    objects = Detections.concatenate([predicted, missed])[order].with_properties(
        error=types.tolist(), true_label=true_labels.tolist()
    )
    sizes = np.bincount(pairs["image"], minlength=evaluation.image_count).tolist()
    for (sample, target), errors in zip(evaluation.sample_pairs, objects.split(sizes), strict=True):
        source = sample if sample.metadata and not sample.error else target
        source = attach_georef(source) if len(errors) else source
        metadata = Sample.from_detections(str(source.image), errors, source.size).metadata
        yield Sample(source.image, errors, metadata | source.metadata, source.georef)


def _iter_classification_errors(evaluation: ClassificationEvaluation) -> Iterator[Sample]:
    regions, names = evaluation.regions, np.array(evaluation.classes, object)
    for image, group in groupby(sorted(evaluation.error_indices), lambda row: regions[row].image):
        rows = list(group)
        target_ids, predicted_ids = evaluation.target_ids[rows], evaluation.predicted_ids[rows]
        objects = Detections.from_arrays(
            [regions[row].box for row in rows],
            names[np.where(predicted_ids < 0, target_ids, predicted_ids)],
            scores=evaluation.scores[rows],
        ).with_properties(
            error=np.where(predicted_ids < 0, MISS, CONFUSION).tolist(),
            true_label=names[target_ids].tolist(),
        )
        yield attach_georef(Sample.from_detections(image, objects, None))
