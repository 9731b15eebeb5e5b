"""Geolocation of detections from photo pixel coordinates."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from uavcv.core.boxes import get_box_centers
from uavcv.core.detections import Detections, Feature
from uavcv.core.errors import UavcvError, warn
from uavcv.core.forks import imap_forked, pair_forked
from uavcv.ground.camera_model import CameraModel
from uavcv.ground.poses import PoseOverrides
from uavcv.imagery.files import open_image
from uavcv.imagery.georef import Georef, to_geojson_polygon
from uavcv.labels.dataset import Sample
from uavcv.labels.features import compute_geometries, project_boxes
from uavcv.labels.layout import require_image_path
from uavcv.labels.record_lines import has_geometries, update_lines

if TYPE_CHECKING:
    from uavcv.ground.yaw import YawChecker

BEYOND_HORIZON = "it reaches past the ground, or too near the horizon"
_LOCATION_PROPERTY_KEYS = ("error_m", "area_m2", "unplaced")
_LOCATION_METADATA_KEYS = ("pose", "footprint", "unplaced", "registered")

type _Size = tuple[int, int] | None
type _Projection = CameraModel | Georef | str
"""How an image's pixels map to the ground, or the reason why they do not."""


@dataclass(frozen=True)
class Geolocator:
    pose_overrides: PoseOverrides
    image_directory: Path | None = None
    check_yaw: bool = True
    """Whether to compare a photo's gimbal yaw with overlapping photos."""
    _reported_topics: set[str] = field(default_factory=set, init=False)

    def run(
        self, samples: Iterable[Sample], on_error: Callable[[str], None], is_live: bool = True
    ) -> Iterator[Sample]:
        """Yield each sample with its objects located.

        Args:
            on_error: Receives the reason why an image has no pose. Its objects stay unlocated.
            is_live: If False, a result may wait for later samples, so that the work is parallel.
        """
        fork = not (is_live or self.pose_overrides.dem)  # Processes cannot share an open raster.
        last_image: str | None = None
        last_model: _Projection = ""

        def get_projection(request: tuple[str, _Size] | None) -> tuple[_Projection | None, bool]:
            nonlocal last_image, last_model
            if not request or request[0] == last_image:
                return request and last_model, False
            last_image, last_model = request[0], self._load_camera_model(*request)
            return last_model, True

        def iter_jobs() -> Iterator[tuple[Sample, _Projection | None]]:
            for sample, (model, is_new) in pair_forked(get_projection, samples, _to_request, fork):
                if is_new and isinstance(model, str):
                    on_error(model)
                yield sample, model

        return imap_forked(lambda job: self._locate_sample(*job), iter_jobs(), _count_lines, fork)

    def _load_camera_model(self, name: str, expected_size: _Size) -> _Projection:
        try:
            with open_image(require_image_path(name, self.image_directory)) as image:
                if expected_size not in (None, size := (image.width, image.height)):
                    raise UavcvError(
                        f"{image.path}: has size {size}, but its objects are for size"
                        f" {expected_size}"
                    )
                if image.georef:
                    return image.georef
                camera_model = self.pose_overrides.build_camera_model(image)
        except UavcvError as error:
            return str(error)
        if (
            self.check_yaw
            and self.pose_overrides.yaw_source == "gimbal"
            and image.format != "video"
        ):
            camera_model = self._yaw_checker.check_yaw(image.path, camera_model)
        self._report_quality(image.path, camera_model)
        return camera_model

    @cached_property
    def _yaw_checker(self) -> YawChecker:
        from uavcv.ground.yaw import YawChecker  # Deferred: rasters do not need SciPy.

        return YawChecker(self.pose_overrides)

    def _report_quality(self, path: Path, camera_model: CameraModel) -> None:
        """Warn once per topic. The metadata records describe the remaining photos."""
        quality, messages = camera_model.quality, {}
        if quality.yaw_correction:
            messages["corrected"] = (
                f"the recorded yaw is corrected by {quality.yaw_correction:.0f} degrees, from"
                " overlapping photos; see pose.yaw_check for later photos"
            )
        if quality.yaw_error == 180:
            messages["unconfirmed"] = (
                "no overlapping photo confirms the yaw, so error_m allows for a reversed one;"
                " see pose.yaw_check for later photos"
            )
        overrides = self.pose_overrides
        has_datum = overrides.takeoff or overrides.height_m or overrides.reconstruction
        if camera_model.dem and not has_datum:
            messages["altitude"] = (
                f"its altitude is {camera_model.height_m:.1f} m above {camera_model.dem.path};"
                " if the flight height differs, pass --takeoff or --height"
            )
        for topic in sorted(messages.keys() - self._reported_topics):
            self._reported_topics.add(topic)
            warn(f"{path}: {messages[topic]}")

    def _locate_sample(self, sample: Sample, camera_model: _Projection | None) -> Sample:
        if camera_model is None:
            return sample
        if isinstance(camera_model, Georef):
            footprint = to_geojson_polygon(camera_model.footprint)
            return _apply_georef(sample, camera_model).with_metadata(footprint=footprint)
        objects = sample.objects
        metadata: Any = {
            k: v for k, v in sample.metadata.items() if k not in _LOCATION_METADATA_KEYS
        }
        properties: dict[str, Any]
        if isinstance(camera_model, str):
            properties = {"unplaced": camera_model}
            records = [_update_record(record, None, properties) for record in objects.records]
            return replace(
                sample,
                objects=objects.with_records(records),
                metadata=metadata and metadata | properties,
            )
        properties = {"width": camera_model.size[0], "height": camera_model.size[1]}
        if metadata and camera_model.footprint is not None:
            properties["footprint"] = to_geojson_polygon(camera_model.footprint)
        properties["pose"] = camera_model.pose | {"yaw_source": self.pose_overrides.yaw_source}
        return replace(
            sample,
            objects=objects.with_records(_locate_records(sample, camera_model)),
            metadata=metadata and metadata | properties,
        )


