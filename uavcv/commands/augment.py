"""`uavcv augment`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt

app = opt.create_app()
_STEPS = ("rotate", "flip", "blur", "noise", "hsv")


class Preset(StrEnum):
    paper = "paper"
    fallen_fruit = "fallen-fruit"


@app.command(
    epilog=opt.format_examples(
        "uavcv augment dataset -o sixfold/",
        "uavcv augment dataset --times 3 --steps rotate,hsv --round --set angle=30 -o threefold/",
    )
)
def augment(
    output: opt.OutputDirectory,
    dataset: opt.DatasetSource = "-",
    times: Annotated[
        int,
        Option(
            min=2,
            max=100,
            metavar="N",
            help="Output images per input image, including the original.",
        ),
    ] = 6,
    steps: Annotated[
        str, Option(metavar="LIST", help="Transforms, assigned to the copies in rotation.")
    ] = ",".join(_STEPS),
    round_: Annotated[
        bool,
        Option("--round", help="Treat objects as round, so that rotation does not enlarge boxes."),
    ] = False,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override angle (45), sigma (1.5), noise (0.02), hue (10), saturation (0.4), value"
            " (0.3) or min_visible.",
        ),
    ] = None,
    preset: Annotated[
        Preset | None, Option(help="Use the paper's settings, which are the defaults.")
    ] = None,
    seed: opt.Seed = 0,
    to: opt.ToFormat = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Split to augment. [default: train]")
    ] = None,
    *,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("split")],
    link: opt.Link = False,
    force: opt.Force = False,
    jobs: opt.Jobs = None,
) -> None:
    """Add augmented copies of a dataset's training images.

    Each image gets five copies, at full bit depth: rotated by 45 degrees, flipped, blurred, with
    salt-and-pepper noise, and with HSV jitter. Other splits are unchanged. The path of each new
    image is printed once it is written.
    """
    from uavcv.commands.shared import datasets, derived_output
    from uavcv.core.jobs import configure_threads
    from uavcv.core.runtime import configure_malloc
    from uavcv.core.settings import apply_overrides
    from uavcv.datasets.augmentation import (
        Augmentation,
        AugmentationLimits,
        Augmenter,
        select_training_split,
    )
    from uavcv.datasets.output_plan import OutputPlan
    from uavcv.datasets.store import DatasetWriter

    selected_steps = parsers.parse_choices("--steps", steps, _STEPS)
    limits = apply_overrides(AugmentationLimits(), parsers.parse_pairs("--set", settings))
    source = datasets.read_dataset(reader, dataset, output, jobs := configure_threads(jobs))
    config = Augmentation(times, selected_steps, seed, round_, limits).adapt_to_dataset(source)
    writer = DatasetWriter.open(source, output, to, dataset, force=force, link=link, jobs=jobs)
    plan = OutputPlan.from_dataset(source, writer, console.report_error)
    split = select_training_split(source, split)
    configure_malloc()
    augmenter = Augmenter(config, split, plan.directory, plan.get_output_path, jobs)
    derived_output.write_results(plan, augmenter.run(plan.jobs), " images")
