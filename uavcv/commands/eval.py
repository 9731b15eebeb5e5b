"""`uavcv eval`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.commands.shared.analysis import RowGroup
from uavcv.core.errors import GateError, UsageError, format_names

app = opt.create_app()


class Task(StrEnum):
    boxes = "boxes"
    oriented = "oriented"
    masks = "masks"
    points = "points"
    pixels = "pixels"
    labels = "labels"
    tracks = "tracks"


class Protocol(StrEnum):
    dense = "dense"
    coco = "coco"
    visdrone = "visdrone"


@app.command(
    name="eval",
    epilog=opt.format_examples(
        "uavcv detect ortho.tif --conf 0.01 | uavcv eval --truth ortho.xml --plots plots/",
        "uavcv detect dataset/images/val -m model.onnx --conf 0.01 -o val.geojsonl",
        "uavcv eval val.geojsonl --truth dataset --split val --json --require map50=0.8",
        "uavcv eval val.geojsonl --truth dataset --split val --group image --errors errors.csv",
    ),
)
def eval_(
    truth: Annotated[Path, Option(metavar="DATASET", help="Ground truth in any format.")],
    objects: opt.ObjectSource = "-",
    task: Annotated[
        Task | None,
        Option(
            help="Evaluate boxes, oriented boxes, instance masks, points, pixels, classifier"
            " labels or tracks. [default: by the inputs; boxes for polygons]"
        ),
    ] = None,
    iou: Annotated[
        float,
        Option(
            parser=parsers.parse_fraction,
            metavar="T",
            help="IoU threshold for all metrics but AP and AR.",
        ),
    ] = 0.5,
    max_distance: Annotated[
        str | None,
        Option(
            metavar="LENGTH",
            help="For points, match centers within this distance, such as 2m or 15px."
            " [default: a point matches a shape that contains it, or a point within 10px]",
        ),
    ] = None,
    conf: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="C",
            help="Score threshold for counting. [default: the model's]",
        ),
    ] = None,
    protocol: Annotated[
        Protocol,
        Option(help="dense does not limit detections; coco and visdrone follow their toolkits."),
    ] = Protocol.dense,
    background: opt.Background = None,
    within: opt.LabeledArea = None,
    fully_labelled: opt.FullyLabeled = False,
    only_run: Annotated[
        bool, Option("--only-run", help="Ignore images that are absent from the predictions.")
    ] = False,
    only_matched: Annotated[
        bool,
        Option("--only-matched", help="For labels, omit objects that match no predicted box."),
    ] = False,
    class_agnostic: Annotated[
        bool, Option("--class-agnostic", help="Match objects regardless of their classes.")
    ] = False,
    group: RowGroup = None,
    errors: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Write each false positive, miss and confusion as an object, in any format of"
            " filter -o.",
        ),
    ] = None,
    plots: Annotated[
        Path | None, Option(metavar="DIR", help="Directory for confusion, curve and error plots.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Exit with status 3 if metric KEY is below VALUE."),
    ] = None,
    tag: opt.Tag = None,
    output: opt.JsonFile = None,
    *,
    reader: opt.Reader,
    as_json: opt.AsJson = False,
    force: opt.Force = False,
    jobs: opt.Jobs = None,
) -> None:
    """Evaluate objects, land cover or labels against ground truth.

    For objects, it reports AP and AR by class and size, precision, recall, F1, count error and the
    confusion matrix. For pixels and labels: accuracy, precision, recall, F1 and the confusion
    matrix. For tracks: HOTA, IDF1 and MOTA. --from and --split apply to the ground truth, and
    --rename to both inputs.
    """
    from uavcv.commands.shared import score_reports, streams
    from uavcv.core.jobs import configure_threads
    from uavcv.metrics.error_review import list_errors
    from uavcv.metrics.evaluation import Evaluator, find_missed_gates
    from uavcv.metrics.groups import get_overall

    gates, tags = _parse_gates(require), parsers.parse_pairs("--tag", tag)
    if plots and task is Task.tracks:
        raise UsageError("--plots: does not apply to --task tracks")
    score_reports.check_output(output, [streams.get_input_path(objects), truth])
    if errors:
        _check_errors_file(errors, output, [objects, str(truth)])
    for path in [Path(name) for name in (output, errors) if name]:
        streams.protect_labels(path, reader, str(truth))
    evaluator = Evaluator(
        task=task and task.value,
        iou=iou,
        conf=conf,
        protocol=protocol.value,
        background=background,
        within=within,
        is_fully_labeled=fully_labelled,
        only_processed=only_run,
        only_matched=only_matched,
        jobs=configure_threads(jobs),
        max_distance=parsers.parse_distance(max_distance) if max_distance else None,
        is_class_agnostic=class_agnostic,
        group=group,
    )
    scores = evaluator.run(reader, streams.open_objects(objects), truth, console.report_error)
    report = scores.to_dict() | {"tags": tags}
    missed_gates = find_missed_gates(report, gates)
    if errors:
        streams.write_samples(list_errors(scores), errors)
    score_reports.print_scores(report, as_json)
    if output:
        score_reports.write_json(report, output)
    if plots:
        from uavcv.render.plots import write_plots

        overall: Any = None if report["task"] == "pixels" else get_overall(scores)
        write_plots(overall, report, plots, force, reader.images)
    if missed_gates and not console.state.failed:
        raise GateError(f"--require: {'; '.join(missed_gates)}")


def _check_errors_file(errors: str, output: Path | None, inputs: list[str]) -> None:
    from uavcv.commands.shared import streams

    if errors == "-" or (output and output.resolve() == Path(errors).resolve()):
        raise UsageError(f"--errors {errors}: the scores are written there; pass another file")
    streams.check_output(errors, inputs)


def _parse_gates(texts: list[str] | None) -> dict[str, float]:
    from uavcv.metrics.evaluation import GATE_METRICS

    gates = parsers.parse_pairs("--require", texts)
    if unknown := gates.keys() - GATE_METRICS:
        raise UsageError(
            f"--require {format_names(unknown)}: choose from {', '.join(GATE_METRICS)}"
        )
    return {key: parsers.parse_fraction(text) for key, text in gates.items()}
