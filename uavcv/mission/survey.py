"""Survey planning: parallel flight lines over an area, partitioned among drones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import shapely
from shapely.affinity import rotate

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError
from uavcv.ground.enu import EnuFrame
from uavcv.mission.cameras import CameraSpec
from uavcv.mission.detours import DetourPlanner, fill_holes
from uavcv.mission.items import FIXED_ITEM_COUNT
from uavcv.mission.route import LonLat, Route, Waypoint

MAX_LINES = 5000
_MARGIN_M, _MAX_VERTICES = 0.5, 600
_Leg = tuple[FloatArray, FloatArray, bool]
"""Start point, end point, and whether the camera triggers on the leg."""


@dataclass(frozen=True)
class SurveyPlanner:
    camera_spec: CameraSpec
    height_m: float
    front_overlap: float = 0.8
    side_overlap: float = 0.7
    speed_m_s: float = 5
    drone_count: int = 1
    bearing: float | None = None
    """Direction of the lines in degrees from north. The default minimizes their number."""
    home: LonLat | None = None
    max_items: float = math.inf
    """Maximum number of MAVLink mission items in one flight."""

    @property
    def gsd_m(self) -> float:
        return self.height_m / self.camera_spec.focal_px

    @property
    def spacing_m(self) -> float:
        return self.camera_spec.across_px * self.gsd_m * (1 - self.side_overlap)

    @property
    def trigger_distance_m(self) -> float:
        return self.camera_spec.along_px * self.gsd_m * (1 - self.front_overlap)

    def plan_routes(self, area: Any) -> list[Route]:
        """Return the flights. None crosses a hole, including on the legs from and to home."""
        enu_frame = EnuFrame.from_points(shapely.get_coordinates(area))
        projected = enu_frame.project_shapes(area)
        angle = _find_sweep_angle(projected) if self.bearing is None else 90 - self.bearing
        projected = rotate(projected, -angle, (0, 0))
        inner = _erode_area(projected)
        lines = self._compute_lines(projected, inner)
        self._check_coverage(projected, lines)
        detour_planner = DetourPlanner(inner, fill_holes(projected).simplify(_MARGIN_M / 5))
        cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        rotation = np.array([[cosine, sine], [-sine, cosine]])

        def convert_to_lonlat(point: FloatArray) -> LonLat:
            longitude, latitude = enu_frame.to_lonlat(point @ rotation).round(8).tolist()
            return longitude, latitude

        routes, interval_m = [], round(self.trigger_distance_m, 2)
        for legs in _partition_legs(_connect_lines(lines, detour_planner), self.drone_count):
            home = (
                enu_frame.to_meters(np.array(self.home)) @ rotation.T if self.home else legs[0][0]
            )
            for flight in self._split_flights(legs, home, detour_planner):
                waypoints = [
                    Waypoint(
                        convert_to_lonlat(point), trigger_distance_m=interval_m * is_triggering
                    )
                    for point, is_triggering in flight
                ]
                home_location = self.home or convert_to_lonlat(home)
                routes.append(Route(home_location, waypoints, self.height_m, self.speed_m_s))
        return routes

    def _split_flights(
        self, legs: list[_Leg], home: FloatArray, detour_planner: DetourPlanner
    ) -> Iterator[list[tuple[FloatArray, bool]]]:
        """Yield each flight's points, with whether the camera triggers on the leg that follows."""

        def find_transit(start: FloatArray, end: FloatArray) -> list[tuple[FloatArray, bool]]:
            is_blocked = detour_planner.crosses_hole(start, end)
            turns = detour_planner.find_path(start, end) if is_blocked else []
            return [(turn, False) for turn in turns]

        line_indices = [index for index, leg in enumerate(legs) if leg[2]]
        while line_indices:
            first = line_indices[0]
            outbound = find_transit(home, legs[first][0])
            for line_count in range(int(min(len(line_indices), self.max_items / 4)), 0, -1):
                last = line_indices[line_count - 1]
                # Each line has two items that start and stop the camera trigger.
                item_count = FIXED_ITEM_COUNT + len(outbound) + last - first + 2 + 2 * line_count
                if item_count <= self.max_items:
                    inbound = find_transit(legs[last][1], home)
                    if item_count + len(inbound) <= self.max_items:
                        break
            else:
                raise UavcvError(
                    f"--max-items {self.max_items:g}: too few for one line and its detours"
                )
            points = [(start, is_triggering) for start, _, is_triggering in legs[first : last + 1]]
            yield [*outbound, *points, (legs[last][1], False), *inbound]
            line_indices = line_indices[line_count:]

    def _check_coverage(self, area: Any, lines: FloatArray) -> None:
        """Raise if the photos would miss a part of `area` that is wider than the margins."""
        half_size = (
            np.array([self.camera_spec.along_px, self.camera_spec.across_px]) * self.gsd_m / 2
        )
        footprints = shapely.box(*(lines[:, 0] - half_size).T, *(lines[:, 1] + half_size).T)
        uncovered = area.difference(shapely.union_all(footprints))
        if not uncovered.buffer(-_MARGIN_M).is_empty:
            raise UavcvError(
                f"{uncovered.area:,.0f} m2 of the area is too narrow or too intricate to be"
                " photographed from inside it; simplify or divide the area, or fly higher"
            )

    def _compute_lines(self, area: Any, inner: Any) -> FloatArray:
        """Return (N, 2, 2) endpoints of lines parallel to x, with extra lines to fill gaps."""
        west, _, east, _ = area.bounds
        if (
            sum(np.diff(shapely.bounds(shapely.get_parts(inner))[:, 1::2])[:, 0])
            > MAX_LINES * self.spacing_m
        ):
            raise UavcvError(f"the area needs over {MAX_LINES:,} lines; fly higher, or divide it")

        def clip_line(part: Any, y: float) -> list[Any]:
            segments = shapely.get_parts(
                shapely.line_merge(part.intersection(shapely.LineString([(west, y), (east, y)])))
            )
            return [geometry for geometry in segments if geometry.length > 0]

        lines = []
        for part in shapely.get_parts(inner):
            south, north = part.bounds[1::2]
            steps = (
                np.arange(count := math.ceil((north - south) / self.spacing_m)) - (count - 1) / 2
            )
            for y in (south + north) / 2 + steps * self.spacing_m:
                lines += clip_line(part, y)
        # The last photo of a line may be taken a whole step before its end.
        half_length = max(
            self.camera_spec.along_px * self.gsd_m / 2 - self.trigger_distance_m, 2 * _MARGIN_M
        )
        half_width = self.camera_spec.across_px * self.gsd_m / 2
        margins = np.array([-half_length, -half_width, half_length, half_width])
        for _ in range(5):
            covered = shapely.union_all(shapely.box(*(shapely.bounds(lines) + margins).T))
            uncovered = shapely.get_parts(inner.difference(covered))
            gaps = [geometry for geometry in uncovered if geometry.area > 0.01]
            for gap in gaps:
                neighborhood = inner.intersection(gap.envelope.buffer(self.trigger_distance_m))
                lines += clip_line(neighborhood, gap.point_on_surface().y)
        return shapely.bounds(lines).reshape(-1, 2, 2)


