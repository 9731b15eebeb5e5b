"""Detection on the frames of a live stream, which later commands cannot open again."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import simplejpeg

from uavcv.core.output import write_atomically
from uavcv.detect.detector import Detector
from uavcv.imagery.array import ArrayImage
from uavcv.imagery.camera_motion import Thumbnail, estimate_camera_motion
from uavcv.imagery.live_stream import LiveFrame, LiveStream
from uavcv.labels.dataset import Sample
from uavcv.labels.sequences import with_camera_motion

_JPEG_QUALITY = 90


def detect_live_frames(
    detector: Detector,
    stream: LiveStream,
    frames: Iterable[LiveFrame],
    frame_directory: Path | None = None,
) -> Iterator[Sample]:
    """Yield a sample for each frame, with its time and, for `track`, the camera motion.

    The start time is in each name, so that the frames and tracks of two runs are distinct.

    Args:
        frame_directory: If set, each frame is saved below it, and the records name that file.
    """
    start = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    previous = None
    for frame in frames:
        rgb, name = stream.to_rgb(frame), f"{stream.name}#{start}#{frame.number}"
        objects, image = detector.predict(rgb), ArrayImage(rgb)
        if frame_directory:
            name = (path := frame_directory / start / f"{frame.number + 1:09}.jpg").as_posix()
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(simplejpeg.encode_jpeg(rgb, _JPEG_QUALITY))
        thumbnail = Thumbnail.from_image(image)
        motion = previous and estimate_camera_motion(previous[0], thumbnail, previous[1])
        previous = thumbnail, objects.boxes
        card = detector.network.card
        sample = Sample.from_detections(name, objects, (image.width, image.height)).with_metadata(
            classes=card.classes,
            threshold=card.threshold,
            cutoff=detector.score_threshold,
            time_s=round(frame.time_s, 4),
            time=datetime.fromtimestamp(frame.received_at, UTC).isoformat("T", "milliseconds"),
        )
        yield with_camera_motion(sample, motion)
