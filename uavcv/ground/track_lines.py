"""Located tracks as lines with times and ground speeds."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, warn
from uavcv.ground.enu import EnuFrame
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.projection import get_lonlat_shapes
from uavcv.labels.sequences import get_time, sort_frames
from uavcv.labels.tracks import get_majority_label, group_tracks

# Summing frame-to-frame distances would turn the jitter of a standing object into speed.
_SMOOTHING_WINDOW_S = 2.0


def build_track_lines(dataset: Dataset) -> Iterator[Feature]:
    """Yield a LineString through the located centers of each track."""
    dataset = Dataset(dataset.name, sort_frames(dataset.samples))
    objects, tracks = dataset.objects, group_tracks(dataset)
    if len(objects) and not tracks:
        raise UavcvError(f"{dataset.name}: has no track_id; run uavcv track first")
    shapes = np.concatenate([np.empty(0, object), *map(get_lonlat_shapes, dataset.samples)])
    is_located = ~shapely.is_missing(shapes) & ~shapely.is_empty(shapes)
    if len(objects) and not is_located.any():
        raise UavcvError(f"{dataset.name}: has no locations; run uavcv locate first")
    image_indices = dataset.image_indices
    for (sequence, track_id), all_rows in tracks.items():
        if not len(rows := all_rows[is_located[all_rows]]):
            warn(f"{sequence}: track {track_id} has no location, and is omitted")
            continue
        lonlat = shapely.get_coordinates(shapely.centroid(shapes[rows]))
        samples = [dataset.samples[index] for index in image_indices[rows]]
        properties = {
            "sequence": sequence,
            "track_id": track_id,
            "label": get_majority_label(objects.labels[all_rows]),
            "views": len(all_rows),
            **_measure_motion(EnuFrame(*lonlat[0]).to_meters(lonlat), samples),
        }
        coordinates = lonlat.round(8).tolist() * (2 if len(rows) == 1 else 1)
        geometry = {"type": "LineString", "coordinates": coordinates}
        yield {"type": "Feature", "geometry": geometry, "properties": properties}


def _measure_motion(positions_m: FloatArray, samples: list[Sample]) -> dict[str, object]:
    start_time, end_time = (samples[n].metadata.get("pose", {}).get("time") for n in (0, -1))
    times_s = _get_times(samples)
    is_timed = not np.isnan(times_s).any()
    length_m, speed_m_s = _measure_path(positions_m, times_s if is_timed else None)
    return {
        "start_time": start_time,
        "end_time": end_time,
        "start_s": times_s[0].item() if is_timed else None,
        "end_s": times_s[-1].item() if is_timed else None,
        "length_m": round(length_m, 2),
        "speed_m_s": speed_m_s and round(speed_m_s, 2),
        "times_s": times_s.tolist() if is_timed else None,
    }


def _get_times(samples: list[Sample]) -> FloatArray:
    """Return the seconds into the video, or for photos, since the first; NaN if unknown."""
    times_s = np.array([get_time(sample) for sample in samples], np.float64)
    if np.isnan(times_s).any():
        with suppress(KeyError, TypeError, ValueError):
            times = [datetime.fromisoformat(sample.metadata["pose"]["time"]) for sample in samples]
            return np.array([(time - times[0]).total_seconds() for time in times])
    return times_s


def _measure_path(
    positions_m: FloatArray, times_s: FloatArray | None
) -> tuple[float, float | None]:
    """Return the length and the mean speed, from the mean positions in windows of time."""

    def compute_length(points: FloatArray) -> float:
        return float(np.hypot(*np.diff(points, axis=0).T).sum())

    if times_s is None or not (duration_s := float(np.ptp(times_s))):
        return compute_length(positions_m), None
    window_count = min(len(times_s), max(2, round(duration_s / _SMOOTHING_WINDOW_S)))
    windows = np.array_split(np.column_stack([positions_m, times_s]), window_count)
    means = np.array([window.mean(axis=0) for window in windows])
    speed_m_s = compute_length(means[:, :2]) / float(np.ptp(means[:, 2]))
    return speed_m_s * duration_s, speed_m_s
