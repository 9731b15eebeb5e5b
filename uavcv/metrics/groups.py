"""Evaluation of each group of images, such as a stand or a flight, in addition to the whole."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from uavcv.core.errors import UavcvError, UavcvWarning
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.path_groups import require_group_key


class Evaluation(Protocol):
    """The result of an evaluation of objects, pixels or labels."""

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics under the keys of `uavcv eval --json`. None means undefined."""


@dataclass(frozen=True)
class GroupedEvaluation:
    overall: Evaluation
    groups: dict[str, Evaluation]

    @classmethod
    def from_pairs(
        cls,
        overall: Evaluation,
        pairs: list[tuple[Sample, Sample]],
        pattern: str,
        evaluate_pairs: Callable[[list[tuple[Sample, Sample]]], Evaluation],
    ) -> Self:
        """Group (prediction, target) pairs by the prediction's image path, as `assess` does."""
        groups, evaluations = defaultdict(list), {}
        for pair in pairs:
            groups[require_group_key(pair[0].image, pattern)].append(pair)
        with warnings.catch_warnings(action="ignore", category=UavcvWarning):  # Already issued.
            for name in sorted(groups):
                # The inputs are valid, so only a group without labeled pixels or items fails.
                with suppress(UavcvError):
                    evaluations[name] = evaluate_pairs(groups[name])
        return cls(overall, evaluations)

    def to_dict(self) -> dict[str, Any]:
        groups = {name: evaluation.to_dict() for name, evaluation in self.groups.items()}
        return self.overall.to_dict() | {"groups": groups}


def get_overall(evaluation: Evaluation) -> Evaluation:
    return evaluation.overall if isinstance(evaluation, GroupedEvaluation) else evaluation


def select_pairs(
    datasets: tuple[Dataset, Dataset], pairs: list[tuple[Sample, Sample]]
) -> Iterator[Dataset]:
    """Reduce the predictions and the ground truth to `pairs`. Each keeps all of its classes."""
    for dataset, samples in zip(datasets, zip(*pairs, strict=True), strict=True):
        yield replace(dataset, samples=list(samples), declared_classes=dataset.classes)
