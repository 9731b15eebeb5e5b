"""Inputs and results of jobs that derive new images from existing ones."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from uavcv.core.errors import UavcvError
from uavcv.labels.export import ExportItem


class Job(NamedTuple):
    item: ExportItem
    """The source sample, and the name that its outputs are named after."""
    origin: str
    """The source's identifier in the output directory's manifest."""


@dataclass
class JobResult:
    """Some or all of a job's output images, each completely written to disk."""

    job: Job
    items: list[ExportItem] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    error: UavcvError | None = None
    completed_steps: int = 1
    total_steps: int = 1
