"""`uavcv export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()
_SCORE_COLUMNS = {"map50": "AP50", "map": "AP", "f1": "F1"}


class Runtime(StrEnum):
    onnx = "onnx"
    openvino = "openvino"
    int8 = "openvino-int8"
    ncnn = "ncnn"


@app.command(
    epilog=opt.format_examples(
        "uavcv export model.onnx --format openvino-int8 --data dataset -o small_openvino_model/",
        "uavcv detect ortho.tif -m small_openvino_model -o found.geojson",
    )
)
def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A detector's .onnx or .pt file.")],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="An .onnx file, or a DIRECTORY/ for other formats.",
        ),
    ],
    runtime: Annotated[Runtime, Option("--format", help="Export format.")] = Runtime.onnx,
    data: Annotated[
        Path | None,
        Option(
            metavar="DATASET",
            help="Dataset whose train split calibrates int8 and whose val split measures AP loss.",
        ),
    ] = None,
    imgsz: Annotated[
        int | None,
        Option(
            min=32, max=4096, metavar="N", help="Fixed input size in pixels. NCNN always has one."
        ),
    ] = None,
    *,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("legend", "label_field")],
    force: opt.Force = False,
    jobs: opt.Jobs = None,
    as_json: opt.AsJson = False,
) -> None:
    """Export a detector to ONNX, OpenVINO or NCNN.

    Each export takes RGB from 0 to 1 and has the outputs of an Ultralytics export. detect runs all
    of them.
    """
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import check_distinct_files, check_format
    from uavcv.detect.export import Exporter
    from uavcv.labels.projection import project_dataset

    if runtime is Runtime.int8 and not data:
        raise UsageError("--format openvino-int8: requires calibration images; pass --data DATASET")
    if runtime is Runtime.onnx:
        check_format(output, (".onnx",))
        check_distinct_files(output, model)
        if imgsz:
            raise UsageError(
                "--imgsz: does not apply to .onnx, which accepts any size its network supports"
            )
    labels = project_dataset(reader.read_dataset(data), reader.images) if data else None
    scores = Exporter(runtime.value, imgsz, labels, force, configure_threads(jobs)).run(
        model, output
    )
    if scores:
        scores["lost"] = {
            k: round(scores["before"][k] - scores["after"][k], 6) for k in _SCORE_COLUMNS
        }
    if as_json:
        console.print_json({"path": str(output), "format": runtime.value, **scores})
    elif scores:
        rows = [
            [name, *(f"{row[key]:.4f}" for key in _SCORE_COLUMNS)] for name, row in scores.items()
        ]
        console.print_table(["export", *_SCORE_COLUMNS.values()], rows)
    else:
        console.print_path(output)
