"""`uavcv segment`."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavcv.commands.shared import console, gis_options, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

if TYPE_CHECKING:
    from uavcv.labels.read import LabelReader
    from uavcv.segment.segmenter import Segmenter

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv segment -o crowns.gpkg",
        "uavcv segment dataset -o polygons/",
    )
)
def segment(
    objects: opt.ObjectSource = "-",
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            show_default=False,
            help="Output DIRECTORY/, which is a dataset if the input is one, or file: .geojsonl,"
            f" .json (COCO), {gis_options.FORMATS}. [default: stdout]",
        ),
    ] = "-",
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            metavar="NAME|DIR",
            help="SAM 2 model: a Hugging Face repository or its directory."
            " [default: facebook/sam2.1-hiera-tiny]",
        ),
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            min=64,
            metavar="N",
            help="Window size in image pixels. Smaller is slower and more detailed."
            " [default: from the objects' sizes]",
        ),
    ] = None,
    replace_polygons: Annotated[
        bool, Option("--replace", help="Also segment the objects that have an outline.")
    ] = False,
    to: opt.ToFormat = None,
    *,
    reader: opt.Reader,
    bands: opt.Bands = None,
    white: opt.White = None,
    device: opt.DeviceOption = opt.Device.auto,
    precision: opt.PrecisionOption = opt.Precision.auto,
    force: opt.Force = False,
    jobs: opt.Jobs = None,
) -> None:
    """Turn boxes and points into polygons, with SAM 2.1.

    Each object gets an outline, from which its area and geometry are recomputed, and an
    outline_score. The order and all other properties are kept. The model is downloaded and
    converted on first use, which needs the ml extra.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.jobs import configure_threads

    jobs = configure_threads(jobs)
    from uavcv.labels.dataset import merge_sample_parts
    from uavcv.labels.projection import iter_projected_samples
    from uavcv.models.sam import SamNetwork
    from uavcv.segment.segmenter import Segmenter

    load_network = partial(SamNetwork, model, device.value, jobs, precision.forces_float32)
    options = reader.images, parsers.parse_bands(bands), white, tile, replace_polygons
    segmenter = Segmenter(load_network, jobs, *options)
    streams.protect_labels(Path(output), reader, objects)
    if _is_dataset_output(reader, objects, output, to):
        return _segment_dataset(segmenter, reader, objects, output, to, force)
    streams.check_output(output, [objects], allow_directory=True)
    samples = merge_sample_parts(reader.read_parts(streams.open_objects(objects)))
    with console.show_progress(" objects") as on_progress:
        projected_samples = iter_projected_samples(samples, objects, reader.images)
        streams.write_samples(segmenter.run(projected_samples, on_progress), output)


def _is_dataset_output(reader: LabelReader, objects: str, output: str, to: str | None) -> bool:
    from uavcv.labels.write import is_directory

    if to and output == "-":
        raise UsageError("--to: requires -o DIRECTORY/")
    if to or output.lower().endswith(".json"):
        return True
    return objects != "-" and is_directory(output) and _has_dataset_format(reader, objects, output)


def _has_dataset_format(reader: LabelReader, objects: str, output: str) -> bool:
    with warnings.catch_warnings(action="ignore"):  # The second read repeats them.
        return bool(replace(reader, skip=Path(output)).read_dataset(Path(objects)).format)


def _segment_dataset(
    segmenter: Segmenter, reader: LabelReader, source: str, output: str, to: str | None, force: bool
) -> None:
    from uavcv.commands.shared import datasets
    from uavcv.datasets import store
    from uavcv.labels.formats import get_writer_module

    suffix, jobs = store.select_label_suffix(output, to), segmenter.jobs
    dataset = datasets.read_dataset(reader, source, Path(output), jobs)
    with console.show_progress(" objects") as on_progress:
        samples = list(segmenter.run(dataset.samples, on_progress))
    dataset = datasets.drop_failed_samples(replace(dataset, samples=samples))
    format_name = store.select_format(dataset, None)
    if not (to or suffix or "outlines" in get_writer_module(format_name).CAPABILITIES):
        to = "coco"
    is_complete = not console.state.failed
    losses = store.save_dataset(
        dataset,
        output,
        format_name=to,
        source=source,
        force=force,
        is_complete=is_complete,
        geometry=gis_options.get_output_geometry(output),
    )
    datasets.log_losses(losses, output if suffix else store.select_format(dataset, to))
