"""`uavcv train classifier`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import console, feature_options, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

EXAMPLES = (
    "uavcv train classifier species --backbone backbone -o species.clf",
    "uavcv train classifier species --backbone backbone --head mlp --steps clahe -o mlp.clf",
)


class Head(StrEnum):
    lda = "lda"
    svm = "svm"
    rf = "rf"
    xgboost = "xgboost"
    mlp = "mlp"
    finetune = "finetune"


def classifier(
    sources: Annotated[
        list[str],
        Argument(
            metavar="DIRECTORIES...",
            help="One directory per class, or their parent; labeled objects in any format; or an"
            " .npz from uavcv features.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Output .clf file.")],
    head: Annotated[
        Head | None,
        Option(
            help="Classifier head; finetune also trains the backbone. [default: lda; svm for VGG]"
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="Epochs for mlp and finetune. [default: 10]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a hyperparameter: shrinkage=0.17, c=14.5, trees=50, eta=0.3, rounds=100,"
            " depth=6, units=1024, dropout=0.2 or lr=0.001.",
        ),
    ] = None,
    seed: opt.Seed = 0,
    *,
    extraction: feature_options.Extraction,
    reader: opt.Reader,
    plots: Annotated[
        Path | None, Option(metavar="DIR", help="Directory for confusion and error plots.")
    ] = None,
    tag: opt.Tag = None,
    as_json: opt.AsJson = False,
) -> None:
    """Train a classifier of images, windows or objects.

    It trains on the train split, and is evaluated on the val split or else by cross-validation.
    Scores are calibrated probabilities. The model file is self-contained.
    """
    from uavcv.classify import classifier as classify_classifier
    from uavcv.classify import features
    from uavcv.classify.dataset import build_training_dataset
    from uavcv.classify.grouping import group_examples
    from uavcv.classify.heads import HeadSettings
    from uavcv.classify.training import ClassifierTrainer
    from uavcv.commands.shared import score_reports
    from uavcv.core.output import check_format, get_format_suffix, write_atomically
    from uavcv.core.settings import apply_overrides

    check_format(output, (classify_classifier.CLASSIFIER_SUFFIX,))
    jobs = extraction.jobs
    tags = parsers.parse_pairs("--tag", tag)
    overrides = ({"epochs": str(epochs)} if epochs else {}) | parsers.parse_pairs("--set", settings)
    if not head and (extraction.is_paper_preset or "c" in overrides):
        head = Head.svm
    trainer = ClassifierTrainer(
        head and head.value,
        apply_overrides(HeadSettings(), overrides),
        seed,
        jobs,
        extraction.device,
    )
    is_finetuning = head is Head.finetune
    requires_images = any(
        (extraction.backbone, extraction.view_count, extraction.steps, extraction.group)
    )
    with write_atomically(output, lambda: not console.state.failed) as temporary_path:
        if not any(
            get_format_suffix(Path(source)) == features.FEATURES_SUFFIX for source in sources
        ):
            dataset = build_training_dataset(
                [feature_options.read_labeled_dataset(reader, source, jobs) for source in sources]
            )
            feature_set = feature_options.extract_features(
                dataset, extraction, as_images=is_finetuning, is_logged=True
            )
        elif len(sources) > 1 or is_finetuning or requires_images:
            raise UsageError(
                f"{sources[0]}: a feature file must be the only input; --backbone, --views,"
                " --steps, --weights, --group and --head finetune require the images"
            )
        else:
            feature_set = features.FeatureSet.load(Path(sources[0])).select_split(
                reader.split, reader.rename
            )
        if not feature_set.is_grouped:
            feature_set = group_examples(feature_set, match=extraction.match, jobs=jobs)
        with score_reports.show_training_progress() as progress:
            fit_result = trainer.fit(feature_set, progress)
        fit_result.classifier.save(temporary_path)
    score_reports.print_scores(fit_result.report | {"tags": tags}, as_json)
    if plots:
        from uavcv.render.plots import write_plots

        write_plots(fit_result.scores, fit_result.report, plots, False, reader.images)
