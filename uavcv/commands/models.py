"""`uavcv models`."""

from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()
_COLUMNS = {
    "classes": "classes",
    "parameters": "parameters",
    "parameters_folded": "folded",
    "imgsz": "px",
    "gflops": "GFLOPs",
    "latency_ms": "ms",
}


def _format_bundled_row(row: dict[str, Any]) -> list[str]:
    card = row["card"]
    resolution = f"{card['gsd_m']:g} m" if card["gsd_m"] else "native"
    classes = ", ".join(card["classes"])
    return [row["name"], card["modality"], resolution, classes, card["license"], row["scores"]]


@app.command(
    epilog=opt.format_examples(
        "uavcv models drone-yolo-nano --set p2=false --json", "uavcv models model.onnx --bench"
    )
)
def models(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME|FILE]...",
            help="Architectures or trained models. [default: all architectures]",
        ),
    ] = None,
    bench: Annotated[bool, Option("--bench", help="Measure the latency of one window.")] = False,
    classes: Annotated[
        int | None,
        Option(
            min=1, max=10_000, metavar="N", help="Number of classes. [default: as in the paper]"
        ),
    ] = None,
    imgsz: Annotated[
        int, Option(min=64, max=4096, metavar="N", help="Input size in pixels.")
    ] = 640,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Set an architecture option, such as p2=false."),
    ] = None,
    device: opt.DeviceOption = opt.Device.auto,
    precision: opt.PrecisionOption = opt.Precision.auto,
    jobs: opt.Jobs = None,
    as_json: opt.AsJson = False,
) -> None:
    """List the bundled models and the trainable architectures, with their sizes.

    Architectures need the ml extra. The folded column counts the parameters at inference. For a
    trained model, --json includes its model card.
    """
    from uavcv.training import catalog

    if imgsz % 32:
        raise UsageError(f"--imgsz {imgsz}: expected a multiple of 32")
    on_cpu, measure, switches = True, None, parsers.parse_pairs("--set", settings)
    if bench:
        from uavcv.core.jobs import configure_threads
        from uavcv.models.engines import choose_device
        from uavcv.models.latency import measure_latency_ms

        on_cpu = choose_device(device.value) == "cpu"
        measure = partial(
            measure_latency_ms,
            image_size=imgsz,
            on_cpu=on_cpu,
            jobs=configure_threads(jobs),
            force_float32=precision.forces_float32,
        )
    is_default = not (bench or classes or switches) and imgsz == catalog.DEFAULT_IMAGE_SIZE
    describe = partial(
        catalog.describe_model,
        class_count=classes,
        image_size=imgsz,
        switches=switches,
        sparse=on_cpu,
        measure_latency_ms=measure,
    )
    rows, model_names = list[dict[str, Any]](), names or catalog.list_model_names()
    with console.show_progress("models") as on_progress:
        for name in model_names:
            on_progress(name, len(rows), len(model_names))
            rows.append((is_default and catalog.get_stored_row(name)) or describe(name))
            if as_json:
                console.print_json(rows[-1])
    if as_json:
        return
    if bundled_rows := [row for row in rows if "scores" in row]:
        header = ["bundled model", "input", "resolution", "classes", "license", "scores"]
        console.print_table(header, map(_format_bundled_row, bundled_rows), is_numeric=False)
    if rows := [row for row in rows if bench or "scores" not in row]:
        keys = [key for key in _COLUMNS if any(key in row for row in rows)]
        cells = [[r["name"], *(f"{r[k]:,}" if k in r else "-" for k in keys)] for r in rows]
        console.print_table(["name", *(_COLUMNS[key] for key in keys)], cells)
