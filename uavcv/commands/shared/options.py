"""Option declarations shared by the commands."""

import re
from enum import StrEnum
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup

from uavcv.commands.shared import console, gis_options
from uavcv.commands.shared.coercion import LazyValidationMixin
from uavcv.commands.shared.option_groups import OptionGroup, expand_option_groups
from uavcv.commands.shared.parsers import parse_pairs, parse_positive
from uavcv.core.errors import UsageError

if TYPE_CHECKING:
    from uavcv.labels.read import LabelReader

_CONSOLE_OPTIONS = [
    Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=annotation)
    for name, annotation in (("quiet", console.Quiet), ("debug", console.Debug))
]


class CommandGroup(LazyValidationMixin, TyperGroup):
    pass


class _Command(LazyValidationMixin, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Record whether stdout is an object stream first, since parsing may raise."""
        streams_by_default = any(
            "-o" in parameter.opts
            and (parameter.default == "-" or getattr(parameter, "multiple", False))
            for parameter in self.params
        )
        is_mission = "plan" in ctx.command_path.split()
        outputs = re.findall(r"\0(?:--output[=\0]|-q?o\0?)([^\0]*)", "\0".join(["", *args]))
        console.state.is_streaming = (
            streams_by_default
            and not is_mission
            and "--json" not in args
            and (not outputs or "-" in outputs)
        )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        gis_options.validate_outputs(ctx.params)
        return super().invoke(ctx)


def build_command(app: typer.Typer) -> Any:
    """Build the parser of `app`. Each command gains its groups' options, --quiet and --debug."""
    for command in app.registered_commands:
        if command.callback and command.cls is not _Command:
            command.cls = _Command
            extra = gis_options.list_options(command.callback) + _CONSOLE_OPTIONS
            command.callback = expand_option_groups(command.callback, extra=extra)
    return typer.main.get_command(app)


def create_app(cls: type[CommandGroup] = CommandGroup, **settings: Any) -> typer.Typer:
    return typer.Typer(
        cls=cls,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        **settings,
    )


def format_examples(*lines: str) -> str:
    """Format the epilog of a command's help. The tests run every line."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


class InputFormat(StrEnum):
    coco = "coco"
    voc = "voc"
    yolo = "yolo"
    yolo_obb = "yolo-obb"
    dota = "dota"
    geojson = "geojson"
    csv = "csv"
    gis = "gis"
    visdrone = "visdrone"
    visdrone_mot = "visdrone-mot"
    mot = "mot"
    labelme = "labelme"
    cvat = "cvat"
    labelstudio = "labelstudio"
    createml = "createml"
    masks = "masks"
    folders = "folders"


class OutputFormat(StrEnum):
    coco = "coco"
    coco_instances = "coco-instances"
    yolo = "yolo"
    yolo_obb = "yolo-obb"
    dota = "dota"
    voc = "voc"
    voc_devkit = "voc-devkit"
    visdrone = "visdrone"
    visdrone_mot = "visdrone-mot"
    mot = "mot"
    labelme = "labelme"
    cvat = "cvat"
    labelstudio = "labelstudio"
    geojson = "geojson"
    masks = "masks"
    csv = "csv"
    folders = "folders"


class ImageFormat(StrEnum):
    tif = "tif"
    png = "png"
    jpg = "jpg"


class Precision(StrEnum):
    auto = "auto"
    f32 = "f32"

    @property
    def forces_float32(self) -> bool:
        return self is Precision.f32


class PaperPreset(StrEnum):
    paper = "paper"


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


ImagePaths = Annotated[
    list[str],
    Argument(
        metavar="IMAGES...", help="Image files, directories, or - for paths on stdin, one per line."
    ),
]
ObjectSource = Annotated[
    str,
    Argument(
        metavar="OBJECTS", show_default=False, help="Object file or dataset. [default: stdin]"
    ),
]
Jobs = Annotated[
    int | None,
    Option("--jobs", "-j", min=1, metavar="N", help="Number of CPU cores. [default: all]"),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Force = Annotated[
    bool,
    Option(
        "--force",
        help="In an output directory, regenerate all files and overwrite non-uavcv files.",
    ),
]
Root = Annotated[
    Path | None,
    Option(metavar="DIR", help="Input root whose structure the output directory mirrors."),
]
Bands = Annotated[
    str | None,
    Option(metavar="R,G,B", help="Band numbers, from 1: three for RGB or one for grayscale."),
]
White = Annotated[
    float | None,
    Option(parser=parse_positive, metavar="VALUE", help="Pixel value of white, such as 10000."),
]
DeviceOption = Annotated[Device, Option(help="Compute device; auto prefers CUDA.")]
FromFormat = Annotated[
    InputFormat | None,
    Option(
        "--from",
        metavar="FORMAT",
        help=f"Input label format: {', '.join(InputFormat)}. [default: detected]",
    ),
]
Split = Annotated[str | None, Option(metavar="NAME", help="Dataset split to read, such as val.")]
ImageDirectory = Annotated[
    Path | None,
    Option(metavar="DIR", help="Image directory, or the raster that a GIS file refers to."),
]
Rename = Annotated[
    list[str] | None, Option(metavar="OLD=NEW", help="Rename a class. May be repeated.")
]
Legend = Annotated[
    Path | None, Option(metavar="FILE", help="Class colors of masks: a CSV of name,color.")
]
LabelField = Annotated[
    str | None, Option(metavar="NAME", help="GIS attribute that contains the class name.")
]
DatasetSource = Annotated[
    str,
    Argument(metavar="DATASET", show_default=False, help="Labels in any format. [default: stdin]"),
]
DatasetSources = Annotated[
    list[str] | None,
    Argument(
        metavar="DATASET...",
        show_default=False,
        help="Labels in any format. Several are merged by class name. [default: stdin]",
    ),
]
OutputDirectory = Annotated[
    Path, Option("--output", "-o", metavar="DIRECTORY/", help="Output directory.")
]
ToFormat = Annotated[
    OutputFormat | None,
    Option(
        metavar="FORMAT",
        help=f"Output label format: {', '.join(OutputFormat)}. [default: the input format]",
    ),
]
Link = Annotated[
    bool,
    Option(
        "--link/--copy", help="Hard-link images to save space; edits then change the originals."
    ),
]
FullyLabeled = Annotated[
    bool, Option("--fully-labelled", help="Treat a raster labeled in one part as fully labeled.")
]
Seed = Annotated[int, Option(min=0, metavar="N", help="Random seed.")]
ImagesOrDataset = Annotated[
    list[str],
    Argument(
        metavar="DATASET|IMAGES...",
        help="A dataset; or image files, directories, or - for paths on stdin.",
    ),
]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="Labels for the images, in any format or CRS.")
]
NoLabels = Annotated[
    bool, Option("--no-labels", help="Read only the images of a directory, and ignore its labels.")
]
JsonFile = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Also write the JSON to this file.")
]
Group = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="Group images whose paths give the same match (the first capture group, if any);"
        " or 'folder' to group by directory.",
    ),
]
Match = Annotated[
    bool, Option(help="Compare pixels to find overlap that metadata and file names do not show.")
]
PrecisionOption = Annotated[
    Precision, Option(help="Inference precision; auto uses bfloat16 on CPUs that support it.")
]
ImageOutput = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="OUT",
        help="Output DIRECTORY/, or a .tif, .png or .jpg file for one image.",
    ),
]
Quality = Annotated[int, Option(min=1, max=100, metavar="N", help="JPEG quality.")]
Compress = Annotated[bool, Option("--compress", help="Compress .tif output with Deflate.")]
Exposure = Annotated[
    str | None,
    Option(
        metavar="STOPS|auto",
        help="RAW exposure: a fixed number of stops, such as 1.5; or auto, which brightens each"
        " image until 0.001% of it clips. auto:1% sets another percentage.",
    ),
]
Ahd = Annotated[bool, Option("--ahd", help="Demosaic full-size RAW with LibRaw's slower AHD.")]
FromSpace = Annotated[
    str | None,
    Option(
        "--from",
        metavar="SPACE|FORMAT",
        help="Color space of images that record none (srgb if omitted), or the input label format.",
    ),
]
LabelsTo = Annotated[
    OutputFormat | None,
    Option(metavar="FORMAT", help="Output label format, as in convert --to."),
]
ObjectFile = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        show_default=False,
        help=f"Output file: .geojsonl, {gis_options.FORMATS}. [default: stdout]",
    ),
]
ModelGsd = Annotated[
    str | None,
    Option(
        metavar="METERS",
        help="Ground resolution of the model, or native for no resampling. [default: that of the"
        " images]",
    ),
]
RunGsd = Annotated[
    str | None,
    Option(
        metavar="METERS",
        help="Ground resolution for inference, or native for no resampling. For an image that"
        " records no resolution, this sets the image's resolution. [default: the model's]",
    ),
]
ImageGsd = Annotated[
    float | None,
    Option(
        "--picture-gsd",
        parser=parse_positive,
        metavar="METERS",
        help="Ground resolution of the input images.",
    ),
]
Background = Annotated[
    bool | None,
    Option(
        help="Treat unlabeled pixels as background, or ignore them."
        " [default: ignored if they cover less than 10% of the labeled images]"
    ),
]
Tag = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Add a tag to the JSON result.")]
Every = Annotated[
    str | None,
    Option(
        metavar="2s|30f",
        help="Interval between video frames, in seconds or frames. If set, videos in directories"
        " are read too. [default: 1s]",
    ),
]
Cluster = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Address of a trusted Dask scheduler whose workers share this file system.",
    ),
]
ObjectFileOrDirectory = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="OUT",
        show_default=False,
        help=f"Output DIRECTORY/ or file: .geojsonl, {gis_options.FORMATS}. [default: stdout]",
    ),
]
LabeledArea = Annotated[
    Path | None,
    Option("--within", metavar="AREA", help="Polygons that bound the labeled area."),
]


def _create_reader(
    format_: FromFormat = None,
    split: Split = None,
    images: ImageDirectory = None,
    rename: Rename = None,
    legend: Legend = None,
    label_field: LabelField = None,
) -> LabelReader:
    from uavcv.core.class_names import fold_keys
    from uavcv.labels.read import LabelReader

    for flag, path in (("--images", images), ("--legend", legend)):
        if path and not path.exists():
            raise UsageError(f"{flag} {path}: does not exist")
    names = fold_keys(parse_pairs("--rename", rename))
    format_name = format_ and format_.value
    return LabelReader(format_name, split, images, names, legend=legend, label_field=label_field)


READER_OPTIONS = OptionGroup(_create_reader)
Reader = Annotated["LabelReader", READER_OPTIONS]
