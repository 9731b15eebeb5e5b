"""`uavcv split`."""

import re
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()


@app.command(
    name="split",
    epilog=opt.format_examples(
        "uavcv split dataset --ratio 50,25,25 -o resplit/",
        "uavcv split dataset --folds 2 --seed 7 --to coco -o folds/",
        "uavcv split dataset --ratio 50,50 --group folder -o by-folder/",
    ),
)
def split_(
    output: opt.OutputDirectory,
    dataset: opt.DatasetSource = "-",
    ratio: Annotated[
        str | None,
        Option(
            metavar="TRAIN,VAL[,TEST]",
            help="Relative split sizes, by image count. [default: 70,20,10]",
        ),
    ] = None,
    folds: Annotated[
        int | None,
        Option(
            min=2, max=100, metavar="K", help="Write fold-1 to fold-K, each with train and val."
        ),
    ] = None,
    group: opt.Group = None,
    match: opt.Match = True,
    seed: opt.Seed = 0,
    to: opt.ToFormat = None,
    *,
    reader: opt.Reader,
    link: opt.Link = False,
    force: opt.Force = False,
    as_json: opt.AsJson = False,
    jobs: opt.Jobs = None,
) -> None:
    """Split a dataset by ratio or into folds, stratified and without leakage.

    Images that overlap, or share a source image or a --group, stay in one split. A mosaic's tiles
    are split in blocks, and as few as possible are dropped where they overlap a block boundary.
    Existing splits are merged first.
    """
    from uavcv.commands.shared import dataset_reports, datasets
    from uavcv.core.jobs import configure_threads
    from uavcv.core.runtime import configure_malloc
    from uavcv.datasets.grouping import SampleGroups
    from uavcv.datasets.splitting import drop_duplicate_samples, split_dataset
    from uavcv.datasets.store import DatasetWriter

    configure_malloc()
    if ratio and folds:
        raise UsageError("pass --ratio or --folds, not both")
    ratios, jobs = _parse_ratios(ratio or "70,20,10"), configure_threads(jobs)
    source = drop_duplicate_samples(datasets.read_dataset(reader, dataset, output, jobs))
    writer = DatasetWriter.open(source, output, to, dataset, force=force, link=link, jobs=jobs)
    with console.show_progress(" images") as on_progress:
        groups = SampleGroups.from_samples(source.samples, group, match, jobs, on_progress)
        results = split_dataset(source, groups, ratios, folds, seed)
    parts = ((name and f"{name}/", result, None) for name, result in results.items())
    losses = datasets.write_datasets(writer, parts)
    dataset_reports.print_splits(source, results, losses, as_json)


def _parse_ratios(text: str) -> dict[str, float]:
    fields = re.split(r"[,:/]", text.replace("%", "").replace(" ", ""))
    if len(fields) not in (2, 3) or not all(re.fullmatch(r"\d*\.?\d+", field) for field in fields):
        raise UsageError(f"--ratio {text}: expected two or three numbers, such as 70,20,10")
    ratios = dict(zip(("train", "val", "test"), map(float, fields), strict=False))
    if not any(ratios.values()):
        raise UsageError(f"--ratio {text}: at least one number must be above 0")
    return {name: value for name, value in ratios.items() if value}
