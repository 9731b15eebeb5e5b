"""Video output, with its progress bar and messages."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from uavcv.commands.shared import console
from uavcv.core.output import PARTIAL_SUFFIX
from uavcv.labels.dataset import Sample
from uavcv.render.video import VideoDrawJob


def write_video(job: VideoDrawJob, samples: Iterable[Sample], target: Path) -> None:
    """Write a video and print its path. If a frame failed, the others are in NAME.partial."""

    def count_frames() -> Iterator[Sample]:
        for frame_count, sample in enumerate(samples, 1):
            yield sample
            on_progress("", frame_count, 0)

    with console.show_progress(" frames") as on_progress:
        has_frames = job.run(
            count_frames(), target, console.report_repeated_error, lambda: not console.state.failed
        )
    if not has_frames:
        console.log_message(f"the input has no frame, so {target} was not written")
    elif console.state.failed:
        console.log_message(f"the other frames are in {target}{PARTIAL_SUFFIX}")
    else:
        console.print_path(target)
