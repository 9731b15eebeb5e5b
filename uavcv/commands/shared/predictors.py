"""Progress and output of `classify`, for a color table or a classifier."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from uavcv.commands.shared import console, parsers, streams
from uavcv.commands.shared import options as opt
from uavcv.core.cache import hash_file
from uavcv.core.errors import UsageError
from uavcv.core.jobs import ProgressCallback
from uavcv.core.output import check_format, get_format_suffix
from uavcv.core.output_directory import OutputDirectory
from uavcv.core.settings import apply_overrides
from uavcv.imagery.files import ImageSource
from uavcv.labels.formats import class_rasters
from uavcv.labels.write import SUFFIXES
from uavcv.landcover.areas import AreaTotals
from uavcv.landcover.class_rasters import ClassRasterPredictor
from uavcv.landcover.raster_output import RasterDirectoryWriter, write_raster_file


class InputOptions(NamedTuple):
    """The options common to both model types."""

    bands: tuple[int, ...] | None
    white: float | None
    image_gsd_m: float | None
    jobs: int


@dataclass(frozen=True)
class OutputTarget:
    """The `-o` option and the options that control it."""

    output: str
    suffix: str | None
    model: Path
    force: bool
    as_json: bool

    @property
    def is_raster(self) -> bool:
        return (
            streams.is_directory(self.output)
            or get_format_suffix(Path(self.output)) in class_rasters.SUFFIXES
        )

    def validate(self, inputs: list[str], objects_only: bool) -> None:
        if self.is_raster and objects_only:
            raise UsageError(f"{self.output}: --objects writes objects; pass an object file to -o")
        if self.output != "-" and not self.is_raster:
            check_format(Path(self.output), (*SUFFIXES, *class_rasters.SUFFIXES, "/"))
            streams.check_output(self.output, inputs)

    def write_rasters(
        self, predictor: ClassRasterPredictor, sources: Iterable[ImageSource]
    ) -> None:
        """Print each result, then log the total area per class unless `as_json`."""
        path, totals = Path(self.output), AreaTotals()
        if streams.is_directory(self.output):
            directory = OutputDirectory(path, self.force)
            writer = RasterDirectoryWriter(predictor, directory, hash_file(self.model), self.suffix)
            results = writer.write_rasters(sources, console.report_error)
        elif len(first_sources := list(islice(sources, 2))) == 1:
            results = iter([write_raster_file(predictor, first_sources[0], path)])
        else:
            raise UsageError(f"{path}: can hold the map of one image; end -o in / for a directory")
        for result in results:
            if self.as_json:
                console.print_json(result)
            else:
                console.print_path(Path(result["path"]))
                totals.add(result["areas"])
        _log_areas(totals)


def _log_areas(totals: AreaTotals) -> None:
    for line in totals.format_lines():
        console.log_message(line)


def _track_image_progress(
    sources: Iterator[ImageSource], is_live: bool, on_progress: ProgressCallback
) -> Iterator[ImageSource]:
    """Report progress as sources are consumed, which is slightly ahead of the results."""
    source_list = [] if is_live else list(sources)
    console.state.image_count = len(source_list)

    def iterate_sources() -> Iterator[ImageSource]:
        for done, source in enumerate(source_list or sources):
            on_progress(source.path.name, done, len(source_list))
            yield source

    return iterate_sources()


def run_color_table(
    sources: Iterator[ImageSource],
    arguments: list[str],
    target: OutputTarget,
    input_options: InputOptions,
    preset: opt.PaperPreset | None,
    overrides: list[str] | None,
    gsd: str | None,
) -> None:
    from uavcv.landcover.color_voting import VotingConfig
    from uavcv.landcover.inference import InferenceConfig, LandCoverPredictor
    from uavcv.landcover.model import PAPER_PRESET, LandCoverModel

    steps = apply_overrides(VotingConfig(), parsers.parse_pairs("--set", overrides))
    table = LandCoverModel.load(target.model)
    if overrides and not preset and table.preset != PAPER_PRESET:
        raise UsageError("--set: configures the paper's steps, so it requires --preset paper")
    settings = InferenceConfig(
        preset and preset.value,
        steps,
        parsers.parse_gsd(gsd),
        input_options.image_gsd_m,
        input_options.bands,
        input_options.white,
    )
    jobs = input_options.jobs
    is_single_image = len(arguments) == 1 and Path(arguments[0]).is_file()
    with console.show_progress(" windows" if is_single_image else " images") as on_progress:
        on_window = on_progress if is_single_image else None
        predictor = LandCoverPredictor(table, settings, jobs, is_single_image, on_window)
        if is_single_image:
            console.state.image_count = 1
        else:
            sources = _track_image_progress(sources, "-" in arguments, on_progress)
        if target.is_raster:
            return target.write_rasters(predictor, sources)
        samples = predictor.predict_images(source.name for source in sources)
        streams.write_samples((totals := AreaTotals()).accumulate_samples(samples), target.output)
    if target.output != "-":
        _log_areas(totals)


def run_classifier(
    sources: Iterator[ImageSource],
    objects: str | None,
    images: Path | None,
    target: OutputTarget,
    input_options: InputOptions,
    whole: bool,
    tile_px: int | None,
    device: str,
    force_float32: bool,
) -> None:
    from uavcv.classify.classifier import Classifier
    from uavcv.classify.crops import CropLoader
    from uavcv.classify.extractor import FeatureExtractor
    from uavcv.classify.inference import ClassifierPredictor, TilingOptions
    from uavcv.labels.dataset import merge_sample_parts
    from uavcv.labels.projection import iter_projected_samples
    from uavcv.labels.read import LabelReader

    classifier = Classifier.load(target.model)
    extractor = FeatureExtractor(classifier.config, device, input_options.jobs, force_float32)
    extractor.warm_up()
    with console.show_progress(" crops") as on_progress:
        crop_loader = CropLoader(
            classifier.card,
            images,
            input_options.bands,
            input_options.white,
            input_options.jobs,
            on_progress,
        )
        predictor = ClassifierPredictor(
            classifier,
            extractor,
            crop_loader,
            TilingOptions(whole, tile_px, input_options.image_gsd_m),
        )
        if objects:
            parts = merge_sample_parts(
                LabelReader(images=images).read_parts(streams.open_objects(objects))
            )
            streams.write_samples(
                predictor.classify_objects(iter_projected_samples(parts, objects, images)),
                target.output,
            )
        elif target.is_raster:
            target.write_rasters(predictor, sources)
        else:
            streams.write_samples(
                predictor.classify_images(source.name for source in sources), target.output
            )
