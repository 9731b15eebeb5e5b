"""`uavcv train`, and `uavcv train detector`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands import train_classifier
from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError, require_extra

app = opt.create_app(name="train", no_args_is_help=True)
_EXAMPLE = "uavcv train detector dataset --arch yolo11n --from-scratch --epochs 1 -o new.onnx"


class Optimizer(StrEnum):
    adamw = "adamw"
    adam = "adam"
    sgd = "sgd"
    muon = "muon"


class Preset(StrEnum):
    paper = "paper"
    yolo_c3 = "yolo-c3"
    drone_yolo = "drone-yolo"
    fallen_fruit = "fallen-fruit"
    wildfire = "wildfire"


@app.callback(epilog=opt.format_examples(_EXAMPLE))
def train() -> None:
    """Train a model on your own labels."""


@app.command(
    epilog=opt.format_examples(
        _EXAMPLE,
        "uavcv train detector dataset --weights new.pt --minutes 0.02 --lr 0.001 -o tuned.onnx",
    )
)
def detector(
    datasets: Annotated[
        list[Path],
        Argument(
            metavar="DATASET...", help="Labels in any format. Several are merged by class name."
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Output .onnx file. A .pt file and training curves are written next to it.",
        ),
    ],
    arch: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Architecture, as listed by uavcv models: yolo11s, yolo11n-seg (polygons),"
            " yolo11n-obb (oriented boxes), drone-yolo-nano, fruit-yolo12n, ddq, co-detr and"
            " others. [default: that of --weights or --preset, else yolo11n]",
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        Option(metavar="NAME|FILE", help="Initial weights: tree-crowns, or a .pt file."),
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from random instead of pretrained weights.")
    ] = False,
    imgsz: Annotated[
        int | None, Option(min=32, max=4096, metavar="N", help="Training crop size in pixels.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=0, metavar="N", help="Number of epochs. [default: 100]")
    ] = None,
    minutes: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive, metavar="M", help="Training time, instead of --epochs."
        ),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Total batch size over all devices. [default: 8; up to 64 on a GPU]",
        ),
    ] = None,
    optimizer: Annotated[
        Optimizer | None,
        Option(help="Optimizer. [default: adamw; muon for a YOLO with random weights]"),
    ] = None,
    lr: Annotated[
        float | None,
        Option(parser=parsers.parse_positive, metavar="RATE", help="Peak learning rate."),
    ] = None,
    patience: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Stop early after N epochs without AP improvement."),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Random seed. [default: 0]")
    ] = None,
    preset: Annotated[
        Preset | None, Option(help="Use a paper's settings; paper selects the paper of --arch.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run for this output, if there is one.")
    ] = False,
    gsd: opt.ModelGsd = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a hyperparameter or architecture option, such as mosaic=0 or p2=false.",
        ),
    ] = None,
    *,
    reader: opt.Reader,
    bands: opt.Bands = None,
    device: Annotated[
        str, Option(metavar="NAME", help="auto, cpu, cuda, or GPU indices such as 0,1.")
    ] = "auto",
    jobs: opt.Jobs = None,
    tag: opt.Tag = None,
    as_json: opt.AsJson = False,
) -> None:
    """Train a detector of boxes, oriented boxes or polygons.

    It trains on the train split, at full bit depth. Large images are cropped, not downscaled. The
    val split selects the best weights and the score threshold. Ctrl-C saves the best model so far,
    and --resume continues an interrupted or killed run. The dataset is not modified.
    """
    if output.suffix.lower() != ".onnx":
        raise UsageError(f"{output}: expected a name that ends in .onnx")
    require_extra("ml", ("torch", "ultralytics", "timm"), "training")
    from uavcv.commands.shared import score_reports
    from uavcv.core.jobs import configure_threads
    from uavcv.nn.config import DEFAULT_ARCHITECTURE
    from uavcv.training.presets import get_preset, resolve_configs
    from uavcv.training.splits import load_train_val_sets

    flags = {"imgsz": imgsz, "epochs": epochs, "minutes": minutes, "batch": batch, "seed": seed}
    flags |= {"lr": lr, "patience": patience, "optimizer": optimizer}  # type: ignore[dict-item]
    overrides = {key: str(value) for key, value in flags.items() if value is not None}
    overrides |= parsers.parse_pairs("--set", settings)
    selected_preset, tags = get_preset(preset, arch), parsers.parse_pairs("--tag", tag)
    resume = resume and any(path.exists() for path in (output, output.with_suffix(".resume")))
    if arch or not (weights or resume):  # Validate the settings before PyTorch loads.
        architecture = arch or selected_preset.architecture or DEFAULT_ARCHITECTURE
        resolve_configs(architecture, selected_preset, overrides, {})
    train_set, val_set = load_train_val_sets(reader, datasets)
    from uavcv.training.trainer import Trainer  # Last: PyTorch takes seconds to load.

    training = Trainer(
        overrides,
        selected_preset,
        resume=resume,
        architecture=arch,
        weights=weights,
        from_scratch=from_scratch,
        gsd_m=parsers.parse_gsd(gsd),
        bands=parsers.parse_bands(bands),
        device=device,
        jobs=configure_threads(jobs),
    )
    with score_reports.show_training_progress() as on_progress:
        scores = training.run(train_set, val_set, output, on_progress)
    if scores:
        score_reports.print_scores(scores.to_dict() | {"tags": tags}, as_json)
    elif as_json:
        console.print_json({})


app.command(epilog=opt.format_examples(*train_classifier.EXAMPLES))(train_classifier.classifier)
