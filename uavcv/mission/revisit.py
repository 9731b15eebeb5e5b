"""Route planning over selected objects, with a photo at each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.errors import UavcvError
from uavcv.ground.enu import EnuFrame
from uavcv.mission.detours import NoPathError
from uavcv.mission.geofence import Geofence
from uavcv.mission.items import FIXED_ITEM_COUNT
from uavcv.mission.route import LonLat, Route, Waypoint

MAX_STOPS = 5000
_APPROACH_DISTANCE_M = 2


@dataclass(frozen=True)
class RevisitPlanner:
    height_m: float
    speed_m_s: float = 5
    range_m: float = math.inf
    """The longest flight, including detours and the return to home."""
    merge_distance_m: float = 1
    """Objects nearer to each other than this share a stop."""
    home: LonLat | None = None
    """By default, the first object."""
    fence: Geofence | None = None
    max_items: float = math.inf
    """Maximum number of MAVLink mission items in one flight."""
    uses_digicam: bool = False

    def plan_routes(self, stops: Sequence[Waypoint]) -> list[Route]:
        """Split a tour of all `stops` into flights from home that are within the limits."""
        if not stops:
            return []
        planner = replace(self, home=(home := self.home or stops[0].location))
        points = EnuFrame(*home).to_meters(np.array([stop.location for stop in stops]))
        remaining = planner._sort_stops(
            [stops[i] for i in _select_distinct_points(points, self.merge_distance_m)], home
        )
        routes = []
        while remaining:
            if (route := planner._plan_flight(remaining, home)) is None:
                length_m = sum(planner._build_route(remaining[:1], home).leg_lengths_m)
                raise UavcvError(
                    f"{self.describe_limits()}: the flight to the object at"
                    f" {remaining[0].location[1]},{remaining[0].location[0]} and back, of"
                    f" {length_m:.0f} m, does not fit; raise the limit, or move --home"
                )
            routes.append(route)
            remaining = remaining[route.photo_count :]
        return routes

    def plan_next_flight(self, stops: Sequence[Waypoint], position: LonLat) -> Route | None:
        """Return a flight from `position` to home over as many `stops` as fit, if any does."""
        reachable = [stop for stop in stops if self._is_reachable(stop, position)]
        if not reachable:
            return None
        points = EnuFrame(*position).to_meters(np.array([stop.location for stop in reachable]))
        distinct = [reachable[index] for index in _select_distinct_points(points, 0)]
        return self._plan_flight(self._sort_stops(distinct, position), position)

    def describe_limits(self) -> str:
        limits = {"--range": self.range_m, "--max-items": self.max_items}
        names = [f"{name} {value:g}" for name, value in limits.items() if value < math.inf]
        return ", ".join(names + ["--within"] * bool(self.fence))

    def add_approach_waypoint(self, route: Route) -> Route:
        """Give a route of one waypoint a second, which DJI aircraft require."""
        if len(route.waypoints) > 1:
            return route
        frame = EnuFrame(*route.waypoints[0].location)
        start = frame.to_meters(np.array(route.locations[0]))
        if (distance_m := math.hypot(*start)) >= _APPROACH_DISTANCE_M:
            offsets = start[None] * _APPROACH_DISTANCE_M / distance_m  # On the outbound leg.
        else:
            offsets = _APPROACH_DISTANCE_M * np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
        for longitude, latitude in frame.to_lonlat(offsets).round(8).tolist():
            location = longitude, latitude
            if len(offsets) == 1 or not self._find_turns(location, route.waypoints[0].location):
                return replace(route, waypoints=[Waypoint(location), *route.waypoints])
        return route

    def _sort_stops(self, stops: Sequence[Waypoint], start: LonLat) -> list[Waypoint]:
        points = EnuFrame(*start).to_meters(
            np.array([*(stop.location for stop in stops), self.home])
        )
        return [stops[index] for index in solve_tour(points[:-1], complex(*points[-1]))]

    def _find_turns(self, start: LonLat, end: LonLat) -> list[Waypoint]:
        return list(map(Waypoint, self.fence.find_path(start, end))) if self.fence else []

    def _close_route(self, waypoints: list[Waypoint], start: LonLat) -> Route:
        """Append the turns after which the straight return to launch is inside the fence."""
        assert self.home
        waypoints = waypoints + self._find_turns(waypoints[-1].location, self.home)
        return Route(self.home, waypoints, self.height_m, self.speed_m_s, start, self.uses_digicam)

    def _build_route(self, stops: Sequence[Waypoint], start: LonLat) -> Route:
        waypoints = []
        for previous, stop in pairwise([Waypoint(start), *stops]):
            waypoints += [*self._find_turns(previous.location, stop.location), stop]
        return self._close_route(waypoints, start)

    def _is_within_limits(self, route: Route) -> bool:
        item_count = FIXED_ITEM_COUNT + sum(1 + point.takes_photo for point in route.waypoints)
        return item_count <= self.max_items and sum(route.leg_lengths_m) <= self.range_m + 0.01

    def _is_reachable(self, stop: Waypoint, start: LonLat) -> bool:
        try:
            return self._is_within_limits(self._build_route([stop], start))
        except NoPathError:
            return False

    def _plan_flight(self, stops: Sequence[Waypoint], start: LonLat) -> Route | None:
        """Return a flight over the longest prefix of `stops` that is within the limits."""
        assert self.home
        frame, waypoints, prefix_lengths = EnuFrame(*self.home), list[Waypoint](), list[int]()
        length_m = 0.0
        for previous, stop in pairwise([Waypoint(start), *stops]):
            waypoints += (leg := [*self._find_turns(previous.location, stop.location), stop])
            return_m = 0.0  # A lower bound: the turns of the return leg are added below.
            if self.range_m < math.inf:
                points = frame.to_meters(np.array([point.location for point in (previous, *leg)]))
                length_m += np.hypot(*np.diff(points, axis=0).T).sum()
                return_m = math.hypot(*points[-1])
            item_count = FIXED_ITEM_COUNT + len(waypoints) + len(prefix_lengths) + 1
            if length_m + return_m > self.range_m + 0.01 or item_count > self.max_items:
                break
            prefix_lengths.append(len(waypoints))
        routes = (self._close_route(waypoints[:end], start) for end in reversed(prefix_lengths))
        route = next(filter(self._is_within_limits, routes), None)
        if route is None or route.photo_count == len(stops):
            return route
        # A section of the whole tour is not always the shortest tour of its own stops.
        reordered = self._build_route(self._sort_stops(stops[: route.photo_count], start), start)
        is_shorter = sum(reordered.leg_lengths_m) < sum(route.leg_lengths_m)
        return reordered if is_shorter and self._is_within_limits(reordered) else route


def _select_distinct_points(points: FloatArray, distance_m: float) -> IndexArray:
    tree = KDTree(points)
    is_covered = np.zeros(len(points), bool)
    kept = list[int]()
    for index, point in enumerate(points):
        if not is_covered[index]:
            kept.append(index)
            is_covered[tree.query_ball_point(point, distance_m)] = True
        if len(kept) > MAX_STOPS:
            raise UavcvError(
                f"there are over {MAX_STOPS:,} locations to visit; select fewer, or survey the area"
            )
    return np.array(kept)


def solve_tour(points: FloatArray, end: complex = 0) -> IndexArray:
    """Order `points` into a short path from the origin to `end`: nearest neighbor, then 2-opt.

    >>> solve_tour(np.array([[0.0, 1], [2, 0], [2, 1], [1, 1.2]])).tolist()
    [0, 3, 2, 1]
    """
    nodes = np.append(points @ [1, 1j], [0, end])
    order = [len(points)]
    unvisited = np.arange(len(points))
    while len(unvisited):
        order.append(unvisited[nearest := np.abs(nodes[unvisited] - nodes[order[-1]]).argmin()])
        unvisited = np.delete(unvisited, nearest)
    tour, is_improving = np.array([*order, len(points) + 1]), True
    while is_improving:
        is_improving, path = False, nodes[tour]
        for n in range(len(tour) - 3):
            gains = abs(path[n] - path[n + 1]) + np.abs(path[n + 2 : -1] - path[n + 3 :])
            gains -= np.abs(path[n] - path[n + 2 : -1]) + np.abs(path[n + 1] - path[n + 3 :])
            if gains[best := int(gains.argmax())] > 1e-6:
                segment, is_improving = slice(n + 1, n + 3 + best), True
                tour[segment] = tour[segment][::-1].copy()
                path[segment] = path[segment][::-1].copy()
    return tour[1:-1]
