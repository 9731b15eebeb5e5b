"""`uavcv clean`."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers
from uavcv.core.errors import UsageError

app = opt.create_app()


class Preset(StrEnum):
    yolo_c3 = "yolo-c3"
    paper = "paper"


@app.command(
    epilog=opt.format_examples(
        "uavcv clean dataset -o cleaned/",
        "uavcv clean dataset --preset yolo-c3 --min-area 300px --json -o strict/",
    )
)
def clean(
    output: opt.OutputDirectory,
    dataset: opt.DatasetSource = "-",
    min_points: Annotated[
        int | None, Option(min=0, metavar="N", help="Drop polygons with fewer than N vertices.")
    ] = None,
    min_area: Annotated[
        str | None, Option(metavar="AREA", help="Drop objects below this area, such as 15000px.")
    ] = None,
    duplicate_iou: Annotated[
        float,
        Option(
            parser=parsers.parse_fraction, metavar="T", help="IoU threshold for duplicate labels."
        ),
    ] = 0.95,
    preset: Annotated[
        Preset | None,
        Option(help="Use the YOLO-C3 paper's 5 points and 15000px, which also drop valid roofs."),
    ] = None,
    drop_unrecognized: Annotated[
        bool,
        Option(
            "--drop-unrecognized",
            help="Also drop labels that cannot be parsed or paired with an image, even if valid.",
        ),
    ] = False,
    to: opt.ToFormat = None,
    *,
    reader: opt.Reader,
    link: opt.Link = False,
    force: opt.Force = False,
    as_json: opt.AsJson = False,
    jobs: opt.Jobs = None,
) -> None:
    """Repair or drop invalid, duplicate and out-of-bounds labels.

    Missing and truncated images are dropped too. The table counts the changes by type, and --json
    lists each one. A label that cannot be parsed is an error. The input is not modified.
    """
    from uavcv.commands.shared import dataset_reports, datasets
    from uavcv.core.jobs import configure_threads
    from uavcv.datasets import cleaning
    from uavcv.datasets.store import DatasetWriter
    from uavcv.labels.conflicts import separate_train_and_val

    rules = replace(
        cleaning.PAPER_RULES if preset else cleaning.CleaningRules(), duplicate_iou=duplicate_iou
    )
    rules = rules if min_points is None else replace(rules, min_points=min_points)
    rules = rules if min_area is None else replace(rules, min_area_px=_parse_area_px(min_area))
    reader = replace(reader, lenient=True)
    source = datasets.read_dataset(reader, dataset, output, jobs := configure_threads(jobs))
    source = separate_train_and_val(source)
    if not drop_unrecognized:
        cleaning.check_labels_parsed(source)
    writer = DatasetWriter.open(source, output, to, dataset, force=force, link=link, jobs=jobs)
    valid_dataset, removals = cleaning.drop_unreadable_images(source, jobs)
    cleaning.check_splits_remain(source, valid_dataset, removals)
    cleaned, changes = cleaning.clean_dataset(valid_dataset, rules)
    losses = datasets.write_datasets(writer, [("", cleaned, None)])
    dataset_reports.print_changes(cleaned, removals + changes, losses, as_json)


def _parse_area_px(text: str) -> float:
    size, unit = parsers.parse_area(text if text[-1:].isalpha() or "m" in text else f"{text}px")
    if unit != "px":
        raise UsageError(f"--min-area {text}: expected an area in pixels, such as 15000px")
    return size
