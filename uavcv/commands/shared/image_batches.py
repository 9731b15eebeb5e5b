"""Progress reporting and per-image output files for multi-image runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from uavcv.commands.shared import console
from uavcv.core.errors import UavcvError, UsageError
from uavcv.core.jobs import ProgressCallback, map_ordered
from uavcv.core.output_directory import OutputDirectory, compute_fingerprint
from uavcv.imagery.files import ImageSource, list_image_files
from uavcv.labels.dataset import Sample
from uavcv.labels.write import write_objects

_SUFFIX = ".geojsonl"


@contextmanager
def track_window_progress(
    sources: Iterator[ImageSource], is_live: bool
) -> Iterator[tuple[Iterator[ImageSource], ProgressCallback]]:
    """Show one progress bar, extrapolating its total from the mean window count per image."""
    source_list = [] if is_live else list(sources)
    console.state.image_count = len(source_list)
    image_count, window_count = 0, 0.0

    def on_progress(name: str, done: float, total: float) -> None:
        nonlocal image_count, window_count
        remaining_count = max(len(source_list) - image_count - 1, 0)
        expected = (window_count + total) * (1 + remaining_count / (image_count + 1))
        update_bar(Path(name).name, window_count + done, round(expected))
        if done == total:
            image_count, window_count = image_count + 1, window_count + total

    with console.show_progress(" windows") as update_bar:
        yield sources if is_live else iter(source_list), on_progress


def write_streams(
    sources: Iterable[ImageSource],
    predict: Callable[[Iterable[str]], Iterable[Sample]],
    output: str,
    parameters: object,
    force: bool,
) -> None:
    """Write an object stream per image, unless it is up to date, and print its path."""
    directory = OutputDirectory(Path(output), force)
    pending: deque[tuple[Path, str]] = deque()

    def iter_stale_names() -> Iterator[str]:
        for source in sources:
            try:
                target = directory.reserve_target(
                    source.relative_path, _SUFFIX, source.path, source.has_shared_stem
                )
                fingerprint = compute_fingerprint(
                    list_image_files(source.path), source.name, parameters
                )
                if directory.is_current(target, fingerprint):
                    console.print_path(target)
                    continue
            except UavcvError as error:
                console.report_error(str(error))
            else:
                pending.append((target, fingerprint))
                yield source.name

    for sample in predict(iter_stale_names()):
        target, fingerprint = pending.popleft()
        if sample.error:
            console.report_error(sample.error)
            continue
        with directory.write_atomically(target, fingerprint) as temporary_path:
            write_objects([sample], temporary_path, _SUFFIX)
        console.print_path(target)
    if not console.state.failed:
        directory.write_manifest()


def write_per_image(
    samples: Iterable[Sample],
    write_file: Callable[[Sample, OutputDirectory], Path],
    output: str,
    force: bool,
    jobs: int,
) -> None:
    """Write one file per sample in parallel, and print the paths in input order."""
    directory = OutputDirectory(Path(output), force)

    def try_write(sample: Sample) -> Path | UavcvError:
        try:
            return write_file(sample, directory)
        except UavcvError as error:
            return error

    with console.show_progress(" images") as on_progress:
        for done, result in enumerate(map_ordered(try_write, samples, jobs), 1):
            if isinstance(result, Path):
                console.print_path(result)
            else:
                console.report_error(str(result))
            on_progress("", done, 0)
    if not console.state.failed:
        directory.write_manifest()


def write_single_image(
    samples: Iterable[Sample], write_file: Callable[[Sample], Path], output: str
) -> None:
    """Write the output file of an input that has at most one image."""
    first_samples = list(islice(samples, 2))
    if errors := [sample.error for sample in first_samples if sample.error]:
        raise UavcvError(errors[0])
    if len(first_samples) > 1:
        raise UsageError(
            f"{output}: can hold one image, but the input has more; end -o in / for a directory"
        )
    if first_samples:
        console.print_path(write_file(first_samples[0]))
    else:
        console.log_message(f"the input has no image, so {output} was not written")
