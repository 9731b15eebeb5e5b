"""Fine-tuning of `crowns` on a few images, in minutes on a CPU: the defaults and the threshold."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray, compute_box_areas, compute_iou, find_intersecting_pairs
from uavcv.core.errors import UavcvError, warn
from uavcv.core.model_card import ModelCard
from uavcv.core.polygons import repair_polygons
from uavcv.labels.dataset import Dataset, Sample
from uavcv.metrics.counting import THRESHOLDS
from uavcv.nn.config import CROWNS, DINO_CROWNS
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainImage

MAX_IMAGE_COUNT, MAX_OBJECT_COUNT = 30, 3000
# Small crops give several times the steps in the same time. Few images cannot estimate batch
# norm statistics or retrain the first stage, and need strong augmentation.
_SETTINGS = {
    **{"imgsz": 128, "batch": 16, "freeze": 1, "freeze_norms": True, "backbone_lr": 0.5},
    **{"color": 0.6, "hue": 0.2, "zoom_max": 1.6, "rotate": 0.5, "paste": 2.0},
}
_DINO_SETTINGS = {
    **{"imgsz": 256, "batch": 8, "lr": 0.004, "checks": 0, "mosaic": 0.3, "color": 0.5},
    **{"hue": 0.2, "zoom_max": 1.5, "rotate": 0.5, "paste": 2.0},
}
# The median object is resized to this size, unless a tenth would be below a third of it.
_OBJECT_SIZE_PX, _DINO_OBJECT_SIZE_PX, _COMPONENT_SIZE_PX = 36, 64, 80
_MIN_SCALE, _MAX_SCALE, _MAX_DINO_SCALE = 1 / 16, 2, 1.5
# Smaller objects would need too much upsampling, and a shorter run cannot train the new layers.
_MIN_DINO_OBJECT_PX, _MIN_DINO_MINUTES, _MIN_DINO_EPOCHS = 32, 1, 10
_MIN_NMS_IOU, _MAX_NMS_IOU = 0.2, 0.6
_LOAD_AND_EXPORT_MINUTES = 0.5
_MAX_CALIBRATION_PIXELS = 4_000_000
# Objects in new images score lower than those in the training images, by about this factor.
_UNSEEN_SCORE_FACTOR, _MIN_F1_FRACTION = 0.6, 0.8
# The scores of `crowns-dino` saturate on the training images.
_MAX_DINO_THRESHOLD = 0.45
# Two polygons touch if their distance is below this fraction of the median object's size.
_CONTACT_DISTANCE, _MAX_CONTACT_FRACTION = 0.02, 0.2


def is_few_shot(architecture: str | None, config: TrainConfig, dataset: Dataset) -> bool:
    return architecture == DINO_CROWNS or (
        architecture == CROWNS
        and not config.whole
        and config.epochs != 0
        and len(dataset.samples) <= MAX_IMAGE_COUNT
        and len(dataset.objects) <= MAX_OBJECT_COUNT
    )


def should_use_dino(config: TrainConfig, dataset: Dataset) -> bool:
    """Return whether `crowns-dino` is expected to be more accurate than `crowns`."""
    areas = compute_box_areas(dataset.objects.boxes[~dataset.objects.ignore])
    return bool(
        np.median(areas) >= _MIN_DINO_OBJECT_PX**2
        and (config.minutes is None or config.minutes >= _MIN_DINO_MINUTES)
        and (config.epochs is None or config.epochs >= _MIN_DINO_EPOCHS)
    )


def choose_architecture(config: TrainConfig, dataset: Dataset) -> str:
    """Return `crowns-dino` if `should_use_dino` and its weights are available, else `crowns`."""
    if not should_use_dino(config, dataset):
        return CROWNS
    from uavcv.nn.detectors.dino_crowns import download_dino  # Deferred: it loads timm.

    try:
        download_dino()
    except UavcvError as error:
        warn(f"training {CROWNS} instead of the more accurate {DINO_CROWNS}: {error}")
        return CROWNS
    warn(f"training {DINO_CROWNS}; --arch {CROWNS} is less accurate, but much faster")
    return DINO_CROWNS


def has_disjoint_polygons(dataset: Dataset) -> bool:
    """Return whether the objects are polygons that seldom touch another of their class."""
    is_used = ~dataset.objects.ignore
    objects = dataset.objects[is_used]
    areas, polygons = compute_box_areas(objects.boxes), repair_polygons(objects.geometries)
    is_box = objects.is_oriented | (shapely.area(polygons) >= 0.99 * areas)
    if is_box.mean() > 0.5:
        return False
    max_distance = _CONTACT_DISTANCE * np.sqrt(np.median(areas))
    groups = dataset.image_indices[is_used] * len(dataset.classes)
    groups += objects.get_class_ids(dataset.classes)
    boxes = objects.boxes + max_distance * np.array([-1, -1, 1, 1])
    a, b = find_intersecting_pairs(boxes, boxes, (groups, groups))
    is_contact = (a != b) & shapely.dwithin(polygons[a], polygons[b], max_distance)
    return len(np.unique(a[is_contact])) <= _MAX_CONTACT_FRACTION * len(objects)


def apply_few_shot_defaults(
    config: TrainConfig,
    dataset: Dataset,
    explicit_keys: Collection[str],
    uses_dino: bool = False,
    uses_components: bool = False,
) -> TrainConfig:
    """Return `config` with defaults for `dataset`, except for the fields in `explicit_keys`."""
    is_used = ~dataset.objects.ignore & (compute_box_areas(dataset.objects.boxes) > 0)
    boxes, image_indices = dataset.objects.boxes[is_used], dataset.image_indices[is_used]
    if not len(boxes):
        return config
    settings = (_DINO_SETTINGS if uses_dino else _SETTINGS) | {
        "scale": _choose_scale(boxes, uses_dino, uses_components),
        "nms_iou": _choose_nms_iou(boxes, image_indices),
    }
    if len(dataset.classes) > 1:  # Color may identify a class.
        settings["hue"] = 0
    if config.turn < 1:  # An oblique view has an up direction.
        settings["rotate"] = 0
    if config.zoom_min > settings["zoom_max"]:
        del settings["zoom_max"]
    defaults = {key: value for key, value in settings.items() if key not in explicit_keys}
    if config.minutes:
        defaults["minutes"] = max(config.minutes - _LOAD_AND_EXPORT_MINUTES, config.minutes / 2)
    return replace(config, **defaults)  # type: ignore[arg-type]


def select_calibration_samples(
    samples: Sequence[Sample], examples: Sequence[TrainImage]
) -> list[Sample]:
    """Return the samples with the most objects, up to a pixel limit. `examples` has their sizes."""
    order = np.argsort([-len(example.boxes) for example in examples[: len(samples)]], stable=True)
    areas = np.cumsum([examples[i].bounds.width * examples[i].bounds.height for i in order])
    return [samples[i] for i in order[: max(1, (areas <= _MAX_CALIBRATION_PIXELS).sum())]]


def estimate_threshold(train_f1_curve: FloatArray, uses_dino: bool = False) -> float:
    """Return a score threshold for new images, from the F1 at each of `THRESHOLDS` in training.

    Training images have almost no false positives, so the peak of their curve is too low. Its
    upper edge shows how true objects score.

    >>> estimate_threshold(np.where(THRESHOLDS < 0.805, 0.9, 0.1))
    0.48
    """
    if not train_f1_curve.any():
        return ModelCard.threshold
    upper_edge = THRESHOLDS[train_f1_curve >= _MIN_F1_FRACTION * train_f1_curve.max()].max()
    threshold = max(0.01, round(_UNSEEN_SCORE_FACTOR * float(upper_edge), 2))
    return min(threshold, _MAX_DINO_THRESHOLD) if uses_dino else threshold


def _choose_scale(
    boxes: FloatArray, uses_dino: bool = False, uses_components: bool = False
) -> float:
    """Return the resize factor that gives the objects the size that the network knows.

    >>> [_choose_scale(np.array([[0.0, 0, side, side]])) for side in (8, 30, 180)]
    [2.0, 1.0, 0.2]
    """
    small, median = np.sqrt(np.quantile(compute_box_areas(boxes), [0.1, 0.5]))
    dino_size_px = _COMPONENT_SIZE_PX if uses_components else _DINO_OBJECT_SIZE_PX
    scale = (dino_size_px if uses_dino else _OBJECT_SIZE_PX) / min(median, 3 * small)
    scale = np.clip(scale, _MIN_SCALE, _MAX_DINO_SCALE if uses_dino else _MAX_SCALE)
    return 1.0 if 0.85 < scale < 1.25 else round(float(scale), 3)


def _choose_nms_iou(boxes: FloatArray, image_indices: np.ndarray) -> float:
    """Return an IoU that 95% of the labeled boxes do not reach with any neighbor."""
    a, b = find_intersecting_pairs(boxes, boxes, (image_indices, image_indices))
    max_ious = np.zeros(len(boxes))
    np.maximum.at(max_ious, a[a != b], compute_iou(boxes[a], boxes[b])[a != b])
    return round(float(np.clip(np.quantile(max_ious, 0.95), _MIN_NMS_IOU, _MAX_NMS_IOU)), 2)
