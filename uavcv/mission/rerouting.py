"""Keep a vehicle's mission up to date while objects are detected."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.ground.enu import EnuFrame
from uavcv.mission.mavlink import LinkError
from uavcv.mission.revisit import RevisitPlanner
from uavcv.mission.route import LonLat, Route, Waypoint
from uavcv.mission.upload import MissionUploader, TransferError

RETRY_DELAY_S = 3.0
_MAX_MATCH_DISTANCE_M = 15
"""Caps error_m, which can exceed the distance between unrelated objects."""


class TargetIndex:
    """The distinct objects seen so far. An object has at most one view in each image."""

    def __init__(self, merge_distance_m: float) -> None:
        self._merge_distance_m = merge_distance_m
        self._frame: EnuFrame | None = None
        self._points = np.empty((0, 2))
        self._labels: list[str | None] = []
        self._views: list[dict[str | None, FloatArray]] = []
        """For each object, its position in each image that shows it."""

    def add_targets(self, targets: list[Waypoint]) -> list[Waypoint]:
        """Return the targets that are not views of known objects."""
        if not targets:
            return []
        self._frame = self._frame or EnuFrame(*targets[0].location)
        points = self._frame.to_meters(np.array([target.location for target in targets]))
        indices_by_image: dict[str | None, list[int]] = {}
        for index, target in enumerate(targets):
            indices_by_image.setdefault(target.properties["image"], []).append(index)
        new_targets = []
        for indices in indices_by_image.values():
            # Nearest first, so that a neighbor does not take the match of an object's own view.
            indices.sort(
                key=lambda index: self._compute_distances(points[index]).min(initial=np.inf)
            )
            new_targets += [targets[i] for i in indices if self._add_view(targets[i], points[i])]
        return new_targets

    def _compute_distances(self, point: FloatArray) -> FloatArray:
        return np.hypot(*(self._points - point).T)

    def _add_view(self, target: Waypoint, point: FloatArray) -> bool:
        image, label = target.properties["image"], target.properties["label"]
        error_m = 0 if target.is_deduplicated else target.properties["error_m"] or 0
        error_m = min(error_m, _MAX_MATCH_DISTANCE_M)
        distances_m = self._compute_distances(point)
        candidates = np.flatnonzero(distances_m <= max(self._merge_distance_m, error_m))
        for index in candidates[np.argsort(distances_m[candidates])]:
            view = self._views[index].get(image)
            if distances_m[index] <= self._merge_distance_m or (
                self._labels[index] == label
                if view is None
                else np.hypot(*(view - point)) <= self._merge_distance_m  # Repeated by --fused.
            ):
                self._views[index].setdefault(image, point)
                return False
        self._points = np.vstack([self._points, point])
        self._labels.append(label)
        self._views.append({image: point})
        return True


@dataclass
class Rerouter:
    uploader: MissionUploader
    planner: RevisitPlanner
    log: Callable[[str], None]
    report_error: Callable[[str], None]
    _pending: list[Waypoint] = field(default_factory=list)

    def run(self, batches: Iterable[list[Waypoint]]) -> Iterator[Route]:
        """Yield each uploaded mission. Link errors are retried; a rejected mission is raised."""
        target_index = TargetIndex(self.planner.merge_distance_m)
        upload_time: float | None = None
        for batch in batches:
            self.uploader.link.drain_messages()
            if new_targets := target_index.add_targets(batch):
                self._pending += new_targets
                upload_time = 0
            if upload_time is not None and time.monotonic() >= upload_time:
                try:
                    yield from self._upload_pending()
                    upload_time = None
                except LinkError as error:
                    report = self.report_error if isinstance(error, TransferError) else self.log
                    report(f"{error}; retrying")
                    upload_time = time.monotonic() + RETRY_DELAY_S
        if upload_time is not None:
            yield from self._upload_pending()

    def _request_home(self) -> LonLat:
        """The return to launch flies to the autopilot's home, so --home is only a fallback."""
        try:
            return self.uploader.link.request_home()
        except LinkError as error:
            if self.planner.home is None:
                raise LinkError(f"{error}; pass --home LAT,LON") from error
            return self.planner.home

    def _upload_pending(self) -> Iterator[Route]:
        self.uploader.link.check_single_vehicle()
        home, position = self._request_home(), self.uploader.link.request_position()
        reached = {waypoint.location for waypoint in self.uploader.reached if waypoint.takes_photo}
        self.uploader.reached.clear()
        self._pending = [target for target in self._pending if target.location not in reached]
        route = replace(self.planner, home=home).plan_next_flight(self._pending, position)
        if omitted_count := len(self._pending) - (route.photo_count if route else 0):
            self.report_error(
                f"{omitted_count} of {len(self._pending)} objects are not uploaded: one flight"
                f" from the vehicle's position to its home cannot reach them with"
                f" {self.planner.describe_limits()}"
            )
        if route is None:
            return
        is_executing = self.uploader.upload(route)
        self.log(
            f"a mission of {route.photo_count} photos was uploaded, read back and made current"
        )
        if not is_executing:
            self.log("the vehicle is not executing it; select its mission mode once it is airborne")
        yield route
