"""Evaluation, overlays and reports."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Literal

from uavcv.api.samples import (
    Samples,
    collect_samples,
    protect_inputs,
    raise_error,
    read_parts,
    reject_failures,
)
from uavcv.api.storage import load_dataset
from uavcv.core.arguments import (
    StrPath,
    check_choice,
    check_range,
    reject_argument,
    validate_path,
)
from uavcv.core.detections import Feature
from uavcv.core.jobs import count_usable_cores
from uavcv.core.output import check_format, write_atomically
from uavcv.labels.dataset import Sample
from uavcv.labels.read import LabelReader
from uavcv.metrics.evaluation import Evaluator
from uavcv.metrics.groups import Evaluation


def evaluate_predictions(
    predictions: Samples | StrPath,
    ground_truth: Samples | StrPath,
    *,
    task: Literal["boxes", "oriented", "masks", "points", "pixels", "labels", "tracks"]
    | None = None,
    iou: float = 0.5,
    conf: float | None = None,
    protocol: Literal["dense", "coco", "visdrone"] = "dense",
    within: StrPath | None = None,
    fully_labelled: bool = False,
    only_run: bool = False,
    background: bool | None = None,
    max_distance: tuple[float, Literal["px", "m"]] | None = None,
    class_agnostic: bool = False,
    group: str | None = None,
) -> Evaluation:
    """Pair images and classes by name, and compute the metrics of `uavcv eval`.

    Args:
        task: By default "boxes"; "oriented" or "points" for such objects; "pixels" for land cover;
            "labels" for class directories.
        iou: The IoU threshold for all metrics but AP and AR.
        conf: The score threshold for counts. By default, the model's.
        protocol: "dense" does not limit the detections per image; the others follow their toolkits.
        within: A file of polygons that bound the labeled area. Objects elsewhere are not scored.
        fully_labelled: If True, treat a raster that is labeled in one part as fully labeled.
        only_run: If True, score only the labeled images that have a result.
        max_distance: For points, match centers within a distance such as (2, "m") or (15, "px").
        background: Whether unlabeled pixels are a class, for the task "pixels". By default, they
            are unless they cover less than 10% of the labeled images.
        class_agnostic: If True, match objects regardless of their classes.
        group: A regular expression on image paths, "folder" or "image". Adds the key `groups`.

    Raises:
        UavcvError: If a sample has an `error`, a labeled image has no result, or two images with
            the same name differ.
    """
    check_choice(
        "task", task, (None, "boxes", "oriented", "masks", "points", "pixels", "labels", "tracks")
    )
    check_choice("protocol", protocol, ("dense", "coco", "visdrone"))
    check_range("iou", iou, 0, 1)
    check_range("conf", conf, 0, 1)
    if max_distance:
        check_range("max_distance", max_distance[0], 0, math.inf)
        check_choice("max_distance", max_distance[1], ("px", "m"))

    prediction_source, truth_source = (
        Path(source) if isinstance(source, str | os.PathLike) else collect_samples(source, name)
        for name, source in (("predictions", predictions), ("ground_truth", ground_truth))
    )
    area = validate_path("within", within)
    evaluator = Evaluator(
        task,
        iou,
        conf,
        protocol,
        background,
        area,
        fully_labelled,
        only_run,
        jobs=count_usable_cores(),
        max_distance=max_distance,
        is_class_agnostic=class_agnostic,
        group=group,
    )
    return evaluator.run(LabelReader(), prediction_source, truth_source, raise_error)


def draw_detections(
    sample: Sample,
    path: StrPath,
    *,
    ground_truth: Samples | StrPath | None = None,
    line_width: int | None = None,
    centers: bool | None = None,
) -> Path:
    """Draw one sample's objects on its image, as `uavcv draw` does, and return the output path.

    Args:
        path: A .png, .jpg or .webp file of at most 8192 pixels per side, or a georeferenced .tif.
        ground_truth: Labels to draw in cyan, from which those of the same image are selected.
        line_width: In pixels. By default, it follows the sizes of the image and its objects.
        centers: Whether to draw dots instead of contours. By default, for many tiny objects.
    """
    from uavcv.render.draw import DrawJob
    from uavcv.render.overlay_writer import SUFFIXES, OverlayWriter

    check_format(target := Path(path), SUFFIXES)
    if not isinstance(sample, Sample):
        reject_argument("sample", type(sample), "one Sample")
    if isinstance(ground_truth, str | os.PathLike):
        ground_truth = load_dataset(ground_truth)
    truth = None if ground_truth is None else collect_samples(ground_truth, "ground_truth")
    check_range("line_width", line_width, 1, 100, Integral)
    job = DrawJob(OverlayWriter(), ground_truth=truth, line_width_px=line_width, centers=centers)
    with protect_inputs([sample, *(truth.samples if truth else ())], target):
        return job.draw_to_file(next(job.iter_samples([sample], "sample")), target)


def save_report(
    samples: Samples | StrPath,
    path: StrPath,
    *,
    title: str | None = None,
    zones: Sequence[Feature] | StrPath | None = None,
    scores: Evaluation | None = None,
    errors: Samples | None = None,
    notes: str | Sequence[str] = (),
    date: str | None = None,
    colors: Mapping[str, str] | None = None,
    color_by: str | None = None,
) -> None:
    """Write a self-contained HTML page for a client, as `uavcv report` does.

    Args:
        zones: The result of `assess_detections`, or a file of polygons.
        errors: The result of `list_errors`, shown as a gallery.
        notes: Paragraphs for the summary.
        date: The survey date. By default, that of the photos.
        colors: "#RRGGBB" or a CSS name, by class name.
        color_by: The property by which the map is first colored.
    """
    from uavcv.analysis.zones import Zones
    from uavcv.render.report.page import Report
    from uavcv.render.report.scores import build_score_tables
    from uavcv.render.report.survey import SampledSurvey
    from uavcv.render.report.zone_table import read_zones

    check_format(target := Path(path), (".html", ".htm"))
    report = Report(
        title=title or target.stem,
        zones=read_zones(Path(zones))
        if isinstance(zones, str | os.PathLike)
        else Zones.from_features(zones)
        if zones
        else None,
        scores=list(build_score_tables(scores.to_dict(), "scores")) if scores else (),
        errors=collect_samples(errors, "errors") if errors else None,
        notes=[notes] if isinstance(notes, str) else notes,
        date=date,
        colors=colors or {},
        color_by=color_by,
        jobs=count_usable_cores(),
    )
    parts = reject_failures(read_parts(samples, "samples"))
    page = report.render_html(SampledSurvey.from_parts(parts, "samples", None, report.jobs))
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(page, "utf-8")
