"""Options and output shared by the whole-image transforms `colorspace` and `enhance`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from uavcv.commands.shared import console, derived_output, parsers, streams
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError
from uavcv.core.output import check_format
from uavcv.core.runtime import configure_malloc
from uavcv.datasets.transform import ImageTransform, TransformRunner
from uavcv.enhance.color import SourceOptions
from uavcv.imagery.color_spaces import parse_color_space
from uavcv.imagery.encoders import JPEG_SUFFIXES, TIFF_SUFFIXES
from uavcv.imagery.image import PAPER_CLIP_FRACTION, RawOptions
from uavcv.labels.read import LabelReader


def parse_source_options(
    reader: LabelReader,
    from_: str | None,
    bands: str | None,
    white: float | None,
    exposure: str | None,
    ahd: bool,
) -> tuple[LabelReader, SourceOptions]:
    """Parse the input options. `--from` is either a label format or a color space."""
    format_ = from_ if from_ in list(opt.InputFormat) else None
    space = parse_color_space(from_).name if from_ and not format_ else None
    return replace(reader, format=format_), SourceOptions(
        parsers.parse_bands(bands), space, white, _parse_raw_options(exposure or "0", ahd)
    )


def _parse_raw_options(text: str, ahd: bool) -> RawOptions:
    if match := re.fullmatch(r"auto(?:[:=](\d*\.?\d+)%)?", text):
        clip_fraction = float(match[1]) / 100 if match[1] else PAPER_CLIP_FRACTION
        if clip_fraction < 1:
            return RawOptions(clip_fraction=clip_fraction, use_ahd=ahd)
    if not re.fullmatch(r"[-+]?\d?\.?\d+", text) or abs(float(text)) > 10:
        raise UsageError(f"--exposure {text}: expected stops from -10 to 10, auto, or auto:N%")
    return RawOptions(float(text), use_ahd=ahd)


def _is_file(output: str) -> bool:
    return not streams.is_directory(output) and Path(output).suffix[1:].isalpha()


def select_suffix(output: str, image_format: opt.ImageFormat | None) -> str | None:
    if _is_file(output):
        return check_format(Path(output), (*TIFF_SUFFIXES, ".png", *JPEG_SUFFIXES))
    return image_format and f".{image_format}"


def _show_window_progress(completed: int, total: int) -> None:
    """Show the progress within a large image next to the image count."""
    if console.state.progress_bar is not None:
        console.state.progress_bar.set_postfix_str(f"{completed / total:.0%} of the image")


def run_transform(
    transform: ImageTransform,
    request: derived_output.OutputRequest,
    subdirectories: Sequence[str] = ("",),
    prefer_raw: bool = False,
) -> None:
    """Apply `transform` to the inputs."""
    configure_malloc()
    if not _is_file(output := request.output):
        plan = request.create_plan(prefer_raw)
        runner = TransformRunner(transform, request.jobs, _show_window_progress)
        results = runner.write_directory(plan.jobs, plan.directory, plan.get_output_path)
        derived_output.write_results(plan, results, " images", subdirectories)
        return
    first_sources = list(islice(streams.find_image_sources(request.inputs, skip=output), 2))
    if len(first_sources) != 1 or len(subdirectories) > 1 or request.label_source:
        raise UsageError(
            f"{output}: can hold one image in one color space, and no labels;"
            " end -o in / for a directory"
        )
    with console.show_progress(" windows") as on_progress:
        TransformRunner(transform, request.jobs, partial(on_progress, "")).write_file(
            first_sources[0].path, Path(output)
        )
    console.print_path(Path(output))
