"""Detection, segmentation and tracking."""

import math
import os
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Literal

from uavcv.api.samples import (
    Samples,
    iter_samples,
)
from uavcv.core.arguments import (
    StrPath,
    check_choice,
    check_range,
    validate_bands,
)
from uavcv.core.jobs import count_usable_cores
from uavcv.detect.detector import Detector, Settings
from uavcv.imagery import files
from uavcv.labels.dataset import Dataset, Sample


def load_detector(
    model: StrPath | None = None,
    *,
    conf: float | None = None,
    iou: float | None = None,
    tile: int | None = None,
    gsd: float | Literal["native"] | None = None,
    image_gsd: float | None = None,
    bands: Sequence[int] | None = None,
    classes: Sequence[str] = (),
    device: str = "auto",
    precision: Literal["auto", "f32"] = "auto",
    jobs: int | None = None,
) -> Detector:
    """Load a model for `Detector.run` and `Detector.predict`. None selects the model's default.

    Args:
        model: A bundled model's name, an .onnx or .pt file, or an exported directory. By default,
            the bundled tree crown model.
        conf: The minimum score, from 0 to 1.
        iou: If set, apply plain non-maximum suppression at this IoU threshold.
        tile: The maximum window size in pixels. It does not rescale the image.
        gsd: The resolution for inference in meters per pixel, or "native" for no resampling. For an
            array or an image that records no resolution, the resolution that it has.
        image_gsd: The resolution of the images in meters per pixel, as with `--picture-gsd`.
        bands: As in `open_image`.
        classes: The class names in index order, for a model that names none, or to replace them.
        device: "auto", "cpu" or "cuda".
        precision: "auto" uses bfloat16 on CPUs that support it.
        jobs: The thread count. By default, the number of usable cores.
    """
    from uavcv.models.loading import BUNDLED_MODEL_PATH
    from uavcv.models.network import Network

    check_range("conf", conf, 0, 1)
    check_range("iou", iou, 0, 1)
    check_range("tile", tile, 32, 8192, Integral)
    check_range("gsd", None if gsd == "native" else gsd, 1e-6, math.inf)
    check_range("image_gsd", image_gsd, 1e-6, math.inf)
    check_range("jobs", jobs, 1, math.inf, Integral)
    check_choice("device", device, ("auto", "cpu", "cuda"))
    check_choice("precision", precision, ("auto", "f32"))
    settings = Settings(
        conf, iou, tile, gsd_m=gsd, image_gsd_m=image_gsd, bands=validate_bands(bands)
    )
    path, jobs = BUNDLED_MODEL_PATH if model is None else Path(model), jobs or count_usable_cores()
    return Detector(Network.open(path, device, jobs, precision == "f32", classes), settings, jobs)


def segment_detections(
    samples: Samples,
    *,
    model: StrPath | None = None,
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    device: str = "auto",
    jobs: int | None = None,
) -> Iterator[Sample]:
    """Lazily give each box and point a polygon, with SAM 2.1, as `uavcv segment` does.

    Args:
        model: A Hugging Face repository or its directory. By default, facebook/sam2.1-hiera-tiny.
        tile: The window size in image pixels. By default, it depends on the objects' sizes.
        bands: As in `open_image`.
        device: "auto", "cpu" or "cuda".
        jobs: The thread count. By default, the number of usable cores.
    """
    from uavcv.models.sam import SamNetwork
    from uavcv.segment.segmenter import Segmenter

    check_range("tile", tile, 64, math.inf, Integral)
    check_range("jobs", jobs, 1, math.inf, Integral)
    check_choice("device", device, ("auto", "cpu", "cuda"))
    name, job_count = os.fspath(model or ""), jobs or count_usable_cores()
    segmenter = Segmenter(
        lambda: SamNetwork(name, device, job_count),
        job_count,
        bands=validate_bands(bands),
        tile_px=tile,
    )
    return segmenter.run(iter_samples(samples, "samples"))


def track_detections(
    samples: Samples, *, max_age: float | None = None, min_hits: int = 1
) -> Iterator[Sample]:
    """Lazily add `track_id` to the objects of consecutive frames, as `uavcv track` does.

    Args:
        samples: The frames in order. Those of a `Dataset` are sorted by name.
        max_age: The number of processed frames that an undetected track lasts. By default, 30 and
            at least 3 seconds.
        min_hits: A track's detections are dropped until it has this many.
    """
    from uavcv.labels.sequences import sort_frames
    from uavcv.tracking.pipeline import TrackingJob

    check_range("max_age", max_age, 1, math.inf)
    check_range("min_hits", min_hits, 1, math.inf, Integral)
    age_limit = files.FrameInterval(max_age, in_frames=True) if max_age else None
    frames = sort_frames(samples.samples) if isinstance(samples, Dataset) else samples
    return TrackingJob(None, age_limit, min_hits).run(iter_samples(frames, "samples"))
