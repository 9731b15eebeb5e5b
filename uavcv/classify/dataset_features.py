"""Feature extraction for every example of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from uavcv.classify.crops import CropLoader
from uavcv.classify.dataset import build_model_card, drop_ignored_objects
from uavcv.classify.extractor import ESRGAN, FeatureConfig, FeatureExtractor
from uavcv.classify.features import FeatureSet
from uavcv.classify.grouping import group_examples
from uavcv.core.jobs import ProgressCallback
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.path_groups import find_group_keys
from uavcv.models.backbone import DEFAULT_BACKBONE, PAPER_BACKBONE, Backbone
from uavcv.models.upscaler import DEFAULT_UPSCALER, PAPER_UPSCALER, UpscalerWeights


@dataclass(frozen=True)
class ExtractionOptions:
    """None selects the default, which is the paper's if `is_paper_preset`."""

    backbone: str | None = None
    view_count: int | None = None
    steps: tuple[str, ...] = ()
    upscaler: str | None = None
    is_paper_preset: bool = False
    gsd_m: float | Literal["native"] | None = None
    bands: tuple[int, ...] | None = None
    device: str = "auto"
    force_float32: bool = False
    use_cache: bool = True
    jobs: int = 1
    group: str | None = None
    match: bool = True
    """`group` and `match` are passed to `group_examples`."""

    def load_config(self, applied_steps: tuple[str, ...]) -> FeatureConfig:
        """Open the networks. `applied_steps` are the enhancements that the images already have."""
        is_paper = self.is_paper_preset
        backbone = Backbone.open(
            self.backbone or (PAPER_BACKBONE if is_paper else DEFAULT_BACKBONE)
        )
        upscaler = self.upscaler or (PAPER_UPSCALER if is_paper else DEFAULT_UPSCALER)
        return FeatureConfig(
            backbone,
            self.view_count or FeatureConfig.get_default_view_count(backbone),
            tuple(dict.fromkeys((*applied_steps, *self.steps))),
            UpscalerWeights.open(upscaler) if ESRGAN in self.steps else None,
        )


def extract_dataset_features(
    dataset: Dataset,
    options: ExtractionOptions,
    on_error: Callable[[str], None],
    on_progress: ProgressCallback = lambda *_: None,
    as_images: bool = False,
) -> FeatureSet:
    """Return one row per object. If `as_images`, skip the backbone and return its inputs."""
    dataset = drop_ignored_objects(dataset)
    card, applied_steps = build_model_card(dataset, options.gsd_m, options.bands)
    if options.group:  # Reject an invalid pattern before any feature is computed.
        find_group_keys(dataset.samples, options.group)
    config = options.load_config(applied_steps)
    extractor = FeatureExtractor(config, options.device, options.jobs, options.force_float32)
    if not as_images:
        extractor.warm_up()
    extract = extractor.extract_cached if options.use_cache else extractor
    done_count = 0

    def on_sample(sample: Sample) -> None:
        nonlocal done_count
        if sample.error:
            on_error(sample.error)
        on_progress("", done_count := done_count + len(sample.objects), len(dataset.objects))

    results = CropLoader(card, None, options.bands, jobs=options.jobs).map_crops(
        dataset.samples, extractor.preprocess_float16 if as_images else extract
    )
    examples = FeatureSet.from_results(dataset.name, card, config, results, on_sample)
    if options.group or len(dataset.classes) > 1:
        return group_examples(examples, options.group, options.match, options.jobs)
    return examples
