"""Options and feature extraction shared by `features` and `train classifier`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.commands.shared.option_groups import OptionGroup

if TYPE_CHECKING:
    from uavcv.classify.dataset_features import ExtractionOptions
    from uavcv.classify.features import FeatureSet
    from uavcv.labels.dataset import Dataset
    from uavcv.labels.read import LabelReader


def _create_extraction_options(
    backbone: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Feature extractor: dinov2, vgg16, a timm model name, its Hugging Face repository,"
            " or a local model directory. [default: dinov2]",
        ),
    ] = None,
    views: Annotated[
        int | None,
        Option(
            min=1,
            max=8,
            metavar="N",
            help="Number of rotated and flipped views to average. [default: 3; 1 for VGG]",
        ),
    ] = None,
    steps: Annotated[
        str | None,
        Option(metavar="STEPS", help="Enhancement steps for each example: any of esrgan,clahe,wb."),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Weights for esrgan, as in enhance.")
    ] = None,
    preset: Annotated[
        opt.PaperPreset | None, Option(help="Use the plant-species paper's VGG-16 and SVM.")
    ] = None,
    gsd: opt.ModelGsd = None,
    cache: Annotated[bool, Option(help="Read and write features in the cache directory.")] = True,
    group: opt.Group = None,
    match: opt.Match = True,
    bands: opt.Bands = None,
    device: opt.DeviceOption = opt.Device.auto,
    precision: opt.PrecisionOption = opt.Precision.auto,
    jobs: opt.Jobs = None,
) -> ExtractionOptions:
    from uavcv.core.jobs import configure_threads

    jobs = configure_threads(jobs)
    from uavcv.classify.dataset_features import ExtractionOptions

    return ExtractionOptions(
        backbone,
        views,
        parsers.parse_steps(steps, weights),
        weights,
        is_paper_preset=bool(preset),
        gsd_m=parsers.parse_gsd(gsd),
        bands=parsers.parse_bands(bands),
        device=device.value,
        force_float32=precision.forces_float32,
        use_cache=cache,
        jobs=jobs,
        group=group,
        match=match,
    )


Extraction = Annotated["ExtractionOptions", OptionGroup(_create_extraction_options)]


def extract_features(
    dataset: Dataset, options: ExtractionOptions, as_images: bool = False, is_logged: bool = False
) -> FeatureSet:
    from uavcv.classify.dataset_features import extract_dataset_features

    show_progress = console.show_logged_progress if is_logged else console.show_progress
    with show_progress(" examples") as on_progress:
        return extract_dataset_features(
            dataset, options, console.report_error, on_progress, as_images
        )


def read_labeled_dataset(reader: LabelReader, argument: str, jobs: int) -> Dataset:
    """Read a labeled dataset. A directory that contains only images is one class."""
    from uavcv.classify.dataset import is_single_class_directory, load_single_class_dataset
    from uavcv.commands.shared import datasets

    if is_single_class_directory(reader, path := Path(argument)):
        return datasets.drop_failed_samples(load_single_class_dataset(path, reader))
    return datasets.read_dataset(reader, argument, None, jobs)