def _find_sweep_angle(area: Any) -> float:
    """Return the line direction of minimum sweep width, in degrees counterclockwise from east."""
    hull = shapely.get_coordinates(area.convex_hull)
    edges = np.diff(hull, axis=0)
    widths = np.ptp(hull @ (edges[:, ::-1] * [-1, 1]).T, axis=0) / np.hypot(*edges.T)
    return math.degrees(math.atan2(*edges[widths.argmin()][::-1]))


def _erode_area(area: Any) -> Any:
    """Shrink `area` by a margin, and simplify it to few enough vertices for path planning."""
    margin = _MARGIN_M
    while True:
        inner = area.buffer(-margin, join_style="mitre").simplify(margin / 2)
        if inner.is_empty:
            raise UavcvError(f"the area is nowhere {2 * margin:g} m wide; check its CRS")
        if shapely.get_num_coordinates(inner) <= _MAX_VERTICES or margin > 10:
            return inner
        margin *= 2


def _connect_lines(lines: FloatArray, detour_planner: DetourPlanner) -> list[_Leg]:
    """Connect the lines in nearest-neighbor order."""
    ends = lines.reshape(-1, 2)
    is_unvisited = np.ones(2 * len(lines), bool)
    legs = list[_Leg]()
    start = int(np.lexsort(ends.T)[0])
    while True:
        position, is_unvisited[[start, start ^ 1]] = ends[start ^ 1], False
        legs.append((ends[start], position, True))
        if not is_unvisited.any():
            return legs
        nearest = np.flatnonzero(is_unvisited)[
            np.argsort(np.hypot(*(ends[is_unvisited] - position).T), kind="stable")[:4]
        ]
        paths = {
            int(n): [position, *detour_planner.find_path(position, ends[n]), ends[n]]
            for n in nearest
        }
        start = min(paths, key=lambda n: shapely.LineString(paths[n]).length)
        legs += [(a, b, False) for a, b in pairwise(paths[start])]


def _partition_legs(legs: list[_Leg], drone_count: int) -> list[list[_Leg]]:
    """Split `legs` into parts of equal length, and trim transit legs from both ends of each."""
    ends = np.cumsum([np.hypot(*(b - a)) for a, b, _ in legs])
    partitions = []
    for low, high in pairwise(np.linspace(0, ends[-1], drone_count + 1)):
        partition = []
        for (a, b, is_triggering), start_m, end_m in zip(legs, [0, *ends], ends, strict=False):
            if min(end_m, high) - max(start_m, low) > 1e-6:
                fractions = (np.clip([low, high], start_m, end_m) - start_m) / (end_m - start_m)
                partition.append(
                    (a + (b - a) * fractions[0], a + (b - a) * fractions[1], is_triggering)
                )
        if not (line_indices := [index for index, leg in enumerate(partition) if leg[2]]):
            raise UavcvError(f"--drones {drone_count}: the area is too small for that many drones")
        partitions.append(partition[line_indices[0] : line_indices[-1] + 1])
    return partitions
