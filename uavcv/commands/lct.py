"""`uavcv lct build` and `uavcv lct info`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app(name="lct", no_args_is_help=True)
_BUILD_EXAMPLE = "uavcv lct build survey -o site.lct"


@app.callback(epilog=opt.format_examples(_BUILD_EXAMPLE, "uavcv lct info site.lct"))
def lct() -> None:
    """Build and inspect land color tables."""


@app.command(
    epilog=opt.format_examples(
        _BUILD_EXAMPLE, "uavcv lct build survey --preset paper --set dark=0.1 -o paper.lct"
    )
)
def build(
    sources: Annotated[
        list[str], Argument(metavar="DATASET...", help="Polygons or masks, in any format.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Output .lct file.")],
    preset: Annotated[
        opt.PaperPreset | None, Option(help="Make the paper's method the table's default.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override the paper's thresholds: dark=0.16, runner_up=0.75 and others=1.35.",
        ),
    ] = None,
    background: opt.Background = None,
    gsd: opt.ModelGsd = None,
    seed: opt.Seed = 0,
    group: opt.Group = None,
    match: opt.Match = True,
    *,
    reader: opt.Reader,
    bands: opt.Bands = None,
    jobs: opt.Jobs = None,
    as_json: opt.AsJson = False,
) -> None:
    """Fit a table to the colors and textures of each class.

    It uses the train split, or all images if there are no splits. A class's reliability is its
    cross-validated precision. Images that overlap, or share a source image or a --group, are held
    out together.
    """
    from dataclasses import replace

    from uavcv.commands.shared import datasets
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import check_format, write_atomically
    from uavcv.core.runtime import configure_malloc
    from uavcv.core.settings import apply_overrides
    from uavcv.labels.dataset import Dataset

    jobs = configure_threads(jobs)
    from uavcv.landcover.color_voting import DominanceConfig
    from uavcv.landcover.model import DEFAULT_PRESET, SUFFIX
    from uavcv.landcover.training import LandCoverTrainer

    check_format(output, (SUFFIX,))
    rules = apply_overrides(DominanceConfig(), parsers.parse_pairs("--set", settings))
    preset_name = preset.value if preset else DEFAULT_PRESET
    builder = LandCoverTrainer(
        preset_name,
        rules,
        background,
        parsers.parse_gsd(gsd),
        parsers.parse_bands(bands),
        seed,
        jobs,
        group,
        match,
    )
    reader = replace(reader, polygonize_masks=False)
    configure_malloc()
    with write_atomically(output, lambda: not console.state.failed) as temporary_path:
        dataset = Dataset.concatenate(
            [
                datasets.read_dataset(reader, source, None, jobs).select_train_split()
                for source in sources
            ]
        )
        with console.show_progress(" MP") as on_progress:
            table = builder.fit(dataset, on_progress)
        table.save(temporary_path)
    _print_report(table.to_dict(), as_json)


@app.command(
    epilog=opt.format_examples(
        "uavcv lct info site.lct -o palette.png", "uavcv lct info site.lct --json"
    )
)
def info(
    table: Annotated[Path, Argument(metavar="TABLE", help="An .lct file.")],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", "--palette", metavar="FILE", help="Write the palette to a .png file."
        ),
    ] = None,
    as_json: opt.AsJson = False,
) -> None:
    """Show each class's colors and reliability.

    Of the colors seen in a class, the paper's rules remove the dark ones and those shared with
    other classes, and keep the rest.
    """
    from uavcv.core.output import get_format_suffix, write_atomically
    from uavcv.landcover.model import LandCoverModel

    if output and get_format_suffix(output) != ".png":
        raise UsageError(f"{output}: expected a name that ends in .png")
    color_table = LandCoverModel.load(table)
    _print_report(color_table.to_dict(), as_json)
    if output:
        from uavcv.render.palette import save_palette

        with write_atomically(output) as temporary_path:
            save_palette(color_table, temporary_path, ".png")


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.print_json(report)
        return
    templates = dict.fromkeys(("pixels", "seen", "removed", "kept"), "{:,}")
    templates |= {"retention": "{:.1%}", "reliability": "{:.3f}"}
    rows = [
        [
            name,
            *(
                "-" if row[key] is None else template.format(row[key])
                for key, template in templates.items()
            ),
        ]
        for name, row in report["classes"].items()
    ]
    preprocessing = " + ".join((report["color_space"], *report["steps"]))
    title = (
        f"Images: {report['pictures']}, in {preprocessing}"
        + (f", at {report['gsd_m']:g} m per pixel" if report["gsd_m"] else "")
        + f". Method: {report['preset']}. Unlabeled pixels"
        + (" are background." if report["background"] else " are ignored.")
    )
    console.print_table(["class", *templates], rows, title)
