"""`uavcv features`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, feature_options
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv features species --backbone backbone -o species.npz",
        "uavcv train classifier species.npz --head rf -o forest.clf",
    )
)
def features(
    inputs: opt.ImagesOrDataset,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Output .npz file.")],
    *,
    extraction: feature_options.Extraction,
    reader: opt.Reader,
    every: opt.Every = None,
    cluster: opt.Cluster = None,
) -> None:
    """Extract backbone features for each image or labeled object.

    The file has the arrays features, labels, images, boxes, splits, groups and leaks, with one row
    per example. Images are labeled by their directory names.
    """
    from uavcv.classify.dataset import make_whole_image_dataset
    from uavcv.classify.features import FEATURES_SUFFIX
    from uavcv.commands.shared import datasets, streams
    from uavcv.core.jobs import configure_executor
    from uavcv.core.output import check_format, write_atomically
    from uavcv.imagery.files import is_image
    from uavcv.labels.dataset import Dataset

    jobs = configure_executor(cluster, extraction.jobs)
    extraction = replace(extraction, jobs=jobs)
    check_format(output, (FEATURES_SUFFIX,))
    with write_atomically(output, lambda: not console.state.failed) as temporary_path:
        if any(item == "-" or is_image(item) for item in inputs):
            dataset = datasets.drop_failed_samples(
                make_whole_image_dataset(
                    item.name for item in streams.find_image_sources(inputs, every=every)
                )
            )
        else:
            dataset = Dataset.concatenate(
                [feature_options.read_labeled_dataset(reader, item, jobs) for item in inputs]
            )
        feature_options.extract_features(dataset, extraction).save(temporary_path)
