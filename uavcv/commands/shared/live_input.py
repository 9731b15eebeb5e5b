"""The options of `detect` for a live stream, and the signals that end it."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavcv.commands.shared import parsers
from uavcv.commands.shared.option_groups import OptionGroup
from uavcv.core.errors import UsageError
from uavcv.core.urls import is_stream_url

if TYPE_CHECKING:
    from uavcv.detect.detector import Detector


@dataclass(frozen=True)
class LiveInput:
    duration_s: float | None
    frame_directory: Path | None

    def select_url(self, arguments: list[str], output: str) -> str | None:
        """Return the stream that `arguments` name, if they name one."""
        from uavcv.labels.write import is_directory

        if not any(map(is_stream_url, arguments)):
            if self.duration_s or self.frame_directory:
                raise UsageError("--duration and --save-frames: apply only to a live stream")
            return None
        if len(arguments) > 1 or is_directory(output):
            raise UsageError("a live stream must be the only input, and -o must be a file")
        return arguments[0]

    def run(self, url: str, detector: Detector, every: str | None, output: str) -> None:
        from uavcv.commands.shared import streams
        from uavcv.detect.live import detect_live_frames
        from uavcv.imagery.files import FrameInterval
        from uavcv.imagery.live_stream import LiveStream

        stream, step = LiveStream(url), parsers.parse_frame_step(every)
        if output != "-":  # A stream has no other end, and an interruption would discard the file.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, lambda *_: stream.close())
        frames = stream.iter_frames(step and FrameInterval(*step), self.duration_s)
        samples = detect_live_frames(detector, stream, frames, self.frame_directory)
        streams.write_samples(samples, output)


def _create_live_input(
    duration: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive,
            metavar="SECONDS",
            help="Stop a live stream after this time. [default: at Ctrl-C]",
        ),
    ] = None,
    save_frames: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save a live stream's processed frames, for draw and alert."),
    ] = None,
) -> LiveInput:
    return LiveInput(duration, save_frames)


LiveOptions = Annotated[LiveInput, OptionGroup(_create_live_input)]
