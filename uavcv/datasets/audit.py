"""Dataset checks for leaks, invalid labels and class imbalance."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from uavcv.core.errors import GateError
from uavcv.core.jobs import ProgressCallback
from uavcv.datasets.cleaning import ACTIONS, CleaningRules, clean_dataset, drop_unreadable_images
from uavcv.datasets.grouping import REASONS, Link, SampleGroups
from uavcv.datasets.statistics import compute_channel_statistics, compute_statistics, sort_splits
from uavcv.labels.dataset import Dataset, Severity

FAILURES = {
    "leaks": "leaks between splits",
    "missing": "missing images",
    "unreadable": "unreadable files",
    "invalid": "rows that are not labels",
    "unlabeled": "images without labels",
}
# A class with this many times fewer objects than the most frequent one is reported as imbalanced.
_RARE_CLASS_RATIO = 10


def analyze_dataset(
    dataset: Dataset,
    bands: tuple[int, ...] | None,
    read_pixels: bool,
    group_pattern: str | None,
    match_pixels: bool,
    jobs: int,
    on_progress: ProgressCallback,
) -> dict[str, Any]:
    """Return the report of `stats --json`: label statistics, `channels` and `audit`."""
    channels, decode_errors = (
        compute_channel_statistics(dataset, bands, jobs, on_progress) if read_pixels else (None, {})
    )
    problems = audit_dataset(
        dataset, decode_errors, group_pattern, match_pixels and read_pixels, jobs, on_progress
    )
    return compute_statistics(dataset) | {"channels": channels, "audit": problems}


def check_audit(dataset_name: str, problems: Mapping[str, list[Any]]) -> None:
    """Raise `GateError` if the result of `audit_dataset` has any of `FAILURES`."""
    if failures := [text for key, text in FAILURES.items() if problems[key]]:
        example = "".join(f": {message}" for message in problems["unlabeled"][:1])
        raise GateError(f"--strict: {dataset_name} has {' and '.join(failures)}{example}")


def audit_dataset(
    dataset: Dataset,
    decode_errors: Mapping[str, str | None],
    group_pattern: str | None = None,
    match_pixels: bool = True,
    jobs: int = 1,
    on_progress: ProgressCallback = lambda name, done, total: None,
) -> dict[str, list[Any]]:
    """Return the dataset's problems by category, as JSON-serializable lists.

    Args:
        decode_errors: The error message, or None, for each image path that was decoded.
        group_pattern: The value of `--group`.
        match_pixels: If True, also compare image content to find leaks.
    """
    decoded_images = {image for image, reason in decode_errors.items() if not reason}
    readable, dropped = drop_unreadable_images(dataset, jobs, decoded_images)
    details = defaultdict(list)
    for change in dropped + clean_dataset(readable, CleaningRules())[1]:
        details[change.action].append(change.detail)
    reported = {change.image for change in dropped}
    details["unreadable"] += [
        reason for image, reason in decode_errors.items() if reason and image not in reported
    ]
    grouping = SampleGroups.from_samples(
        readable.samples,
        group_pattern,
        match_pixels and len(readable.splits) > 1,
        jobs,
        on_progress,
    )
    images = [sample.image for sample in readable.samples]
    fault_actions = ("flipped", "crossed", "overhang", "outside", "flat", "size", "conflict")
    return {
        "leaks": _find_leaks(readable, grouping),
        "duplicate_pictures": [
            [images[a], images[b]] for a, b, reason in grouping.links if reason == "file"
        ],
        "duplicate_labels": details["duplicate"],
        "missing": details["missing"],
        "unreadable": details["unreadable"],
        "invalid": details["invalid"] + details["unrecognized"],
        "unlabeled": _list_unlabeled(dataset),
        "faulty": [
            f"{detail}: {ACTIONS[action].partition(': ')[2]}"
            for action in fault_actions
            for detail in details[action]
        ],
        "imbalance": _describe_imbalance(dataset),
    }


def _list_unlabeled(dataset: Dataset) -> list[str]:
    """Describe each directory without labels, and each split without objects."""
    severities = (Severity.ERROR, Severity.AUDIT)
    messages = [defect.message for defect in dataset.defects if defect.severity in severities]
    labeled_splits = {
        sample.split for sample in dataset.samples if len(sample.objects) or sample.error
    }
    # A small test split may hold only negatives; in COCO, an empty one has withheld labels.
    exempt_splits = labeled_splits | (set() if dataset.format == "coco" else {"test"})
    empty_splits = [split for split in sort_splits(dataset.splits) if split not in exempt_splits]
    if not labeled_splits:  # Images that are yet to be labeled may be audited for leaks.
        return messages
    return messages + [f"{dataset.name}: split {split} has no objects" for split in empty_splits]


def _find_leaks(dataset: Dataset, grouping: SampleGroups) -> list[dict[str, Any]]:
    """Pair each leaked image with a related image of an earlier split (train, val, test)."""
    samples = dataset.samples
    order = [None, *sort_splits(dataset.splits)]
    ranks = [order.index(sample.split) for sample in samples]
    groups = grouping.groups.tolist()
    first_indices = {
        groups[index]: index
        for index in sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True)
    }
    reasons = {end: link.reason for link in reversed(grouping.links) for end in link[:2]}
    direct_links = [
        *grouping.links,
        *(Link(a, b, "overlap") for a, b in grouping.overlaps.tolist()),
    ]
    indirect_links = [
        Link(first_indices[groups[index]], index, reason) for index, reason in reasons.items()
    ]
    leaks: dict[int, dict[str, Any]] = {}
    for a, b, reason in direct_links + indirect_links:
        earlier, later = sorted((a, b), key=ranks.__getitem__)
        if ranks[earlier] < ranks[later] and later not in leaks:
            pair = [samples[later], samples[earlier]]
            leaks[later] = {
                "pictures": [end.image for end in pair],
                "splits": [end.split for end in pair],
                "reason": REASONS[reason],
            }
    return list(leaks.values())


def _describe_imbalance(dataset: Dataset) -> list[str]:
    detections, classes = dataset.objects, dataset.classes
    class_ids = detections.get_class_ids(classes)[~detections.ignore]
    image_indices = dataset.image_indices[~detections.ignore]
    is_masks = dataset.format == "masks"
    totals = np.bincount(
        class_ids, detections.areas_px[~detections.ignore] if is_masks else None, len(classes)
    )
    splits = np.array([sample.split or "" for sample in dataset.samples], str)[image_indices]
    present = {
        split: set(class_ids[splits == split].tolist()) for split in sort_splits(dataset.splits)
    }
    messages = []
    for class_id, (name, total) in enumerate(zip(classes, totals, strict=True)):
        if not total:
            messages.append(f"{name} has no objects")
            continue
        if total * _RARE_CLASS_RATIO < totals.max():
            ratio = totals.max() / total
            unit = "pixels" if is_masks else "objects"
            messages.append(
                f"{name} has {ratio:.0f} times fewer {unit} than {classes[totals.argmax()]}"
            )
        if absent := [split for split, split_ids in present.items() if class_id not in split_ids]:
            messages.append(f"{name} is absent from {' and '.join(absent)}")
    return messages