def _apply_georef(sample: Sample, georef: Georef) -> Sample:
    if _has_unlocated_lines(objects := sample.objects):
        rings, areas = project_boxes(objects, georef)
        if np.isfinite(areas).all():
            lines = update_lines(objects.record_lines, rings, area_m2=areas.round(4))
            return replace(sample, objects=objects.with_records(lines))
    return replace(sample, georef=georef)


def _locate_records(sample: Sample, camera_model: CameraModel) -> list[Feature] | list[bytes]:
    objects = sample.objects
    centers_m = camera_model.to_meters(get_box_centers(objects.boxes))
    errors = camera_model.estimate_errors_m(centers_m).round(2)
    if _has_unlocated_lines(objects):
        rings, areas = project_boxes(objects, camera_model)
        if np.isfinite(areas + errors).all():
            return update_lines(objects.record_lines, rings, area_m2=areas.round(4), error_m=errors)
    reason = f"it reaches past {camera_model.dem.path}" if camera_model.dem else BEYOND_HORIZON
    records = [
        _update_record(record, geometry, {"area_m2": area, "error_m": error})
        if geometry and error == error
        else _update_record(record, None, {"unplaced": reason})
        for record, (geometry, area), error in zip(
            objects.records, compute_geometries(objects, camera_model), errors.tolist(), strict=True
        )
    ]
    if unlocated_count := sum(record["geometry"] is None for record in records):
        warn(f"{sample.image}: {unlocated_count} objects have no location; for each, {reason}")
    return records


def _has_unlocated_lines(objects: Detections) -> bool:
    """Return whether the records are unparsed, and have neither a geometry nor its properties."""
    text = b"".join(objects.record_lines)
    keys = ("coordinates", *_LOCATION_PROPERTY_KEYS)
    return bool(text) and not any(key.encode() in text for key in keys)


def _count_lines(job: tuple[Sample, _Projection | None]) -> int:
    """Count the lines to locate. Parsed records take longer to pickle than to locate, so are 0."""
    objects, projection = job[0].objects, job[1]
    return 0 if projection is None else len(objects.record_lines) + (not len(objects))


def _to_request(sample: Sample) -> tuple[str, _Size] | None:
    return (str(sample.image), sample.size) if _needs_geolocation(sample) else None


def _needs_geolocation(sample: Sample) -> bool:
    """Return False for rasters, which are georeferenced. Located photos are located again."""
    if sample.error or not sample.image or sample.georef or np.isnan(sample.objects.boxes).any():
        return False
    if not len(sample.objects):
        return "pose" in sample.metadata or "footprint" not in sample.metadata
    if lines := sample.objects.record_lines:
        return not has_geometries(lines) or bool(
            np.isfinite(sample.objects.get_numeric_property("error_m")).any()
        )
    return any(
        not record or not record.get("geometry") or "error_m" in record["properties"]
        for record in sample.objects.records
    )


def _update_record(record: Feature | None, geometry: Any, updates: dict[str, Any]) -> Feature:
    record = record or {"properties": {}}
    properties = record["properties"]
    if not properties.keys().isdisjoint(_LOCATION_PROPERTY_KEYS):
        properties = {
            key: value for key, value in properties.items() if key not in _LOCATION_PROPERTY_KEYS
        }
    return {**record, "geometry": geometry, "properties": properties | updates}
