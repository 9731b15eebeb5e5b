"""Inference latency measurement."""

import statistics
import time

import numpy as np

from uavcv.models.decoding import ScoreThresholds
from uavcv.models.loading import DetectorModel
from uavcv.models.network import Network

_WARM_UP_RUN_COUNT, _MIN_RUN_COUNT, _MIN_DURATION_S = 2, 5, 1.0


def measure_latency_ms(
    model: DetectorModel, image_size: int, on_cpu: bool, jobs: int, force_float32: bool
) -> float:
    """Return the median latency of one window on `jobs` threads, excluding NMS."""
    network = Network.from_model(model, on_cpu, jobs, force_float32, stream_count=1)
    image_size = network.max_input_size or image_size
    network.warm_up(image_size, image_size)
    rgb = np.random.default_rng(0).random((image_size, image_size, 3), np.float32)
    durations = list[float]()
    while (
        len(measured_durations := durations[_WARM_UP_RUN_COUNT:]) < _MIN_RUN_COUNT
        or sum(measured_durations) < _MIN_DURATION_S
    ):
        start_time = time.perf_counter()
        network(rgb, ScoreThresholds(model.card.threshold))
        durations.append(time.perf_counter() - start_time)
    return round(1000 * statistics.median(measured_durations), 2)
